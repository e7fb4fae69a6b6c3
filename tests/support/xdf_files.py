"""XDF files as another recorder writes them."""

import struct

import numpy as np

from affectloop.acquisition.formats.xdf import framing
from affectloop.acquisition.formats.xdf.framing import ChunkTag
from affectloop.acquisition.records import Column
from tests.support import synthetic_signals

FILE_HEADER = b"XDF:" + framing.pack_chunk(ChunkTag.FILE_HEADER, b"<info/>")
START_TIMESTAMP = 5000


def pack_stream_chunk(tag, stream_id, content):
    return framing.pack_chunk(tag, struct.pack("<I", stream_id) + content)


def pack_sample_chunk(stream_id, encoded_samples):
    return pack_stream_chunk(
        ChunkTag.SAMPLES, stream_id, framing.pack_count(len(encoded_samples)) + b"".join(encoded_samples)
    )


def pack_timestamp(timestamp):
    return struct.pack("<Bd", framing.TIMESTAMP_FLAG, timestamp)


def format_info_xml(**elements):
    children = "".join(f"<{name}>{value}</{name}>" for name, value in elements.items())
    return f"<info>{children}</info>"


def pack_stream(stream_id, name, stream_type, timestamps, rows, columns, rate_hz=0, host="lab"):
    """Return a stream's header and samples. `rows` are texts or numbers, of shape (sample, column)."""
    is_text = isinstance(rows[0][0], str)
    channels = "".join(
        f"<channel><label>{column.label}</label><type>{column.type}</type></channel>" for column in columns
    )
    xml = format_info_xml(
        name=name,
        type=stream_type,
        channel_count=len(columns),
        nominal_srate=rate_hz,
        channel_format="string" if is_text else "double64",
        hostname=host,
        desc=f"<channels>{channels}</channels>",
    )
    encoded_samples = []
    for timestamp, row in zip(timestamps, rows, strict=True):
        if is_text:
            value_bytes = b"".join(framing.pack_count(len(text)) + text.encode() for text in row)
        else:
            value_bytes = np.asarray(row, "<f8").tobytes()
        encoded_samples.append(pack_timestamp(timestamp) + value_bytes)
    header_chunk = pack_stream_chunk(ChunkTag.STREAM_HEADER, stream_id, xml.encode())
    return header_chunk + pack_sample_chunk(stream_id, encoded_samples)


def write_xdf(path, marker_streams=(), timestamps=None, event_codes=None, marker_host="lab"):
    """Write the synthetic signal from `START_TIMESTAMP` on. A marker stream is a list of (seconds, text, ...)."""
    times_s = synthetic_signals.make_timestamps()
    values = synthetic_signals.make_density(times_s)
    columns = list(synthetic_signals.COLUMNS)
    if event_codes is not None:
        values = np.column_stack([values, event_codes])
        columns.append(Column("Event"))
    if timestamps is None:
        timestamps = times_s
    content = FILE_HEADER + pack_stream(1, "OxySoft", "NIRS", START_TIMESTAMP + timestamps, values, columns, rate_hz=10)
    for stream_id, markers in enumerate(marker_streams, 2):
        marker_timestamps = [START_TIMESTAMP + time_s for time_s, *_ in markers]
        rows = [texts for _, *texts in markers]
        marker_columns = [Column(label) for label in "abc"[: len(rows[0])]]
        content += pack_stream(
            stream_id, f"Task {stream_id}", "Markers", marker_timestamps, rows, marker_columns, host=marker_host
        )
    path.write_bytes(content)
    return path
