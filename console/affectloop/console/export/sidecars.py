"""Write the BIDS sidecar files that describe an exported data set, its runs and its optodes."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from importlib.metadata import version
from pathlib import Path

import msgspec

from affectloop.acquisition import CHROMOPHORES, SnirfMeasurement, UniformRun
from affectloop.console.export.events import COLUMN_DESCRIPTIONS, SOURCE_COLUMN_DESCRIPTIONS, EventRow
from affectloop.console.export.source_events import IMAGE_TASK, UNKNOWN_TASK
from affectloop.console.loaders.stored_sessions import StoredSession
from affectloop.core.config.settings import Settings, SignalSettings
from affectloop.core.montage import Montage
from affectloop.core.session.csv_writers import escape_formula

DESCRIPTION_FILE = "dataset_description.json"

_MISSING_POSITION = (None, None, None)
_CHANNEL_COLUMNS = (
    "name",
    "type",
    "source",
    "detector",
    "wavelength_nominal",
    "units",
    "wavelength_actual",
    "short_channel",
)
_TASK_DESCRIPTIONS = {
    IMAGE_TASK: "Viewing pictures, one a trial.",
    UNKNOWN_TASK: "The original recording does not name its task.",
}

_README_TEMPLATE = """\
{content}, exported by affectloop.

Participants are numbered at random, and the date in each SNIRF file is not the real one.

The signal is light intensity in arbitrary units, or haemoglobin where only that was recorded. An intensity of 1.53e-5
is OxySoft's placeholder for no light. Each LED's own wavelength is in _channels.tsv and in wavelengthActual.

Rows are evenly timed at the measured rate. Where no samples arrived, the last one is repeated and the events have a
BAD_hole. The auxiliary channel time_stamp has each sample's stamp as recorded, and NaN in a hole.

`affectloop replay FILE_nirs.snirf` gives the session's features again. Where code/ has settings for that session, add
them with --config.
"""


def write_dataset_sidecars(output_directory: Path, subjects: Sequence[str], tasks: Set[str], simulated: bool) -> None:
    """Write the data set's description, README, participants table and each task's events sidecar.

    Parameters
    ----------
    output_directory
        The data set's root.
    subjects
        The participants' pseudonyms, such as "sub-01".
    tasks
        The BIDS task labels that occur.
    simulated
        Whether to mark the data set as simulated.
    """
    if tasks == {IMAGE_TASK}:
        dataset_name = "fNIRS responses to pictures"
        readme = _README_TEMPLATE.format(content="fNIRS recorded while people viewed pictures")
    else:
        dataset_name = "fNIRS recordings"
        readme = _README_TEMPLATE.format(content=dataset_name)
    if simulated:
        dataset_name = f"SIMULATED: {dataset_name}"
        readme = f"SIMULATED DATA: no person was measured.\n\n{readme}"
    description = {
        "Name": dataset_name,
        "BIDSVersion": "1.10.0",
        "DatasetType": "raw",
        "GeneratedBy": [{"Name": "affectloop", "Version": version("affectloop")}],
    }
    _write_json(output_directory / DESCRIPTION_FILE, description)
    (output_directory / "README").write_text(readme, "utf-8")
    _write_table(output_directory / "participants.tsv", ["participant_id"], ([subject] for subject in subjects))
    for task in tasks:
        column_descriptions = COLUMN_DESCRIPTIONS if task == IMAGE_TASK else SOURCE_COLUMN_DESCRIPTIONS
        _write_json(output_directory / f"task-{task}_events.json", column_descriptions)


def write_run_sidecars(
    directory: Path, stem: str, task: str, run: UniformRun, rows: Sequence[EventRow], session: StoredSession
) -> None:
    """Write a run's `_nirs.json`, its `_channels.tsv` and, if it has events, its `_events.tsv`.

    Parameters
    ----------
    directory
        The session's `nirs` directory in the data set.
    stem
        The start of the file names, such as "sub-01_task-pictures".
    task
        The BIDS task label.
    run
        The run's signal.
    rows
        The run's events table.
    session
        The session that the run belongs to.
    """
    channels = run.measurement.montage.channels
    task_description = _TASK_DESCRIPTIONS.get(task, "The task of the original recording.")
    if session.info.simulated:
        task_description = f"SIMULATED. {task_description}"
    description = {
        "TaskName": task,
        "TaskDescription": task_description,
        "SamplingFrequency": 1 / run.period_s,
        "RecordingDuration": float(run.measurement.times_s[-1]),
        "NIRSChannelCount": 2 * len(channels),  # BIDS counts each wavelength or chromophore as a channel
        "NIRSSourceOptodeCount": len({channel.source for channel in channels}),
        "NIRSDetectorOptodeCount": len({channel.detector for channel in channels}),
        "ShortChannelCount": 2 * sum(channel.is_short for channel in channels),
        "Simulated": session.info.simulated,
    }
    if session.policy:
        description["ClosedLoopPolicy"] = session.policy
    _write_json(directory / f"{stem}_nirs.json", description)
    _write_table(directory / f"{stem}_channels.tsv", _CHANNEL_COLUMNS, _iter_channel_rows(run.measurement))
    if rows:
        header = ["onset", "duration", *COLUMN_DESCRIPTIONS]
        cells = ([_escape_cell(row.get(name)) for name in header] for row in rows)
        _write_table(directory / f"{stem}_events.tsv", header, cells)


def _escape_cell(cell: object) -> object:
    """Escape text that a spreadsheet would run as a formula. A signed number, such as the event code "-1", is kept."""
    return cell if re.fullmatch(r"[+-][\d.]+", str(cell)) else escape_formula(cell)


def write_optode_sidecars(directory: Path, pseudonym: str, montage: Montage) -> None:
    """Write the `_optodes.tsv` and `_coordsystem.json` of `montage` to `directory`, with `pseudonym` as their prefix.

    The positions come from a template or another file, and were not measured on this participant's head.
    """
    rows = []
    for source in sorted({channel.source for channel in montage.channels}):
        rows.append([f"S{source}", "source", *montage.sources.get(source, _MISSING_POSITION)])
    for detector in sorted({channel.detector for channel in montage.channels}):
        rows.append([f"D{detector}", "detector", *montage.detectors.get(detector, _MISSING_POSITION)])
    header = ["name", "type", "x", "y", "z"]
    if any(None in row for row in rows):  # BIDS then requires these columns, even if they are empty
        header = [*header, "template_x", "template_y", "template_z"]
        rows = [[*row, *_MISSING_POSITION] for row in rows]
    _write_table(directory / f"{pseudonym}_optodes.tsv", header, rows)
    coordinate_system = {
        "NIRSCoordinateSystem": "Other",
        "NIRSCoordinateUnits": "mm",
        "NIRSCoordinateSystemDescription": (
            "The montage's own axes, not registered to the participant's head. A built-in template is laid flat and "
            "seen from outside the head: on the forehead, x increases toward the participant's left."
        ),
    }
    _write_json(directory / f"{pseudonym}_coordsystem.json", coordinate_system)


def write_replay_settings(
    output_directory: Path, pseudonym: str, settings: Settings, montage: Montage, run: UniformRun
) -> Path | None:
    """Write the non-default settings that a replay of the export needs for the same features, to `code/`.

    The file contains no name or path from the session.

    Parameters
    ----------
    output_directory
        The data set's root.
    pseudonym
        The session's name in the data set, which the file takes.
    settings, montage
        Those of the session.
    run
        The session's first run.

    Returns
    -------
    path
        The TOML file, or None if the defaults suffice and nothing was written.
    """
    path = output_directory / "code" / f"{pseudonym}.toml"
    lines = _build_source_overrides(settings, run)
    if settings.signal != SignalSettings():
        values = msgspec.structs.asdict(settings.signal)
        lines += ["[signal]", *(f"{key} = {json.dumps(value)}" for key, value in values.items())]
    if not montage.sources:
        distance_line = _export_distances(path.with_name(f"{pseudonym}_montage.toml"), montage)
        lines += ["[montage]", distance_line]
    if not lines:
        return None
    _write_toml_lines(path, lines)
    return path


def _export_distances(path: Path, montage: Montage) -> str:
    """Return the `[montage]` line that gives the channels' distances. If they differ, write them to `path` first."""
    if len({channel.distance_mm for channel in montage.channels}) == 1:
        return f"distance_mm = {montage.channels[0].distance_mm}"
    distance_lines = [f"{channel.name} = {channel.distance_mm}" for channel in montage.channels]
    _write_toml_lines(path, [f"channels = {json.dumps(montage.channel_names)}", "[distances_mm]", *distance_lines])
    return f'file = "{path.name}"'


