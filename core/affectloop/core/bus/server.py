"""The event bus's server, which runs in the acquisition process.

It appends each durable event to the journal, broadcasts every event on a PUB socket, and serves subscribers and
requests on a ROUTER socket at the next port.
"""

import contextlib
import logging
import random
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from socket import gethostbyname

import msgspec
import zmq

from affectloop.core.bus import protocol
from affectloop.core.bus.address import is_loopback, parse_endpoints
from affectloop.core.bus.authentication import ZapAuthenticator
from affectloop.core.bus.journal import Journal
from affectloop.core.bus.presenter_probe import PresenterConnectionProbe
from affectloop.core.bus.presenter_protocol import Upload, UploadHandler, UploadReceipt
from affectloop.core.bus.recommendation_blinder import RecommendationBlinder
from affectloop.core.bus.trial_ledger import OutcomeHandler, TrialLedger
from affectloop.core.errors import BusError
from affectloop.core.events import (
    LIVE_TOPICS,
    Alarm,
    Command,
    Epoch,
    Event,
    Heartbeat,
    Recommendation,
    Session,
    Valence,
    encode_json,
)

MAX_BATCH_EVENT_COUNT = 200
MIN_BOUND_DURATION_S = 0.15  # enough for a subscriber that was waiting for the bus to connect
LINGER_MS = 2000
_BROADCAST_LINGER_MS = 100
_MAX_QUEUED_MESSAGE_COUNT = 64  # per peer of the journal socket
_SLOW_SUBSCRIBER_RETRY_MS = 10
_MAX_REQUEST_BYTES = 16 << 20  # an order of 10,000 images with long names has several MB
_WAKEUP_ENDPOINT = "inproc://wakeup"
_FALLBACK_PORTS = range(20000, 30000, 2)  # a bus uses two consecutive ports
_FALLBACK_ATTEMPT_COUNT = 50
_LAST_FRAME_FLAGS = int(zmq.NOBLOCK)
_MORE_FRAMES_FLAGS = int(zmq.NOBLOCK | zmq.SNDMORE)

_request_decoder = msgspec.json.Decoder(protocol.BusRequest | Upload)

logger = logging.getLogger(__name__)


@dataclass
class _SubscriberCursor:
    """A subscriber's position in the journal."""

    topics: frozenset[str]
    seq: int  # the events up to this number have been sent
    next_heartbeat_time: float = 0.0  # `time.monotonic`


