"""The adaptive model's prior for a new participant's weights, estimated from other participants' statistics.

With each participant weighted by their trial count::

    pattern      = gain × the mean over participants of (positive mean - negative mean) / 2
    C            = (30 × group covariance + the new participant's scatter) / (30 + their trial count)
    P            = inverse((1 - shrinkage) C + shrinkage × mean(diagonal(C)) I)
    mean of w    = pattern P
    covariance of w is proportional to P / trace(P C)

The mean is a regularised linear discriminant. `gain`, from 0 to 1, is the least-squares slope of the labels on that
discriminant's scores for participants who were left out of the pattern. Features are in units of each participant's
standard deviation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from affectloop.core.array_types import Float64Array, IntArray
from affectloop.core.session.feature_table import CONDITIONS, Condition
from affectloop.decoder.priors.participant_statistics import ParticipantStatistics

# A binary problem: valence in all trials, valence within one arousal level, or high against low arousal.
DecodingTarget = Literal["combined", "high_arousal", "low_arousal", "arousal"]


def _build_signs(positive: Sequence[Condition], negative: Sequence[Condition]) -> Float64Array:
    """Return the class of each of `CONDITIONS`: 1 if it is in `positive`, -1 if it is in `negative`, otherwise 0."""
    signs = np.zeros(len(CONDITIONS))
    signs[[CONDITIONS.index(condition) for condition in positive]] = 1
    signs[[CONDITIONS.index(condition) for condition in negative]] = -1
    return signs


# For each target, the class of each condition as 1 or -1, or 0 if the condition is not used. Shape (condition,).
CONDITION_SIGNS: dict[DecodingTarget, Float64Array] = {
    "combined": _build_signs(
        [condition for condition in CONDITIONS if condition.label == "positive"],
        [condition for condition in CONDITIONS if condition.label == "negative"],
    ),
    "high_arousal": _build_signs([Condition("positive", "high")], [Condition("negative", "high")]),
    "low_arousal": _build_signs([Condition("positive", "low")], [Condition("negative", "low")]),
    "arousal": _build_signs(
        [condition for condition in CONDITIONS if condition.arousal == "high"],
        [condition for condition in CONDITIONS if condition.arousal == "low"],
    ),
}
_GROUP_COVARIANCE_PSEUDOCOUNT = 30.0  # the weight of the group's covariance, in trials
_MIN_DIVISOR = 1e-12


class AdaptiveHyperparameters(msgspec.Struct, frozen=True):
    """The adaptive model's hyperparameters, which a model file stores with its prior.

    Attributes
    ----------
    personal
        The fraction of the label variance that a participant's deviation from the group's weights is expected to
        explain.
    shrink
        The shrinkage of the feature covariance toward a multiple of the identity matrix, from 0 to 1.
    temper
        The factor on the default hypothesis's log odds, which are overconfident on real trials.
    """

    personal: float = 0.4
    shrink: float = 0.3
    temper: float = 0.85


@dataclass(frozen=True)
class GroupPrior:
    """The group's statistics for one decoding target.

    Attributes
    ----------
    pattern : shape (..., feature)
        Half the difference between the class means that a new participant is expected to show. Leading axes index
        label permutations.
    covariance : shape (feature, feature)
        The mean within-participant covariance.
    mean_response : shape (feature,)
        The mean of all trials, whatever their condition.
    shrinkage
        See `AdaptiveHyperparameters.shrink`.
    """

    pattern: Float64Array
    covariance: Float64Array
    mean_response: Float64Array
    shrinkage: float

    def compute_weight_prior(self, scatter: Float64Array, trial_count: int) -> tuple[Float64Array, Float64Array]:
        """Compute the prior of one participant's weights, adapted to their noise covariance. No label is used.

        Parameters
        ----------
        scatter : shape (feature, feature)
            `X.T @ X` for the participant's centred trials X.
        trial_count
            The number of those trials.

        Returns
        -------
        mean : shape (..., feature)
            The prior mean of the weights.
        covariance : shape (feature, feature)
            Their prior covariance, scaled so that the deviation from the mean gives scores of unit variance.
        """
        pooled_scatter = _GROUP_COVARIANCE_PSEUDOCOUNT * self.covariance + scatter
        covariance = pooled_scatter / (_GROUP_COVARIANCE_PSEUDOCOUNT + trial_count)
        precision = _compute_shrunk_precision(covariance, self.shrinkage)
        score_variance = max((precision * covariance).sum(), _MIN_DIVISOR)
        return self.pattern @ precision, precision / score_variance


def _compute_shrunk_precision(covariance: Float64Array, shrinkage: float) -> Float64Array:
    """Invert `covariance` after shrinking it toward the multiple of the identity that has the same trace."""
    feature_count = len(covariance)
    mean_variance = max(np.trace(covariance) / feature_count, _MIN_DIVISOR)
    shrunk_covariance = (1 - shrinkage) * covariance + shrinkage * mean_variance * np.eye(feature_count)
    return np.asarray(np.linalg.inv(shrunk_covariance), np.float64)


class _Contribution(NamedTuple):
    """One participant's part in a group prior.

    Attributes
    ----------
    weight
        The participant's fraction of the group's trials.
    contrast : shape (condition,)
        The result of `_compute_contrast_weights` for the target.
    pattern : shape (..., feature)
        Half the difference between the participant's class means.
    """

    statistics: ParticipantStatistics
    weight: float
    contrast: Float64Array
    pattern: Float64Array


def fit_group_prior(
    participants: Sequence[ParticipantStatistics], target: DecodingTarget, shrinkage: float
) -> GroupPrior:
    """Estimate the group's class difference, scaled by how well it generalises to a left-out participant.

    Parameters
    ----------
    participants
        The statistics of at least one participant.
    target
        The binary problem.
    shrinkage
        See `AdaptiveHyperparameters.shrink`.
    """
    counts = np.array([participant.counts for participant in participants], dtype=np.float64)
    weights = counts.sum(axis=1) / counts.sum()
    group_covariance = np.tensordot(weights, [participant.covariance for participant in participants], 1)
    precision = _compute_shrunk_precision(group_covariance, shrinkage)
    contributions = [
        _compute_contribution(participant, weight, target)
        for participant, weight in zip(participants, weights, strict=True)
    ]
    pattern = np.asarray(sum(contribution.weight * contribution.pattern for contribution in contributions))
    gain = _estimate_gain(contributions, pattern, precision)
    feature_sums = [_sum_features(participant) for participant in participants]
    mean_response = np.sum(feature_sums, axis=0) / counts.sum()
    return GroupPrior(gain[..., None] * pattern, group_covariance, mean_response, shrinkage)


def _compute_contribution(statistics: ParticipantStatistics, weight: float, target: DecodingTarget) -> _Contribution:
    contrast = _compute_contrast_weights(statistics.counts, CONDITION_SIGNS[target])
    # One arousal level has only half of the trials, so its contrast is averaged with the contrast over all trials.
    pooled_target: DecodingTarget = "arousal" if target == "arousal" else "combined"
    pooled_contrast = _compute_contrast_weights(statistics.counts, CONDITION_SIGNS[pooled_target])
    mean_contrast = (contrast + pooled_contrast) / 2
    return _Contribution(statistics, weight, contrast, mean_contrast @ statistics.means)


def _estimate_gain(
    contributions: Sequence[_Contribution], group_pattern: Float64Array, precision: Float64Array
) -> Float64Array:
    """Return the slope of the labels on the leave-one-participant-out scores, clipped to 0 to 1, shape (...)."""
    has_other_participants = len(contributions) > 1
    score_label_covariance = np.zeros(group_pattern.shape[:-1])
    score_variance = np.zeros(group_pattern.shape[:-1])
    for statistics, weight, contrast, pattern in contributions:
        training_pattern = (group_pattern - weight * pattern) / (1 - weight) if has_other_participants else pattern
        discriminant = training_pattern @ precision
        score_label_covariance += weight * (discriminant * (contrast @ statistics.means)).sum(axis=-1)
        score_variance += weight * (discriminant @ statistics.covariance * discriminant).sum(axis=-1)
        if not has_other_participants:
            # The discriminant is scored on its own training data, so subtract the covariance expected from noise.
            contrast_variance = (contrast**2 / np.maximum(statistics.counts, 1)).sum()
            score_label_covariance -= contrast_variance * (precision * statistics.covariance).sum()
    gain: Float64Array = np.clip(score_label_covariance / np.maximum(score_variance, _MIN_DIVISOR), 0, 1)
    return gain


def _sum_features(statistics: ParticipantStatistics) -> Float64Array:
    """Return the sum of the participant's trials, shape (feature,). It is the same for every label permutation."""
    means_by_permutation = statistics.means.reshape(-1, *statistics.means.shape[-2:])
    feature_sum: Float64Array = statistics.counts @ means_by_permutation[0]
    return feature_sum


def _compute_contrast_weights(counts: IntArray, signs: Float64Array) -> Float64Array:
    """Return the weights of the condition means that give half the difference between the classes.

    The arguments and the result have shape (condition,). Within a class, all conditions that have trials are weighted
    equally. The weights are 0 if a class has no trials.
    """
    is_positive = (signs > 0) & (counts > 0)
    is_negative = (signs < 0) & (counts > 0)
    if not (is_positive.any() and is_negative.any()):
        return np.zeros(len(signs))
    contrast: Float64Array = (is_positive / is_positive.sum() - is_negative / is_negative.sum()) / 2
    return contrast
