"""Open a recording or a session for processing, with its settings and montage. Replay, evaluate and export use it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from affectloop.acquisition import (
    Recording,
    collect_samples,
    describe_montage_mismatch,
    find_events_table,
    find_own_events_table,
    has_recording_suffix,
    map_columns,
    read_recording,
    reject_unsupported_directory,
    select_montage,
)
from affectloop.console.loaders.trial_labels import apply_trial_labels
from affectloop.core.config.settings import MontageSettings, Settings, load_settings
from affectloop.core.errors import RecordingError
from affectloop.core.montage import Montage
from affectloop.core.session.directory import INFO_FILE, SessionInfo, parse_bids_subject, read_session_info

_RESULT_SECTIONS = ("source", "montage", "signal", "trials", "decoder")  # the settings that affect results


@dataclass(frozen=True)
class ReplaySource:
    """A recording with the settings and montage with which to process it.

    Attributes
    ----------
    path
        The recording's file, also if a session directory was opened.
    original_session
        The session that it belongs to, or None if a file was opened.
    """

    path: Path
    recording: Recording
    settings: Settings
    montage: Montage
    original_session: SessionInfo | None

    @property
    def participant(self) -> str | None:
        """The original session's participant, or the BIDS subject in a file's name, or None."""
        return self.original_session.participant if self.original_session else parse_bids_subject(self.path)

    @property
    def is_reanalysis(self) -> bool:
        """Whether a setting that affects the results differs from the original session's."""
        if self.original_session is None:
            return False
        original_settings = self.original_session.settings
        return any(
            getattr(self.settings, section) != getattr(original_settings, section) for section in _RESULT_SECTIONS
        )


def open_replay_source(
    path: Path, config: Path | None = None, positive: Sequence[str] = (), negative: Sequence[str] = ()
) -> ReplaySource:
    """Read a recording or a session's recording, and determine its settings and montage.

    Parameters
    ----------
    path
        A recording file or a session directory.
    config
        A lab.toml. Its values override the defaults, or a session's stored settings.
    positive, negative
        The names of the events that start trials of each class. They override the settings.

    Raises
    ------
    RecordingError
        If the recording is unreadable, or has changed since the session replayed it.
    SessionError
        If a directory is not a readable session.
    SettingsError
        If `config` is invalid, or a label never occurs.
    """
    original_session = None
    if path.is_dir():
        if not (path / INFO_FILE).exists():
            _reject_recording_directory(path)
        original_session = read_session_info(path)
        settings = _load_replay_settings(config, original_session.settings)
        path = _locate_recording(path, original_session)
    else:
        settings = load_settings(config)
    trial_settings = settings.with_labels(positive, negative).trials
    recording = read_recording(path, settings.source, trial_settings, strict=original_session is None)
    montage = _find_montage(recording, settings, original_session)
    keeps_labels = original_session is not None and settings.trials == original_session.settings.trials
    settings = apply_trial_labels(path, recording, settings, positive, negative, is_session=keeps_labels)
    return ReplaySource(path, recording, settings, montage, original_session)


def _load_replay_settings(config: Path | None, stored_settings: Settings) -> Settings:
    """Apply `config` to a session's settings. Its bus and LSL settings are reset, as they describe its network."""
    defaults = Settings()
    base_settings = replace(stored_settings, bus=defaults.bus, lsl=defaults.lsl)
    settings = load_settings(config, base_settings)
    return _resolve_montage_override(settings, stored_settings.montage)


def _locate_recording(directory: Path, info: SessionInfo) -> Path:
    """Return the path of a session's recording. Raise RecordingError if it no longer has the stored digest."""
    path = directory / info.recording.path
    expected_digest = info.recording.sha256
    if expected_digest and path.is_file() and not _has_digest(path, expected_digest):
        raise RecordingError(f"{path} has changed since that session was made from it. Replay the file itself.")
    return path


def _reject_recording_directory(directory: Path) -> None:
    """Raise RecordingError if `directory`, which is not a session, holds recordings or is a device's own format."""
    for path in sorted(directory.glob("*")):
        if has_recording_suffix(path):
            raise RecordingError(f"{directory} is not a session directory. Give one recording in it, such as {path}.")
    reject_unsupported_directory(directory)


def _resolve_montage_override(settings: Settings, stored_settings: MontageSettings) -> Settings:
    """Let a new `montage.template` replace a session's `montage.file`, and vice versa. TOML cannot unset a key."""
    montage_settings = settings.montage
    if stored_settings.file and montage_settings.template and montage_settings.file == stored_settings.file:
        montage_settings = replace(montage_settings, file=None)
    elif stored_settings.template and montage_settings.file and montage_settings.template == stored_settings.template:
        montage_settings = replace(montage_settings, template=None)
    return replace(settings, montage=montage_settings)


def _find_montage(recording: Recording, settings: Settings, original_session: SessionInfo | None) -> Montage:
    """Return the original session's montage if its settings are unchanged, else select one. Adds to the notes."""
    stream = recording.signal_stream
    values = collect_samples(recording.records, stream)
    if original_session and settings.montage == original_session.settings.montage:
        map_columns(stream, original_session.montage, settings.source)  # raises if the columns do not fit
        mismatch = describe_montage_mismatch(settings, original_session.montage, stream, values)
        if mismatch:
            recording.notes.append(mismatch)
        return original_session.montage
    montage, notes = select_montage(settings, stream, values, recording.layout)
    recording.notes.extend(notes)
    return montage


def compute_recording_digest(path: Path, with_inherited_events: bool = True) -> str:
    """Return the hexadecimal SHA-256 of the recording at `path` and its BIDS events table.

    A table that the recording inherits is included only if `with_inherited_events`.
    """
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256")
    events_path = find_events_table(path) if with_inherited_events else find_own_events_table(path)
    if events_path:
        sha256.update(events_path.read_bytes())
    return sha256.hexdigest()


def _has_digest(path: Path, expected_digest: str) -> bool:
    """Return whether `path` has `expected_digest`, also as formats 1 and 2 store it, without an inherited table."""
    return (
        compute_recording_digest(path) == expected_digest
        or compute_recording_digest(path, with_inherited_events=False) == expected_digest
    )
