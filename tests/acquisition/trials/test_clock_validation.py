"""Live markers that are not on the signal's clock, and markers that were only delayed."""

import heapq
from dataclasses import replace
from operator import itemgetter

import numpy as np
import pytest

from affectloop.acquisition.records import FIRST_TIMESTAMP, ClockOffset, Samples, StreamHeader
from affectloop.acquisition.stream_selection import INTERNAL_STREAM_NAME
from affectloop.acquisition.trials.clock_validation import MarkerClockMonitor
from affectloop.core.clock import PlaybackTiming
from affectloop.core.events import Alarm
from affectloop.core.markers import MarkerClockJump, encode_marker
from tests.support.marker_records import make_marker_record, merge_with_signal
from tests.support.synthetic_signals import collect_events, collect_rejection_reasons, make_records, make_timestamps

ONSETS_S = (55, 90, 125, 160)


def record_session(
    markers, speed=1.0, declared_speed=None, owner="", stall_interval_s=(0, 0), connection_times_s=(0, 0)
):
    """Return the records of a live session, including the clock monitor's markers. All times are session times.

    `markers` are pairs of arrival time and record. Samples within `stall_interval_s` arrive at its end.
    `connection_times_s` are the arrival times of the marker stream's header and of its first clock offset.
    """
    times = make_timestamps(duration_s=200)
    signal, marker_stream, samples = make_records(times, markers=[])
    stall_start_s, stall_stop_s = stall_interval_s
    is_stalled = (times >= stall_start_s) & (times < stall_stop_s)
    arrival_times_s = np.where(is_stalled, stall_stop_s, times)
    signal_arrivals = []
    for start_index in range(0, len(times), 2):
        rows = slice(start_index, start_index + 2)
        signal_arrivals.append((arrival_times_s[start_index + 1], select_rows(samples, rows)))
    header_time_s, offset_time_s = connection_times_s
    marker_arrivals = [
        (header_time_s, replace(marker_stream, owner=owner)),
        (offset_time_s, ClockOffset(2, 0.0, 0.0)),
        *markers,
    ]

    records = [
        replace(signal, timing=PlaybackTiming(declared_speed or speed)),
        StreamHeader(9, "markers", INTERNAL_STREAM_NAME),
    ]
    monitor = MarkerClockMonitor()
    for record in records:
        monitor.check_record(record, FIRST_TIMESTAMP)
    for arrival_s, record in heapq.merge(signal_arrivals, marker_arrivals, key=itemgetter(0)):
        mistimed_interval = monitor.check_record(record, FIRST_TIMESTAMP + arrival_s / speed)
        if mistimed_interval:
            records.append(make_marker_record(0, encode_marker(mistimed_interval), stream_id=9))
        records.append(record)
    return records


def select_rows(samples, rows):
    return Samples(samples.stream_id, samples.timestamps[rows], samples.values[rows])


def make_shifted_markers(errors_s):
    """Return markers that arrive at `ONSETS_S`, with `errors_s` added to their timestamps."""
    return [
        (onset_s, make_marker_record(onset_s + error_s)) for onset_s, error_s in zip(ONSETS_S, errors_s, strict=True)
    ]


@pytest.mark.parametrize("speed", [1, 10, 25])
@pytest.mark.parametrize("error_s", [-20, 20])
def test_constantly_mistimed_markers_are_rejected_with_alarm(speed, error_s):
    records = record_session(make_shifted_markers([error_s] * 4), speed)
    assert collect_rejection_reasons(records) == ["clock"] * 4
    direction = "behind" if error_s < 0 else "ahead of"
    assert f"s {direction} the signal" in collect_events(records, Alarm)[0].message


@pytest.mark.parametrize("error_s", [-20, -4, 4, 20])
def test_markers_are_rejected_only_while_their_clock_is_shifted(error_s):
    records = record_session(make_shifted_markers([0, error_s, error_s, 0]))
    assert collect_rejection_reasons(records) == [None, "clock", "clock", None]


