"""Reading OxySoft's text and Excel exports, intact and damaged."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from affectloop.acquisition.formats.registry import read_recording
from affectloop.acquisition.stages.optical_density import OXYSOFT_PLACEHOLDER
from affectloop.console.loaders.cohort import CohortReadOptions, read_cohort
from affectloop.console.loaders.replay_source import open_replay_source
from affectloop.console.replay import replay
from affectloop.core.errors import MontageError, RecordingError
from tests.support import synthetic_signals
from tests.support.oxysoft_exports import (
    SINGLE_CHANNEL_LEGEND,
    build_export_rows,
    read_export_content,
    write_export,
    write_text_export,
)
from tests.support.session_results import read_session_json
from tests.support.workbooks import write_workbook

TIMES_S = synthetic_signals.make_timestamps()
PAIRS = [(channel.source, channel.detector) for channel in synthetic_signals.MONTAGE.channels]
HAEMOGLOBIN_LEGEND = [
    [f"Rx{detector} - Tx{source} {kind} (P01)"] for kind in ("O2Hb", "HHb") for source, detector in PAIRS
]


def build_haemoglobin_rows(scale=1):
    values = scale * np.hstack(synthetic_signals.make_haemoglobin(TIMES_S))
    return build_export_rows(HAEMOGLOBIN_LEGEND, values)


def build_density_rows(**options):
    """Return an export with optode numbers in separate legend cells, and three columns without a signal."""
    legend = [[1, detector, 2 * source - wavelength_index] for wavelength_index in (0, 1) for source, detector in PAIRS]
    legend += [[1, 8, 1], [1, 8, 2], ["(ADC 1)"]]
    density = synthetic_signals.make_density(TIMES_S) / np.log(10)
    placeholders = np.full((len(TIMES_S), 3), OXYSOFT_PLACEHOLDER)
    values = np.hstack([density, placeholders])
    return build_export_rows(legend, values, headings=("Device", "Rx", "Light source"), **options)


def build_labelled_density_rows():
    legend = [
        [f"[24052] Rx{detector} - L{2 * source - wavelength_index} [{760 + 90 * wavelength_index}nm]"]
        for wavelength_index in (0, 1)
        for source, detector in PAIRS
    ]
    return build_export_rows(legend, synthetic_signals.make_density(TIMES_S) / np.log(10))


@pytest.mark.parametrize(
    ("build_rows", "name", "options"),
    [
        (build_haemoglobin_rows, "a.txt", {}),
        (build_haemoglobin_rows, "a.xlsx", {}),
        (build_density_rows, "a.txt", {"decimal_mark": ","}),
        (build_labelled_density_rows, "A.CSV", {"separator": ";", "decimal_mark": ",", "encoding": "utf-8-sig"}),
    ],
)
def test_export_gives_reference_features_and_brite_montage(tmp_path, build_rows, name, options):
    path = write_export(tmp_path / name, build_rows(), **options)
    source = open_replay_source(path, None, ["A"], ["B"])
    assert source.montage == synthetic_signals.MONTAGE
    actual = synthetic_signals.collect_features(source.recording.records, trials={"positive": ["A"], "negative": ["B"]})
    expected = synthetic_signals.collect_features(synthetic_signals.make_records())
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_real_export_replays_at_its_export_rate(data_directory, tmp_path, config):
    path = data_directory / "formats" / "oxysoft-export.xlsx"
    replay(path, tmp_path / "out", config, ["S"], ["E7", "E9"])
    info = read_session_json(tmp_path / "out")
    assert [info[key] for key in ("samples", "channels", "markers", "trials")] == [20920, 1, 5, 4]
    assert info["rate_hz"] == pytest.approx(10)
    assert info["montage"]["channels"][0]["distance_mm"] == 40
    assert "192.5,,positive" in (tmp_path / "out" / "trials.csv").read_text("utf-8")


def test_directory_of_exports_is_read_as_cohort(tmp_path):
    write_text_export(tmp_path / "one.txt", build_haemoglobin_rows())
    write_workbook(tmp_path / "two.xlsx", build_haemoglobin_rows(scale=2))
    (tmp_path / "notes.txt").write_text("Legend has it\n")
    participants = read_cohort([tmp_path], CohortReadOptions(positive=["A"], negative=["B"])).live_participants
    assert [participant.condition_indices.tolist() for participant in participants] == [[5, 4, 5]] * 2


def test_event_matches_label_by_description_name_or_key(tmp_path):
    events = {0: ["L1", "LSL 111"], 1: ["A1 B1 "], 2: ["0"], 3: ["C1", "HAPV"], 4: ["L: LSL 7"]}
    path = write_text_export(tmp_path / "a.txt", build_export_rows(SINGLE_CHANNEL_LEGEND, np.eye(5, 2), events))
    assert read_export_content(path).marker_texts == ["111", "A1", "B1", "HAPV", "L: LSL 7"]
    source = open_replay_source(path, None, ["a", "111"], ["C1"])
    assert source.recording.collect_marker_texts() == {"111", "A", "B1", "C1", "L: LSL 7"}


def test_channels_without_unique_optode_numbers_are_renumbered(tmp_path):
    legend = [[f"{name} {kind}"] for name in ("[1] Rx1-Tx2", "[2] Rx1-Tx2", "Calf") for kind in ("O2Hb", "HHb", "tHb")]
    rows = build_export_rows(legend, np.eye(9), {}, distances_mm=(35, 10, 40))
    source = open_replay_source(write_text_export(tmp_path / "a.txt", rows))
    channels = [(channel.name, channel.distance_mm) for channel in source.montage.channels]
    assert channels == [("S2_D1", 35), ("S3_D3", 10), ("S4_D4", 40)]
    assert '"Calf" is S4_D4' in " ".join(source.recording.notes)


def test_three_wavelength_device_has_three_light_sources_per_transmitter(tmp_path):
    legend = [[2, light_source] for light_source in (4, 5, 6)]
    rows = build_export_rows(legend, np.eye(3), {}, ("Rx", "Tx"), wavelengths_nm=(861, 761, 805, 858, 764, 806))
    source = open_replay_source(write_text_export(tmp_path / "a.txt", rows))
    labels = [column.label for column in source.recording.signal_stream.columns]
    assert labels == ["S2_D2 858", "S2_D2 764", "S2_D2 806"]


def test_density_with_ambiguous_distances_requires_distance_setting(tmp_path):
    path = write_text_export(tmp_path / "a.txt", build_density_rows(distances_mm=(35, 10)))
    with pytest.raises(MontageError, match=r"montage\.distance_mm"):
        open_replay_source(path)


def test_decimated_sample_numbers_use_data_file_rate(tmp_path):
    rows = build_export_rows(SINGLE_CHANNEL_LEGEND, np.eye(3, 2), {})
    for row in rows[-3:]:
        row[0] = 100 + 5 * row[0]
    path = write_text_export(tmp_path / "a.txt", rows)
    np.testing.assert_allclose(read_export_content(path).times_s, [0, 0.1, 0.2])


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_message"),
    [
        ("sample rate", "speed", "Export sample rate"),
        ("rate\t10.0", "rate\tten", "Export sample rate"),
        ("Legend", "Notes", "not an OxySoft export"),
        ("1\t2\t3\t4\r\n", "", "row of column numbers"),
        ("VL HHb", "VL tHb", "both HbO and HbR"),
        ("VL ", "TSI", "its legend has"),
        ("0.75", "#DIV/0!", r'line 39, column 3: "#DIV/0!" is not a number'),
        ("\t0.75\t", "", "line 39 has fewer columns"),
        ("2\t0.5", "0\t0.5", "do not increase"),
    ],
)
def test_malformed_export_raises_error_with_cause(tmp_path, old_text, new_text, expected_message):
    rows = build_export_rows(SINGLE_CHANNEL_LEGEND, [[0, 0], [0.25, 0.75], [0.5, 1]], {})
    path = write_text_export(tmp_path / "a.txt", rows)
    path.write_bytes(path.read_bytes().replace(old_text.encode(), new_text.encode()))
    with pytest.raises(RecordingError, match=expected_message):
        read_recording(path)


def test_sheet_with_maximum_dimensions_is_rejected(tmp_path):
    last_cell_xml = '<row r="1048576"><c r="XFD1048576"><v>1</v></c></row>'
    path = write_workbook(tmp_path / "a.xlsx", [[1]], extra_xml=last_cell_xml)
    with pytest.raises(RecordingError, match="limit exceeded"):
        read_recording(path)


@settings(max_examples=80, deadline=None, database=None)
@given(
    values=st.lists(st.tuples(st.floats(), st.floats()), min_size=2, max_size=5),
    remarks=st.lists(st.text('aµ1 :\t"', max_size=6).map(lambda text: [f"Remark {text}"]), max_size=60),
    separator=st.sampled_from("\t;,"),
    decimal_mark=st.sampled_from(".,"),
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["cp1252", "utf-8-sig", "utf-16"]),
)
def test_signal_is_independent_of_remarks_and_text_format(
    tmp_path_factory, values, remarks, separator, decimal_mark, line_ending, encoding
):
    rows = remarks + build_export_rows(SINGLE_CHANNEL_LEGEND, values, {1: ["A1"]})
    path = tmp_path_factory.getbasetemp() / "a.txt"
    write_text_export(path, rows, separator, decimal_mark, line_ending, encoding)
    content = read_export_content(path)
    np.testing.assert_allclose(content.times_s, np.arange(len(values)) / 10)
    np.testing.assert_array_equal(content.values, values)
    assert content.marker_texts == ["A1"]


def test_export_truncated_at_any_byte_gives_complete_rows_or_error(tmp_path):
    values = np.arange(8).reshape(4, 2) + 0.125
    rows = build_export_rows(SINGLE_CHANNEL_LEGEND, values, {}, wavelengths_nm=())
    path = write_text_export(tmp_path / "a.txt", rows)
    full_content = path.read_bytes()
    third_row_offset = full_content.index(b"2\t4.125")
    for length in range(len(full_content)):
        path.write_bytes(full_content[:length])
        try:
            actual = read_export_content(path).values
        except RecordingError:
            assert length < third_row_offset
        else:
            np.testing.assert_array_equal(actual, values[: len(actual)])
            assert len(actual) >= 2 + full_content[third_row_offset:length].count(b"\n")
