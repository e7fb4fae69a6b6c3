"""The reader for SNIRF files.

It uses h5py directly, because MNE's reader rejects uneven times and irregular stimulus tables, and takes a second to
import.
"""

from collections.abc import Set
from pathlib import Path

import h5py
import numpy as np

from affectloop.acquisition.formats.bids_events import (
    convert_to_markers,
    find_events_table,
    is_bad_signal_event,
    read_events_table,
)
from affectloop.acquisition.formats.quantity_inference import ReaderAssumptions
from affectloop.acquisition.formats.recording import Annotation, Recording, build_records, find_complete_pairs
from affectloop.acquisition.formats.snirf.data_blocks import (
    list_indexed_groups,
    read_metadata_dataset,
    read_scalar,
    read_signal,
)
from affectloop.acquisition.formats.snirf.replay_metadata import NOMINAL_RATE_DATASET, read_exported_run
from affectloop.acquisition.formats.snirf.stimulus_tables import align_stimuli, read_stimuli
from affectloop.acquisition.formats.timestamp_repair import repair_timestamps
from affectloop.core.array_types import Float64Array
from affectloop.core.errors import RecordingError
from affectloop.core.montage import MontageLayout, OptodePair, Position

_SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "μs"), 1e-6),
}
_MILLISECOND_PERIOD_RANGE = (5.0, 345.0)  # 2.9 to 200 Hz in ms, and no usable rate in seconds
_EVENT_MARGIN_S = 1  # an event this close to the signal does not count as outside it
_MM_PER_UNIT = {
    **dict.fromkeys(("m", "meter", "meters", "metre", "metres"), 1000.0),
    **dict.fromkeys(("cm", "centimeter", "centimeters", "centimetre", "centimetres"), 10.0),
    **dict.fromkeys(("mm", "millimeter", "millimeters", "millimetre", "millimetres"), 1.0),
    **dict.fromkeys(("um", "μm"), 1e-3),
}


def read_snirf(path: Path, label_keys: Set[str], assumptions: ReaderAssumptions) -> Recording:
    """Read a SNIRF file with one recording. A BIDS events table, if there is one, replaces the file's events.

    `formats.registry` documents the parameters, which all readers share.

    Raises
    ------
    RecordingError
        If the file is damaged or too large, does not follow the specification, or does not hold exactly one recording
        of continuous-wave data.
    TableError
        If the events table is malformed.
    """
    try:
        with h5py.File(path, "r") as file:
            nirs_groups = list_indexed_groups(file, "nirs")
            if len(nirs_groups) != 1:
                raise RecordingError(
                    f'{path} has {len(nirs_groups)} "nirs" blocks, each one recording, where one is expected. '
                    "Export one participant's recording to it."
                )
            return _read_nirs_group(path, nirs_groups[0], label_keys, assumptions)
    except (OSError, RuntimeError) as error:
        raise RecordingError(f"{path} is not a whole SNIRF (HDF5) file: {error}. Copy or export it again.") from error
    except (KeyError, IndexError, ValueError, TypeError, AttributeError, OverflowError) as error:
        raise RecordingError(f"{path} does not follow the SNIRF specification: {error}. Export it again.") from error


def _read_nirs_group(
    path: Path, nirs_group: h5py.Group, label_keys: Set[str], assumptions: ReaderAssumptions
) -> Recording:
    manufacturer = _read_metadata_tag(nirs_group, "ManufacturerName")
    columns, times, values = read_signal(path, nirs_group, "artinis" in manufacturer, assumptions)
    seconds_per_unit = _read_time_unit(nirs_group, times, assumptions)
    if read_scalar(nirs_group["probe"], "useLocalIndex"):
        raise RecordingError(f"{path} numbers its optodes within each module. Export it with global indices.")
    notes: list[str] = []
    times_s = repair_timestamps(path.name, times * seconds_per_unit, notes)  # events count from the first sample
    events = _read_events(nirs_group, times_s, seconds_per_unit, label_keys, assumptions, notes)
    notes += _describe_events_outside_signal(path, events, times_s)
    pairs = find_complete_pairs(path, columns, notes)
    layout = _read_layout(path, nirs_group, pairs, assumptions)
    simulated = _read_metadata_tag(nirs_group, "Simulated") == "true"
    if NOMINAL_RATE_DATASET in nirs_group:  # written by `affectloop export`
        records, annotations = read_exported_run(
            path, nirs_group, columns, times, values, events, label_keys, simulated
        )
    else:
        markers = convert_to_markers(events, label_keys)
        records = build_records(path, columns, times_s, values, markers, simulated)
        annotations = [event._replace(onset_s=event.onset_s - times_s.item(0)) for event in events]
    return Recording(records, layout, notes, annotations)


def _describe_events_outside_signal(path: Path, events: list[Annotation], times_s: Float64Array) -> list[str]:
    """Return a note if most of `events` are outside the signal, which suggests a wrong time unit."""
    outside_count = sum(
        not times_s[0] - _EVENT_MARGIN_S <= event.onset_s <= times_s[-1] + _EVENT_MARGIN_S for event in events
    )
    if outside_count <= len(events) / 2:
        return []
    return [
        f"{outside_count} of the {len(events)} events of {path.name} are outside its "
        f"{times_s[-1] - times_s[0]:.0f} s of signal. Check that their onsets are in seconds."
    ]


