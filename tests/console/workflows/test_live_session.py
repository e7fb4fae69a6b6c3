"""Whole sessions, with real processes, LSL and ZeroMQ."""

import contextlib
import json
import os

import jsonschema
import psutil
import pylsl
import pytest
import pyxdf

from affectloop.console.replay import replay
from affectloop.core import subscribe
from affectloop.core.config.settings import load_settings
from affectloop.core.events import json_schema
from tests.support import synthetic_signals
from tests.support.cli_runner import (
    find_worker_process,
    has_exited,
    list_process_tree,
    parse_json_lines,
    run_periodically,
    wait_for_output,
    wait_until,
)
from tests.support.live_session import FakeLslDevice, LiveSessionHarness
from tests.support.session_results import read_result_tables, read_session_json, read_table_rows


@pytest.fixture
def live_session(commands, config, address, stream_name):
    harness = LiveSessionHarness(commands, config, address, stream_name)
    with harness.subscription:
        yield harness


def assert_replay_matches(session_directory, replay_name, config=None, **options):
    """Replay a session into its sibling directory `replay_name`, and compare the tables byte for byte."""
    replay_directory = session_directory.with_name(replay_name)
    replay(session_directory, replay_directory, config, **options)
    assert read_result_tables(replay_directory) == read_result_tables(session_directory)


def read_trial_column(session_directory, column):
    return [row[column] for row in read_table_rows(session_directory / "trials.csv")]


def test_demo_prints_valence_events_that_follow_schema(commands, config, tmp_path):
    output = commands.run("demo", "--headless", "--trials", 8, "--speed", "max", "--config", config)
    printed_events = parse_json_lines(output)
    assert [event["trial"] for event in printed_events] == list(range(1, 9))
    assert 0 < printed_events[-1]["p_positive"] < 1
    (directory,) = (tmp_path / "sessions").iterdir()
    journal = parse_json_lines((directory / "events.jsonl").read_text("utf-8"))
    assert [event["seq"] for event in journal] == list(range(1, len(journal) + 1))
    assert [event for event in journal if event["topic"] == "valence"] == printed_events
    assert "alarm" not in {event["topic"] for event in journal}
    validator = jsonschema.Draft202012Validator(json_schema())
    assert all(event["simulated"] for event in journal)
    assert all(validator.is_valid(event) for event in journal)
    commands.run("demo", "--trials", 8, "--speed", 100, "--config", config, "--out", "slower")
    assert read_result_tables(tmp_path / "slower") == read_result_tables(directory)


def test_concurrent_demos_get_separate_buses_and_trials(commands, config):
    demo_processes = [
        commands.start("demo", "--headless", "--trials", trial_count, "--speed", 100, "--config", config)
        for trial_count in (2, 3)
    ]
    outputs = [wait_for_output(demo_process) for demo_process in demo_processes]
    assert [len(parse_json_lines(output)) for output in outputs] == [2, 3]


def test_live_session_with_simulator_replays_bit_for_bit(commands, config, address, tmp_path):
    commands.start("simulate", "--trials", 30, "--speed", 25, "--config", config)
    session = commands.start("run", "--participant", "P1", "--config", config, "--out", "live")
    topics = set()

    def receive_until_eighth_trial():
        event = events.receive(1)
        if event:
            topics.add(event.topic)
        return getattr(event, "trial", 0) == 8

    with subscribe("valence", "signal", "quality", address=address) as events:
        wait_until(receive_until_eighth_trial)
    session.terminate()
    assert "valence  trial 8" in wait_for_output(session)
    assert topics == {"valence", "signal", "quality"}
    live_directory = tmp_path / "live"
    assert read_trial_column(live_directory, "status")[7] == "ok"
    session_json = read_session_json(live_directory)
    assert session_json["simulated"]
    (signal_stream, marker_stream), _ = pyxdf.load_xdf(live_directory / "session.xdf")
    assert signal_stream["time_series"].shape == (session_json["samples"], 163)
    assert len(marker_stream["time_series"]) == session_json["markers"]
    assert_replay_matches(live_directory, "unthrottled", config)
    assert_replay_matches(live_directory, "throttled", config, speed=300)
    assert_replay_matches(live_directory, "lsl", config, lsl=True)


def test_simulator_streams_signal_without_markers(commands, config, tmp_path):
    simulator = commands.start("simulate", "--trials", 1, "--speed", 30, "--no-markers", "--config", config)
    session = commands.start("run", "--participant", "P1", "--config", config, "--out", "live")
    wait_for_output(simulator)
    session.terminate()
    wait_for_output(session)
    session_json = read_session_json(tmp_path / "live")
    assert session_json["samples"] == 3750
    assert session_json["markers"] == 0


