"""Invalid markers and a stream with a missing column, through `run` and real LSL."""

import contextlib
import threading

import numpy as np
import pylsl
import pytest

from affectloop.acquisition.lsl.player import open_outlet
from affectloop.acquisition.records import Column, StreamHeader
from affectloop.console.replay import replay
from affectloop.core import subscribe
from affectloop.core.clock import PlaybackTiming
from tests.support import synthetic_signals
from tests.support.cli_runner import run_periodically, wait_for_output, wait_until
from tests.support.session_results import read_result_tables

RATE_HZ = 10
INITIAL_SIGNAL_S = 80


class RealTimeDevice:
    """Stream the synthetic signal and an event column at a declared speed. At `start_clock`, 80 s are already due."""

    def __init__(self, name, speed):
        self.name = name
        self.speed = speed
        self.sent_count = 0
        self.event_index = -1
        self.lock = threading.Lock()
        self.marker_outlet = pylsl.StreamOutlet(pylsl.StreamInfo(f"{name}-task", "Markers", 3, 0, "string", name))
        self.open_signal(first_column=0)

    def open_signal(self, first_column):
        """Replace the signal's outlet with one that lacks the columns before `first_column`."""
        columns = (*synthetic_signals.COLUMNS, Column("Event"))[first_column:]
        stream = StreamHeader(1, "signal", self.name, columns, "NIRS", "float32", float(RATE_HZ))
        with self.lock:
            self.first_column = first_column
            self.signal_outlet = open_outlet(stream, self.name, PlaybackTiming(self.speed))

    def start_clock(self):
        self.start_timestamp = pylsl.local_clock()
        self.origin_timestamp = self.start_timestamp - INITIAL_SIGNAL_S

    def get_time_s(self):
        return INITIAL_SIGNAL_S + (pylsl.local_clock() - self.start_timestamp) * self.speed

    def push_samples(self):
        with self.lock:
            indices = np.arange(self.sent_count, int(self.get_time_s() * RATE_HZ))
            self.sent_count += len(indices)
            if len(indices):
                times_s = indices / RATE_HZ
                event_codes = np.where(indices == self.event_index, 111, 0)
                values = np.column_stack([synthetic_signals.make_density(times_s), event_codes])
                timestamps = self.origin_timestamp + times_s
                self.signal_outlet.push_chunk(values[:, self.first_column :].tolist(), timestamps.tolist())

    def push_marker(self, error_s=0.0):
        """Push a positive onset whose timestamp is `error_s` ahead of the signal."""
        time_s = self.get_time_s() + error_s
        self.marker_outlet.push_sample([f"{time_s:.3f}", "111", "task"], self.origin_timestamp + time_s)

    def wait_for_signal(self, duration_s):
        stop_s = self.get_time_s() + duration_s
        wait_until(lambda: self.sent_count / RATE_HZ > stop_s)


def receive_event(events, topic, **expected_fields):
    """Return the next event of `topic` that has `expected_fields`, and skip all others."""
    while True:
        event = events.receive(60)
        assert event, f"no {topic} event with {expected_fields} arrived"
        if event.topic == topic and all(getattr(event, name) == value for name, value in expected_fields.items()):
            return event


@contextlib.contextmanager
def run_session(commands, config, address, device):
    """Yield the events of a live session, and check afterwards that its replay gives the same tables."""
    config.write_text(config.read_text() + "[trials]\npositive = [111]\nnegative = [100]\n")
    process = commands.start("run", "--participant", "P1", "--config", config, "--out", "live")
    with subscribe("alarm", "valence", "session", address=address) as events:
        assert device.signal_outlet.wait_for_consumers(60)
        assert device.marker_outlet.wait_for_consumers(60)
        device.start_clock()
        with run_periodically(device.push_samples, 0.02):
            receive_event(events, "session", state="ready")
            device.wait_for_signal(2.5 * device.speed)
            yield events
    process.terminate()
    wait_for_output(process)
    replay(commands.directory / "live", commands.directory / "replayed")
    assert read_result_tables(commands.directory / "replayed") == read_result_tables(commands.directory / "live")


@pytest.mark.parametrize("speed", [1, 10])
def test_mistimed_markers_are_rejected_at_start_and_after_clock_jump(commands, config, address, stream_name, speed):
    device = RealTimeDevice(stream_name, speed)
    with run_session(commands, config, address, device) as events:
        for error_s, reason in [(-20, "clock"), (0, None), (20, "clock"), (-20, "clock")]:
            device.push_marker(error_s)
            if reason:
                assert receive_event(events, "alarm").code == "clock"
            assert receive_event(events, "valence").reason == reason
    replay(commands.directory / "live", commands.directory / "lsl", lsl=True)
    assert read_result_tables(commands.directory / "lsl") == read_result_tables(commands.directory / "live")


def test_repeated_marker_event_column_and_missing_column_give_one_outcome_each(commands, config, address, stream_name):
    device = RealTimeDevice(stream_name, 5)
    with run_session(commands, config, address, device) as events:
        with run_periodically(device.push_marker, 0.002):
            assert "repeatedly" in receive_event(events, "alarm").message
        assert receive_event(events, "valence").trial == 1
        device.event_index = device.sent_count + 20
        outcome = receive_event(events, "valence")
        assert outcome.trial == 2
        assert outcome.status == "ok"
        assert outcome.label == "positive"

        device.open_signal(first_column=1)
        receive_event(events, "alarm", code="montage")
        device.wait_for_signal(10)
        device.push_marker()
        assert receive_event(events, "valence").reason == "no_signal"

        device.open_signal(first_column=0)
        receive_event(events, "alarm", code="signal_gap")
        device.wait_for_signal(31)  # longer than a warm-up
        device.push_marker()
        assert receive_event(events, "valence").status == "ok"
