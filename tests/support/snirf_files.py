"""Synthetic SNIRF files."""

import h5py
import numpy as np

from tests.support import synthetic_signals

TIMES_S = synthetic_signals.make_timestamps()
INTENSITY = np.exp(-synthetic_signals.make_density(TIMES_S))
# The source, detector and wavelength number of each column of INTENSITY.
SOURCES = np.tile([channel.source for channel in synthetic_signals.MONTAGE.channels], 2)
DETECTORS = np.tile([channel.detector for channel in synthetic_signals.MONTAGE.channels], 2)
WAVELENGTH_NUMBERS = np.repeat([1, 2], 24)
POSITIONS_MM = {
    "source": np.array([synthetic_signals.MONTAGE.sources[number] for number in range(1, 11)]),
    "detector": np.array([synthetic_signals.MONTAGE.detectors[number] for number in range(1, 9)]),
}


def build_data_block(number=1, values=INTENSITY, times=TIMES_S, column_slice=slice(None), **fields):
    """Return the datasets of the group `data<number>` by path. `fields` replace or add measurement arrays."""
    measurement_lists = {
        "sourceIndex": SOURCES,
        "detectorIndex": DETECTORS,
        "wavelengthIndex": WAVELENGTH_NUMBERS,
        "dataType": [1] * 48,
    } | fields
    entries = {
        f"measurementLists/{name}": np.asarray(dataset)[column_slice] for name, dataset in measurement_lists.items()
    }
    entries |= {"dataTimeSeries": values[:, column_slice], "time": times}
    return {f"data{number}/{name}": dataset for name, dataset in entries.items()}


def build_haemoglobin_block(scale=1.0, **fields):
    """Return the datasets of a data block whose values are haemoglobin in µM times `scale`."""
    labels = [b"HbO"] * 24 + [b"HbR"] * 24
    values = np.hstack(synthetic_signals.make_haemoglobin(TIMES_S)) * scale
    return build_data_block(1, values, dataType=[99999] * 48, dataTypeLabel=labels, **fields)


def build_stimulus_edits(transform_rows):
    """Return the positive and the negative stimulus table, each passed through `transform_rows`."""
    edits = {}
    for number, label in enumerate(("positive", "negative"), 1):
        rows = [[onset_s, 14, 1] for onset_s, text in synthetic_signals.ONSETS if text == label]
        edits[f"stim{number}/data"] = transform_rows(np.array(rows))
    return edits


def write_edited_snirf(path, edits, root="nirs"):
    """Write the synthetic signal with measurement arrays. `edits` replace datasets, or remove them with None."""
    entries = {"metaDataTags/TimeUnit": "s", "metaDataTags/LengthUnit": "mm", "probe/wavelengths": [760, 850]}
    entries |= {f"probe/{optode}Pos3D": rows for optode, rows in POSITIONS_MM.items()}
    entries |= {
        "stim1/name": "positive",
        "stim2/name": "negative",
        **build_stimulus_edits(np.array),
        **build_data_block(),
        **edits,
    }
    with h5py.File(path, "w") as file:
        for name, value in entries.items():
            if value is not None:
                file[f"{root}/{name}"] = value
    return path


def write_annotated_snirf(directory, annotations, name="a.snirf"):
    """Write the synthetic signal with `annotations` as its only events."""
    edits = dict.fromkeys(["stim1/name", "stim1/data", "stim2/name", "stim2/data"])
    for number, (onset_s, duration_s, event_name) in enumerate(annotations, 1):
        edits[f"stim{number}/name"] = event_name
        edits[f"stim{number}/data"] = [[onset_s, duration_s, 1]]
    return synthetic_signals.write_snirf(directory / name, edits=edits)
