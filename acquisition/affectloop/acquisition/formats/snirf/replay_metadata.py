"""Write and read what `affectloop export` adds to SNIRF and BIDS, so that a replay reproduces the session.

The additions are the nominal rate, each sample's recorded timestamp, and the trial columns of the events table.
"""

from collections.abc import Set
from dataclasses import replace
from pathlib import Path

import h5py
import msgspec
import numpy as np

from affectloop.acquisition.formats.bids_events import convert_to_markers, is_bad_signal_event
from affectloop.acquisition.formats.recording import Annotation, build_records, find_own_events_table
from affectloop.acquisition.records import Column, Record, StreamHeader
from affectloop.acquisition.stages.dejitter import Dejitter
from affectloop.core.array_types import Float64Array
from affectloop.core.config.settings import TrialSettings, normalize_marker
from affectloop.core.errors import TableError
from affectloop.core.features import TRIAL_S
from affectloop.core.io.text_table import read_table
from affectloop.core.markers import BadSegment, MarkerParser, OffsetMarker, Onset, encode_marker

GAP_EVENT_NAME = "BAD_hole"  # MNE rejects epochs that overlap an annotation whose name starts with BAD
INTERRUPTED_REASON = "interrupted"
NOMINAL_RATE_DATASET = "metaDataTags/AffectloopNominalRate"
_TIMESTAMPS_DATASET = "aux1/dataTimeSeries"
# An interrupted trial's offset marker must follow its onset, and precede the extraction of its epoch.
_ENDING_DELAY_RANGE_S = (0.001, TRIAL_S - 1)


def build_timestamp_datasets(times_s: Float64Array, timestamps_s: Float64Array, nominal_hz: float) -> dict[str, object]:
    """Return the datasets that preserve a run's timing, as `extra_datasets` for `write_measurement`.

    Parameters
    ----------
    times_s : shape (row,)
        The evenly spaced times of the file's rows.
    timestamps_s : shape (row,)
        The recorded timestamps. NaN marks a row that fills a gap.
    nominal_hz
        The rate that the signal stream declared.
    """
    return {
        NOMINAL_RATE_DATASET: repr(nominal_hz),
        _TIMESTAMPS_DATASET: timestamps_s[:, None],
        "aux1/time": times_s,
        "aux1/name": "time_stamp",
        "aux1/dataUnit": "s",
    }


def read_exported_run(
    path: Path,
    nirs_group: h5py.Group,
    columns: list[Column],
    times_s: Float64Array,
    values: Float64Array,
    events: list[Annotation],
    label_keys: Set[str],
    simulated: bool,
) -> tuple[list[Record], list[Annotation]]:
    """Restore the recorded samples of an exported run, without the rows that fill gaps.

    Parameters
    ----------
    path
        The SNIRF file, beside which its events table is found.
    nirs_group
        The file's `nirs` group, with the datasets of `build_timestamp_datasets`.
    columns
        The description of each column of `values`.
    times_s : shape (row,)
        The evenly spaced times of the file's rows.
    values : shape (row, column)
        The signal.
    events
        The events, on the clock of `times_s`.
    label_keys
        The normalised names of the events that start trials.
    simulated
        Whether the signal comes from the simulator.

    Returns
    -------
    records
        The samples with their recorded timestamps, and the markers.
    annotations
        The events in session time, without those that mark gaps.

    Raises
    ------
    TableError
        If a trial's row in the events table is malformed.
    """
    timestamps_s = np.ravel(nirs_group[_TIMESTAMPS_DATASET])
    nominal_hz = float(nirs_group[NOMINAL_RATE_DATASET][()])
    is_measured = np.isfinite(timestamps_s)
    session_times_s = Dejitter(nominal_hz).process(timestamps_s[is_measured])
    times_s = times_s[is_measured]

    def convert_time(time_s: float) -> float:
        """Convert a file time to session time. A time outside the signal keeps its distance from the nearest end."""
        clamped_time_s = min(max(time_s, times_s.item(0)), times_s.item(-1))
        overshoot_s = time_s - clamped_time_s
        return float(np.interp(clamped_time_s, times_s, session_times_s)) + overshoot_s

    events = [event for event in events if event.name != GAP_EVENT_NAME]
    markers = [(convert_time(time_s), text) for time_s, text in _select_markers(path, events, label_keys)]
    signal_stream, *other_records = build_records(
        path, columns, timestamps_s[is_measured], values[is_measured], markers, simulated
    )
    assert isinstance(signal_stream, StreamHeader)
    annotations = [event._replace(onset_s=convert_time(event.onset_s)) for event in events]
    return [replace(signal_stream, rate_hz=nominal_hz), *other_records], annotations


def _select_markers(path: Path, events: list[Annotation], label_keys: Set[str]) -> list[tuple[float, str]]:
    """Return the table's trials with their details, unless `label_keys` selects the recording's own event names."""
    default_parser = MarkerParser(TrialSettings())
    event_names = {event.name for event in events}
    is_relabelled = any(
        normalize_marker(name) in label_keys and not default_parser.parse_marker(name) for name in event_names
    )
    table_path = find_own_events_table(path)
    trial_markers = _read_trial_markers(table_path, events) if table_path and not is_relabelled else []
    return trial_markers or convert_to_markers(events, label_keys)


def _read_trial_markers(path: Path, events: list[Annotation]) -> list[tuple[float, str]]:
    """Return the markers of the table's trials and of the bad segments in `events`; none if it has no trial."""
    trial_rows = _read_trial_rows(path)
    if not trial_rows:
        return []
    trial_keys = {normalize_marker(row.get("trial_type", "")) for row in trial_rows.values()}
    bad_events = [event for event in events if is_bad_signal_event(event.name, trial_keys)]
    markers = convert_to_markers(bad_events, trial_keys)
    for line_number, row in trial_rows.items():
        try:
            onset_s = float(row["onset"])
            duration_s = float(row.get("duration", TRIAL_S))
            onset = msgspec.convert(row, Onset, strict=False)
        except (KeyError, ValueError, msgspec.ValidationError) as error:
            raise TableError(f"{path}, line {line_number} is not a trial as exported ({error}). Correct it.") from error
        # The markers make the replay reject the trial for the same reason as the session did.
        reason = row.get("reason")
        if reason == "too_short":
            onset = msgspec.structs.replace(onset, duration_s=duration_s)
        markers.append((onset_s, encode_marker(onset)))
        if reason == "bad_segment" and not bad_events:  # a live session's markers are not exported
            markers.append((onset_s, encode_marker(BadSegment(0.0))))
        if reason == INTERRUPTED_REASON:
            ending = OffsetMarker(onset.trial or 0, "aborted")
            delay_s = float(np.clip(duration_s, *_ENDING_DELAY_RANGE_S))
            markers.append((onset_s + delay_s, encode_marker(ending)))
    return markers


def _read_trial_rows(path: Path) -> dict[int, dict[str, str]]:
    """Return the non-empty cells of each row that has a trial number, by line number and column name."""
    table = read_table(path, {"onset"}.issubset, "the column onset")
    trial_rows = {}
    for line_number, cells in table.rows:
        row = {name: cell for name, cell in zip(table.header, cells, strict=True) if cell not in ("", "n/a")}
        if "trial" in row:
            trial_rows[line_number] = row
    return trial_rows
