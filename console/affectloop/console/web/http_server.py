"""The HTTP server of the console and the retrieval API, with their access control.

On loopback it serves only this machine, and beyond loopback only clients with the token. It rejects requests from other
web pages.
"""

import asyncio
import contextlib
import secrets
import socket
import threading
from collections.abc import Collection, Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

import uvicorn
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from affectloop.core.bus.address import is_loopback
from affectloop.core.bus.authentication import read_token
from affectloop.core.errors import ServerError

_TOKEN_COOKIE_NAME = "affectloop"
_SHUTDOWN_TIMEOUT_S = 0.5
_WEBSOCKET_POLICY_VIOLATION = 1008


class HttpListener(NamedTuple):
    """A listening socket, and the token that its clients must send. The token is None on loopback."""

    socket: socket.socket
    token: str | None

    @property
    def url(self) -> str:
        """The server's base URL, with the port that was bound."""
        host, port = self.socket.getsockname()
        return f"http://{host}:{port}"


class _Denial(NamedTuple):
    status_code: int
    detail: str


class AccessControlMiddleware:
    """ASGI middleware that rejects cross-site, unauthenticated and oversized requests.

    A web page in the operator's browser can reach loopback in two ways. A cross-site request has a foreign Origin or
    Sec-Fetch-Site header. A request after DNS rebinding has a foreign Host header, and no token.

    Parameters
    ----------
    app
        The application that handles the permitted requests.
    token
        The token that each request must have. If None, the Host header must be a loopback address.
    max_body_bytes
        The largest permitted Content-Length.
    websocket_origins
        The origins of other pages that may open a WebSocket.
    """

    def __init__(
        self, app: ASGIApp, token: str | None, max_body_bytes: int, websocket_origins: Collection[str]
    ) -> None:
        self._app = app
        self._token = token
        self._max_body_bytes = max_body_bytes
        self._websocket_origins = websocket_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a permitted request to the application, and answer any other with an error."""
        extra_headers = [(b"x-frame-options", b"DENY")]  # prevents clickjacking

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *extra_headers]
            await send(message)

        denial = self._check_access(HTTPConnection(scope))
        if denial is None:
            # A browser can send the token only in the first URL. The cookie authenticates its later requests.
            if self._token and b"token=" in scope["query_string"]:
                cookie = f"{_TOKEN_COOKIE_NAME}={self._token}; Path=/; HttpOnly; SameSite=Strict"
                extra_headers.append((b"set-cookie", cookie.encode()))
            await self._app(scope, receive, send_with_headers)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": _WEBSOCKET_POLICY_VIOLATION})
        else:
            response = JSONResponse({"detail": denial.detail}, denial.status_code)
            await response(scope, receive, send)

    def _check_access(self, request: HTTPConnection) -> _Denial | None:
        """Return the error response for `request`, or None if it is permitted."""
        if not self._has_permitted_origin(request):
            return _Denial(403, "This server answers no other web page, even on its own machine.")
        if not self._token and not _has_loopback_host(request):
            return _Denial(403, "This server answers only programs on its own machine, at 127.0.0.1 or localhost.")
        if self._token and not _has_token(request, self._token):
            return _Denial(
                401, 'Send the token of access.keys as "Authorization: Bearer TOKEN", or open /?token=TOKEN.'
            )
        if "transfer-encoding" in request.headers:
            return _Denial(411, "Send the body with a Content-Length.")
        if int(request.headers.get("content-length", 0)) > self._max_body_bytes:
            return _Denial(413, f"A request may have {self._max_body_bytes / 10**6:g} MB at most.")
        return None

    def _has_permitted_origin(self, request: HTTPConnection) -> bool:
        """Return whether `request` is same-origin, a navigation, or a WebSocket from one of `websocket_origins`."""
        headers = request.headers
        host = headers.get("host", "")
        origin = headers.get("origin", f"http://{host}")  # a client that is not a browser sends no Origin
        if request.scope["type"] == "websocket" and origin in self._websocket_origins:
            return True
        if origin not in (f"http://{host}", f"https://{host}"):
            return False
        is_navigation = headers.get("sec-fetch-dest") == "document"
        return is_navigation or headers.get("sec-fetch-site", "none") in ("none", "same-origin")


def _has_loopback_host(request: HTTPConnection) -> bool:
    host = request.headers.get("host", "")
    try:
        hostname = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    return is_loopback(hostname) or hostname == "::1"


def _has_token(request: HTTPConnection, token: str) -> bool:
    """Return whether `request` has `token` in its Authorization header, its query or its cookie."""
    _, _, bearer_token = request.headers.get("authorization", "").partition(" ")
    query_token = request.query_params.get("token", "")
    cookie_token = request.cookies.get(_TOKEN_COOKIE_NAME, "")
    return any(
        secrets.compare_digest(candidate.encode(errors="replace"), token.encode())
        for candidate in (bearer_token, query_token, cookie_token)
    )


def open_listener(host: str, port: int, key_directory: str | None, settings_section: str | None = None) -> HttpListener:
    """Bind a listening socket, and read the token unless `host` is on loopback.

    Parameters
    ----------
    host, port
        The IPv4 address or host name, and the port, to bind to.
    key_directory
        The directory from `affectloop keys`. Required unless `host` is on loopback.
    settings_section
        The section of lab.toml that sets `host` and `port`, for the error message. If None, a port that cannot be bound
        is replaced with any free port.

    Raises
    ------
    ServerError
        If the socket cannot be bound.
    SettingsError
        If a required token is missing or invalid.
    """
    token = None if is_loopback(host) else read_token(key_directory, host)
    try:
        server_socket = socket.create_server((host, port))
    except OSError as error:
        if settings_section is None and port:
            return open_listener(host, 0, key_directory)
        cause = (error.strerror or "").partition(" (")[0]
        raise ServerError(
            f"Cannot serve on {host}:{port}: {cause}. Stop the program that uses it, or set "
            f"host and port under [{settings_section or 'console'}] in lab.toml."
        ) from error
    # With Nagle's algorithm, each response on a keep-alive connection is delayed by 40 ms.
    server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return HttpListener(server_socket, token)


@contextlib.contextmanager
def serve_in_thread(
    app: ASGIApp, listener: HttpListener, max_body_bytes: int, websocket_origins: Collection[str] = ()
) -> Iterator[None]:
    """Serve `app` from a thread for the duration of a `with` block, and then close `listener`.

    `max_body_bytes` and `websocket_origins` are passed to `AccessControlMiddleware`.
    """
    config = uvicorn.Config(
        AccessControlMiddleware(app, listener.token, max_body_bytes, websocket_origins),
        lifespan="off",
        log_level="error",
        log_config=None,  # its errors then reach the session's log
        proxy_headers=False,
        timeout_keep_alive=60,
        ws_per_message_deflate=False,  # compressing takes longer than sending
    )
    server = uvicorn.Server(config)

    async def serve_until_exit() -> None:
        """Serve, and abort the connections that delay the shutdown. uvicorn's own timeout would print a traceback."""
        server_task = asyncio.create_task(server.serve([listener.socket]))
        while not server_task.done():
            is_shutting_down = server.should_exit
            await asyncio.wait([server_task], timeout=_SHUTDOWN_TIMEOUT_S)
            if is_shutting_down:
                for connection in list(server.server_state.connections):
                    connection.transport.abort()
        server_task.result()

    def run_event_loop() -> None:
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:  # ZeroMQ needs this kind on Windows
            runner.run(serve_until_exit())

    thread = threading.Thread(target=run_event_loop, name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
        listener.socket.close()
