"""The reader for XDF files.

A session's own file is read in the recorded order of arrival. Files from other recorders are loaded with pyxdf, which
synchronises the streams' clocks.
"""

import io
import itertools
import logging
import struct
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from affectloop.acquisition.formats.quantity_inference import ReaderAssumptions
from affectloop.acquisition.formats.recording import MarkerTable, Recording, build_records
from affectloop.acquisition.formats.size_limits import check_shape
from affectloop.acquisition.formats.timestamp_repair import repair_timestamps
from affectloop.acquisition.formats.xdf import framing
from affectloop.acquisition.formats.xdf.framing import ChunkTable, ChunkTag
from affectloop.acquisition.records import ClockOffset, MarkerRowReader, Record, Samples, StreamHeader, repair_xml
from affectloop.acquisition.stream_selection import classify_stream
from affectloop.core.array_types import Float64Array
from affectloop.core.config.settings import SourceSettings
from affectloop.core.errors import RecordingError

_STREAM_DATA_TAGS = (ChunkTag.SAMPLES, ChunkTag.CLOCK_OFFSET, ChunkTag.STREAM_FOOTER)
_SAMPLE_PREFIX = struct.Struct("<xd")  # the timestamp flag, which is skipped, and the timestamp


class SessionXdfContent(NamedTuple):
    """The records of a session's XDF, and the size in bytes up to the end of its last complete chunk."""

    records: list[Record]
    valid_size: int


class _StreamSeries(NamedTuple):
    """A stream as pyxdf loads it. `values` has shape (sample, column), and is a list for a text stream."""

    timestamps: Float64Array
    values: Any


def read_xdf(path: Path, label_keys: Container[str], assumptions: ReaderAssumptions) -> Recording:
    """Read an XDF file that a session or another recorder wrote. Damaged parts are skipped, with a note.

    Markers keep their texts, so `label_keys` is unused. `formats.registry` documents the parameters, which all readers
    share.

    Raises
    ------
    RecordingError
        If the file is not XDF, is unreadable or too large, has a newer format, or has no unambiguous fNIRS stream.
    """
    content = path.read_bytes()
    chunks = _parse_usable_chunks(content)
    if not len(chunks.tags) or chunks.tags[0] != ChunkTag.FILE_HEADER:
        raise RecordingError(f"{path} is not an XDF file: it lacks the header. Copy it again.")
    notes: list[str] = []
    try:
        file_header = ElementTree.fromstring(content[chunks.content_offsets[0] : chunks.end_offsets[0]])
        version = file_header.findtext(framing.VERSION_ELEMENT)  # only a session's own file has one
        if version and int(version) > framing.FORMAT_VERSION:
            raise RecordingError(f"{path} has format {version}, newer than this affectloop's. Upgrade it.")
        _check_sizes(path, chunks)
        with np.errstate(all="ignore"):  # damaged timestamps can have any value
            if version:
                records = list(_iter_session_records(chunks))
            else:
                records = _read_third_party_records(path, chunks, assumptions.settings, notes)
    except (ValueError, LookupError, TypeError, struct.error, ElementTree.ParseError) as error:
        raise RecordingError(f"{path} is damaged ({error}). Copy it again.") from error
    if not any(isinstance(record, StreamHeader) and record.role == "signal" for record in records):
        raise RecordingError(f"{path} was cut off before its signal began. Copy it again.")
    notes += _describe_lost_bytes(path, chunks)
    recording = Recording(records, notes=notes)
    if not version:
        recording.annotate_markers()
    return recording


def _describe_lost_bytes(path: Path, chunks: ChunkTable) -> list[str]:
    """Return notes on the bytes between the usable chunks and after the last one."""
    notes = []
    gap_sizes = chunks.start_offsets[1:] - chunks.end_offsets[:-1]
    if gap_sizes.any():
        first_gap_offset = chunks.end_offsets[np.argmax(gap_sizes > 0)]
        notes.append(
            f"{path.name} is damaged from byte {first_gap_offset:,}: {gap_sizes.sum():,} bytes within it are lost."
        )
    valid_size = chunks.end_offsets.item(-1)
    trailing_size = len(chunks.data) - valid_size
    if trailing_size > 0:
        loss = f"its last {trailing_size:,} bytes are lost"
        notes.append(f"{path.name} is cut short or damaged after byte {valid_size:,}: {loss}.")
    return notes


