"""Test whether objects' attention scores differ by sentiment, with the statistics of Fan et al. (2018)."""

import itertools
from typing import NamedTuple

import msgspec
import numpy as np
from scipy import stats

from affectloop.core.array_types import Float64Array
from affectloop.stimulus.analysis.attention import ObjectScore
from affectloop.stimulus.analysis.loaders import SENTIMENTS

_OBJECT_COUNT_RANGE = range(3, 7)  # the paper controls for an image's complexity with this restriction
_MIN_RESIDUAL_SUM_OF_SQUARES = 1e-12  # below this, the model fits exactly and F is undefined
_MIN_TOTAL_FRACTION = 1e-12  # prevents a division by zero


class AttentionSummary(msgspec.Struct):
    """The number of objects of one sentiment, their mean attention, and its standard error (None for one object)."""

    objects: int
    mean: float
    se: float | None


class AnovaTerm(msgspec.Struct):
    """The F statistic of one ANOVA term, its degrees of freedom (term, residual), and its p-value."""

    f: float
    df: tuple[int, int]
    p: float


class TukeyContrast(msgspec.Struct):
    """The difference between two sentiments' mean attention, its 95% confidence interval, and its p-value."""

    difference: float
    interval: tuple[float, float]
    p: float


class SentimentEffects(msgspec.Struct):
    """The statistics of attention by sentiment. A statistic for which there are too few objects is omitted.

    Attributes
    ----------
    attention
        By sentiment.
    anova
        The two-way ANOVA's terms "sentiment", "category" and "interaction".
    tukey
        By pair of sentiments, such as "negative - neutral".
    first_fixations
        Each sentiment's fraction of the first to the sixth fixation, corrected to equally many objects of each.
    """

    attention: dict[str, AttentionSummary]
    anova: dict[str, AnovaTerm]
    tukey: dict[str, TukeyContrast]
    first_fixations: dict[str, list[float]]


class _LeastSquaresFit(NamedTuple):
    """A linear model's residual sum of squares, and the rank of its design matrix."""

    residual_sum_of_squares: float
    rank: int


def compute_sentiment_effects(scores: list[ObjectScore]) -> SentimentEffects:
    """Compare the attention in `scores` between negative, neutral and positive objects."""
    groups = {}
    for sentiment in SENTIMENTS:
        attention_values = [score.attention for score in scores if score.sentiment == sentiment]
        if attention_values:
            groups[sentiment] = np.array(attention_values)
    testable_groups = {sentiment: values for sentiment, values in groups.items() if len(values) > 1}
    return SentimentEffects(
        attention={sentiment: _summarize_attention(values) for sentiment, values in groups.items()},
        anova=_compute_anova(scores),
        tukey=_compute_tukey_contrasts(testable_groups),
        first_fixations=_compute_first_fixation_fractions(scores),
    )


def _summarize_attention(values: Float64Array) -> AttentionSummary:
    standard_error = float(stats.sem(values)) if len(values) > 1 else None
    return AttentionSummary(objects=len(values), mean=float(values.mean()), se=standard_error)


def _compute_anova(scores: list[ObjectScore]) -> dict[str, AnovaTerm]:
    """Compute the ANOVA of attention by sentiment and category, with type II sums of squares.

    Degrees of freedom come from the design matrices' ranks, because some sentiments never occur in some categories.
    """
    attention = np.array([score.attention for score in scores])
    sentiment_columns = _encode_one_hot([score.sentiment for score in scores])
    category_columns = _encode_one_hot([score.category for score in scores])
    interaction_columns = _encode_one_hot([f"{score.sentiment} {score.category}" for score in scores])
    sentiment_fit = _fit_least_squares(sentiment_columns, attention)
    category_fit = _fit_least_squares(category_columns, attention)
    additive_fit = _fit_least_squares(np.hstack([sentiment_columns, category_columns]), attention)
    interaction_fit = _fit_least_squares(interaction_columns, attention)

    residual_df = len(scores) - interaction_fit.rank
    if not (residual_df and interaction_fit.residual_sum_of_squares > _MIN_RESIDUAL_SUM_OF_SQUARES):
        return {}
    residual_mean_square = interaction_fit.residual_sum_of_squares / residual_df
    # Each term is tested by comparing the fits without it and with it.
    comparisons = {
        "sentiment": (category_fit, additive_fit),
        "category": (sentiment_fit, additive_fit),
        "interaction": (additive_fit, interaction_fit),
    }
    terms = {}
    for name, (reduced_fit, full_fit) in comparisons.items():
        term_df = full_fit.rank - reduced_fit.rank
        if not term_df:
            continue
        sum_of_squares = max(0.0, reduced_fit.residual_sum_of_squares - full_fit.residual_sum_of_squares)
        f_statistic = sum_of_squares / term_df / residual_mean_square
        p_value = float(stats.f.sf(f_statistic, term_df, residual_df))
        terms[name] = AnovaTerm(f=f_statistic, df=(term_df, residual_df), p=p_value)
    return terms


def _encode_one_hot(levels: list[str]) -> Float64Array:
    """Return an indicator column for each distinct value in `levels`, shape (object, level)."""
    indicators = np.equal.outer(np.array(levels), np.unique(levels))
    return np.asarray(indicators, np.float64)


def _fit_least_squares(design: Float64Array, values: Float64Array) -> _LeastSquaresFit:
    """Regress `values`, shape (object,), on `design`, shape (object, column)."""
    coefficients, _, rank, _ = np.linalg.lstsq(design, values)
    residuals = values - design @ coefficients
    return _LeastSquaresFit(float((residuals**2).sum()), int(rank))


def _compute_tukey_contrasts(groups: dict[str, Float64Array]) -> dict[str, TukeyContrast]:
    """Compare each pair of `groups` with Tukey's HSD test, unless there is no pair or no group has any variance."""
    has_variance = any(np.ptp(values) for values in groups.values())
    if len(groups) < 2 or not has_variance:
        return {}
    result = stats.tukey_hsd(*groups.values())
    intervals = result.confidence_interval()
    contrasts = {}
    for (first_index, first_name), (second_index, second_name) in itertools.combinations(enumerate(groups), 2):
        pair = (first_index, second_index)
        contrasts[f"{first_name} - {second_name}"] = TukeyContrast(
            difference=float(result.statistic[pair]),
            interval=(float(intervals.low[pair]), float(intervals.high[pair])),
            p=float(result.pvalue[pair]),
        )
    return contrasts


def _compute_first_fixation_fractions(scores: list[ObjectScore]) -> dict[str, list[float]]:
    """Return each sentiment's fraction of the first fixations, in images with 3 to 6 objects.

    The paper draws equally many objects of each sentiment at random. This uses the mean over all such draws.
    """
    selected_scores = [score for score in scores if score.image_object_count in _OBJECT_COUNT_RANGE]
    mean_fractions = {}
    for sentiment in SENTIMENTS:
        object_fractions = [score.first_fixation_fractions for score in selected_scores if score.sentiment == sentiment]
        if object_fractions:
            mean_fractions[sentiment] = np.mean(object_fractions, axis=0)
    totals = np.sum(list(mean_fractions.values()), axis=0)
    totals = np.maximum(totals, _MIN_TOTAL_FRACTION)
    return {sentiment: (fractions / totals).tolist() for sentiment, fractions in mean_fractions.items()}
