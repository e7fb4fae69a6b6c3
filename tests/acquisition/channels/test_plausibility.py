"""Detection of a mislabelled quantity, wavelength order or unit."""

from dataclasses import replace

import numpy as np
import pytest

from affectloop.acquisition.channels.plausibility import find_signal_error
from affectloop.acquisition.formats.registry import read_recording
from affectloop.acquisition.records import Column, Samples
from affectloop.acquisition.simulator.oxysoft_stream import generate_oxysoft_records
from affectloop.acquisition.simulator.study import SimulatedStudy
from affectloop.console.replay import replay
from affectloop.core.config.settings import SourceSettings
from affectloop.core.errors import RecordingError
from affectloop.core.session.directory import read_session_info
from tests.support.session_results import assert_same_features, read_session_features
from tests.support.snirf_files import (
    INTENSITY,
    TIMES_S,
    WAVELENGTH_NUMBERS,
    build_data_block,
    build_haemoglobin_block,
    write_edited_snirf,
)
from tests.support.synthetic_signals import (
    MONTAGE,
    collect_features,
    convert_to_density,
    make_density,
    make_haemoglobin,
    make_records,
)

SWAPPED_WAVELENGTH_EDITS = {"probe/wavelengths": [850, 760]}
DENSITY_TYPE_FIELDS = {"dataType": [99999] * 48, "dataTypeLabel": [b"dOD"] * 48}
# The second harmonic gives the pulse its fast systolic rise.
HARMONIC = np.outer(0.09 * np.sin(2 * np.pi * 2.2 * TIMES_S), np.ones(24))
DENSITY = make_density(TIMES_S) + convert_to_density(HARMONIC, 0 * HARMONIC)


def stack_signal(records):
    return np.vstack([record.values for record in records if isinstance(record, Samples) and record.stream_id == 1])


def set_column_type(stream, column_type):
    return replace(stream, columns=tuple(column._replace(type=column_type) for column in stream.columns))


def test_swapped_wavelengths_raise_error_unless_setting_is_explicit(tmp_path):
    path = write_edited_snirf(tmp_path / "a.snirf", SWAPPED_WAVELENGTH_EDITS)
    with pytest.raises(RecordingError, match=r"swapped wavelengths.*source\.swap_wavelengths = true.*= false"):
        read_recording(path)
    expected = collect_features(make_records())
    exchanged = read_recording(path, SourceSettings(swap_wavelengths=True))
    actual = collect_features(exchanged.records, source={"swap_wavelengths": True})
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    kept = read_recording(path, SourceSettings(swap_wavelengths=False))
    assert "swapped wavelengths" in kept.notes[0]
    assert np.corrcoef(collect_features(kept.records).ravel(), expected.ravel())[0, 1] < -0.99


@pytest.mark.parametrize("lsl", [False, True])
def test_swap_setting_applies_in_replay(tmp_path, config, lsl):
    clean_path = write_edited_snirf(tmp_path / "clean.snirf", {})
    replay(clean_path, tmp_path / "clean", config)
    config.write_text(config.read_text() + "swap_wavelengths = true\n")
    swapped_path = write_edited_snirf(tmp_path / "swapped.snirf", SWAPPED_WAVELENGTH_EDITS)
    replay(swapped_path, tmp_path / "swapped", config, lsl=lsl)
    assert_same_features(read_session_features(tmp_path / "swapped"), read_session_features(tmp_path / "clean"))
    assert any("exchanged" in note for note in read_session_info(tmp_path / "swapped").notes)


def test_swap_in_one_channel_raises_error_that_names_it(tmp_path):
    wavelength_numbers = WAVELENGTH_NUMBERS.copy()
    wavelength_numbers[[0, 24]] = [2, 1]
    path = write_edited_snirf(tmp_path / "a.snirf", build_data_block(wavelengthIndex=wavelength_numbers))
    with pytest.raises(RecordingError, match=r"1 of its channels \(S1_D1\).*source\.columns"):
        read_recording(path)


def test_swapped_hbo_and_hbr_raise_error(tmp_path):
    hbo, hbr = make_haemoglobin(TIMES_S)
    edits = build_haemoglobin_block() | {"data1/dataTimeSeries": np.hstack([hbr, hbo])}
    with pytest.raises(RecordingError, match=r"larger pulse in HbR.*source\.swap_wavelengths"):
        read_recording(write_edited_snirf(tmp_path / "a.snirf", edits))


