# Only the lab's machines reach liblsl's ports and the bus.
#Requires -RunAsAdministrator
$ErrorActionPreference = 'Stop'

$lsl = '192.168.77.10', '192.168.77.20'
# Every address but those two. A block outranks the rule that Windows offers to make for all of python.exe or OxySoft.
$others = '0.0.0.0-192.168.77.9', '192.168.77.11-192.168.77.19', '192.168.77.21-255.255.255.255', '::/1', '8000::/1'
$bus = '192.168.77.20', '192.168.77.30'

Get-NetFirewallRule | Where-Object Group -eq 'affectloop' | Remove-NetFirewallRule
$allow = @{ Group = 'affectloop'; Direction = 'Inbound'; Action = 'Allow' }
$block = @{ Group = 'affectloop'; Direction = 'Inbound'; Action = 'Block' }
foreach ($protocol in 'TCP', 'UDP') {
    $ports = @{ Protocol = $protocol; LocalPort = '16571-16604' }
    New-NetFirewallRule @allow @ports -DisplayName "affectloop: the lab's LSL ($protocol)" -RemoteAddress $lsl
    New-NetFirewallRule @block @ports -DisplayName "affectloop: no other LSL ($protocol)" -RemoteAddress $others
}
New-NetFirewallRule @allow -DisplayName 'affectloop: the bus' -Protocol TCP -LocalPort '5640-5641' -RemoteAddress $bus
