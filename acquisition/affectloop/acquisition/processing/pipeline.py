"""The two signal chains, which live sessions and replays both run.

The per-sample chain runs on every chunk, and its output is the traces, which are not decoded. The per-epoch chain runs
once at each trial's end, and its output is the decoder's input. It starts from the optical density that the per-sample
chain has stored, and uses that chain's TDDR fit.
"""

from typing import NamedTuple

import numpy as np

from affectloop.acquisition.channels.column_mapping import Optics
from affectloop.acquisition.epoch.channel_quality import build_quality_report, find_good_channels
from affectloop.acquisition.epoch.epoch_stages import (
    BadChannelInterpolation,
    BaselineCorrection,
    Downsampling,
    EpochStage,
    ForwardFill,
    HaemoglobinConversion,
    OnsetAlignment,
    ShortChannelRegression,
    TrialSignal,
    ZeroPhaseBandPass,
    ZeroPhaseTddr,
)
from affectloop.acquisition.epoch.spatial_correction import SpatialCorrection
from affectloop.acquisition.stages.beer_lambert import BeerLambert, compute_absorption
from affectloop.acquisition.stages.butterworth import CausalFilter, build_butterworth_sections
from affectloop.acquisition.stages.chunk import Chunk
from affectloop.acquisition.stages.density_history import DensityHistory
from affectloop.acquisition.stages.interface import SampleStage
from affectloop.acquisition.stages.optical_density import OpticalDensity
from affectloop.acquisition.stages.startup_hold import StartupHold
from affectloop.acquisition.stages.startup_refit import RefittingTddr
from affectloop.acquisition.stages.warm_up import WarmUpTimer
from affectloop.core.array_types import BoolArray, Float64Array
from affectloop.core.config.settings import SignalSettings
from affectloop.core.events import Quality
from affectloop.core.features import TRIAL_S
from affectloop.core.montage import Montage

_FILTER_WINDOW_S = 300.0  # the duration of history from which an epoch is computed
# An epoch can be computed long after its trial's end: if its marker is late, or if it is queued behind a trial whose
# marker was early.
_HISTORY_SPAN_S = _FILTER_WINDOW_S + 200.0


class HaemodynamicResponse(NamedTuple):
    """A trial's baseline-corrected epoch, with bad channels interpolated.

    Attributes
    ----------
    hbo, hbr : shape (`EPOCH_ROW_COUNT`, channel)
        Concentration changes in µM, in rows of 0.5 s that cover -5 to 12 s from the onset.
    """

    hbo: Float64Array
    hbr: Float64Array


