"""The credentials that every server needs beyond loopback: CURVE key pairs for the bus, and a token for HTTP."""

import re
import secrets
import threading
from pathlib import Path

import zmq
from zmq.utils import z85

from affectloop.core.errors import SettingsError

SERVER_SECRET_FILE = "server.secret"
SERVER_PUBLIC_FILE = "server.public"
CLIENT_SECRET_FILE = "client.secret"
TOKEN_FILE = "token"
_MIN_TOKEN_LENGTH = 20
_Z85_KEY_PATTERN = re.compile(b"[%s]{40}" % re.escape(z85.Z85CHARS))


def generate_keys(key_directory: Path) -> None:
    """Create `key_directory` with new CURVE keys and a new token, readable by their owner only.

    Raises
    ------
    SettingsError
        If the directory exists already, or cannot be written.
    """
    server_public_key, server_secret_key = zmq.curve_keypair()
    _, client_secret_key = zmq.curve_keypair()
    contents_by_file_name = {
        SERVER_SECRET_FILE: server_secret_key,
        SERVER_PUBLIC_FILE: server_public_key,
        CLIENT_SECRET_FILE: client_secret_key,
        TOKEN_FILE: secrets.token_urlsafe(32).encode(),
    }
    try:
        key_directory.mkdir(mode=0o700, parents=True)
        for file_name, content in contents_by_file_name.items():
            path = key_directory / file_name
            path.touch(0o600)
            path.write_bytes(content + b"\n")
    except OSError as error:
        raise SettingsError(
            f"Cannot create {key_directory}: {error.strerror}. Name a new directory with --out."
        ) from error


def _read_key_file(key_directory: str | Path | None, file_name: str, endpoint_description: str) -> bytes:
    """Read and validate a key or the token. `endpoint_description` names what needs it, in an error message."""
    if not key_directory:
        raise SettingsError(
            f"{endpoint_description} is beyond this machine's loopback, so it needs keys. Make them with "
            "`affectloop keys`, and set access.keys in lab.toml to their directory. An app passes that directory to "
            "`subscribe` as `keys`."
        )
    path = Path(key_directory, file_name)
    try:
        content = path.read_text("utf-8-sig").strip().encode()
        if file_name == TOKEN_FILE and len(content) < _MIN_TOKEN_LENGTH:
            raise ValueError(f"the token is too short ({len(content)} bytes, expected at least {_MIN_TOKEN_LENGTH})")
        if file_name != TOKEN_FILE and not _Z85_KEY_PATTERN.fullmatch(content):
            raise ValueError("it is not a CURVE key of 40 Z85 characters")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise SettingsError(
            f"Cannot use {path}: {cause}. Copy it from the directory that `affectloop keys` created."
        ) from error
    return content


def read_token(key_directory: str | None, host: str) -> str:
    """Return the HTTP token in `key_directory`, for a server that binds to `host`.

    Raises
    ------
    SettingsError
        If `key_directory` is not set, or the token is missing or too short.
    """
    return _read_key_file(key_directory, TOKEN_FILE, f"The host {host}").decode()


def read_curve_client_options(key_directory: str | Path | None, address: str) -> dict[zmq.SocketOption, bytes]:
    """Return the CURVE socket options for connecting to the bus at `address` with the keys in `key_directory`.

    Raises
    ------
    SettingsError
        If `key_directory` is not set, or a key is missing or invalid.
    """
    endpoint_description = f"The bus at {address}"
    client_secret_key = _read_key_file(key_directory, CLIENT_SECRET_FILE, endpoint_description)
    server_public_key = _read_key_file(key_directory, SERVER_PUBLIC_FILE, endpoint_description)
    return {
        zmq.CURVE_SECRETKEY: client_secret_key,
        zmq.CURVE_PUBLICKEY: zmq.curve_public(client_secret_key),
        zmq.CURVE_SERVERKEY: server_public_key,
    }


class ZapAuthenticator:
    """Admit only clients that have the client key. CURVE alone admits anyone who has the server's public key.

    This class answers libzmq's ZAP (ZeroMQ Authentication Protocol) requests itself, because pyzmq's authenticator
    needs a kind of event loop that is not the default on Windows.

    Parameters
    ----------
    key_directory
        The directory from `affectloop keys`.
    address
        The bus's address, for error messages.
    """

    def __init__(self, key_directory: str | None, address: str) -> None:
        self._server_secret_key = _read_key_file(key_directory, SERVER_SECRET_FILE, f"The bus at {address}")
        client_options = read_curve_client_options(key_directory, address)
        self._client_public_key = z85.decode(client_options[zmq.CURVE_PUBLICKEY])
        self._stop = threading.Event()

    def configure_server_sockets(self, context: zmq.Context[zmq.Socket[bytes]], *sockets: zmq.Socket[bytes]) -> None:
        """Make `sockets` CURVE servers, and start the thread that authenticates the clients of `context`.

        Call this before the sockets are bound, and call `close` before the context is destroyed.
        """
        self._zap_socket = context.socket(zmq.REP)
        self._zap_socket.bind("inproc://zeromq.zap.01")
        self._thread = threading.Thread(target=self._serve_zap_requests, name="bus authenticator", daemon=True)
        self._thread.start()
        for socket in sockets:
            socket.curve_secretkey = self._server_secret_key
            socket.curve_server = True

    def close(self) -> None:
        """Stop the thread. The ZAP socket stays open until its context closes: without it, libzmq admits everyone."""
        self._stop.set()
        self._thread.join()

    def _serve_zap_requests(self) -> None:
        """Answer each ZAP request with status 200 for the client key, and with 400 for any other key."""
        while not self._stop.is_set():
            if self._zap_socket.poll(100):
                version, request_id, *_, client_key = self._zap_socket.recv_multipart()
                status = b"200" if secrets.compare_digest(client_key, self._client_public_key) else b"400"
                self._zap_socket.send_multipart([version, request_id, status, b"", b"", b""])
