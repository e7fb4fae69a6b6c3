"""The engine, which turns a session's records into events: signal samples into epochs, and markers into trials.

Samples pass through `channels/column_mapping.py`, `stages/dejitter.py` and `processing/pipeline.py`. Markers pass
through `marker_columns.py` and `trials/`. The engine reads no clock and opens no socket, so the same records give the
same events in a live session and in a replay.
"""

import hashlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from affectloop.acquisition.channels.column_mapping import ColumnMap, map_columns
from affectloop.acquisition.marker_columns import EventColumnReader, MarkerTextReader
from affectloop.acquisition.processing.pipeline import Pipeline
from affectloop.acquisition.records import ClockOffset, Record, Samples, StreamHeader
from affectloop.acquisition.stages.chunk import Chunk
from affectloop.acquisition.stages.dejitter import Dejitter
from affectloop.acquisition.stages.jit import compile_with_numba
from affectloop.acquisition.trials.epoching import EpochExtractor
from affectloop.acquisition.trials.open_trials import OpenTrialQueue
from affectloop.acquisition.trials.received_marker import ReceivedMarker
from affectloop.acquisition.trials.trial_rejection import Rejection, RejectionRules, build_error_rejection
from affectloop.acquisition.trials.trial_tracker import TrialTracker
from affectloop.core.array_types import Float64Array, IntArray
from affectloop.core.clock import SessionClock
from affectloop.core.config.settings import Settings
from affectloop.core.errors import AffectloopError
from affectloop.core.events import QUALITY_WINDOW_S, Alarm, Event, Quality, Session, Signal
from affectloop.core.markers import (
    InternalMarker,
    MarkerParser,
    MistimedInterval,
    SessionResumed,
    SignalMismatch,
    SignalTimeout,
)
from affectloop.core.montage import Montage

MAX_GAP_WITHOUT_RESTART_S = 30.0  # after a longer gap, the pipeline is replaced and warms up again
DEADLINE_GRACE_S = 3.0  # how long after its end a trial waits for a signal that has stopped
_MIN_FINAL_REPORT_SPAN_S = 1.0  # a final quality report needs more signal than this since the last periodic one


class _PendingMarker(NamedTuple):
    """A marker that has not been passed to the trial tracker, because it may not have a session time yet."""

    received: ReceivedMarker
    timestamp: float  # LSL time, with the clock offset added


