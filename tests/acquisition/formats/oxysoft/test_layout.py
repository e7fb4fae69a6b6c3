"""The montage and the events that an OxySoft export's header, legend and event column give."""

import numpy as np
import pytest

from affectloop.acquisition.formats.recording import Annotation
from affectloop.acquisition.formats.registry import read_recording
from affectloop.console.loaders.replay_source import open_replay_source
from affectloop.console.replay import replay
from affectloop.core.bus.journal import read_journal
from affectloop.core.cap_templates import get_template
from affectloop.core.errors import MontageError, RecordingError, StreamError
from affectloop.core.events import Valence
from tests.support import synthetic_signals
from tests.support.oxysoft_exports import (
    SINGLE_CHANNEL_LEGEND,
    build_export_rows,
    read_export_content,
    write_export,
    write_text_export,
)
from tests.support.session_results import read_session_json
from tests.support.synthetic_caps import DENSITY_COLUMNS, PAIRS_2X11, make_oxysoft_density

SSC_NAME = "Brite 2x4 + 2x4 + 2 SSC"
SSC_PAIRS = sorted(get_template(SSC_NAME).pairs)
SSC_DISTANCES_MM = (30, 30, 30, 30, 10, 10)


def build_template_rows(template_name, pairs, distances_mm):
    legend = [
        [f"Rx{detector_number} - Tx{source_number} {kind} (P01)"]
        for source_number, detector_number in pairs
        for kind in ("O2Hb", "HHb")
    ]
    values = np.random.default_rng(0).normal(size=(20, len(legend)))
    return [["Optode-template:", template_name], *build_export_rows(legend, values, {}, distances_mm=distances_mm)]


def open_export(tmp_path, rows, montage_toml=""):
    (tmp_path / "lab.toml").write_text(f"[montage]\n{montage_toml}")
    return open_replay_source(write_text_export(tmp_path / "a.txt", rows), tmp_path / "lab.toml")


def get_distances_mm(source):
    return {channel.name: channel.distance_mm for channel in source.montage.channels}


def get_short_names(source):
    return [channel.name for channel in source.montage.channels if channel.is_short]


@pytest.mark.parametrize("file_name", ["a.txt", "a.xlsx"])
def test_header_sets_template_and_distance_per_group(tmp_path, file_name):
    rows = build_template_rows(SSC_NAME, SSC_PAIRS, (30, 35, 30, 35, 10, 8))
    source = open_replay_source(write_export(tmp_path / file_name, rows))
    distances_mm = get_distances_mm(source)
    assert len(distances_mm) == 18
    expected_mm = {"S1_D1": 30, "S4_D3": 35, "S9_D7": 30, "S6_D5": 35, "S2_D1": 10, "S7_D5": 8}
    assert {name: distances_mm[name] for name in expected_mm} == expected_mm
    notes = " ".join(source.recording.notes)
    for expected in (SSC_NAME, "µM", "10 Hz, counted from the first row"):
        assert expected in notes


def test_distance_setting_changes_only_long_channels(tmp_path):
    source = open_export(tmp_path, build_template_rows(SSC_NAME, SSC_PAIRS, SSC_DISTANCES_MM), "distance_mm = 35")
    assert sorted(get_distances_mm(source).values()) == [10] * 2 + [35] * 16


def test_partial_export_keeps_short_channels_of_template(tmp_path):
    source = open_export(tmp_path, build_template_rows(SSC_NAME, [(1, 1), (2, 1)], SSC_DISTANCES_MM))
    assert get_distances_mm(source) == {"S1_D1": 30, "S2_D1": 10}
    assert "lacks the template's channels S1_D2" in " ".join(source.recording.notes)


@pytest.mark.parametrize(("distances_mm", "expected"), [((35, 35), []), ((35, 35, 10, 10), ["S2_D1", "S7_D5"])])
def test_distances_distinguish_renamed_templates_with_same_pairs(tmp_path, distances_mm, expected):
    source = open_export(tmp_path, build_template_rows("Our lab's cap", sorted(PAIRS_2X11), distances_mm))
    assert get_short_names(source) == expected
    assert get_distances_mm(source)["S1_D1"] == 35
    assert source.montage.sources


def test_template_setting_overrides_header_and_keeps_its_spacing(tmp_path):
    rows = build_template_rows("Brite 2x11", sorted(PAIRS_2X11), (35, 35))
    source = open_export(tmp_path, rows, 'template = "2x10+2SSC"')
    assert sorted(get_distances_mm(source).values()) == [10] * 2 + [35] * 20


def test_density_export_of_all_pairs_uses_header_template(tmp_path):
    legend = [[column.label] for column in DENSITY_COLUMNS]
    rows = build_export_rows(legend, make_oxysoft_density(PAIRS_2X11 - {(1, 1)}), {})
    source = open_export(tmp_path, [["Optode template", "Brite24 2x10 + 2 SSC (for Homer export)"], *rows])
    assert len(source.montage.channels) == 22
    assert get_short_names(source) == ["S2_D1", "S7_D5"]
    assert "base 10" in " ".join(source.recording.notes)


def test_split_transmitter_branches_are_short_channels(tmp_path):
    rows = build_template_rows("Brite 20 channel with 8 ref channels", [(4, 2), ("1a", 2), ("1b", 1)], (30, 30))
    assert get_distances_mm(open_export(tmp_path, rows)) == {"S1_D1": 10, "S1_D2": 10, "S4_D2": 30}


