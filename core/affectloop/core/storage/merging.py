"""Merge the copies of a session's files that its directory, its rescue directories and a backup hold.

A copy is a mapping from file name to content.
"""

import contextlib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from affectloop.core.storage.locations import JOURNAL_FILE, read_session_id


def _read_files(directory: Path, file_names: Iterable[str]) -> dict[str, bytes]:
    """Return the content of those files in `directory` that can be read."""
    files = {}
    for name in file_names:
        with contextlib.suppress(OSError):
            files[name] = (directory / name).read_bytes()
    return files


def read_copies(directories: Iterable[Path], session_id: str, file_names: Collection[str]) -> list[dict[str, bytes]]:
    """Return one copy of `file_names` per directory. The copy of a directory with another session is empty."""
    return [
        _read_files(directory, file_names) if read_session_id(directory) in (None, session_id) else {}
        for directory in directories
    ]


def merge_copies(copies: Iterable[Mapping[str, bytes]]) -> dict[str, bytes]:
    """Return the newest content of each file. `copies` begins with the session directory's.

    A file only grows, so of two copies one is normally a prefix of the other. Where they differ otherwise, the
    earlier copy is the one that failed, and the later one is taken unless its journal is behind.
    """
    merged: dict[str, bytes] = {}
    for files in copies:
        journal = _get_complete_journal_lines(files)
        merged_journal = _get_complete_journal_lines(merged)
        is_behind = len(journal) < len(merged_journal) and merged_journal.startswith(journal)
        for name, content in files.items():
            existing = merged.get(name, b"")
            is_extension = content.startswith(existing)
            is_outdated = is_behind or existing.startswith(content)
            if is_extension or not is_outdated:
                merged[name] = content
    return merged


def are_diverged(first_copy: Mapping[str, bytes], second_copy: Mapping[str, bytes]) -> bool:
    """Return whether each of two copies has events that the other lacks, as after one was resumed without the other."""
    first_journal = _get_complete_journal_lines(first_copy)
    second_journal = _get_complete_journal_lines(second_copy)
    return not (first_journal.startswith(second_journal) or second_journal.startswith(first_journal))


def _get_complete_journal_lines(files: Mapping[str, bytes]) -> bytes:
    """Return the journal up to its last line feed. A file system that fails can leave zeros for unwritten data."""
    content, _, _ = files.get(JOURNAL_FILE, b"").partition(b"\0")
    return content[: content.rfind(b"\n") + 1]
