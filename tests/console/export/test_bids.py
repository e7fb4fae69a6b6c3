"""The BIDS export: other tools can read it, its replay reproduces the session, and it identifies nobody."""

import itertools
import shutil
import subprocess
import sys
from datetime import date

import h5py
import numpy as np
import pytest

from affectloop.acquisition.records import FIRST_TIMESTAMP, Column, Samples, StreamHeader, merge_text_markers
from affectloop.acquisition.simulator.oxysoft_stream import generate_oxysoft_records
from affectloop.acquisition.simulator.study import SimulatedStudy
from affectloop.console.export import export_sessions
from affectloop.console.replay import replay
from affectloop.core.errors import AffectloopError
from affectloop.core.events import Command, Viewing, encode_json
from affectloop.core.markers import OffsetMarker, Onset, PresenterReport, encode_marker
from affectloop.core.session.directory import RecordingReference, read_session_info, write_session_info
from tests.support import synthetic_signals
from tests.support.bids_exports import VALIDATION_SCRIPT, export_single_snirf, read_with_mne_bids, replay_exported_file
from tests.support.permissions import is_private_directory
from tests.support.recordings import open_recorder
from tests.support.session_results import assert_same_features, read_session_features, read_table_rows

HOSTNAME = "ANNAS-PC"


def add_stream_xml(stream):
    """Return `stream` with the XML description that LSL would give it."""
    channels = "".join(
        f"<channel><label>{column.label}</label><type>{column.type}</type><unit>{column.unit}</unit></channel>"
        for column in stream.columns
    )
    xml = (
        f"<info><name>{stream.name}</name><type>{stream.type}</type><channel_count>{len(stream.columns)}"
        f"</channel_count><channel_format>{stream.format}</channel_format><nominal_srate>{stream.rate_hz}"
        f"</nominal_srate><hostname>{HOSTNAME}</hostname><desc><channels>{channels}</channels>"
        f"<affectloop><simulated>{stream.simulated}</simulated></affectloop></desc></info>"
    )
    return StreamHeader.from_xml(stream.id, stream.role, xml)


@pytest.fixture
def session_factory(tmp_path, config):
    """Return a function that creates a session with its own XDF recording of given records, like a live session."""

    def create_session(records, name="session", participant=None):
        path = tmp_path / f"{name}.xdf"
        session_directory = tmp_path / "sessions" / name
        with open_recorder(path) as recorder:
            for record in records:
                recorder.write(add_stream_xml(record) if isinstance(record, StreamHeader) else record)
        replay(path, session_directory, config)
        shutil.move(path, session_directory / "session.xdf")
        info = read_session_info(session_directory)
        info.recording = RecordingReference()
        info.replay_of = None
        info.origin = None
        info.participant = participant
        write_session_info(session_directory, info)
        return session_directory

    return create_session


def build_haemoglobin_records():
    columns = [
        Column(f"{name} {kind}", kind, "M")
        for kind in ("hbo", "hbr")
        for name in synthetic_signals.MONTAGE.channel_names
    ]
    values_um = np.hstack(synthetic_signals.make_haemoglobin(synthetic_signals.make_timestamps()))
    return synthetic_signals.make_records(values=values_um * 1e-6, columns=columns)


def remove_signal_samples(records, start_timestamp, stop_timestamp):
    for record in records:
        if not isinstance(record, Samples) or record.stream_id != 1:
            yield record
            continue
        is_kept = (record.timestamps < start_timestamp) | (record.timestamps > stop_timestamp)
        if is_kept.any():
            yield Samples(1, record.timestamps[is_kept], record.values[is_kept])


def assert_same_session_features(actual_directory, expected_directory):
    assert_same_features(read_session_features(actual_directory), read_session_features(expected_directory))


