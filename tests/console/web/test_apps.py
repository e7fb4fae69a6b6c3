"""The interfaces for third-party programs: the example clients, the WebSocket, and LSL input and output."""

import json
import shutil
import subprocess
import sys

import httpx
import mne
import numpy as np
import pylsl
import pytest
from mne_lsl.player import PlayerLSL
from mne_lsl.stream import StreamLSL
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from affectloop.core import subscribe
from tests.support import synthetic_signals
from tests.support.browser import read_console_url
from tests.support.cli_runner import find_worker_process, parse_json_lines, wait_for_output, wait_until
from tests.support.paths import REPOSITORY_DIRECTORY
from tests.support.session_results import read_table_rows

EXAMPLES_DIRECTORY = REPOSITORY_DIRECTORY / "examples"


def append_settings(config, text):
    config.write_text(config.read_text() + text)


def start_example_clients(commands, bus_address, console_url):
    """Start the three example clients, which `commands` ends with the test."""
    command_lines = [
        [sys.executable, EXAMPLES_DIRECTORY / "client.py", bus_address],
        [sys.executable, EXAMPLES_DIRECTORY / "plain_zmq.py", bus_address],
        ["node", EXAMPLES_DIRECTORY / "listen.mjs", console_url],
    ]
    processes = [
        subprocess.Popen(command_line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        for command_line in command_lines
    ]
    commands.processes += processes
    return processes


def test_example_clients_and_websocket_receive_every_trial(commands, config, address):
    if not shutil.which("node"):
        pytest.skip("Node.js is absent.")
    append_settings(config, '[console]\nport = 0\norigins = ["http://localhost:3000"]\n')
    demo_process = commands.start("demo", "--headless", "--trials", 6, "--speed", 25, "--config", config)
    url = read_console_url(demo_process)
    websocket_url = url.replace("http", "ws") + "/events?topic=valence"
    client_processes = start_example_clients(commands, address, url)
    with pytest.raises(InvalidStatus, match="403"):
        connect(websocket_url, origin="http://localhost:3001", proxy=None)
    first_event = json.loads(demo_process.stdout.readline())
    with connect(f"{websocket_url}&after={first_event['seq']}", origin="http://localhost:3000", proxy=None) as socket:
        websocket_events = [json.loads(message) for message in socket]
    assert websocket_events == parse_json_lines(demo_process.stdout.read())
    wait_for_output(demo_process)
    expected_lines = [f"{event['trial']} {event['p_positive']}" for event in (first_event, *websocket_events)]
    assert len(expected_lines) == 6
    for client_process in client_processes:
        assert wait_for_output(client_process).splitlines() == expected_lines


def test_console_responds_after_websockets_disconnect(commands, config):
    append_settings(config, "[console]\nport = 0\n")
    console_process = commands.start("console", "--config", config)
    url = console_process.stdout.readline().split()[-1]
    for _ in range(10):
        with connect(url.replace("http", "ws") + "/events", proxy=None, open_timeout=10) as socket:
            assert socket.ping().wait(10)
        with (
            httpx.Client(trust_env=False, timeout=10) as first_client,
            httpx.Client(trust_env=False, timeout=10) as second_client,
        ):
            for client in (first_client, second_client):
                assert client.get(f"{url}/api/state").json()["phase"] == "empty"


def receive_signal_event(address):
    with subscribe("signal", address=address) as events:
        signal_event = events.receive(60)
    assert signal_event
    return signal_event


def receive_decoded_trial(address, after_s):
    """Return the first valence event with a probability whose onset is later than `after_s`."""
    with subscribe("valence", address=address) as events:
        return next(event for event in events if event.status == "ok" and event.onset_s > after_s)


def read_valence_sample(valence_stream, trial):
    """Wait for the sample of `trial`, and return its probability and its LSL timestamp, which is the onset's."""

    def has_received_trial():
        (trial_numbers, *_), _ = valence_stream.get_data()
        return trial in trial_numbers

    wait_until(has_received_trial)
    (trial_numbers, probabilities, *_), timestamps = valence_stream.get_data()
    (sample_index,) = np.flatnonzero(trial_numbers == trial)
    return probabilities[sample_index], timestamps[sample_index]


def read_samples_until(stream, timestamp):
    """Wait for a sample after `timestamp`, and return the values, shape (channel, sample), and the timestamps."""

    def has_later_sample():
        _, timestamps = stream.get_data()
        return timestamps[-1] > timestamp

    wait_until(has_later_sample)
    return stream.get_data()


def test_lsl_outlets_are_off_by_default_and_readable_by_mne_lsl(tmp_path, commands, config, address, stream_name):
    haemoglobin_name = f"{stream_name} haemoglobin"
    valence_name = f"{stream_name} valence"
    commands.start("simulate", "--trials", 99, "--speed", 25, "--config", config)

    run_process = commands.start("run", "--participant", "P1", "--config", config, "--out", "without-outlets")
    receive_signal_event(address)
    resolved_names = {stream_info.name() for stream_info in pylsl.resolve_streams(1.0)}
    assert resolved_names.isdisjoint({haemoglobin_name, valence_name})
    run_process.terminate()
    wait_for_output(run_process)

    append_settings(config, '[lsl]\noutlets = ["haemoglobin", "valence"]\n')
    run_process = commands.start("run", "--participant", "P1", "--config", config, "--out", "with-outlets")
    receive_signal_event(address)  # the outlets exist once there is a signal
    haemoglobin_stream = StreamLSL(600, name=haemoglobin_name).connect(timeout=30)
    valence_stream = StreamLSL(600, name=valence_name).connect(timeout=30)
    signal_event = receive_signal_event(address)
    sample_time_s = signal_event.time_s[-1]
    valence_event = receive_decoded_trial(address, after_s=sample_time_s)
    p_positive, onset_timestamp = read_valence_sample(valence_stream, valence_event.trial)
    values, timestamps = read_samples_until(haemoglobin_stream, onset_timestamp)
    assert haemoglobin_stream.get_channel_types() == ["hbo"] * 24 + ["hbr"] * 24
    assert {multiplier for _, multiplier in haemoglobin_stream.get_channel_units()} == {-6}
    haemoglobin_stream.disconnect()
    valence_stream.disconnect()
    run_process.terminate()
    wait_for_output(run_process)

    row = read_table_rows(tmp_path / "with-outlets" / "trials.csv")[valence_event.trial - 1]
    assert p_positive == pytest.approx(float(row["p_positive"]))
    session_start_timestamp = onset_timestamp - float(row["onset_s"])
    expected_timestamp = session_start_timestamp + sample_time_s
    (sample_index,) = np.flatnonzero(np.abs(timestamps - expected_timestamp) < 1e-4)
    expected_values = [*signal_event.hbo[-1], *signal_event.hbr[-1]]
    np.testing.assert_allclose(values[:, sample_index], expected_values, rtol=1e-5)


def test_mne_lsl_player_provides_signal_and_annotations(commands, config, address, stream_name):
    append_settings(config, "[signal]\nwarm_up_s = 20\n")
    timestamps = synthetic_signals.make_timestamps(duration_s=70)
    info = mne.create_info([column.label for column in synthetic_signals.COLUMNS], 10.0, "fnirs_od")
    raw = mne.io.RawArray(synthetic_signals.make_density(timestamps).T, info, verbose="error")
    raw.set_annotations(mne.Annotations([40, 53], [12, 0], ["positive", "negative"]))
    run_process = commands.start("run", "--participant", "P1", "--config", config, "--out", "live")
    find_worker_process(run_process, "acquisition")  # the player does not wait for a consumer
    with (
        subscribe("valence", address=address) as events,
        PlayerLSL(raw, chunk_size=2, name=stream_name, source_id=stream_name),
    ):
        first_outcome = events.receive(90)
        second_outcome = events.receive(30)
    assert (first_outcome.label, first_outcome.status) == ("positive", "ok")
    assert (second_outcome.label, second_outcome.status) == ("negative", "ok")
    assert second_outcome.onset_s - first_outcome.onset_s == pytest.approx(13, abs=0.01)
