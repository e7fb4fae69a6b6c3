"""The per-epoch corrections that use nearby channels: bad-channel interpolation and short-channel regression."""

import numpy as np

from affectloop.core.array_types import BoolArray, Float64Array
from affectloop.core.montage import Montage

_MAX_TIED_DISTANCE_RATIO = 1.001  # channels within this ratio of the smallest distance are equally near
_EPSILON = 1e-300  # prevents a division by zero


class SpatialCorrection:
    """Correct channels with the signal of their nearest neighbours in `montage`."""

    def __init__(self, montage: Montage) -> None:
        self._is_short: BoolArray = np.array([channel.is_short for channel in montage.channels])
        self._separations = np.array(montage.compute_channel_separations())

    def interpolate_bad_channels(self, values: Float64Array, is_good: BoolArray) -> Float64Array:
        """Replace each bad channel by the mean of the good channels that are equally nearest to it.

        A long channel is interpolated from long ones and a short channel from short ones, if any of those is good.

        Parameters
        ----------
        values : shape (..., channel)
            The signal or its features.
        is_good : shape (channel,)
            True for a good channel.

        Returns
        -------
        shape (..., channel)
            The interpolated copy of `values`.
        """
        interpolated = values.copy()
        for channel_index in np.flatnonzero(~is_good):
            is_candidate = is_good & (self._is_short == self._is_short[channel_index])
            if not is_candidate.any():
                is_candidate = is_good
            separations = np.where(is_candidate, self._separations[channel_index], np.inf)
            is_nearest = separations <= separations.min() * _MAX_TIED_DISTANCE_RATIO
            interpolated[..., channel_index] = values[..., is_nearest].mean(axis=-1)
        return interpolated

    def regress_short_channels(self, density: Float64Array, is_good: BoolArray) -> Float64Array:
        """Regress the nearest good short channel out of each long channel, per wavelength (Saager and Berger).

        With both channels centred, the residual is ``long - short × sum(short × long) / sum(short²)``.

        Parameters
        ----------
        density : shape (row, 2 × channel)
            Optical density, with the columns of a `Chunk`.
        is_good : shape (channel,)
            True for a good channel.

        Returns
        -------
        shape (row, 2 × channel)
            The residuals of the long channels, and the centred short channels. If no short channel is good, `density`
            itself.
        """
        is_regressor = self._is_short & is_good
        if not is_regressor.any():
            return density
        nearest_indices = np.where(is_regressor, self._separations, np.inf).argmin(axis=1)
        centred = (density - density.mean(axis=0)).reshape(len(density), 2, -1)
        scalp = centred[:, :, nearest_indices]
        slopes = (scalp * centred).sum(axis=0) / np.maximum((scalp * scalp).sum(axis=0), _EPSILON)
        is_long = ~self._is_short
        residuals: Float64Array = (centred - scalp * slopes * is_long).reshape(density.shape)
        return np.ascontiguousarray(residuals)
