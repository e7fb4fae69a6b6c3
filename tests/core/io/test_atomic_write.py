from pathlib import Path

import pytest

from affectloop.core.io.atomic_write import write_atomically


def test_replace_is_retried_after_sharing_violation(tmp_path, monkeypatch):
    original_replace = Path.replace
    pending_errors = [PermissionError()] * 2

    def replace_with_sharing_violations(temporary_path, target):
        if pending_errors:
            raise pending_errors.pop()
        return original_replace(temporary_path, target)

    monkeypatch.setattr(Path, "replace", replace_with_sharing_violations)
    with write_atomically(tmp_path / "a") as temporary_path:
        temporary_path.write_text("new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]


@pytest.mark.windows
def test_file_that_stays_open_keeps_its_content_and_no_temporary_file_is_left(tmp_path):
    path = tmp_path / "report.html"
    path.write_text("old")
    with path.open(), pytest.raises(PermissionError), write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]
