"""Reading SNIRF as other programs write it. Each synthetic file follows the specification or a known deviation."""

import numpy as np
import pytest

from affectloop.acquisition.channels.column_mapping import map_columns
from affectloop.acquisition.formats.registry import read_recording
from affectloop.acquisition.processing.pipeline import build_density_stages
from affectloop.acquisition.records import FIRST_TIMESTAMP, Samples
from affectloop.acquisition.stages.beer_lambert import BeerLambert, compute_absorption
from affectloop.acquisition.stages.chunk import Chunk
from affectloop.console.loaders.replay_source import open_replay_source
from affectloop.core.errors import RecordingError
from affectloop.core.montage import MontageLayout
from tests.support import synthetic_signals
from tests.support.snirf_files import (
    DETECTORS,
    INTENSITY,
    POSITIONS_MM,
    SOURCES,
    TIMES_S,
    WAVELENGTH_NUMBERS,
    build_data_block,
    build_haemoglobin_block,
    build_stimulus_edits,
    write_edited_snirf,
)


def compute_file_features(path):
    source = open_replay_source(path)
    return synthetic_signals.collect_features(source.recording.records, montage=source.montage)


@pytest.fixture(scope="module")
def expected_features():
    return synthetic_signals.collect_features(synthetic_signals.make_records())


THREE_WAVELENGTH_FIELDS = {
    "sourceIndex": np.tile(SOURCES[:24], 3),
    "detectorIndex": np.tile(DETECTORS[:24], 3),
    "dataType": [1] * 72,
}
WRITER_VARIANTS = {
    "measurement lists as arrays": {},
    "milliseconds, and onsets in seconds": {"metaDataTags/TimeUnit": "ms", "data1/time": [[0], [100]]},
    "clock time": {"data1/time": TIMES_S + 5000, **build_stimulus_edits(lambda rows: rows + np.array([5000, 0, 0]))},
    "clock time, and onsets from the start": {"data1/time": TIMES_S + 5000},
    "transposed": {
        "data1/dataTimeSeries": INTENSITY.T,
        **build_stimulus_edits(np.transpose),
        **{f"probe/{optode}Pos3D": rows.T for optode, rows in POSITIONS_MM.items()},
    },
    "flat positions in metres": {
        "metaDataTags/LengthUnit": [b"M"],
        **{f"probe/{optode}Pos3D": rows * 0 for optode, rows in POSITIONS_MM.items()},
        **{f"probe/{optode}Pos2D": rows[:, :2] / 1000 for optode, rows in POSITIONS_MM.items()},
    },
    "counted from 0": build_data_block(
        sourceIndex=SOURCES - 1, detectorIndex=DETECTORS - 1, wavelengthIndex=WAVELENGTH_NUMBERS - 1
    ),
    "three wavelengths": {
        "probe/wavelengths": [760, 850, 805],
        **build_data_block(
            1,
            np.hstack([INTENSITY, INTENSITY[::-1, :24]]),
            wavelengthIndex=np.repeat([1, 2, 3], 24),
            **THREE_WAVELENGTH_FIELDS,
        ),
    },
    "actual wavelengths": {
        "probe/wavelengths": [730, 880],
        **build_data_block(wavelengthActual=670.0 + 90 * WAVELENGTH_NUMBERS),
    },
    "offset": {**build_data_block(1, INTENSITY - INTENSITY[0]), "data1/dataOffset": INTENSITY[0]},
    "density left at type 1": build_data_block(1, synthetic_signals.make_density(TIMES_S), dataTypeLabel=[b"dOD"] * 48),
    "haemoglobin without a unit": build_haemoglobin_block(),
    "molar without a unit": build_haemoglobin_block(1e-6, dataUnit=[b"unknown"] * 48),
    "millimolar": build_haemoglobin_block(1e-3, dataUnit=[b"mmol/L"] * 48),
    "haemoglobin and intensity": build_haemoglobin_block(7) | build_data_block(2),
    "a block for each wavelength": build_data_block(1, column_slice=slice(24))
    | build_data_block(2, column_slice=slice(24, 48)),
    "one block after another": build_data_block(1, INTENSITY[:500], TIMES_S[:500])
    | build_data_block(2, INTENSITY[500:], TIMES_S[500:]),
}


@pytest.mark.parametrize("variant", WRITER_VARIANTS)
def test_writer_variant_gives_reference_features(tmp_path, expected_features, variant):
    path = write_edited_snirf(tmp_path / "a.snirf", WRITER_VARIANTS[variant], root="nirs1")
    np.testing.assert_allclose(compute_file_features(path), expected_features, atol=1e-5)


