"""Checking, throughout a live session, that the signal still matches the montage and its own labels.

The montage is selected from the first second of signal, when the cap may not be on the head yet. The watchdog records
each change of the result as a `SignalMismatch` marker, on which the engine acts.
"""

import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from affectloop.acquisition.channels.plausibility import find_signal_error
from affectloop.acquisition.montage_selection import describe_montage_mismatch
from affectloop.acquisition.records import Record, Samples, StreamHeader
from affectloop.core.config.settings import Settings
from affectloop.core.montage import Montage

_WINDOW_S = 11.0  # of signal; `find_signal_error` needs 10 s
_MIN_CHECK_INTERVAL_S = 1.0  # of real time


class _SignalWindow(NamedTuple):
    """Consecutive samples of `stream`, as arrays of shape (sample, column)."""

    stream: StreamHeader
    chunks: list[NDArray[Any]]
    duration_s: float


class SignalMonitor:
    """Collect windows of the signal on the inlet's thread, and check them on the main thread.

    No lock is needed: `add_record` hands over a complete window in one assignment, and collects no samples until
    `check_window` has taken it.

    Parameters
    ----------
    settings
        The `[source]` section determines how the columns are read.
    montage
        The session's montage.

    Attributes
    ----------
    mismatch_message
        The description of the current mismatch, or None. It changes when two consecutive windows agree.
    """

    def __init__(self, settings: Settings, montage: Montage) -> None:
        self.mismatch_message: str | None = None
        self._settings = settings
        self._montage = montage
        self._stream: StreamHeader | None = None
        self._chunks: list[NDArray[Any]] = []
        self._start_timestamp = 0.0
        self._window: _SignalWindow | None = None
        self._previous_message: str | None = None
        self._next_check_time = 0.0

    def add_record(self, record: Record) -> None:
        """Add `record` to the current window if it has samples of the signal. Call this on the inlet's thread."""
        if isinstance(record, StreamHeader) and record.role == "signal":
            self._stream = record
            self._chunks = []
        elif isinstance(record, Samples) and self._stream and record.stream_id == self._stream.id and not self._window:
            if not self._chunks:
                self._start_timestamp = record.timestamps.item(0)
            self._chunks.append(record.values)
            duration_s = record.timestamps.item(-1) - self._start_timestamp
            if duration_s >= _WINDOW_S:
                self._window = _SignalWindow(self._stream, self._chunks, duration_s)
            if not 0 <= duration_s < _WINDOW_S:  # the window is complete, or the clock has jumped back
                self._chunks = []

    def check_window(self) -> bool:
        """Check the collected window, at most once a second, and return whether `mismatch_message` has changed."""
        if not self._window or time.monotonic() < self._next_check_time:
            return False
        self._next_check_time = time.monotonic() + _MIN_CHECK_INTERVAL_S
        stream, chunks, duration_s = self._window
        self._window = None
        values = np.concatenate(chunks)
        message = describe_montage_mismatch(self._settings, self._montage, stream, values)
        if not message:
            message = find_signal_error(stream, values, len(values) / duration_s, self._settings.source)
        is_mismatch = bool(message)
        agrees_with_previous_window = is_mismatch == bool(self._previous_message)
        has_changed = agrees_with_previous_window and is_mismatch != bool(self.mismatch_message)
        self._previous_message = message
        if has_changed:
            self.mismatch_message = message
        return has_changed
