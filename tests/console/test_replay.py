"""`affectloop replay` on real, synthetic and invalid recordings."""

import json

import numpy as np
import pytest

from affectloop.acquisition.simulator.snirf_export import write_study_snirf
from affectloop.acquisition.simulator.study import SimulatedStudy
from affectloop.console.replay import replay
from affectloop.core.errors import AffectloopError
from tests.support import synthetic_signals
from tests.support.cli_runner import parse_json_lines, wait_for_output
from tests.support.mne_reference import RECORDING_NAMES, read_raw_snirf
from tests.support.permissions import is_private_directory
from tests.support.replay_scores import compute_median_correlation, copy_without_startup_values, score_second_half
from tests.support.session_results import read_result_tables, read_session_json, read_table_rows


@pytest.mark.parametrize("remove_startup_values", [True, False])
def test_real_recordings_agree_with_mne_and_decode_task(data_directory, tmp_path, config, remove_startup_values):
    config.write_text(f"{config.read_text()}[signal]\nremove_startup_values = {str(remove_startup_values).lower()}\n")
    correlations = []
    correct_flags = []
    for name in RECORDING_NAMES:
        recording = data_directory / "fnirs" / f"{name}.snirf"
        replay(recording, tmp_path / name, config, ["task"], ["rest"])
        reference = copy_without_startup_values(recording, tmp_path) if remove_startup_values else recording
        correlations.append(compute_median_correlation(reference, tmp_path / name))
        correct_flags += score_second_half(tmp_path / name)
    assert np.median(correlations) >= 0.95
    assert np.mean(correct_flags) >= 0.75


def test_lsl_replay_reaches_subscriber_and_equals_in_process_replay(data_directory, tmp_path, config, commands):
    recording = data_directory / "fnirs" / "artinis-1.snirf"
    listener = commands.start("listen", "--config", config)
    label_options = ["--positive", "task", "--negative", "rest"]
    commands.run("replay", recording, *label_options, "--lsl", "--speed", "200", "--out", "lsl", "--config", config)
    received_events = parse_json_lines(wait_for_output(listener))
    assert [event["trial"] for event in received_events] == list(range(1, 25))
    replay(recording, tmp_path / "direct", config, ["task"], ["rest"])
    assert read_result_tables(tmp_path / "lsl") == read_result_tables(tmp_path / "direct")
    last_row = read_table_rows(tmp_path / "direct" / "trials.csv")[-1]
    assert received_events[-1]["p_positive"] == float(last_row["p_positive"])


@pytest.mark.parametrize(
    ("name", "sample_count", "channel_count", "rate_hz", "marker_count"),
    [
        ("fieldtrip-od-50hz", 500, 36, 50, 1),
        ("homer3-short-channels", 145, 13, 12.5, 3),
        ("kernel-haemoglobin", 14, 180, 8.256, 2),
        ("nirx-nirsport2", 2762, 22, 10.17, 10),
        ("simple-probe", 1200, 4, 10, 4),
    ],
)
def test_short_snirf_files_of_other_programs_replay(
    data_directory, tmp_path, config, name, sample_count, channel_count, rate_hz, marker_count
):
    replay(data_directory / "formats" / f"{name}.snirf", tmp_path / "out", config)
    session_json = read_session_json(tmp_path / "out")
    assert session_json["samples"] == sample_count
    assert session_json["channels"] == channel_count
    assert session_json["markers"] == marker_count
    assert session_json["rate_hz"] == pytest.approx(rate_hz, rel=1e-3)
    assert len(session_json["sci"]) == channel_count
    quality_rows = read_table_rows(tmp_path / "out" / "quality.csv")
    assert len({row["channel"] for row in quality_rows}) == channel_count


def test_recording_without_events_reports_signal_quality(tmp_path, config):
    path = synthetic_signals.write_snirf(tmp_path / "a.snirf", edits={"stim1/data": None, "stim2/data": None})
    replay(path, tmp_path / "out", config)
    assert read_table_rows(tmp_path / "out" / "trials.csv") == []
    assert min(read_session_json(tmp_path / "out")["sci"].values()) > 0.95