@pytest.mark.parametrize(
    ("edits", "expected_message"),
    [
        (build_data_block(dataType=[101, 102] * 24), r"frequency-domain data \(SNIRF type 101\)"),
        (build_data_block(dataType=[201] * 48), "gated time-domain"),
        (build_data_block(dataType=[301] * 48), "time-domain moment"),
        (build_data_block(dataType=[401] * 48), "diffuse correlation"),
        (build_data_block(dataType=[99999] * 48, dataTypeLabel=[b"HRF HbO"] * 48), 'processed "HRF HbO"'),
        ({"probe/wavelengths": [690, 780]}, r"each side of 800 nm.*found: 690, 780"),
        ({"probe/wavelengths": [760]}, "the probe lists 1"),
        ({"probe/useLocalIndex": 1}, "within each module"),
        ({"data1/time": TIMES_S[:-1]}, "1099 times"),
        ({"data1/time": [0, 0]}, "increasing timestamps"),
        ({"metaDataTags/TimeUnit": "frames"}, '"frames"'),
        (build_data_block(2, INTENSITY[::2], TIMES_S[::2]), "2 data blocks"),
    ],
)
def test_unusable_file_raises_error_with_cause(tmp_path, edits, expected_message):
    with pytest.raises(RecordingError, match=expected_message):
        read_recording(write_edited_snirf(tmp_path / "a.snirf", edits))


def test_channel_with_one_wavelength_is_excluded_with_note(tmp_path):
    source = open_replay_source(write_edited_snirf(tmp_path / "a.snirf", build_data_block(column_slice=slice(47))))
    assert source.montage.channel_names == synthetic_signals.MONTAGE.channel_names[:-1]
    assert "S10_D8" in source.recording.notes[0]


def test_dense_layout_keeps_only_pairs_at_plausible_distance():
    detectors = {number: (distance_mm, 0.0, 0.0) for number, distance_mm in enumerate((10, 30, 55, 120, 150, 180), 1)}
    pairs = [(1, detector) for detector in detectors]
    montage = MontageLayout("dense", pairs, {1: (0.0, 0.0, 0.0)}, detectors).build_montage()
    assert [channel.distance_mm for channel in montage.channels] == [10, 30, 55]


def test_density_of_one_micromolar_step_converts_to_one_micromolar(tmp_path):
    """TDDR and the band-pass filter remove steps, so only the first density stage is run."""
    step_um = (TIMES_S >= 50)[:, None]
    drift_um = np.outer(TIMES_S, np.full(24, 1e-7))
    hbo_um = step_um + drift_um
    file_density = synthetic_signals.convert_to_density(hbo_um, np.zeros_like(hbo_um))
    path = write_edited_snirf(tmp_path / "a.snirf", build_data_block(1, file_density, dataTypeLabel=[b"dOD"] * 48))

    source = open_replay_source(path)
    column_map = map_columns(source.recording.signal_stream, source.montage, source.settings.source)
    sample_records = [record for record in source.recording.records if isinstance(record, Samples)]
    values = np.vstack([record.values for record in sample_records if record.stream_id == 1])
    first_stage, *_ = build_density_stages(source.settings.signal, source.montage, column_map.optics)
    density = first_stage.process(Chunk(TIMES_S, values[:, column_map.indices].copy()))

    distances_mm = np.array([channel.distance_mm for channel in source.montage.channels])
    absorption = compute_absorption(np.array(column_map.optics.wavelengths_nm), distances_mm, 6.0)
    haemoglobin_um = BeerLambert(np.linalg.inv(absorption)).convert_values(density.values)
    np.testing.assert_allclose(haemoglobin_um[-1], [1] * 24 + [0] * 24, atol=1e-3)


@pytest.mark.parametrize(
    ("table", "expected_events", "expected_note"),
    [
        ("\ufeffRun 1\n\nOnset;Trial Type\r\n40,5;HAPV\r\n;\r\n50;n/a\r\n", [(40.5, "HAPV")], None),
        ("onset\tvalue\n40.5\t7\nn/a\t8\n", [(40.5, "7")], "without an onset"),
        ("onset\tduration\n40.5\t7\n", synthetic_signals.ONSETS, "own events are used"),
        ("onset\ttrial_type\n", [], "names no event"),
    ],
)
def test_bids_events_table_replaces_file_events(tmp_path, table, expected_events, expected_note):
    (tmp_path / "sub-1_events.tsv").write_bytes(table.encode())
    recording = read_recording(write_edited_snirf(tmp_path / "sub-1_nirs.snirf", {}))
    markers = [record for record in recording.records if isinstance(record, Samples) and record.stream_id == 2]
    events = [(record.timestamps[0] - FIRST_TIMESTAMP, record.values[0, 0].decode()) for record in markers]
    assert events == expected_events
    if expected_note is None:
        assert recording.notes == []
    else:
        (note,) = recording.notes
        assert expected_note in note
