"""`affectloop present` in a real window, against a real `affectloop run`."""

import contextlib
import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pylsl
import pytest
import pyxdf

from affectloop.console.replay import replay
from affectloop.console.workflows.gaze_analysis import analyse_gaze
from affectloop.core.bus.protocol import PublishRequest
from affectloop.core.bus.request_client import BusRequestClient
from affectloop.core.events import Command
from tests.support.cli_runner import run_periodically, wait_for_output, wait_until
from tests.support.session_results import read_result_tables, read_table_rows
from tests.support.virtual_display import write_two_colour_images

SCREEN_CENTRE_PX = (640, 360)
OFF_CENTRE_PX = (100, 100)
SECOND_FIXATION_PX = (440, 160)
BLACK = [0, 0, 0]
WHITE = [255, 255, 255]
IMAGE_RED = [220, 0, 0]
IMAGE_GREEN = [0, 160, 0]

MOUSE_SETTINGS_TOML = """
[tracker]
kind = 'mouse'
timeout_s = 3
[display]
photodiode = true
"""
RATING_PARADIGM_TOML = """
pictures = 4
blocks = 2
rest_s = 0.5
cross_s = 0.5
picture_s = 12.5
ratings = 'labels'
size_px = [800, 600]
"""
DRIFT_PARADIGM_TOML = """
pictures = 3
blocks = 1
balanced = false
rest_s = 0
instruction = ''
drift_correction = true
cross_s = 0
gaze_trigger = false
"""


def get_pixel(screenshot, x, y):
    return screenshot[y, x].tolist()


def wait_after_flip(scene_entry, delay_s):
    wait_until(lambda: pylsl.local_clock() > scene_entry["flip_s"] + delay_s)


def run_rest_period(presenter_harness):
    """Pass the calibration and the rest, and start the signal once the presenter has reported its absence."""
    presenter_harness.wait_for_entry("tracker", "calibration begins")
    presenter_harness.wait_for_scene("text", "please rest", key="space")
    presenter_harness.wait_for_scene("text", "no signal")
    presenter_harness.is_sending_signal = True


def run_rated_trial(presenter_harness, desktop):
    """Trial 1: the image waits for gaze on the cross, gets two fixations, and is rated."""
    desktop.move_pointer(*OFF_CENTRE_PX)
    presenter_harness.wait_for_scene("text", "Look carefully", key="space")
    cross_entry = presenter_harness.wait_for_entry("scene", "cross")
    assert get_pixel(desktop.capture_screenshot("cross"), *SCREEN_CENTRE_PX) == WHITE
    wait_after_flip(cross_entry, 1)
    moved_at = pylsl.local_clock()
    desktop.move_pointer(*SCREEN_CENTRE_PX)
    onset_entry = presenter_harness.wait_for_entry("scene", "picture")
    assert onset_entry["flip_s"] > moved_at
    screenshot = desktop.capture_screenshot("picture")
    assert get_pixel(screenshot, 250, 70) == IMAGE_RED  # just inside the top left corner
    assert get_pixel(screenshot, 1030, 650) == IMAGE_GREEN  # just inside the bottom right corner
    assert get_pixel(screenshot, 230, 360) == BLACK  # just outside the left edge
    assert get_pixel(screenshot, 5, 5) == WHITE  # the photodiode's patch
    wait_after_flip(onset_entry, 2)
    desktop.move_pointer(*SECOND_FIXATION_PX)
    presenter_harness.wait_for_scene("rating", key="8")


def run_blanked_trial(presenter_harness):
    """Trial 2: a pause, a timeout of the gaze trigger, and a blanked image, followed by the break and another pause."""
    presenter_harness.wait_for_scene("text", "Look carefully", key="p")
    presenter_harness.wait_for_scene("text", "Paused", key="space")
    presenter_harness.wait_for_scene("text", "Look carefully", key="space")
    presenter_harness.wait_for_scene("text", "does not see", key="space")
    presenter_harness.wait_for_scene("picture", key="b")
    presenter_harness.wait_for_scene("text", "short break", key="space")
    presenter_harness.wait_for_scene("text", "Paused", key="space")


def run_skipped_and_aborted_trials(presenter_harness, desktop):
    """Skip trial 3 before its image, and quit during the image of trial 4."""
    desktop.move_pointer(*SCREEN_CENTRE_PX)
    presenter_harness.wait_for_scene("text", "Look carefully", key="s")
    presenter_harness.wait_for_entry("message", "TRIALID 4")
    presenter_harness.wait_for_scene("text", "Look carefully", key="space")
    presenter_harness.wait_for_scene("picture", key="Escape")
    assert "trial 4   aborted" in wait_for_output(presenter_harness.presenter_process)


def read_presenter_streams(session_directory):
    """Return the recorded streams by their names without the device's name, such as "stimulus gaze"."""
    streams, _ = pyxdf.load_xdf(session_directory / "session.xdf", dejitter_timestamps=False)
    streams_by_suffix = {}
    for stream in streams:
        _, _, suffix = stream["info"]["name"][0].partition(" ")
        streams_by_suffix[suffix] = stream
    return streams_by_suffix