def parse_session_xdf(content: bytes) -> SessionXdfContent:
    """Parse the `content` of a session's own XDF file, which may be truncated or have no records yet."""
    chunks = _parse_usable_chunks(content)
    records = list(_iter_session_records(chunks))
    return SessionXdfContent(records, valid_size=int(chunks.end_offsets.max(initial=0)))


def _parse_usable_chunks(content: bytes) -> ChunkTable:
    """Index the complete chunks, except those of streams whose header is lost."""
    chunks = framing.parse_complete_chunks(content)
    has_header = np.isin(chunks.stream_ids, chunks.stream_ids[chunks.tags == ChunkTag.STREAM_HEADER])
    return chunks.select_chunks(has_header | ~np.isin(chunks.tags, _STREAM_DATA_TAGS))


def _iter_stream_headers(chunks: ChunkTable) -> Iterator[tuple[int, str]]:
    """Yield each stream's id and its XML description."""
    headers = chunks.select_chunks(chunks.tags == ChunkTag.STREAM_HEADER)
    for stream_id, content in zip(headers.stream_ids.tolist(), headers.list_contents(), strict=True):
        yield stream_id, repair_xml(str(content[framing.STREAM_ID.size :], "utf-8", "replace"))


def _check_sizes(path: Path, chunks: ChunkTable) -> None:
    """Check the column and sample counts that the file states, before memory is allocated for them."""
    for _, xml in _iter_stream_headers(chunks):
        column_count = int(ElementTree.fromstring(xml).findtext("channel_count", "1"))
        check_shape(path, 0, column_count)
    content_sizes = chunks.end_offsets - chunks.content_offsets
    has_excess_samples = (chunks.tags == ChunkTag.SAMPLES) & (chunks.sample_counts > content_sizes)
    if has_excess_samples.any():
        raise ValueError("a chunk states more samples than it has bytes")


def _iter_session_records(chunks: ChunkTable) -> Iterator[Record]:
    """Yield the records of a session's own file in order of arrival.

    Every chunk other than signal and gaze samples is a delimiter. The samples between two delimiters become one record
    per stream, since their chunking changes no result.
    """
    streams = {stream_id: _parse_session_stream(stream_id, xml) for stream_id, xml in _iter_stream_headers(chunks)}
    marker_stream_ids = [stream_id for stream_id, stream in streams.items() if stream.role == "markers"]
    is_delimiter = (chunks.tags != ChunkTag.SAMPLES) | np.isin(chunks.stream_ids, marker_stream_ids)
    delimiter_indices = np.flatnonzero(is_delimiter).tolist()
    delimiter_tags = chunks.tags[is_delimiter].tolist()
    delimiter_stream_ids = chunks.stream_ids[is_delimiter].tolist()
    start_index = 0
    for chunk_index, tag, stream_id in zip(delimiter_indices, delimiter_tags, delimiter_stream_ids, strict=True):
        yield from _merge_sample_chunks(chunks, start_index, chunk_index, streams)
        if tag == ChunkTag.SAMPLES:
            yield _unpack_samples(streams[stream_id], chunks.join_sample_bytes(np.array([chunk_index])))
        elif tag == ChunkTag.STREAM_HEADER:
            yield streams[stream_id]
        elif tag == ChunkTag.CLOCK_OFFSET:
            body_offset = chunks.content_offsets[chunk_index] + framing.STREAM_ID.size
            body = chunks.data[body_offset : chunks.end_offsets[chunk_index]]
            yield ClockOffset(stream_id, *framing.CLOCK_OFFSET.unpack(body))
        start_index = chunk_index + 1
    yield from _merge_sample_chunks(chunks, start_index, len(chunks.tags), streams)


def _parse_session_stream(stream_id: int, xml: str) -> StreamHeader:
    """Parse a stream header with the role that the recorder added. An unknown role counts as markers."""
    role = ElementTree.fromstring(xml).findtext(framing.ROLE_ELEMENT)
    if role == "signal":
        return StreamHeader.from_xml(stream_id, "signal", xml)
    if role == "gaze":
        return StreamHeader.from_xml(stream_id, "gaze", xml)
    return StreamHeader.from_xml(stream_id, "markers", xml)


