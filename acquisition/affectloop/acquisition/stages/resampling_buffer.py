"""A ring buffer that resamples the signal to an even grid of session time.

What is computed from the buffer therefore does not depend on the source's sampling rate. Bin number n covers the
session times from ``n × HISTORY_STEP_S`` to ``(n + 1) × HISTORY_STEP_S``.
"""

import math
from typing import NamedTuple

import numpy as np

from affectloop.acquisition.stages.chunk import Chunk
from affectloop.acquisition.stages.jit import compile_with_numba, copy_row
from affectloop.core.array_types import Float64Array

HISTORY_STEP_S = 0.25
_BIN_END_TOLERANCE_S = 1e-5  # a sample this close to a bin's end completes the bin
_BIN_NUMBER_TOLERANCE = 1e-6  # for the rounding error of a time that is on a bin's boundary
_PREVIOUS_S, _FIRST_BIN, _NEXT_BIN = range(3)  # entries of the cursor; `_NEXT_BIN` is the bin that is being summed
_PREVIOUS_SAMPLE, _BIN_SUM = range(2)  # rows of the state


class HistoryWindow(NamedTuple):
    """Consecutive bins of a `ResamplingBuffer`.

    Attributes
    ----------
    rows : shape (bin, column)
        A copy of the bins, oldest first.
    end_s
        The session time at which the last bin ends.
    """

    rows: Float64Array
    end_s: float


class ResamplingBuffer:
    """Store the mean of the linearly interpolated signal over each bin of `HISTORY_STEP_S`.

    The first bin is the first sample itself. A bin whose interpolation uses a NaN is NaN.

    Parameters
    ----------
    column_count
        The number of columns of each chunk.
    span_s
        The duration of signal that is kept.
    """

    def __init__(self, column_count: int, span_s: float) -> None:
        self._ring_buffer = np.zeros((round(span_s / HISTORY_STEP_S), column_count))
        self._cursor = np.array([math.nan, 0.0, 0.0])
        self._state = np.zeros((2, column_count))

    def process(self, chunk: Chunk) -> Chunk:
        """Add the samples of `chunk` to the bins, and return it unchanged."""
        _accumulate_bins(chunk.times, chunk.values, self._cursor, self._state, self._ring_buffer)
        return chunk

    def get_window(self, time_s: float, span_s: float) -> HistoryWindow:
        """Return up to `span_s` of the latest bins that are complete at the session time `time_s`."""
        first_bin = int(self._cursor[_FIRST_BIN])
        next_bin = int(self._cursor[_NEXT_BIN])
        stop_bin = min(next_bin, math.floor(time_s / HISTORY_STEP_S + _BIN_NUMBER_TOLERANCE))
        capacity = len(self._ring_buffer)
        start_bin = max(first_bin, next_bin - capacity, stop_bin - round(span_s / HISTORY_STEP_S))
        row_indices = np.arange(start_bin, stop_bin) % capacity
        return HistoryWindow(self._ring_buffer[row_indices], stop_bin * HISTORY_STEP_S)


@compile_with_numba
def _accumulate_bins(
    times: Float64Array, values: Float64Array, cursor: Float64Array, state: Float64Array, ring_buffer: Float64Array
) -> None:
    """Integrate each segment between consecutive samples over the bins that it overlaps, and store completed bins.

    The mean of a linear segment over an interval is its value at the interval's midpoint. `cursor`, `state` and
    `ring_buffer` are updated in place.
    """
    previous_sample = state[_PREVIOUS_SAMPLE]
    bin_sum = state[_BIN_SUM]
    for sample_index in range(len(times)):
        if math.isnan(cursor[_PREVIOUS_S]):  # the first sample
            cursor[_NEXT_BIN] = math.ceil(times[sample_index] / HISTORY_STEP_S)
            cursor[_FIRST_BIN] = cursor[_NEXT_BIN] - 1
            cursor[_PREVIOUS_S] = times[sample_index]
            copy_row(values[sample_index], ring_buffer[int(cursor[_FIRST_BIN]) % len(ring_buffer)])
        previous_s = cursor[_PREVIOUS_S]
        cursor[_PREVIOUS_S] = times[sample_index]
        while True:
            bin_end_s = (cursor[_NEXT_BIN] + 1) * HISTORY_STEP_S
            start_s = max(previous_s, bin_end_s - HISTORY_STEP_S)
            stop_s = min(times[sample_index], bin_end_s)
            if stop_s > start_s:
                midpoint_s = (start_s + stop_s) / 2
                interpolation_weight = (midpoint_s - previous_s) / (times[sample_index] - previous_s)
                bin_fraction = (stop_s - start_s) / HISTORY_STEP_S
                for column in range(len(bin_sum)):
                    change = values[sample_index, column] - previous_sample[column]
                    midpoint_value = previous_sample[column] + interpolation_weight * change
                    bin_sum[column] += midpoint_value * bin_fraction
            if times[sample_index] < bin_end_s - _BIN_END_TOLERANCE_S:
                break
            bin_row = ring_buffer[int(cursor[_NEXT_BIN]) % len(ring_buffer)]
            for column in range(len(bin_sum)):
                bin_row[column] = bin_sum[column]
                bin_sum[column] = 0.0
            cursor[_NEXT_BIN] += 1
        for column in range(len(bin_sum)):
            previous_sample[column] = values[sample_index, column]


@compile_with_numba
def forward_fill_nan(rows: Float64Array) -> Float64Array:
    """Return a copy of `rows`, of shape (row, column), with each NaN replaced by its column's previous valid value.

    Leading NaNs are replaced by the column's first valid value, or by 0 if it has none.
    """
    filled = np.empty_like(rows)
    last_valid = np.zeros(rows.shape[1])
    for column in range(rows.shape[1]):
        for value in rows[:, column]:
            if not math.isnan(value):
                last_valid[column] = value
                break
    for row in range(len(rows)):
        for column in range(rows.shape[1]):
            value = rows[row, column]
            filled_value = last_valid[column] if math.isnan(value) else value
            filled[row, column] = filled_value
            last_valid[column] = filled_value
    return filled
