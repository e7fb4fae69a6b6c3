"""The reader for OxySoft's text and Excel exports."""

import contextlib
import dataclasses
import itertools
import math
import re
from array import array
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from affectloop.acquisition.channels.pair_activity import measure_pair_activity
from affectloop.acquisition.formats.oxysoft.header import OxySoftHeader, OxySoftTrace, format_cell, read_header
from affectloop.acquisition.formats.oxysoft.layout import build_custom_layout, build_template_layout
from affectloop.acquisition.formats.oxysoft.row_reader import SheetRow, read_rows
from affectloop.acquisition.formats.quantity_inference import ReaderAssumptions
from affectloop.acquisition.formats.recording import Annotation, Recording, build_records, find_complete_pairs
from affectloop.acquisition.formats.size_limits import MAX_MARKERS, check_count, check_shape
from affectloop.acquisition.records import Column
from affectloop.acquisition.stages.optical_density import OXYSOFT_PLACEHOLDER
from affectloop.core.array_types import Float64Array
from affectloop.core.config.settings import SourceSettings, normalize_marker
from affectloop.core.errors import RecordingError
from affectloop.core.montage import OptodePair

_EXPORT_RATE_PATTERN = ".*export.*(rate|frequency)"
_DATA_FILE_RATE_PATTERN = "(data)?(file)?sampl(e|ing)(r|f)"
_MIN_RATE_HZ = 1e-3
_MAX_RATE_HZ = 1e6
_PLACEHOLDER_TOLERANCE = 1e-4
_MAX_LISTED_LEGEND_ENTRIES = 6
_HAEMOGLOBIN_COMPONENTS = ("hbo", "hbr")
_KEY_EVENT_PATTERN = re.compile(r"([A-Za-z])\d+")  # the key that was pressed, and its running count
_MISSING_VALUE_TEXTS = ("", "-", "na", "n/a", "#n/a", "null")
_WINDOWS_NAN_PATTERN = re.compile(r"-?(1[.,]#|nan\()")  # such as "1.#QNAN" and "-nan(ind)"
# An event cell without an event, as OxySoft writes it and as other programs save it again.
_NO_EVENT_TEXTS = ("", "0", "null", "nan", "na", "n/a", "#n/a", "none", "-")


class _ExportEvent(NamedTuple):
    sample_index: int
    marker_text: str
    name: str  # its description, or else the text in the event column


class _DataSection(NamedTuple):
    """The rows below an export's header. `table` has shape (sample, column), with any sample numbers last."""

    table: Float64Array
    events: list[_ExportEvent]
    notes: list[str]


def read_oxysoft(path: Path, label_keys: Container[str], assumptions: ReaderAssumptions) -> Recording:
    """Read an OxySoft text or Excel export of optical density or haemoglobin.

    An event has up to three names: its description, its cell's text and its key. The marker text is the first of them
    that is in `label_keys`, else the first. `formats.registry` documents the parameters, which all readers share.

    Raises
    ------
    RecordingError
        If the file is not an export, is damaged or too large, or lacks usable traces or a sample rate.
    """
    source_settings = assumptions.settings
    with contextlib.closing(read_rows(path)) as row_iterator:
        numbered_rows = enumerate(row_iterator, 1)
        header = read_header(path, (row for _, row in numbered_rows))
        traces = _select_traces(path, header, source_settings)
        column_indices = [trace.column_index for trace in traces]
        sample_number_column = header.find_column("samplenumber", "sample", "samplenr")
        if sample_number_column is not None:
            column_indices.append(sample_number_column)
        table, events, notes = _read_data_section(path, numbered_rows, header, column_indices, label_keys)
    values = np.ascontiguousarray(table[:, : len(traces)])
    sample_numbers = np.arange(len(table), dtype=np.float64) if sample_number_column is None else table[:, -1]
    times_s = _compute_sample_times_s(path, header, sample_numbers, notes)
    pairs_by_channel = _assign_optode_pairs(traces, notes)
    is_density = traces[0].component not in _HAEMOGLOBIN_COMPONENTS
    columns = [_build_column(pairs_by_channel[trace.channel], trace.component) for trace in traces]
    markers = [(times_s.item(event.sample_index), event.marker_text) for event in events]
    records = build_records(path, columns, times_s, values, markers)
    annotations = [Annotation(times_s.item(event.sample_index) - times_s.item(0), None, event.name) for event in events]
    recording = Recording(records, notes=notes, annotations=annotations)
    available_pairs = find_complete_pairs(path, columns, recording.notes)
    has_original_numbers = all(pairs_by_channel[trace.channel] == trace.pair for trace in traces)
    if has_original_numbers:
        stream = dataclasses.replace(recording.signal_stream, rate_hz=0.0)  # an unusable rate is reported later
        activity = measure_pair_activity(stream, values, SourceSettings())
        recording.layout = build_template_layout(header, activity, recording.notes)
    if recording.layout is None:
        is_measured = (abs(values - OXYSOFT_PLACEHOLDER) > _PLACEHOLDER_TOLERANCE).any(axis=0)
        measured_pairs = {pairs_by_channel[trace.channel] for trace in itertools.compress(traces, is_measured)}
        channel_pairs = [pair for pair in available_pairs if pair in measured_pairs] or available_pairs
        recording.layout = build_custom_layout(path, header, channel_pairs, is_density, recording.notes)
    if is_density and source_settings.quantity is None:
        recording.notes.append(
            "Optical density is assumed to be base 10, as OxySoft writes it. source.quantity overrides that."
        )
    return recording