@pytest.mark.parametrize(
    ("edits", "evidence", "quantity"),
    [
        (build_data_block(1, DENSITY), "rise sharply", "optical_density_ln"),
        (build_data_block(1, DENSITY - 1), "negative values", "optical_density_ln"),
        (
            build_data_block(1, np.vstack([DENSITY[:-2] / np.log(10), np.full((2, 48), 4.81625)])),
            "placeholder",
            "optical_density",
        ),
        (build_data_block(1, np.exp(-DENSITY), **DENSITY_TYPE_FIELDS), "fall sharply", "intensity"),
        (build_data_block(1, 1e5 * np.exp(-DENSITY), **DENSITY_TYPE_FIELDS), r"about 3.\d+e\+04", "intensity"),
    ],
)
def test_mislabelled_quantity_raises_error_unless_quantity_is_set(tmp_path, edits, evidence, quantity):
    path = write_edited_snirf(tmp_path / "a.snirf", edits)
    with pytest.raises(RecordingError, match=rf'{evidence}.*source\.quantity.*"{quantity}"'):
        read_recording(path)
    recording = read_recording(path, SourceSettings(quantity=quantity))
    actual = collect_features(recording.records, source={"quantity": quantity})
    np.testing.assert_allclose(actual, collect_features(make_records(values=DENSITY)), atol=1e-5)


def test_intensity_in_density_range_is_noted_unless_pulse_shape_confirms_it(tmp_path):
    symmetric_pulse_path = write_edited_snirf(tmp_path / "a.snirf", build_data_block(1, make_density(TIMES_S)))
    assert "If it is optical density, set source.quantity" in read_recording(symmetric_pulse_path).notes[0]
    skewed_pulse_path = write_edited_snirf(tmp_path / "b.snirf", build_data_block(1, np.exp(1 - DENSITY)))
    assert read_recording(skewed_pulse_path).notes == []


@pytest.mark.parametrize("kind", ["noise", "shared noise", "flat", "nan", "dark channels", "short"])
def test_inconclusive_signal_gives_no_error(kind):
    noise = np.random.default_rng(0).normal(0, 0.01, INTENSITY.shape)
    values_by_kind = {
        "noise": 0.1 + noise * np.repeat([2, 1], 24),
        "shared noise": 0.1 + noise[:, :1] * np.repeat([2, 1], 24),
        "flat": np.zeros_like(INTENSITY),
        "nan": np.full_like(INTENSITY, np.nan),
        "dark channels": np.where(np.arange(48) % 24 < 3, INTENSITY, noise),
        "short": INTENSITY[:50, ::-1],
    }
    stream = set_column_type(make_records()[0], "intensity")
    assert find_signal_error(stream, values_by_kind[kind], 10.0, SourceSettings()) is None


def test_swap_is_detected_in_one_window_of_stream():
    records = list(generate_oxysoft_records(SimulatedStudy(2, seed=1)))
    stream = records[0]
    values = stack_signal(records)[500:1100]
    assert find_signal_error(stream, values, stream.rate_hz, SourceSettings()) is None
    columns = list(stream.columns)
    columns[0:160:2] = stream.columns[1:160:2]
    columns[1:160:2] = stream.columns[0:160:2]
    swapped = replace(stream, columns=tuple(columns))
    assert "swapped wavelengths" in find_signal_error(swapped, values, stream.rate_hz, SourceSettings())


def test_molar_haemoglobin_without_unit_gives_error_that_names_setting():
    columns = [Column(f"{name} {kind}") for kind in ("hbo", "hbr") for name in MONTAGE.channel_names]
    values = np.hstack(make_haemoglobin(TIMES_S)) * 1e-6
    stream = make_records(values=values, columns=columns)[0]
    assert "source.haemoglobin_unit" in find_signal_error(stream, values, 10.0, SourceSettings())


@pytest.mark.parametrize("name", ["fnirs/artinis-1.snirf", "fnirs/tapping-1a.snirf", "formats/nirx-nirsport2.snirf"])
def test_real_recording_gives_error_only_when_mislabelled(data_directory, name):
    recording = read_recording(data_directory / name)
    stream = recording.signal_stream
    values = stack_signal(recording.records)
    assert recording.notes == []

    def invert_wavelength_label(column):
        optodes, wavelength_nm = column.label.split()
        return column._replace(label=f"{optodes} {850 if float(wavelength_nm) < 800 else 760}")

    swapped = replace(stream, columns=tuple(map(invert_wavelength_label, stream.columns)))
    density = np.log10(values.max() / values) + 0.5
    assert "swapped wavelengths" in find_signal_error(swapped, values, stream.rate_hz, SourceSettings())
    assert "as in optical density" in find_signal_error(stream, density, stream.rate_hz, SourceSettings())
    density_stream = set_column_type(stream, "fnirs_od")
    assert "as in light" in find_signal_error(density_stream, values, stream.rate_hz, SourceSettings())
