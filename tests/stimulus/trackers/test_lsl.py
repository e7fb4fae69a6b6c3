import contextlib

import numpy as np
import pylsl
import pytest

from affectloop.core.config.settings import TrackerSettings
from affectloop.core.errors import StimulusError
from affectloop.stimulus.trackers.gaze_columns import select_gaze_columns
from affectloop.stimulus.trackers.lsl import LslTracker
from tests.support.cli_runner import run_periodically, wait_until

TOBII_LABELS = ["left_x", "left_y", "left_pupil", "right_x", "right_y", "right_pupil"]
PUPIL_LABELS = ["confidence", "norm_pos_x", "norm_pos_y"]


def convert_sample(labels, values, **settings):
    columns = select_gaze_columns(labels, len(values), TrackerSettings("lsl", **settings))
    return columns.convert_to_pixels(np.array([values], float), (1000, 800))[0]


def wait_for_position(tracker):
    """Return x and y of the next sample that `tracker` reads."""
    samples = wait_until(lambda: tracker.read_samples().tolist(), 20)
    _, x, y = samples[0]
    return [x, y]


@pytest.mark.parametrize(
    ("labels", "values", "settings", "expected"),
    [
        (TOBII_LABELS, [0.1, 0.2, 3, 0.3, 0.3, 3], {}, [200, 200]),
        (TOBII_LABELS, [np.nan, np.nan, 3, 0.3, 0.3, 3], {}, [300, 240]),
        (TOBII_LABELS, [np.nan] * 6, {}, [np.nan, np.nan]),
        (TOBII_LABELS, [0.1, 0.2, 3, 0.3, 0.3, 3], {"columns": (1, 2)}, [100, 160]),
        (["X", "Y"], [0.1, 0.25], {"columns": ("x", "y")}, [100, 600]),
        ([], [7, 30, 40], {"columns": (2, 3), "units": "pixels"}, [30, 40]),
        ([*PUPIL_LABELS, "x", "y"], [0.9, 0, 0, 0.1, 0.25], {"columns": ("x", "y")}, [100, 600]),
        ([*PUPIL_LABELS, "x", "y"], [0.5, 0, 0, 0.1, 0.25], {"columns": ("x", "y")}, [np.nan, np.nan]),
    ],
)
def test_screen_mapped_columns_convert_to_pixels_from_top_left(labels, values, settings, expected):
    np.testing.assert_allclose(convert_sample(labels, values, **settings), expected)


@pytest.mark.parametrize("columns", [None, ("norm_pos_x", "norm_pos_y"), (2, 3)])
def test_pupil_scene_camera_columns_are_rejected(columns):
    with pytest.raises(StimulusError, match="scene camera"):
        convert_sample(PUPIL_LABELS, [1, 0.5, 0.5], columns=columns)


@pytest.mark.parametrize("columns", [None, ("a", "c"), (0, 1), (2, 3)])
def test_missing_columns_error_lists_stream_labels(columns):
    with pytest.raises(StimulusError, match="but 2 with the labels a, b"):
        convert_sample(["a", "b"], [0.5, 0.5], columns=columns)


def test_tobii_relay_is_read_without_waiting_for_full_chunk(stream_name):
    stream_info = pylsl.StreamInfo(stream_name, "Eyetracker", 6, 600, "float32", stream_name)
    stream_info.set_channel_labels(TOBII_LABELS)
    outlet = pylsl.StreamOutlet(stream_info, chunk_size=1200)
    with contextlib.closing(LslTracker(TrackerSettings("lsl", stream=stream_name), (1000, 800), 30)) as tracker:
        outlet.push_sample([0.25, 0.25, 3, 0.25, 0.25, 3])
        assert wait_for_position(tracker) == [250, 200]


def test_restarted_gaze_stream_is_reconnected_with_new_columns(stream_name):
    def open_outlet(labels):
        stream_info = pylsl.StreamInfo(stream_name, "Gaze", 2, 100, "float32", source_id="".join(labels))
        stream_info.set_channel_labels(labels)
        return pylsl.StreamOutlet(stream_info)

    outlets = [open_outlet(["x", "y"])]
    settings = TrackerSettings("lsl", stream=stream_name, columns=("x", "y"), units="pixels")
    with contextlib.closing(LslTracker(settings, (1, 1), 30)) as tracker:
        outlets[0] = open_outlet(["y", "x"])  # destroys the first outlet
        with run_periodically(lambda: outlets[0].push_sample([1, 2]), 0.01):
            assert wait_for_position(tracker) == [2, 1]
