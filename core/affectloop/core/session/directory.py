"""Create, lock and find session directories, and read and write their description, session.json.

The field names of the structs in this module are the keys of session.json, so renaming one changes the format.
"""

import contextlib
import re
import secrets
import sys
import unicodedata
from collections.abc import Iterable
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import msgspec

from affectloop.core.config.settings import Settings
from affectloop.core.errors import SessionError, SettingsError
from affectloop.core.events import InitialModelReference, PlannedTrial
from affectloop.core.montage import Montage
from affectloop.core.storage import locations
from affectloop.core.storage.directory_copy import DirectoryLockedError, lock_directory, write_durably
from affectloop.core.storage.progress import PROGRESS_FILE, read_progress

FORMAT_VERSION = 3  # each version only adds to the one before
OLDEST_RESUMABLE_VERSION = 2
ORIGIN_DIGEST_LENGTH = 16  # hexadecimal digits of a replayed file's SHA-256 that `SessionInfo.origin` keeps
INFO_FILE = locations.INFO_FILE
JOURNAL_FILE = locations.JOURNAL_FILE
RECORDING_FILE = locations.RECORDING_FILE
MODEL_FILE = "model.npz"
TRIALS_FILE = "trials.csv"
FEATURES_FILE = "features.csv"
QUALITY_FILE = "quality.csv"
VIEWINGS_FILE = "viewings.csv"
FIXATIONS_FILE = "fixations.csv"
DATA_FILES = (
    INFO_FILE,
    JOURNAL_FILE,
    RECORDING_FILE,
    MODEL_FILE,
    TRIALS_FILE,
    FEATURES_FILE,
    QUALITY_FILE,
    VIEWINGS_FILE,
    FIXATIONS_FILE,
)

_PARTICIPANT_ID_PATTERN = re.compile(r"\w[\w.-]{0,63}")
_OWNER_ONLY_MODE = 0o700


class RecordingReference(msgspec.Struct, frozen=True):
    """The location of a session's raw data.

    Attributes
    ----------
    path
        The recording in the session directory, or the absolute path of the file that was replayed.
    sha256
        The digest of a replayed file, which must stay unchanged.
    """

    path: str = RECORDING_FILE
    sha256: str | None = None


class LoopStart(msgspec.Struct, frozen=True):
    """A closed loop's initial state. With the settings and the session's events, it determines every recommendation.

    Attributes
    ----------
    slots
        The planned trials.
    library_sha256
        The fingerprint of the image library.
    beliefs_sha256
        The digest of that fingerprint and of the entries of `earlier` as the library resolves them.
    earlier
        The image name and log likelihood ratio of each trial from the participant's earlier sessions.
    excluded
        The library's images that the exclusion list named.
    yoked
        For a sham session, the image of each planned trial in the session that it is yoked to.
    """

    slots: list[PlannedTrial]
    library_sha256: str
    beliefs_sha256: str
    earlier: list[tuple[str, float]]
    excluded: list[str]
    yoked: list[str] = []


class SessionInfo(msgspec.Struct, kw_only=True):
    """The content of session.json, which is written at the start of a session and again at its end.

    Attributes
    ----------
    id
        The start time and a random suffix.
    state
        "interrupted" if the session was closed because its supervisor died. After a crash it stays "running", and
        the counts stay 0.
    started
        The local start time in ISO 8601, with its UTC offset.
    seed, effect
        The simulator's parameters, for a demo.
    replay_of
        For a replay, the absolute path of the recording or session that was replayed.
    origin
        For a replay, what identifies its data: the first session's id, or the start of the replayed file's SHA-256.
    reanalysis
        Whether a replay's settings or other inputs differ from the original session's in a way that affects results.
    unblinded
        Whether a session with `loop.blind` has completed its plan, or its policy was revealed on request.
    samples, channels, markers, trials
        The number of each.
    rate_hz
        The signal's measured sample rate.
    sci
        The mean scalp coupling index by channel name.
    notes
        Sentences for the operator, such as what was assumed about the input.
    model
        The decoder's initial model.
    loop
        The initial state of a closed loop, or None if the session has none.
    versions
        The versions of Python and the main packages, by name.
    """

    format_version: int = FORMAT_VERSION
    id: str
    state: Literal["running", "ended", "interrupted"] = "running"
    started: str
    participant: str | None = None
    simulated: bool = False
    seed: int | None = None
    effect: float | None = None
    replay_of: str | None = None
    origin: str | None = None
    reanalysis: bool = False
    unblinded: bool = False
    samples: int = 0
    channels: int
    rate_hz: float = 0.0
    markers: int = 0
    trials: int = 0
    sci: dict[str, float] = {}
    notes: list[str] = []
    model: InitialModelReference | None = None
    loop: LoopStart | None = None
    recording: RecordingReference = RecordingReference()
    versions: dict[str, str]
    settings: Settings
    montage: Montage

    @property
    def is_live(self) -> bool:
        """Whether the session is neither a replay nor a demo."""
        return self.replay_of is None and self.seed is None

    @property
    def is_blinded(self) -> bool:
        """Whether the closed loop's policy must still be withheld from the operator."""
        return self.settings.loop.blind and not self.unblinded


