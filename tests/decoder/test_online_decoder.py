import numpy as np
import pytest

from affectloop.core.config.settings import DecoderSettings
from affectloop.core.events import Epoch, Session, Viewing
from affectloop.core.online_accuracy import compute_reliability
from affectloop.core.session.feature_table import CONDITIONS
from affectloop.decoder.evaluation.cohort_scores import evaluate_cohort
from affectloop.decoder.evaluation.config import EvaluationConfig
from affectloop.decoder.initial_model import load_initial_model
from affectloop.decoder.online_decoder import OnlineDecoder
from tests.support import synthetic_cohorts

PARTICIPANT = synthetic_cohorts.make_participant(1)


def make_epochs(participant=PARTICIPANT):
    epochs = []
    for trial_index, features in enumerate(participant.features.tolist()):
        label, arousal = CONDITIONS[participant.condition_indices[trial_index]]
        epochs.append(Epoch(trial=trial_index, onset_s=0.0, features=features, label=label, arousal=arousal))
    return epochs


def decode_events(events, model_name="adaptive", channels=PARTICIPANT.channels):
    """Start a session, pass `events` to a new decoder, and return the outcomes that it publishes."""
    published = []
    initial_model = load_initial_model(DecoderSettings(model_name), channels, None)
    decoder = OnlineDecoder(model_name, initial_model, published.append)
    for event in (Session(state="started", channels=list(channels)), *events):
        decoder.handle_event(event)
    return published


@pytest.mark.parametrize("model", ["adaptive", "paper"])
def test_prediction_is_independent_of_own_label_trial_number_and_image(model):
    altered_epochs = make_epochs()[:21]
    last_epoch = altered_epochs[-1]
    last_epoch.label = "positive" if last_epoch.label == "negative" else "negative"
    last_epoch.arousal = None
    last_epoch.trial = 7
    last_epoch.image = "puppy.jpg"
    expected = decode_events(make_epochs()[:21], model)[-1]
    actual = decode_events(altered_epochs, model)[-1]
    assert expected.p_positive is not None
    assert expected.p_high_arousal is not None
    assert actual.p_positive == expected.p_positive
    assert actual.p_high_arousal == expected.p_high_arousal
    assert actual.reliability == expected.reliability


def test_first_trial_is_predicted_only_with_prior():
    assert 0 < decode_events(make_epochs())[0].p_positive < 1
    assert decode_events(make_epochs(), "paper")[0].reason == "untrained"
    participant_without_prior = synthetic_cohorts.make_participant(1, channels=("S1_D1", "S2_D1"))
    outcomes = decode_events(make_epochs(participant_without_prior), channels=participant_without_prior.channels)
    assert outcomes[0].reason == "untrained"
    assert outcomes[-1].status == "ok"


def test_arousal_is_predicted_only_with_arousal_labels():
    epochs = make_epochs()
    for epoch in epochs:
        if epoch.arousal == "high":
            epoch.features[:20] = [value + 5 for value in epoch.features[:20]]
    for outcome in decode_events(epochs)[20:]:
        assert (outcome.p_high_arousal > 0.5) == (outcome.arousal == "high")
    for epoch in epochs:
        epoch.arousal = None
    assert {outcome.p_high_arousal for outcome in decode_events(epochs)} == {None}


def test_rejected_and_unlabelled_trials_do_not_train_model():
    epochs = make_epochs()[:11]
    rejected_epoch = Epoch(trial=90, onset_s=0.0, label="positive", status="rejected", reason="artefact")
    unlabelled_epoch = Epoch(trial=91, onset_s=0.0, features=[9.0] * 72)
    outcomes = decode_events([*epochs[:10], rejected_epoch, unlabelled_epoch, epochs[10]])
    assert outcomes[10].reason == "artefact"
    assert outcomes[-1] == decode_events(epochs)[-1]


@pytest.mark.parametrize("model", ["adaptive", "paper"])
def test_time_order_evaluation_equals_online_decoding(model):
    outcomes = decode_events(make_epochs(), model)
    p_positive = np.array([outcome.p_positive or 0.5 for outcome in outcomes])
    is_positive = np.array([outcome.label == "positive" for outcome in outcomes])
    online_brier = np.mean((p_positive - is_positive) ** 2)
    initial_model = load_initial_model(DecoderSettings(model), PARTICIPANT.channels, None)
    scores = evaluate_cohort([PARTICIPANT], initial_model, EvaluationConfig(model, "time", permutations=0))["combined"]
    assert scores.brier == pytest.approx(online_brier)


@pytest.mark.parametrize(("effect", "is_above_chance"), [(2, True), (0, False)])
def test_reliability_is_above_chance_only_with_effect(effect, is_above_chance):
    epochs = make_epochs(synthetic_cohorts.make_participant(1, effect))
    reliability = decode_events(epochs)[-1].reliability
    assert reliability.trials == 39
    assert reliability.above_chance == is_above_chance


def test_reliability_accuracy_is_balanced_and_requires_both_classes():
    assert compute_reliability([(True, 0.9)] * 9 + [(False, 0.9)]).accuracy == 0.5
    assert compute_reliability([(True, 0.9)]).accuracy is None


def test_reliability_interval_has_95_percent_coverage():
    true_accuracy = 0.6
    labels = np.arange(22) < 14
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(2000):
        is_correct = rng.random(len(labels)) < true_accuracy
        p_positive = np.where(is_correct, labels, ~labels).astype(float)
        reliability = compute_reliability(zip(labels.tolist(), p_positive.tolist(), strict=True))
        is_covered.append(reliability.low <= true_accuracy <= reliability.high)
    assert 0.93 < np.mean(is_covered) < 0.99


def list_predictions(events):
    return [(outcome.p_positive, outcome.reliability) for outcome in decode_events(events)]


@pytest.mark.parametrize("is_rating_first", [False, True])
def test_self_ratings_train_like_labels_in_either_arrival_order(is_rating_first):
    events = []
    for epoch in make_epochs():
        rating = Viewing(trial=epoch.trial, image="", ending="shown", label=epoch.label)
        epoch.label = None
        events += [rating, epoch] if is_rating_first else [epoch, rating]
    assert list_predictions(events) == list_predictions(make_epochs())