class Bus:
    """Publish a session's events, and serve its journal to subscribers.

    The constructor binds the ports, so that a busy address is detected before a session starts. `open` starts the
    server thread. A subscriber that does not read never blocks publishing, because the bus keeps only its position in
    the journal.

    Parameters
    ----------
    address
        The broadcast address, such as ``tcp://127.0.0.1:5640``. The journal is served at the next port.
    key_directory
        The directory from `affectloop keys`. Required unless `address` is on loopback.

    Attributes
    ----------
    address
        The broadcast endpoint.

    Raises
    ------
    BusError
        If a port cannot be bound.
    SettingsError
        If `address` is malformed, or a required key is missing or invalid.
    """

    def __init__(self, address: str, key_directory: str | None = None) -> None:
        broadcast_endpoint, journal_endpoint = parse_endpoints(address)
        self._authenticator = None if is_loopback(broadcast_endpoint) else ZapAuthenticator(key_directory, address)
        self.address = broadcast_endpoint
        self._sample_count = 0
        self._signal_time_s: float | None = None
        self._upload_handler: UploadHandler | None = None
        self._rejects_uploads = False
        self._presenter_probe = PresenterConnectionProbe(self._send_probe, is_loopback(broadcast_endpoint))
        self._context = zmq.Context()
        self._broadcast_socket = self._context.socket(zmq.PUB)
        self._journal_socket = self._context.socket(zmq.ROUTER)
        self._journal_socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self._journal_socket.setsockopt(zmq.SNDHWM, _MAX_QUEUED_MESSAGE_COUNT)
        self._journal_socket.setsockopt(zmq.MAXMSGSIZE, _MAX_REQUEST_BYTES)
        if self._authenticator:
            self._authenticator.configure_server_sockets(self._context, self._broadcast_socket, self._journal_socket)
        try:
            _bind_socket(self._broadcast_socket, broadcast_endpoint)
            _bind_socket(self._journal_socket, journal_endpoint)
        except (zmq.ZMQError, OSError) as error:
            if self._authenticator:
                self._authenticator.close()
            self._context.destroy(linger=0)
            cause = error.strerror.partition(" (")[0] if error.strerror else error
            raise BusError(
                f"Cannot open the bus at {address} (it needs that port and the next): {cause}. "
                "Stop the other session, or set bus.address in lab.toml."
            ) from error
        # Only the server thread may use the journal socket. Other threads interrupt its poll through this pair.
        self._wakeup_sender = self._context.socket(zmq.PAIR)
        self._wakeup_receiver = self._context.socket(zmq.PAIR)
        self._wakeup_receiver.bind(_WAKEUP_ENDPOINT)
        self._wakeup_sender.connect(_WAKEUP_ENDPOINT)
        self._bind_time = time.monotonic()
        self._lock = threading.Condition()
        self._subscribers: dict[bytes, _SubscriberCursor] = {}
        self._blinder = RecommendationBlinder()
        self._command_ids: set[str] = set()
        self._has_ended = False
        self._is_stopping = False
        self._server_thread: threading.Thread | None = None

    @property
    def sample_count(self) -> int:
        """The number of samples that acquisition has processed. A lockstep player waits on this count."""
        return self._sample_count

    @property
    def signal_time_s(self) -> float | None:
        """The session time of the latest signal sample, or None before the first."""
        return self._signal_time_s

    def open(
        self,
        journal: Journal,
        session_id: str,
        is_simulated: bool,
        handle_outcome: OutcomeHandler,
        earlier_events: Iterable[Event] = (),
    ) -> None:
        """Attach a session, and start the server thread. Call this once, before `publish_event`.

        Parameters
        ----------
        journal
            The session's journal.
        session_id, is_simulated
            The values of each event's `session` and `simulated` fields.
        handle_outcome
            Is called once per trial with its epoch and its outcome, while the bus's lock is held.
        earlier_events
            The events that a resumed session's journal already has. `handle_outcome` receives their outcomes too.
        """
        self._journal = journal
        self._session_id = session_id
        self._is_simulated = is_simulated
        self._ledger = TrialLedger(handle_outcome)
        for event in earlier_events:
            self._register_event(event, None)
        self._has_ended = False  # a session that had ended can be resumed
        # A resume holds the lock while it processes its recording, which delays the server thread's heartbeats.
        # This one restarts the supervisor's timeout for that period.
        self._publish_heartbeat()
        self._server_thread = threading.Thread(target=self._serve_requests, name="bus", daemon=True)
        self._server_thread.start()

    def publish_event(self, event: Event, arrival_time: float | None = None) -> Event | None:
        """Broadcast an event, and append it to the journal if its topic is durable. Any thread may call this.

        Parameters
        ----------
        event
            The event. The fields that the bus assigns are set in place.
        arrival_time
            For an epoch, the `time.perf_counter` at the arrival of its last sample.

        Returns
        -------
        Event or None
            The event as it was sent, which is a redacted copy for a blinded recommendation. None if a durable event was
            dropped, because it is a duplicate or the session has ended.
        """
        event.session = self._session_id
        event.simulated = self._is_simulated
        topic = event.topic
        with self._lock:
            if topic in LIVE_TOPICS:
                _send_frames(self._broadcast_socket, topic.encode(), encode_json(event))
                return event
            if self._has_ended:
                return None
            if self._is_duplicate(event):
                if isinstance(event, Recommendation):
                    self._blinder.restore_original(event)
                return None
            if isinstance(event, Valence):
                event.latency_ms = self._ledger.measure_latency_ms(event.trial)
            elif isinstance(event, Command) and event.time_s is None:
                event.time_s = self._signal_time_s
            published_event = self._blinder.redact_event(event)
            self._commit_event(published_event)
            if isinstance(event, Alarm):
                logger.warning("Alarm (%s): %s", event.code, event.message)
            self._register_event(event, arrival_time)
            self._lock.notify_all()
            return published_event

    def _is_duplicate(self, event: Event) -> bool:
        if isinstance(event, Command):
            return event.id in self._command_ids
        return self._ledger.is_duplicate(event)

    def _register_event(self, event: Event, arrival_time: float | None) -> None:
        """Update the state that depends on the published events. The lock must be held once the server runs."""
        self._ledger.register_event(event, arrival_time)
        self._blinder.register_event(event)
        if isinstance(event, Command):
            self._command_ids.add(event.id)
        elif isinstance(event, Session):
            self._has_ended = event.state == "ended"

    def update_progress(self, new_sample_count: int, signal_time_s: float | None) -> None:
        """Add `new_sample_count` to `sample_count`, and set `signal_time_s`.

        This takes no lock, so call it from one thread at a time.
        """
        self._signal_time_s = signal_time_s
        self._sample_count += new_sample_count

    def accept_uploads(self, handler: UploadHandler) -> None:
        """Pass presenters' uploads to `handler` from now on. Until this call, an upload gets no reply."""
        self._upload_handler = handler

    def reject_uploads(self) -> None:
        """Reply "not_live" to every upload from now on. This takes precedence over `accept_uploads`."""
        self._rejects_uploads = True

    def list_recommendations(self) -> list[Recommendation]:
        """Return the session's recommendations with all their fields, also if the session is blinded."""
        with self._lock:
            return self._blinder.list_originals()

    def lock_publishing(self) -> contextlib.AbstractContextManager[object]:
        """Return the bus's reentrant lock. Holding it blocks other threads' publishing and the replies to requests."""
        return self._lock

    def list_pending_epochs(self, min_age_s: float = 0.0) -> list[Epoch]:
        """Return the epochs that have waited at least `min_age_s` for their outcome, oldest first."""
        with self._lock:
            return self._ledger.list_pending_epochs(min_age_s)

    def wait_for_outcomes(self, timeout_s: float) -> None:
        """Block until every epoch has its outcome, or `timeout_s` has passed."""
        with self._lock:
            self._lock.wait_for(lambda: not self._ledger.has_pending_epochs, timeout_s)

    def close(self, grace_period_s: float = 0.0) -> None:
        """Send the subscribers their remaining events, stop the server thread, and release the ports.

        Parameters
        ----------
        grace_period_s
            How long to keep serving first, so that a subscriber can reconnect.
        """
        if self._context.closed:
            return
        if self._server_thread:
            remaining_bound_s = self._bind_time + MIN_BOUND_DURATION_S - time.monotonic()
            time.sleep(max(grace_period_s, remaining_bound_s))
            with self._lock:
                self._is_stopping = True
                self._wake_server_thread()
            self._server_thread.join()
        self._broadcast_socket.close(linger=_BROADCAST_LINGER_MS)
        if self._authenticator:
            self._authenticator.close()
        self._context.destroy(linger=LINGER_MS)

    def _commit_event(self, event: Event) -> None:
        """Append a durable event to the journal, and send it. The lock must be held."""
        payload = self._journal.append_event(event)
        _send_frames(self._broadcast_socket, event.topic.encode(), payload)
        if threading.current_thread() is self._server_thread:
            self._send_batches()
        else:
            self._wake_server_thread()

    def _wake_server_thread(self) -> None:
        with contextlib.suppress(zmq.Again):  # the queue is full of earlier wake-ups
            self._wakeup_sender.send(b"", zmq.NOBLOCK)

    def _serve_requests(self) -> None:
        """Run the server thread: send batches and heartbeats, and handle requests, until `close`."""
        poller = zmq.Poller()
        poller.register(self._journal_socket, zmq.POLLIN)
        poller.register(self._wakeup_receiver, zmq.POLLIN)
        next_heartbeat_time = 0.0
        shutdown_deadline = float("inf")
        while True:
            has_slow_subscriber = self._send_batches()
            now = time.monotonic()
            if self._is_stopping:
                shutdown_deadline = min(shutdown_deadline, now + LINGER_MS / 1000)
                if now > shutdown_deadline:
                    return
                if not has_slow_subscriber:
                    # A second pass sends the events that were published between the first pass and `close`.
                    has_unsent_events = self._send_batches()
                    if not has_unsent_events:
                        return
            if now >= next_heartbeat_time:
                next_heartbeat_time = now + protocol.HEARTBEAT_INTERVAL_S
                self._publish_heartbeat()
                self._check_presenter_connections()
            if has_slow_subscriber:
                timeout_ms = _SLOW_SUBSCRIBER_RETRY_MS
            else:
                timeout_ms = int((next_heartbeat_time - now) * 1000) + 1
            for socket, _ in poller.poll(timeout_ms):
                frames = socket.recv_multipart()
                if socket is self._journal_socket:
                    self._handle_request(peer=frames[0], payload=frames[-1])

    def _handle_request(self, peer: bytes, payload: bytes) -> None:
        """Handle one request on the journal socket. A malformed request is ignored."""
        try:
            request = _request_decoder.decode(payload)
        except msgspec.MsgspecError:
            return
        if isinstance(request, protocol.FollowRequest):
            is_same_session = request.session in (None, self._session_id)
            after_seq = max(request.after, 0) if is_same_session else 0
            self._subscribers[peer] = _SubscriberCursor(frozenset(request.topics), after_seq)
            return
        if isinstance(request, Upload):
            self._handle_upload(peer, request)
            return
        if isinstance(request, protocol.PublishRequest) and request.event.session == self._session_id:
            self.publish_event(request.event)
        with self._lock:  # a resume holds the lock while the count is incomplete
            receipt = protocol.BusReceipt(self.sample_count)
        with contextlib.suppress(zmq.ZMQError):  # the peer repeats a request that gets no reply
            _send_frames(self._journal_socket, peer, encode_json(receipt))

    def _handle_upload(self, peer: bytes, upload: Upload) -> None:
        if upload.session != self._session_id:
            return
        receipt = None
        if self._rejects_uploads:
            receipt = UploadReceipt("not_live", upload.sent_at)
        elif self._upload_handler:
            self._presenter_probe.register_upload(upload.presenter_id, peer)
            receipt = self._upload_handler.handle_upload(upload)
        if receipt:
            with contextlib.suppress(zmq.ZMQError):  # the presenter repeats an upload that gets no reply
                _send_frames(self._journal_socket, peer, encode_json(receipt))

    def _send_probe(self, peer: bytes) -> None:
        _send_frames(self._journal_socket, peer, b"")

    def _publish_heartbeat(self) -> None:
        self.publish_event(Heartbeat(latest=dict(self._journal.last_seq_by_topic)))

    def _check_presenter_connections(self) -> None:
        if self._upload_handler:
            for presenter_id in self._presenter_probe.poll_disconnections():
                self._upload_handler.handle_disconnection(presenter_id)

    def _send_batches(self) -> bool:
        """Send each subscriber its unsent events, or a heartbeat. Return whether any subscriber's queue is full."""
        has_slow_subscriber = False
        for peer, subscriber in list(self._subscribers.items()):
            try:
                while self._send_next_batch(peer, subscriber):
                    pass
            except zmq.Again:
                has_slow_subscriber = True
            except zmq.ZMQError:
                del self._subscribers[peer]
        return has_slow_subscriber

    def _send_next_batch(self, peer: bytes, subscriber: _SubscriberCursor) -> bool:
        """Send one batch if one is due, and advance the cursor. Return whether the journal has further events."""
        with self._lock:
            last_seq = self._journal.last_seq
            has_ended = self._has_ended
            until_seq = min(last_seq, subscriber.seq + MAX_BATCH_EVENT_COUNT)
            payloads = self._journal.read_payloads(subscriber.seq, until_seq, subscriber.topics)
        now = time.monotonic()
        must_announce_end = has_ended and subscriber.seq < last_seq
        if payloads or must_announce_end or now >= subscriber.next_heartbeat_time:
            is_last_batch = has_ended and until_seq == last_seq
            header = protocol.EventBatchHeader(self._session_id, until_seq, is_last_batch)
            _send_frames(self._journal_socket, peer, encode_json(header), *payloads)
            subscriber.next_heartbeat_time = now + protocol.HEARTBEAT_INTERVAL_S / 2
        subscriber.seq = max(subscriber.seq, until_seq)
        return until_seq < last_seq


