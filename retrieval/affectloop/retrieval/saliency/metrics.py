"""Score one saliency map by the nine metrics that Fan et al. (2018) report, as Bylinskii et al. (2019) define them.

The three areas under the ROC curve (AUC) and the earth mover's distance (EMD) are exact: where the MIT benchmark's code
samples random pixels and steps through thresholds, this module uses all of them.
"""

import numpy as np
from scipy.spatial.distance import cdist

from affectloop.core.array_types import Float64Array, IntArray
from affectloop.core.images.fixations import compute_fixation_map
from affectloop.retrieval.models.saliency_maps import resize_map

SALIENCY_METRICS = ("auc_judd", "auc_borji", "sauc", "nss", "ig", "cc", "sim", "emd", "kl")
_EPSILON = float(np.finfo(np.float64).eps)
_EMD_CELL_PX = 32
_MAX_EMD_CELLS_PER_SIDE = 48


def score_saliency_map(
    saliency: Float64Array,
    points: Float64Array,
    sigma_px: float,
    other_image_points: Float64Array,
    baseline: Float64Array,
) -> dict[str, float]:
    """Compare the predicted fixation density of one image with the fixations on it.

    Parameters
    ----------
    saliency : shape (row, column)
        The predicted density at the image's size, at any scale.
    points : shape (fixation, 2)
        The (x, y) in pixels of the fixations inside the image.
    sigma_px
        The Gaussian blur of the observed fixation map: one degree of visual angle.
    other_image_points : shape (fixation, 2)
        The fixations on other images, scaled to this one. They are the negatives of the shuffled AUC.
    baseline : shape (row, column)
        An image-independent density, over which the information gain is measured.

    Returns
    -------
    dict
        The value of each of `SALIENCY_METRICS`. Lower is better for "emd" and "kl", and higher for the others.
    """
    row_count, column_count = saliency.shape
    predicted = _normalize_sum(saliency)
    observed = _normalize_sum(compute_fixation_map(points, (column_count, row_count), sigma_px))
    fixated_indices = _to_flat_indices(points, saliency.shape)
    shuffled_indices = _to_flat_indices(other_image_points, saliency.shape)
    fixated_values = predicted.flat[fixated_indices]
    baseline_values = _normalize_sum(baseline).flat[fixated_indices]
    information_gains = np.log2(fixated_values + _EPSILON) - np.log2(baseline_values + _EPSILON)
    predicted_sd = predicted.std() + _EPSILON
    standardized = (predicted - predicted.mean()) / predicted_sd
    return {
        "auc_judd": _compute_judd_auc(fixated_values, np.delete(predicted, fixated_indices)),
        "auc_borji": _compute_auc(fixated_values, predicted.ravel()),
        "sauc": _compute_auc(fixated_values, predicted.flat[shuffled_indices]),
        "nss": float(standardized.flat[fixated_indices].mean()),
        "ig": float(information_gains.mean()),
        "cc": float(np.mean(standardized * observed) / observed.std()),
        "sim": float(np.minimum(predicted, observed).sum()),
        "emd": _compute_emd(predicted, observed),
        "kl": float(np.sum(observed * np.log(_EPSILON + observed / (predicted + _EPSILON)))),
    }


def _normalize_sum(values: Float64Array) -> Float64Array:
    """Scale `values` to a sum of 1."""
    return np.asarray(values / values.sum(dtype=np.float64), np.float64)


def _to_flat_indices(points: Float64Array, shape: tuple[int, ...]) -> IntArray:
    """Return the flat index of the pixel nearest to each (x, y) of `points`, in a map of `shape`."""
    columns, rows = points.round().astype(np.int64).T
    return np.asarray(np.ravel_multi_index((rows, columns), shape, mode="clip"))


def _compute_auc(fixated_values: Float64Array, negative_values: Float64Array) -> float:
    """Compute the ROC AUC: the probability that a fixated value exceeds a negative one, with ties counting half.

    scikit-learn's `roc_auc_score` gives the same value, but takes 21 to 90 times as long.
    """
    negative_values = np.sort(negative_values)
    lower_counts = np.searchsorted(negative_values, fixated_values, "left")
    lower_or_equal_counts = np.searchsorted(negative_values, fixated_values, "right")
    return float(np.mean(lower_counts + lower_or_equal_counts) / 2 / len(negative_values))


def _compute_judd_auc(fixated_values: Float64Array, negative_values: Float64Array) -> float:
    """Compute AUC-Judd, whose ROC curve has a vertex at each fixated value and is linear between them."""
    thresholds = np.unique(fixated_values)[::-1]
    true_positive_rates = _compute_positive_rates(fixated_values, thresholds)
    false_positive_rates = _compute_positive_rates(negative_values, thresholds)
    return float(np.trapezoid(true_positive_rates, false_positive_rates))


def _compute_positive_rates(values: Float64Array, thresholds: Float64Array) -> list[float]:
    """Return the fraction of `values` that reach each of the descending `thresholds`, between end points 0 and 1."""
    lower_counts = np.searchsorted(np.sort(values), thresholds)
    rates = 1 - lower_counts / len(values)
    return [0, *rates, 1]


def _compute_emd(predicted: Float64Array, observed: Float64Array) -> float:
    """Compute the earth mover's distance between two maps that sum to 1, in cells.

    A cell is 32 pixels wide, or 1/48 of the longer side of an image that is larger than 1,536 pixels.
    """
    from ot import emd2

    cell_px = max(_EMD_CELL_PX, max(predicted.shape) / _MAX_EMD_CELLS_PER_SIDE)
    row_count, column_count = (max(1, int(np.ceil(side_px / cell_px))) for side_px in predicted.shape)
    coarse_predicted = _downsample_distribution(predicted, (column_count, row_count))
    coarse_observed = _downsample_distribution(observed, (column_count, row_count))
    # The mass that both maps have in a cell need not move, so only their difference is transported.
    surplus = (coarse_predicted - coarse_observed).ravel()
    is_source = surplus > 0
    is_sink = surplus < 0
    moved_mass = surplus[is_source].sum()
    if moved_mass < 1e-9:
        return 0.0
    cell_coordinates = np.indices((row_count, column_count)).reshape(2, -1).T
    costs = cdist(cell_coordinates[is_source], cell_coordinates[is_sink])
    mean_distance = emd2(_normalize_sum(surplus[is_source]), _normalize_sum(surplus[is_sink]), costs, numItermax=10**7)
    return float(moved_mass * mean_distance)


def _downsample_distribution(distribution: Float64Array, size: tuple[int, int]) -> Float64Array:
    """Reduce `distribution` by area average to the (width, height) `size`, and scale it to a sum of 1."""
    unit_mean_map = (distribution * distribution.size).astype(np.float32)
    coarse_map = resize_map(unit_mean_map, size, use_area_average=True)
    return _normalize_sum(coarse_map.astype(np.float64))
