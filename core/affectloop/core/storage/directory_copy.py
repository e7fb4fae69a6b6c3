"""Write one copy of a session's files to one directory, and detect when that copy is no longer valid."""

import contextlib
import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from affectloop.core.io.atomic_write import write_atomically
from affectloop.core.storage.locations import INFO_FILE, find_renamed_directory, read_session_id

CHUNK_BYTES = 1 << 20
LOCK_FILE = ".lock"


class DirectoryLockedError(OSError):
    """Another process records into the directory."""


def lock_directory(directory: Path) -> contextlib.AbstractContextManager[object]:
    """Acquire the lock that a recording process holds on `directory`, and return a context that releases it.

    The operating system releases the lock if the process dies.

    Raises
    ------
    DirectoryLockedError
        If another process holds the lock.
    """
    from filelock import FileLock, Timeout

    try:
        return FileLock(directory / LOCK_FILE, timeout=0, mode=0o600, thread_local=False).acquire()
    except Timeout as error:
        raise DirectoryLockedError(errno.EBUSY, "Another process records into it") from error


class _SyncedPrefix(NamedTuple):
    """A file's identity, and the number of its leading bytes that are known to be on the device."""

    stat_result: os.stat_result
    size: int


class _OpenFile:
    def __init__(self, path: Path, cleanup: contextlib.ExitStack) -> None:
        path.touch()
        self.handle = cleanup.enter_context(path.open("r+b", buffering=0))
        # Windows blocks a write while the same handle is being synced.
        self.sync_handle = cleanup.enter_context(path.open("r+b", buffering=0))
        self.stat_result = os.fstat(self.handle.fileno())
        self.size = self.handle.seek(0, os.SEEK_END)
        self.is_dirty = True


class DirectoryCopy:
    """Write files into one directory. After an `OSError` from any method, call `close` and then `open_directory`.

    Parameters
    ----------
    directory
        The session directory or a rescue directory.
    session_id
        The session's id. A directory that holds another session is never written.
    use_lock
        Whether to hold the directory's lock while it is open.

    Attributes
    ----------
    directory
        The current path, which follows a rename within the parent directory.
    """

    def __init__(self, directory: Path, session_id: str, use_lock: bool) -> None:
        self.directory = directory
        self._session_id = session_id
        self._use_lock = use_lock
        self._directory_stat: os.stat_result | None = None
        self._files: dict[str, _OpenFile] = {}
        self._synced_prefixes: dict[str, _SyncedPrefix] = {}
        self._cleanup = contextlib.ExitStack()

    def open_directory(self, create: bool) -> None:
        """Prepare the directory for writing. If it is missing and `create` is true, create it, private to its owner.

        Raises
        ------
        OSError
            If the directory is missing, holds another session, or is locked.
        """
        if not self.directory.is_dir():
            self._replace_missing_directory(create)
        if read_session_id(self.directory) not in (None, self._session_id):
            raise FileExistsError(errno.EEXIST, "It now holds another session")
        if not any(self.directory.iterdir()):  # it was recreated, possibly with wider permissions
            self.directory.chmod(0o700)
        if self._use_lock:
            self._cleanup.enter_context(lock_directory(self.directory))
        self._directory_stat = self.directory.stat()

    def find_first_difference(self, name: str, size: int, read_range: Callable[[int, int], bytes]) -> int | None:
        """Compare a file with its expected content.

        Parameters
        ----------
        name
            The file's name.
        size
            The size of the expected content in bytes.
        read_range
            Returns the expected content between a start and a stop offset.

        Returns
        -------
        int or None
            The offset from which the file must be rewritten, or None if it is up to date. It is the start of the first
            chunk that differs, and 0 for session.json, which is only written whole.
        """
        if name == INFO_FILE:
            path = self.directory / name
            is_up_to_date = path.is_file() and path.read_bytes() == read_range(0, size)
            return None if is_up_to_date else 0
        file = self._get_open_file(name)
        offset = 0
        prefix = self._synced_prefixes.get(name)
        if prefix and os.path.samestat(prefix.stat_result, file.stat_result):
            offset = min(prefix.size, file.size, size)
        file.sync_handle.seek(offset)
        while offset < min(size, file.size):
            chunk_stop = min(offset + CHUNK_BYTES, size, file.size)
            expected_chunk = read_range(offset, chunk_stop)
            stored_chunk = file.sync_handle.read(len(expected_chunk))
            if not expected_chunk or stored_chunk != expected_chunk:
                return offset
            offset += len(expected_chunk)
        return None if file.size == size else offset

    def write(self, name: str, offset: int, data: bytes) -> None:
        """Replace the file `name` from `offset` on with `data`. session.json is replaced whole, atomically."""
        if name == INFO_FILE:
            write_durably(self.directory / name, data)
            return
        file = self._get_open_file(name)
        if offset != file.size:
            self._synced_prefixes.pop(name, None)
            file.handle.truncate(offset)
            file.size = file.handle.seek(offset)
        while data:
            written_bytes = file.handle.write(data)
            file.size += written_bytes
            data = data[written_bytes:]
        file.is_dirty = True

    def sync_files(self) -> None:
        """Flush the files to the device. This may run while another thread calls `write`.

        Raises
        ------
        OSError
            If the directory is missing or read-only, a file was deleted or replaced, or the flush fails.
        """
        if not self.directory.is_dir():
            raise _build_missing_error()
        if not os.access(self.directory, os.W_OK):
            raise PermissionError(errno.EACCES, "It is read-only")
        for name, file in list(self._files.items()):
            path = self.directory / name
            if not path.exists() or not os.path.samestat(path.stat(), file.stat_result):
                raise FileNotFoundError(errno.ENOENT, f"Its {name} was deleted or replaced")
            if file.is_dirty:
                file.is_dirty = False
                size = file.size
                os.fsync(file.sync_handle.fileno())
                self._synced_prefixes[name] = _SyncedPrefix(file.stat_result, size)

    def close(self) -> None:
        """Release every handle, so that a failed drive can be unmounted."""
        self._files = {}
        with contextlib.suppress(OSError):
            self._cleanup.close()

    def _get_open_file(self, name: str) -> _OpenFile:
        if name not in self._files:
            self._files[name] = _OpenFile(self.directory / name, self._cleanup)
        return self._files[name]

    def _replace_missing_directory(self, create: bool) -> None:
        """Follow a rename of the directory or, if `create` is true and its drive is present, create it again."""
        if self._directory_stat:
            renamed_directory = find_renamed_directory(self.directory, self._directory_stat)
            if renamed_directory and read_session_id(renamed_directory) == self._session_id:
                self.directory = renamed_directory
                return
            # Files below the mount point of an unplugged drive would be hidden when the drive returns.
            ancestor = next((parent for parent in self.directory.absolute().parents if parent.is_dir()), None)
            if create:
                create = ancestor is not None and ancestor.stat().st_dev == self._directory_stat.st_dev
        if not create:
            raise _build_missing_error()
        self.directory.mkdir(mode=0o700, parents=True)
        self._synced_prefixes.clear()


def write_durably(path: Path, content: bytes) -> None:
    """Replace a file so that, even after a power cut, it has either its old content or `content`."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _build_missing_error() -> OSError:
    return FileNotFoundError(errno.ENOENT, "It was deleted or renamed, or its drive was removed")
