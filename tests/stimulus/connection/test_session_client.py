"""The presenter's connection to a real `affectloop run`, without a window."""

import contextlib
import itertools
import threading

import numpy as np
import psutil
import pylsl
import pytest

from affectloop.acquisition.formats.registry import read_recording
from affectloop.acquisition.records import Samples, StreamHeader
from affectloop.console.replay import replay
from affectloop.core import subscribe
from affectloop.core.config.settings import load_settings
from affectloop.core.errors import StimulusError
from affectloop.core.events import Order, PlannedTrial
from affectloop.core.markers import OffsetMarker, Onset, encode_marker, get_presenter_stream_name
from affectloop.stimulus.connection.session_client import LiveSessionClient
from tests.support.cli_runner import find_worker_process, has_exited, run_periodically, wait_until
from tests.support.live_session import LiveSessionHarness
from tests.support.session_results import read_result_tables

PLANNED_TRIALS = [PlannedTrial(f"{number}.jpg") for number in (1, 2, 3)]
ORDER = Order(paradigm="iaps", seed=0, first_trial=1, start_at=1, slots=PLANNED_TRIALS)


@pytest.fixture
def live_session(commands, config, address, stream_name):
    session = LiveSessionHarness(commands, config, address, stream_name)
    with session.subscription:
        yield session


@contextlib.contextmanager
def join_session(settings, report=pytest.fail):
    """Yield a client whose order the session has recorded. By default, a report of lost samples fails the test."""
    with contextlib.closing(LiveSessionClient(settings, threading.Event(), report)) as session_client:
        session_client.schedule_order_report(ORDER)
        wait_until(lambda: session_client.get_blocking_reason(for_trial=False) is None)
        yield session_client


def start_trial(live_session, session_client, trial, onset_s):
    live_session.device.push_samples(onset_s)
    session_client.send_marker(Onset(f"{trial}.jpg", "positive", trial=trial), live_session.device.start_time + onset_s)


def read_samples(live_session, settings, stream_name):
    """Return the recorded `Samples` records of all streams named `stream_name`."""
    records = read_recording(live_session.directory / "session.xdf", settings.source).records
    stream_ids = {record.id for record in records if isinstance(record, StreamHeader) and record.name == stream_name}
    return [record for record in records if isinstance(record, Samples) and record.stream_id in stream_ids]


def count_samples(live_session, settings, stream_name):
    return sum(len(samples.timestamps) for samples in read_samples(live_session, settings, stream_name))


def open_inlet(stream_name):
    streams = pylsl.resolve_byprop("name", stream_name, timeout=30)
    inlet = pylsl.StreamInlet(streams[0])
    inlet.open_stream(30)
    return inlet


def restart_acquisition_between_trials(live_session, session_client):
    """Run two trials, and send the markers between them while acquisition is first suspended and then dead."""
    device = live_session.device
    start_trial(live_session, session_client, 1, 35)
    live_session.wait_for_event("trial")
    device.push_samples(48)
    assert live_session.wait_for_event("valence").onset_s == 35
    acquisition = find_worker_process(live_session.process, "acquisition")
    acquisition.suspend()
    session_client.send_marker(OffsetMarker(1), device.start_time + 48)
    wait_until(lambda: session_client.get_blocking_reason(for_trial=False))
    acquisition.kill()
    session_client.send_marker(Onset("2.jpg", "negative", trial=2), device.start_time + 55)
    assert live_session.wait_for_event("trial").onset_s == 55
    assert device.signal_outlet.wait_for_consumers(60)
    device.push_samples(68)
    assert live_session.wait_for_event("valence").status == "ok"


