"""Generate the optical density of a simulated participant who views images.

The signal is the sum of evoked responses, spontaneous brain activity, scalp physiology, drift, sensor noise and motion
artefacts.
"""

import math
from typing import NamedTuple

import numpy as np

from affectloop.acquisition.stages.beer_lambert import BeerLambert, compute_absorption
from affectloop.acquisition.stages.butterworth import CausalFilter, build_butterworth_sections
from affectloop.acquisition.stages.chunk import Chunk
from affectloop.acquisition.stages.optical_density import LN10
from affectloop.core.array_types import Float64Array
from affectloop.core.events import Arousal
from affectloop.core.montage import Montage

STIMULUS_DURATION_S = 14.0
# Set so that the paper's model scores what the paper reports at an effect of 1 (benchmarks/simulator.py). In µM.
_VALENCE_AMPLITUDES_UM = {"high": 0.072, "low": 0.04}
_AROUSAL_AMPLITUDE_UM = 0.02
_VIEWING_AMPLITUDE_UM = 0.08
_SPONTANEOUS_AMPLITUDE_UM = 0.09
_SPATIAL_SCALE_MM = 30

_CHANNEL_DISTANCE_MM = 30.0
_PATHLENGTH_FACTOR = 6.0
_SENSOR_NOISE_SD = 0.0008  # natural-log optical density
_UNCOUPLED_NOISE_SD = 0.03
_MAX_CORNER_COLUMN_COUNT = 4  # a transmitter in a corner has two channels, each with two wavelengths

_MAYER_WAVE_HZ = 0.095
_RATE_VARIABILITY = (0.03, 0.1, 0.2)  # relative SD of the pulse, breathing and Mayer wave rates
_SYSTEMIC_NOISE_COUNT = 4  # a slow noise series for each of those rates, and one for the systemic level

_MEAN_MOTION_INTERVAL_S = 90.0
_MOTION_AMPLITUDE_SD = 0.03  # natural-log optical density
_MOTION_WIDTH_S = 0.25
_MOTION_LEAD_S = 2  # an artefact peaks this long after the block in which it is drawn, so that its rise is complete
_MOTION_SETTLING_S = 5

# The canonical double-gamma haemodynamic response, and its convolution with the stimulus.
_RESPONSE_TIMES_S = np.arange(0, 45, 0.1)
_IMPULSE_RESPONSE = (
    _RESPONSE_TIMES_S**5 * np.exp(-_RESPONSE_TIMES_S) / math.gamma(6)
    - _RESPONSE_TIMES_S**15 * np.exp(-_RESPONSE_TIMES_S) / math.gamma(16) / 6
)
_IS_STIMULUS_SHOWN = _RESPONSE_TIMES_S < STIMULUS_DURATION_S
_CONVOLVED_RESPONSE = np.convolve(_IMPULSE_RESPONSE / _IMPULSE_RESPONSE.sum(), _IS_STIMULUS_SHOWN)
_STIMULUS_RESPONSE = _CONVOLVED_RESPONSE[: len(_RESPONSE_TIMES_S)]


class _EvokedResponse(NamedTuple):
    """The response to one image. `amplitudes_um` has shape (channel,)."""

    onset_s: float
    amplitudes_um: Float64Array


class _MotionArtefact(NamedTuple):
    """A spike in optical density. `amplitudes` has shape (column,), and `lasting_fraction` of it persists."""

    time_s: float
    lasting_fraction: float
    amplitudes: Float64Array


