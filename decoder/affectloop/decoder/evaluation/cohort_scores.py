"""The entry point of an evaluation: it distributes the participants over processes and aggregates their scores."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import joblib
import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

from affectloop.core.dask_cluster import DaskCluster
from affectloop.core.errors import SettingsError, TableError
from affectloop.core.process_pool import map_in_processes
from affectloop.core.session.feature_table import ParticipantTrials
from affectloop.decoder.evaluation import metrics
from affectloop.decoder.evaluation.config import EvaluationConfig
from affectloop.decoder.evaluation.metrics import MeanEstimate, ReliabilityBin
from affectloop.decoder.evaluation.subset_evaluator import (
    MAX_HELD_OUT_GROUPS,
    HeldOutPredictions,
    SubsetEvaluator,
    get_group_index,
    is_scorable,
)
from affectloop.decoder.model_file import ModelFile
from affectloop.decoder.models.interface import to_probability
from affectloop.decoder.models.registry import BASELINE_MODEL, load_model_definition
from affectloop.decoder.priors.group_prior import DecodingTarget
from affectloop.decoder.priors.trial_exclusion import exclude_cohort

EVALUATED_TARGETS: tuple[DecodingTarget, ...] = ("high_arousal", "low_arousal", "combined")
_PARALLEL_TRIAL_THRESHOLD = 200  # with fewer trials, starting worker processes takes longer than the evaluation
_ACCURACY_TOLERANCE = 1e-12  # a permutation whose accuracy differs only by rounding counts as a tie
_MAX_LISTED_PARTICIPANTS = 3


class ParticipantScores(msgspec.Struct, omit_defaults=True):
    """One participant's scores, averaged over the shuffles. The field names are keys of `evaluate --json`.

    Attributes
    ----------
    trials
        The number of scored trials.
    accuracy, auc, brier
        The balanced accuracy, the area under the ROC curve and the class-balanced Brier score.
    tuned
        The tuned hyperparameters. Empty without tuning.
    """

    trials: int
    accuracy: float
    auc: float
    brier: float
    tuned: dict[str, float] = {}


class ScoreDifference(msgspec.Struct):
    """The mean over participants of the paired differences between two evaluations' scores."""

    accuracy: MeanEstimate
    auc: MeanEstimate


class CohortScores(msgspec.Struct, kw_only=True):
    """A cohort's scores for one decoding target. The field names are keys of `evaluate --json`.

    Attributes
    ----------
    accuracy, auc
        The means over participants of the balanced accuracy and of the area under the ROC curve.
    accuracy_se, auc_se, accuracy_interval, auc_interval
        Their standard errors and 95% confidence intervals. None for a single participant.
    chance
        The balanced accuracy that is expected by chance.
    chance_interval
        The central 95% interval of the accuracy under label permutation. None without permutations.
    p_value
        The one-sided permutation p-value of `accuracy`. None without permutations.
    brier, ece, reliability
        The Brier score, the expected calibration error and its bins, with both classes weighted equally.
    trials
        The total number of scored trials.
    participants
        The scores by participant id.
    left_out
        The ids of the participants who have too few trials of a class.
    versus_paper
        These scores minus those of `BASELINE_MODEL` on the same folds, if it was evaluated too.
    """

    accuracy: float
    auc: float
    accuracy_se: float | None
    auc_se: float | None
    accuracy_interval: tuple[float, float] | None
    auc_interval: tuple[float, float] | None
    chance: float = 0.5
    chance_interval: tuple[float, float] | None
    p_value: float | None
    brier: float
    ece: float
    reliability: list[ReliabilityBin]
    trials: int
    participants: dict[str, ParticipantScores]
    left_out: list[str]
    versus_paper: ScoreDifference | None = None


class _EvaluationTask(NamedTuple):
    """A unit of parallel work: the indices in the cohort of the participants to predict, for one model and target."""

    config: EvaluationConfig
    target: DecodingTarget
    participant_indices: list[int]


