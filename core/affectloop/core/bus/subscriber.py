"""The client through which an app receives the bus's events. It depends only on pyzmq and msgspec."""

import contextlib
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, Literal, Self, overload

import msgspec
import zmq

from affectloop.core.bus import protocol
from affectloop.core.bus.address import DEFAULT_ADDRESS, is_loopback, parse_endpoints
from affectloop.core.bus.authentication import read_curve_client_options
from affectloop.core.bus.event_compatibility import IncompatibleEventError, decode_newer_event
from affectloop.core.errors import SettingsError
from affectloop.core.events import DURABLE_TOPICS, LIVE_TOPICS, Event, Valence, decode_event, encode_json

RESUBSCRIBE_TIMEOUT_S = 3 * protocol.HEARTBEAT_INTERVAL_S
KeyDirectory = str | Path | None
_batch_header_decoder = msgspec.json.Decoder(protocol.EventBatchHeader)
# A machine that loses power does not close its connections. A SUB socket sends nothing, so without TCP keepalive it
# would never detect the failure and reconnect.
_KEEPALIVE_OPTIONS = {zmq.TCP_KEEPALIVE: 1, zmq.TCP_KEEPALIVE_IDLE: 2, zmq.TCP_KEEPALIVE_INTVL: 1}


def connect_socket(
    socket_type: int, address: str, key_directory: KeyDirectory, options: dict[zmq.SocketOption, int]
) -> zmq.Socket[bytes]:
    """Create a socket, and connect it to the bus.

    Parameters
    ----------
    socket_type
        The ZeroMQ socket type. `zmq.SUB` connects to the broadcast port, and any other type to the journal port.
    address
        The bus's broadcast address.
    key_directory
        The directory from `affectloop keys`. Required unless `address` is on loopback.
    options
        Additional socket options.

    Raises
    ------
    SettingsError
        If `address` is malformed, or a required key is missing or invalid.
    """
    broadcast_endpoint, journal_endpoint = parse_endpoints(address)
    all_options: dict[zmq.SocketOption, int | bytes] = {zmq.LINGER: 0, zmq.RECONNECT_IVL: 50, **options}
    if not is_loopback(broadcast_endpoint):
        all_options |= _KEEPALIVE_OPTIONS | read_curve_client_options(key_directory, address)
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(socket_type)
    for option, value in all_options.items():
        socket.setsockopt(option, value)
    socket.connect(broadcast_endpoint if socket_type == zmq.SUB else journal_endpoint)
    return socket


class Subscription[E: Event]:
    """A stream of events for `for` and `async for`. Create it with `subscribe`, and use it from one thread.

    Attributes
    ----------
    session
        The id of the session whose events are being received, or None while it is unknown.
    seq
        The number up to which the journal has been fetched. Fetched events may still wait to be returned.
    """

    def __init__(
        self, topics: tuple[str, ...], address: str, session: str | None, after: int, follow: bool, keys: KeyDirectory
    ) -> None:
        known_topics = DURABLE_TOPICS + LIVE_TOPICS
        for topic in topics:
            if topic not in known_topics:
                raise SettingsError(f'There is no topic "{topic}". Choose from {", ".join(known_topics)}.')
        self.session = session
        self.seq = after
        self._durable_topics = [topic for topic in topics if topic in DURABLE_TOPICS]
        self._follows_next_session = follow
        self._has_ended = False
        self._is_at_journal_end = False
        self._queued_events: deque[Any] = deque()
        self._poller = zmq.Poller()
        # The receive queue is unlimited: ZeroMQ's I/O thread fills it while the app is busy, so a slow app still has
        # every event when the bus closes.
        self._journal_socket = connect_socket(zmq.DEALER, address, keys, {zmq.RCVHWM: 0, zmq.SNDHWM: 1})
        self._poller.register(self._journal_socket, zmq.POLLIN)
        live_topics = [topic for topic in topics if topic in LIVE_TOPICS]
        if live_topics:
            broadcast_socket = connect_socket(zmq.SUB, address, keys, {})
            self._poller.register(broadcast_socket, zmq.POLLIN)
            for topic in live_topics:
                broadcast_socket.subscribe(topic)
        self._send_follow_request()

    @property
    def finished(self) -> bool:
        """Whether the session has ended and every event has been returned. Always False with `follow`."""
        return self._has_ended and not self._follows_next_session and not self._queued_events

    @property
    def caught_up(self) -> bool:
        """Whether every event that the journal had at the bus's last message has been returned."""
        return self._is_at_journal_end and not self._queued_events

    def receive(self, timeout_s: float) -> E | None:
        """Return the next event, or None if none came within `timeout_s` or the session is finished.

        Raises
        ------
        BusError
            If the next event is incompatible with this client. The next call returns the event after it.
        """
        deadline = time.monotonic() + timeout_s
        while not self._queued_events and not self.finished:
            remaining_s = deadline - time.monotonic()
            poll_timeout_s = max(0, min(remaining_s, protocol.HEARTBEAT_INTERVAL_S))
            readable_sockets = self._poller.poll(math.ceil(poll_timeout_s * 1000))
            self._receive_messages(readable_sockets)
            if remaining_s <= 0:
                break
        event = self._queued_events.popleft() if self._queued_events else None
        if type(event) is IncompatibleEventError:
            raise event
        return event

    def __iter__(self) -> Iterator[E]:
        """Yield the events until the session is finished, and then close the subscription."""
        while not self.finished:
            event = self.receive(1.0)
            if event is not None:
                yield event
        self.close()

    async def __aiter__(self) -> AsyncIterator[E]:
        """Yield the events as `__iter__` does, without blocking the event loop."""
        while not self.finished:
            event = self.receive(0)
            if event is not None:
                yield event
            elif not self.finished and not self._poller.poll(0):  # ZeroMQ's descriptors are edge-triggered
                descriptors = [socket.FD for socket, _ in self._poller.sockets]
                await _wait_until_readable(descriptors)
        self.close()

    def close(self) -> None:
        """Close the sockets."""
        for socket, _ in self._poller.sockets:
            socket.close()

    def __enter__(self) -> Self:
        """Return the subscription."""
        return self

    def __exit__(self, *_: object) -> None:
        """Close the subscription."""
        self.close()

    def __del__(self) -> None:
        """Close the sockets of a subscription whose loop was left with `break`."""
        if hasattr(self, "_poller"):  # absent if the constructor rejected a topic
            self.close()

    def _send_follow_request(self) -> None:
        self._last_contact_time = time.monotonic()
        request = protocol.FollowRequest(self._durable_topics, self.session, self.seq)
        with contextlib.suppress(zmq.Again):  # an earlier request is still queued, which is sufficient
            self._journal_socket.send(encode_json(request), zmq.NOBLOCK)

    def _receive_messages(self, readable_sockets: list[tuple[Any, int]]) -> None:
        """Read one message from each readable socket, and subscribe again if the bus has been silent."""
        for socket, _ in readable_sockets:
            first_frame, *payloads = socket.recv_multipart()
            if socket is self._journal_socket:
                self._handle_batch(_batch_header_decoder.decode(first_frame), payloads)
            else:
                self._enqueue_events(payloads[:1], minimum_seq=0)
        if time.monotonic() - self._last_contact_time > RESUBSCRIBE_TIMEOUT_S:
            self._send_follow_request()

    def _handle_batch(self, header: protocol.EventBatchHeader, payloads: list[bytes]) -> None:
        self._last_contact_time = time.monotonic()
        if self.session not in (None, header.session):
            if not self._follows_next_session:  # the new session's events may be another participant's
                self._has_ended = True
                return
            self.seq = 0
        self._is_at_journal_end = not payloads
        # After a repeated request, the bus may send events again that have been received already.
        self._enqueue_events(payloads, minimum_seq=self.seq + 1)
        self.session = header.session
        self.seq = max(self.seq, header.seq)
        self._has_ended = header.ended

    def _enqueue_events(self, payloads: list[bytes], minimum_seq: int) -> None:
        event: Event | IncompatibleEventError | None
        for payload in payloads:
            try:
                event = decode_event(payload)
            except msgspec.ValidationError:
                event = decode_newer_event(payload)
            if event is not None and event.seq >= minimum_seq:
                self._queued_events.append(event)


