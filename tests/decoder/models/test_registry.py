"""The model registry. This module defines `DEFINITION`, so the tests can register it as a new model."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

from affectloop.acquisition.simulator.snirf_export import write_study_snirf
from affectloop.acquisition.simulator.study import SimulatedStudy
from affectloop.console.loaders.settings_loader import load_checked_settings
from affectloop.console.replay import replay
from affectloop.console.scoring import evaluate_inputs
from affectloop.core.bus.journal import read_journal
from affectloop.core.errors import SettingsError
from affectloop.core.events import Valence
from affectloop.core.session.directory import JOURNAL_FILE, read_session_info
from affectloop.decoder.evaluation.config import EvaluationConfig
from affectloop.decoder.models.interface import ModelDefinition
from affectloop.decoder.models.logistic_regression import FittedLinearModel
from affectloop.decoder.models.registry import MODEL_MODULES
from tests.support import synthetic_cohorts

UNKNOWN_NAME_PATTERN = r'Unknown decoder model "toy"\. Choose from adaptive, paper'


@dataclass(frozen=True)
class ToyModel:
    """Weights each feature by its covariance with the label."""

    gain: float = 1.0
    has_prior = False

    def fit(self, features, is_positive):
        centre = features.mean(axis=0)
        weights = self.gain * (is_positive - 0.5) @ (features - centre) / len(features)
        return FittedLinearModel(weights, -weights @ centre[:, None])


def build_toy_model(inputs):
    return ToyModel(**inputs.hyperparameters)


DEFINITION = ModelDefinition(title="The toy model", build=build_toy_model, search_space={"gain": (0.1, 10.0)})


@pytest.fixture
def toy_registration(monkeypatch):
    monkeypatch.setitem(MODEL_MODULES, "toy", __name__)


@pytest.fixture
def toy_config_path(config):
    config.write_text(f"{config.read_text('utf-8')}[decoder]\nmodel = 'toy'\n", "utf-8")
    return config


@pytest.fixture
def table_path(tmp_path):
    participants = synthetic_cohorts.make_cohort(3, effect=3, trial_count=16)
    rows = synthetic_cohorts.build_feature_table_rows(participants)
    return synthetic_cohorts.write_csv(tmp_path / "features.csv", rows)


@pytest.fixture(scope="module")
def recording_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("recording") / "sub-01.snirf"
    write_study_snirf(SimulatedStudy(8, 1, effect=6), path)
    return path


def test_registry_does_not_import_numpy():
    program = "import sys; from affectloop.decoder import MODEL_MODULES; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "affectloop.decoder.models.registry" in loaded_modules
    assert "numpy" not in loaded_modules


@pytest.mark.usefixtures("toy_registration")
def test_registered_model_decodes_session_that_opens_after_unregistering(recording_path, toy_config_path, tmp_path):
    directory = tmp_path / "session"
    replay(recording_path, directory, toy_config_path)
    del MODEL_MODULES["toy"]
    outcomes = [event for event in read_journal(directory / JOURNAL_FILE) if isinstance(event, Valence)]
    assert {outcome.model for outcome in outcomes} == {"toy"}
    assert outcomes[0].reason == "untrained"
    assert outcomes[-1].status == "ok"
    info = read_session_info(directory)
    assert info.settings.decoder.model == "toy"
    assert "The toy model learns from nothing" in " ".join(info.notes)


@pytest.mark.usefixtures("toy_registration")
@pytest.mark.parametrize("protocol", ["kfold", "time", "lopo"])
def test_registered_model_is_tuned_evaluated_and_compared_with_baseline(table_path, protocol):
    evaluation_config = EvaluationConfig("toy", protocol, permutations=19, tune=1, shuffles=1)
    scores = evaluate_inputs([table_path], evaluation_config).combined
    assert scores.auc > 0.8
    lower_bound, upper_bound = scores.chance_interval
    assert lower_bound < 0.5 < upper_bound
    assert list(scores.participants["person-1"].tuned) == ["gain"]
    assert np.isfinite(scores.versus_paper.auc.value)


@pytest.mark.usefixtures("toy_registration")
def test_tuning_without_search_space_raises_error(table_path, monkeypatch):
    monkeypatch.setitem(globals(), "DEFINITION", ModelDefinition(title="The toy model", build=build_toy_model))
    with pytest.raises(SettingsError, match='"toy" declares no search space'):
        evaluate_inputs([table_path], EvaluationConfig("toy", tune=1))


def test_unknown_model_name_error_lists_registered_names(recording_path, toy_config_path, tmp_path):
    with pytest.raises(SettingsError, match=rf"lab\.toml: decoder\.model is invalid\. {UNKNOWN_NAME_PATTERN}"):
        load_checked_settings(toy_config_path)
    with pytest.raises(SettingsError, match=UNKNOWN_NAME_PATTERN):
        evaluate_inputs([tmp_path / "absent.csv"], EvaluationConfig("toy"))
    with pytest.raises(SettingsError, match=UNKNOWN_NAME_PATTERN):
        replay(recording_path, tmp_path / "session", toy_config_path)
    assert not (tmp_path / "session").exists()


@pytest.mark.parametrize("arguments", [["run", "--participant", "P01"], ["demo", "--headless"]], ids=["run", "demo"])
def test_command_rejects_unknown_model_before_creating_directory(commands, toy_config_path, tmp_path, arguments):
    message = commands.run_expecting_error(*arguments, "--config", toy_config_path, "--out", tmp_path / "session")
    assert 'Unknown decoder model "toy"' in message
    assert not (tmp_path / "session").exists()
