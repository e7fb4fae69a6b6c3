"""Atomic file replacement: a reader sees either the old content or the new, never a partial file."""

import contextlib
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

_MAX_RETRIES = 40
_RETRY_INTERVAL_S = 0.05


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Provide a temporary file that replaces `path` if the block succeeds, and is deleted otherwise.

    Yields
    ------
    Path
        The path to write to. It is in the same directory as `path` and has the same suffix.
    """
    temporary_path = path.with_name(f".{secrets.token_hex(4)}-{path.name}")
    try:
        yield temporary_path
        # On Windows the rename fails while a reader or a virus scanner has either file open.
        for _ in range(_MAX_RETRIES):
            with contextlib.suppress(PermissionError):
                temporary_path.replace(path)
                return
            time.sleep(_RETRY_INTERVAL_S)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
