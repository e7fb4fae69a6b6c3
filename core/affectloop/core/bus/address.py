"""Parsing of the bus's address. Its port broadcasts the events, and the next port serves the journal."""

import re

from affectloop.core.errors import SettingsError

DEFAULT_ADDRESS = "tcp://127.0.0.1:5640"


def parse_endpoints(address: str) -> tuple[str, str]:
    """Return the broadcast endpoint and the journal endpoint of `address`, which has the form ``[tcp://]HOST:PORT``.

    Raises
    ------
    SettingsError
        If `address` has another form, or its port is not between 1 and 65534.
    """
    address_match = re.fullmatch(r"(?:tcp://)?(?P<host>[\w.-]+):(?P<port>\d{1,5})", address.strip())
    if not address_match or not 0 < int(address_match["port"]) < 65535:
        raise SettingsError(f'"{address}" is not a bus address. Write it like {DEFAULT_ADDRESS}.')
    host = address_match["host"]
    if host == "localhost":
        host = "127.0.0.1"
    port = int(address_match["port"])
    return f"tcp://{host}:{port}", f"tcp://{host}:{port + 1}"


def is_loopback(host_or_endpoint: str) -> bool:
    """Return whether a host or a TCP endpoint is ``localhost`` or in 127.0.0.0/8. Names are not resolved."""
    return bool(re.fullmatch(r"(tcp://)?(localhost|127(\.\d+){3})(:\d+)?", host_or_endpoint))
