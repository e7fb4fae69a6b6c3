"""Compilation of the stages' loops with numba, so that the same code is fast for one sample and for a whole file."""

from collections.abc import Callable
from typing import Any, cast

import numba

from affectloop.core.array_types import Float64Array


def compile_with_numba[FunctionT: Callable[..., Any]](function: FunctionT) -> FunctionT:
    """Compile `function` on its first call, and cache the result on disk.

    Fast-math is off, so sums keep their order and the results are bit-identical for any chunking of the samples.
    Division by zero follows NumPy, and raises no exception.
    """
    return cast(FunctionT, numba.njit(cache=True, error_model="numpy")(function))


@compile_with_numba
def copy_row(source: Float64Array, target: Float64Array) -> None:
    """Copy the 1-D array `source` into `target`. In a kernel, a slice assignment would take seconds to compile."""
    for column_index in range(len(source)):
        target[column_index] = source[column_index]