def test_stream_outage_rejects_one_trial_and_replays_identically(live_session, config):
    assert live_session.run_trial(35).quality == 1
    live_session.device.push_samples(60)
    live_session.device.push_marker(50)
    live_session.wait_for_event("trial")
    live_session.device.signal_outlet = None
    assert "stopped sending" in live_session.wait_for_event("alarm", code="no_signal").message
    assert live_session.wait_for_event("valence").reason == "no_signal"
    live_session.device.open_signal_outlet(synthetic_signals.COLUMNS[::-1])
    assert live_session.device.signal_outlet.wait_for_consumers(60)
    live_session.device.sample_count = 700
    live_session.device.push_samples(75)
    live_session.wait_for_event("alarm", code="signal_gap")
    assert live_session.run_trial(80).quality == 1
    live_session.device.push_marker(92)
    live_session.wait_for_event("trial")
    live_session.stop_with_ctrl_c()
    assert read_trial_column(live_session.directory, "reason")[-1] == "incomplete"
    assert read_session_json(live_session.directory)["state"] == "ended"
    assert_replay_matches(live_session.directory, "in-process", config)
    assert_replay_matches(live_session.directory, "lsl", config, lsl=True)


def test_markers_whose_clock_jumps_ahead_are_rejected_live_and_in_replay(live_session):
    device = live_session.device
    clock_offset_s = 0

    def push_samples_and_marker():
        now_s = pylsl.local_clock() - device.start_time
        device.push_samples(now_s)
        device.push_marker(now_s + clock_offset_s)

    with run_periodically(push_samples_and_marker, 0.6):
        live_session.wait_for_event("trial", trial=5)
        clock_offset_s = 20
        assert "ahead of the signal" in live_session.wait_for_event("alarm", code="clock").message
    live_session.stop_with_ctrl_c()
    reasons = read_trial_column(live_session.directory, "reason")
    assert "clock" in reasons[5:]
    assert "clock" not in reasons[:5]
    assert_replay_matches(live_session.directory, "replayed")


def test_killed_decoder_restores_its_model_and_suspended_decoder_times_out(live_session, config):
    for index in range(5):
        live_session.run_trial(35 + 15 * index, 1 + index % 2)
    find_worker_process(live_session.process, "decoder").kill()
    assert live_session.run_trial(110).status == "ok"
    decoder = find_worker_process(live_session.process, "decoder")
    decoder.suspend()
    try:
        assert live_session.run_trial(125, 2).reason == "no_decoder"
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):  # the supervisor may have replaced it
            decoder.resume()
    assert len(live_session.list_alarms("no_decoder")) == 1
    assert live_session.run_trial(140).status == "ok"
    live_session.stop_with_ctrl_c()
    assert len(read_table_rows(live_session.directory / "trials.csv")) == 8
    assert_replay_matches(live_session.directory, "replayed", config)


def test_killed_acquisition_is_restarted_and_session_continues(live_session, config):
    live_session.run_trial(35)
    find_worker_process(live_session.process, "acquisition").kill()
    assert "acquisition process died" in live_session.wait_for_event("alarm", code="process").message
    live_session.device.wait_for_consumers()
    live_session.device.sample_count += 30
    assert live_session.run_trial(70).quality == 1
    live_session.stop_with_ctrl_c()
    session_json = read_session_json(live_session.directory)
    assert session_json["samples"] == 800
    assert session_json["trials"] == 2
    assert_replay_matches(live_session.directory, "replayed", config)


def test_session_killed_while_ending_resumes_and_replays_identically(live_session, commands, config):
    live_session.device.push_samples(35)
    live_session.device.push_marker(35)
    live_session.wait_for_event("trial")
    live_session.stop_with_ctrl_c()
    # The open trial's rejection is journalled, and session.json and the last event are not written yet.
    running_session_json = read_session_json(live_session.directory) | {"state": "running"}
    (live_session.directory / "session.json").write_text(json.dumps(running_session_json))
    journal_path = live_session.directory / "events.jsonl"
    journal_lines = journal_path.read_bytes().splitlines(keepends=True)
    journal_path.write_bytes(b"".join(journal_lines[:-1]))
    wait_until(lambda: not live_session.device.signal_outlet.have_consumers())
    resumed_process = commands.start("run", "--resume", live_session.directory)
    assert live_session.device.signal_outlet.wait_for_consumers(60)

    def receive_last_signal_chunk():
        event = events.receive(1)
        return event and event.topic == "signal" and event.time_s[-1] > 49

    with subscribe("signal", "heartbeat", address=load_settings(config).bus.address) as events:
        assert events.receive(60)
        live_session.device.push_samples(50)
        wait_until(receive_last_signal_chunk)
    resumed_process.terminate()
    wait_for_output(resumed_process)
    assert read_trial_column(live_session.directory, "reason") == ["incomplete"]
    assert_replay_matches(live_session.directory, "replayed")


