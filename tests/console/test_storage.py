"""Live sessions whose directory cannot be written, on real file systems."""

import re
import shlex
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import psutil
import pytest

from affectloop.console.demo.session import DemoOptions, prepare_demo_settings
from affectloop.console.observer import SessionObserver
from affectloop.console.replay import replay
from affectloop.core.bus.journal import read_journal
from affectloop.core.config.settings import Settings
from affectloop.core.session.directory import read_session_info
from affectloop.core.storage.progress import read_progress
from tests.support.cli_runner import find_worker_process, has_exited, wait_for_output, wait_until
from tests.support.live_session import LiveSessionHarness
from tests.support.session_results import read_result_tables, read_table_rows, read_topic_events

FOUR_TRIAL_SAMPLE_COUNT = 1080  # at 10 Hz, until 13 s after the onset at 95 s


@pytest.fixture
def live_session(commands, config, address, stream_name, disks):
    """A live session on a loopback disk, after its first trial."""
    directory = disks.sessions.path / "sessions/live"
    harness = LiveSessionHarness(
        commands, config, address, stream_name, directory, env=disks.environment, stdin=subprocess.PIPE
    )
    with harness.subscription:
        harness.run_trial(35)
        yield harness


def run_three_trials(live_session):
    for onset_s in (55, 75, 95):
        assert live_session.run_trial(onset_s).quality == 1


def wait_for_storage_alarm(live_session, text):
    """Return the first storage alarm whose message contains `text`."""

    def list_matching_alarms():
        return [message for message in live_session.list_alarms("recording") if text in message]

    return wait_until(list_matching_alarms)[0]


def read_error_line(process, text):
    return next(line for line in process.stderr if text in line)


def assert_complete(directory, live_session, config, sample_count=FOUR_TRIAL_SAMPLE_COUNT):
    """Check the directory against what the subscriber received and the device sent, and against a replay."""
    live_session.received_events.extend(iter(lambda: live_session.subscription.receive(60), None))
    assert list(read_journal(directory / "events.jsonl")) == live_session.received_events
    assert [row["trial"] for row in read_table_rows(directory / "trials.csv")] == ["1", "2", "3", "4"]
    replay_directory = config.parent / "replayed"
    replay(directory, replay_directory, config)
    assert read_result_tables(replay_directory) == read_result_tables(directory)
    assert read_session_info(directory).samples == read_session_info(replay_directory).samples == sample_count
    assert {"acquisition.log", "decoder.log", "supervisor.log"} <= {path.name for path in directory.iterdir()}


def kill_all_processes(live_session):
    """Simulate a power cut: no process can react to the death of another."""
    supervisor = psutil.Process(live_session.process.pid)
    processes = [supervisor, *supervisor.children()]
    for process in processes:
        process.suspend()
    for process in processes:
        process.kill()
    live_session.process.wait()
    wait_until(lambda: all(map(has_exited, processes)))


def wait_for_reconnection(live_session):
    live_session.wait_for_event("session", state="resumed")
    live_session.device.wait_for_consumers()


def get_fault_actions(disk, fault):
    """Return the functions that start and repair `fault` on `disk`."""
    return {
        "full": (disk.fill_free_space, disk.release_space),
        "read-only": (lambda: disk.set_read_only(True), lambda: disk.set_read_only(False)),
        "unplugged": (disk.disconnect_device, disk.reconnect_device),
    }[fault]


@pytest.mark.parametrize("fault", ["full", "read-only", "unplugged"])
def test_session_is_rescued_and_recover_moves_it_back(live_session, disks, commands, config, fault):
    start_fault, repair_fault = get_fault_actions(disks.sessions, fault)
    start_fault()
    run_three_trials(live_session)
    wait_for_storage_alarm(live_session, "the complete session is saved in")
    live_session.process.terminate()
    _, stderr = live_session.process.communicate(timeout=60)
    assert live_session.process.returncode == 1
    assert "Traceback" not in stderr
    message = stderr.splitlines()[-1]
    assert all(name in message for name in ("session.xdf", "events.jsonl", "trials.csv", "features.csv"))
    recover_command = re.search(r"`affectloop (recover .*)`", message)[1]
    arguments = shlex.split(recover_command)
    assert "is still in" in commands.run_expecting_error(*arguments, env=disks.environment)
    repair_fault()
    assert "affectloop recover" in commands.run_expecting_error("report", live_session.directory, env=disks.environment)
    wait_for_output(commands.start(*arguments, env=disks.environment))
    assert not disks.list_rescue_directories()
    assert_complete(live_session.directory, live_session, config)


