"""Playback of records as LSL streams, for the simulator, the demo and `replay --lsl`."""

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterable

import pylsl

from affectloop.acquisition.records import FIRST_TIMESTAMP, ClockOffset, Record, Samples, StreamHeader, throttle_records
from affectloop.core.clock import PlaybackTiming, SessionClock
from affectloop.core.markers import build_owned_source_id

# An inlet silently drops what exceeds its buffer of 360 s, which is 1,080 samples at 3 Hz.
_MAX_IN_FLIGHT_SAMPLE_COUNT = 1000
_MAX_CHUNK_SAMPLE_COUNT = _MAX_IN_FLIGHT_SAMPLE_COUNT // 2
_MARKER_CONSUMER_TIMEOUT_S = 3.0
_CONSUMER_POLL_INTERVAL_S = 0.1
_PROGRESS_POLL_INTERVAL_S = 0.001
_DELIVERY_DELAY_S = 0.5
_STREAM_TYPES_BY_ROLE = {"markers": "Markers", "gaze": "Gaze"}


def open_outlet(stream: StreamHeader, name: str, timing: PlaybackTiming) -> pylsl.StreamOutlet:
    """Open an LSL outlet called `name` with the columns and the format of `stream`, and declare `timing` in it."""
    # A stream that was originally selected by its name must be selectable by its type under another name.
    stream_type = _STREAM_TYPES_BY_ROLE.get(stream.role, stream.type)
    source_id = build_owned_source_id(name, stream.owner) if stream.owner and not timing.is_lockstep else name
    info = pylsl.StreamInfo(name, stream_type, len(stream.columns), stream.rate_hz, stream.format, source_id)
    channels = info.desc().append_child("channels")
    for column in stream.columns:
        channel = channels.append_child("channel")
        for element_name, text in column.to_xml_texts().items():
            channel.append_child_value(element_name, text)
    metadata = info.desc().append_child("affectloop")
    metadata.append_child_value("speed", str(timing.speed))
    metadata.append_child_value("lockstep", str(timing.is_lockstep))
    metadata.append_child_value("simulated", str(stream.simulated))
    metadata.append_child_value("rate_hz", str(stream.rate_hz))  # liblsl rounds nominal_srate to 16 digits
    return pylsl.StreamOutlet(info)


class _PlaybackStopped(Exception):
    """Unwinds `play_records` once the stop event is set."""


class LslPlayer:
    """Play records as a device would: under the streams' own names, with timestamps on the current LSL clock.

    Playback starts once the signal has a consumer.

    Parameters
    ----------
    speed
        Seconds of signal per second of real time, or infinity for no delay.
    stop
        Ends playback when it is set.

    Attributes
    ----------
    sent_sample_count
        The number of samples pushed so far, over all streams.
    """

    def __init__(self, speed: float, stop: threading.Event) -> None:
        self.sent_sample_count = 0
        self._timing = PlaybackTiming(speed)
        self._stop = stop
        self._clock = SessionClock()
        self._outlets: dict[int, pylsl.StreamOutlet] = {}
        self._signal_stream_id: int | None = None
        self._gaze_stream_ids: set[int] = set()

    def play_records(self, records: Iterable[Record]) -> None:
        """Play `records` until they end or `stop` is set. The outlets stay open until `close`."""
        remaining_records = iter(records)
        initial_headers = []
        for record in remaining_records:
            if not isinstance(record, StreamHeader):
                remaining_records = itertools.chain([record], remaining_records)
                break
            initial_headers.append(record)
        all_records = itertools.chain(initial_headers, remaining_records)
        with contextlib.suppress(_PlaybackStopped):
            self._open_outlets(initial_headers)
            timestamp_shift_s = self._get_timestamp_shift_s()
            for record in throttle_records(all_records, self._timing.speed):
                self._raise_if_stopped()
                self._play_record(record, timestamp_shift_s)
            self._wait_for_delivery()

    def close(self) -> None:
        """Close the outlets."""
        self._outlets.clear()

    def _play_record(self, record: Record, timestamp_shift_s: float) -> None:
        if isinstance(record, ClockOffset):
            self._clock.offsets_s[record.stream_id] = record.offset_s
        elif isinstance(record, Samples):
            timestamps = record.timestamps + self._clock.get_offset_s(record.stream_id) + timestamp_shift_s
            self._push_samples(Samples(record.stream_id, timestamps, record.values))
        elif record.id not in self._outlets:
            self._open_outlets([record])

    def _get_outlet_name(self, stream: StreamHeader) -> str:
        return stream.name

    def _get_timestamp_shift_s(self) -> float:
        return float(pylsl.local_clock()) - FIRST_TIMESTAMP

    def _get_consumer_timeout_s(self, stream: StreamHeader) -> float:
        return math.inf if stream.role == "signal" else _MARKER_CONSUMER_TIMEOUT_S

    def _wait_for_delivery(self) -> None:
        self._stop.wait(_DELIVERY_DELAY_S)  # an outlet drops its unsent samples when it closes

    def _push_samples(self, samples: Samples) -> None:
        values = samples.values.tolist() if samples.values.dtype == object else samples.values
        self._outlets[samples.stream_id].push_chunk(values, samples.timestamps.tolist())
        self.sent_sample_count += len(samples.timestamps)

    def _open_outlets(self, streams: list[StreamHeader]) -> None:
        """Open an outlet for each stream, and wait for its consumer: LSL drops samples that are pushed without one."""
        for stream in streams:
            if stream.role == "signal":
                if self._signal_stream_id is not None:
                    self._wait_for_delivery()
                    del self._outlets[self._signal_stream_id]
                self._signal_stream_id = stream.id
            elif stream.role == "gaze":
                self._gaze_stream_ids.add(stream.id)
            self._outlets[stream.id] = open_outlet(stream, self._get_outlet_name(stream), self._timing)
        for stream in streams:
            deadline = time.monotonic() + self._get_consumer_timeout_s(stream)
            while not self._outlets[stream.id].wait_for_consumers(_CONSUMER_POLL_INTERVAL_S):
                if time.monotonic() >= deadline:
                    break
                self._raise_if_stopped()
                if not self._should_wait_for_consumer():
                    return

    def _should_wait_for_consumer(self) -> bool:
        return True

    def _raise_if_stopped(self) -> None:
        if self._stop.is_set():
            raise _PlaybackStopped


