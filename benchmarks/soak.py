"""Memory and latency over a long session and one with many channels, with 50 subscribers of which one stalls."""

import contextlib
import json
import math
import secrets
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pylsl
import zmq

from affectloop.acquisition.lsl.player import open_outlet
from affectloop.acquisition.records import Column, StreamHeader
from affectloop.core import subscribe
from affectloop.core.clock import PlaybackTiming
from affectloop.core.config.lsl_config import configure_lsl
from affectloop.core.config.settings import LslSettings
from benchmarks.harness import print_header, print_row, print_targets
from tests.support import synthetic_signals
from tests.support.cli_runner import CommandRunner

BUS_PORT = 5840
SUBSCRIBER_COUNT = 50
TRIAL_INTERVAL_S = 25
FIRST_ONSET_S = 31  # just after the warm-up
END_MARGIN_S = 14  # a trial that started later would be incomplete
LOOP_DURATION_S = 410  # of the synthetic signal, which repeats
MAX_PUSH_SAMPLE_COUNT = 500
MAX_PUSHES_PER_S = 100
CLOCK_OFFSET_WAIT_S = 1.5  # acquisition buffers a stream until it has the first clock offset
LABELS = ("positive", "negative")


class QuarterResult(NamedTuple):
    memory_mb: int
    sample_latency_ms: float
    trial_latency_ms: float


def write_tiled_montage(directory, cap_count):
    """Write montage.toml with `cap_count` caps side by side, and return its channel names."""
    montage = synthetic_signals.MONTAGE
    channel_names = []
    position_lines = []
    for cap_index in range(cap_count):
        channel_names += [
            f"S{channel.source + 10 * cap_index}_D{channel.detector + 8 * cap_index}" for channel in montage.channels
        ]
        for prefix, optodes in (("S", montage.sources), ("D", montage.detectors)):
            position_lines += [
                f"{prefix}{optode_number + len(optodes) * cap_index} = [{x}, {y + 100 * cap_index}]"
                for optode_number, (x, y, _) in optodes.items()
            ]
    lines = [f"channels = {json.dumps(channel_names)}", "[positions_mm]", *position_lines]
    (directory / "montage.toml").write_text("\n".join(lines))
    return channel_names


def write_settings(directory, stream_name, has_custom_montage):
    text = (
        f'[bus]\naddress = "127.0.0.1:{BUS_PORT}"\n'
        f'[source]\nstream = "{stream_name}"\nmarkers = ["{stream_name}-keys"]\nwait_s = 60\n'
    )
    if has_custom_montage:
        text += '[montage]\nfile = "montage.toml"\n'
    (directory / "lab.toml").write_text(text)


def connect_subscriber(context, durable_topics, live_topic, queue_size):
    """Return a subscriber's journal socket and its socket for live topics."""
    journal_socket = context.socket(zmq.DEALER)
    journal_socket.rcvhwm = queue_size
    journal_socket.connect(f"tcp://127.0.0.1:{BUS_PORT + 1}")
    journal_socket.send_json({"type": "Follow", "topics": durable_topics})
    live_socket = context.socket(zmq.SUB)
    live_socket.rcvhwm = queue_size
    live_socket.connect(f"tcp://127.0.0.1:{BUS_PORT}")
    live_socket.subscribe(live_topic)
    return journal_socket, live_socket


@contextlib.contextmanager
def start_subscribers(live_topic):
    """Connect all subscribers but the measuring one. One never reads. Yield the others' outcome counts by socket."""
    context = zmq.Context()
    poller = zmq.Poller()
    event_counts = {}
    stop_event = threading.Event()
    stalled_sockets = connect_subscriber(context, ["epoch", "valence"], live_topic="", queue_size=1)
    for _ in range(SUBSCRIBER_COUNT - 2):
        journal_socket, live_socket = connect_subscriber(context, ["valence"], live_topic, queue_size=1000)
        poller.register(journal_socket, zmq.POLLIN)
        poller.register(live_socket, zmq.POLLIN)
        event_counts[journal_socket] = 0

    def receive_events():
        while not stop_event.is_set():
            for socket, _ in poller.poll(100):
                frames = socket.recv_multipart(copy=False)
                if socket in event_counts:
                    event_counts[socket] += len(frames) - 1  # the first frame is the batch's header

    thread = threading.Thread(target=receive_events)
    thread.start()
    try:
        yield event_counts
    finally:
        stop_event.set()
        thread.join()
        for socket in stalled_sockets:
            socket.close(linger=0)
        context.destroy(linger=0)


