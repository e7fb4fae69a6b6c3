"""Read a SNIRF file's stimulus tables, and convert their onsets to the clock of its signal."""

from pathlib import Path

import h5py
import numpy as np

from affectloop.acquisition.formats.bids_events import create_annotation
from affectloop.acquisition.formats.quantity_inference import ReaderAssumptions
from affectloop.acquisition.formats.recording import Annotation
from affectloop.acquisition.formats.size_limits import MAX_MARKERS, check_count
from affectloop.acquisition.formats.snirf.data_blocks import list_indexed_names, read_metadata_dataset, read_scalar
from affectloop.core.array_types import Float64Array

_START_TOLERANCE_S = 1.0  # Homer's clock starts at one sample period, where the origin makes no difference


def read_stimuli(path: Path, nirs_group: h5py.Group, notes: list[str]) -> list[Annotation]:
    """Return the events of the `stim` groups in `nirs_group`, sorted by onset, with their times as stored.

    A malformed table is skipped and named in `notes`.

    Raises
    ------
    RecordingError
        If the file at `path` has more than `MAX_MARKERS` events.
    """
    stimuli: dict[tuple[float, str], Annotation] = {}  # some writers store each table twice
    group_names = list_indexed_names(nirs_group, "stim")
    check_count(path, len(group_names), MAX_MARKERS, "events")
    for group_name in group_names:
        name = None
        try:
            group = nirs_group[group_name]
            name = read_scalar(group, "name")
            data = read_metadata_dataset(group, "data").astype(np.float64)
            table = _correct_table_orientation(np.atleast_2d(data))
            if not table.size:
                continue
            if name is None or table.ndim != 2 or table.shape[1] < 3 or not np.isfinite(table[:, 0]).all():
                raise ValueError("it needs a name, and rows of onset, duration and value")
            check_count(path, len(table), MAX_MARKERS, "events")
            for onset, duration in sorted(table[:, :2].tolist()):  # of two with one onset, the longer is kept
                stimuli[onset, str(name)] = create_annotation(onset, duration, str(name))
            check_count(path, len(stimuli), MAX_MARKERS, "events")
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            notes.append(f'The stimulus table {group_name} ("{name}") is malformed and was skipped: {error}.')
    return [stimuli[key] for key in sorted(stimuli)]


def _correct_table_orientation(table: Float64Array) -> Float64Array:
    """Transpose a table that is stored as (field, event) instead of (event, field).

    A table with three rows is taken as transposed if it has one column, or if its first row increases, as onsets do,
    and its first column does not.
    """
    if table.ndim != 2 or len(table) != 3:
        return table
    has_onsets_in_first_row = _is_increasing(table[0]) and not _is_increasing(table[:, 0])
    return table.T if table.shape[1] == 1 or has_onsets_in_first_row else table


def _is_increasing(values: Float64Array) -> bool:
    return bool((values[1:] > values[:-1]).all())


def align_stimuli(
    stimuli: list[Annotation], times_s: Float64Array, seconds_per_unit: float, assumptions: ReaderAssumptions
) -> list[Annotation]:
    """Convert the onsets and durations of `stimuli` to seconds on the clock of `times_s`.

    By the specification, onsets are in seconds from the file's origin, whatever its time unit. Some writers use that
    time unit instead, or count from the first sample. Both are recognised by onsets that are outside the signal.

    Parameters
    ----------
    stimuli
        The result of `read_stimuli`.
    times_s : shape (sample,)
        The sample times in seconds.
    seconds_per_unit
        The file's time unit.
    assumptions
        Provides `source.onset_origin`, and receives notes on the inferred unit and origin.
    """
    onsets = np.array([stimulus.onset_s for stimulus in stimuli if stimulus.onset_s])
    start_s = times_s.item(0)
    signal_duration_s = times_s.item(-1) - start_s
    scale = _infer_onset_scale(onsets, start_s, signal_duration_s, seconds_per_unit, assumptions)
    is_relative = _is_origin_first_sample(onsets * scale, start_s, signal_duration_s, assumptions)
    shift_s = start_s if is_relative else 0.0
    annotations = []
    for onset, duration, name in stimuli:
        duration_s = None if duration is None else duration * scale
        annotations.append(Annotation(onset * scale + shift_s, duration_s, name))
    return annotations


def _infer_onset_scale(
    onsets: Float64Array,
    start_s: float,
    signal_duration_s: float,
    seconds_per_unit: float,
    assumptions: ReaderAssumptions,
) -> float:
    """Return the seconds per unit of `onsets`: 1 if at least half fit the signal as seconds, else the file's unit."""
    if seconds_per_unit == 1 or not len(onsets):
        return 1.0
    fits_as_relative = onsets <= signal_duration_s
    fits_as_absolute = (onsets >= start_s) & (onsets <= start_s + signal_duration_s)
    is_seconds = (fits_as_relative | fits_as_absolute).mean() >= 0.5
    interpretation = (
        "seconds, as SNIRF specifies" if is_seconds else "that unit too, since as seconds they miss the signal"
    )
    assumptions.notes.append(
        f"{assumptions.path.name} has its times in units of {seconds_per_unit:g} s. "
        f"Its onsets are read in {interpretation}."
    )
    return 1.0 if is_seconds else seconds_per_unit


def _is_origin_first_sample(
    onsets_s: Float64Array, start_s: float, signal_duration_s: float, assumptions: ReaderAssumptions
) -> bool:
    """Return whether `onsets_s` count from the first sample, at `start_s`, rather than from 0 s."""
    origin = assumptions.settings.onset_origin
    if origin or not len(onsets_s) or abs(start_s) <= _START_TOLERANCE_S:
        return origin == "first_sample"
    absolute_count = int(((onsets_s >= start_s) & (onsets_s <= start_s + signal_duration_s)).sum())
    relative_count = int(((onsets_s >= 0) & (onsets_s <= signal_duration_s)).sum())
    if not relative_count:
        return False
    is_relative = not absolute_count and (relative_count == len(onsets_s) or start_s > signal_duration_s)
    interpretation = (
        "its first sample, since otherwise they miss the signal" if is_relative else "0 s, as SNIRF specifies"
    )
    assumptions.notes.append(
        f"The clock of {assumptions.path.name} starts at {start_s:g} s. Its onsets are counted from {interpretation}. "
        "source.onset_origin overrides that."
    )
    if not is_relative and relative_count > absolute_count:
        assumptions.ambiguities.append(
            f"The clock of {assumptions.path} starts at {start_s:g} s. Of its {len(onsets_s)} onsets, "
            f"{absolute_count} are within the signal if they count from 0 s, and {relative_count} if they count from "
            'the first sample. Set source.onset_origin in lab.toml to "file" or "first_sample".'
        )
    return is_relative
