"""`affectloop export`: write sessions as a BIDS data set, with pseudonyms in place of participant ids."""

import itertools
import secrets
import shutil
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from affectloop.acquisition import Engine, UniformRun, build_timestamp_datasets, build_uniform_runs, write_measurement
from affectloop.console.export import events, sidecars
from affectloop.console.export.source_events import IMAGE_TASK, UNKNOWN_TASK, SourceEvents, find_source_events
from affectloop.console.loaders.replay_source import ReplaySource, open_replay_source
from affectloop.console.loaders.stored_sessions import StoredSession, TrialRecord, build_trial_records, select_sessions
from affectloop.core.errors import RecordingError, SessionError
from affectloop.core.events import Event, Session, Valence

ANONYMISED_DATE = datetime(1920, 1, 1, tzinfo=UTC)  # BIDS reserves the years up to 1925 for anonymised dates

_OWNER_ONLY_MODE = 0o700
_MAX_LISTED_EVENT_NAMES = 12


class ExportResult(NamedTuple):
    """The outcome of an export.

    Attributes
    ----------
    sessions_by_pseudonym
        The session behind each name in the data set, such as "sub-01_ses-02". The data set does not contain this key.
    notes
        Sentences for the operator on what was left out or needs checking.
    """

    sessions_by_pseudonym: dict[str, StoredSession]
    notes: list[str]


def export_sessions(paths: Sequence[Path], output_directory: Path) -> ExportResult:
    """Write sessions as a BIDS data set that only its owner can access. A failed export leaves the directory empty.

    Parameters
    ----------
    paths
        Session directories, or directories that contain them.
    output_directory
        An absent or empty directory.

    Raises
    ------
    SessionError
        If a session is unreadable, or `output_directory` is in use or cannot be written.
    RecordingError
        If a session's recording is unreadable or has no signal.
    """
    sessions, notes = select_sessions(paths)
    sessions_by_pseudonym = _assign_pseudonyms(sessions)
    try:
        _create_output_directory(output_directory)
        try:
            notes += _write_dataset(output_directory, sessions_by_pseudonym, sessions[0].info.simulated)
        except BaseException:
            _clear_directory(output_directory)
            raise
    except OSError as error:
        raise SessionError(f"Cannot write to {output_directory}: {error.strerror}. Choose another --out.") from error
    return ExportResult(sessions_by_pseudonym, notes)


def describe_export(result: ExportResult, output_directory: Path) -> str:
    """Return the terminal output for `result`: its notes, a summary, and the key from pseudonyms to sessions."""
    sessions = result.sessions_by_pseudonym.values()
    simulated_label = " SIMULATED" if any(session.info.simulated for session in sessions) else ""
    noun = "sessions" if len(sessions) > 1 else "session"
    summary = f"Wrote {len(sessions)}{simulated_label} {noun} to {output_directory}."
    key_lines = [
        f"{pseudonym}\t{session.info.participant or '-'}\t{session.directory}"
        for pseudonym, session in result.sessions_by_pseudonym.items()
    ]
    return "\n".join([*result.notes, summary, "This key is stored nowhere. If you keep it, keep it apart:", *key_lines])


def _assign_pseudonyms(sessions: list[StoredSession]) -> dict[str, StoredSession]:
    """Assign random numbers to the participants, since the order of their ids or sessions could identify them.

    Pseudonyms have a session number only if some participant has several sessions.
    """
    participant_keys = list({session.participant_key for session in sessions})
    secrets.SystemRandom().shuffle(participant_keys)
    digit_count = max(2, len(str(len(participant_keys))))
    has_repeated_participant = len(sessions) > len(participant_keys)
    sessions_by_pseudonym = {}
    for subject_number, participant_key in enumerate(participant_keys, 1):
        subject = f"sub-{subject_number:0{digit_count}}"
        participant_sessions = [session for session in sessions if session.participant_key == participant_key]
        for session_number, session in enumerate(participant_sessions, 1):
            pseudonym = f"{subject}_ses-{session_number:02}" if has_repeated_participant else subject
            sessions_by_pseudonym[pseudonym] = session
    return sessions_by_pseudonym


def _get_subject(pseudonym: str) -> str:
    return pseudonym.split("_")[0]


def _create_output_directory(output_directory: Path) -> None:
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise SessionError(
            f"{output_directory} already exists, and an export overwrites nothing. Choose another --out."
        )
    output_directory.mkdir(mode=_OWNER_ONLY_MODE, parents=True, exist_ok=True)
    output_directory.chmod(_OWNER_ONLY_MODE)
    (output_directory / sidecars.DESCRIPTION_FILE).touch(
        exist_ok=False
    )  # fails in the second of two concurrent exports


def _write_dataset(
    output_directory: Path, sessions_by_pseudonym: dict[str, StoredSession], simulated: bool
) -> list[str]:
    """Write every session and the data set's own files, and return the sessions' notes."""
    tasks = set()
    notes = []
    for pseudonym, session in sessions_by_pseudonym.items():
        task, session_notes = _write_session(output_directory, pseudonym, session)
        tasks.add(task)
        notes += [f"{session.directory.name}: {note}" for note in session_notes]
    subjects = sorted(set(map(_get_subject, sessions_by_pseudonym)))
    sidecars.write_dataset_sidecars(output_directory, subjects, tasks, simulated)
    return notes


