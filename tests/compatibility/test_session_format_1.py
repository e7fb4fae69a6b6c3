"""A live session in format 1, which commit 9966ed8 recorded from a synthetic signal. Never regenerate session-1."""

import shutil

import numpy as np
import pytest

from affectloop.console.export import export_sessions
from affectloop.console.replay import replay
from affectloop.console.report import render
from affectloop.console.scoring import evaluate_inputs
from affectloop.console.workflows import live_session
from affectloop.core.errors import SessionError
from affectloop.core.session.directory import read_session_info
from tests.support.paths import STORED_DIRECTORY
from tests.support.session_results import read_topic_events

TRIAL_COUNT = 6


@pytest.fixture
def session_directory(tmp_path):
    return shutil.copytree(STORED_DIRECTORY / "session-1", tmp_path / "stored")


def read_epoch_features(directory):
    return [epoch.features for epoch in read_topic_events(directory, "epoch")]


def test_session_replays_to_its_stored_results(session_directory, tmp_path):
    replay_directory = tmp_path / "replayed"
    replay(session_directory, replay_directory)
    assert read_session_info(session_directory).format_version == 1
    assert not read_session_info(replay_directory).reanalysis
    expected = read_topic_events(session_directory, "valence")
    actual = read_topic_events(replay_directory, "valence")
    assert [(event.trial, event.reason) for event in actual] == [(event.trial, event.reason) for event in expected]
    expected_probabilities = [event.p_positive for event in expected[4:]]
    assert [event.p_positive for event in actual[4:]] == pytest.approx(expected_probabilities, abs=1e-6)
    np.testing.assert_allclose(read_epoch_features(replay_directory), read_epoch_features(session_directory), atol=1e-9)


def test_session_is_scored_reported_and_exported_without_being_modified(session_directory, tmp_path):
    original_contents = {path: path.read_bytes() for path in session_directory.iterdir()}
    assert len(evaluate_inputs([session_directory]).combined.participants) == 1
    assert "P01" in render([session_directory])
    export_sessions([session_directory], tmp_path / "bids")
    events_path = next((tmp_path / "bids").rglob("*_events.tsv"))
    assert events_path.read_text("utf-8").count("\n") == 1 + TRIAL_COUNT
    with pytest.raises(SessionError, match="earlier affectloop"):
        live_session.resume_live_session(session_directory)
    assert {path: path.read_bytes() for path in session_directory.iterdir()} == original_contents
