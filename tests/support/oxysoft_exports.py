"""Synthetic OxySoft exports, as text and as workbooks."""

from typing import NamedTuple

import numpy as np

from affectloop.acquisition.formats.registry import read_recording
from affectloop.acquisition.records import FIRST_TIMESTAMP, Samples
from tests.support.workbooks import write_workbook

EVENTS_BY_SAMPLE = {400: ["A1"], 650: ["B1"], 900: ["A2"]}
SINGLE_CHANNEL_LEGEND = [["VL O2Hb"], ["VL HHb"]]


class ExportContent(NamedTuple):
    times_s: np.ndarray
    values: np.ndarray
    marker_texts: list[str]


def build_export_rows(
    legend,
    values,
    events=EVENTS_BY_SAMPLE,
    headings=("Trace (Measurement)",),
    distances_mm=(30, 30),
    wavelengths_nm=(850, 760) * 10,
):
    """Return the rows of a 10 Hz export. `events` maps a sample index to its event cell and description."""
    wavelength_rows = [[1, number, wavelength_nm, "nm"] for number, wavelength_nm in enumerate(wavelengths_nm, 1)]
    full_legend = [["(Sample number)"], *legend, ["(Event)"]]
    legend_rows = [[number, *cells] for number, cells in enumerate(full_legend, 1)]
    samples = np.asarray(values).tolist()
    data_rows = [[index, *sample, *events.get(index, [""])] for index, sample in enumerate(samples)]
    return [
        ["OxySoft export of:", "P01.oxy5"],
        ["Datafile sample rate:", 50.0, "Hz"],
        [],
        ["Description:", 'a 5" cap; moved, twice'],
        ["Optode distance (mm):", *distances_mm],
        ["Light source wavelengths:"],
        ["device", "index", "wavelength"],
        *wavelength_rows,
        ["Export sample rate", 10.0, "Hz"],
        ["Legend:"],
        [],
        ["Column", *headings],
        *legend_rows,
        [],
        list(range(1, len(full_legend) + 1)),
        *data_rows,
    ]


def write_text_export(path, rows, separator="\t", decimal_mark=".", line_ending="\r\n", encoding="cp1252"):
    def format_cell(value):
        text = str(value).replace(".", decimal_mark) if isinstance(value, float) else str(value)
        return f'"{text}"' if separator in text else text

    lines = [separator.join(map(format_cell, row)) + line_ending for row in rows]
    path.write_bytes("".join(lines).encode(encoding))
    return path


def write_export(path, rows, **text_options):
    """Write a workbook or a text file, depending on the suffix of `path`."""
    if path.suffix == ".xlsx":
        return write_workbook(path, rows)
    return write_text_export(path, rows, **text_options)


def read_export_content(path):
    records = [record for record in read_recording(path).records if isinstance(record, Samples)]
    signal_records = [record for record in records if record.stream_id == 1]
    marker_records = [record for record in records if record.stream_id == 2]
    timestamps = np.concatenate([record.timestamps for record in signal_records])
    values = np.concatenate([record.values for record in signal_records])
    marker_texts = [record.values[0, 0].decode() for record in marker_records]
    return ExportContent(timestamps - FIRST_TIMESTAMP, values, marker_texts)
