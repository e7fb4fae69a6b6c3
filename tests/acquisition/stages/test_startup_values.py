"""Removal of start-up values, compared with the same signal without them."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from affectloop.acquisition.processing.mne_reference import compute_offline_features
from affectloop.acquisition.records import Column, Samples
from affectloop.acquisition.stages import density_history, startup_refit
from affectloop.console.loaders.replay_source import open_replay_source
from affectloop.core.config.settings import Settings
from affectloop.core.events import Signal
from tests.support.synthetic_signals import (
    COLUMNS,
    MONTAGE,
    collect_events,
    collect_features,
    convert_to_density,
    make_haemoglobin,
    make_records,
    make_timestamps,
    split_into_chunks,
)

TIMES = make_timestamps(duration_s=160)
MARKERS = [(100.0, "positive"), (130.0, "negative")]
EARLY_MARKERS = [(40.0, "positive"), *MARKERS]
TOLERANCE_UM = 0.1


def build_records(quantity="density", outliers=slice(0), columns=slice(None), missing=slice(0), markers=EARLY_MARKERS):
    """Return records whose channels `columns` have start-up values in the rows `outliers` and NaN in `missing`."""
    hbo, hbr = make_haemoglobin(TIMES)
    hbo[outliers, columns] = -42.3
    hbr[outliers, columns] = 31.6
    hbo[missing, columns] = np.nan
    hbr[missing, columns] = np.nan
    if quantity == "haemoglobin":
        haemoglobin_columns = [Column(f"{name} {kind}") for kind in ("HbO", "HbR") for name in MONTAGE.channel_names]
        return make_records(TIMES, np.hstack([hbo, hbr]), markers, haemoglobin_columns)
    density = 1 + convert_to_density(hbo, hbr)
    if quantity == "intensity":
        intensity_columns = [column._replace(type=quantity) for column in COLUMNS]
        return make_records(TIMES, np.exp(-density), markers, intensity_columns)
    return make_records(TIMES, density, markers)


def build_reconnection_records(gap_s, outliers):
    """Return records whose signal stops `gap_s` before row 600, and continues there in a new stream."""
    signal, marker_stream, samples, *later_records = build_records(outliers=outliers, markers=MARKERS)
    stop_index = 600 - 10 * gap_s
    records = [
        signal,
        marker_stream,
        Samples(1, samples.timestamps[:stop_index], samples.values[:stop_index]),
        replace(signal, id=3),
        Samples(3, samples.timestamps[600:], samples.values[600:]),
    ]
    for record in later_records:
        records.append(record._replace(stream_id=3) if record.stream_id == 1 else record)
    return records


def collect_hbo_traces(records):
    return np.array([row for event in collect_events(records, Signal) for row in event.hbo], float)


def assert_same_as_clean(records, clean_records):
    np.testing.assert_allclose(collect_features(records), collect_features(clean_records), atol=TOLERANCE_UM)
    peak_um = np.nanmax(np.abs(collect_hbo_traces(records)))
    clean_peak_um = np.nanmax(np.abs(collect_hbo_traces(clean_records)))
    assert peak_um < 1.5 * clean_peak_um


@pytest.mark.parametrize("quantity", ["density", "intensity", "haemoglobin"])
@pytest.mark.parametrize("row_count", [1, 2, 8, 30])
@pytest.mark.parametrize("columns", [slice(None), slice(3, 6)], ids=["all", "some"])
def test_startup_values_at_start_of_signal_are_removed(quantity, row_count, columns):
    clean = build_records(quantity, columns=columns, missing=slice(row_count))
    assert_same_as_clean(build_records(quantity, slice(row_count), columns), clean)


@pytest.mark.parametrize(
    ("missing", "columns"),
    [
        (slice(0, 11), slice(None)),
        (slice(0, 503), slice(3, 6)),
        (slice(0, 500), slice(3, 6)),
        (slice(600, 701), slice(None)),
    ],
    ids=["placeholders", "late start", "late start at bin boundary", "interruption"],
)
def test_startup_values_after_missing_values_are_removed(missing, columns):
    options = {"columns": columns, "missing": missing, "markers": MARKERS}
    outliers = slice(missing.stop, missing.stop + 2)
    assert_same_as_clean(build_records(outliers=outliers, **options), build_records(**options))


@pytest.mark.parametrize("gap_s", [0, 10, 40])
def test_startup_values_after_reconnection_are_removed(gap_s):
    records = build_reconnection_records(gap_s, outliers=slice(600, 602))
    assert_same_as_clean(records, build_reconnection_records(gap_s, outliers=slice(0)))


def test_startup_value_removal_does_not_depend_on_chunking():
    records = build_records(outliers=slice(11, 13), missing=slice(11))
    chunked_records = list(split_into_chunks(records, itertools.cycle([1, 7, 3])))
    assert collect_events(chunked_records) == collect_events(records)
    np.testing.assert_array_equal(collect_hbo_traces(chunked_records), collect_hbo_traces(records))


def test_offline_pipeline_removes_startup_values():
    onsets_s = [40.0, 100.0]
    actual, _ = compute_offline_features(build_records(outliers=slice(2)), Settings(), MONTAGE, onsets_s)
    expected, _ = compute_offline_features(build_records(), Settings(), MONTAGE, onsets_s)
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE_UM)


@pytest.mark.parametrize(
    "name",
    [
        "fnirs/artinis-1.snirf",
        "motor/sub-01/nirs/sub-01_task-motor_run-2_nirs.snirf",
        "imagery/sub-18/nirs/sub-18_task-imagery_run-2_nirs.snirf",
    ],
)
def test_real_recordings_without_startup_values_are_unchanged(data_directory, monkeypatch, name):
    source = open_replay_source(data_directory / name)
    options = {"montage": source.montage, "trials": {"unlabelled": source.settings.trials.unlabelled}}
    epochs = collect_events(source.recording.records, **options)
    assert any(epoch.features for epoch in epochs)
    for module in (density_history, startup_refit):
        monkeypatch.setattr(module, "remove_startup_values", lambda rows, step_s, start_indices: None)
    assert collect_events(source.recording.records, **options) == epochs
