"""Motion correction by temporal derivative distribution repair (TDDR; Fishburn et al., 2019), adapted to run online.

TDDR low-pass filters the signal at 0.5 Hz and treats outliers among the slopes of the result as motion. With
``deviation = slope - centre``, each slope gets Tukey's biweight ``weight = max(0, 1 - (deviation / cutoff)²)²``. The
integral of ``(1 - weight) × deviation`` is subtracted from the signal. `centre` is the weighted mean of the slopes, and
`cutoff` is 4.685 robust standard deviations.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from affectloop.acquisition.stages.butterworth import CausalFilter, build_butterworth_sections, filter_zero_phase
from affectloop.acquisition.stages.chunk import Chunk
from affectloop.acquisition.stages.jit import compile_with_numba
from affectloop.core.array_types import Float64Array

_LOW_PASS_SECTIONS = build_butterworth_sections("low", 0.5, 3)
_LOW_PASS_SECTION_ARRAY = np.array(_LOW_PASS_SECTIONS)
_TUKEY_CUTOFF = 4.685 * 1.4826  # in median absolute deviations, each of which is 1 / 1.4826 standard deviations
_SLOPE_INTERVAL_S = 0.5
_MAX_SLOPE_COUNT = 600
_SLOPES_PER_FIT = 20
_MAX_FIT_COUNT = 24  # 240 s, which covers the trial of the most delayed marker that is accepted
_INITIAL_ITERATION_COUNT = 5
_MIN_MEDIAN_DEVIATION = 1e-15  # a column whose slopes vary less is constant, and is not repaired
_TIME_TOLERANCE_S = 1e-6
_INTERVAL_NUMBER_TOLERANCE = 1e-5  # for the rounding error of a time that is a multiple of `_SLOPE_INTERVAL_S`
_MIN_STEP_S = 1e-6
_PREVIOUS_S, _NEXT_SLOPE_S, _SLOPE_COUNT = range(3)  # entries of the cursor
_PREVIOUS_LOW_PASSED, _CORRECTION = range(2)  # rows of the state


class _SlopeFit(NamedTuple):
    """The distribution of each column's slopes, which are in optical density per second.

    Attributes
    ----------
    time_s
        The session time of the fit.
    centre : shape (column,)
        The weighted mean slope.
    inverse_cutoff : shape (column,)
        The reciprocal of the deviation at which the weight reaches 0. A value of 0 disables the column's repair.
    """

    time_s: float
    centre: Float64Array
    inverse_cutoff: Float64Array


class Tddr:
    """Remove from each column the low-frequency changes whose slopes are outliers by Tukey's biweight.

    The slopes' centre and spread are fitted every 10 s, to two slopes per second from the last 300 s. Nothing is
    repaired before the first fit. The causal low-pass filter is applied twice, so that the slopes have the same
    distribution as under the offline method's forward-backward filter.

    Parameters
    ----------
    column_count
        The number of columns of each chunk.
    """

    def __init__(self, column_count: int) -> None:
        self._low_pass_filter = CausalFilter(_LOW_PASS_SECTIONS * 2, column_count)
        self._cursor = np.array([math.inf, -math.inf, 0.0])
        self._state = np.zeros((2, column_count))
        self._slope_buffer = np.full((column_count, _MAX_SLOPE_COUNT), math.nan)
        initial_fit = _SlopeFit(time_s=-math.inf, centre=np.zeros(column_count), inverse_cutoff=np.zeros(column_count))
        self._fits = deque([initial_fit], maxlen=_MAX_FIT_COUNT)

    def process(self, chunk: Chunk) -> Chunk:
        """Return the causally repaired copy of `chunk`, which holds optical density, and refit whenever that is due."""
        times, low_passed = self._low_pass_filter.process(chunk)
        values = chunk.values.copy()
        repaired_count = 0
        while repaired_count < len(times):
            fit = self._fits[-1]
            repaired_count, is_fit_due = _repair_until_refit(
                times,
                low_passed,
                values,
                repaired_count,
                fit.centre,
                fit.inverse_cutoff,
                self._cursor,
                self._state,
                self._slope_buffer,
            )
            if is_fit_due:
                centre, inverse_cutoff = _refit_slope_distribution(self._slope_buffer, fit.centre, fit.inverse_cutoff)
                self._fits.append(_SlopeFit(times.item(repaired_count - 1), centre, inverse_cutoff))
        return Chunk(times, values)

    def repair_zero_phase(self, rows: Float64Array, step_s: float, end_s: float) -> Float64Array:
        """Repair stored rows with a zero-phase low-pass filter, without changing the online state.

        In `process`, the repair lags a movement by the causal filter's delay of 1.4 s. An epoch avoids that delay.

        Parameters
        ----------
        rows : shape (row, column)
            Evenly spaced optical density, without NaN.
        step_s
            The interval between rows.
        end_s
            The session time at which `rows` end. The fit that was current then is used, or else the oldest stored fit.

        Returns
        -------
        shape (row, column)
            The repaired optical density.
        """
        fit = self._find_fit(end_s)
        low_passed = filter_zero_phase(rows, step_s, _LOW_PASS_SECTION_ARRAY)
        return _repair_uniform_rows(rows, low_passed, step_s, fit.centre, fit.inverse_cutoff)

    def _find_fit(self, time_s: float) -> _SlopeFit:
        """Return the latest fit at or before `time_s`, or else the oldest stored fit."""
        for fit in reversed(self._fits):
            if fit.time_s <= time_s:
                return fit
        return self._fits[0]


@compile_with_numba
def _compute_biweight(deviation: float, inverse_cutoff: float) -> float:
    """Return Tukey's biweight, which falls from 1 at a `deviation` of 0 to 0 at the cutoff."""
    root_weight = max(0.0, 1 - (deviation * inverse_cutoff) ** 2)
    return root_weight * root_weight