def test_session_after_power_cut_is_reported_exported_and_resumed(live_session, commands, config):
    for onset_s in (35, 55):
        live_session.run_trial(onset_s)
    synced_size = (live_session.directory / "session.xdf").stat().st_size
    assert "being recorded" in commands.run_expecting_error("run", "--resume", "live")
    live_session.device.push_marker(68)
    live_session.wait_for_event("trial")
    processes = list_process_tree(live_session.process)
    for process in processes:
        process.suspend()
    for process in reversed(processes):
        process.kill()
    live_session.process.wait()
    wait_until(lambda: all(map(has_exited, processes)))
    os.truncate(live_session.directory / "session.xdf", synced_size + 3)  # in the middle of a chunk before the marker
    with (live_session.directory / "events.jsonl").open("ab") as journal:
        journal.write(b'{"topic":"ala')
    commands.run("report", "live", "--out", "report.html")
    commands.run("export", "live", "--out", "bids")
    live_session.process = commands.start("run", "--resume", "live")
    assert live_session.wait_for_event("valence").reason == "incomplete"
    live_session.device.wait_for_consumers()
    assert live_session.run_trial(90).trial == 4
    live_session.stop_with_ctrl_c()
    assert read_trial_column(live_session.directory, "trial") == ["1", "2", "3", "4"]
    streams, _ = pyxdf.load_xdf(live_session.directory / "session.xdf")
    names = [stream["info"]["name"][0] for stream in streams]
    assert names.count(live_session.device.stream_name) == names.count(f"{live_session.device.stream_name}-keys") == 2
    assert "affectloop-watch" in names  # twice if the first process had time to notice the silent signal
    assert_replay_matches(live_session.directory, "replayed", config)


def test_demo_with_killed_acquisition_equals_uninterrupted_demo(commands, config, tmp_path):
    arguments = ["demo", "--headless", "--trials", 8, "--config", config]
    demo_process = commands.start(*arguments, "--speed", 40, "--out", "killed")
    demo_process.stdout.readline()
    retrieval = find_worker_process(demo_process, "retrieval")
    retrieval.suspend()  # so that the demo blocks after its four calibration trials
    try:
        for line_count in (1, 2):
            for _ in range(line_count):
                demo_process.stdout.readline()
            find_worker_process(demo_process, "acquisition").kill()
    finally:
        retrieval.resume()
    wait_for_output(demo_process)
    commands.run(*arguments, "--speed", "max", "--out", "whole")
    assert read_result_tables(tmp_path / "killed") == read_result_tables(tmp_path / "whole")


def test_session_shuts_down_cleanly_when_supervisor_is_killed(live_session):
    live_session.run_trial(35)
    live_session.device.push_marker(47)
    live_session.wait_for_event("trial")
    live_session.process.kill()
    assert live_session.wait_for_event("valence").reliability, "the decoder exited before the open trial ended"
    live_session.wait_for_event("session", state="ended")
    assert read_session_json(live_session.directory)["trials"] == 2


def test_missing_stream_wrong_montage_and_duplicate_stream_each_print_one_error(
    commands, config, stream_name, tmp_path
):
    def run_expecting_error():
        return commands.run_expecting_error("run", "--participant", "P1", "--config", config)

    config_text = config.read_text()
    config.write_text(config_text.replace("wait_s = 30", "wait_s = 1"))
    assert f'No LSL stream named "{stream_name}"' in run_expecting_error()
    config.write_text(config_text)
    devices = [FakeLslDevice(stream_name, synthetic_signals.COLUMNS[:-1])]
    assert "no column for S10_D8 near 850 nm" in run_expecting_error()
    devices.append(FakeLslDevice(stream_name))
    assert run_expecting_error().count("s ago") == 2
    assert not (tmp_path / "sessions").exists()


def test_init_never_overwrites_settings_and_run_rejects_path_as_participant(commands, tmp_path):
    commands.run("init")
    assert "[source]" in (tmp_path / "lab.toml").read_text("utf-8")
    assert "exists" in commands.run_expecting_error("init")
    assert "cannot be a participant id" in commands.run_expecting_error("run", "--participant", "../x")