def create_session_info(settings: Settings, montage: Montage, participant: str | None = None) -> SessionInfo:
    """Describe a session that starts now with `settings` and `montage`, under a new id.

    Raises
    ------
    SettingsError
        If the id `participant` cannot be part of a directory name.
    """
    if participant is not None:
        participant = unicodedata.normalize("NFC", participant)  # macOS enters accents as combining characters
        if not _PARTICIPANT_ID_PATTERN.fullmatch(participant):
            raise SettingsError(
                f'"{participant}" cannot be a participant id, which becomes part of a directory name. '
                'Use up to 64 letters, digits, "-", "_" and ".", such as P01.'
            )
    now = datetime.now().astimezone()
    versions = {name: version(name) for name in ("affectloop", "numpy", "numba", "pylsl", "mne")}
    return SessionInfo(
        id=f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}",
        started=now.isoformat(timespec="seconds"),
        participant=participant,
        channels=len(montage.channels),
        versions={"python": sys.version.split()[0], **versions},
        settings=settings,
        montage=montage,
    )


def parse_bids_subject(path: Path) -> str | None:
    """Return the BIDS subject, such as "sub-01", with which the name of `path` starts, or None."""
    subject_match = re.match(r"sub-[A-Za-z0-9]+", path.resolve().name)
    return subject_match[0] if subject_match else None


def list_session_directories(paths: Iterable[Path]) -> list[Path]:
    """Return each of `paths`, or the sessions directly in it if it has any, resolved and without duplicates."""
    directories = []
    for path in paths:
        child_sessions = sorted(info_path.parent for info_path in path.glob(f"*/{INFO_FILE}"))
        directories += child_sessions or [path]
    return list(dict.fromkeys(directory.resolve() for directory in directories))


