"""Parse the header of an OxySoft export: sample rates, distances, wavelengths and the legend of the data columns."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from affectloop.acquisition.formats.oxysoft.row_reader import MAX_HEADER_ROWS, SheetRow, is_legend_row
from affectloop.core.cap_templates import CapTemplate, find_template
from affectloop.core.errors import RecordingError
from affectloop.core.montage import OptodePair

_DEFAULT_DEVICE = 1
_MIN_BAND_SEPARATION_NM = 25  # the LEDs of one nominal wavelength are up to 20 nm apart
_HAEMOGLOBIN_PATTERN = re.compile(r"(?<![a-z0-9])(?:(o2hb|hbo2?)|hhb|hbr)(?![a-z0-9])", re.IGNORECASE)
_WAVELENGTH_PATTERN = re.compile(r"[\[@(]?\s*(\d{3}(?:[.,]\d+)?)\s*nm[\])]?", re.IGNORECASE)
_OPTODES_PATTERN = re.compile(r"Rx\s*(\d{1,4})\s*[-\u2013\u2014]?\s*(Tx|L)\s*(\d{1,4})(?![\w,])", re.IGNORECASE)
_SPLIT_TRANSMITTER_PATTERN = re.compile(r"(Tx\s*\d{1,4})[a-d]\b", re.IGNORECASE)


class OxySoftTrace(NamedTuple):
    """A data column that holds haemoglobin or optical density.

    Attributes
    ----------
    column_index
        The column's index in a data row, from 0.
    channel
        A name that the traces of one channel share.
    pair
        The transmitter and receiver numbers, or None if the legend states none.
    component
        "hbo", "hbr", or a wavelength in nm.
    """

    column_index: int
    channel: str
    pair: OptodePair | None
    component: str


@dataclass
class OxySoftHeader:
    """The rows above the data of an OxySoft export.

    A normalised name is in lower case and has letters only.

    Attributes
    ----------
    numbers_by_name
        The numbers in each named row, by normalised name.
    wavelengths_nm
        The wavelengths by device number and light source number.
    legend_headings
        The normalised headings of the legend's cells.
    legend
        The cells that describe each data column, by column index from 0.
    template_name
        The optode template that the header names, or an empty string.
    """

    numbers_by_name: dict[str, list[float]] = field(default_factory=dict)
    wavelengths_nm: dict[tuple[int, int], float] = field(default_factory=dict)
    legend_headings: list[str] = field(default_factory=list)
    legend: dict[int, list[str]] = field(default_factory=dict)
    template_name: str = ""

    @property
    def template(self) -> CapTemplate | None:
        """The built-in template that the header names, if it is a Brite's. Other devices' have similar names."""
        return find_template(self.template_name) if self.template_name.casefold().startswith("brite") else None

    @property
    def distances_mm(self) -> list[float]:
        """The optode distances, one for each group of optodes in the template."""
        return self.find_numbers("(inter)?optodedistance")

    def find_numbers(self, pattern: str) -> list[float]:
        """Return the numbers of the first row that has any and whose normalised name matches the regex `pattern`."""
        for name, numbers in self.numbers_by_name.items():
            if numbers and re.match(pattern, name):
                return numbers
        return []

    def find_column(self, *names: str) -> int | None:
        """Return the index of the first data column whose normalised legend text is one of `names`, or None."""
        for column_index, cells in self.legend.items():
            if _normalize_name("".join(cells)) in names:
                return column_index
        return None

    def parse_traces(self) -> list[OxySoftTrace]:
        """Return the legend's haemoglobin and optical density columns, in its order."""
        traces = (self._parse_trace(column_index, cells) for column_index, cells in self.legend.items())
        return [trace for trace in traces if trace]

    def _parse_trace(self, column_index: int, cells: list[str]) -> OxySoftTrace | None:
        """Parse a legend entry, which has either separate cells for the optode numbers or one label."""
        receiver = self._parse_legend_number(cells, "rx|receiver|detector")
        light_source = self._parse_legend_number(cells, "tx|light|laser|source|trans")
        if not (receiver and light_source):
            return self._parse_trace_label(column_index, cells[0] if cells else "")
        first_device = next((device for device, _ in self.wavelengths_nm), _DEFAULT_DEVICE)
        device = self._parse_legend_number(cells, "device") or first_device
        legend_wavelength_nm = self._parse_legend_number(cells, "wavelength")
        wavelength_nm = legend_wavelength_nm or self.wavelengths_nm.get((device, light_source))
        if not wavelength_nm:
            return None
        transmitter = self._compute_transmitter_number(device, light_source)
        channel = f"device {device} Rx{receiver} - Tx{transmitter}"
        return OxySoftTrace(column_index, channel, (transmitter, receiver), f"{wavelength_nm:g}")

    def _parse_trace_label(self, column_index: int, label: str) -> OxySoftTrace | None:
        """Parse a label such as "Rx1 - Tx2 O2Hb" or "Rx1 - L3 [760nm]"."""
        component_match = _HAEMOGLOBIN_PATTERN.search(label) or _WAVELENGTH_PATTERN.search(label)
        if not component_match:
            return None
        if component_match.re is _WAVELENGTH_PATTERN:
            component = component_match[1].replace(",", ".")
        else:
            component = "hbo" if component_match[1] else "hbr"
        channel_words = label.replace(component_match[0], " ").split()
        channel = " ".join(channel_words)
        if self.template:
            channel = _SPLIT_TRANSMITTER_PATTERN.sub(r"\1", channel)
        optodes_match = _OPTODES_PATTERN.search(channel)
        if not optodes_match:
            return OxySoftTrace(column_index, channel, None, component)
        receiver_text, source_prefix, source_text = optodes_match.groups()
        # "L" numbers the light sources, of which a transmitter has two.
        transmitter = int(source_text) if source_prefix.lower() == "tx" else (int(source_text) + 1) // 2
        channel = channel.replace(optodes_match[0], f"Rx{receiver_text} - Tx{transmitter}")
        return OxySoftTrace(column_index, channel, (transmitter, int(receiver_text)), component)

    def _parse_legend_number(self, cells: list[str], heading_pattern: str) -> int | None:
        """Return the number in the first of `cells` whose heading starts with `heading_pattern`, or None."""
        matching_cells = (
            cell
            for heading, cell in zip(self.legend_headings, cells, strict=False)
            if re.match(heading_pattern, heading)
        )
        number_match = re.fullmatch(r"(?:Rx|Tx|L)?\s*(\d{1,6})\s*(?:nm)?", next(matching_cells, ""), re.IGNORECASE)
        return int(number_match[1]) if number_match else None

    def _compute_transmitter_number(self, device: int, light_source: int) -> int:
        """Return the number of the transmitter that contains `light_source`.

        A transmitter has a light source for each nominal wavelength: two in a Brite, up to three in an OxyMon.
        """
        wavelengths_nm = sorted(
            wavelength_nm
            for (source_device, _), wavelength_nm in self.wavelengths_nm.items()
            if source_device == device
        )
        band_count = 1 + sum(
            longer_nm - shorter_nm > _MIN_BAND_SEPARATION_NM
            for shorter_nm, longer_nm in itertools.pairwise(wavelengths_nm)
        )
        return (light_source - 1) // max(band_count, 2) + 1


