"""Logs, closed output streams and control characters."""

import json
import logging
import re
import threading

import pytest

from affectloop.console.output_streams import print_json
from affectloop.console.replay import replay
from affectloop.core.logging_setup import log_to_session
from affectloop.core.session.directory import read_session_info
from tests.support import synthetic_signals
from tests.support.cli_runner import has_exited, list_process_tree, wait_for_output, wait_until
from tests.support.live_session import LiveSessionHarness
from tests.support.session_results import read_topic_events

CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")
CONTROL_SEQUENCE_TEXT = "a\x1b]0;title\x07\x1b[2J\x9b\u202eb"


def test_each_process_logs_into_session_directory(commands, config, tmp_path):
    commands.run("demo", "--headless", "--trials", 4, "--speed", "max", "--config", config, "--out", "demo")
    for name in ("supervisor", "acquisition", "decoder", "retrieval"):
        assert f"The {name} process finished." in (tmp_path / f"demo/{name}.log").read_text("utf-8")


def test_every_exception_of_replay_is_logged_with_traceback(tmp_path, config, monkeypatch):
    errors = iter([ZeroDivisionError("first"), KeyError("second"), IndexError("third")])

    def raise_next_error(*_):
        raise next(errors)

    monkeypatch.setattr("affectloop.acquisition.processing.pipeline.Pipeline.compute_response", raise_next_error)
    replay(synthetic_signals.write_snirf(tmp_path / "a.snirf"), tmp_path / "out", config)
    assert [event.reason for event in read_topic_events(tmp_path / "out", "valence")] == ["processing_error"] * 3
    log = (tmp_path / "out/replay.log").read_text("utf-8")
    assert log.count("in raise_next_error") == 3
    assert all(text in log for text in ("ZeroDivisionError: first", "KeyError: 'second'", "IndexError: third"))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_blinded_log_redacts_thread_traceback_and_throttles_repeats(tmp_path):
    def raise_policy_error():
        raise ValueError("policy = 'explore', sham, yoked_to = 'P1'")

    with log_to_session(tmp_path, None, "retrieval", is_blinded=True):
        thread = threading.Thread(target=raise_policy_error)
        thread.start()
        thread.join()
        for _ in range(1024):
            logging.getLogger("affectloop.test").warning("again")
    log = (tmp_path / "retrieval.log").read_text("utf-8")
    assert "ValueError: policy = '[blinded]'" in log
    assert not re.search("sham|yoked", log)
    assert log.count("again") == 16 + 6  # the first 16, and then each power of two from 32 to 1024
    assert "1024 times" in log


def test_log_follows_directory_renamed_before_first_write(tmp_path):
    with log_to_session(tmp_path / "original", "S", "decoder", is_blinded=False):
        (tmp_path / "renamed").mkdir()
        (tmp_path / "renamed/session.json").write_text('{"id": "S"}')
    assert "The decoder process started." in (tmp_path / "renamed/decoder.log").read_text("utf-8")


def test_recording_continues_after_output_pipes_are_closed(commands, config, address, stream_name):
    live_session = LiveSessionHarness(commands, config, address, stream_name)
    with live_session.subscription:
        live_session.run_trial(35)
        live_session.process.stdout.close()
        live_session.process.stderr.close()
        live_session.run_trial(55)
        live_session.device.sample_count += 30  # a gap, so that an alarm goes to standard error
        live_session.run_trial(80)
        live_session.process.terminate()
        assert live_session.process.wait(60) == 0
    info = read_session_info(live_session.directory)
    assert (info.state, info.trials) == ("ended", 3)
    # The fixture's `communicate` cannot read closed pipes.
    live_session.process.stdout = None
    live_session.process.stderr = None


def test_demo_whose_main_process_is_killed_is_marked_as_interrupted(commands, config, tmp_path):
    demo_process = commands.start(
        "demo", "--headless", "--trials", 12, "--speed", 40, "--config", config, "--out", "demo"
    )
    demo_process.stdout.readline()
    processes = list_process_tree(demo_process)
    demo_process.kill()
    wait_until(lambda: all(map(has_exited, processes)))
    assert read_session_info(tmp_path / "demo").state == "interrupted"
    assert "The session is interrupted" in read_topic_events(tmp_path / "demo", "alarm")[-1].message
    commands.run("report", "demo")
    assert "was interrupted" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.linux  # Windows allows no control characters in file names
def test_control_characters_in_file_names_and_markers_are_escaped(commands, config, tmp_path):
    path = synthetic_signals.write_snirf(
        tmp_path / f"{CONTROL_SEQUENCE_TEXT}.snirf", edits={"stim1/name": CONTROL_SEQUENCE_TEXT, "stim2/name": "x\ny"}
    )
    replay_process = commands.start("replay", path, "--out", CONTROL_SEQUENCE_TEXT, "--config", config)
    stdout, stderr = replay_process.communicate(timeout=60)
    output_text = stdout + stderr
    output_text += commands.run_expecting_error("replay", path, "--out", "other", "--positive", "absent")
    output_text += wait_for_output(commands.start("export", CONTROL_SEQUENCE_TEXT, "--out", "bids"))
    assert not CONTROL_CHARACTER.search(output_text)
    assert output_text.count(r"a\x1b]0;title\x07\x1b[2J\x9b\u202eb") >= 4


def test_json_output_escapes_control_characters_and_keeps_its_value(capfd):
    print_json({"image": CONTROL_SEQUENCE_TEXT + "花"})
    output_text = capfd.readouterr().out
    assert not CONTROL_CHARACTER.search(output_text)
    assert json.loads(output_text) == {"image": CONTROL_SEQUENCE_TEXT + "花"}
