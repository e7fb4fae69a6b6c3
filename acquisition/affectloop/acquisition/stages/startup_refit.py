"""The TDDR stage of the per-sample chain, which excludes start-up values from TDDR's fit."""

import copy
import math

import numpy as np

from affectloop.acquisition.stages.chunk import Chunk
from affectloop.acquisition.stages.resampling_buffer import forward_fill_nan
from affectloop.acquisition.stages.startup_values import STARTUP_DETECTION_WINDOW_S, remove_startup_values
from affectloop.acquisition.stages.tddr import Tddr
from affectloop.core.array_types import Float64Array


class RefittingTddr:
    """Run TDDR, and fit it again without start-up values if the first 15 s of valid signal contain any.

    The slopes of start-up values would be a large fraction of the data of the first fits, and would change the repair
    of the first trials. Output that has been returned already is not corrected.

    Parameters
    ----------
    column_count
        The number of columns of each chunk.
    is_enabled
        If false, TDDR is never fitted again.

    Attributes
    ----------
    tddr
        The current `Tddr`. A refit replaces it, so do not keep a reference to it.
    """

    def __init__(self, column_count: int, is_enabled: bool = True) -> None:
        self.tddr = Tddr(column_count)
        self._initial_tddr = self.tddr  # the state before the first buffered chunk, from which a refit starts
        self._first_valid_s = math.inf
        self._buffered_chunks: list[Chunk] | None = [] if is_enabled else None  # None if no refit is pending
        # After a refit these are subtracted from TDDR's input, because its filter's initial state is zero.
        self._initial_levels: Float64Array | None = None

    def process(self, chunk: Chunk) -> Chunk:
        """Return the repaired copy of `chunk`, which holds optical density."""
        if self._buffered_chunks is None:
            return self._repair_chunk(chunk)
        if not self._buffered_chunks:
            is_valid = np.isfinite(chunk.values).any(axis=1)
            if not is_valid.any():
                return self.tddr.process(chunk)
            self._first_valid_s = chunk.times.item(is_valid.argmax())
            self._initial_tddr = copy.deepcopy(self.tddr)
        window_end_s = self._first_valid_s + STARTUP_DETECTION_WINDOW_S
        if chunk.times.item(-1) <= window_end_s:
            self._buffered_chunks.append(chunk)
            return self.tddr.process(chunk)

        # The chunk is split at the window's end, so that the time of the refit does not depend on the chunking.
        stop_index = np.searchsorted(chunk.times, window_end_s, side="right")
        last_window_chunk = Chunk(chunk.times[:stop_index], chunk.values[:stop_index])
        self._buffered_chunks.append(last_window_chunk)
        before_refit = self.tddr.process(last_window_chunk)
        window_times = np.concatenate([buffered.times for buffered in self._buffered_chunks])
        window_values = np.concatenate([buffered.values for buffered in self._buffered_chunks])
        self._refit_tddr(Chunk(window_times, window_values))
        self._buffered_chunks = None
        after_refit = self._repair_chunk(Chunk(chunk.times[stop_index:], chunk.values[stop_index:]))
        return Chunk(chunk.times, np.vstack([before_refit.values, after_refit.values]))

    def _repair_chunk(self, chunk: Chunk) -> Chunk:
        """Run `tddr` on `chunk`, relative to the initial levels if there has been a refit."""
        if self._initial_levels is None:
            return self.tddr.process(chunk)
        repaired = self.tddr.process(Chunk(chunk.times, chunk.values - self._initial_levels))
        return Chunk(chunk.times, repaired.values + self._initial_levels)

    def _refit_tddr(self, samples: Chunk) -> None:
        """If `samples` contain start-up values, restore TDDR's initial state and process `samples` without them."""
        first_valid_index = int(np.searchsorted(samples.times, self._first_valid_s))
        duration_s = samples.times.item(-1) - self._first_valid_s
        if not duration_s > 0:
            return
        values = samples.values.copy()
        mean_step_s = duration_s / (len(values) - first_valid_index - 1)
        remove_startup_values(values[first_valid_index:], mean_step_s, start_indices=[0])
        if not np.array_equal(values, samples.values, equal_nan=True):
            self.tddr = self._initial_tddr
            self._initial_levels = forward_fill_nan(values)[0]
            self._repair_chunk(Chunk(samples.times, values))