def evaluate_cohort(
    cohort: Sequence[ParticipantTrials],
    initial_model: ModelFile,
    config: EvaluationConfig,
    cluster: DaskCluster | None = None,
) -> dict[DecodingTarget, CohortScores]:
    """Score a model on held-out trials, and compare it with `BASELINE_MODEL` if it is another one.

    Parameters
    ----------
    cohort
        The labelled trials of each participant.
    initial_model
        The pooled priors. The cohort's own trials are excluded from them.
    config
        The model and the validation scheme.
    cluster
        The Dask cluster to compute on. Without one, a large cohort is evaluated in local worker processes.

    Returns
    -------
    dict
        The scores for each of `EVALUATED_TARGETS` for which enough participants have two trials of each class.

    Raises
    ------
    TableError
        If no participant has two trials of each class.
    SettingsError
        If the model cannot be tuned, or if the validation scheme or the tuning needs more participants.
    """
    definition = load_model_definition(config.model)
    if config.tune and not definition.search_space:
        raise SettingsError(f'The decoder model "{config.model}" declares no search space to tune. Remove --tune.')
    cohort = sorted(cohort, key=lambda participant: participant.id)
    has_prior = definition.uses_priors and bool(initial_model.participants)
    min_participant_count = _check_participant_count(cohort, config, has_prior)
    indices_by_target = _select_scorable_participants(cohort, min_participant_count)
    baseline_config = _build_baseline_config(config, indices_by_target)
    configs = [config, baseline_config] if baseline_config else [config]
    job_count = _choose_job_count(cohort, cluster)
    tasks = _build_tasks(configs, indices_by_target, job_count)
    prior_participants = exclude_cohort(initial_model.participants, cohort, by_participant=config.protocol == "lopo")
    prior = ModelFile(initial_model.header, prior_participants)
    predictions = _run_tasks(tasks, cohort, prior, cluster, job_count)
    scores_by_target = {}
    for target in indices_by_target:
        scores = _score_predictions(cohort, predictions[config, target])
        if baseline_config:
            baseline_scores = _score_predictions(cohort, predictions[baseline_config, target])
            scores.versus_paper = compute_score_difference(scores, baseline_scores)
        scores_by_target[target] = scores
    return scores_by_target


def compute_score_difference(scores: CohortScores, baseline: CohortScores) -> ScoreDifference:
    """Compute `scores` minus `baseline`, paired by participant. `baseline` must have every participant of `scores`."""
    accuracy_differences = []
    auc_differences = []
    for participant_id, model_scores in scores.participants.items():
        baseline_scores = baseline.participants[participant_id]
        accuracy_differences.append(model_scores.accuracy - baseline_scores.accuracy)
        auc_differences.append(model_scores.auc - baseline_scores.auc)
    return ScoreDifference(
        accuracy=metrics.estimate_mean(accuracy_differences), auc=metrics.estimate_mean(auc_differences)
    )


def _check_participant_count(cohort: Sequence[ParticipantTrials], config: EvaluationConfig, has_prior: bool) -> int:
    """Return the number of scorable participants that `config` needs, and raise an error if `cohort` has fewer."""
    scorable_count = sum(is_scorable(participant, "combined") for participant in cohort)
    if not scorable_count:
        class_counts = "; ".join(map(_describe_class_counts, cohort[:_MAX_LISTED_PARTICIPANTS]))
        raise TableError(
            f"Scoring needs both classes, with two trials of each, but {class_counts}. "
            "Check the labels, and name a recording's events with --positive and --negative."
        )
    min_participant_count = 1
    if config.protocol == "lopo" and not has_prior:
        min_participant_count += 1  # to train on
    if config.tune:
        min_participant_count += 1  # to tune on
    if scorable_count < min_participant_count:
        operation = "Tuning uses the other participants, so --tune" if config.tune else "Leaving one participant out"
        raise SettingsError(
            f"{operation} needs at least {min_participant_count} participants with both classes, "
            f"not {scorable_count}. Add more participants to the inputs."
        )
    return min_participant_count


def _describe_class_counts(participant: ParticipantTrials) -> str:
    is_positive = participant.is_positive
    return f"{participant.id} has {is_positive.sum()} positive and {(~is_positive).sum()} negative"


def _select_scorable_participants(
    cohort: Sequence[ParticipantTrials], min_participant_count: int
) -> dict[DecodingTarget, list[int]]:
    """Return the indices of the scorable participants for each target that has enough of them."""
    indices_by_target = {}
    for target in EVALUATED_TARGETS:
        indices = [index for index, participant in enumerate(cohort) if is_scorable(participant, target)]
        if len(indices) >= min_participant_count:
            indices_by_target[target] = indices
    return indices_by_target


def _build_baseline_config(
    config: EvaluationConfig, indices_by_target: dict[DecodingTarget, list[int]]
) -> EvaluationConfig | None:
    """Return the configuration that evaluates `BASELINE_MODEL` on the same folds, or None if there is no comparison."""
    if config.model == BASELINE_MODEL:
        return None
    # The baseline has no prior, so leaving one participant out needs another one to train on.
    if config.protocol == "lopo" and any(len(indices) < 2 for indices in indices_by_target.values()):
        return None
    return msgspec.structs.replace(config, model=BASELINE_MODEL, permutations=0, tune=0)


def _choose_job_count(cohort: Sequence[ParticipantTrials], cluster: DaskCluster | None) -> int:
    """Return the number of tasks into which the participants are split for each model and target."""
    trial_count = sum(len(participant.condition_indices) for participant in cohort)
    if cluster:
        worker_count = cluster.thread_count
    elif trial_count > _PARALLEL_TRIAL_THRESHOLD:
        worker_count = joblib.cpu_count()
    else:
        worker_count = 1
    return min(worker_count, len(cohort), MAX_HELD_OUT_GROUPS)


