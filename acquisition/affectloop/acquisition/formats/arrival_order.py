"""Interleave a file's signal and markers in the order in which a live session would have received them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from affectloop.acquisition.records import Samples, build_text_sample, merge_by_timestamp
from affectloop.acquisition.stages.dejitter import BACKWARD_JUMP_TOLERANCE_S
from affectloop.acquisition.trials.clock_validation import CLOCK_SHIFT_TOLERANCE_S
from affectloop.core.markers import MistimedInterval, encode_marker

EVENT_STREAM_ID = 2


class _TimestampRange(NamedTuple):
    """A closed interval of timestamps."""

    first_s: float
    last_s: float


def order_by_arrival(
    file_name: str, signal: Samples, markers: Sequence[Samples], notes: list[str]
) -> Iterator[Samples]:
    """Yield the signal in chunks, with each marker after the first sample that reaches its timestamp.

    Backward jumps of the signal's clock split it into segments, and a marker belongs to the first segment that spans
    its timestamp. If segments overlap in time, the file does not show which one a marker belongs to, nor whether the
    markers' clock jumped too. A `MistimedInterval` marker then comes first and covers the ambiguous timestamps.

    Parameters
    ----------
    file_name
        The recording's name, for notes.
    signal
        All samples of the signal.
    markers
        Records of one sample each, sorted by timestamp.
    notes
        Receives a note if the clock jumps back.
    """
    jump_indices = np.flatnonzero(np.diff(signal.timestamps) < -BACKWARD_JUMP_TOLERANCE_S) + 1
    if not len(jump_indices):
        yield from merge_by_timestamp(signal, markers)
        return
    segments = _split_signal(signal, jump_indices.tolist())
    spans = [_TimestampRange(float(segment.timestamps.min()), float(segment.timestamps.max())) for segment in segments]
    first_jump_index = jump_indices[0]
    jump_s = signal.timestamps[first_jump_index - 1] - signal.timestamps[first_jump_index]
    detail = f"The signal's clock jumps back by {jump_s:,.1f} s after sample {first_jump_index:,}."
    ambiguous_span = _find_ambiguous_span(spans)
    if ambiguous_span:
        notes.append(f"{file_name}: {detail} It repeats times, so trials whose timestamps are ambiguous are rejected.")
        mistimed_interval = MistimedInterval(ambiguous_span.first_s, ambiguous_span.last_s, detail)
        yield build_text_sample(EVENT_STREAM_ID, signal.timestamps.item(0), encode_marker(mistimed_interval))
    else:
        notes.append(f"{file_name}: {detail} Each event is assigned to the samples that span its timestamp.")
    for segment, segment_markers in zip(segments, _group_markers_by_span(markers, spans), strict=True):
        yield from merge_by_timestamp(segment, segment_markers)


def _split_signal(signal: Samples, split_indices: list[int]) -> list[Samples]:
    """Split `signal` before each of the sample indices `split_indices`."""
    bounds = itertools.pairwise([0, *split_indices, len(signal.timestamps)])
    return [
        Samples(signal.stream_id, signal.timestamps[start:stop], signal.values[start:stop]) for start, stop in bounds
    ]


def _group_markers_by_span(markers: Sequence[Samples], spans: list[_TimestampRange]) -> list[list[Samples]]:
    """Assign each marker to the first span that contains its timestamp, or to the last span if none does."""
    marker_timestamps = np.array([marker.timestamps.item(0) for marker in markers])
    span_indices = np.full(len(markers), len(spans) - 1)
    for span_index in reversed(range(len(spans))):  # an earlier span overwrites a later one
        start = np.searchsorted(marker_timestamps, spans[span_index].first_s)
        stop = np.searchsorted(marker_timestamps, spans[span_index].last_s, "right")
        span_indices[start:stop] = span_index
    markers_by_span: list[list[Samples]] = [[] for _ in spans]
    for span_index, marker in zip(span_indices.tolist(), markers, strict=True):
        markers_by_span[span_index].append(marker)
    return markers_by_span


def _find_ambiguous_span(spans: list[_TimestampRange]) -> _TimestampRange | None:
    """Return the range from the first timestamp that occurs twice to the latest, or None if the spans are disjoint.

    If the overlaps total at most `CLOCK_SHIFT_TOLERANCE_S`, the range ends with the last overlap.
    """
    latest_s = -math.inf
    overlaps = []
    for first_s, last_s in sorted(spans):
        if first_s < latest_s:
            overlaps.append(_TimestampRange(first_s, min(latest_s, last_s)))
        latest_s = max(latest_s, last_s)
    if not overlaps:
        return None
    is_within_tolerance = sum(overlap.last_s - overlap.first_s for overlap in overlaps) <= CLOCK_SHIFT_TOLERANCE_S
    end_s = max(overlap.last_s for overlap in overlaps) if is_within_tolerance else latest_s
    return _TimestampRange(overlaps[0].first_s, end_s)
