"""Scalp coupling: whether both wavelengths of a channel show the same cardiac pulse (Pollonini et al., 2016).

`channel_quality.py` uses these measures to decide which channels are good.
"""

import functools

import numpy as np

from affectloop.acquisition.stages.butterworth import build_butterworth_sections, filter_zero_phase
from affectloop.acquisition.stages.resampling_buffer import HISTORY_STEP_S, forward_fill_nan
from affectloop.core.array_types import BoolArray, Float64Array

# Applied forwards and backwards, this filter has half gain at the same frequencies as MNE's filter for 0.7-1.5 Hz.
_CARDIAC_BAND_SECTIONS = np.array(
    build_butterworth_sections("high", 0.55, 4) + build_butterworth_sections("low", 1.65, 2)
)
_MAX_NOISE_RATIO = 4.0  # of the other wavelength's standard deviation to that of the wavelength that shows the pulse
_MIN_STANDARD_DEVIATION = 1e-14  # a column that varies less is constant
_EPSILON = 1e-300  # prevents a division by zero


class CardiacBand:
    """Filter optical density to the cardiac band, and measure each channel's coupling in it.

    Parameters
    ----------
    density : shape (row, 2 × channel)
        Rows of the history, `HISTORY_STEP_S` apart. NaN is forward-filled.

    Attributes
    ----------
    sci : shape (channel,)
        The scalp coupling index: the Pearson correlation between the channel's two filtered wavelengths. It is 0 if
        either is constant.
    """

    def __init__(self, density: Float64Array) -> None:
        pulse = filter_zero_phase(forward_fill_nan(density), HISTORY_STEP_S, _CARDIAC_BAND_SECTIONS)
        self._standardised_pulse, self._standard_deviation = _standardise_columns(pulse)
        self._channel_count = density.shape[1] // 2
        first_wavelength = self._standardised_pulse[:, : self._channel_count]
        second_wavelength = self._standardised_pulse[:, self._channel_count :]
        self.sci: Float64Array = (first_wavelength * second_wavelength).sum(axis=0) / len(density)

    def find_coupled_channels(self, min_sci: float, min_pulse: float) -> BoolArray:
        """Find the channels that have a high index, or one wavelength that correlates with the common pulse.

        Near 690 nm the pulse is so weak that a well coupled channel often has a low index. One wavelength therefore
        suffices, unless the other's standard deviation is more than 4 times as large.

        Parameters
        ----------
        min_sci
            The lowest scalp coupling index that is sufficient. The common pulse is the sum of those channels' pulses.
        min_pulse
            The lowest correlation of one wavelength with the common pulse that is sufficient.

        Returns
        -------
        shape (channel,)
            True for a coupled channel.
        """
        has_high_sci: BoolArray = self.sci >= min_sci
        has_pulse = _match_common_pulse(self._standardised_pulse, self._standard_deviation, has_high_sci, min_pulse)
        return has_high_sci | has_pulse

    def compute_peak_power(self) -> Float64Array:
        """Compute the peak of the power spectral density of the cross-correlation between the two wavelengths.

        A movement that affects both wavelengths gives a high index, but a low peak power, because it is not periodic.

        Returns
        -------
        shape (channel,)
            The peak power of the standardised signals, in 1/Hz.
        """
        row_count = len(self._standardised_pulse)
        spectra = np.fft.rfft(self._standardised_pulse, 2 * row_count, axis=0)  # zero padding prevents wrap-around
        cross_spectra = spectra[:, : self._channel_count] * spectra[:, self._channel_count :].conj()
        cross_correlation = np.fft.irfft(cross_spectra, axis=0)
        amplitude_spectra = np.abs(np.fft.rfft(cross_correlation * _build_taper(row_count), axis=0))
        power: Float64Array = amplitude_spectra.max(axis=0) ** 2
        return power


@functools.lru_cache(4)
def _build_taper(row_count: int) -> Float64Array:
    """Return a Hamming window of shape (2 × row_count, 1), centred on lag 0 and scaled for a one-sided density."""
    window = np.fft.ifftshift(np.hamming(2 * row_count + 1)[:-1])
    taper: Float64Array = window[:, None] * np.sqrt(2 * HISTORY_STEP_S / (window**2).sum()) / row_count
    return taper


def _standardise_columns(values: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return `values` with zero mean and unit variance in each column, and each column's standard deviation.

    A constant column becomes all zeros.
    """
    centred = values - values.sum(axis=0) / len(values)
    standard_deviation = np.sqrt((centred * centred).sum(axis=0) / len(values))
    is_varying = standard_deviation > _MIN_STANDARD_DEVIATION
    scale = is_varying / np.maximum(standard_deviation, _MIN_STANDARD_DEVIATION)
    return centred * scale, standard_deviation


def _match_common_pulse(
    pulse: Float64Array, standard_deviation: Float64Array, is_coupled: BoolArray, min_pulse: float
) -> BoolArray:
    """Return a mask of the channels in which one wavelength correlates with the sum of the `is_coupled` channels.

    `pulse` has shape (row, 2 × channel) and is standardised. `standard_deviation` is each column's before that.
    """
    channel_count = len(is_coupled)
    is_coupled_column = np.concatenate((is_coupled, is_coupled))
    common_pulse = (pulse * is_coupled_column).sum(axis=1)
    norm_product = np.sqrt(len(pulse) * (common_pulse * common_pulse).sum() + _EPSILON)
    correlation = (pulse * common_pulse[:, None]).sum(axis=0) / norm_product
    other_wavelength_deviation = np.roll(standard_deviation, channel_count)
    has_low_noise = other_wavelength_deviation <= _MAX_NOISE_RATIO * standard_deviation
    column_matches = (correlation >= min_pulse) & has_low_noise
    channel_matches: BoolArray = column_matches[:channel_count] | column_matches[channel_count:]
    return channel_matches
