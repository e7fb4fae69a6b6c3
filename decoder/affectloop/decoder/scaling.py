"""Feature scaling that makes participants comparable, whatever the unit, and limits the influence of outlier trials.

The adaptive model and the statistics of its prior both use it.
"""

import numpy as np

from affectloop.core.array_types import Float64Array

_MEDIAN_VARIANCE_PSEUDOCOUNT = 4.0  # the weight of the median variance, in degrees of freedom
_MIN_RELATIVE_VARIANCE = 1e-20  # relative to the mean square; a smaller variance is rounding error
_SHRINKAGE_OFFSET = 0.5


def estimate_feature_scale(features: Float64Array) -> Float64Array:
    """Estimate each feature's standard deviation, with its variance shrunk toward the median over the features.

    The shrinkage stabilises an estimate from few trials.

    Parameters
    ----------
    features : shape (trial, feature)
        At least two trials.

    Returns
    -------
    shape (feature,)
        The scale, in the unit of `features`. It is infinite if no feature varies, so that dividing by it gives 0.
    """
    variance = features.var(axis=0, ddof=1)
    is_varying = variance > _MIN_RELATIVE_VARIANCE * (features**2).mean(axis=0)
    if not is_varying.any():
        return np.full(features.shape[1], np.inf)
    median_variance = np.median(variance[is_varying])
    degrees_of_freedom = len(features) - 1
    pooled_sum_of_squares = degrees_of_freedom * variance + _MEDIAN_VARIANCE_PSEUDOCOUNT * median_variance
    scale: Float64Array = np.sqrt(pooled_sum_of_squares / (degrees_of_freedom + _MEDIAN_VARIANCE_PSEUDOCOUNT))
    return scale


def shrink_outlier_trials(scaled: Float64Array, centre: Float64Array) -> Float64Array:
    """Rescale each trial's deviation from `centre`, so that an artefact has little more weight than a normal trial.

    A deviation with the mean square m is multiplied by sqrt(1.5 / (0.5 + m)). The factor is 1 for a typical trial
    (m = 1), and the resulting root mean square is always below 1.23.

    Parameters
    ----------
    scaled : shape (trial, feature)
        Features in units of their standard deviation.
    centre : shape (feature,)
        The mean trial, in the same units.

    Returns
    -------
    shape (trial, feature)
        `centre` plus the rescaled deviations.
    """
    deviation = scaled - centre
    mean_square = (deviation**2).mean(axis=1, keepdims=True)
    factor = np.sqrt((1 + _SHRINKAGE_OFFSET) / (_SHRINKAGE_OFFSET + mean_square))
    shrunk: Float64Array = centre + deviation * factor
    return shrunk
