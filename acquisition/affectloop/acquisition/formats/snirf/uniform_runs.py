"""Convert a session's signal to evenly timed rows for the BIDS export, since MNE and most other tools require them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from affectloop.acquisition.channels.column_mapping import NOMINAL_WAVELENGTHS_NM, ColumnMap, Optics, map_columns
from affectloop.acquisition.engine import MAX_GAP_WITHOUT_RESTART_S
from affectloop.acquisition.formats.snirf.writer import SnirfMeasurement
from affectloop.acquisition.records import ClockOffset, Record, Samples, StreamHeader
from affectloop.acquisition.stages.dejitter import Dejitter
from affectloop.acquisition.stages.optical_density import LN10
from affectloop.core.array_types import Float64Array, IntArray
from affectloop.core.clock import SessionClock
from affectloop.core.config.settings import SourceSettings
from affectloop.core.errors import AffectloopError
from affectloop.core.montage import Montage

MAX_FILLED_GAP_S = 600.0
_MIN_GAP_PERIODS = 1.5
_MIN_RUN_SAMPLE_COUNT = 3
_NOMINAL_TOLERANCE_NM = 12.0  # a Brite's LEDs deviate this far, and its channels need the same names on every device


class FilledGap(NamedTuple):
    """Consecutive rows of a run that repeat the last sample, because no samples arrived."""

    onset_s: float
    duration_s: float


@dataclass(frozen=True)
class UniformRun:
    """Signal from one kind of source on one continuous clock. Each sample is a row, and added rows fill the gaps.

    Attributes
    ----------
    measurement
        The rows, ready to be written as SNIRF.
    timestamps_s : shape (row,)
        Each row's recorded timestamp, counted from the first. NaN marks a row that fills a gap.
    nominal_hz
        The rate that the signal stream declared.
    session_times_s, row_indices : shape (sample,)
        Each recorded sample's session time and row.
    warm_up_numbers
        The session's warm-ups that the run includes, counted from 1. After a backward clock jump, a trial's time alone
        does not identify its run.
    """

    measurement: SnirfMeasurement
    timestamps_s: Float64Array
    nominal_hz: float
    session_times_s: Float64Array
    row_indices: IntArray
    warm_up_numbers: range

    @property
    def period_s(self) -> float:
        """The interval between rows."""
        return float(self.measurement.times_s[1])

    def to_run_time_s(self, session_time_s: float) -> float:
        """Convert a session time to seconds from the first row. A time outside the run maps to its nearest end."""
        next_index = int(np.searchsorted(self.session_times_s, session_time_s))
        neighbours = slice(max(0, next_index - 1), next_index + 1)  # np.interp would convert all indices to float
        row_position = np.interp(session_time_s, self.session_times_s[neighbours], self.row_indices[neighbours])
        return float(row_position) * self.period_s

    def list_gaps(self) -> list[FilledGap]:
        """Return the filled gaps, with onsets in seconds from the first row."""
        missing_counts = np.diff(self.row_indices) - 1
        return [
            FilledGap((self.row_indices[index] + 1) * self.period_s, missing_counts[index] * self.period_s)
            for index in np.flatnonzero(missing_counts)
        ]


class _SignalSegment(NamedTuple):
    """Consecutive chunks of the signal that have the same optics and nominal rate."""

    optics: Optics
    nominal_hz: float
    timestamp_chunks: list[Float64Array]
    value_chunks: list[Float64Array]


class _MappedStream(NamedTuple):
    """A signal stream with the mapping of its columns to the montage's channels."""

    stream: StreamHeader
    columns: ColumnMap


def build_uniform_runs(
    records: Iterable[Record], montage: Montage, source_settings: SourceSettings
) -> Iterator[UniformRun]:
    """Split a session's signal into evenly timed runs.

    A new run starts where the source's optics or nominal rate change, where its clock jumps back, and after a gap of
    more than `MAX_FILLED_GAP_S`. Runs of fewer than 3 samples are dropped.

    Parameters
    ----------
    records
        The session's records in order of arrival.
    montage
        The channels to export.
    source_settings
        The settings by which the signal's columns are mapped to those channels.
    """
    warm_up_count = 0
    last_s = 0.0
    last_optics = None
    dejitter = Dejitter(0.0)
    segments = _collect_signal_segments(records, montage, source_settings)
    for optics, nominal_hz, timestamp_chunks, value_chunks in segments:
        timestamps = np.concatenate(timestamp_chunks)
        values = np.concatenate(value_chunks, dtype=np.float64)
        if nominal_hz != dejitter.nominal_rate_hz:
            dejitter = Dejitter(nominal_hz)
        times_s = dejitter.process(timestamps)
        timestamps = np.where(np.isfinite(timestamps), timestamps, times_s)
        intervals_s = np.diff(times_s, prepend=last_s)
        # The engine starts a warm-up under these conditions.
        is_restart = (intervals_s < 0) | (intervals_s > MAX_GAP_WITHOUT_RESTART_S)
        is_restart[0] |= optics != last_optics
        warm_up_numbers = warm_up_count + np.cumsum(is_restart)
        warm_up_count = warm_up_numbers[-1]
        last_s = times_s[-1]
        last_optics = optics
        split_indices = np.flatnonzero((intervals_s[1:] < 0) | (intervals_s[1:] > MAX_FILLED_GAP_S)) + 1
        for start, stop in pairwise([0, *split_indices, len(times_s)]):
            if stop - start >= _MIN_RUN_SAMPLE_COUNT:
                run_slice = slice(start, stop)
                run_warm_up_numbers = range(warm_up_numbers[start], warm_up_numbers[stop - 1] + 1)
                yield _build_uniform_run(
                    montage,
                    optics,
                    dejitter,
                    timestamps[run_slice],
                    times_s[run_slice],
                    values[run_slice],
                    run_warm_up_numbers,
                )


