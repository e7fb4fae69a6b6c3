"""Locate the directories that hold a session's files: its own, also after a rename, and its rescue directories."""

import contextlib
import os
import sys
from pathlib import Path

import msgspec
from platformdirs import user_data_path

INFO_FILE = "session.json"
JOURNAL_FILE = "events.jsonl"
RECORDING_FILE = "session.xdf"
DESTINATION_FILE = "destination.txt"  # in a rescue directory: the path of the session directory that it replaces


class _SessionIdHeader(msgspec.Struct):
    id: str


def read_session_id(directory: Path) -> str | None:
    """Return the id in the directory's session.json, or None if that file is missing or unreadable."""
    try:
        return msgspec.json.decode((directory / INFO_FILE).read_bytes(), type=_SessionIdHeader).id
    except OSError, msgspec.MsgspecError:
        return None


def get_rescue_directory(parent_directory: Path, session_id: str) -> Path:
    """Return the path that the rescue directory of `session_id` has within `parent_directory`."""
    return parent_directory / f"affectloop-rescue-{Path(session_id).name}"


def list_rescue_directories(session_id: str) -> list[Path]:
    """Return where a session is saved while its own directory cannot be written, in order of preference.

    The temporary directory is last, because a restart may empty it.
    """
    # Not `tempfile.gettempdir`, whose result changes when a disk is full: every process must get the same list.
    temporary_directory = Path(os.environ.get("TMPDIR") or os.environ.get("TEMP") or "/tmp").absolute()
    parent_directories = [user_data_path("affectloop", appauthor=False), temporary_directory]
    directories = [get_rescue_directory(parent, session_id) for parent in parent_directories]
    return [directory for directory in directories if not _is_owned_by_other_user(directory)]


def find_session_directory(parent_directory: Path, session_id: str) -> Path | None:
    """Return the directory that `affectloop run` created for `session_id` in `parent_directory`, or None."""
    directories = (path for path in parent_directory.glob("*") if path.name.endswith(session_id))
    return next((path for path in directories if read_session_id(path) == session_id), None)


def find_renamed_directory(directory: Path, directory_stat: os.stat_result) -> Path | None:
    """Return the sibling of `directory` that is the same file system object as in `directory_stat`, or None."""
    with contextlib.suppress(OSError):
        for sibling in directory.parent.iterdir():
            if os.path.samestat(sibling.lstat(), directory_stat):
                return sibling
    return None


def _is_owned_by_other_user(path: Path) -> bool:
    if sys.platform == "win32":  # its temporary directory is private
        return False
    try:
        return path.lstat().st_uid != os.getuid()
    except OSError:
        return False
