# No other machine reaches the ports that liblsl opens on every interface. Windows does not filter loopback.
#Requires -RunAsAdministrator
$ErrorActionPreference = 'Stop'

Get-NetFirewallRule | Where-Object Group -eq 'affectloop' | Remove-NetFirewallRule
$rule = @{ Group = 'affectloop'; Direction = 'Inbound'; Action = 'Block' }
New-NetFirewallRule @rule -DisplayName 'affectloop: no LSL (TCP)' -Protocol TCP -LocalPort '16571-16604'
New-NetFirewallRule @rule -DisplayName 'affectloop: no LSL (UDP)' -Protocol UDP -LocalPort '16571-16604'
