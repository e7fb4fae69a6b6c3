"""Measure the frame intervals around an image's onset, against a PsychoPy script that loads the image at its onset."""

import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from affectloop.core.config.settings import DisplaySettings
from affectloop.core.events import Order, PlannedTrial
from affectloop.core.images.image_set import StimulusImage
from affectloop.core.markers import Onset
from affectloop.stimulus.interfaces import Scene
from affectloop.stimulus.paradigm import Paradigm
from affectloop.stimulus.trial_runner import TrialRunner
from benchmarks.harness import print_row
from tests.support.paths import DATA_DIRECTORY

IMAGE_COUNT = 30
CONTEXT_FRAME_COUNT = 3
BASELINE_FRAME_COUNT = 15  # of the cross and of the image
LATE_ONSET_FRAMES = 1.5
IAPS_SIZE_PX = (1024, 768)
PARADIGM = Paradigm(
    pictures=IMAGE_COUNT,
    blocks=1,
    balanced=False,
    size_px=(800, 600),
    rest_s=0,
    instruction="",
    drift_correction=False,
    cross_s=0.25,
    gaze_trigger=False,
    picture_s=0.25,
    ratings="off",
    blank_s=0.1,
)


class FlipRecorder:
    """A wrapper of the real screen that records flip times, and a session client that records the onsets' flips."""

    def __init__(self, screen):
        self.screen = screen
        self.flip_times = []
        self.onset_indices = []
        self.frame_interval_s = screen.frame_interval_s
        self.size_px = screen.size_px
        self.load_image = screen.load_image
        self.read_keys = screen.read_keys

    def show_scene(self, scene):
        flip_time = self.screen.show_scene(scene)
        self.flip_times.append(flip_time)
        return flip_time

    def send_marker(self, marker, timestamp):
        if isinstance(marker, Onset):
            self.onset_indices.append(len(self.flip_times) - 1)

    def get_blocking_reason(self, for_trial):
        return None

    def compute_intervals_ms(self):
        """Return the interval before each frame around each onset, shape (onset, 2 * CONTEXT_FRAME_COUNT + 1)."""
        intervals_s = []
        for onset_index in self.onset_indices:
            first_index = onset_index - CONTEXT_FRAME_COUNT - 1
            last_index = onset_index + CONTEXT_FRAME_COUNT
            intervals_s.append(np.diff(self.flip_times[first_index : last_index + 1]))
        return np.array(intervals_s) * 1000


def measure_affectloop(screen, images):
    recorder = FlipRecorder(screen)
    slots = [PlannedTrial(image.name) for image in images]
    order = Order(paradigm="", seed=0, first_trial=1, start_at=1, slots=slots)
    images_by_name = {image.name: image for image in images}
    TrialRunner(PARADIGM, order, images_by_name, recorder, recorder).run()
    return recorder.compute_intervals_ms()


def measure_psychopy_baseline(screen, images):
    from psychopy import visual

    recorder = FlipRecorder(screen)
    stimulus = visual.ImageStim(screen.window, size=PARADIGM.size_px)
    for image in images:
        for _ in range(BASELINE_FRAME_COUNT):
            recorder.show_scene(Scene("cross"))
        stimulus.image = str(image.path)
        recorder.onset_indices.append(len(recorder.flip_times))
        for _ in range(BASELINE_FRAME_COUNT):
            stimulus.draw()
            recorder.show_scene(Scene("blank"))
    return recorder.compute_intervals_ms()


def write_images(output_directory):
    """Write the first OSIE images at the size of IAPS images, and return them as stimuli."""
    source_paths = sorted((DATA_DIRECTORY / "osie" / "images").iterdir())
    images = []
    for source_path in source_paths[:IMAGE_COUNT]:
        output_path = output_directory / source_path.name
        resized_image = Image.open(source_path).resize(IAPS_SIZE_PX)
        resized_image.save(output_path, quality=95)
        images.append(StimulusImage(source_path.name, output_path))
    return images


def print_intervals(name, intervals_ms, frame_interval_s):
    median_cells = [f"{median_ms:.1f}" for median_ms in np.median(intervals_ms, axis=0)]
    onset_intervals_ms = intervals_ms[:, CONTEXT_FRAME_COUNT]
    late_count = np.sum(onset_intervals_ms > 1000 * LATE_ONSET_FRAMES * frame_interval_s)
    print_row(name, *median_cells, f"{late_count} of {IMAGE_COUNT}")


def main():
    if not os.environ.get("DISPLAY"):
        print("Skipped: there is no display. Use xvfb-run.")
        return
    from affectloop.stimulus.display.psychopy_screen import PsychoPyScreen

    screen = PsychoPyScreen(DisplaySettings(), lambda scene, flip_s: None)
    with tempfile.TemporaryDirectory() as temporary_directory:
        images = write_images(Path(temporary_directory))
        pacing = "V-sync" if screen.is_synchronised else "paced by a timer"
        print(f"{screen.size_px}, {1 / screen.frame_interval_s:.0f} Hz, {pacing}\n")
        print("| Median interval before a frame, in ms | -3 | -2 | -1 | Onset | +1 | +2 | +3 | Onsets that were late |")
        print("|---|---|---|---|---|---|---|---|---|")
        baseline_intervals_ms = measure_psychopy_baseline(screen, images)
        print_intervals("PsychoPy, set when due", baseline_intervals_ms, screen.frame_interval_s)
        affectloop_intervals_ms = measure_affectloop(screen, images)
        print_intervals("affectloop", affectloop_intervals_ms, screen.frame_interval_s)
    screen.close()


if __name__ == "__main__":
    main()
