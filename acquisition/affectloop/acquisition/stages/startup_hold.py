"""The stage that removes start-up values from the traces.

`startup_values.py` does this for epochs, but needs later samples. This stage is causal.
"""

import math

import numpy as np

from affectloop.acquisition.stages.chunk import Chunk
from affectloop.acquisition.stages.jit import compile_with_numba
from affectloop.acquisition.stages.startup_values import MAX_STARTUP_S, MIN_INTERRUPTION_S
from affectloop.core.array_types import Float64Array

_JUMP_THRESHOLD = 0.1  # natural-log density from one sample to the next: about 3 µM at 30 mm
_HOLD_DURATION_S = 5.0  # TDDR's causal repair of the same jump has ended by then
_PREVIOUS_TIME_S, _START_TIME_S, _HOLD_END_S, _PREVIOUS_DENSITY, _OFFSET = range(5)  # rows of the state


class StartupHold:
    """Hold a column constant for 5 s after a jump near its start, and then continue from the held value.

    A column starts with its first valid value, and again after more than `MIN_INTERRUPTION_S` without one. Only a jump
    within `MAX_STARTUP_S` of a start is held.

    Parameters
    ----------
    column_count
        The number of columns of each chunk.
    """

    def __init__(self, column_count: int) -> None:
        self._state = np.zeros((5, column_count))
        self._state[[_PREVIOUS_TIME_S, _HOLD_END_S]] = -math.inf

    def register_restart(self) -> None:
        """Treat each column's next value as its first."""
        self._state[_PREVIOUS_TIME_S] = -math.inf

    def process(self, chunk: Chunk) -> Chunk:
        """Return the corrected copy of `chunk`, which holds optical density."""
        return Chunk(chunk.times, _suppress_jumps(chunk.times, chunk.values, self._state))


@compile_with_numba
def _suppress_jumps(times: Float64Array, values: Float64Array, state: Float64Array) -> Float64Array:
    """Return `values` less each column's summed changes during holds, and advance `state` in place."""
    corrected = values.copy()
    for row in range(len(times)):
        for column in range(values.shape[1]):
            value = values[row, column]
            if math.isnan(value):
                continue
            if times[row] - state[_PREVIOUS_TIME_S, column] > MIN_INTERRUPTION_S:
                state[_START_TIME_S, column] = times[row]
            change = value - state[_PREVIOUS_DENSITY, column]
            is_starting = times[row] - state[_START_TIME_S, column] <= MAX_STARTUP_S
            if is_starting and abs(change) > _JUMP_THRESHOLD:
                state[_HOLD_END_S, column] = times[row] + _HOLD_DURATION_S
            if times[row] < state[_HOLD_END_S, column]:
                state[_OFFSET, column] += change
            state[_PREVIOUS_TIME_S, column] = times[row]
            state[_PREVIOUS_DENSITY, column] = value
            corrected[row, column] = value - state[_OFFSET, column]
    return corrected
