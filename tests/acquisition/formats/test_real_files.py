"""Real recordings, and synthetic files with the defects that real ones have."""

import re
import struct

import mne
import numpy as np
import pytest

from affectloop.acquisition.formats.registry import read_recording
from affectloop.acquisition.formats.xdf.framing import ChunkTag
from affectloop.acquisition.montage_selection import choose_montage
from affectloop.acquisition.records import Column
from affectloop.console.loaders.cohort import CohortReadOptions, read_cohort
from affectloop.console.loaders.replay_source import open_replay_source
from affectloop.console.replay import replay
from affectloop.core.config.settings import MontageSettings
from affectloop.core.errors import AffectloopError, MontageError, RecordingError
from tests.support import synthetic_signals
from tests.support.mne_reference import read_raw_snirf
from tests.support.session_results import read_session_json
from tests.support.snirf_files import POSITIONS_MM, build_stimulus_edits
from tests.support.xdf_files import FILE_HEADER, pack_stream, pack_stream_chunk


def compute_file_features(path, **montage_settings):
    recording = read_recording(path)
    montage = choose_montage(MontageSettings(**montage_settings), recording.layout)
    return synthetic_signals.collect_features(recording.records, montage=montage)


@pytest.fixture(scope="module")
def expected_features():
    return synthetic_signals.collect_features(synthetic_signals.make_records())


def build_millisecond_edits():
    stimulus_edits = build_stimulus_edits(lambda rows: rows * [1000, 1000, 1])
    return {"metaDataTags/TimeUnit": "ms", "data1/time": synthetic_signals.make_timestamps() * 1000, **stimulus_edits}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"order": np.arange(48).reshape(2, 24).T.ravel()},
        {"order": np.random.default_rng(0).permutation(48)},
        {"edits": build_millisecond_edits()},
        {"edits": {"metaDataTags/TimeUnit": [b"unknown"], "data1/time": [0, 0.1]}},
    ],
    ids=["grouped", "interleaved", "shuffled", "milliseconds", "start and spacing"],
)
def test_snirf_column_order_and_time_format_do_not_change_features(tmp_path, expected_features, options):
    path = synthetic_signals.write_snirf(tmp_path / "a.snirf", **options)
    np.testing.assert_allclose(compute_file_features(path), expected_features, atol=1e-6)


def test_jittered_times_give_correct_rate_and_features(tmp_path, expected_features):
    times = np.cumsum(np.random.default_rng(0).normal(0.1, 0.0005, 1100))
    path = synthetic_signals.write_snirf(tmp_path / "a.snirf", times - times[0])
    assert read_recording(path).signal_stream.rate_hz == pytest.approx(10, rel=1e-3)
    np.testing.assert_allclose(compute_file_features(path), expected_features, atol=0.03)


@pytest.mark.parametrize("table", [[[1.0, 2.0]], [[np.nan, 1, 1]], "text"])
def test_malformed_stimulus_table_is_skipped_with_note(tmp_path, table):
    recording = read_recording(synthetic_signals.write_snirf(tmp_path / "a.snirf", edits={"stim2/data": table}))
    assert recording.collect_marker_texts() == {"positive"}
    assert 'stim2 ("negative")' in recording.notes[0]


@pytest.mark.parametrize(
    ("edits", "expected_message"),
    [
        ({"probe/sourcePos3D": None, "probe/detectorPos3D": None}, "no usable optode positions"),
        (
            # in units of the optode spacing
            {"probe/sourcePos3D": POSITIONS_MM["source"] / 30, "probe/detectorPos3D": POSITIONS_MM["detector"] / 30},
            "length unit is probably wrong",
        ),
    ],
)
def test_unusable_positions_require_distance_setting(tmp_path, expected_features, edits, expected_message):
    path = synthetic_signals.write_snirf(tmp_path / "a.snirf", edits=edits)
    with pytest.raises(MontageError, match=rf"{expected_message}.*montage\.distance_mm"):
        compute_file_features(path)
    np.testing.assert_allclose(compute_file_features(path, distance_mm=30), expected_features, atol=1e-6)


@pytest.mark.parametrize("file_name", ["a.snirf", "a.xdf", "a.fif", "a.oxy5", "a.txt", "a.xlsx", "a.fif.gz"])
@pytest.mark.parametrize("content", [None, b"", b"not a recording" * 100])
def test_unreadable_file_is_named_in_error(tmp_path, file_name, content):
    if content is not None:
        (tmp_path / file_name).write_bytes(content)
    with pytest.raises(RecordingError, match=re.escape(file_name)):
        read_recording(tmp_path / file_name)


def compute_task_features(path):
    recording = read_recording(path)
    montage = recording.layout.build_montage()
    return synthetic_signals.collect_features(recording.records, montage=montage, trials={"positive": ["task"]})


