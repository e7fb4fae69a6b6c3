"""Reading the MATLAB files in which the EMOd data set is published, within the size limit for tables."""

import struct
import zlib
from pathlib import Path
from typing import Any, BinaryIO

from affectloop.core.errors import TableError
from affectloop.core.io.table_file import MAX_TABLE_BYTES

_HEADER_BYTES = 128
_ELEMENT_TAG = struct.Struct("<II")  # the element's type and its length in bytes
_COMPRESSED_ELEMENT_TYPE = 15
_DECOMPRESSION_CHUNK_BYTES = 1 << 24


def read_matlab(path: Path, *variable_names: str) -> list[Any]:
    """Return the values of `variable_names` in the MATLAB file at `path`, with cells and structs as lists and dicts.

    Raises
    ------
    TableError
        If the file is unreadable, lacks a variable, or is larger than `MAX_TABLE_BYTES` before or after decompression.
    """
    from scipy.io import loadmat

    try:
        with path.open("rb") as file:
            if path.stat().st_size > MAX_TABLE_BYTES or _is_too_large_decompressed(file):
                raise ValueError(f"it holds more than the {MAX_TABLE_BYTES // 10**6} MB that a table may have")
            file.seek(0)
            content = loadmat(file, simplify_cells=True, variable_names=variable_names)
        return [content[name] for name in variable_names]
    except Exception as error:  # SciPy's parser fails in many ways on another kind of file
        raise TableError(
            f"{path} is not EMOd's MATLAB file with {variable_names[0]} ({error}). Check the path."
        ) from error


def _is_too_large_decompressed(file: BinaryIO) -> bool:
    """Return whether the compressed elements exceed `MAX_TABLE_BYTES`, without holding them in memory."""
    file.seek(_HEADER_BYTES)
    decompressed_size = 0
    while True:
        tag = file.read(_ELEMENT_TAG.size)
        if len(tag) < _ELEMENT_TAG.size:
            return False
        element_type, length = _ELEMENT_TAG.unpack(tag)
        compressed = file.read(min(length, MAX_TABLE_BYTES))
        decompressor = zlib.decompressobj()
        while element_type == _COMPRESSED_ELEMENT_TYPE and compressed and not decompressor.eof:
            decompressed_size += len(decompressor.decompress(compressed, _DECOMPRESSION_CHUNK_BYTES))
            compressed = decompressor.unconsumed_tail
            if decompressed_size > MAX_TABLE_BYTES:
                return True
