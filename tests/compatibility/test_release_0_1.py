"""Data that commit 5074db0 wrote, from a synthetic signal and synthetic images. Never regenerate release-0.1.

The session is a live closed loop of participant P1. It starts from prior.npz, and from the earlier trials that the
library holds for P1 and Sub-02. bids is its export, and the search-*.json files are the output of `search --json`.
"""

import csv
import json
import shutil

import numpy as np
import pytest

from affectloop.console.export import export_sessions
from affectloop.console.replay import replay
from affectloop.console.report import render
from affectloop.core.session.directory import read_session_info
from affectloop.decoder.model_file import ModelFile
from tests.support.paths import STORED_DIRECTORY
from tests.support.session_results import read_topic_events

TRIAL_COUNT = 12


@pytest.fixture
def release_directory(tmp_path):
    return shutil.copytree(STORED_DIRECTORY / "release-0.1", tmp_path / "lab")


def write_config(release_directory, extra_text=""):
    path = release_directory / "lab.toml"
    path.write_text(f'[retrieval]\nlibrary = "library"\n{extra_text}')
    return path


def read_recommendations(session_directory):
    events = read_topic_events(session_directory, "recommendation")
    return [(event.trial, event.image, event.valence) for event in events]


def read_cells(path):
    """Return the rows of a CSV file as dicts, with numeric cells as floats."""

    def parse_cell(text):
        try:
            return float(text)
        except ValueError:
            return text

    with path.open(newline="", encoding="utf-8") as file:
        return [{name: parse_cell(text) for name, text in row.items()} for row in csv.DictReader(file)]


def assert_same_table(actual_path, expected_path):
    """Compare the released columns. The tolerance allows for another processor's rounding."""
    expected_rows = read_cells(expected_path)
    assert expected_rows
    for actual, expected in zip(read_cells(actual_path), expected_rows, strict=True):
        assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("lsl", [False, True], ids=["in_process", "lsl"])
def test_closed_loop_session_replays_to_same_tables_and_recommendations(release_directory, lsl):
    session = release_directory / "session"
    replay_directory = release_directory / "replayed"
    replay(session, replay_directory, write_config(release_directory), lsl=lsl)
    for name in ("trials.csv", "features.csv", "quality.csv", "viewings.csv"):
        assert_same_table(replay_directory / name, session / name)
    expected = read_recommendations(session)
    assert read_recommendations(replay_directory) == expected
    assert len(expected) == 8
    info = read_session_info(replay_directory)
    assert len(info.loop.earlier) == 4
    assert info.loop.beliefs_sha256 == read_session_info(session).loop.beliefs_sha256
    assert not info.reanalysis


def test_calibrated_model_opens_and_gives_same_probabilities(release_directory):
    model = ModelFile.read(release_directory / "prior.npz")
    assert [participant.id for participant in model.participants] == ["S1", "S2", "S3"]
    config_path = write_config(release_directory, '[decoder]\npriors = ["prior.npz"]\n')
    replay(release_directory / "session", release_directory / "replayed", config_path)
    # A re-analysis takes its initial model from prior.npz, not from the session's model.npz.
    assert read_session_info(release_directory / "replayed").reanalysis
    assert_same_table(release_directory / "replayed/trials.csv", release_directory / "session/trials.csv")


@pytest.mark.parametrize(
    ("options", "expected_file"), [(["--pooled"], "search-pooled.json"), (["--participant", "P1"], "search-P1.json")]
)
def test_library_keeps_its_images_and_participants(release_directory, commands, options, expected_file):
    expected = json.loads((release_directory / expected_file).read_bytes())
    output = commands.run(
        "search", "--library", release_directory / "library", "-k", 24, "--json", "--valence", 0.5, *options
    )
    actual = json.loads(output)
    assert actual["trials"] == expected["trials"] > 0
    for field in ("valence", "caption"):
        actual_values = {result["image"]: result[field] for result in actual["results"]}
        expected_values = {result["image"]: result[field] for result in expected["results"]}
        assert actual_values == pytest.approx(expected_values, abs=1e-3)


def test_library_searches_by_image_and_by_text(release_directory, commands):
    search_arguments = ["search", "--library", release_directory / "library", "--json", "-k", 8]
    image_output = commands.run(*search_arguments, "--image", release_directory / "pictures/discs-03.png")
    assert len(json.loads(image_output)["results"]) == 8
    text_output = commands.run(*search_arguments, "--text", "dog")
    assert [result["caption"] for result in json.loads(text_output)["results"]] == ["a dog on a lawn"] * 8


def test_export_replays_to_trials_and_features_of_its_session(release_directory):
    snirf_path = next((release_directory / "bids").rglob("*.snirf"))
    replay(snirf_path, release_directory / "replayed")
    actual = read_topic_events(release_directory / "replayed", "epoch")
    expected = read_topic_events(release_directory / "session", "epoch")
    assert [(epoch.trial, epoch.image, epoch.label) for epoch in actual] == [
        (epoch.trial, epoch.image, epoch.label) for epoch in expected
    ]
    np.testing.assert_allclose([epoch.features for epoch in actual], [epoch.features for epoch in expected], atol=1e-4)


def test_session_is_reported_and_exported_without_being_modified(release_directory):
    session = release_directory / "session"
    contents = {path: path.read_bytes() for path in session.iterdir()}
    assert "P1" in render([session])
    export_sessions([session], release_directory / "exported")
    events_path = next((release_directory / "exported").rglob("*_events.tsv"))
    assert events_path.read_text("utf-8").count("\n") == 1 + TRIAL_COUNT
    assert {path: path.read_bytes() for path in session.iterdir()} == contents


@pytest.mark.parametrize(
    ("stored_text", "edited_text"),
    [('"status":"ok","reason":null', '"status":"rejected","reason":"clock"'), ('"features":[-0', '"features":[-9')],
)
def test_replay_keeps_startup_values_and_is_reanalysis_if_epochs_change(release_directory, stored_text, edited_text):
    assert not read_session_info(release_directory / "session").settings.signal.remove_startup_values
    journal_path = release_directory / "session/events.jsonl"
    # Edit the copy, as if the release had computed another result for the first trial.
    edited_journal = journal_path.read_text("utf-8").replace(stored_text, edited_text, 1)
    journal_path.write_text(edited_journal, "utf-8")
    replay(release_directory / "session", release_directory / "replayed", write_config(release_directory))
    assert read_session_info(release_directory / "replayed").reanalysis
