"""The EyeLink driver against the fake pylink, without a window."""

import contextlib
import importlib
import sys
from collections import deque
from types import SimpleNamespace

import numpy as np
import pylsl
import pytest

from affectloop.core.config.settings import TrackerSettings
from affectloop.core.errors import StimulusError
from affectloop.stimulus.environment_checks import check_eyelink
from affectloop.stimulus.interfaces import KeyPress
from tests.support.cli_runner import parse_json_lines, wait_until
from tests.support.fake_eyelink import FAKE_PYLINK_DIRECTORY

TRACKER_ADDRESS = "127.0.0.1"
CALIBRATION_KEYS = ("c", "space", "space", "escape")


class FakeCalibrationScreen:
    """Record what is drawn, and deliver one key per read, once something has been drawn since `press_keys`."""

    size_px = (1280, 720)

    def __init__(self):
        self.drawn_items = []
        self.pending_key_presses = deque()

    def press_keys(self, keys):
        self.drawn_items = []
        self.pending_key_presses = deque(key if isinstance(key, KeyPress) else KeyPress(key) for key in keys)

    def show_text(self, text):
        self.drawn_items.append(text)

    def show_target(self, x, y):
        self.drawn_items.append((x, y))

    def show_image(self, image, title, caption):
        self.drawn_items.append({"pixels": np.asarray(image), "title": title})

    def read_key_presses(self):
        return [self.pending_key_presses.popleft()] if self.pending_key_presses and self.drawn_items else []

    def get_pointer_position(self):
        return 1000.0, 630.0

    def is_pointer_pressed(self):
        return False


class EyeLinkHarness:
    """Drive an `EyeLinkTracker` against the fake host PC, and collect its messages for the operator."""

    def __init__(self, directory, pylink):
        self.pylink = pylink
        self.host = pylink.host
        self.screen = FakeCalibrationScreen()
        self.directory = directory
        self.warnings = []
        self.statuses = []
        self.should_stop = lambda: False

    def report_warning(self, message):
        self.warnings.append(message)

    def report_status(self, message):
        self.statuses.append(message)

    def connect_tracker(self, directory_name="log", **settings):
        output_directory = self.directory / directory_name
        output_directory.mkdir()
        driver = importlib.import_module("affectloop.stimulus.trackers.eyelink")
        self.tracker = driver.EyeLinkTracker(
            TrackerSettings("eyelink", address=TRACKER_ADDRESS, **settings),
            self.screen,
            output_directory,
            sorted(self.directory.glob("log*")),
            lambda: self.should_stop(),
            self,
        )
        return self.tracker

    def run_calibration(self, keys=CALIBRATION_KEYS):
        self.screen.press_keys(keys)
        return self.tracker.calibrate()

    def read_next_samples(self):
        self.tracker.read_samples()
        return np.array(wait_until(lambda: self.tracker.read_samples().tolist()))

    def read_edf(self, directory_name="log"):
        (path,) = (self.directory / directory_name).iterdir()
        assert path.suffix == ".EDF"
        return parse_json_lines(path.read_text("utf-8"))


@pytest.fixture
def harness(tmp_path, monkeypatch, capsys):
    (tmp_path / "host").mkdir()
    monkeypatch.syspath_prepend(FAKE_PYLINK_DIRECTORY)
    monkeypatch.setenv("FAKE_EYELINK_DIRECTORY", str(tmp_path / "host"))
    yield EyeLinkHarness(tmp_path, importlib.import_module("pylink"))
    for name in list(sys.modules):
        if name == "pylink" or name.startswith("affectloop.stimulus.trackers.eyelink"):
            del sys.modules[name]
    assert "Traceback" not in capsys.readouterr().err  # which the fake prints for an exception in a callback


def test_session_configures_tracker_and_transfers_edf_file(harness):
    tracker = harness.connect_tracker(eye="right")
    assert harness.run_calibration() is None
    tracker.send_message("TRIALID 1")
    tracker.close()
    assert harness.host.settings["screen_pixel_coords"] == "0 0 1279 719"
    assert harness.host.settings["active_eye"] == "RIGHT"
    assert [item for item in harness.screen.drawn_items if isinstance(item, tuple)] == [(639, 359), (127, 71)]
    entries = [entry.get("message") or entry["recording"] for entry in harness.read_edf()]
    assert entries == ["DISPLAY_COORDS 0 0 1279 719", "start", "TRIALID 1", "stop"]
    assert harness.warnings == []
    assert not harness.host.is_connected


