"""Reading and writing model files, which hold a prior or a session's initial model.

A model file is a NumPy `.npz` archive without pickle. It has these arrays, of which the last two rows are optional:

- `header`: a `ModelHeader` as JSON bytes.
- `counts`, shape (participant, condition); `means`, shape (participant, condition, feature); `covariances`, one
  flattened upper triangle per participant.
- `recording_counts`, `recording_means` and `recording_covariances`: the same for each recording.
- `recording_owners` and `recording_sizes`: each recording's participant index and trial count; `fingerprints`, shape
  (trial, `FINGERPRINT_SIZE`), for the trials of all recordings in order.
"""

import io
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from affectloop.core.config.settings import SignalSettings
from affectloop.core.errors import ModelError
from affectloop.core.features import WINDOW_COUNT
from affectloop.core.session.feature_table import CONDITION_COUNT
from affectloop.decoder.priors.group_prior import AdaptiveHyperparameters
from affectloop.decoder.priors.montage_geometry import OptodePositions, describe_geometry_difference
from affectloop.decoder.priors.participant_statistics import ParticipantStatistics, RecordingStatistics
from affectloop.decoder.priors.trial_fingerprints import FINGERPRINT_SIZE

MODEL_FORMAT_VERSION = 2
# A format identifier, not prose: every model file stores this text and `describe_incompatibility` compares it for
# equality, so any edit makes all existing priors incompatible, the shipped one included. Change it only if the
# features change.
FEATURE_FORMAT_ID = "mean HbO in 3 windows of 4 s less a 5 s baseline, after TDDR and 0.01-0.1 Hz"
# Stored as the keys "signal.NAME" of `ModelHeader.preprocessing`. A key that only one header has is not compared.
_FEATURE_AFFECTING_SETTINGS = ("pathlength_factor", "short_channel_regression", "min_sci", "min_pulse")
_ZIP_SYSTEM_UNIX = 3  # `np.savez` records the current system, which would give a model another hash on Windows
_MAX_UNPACKED_BYTES = 1 << 30
_MAX_LISTED_CHANNELS = 4
_RECORDING_PREFIX = "recording_"
_MALFORMED_FILE_ERRORS = (
    zipfile.BadZipFile,
    KeyError,
    IndexError,
    ValueError,
    TypeError,
    EOFError,
    msgspec.MsgspecError,
)


class ModelHeader(msgspec.Struct, frozen=True, kw_only=True):
    """The metadata of a model file, which determines the signals that the model is compatible with.

    Attributes
    ----------
    channels
        The names of the long channels, in the order of the features.
    preprocessing
        The feature format identifier and the signal settings that affect the features.
    participants
        The participant ids, in the order of the arrays. `ModelFile.to_bytes` sets them.
    source
        A description of the data, for the session's notes.
    simulated
        Whether any of the data is simulated.
    tuning
        The adaptive model's hyperparameters.
    positions_mm
        The optode positions. Unset if unknown, so that a header of format version 1 is encoded to the same bytes.
    """

    format_version: int = MODEL_FORMAT_VERSION
    channels: tuple[str, ...]
    preprocessing: dict[str, str | float | bool]
    participants: tuple[str, ...] = ()
    source: str = ""
    simulated: bool = False
    tuning: AdaptiveHyperparameters = AdaptiveHyperparameters()
    positions_mm: OptodePositions | msgspec.UnsetType = msgspec.UNSET

    def describe_incompatibility(self, other: ModelHeader) -> str | None:
        """Return why a model with this header cannot decode a signal with the header `other`, or None if it can.

        The result is a clause for a message. It names the first difference in channels, geometry or preprocessing.
        """
        if self.channels != other.channels:
            return f"the montage differs: {_describe_channel_difference(self.channels, other.channels)}"
        geometry_difference = describe_geometry_difference(
            self.channels, self.positions_mm or {}, other.positions_mm or {}
        )
        if geometry_difference:
            return f"the geometry differs: {geometry_difference}"
        for key, value in self.preprocessing.items():
            if other.preprocessing.get(key, value) != value:
                return f"the preprocessing differs: it has {key} = {value}, not {other.preprocessing[key]}"
        return None


def _describe_channel_difference(model_channels: Sequence[str], signal_channels: Sequence[str]) -> str:
    missing = _format_channels([name for name in signal_channels if name not in model_channels])
    surplus = _format_channels([name for name in model_channels if name not in signal_channels])
    if len(model_channels) == len(signal_channels):
        count_description = "it has other long channels"
    else:
        count_description = f"it has {len(model_channels)} long channels, not {len(signal_channels)}"
    return f"{count_description} (missing: {missing}; surplus: {surplus})"


