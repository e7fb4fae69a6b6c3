"""The per-sample stages, compared with MNE, SciPy and analytically known values."""

import mne
import numpy as np
import pytest
from mne.preprocessing import nirs
from mne.preprocessing.nirs._tddr import _TDDR
from scipy import signal

from affectloop.acquisition.stages.beer_lambert import BeerLambert, compute_absorption
from affectloop.acquisition.stages.butterworth import CausalFilter, build_butterworth_sections
from affectloop.acquisition.stages.chunk import Chunk
from affectloop.acquisition.stages.optical_density import OXYSOFT_PLACEHOLDER, OpticalDensity
from affectloop.acquisition.stages.resampling_buffer import ResamplingBuffer
from affectloop.acquisition.stages.tddr import Tddr, _select_median
from tests.support.mne_reference import read_raw_snirf


@pytest.mark.parametrize("recording", ["artinis-1", "tapping-1a"])
def test_beer_lambert_equals_mne(data_directory, recording):
    with mne.use_log_level("error"):
        density = nirs.optical_density(read_raw_snirf(data_directory / "fnirs" / f"{recording}.snirf"))
        expected = nirs.beer_lambert_law(density, ppf=6)
    names = sorted({name.split()[0] for name in density.ch_names})
    wavelengths_nm = sorted({int(name.split()[1]) for name in density.ch_names})
    picks = [density.ch_names.index(f"{name} {wavelength_nm}") for wavelength_nm in wavelengths_nm for name in names]
    distances_mm = nirs.source_detector_distances(density.info)[picks[: len(names)]] * 1000
    absorption = compute_absorption(np.tile(wavelengths_nm, (len(names), 1)), distances_mm, 6.0)
    stage = BeerLambert(np.linalg.inv(absorption))
    actual = stage.process(Chunk(density.times, density.get_data()[picks].T.copy())).values
    reference = expected.get_data([f"{name} {kind}" for kind in ("hbo", "hbr") for name in names]).T * 1e6
    np.testing.assert_allclose(actual, reference, rtol=1e-6)


@pytest.mark.parametrize(("kind", "order"), [("low", 2), ("low", 3), ("high", 1), ("high", 4)])
@pytest.mark.parametrize("rate_hz", [3, 9.1, 100])
def test_causal_filter_equals_scipy_at_rate_of_timestamps(kind, order, rate_hz):
    times = np.arange(500) / rate_hz
    values = np.random.default_rng(0).normal(size=(500, 2))
    values[0] = 0  # the first sample has no time step
    causal_filter = CausalFilter(build_butterworth_sections(kind, 0.5, order), 2)
    actual = causal_filter.process(Chunk(times, values)).values
    reference_sections = signal.butter(order, 0.5, kind, fs=rate_hz, output="sos")
    np.testing.assert_allclose(actual, signal.sosfilt(reference_sections, values, axis=0), atol=1e-9)


def test_tddr_removes_baseline_shift_like_mne():
    times = np.arange(1200) / 4
    noise = np.random.default_rng(0).normal(size=(1200, 1))
    clean = signal.sosfilt(signal.butter(2, 0.1, fs=4, output="sos"), noise, axis=0)
    clean[0] = 0
    shifted = clean.copy()
    shifted[times > 200] += 20
    tddr = Tddr(1)
    online_error = tddr.process(Chunk(times, shifted)).values - clean
    remaining_shift = online_error[840:880].mean() - online_error[740:780].mean()
    assert abs(remaining_shift) < 1

    actual = tddr.repair_zero_phase(shifted, step_s=0.25, end_s=300)
    expected = _TDDR(shifted, 4)
    assert np.corrcoef(np.diff(actual[::8, 0]), np.diff(expected[::8, 0]))[0, 1] > 0.99


@pytest.mark.parametrize("size", [1, 2, 11, 600])
def test_median_equals_middle_sorted_value_with_ties(size):
    for seed in range(20):
        values = np.random.default_rng(seed).integers(0, 2 + 10 * seed, size).astype(float)
        assert _select_median(values.copy()) == np.sort(values)[size // 2]


def test_resampling_buffer_stores_mean_of_each_quarter_second():
    times = np.arange(100) / 7.3
    buffer = ResamplingBuffer(1, 5)
    buffer.process(Chunk(times, 2 * times[:, None]))
    rows, end_s = buffer.get_window(12.1, 1)
    assert end_s == 12
    np.testing.assert_allclose(rows[:, 0], [22.25, 22.75, 23.25, 23.75])


def test_base_10_density_is_scaled_and_placeholder_is_not_baseline():
    values = np.array([[OXYSOFT_PLACEHOLDER], [1.0], [1.1]], np.float32).astype(float)
    actual = OpticalDensity("optical_density", 1).process(Chunk(np.arange(3) / 10, values)).values
    np.testing.assert_allclose(actual[:, 0], [np.nan, 0, 0.2302585], rtol=1e-5)


def test_column_continues_without_step_after_missing_values():
    values = np.concatenate([np.linspace(1, 1.1, 20), np.full(30, np.nan), np.linspace(3, 3.1, 20)])[:, None]
    actual = OpticalDensity("optical_density_ln", 1).process(Chunk(np.arange(70) / 10, values)).values[:, 0]
    np.testing.assert_allclose(actual[[19, 50, 69]], [0.1, 0.1, 0.2])
