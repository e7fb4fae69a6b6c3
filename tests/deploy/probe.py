"""A script that connects to another host of the test's virtual network, and prints the result as JSON."""

import contextlib
import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor


def request_json(url, token=None):
    import httpx

    headers = {"Authorization": f"Bearer {token}"} if token else {}
    response = httpx.get(url, headers=headers, trust_env=False, timeout=30)
    return response.status_code, response.json()


def check_bus_sockets(address, keys_directory=None):
    """Return whether the broadcast socket and the journal socket each deliver a message within 2 s.

    Without `keys_directory` this connects with plain ZeroMQ, which affectloop's own client would refuse to do.
    """
    import zmq

    from affectloop.core.bus.address import parse_endpoints
    from affectloop.core.bus.authentication import read_curve_client_options
    from affectloop.core.bus.protocol import FollowRequest
    from affectloop.core.events import encode_json

    context = zmq.Context()
    broadcast_socket = context.socket(zmq.SUB)
    journal_socket = context.socket(zmq.DEALER)
    sockets = (broadcast_socket, journal_socket)
    curve_options = read_curve_client_options(keys_directory, address) if keys_directory else {}
    for bus_socket, endpoint in zip(sockets, parse_endpoints(address), strict=True):
        for option, value in curve_options.items():
            bus_socket.setsockopt(option, value)
        bus_socket.connect(endpoint)
    broadcast_socket.subscribe("")
    with contextlib.suppress(zmq.Again):
        journal_socket.send(encode_json(FollowRequest(["session"], None, 0)), zmq.NOBLOCK)
    deadline = time.monotonic() + 2
    has_message = []
    for bus_socket in sockets:
        timeout_ms = 1000 * max(0, deadline - time.monotonic())
        has_message.append(bool(bus_socket.poll(timeout_ms)))
    context.destroy(linger=0)
    return has_message


def list_reachable_ports(host, *port_specs):
    """Return the "tcp/PORT" entries that accept a connection, and the "udp/PORT" entries that reply."""

    def try_connect(port_spec):
        protocol, port = port_spec.split("/")
        with _create_socket(protocol) as client_socket, contextlib.suppress(OSError):
            client_socket.settimeout(2)
            client_socket.connect((host, int(port)))
            if protocol == "udp":
                client_socket.send(b"?")
                client_socket.recv(1)
            return port_spec

    with ThreadPoolExecutor(16) as executor:
        return list(filter(None, executor.map(try_connect, port_specs)))


def serve_echo(*port_specs):
    """Listen on every interface, as liblsl does, and echo datagrams until none has arrived for 60 s."""
    import select

    server_sockets = []
    for port_spec in port_specs:
        protocol, port = port_spec.split("/")
        server_socket = _create_socket(protocol)
        server_socket.bind(("", int(port)))
        if protocol == "tcp":
            server_socket.listen()
        server_sockets.append(server_socket)
    print(flush=True)  # tells the test that every port is bound
    udp_sockets = [server_socket for server_socket in server_sockets if server_socket.type == socket.SOCK_DGRAM]
    while True:
        readable_sockets, _, _ = select.select(udp_sockets, [], [], 60)
        if not readable_sockets:
            return
        data, sender_address = readable_sockets[0].recvfrom(1)
        readable_sockets[0].sendto(data, sender_address)


def _create_socket(protocol):
    return socket.socket(type=socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM)


PROBES_BY_NAME = {"http": request_json, "bus": check_bus_sockets, "ports": list_reachable_ports, "echo": serve_echo}
probe_name, *probe_arguments = sys.argv[1:]
result = PROBES_BY_NAME[probe_name](*probe_arguments)
print(json.dumps(result))