def _format_channels(names: Sequence[str]) -> str:
    listed_names = ", ".join(names[:_MAX_LISTED_CHANNELS]) or "none"
    if len(names) <= _MAX_LISTED_CHANNELS:
        return listed_names
    return f"{listed_names} and {len(names) - _MAX_LISTED_CHANNELS} more"


def build_model_header(
    channels: Sequence[str], signal: SignalSettings | None, positions_mm: OptodePositions | None = None
) -> ModelHeader:
    """Build the header that describes a signal's features.

    Parameters
    ----------
    channels
        The names of the long channels.
    signal
        The preprocessing settings. None for a feature table, which does not record them.
    positions_mm
        The optode positions, if they are known.
    """
    preprocessing: dict[str, str | float | bool] = {"features": FEATURE_FORMAT_ID}
    if signal:
        for key in _FEATURE_AFFECTING_SETTINGS:
            preprocessing[f"signal.{key}"] = getattr(signal, key)
    return ModelHeader(
        channels=tuple(channels), preprocessing=preprocessing, positions_mm=positions_mm or msgspec.UNSET
    )


@dataclass(frozen=True)
class ModelFile:
    """The content of a model file: a header and the statistics of each participant.

    Attributes
    ----------
    notes
        Which priors or recordings were excluded from a pooled model. They are not stored.
    """

    header: ModelHeader
    participants: Sequence[ParticipantStatistics]
    notes: Sequence[str] = ()

    def to_bytes(self) -> bytes:
        """Serialise the model. The bytes are the same at any time and on any platform, so their hash identifies it."""
        participant_ids = tuple(participant.id for participant in self.participants)
        header = msgspec.structs.replace(self.header, participants=participant_ids)
        feature_count = WINDOW_COUNT * len(header.channels)
        arrays = {
            "header": np.frombuffer(msgspec.json.encode(header), np.uint8),
            **_pack_statistics(self.participants, feature_count),
            **_pack_recordings(self.participants, feature_count),
        }
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, array in arrays.items():
                entry = zipfile.ZipInfo(f"{name}.npy")
                entry.create_system = _ZIP_SYSTEM_UNIX
                with archive.open(entry, "w", force_zip64=True) as file:
                    np.save(file, array, allow_pickle=False)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes, origin: Path | str) -> Self:
        """Parse the `content` of a model file. `origin` names it in error messages.

        Raises
        ------
        ModelError
            If the content is malformed, too large or of a newer format version.
        """
        try:
            _check_unpacked_size(content)
            with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
                header = _unpack_header(arrays, origin)
                participants = _unpack_participants(arrays, header)
        except _MALFORMED_FILE_ERRORS as error:
            raise ModelError(
                f"{origin} is not a model file ({error}). Create one with `affectloop calibrate`."
            ) from error
        return cls(header, participants)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the model file at `path`. Raise a `ModelError` if it is unreadable or invalid."""
        try:
            return cls.from_bytes(path.read_bytes(), path)
        except OSError as error:
            raise ModelError(f"Cannot read the model {path}: {error.strerror}. Check decoder.priors.") from error


def _check_unpacked_size(content: bytes) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        unpacked_size = sum(entry.file_size for entry in archive.infolist())
    if unpacked_size > _MAX_UNPACKED_BYTES:
        raise ValueError("it unpacks to over 1 GB")


def _unpack_header(arrays: Mapping[str, Any], origin: Path | str) -> ModelHeader:
    """Decode the header. The version is checked first, because a newer header may have other fields."""
    fields = msgspec.json.decode(arrays["header"].tobytes(), type=dict)
    format_version = fields["format_version"]
    if format_version > MODEL_FORMAT_VERSION:
        raise ModelError(
            f"{origin} has format version {format_version}, newer than the supported version "
            f"{MODEL_FORMAT_VERSION}. Upgrade affectloop."
        )
    return msgspec.convert(fields, ModelHeader)


def _unpack_participants(arrays: Mapping[str, Any], header: ModelHeader) -> list[ParticipantStatistics]:
    """Return the participants' statistics, with their recordings if the file lists them."""
    feature_count = WINDOW_COUNT * len(header.channels)
    participants = _unpack_statistics(arrays, header.participants, feature_count)
    if not all(participant.counts.sum() > 0 for participant in participants):
        raise ValueError("a participant has no trials")
    if "recording_owners" in arrays:
        return _unpack_recordings(arrays, participants, feature_count)
    return participants


