"""Removing from a prior the recordings that an evaluation or a replay scores, to prevent data leakage."""

from collections.abc import Sequence

import numpy as np

from affectloop.core.array_types import Float64Array
from affectloop.core.features import WINDOW_COUNT
from affectloop.core.participant_id import normalize_participant_id
from affectloop.core.session.feature_table import ParticipantTrials
from affectloop.decoder.priors.participant_statistics import (
    ParticipantStatistics,
    RecordingStatistics,
    compute_participant_statistics,
    exclude_test_participants,
    find_same_covariance,
)
from affectloop.decoder.priors.trial_fingerprints import compute_fingerprints, has_common_trials


def exclude_cohort(
    prior_participants: Sequence[ParticipantStatistics], cohort: Sequence[ParticipantTrials], by_participant: bool
) -> list[ParticipantStatistics]:
    """Return `prior_participants` without the recordings that have trials of `cohort`.

    Parameters
    ----------
    prior_participants
        The statistics from the priors.
    cohort
        The trials that will be scored.
    by_participant
        Whether to remove the other recordings of the cohort's participants too. This is always done for a
        participant whose recordings the prior does not list.
    """
    test_participants = [
        compute_participant_statistics(participant) for participant in cohort if len(participant.condition_indices) > 1
    ]
    unrelated_participants = exclude_test_participants(prior_participants, test_participants)
    # Object identities, because pooled priors can have the same participant id more than once.
    unrelated_object_ids = {id(statistics) for statistics in unrelated_participants}
    fingerprints = [compute_fingerprints(participant.features) for participant in cohort]
    remaining = []
    for statistics in prior_participants:
        reduced_statistics = _exclude_recordings(statistics, fingerprints)
        if reduced_statistics is None:
            continue
        is_unrelated = reduced_statistics is statistics and id(statistics) in unrelated_object_ids
        keeps_other_recordings = bool(statistics.recordings) and not by_participant
        if is_unrelated or keeps_other_recordings:
            remaining.append(reduced_statistics)
    return remaining


def exclude_replayed_recording(
    prior_participants: Sequence[ParticipantStatistics], participant_id: str, trial_sets: Sequence[Float64Array]
) -> tuple[list[ParticipantStatistics], list[str]]:
    """Remove the replayed recording from `prior_participants`.

    Parameters
    ----------
    prior_participants
        The statistics from the priors.
    participant_id
        The id of the replayed participant, who is removed entirely from a prior that does not list its recordings.
    trial_sets
        Each subset of the recording's trials from which a prior may have been computed, shape (trial, feature).

    Returns
    -------
    remaining
        The statistics without that recording.
    notes
        Session notes on what was removed.
    """
    fingerprints = [compute_fingerprints(features) for features in trial_sets]
    has_same_covariance = find_same_covariance(prior_participants, trial_sets)
    key = normalize_participant_id(participant_id)
    remaining = []
    notes = []
    for statistics, is_same in zip(prior_participants, has_same_covariance, strict=True):
        if not statistics.recordings and (is_same or normalize_participant_id(statistics.id) == key):
            notes.append(
                "This participant is excluded from a prior that does not say which recordings it holds. "
                "One that `affectloop calibrate` makes now keeps their other sessions."
            )
            continue
        reduced_statistics = _exclude_recordings(statistics, fingerprints)
        if reduced_statistics is not statistics:
            notes.append("A prior holds trials of this recording, and that recording is excluded from it.")
        if reduced_statistics:
            remaining.append(reduced_statistics)
    return remaining, list(dict.fromkeys(notes))


def _exclude_recordings(
    statistics: ParticipantStatistics, fingerprints: Sequence[Float64Array]
) -> ParticipantStatistics | None:
    """Remove the recordings that share trials with any sequence in `fingerprints`.

    Return the same `statistics` object if no recording matches, None if no trials remain, and otherwise the merged
    statistics of the other recordings.
    """
    channel_count = len(statistics.covariance) // WINDOW_COUNT

    def has_test_trials(recording: RecordingStatistics) -> bool:
        return any(has_common_trials(recording.fingerprints, sequence, channel_count) for sequence in fingerprints)

    remaining_recordings = [recording for recording in statistics.recordings if not has_test_trials(recording)]
    if len(remaining_recordings) == len(statistics.recordings):
        return statistics
    if not any(recording.statistics.counts.any() for recording in remaining_recordings):
        return None
    return _merge_recordings(statistics.id, remaining_recordings)


def _merge_recordings(participant_id: str, recordings: Sequence[RecordingStatistics]) -> ParticipantStatistics:
    """Average the statistics of `recordings`, weighted by their trial counts."""
    counts = np.array([recording.statistics.counts for recording in recordings])
    means = np.array([recording.statistics.means for recording in recordings])
    covariances = np.array([recording.statistics.covariance for recording in recordings])
    condition_counts = counts.sum(axis=0)
    condition_means = (counts[..., None] * means).sum(axis=0) / np.maximum(condition_counts, 1)[:, None]
    covariance = np.average(covariances, axis=0, weights=counts.sum(axis=1))
    return ParticipantStatistics(participant_id, condition_counts, condition_means, covariance, tuple(recordings))
