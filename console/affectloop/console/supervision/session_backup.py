"""The supervisor's copy of a session's files, which outlives an acquisition process."""

import threading
from collections import defaultdict
from pathlib import Path

from affectloop.console.supervision.channel import SessionPlanned, WorkerMessage
from affectloop.core.session.directory import INFO_FILE
from affectloop.core.storage.spool import Spool
from affectloop.core.storage.store import FileWrite, StorageStatus


class SessionBackup:
    """Collect the file contents and the status that the acquisition process sends to the supervisor.

    The files have no lock, so read them only while no acquisition process is running.

    Parameters
    ----------
    directory
        The session directory.

    Attributes
    ----------
    plan
        The session's description and initial model; None until acquisition has selected them.
    planned_event
        Is set when `plan` has arrived.
    storage_status
        The latest status that acquisition has reported.
    """

    def __init__(self, directory: str) -> None:
        self.plan: SessionPlanned | None = None
        self.planned_event = threading.Event()
        self.storage_status = StorageStatus(directory)
        self._spools: defaultdict[str, Spool] = defaultdict(Spool)

    @property
    def directory(self) -> Path:
        """The session directory, also after a rename."""
        return Path(self.storage_status.directory)

    @property
    def file_names(self) -> list[str]:
        """The names of the files that have been received."""
        return list(self._spools)

    @property
    def has_session(self) -> bool:
        """Whether session.json has been received, so that the session can be restored from this backup."""
        return INFO_FILE in self._spools

    def handle_message(self, message: WorkerMessage) -> None:
        """Apply a `message` from acquisition. The reader thread of its `WorkerProcess` calls this."""
        if isinstance(message, FileWrite):
            spool = self._spools[message.name]
            spool.write(message.offset, message.data)
            # After a storage error, the temporary file could use up the space that is freed for the session.
            if not self.storage_status.error:
                spool.move_to_disk()
        elif isinstance(message, StorageStatus):
            self.storage_status = message
        elif isinstance(message, SessionPlanned):
            self.plan = message
            self.planned_event.set()

    def read_files(self) -> dict[str, bytes]:
        """Return the content of every file by name."""
        return {name: spool.read() for name, spool in self._spools.items()}

    def close(self) -> None:
        """Delete the temporary files."""
        for spool in self._spools.values():
            spool.close()
