"""Removing the outliers that a device sends when it starts, or when a channel's signal becomes valid.

The zero-phase filter's padding is a point reflection about the first sample, so an outlier there would distort minutes
of features. Detection needs the 15 s after a start, so it runs on stored signal: the history, the first samples of
TDDR's fit, and a whole recording in the offline reference.
"""

from collections.abc import Iterable

import numpy as np

from affectloop.core.array_types import BoolArray, Float64Array, IntArray

MAX_STARTUP_S = 5.0  # how long start-up values can last
MIN_INTERRUPTION_S = 1.0  # a column that has had no value for longer than this starts again
_REFERENCE_WINDOW_S = 10.0
_LEVEL_WINDOW_S = 2.0  # about two heartbeats
_DIFFERENCE_LAG_S = 0.5  # a jump can be spread over two bins of the history
_REFERENCE_QUANTILE = 0.9
_JUMP_RATIO = 8.0
_LATE_JUMP_RATIO = 24.0  # higher, because after the first change a movement is more likely than a start-up value
STARTUP_DETECTION_WINDOW_S = MAX_STARTUP_S + _REFERENCE_WINDOW_S


def remove_startup_values(rows: Float64Array, step_s: float, start_indices: Iterable[int]) -> None:
    """Remove, in place, the jumps that follow each start of a column.

    A jump is a change over 0.5 s, within the first 5 s, that is far larger than the 90th percentile of the column's
    changes in the next 10 s: 8 times as large at the very start, or 24 times later. The rows up to the last jump are
    set to the mean of the 2 s after it, and the rows before the start are shifted to join that level. A column without
    a jump is not changed.

    Parameters
    ----------
    rows : shape (row, column)
        Optical density, with NaN where there is no measurement.
    step_s
        The interval between rows.
    start_indices
        The rows at which every column starts. Indices outside `rows` are ignored. A column also starts at a valid value
        that follows leading NaNs, or more than `MIN_INTERRUPTION_S` after its previous valid value.
    """
    is_missing = np.isnan(rows)
    is_start = _find_starts(is_missing, step_s, start_indices)
    for start_index in np.flatnonzero(is_start.any(axis=1)):
        column_indices = np.flatnonzero(is_start[start_index] & ~is_missing[start_index])
        _remove_jumps(rows, step_s, int(start_index), column_indices)


def _find_starts(is_missing: BoolArray, step_s: float, start_indices: Iterable[int]) -> BoolArray:
    """Return a mask of shape (row, column) that is true where a column starts."""
    is_start = np.zeros(is_missing.shape, bool)
    for start_index in start_indices:
        if 0 <= start_index < len(is_start):
            is_start[start_index] = True
    is_partly_missing = is_missing.any(axis=0) & ~is_missing.all(axis=0)
    for column in np.flatnonzero(is_partly_missing):
        valid_indices = np.flatnonzero(~is_missing[:, column])
        if valid_indices[0] > 0:
            is_start[valid_indices[0], column] = True
        follows_interruption = np.diff(valid_indices) * step_s > MIN_INTERRUPTION_S
        is_start[valid_indices[1:][follows_interruption], column] = True
    return is_start


def _remove_jumps(rows: Float64Array, step_s: float, start_index: int, column_indices: IntArray) -> None:
    """Remove, in place, the jumps of the columns `column_indices`, which start at the row `start_index`."""
    lag = max(round(_DIFFERENCE_LAG_S / step_s), 1)
    startup_row_count = round(MAX_STARTUP_S / step_s)
    window_row_count = startup_row_count + round(_REFERENCE_WINDOW_S / step_s)
    window = rows[start_index : start_index + window_row_count, column_indices]
    reference_changes = _compute_reference_changes(window[startup_row_count:], step_s, lag)
    if reference_changes is None:
        return
    # After an interruption, `OpticalDensity` sets the baseline so that the first new sample equals the last earlier
    # one. That earlier value is therefore the reference for the first changes.
    previous_values = _find_previous_values(rows, start_index, column_indices)
    changes = _compute_startup_changes(window[: startup_row_count + lag], previous_values, lag)
    is_jump = changes > _LATE_JUMP_RATIO * reference_changes
    is_jump[: lag + 1] = changes[: lag + 1] > _JUMP_RATIO * reference_changes

    level_row_count = round(_LEVEL_WINDOW_S / step_s)
    for window_column in np.flatnonzero(is_jump.any(axis=0)).tolist():
        column = column_indices[window_column]
        last_jump_index = start_index + np.flatnonzero(is_jump[:, window_column])[-1]
        following_values = rows[last_jump_index:, column]
        level = following_values[np.isfinite(following_values)][:level_row_count].mean()
        rows[:start_index, column] += level - previous_values[window_column]
        startup_values = rows[start_index:last_jump_index, column]
        np.copyto(startup_values, level, where=np.isfinite(startup_values))


def _compute_reference_changes(reference: Float64Array, step_s: float, lag: int) -> Float64Array | None:
    """Return each column's 90th percentile of absolute changes over `lag` rows, or None if no change is valid.

    It is infinite, which disables detection, for a column that is valid in less than half of the reference window.
    """
    sorted_changes = np.sort(np.abs(reference[lag:] - reference[:-lag]), axis=0)  # NaN sorts last
    valid_counts = np.isfinite(sorted_changes).sum(axis=0)
    if not valid_counts.any():
        return None
    quantile_indices = (valid_counts * _REFERENCE_QUANTILE).astype(int)
    quantiles: Float64Array = sorted_changes[quantile_indices, np.arange(reference.shape[1])]
    quantiles[valid_counts * step_s < _REFERENCE_WINDOW_S / 2] = np.inf
    return quantiles


def _find_previous_values(rows: Float64Array, start_index: int, column_indices: IntArray) -> Float64Array:
    """Return each column's last finite value before the row `start_index`, or its value in that row if it has none."""
    previous_values: Float64Array = rows[start_index, column_indices]  # indexing by an array makes a copy
    if start_index == 0:
        return previous_values
    for window_column, column in enumerate(column_indices):
        earlier_values = rows[:start_index, column]
        earlier_values = earlier_values[np.isfinite(earlier_values)]
        if len(earlier_values):
            previous_values[window_column] = earlier_values[-1]
    return previous_values


def _compute_startup_changes(startup_rows: Float64Array, previous_values: Float64Array, lag: int) -> Float64Array:
    """Return each row's absolute change over `lag` rows, with `previous_values` prepended and NaN forward-filled."""
    padded = np.vstack([np.tile(previous_values, (lag, 1)), startup_rows])
    if np.isnan(padded).any():
        for row in range(lag, len(padded)):
            np.copyto(padded[row], padded[row - 1], where=np.isnan(padded[row]))
    changes: Float64Array = np.abs(padded[lag:] - padded[:-lag])
    return changes
