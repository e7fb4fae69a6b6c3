"""The reader for FIF files, in which MNE saves a raw recording."""

from collections.abc import Container
from pathlib import Path
from typing import Any

import mne
import numpy as np

from affectloop.acquisition.formats.bids_events import convert_to_markers, create_annotation
from affectloop.acquisition.formats.quantity_inference import ReaderAssumptions, infer_density_quantity
from affectloop.acquisition.formats.recording import Annotation, Recording, build_records
from affectloop.acquisition.formats.size_limits import check_gzip_size, check_shape
from affectloop.acquisition.records import Column
from affectloop.core.array_types import Float64Array
from affectloop.core.errors import RecordingError
from affectloop.core.montage import MontageLayout

_FNIRS_CHANNEL_TYPES = ("fnirs_cw_amplitude", "fnirs_od", "hbo", "hbr")
_MM_PER_M = 1000
# The optode positions within a channel's `loc` array, in metres.
_SOURCE_POSITION_SLICE = slice(3, 6)
_DETECTOR_POSITION_SLICE = slice(6, 9)


def read_fif(path: Path, label_keys: Container[str], assumptions: ReaderAssumptions) -> Recording:
    """Read the fNIRS channels, optode positions and annotations of a raw FIF file.

    `formats.registry` documents the parameters, which all readers share.

    Raises
    ------
    RecordingError
        If the file is damaged or too large, has no fNIRS channel, or has one that is not named like "S1_D1 760".
    """
    raw = _load_raw(path)
    channel_types = raw.get_channel_types()
    fnirs_indices = [index for index, channel_type in enumerate(channel_types) if channel_type in _FNIRS_CHANNEL_TYPES]
    if not fnirs_indices:
        channel_types_text = ", ".join(sorted(set(channel_types)))
        raise RecordingError(
            f"{path} holds {channel_types_text} and no fNIRS signal as continuous-wave intensity, optical "
            "density or haemoglobin. Give a recording with one of those."
        )
    values = np.ascontiguousarray(raw.get_data(fnirs_indices).T)
    channels = [raw.info["chs"][index] for index in fnirs_indices]
    channel_names = [channel["ch_name"] for channel in channels]
    fnirs_types = [channel_types[index] for index in fnirs_indices]
    columns = _build_columns(channel_names, fnirs_types, values, assumptions)
    layout = _build_layout(path, channels)
    annotations = _read_annotations(raw)
    markers = convert_to_markers(annotations, label_keys)
    records = build_records(path, columns, raw.times, values, markers)
    return Recording(records, layout, annotations=annotations)


def _load_raw(path: Path) -> mne.io.Raw:
    """Check the file's size, and then load its data."""
    try:
        if path.suffix.lower() == ".gz":
            check_gzip_size(path)
        raw = mne.io.read_raw_fif(path, verbose="error")
        check_shape(path, int(raw.n_times), len(raw.ch_names))
        raw.load_data(verbose="error")
    except RecordingError:
        raise
    except Exception as error:  # MNE's parser raises many exception types for a damaged file
        raise RecordingError(f"{path} is not a raw FIF recording: {error}. Save it again with Raw.save.") from error
    return raw


def _build_columns(
    channel_names: list[str], channel_types: list[str], values: Float64Array, assumptions: ReaderAssumptions
) -> list[Column]:
    """Describe the columns of `values`, shape (sample, column). MNE stores haemoglobin in mol/L."""
    is_density = np.array(channel_types) == "fnirs_od"
    quantity_by_type: dict[str, str] = {}
    if is_density.any():
        density = values[:, is_density]
        quantity_by_type["fnirs_od"] = infer_density_quantity(density, is_artinis=False, assumptions=assumptions)
    columns = []
    for channel_name, channel_type in zip(channel_names, channel_types, strict=True):
        quantity = quantity_by_type.get(channel_type, channel_type)
        unit = "M" if channel_type.startswith("hb") else ""
        columns.append(Column(channel_name, quantity, unit))
    return columns


def _build_layout(path: Path, channels: list[dict[str, Any]]) -> MontageLayout:
    """Build the layout from entries of MNE's `info["chs"]`."""
    layout = MontageLayout(path.name, [], {}, {})
    for channel in channels:
        channel_name = channel["ch_name"]
        optode_names = channel_name.split()[0].split("_")
        try:
            source, detector = (int(optode_name[1:]) for optode_name in optode_names)
        except ValueError as error:
            raise RecordingError(f'{path} has a channel "{channel_name}". Name it like "S1_D1 760".') from error
        location_mm = (channel["loc"] * _MM_PER_M).tolist()
        layout.pairs.append((source, detector))
        layout.sources[source] = tuple(location_mm[_SOURCE_POSITION_SLICE])
        layout.detectors[detector] = tuple(location_mm[_DETECTOR_POSITION_SLICE])
    return layout


def _read_annotations(raw: mne.io.Raw) -> list[Annotation]:
    """Return the annotations with onsets counted from the first sample."""
    annotations = []
    for mne_annotation in raw.annotations:
        onset_s = float(mne_annotation["onset"] - raw.first_time)
        duration_s = float(mne_annotation["duration"])
        annotations.append(create_annotation(onset_s, duration_s, str(mne_annotation["description"])))
    return annotations
