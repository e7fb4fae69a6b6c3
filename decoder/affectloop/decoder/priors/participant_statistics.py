"""The summary statistics that a prior stores for each participant, and identifying a participant from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from affectloop.core.array_types import BoolArray, Float64Array, IntArray
from affectloop.core.participant_id import normalize_participant_id
from affectloop.core.session.feature_table import CONDITION_COUNT, ParticipantTrials
from affectloop.decoder.priors.trial_fingerprints import compute_fingerprints
from affectloop.decoder.scaling import estimate_feature_scale, shrink_outlier_trials

# The thresholds are cosine similarities of covariance matrices. In the NEMO data set, half of a participant's trials
# have a similarity of at least 0.72 to all of them, and two participants have at most 0.64.
_SAME_PARTICIPANT_THRESHOLD = 0.68
_SAME_TRIALS_THRESHOLD = 0.9999
_MIN_GROUP_SIZE = 5  # the participants needed to estimate a group covariance


@dataclass(frozen=True)
class ParticipantStatistics:
    """The statistics of one participant's trials, in units of that participant's standard deviations.

    Attributes
    ----------
    counts : shape (condition,)
        The number of trials in each of `CONDITIONS`.
    means : shape (..., condition, feature)
        The mean trial of each condition, or 0 if it has no trials. Leading axes index label permutations.
    covariance : shape (feature, feature)
        The covariance about the overall mean, which does not depend on the labels.
    recordings
        The statistics of each recording. Empty if the model file does not list them.
    """

    id: str
    counts: IntArray
    means: Float64Array
    covariance: Float64Array
    recordings: tuple[RecordingStatistics, ...] = ()


@dataclass(frozen=True)
class RecordingStatistics:
    """The statistics of one recording, which allow it to be excluded without the participant's other recordings.

    Attributes
    ----------
    fingerprints : shape (trial, `FINGERPRINT_SIZE`)
        The fingerprint of each trial, in time order.
    """

    statistics: ParticipantStatistics
    fingerprints: Float64Array


def compute_participant_statistics(
    participant: ParticipantTrials, condition_indices: IntArray | None = None
) -> ParticipantStatistics:
    """Compute a participant's statistics, without those of the recordings.

    Parameters
    ----------
    participant
        At least two trials.
    condition_indices : shape (permutation, trial)
        Permutations of `participant.condition_indices` to use instead of it. The means then have a permutation axis.
    """
    if condition_indices is None:
        condition_indices = participant.condition_indices
    scaled = _scale_features(participant.features)
    counts = np.bincount(participant.condition_indices, minlength=CONDITION_COUNT)
    is_in_condition = condition_indices[..., None, :] == np.arange(CONDITION_COUNT)[:, None]  # (..., condition, trial)
    condition_sums = is_in_condition.astype(np.float64) @ scaled
    means = condition_sums / np.maximum(counts, 1)[:, None]
    return ParticipantStatistics(participant.id, counts, means, np.cov(scaled.T, bias=True))


def compute_statistics_with_recordings(
    participant: ParticipantTrials, recordings: Sequence[ParticipantTrials]
) -> ParticipantStatistics:
    """Compute the statistics of `participant`, including those of each of the `recordings` that hold the trials."""
    statistics = compute_participant_statistics(participant)
    # A single trial has no standard deviation, so its recording has a fingerprint but contributes no statistics.
    empty_statistics = ParticipantStatistics(
        statistics.id, 0 * statistics.counts, 0 * statistics.means, 0 * statistics.covariance
    )
    recording_list = []
    for recording in recordings:
        has_variance = len(recording.condition_indices) > 1
        recording_statistics = compute_participant_statistics(recording) if has_variance else empty_statistics
        recording_list.append(RecordingStatistics(recording_statistics, compute_fingerprints(recording.features)))
    return replace(statistics, recordings=tuple(recording_list))


def find_same_covariance(
    prior_participants: Sequence[ParticipantStatistics], trial_sets: Sequence[Float64Array]
) -> list[bool]:
    """Return, for each of `prior_participants`, whether its covariance is that of one of `trial_sets`.

    Each trial set has shape (trial, feature). A match means that the statistics were computed from those same trials.
    """
    covariances = [np.cov(_scale_features(features).T, bias=True) for features in trial_sets if len(features) > 1]
    return [
        any(_is_same_covariance(statistics.covariance, covariance) for covariance in covariances)
        for statistics in prior_participants
    ]


def _is_same_covariance(first: Float64Array, second: Float64Array) -> bool:
    return bool(np.vdot(first, second) > _SAME_TRIALS_THRESHOLD * np.linalg.norm(first) * np.linalg.norm(second))


def _scale_features(features: Float64Array) -> Float64Array:
    """Divide `features`, shape (trial, feature), by their standard deviations and shrink the outlier trials."""
    scaled = features / estimate_feature_scale(features)
    return shrink_outlier_trials(scaled, scaled.mean(axis=0))


def exclude_test_participants(
    prior_participants: Sequence[ParticipantStatistics], test_participants: Sequence[ParticipantStatistics]
) -> list[ParticipantStatistics]:
    """Return the `prior_participants` who are not among the `test_participants`, to prevent data leakage.

    Participants are matched by id and, in case they were renamed, by covariance.
    """
    if not prior_participants or not test_participants:
        return list(prior_participants)
    test_ids = {normalize_participant_id(statistics.id) for statistics in test_participants}
    covariance_matches = _match_by_covariance(prior_participants, test_participants)
    return [
        statistics
        for statistics, is_match in zip(prior_participants, covariance_matches, strict=True)
        if not is_match and normalize_participant_id(statistics.id) not in test_ids
    ]


def _match_by_covariance(
    prior_participants: Sequence[ParticipantStatistics], test_participants: Sequence[ParticipantStatistics]
) -> BoolArray:
    """Return whether each of `prior_participants` has the covariance of a test participant.

    The deviation of a covariance from the group's identifies a participant, even from half of their trials. With
    fewer than `_MIN_GROUP_SIZE` prior participants there is no group covariance, and only identical trials match.
    """
    prior_count = len(prior_participants)
    covariances = np.array([statistics.covariance for statistics in (*prior_participants, *test_participants)])
    threshold = _SAME_TRIALS_THRESHOLD
    if prior_count >= _MIN_GROUP_SIZE:
        covariances -= covariances[:prior_count].mean(axis=0)
        threshold = _SAME_PARTICIPANT_THRESHOLD
    vectors = covariances.reshape(len(covariances), -1)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    similarities = vectors[:prior_count] @ vectors[prior_count:].T
    is_match: BoolArray = (similarities > threshold).any(axis=1)
    return is_match
