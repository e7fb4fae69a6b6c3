"""Bookkeeping that gives each trial at most one event per topic, and exactly one outcome."""

import time
from collections.abc import Callable
from typing import NamedTuple

from affectloop.core.events import Epoch, Event, Recommendation, Trial, Valence

OutcomeHandler = Callable[[Epoch, Valence], None]


class _PendingEpoch(NamedTuple):
    epoch: Epoch
    arrival_time: float  # `time.perf_counter` at the arrival of its last sample


class TrialLedger:
    """Track which events each trial has had, and which epochs wait for their `Valence`. Not thread-safe.

    Parameters
    ----------
    handle_outcome
        Is called once per trial, with its epoch and its outcome, when `register_event` receives the outcome.
    """

    def __init__(self, handle_outcome: OutcomeHandler) -> None:
        self._handle_outcome = handle_outcome
        self._published_keys: set[tuple[str, int]] = set()  # topic and trial number
        self._pending_by_trial: dict[int, _PendingEpoch] = {}

    @property
    def has_pending_epochs(self) -> bool:
        """Whether an epoch waits for its outcome."""
        return bool(self._pending_by_trial)

    def is_duplicate(self, event: Event) -> bool:
        """Return whether the trial of `event` already has an event of that topic.

        An outcome for a trial without an epoch also counts as a duplicate.
        """
        if isinstance(event, Valence):
            return event.trial not in self._pending_by_trial
        if isinstance(event, Trial | Epoch | Recommendation):
            return (event.topic, event.trial) in self._published_keys
        return False

    def register_event(self, event: Event, arrival_time: float | None = None) -> None:
        """Record that `event` has been published.

        Parameters
        ----------
        event
            An event that is not a duplicate.
        arrival_time
            For an epoch, the `time.perf_counter` at the arrival of its last sample. Defaults to the current time.
        """
        if isinstance(event, Trial | Epoch | Recommendation):
            self._published_keys.add((event.topic, event.trial))
        if isinstance(event, Epoch):
            self._pending_by_trial[event.trial] = _PendingEpoch(event, arrival_time or time.perf_counter())
        elif isinstance(event, Valence):
            pending = self._pending_by_trial.pop(event.trial)
            self._handle_outcome(pending.epoch, event)

    def measure_latency_ms(self, trial: int) -> float:
        """Return the time since the last sample of the pending epoch of `trial` arrived."""
        latency_s = time.perf_counter() - self._pending_by_trial[trial].arrival_time
        return round(latency_s * 1000, 3)

    def list_pending_epochs(self, min_age_s: float) -> list[Epoch]:
        """Return the epochs that have waited at least `min_age_s` for their outcome, oldest first."""
        cutoff_time = time.perf_counter() - min_age_s
        return [pending.epoch for pending in self._pending_by_trial.values() if pending.arrival_time <= cutoff_time]
