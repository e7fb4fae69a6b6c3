"""The data type that the stages of the per-sample chain receive and return."""

from typing import NamedTuple

from affectloop.core.array_types import Float64Array


class Chunk(NamedTuple):
    """Consecutive samples of the montage's channels.

    Attributes
    ----------
    times : shape (sample,)
        Session times in seconds.
    values : shape (sample, column)
        C-contiguous. There is one column per channel at the shorter wavelength, then one per channel at the longer
        wavelength. For haemoglobin, the first half is HbO and the second half is HbR. NaN marks a missing value.
    """

    times: Float64Array
    values: Float64Array
