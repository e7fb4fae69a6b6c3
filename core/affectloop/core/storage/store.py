"""The store through which a running session writes all its files.

The store keeps every file whole in a `Spool`, and keeps copies of the spools up to date:

- in the session directory, synchronously, for as long as that can be written;
- otherwise in a rescue directory, which is a complete session too;
- optionally in another process, through `start_forwarding`.

A copy that fails for any reason is closed, and later compared with the spools and completed. So a full, read-only,
deleted, renamed or unplugged directory is handled in the same way, and no caller of `write` sees an error.
"""

import contextlib
import errno
import functools
import itertools
import logging
import os
import shutil
import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from affectloop.core.storage.directory_copy import CHUNK_BYTES, LOCK_FILE, DirectoryCopy, DirectoryLockedError
from affectloop.core.storage.locations import DESTINATION_FILE, INFO_FILE, RECORDING_FILE, list_rescue_directories
from affectloop.core.storage.progress import PROGRESS_FILE
from affectloop.core.storage.spool import Spool

SYNC_INTERVAL_S = 0.5
_RESCUE_MARGIN_BYTES = 1 << 20
_WRITE_PRIORITIES = {RECORDING_FILE: 0, INFO_FILE: 2}
_DEFAULT_WRITE_PRIORITY = 1

logger = logging.getLogger(__name__)


class FileWrite(msgspec.Struct, tag=True):
    """A change of the file `name`: its content from `offset` on is replaced with `data`."""

    name: str
    offset: int
    data: bytes


class StorageStatus(msgspec.Struct, frozen=True, tag=True):
    """Where a session is stored.

    Attributes
    ----------
    directory
        The session directory, also after a rename.
    error
        Why `directory` cannot be written; None while it holds the complete session.
    rescue_directory
        Where the complete session is instead, if on any disk.
    """

    directory: str
    error: str | None = None
    rescue_directory: str | None = None

    @property
    def complete_directory(self) -> Path | None:
        """The directory that holds the complete session, or None if only memory holds it."""
        directory = self.rescue_directory if self.error else self.directory
        return Path(directory) if directory else None


@dataclass(eq=False)
class _Replica:
    """The state of one copy of the files.

    Attributes
    ----------
    pending_offsets
        The offset from which each file is outdated, by name. It is empty if `is_live`.
    is_live
        Whether the copy is complete and receives each write synchronously.
    """

    pending_offsets: dict[str, int] = field(default_factory=dict)
    is_live: bool = False

    def mark_pending(self, name: str, offset: int) -> None:
        self.pending_offsets[name] = min(offset, self.pending_offsets.get(name, offset))


@dataclass(eq=False, kw_only=True)
class _DiskReplica(_Replica):
    """A replica in a directory. `error` is the cause of its latest failure."""

    copy: DirectoryCopy
    error: str | None = None


class StoredFile:
    """The file `name` of `store`.

    Attributes
    ----------
    write
        Appends bytes.
    read
        Returns the whole content.
    truncate
        Shortens the file to a size in bytes.
    """

    def __init__(self, store: SessionStore, name: str) -> None:
        self.write: Callable[[bytes], None] = functools.partial(store.write, name)
        self.read: Callable[[], bytes] = functools.partial(store.read, name)
        self.truncate: Callable[[int], None] = functools.partial(store.write, name, b"")


