"""Recording of a tracker that the presenter drives itself, and that acquisition therefore cannot read."""

from typing import Protocol

from affectloop.core.array_types import Float64Array
from affectloop.stimulus.interfaces import EyeTracker
from affectloop.stimulus.presentation_log import PresentationLog


class LocalTracker(EyeTracker, Protocol):
    """A tracker whose `rate_hz` is valid from its first calibration on."""

    rate_hz: float


class GazeRecorder(Protocol):
    """The destination of a local tracker's samples."""

    def open_gaze_stream(self, rate_hz: float, screen_size_px: tuple[int, int]) -> None:
        """Declare the gaze stream's sample rate and screen size. Call this once, before `record_gaze`."""

    def record_gaze(self, samples: Float64Array) -> None:
        """Record `samples`, shape (sample, 3): LSL time, and x and y in pixels from the screen's top left."""


class RecordedTracker:
    """Forward each sample of `tracker` to `recorder`, and write its calibrations and messages to `log`."""

    def __init__(
        self, tracker: LocalTracker, recorder: GazeRecorder, screen_size_px: tuple[int, int], log: PresentationLog
    ) -> None:
        self._tracker = tracker
        self._recorder = recorder
        self._screen_size_px = screen_size_px
        self._log = log
        self._is_stream_open = False

    def calibrate(self) -> str | None:
        """Calibrate. The first call declares the gaze stream with the rate that the tracker then has."""
        self.read_samples()  # a new recording block empties the tracker's queue
        self._log.write_entry(tracker="calibration begins")
        failure = self._tracker.calibrate()
        self._log.write_entry(tracker="calibration ends", failure=failure, rate_hz=self._tracker.rate_hz)
        if not self._is_stream_open:
            self._is_stream_open = True
            self._recorder.open_gaze_stream(self._tracker.rate_hz, self._screen_size_px)
        return failure

    def read_samples(self) -> Float64Array:
        """Return the new samples, shape (sample, 3), after recording them."""
        samples = self._tracker.read_samples()
        if self._is_stream_open:
            self._recorder.record_gaze(samples)
        return samples

    def send_message(self, text: str, timestamp: float | None = None) -> None:
        """Write `text` to the tracker's data file and to the log."""
        self._tracker.send_message(text, timestamp)
        self._log.write_entry(message=text)

    def close(self) -> None:
        """Record the remaining samples, and close the tracker."""
        try:
            self.read_samples()
        finally:
            self._tracker.close()
        self._log.write_entry(tracker="disconnected")
