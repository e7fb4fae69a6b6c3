"""The XDF file that a session records, as pyxdf and the reader see it."""

import numpy as np
import pytest
import pyxdf

from affectloop.acquisition.formats.registry import read_recording
from affectloop.acquisition.records import ClockOffset, Samples, StreamHeader, build_text_sample
from affectloop.core.errors import RecordingError
from tests.support.recordings import open_recorder
from tests.support.xdf_files import format_info_xml


def build_stream_header(stream_id, role, channel_format, column_count):
    xml = format_info_xml(
        name=role, type=role, channel_count=column_count, nominal_srate=0, channel_format=channel_format
    )
    return StreamHeader.from_xml(stream_id, role, xml)


VALUES = np.arange(12, dtype=np.float32).reshape(4, 3)
RECORDS = [
    build_stream_header(1, "signal", "float32", 3),
    build_stream_header(2, "markers", "string", 1),
    ClockOffset(1, 5.0, 0.25),
    ClockOffset(2, 5.0, 0.25),
    Samples(1, np.array([5.0, 5.1, 5.2]), VALUES[:3]),
    build_text_sample(2, 5.15, "Süß <b>"),
    Samples(1, np.array([5.3]), VALUES[3:]),
]


def write_records(path):
    """Write `RECORDS`, and return the file's size after each."""
    file_sizes = []
    with open_recorder(path) as recorder:
        for record in RECORDS:
            recorder.write(record)
            file_sizes.append(path.stat().st_size)
    return file_sizes


def test_recording_is_readable_by_pyxdf(tmp_path):
    write_records(tmp_path / "a.xdf")
    (signal, markers), _ = pyxdf.load_xdf(tmp_path / "a.xdf")
    np.testing.assert_array_equal(signal["time_series"], VALUES)
    np.testing.assert_allclose(signal["time_stamps"], [5.25, 5.35, 5.45, 5.55])
    assert markers["time_series"] == [["Süß <b>"]]
    assert signal["footer"]["info"]["sample_count"] == ["4"]


def test_recording_truncated_at_any_byte_gives_complete_chunks_and_note(tmp_path):
    file_sizes = write_records(tmp_path / "a.xdf")
    truncated_path = tmp_path / "cut.xdf"
    content = (tmp_path / "a.xdf").read_bytes()
    for length in range(file_sizes[-1] + 1):
        truncated_path.write_bytes(content[:length])
        if length < file_sizes[0]:
            with pytest.raises(RecordingError):
                read_recording(truncated_path)
            continue
        recording = read_recording(truncated_path)
        expected_samples = [
            record
            for record, file_size in zip(RECORDS, file_sizes, strict=True)
            if file_size <= length and isinstance(record, Samples)
        ]
        actual_samples = [record for record in recording.records if isinstance(record, Samples)]
        np.testing.assert_equal(actual_samples, expected_samples)
        if length > file_sizes[3]:  # from here on, each record is one chunk
            assert bool(recording.notes) == (length not in file_sizes)