@pytest.mark.parametrize(("speed", "error_s"), [(1, -2.5), (1, 2.5), (25, -8)])
def test_markers_within_tolerance_are_accepted(speed, error_s):
    records = record_session(make_shifted_markers([error_s] * 4), speed)
    assert collect_rejection_reasons(records) == [None] * 4


def test_source_faster_than_declared_rejects_no_trial():
    records = record_session(make_shifted_markers([0] * 4), speed=10, declared_speed=1)
    assert collect_rejection_reasons(records) == [None] * 4


@pytest.mark.parametrize("arrival_s", [95, 110.1], ids=["before the backlog", "after the backlog"])
def test_marker_sent_during_signal_stall_is_accepted(arrival_s):
    records = record_session([(arrival_s, make_marker_record(90))], stall_interval_s=(80, 110))
    assert collect_rejection_reasons(records) == [None]


@pytest.mark.parametrize(("onset_s", "is_mistimed"), [(50, False), (40, True)])
def test_marker_may_be_15_seconds_behind_signal_backlog(onset_s, is_mistimed):
    signal, marker_stream, samples = make_records(make_timestamps(duration_s=60), markers=[])
    bursts = [select_rows(samples, slice(300)), select_rows(samples, slice(300, 600))]
    monitor = MarkerClockMonitor()
    for index, record in enumerate([signal, marker_stream, *bursts]):
        monitor.check_record(record, FIRST_TIMESTAMP + index / 10)
    mistimed_interval = monitor.check_record(make_marker_record(onset_s), FIRST_TIMESTAMP + 0.4)
    assert (mistimed_interval is not None) == is_mistimed


@pytest.mark.parametrize("chunk_size", [1, 180])
@pytest.mark.parametrize("silence_s", [0.5, 1.2, 2.0])
def test_marker_may_be_ahead_of_signal_after_burst_and_pause(chunk_size, silence_s):
    signal, marker_stream, samples = make_records(make_timestamps(duration_s=60), markers=[])
    monitor = MarkerClockMonitor()
    for record in (signal, marker_stream, select_rows(samples, slice(300))):
        monitor.check_record(record, FIRST_TIMESTAMP)
    for start in range(300, 480, chunk_size):
        rows = slice(start, start + chunk_size)
        monitor.check_record(select_rows(samples, rows), FIRST_TIMESTAMP + 1.1)
    assert monitor.check_record(make_marker_record(55), FIRST_TIMESTAMP + 1.1 + silence_s) is None


def test_marker_queued_until_first_clock_offset_is_accepted():
    records = record_session([(75, make_marker_record(55))], speed=25, connection_times_s=(54, 75))
    assert collect_rejection_reasons(records) == [None]


def test_delayed_presenter_marker_is_accepted_after_clock_is_verified():
    markers = [(55, make_marker_record(55)), (105, make_marker_record(90))]
    assert collect_rejection_reasons(record_session(markers, owner="session")) == [None, None]
    assert collect_rejection_reasons(record_session(markers)) == [None, "clock"]
    unverified_records = record_session(make_shifted_markers([-20] * 4), owner="session")
    assert collect_rejection_reasons(unverified_records) == ["clock"] * 4


def test_presenter_marker_queued_during_restart_is_accepted():
    records = record_session([(111, make_marker_record(90))], owner="session", connection_times_s=(110, 110.5))
    assert collect_rejection_reasons(records) == [None]


def test_clock_jump_marker_of_release_0_1_rejects_trial():
    arrivals = [
        (31, make_marker_record(31)),
        (45, make_marker_record(45)),
        (60, make_marker_record(0, encode_marker(MarkerClockJump(20.0)))),
        (60, make_marker_record(80)),
    ]
    assert collect_rejection_reasons(merge_with_signal(arrivals)) == [None, None, "clock"]
