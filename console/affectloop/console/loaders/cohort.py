"""Load participants' labelled trials, for evaluating the decoder and fitting a prior.

The inputs are feature tables, recordings, session directories and BIDS trees.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import joblib
import numpy as np

from affectloop.acquisition import (
    derive_participant_id,
    find_formats_by_suffix,
    is_recording,
    list_recordings,
    reject_unsupported_directory,
)
from affectloop.console.loaders.replay_source import ReplaySource, open_replay_source
from affectloop.core.bus.journal import read_journal
from affectloop.core.config.settings import SignalSettings, load_settings
from affectloop.core.dask_cluster import DaskCluster
from affectloop.core.errors import ModelError, RecordingError, TableError
from affectloop.core.events import Epoch, Event, Viewing
from affectloop.core.features import WINDOW_COUNT
from affectloop.core.io.table_file import is_workbook
from affectloop.core.montage import Montage
from affectloop.core.participant_id import normalize_participant_id
from affectloop.core.process_pool import map_in_processes
from affectloop.core.session.directory import FEATURES_FILE, INFO_FILE, JOURNAL_FILE, RECORDING_FILE, read_session_info
from affectloop.core.session.feature_table import ParticipantTrials, encode_condition, read_feature_table
from affectloop.decoder import OptodePositions, build_model_header, find_repeated_trial, get_optode_positions

_MIN_PARALLEL_BYTES = 100_000_000  # for less, starting the workers takes longer than the work
_BIDS_RECORDING_PATTERNS = ("sub-*/nirs/*_nirs.snirf", "sub-*/ses-*/nirs/*_nirs.snirf", "nirs/*_nirs.snirf")


@dataclass(frozen=True)
class CohortReadOptions:
    """The options for reading a cohort's inputs.

    Attributes
    ----------
    config
        A lab.toml, whose values override the defaults or a session's stored settings.
    positive, negative
        The names of the events that start trials of each class.
    offline
        Whether to also run the paper's offline pipeline, on the trials that the live pipeline accepted.
    """

    config: Path | None = None
    positive: Sequence[str] = ()
    negative: Sequence[str] = ()
    offline: bool = False


@dataclass
class Cohort:
    """The labelled trials of a group of participants.

    Attributes
    ----------
    live_participants
        Each participant's trials, with the features of the live pipeline.
    offline_participants
        The same trials with the features of the offline pipeline. Empty unless that was requested.
    offline_correlations
        For each recording, the median over its good channels of the correlation between live and offline features.
    notes
        Sentences on assumptions and rejected trials.
    recordings
        The live trials of each input, before those of one participant were merged.
    """

    live_participants: list[ParticipantTrials] = field(default_factory=list)
    offline_participants: list[ParticipantTrials] = field(default_factory=list)
    offline_correlations: list[float] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    recordings: list[ParticipantTrials] = field(default_factory=list)

    @property
    def signal_settings(self) -> SignalSettings | None:
        """The preprocessing of the first input that states it."""
        return next((recording.signal for recording in self.recordings if recording.signal), None)

    @property
    def positions_mm(self) -> OptodePositions:
        """The optode positions of the first input that states them."""
        return next((recording.positions_mm for recording in self.recordings if recording.positions_mm), {})


def read_cohort(input_paths: Iterable[Path], options: CohortReadOptions, cluster: DaskCluster | None = None) -> Cohort:
    """Read the labelled trials of all inputs. Those with the same participant id are merged, in the order given.

    Parameters
    ----------
    input_paths
        Feature tables, recordings, sessions, directories of recordings or sessions, and BIDS trees.
    options
        The settings and labels with which they are read.
    cluster
        The Dask cluster that reads the inputs. With None, this machine does.

    Raises
    ------
    RecordingError
        If a path does not exist, or has no readable recording.
    TableError
        If there is no usable labelled trial, if simulated and real data are mixed, or if a trial occurs twice.
    ModelError
        If the inputs differ in their channels, preprocessing or geometry.
    """
    expanded_paths = itertools.chain.from_iterable(map(_expand_input_path, input_paths))
    paths = list(dict.fromkeys(expanded_paths))
    default_ids = _derive_default_ids(paths)
    if cluster:
        parts = _read_inputs_on_cluster(cluster, paths, default_ids, options)
    else:
        parts = _read_inputs_locally(paths, default_ids, options)
    cohort = _concatenate_cohorts(parts)
    recordings = cohort.live_participants
    if not recordings:
        raise TableError(f"No labelled trial could be used. {' '.join(cohort.notes[:2])}")
    _check_poolable(recordings)
    _check_simulated_separately(recordings)
    _check_no_repeats(recordings)
    startup_settings = {recording.signal.remove_startup_values for recording in recordings if recording.signal}
    if len(startup_settings) > 1:
        cohort.notes.append(
            "Some inputs keep their start-up values, as sessions of an earlier version do. To repair those too, give "
            "a --config with signal.remove_startup_values = true."
        )
    return replace(
        cohort,
        live_participants=_merge_participants(recordings),
        offline_participants=_merge_participants(cohort.offline_participants),
        recordings=recordings,
    )


def _derive_default_ids(paths: list[Path]) -> list[str]:
    """Return the participant id for each input that states none: its name, or its whole path if names collide."""
    participant_ids = [derive_participant_id(path) for path in paths]
    id_counts = Counter(map(normalize_participant_id, participant_ids))
    default_ids = []
    for path, participant_id in zip(paths, participant_ids, strict=True):
        is_unique = id_counts[normalize_participant_id(participant_id)] == 1
        default_ids.append(participant_id if is_unique else str(path))
    return default_ids


def _concatenate_cohorts(parts: Iterable[Cohort]) -> Cohort:
    """Join the cohorts of single inputs in order, without merging participants."""
    cohort = Cohort()
    for part in parts:
        cohort.live_participants += part.live_participants
        cohort.offline_participants += part.offline_participants
        cohort.offline_correlations += part.offline_correlations
        cohort.notes += part.notes
    return cohort


def _expand_input_path(path: Path) -> list[Path]:
    """Return the files and session directories that the argument `path` stands for."""
    if not path.exists():
        raise RecordingError(f"There is no {path}. Check the path.")
    if path.name in (FEATURES_FILE, RECORDING_FILE) and (path.parent / INFO_FILE).is_file():
        return [path.parent]  # its participant, labels and settings are in the session's other files
    if path.is_file() or (path / INFO_FILE).is_file():
        return [path]
    input_paths = _list_bids_recordings(path)
    if not input_paths:
        input_paths = [info_path.parent for info_path in path.glob(f"*/{INFO_FILE}")]
    if not input_paths:
        input_paths = list_recordings(path)
    if not input_paths:
        reject_unsupported_directory(path)
        raise RecordingError(f"{path} holds no sessions, no recordings and no sub-*/nirs/*_nirs.snirf. Check the path.")
    return sorted(input_paths)


def _list_bids_recordings(directory: Path) -> list[Path]:
    """Return the SNIRF files of the BIDS data set, subject or session in `directory`."""
    paths = [path for pattern in _BIDS_RECORDING_PATTERNS for path in directory.glob(pattern)]
    # The NEMO data set also has an imagery task with the same labels. The paper's task is image viewing, "empe".
    viewing_paths = [path for path in paths if "_task-empe_" in path.name]
    return viewing_paths or paths


def _read_inputs_locally(paths: list[Path], default_ids: list[str], options: CohortReadOptions) -> list[Cohort]:
    """Return one cohort per input. Worker processes are used for large inputs and for the offline pipeline."""
    total_bytes = sum(path.stat().st_size for path in paths if find_formats_by_suffix(path))
    is_parallel = total_bytes > _MIN_PARALLEL_BYTES or options.offline
    process_count = min(joblib.cpu_count(), len(paths)) if is_parallel else 1
    arguments = ((path, default_id, options) for path, default_id in zip(paths, default_ids, strict=True))
    return map_in_processes(_read_input, arguments, process_count)


def _read_inputs_on_cluster(
    cluster: DaskCluster, paths: list[Path], default_ids: list[str], options: CohortReadOptions
) -> list[Cohort]:
    """Return one cohort per input. Paths are made absolute, since the workers have their own working directories."""
    paths = [path.absolute() for path in paths]
    required_paths = list(paths)
    if options.config:
        config = options.config.absolute()
        options = replace(options, config=config)
        required_paths.append(config)
    cluster.require_readable_paths(*required_paths)
    arguments = zip(paths, default_ids, itertools.repeat(options))
    return list(cluster.map_tasks(_read_input, arguments))


def _is_feature_table(path: Path) -> bool:
    """Return whether `path` is a table but not a recording. Text files and workbooks can be either."""
    if find_formats_by_suffix(path):
        return not is_recording(path)
    return is_workbook(path)


def _read_input(path: Path, default_id: str, options: CohortReadOptions) -> Cohort:
    """Read one feature table, session or recording. `default_id` applies if it states no participant."""
    if _is_feature_table(path):
        if options.offline:
            raise TableError(f"{path} holds features, and --offline needs recordings or sessions. Leave it out.")
        settings = load_settings(options.config).with_labels(options.positive, options.negative)
        return Cohort(read_feature_table(path, settings.trials))
    if path.is_dir() and options == CohortReadOptions():  # without overrides, the journal already has the features
        info = read_session_info(path)
        epochs = _select_labelled_epochs(read_journal(path / JOURNAL_FILE))
        participant_id = info.participant or default_id
        return _build_single_cohort(path, participant_id, epochs, info.montage, info.settings.signal, info.simulated)
    return _process_recording(path, default_id, options)


def _process_recording(path: Path, default_id: str, options: CohortReadOptions) -> Cohort:
    """Compute the features of a recording or session with the live pipeline, and the offline one if requested."""
    from affectloop.acquisition import Engine  # loads scipy.sparse, which tables and journals do not need

    source = open_replay_source(path, options.config, options.positive, options.negative)
    engine = Engine(source.settings, source.montage)
    events = itertools.chain(*map(engine.process_record, source.recording.records), engine.finish_session())
    epochs = _select_labelled_epochs(events)
    participant_id = source.participant or default_id
    simulated = source.recording.signal_stream.simulated
    cohort = _build_single_cohort(path, participant_id, epochs, source.montage, source.settings.signal, simulated)
    reader_notes = [f"{path.name}: {note}" for note in source.recording.notes]
    cohort.notes = reader_notes + cohort.notes
    if options.offline and cohort.live_participants:
        _add_offline_features(cohort, source, epochs)
    return cohort


def _add_offline_features(cohort: Cohort, source: ReplaySource, epochs: list[Epoch]) -> None:
    """Add the offline features of the accepted `epochs`, and their correlation with the live ones, to `cohort`."""
    from affectloop.acquisition import compute_offline_features  # loads MNE

    montage = source.montage
    onsets_s = [epoch.onset_s or 0.0 for epoch in epochs if epoch.status == "ok"]
    features, is_good_channel = compute_offline_features(source.recording.records, source.settings, montage, onsets_s)
    offline_features = features[..., montage.long_channel_indices]  # shape (trial, window, long channel)
    (live_participant,) = cohort.live_participants
    live_features = live_participant.features.reshape(offline_features.shape)
    flat_features = offline_features.reshape(len(offline_features), -1)
    cohort.offline_participants.append(replace(live_participant, features=flat_features))
    correlations = []
    for channel_index in np.flatnonzero(is_good_channel[montage.long_channel_indices]):
        offline_values = offline_features.T[channel_index].ravel()
        live_values = live_features.T[channel_index].ravel()
        correlations.append(np.corrcoef(offline_values, live_values)[0, 1])
    if correlations:
        cohort.offline_correlations.append(float(np.median(correlations)))


def _select_labelled_epochs(events: Iterable[Event]) -> list[Epoch]:
    """Return the epochs that have a label from their marker or from a self-rating. The latter is set on the epoch."""
    trial_events = [event for event in events if isinstance(event, Epoch | Viewing)]
    rated_labels = {event.trial: event.label for event in trial_events if isinstance(event, Viewing)}
    epochs = [event for event in trial_events if isinstance(event, Epoch)]
    for epoch in epochs:
        epoch.label = epoch.label or rated_labels.get(epoch.trial)
    return [epoch for epoch in epochs if epoch.label]


def _build_single_cohort(
    path: Path,
    participant_id: str,
    epochs: list[Epoch],
    montage: Montage,
    signal_settings: SignalSettings,
    simulated: bool,
) -> Cohort:
    """Build the cohort of one input from the long channels of its accepted `epochs`, with a note on rejected ones."""
    if not epochs:
        return Cohort(notes=[f"{path.name} has none; name its events with --positive and --negative."])
    accepted_epochs = [epoch for epoch in epochs if epoch.status == "ok"]
    accepted_count = len(accepted_epochs)
    reasons = ", ".join(sorted({epoch.reason for epoch in epochs if epoch.reason}))
    rejected_count = len(epochs) - accepted_count
    rejection_note = f"{path.name}: {rejected_count} of {len(epochs)} labelled trials were rejected ({reasons})."
    if not accepted_epochs:
        return Cohort(notes=[rejection_note])
    features = np.reshape([epoch.features for epoch in accepted_epochs], (accepted_count, WINDOW_COUNT, -1))
    long_channel_features = features[..., montage.long_channel_indices]
    conditions = np.array([encode_condition(epoch.label, epoch.arousal) for epoch in accepted_epochs if epoch.label])
    participant = ParticipantTrials(
        participant_id,
        tuple(montage.long_channel_names),
        long_channel_features.reshape(accepted_count, -1),
        conditions,
        signal_settings,
        simulated,
        get_optode_positions(montage),
    )
    return Cohort([participant], notes=[rejection_note] if reasons else [])


def _check_poolable(participants: list[ParticipantTrials]) -> None:
    """Raise ModelError if an input differs from the first that states its preprocessing, or its geometry."""
    first_participant = participants[0]
    signal_reference = next((participant for participant in participants if participant.signal), first_participant)
    geometry_reference = next(
        (participant for participant in participants if participant.positions_mm), first_participant
    )
    for reference in (signal_reference, geometry_reference):
        expected_header = build_model_header(reference.channels, reference.signal, reference.positions_mm)
        for other in participants:
            header = build_model_header(other.channels, other.signal, other.positions_mm)
            difference = header.describe_incompatibility(expected_header)
            if difference:
                raise ModelError(
                    f"{other.id} cannot be pooled with {reference.id}, as {difference}. Give them separately."
                )


def _check_simulated_separately(participants: list[ParticipantTrials]) -> None:
    """Raise TableError if some of `participants` are simulated and others are not."""
    simulated_ids = [participant.id for participant in participants if participant.simulated]
    if 0 < len(simulated_ids) < len(participants):
        raise TableError(f"{simulated_ids[0]} is simulated and others are real. Give them separately.")


def _check_no_repeats(participants: list[ParticipantTrials]) -> None:
    """Raise TableError if two trials have the same features, which would leak test data into training."""
    all_features = np.vstack([participant.features for participant in participants])
    repeated_indices = find_repeated_trial(all_features)
    if not repeated_indices:
        return
    original_index, repeat_index = repeated_indices
    trial_descriptions = [
        f"labelled trial {index + 1} of {participant.id}"
        for participant in participants
        for index in range(len(participant.condition_indices))
    ]
    raise TableError(
        f"The features of {trial_descriptions[repeat_index]} repeat those of {trial_descriptions[original_index]}, "
        "so it would be both learnt from and tested on. Give each recording once, and not also its replay or export."
    )


def _merge_participants(participants: list[ParticipantTrials]) -> list[ParticipantTrials]:
    """Concatenate the trials of entries with the same normalised id. The first entry's other fields are kept."""
    participants_by_id: dict[str, ParticipantTrials] = {}
    for participant in participants:
        normalized_id = normalize_participant_id(participant.id)
        earlier = participants_by_id.get(normalized_id)
        if earlier:
            features = np.vstack([earlier.features, participant.features])
            conditions = np.append(earlier.condition_indices, participant.condition_indices)
            participant = replace(earlier, features=features, condition_indices=conditions)
        participants_by_id[normalized_id] = participant
    return list(participants_by_id.values())
