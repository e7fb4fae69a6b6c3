"""Deciding which channels are good, for the periodic quality report and for each trial."""

import numpy as np

from affectloop.acquisition.epoch.scalp_coupling import CardiacBand
from affectloop.acquisition.stages.density_history import DensityHistory
from affectloop.acquisition.stages.resampling_buffer import HISTORY_STEP_S
from affectloop.acquisition.stages.warm_up import WarmUpTimer
from affectloop.core.array_types import BoolArray, Float64Array
from affectloop.core.config.settings import SignalSettings
from affectloop.core.events import QUALITY_WINDOW_S, Quality
from affectloop.core.features import BASELINE_S, TRIAL_S

_MIN_REPORT_SPAN_S = 1.0
_TRIAL_COUPLING_WINDOW_S = 30.0


def build_quality_report(
    history: DensityHistory, warm_up: WarmUpTimer, settings: SignalSettings, time_s: float
) -> Quality | None:
    """Measure each channel's scalp coupling over the last `QUALITY_WINDOW_S`.

    Parameters
    ----------
    history
        The stored optical density.
    warm_up
        Gives the remaining warm-up time, which the event includes.
    settings
        `min_sci`, `min_pulse` and `max_gap_s` are used.
    time_s
        The session time at which the window ends.

    Returns
    -------
    Quality or None
        None if `history` has less than one second of signal.
    """
    window = history.get_raw_window(time_s, QUALITY_WINDOW_S)
    if len(window.rows) * HISTORY_STEP_S < _MIN_REPORT_SPAN_S:
        return None
    cardiac_band = CardiacBand(window.rows)
    return Quality(
        time_s=window.end_s,
        sci=cardiac_band.sci.round(3).tolist(),
        peak_power=cardiac_band.compute_peak_power().round(3).tolist(),
        good=_classify_channels(cardiac_band, window.rows, settings).tolist(),
        warm_up_left_s=round(warm_up.compute_remaining_s(window.end_s), 1),
    )


def find_good_channels(history: DensityHistory, settings: SignalSettings, onset_s: float) -> BoolArray:
    """Find the channels that have a valid signal throughout an epoch, and good coupling over the 30 s up to its end.

    Parameters
    ----------
    history
        The stored optical density.
    settings
        `min_sci`, `min_pulse` and `max_gap_s` are used.
    onset_s
        The session time of the trial's onset.

    Returns
    -------
    shape (channel,)
        True for a good channel.
    """
    rows = history.compute_clean_window(onset_s + TRIAL_S, _TRIAL_COUPLING_WINDOW_S).rows
    epoch_row_count = round((BASELINE_S + TRIAL_S) / HISTORY_STEP_S)
    return _classify_channels(CardiacBand(rows), rows[-epoch_row_count:], settings)


def _classify_channels(cardiac_band: CardiacBand, rows: Float64Array, settings: SignalSettings) -> BoolArray:
    """Return a mask of the channels that are coupled in `cardiac_band` and have no NaN in `rows`."""
    is_missing = np.isnan(rows)
    is_gap = is_missing.all(axis=1)
    if is_gap.sum() * HISTORY_STEP_S <= settings.max_gap_s:  # a short gap in every column at once is forward-filled
        is_missing = is_missing[~is_gap]
    channel_count = rows.shape[1] // 2
    missing_counts = is_missing.reshape(-1, channel_count).sum(axis=0)  # over both wavelengths
    is_complete: BoolArray = missing_counts == 0
    return is_complete & cardiac_band.find_coupled_channels(settings.min_sci, settings.min_pulse)
