"""Excluding a scored recording from the priors, and matching a prior to a recording's geometry."""

import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import msgspec
import numpy as np
import pytest

from affectloop.acquisition.simulator.snirf_export import write_study_snirf
from affectloop.acquisition.simulator.study import SimulatedStudy
from affectloop.console.export import export_sessions
from affectloop.console.loaders.cohort import CohortReadOptions, read_cohort
from affectloop.console.replay import replay
from affectloop.console.scoring import calibrate, evaluate_inputs
from affectloop.core.errors import AffectloopError
from affectloop.core.session.directory import read_session_info
from affectloop.decoder.evaluation.config import EvaluationConfig
from affectloop.decoder.model_file import ModelFile
from affectloop.decoder.priors.trial_exclusion import exclude_cohort
from tests.support import synthetic_cohorts
from tests.support.paths import STORED_DIRECTORY
from tests.support.session_results import read_table_rows
from tests.support.workbooks import write_workbook

FAST_EVALUATION_CONFIG = EvaluationConfig(permutations=0, shuffles=1)
TRIAL_COUNT = 16


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """Two recordings of sub-01, with first.npz calibrated on the first and both.npz on both."""
    directory = tmp_path_factory.mktemp("study")
    paths = [directory / f"sub-01_ses-{seed}.snirf" for seed in (1, 2)]
    for seed, path in enumerate(paths, 1):
        write_study_snirf(SimulatedStudy(TRIAL_COUNT, seed, effect=6), path)
    calibrate(paths[:1], directory / "first.npz")
    calibrate(paths, directory / "both.npz")
    return directory


@pytest.fixture
def replay_with_prior(tmp_path, config):
    """Return a function that replays a path with one prior, and returns the new session's directory."""

    def run_replay(path, prior, extra_settings=""):
        output_directory = tmp_path / f"replay-{len(list(tmp_path.glob('replay-*')))}"
        config_path = tmp_path / "own.toml"
        config_path.write_text(f"{config.read_text()}[decoder]\npriors = ['{prior}']\n{extra_settings}", "utf-8")
        replay(path, output_directory, config_path)
        return output_directory

    return run_replay


def count_prior_trials(session_directory):
    model_file = ModelFile.read(session_directory / "model.npz")
    return sum(participant.counts.sum() for participant in model_file.participants)


def read_notes(session_directory):
    return " ".join(read_session_info(session_directory).notes)


def crop_recording(source, target, start_fraction, end_fraction):
    """Copy a SNIRF file with only the samples and events between two fractions of its duration."""
    shutil.copy(source, target)
    with h5py.File(target, "a") as file:
        data = file["nirs/data1"]
        sample_count = len(data["time"])
        kept_samples = slice(int(start_fraction * sample_count), int(end_fraction * sample_count))
        for name in ("time", "dataTimeSeries"):
            values = data.pop(name)[()]
            data[name] = values[kept_samples]
        times_s = data["time"][()]
        stimuli = [group for name, group in file["nirs"].items() if name.startswith("stim")]
        for stimulus in stimuli:
            events = stimulus.pop("data")[()]
            onsets_s = events[:, 0]
            stimulus["data"] = events[(onsets_s > times_s[0]) & (onsets_s < times_s[-1])]
    return target


def write_mirrored_recording(source, target):
    shutil.copy(source, target)
    with h5py.File(target, "a") as file:
        for name, positions in file["nirs/probe"].items():
            if "Pos" in name:
                positions[:, 0] = -positions[:, 0]
    return target


def test_earlier_session_of_same_participant_remains_in_prior(study_directory, replay_with_prior):
    session = replay_with_prior(study_directory / "sub-01_ses-2.snirf", study_directory / "first.npz")
    assert count_prior_trials(session) == TRIAL_COUNT
    assert {row["status"] for row in read_table_rows(session / "trials.csv")} == {"ok"}
    assert not ModelFile.read(session / "model.npz").participants[0].recordings


def test_replay_excludes_only_replayed_session_from_prior(study_directory, replay_with_prior):
    session = replay_with_prior(study_directory / "sub-01_ses-2.snirf", study_directory / "both.npz")
    (actual,) = ModelFile.read(session / "model.npz").participants
    (expected,) = ModelFile.read(study_directory / "first.npz").participants
    np.testing.assert_allclose(actual.means, expected.means, atol=1e-6)
    np.testing.assert_allclose(actual.covariance, expected.covariance, atol=1e-6)
    assert "that recording is excluded" in read_notes(session)