async def _wait_until_readable(descriptors: list[int]) -> None:
    """Wait until a descriptor is readable, or for one heartbeat interval at most.

    The descriptors are registered with the event loop for this wait only. A registration that outlived its socket would
    block notifications for the next socket with the same descriptor.
    """
    import asyncio

    loop = asyncio.get_running_loop()
    wakeup = asyncio.Event()
    try:
        for descriptor in descriptors:
            loop.add_reader(descriptor, wakeup.set)
    except NotImplementedError:  # the default event loop on Windows has no `add_reader`
        await asyncio.to_thread(zmq.select, descriptors, [], [], protocol.HEARTBEAT_INTERVAL_S)
        return
    timer = loop.call_later(protocol.HEARTBEAT_INTERVAL_S, wakeup.set)
    try:
        await wakeup.wait()
    finally:
        timer.cancel()
        for descriptor in descriptors:
            loop.remove_reader(descriptor)


@overload
def subscribe(
    topic: Literal["valence"],
    /,
    *,
    address: str = ...,
    session: str | None = ...,
    after: int = ...,
    follow: bool = ...,
    keys: KeyDirectory = ...,
) -> Subscription[Valence]: ...
@overload
def subscribe(
    *topics: str,
    address: str = ...,
    session: str | None = ...,
    after: int = ...,
    follow: bool = ...,
    keys: KeyDirectory = ...,
) -> Subscription[Event]: ...
def subscribe(
    *topics: str,
    address: str = DEFAULT_ADDRESS,
    session: str | None = None,
    after: int = 0,
    follow: bool = False,
    keys: KeyDirectory = None,
) -> Subscription[Any]:
    """Subscribe to a session's events.

    Every durable event is delivered once and in order, also if the app starts late, is slow or loses its connection.
    Iteration waits for a session to start, and ends when that session ends.

    Parameters
    ----------
    *topics
        The topics, as docs/events.md lists them. Without any, all durable topics are delivered.
    address
        The `bus.address` of the lab's settings.
    session, after
        The `session` and `seq` of the last event that an earlier run of the app processed.
    follow
        Whether to continue with the next session instead of ending.
    keys
        The directory from `affectloop keys`, for a bus that is not on loopback.

    Returns
    -------
    Subscription
        An iterable and asynchronous iterable of the events.

    Raises
    ------
    AffectloopError
        If a topic is unknown, `address` is malformed, or a required key is missing or invalid.
    """
    return Subscription(topics or DURABLE_TOPICS, address, session, after, follow, keys)
