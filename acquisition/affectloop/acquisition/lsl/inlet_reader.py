"""The reader of one LSL stream, which is where a live sample enters acquisition."""

import contextlib
import threading
import time
from collections.abc import Callable

import numpy as np
import pylsl
from pylsl.util import LostError
from pylsl.util import TimeoutError as LslTimeoutError

from affectloop.acquisition.records import ClockOffset, Record, Samples, StreamHeader, StreamRole

OPEN_TIMEOUT_S = 3.0
CLOCK_OFFSET_INTERVAL_S = 5.0
_FIRST_OFFSET_TIMEOUT_S = 3.0
_PULL_TIMEOUT_S = 0.2
_FIRST_OFFSET_PULL_TIMEOUT_S = 0.02
_MAX_PULL_SAMPLE_COUNT = 4096
_MAX_GAZE_CHUNK_S = 0.05

RecordSink = Callable[[Record], None]


class InletReader:
    """Read an LSL stream on its own thread, and pass on its unmodified records until it is lost or closed.

    liblsl's automatic recovery is disabled: it reports nothing, and would keep the old labels after a change of
    columns.

    Parameters
    ----------
    stream_info
        The stream, as a resolver lists it.
    stream_id, role
        The id and the role in the stream's header.

    Attributes
    ----------
    uid
        The unique id of the stream's outlet.
    header
        The stream's complete description.
    last_sample_time
        The `time.monotonic` at the arrival of the latest sample, or at `start` before the first.
    is_unsynchronised
        Whether the first measurement of the clock offset timed out.
    failure
        An exception from the thread, for the owner to raise on its own thread.

    Raises
    ------
    RuntimeError
        If the description cannot be fetched. pylsl's `LostError` and `TimeoutError` are subclasses.
    """

    def __init__(self, stream_info: pylsl.StreamInfo, stream_id: int, role: StreamRole) -> None:
        self.uid: str = stream_info.uid()
        max_chunk_size = 0  # keeps the sender's chunk size
        if role == "gaze":
            # Tobii's relay buffers 1,200 samples per chunk, which would be lost at the session's end.
            max_chunk_size = int(stream_info.nominal_srate() * _MAX_GAZE_CHUNK_S) + 1
        self._inlet = pylsl.StreamInlet(stream_info, max_chunklen=max_chunk_size, recover=False, as_numpy=True)
        full_info = self._inlet.info(OPEN_TIMEOUT_S)
        self.header = StreamHeader.from_xml(stream_id, role, full_info.as_xml())
        self.last_sample_time = time.monotonic()
        self.is_unsynchronised = False
        self.failure: Exception | None = None
        self._is_closing = False
        self._thread: threading.Thread | None = None

    @property
    def is_alive(self) -> bool:
        """Whether the thread is running. It ends when the stream is lost or closed, or on an exception."""
        return self._thread is not None and self._thread.is_alive()

    def open_stream(self) -> None:
        """Connect before `start`, so that LSL buffers the samples from now on. A failure to connect is ignored."""
        with contextlib.suppress(LostError, LslTimeoutError):
            self._inlet.open_stream(OPEN_TIMEOUT_S)

    def start(self, handle_record: RecordSink) -> None:
        """Pass the header to `handle_record`, and start the thread that passes it the clock offsets and samples."""
        # The source cannot detect a consumer yet, so the header precedes everything that it sends on any stream.
        handle_record(self.header)
        self._thread = threading.Thread(
            target=self._read_stream, args=(handle_record,), name=self.header.name, daemon=True
        )
        self.last_sample_time = time.monotonic()
        self._thread.start()

    def request_close(self) -> None:
        """Ask the thread to stop, without waiting for it."""
        self._is_closing = True

    def close(self) -> None:
        """Stop the thread, and wait until it has passed on its last samples."""
        self.request_close()
        if self._thread:
            self._thread.join()

    def _read_stream(self, handle_record: RecordSink) -> None:
        try:
            self._inlet.open_stream(OPEN_TIMEOUT_S)
            self._wait_for_first_offset(handle_record)
            next_offset_time = time.monotonic() + CLOCK_OFFSET_INTERVAL_S
            while not self._is_closing:
                samples = self._pull_samples(_PULL_TIMEOUT_S)
                if samples:
                    handle_record(samples)
                if time.monotonic() > next_offset_time:
                    offset = self._measure_clock_offset()
                    if offset:
                        handle_record(offset)
                        next_offset_time += CLOCK_OFFSET_INTERVAL_S
            remaining_samples = self._pull_samples(0.0)
            if remaining_samples:
                handle_record(remaining_samples)
        except LostError, LslTimeoutError:
            pass
        except Exception as error:
            self.failure = error
        finally:
            del self._inlet

    def _wait_for_first_offset(self, handle_record: RecordSink) -> None:
        """Buffer the samples until the first clock offset is known, and then pass on the offset and the samples.

        The measurement takes about 0.5 s, and no timestamp can be converted to session time without it.
        """
        buffered_chunks = []
        offset = None
        deadline = time.monotonic() + _FIRST_OFFSET_TIMEOUT_S
        try:
            while True:
                offset = self._measure_clock_offset()
                if offset or self._is_closing or time.monotonic() >= deadline:
                    break
                samples = self._pull_samples(_FIRST_OFFSET_PULL_TIMEOUT_S)
                if samples:
                    buffered_chunks.append(samples)
            self.is_unsynchronised = offset is None and not self._is_closing
        finally:
            if offset:
                handle_record(offset)
            for chunk in buffered_chunks:
                handle_record(chunk)

    def _pull_samples(self, timeout_s: float) -> Samples | None:
        """Return the samples that have arrived, or else wait up to `timeout_s` for one. Return None if none came."""
        available_count = self._inlet.samples_available()
        if available_count:
            values, timestamps = self._inlet.pull_chunk(0.0, min(available_count, _MAX_PULL_SAMPLE_COUNT))
        else:
            values, timestamp = self._inlet.pull_sample(timeout_s)
            if values is None:
                return None
            values = values[None]
            timestamps = np.array([timestamp])
        self.last_sample_time = time.monotonic()
        return Samples(self.header.id, timestamps, values) if len(timestamps) else None

    def _measure_clock_offset(self) -> ClockOffset | None:
        """Return liblsl's latest estimate without blocking, or None if it has none. A lockstep stream's offset is 0."""
        try:
            offset_s = 0.0 if self.header.timing.is_lockstep else self._inlet.time_correction(0.0)
        except LslTimeoutError:
            return None
        return ClockOffset(self.header.id, pylsl.local_clock() - offset_s, offset_s)
