"""Track the participant's recent gaze for the trial logic: the gaze trigger, drift correction and fixations."""

import math

import numpy as np

from affectloop.core.array_types import Float64Array
from affectloop.core.config.settings import TrackerSettings
from affectloop.core.events import Fixation
from affectloop.stimulus.interfaces import EyeTracker, ImagePlacement
from affectloop.stimulus.trackers.fixation_detection import detect_fixations

_SAMPLE_TIMEOUT_S = 0.2  # after this long without a sample, the gaze position is unknown
_DRIFT_WINDOW_S = 0.3
_HISTORY_DURATION_S = 1.0


class GazeMonitor:
    """Buffer a tracker's samples, with positions relative to the screen's centre and corrected for drift.

    Parameters
    ----------
    tracker
        The source of the samples.
    settings
        The radius and the hold time of a central fixation.
    screen_size_px
        The screen's width and height.
    px_per_degree
        Screen pixels per degree of visual angle.

    Attributes
    ----------
    drift_px : shape (2,)
        The tracker's error in x and y at the centre, as last measured. The recording keeps the uncorrected positions.
    """

    def __init__(
        self, tracker: EyeTracker, settings: TrackerSettings, screen_size_px: tuple[int, int], px_per_degree: float
    ) -> None:
        self.tracker = tracker
        self.settings = settings
        self.px_per_degree = px_per_degree
        self.drift_px = np.zeros(2)
        self._screen_centre_px = np.array(screen_size_px) / 2
        self._sample_chunks: list[Float64Array] = []  # each has the shape (sample, 3): LSL time, x and y
        self._last_off_centre_timestamp = -math.inf
        self._last_sample_timestamp = -math.inf

    @property
    def _radius_px(self) -> float:
        """The largest distance from the centre that counts as a central fixation."""
        return self.settings.radius_deg * self.px_per_degree

    def calibrate(self) -> str | None:
        """Reset the drift, and calibrate the tracker. Return why that did not succeed, or None."""
        self.drift_px = np.zeros(2)
        self._sample_chunks = []
        return self.tracker.calibrate()

    def poll_tracker(self, keep_all_samples: bool = False) -> None:
        """Buffer the tracker's new samples. Unless `keep_all_samples` is set, discard those older than a second."""
        samples = self.tracker.read_samples()
        if not len(samples):
            return
        origin_px = self._screen_centre_px + self.drift_px
        samples = samples - [0, *origin_px]
        timestamps, x_px, y_px = samples.T
        is_off_centre = ~(np.hypot(x_px, y_px) <= self._radius_px)  # negated, so that NaN is off centre
        if is_off_centre.any():
            self._last_off_centre_timestamp = timestamps[is_off_centre].max()
        elif timestamps[0] - self._last_sample_timestamp > _SAMPLE_TIMEOUT_S:
            self._last_off_centre_timestamp = timestamps[0]
        self._last_sample_timestamp = timestamps[-1]
        self._sample_chunks.append(samples)
        if not keep_all_samples:
            self._discard_old_chunks()

    def get_latest_position(self, placement: ImagePlacement) -> Float64Array | None:
        """Return the latest x and y as fractions of the image's size from its top left, or None without an eye."""
        if not self._sample_chunks:
            return None
        latest_sample = self._sample_chunks[-1][-1]
        if not np.isfinite(latest_sample).all():
            return None
        position: Float64Array = latest_sample[1:] / placement.displayed_size_px + 0.5
        return position

    def is_fixating_centre(self, timestamp: float) -> bool:
        """Return whether, at the LSL time `timestamp`, gaze has stayed near the centre for `tracker.hold_s`."""
        sample_age_s = timestamp - self._last_sample_timestamp
        if sample_age_s >= _SAMPLE_TIMEOUT_S:
            return False
        hold_duration_s = self._last_sample_timestamp - self._last_off_centre_timestamp
        return bool(hold_duration_s >= self.settings.hold_s)

    def correct_drift(self, timestamp: float) -> bool:
        """Update `drift_px`, assuming that the participant fixated the centre just before the LSL time `timestamp`.

        Return False, and change nothing, if no eye was detected or the total drift would exceed `tracker.radius_deg`.
        """
        recent_samples = self._get_samples_between(timestamp - _DRIFT_WINDOW_S, timestamp)
        recent_positions = recent_samples[:, 1:]
        valid_positions = recent_positions[np.isfinite(recent_positions).all(axis=1)]
        if not len(valid_positions):
            return False
        drift_px = self.drift_px + np.median(valid_positions, axis=0)
        if np.hypot(*drift_px) > self._radius_px:
            return False
        self.drift_px = drift_px
        self._sample_chunks = []
        return True

    def compute_fixations(
        self, onset_timestamp: float, offset_timestamp: float, placement: ImagePlacement
    ) -> list[Fixation]:
        """Detect the fixations while an image was shown.

        Parameters
        ----------
        onset_timestamp, offset_timestamp
            The LSL times at which the image appeared and disappeared.
        placement
            The image's original and displayed size.

        Returns
        -------
        fixations
            Times count from the onset, and positions are in the image file's pixels from its top left. A fixation
            beside the image has coordinates outside its size.
        """
        original_size_px = np.array(placement.original_size_px)
        samples = self._get_samples_between(onset_timestamp, offset_timestamp)
        fixation_rows = detect_fixations(samples, self.px_per_degree)
        fixation_rows[:, :2] = fixation_rows[:, :2].clip(onset_timestamp, offset_timestamp)
        fixations = []
        for start_timestamp, end_timestamp, *screen_position_px in fixation_rows.tolist():
            centred_position_px = screen_position_px * original_size_px / placement.displayed_size_px
            image_position_px = centred_position_px + original_size_px / 2
            x, y = image_position_px.round(1).tolist()
            start_s = round(start_timestamp - onset_timestamp, 4)
            duration_s = round(end_timestamp - start_timestamp, 4)
            fixations.append(Fixation(start_s, duration_s, x, y))
        return fixations

    def _discard_old_chunks(self) -> None:
        """Discard the chunks whose last sample is more than `_HISTORY_DURATION_S` older than the latest sample."""
        oldest_timestamp = self._last_sample_timestamp - _HISTORY_DURATION_S
        while self._sample_chunks[0][-1, 0] < oldest_timestamp:
            del self._sample_chunks[0]

    def _get_samples_between(self, start_timestamp: float, stop_timestamp: float) -> Float64Array:
        """Return the buffered samples between two LSL times, inclusive, shape (sample, 3)."""
        samples = np.vstack([np.empty((0, 3)), *self._sample_chunks])
        timestamps = samples[:, 0]
        selected_samples: Float64Array = samples[(timestamps >= start_timestamp) & (timestamps <= stop_timestamp)]
        return selected_samples
