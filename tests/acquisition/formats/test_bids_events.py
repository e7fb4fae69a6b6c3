"""Annotations in SNIRF, FIF and BIDS tables: which start trials, which reject them, and which table applies."""

import mne
import numpy as np
import pytest

from affectloop.acquisition.formats.recording import Annotation
from affectloop.acquisition.formats.registry import read_recording
from affectloop.console.loaders.replay_source import open_replay_source
from affectloop.core.errors import RecordingError, TableError
from tests.support import synthetic_signals
from tests.support.snirf_files import write_annotated_snirf

# The onsets are 40, 65 and 90 s.
TRIAL_ANNOTATIONS = [Annotation(onset_s, 14.0, "picture") for onset_s, _ in synthetic_signals.ONSETS]


def write_events_table(path, annotations):
    lines = [f"{onset_s}\t{duration_s}\t{name}\n" for onset_s, duration_s, name in annotations]
    path.write_text("onset\tduration\ttrial_type\n" + "".join(lines), "utf-8")


def write_bids_recording(directory, annotations):
    write_events_table(directory / "sub-1_events.tsv", annotations)
    return synthetic_signals.write_snirf(directory / "sub-1_nirs.snirf")


def write_fif(directory, annotations):
    info = mne.create_info([column.label for column in synthetic_signals.COLUMNS], 10.0, "fnirs_od")
    for entry, channel in zip(info["chs"], synthetic_signals.MONTAGE.channels * 2, strict=True):
        entry["loc"][3:6] = np.divide(synthetic_signals.MONTAGE.sources[channel.source], 1000)
        entry["loc"][6:9] = np.divide(synthetic_signals.MONTAGE.detectors[channel.detector], 1000)
    density = synthetic_signals.make_density(synthetic_signals.make_timestamps())
    raw = mne.io.RawArray(density.T, info, first_samp=500, verbose="error")
    onsets_s, durations_s, names = zip(*annotations, strict=True)
    raw.set_annotations(mne.Annotations(onsets_s, durations_s, names))
    raw.save(directory / "a_raw.fif", fmt="double", verbose="error")
    return directory / "a_raw.fif"


def compute_epochs(path, positive=(), negative=()):
    source = open_replay_source(path, None, positive, negative)
    trials = {name: getattr(source.settings.trials, name) for name in ("positive", "negative", "unlabelled")}
    return synthetic_signals.collect_events(source.recording.records, montage=source.montage, trials=trials)


@pytest.mark.parametrize("write_recording", [write_annotated_snirf, write_bids_recording, write_fif])
@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (Annotation(53.0, 5.0, "BAD_SATURATED"), [None, None, None]),
        (Annotation(55.0, 25.0, "BAD_SATURATED"), [None, "bad_segment", None]),
        (Annotation(50.0, 12.0, "bad motion"), ["bad_segment", "bad_segment", None]),
        (Annotation(70.0, 0.0, "BAD boundary"), [None, "bad_segment", None]),
        (Annotation(70.0, 0.0, "EDGE boundary"), [None, "bad_segment", None]),
        (Annotation(55.0, 14.0, "EDGE boundary"), [None, None, None]),
    ],
)
def test_bad_annotation_starts_no_trial_and_rejects_overlapping_trials(tmp_path, write_recording, annotation, expected):
    path = write_recording(tmp_path, [*TRIAL_ANNOTATIONS, annotation])
    assert [epoch.reason for epoch in compute_epochs(path)] == expected
    assert sorted(read_recording(path).annotations) == sorted([*TRIAL_ANNOTATIONS, annotation])


def test_condition_named_bad_starts_trials_if_used_as_label(tmp_path):
    path = write_annotated_snirf(tmp_path, [Annotation(40.0, 14.0, "good"), Annotation(65.0, 14.0, "bad")])
    epochs = compute_epochs(path, ["good"], ["bad"])
    assert [(epoch.label, epoch.reason) for epoch in epochs] == [("positive", None), ("negative", None)]


