"""Conversion of an EyeLink's link samples to gaze positions on LSL's clock."""

import math
from typing import Any, NamedTuple

import numpy as np
import pylink  # type: ignore[import-not-found]
import pylsl

from affectloop.core.array_types import Float64Array

_CLOCK_READING_COUNT = 3


class _ClockReading(NamedTuple):
    """How long a reading of the tracker's clock took, and LSL time minus tracker time. The shortest sorts first."""

    duration_s: float
    offset_s: float


def drain_samples(connection: Any) -> Float64Array:
    """Empty the link queue of `connection`, a `pylink.EyeLink`.

    Returns
    -------
    samples : shape (sample, 3)
        LSL time in s, and x and y in pixels from the top left. The position is the mean of the eyes that were
        detected, or NaN.
    """
    rows = []
    for item_type in iter(connection.getNextData, 0):
        if item_type == pylink.SAMPLE_TYPE:
            sample = connection.getFloatData()
            tracker_time_s = sample.getTime() / 1000
            rows.append((tracker_time_s, *_get_position(sample)))
    samples = np.array(rows, np.float64).reshape(-1, 3)
    if rows:
        samples[:, 0] += _measure_clock_offset(connection)
    return samples


def _get_position(sample: Any) -> tuple[float, float]:
    """Return the mean x and y of the eyes that were detected in a pylink sample, or NaN."""
    positions = [eye.getGaze() for eye in (sample.getLeftEye(), sample.getRightEye()) if _is_detected(eye)]
    if not positions:
        return math.nan, math.nan
    mean_x = sum(x for x, _ in positions) / len(positions)
    mean_y = sum(y for _, y in positions) / len(positions)
    return mean_x, mean_y


def _is_detected(eye: Any) -> bool:
    return eye is not None and eye.getPupilSize() > 0 and pylink.MISSING_DATA not in eye.getGaze()


def _measure_clock_offset(connection: Any) -> float:
    """Return LSL time minus tracker time in s, from the reading that was interrupted least.

    pylink keeps its own estimate of the tracker's clock, so a reading causes no network traffic.
    """
    readings = []
    for _ in range(_CLOCK_READING_COUNT):
        start: float = pylsl.local_clock()
        tracker_time_s: float = connection.trackerTimeUsec() / 1e6
        end: float = pylsl.local_clock()
        readings.append(_ClockReading(duration_s=end - start, offset_s=(start + end) / 2 - tracker_time_s))
    return min(readings).offset_s
