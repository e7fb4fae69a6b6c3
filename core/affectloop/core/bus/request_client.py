"""The client through which affectloop's other processes publish events and query acquisition's progress."""

import contextlib
import threading

import msgspec
import zmq

from affectloop.core.bus import protocol
from affectloop.core.bus.subscriber import connect_socket
from affectloop.core.events import encode_json

REPLY_TIMEOUT_MS = 1000


class BusRequestClient:
    """Send requests to the bus's journal port, one at a time. Not thread-safe.

    Parameters
    ----------
    address
        The bus's broadcast address.
    key_directory
        The directory from `affectloop keys`. Required unless `address` is on loopback.
    """

    def __init__(self, address: str, key_directory: str | None = None) -> None:
        socket_options = {zmq.IMMEDIATE: 1, zmq.SNDTIMEO: REPLY_TIMEOUT_MS, zmq.RCVTIMEO: REPLY_TIMEOUT_MS}
        self._socket = connect_socket(zmq.DEALER, address, key_directory, socket_options)

    def send_request(self, request: protocol.PublishRequest | protocol.ProgressRequest) -> protocol.BusReceipt | None:
        """Send `request`, and return the receipt, or None if sending or receiving exceeds `REPLY_TIMEOUT_MS`."""
        self._discard_replies()
        try:
            self._socket.send(encode_json(request))
            reply = self._socket.recv()
        except zmq.Again:
            return None
        return msgspec.json.decode(reply, type=protocol.BusReceipt)

    def send_with_retry(self, request: protocol.PublishRequest, stop: threading.Event) -> None:
        """Repeat `request` until the bus replies or `stop` is set. The bus drops a repeated outcome or command."""
        while True:
            receipt = self.send_request(request)
            if receipt is not None or stop.is_set():
                return

    def send_nowait(self, request: protocol.PublishRequest) -> None:
        """Send `request` without blocking or waiting for a reply. It is lost if the bus is unreachable."""
        self._discard_replies()
        with contextlib.suppress(zmq.Again):
            self._socket.send(encode_json(request), zmq.NOBLOCK)

    def _discard_replies(self) -> None:
        """Discard the replies to earlier requests, so that none is mistaken for the next reply."""
        while self._socket.poll(0):
            self._socket.recv()

    def close(self) -> None:
        """Close the socket."""
        self._socket.close()
