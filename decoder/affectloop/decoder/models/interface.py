"""The interface between a decoder model and the sessions and evaluations that use it.

A model's module provides three things, and `registry` lists the module:

1. `DEFINITION`, a `ModelDefinition`, whose `build` returns a `DecoderModel`.
2. The `DecoderModel`, whose `fit` returns a `FittedModel`.
3. The `FittedModel`, whose `predict_log_odds` scores new trials.

`logistic_regression` is a short example. Every model must meet these requirements:

- It uses only the features and labels that it is given, and it is deterministic. A restarted decoder and a replay
  rebuild it from the same trials and must get the same predictions.
- `fit` does not modify the model or its arguments. One instance is fitted again for each fold and after each trial.
- The labels may have leading axes that index permutations, and the log odds then have the same leading axes. The
  work that depends only on the features can so be shared by all permutations.
- The two classes have equal weight, whatever their sizes, so that the log odds are a log likelihood ratio.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from affectloop.core.array_types import BoolArray, Float64Array
from affectloop.decoder.priors.group_prior import AdaptiveHyperparameters, DecodingTarget
from affectloop.decoder.priors.participant_statistics import ParticipantStatistics

MIN_TRIALS_PER_CLASS = 2  # the training trials that a model without a prior needs for a prediction

SearchSpace = Mapping[str, tuple[float, float]]  # the lower and upper bound, by hyperparameter name


class FittedModel(Protocol):
    """A trained binary classifier, as `DecoderModel.fit` returns it."""

    def predict_log_odds(self, features: Float64Array) -> Float64Array:
        """Compute the natural log odds of the positive class for each trial, independently of the other trials.

        Parameters
        ----------
        features : shape (trial, feature)
            The new trials, in the unit of the training features.

        Returns
        -------
        shape (..., trial)
            The log odds, with the leading axes of the training labels.
        """


class DecoderModel(Protocol):
    """An untrained binary classifier with fixed hyperparameters."""

    @property
    def has_prior(self) -> bool:
        """Whether the model can predict without a labelled trial. If so, `fit` must accept zero trials."""

    def fit(self, features: Float64Array, is_positive: BoolArray) -> FittedModel:
        """Train on labelled trials.

        Parameters
        ----------
        features : shape (trial, feature)
            The training trials, in any unit. A feature may be constant.
        is_positive : shape (..., trial)
            Their labels. Leading axes index permutations, of which some may have only one class.
        """


@dataclass(frozen=True, kw_only=True)
class ModelInputs:
    """The arguments from which a `ModelDefinition` builds an unfitted model.

    Attributes
    ----------
    target
        The two-class problem that the model is for.
    prior_participants
        The statistics of other participants. Only a definition with `uses_priors` may read them.
    prior_tuning
        The hyperparameters that are stored with the prior.
    hyperparameters
        A value for each key of the definition's `search_space` if the model is tuned, otherwise empty.
    """

    target: DecodingTarget
    prior_participants: Sequence[ParticipantStatistics]
    prior_tuning: AdaptiveHyperparameters
    hyperparameters: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ModelDefinition:
    """Everything that sessions and evaluations need to know about one kind of model.

    Attributes
    ----------
    title
        The model's name at the start of a sentence in a session's notes, such as "The adaptive model".
    build
        Returns an unfitted model.
    uses_priors
        Whether the model learns from other participants through `ModelInputs.prior_participants`. If not,
        `decoder.priors` is not read, and leave-one-participant-out fits the model on the others' pooled trials.
    search_space
        The positive lower and upper bound of each hyperparameter, which tuning samples on a log scale.
        Empty if the model cannot be tuned.
    """

    title: str
    build: Callable[[ModelInputs], DecoderModel]
    uses_priors: bool = False
    search_space: SearchSpace = field(default_factory=dict)


def has_both_classes(is_positive: BoolArray) -> BoolArray:
    """Return whether the labels, shape (..., trial), have `MIN_TRIALS_PER_CLASS` of each class, shape (...)."""
    positive_count = is_positive.sum(axis=-1)
    negative_count = (~is_positive).sum(axis=-1)
    has_enough_trials: BoolArray = np.minimum(positive_count, negative_count) >= MIN_TRIALS_PER_CLASS
    return has_enough_trials


def can_predict(model: DecoderModel, is_positive: BoolArray) -> BoolArray:
    """Return whether `model` may predict after training on the labels `is_positive`, shape (..., trial)."""
    return has_both_classes(is_positive) | model.has_prior


def to_probability(log_odds: Float64Array) -> Float64Array:
    """Apply the logistic function to `log_odds`. It is written with tanh, which cannot overflow."""
    probability: Float64Array = 0.5 + 0.5 * np.tanh(log_odds / 2)
    return probability
