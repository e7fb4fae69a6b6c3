"""Synthetic gaze with known fixations."""

import numpy as np
from scipy.ndimage import uniform_filter1d

PX_PER_DEGREE = 40.0


def simulate_gaze(rate_hz, noise_deg, seed, fixation_count=50, has_faults=True, smoothing_length=1):
    """Return samples as (time, x, y) and the true fixations as (start, end, x, y), in s and pixels.

    Fixations last about 0.27 s and drift. Saccades span 1 to 12 degrees, with the main sequence's duration.

    Parameters
    ----------
    noise_deg
        The standard deviation of Gaussian noise on each axis.
    has_faults
        Adds a blink or a gap of 0.15 s to one saccade in five, 2% of dropouts, and 0.2% of spikes.
    smoothing_length
        Correlates the noise over this many samples, as a tracker's own filter does.
    """
    rng = np.random.default_rng(seed)
    durations_s = np.clip(rng.lognormal(np.log(0.27), 0.4, fixation_count), 0.1, 1.0)
    amplitudes_deg = np.exp(rng.uniform(0, np.log(12), fixation_count))
    angles = rng.uniform(0, 2 * np.pi, fixation_count)
    steps_deg = amplitudes_deg[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    saccade_durations_s = 0.021 + 0.0022 * amplitudes_deg
    has_gap = has_faults & (rng.random(fixation_count) < 0.2)
    transitions_s = np.where(has_gap, 0.15, saccade_durations_s)
    ends_s = np.cumsum(durations_s + transitions_s) - transitions_s
    centres_deg = np.cumsum(steps_deg, axis=0) - steps_deg

    # `progress` has shape (sample, fixation): the completed fraction of the transition after each fixation.
    timestamps = np.arange(0, ends_s[-1], 1 / rate_hz)
    progress = np.clip((timestamps[:, None] - ends_s) / transitions_s, 0, 1)
    step_fractions = progress - np.sin(2 * np.pi * progress) / (2 * np.pi)  # a smooth start and end
    positions_deg = step_fractions @ steps_deg
    drift = np.cumsum(rng.normal(0, 0.1 / np.sqrt(rate_hz), positions_deg.shape), axis=0)
    noise = uniform_filter1d(rng.normal(0, noise_deg, positions_deg.shape), smoothing_length, axis=0)
    positions_deg += drift + noise * np.sqrt(smoothing_length)
    middle_indices = np.searchsorted(timestamps, ends_s - durations_s / 2)
    centres_deg += drift[middle_indices]

    is_in_gap = (progress > 0) & (progress < 1) & has_gap
    is_deleted = is_in_gap[:, ::2].any(axis=1)  # gaps after even fixations have no samples; the others are NaN blinks
    if has_faults:
        is_spike = rng.random(len(timestamps)) < 0.002
        positions_deg[is_spike] += 3
        is_dropout = rng.random(len(timestamps)) < 0.02
        positions_deg[is_in_gap.any(axis=1) | is_dropout] = np.nan
    samples = np.column_stack([timestamps, positions_deg * PX_PER_DEGREE])
    fixations = np.column_stack([ends_s - durations_s, ends_s, centres_deg * PX_PER_DEGREE])
    return samples[~is_deleted], fixations
