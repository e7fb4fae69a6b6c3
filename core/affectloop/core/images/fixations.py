"""The fixations on an image and their density map, which gaze analysis and saliency training share."""

import math
from dataclasses import dataclass

import numpy as np

from affectloop.core.array_types import Float64Array


@dataclass(frozen=True)
class ImageFixations:
    """All participants' fixations on one image.

    Attributes
    ----------
    image
        The image's name.
    size_px
        Its (width, height).
    px_per_degree
        The image pixels per degree of visual angle.
    viewings
        For each viewing, the (x, y) of the fixations in image pixels and in time order, shape (fixation, 2).
    """

    image: str
    size_px: tuple[int, int]
    px_per_degree: float
    viewings: list[Float64Array]


def compute_fixation_map(
    points_px: Float64Array, size_px: tuple[int, int], sigma_px: float, cell_px: int = 1
) -> Float64Array:
    """Compute a fixation map as in Fan et al. (2018): the sum of a Gaussian at each fixation, with a maximum of 1.

    Parameters
    ----------
    points_px : shape (fixation, 2)
        The (x, y) of each fixation.
    size_px
        The image's (width, height).
    sigma_px
        The standard deviation of the Gaussians.
    cell_px
        The side length of one cell of the map, in image pixels.

    Returns
    -------
    shape (row, column)
        The map, which is all zeros if there are no fixations.
    """
    width_px, height_px = size_px
    x_px, y_px = points_px.T
    column_weights = _compute_gaussians(x_px, width_px, sigma_px, cell_px)
    row_weights = _compute_gaussians(y_px, height_px, sigma_px, cell_px)
    density: Float64Array = row_weights.T @ column_weights
    return density / density.max() if density.any() else density


def _compute_gaussians(means_px: Float64Array, length_px: int, sigma_px: float, cell_px: int) -> Float64Array:
    """Evaluate a Gaussian around each of `means_px` at the cell centres along one axis, shape (fixation, cell)."""
    cell_count = math.ceil(length_px / cell_px)
    cell_centres_px = (np.arange(cell_count) + 0.5) * cell_px - 0.5
    z_scores = (cell_centres_px - means_px[:, None]) / sigma_px
    gaussians: Float64Array = np.exp(-0.5 * z_scores**2)
    return gaussians
