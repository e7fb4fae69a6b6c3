"""An SR Research EyeLink, driven through pylink."""

import contextlib
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pylink  # type: ignore[import-not-found]
import pylsl

from affectloop.core.array_types import Float64Array
from affectloop.core.config.settings import TrackerSettings
from affectloop.core.errors import StimulusError
from affectloop.stimulus.interfaces import CalibrationScreen, OperatorReporter
from affectloop.stimulus.trackers import edf_transfer
from affectloop.stimulus.trackers.eyelink_display import EyeLinkDisplay
from affectloop.stimulus.trackers.eyelink_samples import drain_samples

_FIRST_SAMPLE_TIMEOUT_MS = 1000
_SAMPLE_TIMEOUT_S = 2.0
# SR Research's examples wait this long for the parser's last events, and for the host PC to go offline.
_STOP_DELAY_MS = 100
_CLOSE_DELAY_MS = 500


class EyeLinkTracker:
    """Connect to an EyeLink, record from its first calibration on, and transfer its EDF file on `close`.

    Parameters
    ----------
    settings
        The host PC's address, the eyes to track and the sample rate.
    screen
        Shows the calibration targets and the camera image.
    output_directory
        Receives the EDF file.
    earlier_directories
        The output directories of the session's earlier presenters. Files that they did not transfer are transferred.
    should_stop
        Polled during calibration, which ends when it returns True or raises.
    reporter
        Receives the messages for the operator.

    Attributes
    ----------
    rate_hz
        The sample rate that the tracker reports for the current recording; 0 before the first one.

    Raises
    ------
    StimulusError
        From any method, if the link is lost or the host PC reports a failure.
    """

    def __init__(
        self,
        settings: TrackerSettings,
        screen: CalibrationScreen,
        output_directory: Path,
        earlier_directories: Sequence[Path],
        should_stop: Callable[[], bool],
        reporter: OperatorReporter,
    ) -> None:
        self.rate_hz = 0.0
        self._settings = settings
        self._reporter = reporter
        self._is_recording = False
        self._sample_deadline = math.inf
        self._last_event_timestamp = -math.inf
        self._deferred_messages: list[str] = []
        self._connection = _open_connection(settings)
        with contextlib.ExitStack() as cleanup, _translate_errors("could not be configured"):
            cleanup.callback(self._connection.close)
            self._connection.setOfflineMode()  # also ends the recording of a presenter that was killed
            self._recover_files(earlier_directories)
            self._edf_path = self._open_data_file(output_directory)
            self._send_configuration(screen.size_px)
            self._display = EyeLinkDisplay(self._connection, screen, should_stop, reporter.report_warning)
            pylink.openGraphicsEx(self._display)
            cleanup.pop_all()

    def calibrate(self) -> str | None:
        """Run the tracker's setup, and start a new recording block. Return why it is not calibrated, or None."""
        with self._check_link("could not be calibrated"):
            self._stop_recording()
            outcome = self._display.run_setup()
            host_message = (self._connection.getCalibrationMessage() or "").strip()
            self._start_recording()
        summary = f"The eye tracker's calibration {outcome or 'succeeded'}."
        report = self._reporter.report_warning if outcome else self._reporter.report_status
        report(f"{summary} Last result on the host PC: {host_message}" if host_message else summary)
        return summary if outcome else None

    def read_samples(self) -> Float64Array:
        """Return every sample since the last call, as `drain_samples` does."""
        if not self._is_recording:
            return np.empty((0, 3))
        with self._check_link("could not be read"):
            samples = drain_samples(self._connection)
            if pylsl.local_clock() > self._last_event_timestamp:
                self._flush_messages()
        # The tracker sends samples even when it detects no eye, so their absence means that it is not recording.
        if len(samples):
            self._sample_deadline = time.monotonic() + _SAMPLE_TIMEOUT_S
        elif time.monotonic() > self._sample_deadline:
            self._sample_deadline = math.inf
            self._reporter.report_warning(
                f"The EyeLink has sent no sample for {_SAMPLE_TIMEOUT_S:g} s. Check its host PC and cable, then press "
                "C to calibrate and restart its recording."
            )
        return samples

    def send_message(self, text: str, timestamp: float | None = None) -> None:
        """Write `text` to the EDF file.

        With `timestamp`, an LSL time, the message starts with an offset in ms that Data Viewer subtracts from its time.
        display.lag_ms puts that time in the future. Later messages wait for it, so that a trial contains its events.
        """
        with self._check_link("did not accept a message"):
            if timestamp is None:
                self._deferred_messages.append(text)
                if pylsl.local_clock() > self._last_event_timestamp:
                    self._flush_messages()
                return
            self._flush_messages()
            self._last_event_timestamp = timestamp
            offset_ms = round((pylsl.local_clock() - timestamp) * 1000)
            self._connection.sendMessage(f"{offset_ms} {text}")

    def close(self) -> None:
        """End the recording, transfer the EDF file, and disconnect."""
        with contextlib.closing(self._connection), contextlib.ExitStack() as cleanup:
            cleanup.callback(pylink.closeGraphics)
            with self._check_link(f"did not close {self._edf_path.name} on its host PC"):
                self._stop_recording()
                pylink.msecDelay(_CLOSE_DELAY_MS)
                self._connection.closeDataFile()  # its status can be a timeout, so the transfer decides
            edf_transfer.transfer_edf(self._connection, self._edf_path)
        self._reporter.report_status(f"The EyeLink's data file is {self._edf_path}")

    def _recover_files(self, directories: Sequence[Path]) -> None:
        """Transfer the EDF files that earlier presenters reserved in `directories` and did not receive."""
        paths = [path for directory in directories for path in edf_transfer.find_untransferred_files(directory)]
        if paths:
            with contextlib.suppress(RuntimeError):  # the host PC may have closed it when the link ended
                self._connection.closeDataFile()
        for path in paths:
            try:
                edf_transfer.transfer_edf(self._connection, path)
                self._reporter.report_status(f"Recovered the EyeLink's data file of an earlier presenter: {path}")
            except StimulusError as error:
                self._reporter.report_warning(str(error))

    def _open_data_file(self, directory: Path) -> Path:
        """Create an EDF file on the host PC, and return the path in `directory` that it will be transferred to."""
        path = edf_transfer.reserve_edf_path(directory)
        with contextlib.ExitStack() as cleanup, _translate_errors(f"could not create {path.name} on its host PC"):
            cleanup.callback(edf_transfer.release_edf_path, path)
            _check_status(self._connection.openDataFile(path.name))
            cleanup.pop_all()
        return path

    def _send_configuration(self, screen_size_px: tuple[int, int]) -> None:
        """Send the configuration commands. A command that the host PC rejects causes only a warning."""
        width_px, height_px = screen_size_px
        bounds = f"0 0 {width_px - 1} {height_px - 1}"
        host_version = self._connection.getTrackerVersionString()
        for command in _build_commands(self._settings, bounds, host_version):
            try:
                _check_status(self._connection.sendCommand(command))
            except RuntimeError as error:  # models and licences differ in what they support
                self._reporter.report_warning(f'The EyeLink rejected "{command}" ({error}), and keeps its own setting.')
        self._connection.sendMessage(f"DISPLAY_COORDS {bounds}")

    def _start_recording(self) -> None:
        """Start a recording block, wait for its first sample, and update `rate_hz`."""
        self._connection.setOfflineMode()
        # The flags enable samples in the file, events in the file and samples on the link, but no events on the link.
        _check_status(self._connection.startRecording(1, 1, 1, 0))
        self._is_recording = True
        if not self._connection.waitForBlockStart(_FIRST_SAMPLE_TIMEOUT_MS, 1, 0):
            raise RuntimeError(f"no sample within {_FIRST_SAMPLE_TIMEOUT_MS} ms of the start of its recording")
        self._sample_deadline = time.monotonic() + _SAMPLE_TIMEOUT_S
        self.rate_hz = max(0.0, float(self._connection.getSampleRate()))  # MISSING_DATA becomes LSL's irregular rate
        if self.rate_hz != self._settings.rate_hz:
            self._reporter.report_warning(
                f"The EyeLink reports a sample rate of {self.rate_hz:g} Hz, and tracker.rate_hz is "
                f"{self._settings.rate_hz}. Gaze is recorded at the EyeLink's rate."
            )

    def _stop_recording(self) -> None:
        if self._is_recording:
            self._is_recording = False
            pylink.msecDelay(_STOP_DELAY_MS)
            self._flush_messages()
            self._connection.stopRecording()
        self._connection.setOfflineMode()

    def _flush_messages(self) -> None:
        while self._deferred_messages:
            self._connection.sendMessage(self._deferred_messages.pop(0))

    @contextlib.contextmanager
    def _check_link(self, failure: str) -> Iterator[None]:
        """Translate pylink's errors, and raise if the link is lost before or during the block."""
        self._raise_if_disconnected()
        try:
            with _translate_errors(failure):
                yield
        finally:
            self._raise_if_disconnected()

    def _raise_if_disconnected(self) -> None:
        if not self._connection.isConnected():
            raise StimulusError(
                f"The link to the EyeLink at {self._settings.address} was lost. Check its host PC and cable, and start "
                f"`present` again to resume. {edf_transfer.describe_manual_transfer(self._edf_path)}"
            )