def test_bad_annotation_in_file_applies_if_table_has_none(tmp_path):
    write_events_table(tmp_path / "sub-1_events.tsv", TRIAL_ANNOTATIONS)
    file_annotations = [Annotation(30.0, 1.0, "old"), Annotation(66.0, 2.0, "BAD")]
    path = write_annotated_snirf(tmp_path, file_annotations, "sub-1_nirs.snirf")
    assert [epoch.reason for epoch in compute_epochs(path)] == [None, "bad_segment", None]


@pytest.mark.parametrize("pattern", ["LSL {}", "L: LSL {}", "lsl {} ", "{}.0"])
def test_oxysoft_event_names_match_their_numbers(tmp_path, pattern):
    codes = {"positive": 111, "negative": 100}
    annotations = [
        Annotation(onset_s, 14.0, pattern.format(codes[label])) for onset_s, label in synthetic_signals.ONSETS
    ]
    path = write_annotated_snirf(tmp_path, annotations)
    epochs = compute_epochs(path, ["111"], ["100"])
    assert [epoch.label for epoch in epochs] == ["positive", "negative", "positive"]
    expected_features = synthetic_signals.collect_features(synthetic_signals.make_records())
    np.testing.assert_allclose([epoch.features for epoch in epochs], expected_features, atol=1e-6)


@pytest.fixture
def bids_path(tmp_path):
    directory = tmp_path / "study" / "sub-1" / "ses-2" / "nirs"
    directory.mkdir(parents=True)
    return synthetic_signals.write_snirf(directory / "sub-1_ses-2_task-look_run-1_nirs.snirf")


def test_nearest_inherited_table_replaces_file_events(tmp_path, bids_path):
    write_events_table(tmp_path / "task-look_events.tsv", [Annotation(40.0, 1.0, "outside the data set")])
    write_events_table(tmp_path / "study" / "task-rest_events.tsv", [Annotation(40.0, 1.0, "another task")])
    assert read_recording(bids_path).collect_marker_texts() == {"positive", "negative"}
    for name in ("task-look", "sub-1/sub-1_task-look", "sub-1/ses-2/nirs/sub-1_ses-2_task-look"):
        table = tmp_path / "study" / f"{name}_events.tsv"
        write_events_table(table, [Annotation(40.0, 1.0, name)])
        recording = read_recording(bids_path)
        assert recording.collect_marker_texts() == {name}
        assert table.name in recording.notes[0]


def test_two_inherited_tables_in_one_directory_are_rejected(tmp_path, bids_path):
    for name in ("task-look", "task-look_run-1"):
        write_events_table(tmp_path / "study" / f"{name}_events.tsv", TRIAL_ANNOTATIONS)
    with pytest.raises(RecordingError, match=r"inherits both .*task-look_events\.tsv"):
        read_recording(bids_path)


@pytest.mark.parametrize("trial_type", ["n/a", "picture"])
def test_value_column_names_events_if_trial_type_has_no_labels(tmp_path, trial_type):
    table = f"onset\ttrial_type\tvalue\n40\t{trial_type}\t111\n65\t{trial_type}\t100\n"
    (tmp_path / "sub-1_events.tsv").write_text(table, "utf-8")
    path = synthetic_signals.write_snirf(tmp_path / "sub-1_nirs.snirf")
    epochs = compute_epochs(path, ["111"], ["100"])
    assert [epoch.label for epoch in epochs] == ["positive", "negative"]


def test_invalid_duration_raises_error_only_for_bad_annotation(tmp_path):
    recording = read_recording(write_bids_recording(tmp_path, [Annotation(40.0, "long", "picture")]))
    assert recording.annotations == [Annotation(40.0, None, "picture")]
    assert 'line 2, column "duration"' in recording.notes[0]
    with pytest.raises(TableError, match='line 2, column "duration"'):
        read_recording(write_bids_recording(tmp_path, [Annotation(40.0, "long", "BAD")]))


def test_table_onsets_in_milliseconds_add_note(tmp_path):
    path = write_bids_recording(tmp_path, [trial._replace(onset_s=1000 * trial.onset_s) for trial in TRIAL_ANNOTATIONS])
    assert "3 of the 3 events" in read_recording(path).notes[0]
