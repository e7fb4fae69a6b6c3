import contextlib
import os
import random
import shutil
from pathlib import Path

import pytest

from affectloop.core.storage.merging import merge_copies
from affectloop.core.storage.spool import RESIDENT_BYTES
from affectloop.core.storage.store import SessionStore
from affectloop.stimulus.presentation_log import PresentationLog
from tests.support.cli_runner import wait_until
from tests.support.windows_api import deny_writing

SESSION_JSON = b'{"id": "S"}'


@pytest.fixture
def rescue_parent_directory(tmp_path, monkeypatch):
    for name in ("XDG_DATA_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path / "rescue"))
    return tmp_path / "rescue"


@contextlib.contextmanager
def open_store(directory):
    directory.mkdir()
    with contextlib.closing(SessionStore(directory, "S", {"session.json": SESSION_JSON})) as store:
        try:
            yield store
        finally:
            store.save_files()


def test_spilled_file_on_unplugged_drive_is_rescued_and_later_restored(disks, rescue_parent_directory):
    content = random.Random(0).randbytes(RESIDENT_BYTES + 3_000_000)
    with open_store(disks.sessions.path / "session") as store:
        store.write("data", content)
        wait_until(lambda: store._spools["data"]._spilled_bytes)
        disks.sessions.disconnect_device()
        store.write("data", b"during")
        rescue_directory = Path(wait_until(lambda: store.status.rescue_directory))
        assert (rescue_directory / "data").read_bytes() == content + b"during"
        disks.sessions.reconnect_device()
        wait_until(lambda: store.status.error is None)
        store.write("data", b"after")
    assert (disks.sessions.path / "session/data").read_bytes() == content + b"duringafter"
    assert not rescue_directory.exists()


def test_written_data_are_synced_while_store_is_open(tmp_path, monkeypatch):
    synced_sizes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced_sizes.append(os.fstat(descriptor).st_size))
    with open_store(tmp_path / "session") as store:
        store.write("data", bytes(777))
        wait_until(lambda: 777 in synced_sizes)


@pytest.mark.linux  # Windows refuses to delete or move an open file
def test_deleted_file_is_written_again_and_reported(tmp_path, rescue_parent_directory):
    with open_store(tmp_path / "session") as store:
        store.write("data", b"abc")
        (tmp_path / "session/data").unlink()
        store.write("data", b"def")
        wait_until(lambda: len(store.status_changes) == 2)
    assert "data was deleted" in store.status_changes[0].error
    assert (tmp_path / "session/data").read_bytes() == b"abcdef"


@pytest.mark.linux
def test_directory_that_is_moved_away_and_back_is_completed(tmp_path, rescue_parent_directory):
    (tmp_path / "trash").mkdir()
    with open_store(tmp_path / "session") as store:
        store.write("data", b"abc")
        (tmp_path / "session").rename(tmp_path / "trash/session")
        wait_until(lambda: store.status.rescue_directory)
        store.write("data", b"def")
        (tmp_path / "trash/session").rename(tmp_path / "session")
    assert (tmp_path / "session/data").read_bytes() == b"abcdef"
    assert store.status.error is None


@pytest.mark.linux
def test_other_session_at_same_path_is_never_overwritten(tmp_path, rescue_parent_directory):
    with open_store(tmp_path / "session") as store:
        store.write("data", b"ours")
        shutil.rmtree(tmp_path / "session")
        wait_until(lambda: store.status.rescue_directory)
        (tmp_path / "other").mkdir()
        (tmp_path / "other/session.json").write_text('{"id": "other"}')
        (tmp_path / "other/data").write_text("theirs")
        (tmp_path / "other").rename(tmp_path / "session")
    assert (tmp_path / "session/data").read_text() == "theirs"
    assert (store.status.complete_directory / "data").read_text() == "ours"


@pytest.mark.linux  # a symbolic link needs a privilege on Windows
def test_rescue_directory_opened_through_symlink_is_not_deleted(tmp_path, rescue_parent_directory):
    rescue_parent_directory.mkdir()
    (tmp_path / "link").symlink_to(rescue_parent_directory)
    directory = tmp_path / "link/affectloop-rescue-S"
    with open_store(directory) as store:
        store.write("data", b"abc")
    assert (directory / "data").read_bytes() == b"abc"


@pytest.mark.windows
def test_open_file_cannot_be_deleted_and_recording_continues(tmp_path):
    with open_store(tmp_path / "session") as store:
        store.write("data", b"abc")
        with pytest.raises(PermissionError):
            (tmp_path / "session/data").unlink()
        store.write("data", b"def")
    assert not store.status_changes
    assert (tmp_path / "session/data").read_bytes() == b"abcdef"


@pytest.mark.windows
@pytest.mark.parametrize("file_name", ["trials.csv", "session.json"])
def test_file_locked_by_other_program_is_rescued_and_later_restored(tmp_path, rescue_parent_directory, file_name):
    path = tmp_path / "session" / file_name
    content = b'{"id": "S", "state": "ended"}'
    with open_store(path.parent) as store:
        path.touch()
        with deny_writing(path):
            store.write(file_name, content, offset=0)
            rescue_directory = Path(wait_until(lambda: store.status.rescue_directory))
            assert rescue_directory.is_relative_to(rescue_parent_directory)
            assert (rescue_directory / file_name).read_bytes() == content
        wait_until(lambda: store.status.error is None)
    assert path.read_bytes() == content
    assert not rescue_directory.exists()


def test_presenter_log_started_on_full_disk_is_completed_in_its_directory(disks, rescue_parent_directory):
    messages = []
    disks.sessions.fill_free_space()
    with contextlib.closing(PresentationLog(disks.sessions.path / "stimulus", messages.append)) as log:
        log.write_entry(scene="cross")
        disks.sessions.release_space()
    assert "Cannot write to" in messages[0]
    assert (disks.sessions.path / "stimulus/presentation.jsonl").read_text().count("\n") == 2


def test_merge_prefers_longer_prefix_and_later_differing_copy():
    copies = [{"a": b"12345", "b": b"12", "c": b"12\0\0\0"}, {"a": b"123", "b": b"1234", "c": b"123", "d": b""}]
    assert merge_copies(copies) == {"a": b"12345", "b": b"1234", "c": b"123", "d": b""}
