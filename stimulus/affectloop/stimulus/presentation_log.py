"""The presenter's local log of scenes, markers and tracker messages, with one JSON object per line."""

import contextlib
import errno
from collections.abc import Callable
from pathlib import Path

import msgspec

from affectloop.core.errors import SessionError
from affectloop.core.storage.saving import describe_status, wait_until_saved
from affectloop.core.storage.store import SessionStore

FORMAT_VERSION = 1
LOG_FILE_NAME = "presentation.jsonl"
_DISK_ERROR_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS)


class PresentationLog:
    """Write presentation.jsonl. The keywords that callers pass are the file's keys, so they must not be renamed.

    Parameters
    ----------
    directory
        The log's directory, which must not exist yet.
    report
        Receives the messages for the operator about write errors.
    **header_fields
        The first entry, in addition to `format_version`.

    Raises
    ------
    SessionError
        If `directory` cannot be created, for another reason than a full, read-only or failing disk.
    """

    def __init__(self, directory: Path, report: Callable[[str], None] = print, **header_fields: object) -> None:
        self.directory = directory
        self._report = report
        try:
            directory.mkdir(mode=0o700, parents=True)
        except OSError as error:
            if error.errno not in _DISK_ERROR_CODES:  # after a disk error, the store uses its rescue directory
                message = f"Cannot create {directory}: {error.strerror}. Set session.folder in lab.toml."
                raise SessionError(message) from error
        self._store = SessionStore(directory, directory.name, {}, use_lock=False)
        self.write_entry(format_version=FORMAT_VERSION, **header_fields)

    def write_entry(self, **entry: object) -> None:
        """Append `entry` as one line, and report any change in the disk's status."""
        self._store.write(LOG_FILE_NAME, msgspec.json.encode(entry) + b"\n")
        while self._store.status_changes:
            status = self._store.status_changes.popleft()
            self._report(describe_status(status, str(self.directory)))

    def close(self) -> None:
        """Wait until the log is saved, and close it.

        Raises
        ------
        SessionError
            If the log could be saved only in a rescue directory.
        """
        with contextlib.closing(self._store):
            status = wait_until_saved(
                self._store, self.directory.name, lambda: f"the end of {LOG_FILE_NAME}", self._report
            )
        if status.error:
            raise SessionError(
                f"Cannot write to {self.directory}: {status.error}. The complete {LOG_FILE_NAME} is in "
                f"{status.rescue_directory}. Move it back when there is free space."
            )
