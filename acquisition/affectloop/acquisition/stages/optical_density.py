"""The stage that converts a device's values to changes in optical density, and marks invalid values as missing."""

import math

import numpy as np

from affectloop.acquisition.stages.chunk import Chunk
from affectloop.acquisition.stages.jit import compile_with_numba
from affectloop.core.array_types import Float64Array
from affectloop.core.config.settings import Quantity

# The base-10 density that OxySoft sends for an unused pair, for a pair without light, and for all columns at start-up.
OXYSOFT_PLACEHOLDER = 4.81625
LN10 = math.log(10)
_PLACEHOLDER_DENSITY = OXYSOFT_PLACEHOLDER * LN10
_PLACEHOLDER_TOLERANCE = 2e-5  # natural-log density
_STALE_TIMEOUT_S = 1.0
_PREVIOUS_DENSITY, _CHANGE_TIME_S, _BASELINE, _PREVIOUS_OUTPUT = range(4)  # rows of the state


class OpticalDensity:
    """Compute natural-log optical density relative to each column's first valid value.

    Intensity is converted as ``-ln(intensity)``, and base-10 density is multiplied by ln 10. The output is NaN for
    OxySoft's placeholder, for an intensity of zero or less, for a value that is not finite, and for a value that has
    not changed for more than 1 s. A column that becomes valid after more than 1 s continues from its last output,
    because its optode may have moved in the meantime.

    Parameters
    ----------
    quantity
        What the input holds. With "haemoglobin", the input must have been converted to natural-log density.
    column_count
        The number of columns of each chunk.
    """

    def __init__(self, quantity: Quantity, column_count: int) -> None:
        self._is_intensity = quantity == "intensity"
        self._scale = LN10 if quantity == "optical_density" else 1.0
        self._state = np.zeros((4, column_count))
        self._state[_PREVIOUS_DENSITY] = math.nan
        self._state[_CHANGE_TIME_S] = -math.inf

    def process(self, chunk: Chunk) -> Chunk:
        """Return the optical density of `chunk`."""
        densities = _convert_to_density(chunk.times, chunk.values, self._is_intensity, self._scale, self._state)
        return Chunk(chunk.times, densities)


@compile_with_numba
def _convert_to_density(
    times: Float64Array, values: Float64Array, is_intensity: bool, scale: float, state: Float64Array
) -> Float64Array:
    """Return the optical density of `values`, of shape (sample, column), and advance `state` in place."""
    densities = np.empty_like(values)
    previous_density = state[_PREVIOUS_DENSITY]
    change_time_s = state[_CHANGE_TIME_S]
    baseline = state[_BASELINE]
    previous_output = state[_PREVIOUS_OUTPUT]
    for row in range(len(times)):
        for column in range(values.shape[1]):
            densities[row, column] = -math.log(values[row, column]) if is_intensity else values[row, column] * scale
        # This loop uses `&` and conditional expressions rather than branches, so that the compiler can vectorise it.
        for column in range(values.shape[1]):
            density = densities[row, column]
            is_stale = times[row] - change_time_s[column] > _STALE_TIMEOUT_S
            is_unchanged = density == previous_density[column]
            is_measured = _PLACEHOLDER_TOLERANCE < abs(density - _PLACEHOLDER_DENSITY) < math.inf
            is_stuck = is_stale & is_unchanged
            is_valid = is_measured & (not is_stuck)
            baseline[column] = density - previous_output[column] if is_valid & is_stale else baseline[column]
            change_time_s[column] = times[row] if is_valid & (not is_unchanged) else change_time_s[column]
            previous_density[column] = density if is_valid else previous_density[column]
            previous_output[column] = density - baseline[column] if is_valid else previous_output[column]
            densities[row, column] = previous_output[column] if is_valid else math.nan
    return densities
