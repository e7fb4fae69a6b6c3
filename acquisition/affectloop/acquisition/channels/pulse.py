"""Measuring the cardiac pulse in each channel, from which `plausibility.py` checks the labels of its two columns."""

from typing import NamedTuple

import numpy as np

from affectloop.core.array_types import BoolArray, Float64Array, IntArray

_HEART_RATE_BAND_HZ = (0.7, 2.5)
_WAVEFORM_BAND_HZ = (0.6, 4.0)  # the fundamental and its first harmonics
_PEAK_HALF_WIDTH_HZ = 0.21
_MIN_PEAK_POWER_FRACTION = 0.6  # of the power in the waveform's band; white noise has 0.15 at 10 Hz
_MIN_COHERENCE = 0.9
_MIN_DIFFERENCE_GAIN = 1e-9  # prevents a division by zero at 0 Hz


class PulseMeasurements(NamedTuple):
    """One entry for each window of each channel that has a clear pulse.

    Attributes
    ----------
    channel_index : shape (entry,)
        The channel's index.
    amplitude_ratio : shape (entry,)
        The pulse's amplitude in the channel's first column, divided by that in its second.
    slope_skewness : shape (entry,)
        The skewness of the waveform's slope. Blood volume rises faster in systole than it falls in diastole, so this
        is positive in optical density and HbO, and negative in light intensity.
    """

    channel_index: IntArray
    amplitude_ratio: Float64Array
    slope_skewness: Float64Array


def measure_pulse(windows: Float64Array, rate_hz: float, require_coherence: bool) -> PulseMeasurements:
    """Measure the pulse wherever it is a clear spectral peak at the heart rate that the channels have in common.

    Parameters
    ----------
    windows : shape (window, sample, 2, channel)
        Optical density or haemoglobin. A column that is not finite throughout a window is omitted from it.
    rate_hz
        The sampling rate.
    require_coherence
        Require the same pulse in both columns, as two wavelengths have. Otherwise the stronger column suffices.
    """
    slopes = np.diff(windows, axis=1)
    slopes = np.where(np.isfinite(slopes).all(axis=1, keepdims=True), slopes, 0.0)
    sample_count = slopes.shape[1]
    frequencies_hz = np.fft.rfftfreq(sample_count, 1 / rate_hz)
    is_in_band = _select_band(frequencies_hz, _WAVEFORM_BAND_HZ)[:, None, None]
    taper = np.hanning(sample_count)[:, None, None]
    spectra = np.fft.rfft(slopes * taper, axis=1) * is_in_band  # shape (window, frequency, 2, channel)
    # Differencing prevents spectral leakage from the drift. Dividing by its gain restores the signal's own spectrum.
    difference_gain = np.maximum(np.sin(np.pi * frequencies_hz / rate_hz), _MIN_DIFFERENCE_GAIN)
    power = np.abs(spectra) ** 2 / difference_gain[:, None, None] ** 2
    with np.errstate(invalid="ignore", divide="ignore"):  # an omitted or constant column has no power
        power_fractions = np.nan_to_num(power / power.sum(axis=1, keepdims=True))
        is_near_peak = _select_heart_rate_peak(power_fractions, frequencies_hz)[:, :, None, None]
        peak_fractions = (power_fractions * is_near_peak).sum(axis=1)
        peak_spectra = spectra * is_near_peak
        amplitudes = np.linalg.norm(peak_spectra, axis=1)
        cross_spectra = peak_spectra[:, :, 0] * peak_spectra[:, :, 1].conj()
        coherence = cross_spectra.real.sum(axis=1) / amplitudes.prod(axis=1)
        amplitude_ratios = amplitudes[:, 0] / amplitudes[:, 1]
        skewness = _compute_skewness(np.fft.irfft(spectra, sample_count, axis=1))
    is_first_stronger = amplitude_ratios > 1
    stronger_peak_fractions = np.where(is_first_stronger, peak_fractions[:, 0], peak_fractions[:, 1])
    is_clear = stronger_peak_fractions >= _MIN_PEAK_POWER_FRACTION
    is_clear &= amplitudes.min(axis=1) > 0
    if require_coherence:
        is_clear &= coherence >= _MIN_COHERENCE
    stronger_skewness = np.where(is_first_stronger, skewness[:, 0], skewness[:, 1])
    _, channel_indices = np.nonzero(is_clear)
    return PulseMeasurements(channel_indices, amplitude_ratios[is_clear], stronger_skewness[is_clear])


def _select_heart_rate_peak(power_fractions: Float64Array, frequencies_hz: Float64Array) -> BoolArray:
    """Return a mask of shape (window, frequency) around the peak of the spectrum that is pooled over all columns."""
    pooled_power = power_fractions.sum(axis=(2, 3)) * _select_band(frequencies_hz, _HEART_RATE_BAND_HZ)
    heart_rate_hz = frequencies_hz[pooled_power.argmax(axis=1)]
    is_near_peak: BoolArray = np.abs(frequencies_hz - heart_rate_hz[:, None]) <= _PEAK_HALF_WIDTH_HZ
    return is_near_peak


def _compute_skewness(waveforms: Float64Array) -> Float64Array:
    """Return ``mean(x³) / mean(x²) ** 1.5`` along axis 1 of `waveforms`, whose mean is zero."""
    squares = waveforms * waveforms
    skewness: Float64Array = (squares * waveforms).mean(axis=1) / squares.mean(axis=1) ** 1.5
    return skewness


def _select_band(frequencies_hz: Float64Array, band_hz: tuple[float, float]) -> BoolArray:
    low_hz, high_hz = band_hz
    return (frequencies_hz >= low_hz) & (frequencies_hz <= high_hz)