def _build_column(pair: OptodePair, component: str) -> Column:
    source, detector = pair
    quantity = component if component in _HAEMOGLOBIN_COMPONENTS else "optical_density"
    return Column(f"S{source}_D{detector} {component}", quantity)


def _select_traces(path: Path, header: OxySoftHeader, source_settings: SourceSettings) -> list[OxySoftTrace]:
    """Return the density traces, or the haemoglobin traces if there are only those or `source.quantity` says so."""
    traces = header.parse_traces()
    if not traces:
        legend_texts = [" ".join(cells) for cells in header.legend.values()]
        legend_excerpt = ", ".join(f'"{text}"' for text in legend_texts[:_MAX_LISTED_LEGEND_ENTRIES])
        raise RecordingError(
            f"{path} has neither O2Hb and HHb nor optical densities with their wavelengths: its legend has "
            f"{legend_excerpt}. Export it again with those traces."
        )
    haemoglobin_traces = [trace for trace in traces if trace.component in _HAEMOGLOBIN_COMPONENTS]
    density_traces = [trace for trace in traces if trace.component not in _HAEMOGLOBIN_COMPONENTS]
    if haemoglobin_traces and source_settings.quantity == "haemoglobin":
        return haemoglobin_traces
    return density_traces or haemoglobin_traces


def _read_data_section(
    path: Path,
    numbered_rows: Iterable[tuple[int, SheetRow]],
    header: OxySoftHeader,
    column_indices: list[int],
    label_keys: Container[str],
) -> _DataSection:
    """Read the events and the columns `column_indices`. Only the last row may be too short, and is then skipped."""
    event_column = header.find_column("event", "events")
    min_cell_count = max(column_indices) + 1
    legend_column_count = max(header.legend) + 1
    values = array("d")
    sample_count = 0
    truncated_line_number = None
    events: list[_ExportEvent] = []
    for line_number, row in numbered_rows:
        if all(cell == "" or str(cell).isspace() for cell in row):
            continue
        if truncated_line_number:
            raise RecordingError(
                f"{path}, line {truncated_line_number} has fewer columns than its legend. Export it again."
            )
        if len(row) < min_cell_count:
            truncated_line_number = line_number
            continue
        try:
            row_values = [float(row[index]) for index in column_indices]
        except ValueError, TypeError:
            row_values = [_parse_data_cell(path, line_number, index, row[index]) for index in column_indices]
        values.extend(row_values)
        if event_column is not None and event_column < len(row):
            event_text = format_cell(row[event_column])
            if event_text.casefold() not in _NO_EVENT_TEXTS:
                events += _parse_events(sample_count, event_text, row[legend_column_count:], label_keys)
                check_count(path, len(events), MAX_MARKERS, "events")
        sample_count += 1
        check_shape(path, sample_count, len(column_indices))
    notes = []
    if truncated_line_number:
        notes.append(f"{path.name} is cut short: its last line, {truncated_line_number}, is lost.")
    table = np.frombuffer(values).reshape(sample_count, len(column_indices))
    return _DataSection(table, events, notes)