def test_export_with_gap_is_readable_by_mne_and_replays_to_same_features(session_factory, tmp_path, config):
    study = SimulatedStudy(4, seed=1)
    gap_timestamp = FIRST_TIMESTAMP + study.trials[1].onset_s + 3
    records = remove_signal_samples(generate_oxysoft_records(study), gap_timestamp, gap_timestamp + 2)
    session_directory = session_factory(records)
    path = export_single_snirf(session_directory, tmp_path / "bids")
    replay_directory = replay_exported_file(path, config)
    assert_same_session_features(replay_directory, session_directory)
    assert [row["reason"] for row in read_table_rows(replay_directory / "trials.csv")] == ["", "signal_gap", "", ""]

    raw = read_with_mne_bids(path)
    assert raw.info["sfreq"] == pytest.approx(read_session_info(session_directory).rate_hz, abs=0.02)
    assert set(raw.get_channel_types()) == {"fnirs_cw_amplitude"}
    is_gap = raw.annotations.description == "BAD_hole"
    assert raw.annotations.duration[is_gap] == pytest.approx([2], abs=0.2)
    assert list(raw.annotations.description[~is_gap]) == [trial.condition for trial in study.trials]
    assert raw.annotations.onset[~is_gap] == pytest.approx([trial.onset_s for trial in study.trials], abs=0.2)
    density = np.concatenate([block.density.values for block in SimulatedStudy(4, seed=1).generate_blocks()])
    assert -np.log10(raw.get_data("S1_D1 760")[0, 100:1000]) == pytest.approx(density[100:1000, 0], abs=1e-6)
    channels = read_table_rows(next(path.parent.glob("*_channels.tsv")))
    assert [float(row["wavelength_actual"]) for row in channels] == study.wavelengths_nm.T.ravel().round().tolist()

    assert read_session_info(replay_directory).simulated
    for name in ("README", "dataset_description.json"):
        assert "SIMULATED" in (tmp_path / "bids" / name).read_text()


def test_exported_files_pass_snirf_validator(session_factory, tmp_path):
    times_with_gap_s = np.delete(synthetic_signals.make_timestamps(), slice(200, 230))
    session_factory(synthetic_signals.make_records(times_with_gap_s), "intensity")
    session_factory(synthetic_signals.make_records(markers=[]), "no-trials")
    session_factory(build_haemoglobin_records(), "haemoglobin")
    export_sessions([tmp_path / "sessions"], tmp_path / "bids")
    command = [sys.executable, "-c", VALIDATION_SCRIPT, *(tmp_path / "bids").rglob("*.snirf")]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert result.stdout.splitlines() == ["True []"] * 3, result.stderr


def test_export_and_replay_preserve_every_kind_of_trial(session_factory, tmp_path, config):
    markers = [
        (10, Onset("early.jpg", "positive", trial=1)),
        (40, Onset("a, b.jpg", "positive", "high", 2, 14)),
        (60, Onset("=1+1.jpg", trial=3)),
        (80, Onset("blanked.jpg", "negative", "low", 4, 14)),
        (85, OffsetMarker(4, "blanked")),
        (85.1, PresenterReport(Viewing(trial=4, image="blanked.jpg", ending="blanked", shown_s=5))),
        (90, OffsetMarker(5, "skipped", "skipped.jpg")),
        (100, Onset("short.jpg", "negative", trial=6, duration_s=3)),
        (110, Onset("2050", None, "low", 9)),
        (125, PresenterReport(Viewing(trial=9, image="2050", ending="shown", shown_s=14, rating=2, label="negative"))),
        (135, Onset("cut.jpg", trial=10)),
    ]
    times_s = synthetic_signals.make_timestamps(duration_s=140)
    marker_texts = [(onset_s, encode_marker(marker)) for onset_s, marker in markers]
    session_directory = session_factory(synthetic_signals.make_records(times_s, markers=marker_texts))
    path = export_single_snirf(session_directory, tmp_path / "bids")
    replay_directory = replay_exported_file(path, config)
    assert_same_session_features(replay_directory, session_directory)
    original_trials = read_table_rows(session_directory / "trials.csv")
    replayed_trials = read_table_rows(replay_directory / "trials.csv")
    for column in ("trial", "onset_s", "image", "arousal", "reason"):
        assert [row[column] for row in replayed_trials] == [row[column] for row in original_trials]
    expected_labels = ["positive", "positive", "", "negative", "", "negative", "negative", ""]
    assert [row["label"] for row in replayed_trials] == expected_labels
    expected_types = ["positive", "HAPV", "unlabelled", "interrupted", "interrupted", "negative", "LANV", "unlabelled"]
    assert list(read_with_mne_bids(path).annotations.description) == expected_types
    events = read_table_rows(next(path.parent.glob("*_events.tsv")))
    assert events[1]["p_positive"] == original_trials[1]["p_positive"]
    assert events[2]["image"] == "'=1+1.jpg"


