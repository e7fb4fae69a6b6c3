"""Score the attention that each outlined object received, from the fixations on its image."""

import math

import msgspec
import numpy as np
from PIL import Image, ImageDraw

from affectloop.core.array_types import Float64Array
from affectloop.core.errors import TableError
from affectloop.core.images.fixations import ImageFixations, compute_fixation_map
from affectloop.stimulus.analysis.loaders import ObjectOutline

FIRST_FIXATION_COUNT = 6
_CELLS_PER_DEGREE = 6


class ObjectScore(msgspec.Struct):
    """The attention that one object received.

    Attributes
    ----------
    image
        The name of the object's image.
    name, sentiment, category
        As in `ObjectOutline`.
    attention
        The maximum of the fixation map inside the outline, from 0 to 1.
    first_fixation_fractions
        For n from 1 to `FIRST_FIXATION_COUNT`, the fraction of viewings whose nth fixation is inside the outline.
    image_object_count
        The number of outlined objects in the image.
    """

    image: str
    name: str
    sentiment: str
    category: str
    attention: float
    first_fixation_fractions: list[float]
    image_object_count: int


def compute_cell_size_px(image_fixations: ImageFixations) -> int:
    """Return the cell size for an image's fixation map: about 1/6°, which loses no detail of a map with σ = 1°."""
    return max(1, math.floor(image_fixations.px_per_degree / _CELLS_PER_DEGREE))


def compute_image_fixation_map(image_fixations: ImageFixations, cell_size_px: int) -> Float64Array:
    """Sum a Gaussian with σ = 1° at each fixation of every viewing of an image.

    Returns
    -------
    density : shape (row, column)
        In square cells of `cell_size_px`, scaled to a maximum of 1.
    """
    points_px = np.vstack(image_fixations.viewings)
    return compute_fixation_map(points_px, image_fixations.size_px, image_fixations.px_per_degree, cell_size_px)


def score_objects(
    image_fixations: ImageFixations, outlines: list[ObjectOutline], predicted_map: Float64Array | None = None
) -> list[ObjectScore]:
    """Return the score of each outlined object in one image.

    Parameters
    ----------
    image_fixations
        The fixations on the image.
    outlines
        The image's objects.
    predicted_map : shape (height, width)
        A saliency map at the image's size, with a maximum of 1. If given, it replaces the fixation map.

    Raises
    ------
    TableError
        If an outline lies outside the image, or its corners are fractions instead of pixels.
    """
    if predicted_map is None:
        cell_size_px = compute_cell_size_px(image_fixations)
        density = compute_image_fixation_map(image_fixations, cell_size_px)
    else:
        cell_size_px = 1
        density = predicted_map
    first_fixations = _stack_first_fixations(image_fixations.viewings)
    scores = []
    for outline in outlines:
        corners_px = _scale_corners(outline, image_fixations)
        inside_mask = _compute_inside_mask(first_fixations, corners_px)
        score = ObjectScore(
            image=image_fixations.image,
            name=outline.name,
            sentiment=outline.sentiment,
            category=outline.category,
            attention=_find_maximum_inside(density, corners_px / cell_size_px),
            first_fixation_fractions=inside_mask.mean(axis=0).tolist(),
            image_object_count=len(outlines),
        )
        scores.append(score)
    return scores


def _stack_first_fixations(viewings: list[Float64Array]) -> Float64Array:
    """Return x and y of each viewing's first fixations, shape (viewing, fixation, 2), padded with NaN."""
    first_fixations = np.full((len(viewings), FIRST_FIXATION_COUNT, 2), np.nan)
    for row, viewing in zip(first_fixations, viewings, strict=True):
        row[: len(viewing)] = viewing[:FIRST_FIXATION_COUNT]
    return first_fixations


def _scale_corners(outline: ObjectOutline, image_fixations: ImageFixations) -> Float64Array:
    """Return the corners of `outline` in the fixations' pixels. Raise TableError if it covers none of the image."""
    size_px = image_fixations.size_px
    corners_px: Float64Array = outline.corners * np.divide(size_px, outline.reference_size_px or size_px)
    is_fractional = corners_px.max() <= 1
    is_right_or_below = (corners_px.min(axis=0) >= size_px).any()
    is_left_or_above = (corners_px.max(axis=0) < 0).any()
    if is_fractional or is_right_or_below or is_left_or_above:
        width_px, height_px = size_px
        raise TableError(
            f"An outline for {image_fixations.image} covers none of its {width_px} × {height_px} pixels. Give the "
            "corners in pixels."
        )
    return corners_px


def _find_maximum_inside(density: Float64Array, corners: Float64Array) -> float:
    """Return the maximum of `density` inside a polygon whose `corners` are x and y in cells, or 0 if it has no cell."""
    row_count, column_count = density.shape
    mask = Image.new("1", (column_count, row_count))
    ImageDraw.Draw(mask).polygon(corners.ravel().tolist(), fill=1, outline=1)
    return float(density[np.asarray(mask)].max(initial=0.0))


def _compute_inside_mask(points: Float64Array, corners: Float64Array) -> Float64Array:
    """Return 1 for each of `points`, shape (..., 2), that is inside the polygon `corners`, and 0 for the others.

    A point is inside if a ray from it to the right crosses an odd number of edges.
    """
    x = points[..., :1]
    y = points[..., 1:]
    x0, y0 = corners.T
    x1, y1 = np.roll(corners, 1, axis=0).T
    is_level_with_edge = (y0 > y) != (y1 > y)
    is_left_of_edge = ((x - x0) * (y1 - y0) < (x1 - x0) * (y - y0)) == (y1 > y0)
    crossing_count = (is_level_with_edge & is_left_of_edge).sum(axis=-1)
    inside_mask: Float64Array = crossing_count % 2.0
    return inside_mask
