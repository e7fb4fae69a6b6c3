"""Held-out predictions for one decoding target and validation scheme, with true and with permuted labels.

A target's "subset" is the trials that it uses: "high_arousal", for example, uses only the high-arousal trials.
"""

import functools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from affectloop.core.array_types import BoolArray, Float64Array, IntArray
from affectloop.core.session.feature_table import ParticipantTrials
from affectloop.decoder.evaluation import cross_validation
from affectloop.decoder.evaluation.config import EvaluationConfig
from affectloop.decoder.evaluation.metrics import compute_balanced_accuracy, compute_log_loss
from affectloop.decoder.evaluation.tuning import tune_hyperparameters
from affectloop.decoder.models.interface import DecoderModel, ModelInputs, has_both_classes
from affectloop.decoder.models.registry import load_model_definition
from affectloop.decoder.priors.group_prior import CONDITION_SIGNS, AdaptiveHyperparameters, DecodingTarget
from affectloop.decoder.priors.participant_statistics import ParticipantStatistics, compute_participant_statistics

# A larger cohort is held out in this many groups, because fitting a prior for each participant takes quadratic time.
MAX_HELD_OUT_GROUPS = 32
_INNER_FOLD_COUNT = 5  # for tuning
# The keys of each participant's independent random streams.
_FOLD_STREAM = 0
_PERMUTATION_STREAM = 1
_LABEL_SAMPLING_STREAM = 2


@dataclass(frozen=True)
class HeldOutPredictions:
    """One participant's predictions for the trials of a subset.

    Attributes
    ----------
    is_positive : shape (trial,)
        The true labels.
    log_odds : shape (shuffle, trial)
        The held-out predictions. Only k-fold validation has more than one shuffle.
    null_accuracies : shape (permutation,)
        The balanced accuracy under each label permutation.
    tuned_hyperparameters
        The result of tuning. Empty without tuning.
    """

    participant_id: str
    is_positive: BoolArray
    log_odds: Float64Array
    null_accuracies: Float64Array
    tuned_hyperparameters: dict[str, float]


class _ParticipantSubset:
    """A participant's trials within a target's subset, with their folds and permuted labels.

    Attributes
    ----------
    all_trials
        All the participant's trials, including those outside the subset, which a prior uses too.
    group_index
        The held-out group that the participant belongs to.
    features : shape (trial, feature)
        The trials of the subset.
    is_positive : shape (trial,)
        Their labels.
    """

    def __init__(
        self, participant: ParticipantTrials, target: DecodingTarget, config: EvaluationConfig, group_index: int
    ) -> None:
        if config.protocol != "time":
            # Sorting by feature values makes the result independent of the order of the input's rows.
            participant = participant.select_trials(np.lexsort(participant.features.T))
        self.all_trials = participant
        self.group_index = group_index
        self._config = config
        self._signs = CONDITION_SIGNS[target]
        self._is_in_subset = self._signs[participant.condition_indices] != 0
        self.features = participant.features[self._is_in_subset]
        self.is_positive: BoolArray = self._signs[participant.condition_indices[self._is_in_subset]] > 0
        self.is_scorable = is_scorable(participant, target)

    def create_rng(self, *stream_key: int) -> np.random.Generator:
        """Create a generator that depends only on the evaluation's seed, the participant id and `stream_key`."""
        id_checksum = zlib.crc32(self.all_trials.id.encode())
        return np.random.default_rng([self._config.seed, id_checksum, *stream_key])

    def assign_folds(self, shuffle_index: int, max_fold_count: int = cross_validation.MAX_FOLD_COUNT) -> IntArray:
        """Return the fold index of each trial of the subset. The same arguments give the same folds."""
        rng = self.create_rng(_FOLD_STREAM, shuffle_index)
        return cross_validation.assign_stratified_folds(self.is_positive, rng, max_fold_count)

    @functools.cached_property
    def statistics(self) -> ParticipantStatistics:
        """The statistics of `all_trials`, for other participants' priors."""
        return compute_participant_statistics(self.all_trials)

    @functools.cached_property
    def permuted_condition_indices(self) -> IntArray:
        """The permuted conditions of `all_trials`, shape (permutation, trial).

        No label moves into or out of the subset. For k-fold validation, labels move only within the folds of the
        first shuffle, so that all permutations can use those folds and they remain stratified.
        """
        groups = self._is_in_subset.astype(np.int64)
        if self._config.protocol == "kfold" and self.is_scorable:
            groups[self._is_in_subset] += self.assign_folds(shuffle_index=0)
        rng = self.create_rng(_PERMUTATION_STREAM)
        trial_indices = cross_validation.permute_within_groups(groups, self._config.permutations, rng)
        return self.all_trials.condition_indices[trial_indices]

    @functools.cached_property
    def permuted_statistics(self) -> ParticipantStatistics:
        """The statistics of `all_trials` under each label permutation."""
        return compute_participant_statistics(self.all_trials, self.permuted_condition_indices)

    def get_labels(self, is_permuted: bool) -> BoolArray:
        """Return the subset's true labels, shape (trial,), or its permuted labels, shape (permutation, trial)."""
        if not is_permuted:
            return self.is_positive
        condition_indices = self.permuted_condition_indices[:, self._is_in_subset]
        return self._signs[condition_indices] > 0


