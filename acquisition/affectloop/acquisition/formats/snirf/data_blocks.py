"""Read the signal from a SNIRF file's data blocks, in the layouts that different writers use."""

import itertools
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5s
from numpy.typing import NDArray

from affectloop.acquisition.channels.column_mapping import is_concentration_unit
from affectloop.acquisition.formats.quantity_inference import (
    ReaderAssumptions,
    infer_density_quantity,
    infer_haemoglobin_unit,
)
from affectloop.acquisition.formats.size_limits import check_shape
from affectloop.acquisition.records import Column
from affectloop.core.array_types import Float64Array
from affectloop.core.errors import RecordingError

INTENSITY_TYPE = 1  # values of a measurement's dataType
PROCESSED_TYPE = 99999

_MEASUREMENT_FIELDS = (
    "sourceIndex",
    "detectorIndex",
    "wavelengthIndex",
    "wavelengthActual",
    "dataType",
    "dataTypeLabel",
    "dataUnit",
)
# A file may hold several processing levels, and the first that it has is used.
_KINDS_BY_PROCESSING_LEVEL = (("intensity",), ("dod",), ("hbo", "hbr"))
_KINDS_BY_LABEL = {"dod": "dod", "od": "dod", "hbo": "hbo", "o2hb": "hbo", "hbo2": "hbo", "hbr": "hbr", "hhb": "hbr"}
_TYPES_PER_FAMILY = 100  # types 2 to 100 are the first of the families, 101 to 200 the second, and so on
_DATA_TYPE_FAMILIES = (
    "fluorescence",
    "frequency-domain",
    "gated time-domain",
    "time-domain moment",
    "diffuse correlation spectroscopy",
)
_MAX_METADATA_VALUES = 10_000_000  # in any dataset but the signal and its times
_MAX_LISTED_DATA_TYPES = 4

MeasurementFields = dict[str, Any]


class SnirfSignal(NamedTuple):
    """A file's signal. `times` are in the file's own unit, and `values` has shape (sample, column)."""

    columns: list[Column]
    times: Float64Array
    values: Float64Array


class _DataBlock(NamedTuple):
    """One `data` group. `values` has shape (sample, column), and `measurements` describes each column."""

    times: Float64Array
    values: Float64Array
    measurements: list[MeasurementFields]


def list_indexed_names(group: h5py.Group, prefix: str) -> list[str]:
    """Return the names in `group` that consist of `prefix` and an optional number, in numerical order."""
    names = [name for name in group if re.fullmatch(rf"{prefix}\d*", name)]
    return sorted(names, key=lambda name: int(name.removeprefix(prefix) or 0))


def list_indexed_groups(group: h5py.Group, prefix: str) -> list[h5py.Group]:
    """Return the subgroups that `list_indexed_names` names, each once, although a link may give it a second name."""
    return list(dict.fromkeys(group[name] for name in list_indexed_names(group, prefix)))


def read_metadata_dataset(group: h5py.Group, name: str) -> NDArray[Any]:
    """Read the small dataset `name` in `group`. The result is empty if the dataset is absent.

    This uses h5py's low-level API, which is several times faster for such datasets.

    Raises
    ------
    ValueError
        If the dataset has more than `_MAX_METADATA_VALUES` values.
    """
    try:
        dataset = h5d.open(group.id, name.encode())
    except KeyError:
        return np.empty(0)
    shape = dataset.shape
    size = 0 if shape is None else math.prod(shape)
    if not size:
        return np.empty(0)
    if size > _MAX_METADATA_VALUES:
        raise ValueError(f"{group.name}/{name} has {size:,} values, far more than a recording needs")
    values = np.zeros(shape, dataset.dtype)
    dataset.read(h5s.ALL, h5s.ALL, values)
    return values


def read_scalar(group: h5py.Group, name: str) -> Any:
    """Return the first value of the dataset `name` in `group`, with bytes decoded, or None if it is absent or empty.

    Writers differ on whether a single value is a scalar or an array of length 1.
    """
    values = np.ravel(read_metadata_dataset(group, name))
    return _decode_if_bytes(values[0]) if len(values) else None


