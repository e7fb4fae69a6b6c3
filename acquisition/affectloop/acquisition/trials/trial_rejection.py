"""The reasons to reject a trial that are known before its epoch is computed."""

import bisect
import math
from typing import NamedTuple

from affectloop.core.events import Epoch, Reason, Trial, TrialEvent, copy_trial_fields
from affectloop.core.features import BASELINE_S, TRIAL_S
from affectloop.core.markers import BadSegment, Onset

TIME_TOLERANCE_S = 1e-6
# The next onset may be this long before a trial's end, as with trials that are planned 12 s apart. No haemodynamic
# response begins so soon.
_ONSET_JITTER_S = 0.25


class Rejection(NamedTuple):
    """Why a trial is not decoded.

    Attributes
    ----------
    reason
        The code in the event's `reason` field.
    detail
        A sentence for the user. It is stored in trials.csv, so rewording one changes the output of a replay.
    """

    reason: Reason
    detail: str


class _SignalGap(NamedTuple):
    start_s: float
    stop_s: float


class _BadInterval(NamedTuple):
    start_s: float
    stop_s: float
    name: str


class _TrialOnset(NamedTuple):
    onset_s: float
    trial_number: int


class RejectionRules:
    """Store the session's gaps, onsets and bad segments, and check a trial's window against them.

    All times are session times.

    Attributes
    ----------
    mismatch
        The rejection of every trial that closes while the signal contradicts the montage or its labels, or None.
    """

    def __init__(self) -> None:
        self.mismatch: Rejection | None = None
        self._gaps: list[_SignalGap] = []
        self._bad_intervals: list[_BadInterval] = []
        self._onsets: list[_TrialOnset] = []  # sorted

    def add_onset(self, onset_s: float, trial_number: int) -> None:
        """Register the onset of a trial, which rejects the other trials whose windows contain it."""
        bisect.insort(self._onsets, _TrialOnset(onset_s, trial_number))

    def remove_onset(self, onset_s: float, trial_number: int) -> None:
        """Remove an onset, if it is registered."""
        onset = _TrialOnset(onset_s, trial_number)
        index = bisect.bisect_left(self._onsets, onset)
        if self._onsets[index : index + 1] == [onset]:
            del self._onsets[index]

    def add_bad_segment(self, start_s: float, segment: BadSegment) -> None:
        """Register an annotation that rejects the trials whose windows it overlaps."""
        self._bad_intervals.append(_BadInterval(start_s, start_s + max(segment.duration_s, 0.0), segment.name))

    def register_discontinuity(self, before_s: float, after_s: float) -> None:
        """Register a step of the signal's time from `before_s` to `after_s`.

        A forward step is a gap. A backward step invalidates the stored gaps and onsets, which are dropped.
        """
        if after_s > before_s:
            self._gaps.append(_SignalGap(before_s, after_s))
        else:
            self._gaps.clear()
            self._onsets.clear()

    def check_trial(self, onset_s: float, trial_number: int, warm_up_end_s: float) -> Rejection | None:
        """Return the first rejection that applies to a trial that has ended, or None.

        Parameters
        ----------
        onset_s, trial_number
            The trial's onset and number.
        warm_up_end_s
            When the warm-up ends. Infinite if there has been no valid sample.
        """
        return (
            self.check_gaps(onset_s)
            or _check_warm_up(onset_s, warm_up_end_s)
            or self.mismatch
            or self._check_overlap(onset_s, trial_number)
            or self._check_bad_segments(onset_s)
        )

    def check_gaps(self, onset_s: float) -> Rejection | None:
        """Return a rejection if a gap overlaps the window of the trial that starts at `onset_s`."""
        for gap in reversed(self._gaps):
            if gap.start_s < onset_s + TRIAL_S - TIME_TOLERANCE_S and gap.stop_s > onset_s - BASELINE_S:
                duration_s = gap.stop_s - gap.start_s
                return Rejection("signal_gap", f"The signal has a hole of {duration_s:,.1f} s in this trial.")
        return None

    def _check_overlap(self, onset_s: float, trial_number: int) -> Rejection | None:
        """Return a rejection if another trial's onset is within this trial's baseline or response window."""
        window_start_s = onset_s - BASELINE_S - TIME_TOLERANCE_S
        first_index = bisect.bisect_left(self._onsets, _TrialOnset(window_start_s, 0))
        # Two candidates suffice, because at most one of them is this trial's own onset.
        for other in self._onsets[first_index : first_index + 2]:
            if other.trial_number != trial_number and other.onset_s < onset_s + TRIAL_S - _ONSET_JITTER_S:
                window = f"{-BASELINE_S:g} to {TRIAL_S:g} s"
                detail = f"Trial {other.trial_number} begins at {other.onset_s - onset_s:+.1f} s, within {window}."
                return Rejection("overlap", detail)
        return None

    def _check_bad_segments(self, onset_s: float) -> Rejection | None:
        window_start_s = onset_s - BASELINE_S + TIME_TOLERANCE_S
        window_stop_s = onset_s + TRIAL_S - TIME_TOLERANCE_S
        for interval in self._bad_intervals:
            if interval.start_s < window_stop_s and interval.stop_s > window_start_s:
                detail = f'The annotation "{interval.name}" covers {interval.start_s:.1f} to {interval.stop_s:.1f} s.'
                return Rejection("bad_segment", detail)
        return None


def check_duration(onset: Onset) -> Rejection | None:
    """Return a rejection if `onset` announces an image that is shown for less than `TRIAL_S`."""
    if onset.duration_s is not None and onset.duration_s < TRIAL_S:
        detail = f"The picture is shown for {onset.duration_s:g} s, and decoding needs {TRIAL_S:g}."
        return Rejection("too_short", detail)
    return None


def build_error_rejection(error: Exception) -> Rejection:
    """Return the rejection of a trial whose processing raised `error`."""
    detail = f"Processing raised {type(error).__name__}. The session's log has the traceback."
    return Rejection("processing_error", detail)


def build_rejected_epoch(trial: Trial, rejection: Rejection, quality: float | None = None) -> Epoch:
    """Return the epoch event of a rejected trial. `quality` is its fraction of good channels, if that is known."""
    return Epoch(
        **copy_trial_fields(trial, TrialEvent),
        status="rejected",
        reason=rejection.reason,
        detail=rejection.detail,
        quality=quality,
    )


def _check_warm_up(onset_s: float, warm_up_end_s: float) -> Rejection | None:
    if warm_up_end_s == math.inf:
        return Rejection("no_signal", "No channel has had any light.")
    if onset_s < warm_up_end_s - TIME_TOLERANCE_S:
        return Rejection("warming_up", f"The trial began {warm_up_end_s - onset_s:.1f} s before the warm-up ended.")
    return None
