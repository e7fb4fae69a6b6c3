"""Write each process's log to a file in the session directory."""

import contextlib
import logging
import os
import re
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from affectloop.core.errors import AffectloopError
from affectloop.core.io.terminal_text import escape_control_characters
from affectloop.core.storage.locations import find_renamed_directory, list_rescue_directories, read_session_id

MAX_LOG_BYTES = 10_000_000
_MAX_UNTHROTTLED_REPEATS = 16
_RETRY_INTERVAL_S = 0.5
_LOG_FORMAT = "%(asctime)s %(levelname)s %(process)d %(threadName)s %(name)s: %(message)s"
# The terms of every policy are replaced, whichever is in use.
_POLICY_TERMS = re.compile(r"(?:steer|similar|explor|sham|yoked|target|least sure|most like)\w*", re.IGNORECASE)

logger = logging.getLogger(__name__)


class SessionLogHandler(logging.Handler):
    """Append log records to a file in the session directory, or in its rescue directory.

    It never creates either directory. Records stay in memory until one exists and has room, and a file that has been
    deleted is written again from its start.

    Parameters
    ----------
    directory
        The session directory.
    session_id
        The id that a directory's session.json must have; None to write to `directory` without that check.
    file_name
        The name of the log file.
    is_blinded
        Whether to redact the terms that would reveal the closed loop's policy.
    """

    def __init__(self, directory: Path, session_id: str | None, file_name: str, is_blinded: bool) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(_LOG_FORMAT))
        self._directory = directory
        self._session_id = session_id
        self._file_name = file_name
        self._is_blinded = is_blinded
        self._directory_stat: os.stat_result | None = None
        self._content = bytearray()
        # By rescue directory. The session directory's key is None, because it may be renamed.
        self._written_bytes: dict[Path | None, int] = {}
        self._repeat_counts: Counter[int] = Counter()
        self._retry_timer: threading.Timer | None = None

    def emit(self, record: logging.LogRecord) -> None:
        """Append `record` to the log, unless it is a frequent repeat or the log exceeds `MAX_LOG_BYTES`."""
        if len(self._content) > MAX_LOG_BYTES:
            return
        text = self.format(record)
        key = hash((record.message, record.exc_text))
        self._repeat_counts[key] += 1
        repeat_count = self._repeat_counts[key]
        if repeat_count > _MAX_UNTHROTTLED_REPEATS:  # a fault may recur with every sample
            is_power_of_two = repeat_count.bit_count() == 1
            if not is_power_of_two:
                return
            text += f"\n(This record has occurred {repeat_count} times.)"
        if self._is_blinded:
            text = _POLICY_TERMS.sub("[blinded]", text)
        self._content += escape_control_characters(text, multiline=True).encode() + b"\n"
        self._write_or_retry()

    def close(self) -> None:
        """Stop retrying, and try once more to write the records that are only in memory."""
        with self.lock or contextlib.nullcontext():
            if self._retry_timer:
                self._retry_timer.cancel()
            is_written = self._write_records()
            if not is_written and self._session_id and not self._directory_stat:
                # The directory may have been renamed before this handler first saw it.
                siblings = self._directory.parent.glob("*")
                matches = (path for path in siblings if read_session_id(path) == self._session_id)
                self._directory = next(matches, self._directory)
                self._write_records()
        super().close()

    def _write_or_retry(self) -> None:
        """Write the pending records, or start a timer thread that tries again."""
        with self.lock or contextlib.nullcontext():
            if self._retry_timer:
                self._retry_timer.cancel()
            if not self._write_records():
                self._retry_timer = threading.Timer(_RETRY_INTERVAL_S, self._write_or_retry)
                self._retry_timer.daemon = True
                self._retry_timer.start()

    def _write_records(self) -> bool:
        """Write the pending records to the first directory that accepts them, and return whether one did."""
        if self._directory_stat and not self._directory.is_dir():
            self._directory = find_renamed_directory(self._directory, self._directory_stat) or self._directory
        if self._append_records(self._directory, is_primary=True):
            return True
        rescue_directories = list_rescue_directories(self._session_id) if self._session_id else []
        return any(self._append_records(path, is_primary=False) for path in rescue_directories)

    def _append_records(self, directory: Path, is_primary: bool) -> bool:
        """Append what the log in `directory` lacks, and return whether that log is complete."""
        if self._session_id and read_session_id(directory) != self._session_id:
            return False
        path = directory / self._file_name
        key = None if is_primary else directory
        try:
            if is_primary:
                self._directory_stat = directory.stat()
            offset = self._written_bytes.get(key, 0) if path.exists() else 0
            with path.open("ab", buffering=0) as file:
                appended_bytes = file.write(self._content[offset:])
                self._written_bytes[key] = offset + appended_bytes
        except OSError:
            return False
        return self._written_bytes[key] == len(self._content)


@contextlib.contextmanager
def log_to_session(directory: Path, session_id: str | None, process_name: str, is_blinded: bool) -> Iterator[None]:
    """Write this process's log to a file within the block, with the traceback of any exception that ends it.

    The log has affectloop's records from INFO up, other libraries' from WARNING up, and uncaught exceptions of threads.

    Parameters
    ----------
    directory
        The session directory, which need not exist yet.
    session_id
        The session's id; None for a directory that is not a session's, such as that of a presenter on another machine.
    process_name
        The name of the process, which is also the stem of the log file.
    is_blinded
        Whether to redact the terms that would reveal the closed loop's policy.
    """
    handler = SessionLogHandler(directory, session_id, f"{process_name}.log", is_blinded)
    package_logger = logging.getLogger("affectloop")
    previous_level = package_logger.level
    previous_hook = threading.excepthook

    def log_thread_exception(arguments: threading.ExceptHookArgs) -> None:
        logger.error("A thread failed.", exc_info=arguments.exc_value)
        previous_hook(arguments)

    package_logger.setLevel(logging.INFO)
    logging.root.addHandler(handler)
    threading.excepthook = log_thread_exception
    logger.info("The %s process started.", process_name)
    try:
        yield
    except AffectloopError:
        logger.exception("The %s process stopped with an error.", process_name)
        raise
    except Exception:
        logger.critical("The %s process crashed.", process_name, exc_info=True)
        raise
    else:
        logger.info("The %s process finished.", process_name)
    finally:
        threading.excepthook = previous_hook
        logging.root.removeHandler(handler)
        package_logger.setLevel(previous_level)
        handler.close()
