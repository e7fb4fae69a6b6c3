"""Infer each image's valence for a participant from decoded trials. Search and recommendation rank by the result.

The prior is normal, centred on the image's norm, or else on the estimate from its content. A trial is evidence of the
sign of the valence that the participant felt, so it updates the distribution of its image by Bayes's rule. The
resulting shift propagates to the image's nearest neighbours, by a correlation that grows with their similarity.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr

from affectloop.core.array_types import Float32Array, Float64Array, IntArray
from affectloop.core.images.valence_scale import NEUTRAL_VALENCE_THRESHOLD
from affectloop.retrieval.library.reader import LibrarySnapshot
from affectloop.retrieval.library.vector_index import select_top_k

INDIVIDUAL_RATING_SD = 0.37  # of one rater around the norm: the mean over OASIS's images, on the scale of -1 to 1
NEIGHBOUR_COUNT = 200
_NEIGHBOUR_CACHE_SIZE = 20_000
_MAX_LOG_LIKELIHOOD_RATIO = 30


class ValenceDistribution(NamedTuple):
    """The distribution of each image's valence on the scale of -1 to 1. Each array has shape (row,), or is a scalar.

    Attributes
    ----------
    mean, sd
        The mean and the standard deviation.
    p_negative, p_positive
        The probabilities that the valence is below and above the neutral band, ±`NEUTRAL_VALENCE_THRESHOLD`.
    """

    mean: Float32Array
    sd: Float32Array
    p_negative: Float32Array
    p_positive: Float32Array

    def select_rows(self, rows: IntArray | int) -> ValenceDistribution:
        """Return the distributions of `rows`. The fields are scalars if `rows` is a single row."""
        return ValenceDistribution(*(field[rows] for field in self))

    def compute_class_agreement(self, other: ValenceDistribution) -> Float32Array:
        """Compute each row's probability of the same class as `other`: both negative, both neutral or both positive."""
        p_neutral = 1 - other.p_negative - other.p_positive
        return (
            p_neutral
            + (other.p_negative - p_neutral) * self.p_negative
            + (other.p_positive - p_neutral) * self.p_positive
        )

    def compute_target_closeness(self, target_valence: float) -> Float32Array:
        """Compute 1 minus half the distance of each row's mean from `target_valence`: 1 if equal, 0 if opposite."""
        return np.asarray(1 - np.abs(self.mean - np.float32(target_valence)) / 2)


class TrialEvidence(NamedTuple):
    """The library row of a trial's image, and the trial's log likelihood ratio of positive to negative valence."""

    row: int
    log_likelihood_ratio: float


def apply_likelihood_ratio(
    mean: Float64Array, sd: Float64Array, log_likelihood_ratio: Float64Array | float = 0.0
) -> ValenceDistribution:
    """Update normal distributions of valence with evidence of its sign.

    Parameters
    ----------
    mean, sd : shape (row,) or ()
        The parameters of the normal priors.
    log_likelihood_ratio
        The density above 0 is multiplied by its exponential, relative to the density below 0. 0 gives the prior.

    Returns
    -------
    ValenceDistribution
        The exact moments and class probabilities of the posteriors, in single precision.
    """
    z = mean / sd
    positive_weight = expit(log_likelihood_ratio)
    negative_weight = expit(np.negative(log_likelihood_ratio))
    normalizer = positive_weight * ndtr(z) + negative_weight * ndtr(-z)
    standardized_shift = np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi) * (positive_weight - negative_weight) / normalizer
    p_negative = negative_weight * ndtr(-z - NEUTRAL_VALENCE_THRESHOLD / sd) / normalizer
    p_positive = positive_weight * ndtr(z - NEUTRAL_VALENCE_THRESHOLD / sd) / normalizer
    posterior_sd = sd * np.sqrt(np.maximum(1 - standardized_shift * (standardized_shift + z), 0))
    posterior_mean = mean + sd * standardized_shift
    return ValenceDistribution(
        mean=np.asarray(posterior_mean, np.float32),
        sd=np.asarray(posterior_sd, np.float32),
        p_negative=np.asarray(p_negative, np.float32),
        p_positive=np.asarray(p_positive, np.float32),
    )


class _EvidenceByImage(NamedTuple):
    """Trials summed by image. Each array has shape (image,), over the images that have a non-zero ratio."""

    rows: IntArray
    ratio_sums: Float64Array
    squared_ratio_sums: Float64Array


def _sum_evidence_by_image(trials: Iterable[TrialEvidence]) -> _EvidenceByImage | None:
    """Sum the log likelihood ratios of `trials`, and their squares, by image. Return None if every ratio is 0."""
    ratio_sums: dict[int, float] = defaultdict(float)
    squared_ratio_sums: dict[int, float] = defaultdict(float)
    for row, log_likelihood_ratio in trials:
        if log_likelihood_ratio:
            ratio_sums[row] += log_likelihood_ratio
            squared_ratio_sums[row] += log_likelihood_ratio**2
    if not ratio_sums:
        return None
    return _EvidenceByImage(
        rows=np.array(list(ratio_sums)),
        ratio_sums=np.clip(list(ratio_sums.values()), -_MAX_LOG_LIKELIHOOD_RATIO, _MAX_LOG_LIKELIHOOD_RATIO),
        squared_ratio_sums=np.array(list(squared_ratio_sums.values())),
    )


