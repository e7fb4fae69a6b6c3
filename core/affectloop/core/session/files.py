"""Open a session's files for writing, merged from its directory, its rescue directories and a backup."""

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from affectloop.core.errors import SessionError
from affectloop.core.session.directory import DATA_FILES, INFO_FILE, JOURNAL_FILE, RECORDING_FILE, build_locked_error
from affectloop.core.storage.directory_copy import DirectoryLockedError
from affectloop.core.storage.locations import list_rescue_directories
from affectloop.core.storage.merging import are_diverged, merge_copies, read_copies
from affectloop.core.storage.store import SessionStore, StorageStatus


def read_stored_copies(directory: Path, session_id: str) -> list[dict[str, bytes]]:
    """Return the files of the session directory, and then those of each rescue directory."""
    return read_copies([directory, *list_rescue_directories(session_id)], session_id, DATA_FILES)


def open_session_store(
    directory: Path, session_id: str, backup: Mapping[str, bytes] | None = None, use_lock: bool = True
) -> SessionStore:
    """Open a store with the newest content that the session directory, its rescue directories and `backup` have.

    Parameters
    ----------
    directory
        The session directory.
    session_id
        The session's id, which locates its rescue directories.
    backup
        The supervisor's copy of the files by name, after acquisition has died.
    use_lock
        Whether to lock the directories against other processes.

    Returns
    -------
    SessionStore
        The open store, which the caller must save and close.

    Raises
    ------
    SessionError
        If a file cannot be read, the copies have diverged, or another process holds the lock.
    """
    copies = read_stored_copies(directory, session_id)
    if not backup:  # a backup takes precedence over the other copies, because subscribers have received its events
        check_not_diverged(directory, copies)
    files = merge_copies([*copies, backup or {}])
    if INFO_FILE not in files:
        raise SessionError(f"Cannot read {directory / INFO_FILE}. Restore the directory or its drive.")
    _check_readable(directory, files)
    try:
        store = SessionStore(directory, session_id, files, use_lock)
    except DirectoryLockedError as error:
        raise build_locked_error(directory) from error
    primary_copy = copies[0]
    was_incomplete = any(files.get(name) != primary_copy.get(name) for name in (JOURNAL_FILE, RECORDING_FILE))
    if was_incomplete and not store.status_changes:  # the operator is told that the directory is complete again
        store.status_changes.append(StorageStatus(str(directory)))
    return store


def check_not_diverged(directory: Path, copies: Sequence[Mapping[str, bytes]]) -> None:
    """Raise a `SessionError` if merging `copies` into `directory` would overwrite events that only one copy has."""
    if any(are_diverged(first, second) for first, second in itertools.combinations(copies, 2)):
        raise SessionError(
            f"{directory} and its rescue directory each have events that the other lacks, as one was resumed without "
            "the other. Keep both, with `affectloop recover RESCUE_DIRECTORY --out NEW_DIRECTORY`."
        )


def _check_readable(directory: Path, files: Mapping[str, bytes]) -> None:
    """Raise if a file exists but no copy of it could be read, so that the store does not overwrite it."""
    for name in DATA_FILES:
        if name not in files and os.path.exists(directory / name):  # noqa: PTH110 (never raises)
            raise SessionError(f"Cannot read {directory / name}. Check its permissions and its drive.")
