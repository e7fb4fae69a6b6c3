"""`affectloop present` in a real window, with the fake pylink."""

import json
import signal

import numpy as np
import pytest
import pyxdf

from tests.support.cli_runner import parse_json_lines, wait_for_output
from tests.support.fake_eyelink import create_fake_host
from tests.support.session_results import read_table_rows

DISPLAY_LAG_S = 0.2
SETTINGS_TOML = f"[tracker]\nkind = 'eyelink'\naddress = '127.0.0.1'\n[display]\nlag_ms = {DISPLAY_LAG_S * 1000}\n"
PARADIGM_TOML = (
    "pictures = 1\nblocks = 1\nbalanced = false\nrest_s = 0\ninstruction = ''\ncross_s = 0.1\npicture_s = 1\n"
)
HOST_CLOCK_OFFSET_S = 5000.0


def start_eyelink_presenter(presenter_harness, **host_options):
    """Start the presenter with a fake host PC, and wait for the setup menu."""
    environment = create_fake_host(presenter_harness.directory / "host", **host_options)
    presenter_harness.start_presenter(SETTINGS_TOML, PARADIGM_TOML, environment=environment)
    presenter_harness.wait_for_entry("tracker", "calibration begins")
    wait_for_menu(presenter_harness)


def wait_for_menu(presenter_harness):
    """Wait for content that is taller than a target, and is not the camera image."""

    def is_menu_shown():
        pixels = presenter_harness.desktop.capture_screenshot("eyelink-menu")
        lit_row_count = pixels.any(axis=(1, 2)).sum()
        is_camera_image_shown = pixels[150, 390:420].any()
        return lit_row_count > 80 and not is_camera_image_shown

    presenter_harness.wait_while_running(is_menu_shown)


def wait_for_pixel(presenter_harness, screenshot_name, x, y, colour):
    def has_expected_colour():
        screenshot = presenter_harness.desktop.capture_screenshot(screenshot_name)
        return screenshot[y, x].tolist() == colour

    presenter_harness.wait_while_running(has_expected_colour)


def read_edf(presenter_harness):
    (path,) = presenter_harness.log_path.parent.glob("*.EDF")
    return parse_json_lines(path.read_text("utf-8"))


def assert_markers_include_display_lag(presenter_harness, streams):
    """Assert that the image's recorded onset and offset each follow their flip by `DISPLAY_LAG_S`."""
    flips = [entry for entry in presenter_harness.read_log() if "scene" in entry]
    onset_index = [flip["scene"] for flip in flips].index("picture")
    expected_timestamps = [flip["flip_s"] + DISPLAY_LAG_S for flip in flips[onset_index : onset_index + 2]]
    (stream,) = (stream for stream in streams if stream["info"]["name"][0].endswith(" stimulus"))
    markers = zip(stream["time_stamps"], stream["time_series"], strict=True)
    timestamps = [timestamp for timestamp, (text,) in markers if json.loads(text)["event"] in ("onset", "offset")]
    assert timestamps == pytest.approx(expected_timestamps, abs=DISPLAY_LAG_S / 2)


def toggle_camera_image(presenter_harness, desktop):
    desktop.press_key("Return")
    wait_for_pixel(presenter_harness, "eyelink-camera", 400, 160, [0, 0, 255])
    desktop.press_key("Return")


def cancel_calibration(presenter_harness, desktop):
    """Abort at the first target, and leave the setup."""
    desktop.press_key("c")
    wait_for_pixel(presenter_harness, "eyelink-target", 645, 359, [255, 255, 255])
    desktop.press_key("Escape")
    wait_for_menu(presenter_harness)
    desktop.press_key("Escape")


def retry_calibration(presenter_harness, desktop):
    """Return to the setup from the failure's prompt, accept both targets, and leave the setup."""
    presenter_harness.wait_for_scene("text", "was aborted", key="c")
    presenter_harness.wait_for_entry("tracker", "calibration begins")
    wait_for_menu(presenter_harness)
    desktop.press_key("c")
    desktop.press_key("space")
    wait_for_pixel(presenter_harness, "eyelink-target", 133, 71, [255, 255, 255])
    desktop.press_key("space")
    wait_for_menu(presenter_harness)
    desktop.press_key("Escape")


def assert_central_gaze_recorded_at_500_hz(session_directory, streams, onset_timestamp):
    (gaze_stream,) = (stream for stream in streams if stream["info"]["type"] == ["Gaze"])
    assert float(gaze_stream["info"]["nominal_srate"][0]) == 500
    timestamps = gaze_stream["time_stamps"]
    is_after_onset = (timestamps >= onset_timestamp) & (timestamps < onset_timestamp + 0.8)
    assert is_after_onset.sum() == pytest.approx(400, abs=1)
    np.testing.assert_equal(np.unique(gaze_stream["time_series"], axis=0), [[640, 360]])
    (fixation,) = read_table_rows(session_directory / "fixations.csv")
    assert (float(fixation["x"]), float(fixation["y"])) == (200, 150)


def assert_edf_message_matches_onset(presenter_harness, onset_timestamp):
    (entry,) = (entry for entry in read_edf(presenter_harness) if entry.get("message", "").endswith("picture_onset"))
    offset_ms, _ = entry["message"].split()
    event_time_s = (entry["time_ms"] - int(offset_ms)) / 1000 - HOST_CLOCK_OFFSET_S
    assert event_time_s == pytest.approx(onset_timestamp, abs=DISPLAY_LAG_S / 2)


def test_session_with_camera_image_aborted_calibration_and_unsupported_rate(presenter_harness, desktop):
    presenter_harness.is_sending_signal = True
    start_eyelink_presenter(presenter_harness, max_rate_hz=500, clock_offset_s=HOST_CLOCK_OFFSET_S)
    toggle_camera_image(presenter_harness, desktop)
    cancel_calibration(presenter_harness, desktop)
    retry_calibration(presenter_harness, desktop)
    assert "Finished" in wait_for_output(presenter_harness.presenter_process)
    events = presenter_harness.stop_session()

    alarms = " ".join(event.message for event in events if event.topic == "alarm")
    assert "calibration failed or was aborted" in alarms
    assert "sample rate of 500 Hz" in alarms
    session_directory = presenter_harness.directory / "live"
    streams, _ = pyxdf.load_xdf(session_directory / "session.xdf", dejitter_timestamps=False)
    assert_markers_include_display_lag(presenter_harness, streams)
    marker_entries = [entry for entry in presenter_harness.read_log() if "marker" in entry]
    (onset_timestamp,) = (entry["stamp"] for entry in marker_entries if entry["marker"]["event"] == "onset")
    assert_central_gaze_recorded_at_500_hz(session_directory, streams, onset_timestamp)
    assert_edf_message_matches_onset(presenter_harness, onset_timestamp)


def test_signal_or_session_end_during_calibration_exits_with_edf_file(presenter_harness):
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        start_eyelink_presenter(presenter_harness)
        presenter_harness.presenter_process.send_signal(signal_number)
        assert "Quit." in wait_for_output(presenter_harness.presenter_process)
        assert read_edf(presenter_harness)

    start_eyelink_presenter(presenter_harness)
    presenter_harness.stop_session()
    _, errors = presenter_harness.presenter_process.communicate(timeout=60)
    assert presenter_harness.presenter_process.returncode == 1, errors
    assert errors.count("\n") == 1, errors
    assert "The session has ended" in errors
    assert read_edf(presenter_harness)
