"""Fixation detection by a velocity threshold whose window and level adapt to the gaze's noise.

Velocity is the shift between the mean positions in two adjacent windows. A longer window suppresses noise and blurs
saccades, so the shortest sufficient one is used, and each fixation's edges are then refined sample by sample. The
threshold's dependence on the noise follows Engbert and Kliegl (2003).
"""

import math
from typing import NamedTuple

import numpy as np

from affectloop.core.array_types import Float64Array

VELOCITY_THRESHOLD_DEG_S = 30.0  # the EyeLink parser's velocity threshold
MIN_DURATION_S = 0.05
_MAX_GAP_S = 0.075  # a longer loss of the eye is a blink or a gap, which ends a fixation; a shorter one is ignored
_MAX_GAP_INTERVALS = 2.5  # the same limit in sample intervals, which is the longer one at a low rate
_MIN_WINDOW_S = 0.008
_MAX_WINDOW_S = 0.05
_MIN_SACCADE_DEG = 0.15  # the EyeLink parser's motion threshold
_MAX_SHIFT_THRESHOLD_DEG = 0.3  # at a low rate, a whole saccade falls between two samples
_THRESHOLD_SIGMAS = 3.5
_EDGE_SIGMAS = 2.0  # of the noise before the median filter
_MAX_NOISE_DEG = 1.0  # a higher estimate comes from gaze that moves most of the time
_NOISE_QUANTILE = 0.25  # saccades can affect half of the windows


class _SaccadeCriterion(NamedTuple):
    """The detection parameters for one recording.

    Attributes
    ----------
    window_length
        The number of samples in each of the two adjacent windows.
    min_shift_deg
        The lowest threshold for the shift between the windows' means. Noise can raise the threshold.
    shift_noise_deg, sample_noise_deg
        The standard deviation on one axis of that shift, and of a single sample.
    """

    window_length: int
    min_shift_deg: float
    shift_noise_deg: float
    sample_noise_deg: float


class _WindowShifts(NamedTuple):
    """The shift between adjacent windows at each sample boundary, and the factor by which short windows add noise."""

    distances_deg: Float64Array
    noise_factors: Float64Array


def detect_fixations(samples: Float64Array, px_per_degree: float) -> Float64Array:
    """Find the fixations in gaze of any sample rate. A saccade, a blink or a gap ends a fixation.

    Parameters
    ----------
    samples : shape (sample, 3)
        Time in s, and x and y in pixels, which are NaN where no eye was detected.
    px_per_degree
        Pixels per degree of visual angle.

    Returns
    -------
    fixations : shape (fixation, 4)
        Start and end in s, and mean x and y in pixels. Each sample counts for the sample interval that is centred on
        its time.
    """
    samples = _drop_unordered_samples(samples)
    valid_samples = samples[np.isfinite(samples).all(axis=1)]
    if len(valid_samples) < 3:
        return np.empty((0, 4))
    interval_s = _estimate_sample_interval_s(samples[:, 0])
    max_interval_s = max(_MAX_GAP_S, _MAX_GAP_INTERVALS * interval_s)
    gap_indices = np.flatnonzero(np.diff(valid_samples[:, 0]) > max_interval_s) + 1
    segments = np.split(valid_samples, gap_indices)
    raw_traces = [segment[:, 1:] / px_per_degree for segment in segments]
    criterion = _choose_criterion(raw_traces, interval_s)  # the median filter's equal values would hide the noise
    traces = map(_remove_spikes, raw_traces)
    fixations = []
    for segment, trace in zip(segments, traces, strict=True):
        for start, stop in _find_spans(trace, criterion):
            start_s = segment[start, 0] - interval_s / 2
            end_s = segment[stop - 1, 0] + interval_s / 2
            if stop - start > 1 and round(end_s - start_s, 6) >= MIN_DURATION_S:
                position_px = trace[start:stop].mean(axis=0) * px_per_degree
                fixations.append([start_s, end_s, *position_px])
    return np.array(fixations).reshape(-1, 4)