def test_session_prompts_for_directory_when_all_disks_are_full(live_session, disks, commands, config, tmp_path):
    disks.rescue.fill_free_space()
    disks.sessions.fill_free_space()
    run_three_trials(live_session)
    wait_for_storage_alarm(live_session, "in memory only")
    live_session.process.terminate()
    read_error_line(live_session.process, "type the path of another directory")
    live_session.process.send_signal(signal.SIGINT)
    (tmp_path / "USB stick").mkdir()
    _, stderr = live_session.process.communicate(f'{tmp_path / "absent"}\n"{tmp_path / "USB stick"}"\n', timeout=60)
    assert "is not a directory" in stderr
    (rescue_directory,) = (tmp_path / "USB stick").iterdir()
    disks.sessions.release_space()
    for arguments in (["report"], ["run", "--resume"]):
        message = commands.run_expecting_error(*arguments, live_session.directory, env=disks.environment)
        assert str(rescue_directory) in message
    (rescue_directory / "notes.txt").write_text("the operator's")
    commands.run("recover", live_session.directory, "--out", "recovered")
    assert_complete(tmp_path / "recovered", live_session, config)
    assert (tmp_path / "recovered/notes.txt").read_text() == "the operator's"
    assert not rescue_directory.exists()
    assert str(tmp_path / "recovered") in commands.run_expecting_error("report", live_session.directory)


def test_session_with_full_disks_and_closed_input_waits_for_free_space(live_session, disks, config):
    live_session.process.stdin.close()
    disks.rescue.fill_free_space()
    disks.sessions.fill_free_space()
    run_three_trials(live_session)
    live_session.process.terminate()
    read_error_line(live_session.process, "only memory holds")
    disks.sessions.release_space()
    assert live_session.process.wait(60) == 0
    assert_complete(live_session.directory, live_session, config)
    live_session.process.stdin = None  # `communicate` cannot flush a closed pipe


def test_discarding_reports_all_lost_data(live_session, disks, tmp_path):
    disks.rescue.fill_free_space()
    disks.sessions.fill_free_space()
    run_three_trials(live_session)
    live_session.process.terminate()
    read_error_line(live_session.process, "only memory holds")
    _, stderr = live_session.process.communicate("discard\n", timeout=60)
    assert live_session.process.returncode == 1
    lost_s, lost_outcome_count = re.search(r"lost: the last ([\d.]+) s of signal, (\d+) outcomes", stderr).groups()
    replay(live_session.directory / "session.xdf", tmp_path / "kept")
    lost_sample_count = FOUR_TRIAL_SAMPLE_COUNT - read_session_info(tmp_path / "kept").samples
    assert float(lost_s) == pytest.approx(lost_sample_count / 10)
    kept_outcome_count = len(read_topic_events(live_session.directory, "valence"))
    assert int(lost_outcome_count) == 4 - kept_outcome_count == 3


@pytest.mark.parametrize("fault", ["full", "unplugged"])
def test_killed_acquisition_loses_no_data_held_only_in_memory(live_session, disks, config, fault):
    disks.rescue.fill_free_space()
    start_fault, repair_fault = get_fault_actions(disks.sessions, fault)
    start_fault()
    live_session.run_trial(55)
    live_session.run_trial(75)
    wait_for_storage_alarm(live_session, "in memory only")
    find_worker_process(live_session.process, "acquisition").kill()
    wait_for_reconnection(live_session)
    live_session.device.sample_count += 20
    assert live_session.run_trial(105).trial == 4
    repair_fault()
    wait_for_storage_alarm(live_session, "can be written again")
    assert "hole of 2.1 s" in live_session.list_alarms("signal_gap")[0]
    live_session.stop_with_ctrl_c()
    assert_complete(live_session.directory, live_session, config, sample_count=1160)


