"""Time the processing of a simulated Brite-24 recording against MNE's offline pipeline."""

import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from affectloop.acquisition.engine import Engine
from affectloop.acquisition.formats.registry import read_recording
from affectloop.acquisition.simulator.snirf_export import write_study_snirf
from affectloop.acquisition.simulator.study import SimulatedStudy
from affectloop.console.replay import replay
from affectloop.core.config.settings import Settings
from benchmarks.harness import print_header, print_row, print_targets
from tests.support.mne_reference import compute_offline_features, decode_file, read_raw_snirf

MNE_SCRIPT = "import sys; from tests.support.mne_reference import decode_file; decode_file(sys.argv[1])"


def time_alternately(run_baseline, run_affectloop, repeat_count):
    """Return each function's median seconds over `repeat_count` alternating runs, after one warm-up run."""
    run_baseline()
    run_affectloop()
    baseline_times_s = []
    affectloop_times_s = []
    for _ in range(repeat_count):
        baseline_times_s.append(time_run(run_baseline))
        affectloop_times_s.append(time_run(run_affectloop))
    return np.median(baseline_times_s), np.median(affectloop_times_s)


def time_run(function):
    """Return the seconds that `function` takes, including the release of its result."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def run_python(*arguments):
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def measure_speedups(trial_count, directory):
    """Print the times on a recording of `trial_count` trials, and return the speedups by job."""
    study = SimulatedStudy(trial_count, seed=trial_count)
    path = directory / f"{trial_count}.snirf"
    write_study_snirf(study, path)
    raw = read_raw_snirf(path)
    recording = read_recording(path)
    onsets_s = [planned_trial.onset_s for planned_trial in study.trials]
    output_directories = (directory / f"{trial_count}-{output_index}" for output_index in itertools.count())

    def process_in_memory():
        engine = Engine(Settings(), study.montage)
        return [event for record in recording.records for event in engine.process_record(record)]

    jobs = {
        "arrays to features": (lambda: compute_offline_features(raw, onsets_s), process_in_memory),
        "file to probabilities": (lambda: decode_file(path), lambda: replay(path, next(output_directories))),
        "the same as a command": (
            lambda: run_python("-c", MNE_SCRIPT, path),
            lambda: run_python("-m", "affectloop.console", "replay", path, "--out", next(output_directories)),
        ),
    }
    duration_minutes = raw.times[-1] / 60
    speedups = {}
    for name, (run_baseline, run_affectloop) in jobs.items():
        baseline_s, affectloop_s = time_alternately(run_baseline, run_affectloop, repeat_count=3)
        speedup = baseline_s / affectloop_s
        print_row(
            f"{duration_minutes:.0f} min, {name}", f"{baseline_s:.2f} s", f"{affectloop_s:.2f} s", f"{speedup:.1f}"
        )
        speedups[name] = speedup
    return speedups


def main():
    print_header("Recording", "MNE", "affectloop", "Times faster")
    speedups_by_trial_count = {}
    with tempfile.TemporaryDirectory() as directory:
        for trial_count in (10, 105, 420):
            speedups_by_trial_count[trial_count] = measure_speedups(trial_count, Path(directory))
    features_speedup = speedups_by_trial_count[105]["arrays to features"]
    min_speedup = min(min(speedups.values()) for speedups in speedups_by_trial_count.values())
    print_targets(
        ("45 minutes to features 3 times as fast as MNE", f"{features_speedup:.1f}", features_speedup >= 3),
        ("Every replay twice as fast as MNE and scikit-learn", f"{min_speedup:.2f} at the least", min_speedup >= 2),
    )


if __name__ == "__main__":
    main()