@pytest.mark.parametrize(("quantity", "tolerance_um"), [("intensity", 1e-3), ("density", 1e-3), ("haemoglobin", 0.05)])
def test_fif_gives_same_features_as_its_source_snirf(data_directory, tmp_path, quantity, tolerance_um):
    snirf_path = data_directory / "fnirs" / "artinis-1.snirf"
    fif_path = tmp_path / "a_raw.fif"
    with mne.use_log_level("error"):
        raw = read_raw_snirf(snirf_path)
        if quantity != "intensity":
            raw = mne.preprocessing.nirs.optical_density(raw)
        if quantity == "haemoglobin":
            raw = mne.preprocessing.nirs.beer_lambert_law(raw)
        raw.save(fif_path, fmt="double")
    snirf_features = compute_task_features(snirf_path)
    assert len(snirf_features) == 12
    np.testing.assert_allclose(snirf_features, compute_task_features(fif_path), atol=tolerance_um)


def pack_clock_offsets(stream_id, offset_s):
    """Return a clock offset chunk for every 5 s from 50 to 155 s on the recorder's clock."""
    measurements = [struct.pack("<dd", time_s - offset_s, offset_s) for time_s in range(50, 160, 5)]
    return b"".join(pack_stream_chunk(ChunkTag.CLOCK_OFFSET, stream_id, measurement) for measurement in measurements)


def test_third_party_xdf_is_aligned_by_clock_offsets(tmp_path, expected_features):
    columns = [
        Column(f"Rx{channel.detector} - Tx{channel.source} [{wavelength_nm}nm]")
        for wavelength_nm in (760, 850)
        for channel in synthetic_signals.MONTAGE.channels
    ]
    times_s = synthetic_signals.make_timestamps()
    density = synthetic_signals.make_density(times_s) / np.log(10)
    marker_timestamps = [onset_s + 900 for onset_s, _ in synthetic_signals.ONSETS]
    marker_rows = [[text] for _, text in synthetic_signals.ONSETS]
    parts = [
        FILE_HEADER,
        pack_stream(1, "Oxysoft", "NIRS", times_s + 50, density, columns, rate_hz=10),
        pack_stream(2, "E-Prime", "Markers", marker_timestamps, marker_rows, [Column()]),
        pack_clock_offsets(1, 0.0),
        pack_clock_offsets(2, -850.0),
    ]
    (tmp_path / "a.xdf").write_bytes(b"".join(parts))
    np.testing.assert_allclose(compute_file_features(tmp_path / "a.xdf"), expected_features, atol=1e-4)


@pytest.mark.parametrize(
    ("file_name", "expected_message"),
    [
        ("no-data.snirf", "holds no fNIRS signal"),
        ("minimal.xdf", "no fNIRS streams.*SendDataC"),
        ("clock-resets.xdf", "no fNIRS streams.*BioSemi"),
        ("empty-streams.xdf", "no fNIRS streams"),
        ("eyelink.edf", "an EyeLink eye-tracking recording, which holds no fNIRS signal"),
        ("eyelink-monocular.asc", "an EyeLink eye-tracking recording"),
        ("eyelink-binocular.asc", "an EyeLink eye-tracking recording"),
    ],
)
def test_real_file_without_usable_signal_raises_error_with_cause(data_directory, tmp_path, file_name, expected_message):
    with pytest.raises(AffectloopError, match=expected_message):
        replay(data_directory / "formats" / file_name, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_file_with_wrong_length_unit_replays_with_distance_setting(data_directory, tmp_path, config):
    config.write_text(config.read_text() + "[montage]\ndistance_mm = 20\n")
    replay(data_directory / "formats" / "wrong-length-unit.snirf", tmp_path / "out", config)
    info = read_session_json(tmp_path / "out")
    assert [info[key] for key in ("samples", "channels", "markers")] == [7450, 9, 8]


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [
        ("a.oxy4", b"OXY4", "Export it from OxySoft as SNIRF"),
        ("a.nirs", b"MATLAB 5.0", "Homer2.*Nirs2Snirf"),
        ("a.wl1", b"0.1 0.2", "NIRx.*Aurora"),
        ("a.hdr", b"[GeneralInfo]", "NIRx.*Aurora"),
        ("a.edf", b"0       ", "European Data Format"),
        ("a.csv", b"Header\nWave[nm],695,830", "Hitachi"),
        ("a.snirf", b"version https://git-lfs", "not downloaded"),
        ("a.snirf.gz", b"\x1f\x8b", "Unpack it"),
    ],
)
def test_unsupported_format_error_names_format_and_conversion(tmp_path, file_name, content, expected_message):
    (tmp_path / file_name).write_bytes(content)
    with pytest.raises(RecordingError, match=expected_message):
        read_recording(tmp_path / file_name)


def test_nirx_directory_error_names_format_or_contained_snirf(tmp_path):
    (tmp_path / "a.wl1").touch()
    with pytest.raises(RecordingError, match="a NIRx recording"):
        open_replay_source(tmp_path)
    with pytest.raises(RecordingError, match="a NIRx recording"):
        read_cohort([tmp_path], CohortReadOptions())
    (tmp_path / "a.snirf").touch()
    with pytest.raises(RecordingError, match=r"such as .*a\.snirf"):
        open_replay_source(tmp_path)


def test_density_with_oxysoft_placeholder_is_read_as_base_ten(data_directory):
    recording = read_recording(data_directory / "formats" / "fieldtrip-od-50hz.snirf")
    assert recording.signal_stream.columns[0].type == "optical_density"