def _merge_sample_chunks(
    chunks: ChunkTable, start_index: int, stop_index: int, streams: dict[int, StreamHeader]
) -> Iterator[Samples]:
    """Yield one record per stream for the sample chunks from `start_index` up to `stop_index`."""
    stream_ids = chunks.stream_ids[start_index:stop_index]
    for stream_id in dict.fromkeys(stream_ids.tolist()):
        chunk_indices = start_index + np.flatnonzero(stream_ids == stream_id)
        yield _unpack_samples(streams[stream_id], chunks.join_sample_bytes(chunk_indices))


def _unpack_samples(stream: StreamHeader, body: bytes) -> Samples:
    """Decode consecutive samples of `stream`, each with its own timestamp, as `XdfRecorder` writes them."""
    if stream.format != "string":
        rows = np.frombuffer(body, framing.build_sample_dtype(stream.format, len(stream.columns)))
        return Samples(stream.id, rows["timestamp"].copy(), rows["values"].copy())
    timestamps = []
    values = []
    offset = 0
    while offset < len(body):
        (timestamp,) = _SAMPLE_PREFIX.unpack_from(body, offset)
        timestamps.append(timestamp)
        offset += _SAMPLE_PREFIX.size
        for _ in stream.columns:
            length, offset = framing.unpack_count(memoryview(body), offset)
            values.append(body[offset : offset + length])
            offset += length
    return Samples(stream.id, np.array(timestamps), np.array(values, dtype=object).reshape(len(timestamps), -1))


def _read_third_party_records(
    path: Path, chunks: ChunkTable, source_settings: SourceSettings, notes: list[str]
) -> list[Record]:
    """Select the signal and marker streams of another recorder's file, and convert them to records on one clock."""
    streams = [StreamHeader.from_xml(stream_id, "markers", xml) for stream_id, xml in _iter_stream_headers(chunks)]
    sample_counts = _count_samples(chunks, streams)
    signal_streams = _select_signal_streams(path, streams, sample_counts, source_settings.stream)
    signal_stream = signal_streams[0]
    other_streams = [stream for stream in streams if stream not in signal_streams]
    marker_streams = [stream for stream in other_streams if classify_stream(stream, source_settings) == "markers"]
    selected_streams = [*signal_streams, *marker_streams]
    series = _load_synchronised_series(chunks, selected_streams)
    for stream in selected_streams:  # pyxdf skips the data after a damaged chunk, and only logs that
        lost_count = sample_counts[stream.id] - len(series[stream.id].timestamps)
        if lost_count > 0:
            notes.append(f"{path.name} is damaged: {lost_count:,} samples of {stream} are lost.")
    nonempty_marker_streams = [stream for stream in marker_streams if sample_counts[stream.id]]
    notes += _describe_unsynchronised_streams(chunks, signal_stream, nonempty_marker_streams)
    signal = _join_signal_streams(path, signal_streams, series, notes)
    marker_tables = [
        _build_marker_table(stream, series[stream.id]) for stream in marker_streams if len(series[stream.id].timestamps)
    ]
    return build_records(
        path,
        list(signal_stream.columns),
        signal.timestamps,
        signal.values,
        markers=[],
        simulated=signal_stream.simulated,
        stream_name=signal_stream.name,
        marker_tables=marker_tables,
    )


def _count_samples(chunks: ChunkTable, streams: list[StreamHeader]) -> dict[int, int]:
    """Return the number of samples that the chunks state for each stream id."""
    sample_chunks = chunks.select_chunks(chunks.tags == ChunkTag.SAMPLES)
    return {
        stream.id: int(sample_chunks.sample_counts[sample_chunks.stream_ids == stream.id].sum()) for stream in streams
    }


def _select_signal_streams(
    path: Path, streams: list[StreamHeader], sample_counts: dict[int, int], stream_name: str
) -> list[StreamHeader]:
    """Return the numeric streams named `stream_name`, else those of type NIRS. They must all have one source.

    A source has several streams if it was restarted during the recording.
    """
    numeric_streams = [stream for stream in streams if stream.format != "string"]
    candidates = [stream for stream in numeric_streams if stream.name.casefold() == stream_name.casefold()]
    if not candidates:
        candidates = [stream for stream in numeric_streams if "nirs" in stream.type.lower()]
    nonempty_candidates = [stream for stream in candidates if sample_counts[stream.id]]
    signal_streams = nonempty_candidates or candidates
    sources = {(stream.name, stream.hostname, stream.columns) for stream in signal_streams}
    if len(sources) != 1:
        raise _build_signal_selection_error(path, signal_streams, streams)
    return signal_streams


