"""Filtering onset markers: a duplicate opens no trial, and a marker on the wrong clock opens a rejected one."""

import math

from affectloop.acquisition.trials.clock_validation import MarkerDelayValidator, describe_marker_delay
from affectloop.acquisition.trials.duplicate_markers import (
    SIMULTANEITY_TOLERANCE_S,
    DuplicateDetector,
    KnownOnset,
    MarkerSender,
    resolve_marker_sender,
)
from affectloop.acquisition.trials.marker_alarms import MarkerAlarms
from affectloop.acquisition.trials.open_trials import OpenTrialQueue
from affectloop.acquisition.trials.received_marker import ReceivedMarker
from affectloop.acquisition.trials.trial_rejection import Rejection, RejectionRules, check_duration
from affectloop.core.events import Event
from affectloop.core.markers import Onset

_REPEATED_ONSET_MESSAGE = (
    "An onset marker is sent repeatedly. Only the first of each series starts a trial. "
    "Send it once, with the first frame of the image."
)


class OnsetFilter:
    """Open a trial for each onset marker that is neither a repeat nor a copy, and check its timestamp.

    Parameters
    ----------
    queue
        Receives the new trials.
    rules
        Receives their onsets, so that overlapping trials are rejected.
    clock_validator
        Decides whether a marker is on the signal's clock.
    """

    def __init__(self, queue: OpenTrialQueue, rules: RejectionRules, clock_validator: MarkerDelayValidator) -> None:
        self._queue = queue
        self._rules = rules
        self._clock_validator = clock_validator
        self._duplicates = DuplicateDetector()
        self._alarms = MarkerAlarms()

    def handle_onset(
        self, received: ReceivedMarker, onset: Onset, onset_s: float, now_s: float, field_error: str | None = None
    ) -> list[Event]:
        """Open a trial, unless the marker is a repeat or a copy, and return the resulting events.

        Parameters
        ----------
        received, onset
            The marker, and the usable fields of its onset.
        onset_s, now_s
            The session times of the onset and of the marker's arrival.
        field_error
            The alarm message for a field of the marker that cannot be used.
        """
        sender = resolve_marker_sender(received.stream_id, received.text, onset, received.is_from_event_column)
        is_repeat = self._duplicates.register_marker(sender, onset, onset_s)
        if is_repeat:
            return self._alarms.report_once("repeats", _REPEATED_ONSET_MESSAGE)
        original = self._duplicates.match_copy(sender, onset, received.text, onset_s)
        if original:
            return self._merge_copy(original, received, sender, onset, onset_s)
        duration_rejection = check_duration(onset)
        clock_rejection = None if duration_rejection else self._check_clock(received, onset_s, now_s)
        events = self._queue.open_trial(received, onset, onset_s, now_s, duration_rejection or clock_rejection)
        if clock_rejection is None and math.isfinite(onset_s):
            trial_number = self._queue.last_number
            self._duplicates.add_onset(KnownOnset(trial_number, onset_s, onset, received.text, sender))
            self._rules.add_onset(onset_s, trial_number)
        if field_error:
            events += self._alarms.report_once(field_error, field_error)
        return events

    def _merge_copy(
        self, original: KnownOnset, received: ReceivedMarker, sender: MarkerSender, onset: Onset, onset_s: float
    ) -> list[Event]:
        """Give an open trial the timestamp and the fields of its copy, if the copy is the more reliable marker."""
        delay_s = abs(onset_s - original.time_s)
        open_trial = self._queue.find_trial(original.trial_number)
        if open_trial and not received.clock_error and original.is_superseded_by(sender, onset_s):
            self._rules.remove_onset(original.time_s, original.trial_number)
            self._rules.add_onset(onset_s, original.trial_number)
            original.time_s = onset_s
            original.onset = onset
            original.sender = sender
            open_trial.replace_onset(onset, onset_s)
        if delay_s < SIMULTANEITY_TOLERANCE_S:
            return []
        message = (
            f"Two markers that are {delay_s:.1f} s apart announce trial {original.trial_number}, which begins at "
            f"{original.time_s:.1f} s. Such copies start no trial. To use one stream only, name it in source.markers."
        )
        return self._alarms.report_once("copies", message)

    def _check_clock(self, received: ReceivedMarker, onset_s: float, now_s: float) -> Rejection | None:
        """Return a rejection if the marker's timestamp cannot be used. Its reason is a gap, if the trial has one."""
        if math.isnan(now_s):
            return Rejection("no_signal", "No sample has arrived.")
        if received.is_from_event_column:
            return None
        delay_s = now_s - onset_s
        if self._clock_validator.accept_marker_delay(delay_s) and not received.clock_error:
            return None
        detail = received.clock_error or describe_marker_delay(delay_s)
        return self._rules.check_gaps(onset_s) or Rejection("clock", detail)
