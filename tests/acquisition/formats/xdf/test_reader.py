"""Reading truncated and damaged XDF files. test_recorder.py truncates a session's own file at every byte."""

import itertools
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from affectloop.acquisition.channels.column_mapping import is_concentration_unit
from affectloop.acquisition.formats.registry import read_recording
from affectloop.acquisition.formats.xdf import framing
from affectloop.acquisition.formats.xdf.framing import ChunkTag
from affectloop.acquisition.formats.xdf.reader import parse_session_xdf
from affectloop.acquisition.records import Samples
from affectloop.core.errors import RecordingError
from tests.support.xdf_files import FILE_HEADER, format_info_xml, pack_sample_chunk, pack_stream_chunk, pack_timestamp

SESSION_FILE_HEADER = b"XDF:" + framing.pack_chunk(
    ChunkTag.FILE_HEADER, b"<info><affectloop_tape>1</affectloop_tape></info>"
)

property_test_settings = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def pack_stream_start(stream_id, stream_type, channel_format, rate_hz, role):
    """Return the header of a stream with one column, and a clock offset of 0."""
    xml = format_info_xml(
        name=stream_type,
        type=stream_type,
        channel_count=1,
        nominal_srate=rate_hz,
        channel_format=channel_format,
        **{framing.ROLE_ELEMENT: role},
    )
    header_chunk = pack_stream_chunk(ChunkTag.STREAM_HEADER, stream_id, xml.encode())
    offset_chunk = pack_stream_chunk(ChunkTag.CLOCK_OFFSET, stream_id, struct.pack("<dd", 5, 0))
    return header_chunk + offset_chunk


def generate_xdf_chunks(sample_counts, is_session_xdf):
    """Yield all headers as one part, and then a signal chunk and a marker per count. The values count from 0."""
    headers = SESSION_FILE_HEADER if is_session_xdf else FILE_HEADER
    headers += pack_stream_start(1, "NIRS", "float32", 10, "signal")
    headers += pack_stream_start(2, "Markers", "string", 0, "markers")
    yield headers
    all_indices = itertools.count()
    for sample_count in sample_counts:
        indices = itertools.islice(all_indices, sample_count)
        yield pack_sample_chunk(1, [pack_timestamp(5 + index / 10) + struct.pack("<f", index) for index in indices])
        yield pack_sample_chunk(2, [pack_timestamp(5) + b"\x01\x01A"])  # the text's length is one byte wide


def collect_signal_values(records):
    signal_records = [record for record in records if isinstance(record, Samples) and record.stream_id == 1]
    return [value for record in signal_records for value in np.ravel(record.values)]


@property_test_settings
@given(st.lists(st.integers(2, 6), min_size=1, max_size=4), st.booleans(), st.data())
def test_file_truncated_at_any_byte_gives_complete_chunks_and_note(
    tmp_path_factory, sample_counts, is_session_xdf, data
):
    parts = list(generate_xdf_chunks(sample_counts, is_session_xdf))
    path = tmp_path_factory.getbasetemp() / "a.xdf"
    end_offsets = list(itertools.accumulate(map(len, parts)))
    length = end_offsets[-1] - data.draw(st.integers(0, end_offsets[-1]))
    path.write_bytes(b"".join(parts)[:length])
    complete_sample_count = sum(
        sample_count
        for sample_count, end_offset in zip(sample_counts, end_offsets[1::2], strict=True)
        if end_offset <= length
    )
    try:
        recording = read_recording(path)
    except RecordingError:
        assert not complete_sample_count
        return
    assert collect_signal_values(recording.records) == list(range(complete_sample_count))
    if complete_sample_count:
        assert bool(recording.notes) == (length not in end_offsets)


