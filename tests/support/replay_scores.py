"""Scores of a replayed real recording: agreement with MNE's offline features, and accuracy."""

import h5py
import numpy as np

from tests.support.mne_reference import compute_offline_features, read_raw_snirf
from tests.support.session_results import read_table_rows


def compute_median_correlation(recording_path, session_directory):
    """Correlate live and offline features after the first minute. Return the median over long, coupled channels."""
    rows = [row for row in read_table_rows(session_directory / "features.csv") if float(row["onset_s"]) >= 60]
    onsets_s = [float(row["onset_s"]) for row in rows]
    offline_features, channel_names, usable_flags = compute_offline_features(read_raw_snirf(recording_path), onsets_s)
    correlations = []
    for channel_index in np.flatnonzero(usable_flags):
        column_names = [f"{channel_names[channel_index]}_w{window}" for window in (1, 2, 3)]
        live_values = [float(row[column_name]) for row in rows for column_name in column_names]
        offline_values = offline_features[..., channel_index].ravel()
        correlations.append(np.corrcoef(live_values, offline_values)[0, 1])
    return np.median(correlations)


def is_prediction_correct(row):
    """Return whether a row of trials.csv has a prediction that matches its label. A rejected trial has none."""
    if row["status"] != "ok":
        return False
    is_predicted_positive = float(row["p_positive"]) > 0.5
    return is_predicted_positive == (row["label"] == "positive")


def score_second_half(session_directory):
    """Return whether each trial in the second half of a session was predicted correctly."""
    rows = read_table_rows(session_directory / "trials.csv")
    return [is_prediction_correct(row) for row in rows[len(rows) // 2 :]]


def copy_without_startup_values(path, directory):
    """Copy a SNIRF file into `directory`, with its first ten samples replaced by the mean of the next ten.

    The tapping recordings begin at half their intensity, which causes ringing in MNE's filter.
    """
    copy_path = directory / path.name
    copy_path.write_bytes(path.read_bytes())
    with h5py.File(copy_path, "r+") as file:
        values = file["nirs/data1/dataTimeSeries"]
        values[:10] = values[10:20].mean(axis=0)
    return copy_path
