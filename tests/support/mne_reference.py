"""The paper's offline pipeline in MNE: the baseline for speed, and the reference for the live features."""

import mne
import numpy as np
from mne.preprocessing import nirs

from affectloop.acquisition.processing.mne_reference import compute_mne_features

RECORDING_NAMES = ("artinis-1", "tapping-1a", "tapping-1b", "tapping-2a", "tapping-2b")
MIN_SCI = 0.8
MAX_SHORT_DISTANCE_M = 0.015


def read_raw_snirf(path):
    return mne.io.read_raw_snirf(path, preload=True, verbose="error")


def compute_offline_features(raw, onsets_s):
    """Return features in µM, shape (trial, window, channel), channel names, and which are long and well coupled."""
    optical_density = nirs.optical_density(raw, verbose="error")
    features, channel_names, sci = compute_mne_features(optical_density, onsets_s)
    pair_names = [column_name.split()[0] for column_name in raw.ch_names]  # "S1_D1 760" is in the pair "S1_D1"
    distances_m = dict(zip(pair_names, nirs.source_detector_distances(raw.info), strict=True))
    is_long = np.array([distances_m[channel_name] > MAX_SHORT_DISTANCE_M for channel_name in channel_names])
    is_coupled = sci >= MIN_SCI
    return features, channel_names, is_long & is_coupled


def decode_file(path):
    """Predict each trial's valence from the earlier trials with MNE and scikit-learn, as a replay does."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    raw = read_raw_snirf(path)
    trial_count = len(raw.annotations)
    window_features, _, _ = compute_offline_features(raw, raw.annotations.onset)
    features = window_features.reshape(trial_count, -1)
    is_positive = np.array(["PV" in description for description in raw.annotations.description])
    model = make_pipeline(StandardScaler(), LogisticRegression(alpha=1 / 0.4))
    probabilities = []
    for trial_index in range(trial_count):
        has_both_labels = 0 < is_positive[:trial_index].sum() < trial_index
        if has_both_labels:
            model.fit(features[:trial_index], is_positive[:trial_index])
            [(_, p_positive)] = model.predict_proba(features[[trial_index]])
            probabilities.append(p_positive)
    return probabilities
