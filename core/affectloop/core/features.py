"""The time grid of an epoch, and the features that acquisition computes from it for the decoder.

As in the paper by Ruotsalo and colleagues, the features are each channel's mean HbO in three 4 s windows after the
onset, less its mean over the 5 s before the onset.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # importing NumPy is slow, and most users of this module need only its constants
    from affectloop.core.array_types import Float64Array

BASELINE_S = 5.0
WINDOW_S = 4.0
WINDOW_COUNT = 3
TRIAL_S = WINDOW_COUNT * WINDOW_S
EPOCH_STEP_S = 0.5
BASELINE_ROW_COUNT = round(BASELINE_S / EPOCH_STEP_S)
EPOCH_ROW_COUNT = round((BASELINE_S + TRIAL_S) / EPOCH_STEP_S)


def compute_features(hbo: Float64Array) -> Float64Array:
    """Compute the mean of each channel in each window.

    Parameters
    ----------
    hbo : shape (`EPOCH_ROW_COUNT`, channel)
        A baseline-corrected epoch in µM.

    Returns
    -------
    shape (window × channel,)
        The means in µM, in the order of `build_feature_names`.
    """
    windows = hbo[BASELINE_ROW_COUNT:].reshape(WINDOW_COUNT, -1, hbo.shape[1])
    means: Float64Array = windows.mean(axis=1)
    return means.ravel()


def build_feature_names(channel_names: Iterable[str]) -> list[str]:
    """Return names like "S1_D1_w1": all of `channel_names` for the first window, then for each later window."""
    channel_names = list(channel_names)
    feature_names: list[str] = []
    for window_number in range(1, WINDOW_COUNT + 1):
        feature_names.extend(f"{channel_name}_w{window_number}" for channel_name in channel_names)
    return feature_names
