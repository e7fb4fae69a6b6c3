"""Latency from an LSL push to a subscriber of a real `affectloop run`, for one sample and for a trial's outcome."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pylsl
import zmq

from affectloop.acquisition.channels.column_mapping import map_columns
from affectloop.acquisition.lsl.player import open_outlet
from affectloop.acquisition.records import Samples
from affectloop.acquisition.simulator.oxysoft_stream import generate_oxysoft_records
from affectloop.acquisition.simulator.snirf_export import write_study_snirf
from affectloop.acquisition.simulator.study import TRUE_RATE_HZ, SimulatedStudy
from affectloop.core import subscribe
from affectloop.core.clock import PlaybackTiming
from affectloop.core.config.lsl_config import configure_lsl, format_lsl_config
from affectloop.core.config.settings import LslSettings, SourceSettings
from affectloop.core.markers import encode_marker
from benchmarks.harness import find_free_address, print_header, print_row, print_targets, start_command
from benchmarks.latency_baselines import BASELINES
from tests.support.mne_reference import compute_offline_features, read_raw_snirf
from tests.support.paths import DATA_DIRECTORY

SAMPLE_COUNT = 1000
WARM_UP_SAMPLE_COUNT = 200
TRIAL_COUNT = 105  # 45 minutes
CLOCK_OFFSET_WAIT_S = 1.5  # acquisition buffers a stream until it has the first clock offset


class SampleLatency(NamedTuple):
    median_ms: float
    p99_ms: float
    cpu_fraction: float  # of one core, summed over the implementation's processes


class ManualPushDevice:
    """A simulated Brite-24 that sends samples only when `push_samples` is called."""

    def __init__(self, study):
        self.stream_name = f"benchmark-{secrets.token_hex(4)}"
        self.signal_header, marker_header, *records = generate_oxysoft_records(study, self.stream_name)
        signal_chunks = [
            record for record in records if isinstance(record, Samples) and record.stream_id == self.signal_header.id
        ]
        self.values = np.vstack([chunk.values for chunk in signal_chunks])
        self.signal_outlet = open_outlet(self.signal_header, self.stream_name, PlaybackTiming())
        self.marker_outlet = open_outlet(marker_header, f"{self.stream_name}-markers", PlaybackTiming())
        self.start_timestamp = pylsl.local_clock()
        self.sent_count = 0

    def push_samples(self, end_index):
        """Push the unsent samples before `end_index`, and return the `time.perf_counter` just before the push."""
        values = self.values[self.sent_count : end_index]
        timestamps = (self.start_timestamp + np.arange(self.sent_count, end_index) / TRUE_RATE_HZ).tolist()
        self.sent_count = end_index
        start_time = time.perf_counter()
        self.signal_outlet.push_chunk(values, timestamps)
        return start_time


@contextlib.contextmanager
def start_affectloop(device, directory, address):
    """Run `affectloop run` on `device` during a `with` block. Its settings are in `directory`/STREAM_NAME.toml."""
    config_path = directory / f"{device.stream_name}.toml"
    config_path.write_text(f'source.stream = "{device.stream_name}"\nsource.wait_s = 60\nbus.address = "{address}"\n')
    with start_command(
        "run", "--participant", "B", "--config", config_path, "--out", directory / device.stream_name
    ) as process:
        assert device.signal_outlet.wait_for_consumers(60)
        assert device.marker_outlet.wait_for_consumers(60)
        yield process


@contextlib.contextmanager
def start_baseline(implementation, device, study, address):
    """Run one of `BASELINES` on `device` during a `with` block."""
    channel_indices = map(str, map_columns(device.signal_header, study.montage, SourceSettings()).indices)
    command_line = [
        sys.executable,
        "-m",
        "benchmarks.latency_baselines",
        implementation,
        device.stream_name,
        address,
        *channel_indices,
    ]
    with subprocess.Popen(command_line, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        assert device.signal_outlet.wait_for_consumers(60)
        yield process


def get_cpu_time_s(process):
    """Return the user and system CPU time of `process` and its descendants."""
    parent = psutil.Process(process.pid)
    cpu_times = [member.cpu_times() for member in (parent, *parent.children(recursive=True))]
    return sum(times.user + times.system for times in cpu_times)


def measure_sample_latency(implementation, directory):
    """Return the `SampleLatency` at 50 Hz of "affectloop" or of one of `BASELINES`."""
    study = SimulatedStudy(2)
    address = find_free_address()
    device = ManualPushDevice(study)
    if implementation == "affectloop":
        process_context = start_affectloop(device, directory, address)
    else:
        process_context = start_baseline(implementation, device, study, address)
    with zmq.Context.instance().socket(zmq.SUB) as socket, process_context as process:
        socket.subscribe("signal")
        socket.setsockopt(zmq.RCVTIMEO, 200)
        socket.connect(address)

        def time_one_sample():
            push_time = device.push_samples(device.sent_count + 1)
            try:
                socket.recv()  # the topic
                socket.recv()  # the payload
                arrival_time = time.perf_counter()
            except zmq.Again:
                arrival_time = np.inf
            time.sleep(max(0, push_time + 1 / TRUE_RATE_HZ - time.perf_counter()))
            return arrival_time - push_time

        for _ in range(WARM_UP_SAMPLE_COUNT):
            time_one_sample()
        while socket.poll(100):
            socket.recv_multipart()
        start_cpu_s = get_cpu_time_s(process)
        start_time = time.perf_counter()
        latencies_s = [time_one_sample() for _ in range(SAMPLE_COUNT)]
        cpu_fraction = (get_cpu_time_s(process) - start_cpu_s) / (time.perf_counter() - start_time)
    median_ms, p99_ms = np.percentile(latencies_s, [50, 99]) * 1000
    return SampleLatency(median_ms, p99_ms, cpu_fraction)


def measure_trial_latencies(study, directory):
    """Return each trial's latency in ms, and the seconds from the last sample to the "no_signal" alarm.

    Only the last samples of each trial are pushed in real time. The rest of the signal is pushed in bulk.
    """
    device = ManualPushDevice(study)
    address = find_free_address()
    latencies_ms = []
    with start_affectloop(device, directory, address), subscribe("trial", "valence", address=address) as outcomes:
        time.sleep(CLOCK_OFFSET_WAIT_S)
        for planned_trial in study.trials:
            onset_index = round(planned_trial.onset_s * TRUE_RATE_HZ)
            last_index = onset_index + int(np.ceil(12 * TRUE_RATE_HZ))
            device.push_samples(onset_index)
            onset_timestamp = device.start_timestamp + onset_index / TRUE_RATE_HZ
            device.marker_outlet.push_sample([encode_marker(planned_trial.marker)], onset_timestamp)
            # Without this wait, the trial's 12 s of signal could arrive before its marker, unlike a real signal.
            assert outcomes.receive(5).topic == "trial"
            device.push_samples(last_index - 3)
            time.sleep(0.15)
            while device.sent_count <= last_index:
                time.sleep(1 / TRUE_RATE_HZ)
                push_time = device.push_samples(device.sent_count + 1)
            outcome = outcomes.receive(5)
            latencies_ms.append((time.perf_counter() - push_time) * 1000)
            assert outcome.reason in (None, "untrained"), outcome
        with subscribe("alarm", address=address, after=outcome.seq) as alarms:
            assert alarms.receive(10).code == "no_signal"
            alarm_s = time.perf_counter() - push_time
    return latencies_ms, alarm_s


def measure_mne_latencies(study, directory):
    """Return the time in ms that MNE takes on the 120 s before a trial's end, without transport or a model."""
    write_study_snirf(study, directory / "study.snirf")
    raw = read_raw_snirf(directory / "study.snirf")
    latencies_ms = []
    for planned_trial in study.trials[5::5]:
        window = raw.copy().crop(planned_trial.onset_s - 108, planned_trial.onset_s + 12)
        start_time = time.perf_counter()
        compute_offline_features(window, [108.0])
        latencies_ms.append((time.perf_counter() - start_time) * 1000)
    return latencies_ms


