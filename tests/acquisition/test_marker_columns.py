"""Labels in one of several columns of a marker stream, and in the signal's event column."""

import itertools

import numpy as np
import pytest

from affectloop.acquisition.records import FIRST_TIMESTAMP, Column, Samples, StreamHeader
from affectloop.acquisition.stages.optical_density import OXYSOFT_PLACEHOLDER
from affectloop.console.loaders.replay_source import open_replay_source
from affectloop.console.replay import replay
from affectloop.core.errors import SettingsError
from affectloop.core.events import Alarm, Event, Signal
from tests.support.marker_records import merge_with_signal
from tests.support.session_results import read_result_tables
from tests.support.synthetic_signals import (
    collect_events,
    collect_features,
    make_records,
    make_timestamps,
    split_into_chunks,
)
from tests.support.xdf_files import write_xdf

TRIAL_CODES = {"positive": [111], "negative": [100]}
CODED_ONSETS = [(40.0, 111), (65.0, 100), (90.0, 111)]
EXPECTED_OUTCOMES = [(40.0, "positive", None), (65.0, "negative", None), (90.0, "positive", None)]


def list_outcomes(records, **settings):
    epochs = collect_events(records, trials=TRIAL_CODES, **settings)
    return [(epoch.onset_s, epoch.label, epoch.reason) for epoch in epochs]


def collect_events_except_traces(records):
    events = collect_events(records, Event, trials=TRIAL_CODES)
    return [event for event in events if not isinstance(event, Signal)]


def make_marker_row_records(rows):
    """Return records with a marker stream of three columns. Each of `rows` is a time followed by three values."""
    stream = StreamHeader(3, "markers", "Task", tuple(map(Column, "abc")), format="float32")
    samples = [(time_s, Samples(3, np.array([FIRST_TIMESTAMP + time_s]), np.array([row]))) for time_s, *row in rows]
    return merge_with_signal([(0, stream), *samples])


def open_coded_recording(path, config=None):
    return open_replay_source(path, config, ["111"], ["100"]).recording


def build_event_codes(held_count=1):
    """Return an event column with start-up values, in which each onset's code lasts for `held_count` samples."""
    codes = np.zeros(len(make_timestamps()))
    codes[:3] = [OXYSOFT_PLACEHOLDER, np.nan, OXYSOFT_PLACEHOLDER]
    for onset_s, code in CODED_ONSETS:
        onset_index = round(onset_s * 10)
        codes[onset_index : onset_index + held_count] = code
    return codes


@pytest.mark.parametrize("index", range(3))
def test_label_column_is_selected_even_if_time_column_equals_label(tmp_path, index):
    rows = [(time_s, *np.roll([code, time_s, 7.0], index)) for time_s, code in [*CODED_ONSETS, (100.0, 5)]]
    assert list_outcomes(make_marker_row_records(rows)) == EXPECTED_OUTCOMES
    assert collect_events(make_marker_row_records(rows), Alarm, trials=TRIAL_CODES) == []
    recording = open_coded_recording(write_xdf(tmp_path / "a.xdf", [rows]))
    assert list_outcomes(recording.records) == EXPECTED_OUTCOMES
    assert any(f"column {index + 1} of 3" in note for note in recording.notes)
    annotations = [(annotation.onset_s, annotation.name) for annotation in recording.annotations]
    assert annotations[:2] == [(40.0, "111"), (65.0, "100")]


@pytest.mark.parametrize("setting", [2, "B"])
def test_conflicting_label_columns_require_marker_column_setting(tmp_path, setting):
    rows = [(time_s, 211.0 - code, code, 0.0) for time_s, code in CODED_ONSETS]
    (alarm,) = collect_events(make_marker_row_records(rows), Alarm, trials=TRIAL_CODES)
    assert "source.marker_column" in alarm.message
    assert list_outcomes(make_marker_row_records(rows)) == []
    assert list_outcomes(make_marker_row_records(rows), source={"marker_column": setting}) == EXPECTED_OUTCOMES
    path = write_xdf(tmp_path / "a.xdf", [rows])
    with pytest.raises(SettingsError, match=r"columns 1 and 2.*source\.marker_column"):
        open_coded_recording(path)
    config = tmp_path / "lab.toml"
    config.write_text(f"[source]\nmarker_column = {setting!r}\n")
    assert list_outcomes(open_coded_recording(path, config).records) == EXPECTED_OUTCOMES
    config.write_text("[source]\nmarker_column = 4\n")
    with pytest.raises(SettingsError, match='no column "4"'):
        open_coded_recording(path, config)


@pytest.mark.parametrize("held_count", [1, 140])
def test_event_column_starts_trials_for_any_chunking(tmp_path, held_count):
    path = write_xdf(tmp_path / "a.xdf", event_codes=build_event_codes(held_count))
    records = open_coded_recording(path).records
    expected = collect_features(make_records())
    np.testing.assert_allclose(collect_features(records, trials=TRIAL_CODES), expected, atol=1e-6)
    chunked_records = split_into_chunks(records, itertools.repeat(7))
    assert collect_events_except_traces(chunked_records) == collect_events_except_traces(records)


@pytest.mark.parametrize("delay_s", [-0.04, 0.04, 0.8])
def test_marker_stream_and_event_column_give_one_trial_at_marker_time(tmp_path, delay_s):
    markers = [(onset_s - delay_s, str(code)) for onset_s, code in CODED_ONSETS]
    path = write_xdf(tmp_path / "a.xdf", [markers], event_codes=build_event_codes())
    expected = [(round(onset_s - delay_s, 6), label, reason) for onset_s, label, reason in EXPECTED_OUTCOMES]
    assert list_outcomes(open_coded_recording(path).records) == expected


def test_event_column_and_marker_stream_replay_identically_over_lsl(tmp_path, config):
    rows = [(time_s + 0.03, time_s, code, time_s) for time_s, code in CODED_ONSETS[:2]]
    path = write_xdf(tmp_path / "a.xdf", [rows], event_codes=build_event_codes())
    for name, lsl in (("direct", False), ("lsl", True)):
        replay(path, tmp_path / name, config, ["111"], ["100"], lsl=lsl)
    assert read_result_tables(tmp_path / "lsl") == read_result_tables(tmp_path / "direct")
    assert len((tmp_path / "lsl" / "features.csv").read_text().splitlines()) == 4
