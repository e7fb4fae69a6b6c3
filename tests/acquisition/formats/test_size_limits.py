"""Files that state or unpack to an excessive size are rejected before their values are loaded."""

import gzip
import zipfile

import h5py
import numpy as np
import pytest

from affectloop.acquisition.formats import size_limits
from affectloop.acquisition.formats.registry import read_recording
from affectloop.acquisition.formats.xdf.framing import ChunkTag
from affectloop.core.errors import MontageError, RecordingError
from affectloop.core.montage import MontageLayout
from tests.support import synthetic_signals
from tests.support.xdf_files import FILE_HEADER, pack_stream_chunk


@pytest.mark.parametrize(
    ("name", "shape", "expected_message"),
    [
        ("data1/dataTimeSeries", (10**9, 48), "50,000,000 samples"),
        ("data1/dataTimeSeries", (10**5, 10**5), "50,000 columns"),
        ("data1/dataTimeSeries", (20 * 10**6, 48), "500,000,000 values"),
        ("data1/time", (10**11,), "50,000,000 samples"),
        ("probe/sourcePos3D", (10**10, 3), "far more than a recording needs"),
        ("stim1/data", (100_001, 3), "100,000 events"),
    ],
)
def test_snirf_with_oversized_dataset_is_rejected_before_loading(tmp_path, name, shape, expected_message):
    path = synthetic_signals.write_snirf(tmp_path / "a.snirf", edits={name: None})
    with h5py.File(path, "a") as file:
        file.create_dataset(f"nirs/{name}", shape, np.float64, compression="gzip")
    with pytest.raises(RecordingError, match=expected_message):
        read_recording(path)


def test_compressed_file_above_unpacked_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_UNPACKED_BYTES", 10**6)
    (tmp_path / "a.fif.gz").write_bytes(gzip.compress(bytes(2 * 10**6)))
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as workbook:
        workbook.writestr("xl/sharedStrings.xml", bytes(2 * 10**6))
    for name in ("a.fif.gz", "a.xlsx"):
        with pytest.raises(RecordingError, match="once unpacked"):
            read_recording(tmp_path / name)


def test_xdf_with_too_many_columns_is_rejected(tmp_path):
    xml = b"<info><channel_count>9000000000</channel_count></info>"
    (tmp_path / "a.xdf").write_bytes(FILE_HEADER + pack_stream_chunk(ChunkTag.STREAM_HEADER, 1, xml))
    with pytest.raises(RecordingError, match="50,000 columns"):
        read_recording(tmp_path / "a.xdf")


def test_montage_with_too_many_channels_is_rejected():
    pairs = [(1, detector) for detector in range(1, 5002)]
    with pytest.raises(MontageError, match="more than the 5,000"):
        MontageLayout("large", pairs, {}, {}).build_montage(30)
