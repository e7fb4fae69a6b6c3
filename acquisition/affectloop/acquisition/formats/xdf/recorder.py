"""Write a live session's records to its XDF file as they arrive."""

import struct
from collections.abc import Callable
from dataclasses import dataclass

from affectloop.acquisition.formats.xdf import framing
from affectloop.acquisition.formats.xdf.framing import ChunkTag, pack_chunk, pack_count
from affectloop.acquisition.records import Record, Samples, StreamHeader

_pack_timestamp = struct.Struct("<Bd").pack
_pack_stream_id = framing.STREAM_ID.pack


@dataclass
class _StreamState:
    """A stream's sample encoding, and the values for its footer."""

    is_text: bool
    first_timestamp: float = 0.0
    last_timestamp: float = 0.0
    sample_count: int = 0


class XdfRecorder:
    """Encode records as XDF chunks, with every column and timestamp unchanged.

    A file that is truncated at any byte is valid up to its last complete chunk. The methods are not thread-safe.

    Parameters
    ----------
    append_bytes
        Appends to the file.
    has_header
        Whether the file already has its header, as in a resumed session. It must then end with a complete chunk.
    """

    def __init__(self, append_bytes: Callable[[bytes], object], has_header: bool = False) -> None:
        self._append_bytes = append_bytes
        self._stream_states: dict[int, _StreamState] = {}
        if not has_header:
            header = _encode_info_xml(version="1.0", **{framing.VERSION_ELEMENT: framing.FORMAT_VERSION})
            self._append_bytes(framing.MAGIC + pack_chunk(ChunkTag.FILE_HEADER, header))

    def write(self, record: Record) -> None:
        """Append `record`. A stream's header must be written before its samples."""
        if isinstance(record, Samples):
            self._write_stream_chunk(ChunkTag.SAMPLES, record.stream_id, self._pack_samples(record))
        elif isinstance(record, StreamHeader):
            self._stream_states[record.id] = _StreamState(is_text=record.format == "string")
            body, closing_tag, _ = record.xml.rpartition("</info>")
            role_element = f"<{framing.ROLE_ELEMENT}>{record.role}</{framing.ROLE_ELEMENT}>"
            self._write_stream_chunk(ChunkTag.STREAM_HEADER, record.id, (body + role_element + closing_tag).encode())
        else:
            clock_offset = framing.CLOCK_OFFSET.pack(record.timestamp, record.offset_s)
            self._write_stream_chunk(ChunkTag.CLOCK_OFFSET, record.stream_id, clock_offset)
            # Readers resume at a boundary chunk after damaged data.
            self._append_bytes(pack_chunk(ChunkTag.BOUNDARY, framing.BOUNDARY_UUID))

    def close(self) -> None:
        """Append each stream's footer. The caller closes the file."""
        for stream_id, stream_state in self._stream_states.items():
            footer = _encode_info_xml(
                first_timestamp=stream_state.first_timestamp,
                last_timestamp=stream_state.last_timestamp,
                sample_count=stream_state.sample_count,
            )
            self._write_stream_chunk(ChunkTag.STREAM_FOOTER, stream_id, footer)

    def _write_stream_chunk(self, tag: ChunkTag, stream_id: int, content: bytes) -> None:
        self._append_bytes(pack_chunk(tag, _pack_stream_id(stream_id) + content))

    def _pack_samples(self, samples: Samples) -> bytes:
        """Encode `samples` as the content of a chunk, and update the values for the stream's footer."""
        stream_state = self._stream_states[samples.stream_id]
        timestamps = samples.timestamps.tolist()
        if not stream_state.sample_count:
            stream_state.first_timestamp = timestamps[0]
        stream_state.last_timestamp = timestamps[-1]
        stream_state.sample_count += len(timestamps)
        # Plain bytes: for the usual single sample, NumPy's record arrays take longer than the write itself.
        value_bytes = b"" if stream_state.is_text else samples.values.tobytes()
        sample_size = len(value_bytes) // len(timestamps)
        parts = [pack_count(len(timestamps))]
        for index, timestamp in enumerate(timestamps):
            parts.append(_pack_timestamp(framing.TIMESTAMP_FLAG, timestamp))
            parts.append(value_bytes[index * sample_size : (index + 1) * sample_size])
            if stream_state.is_text:
                parts += (pack_count(len(text)) + text for text in samples.values[index])
        return b"".join(parts)


def _encode_info_xml(**elements: object) -> bytes:
    body = "".join(f"<{name}>{value}</{name}>" for name, value in elements.items())
    return f'<?xml version="1.0"?><info>{body}</info>'.encode()
