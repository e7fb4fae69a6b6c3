"""Analysis of variance with repeated measures on every factor, for the report's tests of valence."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc

from affectloop.core.array_types import Float64Array

_RELATIVE_ERROR_TOLERANCE = 1e-20  # a smaller fraction of the total sum of squares is rounding error


class AnovaEffect(NamedTuple):
    """The F test of one main effect or interaction.

    Attributes
    ----------
    degrees_of_freedom
        Those of the effect and those of its error term.
    corrected_p_value
        The p value with the correction of Greenhouse and Geisser (1959) for unequal variances of the differences.
    """

    f_statistic: float
    degrees_of_freedom: tuple[int, int]
    p_value: float
    corrected_p_value: float
    partial_eta_squared: float


def compute_repeated_measures_anova(
    cell_means: Float64Array, factors: Sequence[str]
) -> dict[tuple[str, ...], AnovaEffect]:
    """Test every main effect and interaction of a design in which each participant has every cell.

    Parameters
    ----------
    cell_means : shape (participant, level of the first factor, level of the second factor, ...)
        Each participant's mean in each cell.
    factors
        The names of the factors, in the order of the axes after the first.

    Returns
    -------
    effects
        The tests by the names of their factors, main effects first. An effect that is the same in all participants
        has no error term and is omitted.
    """
    effects = {}
    for factor_count in range(1, len(factors) + 1):
        for effect_factors in itertools.combinations(factors, factor_count):
            is_in_effect = [factor in effect_factors for factor in factors]
            effect = _compute_effect(cell_means, is_in_effect)
            if effect is not None:
                effects[effect_factors] = effect
    return effects


def _compute_effect(cell_means: Float64Array, is_in_effect: Sequence[bool]) -> AnovaEffect | None:
    """Test the effect of the factors that `is_in_effect` marks, or return None if it has no error term."""
    contrast_scores = _compute_contrast_scores(cell_means, is_in_effect)
    participant_count, effect_df = contrast_scores.shape
    error_df = effect_df * (participant_count - 1)
    mean_scores = contrast_scores.mean(axis=0)
    deviations = contrast_scores - mean_scores
    scatter_matrix = deviations.T @ deviations
    effect_sum_of_squares = participant_count * float(mean_scores @ mean_scores)
    error_sum_of_squares = float(np.trace(scatter_matrix))
    if error_sum_of_squares <= _RELATIVE_ERROR_TOLERANCE * float((cell_means**2).sum()):
        return None
    f_statistic = effect_sum_of_squares / effect_df / (error_sum_of_squares / error_df)
    epsilon = error_sum_of_squares**2 / (effect_df * float((scatter_matrix**2).sum()))  # Greenhouse and Geisser's
    return AnovaEffect(
        f_statistic=f_statistic,
        degrees_of_freedom=(effect_df, error_df),
        p_value=float(fdtrc(effect_df, error_df, f_statistic)),
        corrected_p_value=float(fdtrc(effect_df * epsilon, error_df * epsilon, f_statistic)),
        partial_eta_squared=effect_sum_of_squares / (effect_sum_of_squares + error_sum_of_squares),
    )


def _compute_contrast_scores(cell_means: Float64Array, is_in_effect: Sequence[bool]) -> Float64Array:
    """Project each participant's cells onto an effect's orthonormal contrasts, giving shape (participant, contrast)."""
    level_counts = cell_means.shape[1:]
    contrast_matrix: Float64Array = np.ones((1, 1))
    for level_count, is_contrast in zip(level_counts, is_in_effect, strict=True):
        factor_basis = _build_factor_basis(level_count, is_contrast)
        contrast_matrix = np.asarray(np.kron(contrast_matrix, factor_basis), np.float64)
    return cell_means.reshape(len(cell_means), -1) @ contrast_matrix


def _build_factor_basis(level_count: int, is_contrast: bool) -> Float64Array:
    """Return orthonormal columns that span all contrasts between a factor's levels, or else their mean."""
    left_singular_vectors = np.linalg.svd(np.ones((level_count, 1))).U
    columns = np.asarray(left_singular_vectors, np.float64)
    return columns[:, 1:] if is_contrast else columns[:, :1]