@pytest.mark.parametrize("rate_hz", [250, 2000])
def test_every_sample_is_read_once_with_lsl_timestamp(harness, rate_hz):
    tracker = harness.connect_tracker(rate_hz=rate_hz)
    assert tracker.read_samples().shape == (0, 3)
    start = pylsl.local_clock()
    harness.run_calibration()
    chunks = []
    for _ in range(3):
        deadline = pylsl.local_clock() + 0.05
        wait_until(lambda deadline=deadline: pylsl.local_clock() > deadline)
        chunks.append(tracker.read_samples())
    timestamps = np.vstack(chunks)[:, 0]
    assert start - 0.002 < timestamps[0] < deadline - 0.1
    assert deadline - 0.005 < timestamps[-1] < pylsl.local_clock()
    np.testing.assert_allclose(np.diff(timestamps), 1 / rate_hz, atol=0.0002)


@pytest.mark.parametrize(
    ("eye", "left", "right", "expected"),
    [
        ("left", [10, 20], [30, 40], [10, 20]),
        ("right", [10, 20], None, [np.nan, np.nan]),
        ("both", [10, 20], [30, 40], [20, 30]),
        ("both", None, [30, 40], [30, 40]),
        ("both", None, None, [np.nan, np.nan]),
    ],
)
def test_position_is_mean_of_detected_tracked_eyes(harness, eye, left, right, expected):
    harness.host.gaze = {"LEFT": left, "RIGHT": right}
    harness.connect_tracker(eye=eye)
    harness.run_calibration()
    np.testing.assert_equal(harness.read_next_samples()[-1, 1:], expected)


def test_unsupported_rate_gives_actual_rate_and_warning(harness):
    harness.host.max_rate_hz = 500
    tracker = harness.connect_tracker(rate_hz=1000)
    harness.run_calibration()
    assert tracker.rate_hz == 500
    assert "sample rate of 500 Hz, and tracker.rate_hz is 1000" in harness.warnings[-1]


def test_model_without_head_target_is_configured_without_it(harness):
    harness.host.version = "EYELINK II 2.31"
    harness.connect_tracker(rate_hz=500)
    assert "GAZE" in harness.host.settings["file_sample_data"]
    assert harness.warnings == []


@pytest.mark.parametrize(
    ("keys", "result", "expected"),
    [
        (["escape"], 0, "was not run"),
        (["c", "space", "escape", "escape"], 0, "aborted"),
        (CALIBRATION_KEYS, -1, "failed"),
        (["c", "space", "space", "c", "escape", "escape"], 0, "aborted"),
    ],
)
def test_unsuccessful_calibration_is_returned_and_reported(harness, keys, result, expected):
    harness.host.calibration_result = result
    harness.connect_tracker()
    assert expected in harness.run_calibration(keys)
    assert expected in harness.warnings[-1]


def test_second_calibration_has_own_outcome_and_recording_block(harness):
    tracker = harness.connect_tracker()
    assert harness.run_calibration(["c", "escape", *CALIBRATION_KEYS]) is None
    assert "was not run" in harness.run_calibration(["escape"])
    assert len(harness.read_next_samples())
    tracker.close()
    assert [entry["recording"] for entry in harness.read_edf() if "recording" in entry] == ["start", "stop"] * 2


def test_setup_forwards_keys_with_modifiers_and_consumes_all(harness):
    harness.connect_tracker()
    harness.run_calibration(
        [KeyPress("left", frozenset({"alt", "numlock"})), "lalt", "equal", "f10", "escape", "escape"]
    )
    assert harness.host.keys == [(0x4B00, 0x100), (ord("+"), 0), (0x4400, 0), (27, 0)]
    assert not harness.screen.pending_key_presses


def test_camera_image_has_palette_cross_hairs_and_title(harness):
    harness.connect_tracker()
    harness.run_calibration(["return", "return", "escape"])
    (frame,) = (item for item in harness.screen.drawn_items if isinstance(item, dict))
    expected_colours = {
        (5, 5): [0, 0, 255],  # the palette's order, and the first line at the top
        (180, 150): [20, 20, 20],
        (160, 160): [255, 255, 255],
        (192, 108): [0, 255, 0],
        (192, 80): [255, 0, 0],
        (301, 280): [255, 0, 0],  # the pointer
        (100, 20): [150, 150, 150],  # no line for a reflection that is not found
    }
    assert {(x, y): frame["pixels"][y, x].tolist() for x, y in expected_colours} == expected_colours
    assert frame["title"] == "RIGHT, Pupil: 102, CR: 215"


