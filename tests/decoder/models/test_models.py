"""The contract that every model meets, and the properties of each model."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from affectloop.decoder.estimator import AdaptiveModel, Classifier, PaperModel
from affectloop.decoder.evaluation.cross_validation import assign_stratified_folds, predict_k_fold
from affectloop.decoder.models.interface import to_probability
from affectloop.decoder.priors.group_prior import AdaptiveHyperparameters
from affectloop.decoder.priors.participant_statistics import compute_participant_statistics
from tests.support import synthetic_cohorts


def build_adaptive_model(participants):
    statistics = [compute_participant_statistics(participant) for participant in participants]
    return AdaptiveModel.from_participants(statistics, "combined", AdaptiveHyperparameters())


MODELS = {
    "paper": PaperModel(),
    "adaptive": build_adaptive_model(synthetic_cohorts.make_cohort(8)),
    "adaptive without prior": build_adaptive_model([]),
}
PARTICIPANT = synthetic_cohorts.make_participant(99, trial_count=120)
FEATURES = PARTICIPANT.features
LABELS = PARTICIPANT.is_positive


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
class TestEveryModel:
    def test_prediction_is_independent_of_unit_row_order_and_other_test_trials(self, model):
        expected = model.fit(FEATURES[:30], LABELS[:30]).predict_log_odds(FEATURES[30:])
        order = np.random.default_rng(0).permutation(30)
        rescaled = FEATURES * 1e-7
        actual = model.fit(rescaled[order], LABELS[order]).predict_log_odds(rescaled[30:33])
        np.testing.assert_allclose(actual, expected[:3], atol=1e-6)

    @pytest.mark.parametrize("trial_count", [12, 100])
    def test_batch_of_label_permutations_equals_separate_fits(self, model, trial_count):
        training_features = FEATURES[:trial_count]
        test_features = FEATURES[100:]
        label_batch = np.random.default_rng(0).permuted(np.tile(LABELS[:trial_count], (3, 1)), axis=1)
        expected = [model.fit(training_features, labels).predict_log_odds(test_features) for labels in label_batch]
        actual = model.fit(training_features, label_batch).predict_log_odds(test_features)
        np.testing.assert_allclose(actual, expected, atol=2e-3)

    def test_strong_effect_opposite_to_group_is_predicted_confidently(self, model):
        participant = synthetic_cohorts.make_participant(5, effect=-3, trial_count=60)
        fitted_model = model.fit(participant.features[:20], participant.is_positive[:20])
        p_positive = to_probability(fitted_model.predict_log_odds(participant.features[20:]))
        assert np.abs(p_positive - participant.is_positive[20:]).mean() < 0.15

    def test_constant_and_duplicate_features_give_finite_log_odds(self, model):
        degenerate_features = FEATURES.copy()
        degenerate_features[:, 0] = 3.0
        degenerate_features[:, 1] = degenerate_features[:, 2]
        for features in (degenerate_features, np.zeros_like(FEATURES)):
            log_odds = model.fit(features[:20], LABELS[:20]).predict_log_odds(features[20:])
            assert np.isfinite(log_odds).all()

    def test_scikit_learn_estimator_gives_same_cross_validated_probabilities(self, model):
        folds = assign_stratified_folds(LABELS, np.random.default_rng(0))
        splitter = PredefinedSplit(folds)
        expected = cross_val_predict(Classifier(model), FEATURES, LABELS, cv=splitter, method="predict_proba")[:, 1]
        actual = to_probability(predict_k_fold(model, FEATURES, LABELS, folds))
        np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize(("trial_count", "effect"), [(7, 0.3), (36, 0.3), (36, 5), (110, 0.3)])
def test_paper_model_equals_scikit_learn(trial_count, effect):
    participant = synthetic_cohorts.make_participant(1, effect, 120)
    training = participant.select_trials(slice(trial_count))
    test_features = participant.features[110:]
    regression = LogisticRegression(alpha=1 / 0.4, class_weight="balanced", tol=1e-10, max_iter=999)
    reference = make_pipeline(StandardScaler(), regression).fit(training.features, training.is_positive)
    expected = reference.predict_proba(test_features)[:, 1]
    fitted_model = PaperModel().fit(training.features, training.is_positive)
    actual = to_probability(fitted_model.predict_log_odds(test_features))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("name", ["adaptive", "adaptive without prior"])
def test_adaptive_model_is_unbiased_by_class_imbalance(name):
    imbalanced_labels = np.arange(30) < 24
    noise_sessions = np.random.default_rng(0).normal(size=(60, 60, 72))
    mean_probabilities = []
    for features in noise_sessions:
        log_odds = MODELS[name].fit(features[:30], imbalanced_labels).predict_log_odds(features[30:])
        mean_probabilities.append(to_probability(log_odds).mean())
    assert np.mean(mean_probabilities) == pytest.approx(0.5, abs=0.03)


def predict_from_prior_only(prior_participants, features):
    fitted_model = build_adaptive_model(prior_participants).fit(FEATURES[:0], LABELS[:0])
    return fitted_model.predict_log_odds(features)


@pytest.mark.parametrize("participant_count", [1, 8])
class TestPriorWithoutLabels:
    new_participant = synthetic_cohorts.make_participant(99, effect=0.6, trial_count=200)

    def test_prior_with_effect_predicts_above_chance(self, participant_count):
        cohort = synthetic_cohorts.make_cohort(participant_count, effect=0.6)
        log_odds = predict_from_prior_only(cohort, self.new_participant.features)
        assert np.mean((log_odds > 0) == self.new_participant.is_positive) > 0.7

    def test_prior_without_effect_predicts_probabilities_near_half(self, participant_count):
        cohort = synthetic_cohorts.make_cohort(participant_count, effect=0)
        log_odds = predict_from_prior_only(cohort, self.new_participant.features)
        assert np.abs(to_probability(log_odds) - 0.5).mean() < 0.05
