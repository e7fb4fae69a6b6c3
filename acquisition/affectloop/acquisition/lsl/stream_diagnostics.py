"""Measurements for `affectloop check`, from a few seconds of a lab's streams.

The streams pass through the same stream manager and engine as in a session, but nothing is recorded.
"""

import contextlib
import threading
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pylsl

from affectloop.acquisition.channels.column_mapping import ColumnMap, describe_assumptions, map_columns
from affectloop.acquisition.channels.plausibility import check_signal
from affectloop.acquisition.engine import Engine
from affectloop.acquisition.lsl.stream_manager import LslStreamManager
from affectloop.acquisition.montage_selection import collect_samples, select_montage
from affectloop.acquisition.records import ClockOffset, Record, Samples, StreamHeader
from affectloop.core.array_types import Float64Array
from affectloop.core.config.settings import Settings
from affectloop.core.errors import AffectloopError
from affectloop.core.events import Quality
from affectloop.core.montage import Montage

_SIGNAL_DURATION_S = 12.0  # a complete quality window, after a device's start-up
_MIN_DURATION_S = 1.5  # of real time, which is enough to measure a clock offset
_SILENCE_TIMEOUT_S = 4.0
_POLL_INTERVAL_S = 0.1


class StreamDiagnostics(NamedTuple):
    """The measured properties of a lab's streams.

    Attributes
    ----------
    signal_header
        The header of the signal stream.
    auxiliary_headers
        The headers of the marker and gaze streams.
    montage
        The selected montage, or None if none could be selected.
    notes
        What was recognised or assumed about the montage and the columns.
    column_map
        The mapping of the signal's columns to the montage. It is always set if `column_error` is None.
    column_error
        Why the columns cannot be mapped or their values are implausible, or None if they are usable.
    rate_hz
        The measured sample rate, or 0 if fewer than two samples arrived.
    longest_gap_s
        The longest interval between two samples, or the silence after the last sample if that is longer.
    min_sample_age_s
        The smallest difference between a sample's arrival time and its corrected timestamp.
    clock_offsets_s
        The clock offset by stream name. It is None for a stream whose offset could not be measured.
    quality
        The channels' scalp coupling, or None if it could not be measured.
    """

    signal_header: StreamHeader
    auxiliary_headers: list[StreamHeader]
    montage: Montage | None
    notes: list[str]
    column_map: ColumnMap | None
    column_error: str | None
    rate_hz: float
    longest_gap_s: float
    min_sample_age_s: float
    clock_offsets_s: dict[str, float | None]
    quality: Quality | None


class _ReceivedRecord(NamedTuple):
    record: Record
    arrival_time: float  # LSL time


class _SignalChunk(NamedTuple):
    timestamps: Float64Array
    arrival_time: float  # LSL time


@dataclass
class _SignalAnalysis:
    """The fields of `StreamDiagnostics` that depend on the samples' values."""

    montage: Montage | None = None
    notes: list[str] = field(default_factory=list)
    column_map: ColumnMap | None = None
    column_error: str | None = None
    quality: Quality | None = None


def collect_stream_diagnostics(settings: Settings, stop: threading.Event) -> StreamDiagnostics:
    """Read the streams that `settings` select for 12 s of signal, or until `stop` is set, and measure them.

    Raises
    ------
    StreamError
        If the signal stream is missing, ambiguous or unusable.
    """
    stream_manager = LslStreamManager(settings.source)
    signal_header = stream_manager.find_signal_stream(stop)
    with contextlib.closing(stream_manager):
        arrivals = _receive_records(stream_manager, signal_header, stop)
        final_silence_s = time.monotonic() - stream_manager.signal_reader.last_sample_time
    records = [arrival.record for arrival in arrivals]
    headers = [record for record in records if isinstance(record, StreamHeader)]
    offsets_by_stream_id = {record.stream_id: record.offset_s for record in records if isinstance(record, ClockOffset)}
    signal_offset_s = offsets_by_stream_id.get(signal_header.id, 0.0)
    signal_chunks = _select_signal_chunks(arrivals, signal_header)
    sample_ages_s = [chunk.arrival_time - chunk.timestamps[-1] - signal_offset_s for chunk in signal_chunks]
    timestamps = np.concatenate([chunk.timestamps for chunk in signal_chunks]) if signal_chunks else np.empty(0)
    span_s = _compute_span_s(signal_chunks)
    samples_per_s = len(timestamps) / span_s if span_s > 0 else 0.0
    analysis = _analyse_signal(settings, signal_header, records, samples_per_s)
    return StreamDiagnostics(
        signal_header=signal_header,
        auxiliary_headers=[header for header in headers if header.role != "signal"],
        montage=analysis.montage,
        notes=analysis.notes,
        column_map=analysis.column_map,
        column_error=analysis.column_error,
        rate_hz=(len(timestamps) - 1) / span_s if span_s > 0 else 0.0,
        longest_gap_s=float(np.diff(timestamps).max(initial=final_silence_s)),
        min_sample_age_s=min(sample_ages_s, default=0.0),
        clock_offsets_s=_collect_offsets_by_name(arrivals, offsets_by_stream_id),
        quality=analysis.quality,
    )


