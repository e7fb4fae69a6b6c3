"""Files whose timestamps have outliers or jump."""

import numpy as np
import pytest

from affectloop.acquisition.formats.registry import read_recording
from tests.support import synthetic_signals
from tests.support.xdf_files import write_xdf


def read_with_timestamps(tmp_path, suffix, timestamps, markers=synthetic_signals.ONSETS):
    if suffix == "xdf":
        return read_recording(write_xdf(tmp_path / "a.xdf", [markers], timestamps))
    return read_recording(synthetic_signals.write_snirf(tmp_path / "a.snirf", edits={"data1/time": timestamps}))


@pytest.mark.parametrize("suffix", ["xdf", "snirf"])
@pytest.mark.parametrize("error_s", [2e5, 3000, -3000, np.nan])
@pytest.mark.parametrize(
    "indices", [[0], range(20), [700], range(700, 730), [300, 700, 702], [1099], range(1090, 1100)], ids=str
)
def test_outlying_timestamps_are_repaired_with_note(tmp_path, suffix, error_s, indices):
    timestamps = synthetic_signals.make_timestamps()
    timestamps[indices] += error_s
    recording = read_with_timestamps(tmp_path, suffix, timestamps)
    expected_features = synthetic_signals.collect_features(synthetic_signals.make_records())
    np.testing.assert_allclose(synthetic_signals.collect_features(recording.records), expected_features, atol=1e-6)
    assert [epoch.onset_s for epoch in synthetic_signals.collect_events(recording.records)] == [40, 65, 90]
    assert sum(f"outlying timestamps ({len(indices)})" in note for note in recording.notes) == 1


@pytest.mark.parametrize("error_s", [-3, 3])
def test_outlier_of_three_seconds_is_repaired(tmp_path, error_s):
    timestamps = synthetic_signals.make_timestamps()
    timestamps[700] += error_s
    recording = read_with_timestamps(tmp_path, "xdf", timestamps)
    assert synthetic_signals.collect_rejection_reasons(recording.records) == [None] * 3


def test_gap_is_not_repaired(tmp_path):
    timestamps = synthetic_signals.make_timestamps()
    timestamps[timestamps >= 70] += 3
    recording = read_with_timestamps(tmp_path, "xdf", timestamps)
    assert synthetic_signals.collect_rejection_reasons(recording.records) == [None, "signal_gap", None]
    assert not any("timestamps" in note for note in recording.notes)


def test_markers_are_assigned_to_spanning_segment_after_clock_reset(tmp_path):
    timestamps = synthetic_signals.make_timestamps()
    timestamps[timestamps >= 55] -= 3000
    recording = read_with_timestamps(tmp_path, "xdf", timestamps, [(40, "positive"), (-2910, "negative")])
    epochs = synthetic_signals.collect_events(recording.records)
    assert [(epoch.label, epoch.reason) for epoch in epochs] == [("positive", None), ("negative", None)]
    assert any("jumps back by 2,999.9 s" in note for note in recording.notes)


def test_trials_are_rejected_from_first_repeated_timestamp(tmp_path):
    timestamps = synthetic_signals.make_timestamps()
    timestamps[timestamps >= 65] -= 18
    markers = [(31, "positive"), (50, "negative"), (78, "positive")]
    recording = read_with_timestamps(tmp_path, "xdf", timestamps, markers)
    assert synthetic_signals.collect_rejection_reasons(recording.records) == [None, "clock", "clock"]


def test_markers_from_other_host_without_clock_offsets_add_note(tmp_path):
    recording = read_recording(write_xdf(tmp_path / "a.xdf", [synthetic_signals.ONSETS], marker_host="other"))
    assert any("assumed to be on the signal's clock" in note for note in recording.notes)
    assert [(annotation.onset_s, annotation.name) for annotation in recording.annotations] == synthetic_signals.ONSETS