class SessionStore:
    """Store files in `directory`. Any thread may write; only the owner's thread calls `save_files` and `close`.

    Parameters
    ----------
    directory
        The session directory.
    session_id
        The session's id, which names its rescue directories.
    files
        The initial content by file name.
    use_lock
        Whether to lock the directories against other processes.

    Attributes
    ----------
    status
        Where the session is stored now.
    status_changes
        Each new status, oldest first, for the owner to pop and report.

    Raises
    ------
    DirectoryLockedError
        If another process holds the lock of `directory`.
    """

    def __init__(self, directory: Path, session_id: str, files: Mapping[str, bytes], use_lock: bool = True) -> None:
        self.status = StorageStatus(str(directory))
        self.status_changes: deque[StorageStatus] = deque()
        self._session_id = session_id
        self._use_lock = use_lock
        self._spools = {name: Spool(content) for name, content in files.items()}
        self._lock = threading.Lock()  # guards the spools and each replica's `pending_offsets` and `is_live`
        self._primary_replica = self._build_replica(directory)
        self._rescue_replicas = [
            self._build_replica(path)
            for path in list_rescue_directories(session_id)
            if not _is_ancestor_or_same(path, directory)
        ]
        self._disk_replicas = [self._primary_replica, *self._rescue_replicas]
        self._forwarded_replica: _Replica | None = None
        self._maintenance_event = threading.Event()
        self._forwarding_event = threading.Event()
        self._is_maintaining = True
        self._is_forwarding = False
        self._forwarding_thread: threading.Thread | None = None
        try:
            self._primary_replica.copy.open_directory(create=False)
        except DirectoryLockedError:
            raise
        except OSError:
            pass  # `_sync_copies` tries again, and reports the cause
        self._sync_copies()
        self._maintenance_thread = threading.Thread(target=self._run_maintenance, name="storage", daemon=True)
        self._maintenance_thread.start()

    @property
    def file_names(self) -> list[str]:
        """The names of the stored files."""
        with self._lock:
            return list(self._spools)

    def get_file(self, name: str) -> StoredFile:
        """Return the file `name`, which is created if it is new."""
        self.write(name, b"")
        return StoredFile(self, name)

    def write(self, name: str, data: bytes, offset: int | None = None) -> None:
        """Append `data` to the file `name`, or replace its content from `offset` on."""
        with self._lock:
            spool = self._spools.get(name)
            if spool is None:
                spool = Spool()
                self._spools[name] = spool
            if offset is None:
                offset = spool.size
            spool.write(offset, data)
            for replica in self._disk_replicas:
                if not replica.is_live:
                    replica.mark_pending(name, offset)
                    continue
                try:
                    replica.copy.write(name, offset, data)
                except OSError as error:
                    self._mark_failed(replica, error)
                    self._maintenance_event.set()
            if self._forwarded_replica:
                self._forwarded_replica.mark_pending(name, offset)
                if not self._primary_replica.is_live:
                    self._forwarding_event.set()

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        """Return the content of the file `name` from offset `start` up to `stop`, or up to its end."""
        with self._lock:
            return self._spools[name].read(start, stop)

    def start_forwarding(
        self, send: Callable[[FileWrite | StorageStatus], None], received_sizes: Mapping[str, int]
    ) -> None:
        """Pass every change to `send` from a thread: in batches, or at once while the directory cannot be written.

        Parameters
        ----------
        send
            Delivers a file change or a new status to the receiver. It may block.
        received_sizes
            How many leading bytes of each file the receiver has already.
        """
        with self._lock:
            pending_offsets = {name: received_sizes.get(name, 0) for name in self._spools}
            self._forwarded_replica = _Replica(pending_offsets)
        self._is_forwarding = True
        self._forwarding_thread = threading.Thread(
            target=self._run_forwarding, args=(self._forwarded_replica, send), name="storage forwarding", daemon=True
        )
        self._forwarding_thread.start()

    def save_files(self, rescue_directory: Path | None = None) -> StorageStatus:
        """Stop the background threads, and try once to complete a copy on disk.

        Parameters
        ----------
        rescue_directory
            A further rescue directory, which is tried before the others.

        Returns
        -------
        StorageStatus
            The resulting status. If it has no `complete_directory`, this method can be called again.
        """
        self._is_maintaining = False
        self._maintenance_event.set()
        self._maintenance_thread.join()
        if rescue_directory:
            self._rescue_replicas.insert(0, self._build_replica(rescue_directory))
            self._disk_replicas = [self._primary_replica, *self._rescue_replicas]
        self._sync_copies(is_final=True)
        self._is_forwarding = False
        self._forwarding_event.set()
        if self._forwarding_thread:
            self._forwarding_thread.join()
        return self.status

    def get_rescue_error(self) -> str | None:
        """Return why the preferred rescue directory could not be written."""
        return self._rescue_replicas[0].error if self._rescue_replicas else None

    def close(self) -> None:
        """Release the files and the spools. Call `save_files` first, and check its result."""
        for replica in self._disk_replicas:
            replica.copy.close()
        for spool in self._spools.values():
            spool.close()

    def _build_replica(self, directory: Path) -> _DiskReplica:
        return _DiskReplica(copy=DirectoryCopy(directory, self._session_id, self._use_lock))

    def _mark_failed(self, replica: _DiskReplica, error: OSError) -> None:
        """Stop the synchronous writes to `replica`. The caller holds `_lock`."""
        replica.is_live = False
        replica.error = error.strerror or str(error)

    def _run_maintenance(self) -> None:
        """Sync the copies periodically, and at once after a failed write. Runs in the "storage" thread."""
        while True:
            self._maintenance_event.wait(SYNC_INTERVAL_S)
            self._maintenance_event.clear()
            if not self._is_maintaining:
                return
            self._sync_copies()

    def _sync_copies(self, is_final: bool = False) -> None:
        """Sync the live copies, and try to get one that is complete, preferably the primary."""
        primary = self._primary_replica
        for replica in self._disk_replicas:
            if replica.is_live:
                self._try_action(replica, replica.copy.sync_files)
        if not primary.is_live:
            # A missing directory is not recreated at once: that would stop the operator from moving it back.
            self._restore_copy(primary, create=is_final)
        if not primary.is_live and not any(rescue.is_live for rescue in self._rescue_replicas):
            is_rescued = False
            for rescue in self._rescue_replicas:
                is_rescued = self._restore_rescue(rescue)
                if is_rescued:
                    break
            if not is_rescued and not is_final:
                self._restore_copy(primary, create=True)
        complete_replica = next((replica for replica in self._disk_replicas if replica.is_live), None)
        if complete_replica:
            self._remove_other_rescues(complete_replica)
        if complete_replica is primary and not is_final:
            with self._lock:
                for spool in self._spools.values():
                    spool.move_to_disk()
        self._update_status(complete_replica)

    def _try_action(self, replica: _DiskReplica, action: Callable[[], None]) -> bool:
        """Run `action` and return whether it succeeded. On an `OSError`, mark `replica` as failed and close it."""
        try:
            action()
        except OSError as error:
            with self._lock:
                self._mark_failed(replica, error)
            replica.copy.close()
            return False
        return True

    def _restore_copy(self, replica: _DiskReplica, create: bool) -> bool:
        return self._try_action(replica, functools.partial(self._update_copy, replica, create))

    def _restore_rescue(self, rescue: _DiskReplica) -> bool:
        def update_rescue_copy() -> None:
            directory = rescue.copy.directory
            if not directory.exists():
                self._check_free_space(directory)
                directory.mkdir(mode=0o700, parents=True)
            session_directory = self._primary_replica.copy.directory.absolute()
            (directory / DESTINATION_FILE).write_bytes(os.fsencode(session_directory))
            self._update_copy(rescue, create=False)

        return self._try_action(rescue, update_rescue_copy)

    def _check_free_space(self, directory: Path) -> None:
        """Raise an `OSError` unless the drive of `directory` has room for the whole session.

        A partial rescue copy would use up the space that is freed for the session directory.
        """
        ancestor = next((parent for parent in directory.parents if parent.exists()), directory)
        with self._lock:
            required_bytes = sum(spool.size for spool in self._spools.values()) + _RESCUE_MARGIN_BYTES
        if shutil.disk_usage(ancestor).free < required_bytes:
            raise OSError(errno.ENOSPC, f"It has less than {required_bytes / 1e6:.1f} MB free")

    def _update_copy(self, replica: _DiskReplica, create: bool) -> None:
        """Reopen `replica`, write what it lacks, and make it live.

        The disk is accessed without `_lock`, so that `write` is not blocked meanwhile.
        """
        copy = replica.copy
        copy.close()
        copy.open_directory(create)
        with self._lock:
            replica.pending_offsets.clear()
            sizes = {name: spool.size for name, spool in self._spools.items()}
        for name, size in sizes.items():
            offset = copy.find_first_difference(name, size, functools.partial(self.read, name))
            if offset is not None:
                with self._lock:
                    replica.mark_pending(name, offset)
        while True:
            with self._lock:
                change = self._pop_pending(replica)
                replica.is_live = change is None
            if change is None:
                break
            copy.write(change.name, change.offset, change.data)
        copy.sync_files()

    def _pop_pending(self, replica: _Replica) -> FileWrite | None:
        """Return the next chunk that `replica` lacks, or None if it is complete. The caller holds `_lock`."""
        name = min(replica.pending_offsets, key=get_write_priority, default=None)
        if name is None:
            return None
        spool = self._spools[name]
        offset = replica.pending_offsets.pop(name)
        stop = spool.size if name == INFO_FILE else offset + CHUNK_BYTES
        if stop < spool.size:
            replica.pending_offsets[name] = stop
        return FileWrite(name, offset, spool.read(offset, stop))

    def _remove_other_rescues(self, complete_replica: _DiskReplica) -> None:
        """Delete the rescue directories that `complete_replica` makes redundant."""
        for rescue in self._rescue_replicas:
            directory = rescue.copy.directory
            exists = os.path.exists(directory)  # noqa: PTH110 (never raises)
            if exists and not _is_ancestor_or_same(directory, complete_replica.copy.directory):
                with self._lock:
                    rescue.is_live = False
                rescue.copy.close()
                remove_rescue_directory(directory, complete_replica.copy.directory, self.file_names)

    def _update_status(self, complete_replica: _DiskReplica | None) -> None:
        """Derive `status` from the replica that is complete, if any, and queue it if it has changed."""
        primary = self._primary_replica
        directory = str(primary.copy.directory)
        if complete_replica is primary:
            if primary.error and not self.status.error and directory == self.status.directory:
                # The directory failed and was restored between two updates. Both changes are reported.
                self.status_changes.append(StorageStatus(directory, primary.error, directory))
            status = StorageStatus(directory)
            has_changed = status != self.status or primary.error is not None
            with self._lock:
                if primary.is_live:
                    primary.error = None
        else:
            rescue_directory = str(complete_replica.copy.directory) if complete_replica else None
            status = StorageStatus(directory, self.status.error or primary.error, rescue_directory)
            has_changed = status != self.status
        if has_changed:
            logger.warning("Storage changed: %s", status)
            self.status = status
            self.status_changes.append(status)
            self._forwarding_event.set()

    def _run_forwarding(self, replica: _Replica, send: Callable[[FileWrite | StorageStatus], None]) -> None:
        """Send the pending changes and the status until `save_files`. Runs in the "storage forwarding" thread."""
        sent_status = None
        while True:
            is_last_pass = not self._is_forwarding
            while True:
                with self._lock:
                    change = self._pop_pending(replica)
                if change is None:
                    break
                send(change)
            if self.status != sent_status:
                sent_status = self.status
                send(sent_status)
            if is_last_pass:
                return
            self._forwarding_event.wait(SYNC_INTERVAL_S)
            self._forwarding_event.clear()


