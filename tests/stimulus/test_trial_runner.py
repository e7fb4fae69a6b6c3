"""The trial logic, with a fake screen that records its frames in a list."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from affectloop.core.config.settings import TrackerSettings
from affectloop.core.errors import ImageError
from affectloop.core.events import Hold, Order, PlannedTrial, Viewing
from affectloop.core.images.image_set import StimulusImage
from affectloop.core.markers import OffsetMarker, Onset, PresenterReport
from affectloop.stimulus.interfaces import ImagePlacement
from affectloop.stimulus.paradigm import load_paradigm
from affectloop.stimulus.trackers import eyelink_messages
from affectloop.stimulus.trackers.gaze_monitor import GazeMonitor
from affectloop.stimulus.trial_runner import TrialRunner

FRAME_RATE_HZ = 60
SCREEN_CENTRE_PX = (500, 400)
MAX_FRAME_COUNT = 20000


class FakeTrialEnvironment:
    """A screen, session and eye tracker in one. It presses the space bar after 5 frames of text or 30 of the dot."""

    frame_interval_s = 1 / FRAME_RATE_HZ
    size_px = (1000, 800)

    def __init__(self, on_frame, recommendations, calibration_failures, broken_image):
        self.on_frame = on_frame
        self.recommendations = recommendations
        self.calibration_failures = iter(calibration_failures)
        self.broken_image = broken_image
        self.gaze_position = SCREEN_CENTRE_PX
        self.blocking_reason = None
        self.frame_count = 0
        self.scene_frame_count = 0
        self.last_polled_frame = None
        self.scenes = []
        self.scene_kinds_at_load = []
        self.markers = []
        self.tracker_messages = []
        self.message_timestamps = {}
        self.published_gaze_positions = set()
        self.is_complete = None

    @property
    def scene_kind(self):
        return self.scenes[-1].kind if self.scenes else None

    def load_image(self, image, max_size_px):
        self.scene_kinds_at_load.append(self.scene_kind)
        if image.name == self.broken_image:
            raise ImageError
        return ImagePlacement((400, 300), (800, 600))

    def show_scene(self, scene):
        is_same_scene = bool(self.scenes) and scene == self.scenes[-1]
        self.scene_frame_count = self.scene_frame_count + 1 if is_same_scene else 1
        self.frame_count += 1
        self.scenes.append(scene)
        assert self.frame_count < MAX_FRAME_COUNT
        return self.frame_count / FRAME_RATE_HZ

    def read_keys(self):
        if self.last_polled_frame == self.frame_count:
            return []
        self.last_polled_frame = self.frame_count
        key = self.on_frame(self)
        if key:
            return [key]
        if self.is_at_frame("text", 5) or self.is_at_frame("dot", 30):
            return ["space"]
        return []

    def send_marker(self, marker, timestamp):
        self.markers.append((timestamp, marker))

    def get_blocking_reason(self, for_trial):
        return self.blocking_reason

    def get_recommendation(self, trial):
        return self.recommendations[trial]

    def publish_gaze_position(self, trial, x, y):
        self.published_gaze_positions.add((trial, x, y))

    def calibrate(self):
        self.tracker_messages.append("calibrated")
        return next(self.calibration_failures, None)

    def read_samples(self):
        return np.array([[self.frame_count / FRAME_RATE_HZ, *self.gaze_position]])

    def send_message(self, text, timestamp=None):
        self.tracker_messages.append(text)
        self.message_timestamps[text] = timestamp

    def is_at_frame(self, kind, scene_frame_count, onset_count=None, text=""):
        """Return whether a scene of `kind` with `text` has had that many frames, after `onset_count` image onsets."""
        if self.scene_kind != kind or self.scene_frame_count != scene_frame_count:
            return False
        return text in self.scenes[-1].text and onset_count in (None, len(self.get_markers(Onset)))

    def get_timeline(self):
        """Return the kind and the frame count of each scene."""
        return [(scene.kind, len(list(frames))) for scene, frames in itertools.groupby(self.scenes)]

    def get_frame_counts(self, kind):
        return [frame_count for scene_kind, frame_count in self.get_timeline() if scene_kind == kind]

    def get_markers(self, marker_type):
        return [marker for _, marker in self.markers if isinstance(marker, marker_type)]

    def get_onset_frames(self):
        """Return the number of each image's first frame, counted from 1."""
        return [round(timestamp * FRAME_RATE_HZ) for timestamp, marker in self.markers if isinstance(marker, Onset)]

    def get_reports(self, body_type):
        return [report.body for report in self.get_markers(PresenterReport) if isinstance(report.body, body_type)]

    def count_text_scenes(self, text):
        return sum(text in scene.text for scene, _ in itertools.groupby(self.scenes))

    def count_text_frames(self, text):
        return sum(text in scene.text for scene in self.scenes)


