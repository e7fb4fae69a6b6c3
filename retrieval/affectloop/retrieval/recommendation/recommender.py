"""Choose the next image of a closed loop after each trial's outcome, by the valence posterior and the policy."""

import hashlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from affectloop.core.array_types import BoolArray, Float32Array
from affectloop.core.config.settings import LoopSettings
from affectloop.core.events import Event, Label, Order, Recommendation, Trial, Valence, Viewing
from affectloop.core.session.directory import LoopStart
from affectloop.retrieval.library.reader import LibrarySnapshot
from affectloop.retrieval.participants.likelihood_ratios import compute_log_likelihood_ratios
from affectloop.retrieval.participants.store import DecodedTrial
from affectloop.retrieval.valence.posterior import TrialEvidence, ValenceDistribution, ValencePosteriorModel

RECOMMENDER_TOPICS = ("order", "trial", "valence", "viewing")
_MIN_REPORTED_VALENCE_SHIFT = 0.005  # a smaller one would be printed as 0.00


def compute_allowed_rows(library: LibrarySnapshot, valence_floor: float, excluded_names: Iterable[str]) -> BoolArray:
    """Compute which images a closed loop may show.

    Parameters
    ----------
    library
        The library snapshot.
    valence_floor
        The lowest valence allowed, from -1 to 1. An image without a norm must exceed it by twice the error of the
        valence regression, because its estimate can be far too high.
    excluded_names
        The names of images that must not be shown.

    Returns
    -------
    shape (row,)
        True for each image that is present, reaches `valence_floor` and is not excluded.
    """
    estimate_lower_bound = library.estimated_valence - 2 * library.valence_model.error_sd
    valence_lower_bound = np.where(np.isnan(library.valence), estimate_lower_bound, library.valence)
    allowed_rows = library.is_present & _compare_with_floor(valence_lower_bound, valence_floor)
    allowed_rows[_find_rows(library, excluded_names)] = False
    return np.asarray(allowed_rows)


def _compare_with_floor(valence: Float32Array, valence_floor: float) -> BoolArray:
    """Return whether each `valence` is at least `valence_floor`. A floor of -1 accepts values below the scale too."""
    return np.asarray(np.maximum(valence, -1) >= np.float32(valence_floor))


def resolve_earlier_trials(
    library: LibrarySnapshot, earlier_ratios: Iterable[tuple[str, float]]
) -> list[TrialEvidence]:
    """Convert (image name, log likelihood ratio) pairs to trials by row, omitting images that `library` lacks."""
    trials = []
    for image_name, log_likelihood_ratio in earlier_ratios:
        row = library.find_row(image_name)
        if row is not None:
            trials.append(TrialEvidence(row, log_likelihood_ratio))
    return trials


def hash_earlier_trials(library: LibrarySnapshot, earlier_ratios: Iterable[tuple[str, float]]) -> str:
    """Compute `LoopStart.beliefs_sha256` from the library's fingerprint and the trials of earlier sessions.

    Parameters
    ----------
    library
        The library snapshot at the start of the session.
    earlier_ratios
        The image name and the log likelihood ratio of each trial.

    Returns
    -------
    str
        The SHA-256 digest in hexadecimal.
    """
    trials = resolve_earlier_trials(library, earlier_ratios)
    # This text is a storage format: if it changes, the replay of a stored session is marked as a re-analysis.
    trials_text = ", ".join(f"Felt(row={trial.row!r}, ratio={trial.log_likelihood_ratio!r})" for trial in trials)
    text = f"({library.fingerprint!r}, [{trials_text}])"
    return hashlib.sha256(text.encode()).hexdigest()


def _find_rows(library: LibrarySnapshot, names: Iterable[str]) -> list[int]:
    """Return the rows of those `names` that `library` has."""
    rows = map(library.find_row, names)
    return [row for row in rows if row is not None]


class _SessionTrial(NamedTuple):
    """A decoded trial of the current session, and the library row of its image, or None if the library lacks it."""

    outcome: Valence
    row: int | None


class _Choice(NamedTuple):
    """The image for a slot. `row` is None if the library lacks it. `reason` is stored, so its wording is a format."""

    image_name: str
    row: int | None
    reason: str