@compile_with_numba
def _compute_artefact_component(change: float, step_s: float, centre: float, inverse_cutoff: float) -> float:
    """Return the part of a low-passed `change` over `step_s` that is attributed to motion."""
    deviation = change - centre * step_s
    weight = _compute_biweight(deviation, inverse_cutoff * (1 / step_s))
    return (1 - weight) * deviation


@compile_with_numba
def _repair_until_refit(
    times: Float64Array,
    low_passed: Float64Array,
    values: Float64Array,
    start_index: int,
    centre: Float64Array,
    inverse_cutoff: Float64Array,
    cursor: Float64Array,
    state: Float64Array,
    slope_buffer: Float64Array,
) -> tuple[int, bool]:
    """Repair `values` in place, from the row `start_index` until a fit is due or the rows end.

    `cursor`, `state` and the ring buffer `slope_buffer`, of shape (column, slope), are advanced in place. Return the
    index of the first row that has not been repaired, and whether a fit is due.
    """
    previous_low_passed = state[_PREVIOUS_LOW_PASSED]
    correction = state[_CORRECTION]
    for row in range(start_index, len(times)):
        step_s = max(times[row] - cursor[_PREVIOUS_S], _MIN_STEP_S)
        cursor[_PREVIOUS_S] = times[row]
        should_store_slope = times[row] >= cursor[_NEXT_SLOPE_S] - _TIME_TOLERANCE_S
        if should_store_slope:
            slope_index = int(cursor[_SLOPE_COUNT]) % _MAX_SLOPE_COUNT
            for column in range(len(slope_buffer)):
                slope_buffer[column, slope_index] = (low_passed[row, column] - previous_low_passed[column]) / step_s
            interval_number = math.floor(times[row] / _SLOPE_INTERVAL_S + _INTERVAL_NUMBER_TOLERANCE)
            cursor[_NEXT_SLOPE_S] = (interval_number + 1) * _SLOPE_INTERVAL_S
            cursor[_SLOPE_COUNT] += 1
        for column in range(values.shape[1]):
            current_low_passed = low_passed[row, column]
            is_valid = not math.isnan(current_low_passed)
            change = current_low_passed - previous_low_passed[column]
            artefact = _compute_artefact_component(change, step_s, centre[column], inverse_cutoff[column])
            correction[column] += artefact if is_valid else 0.0
            previous_low_passed[column] = current_low_passed if is_valid else previous_low_passed[column]
            values[row, column] -= correction[column]
        if should_store_slope and cursor[_SLOPE_COUNT] % _SLOPES_PER_FIT == 0:
            return row + 1, True
    return len(times), False


