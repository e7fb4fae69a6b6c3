"""A fake fNIRS device on LSL, and a live session that records it."""

import numpy as np
import pylsl

from affectloop.acquisition.lsl.player import open_outlet
from affectloop.acquisition.records import StreamHeader
from affectloop.core import subscribe
from affectloop.core.clock import PlaybackTiming
from tests.support import synthetic_signals
from tests.support.cli_runner import list_process_tree, wait_for_output


class FakeLslDevice:
    """A device whose synthetic signal has timestamps at 10 Hz, but is pushed on demand instead of in real time."""

    def __init__(self, name, columns=synthetic_signals.COLUMNS):
        self.stream_name = name
        self.start_time = pylsl.local_clock()
        self.sample_count = 0
        self.marker_outlet = pylsl.StreamOutlet(pylsl.StreamInfo(f"{name}-keys", "Markers", 1, 0, "int32", name))
        self.open_signal_outlet(columns)

    def open_signal_outlet(self, columns):
        self.column_indices = [synthetic_signals.COLUMNS.index(column) for column in columns]
        stream = StreamHeader(1, "signal", self.stream_name, tuple(columns), "NIRS", "float32", 10.0)
        self.signal_outlet = open_outlet(stream, self.stream_name, PlaybackTiming())

    def wait_for_consumers(self):
        """Wait until both outlets have an inlet, because LSL drops what is pushed earlier."""
        assert self.signal_outlet.wait_for_consumers(60)
        assert self.marker_outlet.wait_for_consumers(60)

    def push_samples(self, until_s):
        times = np.arange(self.sample_count, round(until_s * 10)) / 10
        self.sample_count = round(until_s * 10)
        values = synthetic_signals.make_density(times)[:, self.column_indices]
        self.signal_outlet.push_chunk(values, (self.start_time + times).tolist())

    def push_marker(self, time_s, code=1):
        self.marker_outlet.push_sample([code], self.start_time + time_s)


class LiveSessionHarness:
    """Run `affectloop run` on a `FakeLslDevice`, and collect the session's events. Close `subscription` afterwards."""

    def __init__(self, commands, config, address, name, directory="live", **options):
        config.write_text(config.read_text() + "[trials]\npositive = [1]\nnegative = [2]\n")
        self.device = FakeLslDevice(name)
        self.directory = commands.directory / directory
        self.received_events = []
        self.process = commands.start("run", "--participant", "P1", "--config", config, "--out", directory, **options)
        self.subscription = subscribe(address=address)
        self.device.wait_for_consumers()

    def wait_for_event(self, topic, **fields):
        """Return the next event of `topic` that has the values in `fields`."""
        while event := self.subscription.receive(60):
            self.received_events.append(event)
            if event.topic == topic and all(getattr(event, key) == value for key, value in fields.items()):
                return event
        raise AssertionError(f"timed out waiting for a {topic} event with {fields}")

    def list_alarms(self, code):
        """Return the messages of the alarms with `code` that have been received so far."""
        self.received_events.extend(iter(lambda: self.subscription.receive(0), None))
        return [event.message for event in self.received_events if event.topic == "alarm" and event.code == code]

    def run_trial(self, onset_s, code=1):
        """Push a marker at `onset_s` and the signal of its epoch, and return the trial's outcome."""
        self.device.push_samples(onset_s)
        self.device.push_marker(onset_s, code)
        self.wait_for_event("trial")
        self.device.push_samples(onset_s + 13)
        return self.wait_for_event("valence")

    def stop_with_ctrl_c(self):
        """Stop the session as a terminal's Ctrl-C does, and check that all its processes have exited."""
        processes = list_process_tree(self.process)
        self.process.send_ctrl_c()
        wait_for_output(self.process)
        assert not any(process.is_running() for process in processes)