class Recommender:
    """Turn the events of one session into recommendations. Only one thread may use it.

    Its choices depend only on `loop_start` and on the order of events within each topic, not on how the topics are
    interleaved. A new instance that receives the same events, after a crash or in a replay, therefore chooses the same.

    Parameters
    ----------
    posterior_model
        The valence model of the library snapshot to choose from.
    settings
        The policy, its target and the valence floor.
    loop_start
        The planned trials, the excluded images, and the evidence from earlier sessions.
    publish
        Called by `handle_event` with each recommendation.
    """

    def __init__(
        self,
        posterior_model: ValencePosteriorModel,
        settings: LoopSettings,
        loop_start: LoopStart,
        publish: Callable[[Recommendation], None],
    ) -> None:
        self._posterior_model = posterior_model
        self._library = posterior_model.library
        self._settings = settings
        self._loop_start = loop_start
        self._publish = publish
        self._available_rows = compute_allowed_rows(self._library, settings.floor, loop_start.excluded)
        self._planned_rows = [self._library.find_row(planned_trial.image) for planned_trial in loop_start.slots]
        self._earlier_trials = resolve_earlier_trials(self._library, loop_start.earlier)
        self._first_trial: int | None = None
        self._decoded_trials: list[_SessionTrial] = []
        self._ratings_by_trial: dict[int, Label | None] = {}
        # Load the vectors and fill the caches now, so that the presenter never waits for that.
        self._cache_neighbours(loop_start.slots[0].image)
        posterior_model.compute_posterior(self._earlier_trials)

    def handle_event(self, event: Event) -> None:
        """Process an event of `RECOMMENDER_TOPICS`. An outcome before a "chosen" slot publishes a recommendation."""
        if isinstance(event, Order):
            self._first_trial = event.first_trial
        elif isinstance(event, Trial):
            self._cache_neighbours(event.image)  # the trial's outcome arrives 12 s later
        elif isinstance(event, Viewing):
            self._ratings_by_trial[event.trial] = event.label
        elif isinstance(event, Valence):
            self._handle_outcome(event)

    def _cache_neighbours(self, image_name: str | None) -> None:
        """Cache the nearest neighbours of the image, if the library has it."""
        row = self._library.find_row(image_name or "")
        if row is not None:
            self._posterior_model.get_nearest_neighbours(row)

    def _handle_outcome(self, outcome: Valence) -> None:
        """Record `outcome`, and publish a recommendation if the next slot has the role "chosen"."""
        shown_row = self._library.find_row(outcome.image or "")
        if shown_row is not None:
            self._available_rows[shown_row] = False
        if outcome.p_positive is not None:
            self._decoded_trials.append(_SessionTrial(outcome, shown_row))
        if self._first_trial is None:
            return
        slots = self._loop_start.slots
        next_slot_index = outcome.trial + 1 - self._first_trial
        if 0 <= next_slot_index < len(slots) and slots[next_slot_index].role == "chosen":
            self._publish(self._build_recommendation(outcome, next_slot_index))

    def _build_recommendation(self, outcome: Valence, slot_index: int) -> Recommendation:
        """Choose the image for the slot after `outcome`, and mark it as unavailable."""
        policy = self._settings.policy
        assert policy != "off"
        posterior = self._compute_posterior(outcome.trial)
        image_name, row, reason = self._choose_image(posterior, slot_index)
        recommendation = Recommendation(
            session=outcome.session, trial=outcome.trial + 1, image=image_name, policy=policy, reason=reason
        )
        if row is not None:
            self._available_rows[row] = False  # even if it is never shown, because the presenter may lack its file
            recommendation.valence = round(posterior.mean.item(row), 3)
            recommendation.valence_sd = round(posterior.sd.item(row), 3)
            valence_shift = recommendation.valence - self._posterior_model.prior.mean.item(row)
            if abs(valence_shift) >= _MIN_REPORTED_VALENCE_SHIFT:
                recommendation.reason = f"{reason} Decoded trials moved it by {valence_shift:+.2f}."
        return recommendation

    def _choose_image(self, posterior: ValenceDistribution, slot_index: int) -> _Choice:
        """Choose the yoked image in a sham, and otherwise the best allowed image, or the planned one if none is."""
        if self._settings.policy == "sham":
            yoked_name = self._loop_start.yoked[slot_index]
            return _Choice(yoked_name, self._library.find_row(yoked_name), "The yoked session showed it here.")
        allowed_rows = self._available_rows & _compare_with_floor(posterior.mean, self._settings.floor)
        # The images planned for later slots are reserved, because they may still be shown.
        reserved_rows = [row for row in self._planned_rows[slot_index + 1 :] if row is not None]
        allowed_rows[reserved_rows] = False
        if not allowed_rows.any():
            planned_name = self._loop_start.slots[slot_index].image
            planned_row = self._planned_rows[slot_index]
            return _Choice(planned_name, planned_row, "It was planned, and no other picture is left.")
        scores, reason = self._score_candidates(posterior)
        best_row = int(np.argmax(np.where(allowed_rows, scores, -np.inf)))
        [entry] = self._library.read_entries([best_row])
        return _Choice(entry.name, best_row, reason)

    def _compute_posterior(self, latest_trial: int) -> ValenceDistribution:
        """Compute the posterior from the earlier sessions and from this session's decoded trials.

        The rating of `latest_trial` follows its image and may arrive before or after its outcome. It is always ignored,
        so that the result does not depend on that order.
        """
        decoded_trials = []
        for outcome, _ in self._decoded_trials:
            rating = self._ratings_by_trial.get(outcome.trial) if outcome.trial < latest_trial else None
            decoded_trials.append(DecodedTrial(p_positive=outcome.p_positive or 0.0, label=outcome.label or rating))
        ratios = compute_log_likelihood_ratios(decoded_trials).tolist() if decoded_trials else []
        evidence = list(self._earlier_trials)
        for trial, ratio in zip(self._decoded_trials, ratios, strict=True):
            if trial.row is not None:
                evidence.append(TrialEvidence(trial.row, ratio))
        return self._posterior_model.compute_posterior(evidence)

    def _score_candidates(self, posterior: ValenceDistribution) -> tuple[Float32Array, str]:
        """Return the policy's score of every image, shape (row,), and the `reason` for recommending the highest."""
        if self._settings.policy == "explore":
            class_uncertainty = 1 - posterior.compute_class_agreement(posterior)
            return class_uncertainty, "How it will feel is least sure."
        target_valence, reason = self._choose_target_valence(posterior)
        return posterior.compute_target_closeness(target_valence), reason

    def _choose_target_valence(self, posterior: ValenceDistribution) -> tuple[float, str]:
        """Return the valence that the policy "steer" or "similar" aims at, and the `reason` that states it."""
        if self._settings.policy == "steer":
            return self._settings.target, f"It is believed nearest the target, {self._settings.target:+.2f}."
        # Only decoded trials count, so an image that was blanked or skipped never becomes the target.
        for outcome, row in reversed(self._decoded_trials):
            if row is not None:
                return posterior.mean.item(row), f"It is believed to feel most like {outcome.image}."
        return 0.0, "No picture has been decoded yet, and it is believed neutral."
