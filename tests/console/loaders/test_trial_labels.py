"""Requested labels that a recording lacks, and events that are never trials."""

import pytest

from affectloop.console.loaders.replay_source import open_replay_source
from affectloop.core.errors import SettingsError
from tests.support import synthetic_signals
from tests.support.xdf_files import write_xdf

EVENTS = [(40.0, "1"), (65.0, "2")]


@pytest.mark.parametrize("marker_streams", [[], [EVENTS]], ids=["no events", "other events"])
def test_requested_label_that_never_occurs_raises_error(tmp_path, marker_streams):
    path = write_xdf(tmp_path / "a.xdf", marker_streams)
    with pytest.raises(SettingsError, match='no event "111"'):
        open_replay_source(path, None, ["111"], ["2"])
    config = tmp_path / "lab.toml"
    config.write_text("[trials]\npositive = [111]\n")
    with pytest.raises(SettingsError, match=r'trials\.positive \("111"\)'):
        open_replay_source(path, config)


def test_configured_labels_require_one_match_per_class_or_json_markers(tmp_path):
    config = tmp_path / "lab.toml"
    config.write_text("[trials]\npositive = [1, 111]\nnegative = [2]\n")
    path = write_xdf(tmp_path / "a.xdf", [EVENTS])
    notes = open_replay_source(path, config).recording.notes
    assert 'Of the labels in trials.positive, "111" never occurred.' in notes
    path = write_xdf(tmp_path / "b.xdf", [[(40.0, '{"event": "onset", "label": "positive"}')]])
    assert open_replay_source(path, config).settings.trials.negative == (2,)


def test_bad_and_edge_markers_never_start_trials(tmp_path):
    markers = [(40.0, "stimulus"), (60.0, "BAD_motion"), (75.0, "EDGE boundary"), (90.0, "bad blink")]
    source = open_replay_source(write_xdf(tmp_path / "a.xdf", [markers]))
    trial_overrides = {"unlabelled": source.settings.trials.unlabelled}
    epochs = synthetic_signals.collect_events(source.recording.records, trials=trial_overrides)
    assert [epoch.onset_s for epoch in epochs] == [40.0]
