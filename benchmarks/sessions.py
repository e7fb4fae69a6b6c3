"""The duration of each operation on a session or a cohort, through each interface, at three sizes."""

import contextlib
import csv
import functools
import http.client
import itertools
import json
import shutil
import tempfile
import warnings
from collections import defaultdict
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import mne_nirs
import numpy as np
import pyxdf
from websockets.sync.client import connect

from affectloop.acquisition.formats.registry import read_recording
from affectloop.acquisition.formats.snirf.uniform_runs import build_uniform_runs
from affectloop.acquisition.formats.snirf.writer import write_measurement
from affectloop.acquisition.formats.xdf.recorder import XdfRecorder
from affectloop.acquisition.lsl.player import open_outlet
from affectloop.acquisition.records import ClockOffset, Samples, StreamHeader
from affectloop.acquisition.simulator.oxysoft_stream import BURST_SAMPLE_COUNT, generate_oxysoft_records
from affectloop.acquisition.simulator.study import SimulatedStudy
from affectloop.console.export import export_sessions
from affectloop.console.replay import replay
from affectloop.console.report import render
from affectloop.console.scoring import evaluate_inputs
from affectloop.core import subscribe
from affectloop.core.clock import PlaybackTiming
from affectloop.core.config.lsl_config import configure_lsl
from affectloop.core.config.settings import LslSettings, SourceSettings
from affectloop.core.session.directory import (
    JOURNAL_FILE,
    RECORDING_FILE,
    RecordingReference,
    read_session_info,
    write_session_info,
)
from benchmarks.harness import (
    find_free_address,
    format_duration,
    measure_median_s,
    print_header,
    print_row,
    print_targets,
    run_command,
    start_command,
    time_call,
    wait_for_line,
)
from tests.support.mne_reference import read_raw_snirf
from tests.support.paths import DATA_DIRECTORY

TRIAL_COUNTS = (12, 104, 1040)
PARTICIPANT_COUNTS = (3, 23, 230)
MAX_GROWTH_FACTOR = 12  # for ten times the work, plus 20% for timing noise


class JobTiming(NamedTuple):
    name: str
    affectloop_s: float
    baseline_s: float | None = None


def measure_job(name, function, baseline_s=None):
    return JobTiming(name, measure_median_s(function), baseline_s)


def measure_command(name, *arguments, make_output_path=None):
    """Time a command. With `make_output_path`, each run gets a new path for `--out`."""

    def run_once():
        output_options = ("--out", make_output_path()) if make_output_path else ()
        run_command(*arguments, *output_options)

    return measure_job(name, run_once)


def generate_live_records(study):
    """Yield the records of `study` as a live session receives them: in bursts, with a clock offset every 5 s."""
    for record in generate_oxysoft_records(study, "benchmark"):
        if isinstance(record, StreamHeader):
            xml = open_outlet(record, record.name, PlaybackTiming()).get_info().as_xml()
            yield replace(record, xml=xml)
            continue
        for start_index in range(0, len(record.timestamps), BURST_SAMPLE_COUNT):
            rows = slice(start_index, start_index + BURST_SAMPLE_COUNT)
            yield Samples(record.stream_id, record.timestamps[rows], record.values[rows])
        yield ClockOffset(record.stream_id, record.timestamps[-1], 0.0)


def write_xdf(records, path):
    with path.open("wb") as file, contextlib.closing(XdfRecorder(file.write)) as recorder:
        for record in records:
            recorder.write(record)


def create_live_session(recording_path, session_directory, address):
    """Create the directory that a live session with this recording would have left, by replaying it."""
    replay(recording_path, session_directory)
    info = read_session_info(session_directory)
    info.replay_of = None
    info.recording = RecordingReference()
    info.settings = info.settings.apply_overrides(
        {"bus": {"address": address}, "source": {"stream": session_directory.parent.name}}
    )
    write_session_info(session_directory, info)
    recording_path.rename(session_directory / RECORDING_FILE)