class SignalModel:
    """The signal of one simulated participant. The same seed and the same calls give the same signal.

    Parameters
    ----------
    montage
        The channels, with optode positions.
    wavelengths_nm : shape (channel, wavelength)
        Each channel's shorter and longer wavelength.
    rate_hz
        The true sample rate.
    rng
        The source of the participant's traits and of all noise.
    effect
        Scales the responses to valence and arousal. It does not change the noise.

    Attributes
    ----------
    is_uncoupled : shape (column,)
        Marks the columns of the one transmitter that has no contact with the scalp. They carry no physiological signal.
    """

    def __init__(
        self, montage: Montage, wavelengths_nm: Float64Array, rate_hz: float, rng: np.random.Generator, effect: float
    ) -> None:
        channel_count = len(montage.channels)
        self._rng = rng
        self._rate_hz = rate_hz
        self._effect = effect
        distances_mm = np.full(channel_count, _CHANNEL_DISTANCE_MM)
        self._haemoglobin_to_density = BeerLambert(compute_absorption(wavelengths_nm, distances_mm, _PATHLENGTH_FACTOR))
        self._column_sources = np.array([channel.source for channel in montage.channels] * 2)
        # Brain activity is correlated between neighbouring channels, and scalp physiology is common to all channels.
        self._spatial_mixing = _build_spatial_mixing(montage)
        common_pattern = _build_common_valence_pattern(montage)
        self._valence_patterns = {
            arousal: common_pattern + 0.9 * rng.normal(size=channel_count) @ self._spatial_mixing
            for arousal in _VALENCE_AMPLITUDES_UM
        }
        self._arousal_pattern = rng.normal(size=channel_count) @ self._spatial_mixing
        self._viewing_pattern = _VIEWING_AMPLITUDE_UM * rng.normal(size=channel_count) @ self._spatial_mixing
        self._systemic_gains = rng.uniform(0.7, 1.3, channel_count)
        self._baseline_density = rng.uniform(0.8, 2.4, 2 * channel_count) * LN10
        self._drift_per_s = rng.normal(0, 2e-5, 2 * channel_count)
        corner_sources = [
            source for source in montage.sources if (self._column_sources == source).sum() <= _MAX_CORNER_COLUMN_COUNT
        ]
        self.is_uncoupled = self._column_sources == rng.choice(corner_sources)
        self._pulse_hz = rng.uniform(0.95, 1.3)
        self._breath_hz = rng.uniform(0.2, 0.3)
        self._phases = rng.uniform(0, 2 * math.pi, 3)
        band_pass_sections = build_butterworth_sections("high", 0.005, 1) + build_butterworth_sections("low", 0.05, 2)
        self._slow_noise_filter = CausalFilter(band_pass_sections, channel_count + _SYSTEMIC_NOISE_COUNT)
        self._evoked_responses: list[_EvokedResponse] = []
        self._motion_artefacts: list[_MotionArtefact] = []

    def add_stimulus(self, onset_s: float, valence: float, arousal: Arousal) -> None:
        """Add the response to an image.

        Parameters
        ----------
        onset_s
            The image's onset. `generate_density` must not have passed it yet.
        valence
            1 for a typical positive image, and -1 for a typical negative one.
        arousal
            The image's arousal, which also selects the amplitude and spatial pattern of the valence response.
        """
        valence_um = _VALENCE_AMPLITUDES_UM[arousal] * valence * self._valence_patterns[arousal]
        arousal_sign = 1 if arousal == "high" else -1
        arousal_um = _AROUSAL_AMPLITUDE_UM * arousal_sign * self._arousal_pattern
        amplitudes_um = self._viewing_pattern + self._effect * (valence_um + arousal_um) / 2
        self._evoked_responses.append(_EvokedResponse(onset_s, amplitudes_um))

    def generate_density(self, times_s: Float64Array) -> Float64Array:
        """Generate the next block of the signal.

        Parameters
        ----------
        times_s : shape (sample,)
            The sample times, which continue those of the previous call.

        Returns
        -------
        density : shape (sample, column)
            Absolute base-10 optical density: each channel's shorter wavelength, and then each channel's longer one.
        """
        slow_noise = self._generate_slow_noise(times_s)
        systemic_noise = slow_noise[:, :_SYSTEMIC_NOISE_COUNT]
        channel_noise = slow_noise[:, _SYSTEMIC_NOISE_COUNT:]
        spontaneous_um = _SPONTANEOUS_AMPLITUDE_UM * channel_noise @ self._spatial_mixing
        brain_um = spontaneous_um + self._compute_evoked_responses(times_s)
        scalp_um = self._generate_physiology(systemic_noise)[:, None] * self._systemic_gains
        hbo_um = brain_um + scalp_um
        hbr_um = 0.1 * scalp_um - 0.3 * brain_um
        density = self._haemoglobin_to_density.convert_values(np.hstack([hbo_um, hbr_um]))
        sensor_noise = self._rng.normal(size=density.shape)
        coupled_density = density + _SENSOR_NOISE_SD * sensor_noise
        density = np.where(self.is_uncoupled, _UNCOUPLED_NOISE_SD * sensor_noise, coupled_density)
        # Read the baseline first: `_generate_motion_artefacts` adds the lasting shifts to it for the next block.
        baseline_density = self._baseline_density + times_s[:, None] * self._drift_per_s
        motion_density = self._generate_motion_artefacts(times_s)
        absolute_density: Float64Array = (baseline_density + density + motion_density) / LN10
        return absolute_density

    def _generate_slow_noise(self, times_s: Float64Array) -> Float64Array:
        """Return band-passed noise of about unit variance: the systemic series, and then one series per channel."""
        series_count = _SYSTEMIC_NOISE_COUNT + len(self._systemic_gains)
        white_noise_sd = math.sqrt(self._rate_hz / 0.1)  # compensates for the power that the filter removes
        white_noise = self._rng.normal(size=(len(times_s), series_count)) * white_noise_sd
        return self._slow_noise_filter.process(Chunk(times_s, white_noise)).values

    def _compute_evoked_responses(self, times_s: Float64Array) -> Float64Array:
        """Return the sum of the responses in µM, shape (sample, channel), and discard those that have ended."""
        self._evoked_responses = [
            response for response in self._evoked_responses if response.onset_s + _RESPONSE_TIMES_S[-1] > times_s[0]
        ]
        total_um = np.zeros((len(times_s), len(self._systemic_gains)))
        for onset_s, amplitudes_um in self._evoked_responses:
            time_course = np.interp(times_s - onset_s, _RESPONSE_TIMES_S, _STIMULUS_RESPONSE, right=0)
            total_um += time_course[:, None] * amplitudes_um
        return total_um

    def _generate_physiology(self, slow_noise: Float64Array) -> Float64Array:
        """Return the scalp's HbO in µM, shape (sample,): pulse, breathing, Mayer waves and a slow systemic level.

        The first three columns of `slow_noise` modulate the rates of the oscillations, and the fourth is the level.
        """
        mean_rates_hz = np.array([self._pulse_hz, self._breath_hz, _MAYER_WAVE_HZ])
        rates_hz = mean_rates_hz * (1 + slow_noise[:, :3] * _RATE_VARIABILITY)
        phases = self._phases + 2 * math.pi * np.cumsum(rates_hz, axis=0) / self._rate_hz
        self._phases = phases[-1]
        pulse_phase, breath_phase, mayer_phase = phases.T
        oscillations_um = (
            0.35 * (np.sin(pulse_phase) + 0.3 * np.sin(2 * pulse_phase))
            + 0.08 * np.sin(breath_phase)
            + 0.05 * np.sin(mayer_phase)
        )
        physiology_um: Float64Array = oscillations_um + 0.06 * slow_noise[:, 3]
        return physiology_um

    def _generate_motion_artefacts(self, times_s: Float64Array) -> Float64Array:
        """Return the artefacts' natural-log optical density, shape (sample, column), and perhaps start a new one.

        Once an artefact has settled, its lasting shift becomes part of the baseline.
        """
        artefact_probability = len(times_s) / self._rate_hz / _MEAN_MOTION_INTERVAL_S
        if self._rng.random() < artefact_probability:
            self._motion_artefacts.append(self._draw_motion_artefact(times_s[-1] + _MOTION_LEAD_S))
        total_density = np.zeros((len(times_s), len(self._baseline_density)))
        for time_s, lasting_fraction, amplitudes in self._motion_artefacts:
            scaled_time = (times_s - time_s) / _MOTION_WIDTH_S
            spike = np.exp(-(scaled_time**2))
            step = lasting_fraction * (1 + np.tanh(scaled_time)) / 2
            total_density += (spike + step)[:, None] * amplitudes
        while self._motion_artefacts and self._motion_artefacts[0].time_s < times_s[-1] - _MOTION_SETTLING_S:
            artefact = self._motion_artefacts.pop(0)
            self._baseline_density = self._baseline_density + artefact.lasting_fraction * artefact.amplitudes
        return total_density

    def _draw_motion_artefact(self, time_s: float) -> _MotionArtefact:
        """Draw a movement of about half of the transmitters. Half of the movements leave a lasting shift."""
        draw_count = self._column_sources.max() + 1  # indexed by source number
        source_amplitudes = self._rng.normal(0, _MOTION_AMPLITUDE_SD, draw_count)
        is_source_moved = self._rng.random(draw_count) < 0.5
        source_amplitudes *= is_source_moved
        lasting_fraction = float(self._rng.integers(2))
        return _MotionArtefact(time_s, lasting_fraction, source_amplitudes[self._column_sources])


def _build_spatial_mixing(montage: Montage) -> Float64Array:
    """Return a Gaussian kernel over channel separations, shape (channel, channel), that preserves unit variance."""
    separations_mm = np.array(montage.compute_channel_separations())
    kernel = np.exp(-((separations_mm / _SPATIAL_SCALE_MM) ** 2))
    mixing: Float64Array = kernel / np.linalg.norm(kernel, axis=0)
    return mixing


def _build_common_valence_pattern(montage: Montage) -> Float64Array:
    """Return the gain of the valence response that all participants share, shape (channel,).

    As in real data, one side of each of the two optode grids responds more than the other.
    """
    source_x_mm = np.array([montage.sources[channel.source][0] for channel in montage.channels])
    detector_x_mm = np.array([montage.detectors[channel.detector][0] for channel in montage.channels])
    channel_x_mm = (source_x_mm + detector_x_mm) / 2
    offset_in_grid_mm = (channel_x_mm + 90) % 120  # the grids are 60 mm wide, and start at x = -90 and 30 mm
    pattern: Float64Array = 1 - 0.6 * offset_in_grid_mm / 60
    return pattern
