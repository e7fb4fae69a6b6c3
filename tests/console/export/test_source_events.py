"""The export of a replay keeps the replayed file's task and events."""

import json
import subprocess
import sys

import pytest

from affectloop.acquisition.formats.recording import Annotation
from affectloop.console.export import export_sessions
from affectloop.console.replay import replay
from tests.support import synthetic_signals
from tests.support.bids_exports import VALIDATION_SCRIPT, export_single_snirf, read_with_mne_bids, replay_exported_file
from tests.support.session_results import assert_same_features, read_session_features, read_table_rows
from tests.support.snirf_files import write_annotated_snirf

EVENTS = [
    Annotation(5.0, 0.0, "instruction"),
    Annotation(40.0, 5.0, "task"),
    Annotation(40.0, 0.5, "beep"),
    Annotation(65.0, 7.5, "rest"),
    Annotation(70.0, 2.0, "BAD_motion"),
    Annotation(90.0, 5.0, "task"),
    Annotation(105.0, 1.0, "-1"),
]


def read_event_rows(path):
    return read_table_rows(path.with_name(path.name.replace("nirs.snirf", "events.tsv")))


def assert_has_events(path):
    rows = read_event_rows(path)
    actual = [Annotation(round(float(row["onset"]), 6), float(row["duration"]), row["trial_type"]) for row in rows]
    assert sorted(actual) == sorted(EVENTS)


def read_trials(directory):
    """Return the cells of trials.csv that an export must preserve."""
    rows = read_table_rows(directory / "trials.csv")
    return [{name: row[name] for name in ("trial", "onset_s", "label", "reason")} for row in rows]


@pytest.mark.parametrize("lsl", [False, True])
def test_export_keeps_every_event_and_replays_to_same_trials(tmp_path, config, lsl):
    replay(write_annotated_snirf(tmp_path, EVENTS), tmp_path / "session", config, ["task"], ["rest"], lsl=lsl)
    path = export_single_snirf(tmp_path / "session", tmp_path / "bids")
    assert path.name == "sub-01_task-unknown_nirs.snirf"
    assert_has_events(path)
    annotations = read_with_mne_bids(path).annotations
    actual = zip(annotations.description, annotations.duration, strict=True)
    assert sorted(actual) == sorted((event.name, event.duration_s) for event in EVENTS)
    for name in ("README", "dataset_description.json", path.with_suffix(".json")):
        assert "picture" not in (tmp_path / "bids" / name).read_text("utf-8")
    replay_directory = replay_exported_file(path, config)
    assert read_trials(replay_directory) == read_trials(tmp_path / "session")
    assert [trial["reason"] for trial in read_trials(replay_directory)] == ["", "bad_segment", ""]
    assert_same_features(read_session_features(replay_directory), read_session_features(tmp_path / "session"))
    assert_has_events(export_single_snirf(replay_directory, tmp_path / "second"))


def test_export_keeps_bids_task_is_valid_and_can_be_relabelled(tmp_path, config):
    source_path = write_annotated_snirf(tmp_path, EVENTS, "sub-7_task-tapping_nirs.snirf")
    replay(source_path, tmp_path / "session", config, ["task"], ["rest"])
    path = export_single_snirf(tmp_path / "session", tmp_path / "bids")
    assert json.loads(path.with_suffix(".json").read_text("utf-8"))["TaskName"] == "tapping"
    result = subprocess.run(
        [sys.executable, "-c", VALIDATION_SCRIPT, path], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout.splitlines() == ["True []"], result.stderr
    replay(path, tmp_path / "reversed", config, ["rest"], ["task"])
    assert [trial["label"] for trial in read_trials(tmp_path / "reversed")] == ["negative", "positive", "negative"]


def test_lsl_replay_exports_trial_names_after_source_file_is_deleted(tmp_path, config):
    source_path = write_annotated_snirf(tmp_path, EVENTS)
    replay(source_path, tmp_path / "session", config, ["task"], ["rest"], lsl=True)
    source_path.unlink()
    assert "missing or has changed" in export_sessions([tmp_path / "session"], tmp_path / "bids").notes[-1]
    path = next((tmp_path / "bids").rglob("*.snirf"))
    assert [row["trial_type"] for row in read_event_rows(path)] == ["task", "rest", "task"]
    assert read_trials(replay_exported_file(path, config)) == read_trials(tmp_path / "session")


def test_event_names_are_escaped_in_events_table(tmp_path, config):
    events = [Annotation(40.0, 1.0, "=1+1"), Annotation(65.0, 1.0, 'a\t"b"\nc')]
    replay(write_annotated_snirf(tmp_path, events), tmp_path / "session", config)
    rows = read_event_rows(export_single_snirf(tmp_path / "session", tmp_path / "bids"))
    assert [(row["trial_type"], row["trial"]) for row in rows] == [("'=1+1", "1"), ("a b c", "2")]


def test_plausibility_override_is_exported_with_settings(tmp_path, config):
    settings_path = tmp_path / "overruled.toml"
    settings_path.write_text(config.read_text() + "swap_wavelengths = false\n")
    source_path = synthetic_signals.write_snirf(tmp_path / "a.snirf", edits={"probe/wavelengths": [850.0, 760.0]})
    replay(source_path, tmp_path / "session", settings_path)
    path = export_single_snirf(tmp_path / "session", tmp_path / "bids")
    exported_toml = (tmp_path / "bids" / "code" / "sub-01.toml").read_text()
    settings_path.write_text(config.read_text() + exported_toml.removeprefix("[source]\n"))
    replay_directory = replay_exported_file(path, settings_path)
    assert_same_features(read_session_features(replay_directory), read_session_features(tmp_path / "session"))


def test_real_recording_keeps_its_event_names_and_durations(data_directory, tmp_path, config):
    replay(data_directory / "fnirs" / "tapping-1a.snirf", tmp_path / "session", config, ["task"], ["rest"])
    rows = read_event_rows(export_single_snirf(tmp_path / "session", tmp_path / "bids"))
    expected = [("task", "5.0", "positive"), ("rest", "5.0", "negative")] * 12
    assert [(row["trial_type"], row["duration"], row["label"]) for row in rows] == expected