def measure_file_jobs(study, session_directory, make_output_path):
    """Yield the timings of reading, writing, replaying, exporting, reporting and evaluating a stored session."""
    xdf_path = session_directory / RECORDING_FILE
    snirf_path = session_directory.with_suffix(".snirf")
    baseline_read_s = measure_median_s(lambda: pyxdf.load_xdf(xdf_path))
    yield measure_job("Read XDF (pyxdf)", lambda: read_recording(xdf_path), baseline_read_s)

    [run] = build_uniform_runs(read_recording(xdf_path).records, study.montage, SourceSettings())
    now = datetime.now(UTC)

    def write_snirf(path):
        write_measurement(path, run.measurement, (), "B", now, True)

    write_snirf(snirf_path)
    snirf_read_s = measure_median_s(lambda: read_recording(snirf_path))
    baseline_snirf_read_s = measure_median_s(lambda: read_raw_snirf(snirf_path))
    yield JobTiming("Read SNIRF (MNE)", snirf_read_s, baseline_snirf_read_s)
    raw = read_raw_snirf(snirf_path)
    baseline_write_s = measure_median_s(lambda: mne_nirs.io.write_raw_snirf(raw, make_output_path(".snirf")))
    yield measure_job("Write SNIRF (MNE-NIRS)", lambda: write_snirf(make_output_path(".snirf")), baseline_write_s)

    yield measure_command("`replay`", "replay", session_directory, make_output_path=make_output_path)
    yield measure_command("`export`", "export", session_directory, make_output_path=make_output_path)
    yield measure_job(
        "The same in Python (pyxdf and MNE-NIRS)",
        lambda: export_sessions([session_directory], make_output_path()),
        baseline_read_s + baseline_write_s,
    )
    yield measure_command("`report`", "report", session_directory, make_output_path=make_output_path)
    yield measure_job("The same in Python", lambda: render([session_directory]))
    yield measure_command("`evaluate`", "evaluate", session_directory)
    yield measure_job("The same, in Python", lambda: evaluate_inputs([session_directory]))


def measure_resumed_session(session_directory, address):
    """Yield the timings of resuming a session, and of fetching its events, its state and its report."""
    journal_path = session_directory / JOURNAL_FILE
    event_count = len(journal_path.read_bytes().splitlines())

    def parse_journal():
        return [json.loads(line) for line in journal_path.read_bytes().splitlines()]

    with start_command("run", "--resume", session_directory) as process:
        startup_s, console_line = time_call(wait_for_line, process, "The console is at")
        resume_s, _ = time_call(wait_for_line, process, "Resumed.")
        yield JobTiming("`run --resume`", startup_s + resume_s)
        host = console_line.split("//")[1].strip()

        def receive_over_zeromq():
            with subscribe(address=address) as events:
                last_event = next(itertools.islice(events, event_count - 1, None))
                assert last_event.seq == event_count

        def receive_over_websocket():
            with connect(f"ws://{host}/events", proxy=None) as websocket:
                events = [json.loads(websocket.recv()) for _ in range(event_count)]
                assert events[-1]["seq"] == event_count

        def fetch_path(path):
            with contextlib.closing(http.client.HTTPConnection(host)) as connection:
                connection.request("GET", path)
                response = connection.getresponse()
                body = response.read()
                assert body
                assert response.status == 200

        def fetch_report():
            session_id = read_session_info(session_directory).id
            fetch_path(f"/api/sessions/{session_id}/report")

        # This warm-up lasts until the decoder has caught up too.
        measure_median_s(receive_over_zeromq, time_budget_s=10, max_run_count=50)
        zeromq_s = measure_median_s(receive_over_zeromq)
        baseline_s = measure_median_s(parse_journal)
        yield JobTiming("Catch up over ZeroMQ (`json` on the file)", zeromq_s, baseline_s)
        yield measure_job("Catch up over the WebSocket", receive_over_websocket)
        yield measure_job("The console's state", lambda: fetch_path("/api/state"))
        yield measure_job("The console's report", fetch_report)


def measure_session_jobs(trial_count, directory, make_output_path):
    """Yield the timings of all jobs on a simulated session of `trial_count` trials."""
    study = SimulatedStudy(trial_count, seed=1000 + trial_count)
    session_directory = directory / "session"
    address = find_free_address()

    def write_new_xdf(records):
        write_xdf(records, make_output_path(".xdf"))

    records = list(generate_live_records(study))
    yield measure_job("Record XDF", functools.partial(write_new_xdf, records))
    write_xdf(records, directory / "live.xdf")
    del records
    create_live_session(directory / "live.xdf", session_directory, address)
    yield from measure_file_jobs(study, session_directory, make_output_path)
    yield from measure_resumed_session(session_directory, address)