def test_markers_and_gaze_survive_killed_acquisition_and_replay_exactly(live_session, config, stream_name, tmp_path):
    settings = load_settings(config)
    gaze_counter = itertools.count()  # each sample's x is its index, so a lost or repeated sample is detected

    def send_gaze():
        session_client.record_gaze(np.array([[pylsl.local_clock(), next(gaze_counter), np.nan] for _ in range(5)]))

    with join_session(settings) as session_client:
        session_client.open_gaze_stream(1000, (1920, 1080))
        with run_periodically(send_gaze, 0.005):
            restart_acquisition_between_trials(live_session, session_client)
    live_session.stop_with_ctrl_c()

    marker_stream_name = get_presenter_stream_name(stream_name)
    marker_records = read_samples(live_session, settings, marker_stream_name)
    texts = [text.decode() for samples in marker_records for (text,) in samples.values]
    assert texts[2:] == [encode_marker(OffsetMarker(1)), encode_marker(Onset("2.jpg", "negative", trial=2))]
    gaze_records = read_samples(live_session, settings, f"{marker_stream_name} gaze")
    gaze_x, gaze_y = np.concatenate([samples.values for samples in gaze_records]).T
    sent_gaze_count = next(gaze_counter)
    assert gaze_x.tolist() == list(range(sent_gaze_count))
    assert np.isnan(gaze_y).all()
    for use_lsl in (False, True):
        replay_directory = tmp_path / f"replay-{use_lsl}"
        replay(live_session.directory, replay_directory, config, lsl=use_lsl)
        assert read_result_tables(replay_directory) == read_result_tables(live_session.directory)


def test_second_presenter_is_rejected_until_first_has_died(live_session, config):
    settings = load_settings(config)
    with join_session(settings) as session_client:
        with pytest.raises(StimulusError, match="Another presenter is running"):
            LiveSessionClient(settings, threading.Event())
        start_trial(live_session, session_client, 1, 35)
        live_session.wait_for_event("trial")
        wait_until(lambda: not session_client._uploader.pending_marker_count)
        session_client._uploader.close()  # without the final upload, as in a killed process
        assert live_session.wait_for_event("alarm", code="marker").cause == "presenter_lost"
    live_session.device.push_samples(48)
    assert live_session.wait_for_event("valence").reason == "interrupted"
    with join_session(settings) as session_client:
        assert session_client.last_trial == 1


def test_unconfirmed_markers_are_reported(live_session, config):
    messages = []
    settings = load_settings(config).apply_overrides({"source": {"wait_s": 3}})
    live_session.wait_for_event("session", state="started")
    acquisition = find_worker_process(live_session.process, "acquisition")
    with join_session(settings, messages.append) as session_client:
        psutil.Process(live_session.process.pid).kill()
        acquisition.kill()
        wait_until(lambda: has_exited(acquisition))
        session_client.send_marker(OffsetMarker(1), pylsl.local_clock())
    assert "the last 1 markers and 0 gaze samples" in messages[0]


def test_gaze_after_session_end_is_not_reported_as_lost(live_session, config):
    with pytest.raises(StimulusError, match="session has ended"), join_session(load_settings(config)) as session_client:
        session_client.open_gaze_stream(1000, (1920, 1080))
        live_session.stop_with_ctrl_c()
        session_client.record_gaze(np.ones((3, 3)))
        wait_until(session_client.poll_events)


def test_demo_rejects_presenter(commands, config, address):
    commands.start("demo", "--headless", "--speed", 1, "--config", config)
    with subscribe("session", address=address) as events:
        assert events.receive(180)
    with pytest.raises(StimulusError, match="is a demo or a replay"):
        wait_until(lambda: LiveSessionClient(load_settings(config), threading.Event()).close())


def test_lsl_outlets_publish_copies_that_are_not_recorded_twice(live_session, config, stream_name):
    settings = load_settings(config).apply_overrides({"lsl": {"outlets": ["markers", "gaze"]}})
    marker_stream_name = get_presenter_stream_name(stream_name)
    gaze_stream_name = f"{marker_stream_name} gaze"
    with join_session(settings) as session_client:
        session_client.open_gaze_stream(1000, (1920, 1080))
        marker_inlet = open_inlet(marker_stream_name)
        gaze_inlet = open_inlet(gaze_stream_name)
        later_stream_info = pylsl.StreamInfo(f"{stream_name}-later", "Markers", 1, 0, "string", stream_name)
        later_outlet = pylsl.StreamOutlet(later_stream_info)
        assert later_outlet.wait_for_consumers(60)  # so acquisition has discovered the two earlier streams
        session_client.send_marker(OffsetMarker(1), 12.5)
        session_client.record_gaze(np.array([[13.5, 640.0, 360.0]]))
        assert marker_inlet.pull_sample(30) == ([encode_marker(OffsetMarker(1))], 12.5)
        assert gaze_inlet.pull_sample(30) == ([640, 360], 13.5)
    live_session.stop_with_ctrl_c()
    assert count_samples(live_session, settings, marker_stream_name) == 2  # the order and the offset
    assert count_samples(live_session, settings, gaze_stream_name) == 1