def check_directory_unused(directory: Path) -> None:
    """Raise SessionError unless `directory` is absent or is an empty directory."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise SessionError(f"{directory} already exists, and a session is never overwritten. Choose another --out.")


def create_session_directory(directory: Path, info: SessionInfo, model_bytes: bytes) -> None:
    """Create a session's directory, accessible only to its owner, with session.json and the initial model.

    session.json is created exclusively, so that of two sessions that start at the same moment only one succeeds.

    Parameters
    ----------
    directory
        An absent or empty directory.
    info
        The content of session.json.
    model_bytes
        The content of model.npz.

    Raises
    ------
    SessionError
        If the directory is in use or cannot be written.
    """
    check_directory_unused(directory)
    try:
        directory.mkdir(mode=_OWNER_ONLY_MODE, parents=True, exist_ok=True)
        directory.chmod(_OWNER_ONLY_MODE)
        (directory / INFO_FILE).touch(exist_ok=False)
        (directory / MODEL_FILE).write_bytes(model_bytes)
    except OSError as error:
        raise SessionError(
            f"Cannot create the session in {directory}: {error.strerror}. Choose another directory."
        ) from error
    write_session_info(directory, info)


def lock_session_directory(directory: Path) -> contextlib.AbstractContextManager[object]:
    """Lock `directory` against recording by other processes, and return a context manager that releases the lock.

    A directory that is absent or cannot be written needs no lock, and gets none.

    Raises
    ------
    SessionError
        If another process holds the lock.
    """
    try:
        return lock_directory(directory) if directory.is_dir() else contextlib.nullcontext()
    except DirectoryLockedError as error:
        raise build_locked_error(directory) from error
    except OSError:
        return contextlib.nullcontext()


def build_locked_error(directory: Path) -> SessionError:
    """Return the error for a `directory` into which another process is recording."""
    return SessionError(f"{directory} is being recorded right now. Use its console, or stop it first.")


def encode_session_info(info: SessionInfo) -> bytes:
    """Return `info` as the indented JSON of session.json."""
    return msgspec.json.format(msgspec.json.encode(info)) + b"\n"


def write_session_info(directory: Path, info: SessionInfo) -> None:
    """Write `info` durably to session.json in `directory`. Raise SessionError if that fails."""
    try:
        write_durably(directory / INFO_FILE, encode_session_info(info))
    except OSError as error:
        raise SessionError(f"Cannot write {directory / INFO_FILE}: {error.strerror}. Free some space.") from error


class _FormatVersionField(msgspec.Struct):
    format_version: int


def decode_session_info(directory: Path, content: bytes) -> SessionInfo:
    """Parse `content`, a session.json of any released format. `directory` names the session in an error.

    Raises
    ------
    SessionError
        If the content is damaged, or its format is newer than `FORMAT_VERSION`.
    """
    try:
        format_version = msgspec.json.decode(content, type=_FormatVersionField).format_version
        if format_version > FORMAT_VERSION:
            raise SessionError(
                f"{directory} has format {format_version}, newer than this affectloop's {FORMAT_VERSION}. Upgrade it."
            )
        info = msgspec.json.decode(content, type=SessionInfo)
    except msgspec.MsgspecError as error:
        path = directory / INFO_FILE
        raise SessionError(f"{path} is damaged ({error}). Replay the recording beside it instead.") from error
    if format_version < 3:
        info.unblinded = info.settings.loop.blind and info.state == "ended"  # any end published the policy
        info.settings = info.settings.apply_overrides({"signal": {"remove_startup_values": False}})
    return info


def read_session_info(directory: Path, allow_incomplete: bool = False) -> SessionInfo:
    """Read the session.json in `directory`.

    Raises
    ------
    SessionError
        If the file is missing, damaged or too new. Unless `allow_incomplete`, also if a rescue directory has newer data
        of this session.
    """
    try:
        info = decode_session_info(directory, (directory / INFO_FILE).read_bytes())
    except OSError as error:
        raise SessionError(
            f"{directory} is not a session directory: it has no readable {INFO_FILE}. Give a directory that `run`, "
            "`demo` or `replay` wrote."
        ) from error
    if not allow_incomplete:
        _check_complete(directory, info.id)
    return info


def check_resumable(directory: Path, session_id: str) -> None:
    """Raise SessionError if the complete session was saved outside the rescue directories, which a resume merges."""
    complete_directory = read_progress(directory).complete_directory
    if complete_directory and Path(complete_directory) not in locations.list_rescue_directories(session_id):
        _check_complete(directory, session_id)


def _check_complete(directory: Path, session_id: str) -> None:
    """Raise SessionError if a more complete copy of the session was saved in another directory."""
    rescue_directories = (
        str(path)
        for path in locations.list_rescue_directories(session_id)
        if locations.read_session_id(path) == session_id and _is_missing_data(directory, path)
    )
    complete_directory = read_progress(directory).complete_directory or next(rescue_directories, None)
    if complete_directory:
        raise SessionError(
            f"{directory} is incomplete: it could not be written, and the complete session was saved in "
            f"{complete_directory}. Use that, or run `affectloop recover` first. If that copy is lost, delete "
            f"{directory / PROGRESS_FILE} to use the part that is here."
        )


def _is_missing_data(directory: Path, rescue_directory: Path) -> bool:
    """Return whether any data file is smaller in `directory` than in `rescue_directory`."""

    def get_size(path: Path) -> int:
        return path.stat().st_size if path.is_file() else 0

    return any(get_size(directory / name) < get_size(rescue_directory / name) for name in DATA_FILES)
