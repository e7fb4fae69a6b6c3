"""Score a saliency model against the recorded fixations on a set of images, for `affectloop score-saliency`."""

from collections.abc import Iterator, Sequence

import numpy as np

from affectloop.core.array_types import Float32Array, Float64Array
from affectloop.core.errors import ImageError
from affectloop.core.images.fixations import compute_fixation_map
from affectloop.core.images.image_set import open_image
from affectloop.retrieval.models.image_encoder import ImageEncoder
from affectloop.retrieval.models.saliency_maps import compute_density, resize_map
from affectloop.retrieval.saliency.fixation_dataset import FixatedImage
from affectloop.retrieval.saliency.metrics import score_saliency_map

_BASELINE_CELLS_PER_SIDE = 64
_BASELINE_BLUR_CELLS = 3.0
_BASELINE_FLOOR = 1e-3  # relative to a map's maximum, so that its logarithm is finite

_ScoredImage = tuple[FixatedImage, Float64Array, dict[str, float]]


def score_images(encoder: ImageEncoder | None, images: Sequence[FixatedImage]) -> Iterator[_ScoredImage]:
    """Predict the fixation density of each image, and score it against the image's fixations.

    The fixations on the other images are the baseline of the information gain and the negatives of the shuffled AUC.

    Parameters
    ----------
    encoder
        The saliency model, or None to score the baseline itself.
    images
        The images with their fixations.

    Returns
    -------
    Iterator
        For each of `images` in order: the image, its predicted density, shape (row, column), with a maximum of 1, and
        its scores by metric.

    Raises
    ------
    ImageError
        If there are fewer than two images.
    """
    if len(images) < 2:
        raise ImageError(
            "Scoring needs at least 2 images with fixations, because each is compared with the others, "
            f"but has {len(images)}."
        )
    pooled_fixations = _PooledFixations(images)

    def score_image(index: int, saliency: Float32Array | None) -> _ScoredImage:
        image = images[index]
        size_px = image.fixations.size_px
        baseline = pooled_fixations.compute_baseline(index, size_px)
        if saliency is None:
            predicted = baseline / baseline.max()
        else:
            predicted = compute_density(saliency, size_px).astype(np.float64)
        other_points = pooled_fixations.compute_other_points(index, size_px)
        scores = score_saliency_map(predicted, image.points, image.fixations.px_per_degree, other_points, baseline)
        return image, predicted, scores

    indices = range(len(images))
    if not encoder:
        return (score_image(index, None) for index in indices)

    def score_batch(batch_indices: Sequence[int]) -> list[_ScoredImage]:
        saliency_maps = encoder.predict_saliency([open_image(images[index].path) for index in batch_indices])
        return [score_image(index, saliency) for index, saliency in zip(batch_indices, saliency_maps, strict=True)]

    return encoder.map_batches(score_batch, indices)


class _PooledFixations:
    """The fixations on all images as fractions of each image's size, from which one image at a time is left out."""

    def __init__(self, images: Sequence[FixatedImage]) -> None:
        points_by_image = [(image.points + 0.5) / image.fixations.size_px for image in images]
        self._points = np.vstack(points_by_image)
        self._offsets = np.cumsum([0, *map(len, points_by_image)])
        self._coarse_maps = [_compute_coarse_map(points) for points in points_by_image]
        self._summed_map = np.sum(self._coarse_maps, axis=0)

    def compute_baseline(self, excluded_index: int, size_px: tuple[int, int]) -> Float64Array:
        """Return the summed fixation density of all images but one, at the (width, height) `size_px`."""
        log_density = np.log(self._summed_map - self._coarse_maps[excluded_index])
        return np.exp(resize_map(log_density, size_px), dtype=np.float64)

    def compute_other_points(self, excluded_index: int, size_px: tuple[int, int]) -> Float64Array:
        """Return the (x, y) of the fixations on all images but one, in the pixels of an image of `size_px`."""
        excluded_range = slice(self._offsets[excluded_index], self._offsets[excluded_index + 1])
        other_points = np.delete(self._points, excluded_range, axis=0)
        return np.asarray(other_points * size_px - 0.5)


def _compute_coarse_map(relative_points: Float64Array) -> Float64Array:
    """Blur `relative_points`, whose (x, y) are from 0 to 1, into a positive square map that sums to 1."""
    cell_points = relative_points * _BASELINE_CELLS_PER_SIDE - 0.5
    size = (_BASELINE_CELLS_PER_SIDE, _BASELINE_CELLS_PER_SIDE)
    coarse_map = compute_fixation_map(cell_points, size, _BASELINE_BLUR_CELLS) + _BASELINE_FLOOR
    return np.asarray(coarse_map / coarse_map.sum())
