"""Determining which source-detector pairs of a stream carry signal, from which the cap's template is recognised."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from affectloop.acquisition.channels.column_mapping import map_complete_pairs
from affectloop.acquisition.records import StreamHeader
from affectloop.acquisition.stages.optical_density import OXYSOFT_PLACEHOLDER
from affectloop.core.array_types import BoolArray, Float64Array
from affectloop.core.config.settings import Quantity, SourceSettings
from affectloop.core.montage import OptodePair

MAX_ROW_COUNT = 2_000  # a longer signal is subsampled
_MIN_CHANGE_COUNT = 3  # two start-up rows before a constant value make two changes
_MIN_MEASURED_FRACTION = 0.25
_PLACEHOLDER_TOLERANCE = 1e-4
_REFERENCE_PAIR_COUNT = 14  # fewer than any template has, so the brightest pairs are all channels
_WEAK_RELATIVE_DENSITY = 1.0  # base 10: a tenth of the brightest pairs' intensity
_WEAK_ABSOLUTE_DENSITY = 4.0


@dataclass(frozen=True)
class PairActivity:
    """The source-detector pairs of a stream, classified by their signal.

    Attributes
    ----------
    available_pairs
        The pairs that have both of their columns, in column order. Empty if the columns cannot be mapped.
    active_pairs
        The pairs that carry signal.
    weak_pairs
        The pairs whose intensity is so low that they are either crosstalk or badly coupled channels. They are not in
        `active_pairs`. Only base-10 optical density has them.
    quantity
        What the columns hold, or None if they cannot be mapped.
    row_count
        The number of examined samples in which any pair was measured, which excludes placeholder rows at start-up.
    """

    available_pairs: tuple[OptodePair, ...]
    active_pairs: frozenset[OptodePair]
    weak_pairs: frozenset[OptodePair]
    quantity: Quantity | None
    row_count: int


def measure_pair_activity(stream: StreamHeader, values: NDArray[Any], settings: SourceSettings) -> PairActivity:
    """Classify the pairs of a stream. A pair carries signal if either column is measured often enough, and varies.

    Parameters
    ----------
    stream
        The signal stream.
    values : shape (sample, column)
        Samples of all its columns. There may be none. At most `MAX_ROW_COUNT` evenly spaced ones are examined.
    settings
        The `[source]` section, which determines how the columns are read.
    """
    mapping = map_complete_pairs(stream, settings)
    if mapping is None:
        return PairActivity((), frozenset(), frozenset(), None, 0)
    pairs, column_map = mapping
    quantity = column_map.optics.quantity
    row_step = len(values) // MAX_ROW_COUNT + 1
    rows = values[::row_step, column_map.indices].astype(np.float64)
    is_measured = np.isfinite(rows) & (np.abs(rows - OXYSOFT_PLACEHOLDER) > _PLACEHOLDER_TOLERANCE)
    if quantity == "intensity":
        is_measured &= rows > 0
    row_count = int(is_measured.any(axis=1).sum())
    is_change = is_measured[1:] & is_measured[:-1] & (rows[1:] != rows[:-1])
    has_signal = is_change.sum(axis=0) >= _MIN_CHANGE_COUNT
    has_signal &= is_measured.sum(axis=0) >= _MIN_MEASURED_FRACTION * row_count
    pair_has_signal = has_signal.reshape(2, -1).any(axis=0)
    is_weak = np.zeros(len(pairs), dtype=bool)
    if quantity == "optical_density" and has_signal.any():
        is_weak = _find_weak_pairs(np.where(is_measured, rows, np.nan), has_signal) & pair_has_signal
    active_pairs = frozenset(pairs[index] for index in np.flatnonzero(pair_has_signal & ~is_weak))
    weak_pairs = frozenset(pairs[index] for index in np.flatnonzero(is_weak))
    column_order = np.argsort(column_map.indices[: len(pairs)])
    available_pairs = tuple(pairs[index] for index in column_order)
    return PairActivity(available_pairs, active_pairs, weak_pairs, quantity, row_count)


def _find_weak_pairs(density: Float64Array, has_signal: BoolArray) -> BoolArray:
    """Return a mask of the pairs whose mean density is far above that of the brightest pairs, or high in itself.

    `density` is absolute base-10 optical density of shape (sample, column). Only the columns in `has_signal` are used.
    """
    column_levels = np.full(len(has_signal), np.inf)
    column_levels[has_signal] = np.nanmean(density[:, has_signal], axis=0)
    pair_levels = column_levels.reshape(2, -1).min(axis=0)
    reference_levels = np.sort(pair_levels[np.isfinite(pair_levels)])[:_REFERENCE_PAIR_COUNT]
    relative_threshold = float(np.median(reference_levels)) + _WEAK_RELATIVE_DENSITY
    is_weak: BoolArray = pair_levels > min(relative_threshold, _WEAK_ABSOLUTE_DENSITY)
    return is_weak