class Engine:
    """Process a session's records in order, and yield the resulting events.

    The methods that yield events are generators: exhaust each before the next call. The engine is not thread-safe. A
    live session calls it with `AcquisitionWatchdog._lock` held.

    Parameters
    ----------
    settings
        The `[source]`, `[signal]` and `[trials]` sections are used.
    montage
        The channels to decode.
    should_emit_traces
        Also yield `Signal` events with filtered HbO and HbR. The attribute may be changed between records.

    Attributes
    ----------
    sample_count
        The number of signal samples so far, excluding those of a stream whose columns cannot be mapped.
    marker_count
        The number of markers so far, excluding those that acquisition itself records.
    trial_tracker
        The session's trial numbers and open trials.
    """

    def __init__(self, settings: Settings, montage: Montage, should_emit_traces: bool = False) -> None:
        self.sample_count = 0
        self.marker_count = 0
        queue = OpenTrialQueue()
        self._rejection_rules = RejectionRules()
        self._epoch_extractor = EpochExtractor(montage, queue, self._rejection_rules)
        self.trial_tracker = TrialTracker(queue, self._rejection_rules)
        self._settings = settings
        self._montage = montage
        self.should_emit_traces = should_emit_traces
        self._clock = SessionClock()

        self._marker_parser = MarkerParser(settings.trials)
        self._marker_streams: dict[int, MarkerTextReader] = {}
        self._event_columns = EventColumnReader()
        self._pending_markers: list[_PendingMarker] = []
        self._mistimed_range = MistimedInterval(first_stamp=math.inf, last_stamp=-math.inf, detail="")  # empty

        self._column_map: ColumnMap | None = None
        self._signal_stream_id: int | None = None
        self._undecoded_stream_id: int | None = None  # the id of a signal stream whose columns cannot be mapped
        self._undecoded_elapsed_s = 0.0  # the time that has passed in that stream
        self._undecoded_timestamp = math.nan  # the LSL time of its latest sample
        self._silence_s = 0.0  # the time without any sample, from the latest `SignalTimeout` marker

        self._dejitter = Dejitter(0.0)
        self._pipeline: Pipeline | None = None
        self._now_s = math.nan
        self._next_report_s = math.inf
        self._is_warmed_up = False
        self._pipeline_retry_time_s = -math.inf
        self._traces_retry_time_s = -math.inf

    @property
    def rate_hz(self) -> float:
        """The measured sampling rate of the signal, excluding gaps."""
        return self._dejitter.rate_hz

    @property
    def now_s(self) -> float | None:
        """The session time of the latest decoded sample, or None before the first."""
        return None if math.isnan(self._now_s) else self._now_s

    @property
    def origin_timestamp(self) -> float:
        """The LSL time at which session time is 0, or 0 before the first sample."""
        return self._clock.origin_timestamp or 0.0

    def hash_interpretation(self) -> str:
        """Return a hash of the settings that determine how the signal's columns are read.

        Recordings store it in `SignalMismatch` markers, so the hashed values and their encoding must not change.
        """
        source = self._settings.source
        values = (self._montage.name, source.quantity, source.swap_wavelengths, source.haemoglobin_unit, source.columns)
        return hashlib.sha256(msgspec.json.encode(values)).hexdigest()[:16]

    def measure_quality(self) -> Quality | None:
        """Measure each channel's coupling at the latest sample. Return None with under 1 s of decodable signal."""
        if self._pipeline is None or self._undecoded_stream_id is not None:
            return None
        return self._pipeline.measure_quality(self._now_s)

    def process_record(self, record: Record) -> Iterator[Event]:
        """Process the session's next `record`, and yield the events that it causes.

        An exception in the signal processing is not raised. It is logged, the affected trials are rejected, and the
        session's first one yields an alarm.
        """
        if isinstance(record, Samples):
            if record.stream_id == self._signal_stream_id:
                try:
                    yield from self._handle_signal_samples(record)
                except Exception as error:
                    yield from self._handle_pipeline_error(error)
            elif record.stream_id == self._undecoded_stream_id:
                yield from self._handle_undecoded_samples(record)
            elif record.stream_id in self._marker_streams:
                yield from self._handle_marker_samples(record)
        elif isinstance(record, ClockOffset):
            self._clock.offsets_s[record.stream_id] = record.offset_s
        elif record.role == "signal":
            yield from self._connect_signal_stream(record)
        elif record.role == "markers":
            self._marker_streams[record.id] = MarkerTextReader(record, self._settings)

    def finish_session(self) -> Iterator[Event]:
        """Yield a final quality report if there is new signal, and reject the trials that are still open."""
        previous_report_s = self._next_report_s - QUALITY_WINDOW_S
        if self._now_s > previous_report_s + _MIN_FINAL_REPORT_SPAN_S:
            yield from self._report_quality()
        yield from self._handle_pending_markers()
        rejection = Rejection("incomplete", "The signal ended before the trial did.")
        yield from self._epoch_extractor.reject_open_trials(rejection)

    def _connect_signal_stream(self, stream: StreamHeader) -> Iterator[Event]:
        """Make `stream` the signal. If its columns cannot be mapped, yield an alarm and only follow its time."""
        self._event_columns.connect_stream(stream)
        try:
            column_map = map_columns(stream, self._montage, self._settings.source)
        except AffectloopError as error:
            self._signal_stream_id = None
            self._undecoded_stream_id = stream.id
            yield Alarm(code="montage", message=f"{error} It is being recorded, but not decoded.")
            return
        if stream.rate_hz != self._dejitter.nominal_rate_hz:
            self._dejitter = Dejitter(stream.rate_hz)
        if self._column_map and column_map.optics != self._column_map.optics:
            detail = "The stream came back with other wavelengths or units."
            yield from self._discard_pipeline(Rejection("signal_gap", detail))
        self._column_map = column_map
        self._signal_stream_id = stream.id
        self._column_indices = np.array(column_map.indices)
        self._undecoded_stream_id = None
        if self._pipeline:
            self._pipeline.register_restart()

    def _handle_signal_samples(self, samples: Samples) -> Iterator[Event]:
        """Process `samples`, and handle each marker in their event columns directly after its own sample."""
        stream_id, timestamps, values = samples
        origin_timestamp = self._clock.initialize_origin(stream_id, timestamps)
        times = self._dejitter.process(timestamps, self._clock.get_offset_s(stream_id), origin_timestamp)
        if values.dtype.kind != "f":
            values = values.astype(np.float64)
        self.sample_count += len(times)
        self._silence_s = 0.0
        self._undecoded_elapsed_s = 0.0
        self._undecoded_timestamp = math.nan
        start_index = 0
        for row_index, text in self._event_columns.read_markers(values):
            yield from self._process_samples(times[: row_index + 1], values, start_index)
            yield from self._handle_event_column_marker(stream_id, text, self._now_s)
            start_index = row_index + 1
        yield from self._process_samples(times, values, start_index)

    def _process_samples(self, times: Float64Array, values: NDArray[Any], start_index: int) -> Iterator[Event]:
        """Process the rows of `values` from `start_index` up to ``len(times)``, in chunks that contain no gap."""
        max_gap_s = self._settings.signal.max_gap_s
        while start_index < len(times):
            first_s = times.item(start_index)
            if not 0 <= first_s - self._now_s <= max_gap_s and self._pipeline:
                yield from self._handle_discontinuity(first_s)
            # After an exception, the samples up to the next quality report are skipped, whatever their chunking.
            is_skipped = self._pipeline is None and self._now_s <= first_s and self._now_s < self._pipeline_retry_time_s
            if self._pipeline is None and not is_skipped:
                self._now_s = first_s
                self._next_report_s = _compute_next_report_s(first_s)
            # A chunk also ends at each quality report. That limits its length, so that a trial's samples are still in
            # the history when its epoch is extracted, and the chunk fits in the CPU cache.
            chunk_times, chunk_values = _extract_chunk(
                times, values, self._column_indices, start_index, self._next_report_s, max_gap_s
            )
            chunk = Chunk(chunk_times, chunk_values)
            start_index += len(chunk.times)
            try:
                if not is_skipped:
                    if self._pipeline is None:
                        yield from self._start_pipeline()
                    yield from self._process_chunk(chunk)
            except Exception as error:
                self._pipeline_retry_time_s = self._next_report_s
                yield from self._handle_pipeline_error(error)
            self._now_s = chunk.times.item(-1)

    def _start_pipeline(self) -> Iterator[Event]:
        """Build a new pipeline, which starts a warm-up."""
        assert self._column_map
        self._pipeline = Pipeline(self._settings.signal, self._montage, self._column_map.optics)
        self._is_warmed_up = False
        self._pipeline_retry_time_s = -math.inf
        self._traces_retry_time_s = -math.inf
        yield Session(state="warming_up")
        yield from self._handle_pending_markers()

    def _handle_pipeline_error(self, error: Exception) -> list[Event]:
        """Discard the pipeline, whose state is unknown after an exception, and reject the open trials."""
        alarms = self._epoch_extractor.report_failure("The signal", error)
        rejected_epochs = self._discard_pipeline(build_error_rejection(error))
        return alarms + rejected_epochs

    def _process_chunk(self, chunk: Chunk) -> Iterator[Event]:
        """Run the per-sample chain on `chunk`, and yield the epochs, traces and quality report that are due."""
        pipeline = self._pipeline
        assert pipeline
        repaired_density = pipeline.process(chunk)
        self._now_s = chunk.times.item(-1)
        if not self._is_warmed_up and self._now_s >= pipeline.warm_up.end_s:
            self._is_warmed_up = True
            yield Session(state="ready")
        yield from self._epoch_extractor.extract_completed_epochs(pipeline, self._now_s)
        if self.should_emit_traces and self._now_s >= self._traces_retry_time_s:
            try:
                rows = pipeline.compute_traces(repaired_density).values.tolist()
            except Exception as error:  # rejects no trial, so that a replay without traces has the same outcomes
                self._traces_retry_time_s = self._next_report_s
                yield from self._epoch_extractor.report_failure("The traces", error)
            else:
                channel_count = len(self._montage.channels)
                hbo = [row[:channel_count] for row in rows]
                hbr = [row[channel_count:] for row in rows]
                yield Signal(time_s=chunk.times.tolist(), hbo=hbo, hbr=hbr)
        if self._now_s >= self._next_report_s:
            self._next_report_s = _compute_next_report_s(self._now_s)
            yield from self._report_quality()

    def _report_quality(self) -> list[Event]:
        """Return the quality event if there is one, or the alarm for an exception in its computation."""
        try:
            quality = self.measure_quality()
        except Exception as error:
            return self._epoch_extractor.report_failure("The quality report", error)
        return [quality] if quality else []

    def _handle_undecoded_samples(self, samples: Samples) -> Iterator[Event]:
        """Measure elapsed time by the timestamps of a stream that is only recorded, and reject overdue trials."""
        timestamps = samples.timestamps + self._clock.get_offset_s(samples.stream_id)
        marker_texts_by_row = dict(self._event_columns.read_markers(samples.values))
        if math.isnan(self._undecoded_timestamp):
            self._undecoded_timestamp = self.origin_timestamp + self._now_s
        self._silence_s = 0.0
        for row_index, timestamp in enumerate(timestamps.tolist()):
            if not math.isfinite(timestamp):
                continue
            if timestamp > self._undecoded_timestamp:
                self._undecoded_elapsed_s += timestamp - self._undecoded_timestamp
            self._undecoded_timestamp = timestamp
            if row_index in marker_texts_by_row:
                time_s = self._now_s + self._undecoded_elapsed_s
                yield from self._handle_event_column_marker(samples.stream_id, marker_texts_by_row[row_index], time_s)
        yield from self._reject_overdue_trials("The stream lacks columns of the montage, so it is not decoded.")

    def _handle_discontinuity(self, time_s: float) -> Iterator[Event]:
        """Handle a gap or a backward jump between the latest sample and the next one, which is at `time_s`."""
        step_s = time_s - self._now_s
        self.trial_tracker.register_discontinuity(self._now_s, time_s)
        if step_s < 0:
            detail = f"The signal's clock jumped back by {-step_s:,.1f} s."
            yield Alarm(code="clock", message=f"{detail} Warming up again. Keep the source's clock from being reset.")
            yield from self._discard_pipeline(Rejection("clock", detail))
            return
        detail = f"The signal has a hole of {step_s:,.1f} s after {self._now_s:.1f} s, or its clock jumped ahead."
        remedy = "Trials that overlap it are rejected. Check the device's connection."
        yield Alarm(code="signal_gap", message=f"{detail} {remedy}")
        if step_s > MAX_GAP_WITHOUT_RESTART_S:
            yield from self._discard_pipeline(Rejection("signal_gap", detail))

    def _discard_pipeline(self, rejection: Rejection) -> list[Event]:
        """Reject the open trials with `rejection`. The next sample starts a new pipeline."""
        self._pipeline = None
        return self._epoch_extractor.reject_open_trials(rejection)

    def _handle_event_column_marker(self, stream_id: int, text: str, time_s: float) -> Iterator[Event]:
        """Handle a marker from the signal's event column, whose sample is at the session time `time_s`."""
        self.marker_count += 1
        marker = self._marker_parser.parse_marker(text)
        if marker:
            received = ReceivedMarker(
                text, marker, stream_id, self._clock.get_offset_s(stream_id), is_from_event_column=True
            )
            yield from self.trial_tracker.handle_marker(received, time_s, time_s)

    def _handle_marker_samples(self, samples: Samples) -> Iterator[Event]:
        """Parse the `samples` of a marker stream, handle each marker, and extract the epochs that are then complete."""
        offset_s = self._clock.get_offset_s(samples.stream_id)
        for marker_or_alarm in self._marker_streams[samples.stream_id].read_texts(samples, offset_s):
            if isinstance(marker_or_alarm, Alarm):
                yield marker_or_alarm
                continue
            timestamp, text = marker_or_alarm
            marker = self._marker_parser.parse_marker(text)
            if not isinstance(marker, InternalMarker):
                self.marker_count += 1
            if isinstance(marker, SignalTimeout):
                self._silence_s = marker.silent_s
                yield from self._reject_overdue_trials("The signal stopped before the trial ended.")
            elif isinstance(marker, SignalMismatch):
                yield from self._handle_mismatch(marker)
            elif isinstance(marker, MistimedInterval):
                self._mistimed_range = marker
            elif marker:
                if isinstance(marker, SessionResumed) and marker.ended:
                    yield from self.finish_session()
                is_mistimed = self._mistimed_range.first_stamp <= timestamp <= self._mistimed_range.last_stamp
                clock_error = self._mistimed_range.detail if is_mistimed else None
                received = ReceivedMarker(text, marker, samples.stream_id, offset_s, clock_error=clock_error)
                self._pending_markers.append(_PendingMarker(received, timestamp))
        if self._clock.origin_timestamp is not None:
            yield from self._handle_pending_markers()
        if self._pipeline:
            yield from self._epoch_extractor.extract_completed_epochs(self._pipeline, self._now_s)

    def _handle_mismatch(self, marker: SignalMismatch) -> Iterator[Event]:
        """Start or stop rejecting trials, unless `marker` was recorded under other settings."""
        if marker.interpretation != self.hash_interpretation():
            return
        if marker.detail:
            self._rejection_rules.mismatch = Rejection("mismatch", marker.detail)
            remedy = "Trials are recorded but rejected: start again with that setting, or replay with it afterwards."
            message = f"{marker.detail} {remedy}"
        else:
            self._rejection_rules.mismatch = None
            message = "The signal fits the montage and its labels again, and trials are decoded."
        yield Alarm(code="montage", message=message)

    def _estimate_current_time_s(self) -> float:
        """Return the session time of the last decoded sample, plus the time that is known to have passed since."""
        return self._now_s + self._undecoded_elapsed_s + self._silence_s

    def _handle_pending_markers(self) -> Iterator[Event]:
        """Pass the pending markers to the trial tracker. Before the first sample, their session time is NaN."""
        pending_markers = self._pending_markers
        self._pending_markers = []
        origin_timestamp = math.nan if self._clock.origin_timestamp is None else self._clock.origin_timestamp
        for pending in pending_markers:
            time_s = pending.timestamp - origin_timestamp
            yield from self.trial_tracker.handle_marker(pending.received, time_s, self._estimate_current_time_s())

    def _reject_overdue_trials(self, detail: str) -> Iterator[Event]:
        """Reject, with the text `detail`, the open trials that ended at least `DEADLINE_GRACE_S` ago."""
        yield from self._handle_pending_markers()
        ending_by_s = self._estimate_current_time_s() - DEADLINE_GRACE_S
        yield from self._epoch_extractor.reject_open_trials(Rejection("no_signal", detail), ending_by_s)


def _compute_next_report_s(time_s: float) -> float:
    """Return the first multiple of `QUALITY_WINDOW_S` that is greater than `time_s`."""
    return (math.floor(time_s / QUALITY_WINDOW_S) + 1) * QUALITY_WINDOW_S


@compile_with_numba
def _extract_chunk(
    times: Float64Array,
    values: NDArray[Any],
    column_indices: IntArray,
    start_index: int,
    until_s: float,
    max_gap_s: float,
) -> tuple[Float64Array, Float64Array]:
    """Return the times and the columns `column_indices`, as float64, of the rows from `start_index` on.

    The last row is the first one at or after the session time `until_s`, or an earlier one that is followed by a
    backward step or by a step of more than `max_gap_s`.
    """
    stop_index = start_index + 1
    while (
        stop_index < len(times)
        and times[stop_index - 1] < until_s
        and 0 <= times[stop_index] - times[stop_index - 1] <= max_gap_s
    ):
        stop_index += 1
    mapped_values = np.empty((stop_index - start_index, len(column_indices)))
    for row in range(len(mapped_values)):
        for column in range(len(column_indices)):
            mapped_values[row, column] = values[start_index + row, column_indices[column]]
    return times[start_index:stop_index], mapped_values
