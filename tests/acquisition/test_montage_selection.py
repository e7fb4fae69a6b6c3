"""Selecting a montage from the settings, or recognising its template from the signal."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from affectloop.acquisition.montage_selection import (
    choose_montage,
    collect_samples,
    describe_montage_mismatch,
    has_enough_samples,
    select_montage,
)
from affectloop.acquisition.records import Column, Samples
from affectloop.acquisition.stages.optical_density import OXYSOFT_PLACEHOLDER
from affectloop.core.cap_templates import CAP_TEMPLATES, get_template
from affectloop.core.config.settings import MontageSettings, Settings
from affectloop.core.errors import MontageError
from tests.support.synthetic_caps import (
    ALL_PAIRS,
    DENSITY_COLUMNS,
    PAIRS_2X11,
    PAIRS_2X12,
    make_haemoglobin_columns,
    make_oxysoft_density,
    make_oxysoft_stream,
)
from tests.support.synthetic_signals import COLUMNS, MONTAGE, make_timestamps, split_into_chunks

BRITE24_TEMPLATES = [template for template in CAP_TEMPLATES if template.device == "Brite-24"]


def select_for_values(values, columns=DENSITY_COLUMNS, **montage_settings):
    settings = Settings().apply_overrides({"montage": montage_settings})
    return select_montage(settings, make_oxysoft_stream(columns), values)


def make_noise(columns):
    return np.random.default_rng(0).normal(1, 0.01, (20, len(columns)))


def test_default_cap_is_recognised_and_assumed_spacing_is_noted():
    montage, notes = select_for_values(make_oxysoft_density(PAIRS_2X12))
    assert montage == MONTAGE
    assert "2×12 was recognised from the 24 pairs" in notes[0]
    assert "30 mm is assumed" in notes[1]


def test_default_cap_with_two_inactive_channels_is_recognised_unless_ambiguous():
    for inactive_pairs in map(set, itertools.combinations(sorted(PAIRS_2X12), 2)):
        values = make_oxysoft_density(PAIRS_2X12 - inactive_pairs)
        if inactive_pairs == {(2, 1), (7, 5)}:
            with pytest.raises(MontageError, match=r'"2x10 channel\+2SSC".* or "2x12"'):
                select_for_values(values)
        else:
            assert select_for_values(values).montage == MONTAGE


@pytest.mark.parametrize("inactive_sources", [{3}, {2, 7}, {1, 2, 3, 4, 5}, set(range(1, 11))])
@pytest.mark.parametrize("fill_value", [OXYSOFT_PLACEHOLDER, np.nan, 0.0])
def test_default_cap_with_inactive_sources_is_recognised(inactive_sources, fill_value):
    values = make_oxysoft_density(
        {(source, detector) for source, detector in PAIRS_2X12 if source not in inactive_sources}
    )
    values[values == np.float32(OXYSOFT_PLACEHOLDER)] = fill_value
    assert select_for_values(values).montage == MONTAGE


@pytest.mark.parametrize("template", BRITE24_TEMPLATES, ids=lambda template: template.name)
def test_template_is_recognised_or_suggested_and_can_be_set(template):
    values = make_oxysoft_density(template.pairs)
    if template.name in ("2x12", "20+8ref", "1x9+1x13", "2x5+1x10", "27 channel"):
        assert select_for_values(values).montage.name == template.title
    else:
        with pytest.raises(MontageError, match=r"montage\.template") as error:
            select_for_values(values)
        assert f'"{template.name}" (' in str(error.value)
    montage = select_for_values(values, template=template.name, distance_mm=35).montage
    distances_mm = {(channel.source, channel.detector): channel.distance_mm for channel in montage.channels}
    assert distances_mm == {pair: 10 if pair in template.short_pairs else 35 for pair in template.pairs}


def test_ambiguous_templates_are_listed_with_difference_from_default():
    with pytest.raises(MontageError, match=r'signal on S4_D3, S9_D7, and no signal on S2_D3.*"2x11".*"2x10\+2SSC"'):
        select_for_values(make_oxysoft_density(PAIRS_2X11))


def test_template_is_recognised_despite_startup_rows_and_inactive_channel():
    values = make_oxysoft_density(get_template("27 channel").pairs - {(1, 1)})
    values[:5] = OXYSOFT_PLACEHOLDER
    values[5] = 0.3
    montage, notes = select_for_values(values)
    assert len(montage.channels) == 27
    assert "S1_D1 carried none" in notes[0]


@pytest.mark.parametrize("name", ["2x12", "27 channel"])
@pytest.mark.parametrize("crosstalk_density", [3.0, 4.6])
def test_weak_crosstalk_on_every_unused_pair_is_ignored(name, crosstalk_density):
    template = get_template(name)
    levels = dict.fromkeys(ALL_PAIRS, crosstalk_density) | dict.fromkeys(template.pairs, 1.5)
    assert select_for_values(make_oxysoft_density(levels)).montage.name == template.title


def test_strong_crosstalk_outside_default_cap_is_noted():
    montage, notes = select_for_values(make_oxysoft_density((PAIRS_2X12 - {(1, 1)}) | {(5, 6)}))
    assert montage == MONTAGE
    assert "S5_D6, outside the template, is assumed to be crosstalk" in notes[1]


@pytest.mark.parametrize(("last_pairs", "short_count"), [([], 0), ([(2, 1), (7, 5)], 2)])
def test_order_of_haemoglobin_columns_identifies_short_channels(last_pairs, short_count):
    columns = make_haemoglobin_columns([*sorted(PAIRS_2X11.difference(last_pairs)), *last_pairs])
    montage = select_for_values(np.empty((0, len(columns))), columns).montage
    assert len(montage.channels) == 22
    assert sum(channel.is_short for channel in montage.channels) == short_count


def test_haemoglobin_columns_are_preferred_if_quantity_is_haemoglobin():
    columns = DENSITY_COLUMNS + make_haemoglobin_columns(sorted(PAIRS_2X11))
    settings = Settings().apply_overrides({"source": {"quantity": "haemoglobin"}})
    assert select_montage(settings, make_oxysoft_stream(columns), make_noise(columns)).montage.name == "Brite-24 2×11"


def test_configured_template_that_contradicts_signal_raises_error():
    with pytest.raises(MontageError, match=r'does not match Brite-24 2×12: it has signal on S4_D3, S9_D7.*"2x11"'):
        select_for_values(make_oxysoft_density(PAIRS_2X11), template="2x12")


@pytest.mark.parametrize("pairs", [[(1, 1), (1, 2), (2, 1)], ALL_PAIRS, [(number, number) for number in range(1, 17)]])
def test_stream_without_matching_template_raises_error_that_names_setting(pairs):
    columns = [
        Column(f"S{source}_D{detector} {wavelength_nm}", "intensity")
        for source, detector in pairs
        for wavelength_nm in (760, 850)
    ]
    with pytest.raises(MontageError, match=r"No built-in template.*montage\.file"):
        select_for_values(make_noise(columns), columns)


def test_template_and_file_together_raise_error():
    with pytest.raises(MontageError, match=r"montage\.file.*montage\.template.*both set"):
        choose_montage(MontageSettings(file="cap.toml", template="2x11"))


def test_montage_file_gives_short_channels_without_positions(tmp_path):
    path = tmp_path / "cap.toml"
    path.write_text('channels = ["S1_D1", "Rx1 - Tx2"]\n[distances_mm]\nS2_D1 = 10\n')
    montage = choose_montage(MontageSettings(file=str(path), distance_mm=35))
    assert [channel.distance_mm for channel in montage.channels] == [35, 10]


def test_samples_suffice_one_second_after_startup():
    values = make_oxysoft_density(PAIRS_2X12)
    values[:6] = OXYSOFT_PLACEHOLDER
    results = [has_enough_samples(Settings(), make_oxysoft_stream(), values[:count]) for count in (0, 6, 15, 16)]
    assert results == [False, False, False, True]
    assert has_enough_samples(Settings(), make_oxysoft_stream(COLUMNS), np.empty((0, 48)))


def test_mismatch_reports_signal_outside_montage():
    def describe_mismatch(pairs):
        return describe_montage_mismatch(Settings(), MONTAGE, make_oxysoft_stream(), make_oxysoft_density(pairs))

    assert describe_mismatch(PAIRS_2X12 - {(1, 1)}) is None
    assert "signal on S4_D3, S9_D7" in describe_mismatch(PAIRS_2X11)
    assert '"2x11"' in describe_mismatch(PAIRS_2X11)


def test_template_is_recognised_from_samples_after_reconnection():
    stream = make_oxysoft_stream()
    times = make_timestamps(duration_s=2)
    records = [stream, Samples(1, times, make_oxysoft_density(set()))]
    records += [replace(stream, id=3), Samples(3, times + 5, make_oxysoft_density(get_template("27").pairs))]
    assert len(select_for_values(collect_samples(records, stream)).montage.channels) == 27


@pytest.mark.parametrize("chunk_size", [1, 7, 5000])
def test_long_recording_is_subsampled_evenly_for_any_chunking(chunk_size):
    values = np.arange(5000.0)[:, None]
    records = list(split_into_chunks([Samples(1, values[:, 0], values)], itertools.repeat(chunk_size)))
    np.testing.assert_array_equal(collect_samples(records, make_oxysoft_stream([Column()])), values[::3])
