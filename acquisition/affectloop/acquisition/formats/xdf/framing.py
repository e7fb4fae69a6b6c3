"""The binary structure of XDF, which the recorder and the reader share.

A file is `MAGIC` followed by chunks. A chunk is a length, a two-byte tag and its content. Lengths and counts are
variable-length integers: one byte that gives the width, and then that many bytes in little-endian order.
"""

import struct
from enum import IntEnum
from typing import Any, NamedTuple, Self

import numpy as np

from affectloop.core.array_types import BoolArray, ByteArray, IntArray

MAGIC = b"XDF:"
FORMAT_VERSION = 1  # of affectloop's additions to XDF: chunks in order of arrival, and each stream's role
VERSION_ELEMENT = "affectloop_tape"
ROLE_ELEMENT = "affectloop_role"
BOUNDARY_UUID = bytes.fromhex("43A546DCCBF5410FB30ED5467383CBE4")
TIMESTAMP_FLAG = 8  # the byte before a sample that has its own timestamp
STREAM_ID = struct.Struct("<I")
CLOCK_OFFSET = struct.Struct("<dd")  # the time of the measurement and the offset, in seconds

_TAG_SIZE = 2
_PACKED_COUNT_WIDTH = 4
_VALID_COUNT_WIDTHS = (1, 4, 8)
_MAX_INTEGER_WIDTH = 7  # sufficient for any file, and cannot overflow int64
_DTYPES = {"float32": "<f4", "double64": "<f8", "int8": "i1", "int16": "<i2", "int32": "<i4", "int64": "<i8"}


class ChunkTag(IntEnum):
    """The chunk types of the XDF specification."""

    FILE_HEADER = 1
    STREAM_HEADER = 2
    SAMPLES = 3
    CLOCK_OFFSET = 4
    BOUNDARY = 5
    STREAM_FOOTER = 6


def build_sample_dtype(channel_format: str, column_count: int) -> np.dtype[Any]:
    """Return the structured dtype of one timestamped sample with `column_count` values in an LSL `channel_format`."""
    return np.dtype([("flag", "u1"), ("timestamp", "<f8"), ("values", _DTYPES[channel_format], (column_count,))])


def pack_count(count: int) -> bytes:
    """Encode `count` as a variable-length integer."""
    return struct.pack("<BI", _PACKED_COUNT_WIDTH, count)


def unpack_count(data: memoryview, offset: int) -> tuple[int, int]:
    """Decode the variable-length integer at `offset` in `data`, and return it with the offset that follows it."""
    next_offset = offset + 1 + data[offset]
    return int.from_bytes(data[offset + 1 : next_offset], "little"), next_offset


def pack_chunk(tag: ChunkTag, content: bytes) -> bytes:
    """Return a complete chunk: its length, `tag` and `content`."""
    return struct.pack("<BIH", _PACKED_COUNT_WIDTH, len(content) + _TAG_SIZE, tag) + content


class ChunkTable(NamedTuple):
    """An index of a file's chunks, as arrays of shape (chunk,), since a session has a chunk for every few samples.

    Attributes
    ----------
    data
        The whole file. All offsets are byte positions in it.
    tags
        Each chunk's `ChunkTag`.
    stream_ids
        Undefined for the file header and boundary chunks.
    sample_counts, first_sample_offsets
        The number of samples, and the position of the first. Defined only for `ChunkTag.SAMPLES`.
    start_offsets, content_offsets, end_offsets
        The position of the chunk's length, the position after its tag, and the position after its content.
    """

    data: memoryview
    tags: IntArray
    stream_ids: IntArray
    sample_counts: IntArray
    start_offsets: IntArray
    content_offsets: IntArray
    first_sample_offsets: IntArray
    end_offsets: IntArray

    def select_chunks(self, is_selected: BoolArray) -> Self:
        """Return a table of the chunks for which `is_selected`, shape (chunk,), is true."""
        columns = self[1:]  # every field but `data`
        return type(self)(self.data, *(column[is_selected] for column in columns))

    def list_contents(self) -> list[memoryview]:
        """Return each chunk's content, which follows its tag."""
        spans = zip(self.content_offsets.tolist(), self.end_offsets.tolist(), strict=True)
        return [self.data[start:end] for start, end in spans]

    def join_sample_bytes(self, chunk_indices: IntArray) -> bytes:
        """Concatenate the encoded samples of the sample chunks at `chunk_indices`."""
        starts = self.first_sample_offsets[chunk_indices].tolist()
        ends = self.end_offsets[chunk_indices].tolist()
        return b"".join([self.data[start:end] for start, end in zip(starts, ends, strict=True)])


def parse_complete_chunks(content: bytes) -> ChunkTable:
    """Index the complete chunks of the XDF file `content`. The table is empty if it does not start with `MAGIC`.

    After a truncated or damaged chunk, parsing resumes after the next boundary chunk.
    """
    data = np.frombuffer(content, np.uint8)
    start_offsets = np.array(_find_chunk_offsets(content), np.int64)
    lengths, tag_offsets = _read_counts(data, start_offsets)
    content_offsets = tag_offsets + _TAG_SIZE
    sample_counts, first_sample_offsets = _read_counts(data, content_offsets + STREAM_ID.size)
    return ChunkTable(
        data=memoryview(content),
        tags=_read_integers(data, tag_offsets, _TAG_SIZE),
        stream_ids=_read_integers(data, content_offsets, STREAM_ID.size),
        sample_counts=sample_counts,
        start_offsets=start_offsets,
        content_offsets=content_offsets,
        first_sample_offsets=first_sample_offsets,
        end_offsets=tag_offsets + lengths,
    )


def _find_chunk_offsets(content: bytes) -> list[int]:
    """Return the start of each chunk whose stated length fits in `content`."""
    if not content.startswith(MAGIC):
        return []
    file_size = len(content)
    chunk_offsets = []
    offset = len(MAGIC)
    while offset < file_size:
        width = content[offset]
        tag_offset = offset + 1 + width
        length = int.from_bytes(content[offset + 1 : tag_offset], "little") if width in _VALID_COUNT_WIDTHS else 0
        if _TAG_SIZE <= length <= file_size - tag_offset:
            chunk_offsets.append(offset)
            offset = tag_offset + length
            continue
        boundary_offset = content.find(BOUNDARY_UUID, offset)
        if boundary_offset < 0:
            break
        offset = boundary_offset + len(BOUNDARY_UUID)
    return chunk_offsets


def _read_integers(data: ByteArray, offsets: IntArray, widths: IntArray | int) -> IntArray:
    """Decode an unsigned little-endian integer of `widths` bytes at each of `offsets`."""
    byte_indices = np.arange(_MAX_INTEGER_WIDTH)
    is_within_width = byte_indices < np.reshape(widths, (-1, 1))
    integer_bytes = data.take(offsets[:, None] + byte_indices, mode="clip") * is_within_width
    return np.asarray(integer_bytes.astype(np.int64) @ 256**byte_indices)


def _read_counts(data: ByteArray, offsets: IntArray) -> tuple[IntArray, IntArray]:
    """Decode a variable-length integer at each of `offsets`, and return them with the offsets that follow them."""
    widths = data.take(offsets, mode="clip").astype(np.int64)
    counts = _read_integers(data, offsets + 1, widths)
    return counts, offsets + 1 + widths
