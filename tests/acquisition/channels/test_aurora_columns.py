"""Streams whose labels name only the optodes, as those of NIRx Aurora do."""

import numpy as np
import pytest

from affectloop.acquisition.channels.column_mapping import describe_assumptions, map_columns
from affectloop.acquisition.records import Column, StreamHeader
from affectloop.console.replay import replay
from affectloop.core.config.settings import SourceSettings
from affectloop.core.errors import MontageError
from affectloop.core.session.directory import read_session_info
from tests.support.recordings import open_recorder
from tests.support.session_results import read_session_features
from tests.support.stream_columns import ONE_CHANNEL_MONTAGE, build_xml, map_labels
from tests.support.synthetic_signals import MONTAGE, collect_features, make_density, make_records, make_timestamps

RAW_AND_HAEMOGLOBIN = [
    Column("frame", "nirs_frame"),
    Column("2-1:0", "nirs_raw", "V", "760.0"),
    Column("2-1:1", "nirs_raw", "V", "850.0"),
    Column("2-1:2", "nirs_hbr", "umol/L"),
    Column("2-1:3", "nirs_hbo", "umol/L"),
]


@pytest.mark.parametrize("lsl", [False, True])
def test_wavelength_elements_give_24_channels(tmp_path, config, lsl):
    columns = [Column("frame", "NIRS", "V")]
    for wavelength_index, wavelength_nm in enumerate(("760", "850")):
        for number, channel in enumerate(MONTAGE.channels, 1):
            label = f"{channel.source}-{channel.detector}:{number}-{wavelength_index}"
            columns.append(Column(label, "NIRS", "V", wavelength_nm))
    intensity = np.exp(-make_density(make_timestamps()))
    frame_numbers = np.arange(len(intensity))
    with open_recorder(tmp_path / "a.xdf") as recorder:
        for record in make_records(values=np.column_stack([frame_numbers, intensity]), columns=columns):
            if isinstance(record, StreamHeader):
                record = StreamHeader.from_xml(record.id, record.role, build_xml(record))
            recorder.write(record)

    replay(tmp_path / "a.xdf", tmp_path / "out", config, lsl=lsl)
    actual = list(read_session_features(tmp_path / "out").values())
    np.testing.assert_allclose(actual, collect_features(make_records()), atol=1e-5)
    notes = read_session_info(tmp_path / "out").notes
    assert any('light intensity, since its unit is "V"' in note for note in notes)


def test_raw_columns_are_preferred_unless_haemoglobin_is_set():
    column_map = map_labels(RAW_AND_HAEMOGLOBIN)
    assert column_map.indices == [1, 2]
    assert column_map.optics.quantity == "intensity"
    assert column_map.optics.wavelengths_nm == ((760, 850),)
    assert map_labels(RAW_AND_HAEMOGLOBIN, quantity="haemoglobin").indices == [4, 3]


@pytest.mark.parametrize("label", ["S2-D1", "S2_D1", "Rx1 - Tx2"])
def test_wavelength_element_completes_other_labels(label):
    columns = [Column(label, "intensity", "", "850 nm"), Column(label, "intensity", "", "760")]
    assert map_labels(columns).indices == [1, 0]


def test_label_without_wavelength_element_raises_error():
    with pytest.raises(MontageError, match=r"<wavelength> element.*source\.columns"):
        map_labels([Column("2-1:1-0", "nirs_raw"), Column("2-1:1-1", "nirs_raw")])


@pytest.mark.parametrize(
    ("columns", "settings", "expected"),
    [
        (RAW_AND_HAEMOGLOBIN, {}, []),
        (RAW_AND_HAEMOGLOBIN[3:], {}, []),
        (RAW_AND_HAEMOGLOBIN, {"quantity": "optical_density"}, ["base-10 optical density, by source.quantity"]),
        ([Column("Rx1 - L3 [757nm]"), Column("Rx1 - L4 [843nm]")], {}, ["base-10 optical density, since its labels"]),
        ([Column("S2_D1 hbo"), Column("S2_D1 hbr")], {}, ["in µM, as it states no unit"]),
    ],
)
def test_assumed_quantity_or_unit_is_noted(columns, settings, expected):
    stream = StreamHeader(1, "signal", "Lab", tuple(columns), "NIRS", "float32", 10.0)
    source = SourceSettings(**settings)
    notes = describe_assumptions(stream, map_columns(stream, ONE_CHANNEL_MONTAGE, source), source)
    assert len(notes) == len(expected)
    assert all(text in note for text, note in zip(expected, notes, strict=True))
