import re
import socket

import pylsl

from affectloop.core.config.lsl_config import open_resolver
from tests.support.cli_runner import wait_until

LSL_PORTS = range(16572, 16604)


def bind_lsl_port(listener):
    for port in reversed(LSL_PORTS):
        try:
            listener.bind(("127.0.0.1", port))
            return
        except OSError:
            continue
    raise AssertionError("all of LSL's ports are in use")


def test_resolver_ignores_reply_with_id_of_another_query(stream_name, monkeypatch):
    query_terms = iter([f"{stream_name}-first", f"{stream_name}-second"])
    monkeypatch.setattr("secrets.token_hex", lambda size: next(query_terms))

    def receive_query(term):
        query = ""
        while term not in query:
            query = listener.recv(4096).decode()
        port, query_id = re.search(r"(\d+) (\d+)\r\n$", query).groups()
        return int(port), query_id

    def send_replies():
        port, second_query_id = receive_query(f"{stream_name}-second")
        for query_id, reply_name in (
            (first_query_id, f"{stream_name}-guessed"),
            (second_query_id, f"{stream_name}-asked"),
        ):
            xml = pylsl.StreamInfo(reply_name, "Markers", source_id=stream_name).as_xml()
            xml = xml.replace("<uid></uid>", f"<uid>{reply_name}</uid>")
            listener.sendto(f"{query_id}\r\n{xml}".encode(), ("127.0.0.1", port))
        return [info.name() for info in resolvers[1].results() if info.source_id() == stream_name]

    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.settimeout(60)
        bind_lsl_port(listener)
        resolvers = [open_resolver(60), open_resolver(60)]
        _, first_query_id = receive_query(f"{stream_name}-first")
        assert wait_until(send_replies) == [f"{stream_name}-asked"]
