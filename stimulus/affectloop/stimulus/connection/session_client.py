"""The presenter's connection to a session: markers and gaze go to acquisition, and the session's events come back."""

import contextlib
import math
import threading
import time
from collections.abc import Callable

import pylsl

from affectloop.core import subscribe
from affectloop.core.array_types import Float64Array
from affectloop.core.bus.presenter_protocol import PRESENTER_REPLACEMENT_TIMEOUT_S, GazeFormat
from affectloop.core.bus.protocol import PublishRequest
from affectloop.core.bus.request_client import BusRequestClient
from affectloop.core.config.settings import Settings
from affectloop.core.errors import StimulusError
from affectloop.core.events import Alarm, Command, Glance, Order, Quality, Recommendation, Session, Trial
from affectloop.core.markers import Marker, PresenterReport, build_owned_source_id, encode_marker
from affectloop.stimulus.connection.lsl_outlets import PresenterOutlets
from affectloop.stimulus.connection.stream_uploader import StreamUploader
from affectloop.stimulus.frame_loop import KEY_BY_ACTION

_TOPICS = ("session", "trial", "order", "recommendation", "command", "quality")
_SIGNAL_TIMEOUT_S = 2.5  # a quality event arrives each second, but only while the device sends samples
_ADMISSION_TIMEOUT_S = PRESENTER_REPLACEMENT_TIMEOUT_S + 1.0
_POLL_INTERVAL_S = 0.02


