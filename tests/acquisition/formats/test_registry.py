"""One registry entry makes a format available to every command that reads recordings."""

from pathlib import Path

import numpy as np
import pytest

from affectloop.acquisition.formats.recording import Recording
from affectloop.acquisition.formats.registry import FORMATS, RecordingFormat, derive_participant_id, read_recording
from affectloop.console.loaders.cohort import CohortReadOptions, read_cohort
from affectloop.console.loaders.replay_source import open_replay_source
from affectloop.console.replay import replay
from affectloop.core.errors import RecordingError
from affectloop.core.session.directory import read_session_info
from tests.support import synthetic_signals

TOY_SIGNATURE = b"TOY"


def write_toy_file(path, amplitude):
    """Write a toy recording, whose header quotes the marker of an unsupported format."""
    path.write_bytes(TOY_SIGNATURE + f" Wave[nm] {amplitude}".encode())
    return path


def read_toy_file(path, label_keys, assumptions):
    amplitude = float(path.read_bytes().split()[-1])
    values = amplitude * synthetic_signals.make_density(synthetic_signals.make_timestamps())
    return Recording(synthetic_signals.make_records(values=values))


def is_toy_file(path):
    return path.read_bytes().startswith(TOY_SIGNATURE)


TOY_READER = f"{__name__}:{read_toy_file.__name__}"
TOY_DETECTOR = f"{__name__}:{is_toy_file.__name__}"


@pytest.mark.parametrize(
    ("suffix", "detector"),
    [(".toy", None), (".nirs", None), (".txt", TOY_DETECTOR)],
    ids=["new suffix", "otherwise unsupported suffix", "shared suffix"],
)
def test_registered_format_is_read_by_replay_and_cohort_loader(tmp_path, monkeypatch, config, suffix, detector):
    monkeypatch.setitem(FORMATS, "Toy", RecordingFormat((suffix,), TOY_READER, TOY_SIGNATURE, detector))
    cohort_directory = tmp_path / "cohort"
    cohort_directory.mkdir()
    first_path = write_toy_file(cohort_directory / f"P01{suffix}", amplitude=1)
    write_toy_file(cohort_directory / f"P02{suffix.upper()}", amplitude=2)
    (cohort_directory / "notes.txt").write_text("Not a recording")

    replay(first_path, tmp_path / "session", config)
    assert read_session_info(tmp_path / "session").trials == len(synthetic_signals.ONSETS)

    first_participant, second_participant = read_cohort([cohort_directory], CohortReadOptions()).live_participants
    assert [first_participant.id, second_participant.id] == ["P01", "P02"]
    np.testing.assert_allclose(second_participant.features, 2 * first_participant.features, atol=1e-4)


def test_errors_name_registered_format(tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, "Toy", RecordingFormat((".toy",), TOY_READER))
    (tmp_path / "a.unknown").write_text("Not a recording")
    with pytest.raises(RecordingError, match=r"a\.unknown has an unknown format.*SNIRF \(\.snirf\).*Toy \(\.toy\)"):
        read_recording(tmp_path / "a.unknown")
    write_toy_file(tmp_path / "b.toy", amplitude=1)
    with pytest.raises(RecordingError, match=r"such as .*b\.toy"):
        open_replay_source(tmp_path)


@pytest.mark.parametrize(
    ("file_name", "expected_id"),
    [("P01.SNIRF", "P01"), ("P01.fif.gz", "P01"), ("P01.xls", "P01"), ("P01.csv", "P01.csv"), ("P.01", "P.01")],
)
def test_derived_participant_id_matches_stored_priors(file_name, expected_id):
    assert derive_participant_id(Path(file_name)) == expected_id
