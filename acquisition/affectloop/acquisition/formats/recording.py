"""`Recording`, the result of every reader, and the functions with which a reader builds its records.

The records are those that LSL streams produce (`acquisition.records`), so the engine processes a file and a live
signal in the same way.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from affectloop.acquisition.channels.column_mapping import group_components_by_pair
from affectloop.acquisition.formats.arrival_order import EVENT_STREAM_ID, order_by_arrival
from affectloop.acquisition.formats.size_limits import MAX_MARKERS, check_count, check_shape
from affectloop.acquisition.formats.timestamp_repair import measure_period_s, repair_timestamps
from affectloop.acquisition.marker_columns import EventColumnReader, LabelColumnSelector
from affectloop.acquisition.records import (
    FIRST_TIMESTAMP,
    Column,
    MarkerRow,
    MarkerRowReader,
    Record,
    Samples,
    StreamHeader,
    build_text_sample,
)
from affectloop.core.array_types import Float64Array
from affectloop.core.config.settings import Settings
from affectloop.core.errors import RecordingError
from affectloop.core.montage import MontageLayout, OptodePair

_SIGNAL_STREAM_ID = 1
_MAX_LISTED_COMPONENTS = 6
_MAX_LISTED_CHANNELS = 8


class Annotation(NamedTuple):
    """An event as its file states it. `onset_s` counts from the first sample; `duration_s` is None if not stated."""

    onset_s: float
    duration_s: float | None
    name: str


class MarkerTable(NamedTuple):
    """One of a file's marker streams. Each of `rows` has a sample's time on the signal's clock, and its texts."""

    stream: StreamHeader
    rows: list[tuple[float, MarkerRow]]


class _MarkerSample(NamedTuple):
    """One sample of a marker stream, or one event in the signal's event columns."""

    stream_id: int
    timestamp: float
    texts: MarkerRow


@dataclass
class Recording:
    """The content of a recording file, independent of its format.

    Attributes
    ----------
    records
        The stream headers and samples in order of arrival. At least one stream is a signal.
    layout
        The file's optodes, or None if it describes none.
    notes
        Sentences on what was assumed, repaired or unreadable. They include the notes of the signal's stream header.
    annotations
        The file's events with their original names and durations, for the BIDS export.
    """

    records: list[Record]
    layout: MontageLayout | None = None
    notes: list[str] = field(default_factory=list)
    annotations: list[Annotation] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Add the notes of the signal streams to `notes`."""
        for stream in self._find_streams("signal"):
            self.notes += [note for note in stream.notes if note not in self.notes]

    @property
    def signal_stream(self) -> StreamHeader:
        """The header of the first signal stream."""
        return self._find_streams("signal")[0]

    @property
    def is_session_xdf(self) -> bool:
        """Whether a session recorded it from LSL. Only then does the signal stream keep LSL's XML description."""
        return bool(self.signal_stream.xml)

    @property
    def sample_count(self) -> int:
        """The number of samples in all streams together."""
        return sum(len(record.timestamps) for record in self.records if isinstance(record, Samples))

    def collect_marker_texts(self) -> set[str]:
        """Return the texts in every column of the marker streams, and in the signal's event columns."""
        return {text for marker in self._read_marker_rows() for text in marker.texts if text}

    def annotate_markers(self) -> None:
        """Set `annotations` from the marker tables in records that `build_records` made.

        Streams with several columns are skipped until `select_marker_columns` has reduced them.
        """
        self.annotations = [
            Annotation(marker.timestamp - FIRST_TIMESTAMP, None, marker.texts[0])
            for marker in self._read_marker_rows()
            if len(marker.texts) == 1 and marker.stream_id != EVENT_STREAM_ID
        ]

    def select_marker_columns(self, settings: Settings) -> None:
        """Reduce each marker stream with several columns to the column that holds the trial labels in `settings`.

        Updates `records` and `annotations`, and adds a note unless `source.marker_column` made the choice.

        Raises
        ------
        SettingsError
            If that column is ambiguous, or `source.marker_column` names none.
        """
        streams = {stream.id: stream for stream in self._find_streams("markers") if len(stream.columns) > 1}
        if not streams:
            return
        selectors = {stream.id: LabelColumnSelector(stream, settings) for stream in streams.values()}
        markers = [marker for marker in self._read_marker_rows() if marker.stream_id in selectors]
        for marker in markers:
            selectors[marker.stream_id].register_row(marker.texts)
        for marker in markers:
            selectors[marker.stream_id].select_text(marker.texts)
        column_indices = {stream_id: selector.get_candidate_indices()[0] for stream_id, selector in selectors.items()}
        self._select_columns(column_indices)
        if settings.source.marker_column is None:
            for stream in streams.values():
                column_number = column_indices[stream.id] + 1
                self.notes.append(
                    f"The events of {stream} are read from column {column_number} of {len(stream.columns)}. "
                    "source.marker_column overrides that."
                )
        self.annotate_markers()

    def _select_columns(self, column_indices: dict[int, int]) -> None:
        """Reduce the records of each stream id in `column_indices` to the column with that index."""
        for record_index, record in enumerate(self.records):
            if isinstance(record, StreamHeader) and record.id in column_indices:
                column = record.columns[column_indices[record.id]]
                self.records[record_index] = replace(record, columns=(column,))
            elif isinstance(record, Samples) and record.stream_id in column_indices:
                column_index = column_indices[record.stream_id]
                self.records[record_index] = record._replace(values=record.values[:, [column_index]])

    def _read_marker_rows(self) -> Iterator[_MarkerSample]:
        """Yield each marker's stream id, timestamp and texts."""
        readers: dict[int, MarkerRowReader] = {}
        event_columns = EventColumnReader()
        signal_stream_id = None
        for record in self.records:
            if isinstance(record, StreamHeader) and record.role == "markers":
                readers[record.id] = MarkerRowReader(record)
            elif isinstance(record, StreamHeader) and record.role == "signal":
                signal_stream_id = record.id
                event_columns.connect_stream(record)
            elif isinstance(record, Samples) and record.stream_id in readers:
                for timestamp, row in readers[record.stream_id].read_rows(record.timestamps, record.values):
                    yield _MarkerSample(record.stream_id, timestamp, row)
            elif isinstance(record, Samples) and record.stream_id == signal_stream_id:
                for index, text in event_columns.read_markers(record.values):
                    yield _MarkerSample(record.stream_id, record.timestamps.item(index), (text,))

    def _find_streams(self, role: str) -> list[StreamHeader]:
        return [record for record in self.records if isinstance(record, StreamHeader) and record.role == role]


