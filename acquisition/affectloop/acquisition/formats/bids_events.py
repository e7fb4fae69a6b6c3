"""Convert a recording's annotations to markers, and read the BIDS events table that overrides the annotations.

In this module, `label_keys` holds the normalised names of the events that start trials (see `normalize_marker`).
"""

import math
import re
from collections.abc import Container, Iterable
from pathlib import Path

from affectloop.acquisition.formats.recording import Annotation, find_own_events_table
from affectloop.acquisition.formats.size_limits import MAX_MARKERS, check_count
from affectloop.core.config.settings import normalize_marker
from affectloop.core.errors import RecordingError, TableError
from affectloop.core.io.text_table import TextTable, read_table
from affectloop.core.markers import BadSegment, encode_marker

_MISSING_TEXTS = ("", "n/a")
_MISSING_NUMBER_TEXTS = (*_MISSING_TEXTS, "na", "nan", "#n/a")
_BAD_PREFIXES = ("BAD", "EDGE")
_BIDS_DIRECTORY_PATTERN = re.compile(r"nirs|(?:ses|sub)-\w+")


def create_annotation(onset_s: float, duration_s: float | None, name: str) -> Annotation:
    """Return an annotation in which a negative or non-finite duration counts as not stated."""
    is_stated = duration_s is not None and 0 <= duration_s < math.inf
    return Annotation(onset_s, duration_s if is_stated else None, name)


def is_bad_signal_event(name: str, label_keys: Container[str] = ()) -> bool:
    """Return whether the event `name` marks unusable signal: as in MNE, it starts with BAD or EDGE in any letter case.

    A condition such as "bad" or "edges" is an ordinary event if its normalised name is in `label_keys`. A name that
    starts with one of the prefixes in capitals always marks unusable signal.
    """
    if name.startswith(_BAD_PREFIXES):
        return True
    return name.upper().startswith(_BAD_PREFIXES) and normalize_marker(name) not in label_keys


def convert_to_markers(annotations: Iterable[Annotation], label_keys: Container[str]) -> list[tuple[float, str]]:
    """Return each annotation's onset in seconds and its marker text.

    A BAD or EDGE annotation becomes an encoded `BadSegment`; an EDGE is a discontinuity and has no duration. The text
    of any other annotation is its name. `label_keys` is passed to `is_bad_signal_event`.
    """
    markers = []
    for onset_s, duration_s, name in annotations:
        if is_bad_signal_event(name, label_keys):
            span_s = duration_s if duration_s and name.upper().startswith("BAD") else 0.0
            markers.append((onset_s, encode_marker(BadSegment(span_s, name))))
        else:
            markers.append((onset_s, name))
    return markers


def find_events_table(path: Path) -> Path | None:
    """Return the events table of the BIDS recording at `path`: its own, else the nearest inherited one, else None.

    A table is inherited from the recording's directory, or from one above it up to the data set's root, if each entity
    in its name is also in the recording's.

    Raises
    ------
    RecordingError
        If two tables in one directory apply.
    """
    own_table_path = find_own_events_table(path)
    if own_table_path or not path.name.endswith("_nirs.snirf"):
        return own_table_path
    entities = _parse_entities(path)
    for directory in path.absolute().parents:
        table_paths = sorted(
            table_path for table_path in directory.glob("*_events.tsv") if _parse_entities(table_path) <= entities
        )
        if len(table_paths) > 1:
            raise RecordingError(
                f"{path} inherits both {table_paths[0]} and {table_paths[1].name}, and BIDS allows one events table "
                "from a directory. Remove or rename one."
            )
        if table_paths:
            return table_paths[0]
        if not _BIDS_DIRECTORY_PATTERN.fullmatch(directory.name):
            break
    return None


def _parse_entities(path: Path) -> set[str]:
    """Return the key-value parts of a BIDS file name, such as "sub-01" and "task-rest"."""
    return set(path.name.split("_")[:-1])


def read_events_table(path: Path, label_keys: Container[str], notes: list[str]) -> list[Annotation] | None:
    """Read the named events of a BIDS events table.

    Parameters
    ----------
    path
        The `*_events.tsv` file.
    label_keys
        The normalised names of the events that start trials. They decide which column names the events.
    notes
        Receives notes on skipped rows and durations.

    Returns
    -------
    annotations
        The events, or None if the table has neither a `trial_type` nor a `value` column.

    Raises
    ------
    TableError
        If the table is unreadable, or if an onset or the duration of a BAD or EDGE event is not a number.
    RecordingError
        If the table has more than `MAX_MARKERS` rows.
    """
    table = read_table(path, {"onset"}.issubset, "the columns onset and trial_type")
    check_count(path, len(table.rows), MAX_MARKERS, "events")
    onset_column = table.find_column(["onset"]) or 0
    duration_column = table.find_column(["duration"])
    name_column = _choose_name_column(table, label_keys)
    if name_column is None:
        notes.append(f"{path.name} has no column trial_type or value, so the recording's own events are used.")
        return None
    annotations = []
    lines_without_onset = []
    duration_errors = []
    for line_number, row in table.rows:
        name = row[name_column]
        if name.casefold() in _MISSING_TEXTS:
            continue
        if row[onset_column] and row[onset_column].casefold() in _MISSING_NUMBER_TEXTS:
            lines_without_onset.append(line_number)
            continue
        duration_s = None
        if duration_column is not None and row[duration_column].casefold() not in _MISSING_NUMBER_TEXTS:
            try:
                duration_s = table.parse_number(line_number, row, duration_column)
            except TableError as error:
                if is_bad_signal_event(name, label_keys):  # no other duration changes a result
                    raise
                duration_errors.append(error)
        onset_s = table.parse_number(line_number, row, onset_column)
        annotations.append(create_annotation(onset_s, duration_s, name))
    if duration_errors:
        notes.append(f"{len(duration_errors)} durations were left out. The first: {duration_errors[0]}")
    if lines_without_onset:
        skipped = f"{len(lines_without_onset)}, from line {lines_without_onset[0]}"
        notes.append(f"{path.name}: events without an onset were skipped ({skipped}).")
    elif not annotations:
        notes.append(f"{path.name} names no event, and it replaces the recording's own.")
    return annotations


def _choose_name_column(table: TextTable, label_keys: Container[str]) -> int | None:
    """Return the index of the column that names the events, or None if there is none.

    That is `trial_type`, unless only `value` contains a trial label, or only `value` contains any name.
    """

    def rank_column(column: int) -> tuple[bool, bool]:
        names = {row[column] for _, row in table.rows if row[column].casefold() not in _MISSING_TEXTS}
        has_trial_label = any(normalize_marker(name) in label_keys for name in names)
        return has_trial_label, bool(names)

    candidates = [table.find_column(["trial_type"]), table.find_column(["value"])]
    columns = [column for column in candidates if column is not None]
    return max(columns, key=rank_column, default=None)
