"""The registry of recording formats, and `read_recording`, which selects and calls the reader for a file.

A new format needs a module with its reader and one entry in `FORMATS`. A reader has this signature::

    def read_example(path: Path, label_keys: Set[str], assumptions: ReaderAssumptions) -> Recording

`label_keys` holds the normalised names of the events that start trials. `assumptions` holds the `[source]` settings
and collects the reader's notes. The file is readable, not empty and within `size_limits.MAX_BYTES`. The reader must:

1. Call `size_limits.check_shape` before it loads the values.
2. Describe each signal column as a `records.Column`, with a label like "S1_D1 760" or "S1_D1 hbo", the quantity as
   its type, and a unit for haemoglobin. `quantity_inference` infers what the file does not state.
3. Read the events as `recording.Annotation`, and convert them with `bids_events.convert_to_markers`.
4. Pass the columns, the times in seconds, the values and the markers to `recording.build_records`.
5. Return a `recording.Recording` with those records, the annotations, and the optode layout if the file has one.
6. Raise `RecordingError`, with the path and a remedy, for any content that it cannot read.

`fif.py` is the shortest example.
"""

import pkgutil
from collections.abc import Callable, Set
from dataclasses import dataclass
from pathlib import Path

from affectloop.acquisition.channels.column_mapping import describe_assumptions, map_complete_pairs
from affectloop.acquisition.channels.plausibility import check_signal
from affectloop.acquisition.formats.quantity_inference import ReaderAssumptions
from affectloop.acquisition.formats.recording import Recording
from affectloop.acquisition.formats.size_limits import MAX_BYTES, check_count
from affectloop.acquisition.formats.unsupported import reject_unsupported_content, reject_unsupported_suffix
from affectloop.acquisition.formats.xdf.framing import MAGIC
from affectloop.core.config.settings import SourceSettings, TrialSettings
from affectloop.core.errors import RecordingError

RecordingReader = Callable[[Path, Set[str], ReaderAssumptions], Recording]


@dataclass(frozen=True)
class RecordingFormat:
    """An entry of the registry. Functions are given by name, so that their libraries are imported only when used.

    Attributes
    ----------
    suffixes
        The endings of the format's file names, in lower case.
    reader
        The `RecordingReader`, as "module:function". The module docstring describes what it must do.
    signature
        The first bytes of the format's files. A file that starts with them is never diagnosed as an unsupported
        format, whose name it may quote in a header.
    detector
        Required if other kinds of file have the same suffixes: a function, as "module:function", that takes a path and
        returns whether the file has this format.
    """

    suffixes: tuple[str, ...]
    reader: str
    signature: bytes | None = None
    detector: str | None = None

    def has_matching_content(self, path: Path) -> bool:
        """Return the detector's result for `path`, or True if the suffix alone identifies the format."""
        if self.detector is None:
            return True
        detect_format: Callable[[Path], bool] = pkgutil.resolve_name(self.detector)
        return detect_format(path)


FORMATS = {
    "SNIRF": RecordingFormat(
        (".snirf",), "affectloop.acquisition.formats.snirf.reader:read_snirf", signature=b"\x89HDF"
    ),
    "XDF": RecordingFormat((".xdf",), "affectloop.acquisition.formats.xdf.reader:read_xdf", signature=MAGIC),
    "FIF": RecordingFormat((".fif", ".fif.gz"), "affectloop.acquisition.formats.fif:read_fif"),
    "OxySoft export": RecordingFormat(
        (".txt", ".csv", ".tsv", ".xlsx", ".xlsm", ".xls"),
        "affectloop.acquisition.formats.oxysoft.reader:read_oxysoft",
        detector="affectloop.acquisition.formats.oxysoft.row_reader:is_oxysoft_export",
    ),
}

_LEADING_BYTE_COUNT = 2048
_SUFFIXES_KEPT_IN_IDS = (".csv", ".tsv")  # stored priors have such ids, by which a replay excludes its participant


def find_formats_by_suffix(path: Path) -> list[RecordingFormat]:
    """Return the registered formats that have the suffix of `path`, in any letter case."""
    file_name = path.name.lower()
    return [recording_format for recording_format in FORMATS.values() if file_name.endswith(recording_format.suffixes)]


def has_recording_suffix(path: Path) -> bool:
    """Return whether the suffix of `path` identifies it as a recording, whatever its content."""
    return any(recording_format.detector is None for recording_format in find_formats_by_suffix(path))


