"""The stage that stores recent optical density, from which the per-epoch chain and channel quality are computed."""

import math

from affectloop.acquisition.stages.chunk import Chunk
from affectloop.acquisition.stages.resampling_buffer import HISTORY_STEP_S, HistoryWindow, ResamplingBuffer
from affectloop.acquisition.stages.startup_values import MAX_STARTUP_S, MIN_INTERRUPTION_S, remove_startup_values
from affectloop.core.config.settings import SignalSettings


class DensityHistory:
    """Store resampled optical density, and the times at which the source started or restarted.

    Parameters
    ----------
    column_count
        Twice the number of channels.
    span_s
        The duration of signal that is kept.
    settings
        `max_gap_s` and `remove_startup_values` are used.
    """

    def __init__(self, column_count: int, span_s: float, settings: SignalSettings) -> None:
        self._buffer = ResamplingBuffer(column_count, span_s)
        self._should_remove_startup_values = settings.remove_startup_values
        self._restart_gap_s = max(MIN_INTERRUPTION_S, settings.max_gap_s)
        self._start_times_s: list[float] = []
        self._previous_s = -math.inf

    def register_restart(self) -> None:
        """Treat the next sample as the source's first."""
        self._previous_s = -math.inf

    def process(self, density: Chunk) -> Chunk:
        """Store `density`, which must not contain a gap, and return it unchanged."""
        first_s = density.times.item(0)
        if first_s - self._previous_s > self._restart_gap_s:
            self._start_times_s.append(first_s)
        self._previous_s = density.times.item(-1)
        return self._buffer.process(density)

    def get_raw_window(self, time_s: float, span_s: float) -> HistoryWindow:
        """Return up to `span_s` of the bins that are complete at the session time `time_s`."""
        return self._buffer.get_window(time_s, span_s)

    def compute_clean_window(self, time_s: float, span_s: float) -> HistoryWindow:
        """Return the same bins as `get_raw_window`, without start-up values if the settings remove them."""
        # The margin includes a start that precedes the span, whose start-up values can extend into it.
        window = self.get_raw_window(time_s, span_s + 2 * MAX_STARTUP_S)
        first_bin = round(window.end_s / HISTORY_STEP_S) - len(window.rows)
        start_indices = [math.ceil(start_s / HISTORY_STEP_S) - 1 - first_bin for start_s in self._start_times_s]
        if self._should_remove_startup_values:
            remove_startup_values(window.rows, HISTORY_STEP_S, start_indices)
        row_count = round(span_s / HISTORY_STEP_S)
        return HistoryWindow(window.rows[-row_count:], window.end_s)