class Pipeline:
    """Hold the stages of both chains for one run of the signal.

    The engine builds a new pipeline, with a new warm-up, after a long gap, a backward jump of the clock, a change of
    the optics or an exception.

    Parameters
    ----------
    settings
        The `[signal]` section of the settings.
    montage
        The channels, in the order of each chunk's columns.
    optics
        The quantity and the wavelengths of the input.

    Attributes
    ----------
    sample_stages
        The per-sample chain, from a device's values to repaired optical density. Only the stages before the
        `DensityHistory` change the values that the per-epoch chain starts from.
    trace_stages
        The rest of the per-sample chain, to filtered HbO and HbR. It runs only if traces are requested.
    epoch_stages
        The per-epoch chain, from the stored optical density to the epoch whose features are decoded.
    """

    def __init__(self, settings: SignalSettings, montage: Montage, optics: Optics) -> None:
        column_count = 2 * len(montage.channels)
        self.settings = settings
        self.warm_up = WarmUpTimer(settings.warm_up_s)
        self._history = DensityHistory(column_count, _HISTORY_SPAN_S, settings)
        self._startup_hold = StartupHold(column_count)
        online_tddr = RefittingTddr(column_count, settings.remove_startup_values)
        absorption = _compute_montage_absorption(settings, montage, optics)
        beer_lambert = BeerLambert(np.linalg.inv(absorption).astype(np.float64))
        trace_sections = build_butterworth_sections("high", 0.01, 2) + build_butterworth_sections("low", 0.1, 2)
        spatial_correction = SpatialCorrection(montage)

        self.sample_stages: list[SampleStage] = [
            *build_density_stages(settings, montage, optics),
            self.warm_up,
            self._history,
            online_tddr,
        ]
        self.trace_stages: list[SampleStage] = [
            self._startup_hold,
            beer_lambert,
            CausalFilter(trace_sections, column_count),
        ]
        self.epoch_stages: list[EpochStage] = [
            ForwardFill(),
            ZeroPhaseTddr(online_tddr),
            Downsampling(),
            *([ShortChannelRegression(spatial_correction)] if settings.short_channel_regression else []),
            HaemoglobinConversion(beer_lambert),
            ZeroPhaseBandPass(),
            OnsetAlignment(),
            BaselineCorrection(),
            BadChannelInterpolation(spatial_correction),
        ]

    def register_restart(self) -> None:
        """Expect start-up values in the next samples, as the source has reconnected."""
        self._history.register_restart()
        self._startup_hold.register_restart()

    def process(self, chunk: Chunk) -> Chunk:
        """Run `sample_stages` on a device's values, which must not contain a gap. Return repaired optical density."""
        for stage in self.sample_stages:
            chunk = stage.process(chunk)
        return chunk

    def compute_traces(self, chunk: Chunk) -> Chunk:
        """Run `trace_stages` on the output of `process`. Return HbO and HbR in µM."""
        for stage in self.trace_stages:
            chunk = stage.process(chunk)
        return chunk

    def compute_response(self, onset_s: float, good_channels: BoolArray) -> HaemodynamicResponse:
        """Run `epoch_stages` for a trial that has ended.

        Parameters
        ----------
        onset_s
            The session time of the trial's onset.
        good_channels : shape (channel,)
            The mask from `find_good_channels`. The other channels are interpolated.
        """
        window = self._history.compute_clean_window(onset_s + TRIAL_S, _FILTER_WINDOW_S)
        signal = TrialSignal(
            values=window.rows, onset_s=onset_s, history_end_s=window.end_s, good_channels=good_channels
        )
        for stage in self.epoch_stages:
            signal = stage.process(signal)
        channel_count = len(good_channels)
        return HaemodynamicResponse(hbo=signal.values[:, :channel_count], hbr=signal.values[:, channel_count:])

    def measure_quality(self, time_s: float) -> Quality | None:
        """Measure each channel's coupling up to the session time `time_s`. Return None with under 1 s of signal."""
        return build_quality_report(self._history, self.warm_up, self.settings, time_s)

    def find_good_channels(self, onset_s: float) -> BoolArray:
        """Return a mask of the channels that are good in the trial that starts at the session time `onset_s`."""
        return find_good_channels(self._history, self.settings, onset_s)


def build_density_stages(settings: SignalSettings, montage: Montage, optics: Optics) -> list[SampleStage]:
    """Build the stages that convert a device's values to natural-log optical density.

    Haemoglobin is converted back to optical density, so that it gets the same checks and repairs as any other signal.
    The parameters are those of `Pipeline`.
    """
    density = OpticalDensity(optics.quantity, 2 * len(montage.channels))
    if optics.quantity == "haemoglobin":
        absorption = _compute_montage_absorption(settings, montage, optics)
        return [BeerLambert(absorption * optics.micromolar_per_unit), density]
    return [density]


def _compute_montage_absorption(settings: SignalSettings, montage: Montage, optics: Optics) -> Float64Array:
    """Return optical density per µM, of shape (channel, wavelength, chromophore)."""
    distances_mm = np.array([channel.distance_mm for channel in montage.channels])
    return compute_absorption(np.array(optics.wavelengths_nm), distances_mm, settings.pathlength_factor)