def _open_connection(settings: TrackerSettings) -> Any:
    try:
        return pylink.EyeLink(settings.address)
    except RuntimeError as error:
        raise StimulusError(
            f"The EyeLink at {settings.address} does not respond ({error}). Check its host PC, its cable and "
            "tracker.address."
        ) from error


def _build_commands(settings: TrackerSettings, screen_bounds: str, host_version: str | None) -> list[str]:
    """Return the host PC's configuration commands. `screen_bounds` is "left top right bottom", in pixels."""
    sample_fields = "LEFT,RIGHT,GAZE,GAZERES,HREF,PUPIL,AREA,STATUS,BUTTON,INPUT"
    version_match = re.search(r"(\d+)\.\d", host_version or "")
    if version_match and int(version_match[1]) >= 4:  # the EyeLink 1000 added the remote mode's head target
        sample_fields += ",HTARGET"
    if settings.eye == "both":
        eye_commands = ["binocular_enabled = YES"]
    else:
        eye_commands = ["binocular_enabled = NO", f"active_eye = {settings.eye.upper()}"]
    return [
        f"screen_pixel_coords = {screen_bounds}",
        "calibration_type = HV9",  # after screen_pixel_coords, because it computes the targets' positions
        *eye_commands,
        f"sample_rate = {settings.rate_hz}",  # after the eyes, which limit it
        "file_event_filter = LEFT,RIGHT,FIXATION,SACCADE,BLINK,MESSAGE,BUTTON,INPUT",
        f"file_sample_data = {sample_fields}",
        "link_sample_data = LEFT,RIGHT,GAZE,GAZERES,AREA,STATUS",
    ]


def _check_status(status: int | None) -> None:
    """Raise for a status code: pylink reports some failures that way, and others as RuntimeError."""
    if status:
        raise RuntimeError(f"status {status}")


@contextlib.contextmanager
def _translate_errors(failure: str) -> Iterator[None]:
    """Convert pylink's RuntimeError to a StimulusError whose message starts with "The EyeLink" and `failure`."""
    try:
        yield
    except RuntimeError as error:
        raise StimulusError(
            f"The EyeLink {failure} ({error}). Check its host PC, and start `present` again to resume."
        ) from error
