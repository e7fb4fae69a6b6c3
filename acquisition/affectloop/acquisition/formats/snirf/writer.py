"""Write a recording as SNIRF 1.1, for the BIDS export and the simulator."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5p, h5s, h5t

from affectloop.acquisition.formats.snirf.data_blocks import INTENSITY_TYPE, PROCESSED_TYPE
from affectloop.core.array_types import Float64Array
from affectloop.core.errors import RecordingError
from affectloop.core.montage import Montage, Position

CHROMOPHORES = ("HbO", "HbR")

_UNKNOWN_POSITION = (0.0, 0.0, 0.0)
_STIMULUS_AMPLITUDE = 1.0


class SnirfStimulus(NamedTuple):
    """An event to be written to the stimulus table called `name`."""

    name: str
    onset_s: float
    duration_s: float


@dataclass(frozen=True)
class SnirfMeasurement:
    """A signal to be written as SNIRF: light intensity, or haemoglobin in µM.

    Attributes
    ----------
    montage
        The channels and their optodes.
    times_s : shape (sample,)
        The sample times.
    values : shape (sample, column)
        Each channel's first wavelength or HbO, and then each channel's second wavelength or HbR.
    wavelengths_nm : shape (channel, 2)
        The actual wavelength of each LED.
    nominal_nm
        The two wavelengths by which other tools name and group the columns.
    is_haemoglobin
        Whether `values` is haemoglobin.
    """

    montage: Montage
    times_s: Float64Array
    values: Float64Array
    wavelengths_nm: Float64Array
    nominal_nm: tuple[float, ...]
    is_haemoglobin: bool = False


def write_measurement(
    path: Path,
    measurement: SnirfMeasurement,
    stimuli: Iterable[SnirfStimulus],
    subject_id: str,
    start_time: datetime,
    simulated: bool,
    extra_datasets: Mapping[str, object] | None = None,
) -> None:
    """Write a new SNIRF file, and create its directory if necessary.

    Parameters
    ----------
    path
        The file, which must not exist.
    measurement
        The signal.
    stimuli
        The events. Each name gets one stimulus table.
    subject_id, start_time, simulated
        The values of the metadata tags SubjectID, MeasurementDate and MeasurementTime, and Simulated.
    extra_datasets
        Further datasets, by their paths under /nirs.

    Raises
    ------
    RecordingError
        If the file exists or cannot be written.
    """
    datasets = {
        "metaDataTags/SubjectID": subject_id,
        "metaDataTags/MeasurementDate": f"{start_time:%Y-%m-%d}",
        "metaDataTags/MeasurementTime": start_time.timetz().isoformat("seconds").replace("+00:00", "Z"),
        "metaDataTags/LengthUnit": "mm",
        "metaDataTags/TimeUnit": "s",
        "metaDataTags/FrequencyUnit": "Hz",
        "metaDataTags/Simulated": str(simulated).lower(),
        **_build_probe_datasets(measurement),
        **_build_signal_datasets(measurement),
        **_build_stimulus_datasets(stimuli),
        **(extra_datasets or {}),
    }
    nirs_datasets = {f"nirs/{name}": value for name, value in datasets.items()}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(path, "x") as file:
            _write_datasets(file, {"formatVersion": "1.1", **nirs_datasets})
    except OSError as error:
        raise RecordingError(f"Cannot write {path}: {error}. Choose another --out.") from error


def _write_datasets(file: h5py.File, datasets: Mapping[str, object]) -> None:
    """Write `datasets` by path with h5py's low-level API, which is several times faster for hundreds of scalars."""
    link_properties = h5p.create(h5p.LINK_CREATE)
    dataset_properties = h5p.create(h5p.DATASET_CREATE)
    link_properties.set_create_intermediate_group(True)
    dataset_properties.set_obj_track_times(False)  # an anonymised export must not contain the real date
    get_hdf5_type = functools.cache(h5t.py_create)
    get_dataspace = functools.cache(h5s.create_simple)
    for name, value in datasets.items():
        dtype = h5py.string_dtype() if isinstance(value, str) else None
        array = np.asarray(value, dtype, order="C")
        dataset = h5d.create(
            file.id,
            name.encode(),
            get_hdf5_type(array.dtype, True),
            get_dataspace(array.shape),
            dataset_properties,
            link_properties,
        )
        dataset.write(h5s.ALL, h5s.ALL, array, get_hdf5_type(array.dtype))


def _build_probe_datasets(measurement: SnirfMeasurement) -> dict[str, object]:
    montage = measurement.montage
    source_count = max(channel.source for channel in montage.channels)
    detector_count = max(channel.detector for channel in montage.channels)
    return {
        "probe/wavelengths": list(measurement.nominal_nm),
        "probe/sourcePos3D": _build_position_rows(montage.sources, source_count),
        "probe/detectorPos3D": _build_position_rows(montage.detectors, detector_count),
    }


def _build_position_rows(positions_mm: dict[int, Position], optode_count: int) -> list[Position]:
    """Return a row for every optode number, even one without a position, since SNIRF identifies optodes by row."""
    return [positions_mm.get(optode_number, _UNKNOWN_POSITION) for optode_number in range(1, optode_count + 1)]


def _build_signal_datasets(measurement: SnirfMeasurement) -> dict[str, object]:
    datasets: dict[str, object] = {"data1/time": measurement.times_s, "data1/dataTimeSeries": measurement.values}
    channels = measurement.montage.channels
    for wavelength_index in (0, 1):
        for channel_index, channel in enumerate(channels):
            column_index = wavelength_index * len(channels) + channel_index
            group_name = f"data1/measurementList{column_index + 1}"
            integer_fields = {
                "sourceIndex": channel.source,
                "detectorIndex": channel.detector,
                "wavelengthIndex": wavelength_index + 1,
                "dataType": PROCESSED_TYPE if measurement.is_haemoglobin else INTENSITY_TYPE,
                "dataTypeIndex": 1,
            }
            datasets |= {f"{group_name}/{name}": np.int32(number) for name, number in integer_fields.items()}
            if measurement.is_haemoglobin:
                datasets[f"{group_name}/dataTypeLabel"] = CHROMOPHORES[wavelength_index]
                datasets[f"{group_name}/dataUnit"] = "uM"
            else:
                datasets[f"{group_name}/wavelengthActual"] = measurement.wavelengths_nm[channel_index, wavelength_index]
    return datasets


def _build_stimulus_datasets(stimuli: Iterable[SnirfStimulus]) -> dict[str, object]:
    rows_by_name = defaultdict(list)
    for name, onset_s, duration_s in stimuli:
        rows_by_name[name].append([onset_s, duration_s, _STIMULUS_AMPLITUDE])
    datasets: dict[str, object] = {}
    for number, name in enumerate(sorted(rows_by_name), 1):
        datasets[f"stim{number}/name"] = name
        datasets[f"stim{number}/data"] = rows_by_name[name]
    return datasets
