"""Select and weight the stored trials that count for a query: one participant's, all participants', or both."""

from typing import NamedTuple

import numpy as np

from affectloop.core.array_types import ByteArray
from affectloop.core.errors import NotFoundError
from affectloop.retrieval.library.reader import LibrarySnapshot
from affectloop.retrieval.participants.likelihood_ratios import (
    compute_log_likelihood_ratios,
    select_poolable_participants,
)
from affectloop.retrieval.participants.store import DecodedTrial, ParticipantKey, ParticipantStore
from affectloop.retrieval.valence.posterior import TrialEvidence, ValenceDistribution, ValencePosteriorModel

OTHER_PARTICIPANT_WEIGHT = 0.5  # relative to the requested participant's trials, because preferences differ


class WeightedTrial(NamedTuple):
    """A decoded trial of the image in library row `row`. `log_likelihood_ratio` includes the pooling weight."""

    row: int
    p_positive: float
    log_likelihood_ratio: float


class ParticipantContext(NamedTuple):
    """The participant data that a query uses.

    Attributes
    ----------
    trials
        The trials that count.
    posterior
        The valence distribution of every library row, given `trials`.
    gaze_features
        By library row, the features weighted by the requested participant's fixations, shape (2048,).
    simulated
        Whether `trials` come from simulated participants.
    """

    trials: list[WeightedTrial]
    posterior: ValenceDistribution
    gaze_features: dict[int, ByteArray]
    simulated: bool


def load_participant_context(
    store: ParticipantStore, posterior_model: ValencePosteriorModel, participant_id: str | None, pooled: bool
) -> ParticipantContext:
    """Read the trials and the gaze features for a query, and compute the valence posterior.

    Simulated and real participants are never pooled together. The simulated ones are used if the requested participant
    is simulated, or if none is requested and `store` has no real one.

    Parameters
    ----------
    store
        The participants' stored trials.
    posterior_model
        The valence model of the library snapshot.
    participant_id
        The requested participant, in any spelling, or None.
    pooled
        Whether the other participants' trials count too.

    Raises
    ------
    NotFoundError
        If `store` has no participant with `participant_id`.
    """
    library = posterior_model.library
    if participant_id is None:
        participant = None
        stored_participants = store.count_trials_by_participant() if pooled else {}
        simulated = bool(stored_participants) and all(stored.simulated for stored in stored_participants)
        gaze_features = {}
    else:
        participant = _find_participant(store, participant_id)
        simulated = participant.simulated
        gaze_features = _read_gaze_features(store, library, participant)
    trials = collect_weighted_trials(store, library, participant, pooled=pooled, simulated=simulated)
    posterior = posterior_model.compute_posterior(
        TrialEvidence(trial.row, trial.log_likelihood_ratio) for trial in trials
    )
    return ParticipantContext(trials=trials, posterior=posterior, gaze_features=gaze_features, simulated=simulated)


def collect_weighted_trials(
    store: ParticipantStore,
    library: LibrarySnapshot,
    participant: ParticipantKey | None,
    *,
    pooled: bool,
    simulated: bool,
) -> list[WeightedTrial]:
    """Return the trials of images in `library`: first those of `participant`, then those of the pooled participants.

    Parameters
    ----------
    store
        The participants' stored trials.
    library
        The library snapshot. Trials of other images only contribute to their participant's reliability.
    participant
        The participant whose trials have full weight, or None. They need not be in `store`.
    pooled
        Whether to include the other participants.
    simulated
        Whether the other participants are the simulated ones or the real ones.
    """
    weighted_trials = []
    if participant:
        weighted_trials += _apply_pooling_weight(library, store.read_trials(participant), 1.0)
    if pooled:
        trials_by_participant = []
        for other, trial_count in store.count_trials_by_participant().items():
            is_requested = participant is not None and other.has_id(participant.participant_id)
            if trial_count and other.simulated == simulated and not is_requested:
                trials_by_participant.append(store.read_trials(other))
        weight = OTHER_PARTICIPANT_WEIGHT if participant else 1.0
        poolable_flags = select_poolable_participants(trials_by_participant)
        for trials, is_poolable in zip(trials_by_participant, poolable_flags, strict=True):
            weighted_trials += _apply_pooling_weight(library, trials, weight if is_poolable else 0.0)
    return weighted_trials


def _apply_pooling_weight(library: LibrarySnapshot, trials: list[DecodedTrial], weight: float) -> list[WeightedTrial]:
    """Multiply one participant's log likelihood ratios by `weight`, and keep the trials of images in `library`."""
    if not trials:
        return []
    weighted_trials = []
    for trial, ratio in zip(trials, compute_log_likelihood_ratios(trials).tolist(), strict=True):
        if trial.pixel_digest:
            row = library.find_row_by_pixel_digest(trial.pixel_digest)
        else:
            row = library.find_row(trial.image or "")
        if row is not None:
            weighted_trials.append(WeightedTrial(row, trial.p_positive, weight * ratio))
    return weighted_trials


def _find_participant(store: ParticipantStore, participant_id: str) -> ParticipantKey:
    """Return the stored participant with `participant_id`, preferring a real one to a simulated one."""
    matches = [participant for participant in store.count_trials_by_participant() if participant.has_id(participant_id)]
    if not matches:
        raise NotFoundError(f'The library has no data of a participant "{participant_id}". Check the id.')
    return min(matches, key=lambda participant: participant.simulated)


def _read_gaze_features(
    store: ParticipantStore, library: LibrarySnapshot, participant: ParticipantKey
) -> dict[int, ByteArray]:
    """Return the fixation-weighted features of each library row that `participant` has viewed."""
    features_by_row = {}
    for pixel_digest, features in store.read_gaze_features(participant).items():
        row = library.find_row_by_pixel_digest(pixel_digest)
        if row is not None:
            features_by_row[row] = np.frombuffer(features, np.uint8)
    return features_by_row