def _pack_statistics(
    statistics_list: Sequence[ParticipantStatistics], feature_count: int, prefix: str = ""
) -> dict[str, Any]:
    """Return the arrays "counts", "means" and "covariances", with `prefix` before each name."""
    entry_count = len(statistics_list)
    upper_indices = np.triu_indices(feature_count)
    triangle_size = feature_count * (feature_count + 1) // 2
    counts = np.array([statistics.counts for statistics in statistics_list], np.int64)
    means = np.array([statistics.means for statistics in statistics_list], np.float32)
    covariances = np.array([statistics.covariance[upper_indices] for statistics in statistics_list], np.float32)
    # The explicit shapes are needed for an empty list.
    return {
        f"{prefix}counts": counts.reshape(entry_count, CONDITION_COUNT),
        f"{prefix}means": means.reshape(entry_count, CONDITION_COUNT, feature_count),
        f"{prefix}covariances": covariances.reshape(entry_count, triangle_size),
    }


def _unpack_statistics(
    arrays: Mapping[str, Any], participant_ids: Sequence[str], feature_count: int, prefix: str = ""
) -> list[ParticipantStatistics]:
    """Invert `_pack_statistics`. Raise a `ValueError` if the arrays have a wrong shape or a non-finite value."""
    upper_indices = np.triu_indices(feature_count)
    entries = zip(
        participant_ids,
        arrays[f"{prefix}counts"],
        arrays[f"{prefix}means"],
        arrays[f"{prefix}covariances"],
        strict=True,
    )
    statistics_list = []
    for participant_id, counts, means, upper_triangle in entries:
        if not (np.isfinite(means).all() and np.isfinite(upper_triangle).all()):
            raise ValueError(f"the values of {participant_id} are not numbers")
        covariance = np.zeros((feature_count, feature_count))
        covariance[upper_indices] = upper_triangle
        covariance.T[upper_indices] = upper_triangle
        condition_means = means.reshape(CONDITION_COUNT, feature_count).astype(np.float64)
        statistics_list.append(
            ParticipantStatistics(participant_id, counts.reshape(CONDITION_COUNT), condition_means, covariance)
        )
    return statistics_list


def _pack_recordings(participants: Sequence[ParticipantStatistics], feature_count: int) -> dict[str, Any]:
    """Return the arrays that describe the participants' recordings, or none if no recording is listed."""
    recordings = [recording for participant in participants for recording in participant.recordings]
    if not recordings:
        return {}
    statistics_list = [recording.statistics for recording in recordings]
    recording_counts = [len(participant.recordings) for participant in participants]
    return {
        **_pack_statistics(statistics_list, feature_count, _RECORDING_PREFIX),
        "recording_owners": np.repeat(np.arange(len(participants)), recording_counts),
        "recording_sizes": np.array([len(recording.fingerprints) for recording in recordings]),
        "fingerprints": np.vstack([recording.fingerprints for recording in recordings]).astype(np.float32),
    }


def _unpack_recordings(
    arrays: Mapping[str, Any], participants: Sequence[ParticipantStatistics], feature_count: int
) -> list[ParticipantStatistics]:
    """Return copies of `participants` with the recordings that `_pack_recordings` stored."""
    owner_indices = arrays["recording_owners"].tolist()
    owner_ids = [participants[owner_index].id for owner_index in owner_indices]
    statistics_list = _unpack_statistics(arrays, owner_ids, feature_count, _RECORDING_PREFIX)
    trial_counts = arrays["recording_sizes"]
    all_fingerprints = arrays["fingerprints"].astype(np.float64).reshape(trial_counts.sum(), FINGERPRINT_SIZE)
    recording_fingerprints = np.split(all_fingerprints, trial_counts.cumsum()[:-1])
    recordings_by_owner: list[list[RecordingStatistics]] = [[] for _ in participants]
    for owner_index, statistics, fingerprints in zip(
        owner_indices, statistics_list, recording_fingerprints, strict=True
    ):
        recordings_by_owner[owner_index].append(RecordingStatistics(statistics, fingerprints))
    return [
        replace(participant, recordings=tuple(recordings))
        for participant, recordings in zip(participants, recordings_by_owner, strict=True)
    ]