class LiveSessionClient:
    """Join the session at `settings.bus.address`, and track its progress. This implements `SessionClient`.

    All methods are called from the thread that draws the frames. `StreamUploader` has the only other thread.

    Parameters
    ----------
    settings
        The bus's address and keys, the outlets to open, and `source.wait_s`, the timeout for finding the session.
    stop_event
        Setting it ends the wait for a session.
    report
        Receives the message for the operator about samples that did not reach the recording.

    Attributes
    ----------
    session
        The event that announced the session's start.
    order
        The session's latest order, or None.
    last_trial
        The highest trial number in the session so far, or 0.
    used_images
        The image names of the session's trials.
    on_marker
        Called with each marker that is sent, and its LSL time.

    Raises
    ------
    StimulusError
        If no live session is running, or it already has a presenter.
    """

    session: Session

    def __init__(self, settings: Settings, stop_event: threading.Event, report: Callable[[str], None] = print) -> None:
        self.order: Order | None = None
        self.last_trial = 0
        self.used_images: set[str | None] = set()
        self.on_marker: Callable[[Marker, float], None] = lambda marker, timestamp: None
        self._settings = settings
        self._report = report
        self._recommendations: dict[int, str] = {}
        self._pending_keys: list[str] = []
        self._unannounced_order: Order | None = None
        self._order_marker_index = -1
        self._quality: Quality | None = None
        self._quality_received_at = -math.inf
        address = settings.bus.address
        keys_directory = settings.access.keys
        with contextlib.ExitStack() as cleanup:
            self._subscription = cleanup.enter_context(subscribe(*_TOPICS, address=address, keys=keys_directory))
            self._wait_for_session(stop_event)
            self._uploader = StreamUploader(address, keys_directory, self.session.session)
            cleanup.callback(self._uploader.close)
            self._wait_for_admission(stop_event)
            source_id = build_owned_source_id(self._uploader.presenter_id, self.session.session)
            self._outlets = PresenterOutlets(settings, source_id)
            cleanup.callback(self._outlets.close)
            self._request_client = cleanup.enter_context(contextlib.closing(BusRequestClient(address, keys_directory)))
            self.read_operator_keys()  # discards the commands that were sent to an earlier presenter
            self._cleanup = cleanup.pop_all()

    def schedule_order_report(self, order: Order) -> None:
        """Send `order` at the next call of `get_blocking_reason`, which returns a reason until it is recorded."""
        self._unannounced_order = order

    def send_marker(self, marker: Marker, timestamp: float) -> None:
        """Queue `marker` for the recording, with its LSL time `timestamp`."""
        self._enqueue_marker(marker, timestamp)

    def open_gaze_stream(self, rate_hz: float, screen_size_px: tuple[int, int]) -> None:
        """Describe the gaze stream. Call this once, before `record_gaze`."""
        gaze_format = GazeFormat(rate_hz, screen_size_px)
        self._uploader.gaze_format = gaze_format
        self._outlets.open_gaze_outlet(gaze_format)

    def record_gaze(self, samples: Float64Array) -> None:
        """Queue rows of LSL time, and x and y in pixels from the screen's top left corner, for the recording."""
        if len(samples):
            self._uploader.add_gaze(samples)
            self._outlets.push_gaze(samples)

    def get_blocking_reason(self, for_trial: bool) -> str | None:
        """Return a sentence that says why the presentation must wait, or None, as in `SessionClient`.

        This also reads the session's events, and sends a scheduled order report.
        """
        self.poll_events()
        if self._unannounced_order:
            order_report = PresenterReport(self._unannounced_order)
            self._order_marker_index = self._enqueue_marker(order_report, pylsl.local_clock())
            self._unannounced_order = None
        if self._uploader.status != "connected" or self._uploader.recorded_marker_count <= self._order_marker_index:
            return "The recording has not connected."
        if not for_trial:
            return None
        if not self._quality or time.monotonic() - self._quality_received_at > _SIGNAL_TIMEOUT_S:
            return "The recording has no signal."
        return "The recording is warming up." if self._quality.warm_up_left_s else None

    def get_recommendation(self, trial: int) -> str | None:
        """Read the session's events, and return the name of the image that is recommended for `trial`, or None."""
        self.poll_events()
        return self._recommendations.get(trial)

    def publish_gaze_position(self, trial: int, x: float, y: float) -> None:
        """Publish the gaze position, as fractions of the image's width and height. This never blocks."""
        glance = Glance(session=self.session.session, trial=trial, x=x, y=y)
        self._request_client.send_nowait(PublishRequest(glance))

    def publish_alarm(self, message: str) -> None:
        """Publish `message` as an alarm with the code "stream". This never blocks, and the alarm may be lost."""
        alarm = Alarm(session=self.session.session, code="stream", message=message)
        self._request_client.send_nowait(PublishRequest(alarm))

    def read_operator_keys(self) -> list[str]:
        """Return the operator's commands since the last call, as the keys with the same effect."""
        self.poll_events()
        keys = self._pending_keys
        self._pending_keys = []
        return keys

    def poll_events(self, timeout_s: float = 0.0) -> None:
        """Handle the session's pending events, waiting up to `timeout_s` for the first.

        Call this once per frame: the signal timeout counts from the moment at which a quality event is read.

        Raises
        ------
        StimulusError
            If the session has ended, or another presenter has replaced this one.
        """
        self._read_events(timeout_s)
        if self._uploader.failure:
            raise self._uploader.failure
        if self._uploader.status == "busy":
            raise StimulusError("Another presenter has joined this session while this one could not be reached.")

    def close(self) -> None:
        """Wait up to `source.wait_s` for the pending samples to be recorded, as acquisition may be restarting."""
        with self._cleanup:
            self._uploader.request_finish()
            deadline = time.monotonic() + self._settings.source.wait_s
            while self._is_uploading() and time.monotonic() < deadline:
                event = self._subscription.receive(_POLL_INTERVAL_S)
                self._handle_event(event)
            has_lost_gaze = self._uploader.pending_gaze_count > 0 and not self._subscription.finished
            if self._uploader.pending_marker_count or has_lost_gaze:
                self._report(
                    f"The recording has not confirmed the last {self._uploader.pending_marker_count} markers and "
                    f"{self._uploader.pending_gaze_count} gaze samples. presentation.jsonl has the markers."
                )

    def _is_uploading(self) -> bool:
        """Return whether the uploader may still deliver samples or its final upload."""
        uploader = self._uploader
        if self._subscription.finished:
            return False
        has_pending_samples = uploader.pending_marker_count + uploader.pending_gaze_count > 0
        return uploader.status == "connected" or (uploader.status == "disconnected" and has_pending_samples)

    def _enqueue_marker(self, marker: Marker, timestamp: float) -> int:
        """Pass `marker` to the outlet, the uploader and `on_marker`, and return its index in the upload."""
        text = encode_marker(marker)
        self._outlets.push_marker(text, timestamp)
        index = self._uploader.add_marker(text, timestamp)
        self.on_marker(marker, timestamp)
        return index

    def _wait_for_session(self, stop_event: threading.Event) -> None:
        """Read the session's stored events. Raise StimulusError if there are none within `source.wait_s`."""
        deadline = time.monotonic() + self._settings.source.wait_s
        # A bus accepts subscribers just before its first event, so being caught up is not sufficient.
        while not (self._subscription.caught_up and self._subscription.seq):
            self._read_events(_POLL_INTERVAL_S)
            if stop_event.is_set() or time.monotonic() > deadline:
                keys_hint = ", with the same access.keys" if self._settings.access.keys else ""
                raise StimulusError(
                    f"No session is running at {self._settings.bus.address}. Start `affectloop run` first{keys_hint}."
                )

    def _wait_for_admission(self, stop_event: threading.Event) -> None:
        """Raise StimulusError if the session rejects this presenter.

        If acquisition does not reply, this returns, and `get_blocking_reason` reports the missing connection.
        """
        deadline = time.monotonic() + _ADMISSION_TIMEOUT_S
        while (
            self._uploader.status in ("disconnected", "busy")
            and time.monotonic() < deadline
            and not stop_event.is_set()
        ):
            self._read_events(_POLL_INTERVAL_S)
        if self._uploader.status == "not_live":
            raise StimulusError(
                f"The session at {self._settings.bus.address} is a demo or a replay. Stop it, and start "
                "`affectloop run`."
            )
        if self._uploader.status == "busy":
            raise StimulusError("Another presenter is running for this session. Quit it with Esc first.")

    def _read_events(self, timeout_s: float) -> None:
        event = self._subscription.receive(timeout_s)
        while event:
            self._handle_event(event)
            event = self._subscription.receive(0.0)
        if self._subscription.finished:
            raise StimulusError(
                "The session has ended. To continue it, run `affectloop run --resume SESSION` and then `present`."
            )

    def _handle_event(self, event: object) -> None:
        if isinstance(event, Session) and event.state == "started":
            self.session = event
        elif isinstance(event, Session):
            self.last_trial = max(self.last_trial, event.last_trial or 0)
        elif isinstance(event, Quality):
            self._quality = event
            self._quality_received_at = time.monotonic()
        elif isinstance(event, Trial):
            self.last_trial = max(self.last_trial, event.trial)
            self.used_images.add(event.image)
        elif isinstance(event, Recommendation):
            self._recommendations[event.trial] = event.image
        elif isinstance(event, Command) and event.action in KEY_BY_ACTION:
            self._pending_keys.append(KEY_BY_ACTION[event.action])
        elif isinstance(event, Order):
            self.order = event