def _read_time_unit(nirs_group: h5py.Group, times: Float64Array, assumptions: ReaderAssumptions) -> float:
    """Return the seconds per unit of `times`. The sampling interval decides a unit that is not stated."""
    unit = _read_metadata_tag(nirs_group, "TimeUnit")
    if unit in ("", "unknown"):
        period = float(np.median(np.diff(times))) if len(times) > 1 else 0.0
        min_period_ms, max_period_ms = _MILLISECOND_PERIOD_RANGE
        unit = "milliseconds" if min_period_ms <= period <= max_period_ms else "seconds"
        assumptions.notes.append(
            f"{assumptions.path.name} states no time unit. Its samples are {period:.3g} apart, which is read as {unit}."
        )
    if unit not in _SECONDS_PER_UNIT:
        raise RecordingError(f'{assumptions.path} gives its times in "{unit}". Export it with the time unit s or ms.')
    return _SECONDS_PER_UNIT[unit]


def _read_events(
    nirs_group: h5py.Group,
    times_s: Float64Array,
    seconds_per_unit: float,
    label_keys: Set[str],
    assumptions: ReaderAssumptions,
    notes: list[str],
) -> list[Annotation]:
    """Return the events on the clock of `times_s`.

    A BIDS table replaces the file's own events, and counts from the first sample. If it marks no bad signal, the
    file's BAD and EDGE annotations are kept.
    """
    path = assumptions.path
    table_path = find_events_table(path)
    table_events = read_events_table(table_path, label_keys, notes) if table_path else None
    stimulus_notes: list[str] = []
    stimuli = read_stimuli(path, nirs_group, stimulus_notes)
    if table_path is None or table_events is None:
        notes += stimulus_notes
        return align_stimuli(stimuli, times_s, seconds_per_unit, assumptions)
    if table_path.name != path.name.replace("_nirs.snirf", "_events.tsv"):
        notes.append(f"The events of {path.name} are read from {table_path.name}.")
    events = [event._replace(onset_s=times_s.item(0) + event.onset_s) for event in table_events]

    def select_bad_signal_events(candidates: list[Annotation]) -> list[Annotation]:
        return [candidate for candidate in candidates if is_bad_signal_event(candidate.name, label_keys)]

    if select_bad_signal_events(stimuli) and not select_bad_signal_events(events):
        events += select_bad_signal_events(align_stimuli(stimuli, times_s, seconds_per_unit, assumptions))
    return events


def _read_metadata_tag(nirs_group: h5py.Group, name: str) -> str:
    """Return the metadata tag `name` in lower case, or an empty string if it is absent."""
    return str(read_scalar(nirs_group, f"metaDataTags/{name}") or "").casefold()


def _read_layout(
    path: Path, nirs_group: h5py.Group, pairs: list[OptodePair], assumptions: ReaderAssumptions
) -> MontageLayout:
    """Build the layout of `pairs` from the 3D optode positions, else from the 2D ones, else without positions."""
    unit = _read_metadata_tag(nirs_group, "LengthUnit")
    mm_per_unit = _MM_PER_UNIT.get(unit, 1.0)
    for dimensions in ("3D", "2D"):
        source_positions_mm = _read_position_matrix(nirs_group, f"sourcePos{dimensions}") * mm_per_unit
        detector_positions_mm = _read_position_matrix(nirs_group, f"detectorPos{dimensions}") * mm_per_unit
        if not source_positions_mm.size or not detector_positions_mm.size:
            continue
        has_coordinates = np.nan_to_num(source_positions_mm).any() or np.nan_to_num(detector_positions_mm).any()
        if not has_coordinates:
            continue
        if unit not in _MM_PER_UNIT:
            assumptions.notes.append(
                f"{path.name} states no known length unit, so it counts as declaring millimetres. "
                "montage.distance_mm sets the scale of its optode positions."
            )
        max_source_number, max_detector_number = np.max(pairs, axis=0)
        sources = _parse_positions(source_positions_mm, max_source_number)
        detectors = _parse_positions(detector_positions_mm, max_detector_number)
        return MontageLayout(path.name, pairs, sources, detectors)
    return MontageLayout(path.name, pairs, {}, {})


def _read_position_matrix(nirs_group: h5py.Group, name: str) -> Float64Array:
    positions = read_metadata_dataset(nirs_group["probe"], name)
    return np.atleast_2d(positions).astype(np.float64)


def _parse_positions(rows: Float64Array, max_optode_number: int) -> dict[int, Position]:
    """Return 3D positions by optode number from a matrix of shape (optode, axis), or from its transpose."""
    is_transposed = len(rows) in (2, 3) and (rows.shape[1] not in (2, 3) or len(rows) < max_optode_number)
    if is_transposed:  # MATLAB stores matrices in column-major order
        rows = rows.T
    padded_rows = [(*row, 0.0, 0.0) for row in rows.tolist()]  # missing coordinates are 0
    return {optode_number: row[:3] for optode_number, row in enumerate(padded_rows, 1)}