class ValencePosteriorModel:
    """The valence prior of a library snapshot, and its update by decoded trials. Any thread may use it.

    Parameters
    ----------
    library
        The snapshot.
    correlation
        The correlation between the deviations from the prior of two images with equal features. With 0, a trial
        updates only its own image.

    Attributes
    ----------
    prior
        The distribution of every row before any trial.
    unrated_sd
        The prior's standard deviation for an image without a norm, which includes the regression's error.
    get_nearest_neighbours
        `_find_nearest_neighbours` with a cache. Calling it in advance makes a later `compute_posterior` faster.
    """

    def __init__(self, library: LibrarySnapshot, correlation: float = 1.0) -> None:
        self.library = library
        self._correlation = correlation
        self.get_nearest_neighbours = functools.lru_cache(_NEIGHBOUR_CACHE_SIZE)(self._find_nearest_neighbours)
        has_norm = ~np.isnan(library.valence)
        self.unrated_sd = float(np.hypot(INDIVIDUAL_RATING_SD, library.valence_model.error_sd))
        prior_mean = np.where(has_norm, library.valence, library.estimated_valence)
        prior_sd = np.where(has_norm, INDIVIDUAL_RATING_SD, self.unrated_sd)
        self.prior = apply_likelihood_ratio(prior_mean, prior_sd)

    def compute_posterior(self, trials: Iterable[TrialEvidence]) -> ValenceDistribution:
        """Compute the distribution of every row given `trials`. It is `prior` itself if every ratio is 0."""
        evidence = _sum_evidence_by_image(trials)
        if evidence is None:
            return self.prior
        affected_rows, affected_posterior = self._update_affected_rows(evidence)
        posterior = ValenceDistribution(*(field.copy() for field in self.prior))
        for posterior_field, affected_field in zip(posterior, affected_posterior, strict=True):
            posterior_field[affected_rows] = affected_field
        return posterior

    def _compute_direct_effects(self, evidence: _EvidenceByImage) -> tuple[Float64Array, Float64Array]:
        """Compute the effect of each image's own trials on its distribution.

        Returns
        -------
        standardized_shifts : shape (image,)
            The change of the mean, in prior standard deviations.
        explained_variance : shape (image,)
            The fraction of the variance that the trials are expected to remove, whatever their sign.
        """
        prior = self.prior.select_rows(evidence.rows)
        mean = prior.mean.astype(np.float64)
        sd = prior.sd.astype(np.float64)
        posterior = apply_likelihood_ratio(mean, sd, evidence.ratio_sums)
        standardized_shifts = (posterior.mean - prior.mean) / sd
        explained_variance = 2 / np.pi * np.exp(-((mean / sd) ** 2)) * np.tanh(evidence.squared_ratio_sums / 4)
        return standardized_shifts, explained_variance

    def _update_affected_rows(self, evidence: _EvidenceByImage) -> tuple[IntArray, ValenceDistribution]:
        """Return the rows of the images with trials and of their neighbours, and the posterior of those rows."""
        standardized_shifts, explained_variance = self._compute_direct_effects(evidence)

        # An edge leads from an image with trials to one of its neighbours. The edge arrays have shape (edge,).
        neighbourhoods = map(self.get_nearest_neighbours, evidence.rows.tolist())
        neighbour_rows, neighbour_correlations = zip(*neighbourhoods, strict=True)
        image_count = len(evidence.rows)
        edge_sources = np.repeat(np.arange(image_count), list(map(len, neighbour_rows)))
        edge_correlations = np.concatenate(neighbour_correlations)
        edge_variances = explained_variance[edge_sources]
        all_rows = np.concatenate([evidence.rows, *neighbour_rows])
        affected_rows, affected_indices = np.unique(all_rows, return_inverse=True)
        trial_indices = affected_indices[:image_count]
        edge_targets = affected_indices[image_count:]

        def sum_by_affected_row(edge_values: Float64Array) -> Float64Array:
            return np.asarray(np.bincount(edge_targets, edge_values, len(affected_rows)), np.float64)

        # The neighbours of one image are correlated with each other too, so their evidence is partly redundant. This
        # divisor turns the sum of their shifts into an average as the evidence accumulates.
        redundancy = 1 + sum_by_affected_row(edge_correlations * edge_variances)
        summed_shifts = sum_by_affected_row(edge_correlations * standardized_shifts[edge_sources])
        summed_variances = sum_by_affected_row(edge_correlations**2 * edge_variances)
        prior = self.prior.select_rows(affected_rows)
        propagated_mean = prior.mean + prior.sd * summed_shifts / redundancy
        propagated_sd = prior.sd / np.sqrt(1 + summed_variances / redundancy)

        direct_ratios = np.zeros(len(affected_rows))
        direct_ratios[trial_indices] = evidence.ratio_sums
        return affected_rows, apply_likelihood_ratio(propagated_mean, propagated_sd, direct_ratios)

    def _find_nearest_neighbours(self, row: int) -> tuple[IntArray, Float64Array]:
        """Return the rows of up to `NEIGHBOUR_COUNT` images most similar to `row`, and their correlations with it.

        The correlation rises linearly from 0 at the median similarity to the model's `correlation` at similarity 1.
        """
        vector_index = self.library.saliency_weighted_features
        query = vector_index.vectors[row]
        candidate_rows, similarities = vector_index.find_nearest_rows(query, NEIGHBOUR_COUNT + 1)
        median_similarity = vector_index.estimate_median_similarity(query)
        is_eligible = (candidate_rows != row) & (similarities > median_similarity)
        neighbour_indices = select_top_k(similarities, NEIGHBOUR_COUNT, is_eligible)
        excess_similarities = similarities[neighbour_indices] - median_similarity
        correlations = self._correlation * excess_similarities / max(1 - median_similarity, 1e-6)
        return candidate_rows[neighbour_indices], correlations