def _receive_records(
    stream_manager: LslStreamManager, signal_header: StreamHeader, stop: threading.Event
) -> list[_ReceivedRecord]:
    """Start the readers, and wait for enough signal, a timeout or `stop`. The list grows until the readers close."""
    arrivals: list[_ReceivedRecord] = []
    stream_manager.start(lambda record: arrivals.append(_ReceivedRecord(record, pylsl.local_clock())))
    end_time = time.monotonic() + max(_MIN_DURATION_S, _SIGNAL_DURATION_S / signal_header.timing.speed)
    while True:
        deadline = min(end_time, stream_manager.signal_reader.last_sample_time) + _SILENCE_TIMEOUT_S
        if time.monotonic() >= deadline or stop.wait(_POLL_INTERVAL_S):
            return arrivals
        list(stream_manager.poll_streams())  # opens the auxiliary streams; the alarms are not needed
        if time.monotonic() > end_time:
            signal_chunks = _select_signal_chunks(arrivals, signal_header)
            if _compute_span_s(signal_chunks) >= _SIGNAL_DURATION_S:
                return arrivals


def _analyse_signal(
    settings: Settings, signal_header: StreamHeader, records: list[Record], rate_hz: float
) -> _SignalAnalysis:
    """Select the montage, map the columns and measure the quality. A failed step keeps the earlier steps' results."""
    analysis = _SignalAnalysis()
    try:
        values = collect_samples(records, signal_header)
        analysis.montage, analysis.notes = select_montage(settings, signal_header, values)
        engine = Engine(settings, analysis.montage)
        analysis.column_map = map_columns(signal_header, analysis.montage, settings.source)
        analysis.notes += describe_assumptions(signal_header, analysis.column_map, settings.source)
        for record in records:
            list(engine.process_record(record))
        analysis.quality = engine.measure_quality()
        findings = check_signal(signal_header, records, rate_hz, settings.source)
        analysis.column_error = next((finding.message for finding in findings if finding.is_error), None)
        analysis.notes += [finding.message for finding in findings]
    except AffectloopError as error:
        analysis.column_error = str(error)
    return analysis


def _collect_offsets_by_name(
    arrivals: list[_ReceivedRecord], offsets_by_stream_id: dict[int, float]
) -> dict[str, float | None]:
    """Return each stream's clock offset or None. A stream that was opened too late to measure one is left out."""
    offsets_by_name = {}
    for record, arrival_time in arrivals:
        if not isinstance(record, StreamHeader):
            continue
        open_duration_s = arrivals[-1].arrival_time - arrival_time
        if record.id in offsets_by_stream_id or open_duration_s > _MIN_DURATION_S:
            offsets_by_name[record.name] = offsets_by_stream_id.get(record.id)
    return offsets_by_name


def _select_signal_chunks(arrivals: list[_ReceivedRecord], signal_header: StreamHeader) -> list[_SignalChunk]:
    return [
        _SignalChunk(record.timestamps, arrival_time)
        for record, arrival_time in arrivals
        if isinstance(record, Samples) and record.stream_id == signal_header.id
    ]


def _compute_span_s(signal_chunks: list[_SignalChunk]) -> float:
    """Return the time from the first sample to the last, or 0 if there is none."""
    if not signal_chunks:
        return 0.0
    return float(signal_chunks[-1].timestamps[-1] - signal_chunks[0].timestamps[0])