class SoakDevice:
    """Stream a repeating synthetic signal of `duration_s` at `speed` times real time, with a marker for each trial."""

    def __init__(self, stream_name, channel_names, cap_count, rate_hz, speed, duration_s):
        self.rate_hz = rate_hz
        self.speed = speed
        self.duration_s = duration_s
        self.start_timestamp = math.nan
        self.sent_count = 0
        self.trial_count = 0
        self._rng = np.random.default_rng(0)
        density = synthetic_signals.make_density(synthetic_signals.make_timestamps(rate_hz, LOOP_DURATION_S))
        values = np.hstack([np.tile(wavelength_values, cap_count) for wavelength_values in np.hsplit(density, 2)])
        self._values = (values + self._rng.normal(0, 2e-4, values.shape)).astype(np.float32)
        columns = tuple(
            Column(f"{channel_name} {wavelength_nm}", "optical_density_ln")
            for wavelength_nm in (760, 850)
            for channel_name in channel_names
        )
        header = StreamHeader(1, "signal", stream_name, columns, "NIRS", "float32", rate_hz)
        self.signal_outlet = open_outlet(header, stream_name, PlaybackTiming(speed))
        marker_info = pylsl.StreamInfo(f"{stream_name}-keys", "Markers", 1, 0, "string", stream_name)
        self.marker_outlet = pylsl.StreamOutlet(marker_info)

    def push_due_samples(self):
        """Wait until the next chunk is due, and push it and any marker in it. Return the push's `time.perf_counter`."""
        samples_per_s = self.speed * self.rate_hz
        due_count = math.ceil((pylsl.local_clock() - self.start_timestamp) * samples_per_s + 1e-9)
        stop_index = min(due_count, self.sent_count + MAX_PUSH_SAMPLE_COUNT)
        stop_index = max(stop_index, self.sent_count + math.ceil(samples_per_s / MAX_PUSHES_PER_S))
        sample_indices = np.arange(self.sent_count, stop_index)
        due_timestamp = self.start_timestamp + sample_indices[-1] / samples_per_s
        time.sleep(max(0, due_timestamp - pylsl.local_clock()))
        push_time = time.perf_counter()
        self.sent_count = stop_index
        timestamps = self.start_timestamp + sample_indices / self.rate_hz
        self.signal_outlet.push_chunk(self._values[sample_indices % len(self._values)], timestamps.tolist())
        self._push_due_marker()
        return push_time

    def _push_due_marker(self):
        onset_s = FIRST_ONSET_S + TRIAL_INTERVAL_S * self.trial_count
        if onset_s < min(self.sent_count / self.rate_hz, self.duration_s - END_MARGIN_S):
            # The first four trials alternate, so that the decoder has both labels early.
            label_index = self._rng.integers(2) if self.trial_count > 3 else self.trial_count % 2
            self.marker_outlet.push_sample([LABELS[label_index]], self.start_timestamp + onset_s)
            self.trial_count += 1


def measure_latencies(device, events, stop_index):
    """Push the samples before `stop_index`, and return the latencies in ms of the chunks and of the outcomes."""
    sample_latencies_ms = []
    trial_latencies_ms = []
    while device.sent_count < stop_index:
        push_time = device.push_due_samples()
        last_sample_threshold_s = (device.sent_count - 1.5) / device.rate_hz  # half a sample before the last one
        while True:
            event = events.receive(30)
            if event.topic == "valence":
                trial_latencies_ms.append(event.latency_ms)
            elif event.time_s[-1] >= last_sample_threshold_s:
                break
        sample_latencies_ms.append(1000 * (time.perf_counter() - push_time))
    return sample_latencies_ms, trial_latencies_ms


