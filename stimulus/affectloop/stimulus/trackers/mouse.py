"""The mouse pointer as an eye tracker, for rehearsal."""

import math
from collections.abc import Callable

import numpy as np
import pylsl

from affectloop.core.array_types import Float64Array


class MouseTracker:
    """Sample the pointer once per frame.

    Parameters
    ----------
    get_pointer_position
        Returns x and y in pixels from the top left of the window.
    frame_interval_s
        The display's refresh interval.
    """

    def __init__(self, get_pointer_position: Callable[[], tuple[float, float]], frame_interval_s: float) -> None:
        self.rate_hz = 1 / frame_interval_s
        self._get_pointer_position = get_pointer_position
        self._last_timestamp = -math.inf

    def calibrate(self) -> None:
        """Do nothing: the pointer is in screen coordinates already."""

    def read_samples(self) -> Float64Array:
        """Return one row of LSL time, x and y, or no row if this frame has been sampled."""
        timestamp = pylsl.local_clock()
        if timestamp - self._last_timestamp < 0.5 / self.rate_hz:
            return np.empty((0, 3))
        self._last_timestamp = timestamp
        return np.array([[timestamp, *self._get_pointer_position()]])

    def send_message(self, text: str, timestamp: float | None = None) -> None:
        """Do nothing: there is no data file."""

    def close(self) -> None:
        """Do nothing: the window owns the pointer."""
