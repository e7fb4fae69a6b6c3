"""The paper's zero-phase 0.01-0.1 Hz FIR filter, evaluated at the end of the available signal for the per-epoch chain.

The filter is 825 s long, so at a trial's end half of its input lies in the future. The signal is therefore extended by
an autoregressive forecast of 30 s, and is constant after that. The computation convolves the signal's first
differences with the filter's step response, so the constant part contributes no terms.
"""

import functools

import numpy as np

from affectloop.acquisition.stages.jit import compile_with_numba, copy_row
from affectloop.core.array_types import Float64Array
from affectloop.core.features import EPOCH_STEP_S

_AUTOREGRESSION_ORDER = 30
_FORECAST_STEP_COUNT = 60  # 30 s, after which the forecast differences have decayed
_HAMMING_LENGTH_FACTOR = 3.3  # a Hamming-windowed filter's duration, times the width of its transition band
_DIAGONAL_LOADING = 1e-9  # relative to the variance; keeps the Yule-Walker equations well conditioned
_EPSILON = 1e-300  # prevents a division by zero, so that a constant column has a forecast of zeros


@compile_with_numba
def average_row_pairs(rows: Float64Array) -> Float64Array:
    """Downsample `rows`, of shape (row, column), to half as many rows, rounded up.

    Pairs are counted from the end and averaged. The first output row is the first input row unchanged, because the
    filter's padding is a point reflection about it.
    """
    averages = np.empty(((len(rows) + 1) // 2, rows.shape[1]))
    copy_row(rows[0], averages[0])
    for row in range(1, len(averages)):
        for column in range(averages.shape[1]):
            averages[-row, column] = (rows[-2 * row, column] + rows[1 - 2 * row, column]) / 2
    return averages


def filter_last_rows(values: Float64Array, row_count: int) -> Float64Array:
    """Band-pass filter the end of a signal.

    Parameters
    ----------
    values : shape (row, column)
        The signal, without NaN, in rows that are `EPOCH_STEP_S` apart.
    row_count
        The number of final rows to filter.

    Returns
    -------
    shape (row_count + 1, column)
        The last `row_count` rows of the filtered signal, and the forecast row after them.
    """
    weights = _compute_difference_weights(len(values) - 1, row_count)
    differences = _forecast_differences(values)
    return _apply_weights(weights, differences)


def _build_low_pass_taps(cutoff_hz: float, transition_hz: float, padded_length: int) -> Float64Array:
    """Return a Hamming-windowed sinc filter of odd length and unit gain at 0 Hz, centred in `padded_length` taps."""
    coefficient_count = round(_HAMMING_LENGTH_FACTOR / transition_hz / EPOCH_STEP_S)
    if coefficient_count % 2 == 0:
        coefficient_count += 1
    lags = np.arange(coefficient_count) - coefficient_count // 2
    windowed_sinc = np.sinc(2 * cutoff_hz * EPOCH_STEP_S * lags) * np.hamming(coefficient_count)
    padded: Float64Array = np.pad(windowed_sinc / windowed_sinc.sum(), (padded_length - coefficient_count) // 2)
    return padded


# The band-pass filter is the difference of two low-pass filters, each with its cutoff in the middle of a transition
# band. The widths of those bands are those of the paper's data set. The filter has 1,651 taps. One zero is added at
# each end, so that an index which is clipped to the table gives the step response outside the filter.
_PADDED_FILTER_LENGTH = 1653
_STEP_RESPONSE = np.cumsum(
    _build_low_pass_taps(cutoff_hz=0.105, transition_hz=0.01, padded_length=_PADDED_FILTER_LENGTH)
    - _build_low_pass_taps(cutoff_hz=0.008, transition_hz=0.004, padded_length=_PADDED_FILTER_LENGTH)
)


@functools.lru_cache(2)
def _compute_difference_weights(difference_count: int, row_count: int) -> Float64Array:
    """Return the weight of each observed and forecast difference in each output row of `filter_last_rows`.

    The shape is (row_count + 1, difference_count + `_FORECAST_STEP_COUNT`). As in MNE, the signal is padded by a point
    reflection about its first row, so each difference occurs a second time, mirrored, before that row.
    """
    output_rows = np.arange(difference_count + 1 - row_count, difference_count + 2)
    output_indices = output_rows[:, None] + len(_STEP_RESPONSE) // 2
    difference_indices = np.arange(difference_count + _FORECAST_STEP_COUNT)
    direct_weights = _STEP_RESPONSE.take(output_indices - difference_indices - 1, mode="clip")
    reflected_weights = _STEP_RESPONSE.take(output_indices + difference_indices, mode="clip")
    weights: Float64Array = direct_weights + reflected_weights
    return weights


@compile_with_numba
def _forecast_differences(values: Float64Array) -> Float64Array:
    """Return the first differences of `values`, of shape (row, column), followed by `_FORECAST_STEP_COUNT` forecasts.

    Each column has its own autoregressive model. It is fitted by the Yule-Walker equations, so it is always stable.
    """
    observed_count = len(values) - 1
    column_count = values.shape[1]
    differences = np.zeros((observed_count + _FORECAST_STEP_COUNT, column_count))
    autocovariance = np.zeros((_AUTOREGRESSION_ORDER + 1, column_count))
    for row in range(observed_count):
        for column in range(column_count):
            differences[row, column] = values[row + 1, column] - values[row, column]
        for lag in range(min(row, _AUTOREGRESSION_ORDER) + 1):
            for column in range(column_count):
                autocovariance[lag, column] += differences[row, column] * differences[row - lag, column]
    coefficients = _solve_levinson_durbin(autocovariance)
    for row in range(observed_count, len(differences)):
        forecast_row = np.zeros(column_count)
        for lag in range(min(row, _AUTOREGRESSION_ORDER)):
            for column in range(column_count):
                forecast_row[column] += coefficients[lag, column] * differences[row - 1 - lag, column]
        copy_row(forecast_row, differences[row])
    return differences


@compile_with_numba
def _solve_levinson_durbin(autocovariance: Float64Array) -> Float64Array:
    """Solve each column's Yule-Walker equations by the Levinson-Durbin recursion.

    `autocovariance` has shape (order + 1, column) and starts at lag 0. The returned autoregressive coefficients have
    shape (order, column) and start at lag 1.
    """
    order = len(autocovariance) - 1
    column_count = autocovariance.shape[1]
    coefficients = np.zeros((order, column_count))
    prediction_error = autocovariance[0] * (1 + _DIAGONAL_LOADING) + _EPSILON
    for step in range(order):
        reflection = autocovariance[step + 1].copy()
        for lag in range(step):
            for column in range(column_count):
                reflection[column] -= coefficients[lag, column] * autocovariance[step - lag, column]
        reflection /= prediction_error
        # All coefficients are updated simultaneously, so the update reads a copy of the previous step's.
        previous_coefficients = coefficients[:step].copy()
        for lag in range(step):
            for column in range(column_count):
                coefficients[lag, column] -= reflection[column] * previous_coefficients[step - 1 - lag, column]
        copy_row(reflection, coefficients[step])
        prediction_error *= 1 - reflection * reflection
    return coefficients


@compile_with_numba
def _apply_weights(weights: Float64Array, differences: Float64Array) -> Float64Array:
    """Return ``weights @ differences``, summed in a fixed order. In BLAS, the order depends on the thread count."""
    product = np.zeros((len(weights), differences.shape[1]))
    for difference_index in range(len(differences)):
        for row in range(len(weights)):
            weight = weights[row, difference_index]
            for column in range(differences.shape[1]):
                product[row, column] += weight * differences[difference_index, column]
    return product
