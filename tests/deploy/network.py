"""Virtual hosts on one switch, each in its own network and time namespace.

The switch has a namespace too, so the real machine's network is not modified.
"""

import functools
import shutil
import subprocess
import sys

from tests.support.cli_runner import CommandRunner
from tests.support.paths import REPOSITORY_DIRECTORY

DEPLOY_DIRECTORY = REPOSITORY_DIRECTORY / "deploy"
_UNSHARE_USER_COMMAND = ["unshare", "--user", "--map-root-user", "--net"]


@functools.cache
def get_skip_reason():
    """Return why namespaces cannot be created here, or None if they can."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip", "ss", "nft"))):
        return "Network namespaces need Linux with util-linux, iproute2 and nftables, all on the PATH."
    add_bridge_command = ["ip", "link", "add", "name", "switch", "type", "bridge"]
    probe_command = [*_UNSHARE_USER_COMMAND, "--time", "--fork", *add_bridge_command]
    result = subprocess.run(probe_command, capture_output=True, text=True)
    return f"This user cannot make namespaces: {result.stderr.strip()}" if result.returncode else None


class NamespaceHost(CommandRunner):
    """Run commands in one set of namespaces.

    A process that waits for the end of its input keeps the namespaces alive, so they never outlive the tests.
    """

    def __init__(self, directory, unshare_command):
        super().__init__(directory)
        directory.mkdir()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._namespace_process = subprocess.Popen(
            [*unshare_command, "--time", "--fork", "sh", "-c", "echo $$; exec cat"], **pipes
        )
        self.pid = int(self._namespace_process.stdout.readline())
        self.nsenter_command = [
            "nsenter",
            f"--target={self.pid}",
            "--user",
            "--preserve-credentials",
            "--net",
            "--time",
        ]

    def start_python(self, *arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
        command = [*self.nsenter_command, sys.executable, "-X", "utf8", *map(str, arguments)]
        popen_options = {"cwd": self.directory, **pipes, **options}
        process = subprocess.Popen(command, **popen_options)
        self.processes.append(process)
        return process

    def start(self, *arguments, **options):
        return self.start_python("-m", "affectloop.console", *arguments, **options)

    def start_script(self, name, *arguments):
        return self.start_python("-m", f"tests.deploy.{name}", *arguments, cwd=REPOSITORY_DIRECTORY)

    def run_system_command(self, *command):
        return subprocess.check_output([*self.nsenter_command, *map(str, command)], text=True, timeout=30)

    def list_listening_sockets(self):
        """Return the protocol, address and port of each listening socket."""
        output = self.run_system_command("ss", "--listening", "--tcp", "--udp", "-nH")
        sockets = set()
        for line in output.splitlines():
            protocol, _state, _receive_queue, _send_queue, local_endpoint, *_ = line.split()
            address, port = local_endpoint.rsplit(":", 1)
            sockets.add((protocol, address, port))
        return sockets

    def close(self):
        super().close()
        self._namespace_process.communicate()


class VirtualNetwork:
    """A switch to which hosts can be added, and whose links can be cut."""

    def __init__(self, directory):
        self._directory = directory
        self._switch = NamespaceHost(directory / "switch", _UNSHARE_USER_COMMAND)
        self._hosts = []
        self._switch.run_system_command("ip", "link", "add", "name", "switch", "up", "type", "bridge")

    def add_host(self, name, address, clock_offset_s=0):
        """Add a host whose monotonic clock, which LSL uses, is `clock_offset_s` ahead of the real machine's."""
        unshare_command = [*self._switch.nsenter_command, "unshare", "--net", f"--monotonic={clock_offset_s}"]
        host = NamespaceHost(self._directory / name, unshare_command)
        self._hosts.append(host)
        host.address = address
        host.clock_offset_s = clock_offset_s
        self._switch.run_system_command(*f"ip link add name {name} type veth peer name eth0 netns {host.pid}".split())
        self.connect_host(host)
        for command in ("link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up"):
            host.run_system_command("ip", *command.split())
        return host

    def connect_host(self, host):
        self._switch.run_system_command("ip", "link", "set", "dev", host.directory.name, "up", "master", "switch")

    def disconnect_host(self, host):
        """Stop forwarding the packets of `host`. Its link stays up, so neither end is notified."""
        self._switch.run_system_command("ip", "link", "set", "dev", host.directory.name, "nomaster")

    def close(self):
        for host in (*self._hosts, self._switch):
            host.close()