def get_onset_timestamps(marker_stream):
    """Return the timestamp of each onset marker, by trial number."""
    markers = zip(marker_stream["time_stamps"], marker_stream["time_series"], strict=True)
    return {json.loads(text)["trial"]: timestamp for timestamp, (text,) in markers if '"onset"' in text}


def assert_onsets_match_flips(onset_timestamps, log):
    assert list(onset_timestamps) == [1, 2, 4]
    flip_timestamps = [entry["flip_s"] for entry in log if entry.get("scene") == "picture"]
    np.testing.assert_allclose(list(onset_timestamps.values()), flip_timestamps, rtol=0, atol=0.001)


def assert_recorded_gaze_triggered_onset(gaze_stream, onset_timestamp):
    """Assert that the pointer's positions were recorded, and that the onset followed 0.3 s of central gaze."""
    timestamps = gaze_stream["time_stamps"]
    positions_px = gaze_stream["time_series"].round()
    assert list(SECOND_FIXATION_PX) in positions_px.tolist()
    is_off_centre = (positions_px == OFF_CENTRE_PX).all(axis=1)
    last_off_centre_timestamp = timestamps[is_off_centre & (timestamps < onset_timestamp)].max()
    assert onset_timestamp - last_off_centre_timestamp > 0.3 - 0.001


def assert_viewings_and_fixations(session_directory):
    viewings = read_table_rows(session_directory / "viewings.csv")
    assert [(row["ending"], row["triggered"], row["label"]) for row in viewings] == [
        ("shown", "True", "positive"),
        ("blanked", "False", ""),
        ("skipped", "", ""),
        ("aborted", "True", ""),
    ]
    assert float(viewings[0]["shown_s"]) == pytest.approx(12.5, abs=0.1)
    fixations = read_table_rows(session_directory / "fixations.csv")
    positions_px = [(float(row["x"]), float(row["y"])) for row in fixations if row["trial"] == "1"]
    np.testing.assert_allclose([positions_px[0], positions_px[-1]], [(200, 150), (100, 50)], atol=1.5)


def assert_tracker_messages_delimit_trials(log):
    trial_messages = [entry["message"] for entry in log if entry.get("message", "").startswith("TRIAL")]
    expected_messages = []
    for trial in range(1, 5):
        expected_messages += [f"TRIALID {trial}", "TRIAL_RESULT 0"]
    assert trial_messages == expected_messages
    assert log[-1] == {"tracker": "disconnected"}


def assert_gaze_analysis_scores_fixated_object(session_directory, tmp_path):
    """Outline an object around trial 1's second fixation, and assert that it gets a high attention score."""
    image = read_table_rows(session_directory / "viewings.csv")[0]["image"]
    outlines_path = tmp_path / "objects.csv"
    outlines_path.write_text(f"image,sentiment,outline\n{image},negative,80 30 120 30 100 70\n")
    analysis = analyse_gaze([session_directory], outlines_path, tmp_path / "maps")
    assert analysis.effects.attention["negative"].mean > 0.9


def assert_replays_reproduce_session(session_directory, config, tmp_path):
    expected_fixations = read_table_rows(session_directory / "fixations.csv")
    for use_lsl in (False, True):
        replay_directory = tmp_path / f"replay-{use_lsl}"
        replay(session_directory, replay_directory, config, lsl=use_lsl)
        assert read_result_tables(replay_directory) == read_result_tables(session_directory)
        assert read_table_rows(replay_directory / "fixations.csv") == expected_fixations


def test_session_with_keys_and_mouse_tracker_is_recorded_and_replays(presenter_harness, desktop, tmp_path, config):
    presenter_harness.start_presenter(MOUSE_SETTINGS_TOML, RATING_PARADIGM_TOML)
    run_rest_period(presenter_harness)
    run_rated_trial(presenter_harness, desktop)
    run_blanked_trial(presenter_harness)
    run_skipped_and_aborted_trials(presenter_harness, desktop)
    events = presenter_harness.stop_session()

    outcomes = [(event.trial, event.reason) for event in events if event.topic == "valence"]
    assert outcomes == [(1, None), (2, "interrupted"), (3, "interrupted"), (4, "interrupted")]
    session_directory = tmp_path / "live"
    log = presenter_harness.read_log()
    streams = read_presenter_streams(session_directory)
    onset_timestamps = get_onset_timestamps(streams["stimulus"])
    assert_onsets_match_flips(onset_timestamps, log)
    assert_recorded_gaze_triggered_onset(streams["stimulus gaze"], onset_timestamps[1])
    assert_viewings_and_fixations(session_directory)
    assert_tracker_messages_delimit_trials(log)
    assert_gaze_analysis_scores_fixated_object(session_directory, tmp_path)
    assert_replays_reproduce_session(session_directory, config, tmp_path)