def _collect_signal_segments(
    records: Iterable[Record], montage: Montage, source_settings: SourceSettings
) -> list[_SignalSegment]:
    """Collect the signal's mapped columns, with timestamps that are clock-corrected and count from the first sample."""
    clock = SessionClock()
    segments: list[_SignalSegment] = []
    mapped_stream: _MappedStream | None = None
    for record in records:
        if isinstance(record, ClockOffset):
            clock.offsets_s[record.stream_id] = record.offset_s
        elif isinstance(record, StreamHeader) and record.role == "signal":
            try:
                mapped_stream = _MappedStream(record, map_columns(record, montage, source_settings))
            except AffectloopError:  # the session raised an alarm, and did not decode this stream either
                mapped_stream = None
        elif isinstance(record, Samples) and mapped_stream and record.stream_id == mapped_stream.stream.id:
            stream, column_map = mapped_stream
            if not segments or (segments[-1].optics, segments[-1].nominal_hz) != (column_map.optics, stream.rate_hz):
                segments.append(_SignalSegment(column_map.optics, stream.rate_hz, [], []))
            offset_s = clock.get_offset_s(stream.id)
            origin_s = clock.initialize_origin(stream.id, record.timestamps)
            segments[-1].timestamp_chunks.append(record.timestamps + offset_s - origin_s)
            segments[-1].value_chunks.append(record.values.take(column_map.indices, axis=1))
    return segments


def _build_uniform_run(
    montage: Montage,
    optics: Optics,
    dejitter: Dejitter,
    timestamps: Float64Array,
    times_s: Float64Array,
    values: Float64Array,
    warm_up_numbers: range,
) -> UniformRun:
    """Assign each sample to a row by its dejittered time in `times_s`, and fill the gaps. May overwrite `values`."""
    intervals_s = np.diff(times_s)
    period_s = 1 / dejitter.rate_hz
    is_gap = intervals_s > _MIN_GAP_PERIODS * period_s
    row_steps = np.where(is_gap, np.rint(intervals_s / period_s), 1)
    row_indices = np.append(0, np.cumsum(row_steps)).astype(np.int64)
    all_row_indices = np.arange(row_indices[-1] + 1)
    # Rows in a gap repeat the last sample, because a single NaN invalidates the output of MNE's TDDR.
    sample_indices = np.searchsorted(row_indices, all_row_indices, side="right") - 1
    row_values = values[sample_indices] if is_gap.any() else values
    wavelengths_nm = np.array(optics.wavelengths_nm)
    measurement = SnirfMeasurement(
        montage,
        times_s=all_row_indices * period_s,
        values=_convert_to_file_units(row_values, optics),
        wavelengths_nm=wavelengths_nm,
        nominal_nm=_select_nominal_wavelengths_nm(wavelengths_nm),
        is_haemoglobin=optics.quantity == "haemoglobin",
    )
    is_recorded_row = row_indices[sample_indices] == all_row_indices
    row_timestamps_s = np.where(is_recorded_row, timestamps[sample_indices] - timestamps[0], np.nan)
    return UniformRun(measurement, row_timestamps_s, dejitter.nominal_rate_hz, times_s, row_indices, warm_up_numbers)


def _select_nominal_wavelengths_nm(wavelengths_nm: Float64Array) -> tuple[float, ...]:
    """Return the standard two wavelengths if every channel's `wavelengths_nm` are near them, else the medians."""
    if np.abs(wavelengths_nm - NOMINAL_WAVELENGTHS_NM).max() <= _NOMINAL_TOLERANCE_NM:
        return NOMINAL_WAVELENGTHS_NM
    return tuple(np.median(wavelengths_nm, axis=0).round().tolist())


def _convert_to_file_units(values: Float64Array, optics: Optics) -> Float64Array:
    """Convert `values` in place to intensity, or to haemoglobin in µM.

    Optical density becomes intensity, because SNIRF cannot state a logarithm base. OxySoft's placeholder thereby
    becomes an intensity near 0.
    """
    if optics.quantity in ("intensity", "haemoglobin"):
        return np.asarray(np.multiply(values, optics.micromolar_per_unit, out=values))
    values *= -LN10 if optics.quantity == "optical_density" else -1.0
    with np.errstate(over="ignore"):
        return np.asarray(np.exp(values, out=values))
