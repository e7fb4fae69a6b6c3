import os
import shutil

import pytest

from affectloop.console.workflows.session_recovery import recover_session
from affectloop.core.errors import SessionError
from tests.support.paths import STORED_DIRECTORY

STORED_SESSION = STORED_DIRECTORY / "release-0.1/session"


def read_session_files(directory):
    """Return the content of each file, except destination.txt and dot files such as the lock."""
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.suffix not in (".txt", "")}


@pytest.fixture
def directories(tmp_path):
    original_directory = shutil.copytree(STORED_SESSION, tmp_path / "session")
    rescue_directory = shutil.copytree(STORED_SESSION, tmp_path / "rescue")
    (rescue_directory / "destination.txt").write_bytes(os.fsencode(original_directory))
    return original_directory, rescue_directory


def test_original_with_zeros_after_failure_is_repaired(directories):
    original_directory, rescue_directory = directories
    for name in ("session.xdf", "events.jsonl"):
        path = original_directory / name
        intact_prefix = path.read_bytes()[:5000]
        path.write_bytes(intact_prefix + bytes(4096) + b"stale\n")
    recover_session(rescue_directory)
    assert read_session_files(original_directory) == read_session_files(STORED_SESSION)


def test_outdated_rescue_directory_overwrites_nothing(directories):
    original_directory, rescue_directory = directories
    (rescue_directory / "events.jsonl").write_bytes(b"")
    (rescue_directory / "session.xdf").write_bytes(b"XDF:another continuation")
    recover_session(rescue_directory)
    assert read_session_files(original_directory) == read_session_files(STORED_SESSION)


def test_original_that_was_resumed_without_its_rescue_is_never_overwritten(directories, tmp_path):
    original_directory, rescue_directory = directories
    lines = (original_directory / "events.jsonl").read_bytes().splitlines(keepends=True)
    (original_directory / "events.jsonl").write_bytes(b"".join(lines[:10]) + b'{"topic":"session","state":"resumed"}\n')
    resumed_files = read_session_files(original_directory)
    with pytest.raises(SessionError, match="--out"):
        recover_session(rescue_directory)
    recover_session(rescue_directory, tmp_path / "rescued")
    assert read_session_files(original_directory) == resumed_files
    assert read_session_files(tmp_path / "rescued") == read_session_files(STORED_SESSION)
