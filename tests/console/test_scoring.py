"""The workflows of `evaluate` and `calibrate`."""

import json
import shutil
from dataclasses import replace

import h5py
import pytest

from affectloop.acquisition.simulator.snirf_export import write_study_snirf
from affectloop.acquisition.simulator.study import SimulatedStudy
from affectloop.console.loaders.cohort import CohortReadOptions
from affectloop.console.replay import replay
from affectloop.console.scoring import calibrate, evaluate_inputs
from affectloop.core.errors import AffectloopError
from affectloop.decoder.evaluation.config import EvaluationConfig
from tests.support import synthetic_cohorts
from tests.support.session_results import read_result_tables, read_session_json, read_table_rows

FAST_EVALUATION_CONFIG = EvaluationConfig(permutations=0, shuffles=1)


@pytest.fixture(scope="module")
def recordings_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recordings")
    for seed in (1, 2):
        write_study_snirf(SimulatedStudy(16, seed, effect=6), directory / f"sub-0{seed}.snirf")
    return directory


def write_bids_recording(source_path, bids_directory):
    """Write a recording as the task "empe", with its events in a sidecar, and as a task that must be ignored."""
    subject = source_path.stem
    directory = bids_directory / subject / "nirs"
    directory.mkdir(parents=True)
    shutil.copy(source_path, directory / f"{subject}_task-afim_nirs.snirf")
    snirf_path = shutil.copy(source_path, directory / f"{subject}_task-empe_nirs.snirf")
    rows = [["onset", "duration", "trial_type"]]
    with h5py.File(snirf_path, "a") as file:
        for number in range(1, 5):
            stimulus = file["nirs"].pop(f"stim{number}")
            trial_type = stimulus["name"].asstr()[()]
            rows += [[onset_s, 14, trial_type] for onset_s in stimulus["data"][:, 0]]
    synthetic_cohorts.write_csv(directory / f"{subject}_task-empe_events.tsv", rows, delimiter="\t")


def test_evaluate_command_prints_scores_as_json_and_text(commands, tmp_path):
    participants = synthetic_cohorts.make_cohort(3, effect=1)
    participants[0] = replace(participants[0], id="[bold]x")  # must not be interpreted as markup
    synthetic_cohorts.write_csv(tmp_path / "a.csv", synthetic_cohorts.build_feature_table_rows(participants))
    printed_json = json.loads(commands.run("evaluate", "a.csv", "--json", "--permutations", 50))
    for subset in ("high_arousal", "low_arousal", "combined"):
        assert printed_json[subset]["accuracy"] > 0.8
        assert printed_json[subset]["auc"] > 0.8
        assert printed_json[subset]["p_value"] == pytest.approx(1 / 51)
    text = commands.run("evaluate", "a.csv", "--permutations", 50)
    assert f"{printed_json['combined']['accuracy']:.3f}" in text
    assert "[bold]x" in text


def test_evaluate_command_names_invalid_cell(commands, tmp_path):
    rows = synthetic_cohorts.build_feature_table_rows(synthetic_cohorts.make_cohort(3))
    rows[2][5] = ""
    path = synthetic_cohorts.write_csv(tmp_path / "a.csv", rows)
    assert 'line 3, column "S2_D1_w1"' in commands.run_expecting_error("evaluate", path)


def test_recordings_sessions_and_bids_tree_give_equal_scores(recordings_directory, tmp_path, config):
    expected = evaluate_inputs([recordings_directory], FAST_EVALUATION_CONFIG)
    assert expected.simulated
    assert expected.combined.accuracy > 0.7
    for path in recordings_directory.iterdir():
        replay(path, tmp_path / "sessions" / path.stem, config)
        write_bids_recording(path, tmp_path / "bids")
    assert evaluate_inputs([tmp_path / "sessions"], FAST_EVALUATION_CONFIG) == expected
    assert evaluate_inputs([tmp_path / "bids"], FAST_EVALUATION_CONFIG) == expected
    with pytest.raises(AffectloopError, match="both learnt from and tested on"):
        evaluate_inputs([recordings_directory, tmp_path / "sessions"], FAST_EVALUATION_CONFIG)


def test_files_with_same_name_are_separate_participants(recordings_directory, tmp_path):
    for path in recordings_directory.iterdir():
        (tmp_path / path.stem).mkdir()
        shutil.copy(path, tmp_path / path.stem / "rec.snirf")
    evaluation = evaluate_inputs(sorted(tmp_path.glob("*/rec.snirf")), FAST_EVALUATION_CONFIG)
    assert len(evaluation.combined.participants) == 2


def test_offline_option_compares_offline_and_live_features(data_directory):
    read_options = CohortReadOptions(None, ["task"], ["rest"], offline=True)
    evaluation = evaluate_inputs([data_directory / "fnirs" / "artinis-1.snirf"], FAST_EVALUATION_CONFIG, read_options)
    assert evaluation.offline.feature_correlation > 0.95
    offline_auc = evaluation.offline.scores["combined"].auc
    auc_difference = evaluation.offline.live_less_offline["combined"].auc
    assert auc_difference.value == pytest.approx(evaluation.combined.auc - offline_auc)
    assert offline_auc > 0.8
    assert evaluation.high_arousal is None
    assert "learns from nothing" in evaluation.notes[0]


def test_calibrated_prior_excludes_replayed_participant_and_is_stored_in_session(
    recordings_directory, tmp_path, config
):
    calibrate([recordings_directory], tmp_path / "lab.npz")
    with pytest.raises(AffectloopError, match="never overwritten"):
        calibrate([recordings_directory], tmp_path / "lab.npz")
    prior_config_path = tmp_path / "own.toml"
    prior_config_path.write_text(config.read_text() + "[decoder]\npriors = ['lab.npz']\n")
    replay(recordings_directory / "sub-01.snirf", tmp_path / "first", prior_config_path)
    assert read_session_json(tmp_path / "first")["model"]["prior_participants"] == 1
    assert read_table_rows(tmp_path / "first" / "trials.csv")[0]["status"] == "ok"
    (tmp_path / "lab.npz").unlink()
    replay(tmp_path / "first", tmp_path / "again", config)
    assert read_result_tables(tmp_path / "again") == read_result_tables(tmp_path / "first")


def test_unlabelled_or_incompatible_inputs_are_rejected(data_directory, recordings_directory):
    artinis = data_directory / "fnirs" / "artinis-1.snirf"
    tapping = data_directory / "fnirs" / "tapping-1a.snirf"
    with pytest.raises(AffectloopError, match=r'"rest", "task".*--positive'):
        evaluate_inputs([artinis], FAST_EVALUATION_CONFIG)
    with pytest.raises(AffectloopError, match="tapping-1a cannot be pooled with artinis-1, as the montage differs"):
        evaluate_inputs([artinis, tapping], FAST_EVALUATION_CONFIG, CohortReadOptions(None, ["task"], ["rest"]))
    with pytest.raises(AffectloopError, match="is simulated and others are real"):
        evaluate_inputs([recordings_directory, data_directory / "nemo" / "features.csv"], FAST_EVALUATION_CONFIG)
