"""Correlate the live features with MNE's offline ones, and decode task against rest, on the five real recordings."""

import tempfile
from pathlib import Path

import numpy as np

from affectloop.console.replay import replay
from benchmarks.harness import print_row, print_targets
from tests.support.mne_reference import RECORDING_NAMES
from tests.support.paths import DATA_DIRECTORY
from tests.support.replay_scores import compute_median_correlation, copy_without_startup_values, score_second_half

STARTUP_VALUE_CASES = ("removed in both", "kept in both", "kept in MNE only")


def score_recording(name, directory):
    """Return a recording's correlation in each of `STARTUP_VALUE_CASES`, and which of its later trials were correct."""
    recording_path = DATA_DIRECTORY / "fnirs" / f"{name}.snirf"
    session_directory = directory / name
    replay(recording_path, session_directory, positive=["task"], negative=["rest"])
    config_path = directory / "kept.toml"
    config_path.write_text("[signal]\nremove_startup_values = false\n")
    kept_session_directory = directory / f"{name}-kept"
    replay(recording_path, kept_session_directory, config_path, positive=["task"], negative=["rest"])
    corrected_path = copy_without_startup_values(recording_path, directory)
    correlations = [
        compute_median_correlation(corrected_path, session_directory),
        compute_median_correlation(recording_path, kept_session_directory),
        compute_median_correlation(recording_path, session_directory),
    ]
    return correlations, score_second_half(session_directory)


def main():
    print(
        "| Recording | Start-up values removed in both | Kept in both | Kept in MNE only | Right in the second half |"
    )
    print("|---|---|---|---|---|")
    all_correlations = []
    all_correct_flags = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in RECORDING_NAMES:
            correlations, correct_flags = score_recording(name, Path(temporary_directory))
            all_correlations.append(correlations)
            all_correct_flags += correct_flags
            correlation_cells = [f"{correlation:.3f}" for correlation in correlations]
            print_row(name, *correlation_cells, f"{sum(correct_flags)} of {len(correct_flags)}")
    medians = np.median(all_correlations, axis=0)
    correlation_targets = [
        (f"A median r of 0.95, {case}", f"{median:.4f}", median >= 0.95)
        for case, median in zip(STARTUP_VALUE_CASES, medians, strict=True)
    ]
    accuracy = np.mean(all_correct_flags)
    print_targets(*correlation_targets, ("Task against rest 0.75", f"{accuracy:.3f}", accuracy >= 0.75))


if __name__ == "__main__":
    main()