def test_console_command_returns_keyboard_focus_to_window(presenter_harness, desktop, address):
    presenter_harness.start_presenter("", "pictures = 4\nblocks = 1\nrest_s = 600")
    presenter_harness.wait_for_entry("scene", "text", "please rest")
    desktop.open_focused_window()
    desktop.press_key("Escape")  # which would quit the presenter
    session_id = presenter_harness.read_log()[0]["session"]
    start_request = PublishRequest(Command(session=session_id, id="click", action="start"))
    with contextlib.closing(BusRequestClient(address)) as request_client:
        wait_until(lambda: request_client.send_request(start_request))
    presenter_harness.wait_for_entry("scene", "cross")
    desktop.press_key("s")
    presenter_harness.wait_for_entry("scene", "text", "no signal")


def kill_presenter_during_first_image(presenter_harness):
    """Kill the presenter once the session has its first onset, and assert that the trial is rejected."""

    def receive_outcome():
        event = presenter_harness.events.receive(1)
        return event if event and event.topic == "valence" else None

    presenter_harness.wait_for_scene("dot", key="space")
    presenter_harness.wait_for_entry("scene", "picture")
    journal_path = presenter_harness.directory / "live" / "events.jsonl"
    wait_until(lambda: '"topic":"trial"' in journal_path.read_text("utf-8"))
    presenter_harness.presenter_process.kill()
    outcome = wait_until(receive_outcome)
    assert outcome.reason == "interrupted"


def run_drift_corrected_trial(presenter_harness, gaze):
    """Fixate the dot, and then a point a quarter of the screen's height above it during the image."""
    gaze.y = 0.5
    dot_entry = presenter_harness.wait_for_entry("scene", "dot")
    wait_after_flip(dot_entry, 0.4)
    presenter_harness.desktop.press_key("space")
    presenter_harness.wait_for_entry("scene", "picture")
    gaze.y = 0.25
    presenter_harness.wait_for_entry("scene", "blank")


def test_killed_presenter_with_gaze_stream_resumes_same_order(presenter_harness, stream_name, tmp_path):
    gaze_stream_name = f"{stream_name}-gaze"
    stream_info = pylsl.StreamInfo(gaze_stream_name, "Gaze", 3, 100, "float32", stream_name)
    stream_info.set_channel_labels(["confidence", "left_x", "left_y"])
    outlet = pylsl.StreamOutlet(stream_info)
    gaze = SimpleNamespace(x=0.5 + 10 / 1280, y=0.5)  # fractions of the screen, with a drift of 10 px
    settings_toml = f"[tracker]\nkind = 'lsl'\nstream = '{gaze_stream_name}'\n"
    presenter_harness.is_sending_signal = True
    with run_periodically(lambda: outlet.push_sample([1.0, gaze.x, gaze.y]), 0.01):
        presenter_harness.start_presenter(settings_toml, DRIFT_PARADIGM_TOML + "picture_s = 14")
        kill_presenter_during_first_image(presenter_harness)
        order = next(entry["marker"]["body"] for entry in presenter_harness.read_log() if "marker" in entry)

        presenter_harness.start_presenter(settings_toml, DRIFT_PARADIGM_TOML + "picture_s = 1")
        for _ in range(2):
            run_drift_corrected_trial(presenter_harness, gaze)
        presenter_harness.wait_for_scene("text", "Thank you")
        assert "Finished" in wait_for_output(presenter_harness.presenter_process)
    events = presenter_harness.stop_session()

    outcomes = [(event.trial, event.image, event.reason) for event in events if event.topic == "valence"]
    assert outcomes == [(trial, order["slots"][trial - 1]["image"], "too_short") for trial in (2, 3)]
    last_fixation = read_table_rows(tmp_path / "live" / "fixations.csv")[-1]
    assert float(last_fixation["x"]) == pytest.approx(200, abs=1)  # the image's centre, so the drift is corrected
    assert float(last_fixation["y"]) == pytest.approx(75, abs=1)
    streams, _ = pyxdf.load_xdf(tmp_path / "live" / "session.xdf")
    assert gaze_stream_name in [stream["info"]["name"][0] for stream in streams]


def test_missing_psychopy_error_names_install_command():
    script = "import sys; sys.modules['psychopy'] = None; from affectloop.console.cli import main; main()"
    process = subprocess.run([sys.executable, "-c", script, "present"], capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.count("\n") == 1
    assert "python start.py install" in process.stderr


def test_each_missing_prerequisite_gives_one_error_message(commands, config, desktop, tmp_path):
    def run_present_expecting_error(*options, **environment_overrides):
        environment = {**desktop.environment, **environment_overrides}
        return commands.run_expecting_error("present", "--config", config, *options, env=environment)

    write_two_colour_images(tmp_path / "pictures", 4)
    config.write_text(config.read_text().replace("wait_s = 30", "wait_s = 1"))
    assert "installing xvfb" in run_present_expecting_error(DISPLAY="")
    assert "--pictures" in run_present_expecting_error()
    assert "needs 10 positive images" in run_present_expecting_error("--pictures", "pictures")
    assert "Start `affectloop run` first" in run_present_expecting_error("--pictures", "pictures", "--paradigm", "emod")
    config.write_text(config.read_text() + "[tracker]\nkind = 'eyelink'\n")
    assert "needs tracker.address" in run_present_expecting_error()