def is_recording(path: Path) -> bool:
    """Return whether `path` has a registered format. The file is opened only if its suffix is ambiguous."""
    return any(recording_format.has_matching_content(path) for recording_format in find_formats_by_suffix(path))


def list_recordings(directory: Path) -> list[Path]:
    """Return the recordings directly in `directory`, sorted by name.

    Files with an ambiguous suffix count only if there is no other recording, since a text export beside a SNIRF file
    usually duplicates it.
    """
    paths = sorted(directory.iterdir())
    recording_paths = [path for path in paths if has_recording_suffix(path)]
    return recording_paths or [path for path in paths if is_recording(path)]


def derive_participant_id(path: Path) -> str:
    """Return the id for a recording or session that states no participant: its name without a format's suffix."""
    name = path.resolve().name
    for recording_format in FORMATS.values():
        for suffix in recording_format.suffixes:
            if name.lower().endswith(suffix) and suffix not in _SUFFIXES_KEPT_IN_IDS:
                return name[: -len(suffix)]
    return name


def read_recording(
    path: Path,
    source_settings: SourceSettings | None = None,
    trial_settings: TrialSettings | None = None,
    *,
    strict: bool = True,
) -> Recording:
    """Read a recording in any registered format, and check that its signal is plausible.

    Parameters
    ----------
    path
        The recording file.
    source_settings
        The `[source]` settings, which override what the reader infers. None selects the defaults.
    trial_settings
        The `[trials]` settings, which name the events that start trials. None selects the defaults.
    strict
        Whether it is an error if the signal contradicts its labels, or if a unit or an onset origin is ambiguous.
        Otherwise that is a note, as it always is for a session's own XDF.

    Returns
    -------
    recording
        The file's content, with a note for each assumption.

    Raises
    ------
    RecordingError
        If the file is unreadable, damaged, too large or in an unsupported format, or fails the `strict` checks.
    """
    source_settings = source_settings or SourceSettings()
    trial_settings = trial_settings or TrialSettings()
    label_keys = trial_settings.label_keys
    assumptions = ReaderAssumptions(path, source_settings)
    recording = _read_by_format(path, label_keys, assumptions)
    signal_stream = recording.signal_stream
    findings = check_signal(signal_stream, recording.records, signal_stream.rate_hz, source_settings)
    errors = [finding.message for finding in findings if finding.is_error] + assumptions.ambiguities
    if errors and strict and not recording.is_session_xdf:
        raise RecordingError(errors[0])
    recording.notes += assumptions.notes
    pair_mapping = map_complete_pairs(signal_stream, source_settings)
    if pair_mapping:
        _, column_map = pair_mapping
        recording.notes += describe_assumptions(signal_stream, column_map, source_settings)
    recording.notes += [finding.message for finding in findings] + assumptions.ambiguities
    return recording


def _read_by_format(path: Path, label_keys: Set[str], assumptions: ReaderAssumptions) -> Recording:
    """Import the reader of the file's format and call it."""
    leading_bytes = _read_leading_bytes(path)
    signatures = [recording_format.signature for recording_format in FORMATS.values() if recording_format.signature]
    if not leading_bytes.startswith(tuple(signatures)):
        reject_unsupported_content(path, leading_bytes)
    recording_format = _select_format(path)
    read_file: RecordingReader = pkgutil.resolve_name(recording_format.reader)
    return read_file(path, label_keys, assumptions)


def _read_leading_bytes(path: Path) -> bytes:
    """Return the start of the file. Raise RecordingError if the file is unreadable, empty or too large."""
    try:
        with path.open("rb") as file:
            leading_bytes = file.read(_LEADING_BYTE_COUNT)
        check_count(path, path.stat().st_size, MAX_BYTES, "bytes")
    except OSError as error:
        raise RecordingError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if not leading_bytes:
        raise RecordingError(f"{path} is empty. Copy or export it again.")
    return leading_bytes


def _select_format(path: Path) -> RecordingFormat:
    """Return the format of `path`. Raise RecordingError if no format has its suffix."""
    candidates = find_formats_by_suffix(path)
    if not candidates:
        reject_unsupported_suffix(path)
        descriptions = [f"{name} ({', '.join(entry.suffixes)})" for name, entry in FORMATS.items()]
        raise RecordingError(
            f"{path} has an unknown format. Expected a session directory or one of: {', '.join(descriptions)}. "
            "Export the signal as SNIRF."
        )
    for candidate in candidates[:-1]:
        if candidate.has_matching_content(path):
            return candidate
    return candidates[-1]  # its reader reports a mismatch, so its detector need not parse the file first