def _bind_socket(socket: zmq.Socket[bytes], endpoint: str) -> None:
    """Bind to a TCP endpoint. Its host is resolved here, because ZeroMQ accepts a host name only for connecting."""
    host, _, port = endpoint.removeprefix("tcp://").partition(":")
    socket.bind(f"tcp://{gethostbyname(host)}:{port}")


def _send_frames(socket: zmq.Socket[bytes], *frames: bytes) -> None:
    """Send one multipart message without blocking.

    `send_multipart` is slower: it spends more time on each frame's flags than on sending the frame.
    """
    for frame in frames[:-1]:
        socket.send(frame, _MORE_FRAMES_FLAGS)
    socket.send(frames[-1], _LAST_FRAME_FLAGS)


def bind_bus_with_fallback(preferred_address: str, key_directory: str | None = None) -> Bus:
    """Bind a bus at `preferred_address`, or on random free loopback ports if that fails.

    The parameters are those of `Bus`. If no fallback port is free either, the original `BusError` is raised.
    """
    try:
        return Bus(preferred_address, key_directory)
    except BusError:
        for port in random.sample(_FALLBACK_PORTS, _FALLBACK_ATTEMPT_COUNT):
            with contextlib.suppress(BusError):
                return Bus(f"tcp://127.0.0.1:{port}")
        raise
