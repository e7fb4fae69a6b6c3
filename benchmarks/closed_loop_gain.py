"""Measure the gain of steering over a sham and over the norms, in simulated participants with individual valences."""

import contextlib
import threading
from typing import NamedTuple

import joblib
import numpy as np
from scipy import stats

from affectloop.acquisition.simulator.study import SimulatedStudy
from affectloop.console.demo.session import DemoOptions, prepare_demo_settings
from affectloop.console.demo.simulated_preferences import assign_image_clusters, simulate_true_valences
from affectloop.console.observer import SessionObserver
from affectloop.console.workflows.closed_loop_plan import open_library
from affectloop.core.config.settings import Settings
from affectloop.core.online_accuracy import compute_reliability
from benchmarks.harness import print_header, print_row, print_targets
from tests.support.closed_loop import recommend_from_norms, simulate_session

PARTICIPANT_COUNT = 200
TRIAL_COUNT = 100
CALIBRATION_TRIAL_COUNT = 40  # a session of about 43 minutes
BATCH_COUNT = 10


class ParticipantResult(NamedTuple):
    """One participant's valence by library row, the rows that each policy recommended, and the decoder's accuracy."""

    true_valences: np.ndarray
    steered_rows: list[int]
    norms_rows: list[int]
    accuracy: float


def compute_accuracy(outcomes):
    predictions = [
        (outcome.label == "positive", outcome.p_positive)
        for outcome in outcomes
        if outcome.label and outcome.status == "ok"
    ]
    return compute_reliability(predictions).accuracy


def simulate_participants(settings, seeds, effect):
    """Return a `ParticipantResult` for each of `seeds`."""
    results = []
    with contextlib.closing(open_library(settings)) as library:
        searcher = library.get_searcher()
        image_clusters = assign_image_clusters(searcher.library)
        rows_by_name = searcher.library.read_rows_by_name()
        for seed in seeds:
            true_valences = simulate_true_valences(searcher.library, image_clusters, seed)
            study = SimulatedStudy(TRIAL_COUNT, seed, effect)
            steered_loop = simulate_session(settings, searcher, true_valences, study)
            norms_loop = recommend_from_norms(settings, searcher, study)
            steered_rows = [rows_by_name[name] for name in steered_loop.images_by_trial.values()]
            norms_rows = [rows_by_name[name] for name in norms_loop.images_by_trial.values()]
            accuracy = compute_accuracy(steered_loop.outcomes)
            results.append(ParticipantResult(true_valences, steered_rows, norms_rows, accuracy))
    return results


def simulate_cohort(settings, effect):
    """Simulate all participants in parallel batches, each of which opens the library once."""
    seed_batches = np.arange(PARTICIPANT_COUNT).reshape(BATCH_COUNT, -1).tolist()
    jobs = [joblib.delayed(simulate_participants)(settings, seeds, effect) for seeds in seed_batches]
    batches = joblib.Parallel(-1)(jobs)
    return [result for batch in batches for result in batch]


def compute_mean_valences(results, rows):
    """Return each participant's mean true valence of the library `rows`, shape (participant, trial)."""
    true_valences = np.array([result.true_valences for result in results])
    return np.take_along_axis(true_valences, np.asarray(rows), axis=1).mean(axis=1)


def compute_interval(gains):
    """Return the 95% interval of the mean of `gains`."""
    return stats.ttest_1samp(gains, 0).confidence_interval()


def format_gain(gains):
    low, high = compute_interval(gains)
    cohens_d = gains.mean() / gains.std(ddof=1)
    return f"{gains.mean():+.4f} ({low:+.4f} to {high:+.4f}), d = {cohens_d:.2f}"


def measure_gains(settings, effect):
    """Print the row of `effect`, and return each participant's gain over the sham and over the norms."""
    results = simulate_cohort(settings, effect)
    steered_rows = [result.steered_rows for result in results]
    sham_rows = np.roll(steered_rows, 1, axis=0)  # a sham shows the previous participant's images
    norms_rows = [result.norms_rows for result in results]
    steered_valences = compute_mean_valences(results, steered_rows)
    sham_gains = steered_valences - compute_mean_valences(results, sham_rows)
    norms_gains = steered_valences - compute_mean_valences(results, norms_rows)
    accuracy = np.mean([result.accuracy for result in results])
    print_row(
        effect, f"{accuracy:.3f}", f"{steered_valences.mean():.3f}", format_gain(sham_gains), format_gain(norms_gains)
    )
    return sham_gains, norms_gains


def main():
    settings = Settings().apply_overrides({"loop": {"calibration": CALIBRATION_TRIAL_COUNT}})
    settings = prepare_demo_settings(settings, DemoOptions(TRIAL_COUNT), SessionObserver(), threading.Event())
    print_header("Effect", "Decoding accuracy", "Liking when steered", "Over the sham", "Over the norms alone")
    sham_gains, norms_gains = measure_gains(settings, effect=1)
    _, null_gains = measure_gains(settings, effect=0)
    print_targets(
        ("Steering is liked more than the sham", format_gain(sham_gains), compute_interval(sham_gains).low > 0),
        (
            "Steering is liked more than the norms alone",
            format_gain(norms_gains),
            compute_interval(norms_gains).low > 0,
        ),
        ("At effect 0, no more than the norms", format_gain(null_gains), compute_interval(null_gains).low <= 0),
    )


if __name__ == "__main__":
    main()
