"""Closing open trials with an `Epoch` event: each exactly once, and in the order of their numbers."""

import logging
import math

import numpy as np

from affectloop.acquisition.processing.pipeline import Pipeline
from affectloop.acquisition.trials.open_trials import OpenTrial, OpenTrialQueue
from affectloop.acquisition.trials.trial_rejection import (
    TIME_TOLERANCE_S,
    Rejection,
    RejectionRules,
    build_error_rejection,
    build_rejected_epoch,
)
from affectloop.core.events import Alarm, Epoch, Event, Trial, TrialEvent, copy_trial_fields
from affectloop.core.features import TRIAL_S, compute_features
from affectloop.core.montage import Montage

logger = logging.getLogger(__name__)


class EpochExtractor:
    """Extract each open trial's epoch when the signal has passed its end, or reject the trial.

    Parameters
    ----------
    montage
        The session's channels.
    queue
        The open trials, which this class removes as it closes them.
    rules
        The checks that a trial must pass before its epoch is computed.
    """

    def __init__(self, montage: Montage, queue: OpenTrialQueue, rules: RejectionRules) -> None:
        self._open_trials = queue.trials
        self._rules = rules
        self._channel_names = np.array(montage.channel_names)
        self._is_long_channel = np.isin(self._channel_names, montage.long_channel_names)
        self._is_failure_reported = False

    def reject_open_trials(self, rejection: Rejection, ending_by_s: float = math.inf) -> list[Event]:
        """Reject open trials, oldest first, and return their epoch events.

        Parameters
        ----------
        rejection
            Applies to the trials that do not have a rejection already.
        ending_by_s
            Stop at the first trial that has no rejection and ends after this session time. NaN rejects every trial.
        """
        events: list[Event] = []
        trials = self._open_trials
        while trials and (trials[0].rejection or not trials[0].onset_s + TRIAL_S > ending_by_s):
            open_trial = trials.popleft()
            events.append(build_rejected_epoch(open_trial.trial, open_trial.rejection or rejection))
        return events

    def extract_completed_epochs(self, pipeline: Pipeline, now_s: float) -> list[Event]:
        """Close the open trials that are already rejected or have ended, oldest first.

        Parameters
        ----------
        pipeline
            The pipeline that has processed the signal up to `now_s`.
        now_s
            The session time of the latest sample.

        Returns
        -------
        list of Event
            One epoch per closed trial. An exception rejects its trial, and may add an alarm.
        """
        events: list[Event] = []
        trials = self._open_trials
        while trials and (trials[0].rejection or trials[0].onset_s + TRIAL_S <= now_s + TIME_TOLERANCE_S):
            open_trial = trials.popleft()
            try:
                events.append(self._close_trial(pipeline, open_trial))
            except Exception as error:
                events += self.report_failure(f"The epoch of trial {open_trial.trial.trial}", error)
                events.append(build_rejected_epoch(open_trial.trial, build_error_rejection(error)))
        return events

    def report_failure(self, operation: str, error: Exception) -> list[Event]:
        """Log that `operation` raised `error`, and return an alarm if that is the session's first failure.

        Call this from an exception handler, so that the log gets the traceback.
        """
        logger.exception("%s could not be processed.", operation)
        if self._is_failure_reported:
            return []
        self._is_failure_reported = True
        remedy = "Recording continues, but trials may be rejected. Keep the session directory, and report this."
        return [Alarm(code="process", message=f"Processing failed ({error!r}). {remedy}")]

    def _close_trial(self, pipeline: Pipeline, open_trial: OpenTrial) -> Epoch:
        """Return the trial's epoch, which is rejected without being computed if a rule applies."""
        trial = open_trial.trial
        rejection = open_trial.rejection
        if rejection is None:
            rejection = self._rules.check_trial(open_trial.onset_s, trial.trial, pipeline.warm_up.end_s)
        if rejection:
            return build_rejected_epoch(trial, rejection)
        return self._extract_epoch(pipeline, trial, open_trial.onset_s)

    def _extract_epoch(self, pipeline: Pipeline, trial: Trial, onset_s: float) -> Epoch:
        """Compute the trial's epoch. Reject it if too few long channels are good, or if HbO's range is too large."""
        is_good = pipeline.find_good_channels(onset_s)
        is_long_channel_good = is_good[self._is_long_channel]
        good_channel_fraction = round(float(is_long_channel_good.mean()), 3)
        if good_channel_fraction < pipeline.settings.min_good_share:
            detail = f"Only {is_long_channel_good.sum()} of {len(is_long_channel_good)} channels are good."
            return build_rejected_epoch(trial, Rejection("poor_signal", detail), good_channel_fraction)
        response = pipeline.compute_response(onset_s, is_good)
        is_checked = is_good & self._is_long_channel
        peak_to_peak_um = np.ptp(response.hbo, axis=0) * is_checked
        if not peak_to_peak_um.max() <= pipeline.settings.reject_um:  # NaN also rejects the trial
            channel_name = self._channel_names[peak_to_peak_um.argmax()]
            detail = f"HbO spans {peak_to_peak_um.max():.0f} µM in {channel_name}."
            return build_rejected_epoch(trial, Rejection("artefact", detail), good_channel_fraction)
        return Epoch(
            **copy_trial_fields(trial, TrialEvent),
            quality=good_channel_fraction,
            filled=self._channel_names[~is_good].tolist(),
            features=compute_features(response.hbo).tolist(),
            hbo=response.hbo.round(4).tolist(),
            hbr=response.hbr.round(4).tolist(),
        )
