"""Convert a participant's decoded probabilities to log likelihood ratios, which update the valence posterior.

The decoder's log odds are modelled as normal, with class means that are d′ standard deviations apart. A trial's log
likelihood ratio is then d′ times its log odds in units of that standard deviation. This corrects an overconfident
decoder, and gives a decoder at chance level a weight of 0.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import logit, ndtri

from affectloop.core.array_types import Float64Array
from affectloop.retrieval.participants.store import DecodedTrial

D_PRIME_PRIOR_SD = 0.35  # of the normal prior on d′, whose mean is 0: few labelled trials give little weight
_MAX_SCALED_LOG_ODDS = 3.0
_MIN_WITHIN_CLASS_VARIANCE = 0.1
_PROBABILITY_MARGIN = 1e-6
_SIGNIFICANCE_LEVEL = 0.01


class _SensitivityMeasurement(NamedTuple):
    """One participant's decoder output and its estimated sensitivity d′. Each array has shape (trial,)."""

    scaled_log_odds: Float64Array
    d_prime: Float64Array
    precision: Float64Array


class _DPrimeEstimate(NamedTuple):
    """An estimate of d′ for each trial, and its precision (inverse variance). Each array has shape (trial,)."""

    d_prime: Float64Array
    precision: Float64Array


def compute_log_odds(p_positive: float | Sequence[float]) -> Float64Array:
    """Compute the log odds of one or several `p_positive`, which are clipped so that the result is finite."""
    return np.asarray(logit(np.clip(p_positive, _PROBABILITY_MARGIN, 1 - _PROBABILITY_MARGIN)))


def compute_log_likelihood_ratios(trials: Sequence[DecodedTrial]) -> Float64Array:
    """Compute the log likelihood ratio of positive to negative valence for each of one participant's `trials`.

    The result has shape (trial,). A trial's own label does not affect its ratio.
    """
    scaled_log_odds, d_prime, precision = _measure_sensitivity(trials)
    shrunk_d_prime = np.maximum(0, d_prime * precision / (precision + 1 / D_PRIME_PRIOR_SD**2))
    total_to_within_class_sd = np.sqrt(1 + shrunk_d_prime**2 / 4)
    return np.asarray(shrunk_d_prime * scaled_log_odds * total_to_within_class_sd)


def select_poolable_participants(trials_by_participant: Sequence[Sequence[DecodedTrial]]) -> list[bool]:
    """Return whether each participant in `trials_by_participant` may be pooled.

    All may if their combined d′ is significantly above 0. Otherwise only those may whose own d′ is, after Bonferroni
    correction. Half of a group at chance level has a d′ slightly above 0, and their small weights would add up to
    substantial noise.
    """
    participant_count = len(trials_by_participant)
    if participant_count < 2:
        return [True] * participant_count
    measurements = map(_measure_sensitivity, trials_by_participant)
    means = [(measurement.d_prime.mean(), measurement.precision.mean()) for measurement in measurements]
    d_prime, precision = np.array(means).T
    group_critical_z = -ndtri(_SIGNIFICANCE_LEVEL)
    if d_prime @ precision > group_critical_z * np.sqrt(precision.sum()):
        return [True] * participant_count
    individual_critical_z = -ndtri(_SIGNIFICANCE_LEVEL / participant_count)
    z_scores = d_prime * np.sqrt(precision)
    return [bool(z > individual_critical_z) for z in z_scores]


def _measure_sensitivity(trials: Sequence[DecodedTrial]) -> _SensitivityMeasurement:
    """Scale the log odds of `trials` to a mean square of 1, and choose the more precise estimate of d′ for each."""
    log_odds = compute_log_odds([trial.p_positive for trial in trials])
    root_mean_square = np.sqrt(np.mean(log_odds**2) + 1e-12)
    scaled_log_odds = np.clip(log_odds / root_mean_square, -_MAX_SCALED_LOG_ODDS, _MAX_SCALED_LOG_ODDS)
    label_estimate = _estimate_d_prime_from_labels(trials, scaled_log_odds)
    reliability_estimate = _estimate_d_prime_from_reliability(trials)
    uses_labels = label_estimate.precision >= reliability_estimate.precision
    return _SensitivityMeasurement(
        scaled_log_odds=scaled_log_odds,
        d_prime=np.where(uses_labels, label_estimate.d_prime, reliability_estimate.d_prime),
        precision=np.where(uses_labels, label_estimate.precision, reliability_estimate.precision),
    )


def _estimate_d_prime_from_labels(trials: Sequence[DecodedTrial], scaled_log_odds: Float64Array) -> _DPrimeEstimate:
    """Estimate d′ for each trial from all the other labelled trials (leave-one-out)."""
    is_positive = [trial.label == "positive" for trial in trials]
    is_negative = [trial.label == "negative" for trial in trials]
    # The class arrays have shape (class, trial). Column i of the counts and the sums omits trial i.
    class_indicators = np.array([is_positive, is_negative], np.float64)
    class_counts = class_indicators.sum(axis=1, keepdims=True) - class_indicators
    class_sums = (class_indicators @ scaled_log_odds)[:, None] - class_indicators * scaled_log_odds
    positive_mean, negative_mean = class_sums / np.maximum(class_counts, 1)
    mean_difference = positive_mean - negative_mean
    within_class_variance = 1 - mean_difference**2 / 4  # because the total mean square is 1
    within_class_sd = np.sqrt(np.maximum(within_class_variance, _MIN_WITHIN_CLASS_VARIANCE))
    precision = class_counts.prod(axis=0) / np.maximum(class_counts.sum(axis=0), 1)
    return _DPrimeEstimate(d_prime=mean_difference / within_class_sd, precision=precision)


def _estimate_d_prime_from_reliability(trials: Sequence[DecodedTrial]) -> _DPrimeEstimate:
    """Estimate d′ for each trial from the running accuracy that the decoder reported with it, which needs no labels."""
    accuracy = np.array([0.5 if trial.accuracy is None else trial.accuracy for trial in trials])
    scored_trial_counts = np.array([0 if trial.accuracy is None else trial.scored_trial_count for trial in trials])
    smoothed_accuracy = (accuracy * scored_trial_counts + 0.5) / (scored_trial_counts + 1)
    return _DPrimeEstimate(d_prime=2 * ndtri(smoothed_accuracy), precision=scored_trial_counts / (2 * np.pi))
