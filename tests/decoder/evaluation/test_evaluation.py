"""Cohort evaluation: reference scores, absence of leakage, permutation tests and metrics."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from affectloop.core.config.settings import TrialSettings
from affectloop.core.errors import SettingsError, TableError
from affectloop.core.session.feature_table import CONDITIONS, encode_condition, read_feature_table
from affectloop.decoder.evaluation import cross_validation, metrics
from tests.support import synthetic_cohorts
from tests.support.cohort_evaluation import score_cohort, shuffle_labels

SMALL_MONTAGE_OPTIONS = {"channels": ("S1_D1", "S2_D1", "S3_D1")}


@pytest.fixture(scope="module")
def nemo_cohort(data_directory):
    return read_feature_table(data_directory / "nemo" / "features.csv", TrialSettings())


def test_paper_model_reproduces_reference_scores_on_nemo(nemo_cohort):
    actual = [(scores.accuracy, scores.auc) for scores in score_cohort(nemo_cohort, model="paper").values()]
    np.testing.assert_allclose(actual, [(0.632, 0.680), (0.575, 0.586), (0.591, 0.617)], atol=0.02)


def test_adaptive_model_is_calibrated_and_no_worse_than_paper_model(nemo_cohort):
    scores = score_cohort(nemo_cohort)
    assert scores["combined"].ece <= 0.05
    for metric_name in ("accuracy", "auc"):
        gains = {target: getattr(scores[target].versus_paper, metric_name) for target in scores}
        assert gains["high_arousal"].value >= 0.03
        assert gains["low_arousal"].value > -0.01
        lower_bound, _ = gains["combined"].interval
        assert lower_bound > 0


@pytest.mark.parametrize("protocol", ["kfold", "time", "lopo"])
def test_shuffled_labels_score_at_chance_for_participants_in_shipped_prior(nemo_cohort, protocol):
    cohorts = [shuffle_labels(nemo_cohort, seed) for seed in range(3)]
    all_scores = [score_cohort(cohort, protocol=protocol, shuffles=1)["combined"] for cohort in cohorts]
    assert np.mean([scores.accuracy for scores in all_scores]) == pytest.approx(0.5, abs=0.04)
    assert np.mean([scores.auc for scores in all_scores]) == pytest.approx(0.5, abs=0.04)


def invert_labels(participant):
    opposite_labels = {"positive": "negative", "negative": "positive"}
    opposite_indices = np.array(
        [encode_condition(opposite_labels[condition.label], condition.arousal) for condition in CONDITIONS]
    )
    return replace(participant, condition_indices=opposite_indices[participant.condition_indices])


def test_lopo_in_held_out_groups_does_not_use_own_labels():
    first, *others = synthetic_cohorts.make_cohort(70, effect=1.5, **SMALL_MONTAGE_OPTIONS)
    original_scores = score_cohort([first, *others], protocol="lopo")["combined"].participants
    inverted_scores = score_cohort([invert_labels(first), *others], protocol="lopo")["combined"].participants
    assert len(original_scores) == 70
    assert original_scores[first.id].auc > 0.6
    assert inverted_scores[first.id].auc == pytest.approx(1 - original_scores[first.id].auc)


def test_renamed_participants_are_excluded_from_shipped_prior(nemo_cohort):
    participants = nemo_cohort[:3]
    renamed = [replace(participant, id=f"x{participant.id}") for participant in participants]
    expected_auc = score_cohort(participants, protocol="lopo")["combined"].auc
    assert score_cohort(renamed, protocol="lopo")["combined"].auc == expected_auc


@pytest.mark.parametrize("model", ["adaptive", "paper"])
def test_k_fold_scores_do_not_depend_on_row_order(model):
    participants = synthetic_cohorts.make_cohort(3, **SMALL_MONTAGE_OPTIONS)
    trial_order = np.random.default_rng(0).permutation(40)
    reordered = [participant.select_trials(trial_order) for participant in reversed(participants)]
    expected = score_cohort(participants, model=model, permutations=20)
    assert score_cohort(reordered, model=model, permutations=20) == expected


@pytest.mark.parametrize("model", ["adaptive", "paper"])
@pytest.mark.parametrize("protocol", ["kfold", "time", "lopo"])
def test_effect_is_significant_and_null_distribution_is_centred_on_chance(model, protocol):
    cohort = synthetic_cohorts.make_cohort(5, effect=1.5, **SMALL_MONTAGE_OPTIONS)
    scores = score_cohort(cohort, model=model, protocol=protocol, permutations=99)["combined"]
    assert scores.p_value == 0.01
    lower_bound, upper_bound = scores.chance_interval
    assert lower_bound < 0.5 < upper_bound
    assert np.mean(scores.chance_interval) == pytest.approx(0.5, abs=0.03)


def test_p_values_without_effect_are_approximately_uniform():
    p_values = []
    for first_seed in range(0, 180, 3):
        cohort = [
            synthetic_cohorts.make_participant(seed, effect=0, trial_count=16, **SMALL_MONTAGE_OPTIONS)
            for seed in range(first_seed, first_seed + 3)
        ]
        p_values.append(score_cohort(cohort, permutations=39, shuffles=1)["combined"].p_value)
    assert np.mean(np.array(p_values) <= 0.1) < 0.2
    assert 0.35 < np.mean(p_values) < 0.65


def tune_cohort(cohort, model):
    """Return the tuned hyperparameters of each participant, in order of id."""
    scores = score_cohort(cohort, model=model, tune=6, shuffles=1)["combined"]
    return [participant_scores.tuned for participant_scores in scores.participants.values()]


@pytest.mark.parametrize("model", ["adaptive", "paper"])
def test_tuning_uses_only_other_participants(model):
    first, *others = synthetic_cohorts.make_cohort(3, effect=1, trial_count=16, **SMALL_MONTAGE_OPTIONS)
    replacement = synthetic_cohorts.make_participant(50, effect=3, trial_count=16, **SMALL_MONTAGE_OPTIONS)
    original = tune_cohort([first, *others], model)
    changed = tune_cohort([replace(replacement, id=first.id), *others], model)
    assert original[0] != {}
    assert changed[0] == original[0]
    assert changed[1:] != original[1:]


def test_participant_with_one_class_is_left_out_or_raises_error_if_alone():
    first, second = synthetic_cohorts.make_cohort(2, **SMALL_MONTAGE_OPTIONS)
    one_class = replace(first.select_trials(first.is_positive), id="one-class")
    with pytest.raises(TableError, match="one-class has 20 positive and 0 negative"):
        score_cohort([one_class])
    assert score_cohort([one_class, second])["combined"].left_out == ["one-class"]


@pytest.mark.parametrize("config_fields", [{"protocol": "lopo"}, {"tune": 3}], ids=["lopo", "tune"])
def test_lopo_and_tuning_require_two_participants(config_fields):
    cohort = synthetic_cohorts.make_cohort(1, **SMALL_MONTAGE_OPTIONS)
    with pytest.raises(SettingsError, match="at least 2 participants"):
        score_cohort(cohort, **config_fields)


def test_folds_are_stratified_and_limited_by_smaller_class():
    is_positive = np.arange(30) < 7
    folds = cross_validation.assign_stratified_folds(is_positive, np.random.default_rng(0))
    assert np.bincount(folds[is_positive]).tolist() == [1] * 7
    assert np.ptp(np.bincount(folds[~is_positive])) == 1
    permuted_indices = cross_validation.permute_within_groups(folds, 5, np.random.default_rng(0))
    assert (folds[permuted_indices] == folds).all()


RANDOM_LABELS = np.random.default_rng(0).random(50) < 0.3
TIED_LOG_ODDS = np.random.default_rng(1).integers(-3, 3, 50) + 0.5
DISTINCT_LOG_ODDS = np.random.default_rng(2).normal(size=50) + RANDOM_LABELS


@pytest.mark.parametrize(
    "log_odds",
    [DISTINCT_LOG_ODDS, TIED_LOG_ODDS, np.zeros(50), RANDOM_LABELS - 0.5, 0.5 - RANDOM_LABELS],
    ids=["distinct", "some ties", "all tied", "perfect", "inverted"],
)
def test_auc_equals_scikit_learn(log_odds):
    expected = roc_auc_score(RANDOM_LABELS, log_odds)
    assert metrics.compute_auc(RANDOM_LABELS, log_odds) == pytest.approx(expected, abs=1e-12)


def test_balanced_accuracy_equals_scikit_learn():
    expected = balanced_accuracy_score(RANDOM_LABELS, TIED_LOG_ODDS > 0)
    assert metrics.compute_balanced_accuracy(RANDOM_LABELS, TIED_LOG_ODDS) == pytest.approx(expected)


def test_calibration_error_equals_manual_calculation():
    is_positive = np.array([True, False, True, True])
    p_positive = np.array([0.25, 0.25, 0.95, 0.95])
    calibration_error, bins = metrics.compute_calibration(is_positive, p_positive, np.ones(4))
    assert calibration_error == pytest.approx(0.15)  # the mean of |0.25 - 0.5| and |0.95 - 1|
    assert len(bins) == 2