def _drop_unordered_samples(samples: Float64Array) -> Float64Array:
    """Keep only the samples that are later than all samples before them."""
    latest_times_s = np.maximum.accumulate(samples[:, 0])
    is_later = np.diff(latest_times_s, prepend=-np.inf) > 0
    ordered_samples: Float64Array = samples[is_later]
    return ordered_samples


def _estimate_sample_interval_s(times_s: Float64Array) -> float:
    """Return the mean interval outside gaps. The median is near 0 if a relay timestamps samples in bursts."""
    intervals_s = np.diff(times_s)
    max_interval_s = max(_MAX_GAP_S, _MAX_GAP_INTERVALS * float(np.median(intervals_s)))
    return float(intervals_s[intervals_s <= max_interval_s].mean())


def _remove_spikes(trace: Float64Array) -> Float64Array:
    """Apply a median filter of three samples, which preserves steps."""
    padded = np.pad(trace, ((1, 1), (0, 0)), mode="edge")
    filtered: Float64Array = np.median([padded[:-2], padded[1:-1], padded[2:]], axis=0)
    return filtered


def _choose_criterion(traces: list[Float64Array], interval_s: float) -> _SaccadeCriterion:
    """Lengthen the window until the noise stays below the smallest saccade that the velocity threshold detects."""
    window_length = math.ceil(round(_MIN_WINDOW_S / interval_s, 2))
    max_window_length = math.ceil(round(_MAX_WINDOW_S / interval_s, 1))
    while True:
        min_shift_deg = min(VELOCITY_THRESHOLD_DEG_S * window_length * interval_s, _MAX_SHIFT_THRESHOLD_DEG)
        max_shift_noise_deg = _MAX_NOISE_DEG * math.sqrt(2 / window_length)
        shift_noise_deg = min(_estimate_noise(traces, window_length), max_shift_noise_deg)
        if _THRESHOLD_SIGMAS * shift_noise_deg <= min_shift_deg or window_length >= max_window_length:
            sample_noise_deg = shift_noise_deg * math.sqrt(window_length / 2)
            return _SaccadeCriterion(window_length, min_shift_deg, shift_noise_deg, sample_noise_deg)
        window_length = min(math.ceil(1.5 * window_length), max_window_length)


def _estimate_noise(traces: list[Float64Array], window_length: int) -> float:
    """Return the standard deviation of the shift on one axis, from a quantile of its Rayleigh-distributed length."""
    shifts = np.concatenate([_compute_shifts(trace, window_length).distances_deg for trace in traces])
    if not len(shifts):
        return 0.0
    return float(np.quantile(shifts, _NOISE_QUANTILE)) / math.sqrt(-2 * math.log(1 - _NOISE_QUANTILE))


def _compute_shifts(trace: Float64Array, window_length: int) -> _WindowShifts:
    """Return the shift between each sample and the next, and how much the trace's ends multiply its noise."""
    sums = np.vstack([np.zeros(2), np.cumsum(trace, axis=0)])
    boundaries = np.arange(1, len(trace))
    counts_before = np.minimum(boundaries, window_length)
    counts_after = counts_before[::-1]
    means_before = (sums[boundaries] - sums[boundaries - counts_before]) / counts_before[:, None]
    means_after = (sums[boundaries + counts_after] - sums[boundaries]) / counts_after[:, None]
    noise_factors = np.sqrt((1 / counts_before + 1 / counts_after) * window_length / 2)
    return _WindowShifts(np.linalg.norm(means_after - means_before, axis=1), noise_factors)