@compile_with_numba
def _repair_uniform_rows(
    values: Float64Array, low_passed: Float64Array, step_s: float, centre: Float64Array, inverse_cutoff: Float64Array
) -> Float64Array:
    """Return `values` less the cumulative artefact components of `low_passed`. Both have shape (row, column)."""
    repaired = values.copy()
    correction = np.zeros(values.shape[1])
    for row in range(1, len(values)):
        for column in range(values.shape[1]):
            change = low_passed[row, column] - low_passed[row - 1, column]
            correction[column] += _compute_artefact_component(change, step_s, centre[column], inverse_cutoff[column])
            repaired[row, column] -= correction[column]
    return repaired


@compile_with_numba
def _refit_slope_distribution(
    slope_buffer: Float64Array, centre: Float64Array, inverse_cutoff: Float64Array
) -> tuple[Float64Array, Float64Array]:
    """Return the next `centre` and `inverse_cutoff`, by iteratively reweighting the finite slopes in `slope_buffer`.

    One iteration suffices for a column that has a previous fit, because most of its slopes are unchanged.
    """
    centre = centre.copy()
    inverse_cutoff = inverse_cutoff.copy()
    for column in range(len(slope_buffer)):
        slopes = slope_buffer[column][np.isfinite(slope_buffer[column])]
        if len(slopes) < _SLOPES_PER_FIT / 2:
            inverse_cutoff[column] = 0.0
            continue
        iteration_count = 1 if inverse_cutoff[column] else _INITIAL_ITERATION_COUNT
        for _ in range(iteration_count):
            weight_sum = 0.0
            weighted_slope_sum = 0.0
            for slope in slopes:
                weight = _compute_biweight(slope - centre[column], inverse_cutoff[column])
                weight_sum += weight
                weighted_slope_sum += weight * slope
            centre[column] = weighted_slope_sum / weight_sum if weight_sum else slopes.mean()
            median_deviation = _select_median(np.abs(slopes - centre[column]))
            if median_deviation > _MIN_MEDIAN_DEVIATION:
                inverse_cutoff[column] = 1 / (_TUKEY_CUTOFF * median_deviation)
            else:
                inverse_cutoff[column] = 0.0
    return centre, inverse_cutoff


@compile_with_numba
def _select_median(values: Float64Array) -> float:
    """Return the median of `values` by quickselect, which reorders them. For an even count, return the upper median.

    The partition loop always swaps, and adds comparisons to its counters. Unlike numba's `np.median`, it therefore has
    no branch that depends on the data.
    """
    start_index = 0
    stop_index = len(values)
    median_index = len(values) // 2
    while True:
        pivot = values[median_index]
        partition_index = start_index
        equal_count = 0
        for index in range(start_index, stop_index):
            value = values[index]
            values[index] = values[partition_index]
            values[partition_index] = value
            partition_index += value < pivot
            equal_count += value == pivot
        if median_index < partition_index:
            stop_index = partition_index
        elif median_index < partition_index + equal_count:
            return float(pivot)
        else:  # also exclude the values that equal the pivot, so that the range always shrinks
            for index in range(partition_index, stop_index):
                if values[index] == pivot:
                    values[index] = values[partition_index]
                    values[partition_index] = pivot
                    partition_index += 1
            start_index = partition_index