def _join_signal_streams(
    path: Path, signal_streams: list[StreamHeader], series: dict[int, _StreamSeries], notes: list[str]
) -> _StreamSeries:
    """Concatenate the streams of one source in time order. Raise RecordingError if they overlap."""
    segments = []
    for stream in signal_streams:
        timestamps, values = series[stream.id]
        segments.append(_StreamSeries(repair_timestamps(path.name, timestamps, notes), values))
    # The slices, unlike indices, also work for a segment without samples.
    segments.sort(key=lambda segment: segment.timestamps[:1].tolist())
    for earlier, later in itertools.pairwise(segments):
        if (earlier.timestamps[-1:] >= later.timestamps[:1]).any():
            raise _build_signal_selection_error(path, signal_streams, signal_streams)
    if len(segments) > 1:
        notes.append(
            f"{path.name} has {len(segments)} consecutive streams {signal_streams[0]}, which are read as one signal."
        )
    timestamps = np.concatenate([segment.timestamps for segment in segments])
    values = np.concatenate([segment.values for segment in segments])
    return _StreamSeries(timestamps, values)


def _build_marker_table(stream: StreamHeader, series: _StreamSeries) -> MarkerTable:
    values = np.array(series.values, dtype=object) if stream.format == "string" else series.values
    rows = MarkerRowReader(stream).read_rows(series.timestamps, values)
    return MarkerTable(stream, list(rows))


def _describe_unsynchronised_streams(
    chunks: ChunkTable, signal_stream: StreamHeader, marker_streams: list[StreamHeader]
) -> list[str]:
    """Return a note for each marker stream that is assumed, without clock offsets, to be on the signal's clock."""
    synchronised_ids = set(chunks.stream_ids[chunks.tags == ChunkTag.CLOCK_OFFSET].tolist())
    return [
        f"{stream} comes from another machine than the signal, and the file lacks the clock offsets between them. "
        "Its timestamps are assumed to be on the signal's clock."
        for stream in marker_streams
        if stream.hostname != signal_stream.hostname and not synchronised_ids.issuperset((stream.id, signal_stream.id))
    ]


def _load_synchronised_series(chunks: ChunkTable, streams: list[StreamHeader]) -> dict[int, _StreamSeries]:
    """Load `streams` with pyxdf, which applies the clock offsets, and return them by stream id."""
    import pyxdf

    file = io.BytesIO(_extract_streams(chunks, streams))  # pyxdf parses sample by sample, so other streams cost time
    logging.getLogger("pyxdf").setLevel(logging.CRITICAL)
    loaded_streams, _ = pyxdf.load_xdf(file, dejitter_timestamps=False)  # dejittering would remove short gaps
    return {
        loaded_stream["info"]["stream_id"]: _StreamSeries(loaded_stream["time_stamps"], loaded_stream["time_series"])
        for loaded_stream in loaded_streams
    }


def _extract_streams(chunks: ChunkTable, streams: list[StreamHeader]) -> bytes:
    """Return the content of an XDF file that has only `streams`, with their repaired headers."""
    parts = [framing.MAGIC]
    for stream in streams:
        header = framing.STREAM_ID.pack(stream.id) + stream.xml.encode()
        parts.append(framing.pack_chunk(ChunkTag.STREAM_HEADER, header))
    stream_ids = [stream.id for stream in streams]
    is_stream_data = np.isin(chunks.tags, _STREAM_DATA_TAGS) & np.isin(chunks.stream_ids, stream_ids)
    selected_chunks = chunks.select_chunks(is_stream_data | (chunks.tags == ChunkTag.BOUNDARY))
    for tag, content in zip(selected_chunks.tags.tolist(), selected_chunks.list_contents(), strict=True):
        parts.append(framing.pack_chunk(tag, bytes(content)))
    return b"".join(parts)


def _build_signal_selection_error(
    path: Path, signal_streams: list[StreamHeader], streams: list[StreamHeader]
) -> RecordingError:
    """Return the error for a file without exactly one signal. It lists `signal_streams`, or else all `streams`."""
    streams_text = ", ".join(f'"{stream.name}" ({stream.type})' for stream in signal_streams or streams) or "none"
    return RecordingError(
        f"{path} has {len(signal_streams) or 'no'} fNIRS streams; found: {streams_text}. "
        "If one of them is the signal, name it with source.stream in lab.toml."
    )