@property_test_settings
@given(st.booleans(), st.data())
def test_file_with_any_byte_changed_is_read_or_named_in_error(tmp_path_factory, is_session_xdf, data):
    content = bytearray(b"".join(generate_xdf_chunks([3, 3], is_session_xdf)))
    path = tmp_path_factory.getbasetemp() / "a.xdf"
    byte_value = data.draw(st.integers(0, 255))
    distance_from_end = data.draw(st.integers(1, 160) | st.integers(1, len(content)))  # the samples are at the end
    content[-distance_from_end] = byte_value
    path.write_bytes(content)
    try:
        assert read_recording(path).signal_stream.role == "signal"
    except RecordingError as error:
        assert "a.xdf" in str(error)


def test_samples_in_damaged_chunk_are_reported_as_lost(tmp_path):
    parts = list(generate_xdf_chunks([3, 4], is_session_xdf=False))
    parts[3] = parts[3][:11] + b"\x03" + parts[3][12:]  # an invalid width for the sample count
    (tmp_path / "a.xdf").write_bytes(b"".join(parts))
    assert '4 samples of "NIRS" are lost' in read_recording(tmp_path / "a.xdf").notes[0]


@pytest.mark.parametrize("is_session_xdf", [True, False])
def test_reader_resumes_at_boundary_after_zeroed_bytes(tmp_path, is_session_xdf):
    parts = list(generate_xdf_chunks([3, 2, 2], is_session_xdf))
    path = tmp_path / "a.xdf"
    parts[3] = bytes(len(parts[3]))
    parts[4] += framing.pack_chunk(ChunkTag.BOUNDARY, framing.BOUNDARY_UUID)
    path.write_bytes(b"".join(parts))
    recording = read_recording(path)
    assert collect_signal_values(recording.records) == [0, 1, 2, 5, 6]
    assert f"{len(parts[3] + parts[4])} bytes within it are lost" in recording.notes[0]
    if is_session_xdf:  # a resumed session truncates its file to this size
        assert parse_session_xdf(path.read_bytes()).valid_size == path.stat().st_size


def pack_cp1252_stream(stream_id, start_s, sample_count):
    """Return a stream whose header is not UTF-8. Its values are its id, and only the first has a timestamp."""
    xml = format_info_xml(
        name="OxySoft",
        type="NIRS",
        channel_count=1,
        nominal_srate=10,
        channel_format="float32",
        desc="<channels><channel><unit>µM</unit></channel></channels>",
    )
    header_chunk = pack_stream_chunk(ChunkTag.STREAM_HEADER, stream_id, xml.encode("cp1252"))
    if not sample_count:
        return header_chunk
    value_bytes = struct.pack("<f", stream_id)
    first_sample = pack_timestamp(start_s) + value_bytes
    later_samples = [b"\0" + value_bytes] * (sample_count - 1)
    return header_chunk + pack_sample_chunk(stream_id, [first_sample, *later_samples])


def test_consecutive_streams_of_restarted_source_are_one_signal(tmp_path):
    last_stream = pack_cp1252_stream(1, start_s=9, sample_count=2)
    empty_stream = pack_cp1252_stream(2, start_s=0, sample_count=0)
    first_stream = pack_cp1252_stream(3, start_s=5, sample_count=3)
    path = tmp_path / "a.xdf"
    path.write_bytes(FILE_HEADER + last_stream + empty_stream + first_stream)
    recording = read_recording(path)
    assert collect_signal_values(recording.records) == [3, 3, 3, 1, 1]
    np.testing.assert_allclose(np.diff(recording.records[-1].timestamps), [0.1, 0.1, 3.8, 0.1])
    assert recording.signal_stream.columns[0].unit == "\ufffdM"
    assert is_concentration_unit(recording.signal_stream.columns[0].unit)


def test_overlapping_signal_streams_are_rejected(tmp_path):
    first_stream = pack_cp1252_stream(1, start_s=5, sample_count=3)
    second_stream = pack_cp1252_stream(2, start_s=5.1, sample_count=3)
    path = tmp_path / "a.xdf"
    path.write_bytes(FILE_HEADER + first_stream + second_stream)
    with pytest.raises(RecordingError, match="2 fNIRS streams"):
        read_recording(path)