class LockstepPlayer(LslPlayer):
    """Play records to one acquisition process, with their original timestamps and in their original order.

    LSL does not keep the order between streams, so the player waits until acquisition has processed every sample before
    it switches to another stream. Gaze is exempt, because it is only recorded.

    Parameters
    ----------
    speed, stop
        As for `LslPlayer`.
    private_name
        The name of the signal's outlet, and the prefix of the other outlets' names.
    request_sample_count
        Returns the number of samples that acquisition has processed, or None if it did not reply.
    """

    def __init__(
        self, speed: float, stop: threading.Event, private_name: str, request_sample_count: Callable[[], int | None]
    ) -> None:
        super().__init__(speed, stop)
        self._timing = PlaybackTiming(speed, is_lockstep=True)
        self._private_name = private_name
        self._request_sample_count = request_sample_count
        self._confirmed_sample_count = 0
        self._last_stream_id = -1
        self._headers_by_id: dict[int, StreamHeader] = {}
        self._unconfirmed_chunks: list[Samples] = []
        self._next_private_name = private_name

    def request_restart(self, private_name: str) -> None:
        """Switch to the name `private_name`, which the successor of a dead acquisition process reads. Thread-safe."""
        self._next_private_name = private_name

    def _open_outlets(self, streams: list[StreamHeader]) -> None:
        self._headers_by_id |= {stream.id: stream for stream in streams}
        super()._open_outlets(streams)
        self._handle_restart()

    def _get_consumer_timeout_s(self, stream: StreamHeader) -> float:
        return math.inf

    def _should_wait_for_consumer(self) -> bool:
        return self._next_private_name == self._private_name

    def _handle_restart(self) -> None:
        """Carry out a requested restart: reopen the outlets, and resend the samples that were not recorded.

        The outlets get a new name, so that the new acquisition process receives no sample before the resent ones.
        """
        while self._next_private_name != self._private_name:
            self._private_name = self._next_private_name
            self._signal_stream_id = None
            open_headers = [self._headers_by_id[stream_id] for stream_id in self._outlets]
            self._outlets.clear()
            super()._open_outlets(open_headers)
            recorded_count = self._request_sample_count()
            while recorded_count is None and self._should_wait_for_consumer():
                self._raise_if_stopped()
                recorded_count = self._request_sample_count()
            if recorded_count is not None and self._should_wait_for_consumer():
                self._resend_samples(recorded_count)

    def _resend_samples(self, recorded_count: int) -> None:
        """Push again the unconfirmed samples that follow the first `recorded_count` samples of the playback."""
        missing_count = self.sent_sample_count - recorded_count
        self.sent_sample_count = recorded_count
        unconfirmed_count = sum(len(chunk.timestamps) for chunk in self._unconfirmed_chunks)
        skip_count = unconfirmed_count - missing_count
        for stream_id, timestamps, values in self._unconfirmed_chunks:
            if skip_count < len(timestamps):
                start_index = max(skip_count, 0)
                super()._push_samples(Samples(stream_id, timestamps[start_index:], values[start_index:]))
            skip_count -= len(timestamps)

    def _get_outlet_name(self, stream: StreamHeader) -> str:
        return self._private_name if stream.role == "signal" else f"{self._private_name}-{stream.id}"

    def _get_timestamp_shift_s(self) -> float:
        return 0.0

    def _wait_for_delivery(self) -> None:
        """Block until acquisition has processed every sample that was sent."""
        while self._confirmed_sample_count < self.sent_sample_count:
            self._raise_if_stopped()
            self._handle_restart()
            self._confirmed_sample_count = self._request_sample_count() or 0
            if self._confirmed_sample_count < self.sent_sample_count:
                time.sleep(_PROGRESS_POLL_INTERVAL_S)
        self._unconfirmed_chunks.clear()

    def _push_samples(self, samples: Samples) -> None:
        """Push `samples` in chunks, and wait for acquisition before a change of stream or a buffer overflow."""
        stream_id, timestamps, values = samples
        for start_index in range(0, len(timestamps), _MAX_CHUNK_SAMPLE_COUNT):
            may_overtake = stream_id != self._last_stream_id and stream_id not in self._gaze_stream_ids
            in_flight_count = self.sent_sample_count - self._confirmed_sample_count
            may_overflow = in_flight_count + _MAX_CHUNK_SAMPLE_COUNT > _MAX_IN_FLIGHT_SAMPLE_COUNT
            if may_overtake or may_overflow:
                self._wait_for_delivery()
            if may_overtake:
                self._last_stream_id = stream_id
            rows = slice(start_index, start_index + _MAX_CHUNK_SAMPLE_COUNT)
            chunk = Samples(stream_id, timestamps[rows], values[rows])
            self._unconfirmed_chunks.append(chunk)
            super()._push_samples(chunk)