def _decode_if_bytes(value: Any) -> Any:
    return value.decode(errors="replace").strip(" \0\t\r\n") if isinstance(value, bytes) else value


def read_signal(path: Path, nirs_group: h5py.Group, is_artinis: bool, assumptions: ReaderAssumptions) -> SnirfSignal:
    """Read the least processed signal of a recording: intensity, else optical density, else haemoglobin.

    Parameters
    ----------
    path
        The file, for messages.
    nirs_group
        The recording's `nirs` group.
    is_artinis
        Whether the file names Artinis as the manufacturer.
    assumptions
        Receives notes on an inferred unit or logarithm base.

    Returns
    -------
    signal
        The joined data blocks that hold that signal. Their columns of other kinds have an empty description.

    Raises
    ------
    RecordingError
        If there is no such signal, if it is too large, or if its data blocks cannot be joined.
    ValueError
        If a data block does not follow the specification.
    """
    data_groups = _list_data_groups(path, nirs_group)
    measurements_by_group = {data_group: _read_measurement_list(path, data_group) for data_group in data_groups}
    all_measurements = list(itertools.chain.from_iterable(measurements_by_group.values()))
    selected_kinds = _select_kinds(path, all_measurements)
    selected_groups = {
        data_group: measurements
        for data_group, measurements in measurements_by_group.items()
        if any(_classify_measurement(measurement) in selected_kinds for measurement in measurements)
    }
    column_count = max(map(len, selected_groups.values()))
    value_count = sum(data_group["dataTimeSeries"].size for data_group in selected_groups)
    check_shape(path, value_count // column_count, column_count)
    blocks = [_read_data_block(path, data_group, measurements) for data_group, measurements in selected_groups.items()]
    times, values, measurements = _join_data_blocks(path, blocks)
    wavelengths_nm = np.ravel(read_metadata_dataset(nirs_group["probe"], "wavelengths"))
    columns = _build_columns(measurements, selected_kinds, wavelengths_nm, values, is_artinis, assumptions)
    return SnirfSignal(columns, times, values)


def _list_data_groups(path: Path, nirs_group: h5py.Group) -> list[h5py.Group]:
    """Return the `data` groups that have values. Their sizes are checked before the slow measurement lists are read."""
    data_groups = [
        data_group
        for data_group in list_indexed_groups(nirs_group, "data")
        if "dataTimeSeries" in data_group and data_group["dataTimeSeries"].size
    ]
    if not data_groups:
        raise RecordingError(f"{path} holds no fNIRS signal: its data block is empty. Export it again with the data.")
    for data_group in data_groups:
        dataset = data_group["dataTimeSeries"]
        sample_count = max(dataset.shape)  # the matrix may be transposed
        check_shape(path, sample_count, dataset.size // sample_count)
    return data_groups


def _select_kinds(path: Path, measurements: list[MeasurementFields]) -> tuple[str, ...]:
    """Return the first entry of `_KINDS_BY_PROCESSING_LEVEL` that occurs in `measurements`."""
    kinds = set(map(_classify_measurement, measurements))
    for level_kinds in _KINDS_BY_PROCESSING_LEVEL:
        if level_kinds[0] in kinds:
            return level_kinds
    data_types = sorted(set(map(_describe_data_type, measurements)))
    data_types_text = ", ".join(data_types[:_MAX_LISTED_DATA_TYPES])
    raise RecordingError(
        f"{path} holds {data_types_text}, not continuous-wave intensity, optical density, or HbO and HbR over time. "
        "Export one of those."
    )


def _read_measurement_list(path: Path, data_group: h5py.Group) -> list[MeasurementFields]:
    """Return the description of each column, from `measurementLists` or from the `measurementList` groups."""
    group_names = list_indexed_names(data_group, "measurementList")
    check_shape(path, 0, len(group_names))
    if "measurementLists" in data_group:
        measurements = _read_measurement_arrays(path, data_group["measurementLists"])
    else:
        measurements = [_read_measurement_group(data_group[name]) for name in group_names]
    if not measurements:
        raise ValueError("it has no measurement list to say what its columns are")
    return measurements


def _read_measurement_group(group: h5py.Group) -> MeasurementFields:
    return {name: read_scalar(group, name) for name in group if name in _MEASUREMENT_FIELDS}


def _read_measurement_arrays(path: Path, group: h5py.Group) -> list[MeasurementFields]:
    """Read a `measurementLists` group, which has one array per field. A single value applies to every column."""
    values_by_field = {}
    for name in _MEASUREMENT_FIELDS:
        values = np.ravel(read_metadata_dataset(group, name))
        if len(values):
            values_by_field[name] = values
    measurement_count = max(map(len, values_by_field.values()), default=0)
    check_shape(path, 0, measurement_count)
    measurements: list[MeasurementFields] = [{} for _ in range(measurement_count)]
    for name, values in values_by_field.items():
        for measurement, value in zip(measurements, np.broadcast_to(values, measurement_count), strict=True):
            measurement[name] = _decode_if_bytes(value)
    return measurements


def _classify_measurement(measurement: MeasurementFields) -> str | None:
    """Return "intensity", "dod", "hbo" or "hbr", or None for any other data.

    The label takes precedence over the type, which some writers leave at 1 for processed data.
    """
    data_type = int(measurement["dataType"])
    if data_type not in (INTENSITY_TYPE, PROCESSED_TYPE):
        return None
    label = str(measurement.get("dataTypeLabel")).lower()
    default_kind = "intensity" if data_type == INTENSITY_TYPE else None
    return _KINDS_BY_LABEL.get(label, default_kind)


def _describe_data_type(measurement: MeasurementFields) -> str:
    """Name an unsupported data type for an error message."""
    data_type = int(measurement["dataType"])
    if INTENSITY_TYPE < data_type <= _TYPES_PER_FAMILY * len(_DATA_TYPE_FAMILIES):
        family = _DATA_TYPE_FAMILIES[(data_type - 1) // _TYPES_PER_FAMILY]
        return f"{family} data (SNIRF type {data_type})"
    if data_type == PROCESSED_TYPE:
        label = measurement.get("dataTypeLabel") or ""
        return f'processed "{label}"'
    return f"SNIRF data type {data_type}"


def _read_data_block(path: Path, data_group: h5py.Group, measurements: list[MeasurementFields]) -> _DataBlock:
    check_shape(path, data_group["time"].size or 0, 1)
    values = np.asarray(data_group["dataTimeSeries"], np.float64)
    times = np.ravel(data_group["time"]).astype(np.float64)
    is_transposed = values.ndim == 2 and values.shape[1] != len(measurements) and len(values) == len(measurements)
    if is_transposed:  # MATLAB stores matrices in column-major order
        values = np.ascontiguousarray(values.T)
    if len(times) == 2 and len(values) != 2:  # the short form: start and spacing
        start_time, spacing = times
        times = start_time + spacing * np.arange(len(values))
    if values.shape != (len(times), len(measurements)):
        raise ValueError(f"its data are {values.shape}, for {len(times)} times and {len(measurements)} channels")
    offsets = np.ravel(read_metadata_dataset(data_group, "dataOffset"))
    if len(offsets):
        values += offsets
    return _DataBlock(times, values, measurements)


def _join_data_blocks(path: Path, blocks: list[_DataBlock]) -> _DataBlock:
    """Join blocks that hold either different channels at the same times, or the same channels at consecutive times."""
    blocks = sorted(blocks, key=lambda block: block.times[0])
    first_block, *other_blocks = blocks
    if not other_blocks:
        return first_block
    if all(np.array_equal(block.times, first_block.times) for block in other_blocks):
        measurements = [measurement for block in blocks for measurement in block.measurements]
        return _DataBlock(first_block.times, np.hstack([block.values for block in blocks]), measurements)
    times = np.concatenate([block.times for block in blocks])
    # Compared as text, so that fields that are NaN count as equal.
    has_same_channels = all(repr(block.measurements) == repr(first_block.measurements) for block in other_blocks)
    if has_same_channels and (np.diff(times) >= 0).all():
        return _DataBlock(times, np.vstack([block.values for block in blocks]), first_block.measurements)
    raise RecordingError(
        f"{path} has {len(blocks)} data blocks that neither share their times nor follow each other. "
        "Export one recording to it."
    )


def _build_columns(
    measurements: list[MeasurementFields],
    selected_kinds: tuple[str, ...],
    wavelengths_nm: NDArray[Any],
    values: Float64Array,
    is_artinis: bool,
    assumptions: ReaderAssumptions,
) -> list[Column]:
    """Describe each column of `values`. Those that are not of `selected_kinds` get an empty description."""
    selected_measurements = {
        index: measurement
        for index, measurement in enumerate(measurements)
        if _classify_measurement(measurement) in selected_kinds
    }
    sources = _get_one_based_indices(selected_measurements, "sourceIndex")
    detectors = _get_one_based_indices(selected_measurements, "detectorIndex")
    channel_names = [f"S{source}_D{detector}" for source, detector in zip(sources, detectors, strict=True)]
    columns = [Column()] * len(measurements)
    if "hbo" in selected_kinds:
        units = _resolve_haemoglobin_units(selected_measurements, values, assumptions)
        for index, channel_name in zip(selected_measurements, channel_names, strict=True):
            kind = str(_classify_measurement(measurements[index]))
            columns[index] = Column(f"{channel_name} {kind}", kind, units[index])
        return columns
    quantity = "intensity"
    if "dod" in selected_kinds:
        quantity = infer_density_quantity(values[:, list(selected_measurements)], is_artinis, assumptions)
    column_wavelengths_nm = _resolve_wavelengths_nm(selected_measurements, wavelengths_nm)
    for index, channel_name, wavelength_nm in zip(
        selected_measurements, channel_names, column_wavelengths_nm, strict=True
    ):
        columns[index] = Column(f"{channel_name} {wavelength_nm:g}", quantity)
    return columns


def _resolve_haemoglobin_units(
    measurements: dict[int, MeasurementFields], values: Float64Array, assumptions: ReaderAssumptions
) -> dict[int, str]:
    """Return the unit by column index: the stated one if it is a concentration, else one inferred from `values`."""
    units = {index: str(measurement.get("dataUnit")) for index, measurement in measurements.items()}
    unitless_indices = [index for index, unit in units.items() if not is_concentration_unit(unit)]
    if unitless_indices:
        assumed_unit = infer_haemoglobin_unit(values[:, unitless_indices], assumptions)
        units |= dict.fromkeys(unitless_indices, assumed_unit)
    return units


def _resolve_wavelengths_nm(
    measurements: dict[int, MeasurementFields], probe_wavelengths_nm: NDArray[Any]
) -> list[float]:
    """Return each measurement's actual wavelength if it states one, else its nominal wavelength from the probe."""
    actual_wavelengths_nm = [float(measurement.get("wavelengthActual") or 0) for measurement in measurements.values()]
    if all(actual_nm > 0 for actual_nm in actual_wavelengths_nm):
        return actual_wavelengths_nm
    wavelength_numbers = _get_one_based_indices(measurements, "wavelengthIndex")
    if max(wavelength_numbers) > len(probe_wavelengths_nm):
        raise ValueError(
            f"a channel has wavelength {max(wavelength_numbers)}, and the probe lists {len(probe_wavelengths_nm)}"
        )
    return [
        actual_nm if actual_nm > 0 else probe_wavelengths_nm[wavelength_number - 1]
        for actual_nm, wavelength_number in zip(actual_wavelengths_nm, wavelength_numbers, strict=True)
    ]


def _get_one_based_indices(measurements: dict[int, MeasurementFields], field_name: str) -> list[int]:
    """Return each measurement's `field_name` counted from 1, as specified, even if the writer counted from 0."""
    numbers = [
        -1 if measurement.get(field_name) is None else int(measurement[field_name])
        for measurement in measurements.values()
    ]
    if min(numbers) < 0:
        raise ValueError(f"a channel's {field_name} is missing or negative")
    if min(numbers) == 0:
        return [number + 1 for number in numbers]
    return numbers