def measure_quarters(title, device, events, processes):
    """Play the whole signal, and print a row per quarter. Return the quarters' results and the number of outcomes."""
    quarter_results = []
    outcome_count = 0
    for quarter in range(1, 5):
        stop_index = quarter * device.duration_s * device.rate_hz / 4
        sample_latencies_ms, trial_latencies_ms = measure_latencies(device, events, stop_index)
        outcome_count += len(trial_latencies_ms)
        memory_mb = [round(process.memory_info().rss / 1e6) for process in processes]
        sample_median_ms, sample_p99_ms = np.percentile(sample_latencies_ms, [50, 99])
        trial_median_ms = np.median(trial_latencies_ms)
        memory_text = ", ".join(map(str, memory_mb))
        print_row(title, quarter, memory_text, f"{sample_median_ms:.1f}, {sample_p99_ms:.1f}", f"{trial_median_ms:.1f}")
        quarter_results.append(QuarterResult(sum(memory_mb), sample_median_ms, trial_median_ms))
    return quarter_results, outcome_count


def build_targets(title, first, last):
    """Return the target rows that compare the `last` quarter's result with the `first`."""
    comparisons = [
        ("memory", 1.1, last.memory_mb / first.memory_mb),
        ("a sample's latency", 1.5, last.sample_latency_ms / first.sample_latency_ms),
        ("a trial's latency", 1.5, last.trial_latency_ms / first.trial_latency_ms),
    ]
    return [
        (f"{title}: {metric_name} within {limit}× of the first quarter's", f"{ratio:.2f}×", ratio <= limit)
        for metric_name, limit, ratio in comparisons
    ]


def run_soak(title, cap_count, rate_hz, speed, duration_s):
    """Run one session, check that no sample or outcome is lost, and return its target rows."""
    stream_name = f"soak-{secrets.token_hex(4)}"
    with contextlib.ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        commands = cleanup.enter_context(contextlib.closing(CommandRunner(directory)))
        channel_names = write_tiled_montage(directory, cap_count)
        write_settings(directory, stream_name, has_custom_montage=cap_count > 1)
        device = SoakDevice(stream_name, channel_names, cap_count, rate_hz, speed, duration_s)
        run_process = commands.start("run", "--participant", "P1", "--out", "live")
        threading.Thread(target=run_process.stdout.read, daemon=True).start()  # keeps the pipe from filling
        assert device.signal_outlet.wait_for_consumers(60)
        assert device.marker_outlet.wait_for_consumers(60)
        supervisor = psutil.Process(run_process.pid)
        processes = [supervisor, *supervisor.children()]
        with (
            start_subscribers("signal" if speed == 1 else "quality") as event_counts,
            subscribe("signal", "valence", address=f"127.0.0.1:{BUS_PORT}") as events,
        ):
            time.sleep(CLOCK_OFFSET_WAIT_S)
            device.start_timestamp = pylsl.local_clock()
            quarter_results, outcome_count = measure_quarters(title, device, events, processes)
            elapsed_s = pylsl.local_clock() - device.start_timestamp
            run_process.terminate()
            outcome_count += sum(event.topic == "valence" for event in events)
            run_process.wait()
        assert outcome_count == device.trial_count, (outcome_count, device.trial_count)
        assert set(event_counts.values()) == {device.trial_count}, (event_counts, device.trial_count)
        session_info = json.loads((directory / "live" / "session.json").read_text())
        assert session_info["samples"] == device.sent_count
    summary = f"{device.sent_count:,} samples and {device.trial_count:,} trials in {elapsed_s:.0f} s, none lost"
    print_row(summary, "", "", "", "")
    return build_targets(title, quarter_results[0], quarter_results[-1])


def main():
    configure_lsl(LslSettings())
    print_header("Run", "Quarter", "MB: supervisor, acquisition, decoder", "Sample, ms: median, 99th", "Trial, ms")
    long_targets = run_soak("8 hours", cap_count=1, rate_hz=50, speed=150, duration_s=8 * 3600)
    wide_targets = run_soak("240 channels", cap_count=10, rate_hz=100, speed=1, duration_s=480)
    print_targets(*long_targets, *wide_targets)


if __name__ == "__main__":
    main()
