"""An inferred unit, logarithm or origin is in the notes, and an ambiguous one is an error that names its setting."""

import re

import numpy as np
import pytest

from affectloop.acquisition.formats.registry import read_recording
from affectloop.console.replay import replay
from affectloop.core.config.settings import SourceSettings
from affectloop.core.errors import RecordingError
from affectloop.core.session.directory import read_session_info
from tests.support import synthetic_signals
from tests.support.snirf_files import (
    TIMES_S,
    build_data_block,
    build_haemoglobin_block,
    build_stimulus_edits,
    write_edited_snirf,
)

RELATIVE_DENSITY = synthetic_signals.make_density(TIMES_S) - 1
ABSOLUTE_DENSITY = RELATIVE_DENSITY / np.log(10) + np.linspace(0.8, 2.4, 48)
ARTINIS_EDITS = {"metaDataTags/ManufacturerName": "Artinis Medical Systems"}
MILLISECOND_EDITS = {"metaDataTags/TimeUnit": "ms", "data1/time": TIMES_S * 1000}


def build_density_block(values):
    return build_data_block(1, values, dataType=[99999] * 48, dataTypeLabel=[b"dOD"] * 48)


def build_shifted_onset_edits(shift_s):
    return build_stimulus_edits(lambda rows: rows + np.array([shift_s, 0, 0]))


def assert_reference_features(recording, **source_overrides):
    actual = synthetic_signals.collect_features(recording.records, source=source_overrides)
    np.testing.assert_allclose(actual, synthetic_signals.collect_features(synthetic_signals.make_records()), atol=1e-5)


INFERENCE_CASES = {
    "relative density": (build_density_block(RELATIVE_DENSITY), r"natural logarithm.*source\.quantity"),
    "density above OxySoft's range": (build_density_block(ABSOLUTE_DENSITY * np.log(10)), "natural logarithm"),
    "Artinis density": (build_density_block(ABSOLUTE_DENSITY) | ARTINIS_EDITS, r"base 10.*Artinis.*source\.quantity"),
    "molar": (build_haemoglobin_block(1e-6), r"read as M\. source\.haemoglobin_unit"),
    "micromolar": (build_haemoglobin_block(), r"read as uM\. source\.haemoglobin_unit"),
    "unknown seconds": ({"metaDataTags/TimeUnit": "unknown"}, "no time unit.*seconds"),
    "unknown milliseconds": (MILLISECOND_EDITS | {"metaDataTags/TimeUnit": None}, "no time unit.*milliseconds"),
    "onsets in seconds": (MILLISECOND_EDITS, "onsets are read in seconds"),
    "onsets in milliseconds": (
        MILLISECOND_EDITS | build_stimulus_edits(lambda rows: rows * 1000),
        "onsets are read in that unit",
    ),
    "onsets from the first sample": ({"data1/time": TIMES_S + 5000}, r"from its first sample.*source\.onset_origin"),
    "milliseconds from the first sample": (
        MILLISECOND_EDITS | {"data1/time": TIMES_S * 1000 + 1e9} | build_stimulus_edits(lambda rows: rows * 1000),
        "from its first sample",
    ),
    "onsets that fit both origins": (
        {"data1/time": TIMES_S + 10} | build_shifted_onset_edits(10),
        r"from 0 s.*source\.onset_origin",
    ),
    "no length unit": ({"metaDataTags/LengthUnit": None}, r"no known length unit.*montage\.distance_mm"),
}


@pytest.mark.parametrize("case", INFERENCE_CASES)
def test_inference_gives_reference_features_and_note(tmp_path, case):
    edits, expected_note = INFERENCE_CASES[case]
    recording = read_recording(write_edited_snirf(tmp_path / "a.snirf", edits))
    assert_reference_features(recording)
    assert re.search(expected_note, "\n".join(recording.notes))
    assert {annotation.duration_s for annotation in recording.annotations} == {14}


@pytest.mark.parametrize(
    ("edits", "setting", "value"),
    [
        (build_density_block(ABSOLUTE_DENSITY), "quantity", "optical_density"),
        (build_density_block(RELATIVE_DENSITY / np.log(10)) | ARTINIS_EDITS, "quantity", "optical_density"),
        (build_haemoglobin_block(1e-3), "haemoglobin_unit", "mM"),
        (build_haemoglobin_block(1e-6, dataUnit=[b"uM"] * 48), "haemoglobin_unit", "M"),
        ({"data1/time": TIMES_S + 50}, "onset_origin", "first_sample"),
    ],
)
def test_ambiguous_file_is_rejected_without_named_setting(tmp_path, edits, setting, value):
    path = write_edited_snirf(tmp_path / "a.snirf", edits)
    with pytest.raises(RecordingError, match=rf"source\.{setting} in lab\.toml"):
        read_recording(path)
    overrides = {setting: value}
    recording = read_recording(path, SourceSettings(**overrides))
    assert_reference_features(recording, **overrides)
    assert f"source.{setting} in lab.toml" in read_recording(path, strict=False).notes[-1]


def test_file_with_complete_metadata_has_no_note(tmp_path):
    assert read_recording(write_edited_snirf(tmp_path / "a.snirf", {})).notes == []


def test_inferred_density_base_is_stored_in_session_notes(tmp_path, config):
    path = write_edited_snirf(tmp_path / "a.snirf", build_density_block(RELATIVE_DENSITY / np.log(10)))
    replay(path, tmp_path / "out", config)
    assert any("natural logarithm" in note for note in read_session_info(tmp_path / "out").notes)
