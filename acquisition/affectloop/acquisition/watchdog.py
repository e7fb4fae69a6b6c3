"""The main loop of a live acquisition, with the checks that depend on real time.

The engine reads no clock. Each decision made here is recorded as an internal marker or written to the journal, so that
a replay can repeat it.
"""

import contextlib
import math
import threading
import time
from collections.abc import Iterable, Iterator

import pylsl

from affectloop.acquisition.engine import DEADLINE_GRACE_S
from affectloop.acquisition.formats.xdf.recorder import XdfRecorder
from affectloop.acquisition.lsl.input_buffer import InputBuffer
from affectloop.acquisition.lsl.stream_manager import LslStreamManager
from affectloop.acquisition.presenter_receiver import PresenterReceiver, SampleCounts
from affectloop.acquisition.records import ClockOffset, Record, StreamHeader, build_text_sample
from affectloop.acquisition.session_publisher import SessionPublisher
from affectloop.acquisition.signal_monitor import SignalMonitor
from affectloop.acquisition.stream_selection import INTERNAL_STREAM_NAME
from affectloop.acquisition.trials.clock_validation import MarkerClockMonitor
from affectloop.core.bus.server import Bus
from affectloop.core.clock import SIGNAL_SILENCE_TIMEOUT_S
from affectloop.core.events import Alarm
from affectloop.core.markers import Marker, PresenterDisconnected, SignalMismatch, SignalTimeout, encode_marker
from affectloop.core.session.directory import SessionInfo

DECODER_TIMEOUT_S = 10.0
POLL_INTERVAL_S = 0.1
_QUALITY_INTERVAL_S = 1.0
_MARKER_STREAM_TIMEOUT_S = 20.0
_PRESENTER_SILENCE_TIMEOUT_S = 5.0
_STALL_RECOVERY_S = 0.5


