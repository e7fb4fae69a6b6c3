"""Preparing the model file from which the decoder starts a live or replayed session."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from affectloop.acquisition import Record
from affectloop.core.array_types import Float64Array
from affectloop.core.config.settings import SHIPPED_PRIOR_NAME
from affectloop.core.events import Epoch, InitialModelReference, Viewing
from affectloop.core.features import WINDOW_COUNT
from affectloop.core.session.directory import SessionInfo
from affectloop.decoder import (
    ModelFile,
    describe_initial_model,
    exclude_replayed_recording,
    get_optode_positions,
    load_initial_model,
)


def prepare_initial_model(
    info: SessionInfo,
    initial_model: ModelFile | None = None,
    replayed_participant_id: str | None = None,
    records: Iterable[Record] = (),
) -> bytes:
    """Serialise the session's initial model, and record it in `info`.

    Parameters
    ----------
    info
        The session's metadata. This function sets `info.model` and appends a description to `info.notes`.
    initial_model
        The model to use. None pools the priors that the session's settings name.
    replayed_participant_id
        For a replay, the participant's id. The replayed recording is then excluded from the pooled priors.
    records
        The records of the replayed recording.

    Returns
    -------
    bytes
        The content of the model file.

    Raises
    ------
    ModelError
        If a configured prior is unreadable or incompatible with the signal.
    """
    decoder_settings = info.settings.decoder
    initial_model = initial_model or _pool_priors(info, replayed_participant_id, records)
    content = initial_model.to_bytes()
    digest = hashlib.sha256(content).hexdigest()
    info.model = InitialModelReference(decoder_settings.model, len(initial_model.participants), digest)
    info.notes.append(describe_initial_model(decoder_settings, initial_model))
    return content


def _pool_priors(info: SessionInfo, replayed_participant_id: str | None, records: Iterable[Record]) -> ModelFile:
    """Pool the configured priors, without the replayed recording and without any per-recording data."""
    decoder_settings = info.settings.decoder
    positions_mm = get_optode_positions(info.montage)
    model_file = load_initial_model(
        decoder_settings, info.montage.long_channel_names, info.settings.signal, positions_mm
    )
    participants = model_file.participants
    notes = list(model_file.notes)
    if replayed_participant_id is not None:
        # Extracting the trials processes the signal a second time. That is unnecessary for the shipped prior, which
        # has none of the lab's recordings.
        has_lab_prior = any(name != SHIPPED_PRIOR_NAME for name in decoder_settings.priors)
        trial_sets = _extract_trial_sets(info, records) if participants and has_lab_prior else []
        participants, exclusion_notes = exclude_replayed_recording(participants, replayed_participant_id, trial_sets)
        notes += exclusion_notes
    # A session needs only the participants' statistics, and must not store other participants' trial fingerprints.
    participants = [replace(participant, recordings=()) for participant in participants]
    return ModelFile(model_file.header, participants, notes)


def _extract_trial_sets(info: SessionInfo, records: Iterable[Record]) -> list[Float64Array]:
    """Return the long channels' features, shape (trial, feature), of all accepted trials and of the labelled ones."""
    from affectloop.acquisition import Engine

    engine = Engine(info.settings, info.montage)
    events = [event for record in records for event in engine.process_record(record)]
    events += engine.finish_session()
    rated_trials = {event.trial for event in events if isinstance(event, Viewing) and event.label}
    epochs = [event for event in events if isinstance(event, Epoch) and event.status == "ok"]
    if not epochs:
        return []
    windows = np.reshape([epoch.features for epoch in epochs], (len(epochs), WINDOW_COUNT, -1))
    features = windows[..., info.montage.long_channel_indices].reshape(len(epochs), -1)
    is_labelled = [bool(epoch.label) or epoch.trial in rated_trials for epoch in epochs]
    return [features, features[is_labelled]]
