"""Routing each marker to the component that it concerns: the onset filter, the open trials or the presenter's state."""

import math

from affectloop.acquisition.trials.clock_validation import MarkerDelayValidator
from affectloop.acquisition.trials.marker_alarms import MarkerAlarms
from affectloop.acquisition.trials.onset_filter import OnsetFilter
from affectloop.acquisition.trials.open_trials import OpenTrialQueue
from affectloop.acquisition.trials.presenter_state import PresenterState
from affectloop.acquisition.trials.received_marker import ReceivedMarker
from affectloop.acquisition.trials.trial_rejection import Rejection, RejectionRules
from affectloop.core.events import Alarm, Event
from affectloop.core.markers import (
    BadSegment,
    MalformedOnset,
    MarkerClockJump,
    OffsetMarker,
    Onset,
    PresenterDisconnected,
    PresenterReport,
    SessionResumed,
)

_UNEXPECTED_MARKER_MESSAGE = (
    "Another program sends markers of trials. While the presenter runs, they are only recorded. Stop that program."
)


class TrialTracker:
    """Turn markers into open trials in `queue`, and into entries of `rules`."""

    def __init__(self, queue: OpenTrialQueue, rules: RejectionRules) -> None:
        self._queue = queue
        self._rules = rules
        self._presenter = PresenterState()
        self._clock_validator = MarkerDelayValidator()
        self._onset_filter = OnsetFilter(queue, rules, self._clock_validator)
        self._alarms = MarkerAlarms()

    @property
    def trial_count(self) -> int:
        """The number of trials so far."""
        return self._queue.total_count

    @property
    def last_trial_number(self) -> int:
        """The highest trial number so far."""
        return self._queue.last_number

    @property
    def open_trial_numbers(self) -> set[int]:
        """The numbers of the trials that have no epoch yet."""
        return {open_trial.trial.trial for open_trial in self._queue.trials}

    @property
    def expects_presenter(self) -> bool:
        """Whether an image is showing, or the presenter's order has further trials."""
        if self._presenter.has_trials_after(self.last_trial_number):
            return True
        return any(open_trial.visible_trial_number for open_trial in self._queue.trials)

    def handle_marker(self, received: ReceivedMarker, time_s: float, now_s: float) -> list[Event]:
        """Pass a marker to the component that handles its type, and return the resulting events.

        Parameters
        ----------
        received
            The marker.
        time_s, now_s
            The session times of its timestamp and of its arrival. Both are NaN if no sample has arrived.
        """
        marker = received.marker
        usable_marker = marker.onset if isinstance(marker, MalformedOnset) else marker
        if self._presenter.is_unexpected(usable_marker, self.last_trial_number):
            return self._alarms.report_once("unexpected_marker", _UNEXPECTED_MARKER_MESSAGE)
        match marker:
            case Onset():
                return self._onset_filter.handle_onset(received, marker, time_s, now_s)
            case MalformedOnset():
                message = f"An onset marker has {marker.problem}, which is left out. docs/markers.md gives the form."
                return self._onset_filter.handle_onset(received, marker.onset, time_s, now_s, field_error=message)
            case OffsetMarker():
                return self._handle_ending(received, marker, time_s, now_s)
            case PresenterReport():
                return self._presenter.handle_report(marker)
            case PresenterDisconnected():
                return self._handle_disconnection()
            case SessionResumed():
                self._presenter.register_disconnection()  # it may have stopped while acquisition was not running
                self._rules.mismatch = None  # the new process checks the signal again
                return self._queue.restore_trials(marker)
            case BadSegment():
                self._rules.add_bad_segment(time_s, marker)
            case MarkerClockJump():
                self._clock_validator.register_marker_jump(marker.ahead_s)
        return []

    def register_discontinuity(self, before_s: float, after_s: float) -> None:
        """Register a gap or a clock jump, at which the signal's time stepped from `before_s` to `after_s`."""
        self._clock_validator.register_signal_jump(after_s - before_s)
        self._rules.register_discontinuity(before_s, after_s)

    def _handle_ending(
        self, received: ReceivedMarker, ending: OffsetMarker, time_s: float, now_s: float
    ) -> list[Event]:
        """Register an image's offset, or open a rejected trial if `ending` is the first marker of its trial."""
        is_skipped = ending.ending == "skipped"
        if ending.trial > self.last_trial_number and (is_skipped or ending.image):
            detail = "The trial was skipped before its picture." if is_skipped else "Its onset's marker was lost."
            onset = Onset(ending.image, trial=ending.trial)
            return self._queue.open_trial(received, onset, time_s, now_s, Rejection("interrupted", detail))
        cause = "taken away" if ending.ending == "shown" else ending.ending
        self._queue.register_image_offset(ending.trial, time_s, cause)
        return []

    def _handle_disconnection(self) -> list[Event]:
        """Reject the trials whose images were showing, and return an alarm if the presenter had not finished."""
        was_expected = self.expects_presenter
        self._presenter.register_disconnection()
        self._queue.register_image_offset(None, -math.inf, "lost with the presenter")
        if not was_expected:
            return []
        remedy = "Recording continues, and `affectloop present` resumes with the next trial."
        return [Alarm(code="marker", cause="presenter_lost", message=f"The presenter has disconnected. {remedy}")]