def run_trials(
    on_frame=lambda environment: None,
    paradigm_name="iaps",
    trial_count=2,
    start_at=1,
    has_tracker=False,
    recommendations=None,
    calibration_failures=(),
    broken_image=None,
    **paradigm_overrides,
):
    """Run an order, and return its environment. `on_frame` gets that once per frame, and may return a key to press."""
    environment = FakeTrialEnvironment(on_frame, recommendations, calibration_failures, broken_image)
    planned_trials = [
        PlannedTrial(f"{number}.jpg", "negative", "high", block=1 + number // 3) for number in range(1, trial_count + 1)
    ]
    if recommendations:
        planned_trials[1:] = [PlannedTrial(trial.image, role="chosen") for trial in planned_trials[1:]]
    order = Order(paradigm=paradigm_name, seed=0, first_trial=1, start_at=start_at, slots=planned_trials)
    image_names = [trial.image for trial in planned_trials] + ["a.jpg", "b.jpg"]
    images_by_name = {name: StimulusImage(name, Path()) for name in image_names}
    gaze_monitor = GazeMonitor(environment, TrackerSettings(), environment.size_px, 40.0) if has_tracker else None
    paradigm = replace(load_paradigm(paradigm_name), **paradigm_overrides)
    runner = TrialRunner(paradigm, order, images_by_name, environment, environment, gaze_monitor)
    environment.is_complete = runner.run()
    return environment


def press_at_frame(key, kind, scene_frame_count, onset_count=None):
    """Return an `on_frame` callback that presses `key` whenever `is_at_frame` is true for the other arguments."""
    return lambda environment: key if environment.is_at_frame(kind, scene_frame_count, onset_count) else None


def test_iaps_paradigm_has_published_frame_counts_and_break_between_blocks():
    environment = run_trials(trial_count=3)
    rest_timeline = [("text", 5), ("cross", 3600)]
    trial_timeline = [("text", 5), ("cross", 240), ("picture", 840), ("blank", 6)]
    break_timeline = [("text", 5)]
    expected_timeline = [*rest_timeline, *trial_timeline, *trial_timeline, *break_timeline, *trial_timeline]
    assert environment.get_timeline()[:-1] == expected_timeline
    onset_indices = [frame - 1 for frame in environment.get_onset_frames()]
    assert [environment.scenes[index - 1].kind for index in onset_indices] == ["cross"] * 3
    assert [environment.scenes[index].kind for index in onset_indices] == ["picture"] * 3
    assert environment.get_markers(Onset)[0] == Onset("1.jpg", "negative", "high", 1, 14.0)


def test_emod_paradigm_shows_dot_and_three_second_image():
    environment = run_trials(paradigm_name="emod")
    assert environment.get_timeline()[:-1] == [("dot", 30), ("picture", 180), ("blank", 1)] * 2


def test_images_load_only_before_first_scene_or_during_blank():
    environment = run_trials(trial_count=3)
    assert environment.scene_kinds_at_load == [None, "blank", "blank"]


def test_dropped_frames_are_counted_and_do_not_lengthen_image():
    def drop_frames(environment):
        if environment.is_at_frame("picture", 10, onset_count=1):
            environment.frame_count += 3

    viewings = run_trials(drop_frames).get_reports(Viewing)
    assert [(viewing.dropped_frames, viewing.shown_s) for viewing in viewings] == [(3, 14), (0, 14)]


def test_blank_key_removes_image_on_next_frame_and_pauses():
    environment = run_trials(press_at_frame("b", "picture", 7, onset_count=1), ratings="off")
    assert environment.get_timeline()[4] == ("picture", 7)
    expected_markers = [OffsetMarker(1, "blanked", "1.jpg"), OffsetMarker(2, "shown", "2.jpg")]
    assert environment.get_markers(OffsetMarker) == expected_markers
    assert environment.count_text_scenes("Paused") == 1


def test_pause_key_does_not_end_pause():
    def press_keys(environment):
        if environment.is_at_frame("picture", 7, onset_count=1):
            return "b"
        return "p" if environment.is_at_frame("text", 2, text="Paused") else None

    assert run_trials(press_keys).count_text_frames("Paused") == 5


def test_pause_during_image_waits_for_its_offset():
    environment = run_trials(press_at_frame("p", "picture", 7, onset_count=1), rest_s=0)
    assert [viewing.shown_s for viewing in environment.get_reports(Viewing)] == [14, 14]
    assert environment.count_text_scenes("Paused") == 1


def test_pause_during_cross_restarts_it():
    def press_pause_once(environment):
        return "p" if environment.is_at_frame("cross", 100) and not environment.count_text_scenes("Paused") else None

    environment = run_trials(press_pause_once, rest_s=0, trial_count=1)
    assert environment.get_frame_counts("cross") == [100, 240]


def test_quit_before_image_reports_no_viewing_but_ends_tracker_trial():
    environment = run_trials(press_at_frame("escape", "cross", 9, onset_count=1), rest_s=0, has_tracker=True)
    assert not environment.is_complete
    assert [viewing.trial for viewing in environment.get_reports(Viewing)] == [1]
    expected_messages = ["!V TRIAL_VAR ending aborted", "!V TRIAL_VAR rating .", "TRIAL_RESULT 0"]
    assert environment.tracker_messages[-3:] == expected_messages


def test_resumed_order_begins_at_start_trial_without_rest_period():
    environment = run_trials(trial_count=4, start_at=3)
    assert [(onset.trial, onset.image) for onset in environment.get_markers(Onset)] == [(3, "3.jpg"), (4, "4.jpg")]
    assert environment.get_timeline()[1] == ("cross", 240)


def test_unreadable_image_skips_its_trial():
    viewings = run_trials(broken_image="1.jpg").get_reports(Viewing)
    assert [viewing.ending for viewing in viewings] == ["skipped", "shown"]


def test_image_waits_until_acquisition_is_ready():
    def simulate_outage(environment):
        environment.blocking_reason = "No signal." if 100 < environment.frame_count < 500 else None

    environment = run_trials(simulate_outage, rest_s=0, trial_count=1)
    assert environment.count_text_scenes("No signal.") == 1
    assert environment.get_onset_frames()[0] > 500 + 240


@pytest.mark.parametrize(
    ("mode", "key", "expected_onset_label", "expected_viewing_label"),
    [("labels", "9", None, "positive"), ("labels", "5", None, None), ("record", "9", "negative", None)],
)
def test_ratings_replace_norms_only_in_labels_mode(mode, key, expected_onset_label, expected_viewing_label):
    def press_rating_keys(environment):
        if environment.is_at_frame("picture", 840):
            return "1"  # before the rating scene, so it must be ignored
        return key if environment.is_at_frame("rating", 3) else None

    environment = run_trials(press_rating_keys, ratings=mode, trial_count=1)
    [onset] = environment.get_markers(Onset)
    [viewing] = environment.get_reports(Viewing)
    assert onset.label == expected_onset_label
    assert viewing.label == expected_viewing_label
    assert viewing.rating == int(key)


def test_gaze_trigger_needs_300_ms_of_fixation_and_blink_restarts_it():
    def move_gaze(environment):
        if environment.frame_count < 400:
            environment.gaze_position = (0, 0)
        elif environment.frame_count == 410:
            environment.gaze_position = (np.nan, np.nan)
        else:
            environment.gaze_position = SCREEN_CENTRE_PX

    environment = run_trials(move_gaze, rest_s=0, trial_count=1, has_tracker=True)
    blink_frame = 411
    hold_frame_count = 18
    assert environment.get_onset_frames()[0] == pytest.approx(blink_frame + hold_frame_count + 1, abs=1)
    assert environment.get_reports(Viewing)[0].triggered


def test_gaze_trigger_timeout_offers_calibration_and_restarts_trial():
    def move_gaze_and_calibrate(environment):
        is_recalibrated = environment.tracker_messages.count("calibrated") == 2
        environment.gaze_position = SCREEN_CENTRE_PX if is_recalibrated else (0, 0)
        return "c" if environment.is_at_frame("text", 2, text="does not see") else None

    environment = run_trials(move_gaze_and_calibrate, rest_s=0, trial_count=1, has_tracker=True)
    assert environment.get_frame_counts("cross") == [pytest.approx(840, abs=1), 240]


@pytest.mark.parametrize(("key", "calibration_count"), [("c", 2), ("return", 1), ("start", 1)])
def test_failed_calibration_waits_for_retry_or_acceptance_and_ignores_space(key, calibration_count):
    environment = run_trials(
        press_at_frame(key, "text", 20), trial_count=1, has_tracker=True, calibration_failures=["It was aborted."]
    )
    assert environment.count_text_frames("It was aborted.") == 20
    assert environment.tracker_messages.count("calibrated") == calibration_count
    assert environment.is_complete


def test_tracker_messages_have_timestamps_of_onset_and_offset_markers():
    environment = run_trials(trial_count=1, has_tracker=True)
    expected = [timestamp for timestamp, marker in environment.markers if isinstance(marker, Onset | OffsetMarker)]
    assert [environment.message_timestamps[text] for text in ("picture_onset", "picture_offset")] == expected


def test_drift_over_limit_is_not_corrected():
    def move_gaze(environment):
        environment.gaze_position = (700, 400)

    environment = run_trials(move_gaze, "emod", trial_count=1, has_tracker=True)
    [viewing] = environment.get_reports(Viewing)
    assert viewing.drift_px == (0, 0)
    assert viewing.fixations[0].x == 300
    assert environment.count_text_scenes("does not see") == 1


def test_data_viewer_message_is_one_ascii_line_within_length_limit():
    planned_trial = PlannedTrial("é\nTRIALID 9" + "x" * 200)
    placement = ImagePlacement((4, 3), (800, 600))
    _, image_message = eyelink_messages.build_image_onset_messages(planned_trial, placement, (1920, 1080))
    assert image_message.startswith("!V IMGLOAD CENTER ? TRIALID 9xx")
    assert image_message.endswith("x 960 540 800 600")
    assert len(image_message) == 120


def test_chosen_trial_shows_recommended_or_planned_image_and_reports_choice():
    recommendations = {
        2: "a.jpg",
        3: None,
        4: "a.jpg",  # already shown
        5: "6.jpg",  # planned for a later trial
        6: "excluded.jpg",
    }
    environment = run_trials(trial_count=6, recommendations=recommendations)
    assert [(viewing.image, viewing.choice) for viewing in environment.get_reports(Viewing)] == [
        ("1.jpg", None),
        ("a.jpg", "recommended"),
        ("3.jpg", "late"),
        ("4.jpg", "refused"),
        ("5.jpg", "refused"),
        ("6.jpg", "refused"),
    ]
    assert [onset.label for onset in environment.get_markers(Onset)] == ["negative", None, None, None, None, None]
    # The second blank includes the timeout of 0.5 s for the missing recommendation.
    assert environment.get_frame_counts("blank")[:2] == [6, 31]


def test_start_command_ends_hold_but_not_participant_prompt():
    def press_operator_keys(environment):
        if environment.is_at_frame("text", 2):
            return "start"
        return "p" if environment.is_at_frame("picture", 1, onset_count=1) else None

    environment = run_trials(press_operator_keys)
    assert environment.get_frame_counts("text")[:-1] == [2, 5, 2, 5]
    hold_reasons = [hold.reason for hold in environment.get_reports(Hold)]
    assert hold_reasons == ["start", None, "participant", None, "pause", None, "participant", None]


def test_gaze_position_is_published_as_fractions_of_image_size():
    def move_gaze(environment):
        environment.gaze_position = (300, 550) if environment.scene_kind == "picture" else SCREEN_CENTRE_PX

    environment = run_trials(move_gaze, trial_count=1, has_tracker=True)
    assert environment.published_gaze_positions == {(1, 0.25, 0.75)}
