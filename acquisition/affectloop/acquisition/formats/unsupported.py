"""Recognise formats that have no reader, and raise an error that says how to convert them."""

from pathlib import Path

from affectloop.core.errors import RecordingError

_MNE_CONVERSION_ADVICE = "Read it with MNE's {} and save it with Raw.save as FIF, or with mne-nirs as SNIRF."
_NIRX_DIAGNOSIS = (
    "a NIRx recording in its own format. Export it from Aurora as SNIRF. Or: "
    + _MNE_CONVERSION_ADVICE.format("read_raw_nirx")
)
_NO_FNIRS_DIAGNOSIS = "which holds no fNIRS signal. Give the fNIRS recording."
_DIAGNOSES_BY_SUFFIX = {
    (".oxy3", ".oxy4", ".oxy5", ".oxyproj"): "in OxySoft's own closed format. Export it from OxySoft as SNIRF.",
    (".nirs",): "in Homer2's MATLAB format. Convert it to SNIRF with Homer3's Nirs2Snirf.",
    (".wl1", ".wl2", ".nosatflags_wl1", ".nosatflags_wl2"): _NIRX_DIAGNOSIS,
    (".lumo", ".lufr"): "a Gowerlabs LUMO recording in its own format. Write it as SNIRF with lumomat.",
    (".nir", ".oxy"): "a COBI Studio recording (fNIR Devices, Biopac). Export or convert it to SNIRF.",
    (".omm",): "a Shimadzu recording in its own format. Export it as text, and convert that with labnirs2snirf.",
    (".jnirs", ".bnirs"): "JSNIRF, the JSON form of SNIRF. Save it as .snirf (HDF5) with the JSNIRFY toolbox.",
    (".edf", ".bdf"): "in the European Data Format, which has no optodes or wavelengths. Export the signal as SNIRF.",
    (".vhdr", ".vmrk", ".eeg", ".set", ".fdt"): f"an EEG file, {_NO_FNIRS_DIAGNOSIS}",
    (".mat",): "a MATLAB file. Write the signal as SNIRF with Homer3, FieldTrip or the NIRS Toolbox.",
    (".h5", ".hdf5"): "an HDF5 file. If it is SNIRF, give it the suffix .snirf.",
    (".zip", ".gz", ".xdfz", ".7z", ".tar"): "an archive. Unpack it, and give the recording in it.",
}
_EYELINK_SIGNATURES = (b"SR_RESEARCH", b"** CONVERTED FROM", b"VERSION: EYELINK")
_DIAGNOSES_BY_CONTENT = {
    _EYELINK_SIGNATURES: f"an EyeLink eye-tracking recording, {_NO_FNIRS_DIAGNOSIS}",
    (b"BOXY.EXE",): "an ISS Imagent recording. " + _MNE_CONVERSION_ADVICE.format("read_raw_boxy"),
    (b"Wave[nm]",): "a Hitachi ETG export. " + _MNE_CONVERSION_ADVICE.format("read_raw_hitachi"),
    (b"[GeneralInfo]",): _NIRX_DIAGNOSIS,
    (b"version https://git-lfs", b"/annex/objects/"): "a pointer to a file that was not downloaded. Fetch that with "
    "git lfs pull or datalad get.",
}


def reject_unsupported_content(path: Path, leading_bytes: bytes) -> None:
    """Raise RecordingError if `leading_bytes`, the start of `path`, contain an unsupported format's signature."""
    for signatures, diagnosis in _DIAGNOSES_BY_CONTENT.items():
        if any(signature in leading_bytes for signature in signatures):
            raise RecordingError(f"{path} is {diagnosis}")


def reject_unsupported_suffix(path: Path) -> None:
    """Raise RecordingError if the suffix of `path` belongs to a known unsupported format."""
    for suffixes, diagnosis in _DIAGNOSES_BY_SUFFIX.items():
        if path.suffix.lower() in suffixes:
            raise RecordingError(f"{path} is {diagnosis}")


def reject_unsupported_directory(directory: Path) -> None:
    """Raise RecordingError if `directory` is itself a recording in a device's own format, such as NIRx or LUMO."""
    if any(path.suffix.lower() == ".wl1" for path in directory.glob("*")):
        raise RecordingError(f"{directory} is {_NIRX_DIAGNOSIS}")
    reject_unsupported_suffix(directory)