def _build_source_overrides(settings: Settings, run: UniformRun) -> list[str]:
    """Return the TOML lines with which a replay accepts a signal whose checks the session's settings overruled."""
    lines = []
    if settings.source.quantity and not run.measurement.is_haemoglobin:
        lines.append('quantity = "intensity"')
    if settings.source.haemoglobin_unit and run.measurement.is_haemoglobin:
        lines.append('haemoglobin_unit = "uM"')
    if settings.source.swap_wavelengths is not None:
        lines.append("swap_wavelengths = false")  # the exported columns are already exchanged
    return ["[source]", *lines] if lines else []


def _iter_channel_rows(measurement: SnirfMeasurement) -> Iterable[list[object]]:
    """Yield the cells of `_CHANNEL_COLUMNS` for each column of the signal."""
    for wavelength_index, nominal_nm in enumerate(measurement.nominal_nm):
        actual_wavelengths_nm = measurement.wavelengths_nm[:, wavelength_index]
        for channel, actual_nm in zip(measurement.montage.channels, actual_wavelengths_nm, strict=True):
            optodes = (f"S{channel.source}", f"D{channel.detector}")
            short_flag = str(channel.is_short).lower()
            if measurement.is_haemoglobin:
                chromophore = CHROMOPHORES[wavelength_index]
                name = f"{channel.name} {chromophore.lower()}"
                yield [name, f"NIRSCW{chromophore.upper()}", *optodes, None, "uM", None, short_flag]
            else:
                name = f"{channel.name} {nominal_nm:.0f}"
                yield [name, "NIRSCWAMPLITUDE", *optodes, nominal_nm, "arbitrary", actual_nm, short_flag]


def _write_toml_lines(path: Path, lines: list[str]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(lines) + "\n", "utf-8")


def _write_json(path: Path, content: Mapping[str, object]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")


def _write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a BIDS TSV file, in which None becomes "n/a"."""
    lines = []
    for row in (header, *rows):
        cells = ["n/a" if cell is None else str(cell) for cell in row]
        lines.append("\t".join(cells) + "\n")
    path.write_text("".join(lines), "utf-8", newline="\n")
