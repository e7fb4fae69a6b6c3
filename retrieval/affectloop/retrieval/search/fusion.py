"""The default ranking: a weighted sum of each image's similarity to the query and of its match in valence."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from affectloop.core.array_types import BoolArray, ByteArray, Float32Array, IntArray
from affectloop.retrieval.library.vector_index import VectorIndex, select_shortlist
from affectloop.retrieval.search.rankers import Ranking, build_ranking
from affectloop.retrieval.valence.posterior import ValenceDistribution


class SimilarityQuery(NamedTuple):
    """A vector to compare with every image of a library.

    Attributes
    ----------
    ranker_name
        The name of the score component.
    vector_index
        The stored vectors to compare with.
    query_vector : shape (dimension,)
        The query, as the codec of `vector_index` encodes it.
    row_mapping : shape (row,)
        The row in `vector_index` of each image, or None if it is the image's own row.
    vector_overrides
        By image row, encoded vectors that replace the stored ones in the exact similarity.
    """

    ranker_name: str
    vector_index: VectorIndex
    query_vector: ByteArray
    row_mapping: IntArray | None = None
    vector_overrides: Mapping[int, ByteArray] = {}

    def compute_approximate_similarity(self) -> Float32Array:
        """Estimate the similarity of every image, shape (row,), without `vector_overrides`."""
        similarities = self.vector_index.compute_approximate_similarity(self.query_vector)
        return similarities if self.row_mapping is None else similarities[self.row_mapping]

    def compute_exact_similarity(self, rows: IntArray) -> Float32Array:
        """Compute the similarity of the image in each of `rows`."""
        vector_rows = rows if self.row_mapping is None else self.row_mapping[rows]
        similarities = self.vector_index.compute_exact_similarity(self.query_vector, vector_rows)
        if self.vector_overrides:
            codec = self.vector_index.codec
            decoded_query = codec.decode(self.query_vector)
            is_overridden = np.isin(rows, list(self.vector_overrides))
            for index in np.flatnonzero(is_overridden):
                decoded_vectors = codec.decode(self.vector_overrides[rows[index]][None])
                similarities[index] = codec.compute_similarity(decoded_vectors, decoded_query)[0]
        return similarities


class ValenceMatch(NamedTuple):
    """The valence term of the fusion, with and without the decoded trials.

    Attributes
    ----------
    score_posterior, score_prior
        Score any rows of `posterior`, or of `prior`, by their match with the query's valence. Higher is better.
    posterior, prior
        The valence distribution of every image with the decoded trials, and without them.
    """

    score_posterior: Callable[[ValenceDistribution], Float32Array]
    posterior: ValenceDistribution
    score_prior: Callable[[ValenceDistribution], Float32Array]
    prior: ValenceDistribution


def fuse_scores(
    similarity: SimilarityQuery | None,
    valence_match: ValenceMatch | None,
    valence_weight: float,
    allowed_rows: BoolArray,
    result_count: int,
) -> Ranking:
    """Score every image approximately, and rank a shortlist of the best by their exact scores.

    Parameters
    ----------
    similarity, valence_match
        The two terms of the score. If one is None, the other has the whole weight.
    valence_weight
        The weight of `valence_match`, from 0 to 1. `similarity` has the remainder.
    allowed_rows : shape (row,)
        Whether each image may be a result.
    result_count
        The maximum number of results.

    Returns
    -------
    Ranking
        Its score components are the similarity under its ranker's name, "content" for the valence match before any
        trial, and "brain" for the change that the trials caused.
    """
    if not valence_match:
        valence_weight = 0.0
    elif not similarity:
        valence_weight = 1.0

    def apply_similarity_weight(similarities: Float32Array) -> Float32Array:
        """Weight `similarities` in place, and return them."""
        if valence_match:
            # The fourth power, so that only a high similarity can outweigh a difference in valence.
            similarities[similarities < 0] = 0
            similarities *= similarities
            similarities *= similarities
        similarities *= 1 - valence_weight
        return similarities

    if valence_match:
        approximate_scores = valence_weight * valence_match.score_posterior(valence_match.posterior)
    else:
        approximate_scores = np.zeros(len(allowed_rows), np.float32)
    if similarity and valence_weight < 1:
        approximate_scores += apply_similarity_weight(similarity.compute_approximate_similarity())
    rows = select_shortlist(approximate_scores, result_count, allowed_rows)

    score_components = {}
    if similarity:
        # The approximate scores ignore the overrides, so those rows are always scored exactly.
        overridden_rows = [row for row in similarity.vector_overrides if allowed_rows[row]]
        rows = np.union1d(rows, np.array(overridden_rows, np.int64))
        score_components[similarity.ranker_name] = apply_similarity_weight(similarity.compute_exact_similarity(rows))
    if valence_match:
        prior_scores = valence_weight * valence_match.score_prior(valence_match.prior.select_rows(rows))
        posterior_scores = valence_weight * valence_match.score_posterior(valence_match.posterior.select_rows(rows))
        score_components["content"] = prior_scores
        score_components["brain"] = posterior_scores - prior_scores
    float64_components = {name: values.astype(np.float64) for name, values in score_components.items()}
    return build_ranking(rows, float64_components, result_count)