def _write_session(output_directory: Path, pseudonym: str, session: StoredSession) -> tuple[str, list[str]]:
    """Write a session's runs and sidecars under `pseudonym`, and return its BIDS task label and the notes."""
    source = open_replay_source(session.directory)
    runs = list(build_uniform_runs(source.recording.records, source.montage, source.settings.source))
    if not runs:
        raise RecordingError(f"{session.directory} recorded no signal. Export the other sessions without it.")
    trials = build_trial_records(_load_session_events(session, source))
    trials_by_run = events.group_trials_by_run(trials, runs)
    source_events = find_source_events(session.info, source)
    rows_by_run = _build_rows_by_run(runs, trials_by_run, source_events)
    task = _select_task(session, trials, source_events)

    directory = output_directory.joinpath(*pseudonym.split("_"), "nirs")
    for run_number, (run, rows) in enumerate(zip(runs, rows_by_run, strict=True), 1):
        run_entity = f"_run-{run_number:02}" if len(runs) > 1 else ""
        stem = f"{pseudonym}_task-{task}{run_entity}"
        _write_run_snirf(directory / f"{stem}_nirs.snirf", run, rows, _get_subject(pseudonym), session.info.simulated)
        sidecars.write_run_sidecars(directory, stem, task, run, rows, session)
    sidecars.write_optode_sidecars(directory, pseudonym, source.montage)
    settings_path = sidecars.write_replay_settings(
        output_directory, pseudonym, source.settings, source.montage, runs[0]
    )

    notes = list(source.recording.notes)
    omitted_count = len(trials) - sum(map(len, trials_by_run))
    if omitted_count:
        notes.append(f"{omitted_count} of {len(trials)} trials are left out, as their times do not fit the signal's.")
    if len(runs) > 1:
        notes.append(f"It has {len(runs)} runs, as its clock or source changed. Only the first replays exactly.")
    if settings_path:
        notes.append(f"For the same features, replay it with --config {settings_path}.")
    if source_events:
        notes += _describe_source_events(source_events)
    return task, notes


def _build_rows_by_run(
    runs: list[UniformRun], trials_by_run: list[list[TrialRecord]], source_events: SourceEvents | None
) -> list[list[events.EventRow]]:
    """Return each run's events table. That of a replayed file also has the events that started no trial."""
    if source_events is None:
        return [events.build_event_rows(trials, run, None) for run, trials in zip(runs, trials_by_run, strict=True)]
    annotations_by_run = events.group_annotations_by_run(source_events.annotations or [], runs)
    return [
        events.build_event_rows(trials, run, annotations)
        for run, trials, annotations in zip(runs, trials_by_run, annotations_by_run, strict=True)
    ]


def _select_task(session: StoredSession, trials: list[TrialRecord], source_events: SourceEvents | None) -> str:
    """Return the BIDS task label: that of the replayed file, unless it has none and the trials showed images."""
    if source_events is None:
        return IMAGE_TASK
    has_images = session.info.simulated or any(trial.image for trial in trials)
    if source_events.task == UNKNOWN_TASK and has_images:
        return IMAGE_TASK
    return source_events.task


def _write_run_snirf(path: Path, run: UniformRun, rows: list[events.EventRow], subject: str, simulated: bool) -> None:
    stimuli = events.convert_to_stimuli(rows)
    timestamp_datasets = build_timestamp_datasets(run.measurement.times_s, run.timestamps_s, run.nominal_hz)
    write_measurement(path, run.measurement, stimuli, subject, ANONYMISED_DATE, simulated, timestamp_datasets)


def _describe_source_events(source_events: SourceEvents) -> list[str]:
    if source_events.annotations is None:
        return ["The file that it replayed is missing or has changed, so only its trials' event names are exported."]
    event_names = sorted({annotation.name for annotation in source_events.annotations})
    if not event_names:
        return []
    names_text = ", ".join(repr(event_name) for event_name in event_names[:_MAX_LISTED_EVENT_NAMES])
    return [
        f"Its {len(event_names)} event names are exported, among them {names_text}. "
        "Check that none identifies a person."
    ]


def _load_session_events(session: StoredSession, source: ReplaySource) -> Iterable[Event]:
    """Return the session's events, with trials that match its recording.

    After a crash the journal may end before or after the recording. The trials are then computed from the recording
    again, and only the decoder's outcomes come from the journal.
    """
    journal_events = session.read_events()
    was_resumed = any(isinstance(event, Session) and event.state == "resumed" for event in journal_events)
    if session.info.state == "ended" and not was_resumed:
        return journal_events
    engine = Engine(source.settings, source.montage)
    outcomes = (event for event in journal_events if isinstance(event, Valence))
    return itertools.chain(*map(engine.process_record, source.recording.records), engine.finish_session(), outcomes)


def _clear_directory(directory: Path) -> None:
    for path in directory.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
