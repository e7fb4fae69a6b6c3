"""`affectloop recover`: move a session from its rescue directories back to its own directory."""

import contextlib
import os
from pathlib import Path

from affectloop.core.errors import SessionError
from affectloop.core.session.directory import DATA_FILES, lock_session_directory, read_session_info
from affectloop.core.session.files import check_not_diverged
from affectloop.core.storage.directory_copy import DirectoryCopy
from affectloop.core.storage.locations import DESTINATION_FILE, list_rescue_directories, read_session_id
from affectloop.core.storage.merging import are_diverged, merge_copies, read_copies
from affectloop.core.storage.progress import read_progress, record_complete_directory
from affectloop.core.storage.store import copy_logs, get_write_priority, remove_rescue_directory


def recover_session(directory: Path, output_directory: Path | None = None) -> Path:
    """Complete a session directory from its rescue directories, and delete those once it is on disk.

    Parameters
    ----------
    directory
        The session directory or a rescue directory.
    output_directory
        A new directory to write the session to, instead of its original directory.

    Returns
    -------
    Path
        The complete session directory.

    Raises
    ------
    SessionError
        If there is no rescue directory, a file cannot be read, the copies have diverged, or the destination is in use
        or cannot be written.
    """
    session_id = read_session_info(directory, allow_incomplete=True).id
    original_directory, rescue_directories = _find_directories(directory.resolve(), session_id)
    destination_directory = (output_directory or original_directory).resolve()
    is_original = destination_directory == original_directory
    _check_destination(destination_directory, session_id, rescue_directories, is_original)
    with contextlib.ExitStack() as lock_stack:
        for path in (destination_directory, *rescue_directories):
            lock_stack.enter_context(lock_session_directory(path))
        _check_readable(rescue_directories)
        copies = read_copies([original_directory, *rescue_directories], session_id, DATA_FILES)
        original_copy, *rescue_copies = copies
        # An original that was resumed without its rescue directory remains a separate session.
        keeps_original = not is_original and any(are_diverged(original_copy, copy) for copy in rescue_copies)
        if keeps_original:
            copies = rescue_copies
        check_not_diverged(original_directory, copies)
        files = merge_copies(copies)
        try:
            _write_files(destination_directory, session_id, files, create_parents=not is_original)
        except OSError as error:
            raise SessionError(
                f"Cannot write to {destination_directory}: {error.strerror}. The session is still in "
                f"{rescue_directories[-1]}. Free some space or restore the drive, or give another directory with --out."
            ) from error
    if read_session_id(original_directory) == session_id:
        if not is_original:
            copy_logs(original_directory, destination_directory)
        is_original_complete = is_original or keeps_original
        record_complete_directory(original_directory, None if is_original_complete else str(destination_directory))
    for path in rescue_directories:
        remove_rescue_directory(path, destination_directory, DATA_FILES)
    return destination_directory


def _find_directories(directory: Path, session_id: str) -> tuple[Path, list[Path]]:
    """Return the session directory and its rescue directories, given either one."""
    original_directory = directory
    candidate_directories = list_rescue_directories(session_id)
    complete_directory = read_progress(directory).complete_directory
    destination_file = directory / DESTINATION_FILE
    if destination_file.is_file():
        original_path_text = os.fsdecode(destination_file.read_bytes())
        original_directory = Path(original_path_text).resolve()
        candidate_directories.append(directory)
    elif complete_directory and read_session_id(Path(complete_directory)) == session_id:
        candidate_directories.append(Path(complete_directory))
    rescue_directories = [path.resolve() for path in candidate_directories if (path / DESTINATION_FILE).is_file()]
    if not rescue_directories:
        raise SessionError(
            f"No rescue directory of {directory} was found. If you chose one as the session ended, give its path."
        )
    return original_directory, list(dict.fromkeys(rescue_directories))


def _check_destination(
    destination_directory: Path, session_id: str, rescue_directories: list[Path], is_original: bool
) -> None:
    """Raise a `SessionError` if the destination is inside a rescue directory, or holds other files."""
    if any(destination_directory.is_relative_to(path) for path in rescue_directories):
        raise SessionError(
            f"{destination_directory} is in a rescue directory, which is deleted afterwards. Choose another --out."
        )
    with contextlib.suppress(OSError):  # the write that follows reports the error
        is_used = destination_directory.exists() and (
            not destination_directory.is_dir() or any(destination_directory.iterdir())
        )
        # The original's session.json may be unreadable or lost.
        is_own_directory = is_original and read_session_id(destination_directory) in (session_id, None)
        if is_used and not is_own_directory:
            raise SessionError(
                f"{destination_directory} exists, and is not this session's directory. Give a new one with --out."
            )


def _check_readable(rescue_directories: list[Path]) -> None:
    for directory in rescue_directories:
        for name in DATA_FILES:
            path = directory / name
            if path.exists() and not os.access(path, os.R_OK):
                raise SessionError(f"Cannot read {path}. Check its permissions.")


def _write_files(destination_directory: Path, session_id: str, files: dict[str, bytes], create_parents: bool) -> None:
    """Write the part of each of `files` that `destination_directory` lacks, and flush it to the device."""
    if not destination_directory.is_dir():  # a missing parent may be a drive that is not plugged in
        destination_directory.mkdir(mode=0o700, parents=create_parents)
    with contextlib.closing(DirectoryCopy(destination_directory, session_id, use_lock=False)) as copy:
        copy.open_directory(create=False)
        for name in sorted(files, key=get_write_priority):
            content = files[name]
            offset = copy.find_first_difference(name, len(content), lambda start, stop: content[start:stop])  # noqa: B023
            if offset is not None:
                copy.write(name, offset, content[offset:])
        copy.sync_files()
