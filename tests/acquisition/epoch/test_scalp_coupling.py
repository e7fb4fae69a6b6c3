"""The scalp coupling index, peak power and the classification of channels."""

import mne
import numpy as np
import pytest
from mne.preprocessing import nirs
from mne_nirs.preprocessing import peak_power

from affectloop.acquisition.epoch.scalp_coupling import CardiacBand
from affectloop.acquisition.formats.registry import read_recording
from affectloop.core.events import Quality
from tests.support.mne_reference import read_raw_snirf
from tests.support.synthetic_signals import collect_events


def test_online_sci_and_peak_power_agree_with_mne(data_directory):
    path = data_directory / "fnirs" / "tapping-2a.snirf"
    recording = read_recording(path)
    montage = recording.layout.build_montage()
    reports = collect_events(recording.records, Quality, montage)[3:30]
    with mne.use_log_level("error"):
        density = nirs.optical_density(read_raw_snirf(path)).crop(30, 300)
        expected_sci = nirs.scalp_coupling_index(density)
        expected_power = np.median(peak_power(density)[1], axis=1)
    picks = [density.ch_names.index(f"{name} 690") for name in montage.channel_names]
    actual_sci = np.mean([report.sci for report in reports], axis=0)
    assert np.median(np.abs(actual_sci - expected_sci[picks])) < 0.05
    actual_power = np.median([report.peak_power for report in reports], axis=0)
    assert np.corrcoef(actual_power, expected_power[picks])[0, 1] > 0.97
    assert np.median(actual_power) == pytest.approx(np.median(expected_power), rel=0.25)


def test_pulse_at_one_wavelength_suffices_unless_other_is_much_noisier():
    pulse = np.sin(2 * np.pi * 1.1 * np.arange(120) / 4)
    noise = np.random.default_rng(0).normal(size=(4, 120))
    first_wavelength = [pulse, noise[0], 30 * noise[1], noise[2]]
    second_wavelength = [pulse, pulse, pulse, noise[3]]
    cardiac_band = CardiacBand(np.column_stack(first_wavelength + second_wavelength))
    assert cardiac_band.find_coupled_channels(0.8, 0.7).tolist() == [True, True, False, False]
    assert cardiac_band.find_coupled_channels(0.8, 1.0).tolist() == [True, False, False, False]
