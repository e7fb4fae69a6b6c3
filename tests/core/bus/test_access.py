"""Access control beyond loopback. These tests bind 0.0.0.0, and connect to it only through loopback."""

import contextlib
import shutil
import socket

import httpx
import pytest
from starlette.responses import PlainTextResponse

from affectloop.console.web import http_server
from affectloop.core import subscribe
from affectloop.core.bus import authentication
from affectloop.core.bus.journal import Journal
from affectloop.core.bus.protocol import ProgressRequest
from affectloop.core.bus.request_client import BusRequestClient
from affectloop.core.bus.server import Bus
from affectloop.core.errors import SettingsError
from affectloop.core.events import Alarm
from tests.support.permissions import is_private_file


@pytest.fixture
def key_directory(tmp_path):
    authentication.generate_keys(tmp_path / "keys")
    return tmp_path / "keys"


def test_keys_command_creates_private_keys_and_never_overwrites_them(tmp_path, commands):
    commands.run("keys")
    assert {is_private_file(path) for path in (tmp_path / "keys").iterdir()} == {True}
    assert "exists" in commands.run_expecting_error("keys")


def test_bus_admits_only_client_key(tmp_path, address, key_directory):
    other_key_directory = tmp_path / "other-keys"
    authentication.generate_keys(other_key_directory)
    # CURVE alone would admit any client that has the server's public key.
    shutil.copy(key_directory / authentication.SERVER_PUBLIC_FILE, other_key_directory)
    wildcard_address = address.replace("127.0.0.1", "0.0.0.0")
    loopback_address = address
    with pytest.raises(SettingsError, match="affectloop keys"):
        Bus(wildcard_address)
    with contextlib.closing(Bus(wildcard_address, str(key_directory))) as bus:
        bus.open(Journal(lambda line: None), "S", False, lambda *_: None)
        bus.publish_event(Alarm(code="stream", message="private"))
        unauthorised_subscriptions = [
            subscribe("alarm", "heartbeat", address=wildcard_address, keys=other_key_directory),
            subscribe("alarm", "heartbeat", address=loopback_address),
        ]
        with subscribe("alarm", "heartbeat", address=wildcard_address, keys=key_directory) as events:
            assert {events.receive(30).topic for _ in range(5)} == {"alarm", "heartbeat"}
        for subscription in unauthorised_subscriptions:
            with subscription:
                assert subscription.receive(0) is None
        for client_key_directory, is_admitted in ((key_directory, True), (other_key_directory, False)):
            with contextlib.closing(BusRequestClient(wildcard_address, str(client_key_directory))) as request_client:
                assert bool(request_client.send_request(ProgressRequest())) == is_admitted


def test_http_beyond_loopback_requires_token_in_header_query_or_cookie(key_directory):
    with pytest.raises(SettingsError, match="affectloop keys"):
        http_server.open_listener("0.0.0.0", 0, None)
    listener = http_server.open_listener("0.0.0.0", 0, str(key_directory))
    token = (key_directory / authentication.TOKEN_FILE).read_text().strip()
    url = listener.url.replace("0.0.0.0", "127.0.0.1")
    with (
        http_server.serve_in_thread(PlainTextResponse("private"), listener, 1000),
        httpx.Client(base_url=url, trust_env=False) as client,
    ):
        for headers in ({}, {"Authorization": "Bearer"}, {"Authorization": f"Bearer {token[:-1]}"}):
            assert client.get("/", headers=headers).status_code == 401
        assert client.get("/", headers={"Authorization": f"Bearer {token}", "Host": "gpu-box"}).text == "private"
        assert client.get("/", params={"token": token}).text == "private"
        assert client.get("/").text == "private"  # with the cookie from the previous response
        assert client.post("/", headers={"Origin": "http://lab.example"}).status_code == 403
        assert client.post("/", content=bytes(1001)).status_code == 413


def test_empty_token_file_raises_error(key_directory):
    (key_directory / authentication.TOKEN_FILE).write_text("\n")
    with pytest.raises(SettingsError, match="too short"):
        http_server.open_listener("0.0.0.0", 0, str(key_directory))


def test_stalled_http_client_neither_blocks_shutdown_nor_causes_traceback(capfd):
    listener = http_server.open_listener("127.0.0.1", 0, None)
    with socket.create_connection(listener.socket.getsockname()) as stalled_socket:
        with http_server.serve_in_thread(PlainTextResponse("x" * 30_000_000), listener, 0):
            stalled_socket.sendall(b"GET / HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n" * 3)
            assert stalled_socket.recv(12) == b"HTTP/1.1 200"
        assert capfd.readouterr().err == ""
