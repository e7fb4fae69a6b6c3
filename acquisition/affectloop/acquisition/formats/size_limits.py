"""The size limits of a recording. Readers check them before loading values, so that an oversized file fails quickly."""

import gzip
from pathlib import Path

from affectloop.core.errors import RecordingError

MAX_BYTES = 16_000_000_000
MAX_UNPACKED_BYTES = 2_000_000_000
MAX_COLUMNS = 50_000
MAX_VALUES = 500_000_000
MAX_SAMPLES = 50_000_000
MAX_MARKERS = 100_000

_GZIP_READ_BYTES = 1 << 20


def check_count(path: Path, count: int, limit: int, item_name: str) -> None:
    """Raise RecordingError if `count` exceeds `limit`. The message names `path` and `item_name`, such as "events"."""
    if count > limit:
        raise RecordingError(
            f"{path} has more than the {limit:,} {item_name} that a recording may have. Export less of it."
        )


def check_shape(path: Path, sample_count: int, column_count: int) -> None:
    """Raise RecordingError if the signal in `path` has too many columns, samples or values in total."""
    check_count(path, column_count, MAX_COLUMNS, "columns")
    check_count(path, sample_count, MAX_SAMPLES, "samples")
    check_count(path, sample_count * column_count, MAX_VALUES, "values")


def check_unpacked_size(path: Path, byte_count: int) -> None:
    """Raise RecordingError if `byte_count`, the decompressed size of `path`, exceeds `MAX_UNPACKED_BYTES`."""
    check_count(path, byte_count, MAX_UNPACKED_BYTES, "bytes, once unpacked,")


def check_gzip_size(path: Path) -> None:
    """Raise RecordingError if the gzip file at `path` decompresses to more than `MAX_UNPACKED_BYTES`.

    The content is decompressed and counted, because gzip's own size field overflows at 4 GiB.
    """
    with gzip.open(path) as file:
        while file.read(_GZIP_READ_BYTES):
            check_unpacked_size(path, file.tell())
