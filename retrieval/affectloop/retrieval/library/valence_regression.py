"""Estimate an image's valence from its content, by ridge regression on its mean-pooled and saliency-weighted features.

A library stores the estimate of each image, which is the prior mean of the image's valence if it has no norm.
"""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from affectloop.core.array_types import ByteArray, Float64Array
from affectloop.core.errors import ModelError
from affectloop.core.io.atomic_write import write_atomically
from affectloop.retrieval.library.vector_index import FEATURE_CODEC

FORMAT_VERSION = 1
SHIPPED_VALENCE_MODEL_PATH = Path(__file__).parents[1] / "shipped" / "valence.npz"
_RIDGE_PENALTIES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)  # relative to the total variance of the features
_MAX_FOLD_COUNT = 10


class ValenceRegressionModel(NamedTuple):
    """A linear model of valence on the scale of -1 to 1.

    Attributes
    ----------
    weights : shape (4096,)
        The coefficients of the mean-pooled and then of the saliency-weighted features, each scaled to a unit vector.
    intercept
        The constant term.
    error_sd
        The root mean square error on themes that the model was not trained on.
    """

    weights: Float64Array
    intercept: float
    error_sd: float

    def estimate_valence(self, mean_pooled_features: ByteArray, saliency_weighted_features: ByteArray) -> Float64Array:
        """Estimate the valence, from -1 to 1, of one image or of several.

        Parameters
        ----------
        mean_pooled_features, saliency_weighted_features : shape (2048,) or (image, 2048)
            The features as `FEATURE_CODEC` encodes them.

        Returns
        -------
        shape () or (image,)
        """
        design_matrix = _build_design_matrix(mean_pooled_features, saliency_weighted_features)
        estimates = design_matrix @ self.weights + self.intercept
        return np.asarray(np.clip(estimates, -1, 1))

    def write(self, path: Path) -> None:
        """Write the model atomically to the .npz file at `path`, with its weights in single precision."""
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            weights = self.weights.astype(np.float32)
            np.savez(file, version=FORMAT_VERSION, weights=weights, intercept=self.intercept, error_sd=self.error_sd)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the model at `path`, or raise a `ModelError` if the file is invalid or has a newer format."""
        try:
            with path.open("rb") as file, np.load(file) as archive:
                if archive["version"] > FORMAT_VERSION:
                    raise ModelError(f"{path} is from a newer affectloop. Upgrade this one.")
                weights = archive["weights"].reshape(2 * FEATURE_CODEC.dimension).astype(np.float64)
                return cls(weights, float(archive["intercept"]), float(archive["error_sd"]))
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise ModelError(f"{path} is not a readable file from `affectloop train valence`. Name one.") from error


def _build_design_matrix(mean_pooled_features: ByteArray, saliency_weighted_features: ByteArray) -> Float64Array:
    """Concatenate the unit vectors of both kinds of features, to shape (..., 4096)."""
    mean_pooled_vectors = FEATURE_CODEC.to_unit_vectors(mean_pooled_features)
    saliency_weighted_vectors = FEATURE_CODEC.to_unit_vectors(saliency_weighted_features)
    return np.concatenate([mean_pooled_vectors, saliency_weighted_vectors], axis=-1, dtype=np.float64)


def fit_valence_regression(
    mean_pooled_features: ByteArray, saliency_weighted_features: ByteArray, valence: Float64Array, themes: Sequence[str]
) -> tuple[ValenceRegressionModel, Float64Array]:
    """Fit a valence model, with the ridge penalty that has the least error in cross-validation by theme.

    Parameters
    ----------
    mean_pooled_features, saliency_weighted_features : shape (image, 2048)
        The features as `FEATURE_CODEC` encodes them.
    valence : shape (image,)
        The rated valence, from -1 to 1.
    themes
        The theme of each image. All images of one theme are in the same fold.

    Returns
    -------
    model
        The model, fitted to all images.
    held_out_estimates : shape (image,)
        Each image's estimate by a model that was fitted without its theme.
    """
    from sklearn.linear_model import Ridge

    design_matrix = _build_design_matrix(mean_pooled_features, saliency_weighted_features)
    penalties = np.array(_RIDGE_PENALTIES) * design_matrix.var(axis=0).sum()
    estimates_by_penalty = _compute_held_out_estimates(design_matrix, valence, themes, penalties)
    mean_squared_errors = np.mean((estimates_by_penalty - valence[:, None]) ** 2, axis=0)
    best_penalty_index = int(mean_squared_errors.argmin())
    ridge = Ridge(penalties[best_penalty_index]).fit(design_matrix, valence)
    held_out_estimates = estimates_by_penalty[:, best_penalty_index]
    # Ridge regression shrinks toward the training mean, which is positive in most rated sets but need not be in a
    # library. Subtracting the expected estimate of a neutral image makes it shrink toward 0 instead.
    _, neutral_offset = np.polyfit(valence, held_out_estimates, 1)
    held_out_estimates = held_out_estimates - neutral_offset
    error_sd = float(np.sqrt(np.mean((held_out_estimates - valence) ** 2)))
    model = ValenceRegressionModel(ridge.coef_, float(ridge.intercept_ - neutral_offset), error_sd)
    return model, held_out_estimates


def _compute_held_out_estimates(
    design_matrix: Float64Array, valence: Float64Array, themes: Sequence[str], penalties: Float64Array
) -> Float64Array:
    """Return the held-out estimate of each image under each of `penalties`, shape (image, penalty)."""
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import GroupKFold

    estimates = np.empty((len(valence), len(penalties)))
    fold_count = min(_MAX_FOLD_COUNT, len(set(themes)))
    for train_indices, test_indices in GroupKFold(fold_count).split(design_matrix, groups=themes):
        # Ridge takes one penalty per target, so one fit to repeated targets covers all penalties.
        repeated_targets = np.repeat(valence[train_indices, None], len(penalties), axis=1)
        ridge = Ridge(penalties).fit(design_matrix[train_indices], repeated_targets)
        estimates[test_indices] = ridge.predict(design_matrix[test_indices])
    return estimates