def build_records(
    path: Path,
    columns: list[Column],
    times_s: Float64Array,
    values: NDArray[Any],
    markers: list[tuple[float, str]],
    simulated: bool = False,
    stream_name: str | None = None,
    marker_tables: Sequence[MarkerTable] = (),
) -> list[Record]:
    """Convert a file's signal and markers to records in order of arrival.

    Outliers among `times_s` are repaired, which the signal header's `notes` report. All times are shifted so that the
    first sample has the timestamp `FIRST_TIMESTAMP`.

    Parameters
    ----------
    path
        The file, for messages.
    columns
        The description of each column of `values`.
    times_s : shape (sample,)
        The sample times in seconds, from any origin.
    values : shape (sample, column)
        The signal.
    markers
        Each event's onset on the clock of `times_s`, and its marker text.
    simulated
        Whether the signal comes from the simulator.
    stream_name
        The signal stream's name. The default is the file's name.
    marker_tables
        Further marker streams, which keep their own names and columns.

    Returns
    -------
    records
        The signal's header, the marker streams' headers, and then all samples.

    Raises
    ------
    RecordingError
        If a size limit is exceeded, or `times_s` does not advance.
    """
    check_shape(path, len(times_s), len(columns))
    check_count(path, len(markers) + sum(len(table.rows) for table in marker_tables), MAX_MARKERS, "events")
    notes: list[str] = []
    times_s = repair_timestamps(path.name, times_s, notes)
    if len(times_s) < 2 or not np.isfinite(times_s).all() or not (times_s[1:] > times_s[:-1]).any():
        raise RecordingError(
            f"{path} holds no signal with increasing timestamps ({len(times_s)} samples). Export it again."
        )
    period_s = measure_period_s(times_s)
    if math.isnan(period_s):
        raise RecordingError(f"{path} has timestamps that are constant or decrease. Export it again.")
    shift_s = FIRST_TIMESTAMP - times_s[0]
    marker_streams = [StreamHeader(EVENT_STREAM_ID, "markers", "events")]
    marker_samples = [build_text_sample(EVENT_STREAM_ID, onset_s + shift_s, text) for onset_s, text in sorted(markers)]
    for stream_id, (stream, rows) in enumerate(marker_tables, EVENT_STREAM_ID + 1):
        marker_columns = (Column(),) if stream.is_one_hot else stream.columns
        marker_streams.append(StreamHeader(stream_id, "markers", stream.name, marker_columns))
        for onset_s, row in rows:
            texts = np.array([[text.encode() for text in row]], dtype=object)
            marker_samples.append(Samples(stream_id, np.array([onset_s + shift_s]), texts))
    marker_samples.sort(key=lambda sample: sample.timestamps.item(0))
    signal = Samples(_SIGNAL_STREAM_ID, times_s + shift_s, values)
    ordered_samples = list(order_by_arrival(path.name, signal, marker_samples, notes))
    signal_stream = StreamHeader(
        _SIGNAL_STREAM_ID,
        "signal",
        name=stream_name or path.name,
        columns=tuple(columns),
        type="NIRS",
        format="double64",
        rate_hz=1 / period_s,
        simulated=simulated,
        notes=tuple(notes),
    )
    return [signal_stream, *marker_streams, *ordered_samples]


def find_complete_pairs(path: Path, columns: list[Column], notes: list[str]) -> list[OptodePair]:
    """Return the source-detector pairs for which `columns` has two wavelengths, or both HbO and HbR.

    A note that names the other pairs is appended to `notes`.

    Raises
    ------
    RecordingError
        If no pair in the file at `path` is complete.
    """
    components_by_pair = group_components_by_pair(columns)
    pairs = [pair for pair, components in components_by_pair.items() if len(components) == 2]
    requirement = "a wavelength on each side of 800 nm, between 650 and 1000, or both HbO and HbR"
    if not pairs:
        component_names = sorted({column.label.split()[-1] for column in columns if column.label})
        components_text = ", ".join(component_names[:_MAX_LISTED_COMPONENTS])
        raise RecordingError(
            f"{path} has no channel with {requirement} (found: {components_text}). Export it again with both."
        )
    incomplete_pairs = [pair for pair, components in components_by_pair.items() if len(components) < 2]
    if incomplete_pairs:
        names_text = ", ".join(f"S{source}_D{detector}" for source, detector in incomplete_pairs[:_MAX_LISTED_CHANNELS])
        notes.append(f"Channels that lack {requirement} were left out ({len(incomplete_pairs)}): {names_text}.")
    return pairs


def find_own_events_table(path: Path) -> Path | None:
    """Return the BIDS events table that has the directory and the entities of the recording at `path`, or None."""
    table_path = path.with_name(path.name.removesuffix("_nirs.snirf") + "_events.tsv")
    return table_path if table_path.is_file() else None