def format_cell(cell: Any) -> str:
    """Return the text of a cell without surrounding whitespace. A workbook's number 1.0 becomes "1"."""
    return f"{cell:.10g}" if isinstance(cell, float) else str(cell).strip()


def read_header(path: Path, rows: Iterator[SheetRow]) -> OxySoftHeader:
    """Parse the header of the export at `path`.

    Consumes `rows` up to and including the row of column numbers, so that the next row is the first data row.

    Raises
    ------
    RecordingError
        If the row of column numbers is not among the first `MAX_HEADER_ROWS` rows.
    """
    header = OxySoftHeader()
    section = ""
    for row in itertools.islice(rows, MAX_HEADER_ROWS):
        cells = [format_cell(cell) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if not cells:
            continue
        numbers = [number for number in map(_parse_number, cells) if number is not None]
        row_number_match = re.fullmatch(r"\d{1,6}", cells[0], re.ASCII)
        if is_legend_row(row):
            section = "legend"
        elif section != "legend" and not row_number_match:
            name = _normalize_name(cells[0])
            header.numbers_by_name.setdefault(name, numbers)
            if name == "optodetemplate":
                header.template_name = " ".join(cells[1:]).strip()
            section = "wavelengths" if "wavelength" in _normalize_name("".join(cells)) else name
        elif section == "wavelengths" and len(numbers) >= 2:
            if len(numbers) == 2:
                numbers.insert(0, _DEFAULT_DEVICE)
            device, light_source, wavelength_nm = numbers[:3]
            header.wavelengths_nm[int(device), int(light_source)] = wavelength_nm
        elif section == "legend" and not row_number_match:
            header.legend_headings = header.legend_headings or [_normalize_name(cell) for cell in cells[1:]]
        elif section == "legend" and header.legend and cells[:2] == ["1", "2"]:
            return header
        elif section == "legend" and int(cells[0]):
            header.legend[int(cells[0]) - 1] = cells[1:]
    raise RecordingError(f"{path} lacks the row of column numbers (1, 2, ...) below its legend. Export it again.")


def _normalize_name(text: str) -> str:
    return re.sub("[^a-z]", "", text.casefold())


def _parse_number(text: str) -> float | None:
    """Parse a finite number, which may have a decimal comma and a unit. Return None for any other text."""
    number_text = re.sub(r"(?i)(hz|nm|mm)$", "", text)
    try:
        number = float(number_text.replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None
