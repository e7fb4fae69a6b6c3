"""The demo's participant, who runs the real `TrialRunner` on a simulated clock and produces the device's records."""

import math
from pathlib import Path
from typing import Protocol

import numpy as np

from affectloop.acquisition import (
    BURST_SAMPLE_COUNT,
    START_UP_S,
    TRUE_RATE_HZ,
    Chunk,
    OxySoftSimulator,
    Record,
    SimulatedStudy,
)
from affectloop.console.demo.simulated_preferences import compute_response_amplitude
from affectloop.core.array_types import Float64Array
from affectloop.core.events import Arousal, Fixation, Hold, Order, Viewing
from affectloop.core.images.image_set import StimulusImage, open_image
from affectloop.core.markers import Marker, Onset, PresenterReport
from affectloop.retrieval import LibrarySnapshot, compute_density
from affectloop.stimulus import ImagePlacement, Paradigm, Scene, TrialRunner

_RESPONSE_TIME_RANGE_S = (4.0, 10.0)  # until the space bar is pressed; gives the paper's 22 to 28 s between images
_FIXATION_INTERVAL_FRAMES = 4
_FIXATION_DURATION_S = 0.35
_IMAGE_WIDTH_DEG = 30


class SimulationEnvironment(Protocol):
    """The simulated participant's connection to the session, which runs in real time."""

    def send_record(self, record: Record) -> None:
        """Pass one of the simulated device's records to the session. This may block."""

    def wait_for_recommendation(self, trial: int) -> str | None:
        """Return the image that is recommended for `trial`. Block for it, so that results do not depend on speed."""

    def read_operator_keys(self, is_paused: bool) -> list[str]:
        """Return the operator's commands since the last call, as keys. `is_paused` is True during a pause."""

    def publish_gaze_position(self, trial: int, x: float, y: float) -> None:
        """Publish the gaze position, as fractions of the image's width and height."""