def _find_spans(trace: Float64Array, criterion: _SaccadeCriterion) -> list[tuple[int, int]]:
    """Return the start and stop index of each stationary part of `trace`."""
    shifts = _compute_shifts(trace, criterion.window_length)
    noise_thresholds_deg = _THRESHOLD_SIGMAS * criterion.shift_noise_deg * shifts.noise_factors
    thresholds_deg = np.maximum(criterion.min_shift_deg, noise_thresholds_deg)
    is_stationary = np.concatenate([[False], shifts.distances_deg <= thresholds_deg, [False]])
    edges = np.flatnonzero(np.diff(is_stationary)).reshape(-1, 2)
    # A sample next to a saccade can belong to it. If the rate allows, it is excluded here, and `_extend_span_edges`
    # restores it if its position matches.
    margin = 1 if criterion.window_length > 1 else 0
    spans = [(start + margin, stop + 1 - margin) for start, stop in edges.tolist() if stop - start > margin]
    merged_spans = _merge_spans(trace, spans, criterion)
    return _extend_span_edges(trace, merged_spans, criterion)


def _merge_spans(
    trace: Float64Array, spans: list[tuple[int, int]], criterion: _SaccadeCriterion
) -> list[tuple[int, int]]:
    """Join consecutive spans that noise or a microsaccade has split."""
    merged_spans = spans[:1]
    for start, stop in spans[1:]:
        previous_start, previous_stop = merged_spans[-1]
        distance_deg = math.dist(trace[previous_start:previous_stop].mean(axis=0), trace[start:stop].mean(axis=0))
        is_adjacent = start - previous_stop <= 3 * criterion.window_length
        noise_deg = criterion.sample_noise_deg * math.sqrt(1 / (previous_stop - previous_start) + 1 / (stop - start))
        if is_adjacent and distance_deg < max(_MIN_SACCADE_DEG, _THRESHOLD_SIGMAS * noise_deg):
            merged_spans[-1] = (previous_start, stop)
        else:
            merged_spans.append((start, stop))
    return merged_spans


def _extend_span_edges(
    trace: Float64Array, spans: list[tuple[int, int]], criterion: _SaccadeCriterion
) -> list[tuple[int, int]]:
    """Extend each span over the samples that only the window's blur has excluded."""
    refined_spans: list[tuple[int, int]] = []
    previous_stop = 0
    for index, (start, stop) in enumerate(spans):
        if index + 1 < len(spans):
            next_start, next_stop = spans[index + 1]
        else:
            next_start = len(trace)
            next_stop = len(trace)
        span_positions = trace[start:stop]
        next_span_positions = trace[next_start:next_stop]
        # The start is extended like the end, in reversed time. The previous span has already taken its samples.
        reversed_candidates = trace[previous_stop:start][::-1]
        count_before = _count_matching_samples(reversed_candidates, span_positions[::-1], np.empty((0, 2)), criterion)
        count_after = _count_matching_samples(trace[stop:next_start], span_positions, next_span_positions, criterion)
        refined_spans.append((start - count_before, stop + count_after))
        previous_stop = stop + count_after
    return refined_spans


def _count_matching_samples(
    candidates: Float64Array,
    span_positions: Float64Array,
    next_span_positions: Float64Array,
    criterion: _SaccadeCriterion,
) -> int:
    """Return how many of `candidates`, the positions that follow `span_positions`, belong to that span.

    A candidate matches if it is within the noise of the span's end, and nearer to it than to the start of
    `next_span_positions`. The result maximises the number of matches minus the number of mismatches.
    """
    candidates = candidates[: criterion.window_length]
    edge_length = 2 * criterion.window_length
    span_end = span_positions[-edge_length:].mean(axis=0)
    distances = np.linalg.norm(candidates - span_end, axis=1)
    is_matching = distances <= _EDGE_SIGMAS * criterion.sample_noise_deg
    if len(next_span_positions):
        next_span_start = next_span_positions[:edge_length].mean(axis=0)
        is_matching &= distances < np.linalg.norm(candidates - next_span_start, axis=1)
    net_match_counts = np.cumsum(np.where(is_matching, 1, -1))
    return int(np.argmax(np.concatenate([[0], net_match_counts])))
