"""Mapping a stream's columns to a montage's channels."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from affectloop.acquisition.records import Column
from affectloop.core.errors import MontageError, StreamError
from affectloop.core.montage import MontageLayout
from tests.support.stream_columns import map_labels
from tests.support.synthetic_signals import (
    MONTAGE,
    collect_features,
    make_density,
    make_haemoglobin,
    make_records,
    make_timestamps,
)


def test_leds_are_matched_by_wavelength_in_any_order():
    labels = ["HEADING", "[24052] Rx1 - L2 [757nm]", "[24052] Rx1 - L3 [843nm]", "[24052] Rx1 - L4 [761nm]"]
    column_map = map_labels(labels)
    assert column_map.indices == [3, 2]
    assert column_map.optics.quantity == "optical_density"
    assert column_map.optics.wavelengths_nm == ((761, 843),)


def test_missing_column_is_named_in_error():
    labels = []
    for channel in MONTAGE.channels:
        labels.append(f"Rx{channel.detector} - L{2 * channel.source} [760nm]")
        labels.append(f"Rx{channel.detector} - L{2 * channel.source - 1} [850nm]")
    labels.remove("Rx3 - L9 [850nm]")
    with pytest.raises(MontageError, match=r'"Lab" on LAB-PC has no column for Rx3 - Tx5 near 850 nm \(47 of the 48'):
        map_labels(labels, MONTAGE)


def test_unlabelled_stream_requires_columns_setting():
    with pytest.raises(MontageError, match=r"no labels.*source\.columns"):
        map_labels(["", "", ""])
    assert map_labels(["", "", ""], columns={"S2_D1 850": 1, "S2_D1 760": 3}, quantity="intensity").indices == [2, 0]


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        (["S2_D1 760", "S2_D1 850"], {}, r"source\.quantity"),
        (["", ""], {"columns": {"S2_D1 760": 1, "S2_D1 850": 3}}, "column 3 .* is past the last"),
        (["", ""], {"columns": {"S2_D1 760": 1, "S2_D1 850": 1}}, "assigned twice"),
        (["", ""], {"columns": {"left": 1}}, '"left" is not a channel'),
        (["[1] Rx1 - L3 [757nm]", "[1] Rx1 - L4 [843nm]", "[2] Rx1 - L3 [759nm]"], {}, "twice, in columns"),
    ],
)
def test_ambiguous_or_invalid_columns_raise_error(labels, settings, message):
    with pytest.raises(MontageError, match=message):
        map_labels(labels, **settings)


def test_rate_too_low_for_cardiac_pulse_raises_error():
    with pytest.raises(StreamError, match="runs at 1 Hz"):
        map_labels(["Rx1 - Tx2 O2Hb", "Rx1 - Tx2 HHb"], rate_hz=1.0)


@pytest.mark.parametrize(
    ("unit", "micromolar"),
    [("µM", 1), ("umol/L", 1), ("mM", 1e3), ("mmol/l", 1e3), ("mol/dm^3", 1e6), ("nM", 1e-3), ("", 1)],
)
def test_haemoglobin_unit_is_converted_to_micromolar(unit, micromolar):
    columns = [Column(f"S2_D1 {chromophore}", chromophore, unit) for chromophore in ("hbo", "hbr")]
    assert map_labels(columns).optics.micromolar_per_unit == micromolar


def test_haemoglobin_unit_with_path_length_raises_error():
    columns = [Column(f"S2_D1 {chromophore}", chromophore, "mM*mm") for chromophore in ("hbo", "hbr")]
    with pytest.raises(StreamError, match="unknown path length"):
        map_labels(columns)


LABEL_TEMPLATES = ["[24052] Rx{d} - L{led} [{nm}nm]", "rx{d}-tx{s} {nm} nm", "S{s}_D{d} {nm}", " s{s}-d{d}_{nm}.0 "]


@settings(max_examples=150, deadline=None, database=None)
@given(
    st.sampled_from(LABEL_TEMPLATES),
    st.integers(1, 300),
    st.integers(1, 300),
    st.integers(650, 799),
    st.integers(800, 999),
    st.data(),
)
def test_channel_is_mapped_among_arbitrary_labels_in_any_order(
    template, source, detector, short_wavelength_nm, long_wavelength_nm, data
):
    expected_labels = [
        template.format(s=source, d=detector, led=2 * source - wavelength_index, nm=wavelength_nm)
        for wavelength_index, wavelength_nm in enumerate((short_wavelength_nm, long_wavelength_nm))
    ]
    similar_labels = [
        f"S{source}_D{detector} {short_wavelength_nm}0",
        f"S{source}0_D{detector} {short_wavelength_nm}",
        f"S{'9' * 5000}_D1 760",
    ]
    arbitrary_labels = data.draw(st.lists(st.text(max_size=8), max_size=4))
    labels = data.draw(st.permutations(expected_labels + similar_labels + arbitrary_labels))
    montage = MontageLayout("one", [(source, detector)], {}, {}).build_montage(30)
    column_map = map_labels(labels, montage, quantity="intensity")
    assert [labels[index] for index in column_map.indices] == expected_labels
    assert column_map.optics.wavelengths_nm == ((short_wavelength_nm, long_wavelength_nm),)


def build_labelled_columns(pattern, contents, column_type="", unit=""):
    return [
        Column(pattern.format(channel=channel, content=content), column_type, unit)
        for content in contents
        for channel in MONTAGE.channels
    ]


@pytest.mark.parametrize(
    ("columns", "make_values"),
    [
        (
            build_labelled_columns("Rx{channel.detector} - Tx{channel.source} [{content}nm]", (760, 850)),
            lambda times: make_density(times) / np.log(10),
        ),
        (
            build_labelled_columns("{channel.name} {content}", (760, 850), "fnirs_cw_amplitude"),
            lambda times: np.exp(-make_density(times)),
        ),
        (
            build_labelled_columns("Rx{channel.detector} - Tx{channel.source} {content}", ("O2Hb", "HHb"), unit="umol"),
            lambda times: np.hstack(make_haemoglobin(times)),
        ),
        (
            build_labelled_columns("{channel.name} {content}", ("hbo", "hbr"), unit="0"),
            lambda times: np.hstack(make_haemoglobin(times)) * 1e-6,
        ),
    ],
    ids=["base 10", "intensity", "haemoglobin in umol", "haemoglobin in mol"],
)
def test_every_quantity_gives_same_features(columns, make_values):
    actual = collect_features(make_records(values=make_values(make_timestamps()), columns=columns))
    np.testing.assert_allclose(actual, collect_features(make_records()), atol=1e-6)
