"""Repeated, copied and overlapping onsets."""

from operator import itemgetter

import numpy as np
import pytest

from affectloop.acquisition.formats.registry import read_recording
from affectloop.acquisition.records import StreamHeader
from affectloop.core.events import Alarm
from affectloop.core.markers import BadSegment, OffsetMarker, encode_marker
from tests.support.marker_records import make_marker_record, merge_with_signal
from tests.support.synthetic_signals import (
    ONSETS,
    collect_events,
    collect_features,
    collect_rejection_reasons,
    make_records,
)
from tests.support.xdf_files import write_xdf

CODES = {"positive": [111], "negative": [100]}
SECOND_STREAM = (0, StreamHeader(3, "markers", "Second"))


@pytest.mark.parametrize(
    ("template", "alarm_count"),
    [
        ("LABEL", 1),
        ('{"event": "onset", "label": "LABEL", "frame": FRAME}', 1),
        ('{"event": "onset", "label": "LABEL", "trial": NUMBER, "image": "NUMBER.jpg"}', 1),
        ('{"event": "onset", "label": "LABEL", "arousal": 5.6}', 2),
    ],
)
def test_marker_sent_with_every_frame_starts_one_trial(template, alarm_count):
    markers = []
    for number, (onset_s, label) in enumerate(ONSETS, 1):
        text = template.replace("LABEL", label).replace("NUMBER", str(number))
        markers += [(onset_s + frame / 60, text.replace("FRAME", str(frame))) for frame in range(840)]
    records = make_records(markers=markers)
    np.testing.assert_array_equal(collect_features(records), collect_features(make_records()))
    assert len(collect_events(records, Alarm)) == alarm_count


@pytest.mark.parametrize("delay_s", [0.05, 0.7, 2, 4.9])
@pytest.mark.parametrize("text", ["111", "L: LSL 111"])
@pytest.mark.parametrize("is_copy_first", [False, True])
def test_late_copy_starts_no_trial_and_does_not_move_onset(delay_s, text, is_copy_first):
    arrival_s = 45 + delay_s
    original = (arrival_s, make_marker_record(45, "111"))
    copy = (arrival_s, make_marker_record(arrival_s, text, stream_id=3))
    arrivals = [copy, original] if is_copy_first else [original, copy]
    records = merge_with_signal([SECOND_STREAM, *arrivals])
    assert collect_events(records, trials=CODES) == collect_events(make_records(markers=[(45, "positive")]))
    expected_alarm_count = 1 if delay_s > 0.5 else 0
    assert len(collect_events(records, Alarm, trials=CODES)) == expected_alarm_count


def test_second_xdf_marker_stream_is_recognised_as_copy(tmp_path):
    copies = [(onset_s + 0.7, text) for onset_s, text in ONSETS]
    path = write_xdf(tmp_path / "a.xdf", [ONSETS, copies])
    actual = collect_features(read_recording(path).records)
    np.testing.assert_allclose(actual, collect_features(make_records()), atol=1e-6)


def test_forwarded_marker_in_same_stream_is_copy():
    records = make_records(markers=[(45, "111"), (45.7, "LSL 111")])
    assert collect_rejection_reasons(records, trials=CODES) == [None]


@pytest.mark.parametrize("interval_s", [0.7, 3])
def test_rapid_onsets_with_same_label_overlap_with_or_without_copies(interval_s):
    onsets_s = 45 + interval_s * np.arange(4)
    originals = [(onset_s, make_marker_record(onset_s, "111")) for onset_s in onsets_s]
    copies = [(onset_s + 0.6, make_marker_record(onset_s + 0.6, "111", stream_id=3)) for onset_s in onsets_s]
    for arrivals in (originals, sorted(originals + copies, key=itemgetter(0))):
        records = merge_with_signal([SECOND_STREAM, *arrivals])
        assert collect_rejection_reasons(records, trials=CODES) == ["overlap"] * 4


def test_different_images_are_never_merged():
    markers = [(45 + index / 5, f'{{"event": "onset", "image": "{index}.jpg"}}') for index in range(3)]
    assert collect_rejection_reasons(make_records(markers=markers)) == ["overlap"] * 3


@pytest.mark.parametrize(
    ("interval_s", "expected"),
    [(4.9, ["overlap", "overlap"]), (5.1, ["overlap", None]), (11.7, ["overlap", None]), (11.99, [None, None])],
)
def test_trial_is_rejected_if_window_or_baseline_contains_another_onset(interval_s, expected):
    records = make_records(markers=[(45, "positive"), (45 + interval_s, "negative")])
    assert collect_rejection_reasons(records) == expected


def test_skipped_trial_does_not_overlap_next_trial():
    markers = [(43, encode_marker(OffsetMarker(1, "skipped", "a.jpg"))), (45, "positive")]
    assert collect_rejection_reasons(make_records(markers=markers)) == ["interrupted", None]


@pytest.mark.parametrize(
    ("start_s", "duration_s", "reason"),
    [(55, 5, None), (55, 5.5, "bad_segment"), (70, 0, "bad_segment"), (76.5, 2, "bad_segment"), (77, 2, None)],
)
def test_bad_segment_rejects_only_overlapping_trial(start_s, duration_s, reason):
    records = make_records(markers=[*ONSETS, (start_s, encode_marker(BadSegment(duration_s)))])
    assert collect_rejection_reasons(records) == [None, reason, None]