@pytest.mark.parametrize("keys", [[], ["return"], ["c"]])
def test_stop_request_ends_menu_camera_image_and_calibration(harness, keys):
    tracker = harness.connect_tracker()
    polls = iter([False] * 3)
    harness.should_stop = lambda: next(polls, True)
    assert harness.run_calibration(keys)
    tracker.close()
    assert harness.read_edf()


@pytest.mark.parametrize("failing_callback", ["should_stop", "show_target"])
def test_callback_exception_ends_setup_and_is_raised(harness, failing_callback):
    def raise_error(*arguments):
        raise StimulusError("The session has ended.")

    tracker = harness.connect_tracker()
    callback_owner = harness if failing_callback == "should_stop" else harness.screen
    setattr(callback_owner, failing_callback, raise_error)
    with pytest.raises(StimulusError, match="session has ended"), contextlib.closing(tracker):
        harness.run_calibration(["c"])
    assert harness.read_edf()


def test_message_offset_gives_event_time_and_later_messages_wait_for_it(harness, monkeypatch):
    tracker = harness.connect_tracker()
    harness.run_calibration()
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(pylsl, "local_clock", lambda: clock.now)
    tracker.send_message("picture_onset", 99.997)
    tracker.send_message("picture_offset", 100.025)
    tracker.send_message("TRIAL_RESULT 0")

    def read_last_messages():
        tracker.read_samples()
        entries = parse_json_lines(harness.host.get_open_file().read_text("utf-8"))
        return [entry.get("message") for entry in entries[2:]]  # after DISPLAY_COORDS and the recording's start

    assert read_last_messages() == ["3 picture_onset", "-25 picture_offset"]
    clock.now = 100.03
    assert read_last_messages()[2:] == ["TRIAL_RESULT 0"]


def test_stopped_recording_is_reported_once_and_restarted_by_calibration(harness, monkeypatch):
    tracker = harness.connect_tracker()
    monkeypatch.setattr(sys.modules[type(tracker).__module__], "_SAMPLE_TIMEOUT_S", 0.01)
    harness.run_calibration()
    harness.host.is_recording = False
    wait_until(lambda: len(tracker.read_samples()) or harness.warnings)
    tracker.read_samples()
    [warning] = harness.warnings
    assert "no sample" in warning
    harness.run_calibration()
    assert len(harness.read_next_samples())


def test_unreachable_tracker_error_names_address_and_leaves_no_file(harness):
    harness.host.is_reachable = False
    with pytest.raises(StimulusError, match=f"at {TRACKER_ADDRESS} does not respond"):
        harness.connect_tracker()
    assert not list((harness.directory / "log").iterdir())


@pytest.mark.parametrize("fault", ["lost link", "exception", "truncation", "killed"])
def test_untransferred_file_is_reported_and_recovered_by_next_presenter(harness, fault):
    tracker = harness.connect_tracker()
    harness.run_calibration()
    tracker.send_message("TRIALID 1")
    host_name = harness.host.get_open_file().name
    if fault == "lost link":
        harness.host.is_connected = False
        with pytest.raises(StimulusError, match="was lost"):
            tracker.read_samples()
    if fault == "killed":
        harness.pylink.closeGraphics()
    else:
        harness.host.transfer_fault = fault
        with pytest.raises(StimulusError, match=f"Copy {host_name} from its host PC"):
            tracker.close()
    assert not list(harness.directory.glob("log/*.EDF"))

    harness.host.transfer_fault = None
    harness.connect_tracker("log-2").close()
    assert "TRIALID 1" in [entry.get("message") for entry in harness.read_edf("log")]
    assert "TRIALID 1" not in [entry.get("message") for entry in harness.read_edf("log-2")]


def test_eyelink_requires_ipv4_address():
    with pytest.raises(ValueError, match=r"needs tracker\.address"):
        TrackerSettings("eyelink", address=" ")
    with pytest.raises(StimulusError, match="four numbers"):
        check_eyelink(TrackerSettings("eyelink", address="host.invalid"))


@pytest.mark.parametrize(("module", "expected"), [(None, "Developers Kit"), (SimpleNamespace(), "another project")])
def test_missing_or_unrelated_pylink_raises_error(monkeypatch, module, expected):
    monkeypatch.setitem(sys.modules, "pylink", module)
    with pytest.raises(StimulusError, match=expected):
        check_eyelink(TrackerSettings("eyelink", address=TRACKER_ADDRESS))