def print_latency_tables(sample_latencies, trial_latencies_ms, mne_median_ms):
    print_header("One sample to a subscriber", "Median", "99th percentile", "CPU")
    for implementation, (median_ms, p99_ms, cpu_fraction) in sample_latencies.items():
        print_row(implementation, f"{median_ms:.2f} ms", f"{p99_ms:.2f} ms", f"{cpu_fraction:.1%}")
    print_header("A trial's last sample to its valence event", "Median")
    print_row("MNE on the last 120 s", f"{mne_median_ms:.0f} ms")
    print_row("affectloop", f"{np.median(trial_latencies_ms):.2f} ms")
    third_medians_ms = [np.median(third) for third in np.array_split(trial_latencies_ms, 3)]
    print_row("By third of the session", ", ".join(f"{median_ms:.2f}" for median_ms in third_medians_ms))
    print_row("The first trial", f"{trial_latencies_ms[0]:.2f} ms")


def print_latency_targets(sample_latencies, trial_speedup, alarm_s):
    affectloop = sample_latencies["affectloop"]
    polling = sample_latencies["mne-lsl"]
    callback = sample_latencies["mne-lsl from a callback"]
    polling_ratio = affectloop.median_ms / polling.median_ms
    callback_ratio = affectloop.median_ms / callback.median_ms
    cpu_ratio = affectloop.cpu_fraction / min(polling.cpu_fraction, callback.cpu_fraction)
    print_targets(
        ("Half of mne-lsl's latency", f"{polling_ratio:.2f}", polling_ratio <= 0.5),
        ("Half of the latency of mne-lsl from a callback", f"{callback_ratio:.2f}", callback_ratio <= 0.5),
        ("A quarter of the CPU of either", f"{cpu_ratio:.2f}", cpu_ratio <= 0.25),
        ("A trial 30 times as fast as MNE", f"{trial_speedup:.0f}", trial_speedup >= 30),
        ("An alarm within 2 s of the last sample", f"{alarm_s:.2f} s", alarm_s <= 2),
    )


def main():
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        configure_lsl(LslSettings())
        (directory / "lsl_api.cfg").write_text(format_lsl_config(LslSettings()))
        os.environ["LSLAPICFG"] = str(directory / "lsl_api.cfg")  # mne-lsl has its own copy of liblsl
        sample_latencies = {
            implementation: measure_sample_latency(implementation, directory)
            for implementation in (*BASELINES, "affectloop")
        }
        image_directory = DATA_DIRECTORY / "osie" / "images"
        with start_command("index", image_directory, "--library", directory / "library") as index_process:
            sample_latencies["affectloop, while `index` runs"] = measure_sample_latency("affectloop", directory)
            assert index_process.poll() is None
        study = SimulatedStudy(TRIAL_COUNT)
        trial_latencies_ms, alarm_s = measure_trial_latencies(study, directory)
        mne_median_ms = np.median(measure_mne_latencies(study, directory))
    print_latency_tables(sample_latencies, trial_latencies_ms, mne_median_ms)
    trial_speedup = mne_median_ms / np.median(trial_latencies_ms)
    print_latency_targets(sample_latencies, trial_speedup, alarm_s)


if __name__ == "__main__":
    main()
