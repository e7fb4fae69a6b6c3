"""A process's private copy of a file's content, from which a failed copy on disk can be restored."""

import contextlib
import tempfile
from typing import IO

RESIDENT_BYTES = 4 << 20
_MIN_SPILL_BYTES = 1 << 20


class Spool:
    """A byte sequence that changes only at its end. Not thread-safe.

    Writes go to memory, so they cannot fail. `move_to_disk` moves what follows the first `RESIDENT_BYTES` to an
    anonymous temporary file, which the operating system deletes when the process ends.

    Parameters
    ----------
    content
        The initial content.
    """

    def __init__(self, content: bytes = b"") -> None:
        # The content is _memory[:RESIDENT_BYTES], then _spilled_bytes from _file, then _memory[RESIDENT_BYTES:].
        self._memory = bytearray(content)
        self._spilled_bytes = 0
        self._file: IO[bytes] | None = None

    @property
    def size(self) -> int:
        """The length of the content in bytes."""
        return len(self._memory) + self._spilled_bytes

    def write(self, offset: int, data: bytes) -> None:
        """Replace everything from `offset` on, which is at most `size`, with `data`."""
        if offset < self.size:
            self._spilled_bytes = min(self._spilled_bytes, max(0, offset - RESIDENT_BYTES))
            if offset <= RESIDENT_BYTES + self._spilled_bytes:
                del self._memory[min(offset, RESIDENT_BYTES) :]
            else:
                del self._memory[offset - self._spilled_bytes :]
        self._memory += data

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """Return the content from offset `start` up to `stop`, or up to the end if `stop` is None."""
        stop = self.size if stop is None else min(stop, self.size)
        spilled_stop = RESIDENT_BYTES + self._spilled_bytes
        parts = [bytes(self._memory[start : min(stop, RESIDENT_BYTES)])]
        file_start = max(start, RESIDENT_BYTES)
        file_stop = min(stop, spilled_stop)
        if self._file and file_start < file_stop:
            self._file.seek(file_start - RESIDENT_BYTES)
            parts.append(self._file.read(file_stop - file_start))
        if stop > spilled_stop:
            tail_start = max(start, spilled_stop) - self._spilled_bytes
            parts.append(bytes(self._memory[tail_start : stop - self._spilled_bytes]))
        return b"".join(parts)

    def move_to_disk(self) -> None:
        """Move content from memory to the temporary file, as far as that has room. Small amounts stay in memory."""
        if len(self._memory) < RESIDENT_BYTES + _MIN_SPILL_BYTES:
            return
        with contextlib.suppress(OSError):
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed in `close`)
            self._file.seek(self._spilled_bytes)
            written_bytes = self._file.write(self._memory[RESIDENT_BYTES:])
            del self._memory[RESIDENT_BYTES : RESIDENT_BYTES + written_bytes]
            self._spilled_bytes += written_bytes

    def close(self) -> None:
        """Delete the temporary file."""
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