def test_header_template_that_contradicts_channels_is_ignored(tmp_path):
    source = open_export(tmp_path, build_template_rows("Brite 2x12", sorted(PAIRS_2X11), (30, 30)))
    assert {(channel.source, channel.detector) for channel in source.montage.channels} == PAIRS_2X11
    assert "are not that template's" in " ".join(source.recording.notes)


def test_custom_template_with_short_channels_requires_montage_file(tmp_path):
    rows = build_template_rows("Custom", [(1, 1), (2, 1), (3, 1)], (30, 10))
    with pytest.raises(MontageError, match=r"3 channels and the optode distances 30, 10 mm.*montage\.file"):
        open_export(tmp_path, rows)
    (tmp_path / "cap.toml").write_text('channels = ["S1_D1", "S2_D1", "S3_D1"]\n[distances_mm]\nS3_D1 = 10\n')
    assert get_short_names(open_export(tmp_path, rows, 'file = "cap.toml"\ndistance_mm = 30')) == ["S3_D1"]


@pytest.mark.parametrize("placeholder", ["NULL", " NULL ", "null", "NaN", "0"])
def test_placeholder_in_event_column_is_ignored(tmp_path, placeholder):
    events = {
        0: [placeholder],
        1: ["A1", placeholder],
        2: [placeholder, placeholder],
        3: ["L1", "LSL 111"],
        4: [placeholder],
    }
    path = write_text_export(tmp_path / "a.txt", build_export_rows(SINGLE_CHANNEL_LEGEND, np.eye(5, 2), events))
    assert read_export_content(path).marker_texts == ["A1", "111"]
    assert read_recording(path).annotations == [Annotation(0.1, None, "A1"), Annotation(0.3, None, "LSL 111")]


def test_export_truncated_inside_null_has_no_event(tmp_path):
    path = write_text_export(tmp_path / "a.txt", build_export_rows(SINGLE_CHANNEL_LEGEND, np.eye(3, 2), {2: ["NULL"]}))
    path.write_bytes(path.read_bytes().removesuffix(b"LL\r\n"))
    assert read_export_content(path).marker_texts == []


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8", "utf-8-sig"])
def test_event_description_is_decoded_in_each_encoding(tmp_path, encoding):
    rows = build_export_rows(SINGLE_CHANNEL_LEGEND, np.eye(3, 2), {1: ["A1", "Tür"]})
    path = write_text_export(tmp_path / "a.txt", rows, encoding=encoding)
    assert read_export_content(path).marker_texts == ["Tür"]


def test_legend_with_en_dashes_matches_template(tmp_path):
    path = write_text_export(tmp_path / "a.txt", build_template_rows(SSC_NAME, SSC_PAIRS, SSC_DISTANCES_MM))
    path.write_text(path.read_text("cp1252").replace(" - Tx", " \N{EN DASH} Tx"), "cp1252")
    assert get_short_names(open_replay_source(path)) == ["S2_D1", "S7_D5"]


def test_export_with_too_low_rate_raises_rate_error(tmp_path):
    path = write_text_export(tmp_path / "a.txt", build_template_rows(SSC_NAME, SSC_PAIRS, SSC_DISTANCES_MM))
    path.write_bytes(path.read_bytes().replace(b"rate\t10.0", b"rate\t1.0"))
    with pytest.raises(StreamError, match="runs at 1 Hz"):
        open_replay_source(path)


def test_overlong_line_is_rejected(tmp_path):
    path = write_text_export(tmp_path / "a.txt", build_export_rows(SINGLE_CHANNEL_LEGEND, np.eye(3, 2), {}))
    path.write_bytes(path.read_bytes() + b"1\t" * 3_000_000)
    with pytest.raises(RecordingError, match="characters in a line"):
        read_recording(path)


def test_real_brite_export_has_two_short_channels_and_no_trial(data_directory, tmp_path, config):
    replay(data_directory / "formats" / "oxysoft-brite.txt", tmp_path / "out", config)
    info = read_session_json(tmp_path / "out")
    assert [info[key] for key in ("samples", "channels", "markers", "trials")] == [6000, 18, 0, 0]
    distances_mm = {
        (channel["source"], channel["detector"]): channel["distance_mm"] for channel in info["montage"]["channels"]
    }
    other_distances_mm = {pair: distance_mm for pair, distance_mm in distances_mm.items() if distance_mm != 30}
    assert other_distances_mm == {(2, 1): 10, (7, 5): 10}


def test_real_brite_export_gives_one_outcome_per_added_event_over_lsl(data_directory, tmp_path, config):
    lines = (data_directory / "formats" / "oxysoft-brite.txt").read_bytes().splitlines(keepends=True)
    for onset_s, name in zip((40, 65, 90), (b"A1", b"B1", b"A2"), strict=True):
        line_index = 50 * onset_s - 6000  # the last 6,000 lines are the samples, at 50 Hz
        lines[line_index] = lines[line_index].replace(b"NULL", name)
    (tmp_path / "a.txt").write_bytes(b"".join(lines))
    replay(tmp_path / "a.txt", tmp_path / "out", config, ["A"], ["B"], speed=20, lsl=True)
    outcomes = [event for event in read_journal(tmp_path / "out" / "events.jsonl") if isinstance(event, Valence)]
    assert [outcome.trial for outcome in outcomes] == [1, 2, 3]


def test_default_template_export_has_default_montage(tmp_path):
    pairs = [(channel.source, channel.detector) for channel in synthetic_signals.MONTAGE.channels]
    source = open_export(tmp_path, build_template_rows("Brite 2 x 12 channel", pairs, (30, 30)))
    assert source.montage == synthetic_signals.MONTAGE