def _build_tasks(
    configs: Sequence[EvaluationConfig], indices_by_target: dict[DecodingTarget, list[int]], job_count: int
) -> list[_EvaluationTask]:
    """Split the work into tasks. A held-out group stays in one task, because its members share a model."""
    tasks = []
    for config, target, job_index in itertools.product(configs, indices_by_target, range(job_count)):
        indices = [index for index in indices_by_target[target] if get_group_index(index) % job_count == job_index]
        tasks.append(_EvaluationTask(config, target, indices))
    return tasks


def _run_tasks(
    tasks: Sequence[_EvaluationTask],
    cohort: Sequence[ParticipantTrials],
    prior: ModelFile,
    cluster: DaskCluster | None,
    job_count: int,
) -> dict[tuple[EvaluationConfig, DecodingTarget], list[HeldOutPredictions]]:
    """Run `tasks` on `cluster` or in `job_count` local processes. `prior` must have no trials of `cohort`."""

    def build_evaluator(task: _EvaluationTask) -> SubsetEvaluator:
        return SubsetEvaluator(cohort, prior.participants, prior.header.tuning, task.target, task.config)

    task_arguments = ((build_evaluator(task), task.participant_indices) for task in tasks)
    results = (
        cluster.map_tasks(_predict_participants, task_arguments)
        if cluster
        else map_in_processes(_predict_participants, task_arguments, job_count)
    )
    predictions: dict[tuple[EvaluationConfig, DecodingTarget], list[HeldOutPredictions]] = {}
    for task, task_predictions in zip(tasks, results, strict=True):
        predictions.setdefault((task.config, task.target), []).extend(task_predictions)
    return predictions


def _predict_participants(evaluator: SubsetEvaluator, participant_indices: list[int]) -> list[HeldOutPredictions]:
    with threadpool_limits(1):  # the matrices are too small to benefit from multithreaded BLAS
        return list(evaluator.predict(participant_indices))


def _score_predictions(cohort: Sequence[ParticipantTrials], predictions: list[HeldOutPredictions]) -> CohortScores:
    """Aggregate the participants' predictions for one model and target."""
    sorted_predictions = sorted(predictions, key=lambda prediction: prediction.participant_id)
    scores_by_id = {prediction.participant_id: _score_participant(prediction) for prediction in sorted_predictions}
    accuracy = metrics.estimate_mean([scores.accuracy for scores in scores_by_id.values()])
    auc = metrics.estimate_mean([scores.auc for scores in scores_by_id.values()])
    brier = metrics.estimate_mean([scores.brier for scores in scores_by_id.values()])
    ece, reliability = _compute_pooled_calibration(sorted_predictions)
    null_accuracies = np.mean([prediction.null_accuracies for prediction in predictions], axis=0)
    chance_interval = None
    p_value = None
    if len(null_accuracies):
        chance_interval = (float(np.quantile(null_accuracies, 0.025)), float(np.quantile(null_accuracies, 0.975)))
        exceedance_count = (null_accuracies >= accuracy.value - _ACCURACY_TOLERANCE).sum()
        p_value = float((1 + exceedance_count) / (1 + len(null_accuracies)))
    return CohortScores(
        accuracy=accuracy.value,
        auc=auc.value,
        accuracy_se=accuracy.se,
        auc_se=auc.se,
        accuracy_interval=accuracy.interval,
        auc_interval=auc.interval,
        chance_interval=chance_interval,
        p_value=p_value,
        brier=brier.value,
        ece=ece,
        reliability=reliability,
        trials=sum(scores.trials for scores in scores_by_id.values()),
        participants=scores_by_id,
        left_out=[participant.id for participant in cohort if participant.id not in scores_by_id],
    )


def _score_participant(prediction: HeldOutPredictions) -> ParticipantScores:
    """Score each shuffle of one participant's predictions, and average over the shuffles."""
    is_positive = prediction.is_positive
    accuracies = metrics.compute_balanced_accuracy(is_positive, prediction.log_odds)
    aucs = [metrics.compute_auc(is_positive, shuffle_log_odds) for shuffle_log_odds in prediction.log_odds]
    squared_errors = (to_probability(prediction.log_odds) - is_positive) ** 2
    brier_scores = squared_errors @ metrics.compute_class_weights(is_positive)
    return ParticipantScores(
        trials=len(is_positive),
        accuracy=float(accuracies.mean()),
        auc=float(np.mean(aucs)),
        brier=float(brier_scores.mean()),
        tuned=prediction.tuned_hyperparameters,
    )


def _compute_pooled_calibration(predictions: list[HeldOutPredictions]) -> tuple[float, list[ReliabilityBin]]:
    """Compute the calibration over all participants and shuffles, with each participant and class weighted equally."""
    labels = []
    probabilities = []
    weights = []
    for prediction in predictions:
        class_weights = metrics.compute_class_weights(prediction.is_positive)
        for shuffle_probabilities in to_probability(prediction.log_odds):
            labels.append(prediction.is_positive)
            probabilities.append(shuffle_probabilities)
            weights.append(class_weights)
    return metrics.compute_calibration(np.concatenate(labels), np.concatenate(probabilities), np.concatenate(weights))
