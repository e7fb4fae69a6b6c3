"""Agreement of the detected fixations with an EyeLink's own and with synthetic ones."""

import contextlib
import io
import warnings

import eyelinkio
import numpy as np

from affectloop.stimulus.trackers.fixation_detection import detect_fixations
from tests.support.synthetic_gaze import PX_PER_DEGREE, simulate_gaze

EDF_PX_PER_DEGREE = 47.0  # not in the EDF file; taken from an ASC file with the same resolution


def read_edf_recording(path):
    """Return samples as (time, x, y), the tracker's fixations as (start, end, x, y), and pixels per degree."""
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        file = eyelinkio.read_edf(path)
    fixation_columns = file["discrete"]["fixations"]
    reference_fixations = np.column_stack([fixation_columns[key] for key in ("stime", "etime", "axp", "ayp")])
    samples = np.column_stack([file["times"], *file["samples"][:2]])
    return samples, reference_fixations, EDF_PX_PER_DEGREE


def mark_fixation_samples(samples, fixations):
    """Return whether each sample's time is inside any of `fixations`."""
    timestamps = samples[:, :1]
    starts_s, ends_s, _, _ = fixations.T
    return ((timestamps >= starts_s) & (timestamps <= ends_s)).any(axis=1)


def match_fixations(detected_fixations, reference_fixations):
    """Return the indices in both arrays of the pairs that overlap in time by more than half of their union."""
    detected_starts_s, detected_ends_s, _, _ = detected_fixations.T
    reference_starts_s, reference_ends_s, _, _ = reference_fixations.T
    earlier_starts_s = np.minimum.outer(detected_starts_s, reference_starts_s)
    later_starts_s = np.maximum.outer(detected_starts_s, reference_starts_s)
    earlier_ends_s = np.minimum.outer(detected_ends_s, reference_ends_s)
    later_ends_s = np.maximum.outer(detected_ends_s, reference_ends_s)
    overlap_s = earlier_ends_s - later_starts_s
    union_s = later_ends_s - earlier_starts_s
    return np.nonzero(overlap_s > union_s / 2)


def compare_fixations(samples, reference_fixations, px_per_degree):
    """Detect the fixations in `samples`, and return measures of their agreement with `reference_fixations`.

    "matched" counts the matched fixations. "samples" is the fraction of samples that both classify alike, and "kappa"
    is Cohen's kappa for it. "edges_ms" and "position_error_deg" are the matched fixations' median errors in start and
    end time, and in position.
    """
    detected_fixations = detect_fixations(samples, px_per_degree)
    in_detected = mark_fixation_samples(samples, detected_fixations)
    in_reference = mark_fixation_samples(samples, reference_fixations)
    agreement = (in_detected == in_reference).mean()
    chance_agreement = in_detected.mean() * in_reference.mean() + (1 - in_detected.mean()) * (1 - in_reference.mean())
    detected_indices, reference_indices = match_fixations(detected_fixations, reference_fixations)
    errors = detected_fixations[detected_indices] - reference_fixations[reference_indices]
    time_errors_s = np.abs(errors[:, :2])
    position_errors_px = np.hypot(*errors[:, 2:].T)
    return {
        "reference_count": len(reference_fixations),
        "detected_count": len(detected_fixations),
        "matched": len(detected_indices),
        "samples": agreement,
        "kappa": (agreement - chance_agreement) / (1 - chance_agreement),
        "edges_ms": np.median(time_errors_s) * 1000 if len(errors) else np.nan,
        "position_error_deg": np.median(position_errors_px) / px_per_degree if len(errors) else np.nan,
    }


def compute_synthetic_f1(rate_hz, noise_deg, seeds):
    """Return the F1 score of the matches over 50 synthetic fixations per seed."""
    results = [compare_fixations(*simulate_gaze(rate_hz, noise_deg, seed), PX_PER_DEGREE) for seed in seeds]
    match_count = sum(result["matched"] for result in results)
    return 2 * match_count / sum(result["detected_count"] + result["reference_count"] for result in results)