def test_same_recording_is_excluded_in_any_form(study_directory, replay_with_prior, tmp_path, config):
    original = study_directory / "sub-01_ses-1.snirf"
    renamed = Path(shutil.copy(original, tmp_path / "other.snirf"))
    replay(renamed, tmp_path / "session", config)
    export_sessions([tmp_path / "session"], tmp_path / "bids")
    exported = next((tmp_path / "bids").rglob("*.snirf"))
    cases = [
        (renamed, ""),
        (renamed, "[montage]\ndistance_mm = 35\n"),
        (tmp_path / "session", "[trials]\npositive = ['HANV', 'LANV']\nnegative = ['HAPV', 'LAPV']\n"),
        (exported, ""),
        (crop_recording(original, tmp_path / "start.snirf", 0, 0.4), ""),
        (crop_recording(original, tmp_path / "end.snirf", 0.5, 1), ""),
    ]
    for path, settings in cases:
        session = replay_with_prior(path, study_directory / "first.npz", settings)
        assert count_prior_trials(session) == 0, path
    with pytest.raises(AffectloopError, match="both learnt from and tested on"):
        evaluate_inputs([renamed, exported], FAST_EVALUATION_CONFIG)


def test_version_1_prior_excludes_participant_by_id_or_identical_trials(study_directory, replay_with_prior, tmp_path):
    model_file = ModelFile.read(study_directory / "first.npz")
    header = msgspec.structs.replace(model_file.header, format_version=1, positions_mm=msgspec.UNSET)
    statistics = replace(model_file.participants[0], recordings=())
    prior_path = tmp_path / "old.npz"
    prior_path.write_bytes(ModelFile(header, [statistics]).to_bytes())

    same_id_session = replay_with_prior(study_directory / "sub-01_ses-2.snirf", prior_path)
    assert "does not say which recordings it holds" in read_notes(same_id_session)
    assert count_prior_trials(same_id_session) == 0
    for seed, expected_trial_count in [(1, 0), (2, TRIAL_COUNT)]:
        renamed_path = tmp_path / f"x{seed}.snirf"
        shutil.copy(study_directory / f"sub-01_ses-{seed}.snirf", renamed_path)
        session = replay_with_prior(renamed_path, prior_path)
        assert count_prior_trials(session) == expected_trial_count


def test_released_model_file_round_trips_to_same_bytes():
    content = (STORED_DIRECTORY / "release-0.1" / "session" / "model.npz").read_bytes()
    assert ModelFile.from_bytes(content, "model.npz").to_bytes() == content


def test_cohort_exclusion_keeps_other_sessions_unless_by_participant(study_directory):
    both_sessions = ModelFile.read(study_directory / "both.npz").participants
    cohort = read_cohort([study_directory / "sub-01_ses-2.snirf"], CohortReadOptions())
    (second_session,) = cohort.live_participants
    renamed_part = replace(second_session.select_trials(slice(3, 9)), id="renamed")
    for test_participant in (second_session, renamed_part):
        remaining = exclude_cohort(both_sessions, [test_participant], by_participant=False)
        assert [statistics.counts.sum() for statistics in remaining] == [TRIAL_COUNT]
        assert exclude_cohort(both_sessions, [test_participant], by_participant=True) == []
    first_session = ModelFile.read(study_directory / "first.npz").participants
    assert exclude_cohort(first_session, [second_session], by_participant=True) == []


def test_mirrored_recording_is_incompatible_with_original_geometry(study_directory, replay_with_prior, tmp_path):
    mirrored = write_mirrored_recording(study_directory / "sub-01_ses-2.snirf", tmp_path / "mirrored.snirf")
    info = read_session_info(replay_with_prior(mirrored, "shipped"))
    assert info.model.prior_participants == 0
    assert "mirror image" in " ".join(info.notes)
    assert "mirror image" in " ".join(evaluate_inputs([mirrored], FAST_EVALUATION_CONFIG).notes)
    with pytest.raises(AffectloopError, match=r"first\.npz does not fit this signal, as the geometry differs"):
        replay_with_prior(mirrored, study_directory / "first.npz")
    rows = synthetic_cohorts.build_feature_table_rows(synthetic_cohorts.make_cohort(1))
    table_path = synthetic_cohorts.write_csv(tmp_path / "features.csv", rows)
    with pytest.raises(AffectloopError, match="mirrored cannot be pooled with sub-01, as the geometry differs"):
        calibrate([table_path, study_directory / "sub-01_ses-1.snirf", mirrored], tmp_path / "a.npz")


def test_feature_table_scores_are_equal_for_csv_workbook_and_utf16(tmp_path):
    rows = synthetic_cohorts.build_feature_table_rows(synthetic_cohorts.make_cohort(2))
    csv_path = synthetic_cohorts.write_csv(tmp_path / "a.csv", rows)
    workbook_path = write_workbook(tmp_path / "a.xlsx", rows)
    utf16_path = synthetic_cohorts.write_csv(tmp_path / "a.txt", rows, "utf-16", delimiter="\t")
    expected = evaluate_inputs([csv_path], FAST_EVALUATION_CONFIG)
    assert evaluate_inputs([workbook_path], FAST_EVALUATION_CONFIG) == expected
    assert evaluate_inputs([utf16_path], FAST_EVALUATION_CONFIG) == expected
