"""The operator's messages about where a session is stored, and the prompt while its data are only in memory."""

import contextlib
import os
import queue
import shlex
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

from affectloop.core.errors import SessionError
from affectloop.core.storage.locations import get_rescue_directory
from affectloop.core.storage.store import SessionStore, StorageStatus

DISCARD_KEYWORD = "discard"
_RETRY_INTERVAL_S = 0.5


def describe_status(status: StorageStatus, previous_directory: str) -> str:
    """Return the alarm message for a new `status`. `previous_directory` is the path that was last reported."""
    if status.error is None and status.directory != previous_directory:
        return f"{previous_directory} was renamed. The session continues in {status.directory}, and is complete."
    if status.error is None:
        return f"{status.directory} can be written again, and holds everything that was recorded meanwhile."
    cause = f"Cannot write to {status.directory}: {status.error}."
    if status.rescue_directory:
        return (
            f"{cause} Recording continues, and the complete session is saved in {status.rescue_directory}. "
            "Free some space, or restore the directory or its drive."
        )
    return (
        f"{cause} No other directory has room, so the session continues in memory only. Free some space now, or "
        "restore the directory or its drive, and keep this computer running."
    )


def describe_rescue(status: StorageStatus, file_names: list[str]) -> str:
    """Return the message for a session that has ended in its rescue directory."""
    rescue_directory = status.rescue_directory or ""
    quoted_path = subprocess.list2cmdline([rescue_directory]) if os.name == "nt" else shlex.quote(rescue_directory)
    return (
        f"Cannot write to {status.directory}: {status.error}. Nothing is lost: {rescue_directory} holds the complete "
        f"session ({', '.join(sorted(file_names))}). Once {status.directory} can be written, move it back with "
        f"`affectloop recover {quoted_path}`"
    )


def wait_until_saved(
    store: SessionStore, session_id: str, describe_unsaved: Callable[[], str], report_message: Callable[[str], None]
) -> StorageStatus:
    """Save a store, and return only when a disk has all of it.

    While no disk has room, this retries, and reads the path of another directory from standard input.

    Parameters
    ----------
    store
        The session's files.
    session_id
        The session's id, which names a rescue directory.
    describe_unsaved
        Returns the data that no disk has, as a noun phrase.
    report_message
        Shows a message to the operator.

    Returns
    -------
    StorageStatus
        The final status, which has a `complete_directory`.

    Raises
    ------
    SessionError
        If the operator discards the data.
    """
    status = store.save_files()
    if status.complete_directory:
        return status
    unsaved_description = describe_unsaved()
    report_message(
        f"Cannot write to {status.directory}: {status.error}. No other directory has room, and only memory holds "
        f"{unsaved_description}. Do not close affectloop's terminal. Free some space, or type the path of another "
        f'directory there and press Enter. To discard the data, type "{DISCARD_KEYWORD}".'
    )
    input_lines = _start_reading_lines()
    while not status.complete_directory:
        try:
            input_line = input_lines.get(timeout=_RETRY_INTERVAL_S)
        except queue.Empty:
            status = store.save_files()
            continue
        if input_line.casefold() == DISCARD_KEYWORD:
            raise SessionError(
                f"Discarded and lost: {unsaved_description}. {status.directory} has what was written before."
            )
        parent_directory = Path(os.path.expanduser(input_line)).absolute()  # noqa: PTH111 (which raises for ~nobody)
        if not parent_directory.is_dir():
            report_message(f"{parent_directory} is not a directory. Type the path of one that exists.")
            continue
        rescue_directory = get_rescue_directory(parent_directory, session_id)
        status = store.save_files(rescue_directory)
        if not status.complete_directory:
            report_message(f"Cannot write to {parent_directory}: {store.get_rescue_error()}. Type another path.")
    return status


def _start_reading_lines() -> queue.SimpleQueue[str]:
    """Return a queue of the non-empty lines of standard input, without surrounding quotes."""
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()

    def read_lines() -> None:
        # Unbuffered, so that the interpreter can exit while this waits.
        with contextlib.suppress(OSError), open(0, "rb", buffering=0, closefd=False) as file:
            while True:
                line = file.readline()
                if not line:  # a terminal has more input after Ctrl-D, and on Windows after Ctrl-C
                    time.sleep(_RETRY_INTERVAL_S)
                text = os.fsdecode(line).strip().strip("\"'")
                if text:
                    lines.put(text)

    threading.Thread(target=read_lines, name="standard input", daemon=True).start()
    return lines