def test_events_without_labels_start_unlabelled_trials(tmp_path, config):
    path = synthetic_signals.write_snirf(tmp_path / "a.snirf", edits={"stim1/name": "A", "stim2/name": "B"})
    replay(path, tmp_path / "out", config)
    assert [row["label"] for row in read_table_rows(tmp_path / "out" / "trials.csv")] == [""] * 3
    assert len(read_table_rows(tmp_path / "out" / "features.csv")) == 3


def test_formula_in_image_name_is_escaped(tmp_path, config):
    onset_marker = json.dumps({"event": "onset", "image": "=cmd()"})
    path = synthetic_signals.write_snirf(tmp_path / "a.snirf", edits={"stim2/name": onset_marker})
    replay(path, tmp_path / "out", config)
    assert [row["image"] for row in read_table_rows(tmp_path / "out" / "trials.csv")] == ["", "'=cmd()", ""]


def test_replayed_session_replays_again_unless_its_recording_has_changed(tmp_path, config):
    path = synthetic_signals.write_snirf(tmp_path / "a.snirf", edits={"stim1/name": "A", "stim2/name": "B"})
    replay(path, tmp_path / "first", config, ["A"], ["B"])
    replay(tmp_path / "first", tmp_path / "second", config, speed=500)
    assert read_result_tables(tmp_path / "second") == read_result_tables(tmp_path / "first")
    assert not read_session_json(tmp_path / "second")["reanalysis"]
    assert is_private_directory(tmp_path / "first")
    synthetic_signals.write_snirf(path)
    with pytest.raises(AffectloopError, match="has changed"):
        replay(tmp_path / "first", tmp_path / "third", config)


def test_changed_settings_mark_replay_as_reanalysis(tmp_path, config):
    replay(synthetic_signals.write_snirf(tmp_path / "a.snirf"), tmp_path / "first", config)
    (tmp_path / "changed.toml").write_text(config.read_text() + "[signal]\npathlength_factor = 3\n")
    replay(tmp_path / "first", tmp_path / "second", tmp_path / "changed.toml")
    assert read_session_json(tmp_path / "second")["reanalysis"]
    original_row = read_table_rows(tmp_path / "first" / "features.csv")[0]
    reanalysed_row = read_table_rows(tmp_path / "second" / "features.csv")[0]
    assert float(reanalysed_row["S1_D1_w2"]) == pytest.approx(2 * float(original_row["S1_D1_w2"]))


def test_simulated_recording_opens_in_mne_and_is_marked_in_every_replay_file(tmp_path, config):
    write_study_snirf(SimulatedStudy(4), tmp_path / "a.snirf")
    assert sorted(read_raw_snirf(tmp_path / "a.snirf").annotations.description) == ["HANV", "HAPV", "LANV", "LAPV"]
    replay(tmp_path / "a.snirf", tmp_path / "out", config)
    for name in ("trials.csv", "features.csv", "quality.csv"):
        assert {row["simulated"] for row in read_table_rows(tmp_path / "out" / name)} == {"1"}
    events = parse_json_lines((tmp_path / "out" / "events.jsonl").read_text("utf-8"))
    assert all(event["simulated"] for event in events)
    assert read_session_json(tmp_path / "out")["simulated"]


def test_invalid_input_prints_one_error_and_creates_no_directory(tmp_path, commands):
    synthetic_signals.write_snirf(tmp_path / "a.snirf")
    (tmp_path / "bad.snirf").write_bytes((tmp_path / "a.snirf").read_bytes()[:5000])
    assert "not a whole SNIRF" in commands.run_expecting_error("replay", "bad.snirf", "--out", "out")
    assert '"negative", "positive"' in commands.run_expecting_error(
        "replay", "a.snirf", "--positive", "task", "--out", "out"
    )
    assert "not a speed" in commands.run_expecting_error("replay", "a.snirf", "--speed", "0", "--out", "out")
    assert "not a session directory" in commands.run_expecting_error("replay", ".", "--out", "out")
    assert not (tmp_path / "out").exists()
    assert "never overwritten" in commands.run_expecting_error("replay", "a.snirf", "--out", ".")
    assert "never overwritten" in commands.run_expecting_error("simulate", "--out", "a.snirf")
