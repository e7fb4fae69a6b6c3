"""The metrics with which an evaluation and a report score held-out predictions."""

import msgspec
import numpy as np
from scipy.special import stdtrit

from affectloop.core.array_types import BoolArray, Float64Array

CALIBRATION_BIN_COUNT = 10


class ReliabilityBin(msgspec.Struct):
    """One bin of a reliability diagram.

    Attributes
    ----------
    predicted
        The weighted mean of the predicted probabilities in the bin.
    observed
        The weighted fraction of those predictions whose trial is positive.
    count
        The number of predictions.
    """

    predicted: float
    observed: float
    count: int


class MeanEstimate(msgspec.Struct):
    """A mean with its standard error and 95% confidence interval, which are None for a single value."""

    value: float
    se: float | None
    interval: tuple[float, float] | None


def compute_class_weights(is_positive: BoolArray) -> Float64Array:
    """Return trial weights that sum to 0.5 within each class. The labels and the result have shape (..., trial)."""
    positive_count = is_positive.sum(axis=-1, keepdims=True)
    negative_count = is_positive.shape[-1] - positive_count
    weights: Float64Array = 0.5 / np.where(is_positive, positive_count, negative_count)
    return weights


def compute_balanced_accuracy(is_positive: BoolArray, log_odds: Float64Array) -> Float64Array:
    """Return the mean of the two classes' accuracies, shape (...), for arguments of shape (..., trial).

    A trial with log odds of 0 counts as half correct.
    """
    correctness = (1 + np.sign(log_odds) * (2 * is_positive - 1)) / 2
    accuracy: Float64Array = (correctness * compute_class_weights(is_positive)).sum(axis=-1)
    return accuracy


def compute_auc(is_positive: BoolArray, log_odds: Float64Array) -> float:
    """Return the area under the ROC curve of `log_odds` for the labels `is_positive`, both of shape (trial,).

    It is the fraction of (positive, negative) pairs in which the positive trial scores higher. A tie counts as half.
    """
    # `sklearn.metrics.roc_auc_score` gives the same value, which a test checks, but takes 170 times as long per call
    # (2,890 against 17 µs). An evaluation calls this for every model, target, participant and shuffle.
    positives = log_odds[is_positive]
    sorted_negatives = np.sort(log_odds[~is_positive])
    lower_counts = np.searchsorted(sorted_negatives, positives, "left")
    lower_or_equal_counts = np.searchsorted(sorted_negatives, positives, "right")
    return float((lower_counts + lower_or_equal_counts).mean() / 2 / len(sorted_negatives))


def compute_log_loss(is_positive: BoolArray, log_odds: Float64Array) -> float:
    """Return the class-balanced mean log loss in nats, for arguments of shape (trial,)."""
    wrong_class_log_odds = np.where(is_positive, -log_odds, log_odds)
    losses = np.logaddexp(0, wrong_class_log_odds)
    return float(losses @ compute_class_weights(is_positive))


def compute_calibration(
    is_positive: BoolArray, p_positive: Float64Array, weights: Float64Array
) -> tuple[float, list[ReliabilityBin]]:
    """Compare predicted and observed probabilities in `CALIBRATION_BIN_COUNT` bins of equal width.

    Parameters
    ----------
    is_positive, p_positive, weights : shape (prediction,)
        The label, the predicted probability and the weight of each prediction.

    Returns
    -------
    calibration_error
        The expected calibration error: the weighted mean over the bins of |predicted - observed|.
    reliability_bins
        The bins that are not empty.
    """
    bin_indices = np.minimum((p_positive * CALIBRATION_BIN_COUNT).astype(int), CALIBRATION_BIN_COUNT - 1)
    counts = np.bincount(bin_indices, minlength=CALIBRATION_BIN_COUNT)
    bin_weights = np.bincount(bin_indices, weights, CALIBRATION_BIN_COUNT)
    predicted_sums = np.bincount(bin_indices, weights * p_positive, CALIBRATION_BIN_COUNT)
    observed_sums = np.bincount(bin_indices, weights * is_positive, CALIBRATION_BIN_COUNT)
    reliability_bins = [
        ReliabilityBin(
            predicted=float(predicted_sums[bin_index] / bin_weights[bin_index]),
            observed=float(observed_sums[bin_index] / bin_weights[bin_index]),
            count=int(counts[bin_index]),
        )
        for bin_index in np.flatnonzero(counts)
    ]
    calibration_error = float(np.abs(predicted_sums - observed_sums).sum() / bin_weights.sum())
    return calibration_error, reliability_bins


def estimate_mean(values: list[float]) -> MeanEstimate:
    """Return the mean of `values`, with its standard error and its 95% interval from Student's t distribution."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return MeanEstimate(mean, None, None)
    standard_error = float(np.std(values, ddof=1) / np.sqrt(len(values)))
    half_width = float(stdtrit(len(values) - 1, 0.975)) * standard_error
    return MeanEstimate(mean, standard_error, (mean - half_width, mean + half_width))
