"""The modified Beer-Lambert law, which converts optical density to haemoglobin in both signal chains.

For each channel and wavelength, ``density = distance × pathlength_factor × (ε_HbO × HbO + ε_HbR × HbR)``, where ε is an
extinction coefficient. Two wavelengths give two equations, which are solved for HbO and HbR.
"""

import functools
import importlib.util
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.io import loadmat

from affectloop.acquisition.stages.chunk import Chunk
from affectloop.acquisition.stages.jit import compile_with_numba
from affectloop.core.array_types import Float64Array

# ln 10 converts to natural-log density, and 1e-6 converts from per M to per µM. MNE rounds ln 10 to 2.303, and the same
# rounding keeps results comparable with MNE's to the last digits.
_EXTINCTION_SCALE = 2.303e-6


@functools.cache
def _load_extinction_coefficients() -> Float64Array:
    """Load MNE's table, whose columns are the wavelength in nm and the extinction of HbO and of HbR in 1/(cm M)."""
    spec = importlib.util.find_spec("mne")  # importing MNE is slow
    assert spec and spec.origin
    table_path = Path(spec.origin).parent / "data" / "extinction_coef.mat"
    return np.asarray(loadmat(table_path)["extinct_coef"], np.float64)


def compute_absorption(
    wavelengths_nm: Float64Array, distances_mm: Float64Array, pathlength_factor: float
) -> Float64Array:
    """Compute each channel's matrix that converts HbO and HbR in µM to natural-log optical density.

    Parameters
    ----------
    wavelengths_nm : shape (channel, wavelength)
        The two wavelengths of each channel.
    distances_mm : shape (channel,)
        The source-detector distances.
    pathlength_factor
        The ratio of the light's path length to the source-detector distance.

    Returns
    -------
    shape (channel, wavelength, chromophore)
        Optical density per µM.
    """
    table = _load_extinction_coefficients()
    hbo_extinction = np.interp(wavelengths_nm, table[:, 0], table[:, 1])
    hbr_extinction = np.interp(wavelengths_nm, table[:, 0], table[:, 2])
    extinction_per_cm_molar = np.stack([hbo_extinction, hbr_extinction], axis=-1)
    pathlengths_cm = distances_mm / 10 * pathlength_factor
    return extinction_per_cm_molar * _EXTINCTION_SCALE * pathlengths_cm[:, None, None]


@dataclass(frozen=True)
class BeerLambert:
    """Convert changes in optical density (natural log) to HbO and HbR in µM (Delpy et al., 1988).

    Attributes
    ----------
    unmixing : shape (channel, chromophore, wavelength)
        The inverses of the matrices of `compute_absorption`. Each channel has its own, because each LED has its own
        wavelength. With the absorption matrices themselves, the stage converts haemoglobin to optical density.
    """

    unmixing: Float64Array

    def process(self, density: Chunk) -> Chunk:
        """Convert the values of `density`, and keep its times."""
        return Chunk(density.times, self.convert_values(density.values))

    def convert_values(self, values: Float64Array) -> Float64Array:
        """Return the converted copy of `values`, which has shape (sample, column) and the columns of a `Chunk`."""
        return _apply_channel_matrices(values, self.unmixing)


@compile_with_numba
def _apply_channel_matrices(values: Float64Array, matrices: Float64Array) -> Float64Array:
    """Multiply each channel's two columns by its matrix in `matrices`, of shape (channel, 2, 2)."""
    converted = np.empty_like(values)
    channel_count = len(matrices)
    for row in range(len(values)):
        for channel in range(channel_count):
            first = values[row, channel]
            second = values[row, channel_count + channel]
            converted[row, channel] = matrices[channel, 0, 0] * first + matrices[channel, 0, 1] * second
            converted[row, channel_count + channel] = matrices[channel, 1, 0] * first + matrices[channel, 1, 1] * second
    return converted
