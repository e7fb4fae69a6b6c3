"""Trials get their outcomes when processing raises an exception, or when the signal cannot be decoded."""

import itertools
from dataclasses import replace

import pytest

from affectloop.acquisition.engine import Engine
from affectloop.acquisition.processing.pipeline import Pipeline
from affectloop.acquisition.records import FIRST_TIMESTAMP, Samples, StreamHeader
from affectloop.acquisition.stages.dejitter import Dejitter
from affectloop.core.config.settings import Settings
from affectloop.core.events import Alarm, Epoch
from tests.support import synthetic_signals
from tests.support.marker_records import make_marker_record


def inject_exception(monkeypatch, target_class, method_name, should_raise):
    """Make a method raise FloatingPointError whenever `should_raise` is true for its first argument."""
    original = getattr(target_class, method_name)

    def call_or_raise(self, argument, *other_arguments):
        if should_raise(argument):
            raise FloatingPointError("injected")
        return original(self, argument, *other_arguments)

    monkeypatch.setattr(target_class, method_name, call_or_raise)


def test_epoch_exception_rejects_only_its_trial_and_logs_traceback(monkeypatch, caplog):
    expected = synthetic_signals.collect_events(synthetic_signals.make_records())
    inject_exception(monkeypatch, Pipeline, "compute_response", lambda onset_s: onset_s < 80)
    *failed_epochs, last_epoch = synthetic_signals.collect_events(synthetic_signals.make_records())
    assert [epoch.reason for epoch in failed_epochs] == ["processing_error"] * 2
    assert last_epoch == expected[-1]
    assert caplog.text.count("FloatingPointError: injected") == 2
    alarms = synthetic_signals.collect_events(synthetic_signals.make_records(), Alarm)
    assert [alarm.code for alarm in alarms] == ["process"]


@pytest.mark.parametrize("chunk_size", [1, 10_000])
def test_stage_exception_rejects_open_trial_and_decoding_resumes(monkeypatch, caplog, chunk_size):
    inject_exception(monkeypatch, Pipeline, "process", lambda chunk: (abs(chunk.times - 45) < 0.05).any())
    records = synthetic_signals.split_into_chunks(synthetic_signals.make_records(), itertools.repeat(chunk_size))
    assert synthetic_signals.collect_rejection_reasons(records) == ["processing_error", "warming_up", None]
    assert caplog.text.count("Traceback") == 1


def test_failing_stage_is_retried_every_ten_seconds(monkeypatch, caplog):
    inject_exception(monkeypatch, Pipeline, "process", lambda chunk: True)
    records = synthetic_signals.split_into_chunks(synthetic_signals.make_records(), itertools.repeat(1))
    assert synthetic_signals.collect_rejection_reasons(records) == ["processing_error"] * 3
    assert caplog.text.count("Traceback") == 11


def test_dejitter_exception_leaves_no_trial_open(monkeypatch):
    inject_exception(monkeypatch, Dejitter, "process", lambda timestamps: timestamps[-1] > FIRST_TIMESTAMP + 50)
    assert synthetic_signals.collect_rejection_reasons(synthetic_signals.make_records()) == ["processing_error"] * 3


@pytest.mark.parametrize("method_name", ["compute_traces", "measure_quality"])
def test_trace_or_quality_exception_changes_no_epoch(monkeypatch, caplog, method_name):
    expected = synthetic_signals.collect_events(synthetic_signals.make_records())
    inject_exception(monkeypatch, Pipeline, method_name, lambda argument: True)
    assert synthetic_signals.collect_events(synthetic_signals.make_records()) == expected
    assert "injected" in caplog.text


def test_missing_column_rejects_overdue_trials_until_it_returns():
    times = synthetic_signals.make_timestamps(duration_s=160)
    signal, marker_stream, samples = synthetic_signals.make_records(times, markers=[])
    records_by_sample_index = {
        400: make_marker_record(40),
        450: replace(signal, id=3, columns=signal.columns[1:]),
        650: make_marker_record(65),
        900: replace(signal, id=4),
        1300: make_marker_record(130),
    }
    engine = Engine(Settings(), synthetic_signals.MONTAGE)
    current_header = signal
    for record in (signal, marker_stream):
        list(engine.process_record(record))
    outcomes = []
    for index, time_s in enumerate(times):
        if index in records_by_sample_index:
            inserted_record = records_by_sample_index[index]
            list(engine.process_record(inserted_record))
            if isinstance(inserted_record, StreamHeader):
                current_header = inserted_record
        column_count = len(current_header.columns)
        sample = Samples(current_header.id, samples.timestamps[[index]], samples.values[[index], -column_count:])
        outcomes += [(time_s, event.reason) for event in engine.process_record(sample) if isinstance(event, Epoch)]
        if index == 700:
            assert engine.measure_quality() is None
    assert [reason for _, reason in outcomes] == ["no_signal", "no_signal", None]
    assert [time_s for time_s, _ in outcomes] == pytest.approx([55, 80, 142], abs=0.11)
