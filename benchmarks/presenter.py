"""The cost of sending the presenter's markers and gaze to a real `affectloop run`, over the bus and over LSL."""

import contextlib
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pylsl

from affectloop.acquisition.simulator.study import TRUE_RATE_HZ, SimulatedStudy
from affectloop.core import subscribe
from affectloop.core.bus.presenter_protocol import GazeFormat
from affectloop.core.config.lsl_config import configure_lsl
from affectloop.core.config.settings import LslSettings, load_settings
from affectloop.core.events import Hold
from affectloop.core.markers import PresenterReport, encode_marker
from affectloop.core.presenter_streams import describe_gaze_stream
from affectloop.stimulus.connection.session_client import LiveSessionClient
from benchmarks.harness import find_free_address, print_header, print_row, time_call
from benchmarks.latency import CLOCK_OFFSET_WAIT_S, ManualPushDevice, get_cpu_time_s, start_affectloop

MARKER = PresenterReport(Hold(reason=None))
FRAME_S = 1 / 60
FRAME_COUNT = 1200
MARKER_INTERVAL_FRAMES = 6
GAZE_RATES_HZ = (60, 2000)
SCREEN_SIZE_PX = (1920, 1080)


def measure_transport(send_marker, send_gaze, rate_hz, device, events, process):
    """Return the median ms of a marker call and of a gaze call, a marker's median latency, and the CPU fraction."""
    marker_times_s = []
    gaze_times_s = []
    latencies_s = []
    gaze = np.ones((round(rate_hz * FRAME_S), 3))
    start_cpu_s = get_cpu_time_s(process) + time.process_time()
    start_time = time.perf_counter()
    for frame_index in range(FRAME_COUNT):
        time.sleep(max(0, start_time + frame_index * FRAME_S - time.perf_counter()))
        gaze[:, 0] = pylsl.local_clock()
        gaze_times_s.append(time_call(send_gaze, gaze)[0])
        if frame_index % MARKER_INTERVAL_FRAMES == 0:
            send_time = time.perf_counter()
            marker_times_s.append(time_call(send_marker)[0])
            assert events.receive(5)
            latencies_s.append(time.perf_counter() - send_time)
        elif frame_index % MARKER_INTERVAL_FRAMES == 1:
            elapsed_s = pylsl.local_clock() - device.start_timestamp
            device.push_samples(round(elapsed_s * TRUE_RATE_HZ))
    cpu_s = get_cpu_time_s(process) + time.process_time() - start_cpu_s
    cpu_fraction = cpu_s / (time.perf_counter() - start_time)
    medians_ms = [1000 * np.median(times_s) for times_s in (marker_times_s, gaze_times_s, latencies_s)]
    return *medians_ms, cpu_fraction


def measure_rate(rate_hz, directory):
    """Return the results of `measure_transport` by transport, for gaze at `rate_hz`."""
    device = ManualPushDevice(SimulatedStudy(4))
    address = find_free_address()
    with start_affectloop(device, directory, address) as process, subscribe("hold", address=address) as events:
        outlet = pylsl.StreamOutlet(describe_gaze_stream("peer", "peer", GazeFormat(rate_hz, SCREEN_SIZE_PX)))
        assert outlet.wait_for_consumers(60)
        time.sleep(CLOCK_OFFSET_WAIT_S)

        def push_marker():
            device.marker_outlet.push_sample([encode_marker(MARKER)], pylsl.local_clock())

        def push_gaze(gaze):
            outlet.push_chunk(gaze[:, 1:].astype(np.float32), gaze[:, 0].tolist())

        results = {"LSL": measure_transport(push_marker, push_gaze, rate_hz, device, events, process)}
        settings = load_settings(directory / f"{device.stream_name}.toml")
        with contextlib.closing(LiveSessionClient(settings, threading.Event())) as session_client:
            session_client.open_gaze_stream(rate_hz, SCREEN_SIZE_PX)

            def enqueue_marker():
                session_client.send_marker(MARKER, pylsl.local_clock())

            results["The bus"] = measure_transport(
                enqueue_marker, session_client.record_gaze, rate_hz, device, events, process
            )
    return results


def main():
    configure_lsl(LslSettings())
    print_header(
        "Transport", "Gaze", "A marker's call", "A frame's gaze call", "Marker to subscriber", "CPU of both sides"
    )
    with tempfile.TemporaryDirectory() as directory:
        for rate_hz in GAZE_RATES_HZ:
            results = measure_rate(rate_hz, Path(directory))
            for transport, (*medians_ms, cpu_fraction) in results.items():
                median_cells = [f"{median_ms:.3f} ms" for median_ms in medians_ms]
                print_row(transport, f"{rate_hz:,} Hz", *median_cells, f"{cpu_fraction:.1%}")


if __name__ == "__main__":
    main()
