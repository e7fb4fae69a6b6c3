"""Replace outliers among a file's timestamps before the signal is converted to records."""

import itertools
import math

import numpy as np

from affectloop.acquisition.stages.dejitter import BACKWARD_JUMP_TOLERANCE_S
from affectloop.core.array_types import Float64Array

MAX_REPAIR_S = 30.0  # a longer segment on another clock may contain markers, whose own clock is unknown
_MAX_REGULAR_INTERVAL_S = 2.0  # or twice the median interval, if that is longer
_MIN_ELAPSED_S = 1e-9  # any less is a rounding error
_MAX_ISOLATED_S = 5.0
_MIN_ISOLATING_GAP_S = 60.0


def measure_period_s(times_s: Float64Array) -> float:
    """Return the mean interval between `times_s`, excluding gaps and jumps, or NaN if time does not advance."""
    intervals_s = np.diff(times_s)
    intervals_s = intervals_s[np.isfinite(intervals_s)]
    if not len(intervals_s):
        return math.nan
    max_interval_s = max(_MAX_REGULAR_INTERVAL_S, 2 * float(np.median(intervals_s)))
    regular_intervals_s = intervals_s[np.abs(intervals_s) <= max_interval_s]
    return float(regular_intervals_s.mean()) if regular_intervals_s.sum() > _MIN_ELAPSED_S else math.nan


def repair_timestamps(file_name: str, times_s: Float64Array, notes: list[str]) -> Float64Array:
    """Replace outlying timestamps by evenly spaced ones.

    Outliers are up to 30 s of samples whose timestamps are not finite or contradict the order of the others, and up to
    5 s of samples at either end that are over a minute from the rest. Gaps and lasting jumps are kept.

    Parameters
    ----------
    file_name
        The recording's name, for the note.
    times_s : shape (sample,)
        The timestamps in seconds. They are not modified.
    notes
        Receives a note if a timestamp was replaced.

    Returns
    -------
    repaired_s : shape (sample,)
        A repaired copy, or `times_s` itself if nothing was replaced.
    """
    with np.errstate(all="ignore"):
        period_s = measure_period_s(times_s)
        if math.isnan(period_s):
            return times_s
        runs = _select_ordered_runs(times_s, max(BACKWARD_JUMP_TOLERANCE_S, 2 * period_s))
    _drop_isolated_ends(runs, times_s, period_s)
    repaired_s = times_s.copy()
    # The outliers are the samples before, between and after the runs.
    outlier_starts = [0, *(run.stop for run in runs)]
    outlier_stops = [*(run.start for run in runs), len(times_s)]
    for start, stop in zip(outlier_starts, outlier_stops, strict=True):
        if 0 < (stop - start) * period_s <= MAX_REPAIR_S and stop - start < len(times_s):
            _replace_outliers(repaired_s, start, stop, period_s)
    changed_indices = np.flatnonzero(np.isfinite(repaired_s) & (repaired_s != times_s))
    if not len(changed_indices):
        return times_s
    first_index = changed_indices.item(0)
    notes.append(
        f"{file_name} has outlying timestamps ({len(changed_indices):,}), which were replaced by evenly spaced ones. "
        f"The first is that of sample {first_index + 1:,}: {times_s[first_index]:,.3f} s, "
        f"where {repaired_s[first_index]:,.3f} s is expected."
    )
    return repaired_s


def _select_ordered_runs(times_s: Float64Array, max_step_s: float) -> list[range]:
    """Return the index ranges that have no step above `max_step_s` and follow each other in time.

    If a run starts before earlier runs end, it replaces them if it has more samples than they do, and is dropped
    otherwise.
    """
    is_regular_step = np.abs(np.diff(times_s)) <= max_step_s  # False next to a NaN
    jump_indices = np.flatnonzero(~is_regular_step) + 1
    runs: list[range] = []
    for start, stop in itertools.pairwise([0, *jump_indices.tolist(), len(times_s)]):
        if not math.isfinite(times_s[start]):
            continue
        kept_count = len(runs)
        conflicting_sample_count = 0
        while kept_count and conflicting_sample_count < stop - start:
            previous_run = runs[kept_count - 1]
            if times_s[previous_run.stop - 1] <= times_s[start] + BACKWARD_JUMP_TOLERANCE_S:
                break
            kept_count -= 1
            conflicting_sample_count += len(previous_run)
        if conflicting_sample_count < stop - start:
            runs[kept_count:] = [range(start, stop)]
    return runs


def _drop_isolated_ends(runs: list[range], times_s: Float64Array, period_s: float) -> None:
    """Remove from `runs` those within `_MAX_ISOLATED_S` of either end that a long gap separates from the rest."""
    max_count = _MAX_ISOLATED_S / period_s
    sample_count = len(times_s)
    if sample_count <= 2 * max_count:
        return
    gap_indices = [
        index
        for index in range(1, len(runs))
        if times_s[runs[index].start] - times_s[runs[index - 1].stop - 1] > _MIN_ISOLATING_GAP_S
    ]
    start = max((index for index in gap_indices if runs[index - 1].stop <= max_count), default=0)
    stop = min((index for index in gap_indices if sample_count - runs[index].start <= max_count), default=len(runs))
    if start < stop:
        runs[:] = runs[start:stop]


def _replace_outliers(times_s: Float64Array, start: int, stop: int, period_s: float) -> None:
    """Overwrite `times_s[start:stop]` with times derived from the neighbouring samples.

    If the neighbours are too far apart, the new times continue from the earlier one and a gap follows. Nothing changes
    if the neighbours are too close together, or if a gap would follow more than `_MAX_ISOLATED_S` of outliers.
    """
    outlier_count = stop - start
    sample_offsets = np.arange(1, outlier_count + 1)
    if start == 0:
        times_s[:stop] = times_s[stop] - period_s * sample_offsets[::-1]
        return
    if stop < len(times_s):
        span_s = times_s[stop] - times_s[start - 1]
        excess_s = span_s - period_s * (outlier_count + 1)
        if excess_s < -BACKWARD_JUMP_TOLERANCE_S:
            return
        if excess_s > BACKWARD_JUMP_TOLERANCE_S and outlier_count * period_s > _MAX_ISOLATED_S:
            return
        if excess_s <= BACKWARD_JUMP_TOLERANCE_S:
            period_s = span_s / (outlier_count + 1)
    times_s[start:stop] = times_s[start - 1] + period_s * sample_offsets
