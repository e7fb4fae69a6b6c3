"""Model files, their compatibility with a signal, and excluding test participants from them."""

import io
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from affectloop.core.cap_templates import build_brite24_layout
from affectloop.core.config.settings import DecoderSettings, SignalSettings, TrialSettings
from affectloop.core.errors import ModelError
from affectloop.core.session.feature_table import read_feature_table
from affectloop.decoder.initial_model import SHIPPED_PRIOR_PATH, load_initial_model
from affectloop.decoder.model_file import ModelFile, ModelHeader, build_model_header
from affectloop.decoder.priors.participant_statistics import compute_participant_statistics, exclude_test_participants
from tests.support import synthetic_cohorts

CHANNELS = ("S1_D1", "S2_D1")
MODEL_FILE = ModelFile(
    build_model_header(CHANNELS, SignalSettings()),
    list(map(compute_participant_statistics, synthetic_cohorts.make_cohort(2, channels=CHANNELS))),
)


@pytest.fixture(scope="module")
def nemo_cohort(data_directory):
    return read_feature_table(data_directory / "nemo" / "features.csv", TrialSettings())


def test_model_file_round_trips_to_same_bytes():
    reloaded = ModelFile.from_bytes(MODEL_FILE.to_bytes(), "a")
    np.testing.assert_allclose(reloaded.participants[1].covariance, MODEL_FILE.participants[1].covariance, rtol=1e-6)
    assert reloaded.to_bytes() == MODEL_FILE.to_bytes()


def test_newer_format_version_is_rejected():
    header = msgspec.structs.replace(MODEL_FILE.header, format_version=3)
    content = ModelFile(header, []).to_bytes()
    with pytest.raises(ModelError, match="format version 3, newer"):
        ModelFile.from_bytes(content, "a")


def test_empty_truncated_and_pickled_files_are_rejected():
    pickled = io.BytesIO()
    np.savez(pickled, header=np.array([ModelHeader], dtype=object))
    for content in (b"", MODEL_FILE.to_bytes()[:500], pickled.getvalue()):
        with pytest.raises(ModelError, match="not a model file"):
            ModelFile.from_bytes(content, "a")


@pytest.mark.parametrize(
    ("channels", "signal", "difference"),
    [
        (("S1_D1", "S3_D1"), SignalSettings(), "montage differs.*missing: S3_D1; surplus: S2_D1"),
        (CHANNELS, SignalSettings(short_channel_regression=True), "short_channel_regression = False, not True"),
    ],
)
def test_incompatible_prior_error_names_difference(tmp_path, channels, signal, difference):
    (tmp_path / "a.npz").write_bytes(MODEL_FILE.to_bytes())
    with pytest.raises(ModelError, match=difference):
        load_initial_model(DecoderSettings(priors=("shipped", str(tmp_path / "a.npz"))), channels, signal)


def test_shipped_prior_matches_nemo_and_stores_no_single_trial(nemo_cohort):
    shipped = ModelFile.read(SHIPPED_PRIOR_PATH)
    for stored, participant in zip(shipped.participants, nemo_cohort, strict=True):
        np.testing.assert_allclose(stored.means, compute_participant_statistics(participant).means, atol=1e-6)
        assert stored.counts[stored.counts > 0].min() > 1


@pytest.mark.parametrize("participant_count", [2, 6])
def test_all_copies_of_renamed_participant_are_excluded_from_prior(participant_count):
    first, *others = synthetic_cohorts.make_cohort(participant_count)
    stored = [compute_participant_statistics(participant) for participant in (first, *others)] * 2
    renamed_statistics = compute_participant_statistics(replace(first, id="x"))
    remaining = exclude_test_participants(stored, [renamed_statistics])
    assert [statistics.id for statistics in remaining] == [participant.id for participant in others] * 2


def test_participant_is_excluded_by_id_or_by_covariance_of_half_their_trials(nemo_cohort):
    stored = ModelFile.read(SHIPPED_PRIOR_PATH).participants
    stored_ids = {statistics.id for statistics in stored}
    for participant in nemo_cohort:
        same_id = replace(synthetic_cohorts.make_participant(1), id=participant.id.removeprefix("sub-"))
        renamed_half = replace(participant.select_trials(slice(20)), id="anonymous")
        for test_participant in (same_id, renamed_half):
            remaining = exclude_test_participants(stored, [compute_participant_statistics(test_participant)])
            remaining_ids = {statistics.id for statistics in remaining}
            assert stored_ids - remaining_ids == {participant.id}


def test_stored_preprocessing_identifiers_do_not_change():
    preprocessing = build_model_header(CHANNELS, SignalSettings()).preprocessing
    assert preprocessing["features"] == "mean HbO in 3 windows of 4 s less a 5 s baseline, after TDDR and 0.01-0.1 Hz"
    assert list(preprocessing) == [
        "features",
        "signal.pathlength_factor",
        "signal.short_channel_regression",
        "signal.min_sci",
        "signal.min_pulse",
    ]


def test_default_settings_load_all_participants_of_shipped_prior():
    montage = build_brite24_layout().build_montage()
    model_file = load_initial_model(DecoderSettings(), montage.channel_names, SignalSettings())
    assert len(model_file.participants) == 23
    assert not model_file.notes
