"""The engine from records to events: features, rejections, clocks and markers."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

from affectloop.acquisition.formats.registry import read_recording
from affectloop.acquisition.records import FIRST_TIMESTAMP, ClockOffset, Samples, StreamHeader
from affectloop.acquisition.simulator.oxysoft_stream import generate_oxysoft_records
from affectloop.acquisition.simulator.study import SimulatedStudy
from affectloop.core.events import Alarm, Epoch, Order, PlannedTrial, Quality, Session, Signal
from affectloop.core.markers import (
    OffsetMarker,
    Onset,
    PresenterDisconnected,
    PresenterReport,
    SessionResumed,
    SignalTimeout,
    encode_marker,
)
from tests.support.marker_records import make_marker_record, merge_with_signal
from tests.support.synthetic_signals import (
    COLUMNS,
    collect_events,
    collect_features,
    collect_rejection_reasons,
    convert_to_density,
    make_density,
    make_records,
    make_timestamps,
    split_into_chunks,
)


def test_features_recover_amplitude_of_1_micromolar_wave():
    times = make_timestamps(duration_s=400)
    wave = np.sin(2 * np.pi * times / 24)  # well inside the pass band
    # This wave is outside the pass band. Its slopes are so steep that TDDR treats no other slope as an outlier.
    steep_wave = 2 * np.sin(2 * np.pi * 0.3 * times)
    pulse = 0.3 * np.sin(2 * np.pi * 1.1 * times)
    hbo = np.outer(wave + steep_wave + pulse, np.ones(24))
    density = convert_to_density(hbo, -0.25 * hbo)
    (epoch,) = collect_events(make_records(times, density, [(360.0, "positive")]))

    edges_s = [355, 360, 364, 368, 372]
    baseline_mean, *window_means = [
        wave[(times >= start_s) & (times < stop_s)].mean() for start_s, stop_s in itertools.pairwise(edges_s)
    ]
    first_channel_features = np.reshape(epoch.features, (3, 24))[:, 0]
    np.testing.assert_allclose(first_channel_features, np.subtract(window_means, baseline_mean), atol=0.15)
    np.testing.assert_allclose(epoch.hbr, np.multiply(epoch.hbo, -0.25), atol=0.02)


def collect_hbo_rows(records):
    return [row for event in collect_events(records, Signal) for row in event.hbo]


@pytest.mark.parametrize("chunk_sizes", [[1], [7], [3, 1000, 41]])
def test_chunking_changes_no_event(chunk_sizes):
    unchunked_records = list(generate_oxysoft_records(SimulatedStudy(2)))
    chunked_records = list(split_into_chunks(unchunked_records, itertools.cycle(chunk_sizes)))
    for event_type in (Epoch, Quality):
        expected = collect_events(unchunked_records, event_type)
        assert expected != []
        assert collect_events(chunked_records, event_type) == expected
    np.testing.assert_array_equal(collect_hbo_rows(chunked_records), collect_hbo_rows(unchunked_records))


@pytest.mark.parametrize("onset_s", [65.0, 65.13])
def test_features_do_not_depend_on_samples_after_trial_end(onset_s):
    times = make_timestamps()
    markers = [(onset_s, "positive")]
    required_count = np.searchsorted(times, onset_s + 12 - 1e-9) + 1
    expected = collect_features(make_records(times, markers=markers))
    np.testing.assert_array_equal(collect_features(make_records(times[:required_count], markers=markers)), expected)
    assert collect_rejection_reasons(make_records(times[: required_count - 1], markers=markers)) == ["incomplete"]


@pytest.mark.parametrize(
    ("rate_hz", "declared_hz"), [(3, 3), (5, 5), (100, 100), (49.95, 50), (9.1, 7.9), (7.9, 9.1), (25, 0)]
)
def test_features_do_not_depend_on_true_or_declared_rate(rate_hz, declared_hz):
    signal, *other_records = make_records(make_timestamps(rate_hz))
    actual = collect_features([replace(signal, rate_hz=declared_hz), *other_records])
    expected = collect_features(make_records(make_timestamps(20)))
    np.testing.assert_allclose(actual, expected, atol=0.08)


def test_column_order_changes_neither_features_nor_interpolation():
    values = make_density(make_timestamps())
    rng = np.random.default_rng(0)
    values[:, [22, 46]] = rng.normal(1, 0.01, (len(values), 2))  # both wavelengths of S10_D7
    order = rng.permutation(48)
    shuffled_columns = [COLUMNS[column_index] for column_index in order]
    epochs = collect_events(make_records(values=values[:, order].copy(), columns=shuffled_columns))
    assert epochs == collect_events(make_records(values=values))
    assert epochs[0].filled == ["S10_D7"]
    neighbour_features = np.take(epochs[0].features, [18, 23])  # S8_D7 and S10_D8
    assert epochs[0].features[22] == pytest.approx(np.mean(neighbour_features))


@pytest.mark.parametrize(("span", "value"), [(slice(700, 701), np.nan), (slice(700, 701), 0.0), (slice(660, 740), 0.3)])
def test_channel_with_invalid_values_is_bad_only_during_them(span, value):
    intensity = np.exp(-make_density(make_timestamps()))
    intensity[span, 5] = value
    columns = [column._replace(type="intensity") for column in COLUMNS]
    records = make_records(values=intensity, columns=columns)
    assert [epoch.filled for epoch in collect_events(records)] == [[], ["S3_D2"], []]
    assert np.isfinite(collect_features(records)).all()
    is_good_by_time = {report.time_s: report.good[5] for report in collect_events(records, Quality)}
    assert [is_good_by_time[time_s] for time_s in (60, 80, 100)] == [True, False, True]


def test_uncoupled_missing_and_excessive_signals_are_rejected():
    times = make_timestamps()
    noise = np.random.default_rng(0).normal(1, 0.01, (len(times), 48))
    assert collect_rejection_reasons(make_records(values=noise)) == ["poor_signal"] * 3
    assert collect_rejection_reasons(make_records(values=np.full_like(noise, np.nan))) == ["no_signal"] * 3
    assert collect_rejection_reasons(make_records(values=make_density(times) * 1000)) == ["artefact"] * 3


def test_warm_up_starts_at_first_valid_sample_and_is_reported():
    values = make_density(make_timestamps())
    values[:150] = np.nan
    records = make_records(values=values)
    assert collect_rejection_reasons(records) == ["warming_up", None, None]
    assert [event.state for event in collect_events(records, Session)] == ["warming_up", "ready"]
    assert [report.warm_up_left_s for report in collect_events(records, Quality)[:5]] == [30, 25, 15, 5, 0]


def test_gap_in_signal_rejects_only_its_trial():
    records = make_records(np.delete(make_timestamps(), range(700, 720)))
    assert collect_rejection_reasons(records) == [None, "signal_gap", None]
    assert "2.1 s" in collect_events(records, Alarm)[0].message


def test_short_gap_in_signal_rejects_no_trial():
    records = make_records(np.delete(make_timestamps(), range(700, 705)))
    assert collect_rejection_reasons(records) == [None] * 3


def test_long_gap_restarts_warm_up():
    times = np.delete(make_timestamps(duration_s=300), range(600, 2000))
    markers = [(onset_s, "positive") for onset_s in (40, 55, 100, 210, 240)]
    reasons = collect_rejection_reasons(make_records(times, markers=markers))
    assert reasons == [None, "signal_gap", "signal_gap", "warming_up", None]


@pytest.mark.parametrize("arrival_s", [0, 20, 50, 70, 99])
def test_epoch_does_not_depend_on_marker_arrival_time(arrival_s):
    actual = collect_events(merge_with_signal([(arrival_s, make_marker_record(45))]))
    expected = collect_events(merge_with_signal([(45, make_marker_record(45))]))
    assert actual == expected


def test_marker_with_unix_timestamp_raises_alarm_with_offset():
    records = merge_with_signal([(40, make_marker_record(1.8e9 + 39.9)), (65, make_marker_record(65))])
    assert collect_rejection_reasons(records) == ["clock", None]
    assert "1,800,000,000.0 s ahead" in collect_events(records, Alarm)[0].message


@pytest.mark.parametrize("jump_s", [-20, 20, -5000, 1.8e9])
def test_jump_of_signal_clock_rejects_every_later_trial(jump_s):
    times = make_timestamps()
    times[times >= 50] += jump_s
    arrivals = [(onset_s, make_marker_record(onset_s)) for onset_s in (31, 45, 95)]
    records = merge_with_signal(arrivals, times)
    first_reason, *later_reasons = collect_rejection_reasons(records)
    assert first_reason is None
    assert set(later_reasons) <= {"clock", "signal_gap"}
    message = collect_events(records, Alarm)[0].message
    first_duration = re.search(r"([\d,.]+) s\b", message)[1]
    assert float(first_duration.replace(",", "")) == pytest.approx(abs(jump_s), abs=0.2)


def test_later_gap_does_not_clear_jump_of_signal_clock():
    times = make_timestamps()
    shifted_times = times + np.where(times >= 45, 20, 0) + np.where(times >= 52, 2.5, 0)
    arrivals = [(onset_s, make_marker_record(onset_s)) for onset_s in (31, 82, 90)]
    assert collect_rejection_reasons(merge_with_signal(arrivals, shifted_times)) == [None, "clock", "clock"]


def test_gap_rejects_no_later_trial_if_marker_delay_is_unchanged():
    times = make_timestamps()
    times[times >= 50] += 4
    # Arrival times do not include the gap of 4 s, so every marker is 3 s late.
    onsets_by_arrival_s = {34: 31, 36: 33, 73: 74, 93: 94}
    arrivals = [(arrival_s, make_marker_record(onset_s)) for arrival_s, onset_s in onsets_by_arrival_s.items()]
    assert collect_rejection_reasons(merge_with_signal(arrivals, times)) == ["overlap", "overlap", None, None]


def test_jump_of_marker_clock_is_detected_when_delay_persists():
    arrivals = [(time_s, make_marker_record(time_s)) for time_s in (31, 35)]
    arrivals += [(time_s, make_marker_record(time_s - 25)) for time_s in (80, 88, 96)]
    assert collect_rejection_reasons(merge_with_signal(arrivals))[3:] == ["clock", "clock"]


def test_markers_that_arrive_before_signal_backlog_reject_no_trial():
    arrivals = [(onset_s - 12, make_marker_record(onset_s)) for onset_s in (35, 48)]
    arrivals += [(onset_s, make_marker_record(onset_s)) for onset_s in (61, 74, 87)]
    assert collect_rejection_reasons(merge_with_signal(arrivals)) == [None] * 5


def test_reconnection_at_another_rate_gives_same_features():
    fast_times = make_timestamps(50)[:2000]
    slow_times = make_timestamps(10)[400:]
    signal, markers, *_ = make_records(make_timestamps(50))
    records = [
        signal,
        markers,
        Samples(1, FIRST_TIMESTAMP + fast_times, make_density(fast_times)),
        replace(signal, id=3, rate_hz=10.0),
        make_marker_record(65),
        Samples(3, FIRST_TIMESTAMP + slow_times, make_density(slow_times)),
    ]
    expected = collect_features(make_records(markers=[(65, "positive")]))
    np.testing.assert_allclose(collect_features(records), expected, atol=0.05)


def test_single_sample_missing_in_every_column_is_filled():
    values = make_density(make_timestamps())
    values[700] = np.nan
    actual = collect_features(make_records(values=values))
    np.testing.assert_allclose(actual, collect_features(make_records()), atol=0.1)


@pytest.mark.parametrize(
    ("fields", "expected", "alarm_count"),
    [
        ('"image": 2050, "label": "Positive", "trial": 4.0', (4, "2050", "positive"), 0),
        ('"label": "neutral"', (1, None, None), 0),
        ('"label": "negative", "arousal": 5.6', (1, None, "negative"), 1),
    ],
)
def test_onset_with_nonstandard_fields_starts_trial(fields, expected, alarm_count):
    records = merge_with_signal([(45, make_marker_record(45, f'{{"event": "onset", {fields}}}'))])
    assert [(epoch.trial, epoch.image, epoch.label) for epoch in collect_events(records)] == [expected]
    assert len(collect_events(records, Alarm)) == alarm_count


def test_forwarded_copy_before_numbered_onset_gives_one_trial():
    forwarded_copy = make_marker_record(45, "L: LSL 111")
    onset = make_marker_record(45.02, encode_marker(Onset("a.jpg", "positive", trial=1)))
    records = merge_with_signal([(45, forwarded_copy), (45.1, onset)])
    epochs = collect_events(records, trials={"positive": [111]})
    assert [(epoch.trial, epoch.image) for epoch in epochs] == [(1, "a.jpg")]


def test_equal_codes_in_irregular_stream_with_declared_rate_each_start_trial():
    stream = StreamHeader(3, "markers", "Triggers", format="int32", rate_hz=100.0)
    codes = [(onset_s, Samples(3, np.array([FIRST_TIMESTAMP + onset_s]), np.array([[7]]))) for onset_s in (40, 65, 90)]
    records = merge_with_signal([(0, stream), *codes])
    assert collect_rejection_reasons(records, trials={"positive": [7]}) == [None] * 3


def test_clock_offsets_are_applied():
    shifted = merge_with_signal([(10, ClockOffset(2, 0.0, -500.0)), (45, make_marker_record(545))])
    assert collect_events(shifted) == collect_events(merge_with_signal([(45, make_marker_record(45))]))


def test_empty_unknown_and_forwarded_markers_start_no_trial():
    arrivals = [
        (1, StreamHeader(3, "markers", "Oxysoft Event")),
        (45, make_marker_record(45, "111")),
        (46, make_marker_record(45.05, "L: LSL 111", stream_id=3)),
        (60, make_marker_record(60, "lunch")),
        (109, make_marker_record(109, "")),
    ]
    assert collect_rejection_reasons(merge_with_signal(arrivals), trials={"positive": [111]}) == [None]


def test_numeric_trigger_line_starts_trial_at_each_rising_edge():
    levels = np.array([0, 7, 7, 7, 0, 0, 9, 9, 0], np.int32)[:, None]
    trigger_arrivals = [
        (0, StreamHeader(3, "markers", "TTL", format="int32", rate_hz=1.0)),
        (50, Samples(3, FIRST_TIMESTAMP + np.arange(40.0, 49), levels)),
    ]
    epochs = collect_events(merge_with_signal(trigger_arrivals), trials={"positive": [7], "negative": ["9"]})
    assert [(epoch.onset_s, epoch.label) for epoch in epochs] == [(41, "positive"), (46, "negative")]


def test_signal_timeout_rejects_only_overdue_trials():
    timeout_marker = make_marker_record(0, encode_marker(SignalTimeout(6.0)))
    arrivals = [(40, make_marker_record(40)), (49, make_marker_record(49)), (50, timeout_marker)]
    assert collect_rejection_reasons(merge_with_signal(arrivals)) == ["no_signal", None]


def test_marker_without_any_signal_gives_rejected_epoch():
    stream_headers = make_records()[:2]
    (epoch,) = collect_events([*stream_headers, make_marker_record(5)])
    assert epoch.reason == "no_signal"
    assert epoch.onset_s is None


def test_reconnection_maps_columns_again():
    times = make_timestamps()
    signal, markers, *_ = make_records()
    timestamps = FIRST_TIMESTAMP + times
    values = make_density(times)
    first_records = [signal, markers, Samples(1, timestamps[:500], values[:500]), make_marker_record(65)]

    reversed_stream = replace(signal, id=3, columns=signal.columns[::-1])
    reversed_samples = Samples(3, timestamps[500:], values[500:, ::-1].copy())
    expected = collect_events(make_records(markers=[(65, "positive")]))
    assert collect_events([*first_records, reversed_stream, reversed_samples]) == expected

    incomplete_stream = replace(signal, id=3, columns=signal.columns[1:])
    alarms = collect_events([*first_records, incomplete_stream], Alarm)
    assert "recorded, but not decoded" in alarms[0].message


def test_short_channel_regression_setting_changes_only_long_channels(data_directory):
    recording = read_recording(data_directory / "fnirs" / "tapping-1a.snirf")
    montage = recording.layout.build_montage()

    def compute_features(is_enabled):
        overrides = {"signal": {"short_channel_regression": is_enabled}, "trials": {"positive": ["rest"]}}
        epochs = collect_events(recording.records, montage=montage, **overrides)
        return np.array([epoch.features for epoch in epochs[1:]])

    unregressed = compute_features(is_enabled=False)
    regressed = compute_features(is_enabled=True)
    is_short = np.tile([channel.is_short for channel in montage.channels], 3)
    np.testing.assert_allclose(regressed[:, is_short], unregressed[:, is_short], atol=1e-9)
    correlation = np.corrcoef(regressed[:, ~is_short].ravel(), unregressed[:, ~is_short].ravel())[0, 1]
    assert 0.5 < correlation < 0.99


@pytest.mark.parametrize(
    ("later_markers", "reason"),
    [
        ([(59, OffsetMarker(3))], None),
        ([(50, OffsetMarker(3, "blanked"))], "interrupted"),
        ([(50, PresenterDisconnected())], "interrupted"),
        ([(56.95, OffsetMarker(3)), (56.96, PresenterDisconnected())], None),
    ],
)
def test_trial_is_decoded_only_if_image_is_shown_until_its_end(later_markers, reason):
    markers = [(45, Onset(trial=3)), *later_markers]
    arrivals = [(time_s - 0.1, make_marker_record(time_s, encode_marker(marker))) for time_s, marker in markers]
    epochs = collect_events(merge_with_signal(arrivals))
    assert [(epoch.trial, epoch.reason) for epoch in epochs] == [(3, reason)]


def test_reused_trial_number_is_replaced_with_alarm():
    text = encode_marker(Onset(trial=1))
    records = merge_with_signal([(onset_s, make_marker_record(onset_s, text)) for onset_s in (40, 60)])
    assert [epoch.trial for epoch in collect_events(records)] == [1, 2]
    assert "trial number 1, but is recorded as trial 2" in collect_events(records, Alarm)[0].message


def make_presenter_records(*extra_markers):
    """Return records with a presenter's two trials, at 40 and 70 s, and `extra_markers` as (time, marker or text)."""
    slots = [PlannedTrial("a.jpg"), PlannedTrial("b.jpg", role="chosen")]
    order = Order(paradigm="iaps", seed=0, first_trial=1, start_at=1, slots=slots)
    presenter_markers = [(5, PresenterReport(order)), (40, Onset("a.jpg", trial=1)), (70, Onset("c.jpg", trial=2))]
    timed_texts = []
    for time_s, marker in [*presenter_markers, *extra_markers]:
        text = marker if isinstance(marker, str) else encode_marker(marker)
        timed_texts.append((time_s, text))
    return merge_with_signal([(time_s, make_marker_record(time_s, text)) for time_s, text in sorted(timed_texts)])


def test_other_markers_are_ignored_while_presenter_runs():
    presenter_records = make_presenter_records()
    mixed_records = make_presenter_records(
        (35, Onset("x.jpg", trial=1)),
        (45, OffsetMarker(1, "blanked")),
        (50, "positive"),
        (60, OffsetMarker(9, "skipped")),
    )
    assert collect_events(mixed_records) == collect_events(presenter_records)
    assert collect_rejection_reasons(presenter_records) == [None, None]
    (alarm,) = collect_events(mixed_records, Alarm)
    assert "Another program" in alarm.message


@pytest.mark.parametrize(
    "later_markers",
    [
        [(55, PresenterDisconnected()), (56, "positive")],
        [(55, SessionResumed(False)), (56, "positive")],
        [(90, "positive")],
    ],
)
def test_other_markers_start_trials_after_presenter_stops_or_finishes(later_markers):
    assert collect_rejection_reasons(make_presenter_records(*later_markers)) == [None] * 3