def test_haemoglobin_export_replays_to_same_features(session_factory, tmp_path, config):
    session_directory = session_factory(build_haemoglobin_records())
    path = export_single_snirf(session_directory, tmp_path / "bids")
    replay_directory = replay_exported_file(path, config)
    assert_same_session_features(replay_directory, session_directory)


def test_replay_session_without_own_recording_is_exported(data_directory, tmp_path, config):
    replay(data_directory / "fnirs" / "tapping-1a.snirf", tmp_path / "a", config, ["task"], ["rest"])
    path = export_single_snirf(tmp_path / "a", tmp_path / "bids")
    replay_directory = replay_exported_file(path, config)
    assert_same_session_features(replay_directory, tmp_path / "a")
    assert len(read_with_mne_bids(path).annotations) == 24


def test_settings_that_affect_features_are_exported(tmp_path, config):
    custom_config = tmp_path / "own.toml"
    custom_config.write_text(config.read_text() + "[signal]\npathlength_factor = 3\n[montage]\ndistance_mm = 25\n")
    path_without_positions = synthetic_signals.write_snirf(
        tmp_path / "a.snirf", edits={"probe/sourcePos3D": None, "probe/detectorPos3D": None}
    )
    replay(path_without_positions, tmp_path / "a", custom_config)
    exported_config = tmp_path / "bids" / "code" / "sub-01.toml"
    result = export_sessions([tmp_path / "a"], tmp_path / "bids")
    assert str(exported_config) in result.notes[0]
    optode = read_table_rows(next(tmp_path.rglob("*_optodes.tsv")))[0]
    assert [optode[name] for name in ("x", "template_x", "template_y", "template_z")] == ["n/a"] * 4  # required by BIDS
    custom_config.write_text(config.read_text() + exported_config.read_text())
    replay_directory = replay_exported_file(next(tmp_path.rglob("sub-*.snirf")), custom_config)
    assert_same_session_features(replay_directory, tmp_path / "a")


def test_crashed_session_exports_all_trials_of_truncated_recording(session_factory, tmp_path, config):
    records = synthetic_signals.split_into_chunks(synthetic_signals.make_records(), itertools.repeat(10))
    session_directory = session_factory(records)
    info = read_session_info(session_directory)
    info.state = "running"
    info.samples = 0
    info.trials = 0
    write_session_info(session_directory, info)
    for name, kept_fraction in (("session.xdf", 0.87), ("events.jsonl", 0.2)):
        content = (session_directory / name).read_bytes()
        (session_directory / name).write_bytes(content[: round(len(content) * kept_fraction)])
    result = export_sessions([session_directory], tmp_path / "bids")
    assert "cut short" in result.notes[0]
    replay_directory = replay_exported_file(next(tmp_path.rglob("*.snirf")), config)
    original_features = read_session_features(session_directory)
    expected_features = {trial: original_features[trial] for trial in ("1", "2")}
    assert_same_features(read_session_features(replay_directory), expected_features)
    assert read_table_rows(replay_directory / "trials.csv")[2]["reason"] == "incomplete"