class AcquisitionWatchdog:
    """Record and process each arriving record, and publish the alarms that depend on real time.

    The main thread calls the public methods. Records arrive on the inlets' threads and on the bus's thread, and a lock
    ensures that they are processed in the order of the recording. docs/concurrency.md gives the lock order.

    Parameters
    ----------
    stream_manager
        The source of the LSL streams.
    recorder
        Writes each record to the session's XDF file.
    publisher
        Processes each record after it is written.
    bus
        Receives the alarms and the quality events, and delivers the presenter's uploads.
    info
        The session's metadata.
    """

    def __init__(
        self,
        stream_manager: LslStreamManager,
        recorder: XdfRecorder,
        publisher: SessionPublisher,
        bus: Bus,
        info: SessionInfo,
    ) -> None:
        self._stream_manager = stream_manager
        self._recorder = recorder
        self._publisher = publisher
        self._bus = bus
        self._info = info
        self._signal_monitor = SignalMonitor(info.settings, info.montage) if info.is_live else None
        self._lock = threading.RLock()
        self._clock_monitor = MarkerClockMonitor()
        self._internal_stream_id: int | None = None
        self._silence_alarm_sent = False
        self._presenter_receiver: PresenterReceiver | None = None
        self._presenter_alarm_sent = False

    @contextlib.contextmanager
    def receive_presenter_uploads(self, sample_counts: SampleCounts) -> Iterator[None]:
        """Record the presenter's uploads for the duration of a `with` block.

        `sample_counts` gives the samples that the recording already has, from `count_uploaded_samples`.
        """
        receiver = PresenterReceiver(
            self._info.id,
            self._info.settings.source.stream,
            self._stream_manager.allocate_stream_id,
            self._handle_record,
            lambda: self.record_marker(PresenterDisconnected()),
            sample_counts,
        )
        with contextlib.closing(receiver):
            self._presenter_receiver = receiver
            self._bus.accept_uploads(receiver)
            yield

    def run(self, input_buffer: InputBuffer, stop: threading.Event) -> None:
        """Handle the records of `input_buffer`, and run the periodic checks until `stop` is set.

        The stream manager must have been started with `input_buffer.add_record`. An exception from an inlet's thread or
        from an upload is raised here.
        """
        input_buffer.attach_handler(self._handle_record)
        self._publish_alarms(input_buffer.alarms)
        next_quality_time = 0.0
        marker_stream_deadline = time.monotonic() + _MARKER_STREAM_TIMEOUT_S
        while True:
            self._publish_alarms(self._stream_manager.poll_streams())
            now = time.monotonic()
            is_quality_due = now >= next_quality_time
            signal_reader = self._stream_manager.signal_reader
            if not signal_reader.header.timing.is_lockstep:
                silence_s = now - signal_reader.last_sample_time
                self._check_signal_silence(silence_s, should_record_timeout=is_quality_due)
                self._check_decoder_timeout()
            self._publisher.report_storage()
            self._check_signal_mismatch()
            self._check_presenter()
            if is_quality_due:
                next_quality_time = now + _QUALITY_INTERVAL_S
                self._publish_quality()
            if now >= marker_stream_deadline:
                marker_stream_deadline = math.inf
                self._check_marker_source()
            stop.wait(POLL_INTERVAL_S)
            self._check_process_stall(time.monotonic() - now)
            if stop.is_set():
                return

    def record_marker(self, marker: Marker) -> None:
        """Record and process an internal `marker`, on a stream that exists only in the recording. Thread-safe."""
        with self._lock:
            now = pylsl.local_clock()
            if self._internal_stream_id is None:
                self._internal_stream_id = self._stream_manager.allocate_stream_id()
                info = pylsl.StreamInfo(INTERNAL_STREAM_NAME, "Markers", 1, 0.0, "string", INTERNAL_STREAM_NAME)
                header = StreamHeader.from_xml(self._internal_stream_id, "markers", info.as_xml())
                self._handle_record(header, now)
                self._handle_record(ClockOffset(self._internal_stream_id, now, 0.0), now)
            sample = build_text_sample(self._internal_stream_id, now, encode_marker(marker))
            self._handle_record(sample, now)

    def _publish_alarms(self, alarms: Iterable[Alarm]) -> None:
        for alarm in alarms:
            self._bus.publish_event(alarm)

    def _check_marker_source(self) -> None:
        """Publish an alarm if neither a marker stream nor a presenter is connected."""
        has_presenter = self._presenter_receiver is not None and self._presenter_receiver.silence_s is not None
        if not self._stream_manager.has_marker_stream and not has_presenter:
            remedy = "Start the stimulus program, or check source.markers and lsl.peers in lab.toml."
            self._bus.publish_event(Alarm(code="marker", message=f"No marker stream has been found. {remedy}"))

    def _check_process_stall(self, iteration_duration_s: float) -> None:
        """Publish an alarm if this process was stalled, and let the inlets read what LSL has buffered.

        Without the pause, the stall would be reported as a silent signal, or the session could end without its samples.
        """
        if iteration_duration_s > SIGNAL_SILENCE_TIMEOUT_S:
            remedy = "LSL has buffered the signal. Close other programs on this machine."
            message = f"Acquisition stalled for {iteration_duration_s:.1f} s. {remedy}"
            self._bus.publish_event(Alarm(code="process", message=message))
            time.sleep(_STALL_RECOVERY_S)

    def _check_presenter(self) -> None:
        """Raise an upload's exception, and publish an alarm if the presenter is silent before the end of its order.

        No trial is rejected, because a presenter that has lost its network link keeps presenting.
        """
        if not self._presenter_receiver:
            return
        if self._presenter_receiver.failure:
            raise self._presenter_receiver.failure
        silence_s = self._presenter_receiver.silence_s or 0.0
        is_overdue = False
        if silence_s > _PRESENTER_SILENCE_TIMEOUT_S:
            with self._lock:
                is_overdue = self._publisher.engine.trial_tracker.expects_presenter
        if is_overdue and not self._presenter_alarm_sent:
            message = (
                f"The presenter has sent nothing for {silence_s:.0f} s. Check its screen and its network link. "
                "If it is running, it keeps its markers until the link is back."
            )
            self._bus.publish_event(Alarm(code="marker", message=message))
        self._presenter_alarm_sent = is_overdue

    def _handle_record(self, record: Record, lsl_arrival_time: float) -> None:
        """Write `record` to the recording, and then process it. Any thread may call this."""
        perf_arrival_time = time.perf_counter()
        with self._lock:
            mistimed_interval = self._clock_monitor.check_record(record, lsl_arrival_time)
            if mistimed_interval:
                self.record_marker(mistimed_interval)
            self._recorder.write(record)
            with self._publisher.report_processing_errors():
                self._publisher.process_record(record, perf_arrival_time)
                if self._signal_monitor:
                    self._signal_monitor.add_record(record)

    def _check_signal_mismatch(self) -> None:
        """Record a marker when the signal starts or stops contradicting the settings that interpret its columns."""
        if not self._signal_monitor:
            return
        with self._publisher.report_processing_errors():
            has_changed = self._signal_monitor.check_window()
            if has_changed:
                interpretation = self._publisher.engine.hash_interpretation()
                self.record_marker(SignalMismatch(interpretation, self._signal_monitor.mismatch_message))

    def _publish_quality(self) -> None:
        quality = None
        with self._lock, self._publisher.report_processing_errors():
            if not self._silence_alarm_sent:
                quality = self._publisher.engine.measure_quality()
        if quality:
            self._bus.publish_event(quality)

    def _check_signal_silence(self, silence_s: float, should_record_timeout: bool) -> None:
        """Publish one alarm per silence of the signal, and record the timeout that lets the engine reject trials."""
        stream = self._stream_manager.signal_reader.header
        timeout_s = SIGNAL_SILENCE_TIMEOUT_S / min(stream.timing.speed, 1.0)  # slow playback has longer intervals
        if silence_s < timeout_s:
            self._silence_alarm_sent = False
            return
        if not self._silence_alarm_sent:
            self._silence_alarm_sent = True
            remedy = "Check the device's battery and Bluetooth link, and that OxySoft is measuring."
            self._bus.publish_event(Alarm(code="no_signal", message=f"{stream} has stopped sending. {remedy}"))
        if should_record_timeout and silence_s > DEADLINE_GRACE_S:
            silence_in_session_time_s = round(silence_s * stream.timing.speed, 3)
            self.record_marker(SignalTimeout(silence_in_session_time_s))

    def _check_decoder_timeout(self) -> None:
        """Reject the trials that have waited `DECODER_TIMEOUT_S` for their outcome, and publish an alarm."""
        overdue_epochs = self._bus.list_pending_epochs(DECODER_TIMEOUT_S)
        if overdue_epochs:
            remedy = "Recording continues; replay session.xdf afterwards to decode the trial."
            message = f"The decoder has not answered for trial {overdue_epochs[0].trial}. {remedy}"
            self._bus.publish_event(Alarm(code="no_decoder", message=message))
            self._publisher.reject_unanswered_epochs(overdue_epochs)
