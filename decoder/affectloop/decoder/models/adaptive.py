"""The adaptive model, which starts from other participants' weights and updates them with each labelled trial.

The model is this project's own. docs/decoder.md describes how its constants were chosen.

1. The features are divided by the participant's standard deviations, outlier trials are shrunk (see `scaling`), and
   the mean response is subtracted. This gives X, shape (trial, feature). The labels y are -1 and 1.
2. Each of three hypotheses h is a Bayesian ridge regression of y on X (see `bayesian_ridge`). Under the default
   hypothesis, the prior of the weights comes from the group (see `priors.group_prior`), or has a zero mean if there is
   no group. The two alternative hypotheses have a zero mean and a large variance.
3. The log odds of a new trial x are::

       log sum_h P(h) p(y, +1 | X, x, h) - log sum_h P(h) p(y, -1 | X, x, h)

   Before the sums, the default hypothesis's two terms are rebalanced: its own log odds are multiplied by `temper`,
   and its total evidence is unchanged.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from affectloop.core.array_types import BoolArray, Float64Array
from affectloop.decoder.models.bayesian_ridge import RidgeDesign, RidgeHypothesis
from affectloop.decoder.models.interface import ModelDefinition, ModelInputs
from affectloop.decoder.priors.group_prior import AdaptiveHyperparameters, DecodingTarget, GroupPrior, fit_group_prior
from affectloop.decoder.priors.participant_statistics import ParticipantStatistics
from affectloop.decoder.scaling import estimate_feature_scale, shrink_outlier_trials

# The alternative hypotheses: an effect that is independent of the group and explains this fraction of the label
# variance. They allow confident predictions for a participant or a task with a strong response.
_STRONG_EFFECT_VARIANCE_FRACTIONS = (0.75, 0.95)
_STRONG_EFFECT_PROBABILITY = 0.01  # the prior probability of each alternative hypothesis
_STRONG_EFFECT_PROBABILITY_WITHOUT_PRIOR = 0.05
_VARIANCE_FRACTION_WITHOUT_PRIOR = 0.5  # of the default hypothesis
_RESPONSE_PRIOR_PSEUDOCOUNT = 6.0  # the maximum weight of the group's mean response, in trials
_MIN_SCALE = 1e-300  # prevents a division by zero


@dataclass(frozen=True)
class AdaptiveModel:
    """The unfitted adaptive model, a `DecoderModel`.

    Attributes
    ----------
    prior
        The group prior, or None to learn from the participant's own trials only.
    tuning
        The hyperparameters.
    """

    prior: GroupPrior | None
    tuning: AdaptiveHyperparameters

    @classmethod
    def from_participants(
        cls, participants: Sequence[ParticipantStatistics], target: DecodingTarget, tuning: AdaptiveHyperparameters
    ) -> AdaptiveModel:
        """Build the model with a prior for `target` that is fitted to `participants`, or with none if it is empty."""
        prior = fit_group_prior(participants, target, tuning.shrink) if participants else None
        return cls(prior, tuning)

    @property
    def has_prior(self) -> bool:
        """Whether the model can predict without a labelled trial."""
        return self.prior is not None

    def fit(self, features: Float64Array, is_positive: BoolArray) -> AdaptivePosterior:
        """Compute the posterior given `features`, shape (trial, feature), and `is_positive`, shape (..., trial)."""
        return AdaptivePosterior(self, features, is_positive)


class AdaptivePosterior:
    """The adaptive model after training on one participant's trials, a `FittedModel`.

    Parameters
    ----------
    model
        The prior and the hyperparameters.
    features : shape (trial, feature)
        The training trials, in any unit. There may be none.
    is_positive : shape (..., trial)
        Their labels. Leading axes index label permutations.
    """

    def __init__(self, model: AdaptiveModel, features: Float64Array, is_positive: BoolArray) -> None:
        trial_count, feature_count = features.shape
        prior = model.prior
        zero_weights = np.zeros(feature_count)
        centred, participant_weight = self._fit_normalization(features, prior)
        signs = 2.0 * is_positive - 1
        class_imbalance = participant_weight * signs.sum(axis=-1, keepdims=True) / max(trial_count, 1)
        scatter = centred.T @ centred
        isotropic_design = RidgeDesign(centred, scatter, np.eye(feature_count) / feature_count)
        if prior:
            prior_mean, prior_covariance = prior.compute_weight_prior(scatter, trial_count)
            group_design = RidgeDesign(centred, scatter, prior_covariance)
            self._default_hypothesis = RidgeHypothesis(
                group_design, signs, class_imbalance, prior_mean, model.tuning.personal
            )
            self._alternative_probability = _STRONG_EFFECT_PROBABILITY
        else:
            self._default_hypothesis = RidgeHypothesis(
                isotropic_design, signs, class_imbalance, zero_weights, _VARIANCE_FRACTION_WITHOUT_PRIOR
            )
            self._alternative_probability = _STRONG_EFFECT_PROBABILITY_WITHOUT_PRIOR
        self._alternative_hypotheses = [
            RidgeHypothesis(isotropic_design, signs, class_imbalance, zero_weights, variance_fraction)
            for variance_fraction in _STRONG_EFFECT_VARIANCE_FRACTIONS
        ]
        self._log_odds_scale = model.tuning.temper

    def predict_log_odds(self, features: Float64Array) -> Float64Array:
        """Return the log odds of the positive class, shape (..., trial), for `features`, shape (trial, feature)."""
        centred = self._normalize_features(features)
        positive_log_evidence, negative_log_evidence = self._compute_default_log_evidence(centred)
        log_probability = math.log(self._alternative_probability)
        for alternative in self._alternative_hypotheses:
            alternative_positive, alternative_negative = alternative.compute_log_evidence(centred)
            positive_log_evidence = np.logaddexp(positive_log_evidence, alternative_positive + log_probability)
            negative_log_evidence = np.logaddexp(negative_log_evidence, alternative_negative + log_probability)
        return positive_log_evidence - negative_log_evidence

    def _fit_normalization(self, features: Float64Array, prior: GroupPrior | None) -> tuple[Float64Array, float]:
        """Estimate and store the scale, the shrinkage centre and the origin that `_normalize_features` applies.

        The origin is a weighted mean of the participant's and the group's mean response.

        Returns
        -------
        centred : shape (trial, feature)
            The scaled and shrunk training trials minus their mean. Zero if there are fewer than two.
        participant_weight
            The participant's weight in the origin, from 0 to 1.
        """
        trial_count, feature_count = features.shape
        group_response = prior.mean_response if prior else np.zeros(feature_count)
        self._scale: Float64Array | None = None
        self._shrinkage_centre = group_response
        self._origin = group_response
        if trial_count < 2:
            return np.zeros_like(features), 0.0
        self._scale = estimate_feature_scale(features)
        scaled = features / self._scale
        self._shrinkage_centre = scaled.mean(axis=0)
        shrunk = shrink_outlier_trials(scaled, self._shrinkage_centre)
        participant_response = shrunk.mean(axis=0)
        participant_weight = 1.0
        if prior:
            # The more the participant differs from the group, the smaller is the group's weight.
            mean_square_difference = ((participant_response - group_response) ** 2).mean()
            response_variance = max(1 / _RESPONSE_PRIOR_PSEUDOCOUNT, mean_square_difference)
            group_weight = 1 / (1 + trial_count * response_variance)
            participant_weight = 1 - group_weight
        self._origin = participant_weight * participant_response + (1 - participant_weight) * group_response
        return shrunk - participant_response, participant_weight

    def _normalize_features(self, features: Float64Array) -> Float64Array:
        """Scale, shrink and centre new trials, shape (trial, feature)."""
        scale = self._scale
        if scale is None:  # fewer than two training trials give no standard deviation
            root_mean_square = np.sqrt((features**2).mean(axis=1, keepdims=True))
            scale = np.maximum(root_mean_square, _MIN_SCALE)
        return shrink_outlier_trials(features / scale, self._shrinkage_centre) - self._origin

    def _compute_default_log_evidence(self, centred: Float64Array) -> tuple[Float64Array, Float64Array]:
        """Return the default hypothesis's terms for a positive and a negative label, tempered and with its prior."""
        positive_log_evidence, negative_log_evidence = self._default_hypothesis.compute_log_evidence(centred)
        log_probability = math.log(1 - len(_STRONG_EFFECT_VARIANCE_FRACTIONS) * self._alternative_probability)
        total_log_evidence = np.logaddexp(positive_log_evidence, negative_log_evidence) + log_probability
        tempered_log_odds = self._log_odds_scale * (positive_log_evidence - negative_log_evidence)
        positive_term = total_log_evidence - np.logaddexp(0, -tempered_log_odds)
        negative_term = total_log_evidence - np.logaddexp(0, tempered_log_odds)
        return positive_term, negative_term


def _build_model(inputs: ModelInputs) -> AdaptiveModel:
    tuning = AdaptiveHyperparameters(**inputs.hyperparameters) if inputs.hyperparameters else inputs.prior_tuning
    return AdaptiveModel.from_participants(inputs.prior_participants, inputs.target, tuning)


DEFINITION = ModelDefinition(
    title="The adaptive model",
    build=_build_model,
    uses_priors=True,
    # The ranges are wide, so that the defaults, which were chosen on the NEMO data set, do not bias the tuning.
    search_space={"personal": (0.05, 0.8), "shrink": (0.05, 0.9), "temper": (0.3, 1.2)},
)