def _parse_data_cell(path: Path, line_number: int, column_index: int, cell: Any) -> float:
    """Parse a number that may have a decimal comma or a Unicode minus sign. A missing value becomes NaN."""
    text = format_cell(cell)
    try:
        return float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        if text.casefold() in _MISSING_VALUE_TEXTS or _WINDOWS_NAN_PATTERN.match(text):
            return math.nan
    raise RecordingError(
        f'{path}, line {line_number}, column {column_index + 1}: "{text}" is not a number. Correct it.'
    )


def _parse_events(
    sample_index: int, cell: str, extra_cells: SheetRow, label_keys: Container[str]
) -> Iterable[_ExportEvent]:
    """Parse a cell of the event column. The description, if any, is in `extra_cells`, beyond the numbered columns."""
    texts = (extra_cell.strip() for extra_cell in extra_cells if isinstance(extra_cell, str))
    description = next((text for text in texts if text.casefold() not in _NO_EVENT_TEXTS), "")
    words = [word for word in cell.split() if word != "NULL"]
    has_only_key_events = all(map(_KEY_EVENT_PATTERN.fullmatch, words))
    event_texts = words if has_only_key_events else [" ".join(words)]
    for text in event_texts:
        aliases = [description.removeprefix("LSL "), text] if description else [text]
        if _KEY_EVENT_PATTERN.fullmatch(text):
            aliases.append(text[0])
        marker_text = next((alias for alias in aliases if normalize_marker(alias) in label_keys), aliases[0])
        yield _ExportEvent(sample_index, marker_text, description or text)


def _compute_sample_times_s(
    path: Path, header: OxySoftHeader, sample_numbers: Float64Array, notes: list[str]
) -> Float64Array:
    """Convert sample numbers to seconds, and state in `notes` which of the header's two rates was used."""
    if not np.isfinite(sample_numbers).all() or (sample_numbers[1:] <= sample_numbers[:-1]).any():
        raise RecordingError(
            f"{path} has sample numbers that are missing or do not increase. Export it again, unsorted."
        )
    export_rates_hz = header.find_numbers(_EXPORT_RATE_PATTERN)
    data_file_rates_hz = header.find_numbers(_DATA_FILE_RATE_PATTERN)
    # Sample numbers that increase by more than 1 count the samples of the data file, not those of the export.
    is_decimated = len(sample_numbers) > 1 and np.median(np.diff(sample_numbers)) > 1
    rates_hz = data_file_rates_hz + export_rates_hz if is_decimated else export_rates_hz + data_file_rates_hz
    is_export_rate_unreadable = not export_rates_hz and any(
        re.match(_EXPORT_RATE_PATTERN, name) for name in header.numbers_by_name
    )
    if is_export_rate_unreadable or not rates_hz or not _MIN_RATE_HZ < rates_hz[0] < _MAX_RATE_HZ:
        raise RecordingError(f'{path} gives no usable "Export sample rate" in its header. Export it again.')
    rate_name = "data file's" if data_file_rates_hz and (is_decimated or not export_rates_hz) else "export's"
    notes.append(f"Times are sample numbers at the {rate_name} rate, {rates_hz[0]:g} Hz, counted from the first row.")
    return sample_numbers / rates_hz[0]


def _assign_optode_pairs(traces: list[OxySoftTrace], notes: list[str]) -> dict[str, OptodePair]:
    """Return the optode pair of each channel name.

    A channel that has a custom name, or whose numbers a second device repeats, gets unused numbers and a note.
    """
    stated_pairs = {trace.channel: trace.pair for trace in traces}
    optode_number = max((max(pair) for pair in stated_pairs.values() if pair), default=0)
    pairs_by_channel: dict[str, OptodePair] = {}
    renumbering_notes = []
    for channel, pair in stated_pairs.items():
        if pair is None or pair in pairs_by_channel.values():
            optode_number += 1
            pair = (optode_number, optode_number)
            renumbering_notes.append(f'"{channel}" is S{optode_number}_D{optode_number}')
        pairs_by_channel[channel] = pair
    if renumbering_notes:
        notes.append(f"Channels without optode numbers of their own were given some: {', '.join(renumbering_notes)}.")
    return pairs_by_channel
