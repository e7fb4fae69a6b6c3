"""The ranking measures of Ruotsalo et al. (2023): retrieval of known matches, and agreement between two rankings."""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

RANK_CUTOFFS = (1, 5, 10, 20)


class Retrieved(NamedTuple):
    """The precision, the recall and their harmonic mean F at one rank cutoff, each from 0 to 1."""

    precision: float
    recall: float
    f: float


class Agreement(NamedTuple):
    """The overlap, the rank-biased overlap and the intersection over union of two rankings, each from 0 to 1."""

    overlap: float
    rbo: float
    iou: float


def retrieved(ranking: Sequence[Hashable], matches: Collection[Hashable], k: int) -> Retrieved:
    """Measure how well the top of a ranking retrieves the relevant items.

    Parameters
    ----------
    ranking
        The items, best first.
    matches
        All relevant items that the ranking could contain, so without the query itself.
    k
        The rank cutoff.
    """
    hit_count = sum(item in matches for item in ranking[:k])
    return Retrieved(precision=hit_count / k, recall=hit_count / len(matches), f=2 * hit_count / (k + len(matches)))


def agreement(first: Sequence[Hashable], second: Sequence[Hashable], k: int, persistence: float = 0.9) -> Agreement:
    """Measure how much the tops of two rankings agree.

    The rank-biased overlap is the extrapolated one of Webber et al. (2010), which is 1 for equal rankings.

    Parameters
    ----------
    first, second
        The rankings, best first.
    k
        The rank cutoff.
    persistence
        The rank-biased overlap's parameter p: the weight of each depth relative to the preceding one.
    """
    overlaps = [len({*first[:depth]} & {*second[:depth]}) / depth for depth in range(1, k + 1)]
    weighted_overlap = (1 - persistence) * sum(overlap * persistence**index for index, overlap in enumerate(overlaps))
    overlap_at_k = overlaps[-1]
    union_size = len({*first[:k], *second[:k]})
    return Agreement(
        overlap=overlap_at_k, rbo=weighted_overlap + overlap_at_k * persistence**k, iou=overlap_at_k * k / union_size
    )