def test_backward_clock_jump_starts_new_run_with_its_trials(session_factory, tmp_path, config):
    signal_stream, marker_stream, *_ = synthetic_signals.make_records()
    records = [signal_stream, marker_stream]
    for start_timestamp, label in ((1000.0, "positive"), (1020.1, "negative")):
        timestamps = start_timestamp + synthetic_signals.make_timestamps()
        signal = Samples(signal_stream.id, timestamps, synthetic_signals.make_density(timestamps))
        markers = [(start_timestamp + onset_s, label) for onset_s in (40, 65, 90)]
        records += merge_text_markers(signal, markers, marker_stream.id)
    session_directory = session_factory(records)
    export_sessions([session_directory], tmp_path / "bids")
    first_run_path, second_run_path = sorted(tmp_path.rglob("*_run-0?_nirs.snirf"))
    assert list(read_with_mne_bids(second_run_path).annotations.description) == ["negative"] * 3

    original_features = read_session_features(session_directory)
    first_run_features = read_session_features(replay_exported_file(first_run_path, config))
    assert_same_features(first_run_features, {trial: original_features[trial] for trial in ("1", "2", "3")})
    second_run_features = read_session_features(replay_exported_file(second_run_path, config))
    assert list(second_run_features) == ["4", "5", "6"]
    for trial, features in second_run_features.items():
        assert np.corrcoef(features, original_features[trial])[0, 1] > 0.99


def parse_printed_key(output):
    """Return the BIDS subject and session of each participant id in the output of `affectloop export`."""
    entities_by_participant = {}
    for line in output.splitlines():
        if "\t" in line:
            pseudonym, participant, _ = line.split("\t")
            entities_by_participant[participant] = pseudonym.split("_")
    return entities_by_participant


def assert_no_path_or_file_contains(directory, texts):
    for path in directory.rglob("*"):
        content = str(path.relative_to(directory)).encode()
        if path.is_file():
            content += path.read_bytes()
        assert [text for text in texts if text.encode() in content] == [], path


def assert_dates_are_anonymised(snirf_path):
    assert read_with_mne_bids(snirf_path).info["meas_date"].year == 1920
    with h5py.File(snirf_path) as file:
        assert file["nirs/aux1/dataTimeSeries"][0] == 0  # an original timestamp may be the time of day
        assert h5py.h5o.get_info(file["nirs/data1/time"].id).ctime == 0


def test_export_has_no_identifying_text_or_date_and_prints_key(session_factory, tmp_path, commands):
    markers = [(40, encode_marker(Onset(r"C:\Users\Anna\a.jpg", "positive"))), (50, "Anna sneezed")]
    identifying_texts = [HOSTNAME, "migraine", tmp_path.name, str(date.today())]
    for name, participant in (("monday", "Anna"), ("tuesday", "Bertil"), ("friday", "anna")):
        session_directory = session_factory(synthetic_signals.make_records(markers=markers), name, participant)
        session_id = read_session_info(session_directory).id
        session_date = session_id[:8]
        identifying_texts += [name, participant, session_id, session_date]
    with (tmp_path / "sessions" / "monday" / "events.jsonl").open("ab") as journal:
        journal.write(encode_json(Command(id="1", action="note", text="Anna has a migraine")) + b"\n")

    output = commands.run("export", "sessions", "--out", "bids")

    entities_by_participant = parse_printed_key(output)
    monday_subject, monday_session = entities_by_participant["Anna"]
    friday_subject, friday_session = entities_by_participant["anna"]
    tuesday_subject, _ = entities_by_participant["Bertil"]
    assert monday_subject == friday_subject
    assert tuesday_subject != friday_subject
    assert {monday_session, friday_session} == {"ses-01", "ses-02"}
    output_directory = tmp_path / "bids"
    assert is_private_directory(output_directory)
    assert_no_path_or_file_contains(output_directory, identifying_texts)
    for subject, session in entities_by_participant.values():
        file_name = f"{subject}_{session}_task-pictures_nirs.snirf"
        assert_dates_are_anonymised(output_directory / subject / session / "nirs" / file_name)
    assert "overwrites nothing" in commands.run_expecting_error("export", "sessions", "--out", "bids")


def test_failed_export_leaves_output_directory_empty(session_factory, tmp_path):
    session_factory(synthetic_signals.make_records(), "whole", "P1")
    damaged_directory = session_factory(synthetic_signals.make_records(), "lost", "P1")
    (damaged_directory / "session.xdf").unlink()
    with pytest.raises(AffectloopError, match=r"session\.xdf"):
        export_sessions([tmp_path / "sessions"], tmp_path / "bids")
    assert not list((tmp_path / "bids").iterdir())