def write_cohort_table(table_path, participant_count):
    """Write a feature table that cycles through NEMO's participants, each time with different noise."""
    with (DATA_DIRECTORY / "nemo" / "features.csv").open(newline="") as file:
        trials = list(csv.DictReader(file))
    subjects = sorted({trial["subject"] for trial in trials})
    rng = np.random.default_rng(participant_count)
    with table_path.open("w", newline="") as file:
        writer = csv.DictWriter(file, trials[0])
        writer.writeheader()
        for participant_index, subject in zip(range(participant_count), itertools.cycle(subjects)):
            subject_trials = [trial for trial in trials if trial["subject"] == subject]
            for trial in subject_trials:
                features = {key: float(value) * rng.normal(1, 0.5) for key, value in trial.items() if "_w" in key}
                writer.writerow(trial | features | {"subject": f"synthetic-{participant_index}"})


def measure_cohort_jobs(participant_count, directory, make_output_path):
    """Yield the timings of evaluating and calibrating on a cohort of `participant_count` participants."""
    table_path = directory / "features.csv"
    write_cohort_table(table_path, participant_count)
    yield measure_command("`evaluate`, 1,000 permutations", "evaluate", table_path)
    yield measure_command("`calibrate`", "calibrate", table_path, make_output_path=lambda: make_output_path(".npz"))


def measure_size(measure_jobs, size):
    """Return the timings that `measure_jobs` yields for `size`, in a new temporary directory."""
    with tempfile.TemporaryDirectory() as directory:
        output_directory = Path(directory, "outputs")
        output_directory.mkdir()

        def make_output_path(suffix=""):
            """Delete the previous output, and return a path for the next."""
            shutil.rmtree(output_directory)
            output_directory.mkdir()
            return output_directory / f"output{suffix}"

        return list(measure_jobs(size, Path(directory), make_output_path))


def format_timing(timing):
    text = format_duration(timing.affectloop_s)
    if timing.baseline_s:
        text += f" ({timing.baseline_s / timing.affectloop_s:.1f}×)"
    return text


def compare_sizes(measure_jobs, sizes, unit):
    """Print a table of jobs by size. Return each job's growth between the two largest sizes, and its least speedup."""
    timings_by_job = defaultdict(list)
    for size in sizes:
        for timing in measure_size(measure_jobs, size):
            timings_by_job[timing.name].append(timing)
    print_header("Job (peer)", *(f"{size:,} {unit}" for size in sizes), "Growth")
    growth_factors = {}
    speedups = {}
    for name, timings in timings_by_job.items():
        growth_factors[name] = timings[-1].affectloop_s / timings[-2].affectloop_s
        if timings[0].baseline_s:
            speedups[name] = min(timing.baseline_s / timing.affectloop_s for timing in timings)
        print_row(name, *map(format_timing, timings), f"{growth_factors[name]:.1f}")
    return growth_factors, speedups


def main():
    configure_lsl(LslSettings())
    warnings.simplefilter("ignore")  # the baselines emit warnings
    growth_factors, speedups = compare_sizes(measure_session_jobs, TRIAL_COUNTS, "trials")
    cohort_growth_factors, _ = compare_sizes(measure_cohort_jobs, PARTICIPANT_COUNTS, "people")
    growth_factors |= cohort_growth_factors
    superlinear_jobs = ", ".join(
        f"{name} {value:.1f}" for name, value in growth_factors.items() if value > MAX_GROWTH_FACTOR
    )
    slow_jobs = ", ".join(f"{name} {value:.1f}×" for name, value in speedups.items() if value < 2)
    print_targets(
        (
            f"Ten times the work takes at most {MAX_GROWTH_FACTOR} times as long",
            superlinear_jobs or f"{max(growth_factors.values()):.1f}",
            not superlinear_jobs,
        ),
        (
            "Twice as fast as each job's peer, at every size",
            slow_jobs or f"{min(speedups.values()):.1f}×",
            not slow_jobs,
        ),
    )


if __name__ == "__main__":
    main()
