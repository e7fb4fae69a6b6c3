"""A fixed-size progress record in the session directory, which can be overwritten even on a full disk.

It shows how much was lost if every process dies while the data are only in memory, and where the complete session is
if the directory has only a part of it.
"""

import contextlib
import os
from pathlib import Path

import msgspec

PROGRESS_FILE = ".progress"
_RECORD_SIZE_BYTES = 4096


class SessionProgress(msgspec.Struct, frozen=True):
    """How far a session had advanced when the record was written.

    Attributes
    ----------
    seq
        The sequence number of the last event.
    last_trial
        The highest trial number.
    time_s
        The session time of the last sample.
    complete_directory
        Another directory that holds the complete session, if any.
    """

    seq: int = 0
    last_trial: int = 0
    time_s: float = 0.0
    complete_directory: str | None = None


def write_progress(directory: Path, progress: SessionProgress) -> None:
    """Overwrite the record in `directory`, which needs no new space after the first call. Ignore any failure."""
    path = directory / PROGRESS_FILE
    with contextlib.suppress(OSError):
        path.touch()
        with path.open("r+b", buffering=0) as file:
            file.write(msgspec.json.encode(progress).ljust(_RECORD_SIZE_BYTES))
            os.fsync(file.fileno())


def read_progress(directory: Path) -> SessionProgress:
    """Return the record in `directory`, or the default values if it is missing or unreadable."""
    try:
        return msgspec.json.decode((directory / PROGRESS_FILE).read_bytes(), type=SessionProgress)
    except OSError, msgspec.MsgspecError:
        return SessionProgress()


def record_complete_directory(directory: Path, complete_directory: str | None) -> None:
    """Record where the complete session is, or with None that it is in no other directory."""
    progress = msgspec.structs.replace(read_progress(directory), complete_directory=complete_directory)
    write_progress(directory, progress)


def finish_progress(directory: Path, complete_directory: Path | None) -> None:
    """Remove an ended session's record if `directory` is complete, and otherwise record `complete_directory` in it."""
    if complete_directory == directory:
        with contextlib.suppress(OSError):
            (directory / PROGRESS_FILE).unlink()
    elif complete_directory:
        record_complete_directory(directory, str(complete_directory))