def test_acquisition_without_supervisor_waits_for_free_space(live_session, disks, config):
    disks.rescue.fill_free_space()
    disks.sessions.fill_free_space()
    run_three_trials(live_session)
    acquisition = find_worker_process(live_session.process, "acquisition")
    live_session.process.kill()
    read_error_line(live_session.process, "only in the memory of")
    disks.sessions.release_space()
    wait_until(lambda: has_exited(acquisition))
    assert_complete(live_session.directory, live_session, config)
    assert read_session_info(live_session.directory).state == "interrupted"


def test_power_cut_with_full_disks_reports_loss_and_reuses_no_trial_number(live_session, disks, commands, config):
    disks.rescue.fill_free_space()
    disks.sessions.fill_free_space()
    run_three_trials(live_session)
    last_seq = live_session.received_events[-1].seq
    wait_until(lambda: read_progress(live_session.directory).seq >= last_seq)  # an alarm may follow at once
    kill_all_processes(live_session)
    disks.sessions.release_space()
    live_session.process = commands.start("run", "--resume", live_session.directory, env=disks.environment)
    wait_for_reconnection(live_session)
    assert re.search(r"about [56]\d s of signal.*trials [23] to 4", wait_for_storage_alarm(live_session, "Lost are"))
    assert live_session.run_trial(150).trial == 5
    live_session.stop_with_ctrl_c()
    assert any("Lost are" in note for note in read_session_info(live_session.directory).notes)
    replay(live_session.directory, config.parent / "replayed", config)
    assert read_result_tables(config.parent / "replayed") == read_result_tables(live_session.directory)


def test_power_cut_during_rescue_resumes_without_loss(live_session, disks, commands, config):
    disks.sessions.fill_free_space()
    live_session.run_trial(55)
    wait_for_storage_alarm(live_session, "the complete session is saved in")
    live_session.run_trial(75)
    kill_all_processes(live_session)
    disks.sessions.release_space()
    live_session.process = commands.start("run", "--resume", live_session.directory, env=disks.environment)
    wait_for_reconnection(live_session)
    live_session.run_trial(95)
    live_session.stop_with_ctrl_c()
    assert not disks.list_rescue_directories()
    assert read_session_info(live_session.directory).samples == FOUR_TRIAL_SAMPLE_COUNT
    assert [row["trial"] for row in read_table_rows(live_session.directory / "trials.csv")] == ["1", "2", "3", "4"]


def test_read_only_library_raises_alarm(commands, config, address, stream_name, disks):
    settings = prepare_demo_settings(Settings(), DemoOptions(), SessionObserver(), threading.Event())
    library = shutil.copytree(settings.retrieval.library, disks.sessions.path / "library")
    config.write_text(f"{config.read_text()}[retrieval]\nlibrary = '{library}'\n[loop]\npolicy = 'steer'\n")
    live_session = LiveSessionHarness(commands, config, address, stream_name)
    with live_session.subscription:
        live_session.run_trial(35)
        disks.sessions.set_read_only(True)
        live_session.run_trial(55)
        alarm_messages = wait_until(lambda: live_session.list_alarms("choice"))
        assert "affectloop learn" in alarm_messages[0]
        live_session.stop_with_ctrl_c()


def test_deleted_directory_raises_alarm_and_is_rewritten_at_session_end(live_session, disks, config):
    shutil.rmtree(live_session.directory.parent)
    assert "deleted" in wait_for_storage_alarm(live_session, "the complete session is saved in")
    run_three_trials(live_session)
    live_session.stop_with_ctrl_c()
    assert_complete(live_session.directory, live_session, config)
    assert live_session.directory.stat().st_mode & 0o077 == 0
    assert not disks.list_rescue_directories()


def test_renamed_directory_raises_alarm_and_is_followed(live_session, config):
    renamed_directory = Path(shutil.move(live_session.directory, live_session.directory.with_name("P2")))
    assert str(renamed_directory) in wait_for_storage_alarm(live_session, "was renamed")
    run_three_trials(live_session)
    live_session.stop_with_ctrl_c()
    assert_complete(renamed_directory, live_session, config)
    assert list(renamed_directory.parent.iterdir()) == [renamed_directory]
