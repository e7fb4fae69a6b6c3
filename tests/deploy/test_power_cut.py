"""A subscriber's reconnection after the host of the bus has vanished without closing its connections."""

import subprocess

from affectloop.core.bus.authentication import generate_keys
from tests.support.cli_runner import wait_for_output, wait_until

BUS_SCRIPT = """
import sys
from affectloop.core.bus.server import Bus
from affectloop.core.bus.journal import Journal

bus = Bus("10.9.0.1:5640", sys.argv[1])
bus.open(Journal(lambda line: None), sys.argv[2], False, print)
sys.stdin.read()
"""
SUBSCRIBER_SCRIPT = """
import sys
from affectloop.core import subscribe

events = subscribe("heartbeat", address="10.9.0.1:5640", keys=sys.argv[1], follow=True)
print(events.receive(30).session, flush=True)
while events.receive(1):
    pass
print("silence", flush=True)
print(events.receive(30).session)
"""


def test_live_topics_resume_after_bus_host_loses_power(network, tmp_path):
    keys_directory = tmp_path / "keys"
    generate_keys(keys_directory)
    bus_host = network.add_host("first", "10.9.0.1")
    subscriber_host = network.add_host("other", "10.9.0.2")
    bus_host.start_python("-c", BUS_SCRIPT, keys_directory, "before", stdin=subprocess.PIPE)
    subscriber_process = subscriber_host.start_python("-c", SUBSCRIBER_SCRIPT, keys_directory)
    assert subscriber_process.stdout.readline() == "before\n"
    wait_until(lambda: subscriber_host.run_system_command("ss", "--tcp", "-nH").count("ESTAB") == 2)
    network.disconnect_host(bus_host)
    assert subscriber_process.stdout.readline() == "silence\n"
    rebooted_host = network.add_host("rebooted", "10.9.0.1")
    rebooted_host.start_python("-c", BUS_SCRIPT, keys_directory, "after", stdin=subprocess.PIPE)
    subscriber_host.run_system_command("ip", "neighbour", "flush", "all")
    assert wait_for_output(subscriber_process) == "after\n"