def is_scorable(participant: ParticipantTrials, target: DecodingTarget) -> bool:
    """Return whether `participant` has at least `MIN_TRIALS_PER_CLASS` trials of each class of `target`."""
    signs = CONDITION_SIGNS[target][participant.condition_indices]
    return bool(has_both_classes(signs[signs != 0] > 0))


def get_group_index(participant_index: int) -> int:
    """Return the held-out group of the participant with this index in the cohort."""
    return participant_index % MAX_HELD_OUT_GROUPS


def _iterate_held_out_groups(
    scored_participants: list[_ParticipantSubset], all_participants: list[_ParticipantSubset]
) -> Iterator[tuple[list[_ParticipantSubset], list[_ParticipantSubset]]]:
    """Yield, for each held-out group, its `scored_participants` and the `all_participants` outside it."""
    for group_index in sorted({participant.group_index for participant in scored_participants}):
        held_out = [participant for participant in scored_participants if participant.group_index == group_index]
        training = [participant for participant in all_participants if participant.group_index != group_index]
        yield held_out, training


class SubsetEvaluator:
    """Computes held-out predictions for one target. An instance is pickled and sent to a worker process.

    Parameters
    ----------
    cohort
        All participants. Those outside a held-out group are training data for its members.
    prior_participants
        The statistics from the stored priors, which must have no trials of `cohort`.
    prior_tuning
        The hyperparameters that are stored with the priors.
    target
        The binary problem.
    config
        The model and the validation scheme.
    """

    def __init__(
        self,
        cohort: Sequence[ParticipantTrials],
        prior_participants: Sequence[ParticipantStatistics],
        prior_tuning: AdaptiveHyperparameters,
        target: DecodingTarget,
        config: EvaluationConfig,
    ) -> None:
        self._participants = [
            _ParticipantSubset(participant, target, config, get_group_index(index))
            for index, participant in enumerate(cohort)
        ]
        self._prior_participants = prior_participants
        self._prior_tuning = prior_tuning
        self._target = target
        self._config = config
        self._definition = load_model_definition(config.model)

    def predict(self, participant_indices: Iterable[int]) -> Iterator[HeldOutPredictions]:
        """Yield the predictions for the participants with these indices in the cohort, in order of held-out group."""
        scored_participants = [self._participants[index] for index in participant_indices]
        for held_out, training in _iterate_held_out_groups(scored_participants, self._participants):
            yield from self._predict_group(held_out, training)

    def _predict_group(
        self, held_out_participants: list[_ParticipantSubset], training_participants: list[_ParticipantSubset]
    ) -> Iterator[HeldOutPredictions]:
        """Tune and build the model on `training_participants`, and yield each held-out participant's predictions."""
        config = self._config
        hyperparameters = {}
        if config.tune:
            compute_loss = functools.partial(self._compute_inner_loss, training_participants)
            hyperparameters = tune_hyperparameters(config, self._definition.search_space, compute_loss)
        model = self._build_model(training_participants, hyperparameters, is_permuted=False)
        # The labels in the prior are permuted too: each participant is in the others' priors, so their scores covary.
        permuted_model = None
        if config.permutations:
            permuted_model = self._build_model(training_participants, hyperparameters, is_permuted=True)
        shuffle_count = config.shuffles if config.protocol == "kfold" else 1
        for participant in held_out_participants:
            log_odds = [
                self._predict_held_out(model, participant, training_participants, shuffle_index=shuffle_index)
                for shuffle_index in range(shuffle_count)
            ]
            null_accuracies = np.empty(0)
            if permuted_model:
                null_log_odds = self._predict_held_out(
                    permuted_model, participant, training_participants, is_permuted=True
                )
                null_accuracies = compute_balanced_accuracy(participant.get_labels(is_permuted=True), null_log_odds)
            yield HeldOutPredictions(
                participant.all_trials.id, participant.is_positive, np.array(log_odds), null_accuracies, hyperparameters
            )

    def _build_model(
        self, training_participants: list[_ParticipantSubset], hyperparameters: dict[str, float], is_permuted: bool
    ) -> DecoderModel:
        """Build the unfitted model. If it uses priors, it gets the stored ones and `training_participants`."""
        prior_participants = []
        if self._definition.uses_priors:
            cohort_statistics = [
                other.permuted_statistics if is_permuted else other.statistics
                for other in training_participants
                if len(other.all_trials.condition_indices) > 1
            ]
            prior_participants = [*self._prior_participants, *cohort_statistics]
        inputs = ModelInputs(
            target=self._target,
            prior_participants=prior_participants,
            prior_tuning=self._prior_tuning,
            hyperparameters=hyperparameters,
        )
        return self._definition.build(inputs)

    def _predict_held_out(
        self,
        model: DecoderModel,
        participant: _ParticipantSubset,
        training_participants: list[_ParticipantSubset],
        *,
        is_permuted: bool = False,
        shuffle_index: int = 0,
        max_fold_count: int = cross_validation.MAX_FOLD_COUNT,
    ) -> Float64Array:
        """Return the held-out log odds of `participant` under the validation scheme, shape (..., trial)."""
        config = self._config
        labels = participant.get_labels(is_permuted)
        if config.protocol == "time":
            return cross_validation.predict_in_time_order(model, participant.features, labels)
        if config.protocol == "kfold":
            fold_indices = participant.assign_folds(shuffle_index, max_fold_count)
            rng = participant.create_rng(_LABEL_SAMPLING_STREAM, shuffle_index)
            is_labelled = cross_validation.sample_training_labels(
                participant.is_positive, fold_indices, config.label_share, rng
            )
            return cross_validation.predict_k_fold(model, participant.features, labels, fold_indices, is_labelled)
        if self._definition.uses_priors:
            # The other participants are already in the prior, so the model is fitted on zero trials.
            training_features = participant.features[:0]
            training_labels = labels[..., :0]
        else:
            training_features = np.vstack([other.features for other in training_participants])
            training_labels = np.concatenate(
                [other.get_labels(is_permuted) for other in training_participants], axis=-1
            )
        fitted_model = model.fit(training_features, training_labels)
        return fitted_model.predict_log_odds(participant.features)

    def _compute_inner_loss(self, participants: list[_ParticipantSubset], hyperparameters: dict[str, float]) -> float:
        """Return the objective of tuning: the mean held-out log loss in a nested evaluation of `participants`."""
        scorable_participants = [participant for participant in participants if participant.is_scorable]
        losses = []
        for held_out, training in _iterate_held_out_groups(scorable_participants, participants):
            model = self._build_model(training, hyperparameters, is_permuted=False)
            for participant in held_out:
                log_odds = self._predict_held_out(model, participant, training, max_fold_count=_INNER_FOLD_COUNT)
                losses.append(compute_log_loss(participant.is_positive, log_odds))
        return float(np.mean(losses))