class SimulatedParticipant:
    """Simulate a participant's key presses, fixations and fNIRS signal.

    This is both the `StimulusScreen` and the `SessionClient` of a `TrialRunner`. Each frame advances the simulated
    clock by `frame_interval_s`.

    Parameters
    ----------
    study
        The seed, the montage and the signal model.
    library
        The images that can be shown, with their saliency maps and arousal norms.
    true_valences : shape (row,)
        The participant's valence for each library row.
    warm_up_s
        The duration of acquisition's warm-up, which the first trial waits for.
    environment
        Receives the records, and supplies recommendations and the operator's commands.
    """

    frame_interval_s = 0.1
    size_px = (1920, 1080)
    send_interval_frames = 10  # records are sent at this interval, which limits the lead over the session

    def __init__(
        self,
        study: SimulatedStudy,
        library: LibrarySnapshot,
        true_valences: Float64Array,
        warm_up_s: float,
        environment: SimulationEnvironment,
    ) -> None:
        self._signal_model = study.create_signal_model()
        self._device = OxySoftSimulator(study)
        self._library = library
        self._true_valences = true_valences
        self._environment = environment
        self._rng = np.random.default_rng([study.seed, 3])
        self._warm_up_end_s = START_UP_S + warm_up_s + 1
        rated_arousals = library.arousal[~np.isnan(library.arousal)]
        median_arousal = np.median(rated_arousals) if len(rated_arousals) else 0.0
        self._is_high_arousal = library.arousal > median_arousal
        self._frame_count = 0
        self._scene = Scene("blank")
        self._response_time_s = 0.0
        self._sent_sample_count = 0
        self._pending_markers: list[tuple[float, Marker]] = []
        self._is_paused = False
        self._trial = 0
        self._onset_s = 0.0
        self._fixations: list[Fixation] = []

    @property
    def now_s(self) -> float:
        """The simulated time since the start of the recording."""
        return self._frame_count * self.frame_interval_s

    def run(self, paradigm: Paradigm, order: Order) -> None:
        """Run the trials of `order` with the timing of `paradigm`, and send all records to the environment."""
        for stream_header in self._device.streams:
            self._environment.send_record(stream_header)
        self.send_marker(PresenterReport(order), self.frame_interval_s)
        images = {name: StimulusImage(name, Path(name)) for name in self._library.read_rows_by_name()}
        runner = TrialRunner(paradigm, order, images, screen=self, session_client=self)
        runner.run()
        self._frame_count += self.send_interval_frames
        self._send_records()

    def load_image(self, image: StimulusImage, max_size_px: tuple[int, int]) -> ImagePlacement:
        """Look up the library row, the saliency map and the size of `image`, for the next trial."""
        self._library_row = self._library.get_row(image.name)
        saliency_map = self._library.read_saliency_map(self._library_row)
        self._fixation_density = compute_density(saliency_map).astype(np.float64)
        [entry] = self._library.read_entries([self._library_row])
        self._image_size_px = open_image(Path(entry.path)).size
        return ImagePlacement(self._image_size_px, max_size_px)

    def show_scene(self, scene: Scene) -> float:
        """Advance the clock by one frame of `scene`, and return the simulated time."""
        if self._frame_count % self.send_interval_frames == 0:
            self._send_records()
        self._frame_count += 1
        if scene != self._scene:
            self._scene = scene
            self._response_time_s = self.now_s + self._rng.uniform(*_RESPONSE_TIME_RANGE_S)
        elif scene.kind == "picture" and self._frame_count % _FIXATION_INTERVAL_FRAMES == 0:
            self._simulate_fixation()
        return self.now_s

    def read_keys(self) -> list[str]:
        """Return the operator's commands, and the space bar once the participant has read a text, except in a pause."""
        operator_keys = self._environment.read_operator_keys(self._is_paused)
        is_responding = self._scene.kind == "text" and self.now_s >= self._response_time_s and not self._is_paused
        return [*operator_keys, "space"] if is_responding else operator_keys

    def send_marker(self, marker: Marker, timestamp: float) -> None:
        """Queue `marker` for the device's records.

        An onset also starts a haemodynamic response, and a `Viewing` gets the simulated fixations.
        """
        self._pending_markers.append((timestamp, marker))
        if isinstance(marker, Onset):
            self._start_response(marker, timestamp)
        elif isinstance(marker, PresenterReport):
            body = marker.body
            if isinstance(body, Hold):
                self._is_paused = body.reason == "pause"
            elif isinstance(body, Viewing) and body.size_px:
                width_px, _ = body.size_px
                body.fixations = self._fixations
                body.px_per_degree = width_px / _IMAGE_WIDTH_DEG

    def get_blocking_reason(self, for_trial: bool) -> str | None:
        """Return why a trial must wait, until the warm-up has ended on the simulated clock, and None otherwise."""
        return "The recording is warming up." if for_trial and self.now_s < self._warm_up_end_s else None

    def get_recommendation(self, trial: int) -> str | None:
        """Send the signal so far, and wait for the image that the session then recommends for `trial`."""
        self._send_records()
        return self._environment.wait_for_recommendation(trial)

    def publish_gaze_position(self, trial: int, x: float, y: float) -> None:
        """Publish the gaze position, as fractions of the image's width and height."""
        self._environment.publish_gaze_position(trial, x, y)

    def _start_response(self, onset: Onset, timestamp: float) -> None:
        """Begin a trial, and add the response to the loaded image to the signal model."""
        self._trial = onset.trial or 0
        self._onset_s = timestamp
        self._fixations = []
        amplitude = compute_response_amplitude(self._true_valences[self._library_row])
        arousal: Arousal = "high" if self._is_high_arousal[self._library_row] else "low"
        self._signal_model.add_stimulus(timestamp, amplitude, arousal)

    def _simulate_fixation(self) -> None:
        """Draw a fixation from the image's saliency map, at a uniform position within the drawn cell."""
        map_shape = self._fixation_density.shape
        cumulative_density = self._fixation_density.cumsum()
        flat_index = np.searchsorted(cumulative_density, self._rng.random() * cumulative_density[-1])
        cell_indices = np.unravel_index(flat_index, map_shape)
        position_in_cells = cell_indices + self._rng.random(2)
        y_fraction, x_fraction = (position_in_cells / map_shape).tolist()
        width_px, height_px = self._image_size_px
        fixation = Fixation(
            start_s=round(self.now_s - self._onset_s, 4),
            duration_s=_FIXATION_DURATION_S,
            x=round(x_fraction * width_px, 1),
            y=round(y_fraction * height_px, 1),
        )
        self._fixations.append(fixation)
        self.publish_gaze_position(self._trial, round(x_fraction, 3), round(y_fraction, 3))

    def _send_records(self) -> None:
        """Generate the signal up to the simulated time, in whole bursts, and send it with the pending markers."""
        burst_count = math.ceil((self.now_s * TRUE_RATE_HZ + 1) / BURST_SAMPLE_COUNT)
        stop_index = BURST_SAMPLE_COUNT * burst_count
        if stop_index <= self._sent_sample_count and not self._pending_markers:
            return
        stop_index = max(stop_index, self._sent_sample_count + BURST_SAMPLE_COUNT)
        times_s = np.arange(self._sent_sample_count, stop_index) / TRUE_RATE_HZ
        markers = self._pending_markers
        self._sent_sample_count = stop_index
        self._pending_markers = []
        chunk = Chunk(times_s, self._signal_model.generate_density(times_s))
        for record in self._device.build_records(chunk, markers):
            self._environment.send_record(record)
