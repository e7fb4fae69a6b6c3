"""Rankings, and the computations of the rankers of Ruotsalo et al. (2023), section 5.4, which `Searcher` dispatches to.

The "saliency" ranker is not in that paper: it is its IMAGE ranker on saliency-weighted features.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from affectloop.core.array_types import BoolArray, Float64Array, IntArray
from affectloop.retrieval.library.reader import LibrarySnapshot
from affectloop.retrieval.participants.likelihood_ratios import compute_log_odds

RRF_OFFSET = 60  # of reciprocal rank fusion (Cormack et al., 2009)
_MAX_AFFECTIVE_DISTANCE = np.sqrt(8)  # the diagonal of the square from -1 to 1
# IAPS's rating scale.
_RATING_RANGE = (1, 9)
_RATING_MIDPOINT = 5
_RATING_HALF_RANGE = 4


class Ranking(NamedTuple):
    """Ranked images.

    Attributes
    ----------
    rows : shape (result,)
        Their library rows, best first.
    score_components
        The terms of their scores by name, each with shape (result,).
    """

    rows: IntArray
    score_components: Mapping[str, Float64Array]

    @property
    def scores(self) -> Float64Array:
        """The sum of the score components, shape (result,)."""
        return np.asarray(sum(self.score_components.values()))


def build_ranking(rows: IntArray, score_components: Mapping[str, Float64Array], result_count: int) -> Ranking:
    """Sort `rows` by the descending sum of their `score_components`, then by row, and keep the first `result_count`."""
    scores = Ranking(rows, score_components).scores
    order = np.lexsort((rows, -scores))[:result_count]
    return Ranking(rows[order], {name: values[order] for name, values in score_components.items()})


def compute_affective_closeness(valence_arousal: Float64Array, target: Float64Array) -> Float64Array:
    """Compute 1 minus the Euclidean distance in valence and arousal, as a fraction of the largest possible distance.

    Parameters
    ----------
    valence_arousal : shape (row, 2)
        The valence and the arousal of each image, from -1 to 1.
    target : shape (2,)
        The valence and the arousal to compare with.

    Returns
    -------
    shape (row,)
        NaN where either valence is NaN. Where either arousal is NaN, only the valence counts.
    """
    valence_differences, arousal_differences = (valence_arousal - target).T
    distances = np.hypot(valence_differences, np.nan_to_num(arousal_differences))
    return np.asarray(1 - distances / _MAX_AFFECTIVE_DISTANCE)


def compute_decoded_valence_arousal(
    library: LibrarySnapshot, probabilities: Iterable[tuple[int, float]]
) -> Float64Array:
    """Convert decoded probabilities to valence and arousal, by equation 1 of Ruotsalo et al. (2023).

    The equation scales the library's extreme ratings, on IAPS's scale of 1 to 9, by the probability. The arousal is the
    mean over the decoded class. Without norms, the extremes are the ends of the scale and both classes have arousal 0.

    Parameters
    ----------
    library
        The library snapshot.
    probabilities
        The row and the `p_positive` of each trial. Several trials of one image are summed as log odds.

    Returns
    -------
    shape (row, 2)
        The valence and the arousal on the scale of -1 to 1, or NaN for an image without a trial.
    """
    log_odds_by_row: dict[int, float] = defaultdict(float)
    for row, p_positive in probabilities:
        log_odds_by_row[row] += float(compute_log_odds(p_positive))
    probability = expit(list(log_odds_by_row.values()))
    is_positive = probability >= 0.5
    lowest_rating, highest_rating = _find_rating_extremes(library)
    rating = np.where(is_positive, highest_rating * probability, lowest_rating / np.maximum(1 - probability, 0.5))
    valence = (rating - _RATING_MIDPOINT) / _RATING_HALF_RANGE
    positive_arousal = _compute_mean_arousal(library, library.valence > 0)
    negative_arousal = _compute_mean_arousal(library, library.valence < 0)
    arousal = np.where(is_positive, positive_arousal, negative_arousal)
    valence_arousal = np.full((len(library.is_present), 2), np.nan)
    valence_arousal[list(log_odds_by_row)] = np.column_stack([valence, arousal])
    return valence_arousal


def _find_rating_extremes(library: LibrarySnapshot) -> tuple[float, float]:
    """Return the lowest and the highest valence norm on IAPS's scale, or its ends if there are fewer than two norms."""
    rated_valences = library.valence[~np.isnan(library.valence)]
    if len(rated_valences) < 2:
        return _RATING_RANGE
    lowest_rating = _RATING_MIDPOINT + _RATING_HALF_RANGE * rated_valences.min()
    highest_rating = _RATING_MIDPOINT + _RATING_HALF_RANGE * rated_valences.max()
    return lowest_rating, highest_rating


def _compute_mean_arousal(library: LibrarySnapshot, is_selected: BoolArray) -> float:
    """Return the mean arousal norm of the rows that `is_selected` marks, or 0 if none of them has one."""
    arousals = library.arousal[is_selected & ~np.isnan(library.arousal)]
    return float(arousals.mean()) if len(arousals) else 0.0


def fuse_reciprocal_ranks(rankings: Mapping[str, Ranking], result_count: int) -> Ranking:
    """Combine `rankings`, by ranker name, into the best `result_count` images by reciprocal rank fusion.

    Each ranker contributes the score component 1 / (`RRF_OFFSET` + rank), or 0 for an image that it does not list.
    """
    rows = np.unique(np.concatenate([ranking.rows for ranking in rankings.values()]))
    score_components = {}
    for name, ranking in rankings.items():
        ranks = np.arange(1, len(ranking.rows) + 1)
        component = np.zeros(len(rows))
        component[np.searchsorted(rows, ranking.rows)] = 1 / (RRF_OFFSET + ranks)
        score_components[name] = component
    return build_ranking(rows, score_components, result_count)