def _is_ancestor_or_same(directory: Path, path: Path) -> bool:
    """Return whether `path` is `directory` or lies in it, however either is spelled."""
    return path.resolve().is_relative_to(directory.resolve())


def get_write_priority(name: str) -> int:
    """Return the sort key of the file `name`, for an order of writing in which a partial copy is consistent.

    Events follow their samples, and session.json, which says that the session has ended, follows both.
    """
    return _WRITE_PRIORITIES.get(name, _DEFAULT_WRITE_PRIORITY)


def copy_logs(source_directory: Path, destination_directory: Path) -> None:
    """Append each log in `source_directory` to that in `destination_directory`, from its first line that is new."""
    with contextlib.suppress(OSError):
        for log_path in source_directory.glob("*.log"):
            with (destination_directory / log_path.name).open("a+b") as file:
                file.seek(0)
                existing_content = file.read()
                lines = log_path.read_bytes().splitlines(keepends=True)
                new_lines = itertools.dropwhile(existing_content.__contains__, lines)
                file.writelines(new_lines)


def remove_rescue_directory(rescue_directory: Path, complete_directory: Path, file_names: Collection[str]) -> None:
    """Delete a rescue directory whose `file_names` are complete in `complete_directory`.

    Its logs, and any files that a user has added to it, are moved there. What cannot be moved is kept.
    """
    with contextlib.suppress(OSError):
        (rescue_directory / INFO_FILE).unlink(missing_ok=True)  # first, so that no process adds to its log
        copy_logs(rescue_directory, complete_directory)
        for path in list(rescue_directory.iterdir()):
            if path.name in (*file_names, DESTINATION_FILE, LOCK_FILE, PROGRESS_FILE) or path.suffix == ".log":
                path.unlink()
            elif not (complete_directory / path.name).exists():
                shutil.move(path, complete_directory)
        rescue_directory.rmdir()
