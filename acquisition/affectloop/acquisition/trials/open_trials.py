"""Trial numbering, and the trials that have started but have no epoch yet."""

import math
from collections import deque
from dataclasses import dataclass

from msgspec.structs import replace

from affectloop.acquisition.trials.received_marker import ReceivedMarker
from affectloop.acquisition.trials.trial_rejection import Rejection, check_duration
from affectloop.core.events import Alarm, Event, Trial
from affectloop.core.features import TRIAL_S
from affectloop.core.markers import Onset, SessionResumed

_FRAME_TOLERANCE_S = 0.1  # an image may be removed this long before the trial's end, to allow for frame timing


@dataclass
class OpenTrial:
    """A trial that has started and has no epoch yet.

    Attributes
    ----------
    trial
        Its event.
    onset_s
        The unrounded session time of its onset, or NaN if it has none.
    visible_trial_number
        The presenter's number for it while its image is shown. None afterwards, or if its marker has no number.
    rejection
        The reason to reject it, if one is known already.
    """

    trial: Trial
    onset_s: float
    visible_trial_number: int | None
    rejection: Rejection | None

    def replace_onset(self, onset: Onset, onset_s: float) -> None:
        """Use the fields and the session time `onset_s` of a more reliable marker of this trial."""
        self.trial = replace(
            self.trial,
            onset_s=_to_event_time_s(onset_s),
            image=onset.image or self.trial.image,
            label=onset.label,
            arousal=onset.arousal or self.trial.arousal,
        )
        self.onset_s = onset_s
        self.visible_trial_number = onset.trial
        self.rejection = self.rejection or check_duration(onset)


class OpenTrialQueue:
    """Number each new trial, and hold it until it is closed.

    Attributes
    ----------
    trials
        The open trials, in the order of their numbers. `epoching.py` removes them from the left.
    total_count
        The number of trials that have been opened, including those that are closed.
    last_number
        The highest trial number so far.
    """

    def __init__(self) -> None:
        self.trials: deque[OpenTrial] = deque()
        self.total_count = 0
        self.last_number = 0

    def find_trial(self, trial_number: int) -> OpenTrial | None:
        """Return the trial with `trial_number`, or None if it is not open."""
        return next((open_trial for open_trial in self.trials if open_trial.trial.trial == trial_number), None)

    def open_trial(
        self, received: ReceivedMarker, onset: Onset, onset_s: float, now_s: float, rejection: Rejection | None
    ) -> list[Event]:
        """Open a trial, with the marker's number if that is unused, and return its event and any alarms.

        Parameters
        ----------
        received, onset
            The marker, and the usable fields of its onset.
        onset_s, now_s
            The session times of the onset and of the marker's arrival.
        rejection
            The reason to reject the trial, if one is known already.
        """
        self.total_count += 1
        self.last_number = max(self.last_number + 1, onset.trial or 0)
        trial = Trial(
            trial=self.last_number,
            onset_s=_to_event_time_s(onset_s),
            image=onset.image,
            label=onset.label,
            arousal=onset.arousal,
            marker=received.text,
            clock_offset_s=received.clock_offset_s,
            arrived_s=_to_event_time_s(now_s),
        )
        self.trials.append(OpenTrial(trial, onset_s, onset.trial, rejection))
        events: list[Event] = [trial]
        if onset.trial not in (None, trial.trial):
            remedy = "Let only one program start trials, with increasing trial numbers."
            message = f"A marker has trial number {onset.trial}, but is recorded as trial {trial.trial}. {remedy}"
            events.append(Alarm(code="marker", message=message))
        if rejection and rejection.reason == "clock":
            remedy = "Timestamp markers and signal with LSL's local_clock(), and send each marker at its onset."
            events.append(Alarm(code="clock", message=f"Trial {trial.trial}: {rejection.detail} {remedy}"))
        return events

    def restore_trials(self, marker: SessionResumed) -> list[Event]:
        """Continue the numbering after a crash, and reopen as rejected the trials whose signal was not recorded."""
        rejection = Rejection("incomplete", "Its signal had not reached the disk when the session crashed.")
        for trial in marker.unrecorded:
            self.trials.append(OpenTrial(trial, onset_s=math.nan, visible_trial_number=None, rejection=rejection))
        self.total_count += len(marker.unrecorded)
        self.last_number = max(self.last_number, marker.last_trial)
        return list(marker.unrecorded)

    def register_image_offset(self, presenter_number: int | None, time_s: float, cause: str) -> None:
        """Register that an image was removed, and reject its trial if that had not ended.

        Parameters
        ----------
        presenter_number
            The presenter's number for the trial, or None for every image that is shown.
        time_s
            The session time of the removal.
        cause
            What happened to the image, for the rejection's detail.
        """
        for open_trial in self.trials:
            if open_trial.visible_trial_number is None:
                continue
            if presenter_number is not None and presenter_number != open_trial.visible_trial_number:
                continue
            open_trial.visible_trial_number = None
            is_early = time_s < open_trial.onset_s + TRIAL_S - _FRAME_TOLERANCE_S
            if is_early and not open_trial.rejection:
                open_trial.rejection = Rejection("interrupted", f"The picture was {cause} before the trial's end.")


def _to_event_time_s(time_s: float) -> float | None:
    """Round `time_s` to microseconds, or return None if it is not finite."""
    return round(time_s, 6) if math.isfinite(time_s) else None
