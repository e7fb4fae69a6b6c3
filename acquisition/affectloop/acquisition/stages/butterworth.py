"""Butterworth filters: a causal one for the per-sample chain, and a zero-phase one for evenly spaced rows.

The causal filter computes its coefficients from each sample's time step, so a wrongly declared sampling rate cannot
shift its cutoff frequencies.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from affectloop.acquisition.stages.chunk import Chunk
from affectloop.acquisition.stages.jit import compile_with_numba, copy_row
from affectloop.core.array_types import Float64Array

_CUTOFF_HZ, _DAMPING, _IS_HIGH_PASS = range(3)  # the fields of `FilterSection`, as array columns
_BAND_PASS, _LOW_PASS = range(2)  # the rows of a section's state: one for each integrator
_MAX_CUTOFF_CYCLES_PER_SAMPLE = 0.45  # the integrator gain is infinite at the Nyquist frequency, 0.5
_PADDING_S = 3.0


class FilterSection(NamedTuple):
    """A filter section of first or second order.

    Attributes
    ----------
    cutoff_hz
        The cutoff frequency.
    damping
        The reciprocal of a second-order section's quality factor Q, or 0 for a first-order section.
    is_high_pass
        False for a low-pass section.
    """

    cutoff_hz: float
    damping: float
    is_high_pass: bool


def build_butterworth_sections(kind: Literal["low", "high"], cutoff_hz: float, order: int) -> list[FilterSection]:
    """Factor a Butterworth filter into second-order sections, and one first-order section if `order` is odd.

    Pole pair k has the damping ``2 sin(π (2k + 1) / (2 order))``.

    Parameters
    ----------
    kind
        Low-pass or high-pass. Concatenate the sections of one of each for a band-pass filter.
    cutoff_hz
        The frequency at which the gain is -3 dB.
    order
        The number of poles.
    """
    is_high_pass = kind == "high"
    sections = []
    for pole_pair_index in range(order // 2):
        damping = 2 * math.sin(math.pi * (2 * pole_pair_index + 1) / (2 * order))
        sections.append(FilterSection(cutoff_hz, damping, is_high_pass))
    if order % 2 == 1:
        sections.append(FilterSection(cutoff_hz, 0.0, is_high_pass))
    return sections


class CausalFilter:
    """Filter each column with a causal cascade of sections, whose initial state is zero.

    Each section is a state-variable filter with trapezoidal integrators. At a constant sampling rate it equals the
    bilinear-transform design. Unlike a direct form, it has no transients when its coefficients change between samples.

    Parameters
    ----------
    sections
        The sections in the order in which they are applied, from `build_butterworth_sections`.
    column_count
        The number of columns of each chunk.
    """

    def __init__(self, sections: list[FilterSection], column_count: int) -> None:
        self._sections = np.array(sections)
        self._state = np.zeros((len(sections), 2, column_count))
        self._previous_s = math.inf  # gives the first sample an integrator gain of 0

    def process(self, chunk: Chunk) -> Chunk:
        """Return the filtered copy of `chunk`, continuing from the previous chunk's state."""
        values = chunk.values.copy()
        self._previous_s = _filter_rows(chunk.times, self._previous_s, values, self._sections, self._state)
        return Chunk(chunk.times, values)


@compile_with_numba
def _filter_row(row: Float64Array, gain: float, damping: float, is_high_pass: float, state: Float64Array) -> None:
    """Pass `row`, of shape (column,), through one section in place, and advance `state`, of shape (2, column).

    A trapezoidal integrator outputs ``gain × input + state``, and its next state is ``output + gain × input``. All
    outputs are computed from the previous state before any state is written.
    """
    band_pass_state = state[_BAND_PASS]
    low_pass_state = state[_LOW_PASS]
    # The loops use conditional expressions rather than branches, so that the compiler can vectorise them.
    if damping == 0:
        scale = gain / (1 + gain)
        for column in range(len(row)):
            value = row[column]
            is_valid = not math.isnan(value)
            increment = (value - low_pass_state[column]) * scale
            low_pass = low_pass_state[column] + increment
            low_pass_state[column] = low_pass + increment if is_valid else low_pass_state[column]
            row[column] = value - low_pass if is_high_pass else low_pass
    else:
        scale = 1 / (1 + gain * (gain + damping))
        for column in range(len(row)):
            value = row[column]
            is_valid = not math.isnan(value)
            high_pass = (value - (gain + damping) * band_pass_state[column] - low_pass_state[column]) * scale
            band_pass = gain * high_pass + band_pass_state[column]
            low_pass = gain * band_pass + low_pass_state[column]
            band_pass_state[column] = band_pass + gain * high_pass if is_valid else band_pass_state[column]
            low_pass_state[column] = low_pass + gain * band_pass if is_valid else low_pass_state[column]
            row[column] = high_pass if is_high_pass else low_pass


@compile_with_numba
def _compute_integrator_gain(cutoff_hz: float, step_s: float) -> float:
    """Return the prewarped gain ``tan(π × cutoff_hz × step_s)``, limited to the range in which it is stable."""
    cycles_per_sample = min(max(cutoff_hz * step_s, 0.0), _MAX_CUTOFF_CYCLES_PER_SAMPLE)
    return math.tan(math.pi * cycles_per_sample)


@compile_with_numba
def _filter_rows(
    times: Float64Array, previous_s: float, values: Float64Array, sections: Float64Array, state: Float64Array
) -> float:
    """Filter `values` in place, advance `state`, of shape (section, 2, column), and return the last sample's time."""
    for row in range(len(times)):
        step_s = times[row] - previous_s
        for section_index in range(len(sections)):
            gain = _compute_integrator_gain(sections[section_index, _CUTOFF_HZ], step_s)
            damping = sections[section_index, _DAMPING]
            is_high_pass = sections[section_index, _IS_HIGH_PASS]
            _filter_row(values[row], gain, damping, is_high_pass, state[section_index])
        previous_s = times[row]
    return previous_s


@compile_with_numba
def filter_zero_phase(values: Float64Array, step_s: float, sections: Float64Array) -> Float64Array:
    """Filter evenly spaced rows forwards and then backwards, which cancels the phase and squares the gain.

    The end is padded with up to 3 s of point reflection. Each section starts in the steady state of its first input.

    Parameters
    ----------
    values : shape (row, column)
        The signal, without NaN.
    step_s
        The interval between rows.
    sections : shape (section, 3)
        A list of `FilterSection`, as an array.

    Returns
    -------
    shape (row, column)
        The filtered signal.
    """
    row_count, column_count = values.shape
    padding_row_count = min(row_count - 1, round(_PADDING_S / step_s))
    padded = np.empty((row_count + padding_row_count, column_count))
    for row in range(len(padded)):
        edge_row = min(row, row_count - 1)  # a row of `values` is reflected about itself, which copies it
        for column in range(column_count):
            padded[row, column] = 2 * values[edge_row, column] - values[2 * edge_row - row, column]
    for direction in (1, -1):
        first_row = 0 if direction == 1 else len(padded) - 1
        for cutoff_hz, damping, is_high_pass in sections:
            gain = _compute_integrator_gain(cutoff_hz, step_s)
            state = np.zeros((2, column_count))
            copy_row(padded[first_row], state[_LOW_PASS])
            for row in range(len(padded)):
                _filter_row(padded[first_row + row * direction], gain, damping, is_high_pass, state)
    return padded[:row_count]
