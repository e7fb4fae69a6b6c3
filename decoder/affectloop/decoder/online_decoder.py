"""The online decoder, which turns each `Epoch` event into a `Valence` event and then trains on the trial's label."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from affectloop.core.array_types import Float64Array
from affectloop.core.events import (
    Epoch,
    Event,
    Label,
    Outcome,
    Session,
    Valence,
    Viewing,
    build_rejected_outcome,
    copy_trial_fields,
)
from affectloop.core.features import build_feature_names
from affectloop.core.online_accuracy import RunningAccuracy
from affectloop.decoder.model_file import ModelFile
from affectloop.decoder.models.interface import (
    MIN_TRIALS_PER_CLASS,
    DecoderModel,
    ModelInputs,
    can_predict,
    has_both_classes,
    to_probability,
)
from affectloop.decoder.models.registry import load_model_definition
from affectloop.decoder.priors.group_prior import DecodingTarget


class _OnlineBinaryClassifier:
    """A binary classifier that is refitted on all its labelled trials whenever one is added.

    Attributes
    ----------
    labels : shape (trial,)
        Whether each training trial is of the positive class.
    """

    def __init__(self, model: DecoderModel, feature_count: int) -> None:
        self._model = model
        self._features = np.empty((0, feature_count))
        self.labels = np.empty(0, dtype=bool)
        self._refit_model()

    def predict(self, features: Float64Array) -> float | None:
        """Return the probability of the positive class for `features`, shape (feature,), or None while untrained."""
        if not self._fitted_model:
            return None
        log_odds = self._fitted_model.predict_log_odds(features[None])
        return float(to_probability(log_odds)[0])

    def add_trial(self, features: Float64Array, is_positive: bool) -> None:
        """Add a training trial with `features`, shape (feature,), and refit the model."""
        self._features = np.vstack([self._features, features])
        self.labels = np.append(self.labels, is_positive)
        self._refit_model()

    def _refit_model(self) -> None:
        is_trainable = can_predict(self._model, self.labels)
        self._fitted_model = self._model.fit(self._features, self.labels) if is_trainable else None


class _UnlabelledTrial(NamedTuple):
    """A decoded trial whose self-rating has not arrived. `p_positive` is None if the model was untrained."""

    features: Float64Array
    p_positive: float | None


class OnlineDecoder:
    """Predicts each trial's valence and arousal, and reads its labels only after the outcome is published.

    The state depends only on the initial model and the events so far, so a new instance that receives the same events
    reaches the same state.

    Parameters
    ----------
    model_name
        A key of `MODEL_MODULES`.
    initial_model
        The prior, and the channels whose features are decoded.
    publish
        Called with the outcome of each epoch, on the thread that calls `handle_event`.
    """

    def __init__(self, model_name: str, initial_model: ModelFile, publish: Callable[[Valence], None]) -> None:
        self._model_name = model_name
        self._initial_model = initial_model
        self._publish = publish
        self._definition = load_model_definition(model_name)
        self._feature_names = build_feature_names(initial_model.header.channels)

    def handle_event(self, event: Event) -> None:
        """Process the next event of a session, of which the first must be the `Session` event "started".

        An `Epoch` is decoded, a `Viewing` supplies a self-rated label, and other events are ignored.
        """
        if isinstance(event, Session) and event.state == "started":
            self._start_session(event)
        elif isinstance(event, Viewing) and event.label:
            self._handle_rating(event.trial, event.label)
        elif isinstance(event, Epoch):
            self._handle_epoch(event)

    def _start_session(self, session: Session) -> None:
        """Reset the state, and select the model's features among those of the session's channels."""
        session_feature_names = build_feature_names(session.channels)
        self._feature_indices = [session_feature_names.index(name) for name in self._feature_names]
        self._valence_classifier = self._build_classifier("combined")
        self._arousal_classifier = self._build_classifier("arousal")
        self._running_accuracy = RunningAccuracy()
        # A self-rating and its trial's epoch arrive in either order. The earlier one is stored here by trial number.
        self._pending_ratings: dict[int, Label] = {}
        self._unlabelled_trials: dict[int, _UnlabelledTrial] = {}

    def _handle_rating(self, trial_number: int, label: Label) -> None:
        """Train on a self-rated trial, or store the label until the trial's epoch arrives."""
        if trial_number in self._unlabelled_trials:
            trial = self._unlabelled_trials.pop(trial_number)
            self._add_labelled_trial(label, trial.features, trial.p_positive)
        else:
            self._pending_ratings[trial_number] = label

    def _handle_epoch(self, epoch: Epoch) -> None:
        """Publish the outcome of `epoch`, and then train on it unless acquisition rejected it."""
        features = np.take(epoch.features, self._feature_indices) if epoch.status == "ok" else None
        outcome = self._predict_outcome(epoch, features)
        outcome.session = epoch.session
        outcome.reliability = self._running_accuracy.compute_reliability()
        self._publish(outcome)
        if features is None:
            return
        label = epoch.label or self._pending_ratings.pop(epoch.trial, None)
        if label:
            self._add_labelled_trial(label, features, outcome.p_positive)
        else:
            self._unlabelled_trials[epoch.trial] = _UnlabelledTrial(features, outcome.p_positive)
        if epoch.arousal:
            self._arousal_classifier.add_trial(features, epoch.arousal == "high")

    def _build_classifier(self, target: DecodingTarget) -> _OnlineBinaryClassifier:
        inputs = ModelInputs(
            target=target,
            prior_participants=self._initial_model.participants,
            prior_tuning=self._initial_model.header.tuning,
        )
        return _OnlineBinaryClassifier(self._definition.build(inputs), len(self._feature_names))

    def _predict_outcome(self, epoch: Epoch, features: Float64Array | None) -> Valence:
        """Return the prediction, or a rejection if the model is untrained or `features` is None (a rejected epoch)."""
        if features is None:
            return self._build_rejection(epoch)
        p_positive = self._valence_classifier.predict(features)
        if p_positive is None:
            return self._build_rejection(epoch)
        # Arousal does not generalise across participants, so it is predicted only once this one has both classes.
        p_high_arousal = None
        if has_both_classes(self._arousal_classifier.labels):
            p_high_arousal = self._arousal_classifier.predict(features)
        return Valence(
            **copy_trial_fields(epoch, Outcome),
            p_positive=p_positive,
            p_high_arousal=p_high_arousal,
            model=self._model_name,
        )

    def _build_rejection(self, epoch: Epoch) -> Valence:
        """Build a rejected outcome, with the epoch's own reason if it has one and "untrained" otherwise."""
        labels = self._valence_classifier.labels
        counts_text = f"{labels.sum()} positive and {(~labels).sum()} negative trials"
        detail = f"The model has {counts_text}, and needs {MIN_TRIALS_PER_CLASS} of each."
        return build_rejected_outcome(epoch, self._model_name, "untrained", detail)

    def _add_labelled_trial(self, label: Label, features: Float64Array, p_positive: float | None) -> None:
        """Train the valence classifier on a trial, and score the earlier prediction `p_positive` if there was one."""
        self._valence_classifier.add_trial(features, label == "positive")
        if p_positive is not None:
            self._running_accuracy.add_prediction(label == "positive", p_positive)
