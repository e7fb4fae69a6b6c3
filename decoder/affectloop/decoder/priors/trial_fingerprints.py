"""Recognising a recording's trials by their features, whatever its name or file format.

A prior stores a fingerprint of each trial, so that `trial_exclusion` can find the recording that is being scored.
"""

import numpy as np

from affectloop.core.array_types import Float64Array
from affectloop.core.features import WINDOW_COUNT

FINGERPRINT_SIZE = 23
_MIN_CHANNELS_FOR_PATTERN = 4
_MAX_SAME_TRIAL_DISTANCE = 0.002  # an export differs by rounding only
_MAX_REPEAT_ERROR = 1e-5  # relative
_SEQUENCE_LENGTH = 3
# A recording whose start is cut off has different features, because the filters restart. In real recordings that were
# cut in half, the closest sequence was within 0.21 of the original. With 8 or more channels, no two different
# sequences were within 0.42.
_MAX_SEQUENCE_DISTANCE = 0.3
_MAX_SEQUENCE_DISTANCE_FEW_CHANNELS = 0.1


def compute_fingerprints(features: Float64Array) -> Float64Array:
    """Reduce each trial to a unit vector that is independent of the features' scale.

    Model files store the result, so a change to this function needs a new format version.

    Parameters
    ----------
    features : shape (trial, feature)
        The trials, in any unit.

    Returns
    -------
    shape (trial, `FINGERPRINT_SIZE`)
        The fingerprints.
    """
    trial_count, feature_count = features.shape
    channel_count = feature_count // WINDOW_COUNT
    windows = features.reshape(trial_count, WINDOW_COUNT, channel_count)
    first_window, second_window, third_window = windows.transpose(1, 0, 2)
    slope = third_window - first_window
    curvature = first_window - 2 * second_window + third_window
    components = np.stack([first_window, slope, curvature], axis=1)
    if channel_count >= _MIN_CHANNELS_FOR_PATTERN:
        # The signal that is common to all channels is similar in any two trials, so it is removed.
        components = _normalize_vectors(components - np.median(components, axis=2, keepdims=True))
    # Each element of a fingerprint sums every `FINGERPRINT_SIZE`th value, with alternating signs.
    indices = np.arange(feature_count)
    projection = np.zeros((feature_count, FINGERPRINT_SIZE))
    projection[indices, indices % FINGERPRINT_SIZE] = (-1.0) ** (indices // FINGERPRINT_SIZE)
    return _normalize_vectors(components.reshape(features.shape) @ projection)


def has_common_trials(first: Float64Array, second: Float64Array, channel_count: int) -> bool:
    """Return whether two recordings have an identical trial, or `_SEQUENCE_LENGTH` similar consecutive trials.

    Parameters
    ----------
    first, second : shape (trial, `FINGERPRINT_SIZE`)
        The fingerprints of each recording, in time order.
    channel_count
        The number of long channels. With few channels, unrelated trials are more similar and the limit is stricter.
    """
    distances = np.sqrt(np.maximum(2 - 2 * first @ second.T, 0))
    if (distances < _MAX_SAME_TRIAL_DISTANCE).any():
        return True
    if min(distances.shape) < _SEQUENCE_LENGTH:
        return False
    blocks = np.lib.stride_tricks.sliding_window_view(distances, (_SEQUENCE_LENGTH, _SEQUENCE_LENGTH))
    sequence_distances = np.trace(blocks, axis1=2, axis2=3) / _SEQUENCE_LENGTH
    has_pattern = channel_count >= _MIN_CHANNELS_FOR_PATTERN
    limit = _MAX_SEQUENCE_DISTANCE if has_pattern else _MAX_SEQUENCE_DISTANCE_FEW_CHANNELS
    return bool((sequence_distances < limit).any())


def find_repeated_trial(features: Float64Array) -> tuple[int, int] | None:
    """Find two non-zero rows of `features`, shape (trial, feature), that differ by rounding error at most.

    Returns
    -------
    tuple or None
        The two row indices in ascending order, or None if there is no duplicate.
    """
    norms = np.linalg.norm(features, axis=1)
    # Duplicates have nearly equal norms, so each row is compared only with its neighbours in the order of norms.
    order = np.argsort(norms, kind="stable")
    sorted_norms = norms[order]
    end_ranks = np.searchsorted(sorted_norms, sorted_norms * (1 + _MAX_REPEAT_ERROR), side="right")
    repeats = []
    for rank in np.flatnonzero(sorted_norms > 0):
        index = int(order[rank])
        candidates = order[rank + 1 : end_ranks[rank]]
        errors = np.linalg.norm(features[candidates] - features[index], axis=1)
        duplicates = candidates[errors <= _MAX_REPEAT_ERROR * norms[index]]
        if len(duplicates):
            duplicate_index = int(duplicates[0])
            repeats.append((min(index, duplicate_index), max(index, duplicate_index)))
    return min(repeats, default=None)


def _normalize_vectors(vectors: Float64Array) -> Float64Array:
    """Scale `vectors` to unit length along the last axis. A zero vector remains zero."""
    normalized: Float64Array = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-300)
    return normalized
