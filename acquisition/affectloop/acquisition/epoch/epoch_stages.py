"""The stages of the per-epoch chain, in the order of `pipeline.py`. None keeps state between trials."""

from dataclasses import dataclass, replace

from affectloop.acquisition.epoch.spatial_correction import SpatialCorrection
from affectloop.acquisition.epoch.zero_phase_band_pass import average_row_pairs, filter_last_rows
from affectloop.acquisition.stages.beer_lambert import BeerLambert
from affectloop.acquisition.stages.interface import Stage
from affectloop.acquisition.stages.resampling_buffer import HISTORY_STEP_S, forward_fill_nan
from affectloop.acquisition.stages.startup_refit import RefittingTddr
from affectloop.core.array_types import BoolArray, Float64Array
from affectloop.core.features import BASELINE_ROW_COUNT, EPOCH_ROW_COUNT, EPOCH_STEP_S, TRIAL_S


@dataclass(frozen=True)
class TrialSignal:
    """The signal up to a trial's end, as it passes through the per-epoch chain.

    Attributes
    ----------
    values : shape (row, 2 × channel)
        Evenly spaced rows, with the columns of a `Chunk`. Each stage replaces only these.
    onset_s
        The session time of the trial's onset.
    history_end_s
        The session time at which the history's last bin ends, up to one bin before the trial's end.
    good_channels : shape (channel,)
        True for a good channel.
    """

    values: Float64Array
    onset_s: float
    history_end_s: float
    good_channels: BoolArray


type EpochStage = Stage[TrialSignal, TrialSignal]


class ForwardFill:
    """Replace each NaN by its column's previous value."""

    def process(self, signal: TrialSignal) -> TrialSignal:
        """Return `signal` without NaN."""
        return replace(signal, values=forward_fill_nan(signal.values))


@dataclass(frozen=True)
class ZeroPhaseTddr:
    """Repair motion artefacts without delay, with the fit that `online_tddr` had at the trial's end."""

    online_tddr: RefittingTddr

    def process(self, signal: TrialSignal) -> TrialSignal:
        """Repair optical density that is on the history's grid."""
        repaired = self.online_tddr.tddr.repair_zero_phase(signal.values, HISTORY_STEP_S, signal.history_end_s)
        return replace(signal, values=repaired)


class Downsampling:
    """Halve the sampling rate by averaging pairs of rows."""

    def process(self, signal: TrialSignal) -> TrialSignal:
        """Convert from the history's grid to rows that are `EPOCH_STEP_S` apart."""
        return replace(signal, values=average_row_pairs(signal.values))


@dataclass(frozen=True)
class ShortChannelRegression:
    """Regress the nearest good short channel out of each long channel."""

    spatial_correction: SpatialCorrection

    def process(self, signal: TrialSignal) -> TrialSignal:
        """Remove the scalp's component from optical density."""
        residuals = self.spatial_correction.regress_short_channels(signal.values, signal.good_channels)
        return replace(signal, values=residuals)


@dataclass(frozen=True)
class HaemoglobinConversion:
    """Apply the modified Beer-Lambert law."""

    beer_lambert: BeerLambert

    def process(self, signal: TrialSignal) -> TrialSignal:
        """Convert optical density to HbO and HbR in µM."""
        return replace(signal, values=self.beer_lambert.convert_values(signal.values))


class ZeroPhaseBandPass:
    """Band-pass filter to 0.01-0.1 Hz without delay. `zero_phase_band_pass.py` describes the method."""

    def process(self, signal: TrialSignal) -> TrialSignal:
        """Return the last `EPOCH_ROW_COUNT` filtered rows, and one forecast row after them."""
        return replace(signal, values=filter_last_rows(signal.values, EPOCH_ROW_COUNT))


class OnsetAlignment:
    """Interpolate linearly from the grid of session time to a grid that ends with the trial."""

    def process(self, signal: TrialSignal) -> TrialSignal:
        """Return the rows at the epoch's times, which are one fewer than `signal` has."""
        lag_steps = (signal.onset_s + TRIAL_S - signal.history_end_s) / EPOCH_STEP_S
        aligned = signal.values[:-1] * (1 - lag_steps) + signal.values[1:] * lag_steps
        return replace(signal, values=aligned)


class BaselineCorrection:
    """Subtract each column's mean before the onset."""

    def process(self, signal: TrialSignal) -> TrialSignal:
        """Correct an epoch whose first `BASELINE_ROW_COUNT` rows are the baseline."""
        baseline = signal.values[:BASELINE_ROW_COUNT].mean(axis=0)
        return replace(signal, values=signal.values - baseline)


@dataclass(frozen=True)
class BadChannelInterpolation:
    """Replace each bad channel by the mean of its nearest good ones."""

    spatial_correction: SpatialCorrection

    def process(self, signal: TrialSignal) -> TrialSignal:
        """Interpolate HbO and HbR separately."""
        by_chromophore = signal.values.reshape(len(signal.values), 2, -1)
        interpolated = self.spatial_correction.interpolate_bad_channels(by_chromophore, signal.good_channels)
        return replace(signal, values=interpolated.reshape(signal.values.shape))
