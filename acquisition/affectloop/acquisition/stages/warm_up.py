"""The stage that times the warm-up, which starts with the first valid sample. Trials that start in it are rejected."""

import math

import numpy as np

from affectloop.acquisition.stages.chunk import Chunk


class WarmUpTimer:
    """Determine when the warm-up ends.

    Parameters
    ----------
    duration_s
        The length of the warm-up.

    Attributes
    ----------
    end_s
        The session time at which the warm-up ends. Infinite until a sample has had a finite value.
    """

    def __init__(self, duration_s: float) -> None:
        self.end_s = math.inf
        self._duration_s = duration_s

    def process(self, density: Chunk) -> Chunk:
        """Start the warm-up at the first sample that has a finite value, and return `density` unchanged."""
        if self.end_s == math.inf:
            is_valid = np.isfinite(density.values).any(axis=1)
            if is_valid.any():
                self.end_s = float(density.times[is_valid.argmax()]) + self._duration_s
        return density

    def compute_remaining_s(self, time_s: float) -> float:
        """Return the remaining duration of the warm-up at the session time `time_s`."""
        return min(max(self.end_s - time_s, 0.0), self._duration_s)
