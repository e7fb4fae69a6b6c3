"""Read an OxySoft export as rows of cells, whether it was saved as text or as a workbook."""

import csv
import itertools
import re
import zipfile
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import Any

from affectloop.acquisition.formats.size_limits import MAX_UNPACKED_BYTES, check_count, check_unpacked_size
from affectloop.core.errors import RecordingError
from affectloop.core.io.table_file import is_workbook
from affectloop.core.io.text_decoding import decode_text

MAX_HEADER_ROWS = 5_000
_MAX_HEADER_BYTES = 1_000_000
_MAX_LINE_LENGTH = 5_000_000
_SEARCHED_LINE_LENGTH = 200
_LINE_PATTERN = re.compile(r"(?=[\s\S])([^\r\n]*)(\r\n?|\n|)")  # captures the content and the line ending
# The line "Legend", up to three lines of headings, and the entry of column 1. It captures the cell separator.
_LEGEND_PATTERN = re.compile(r'^\W*legend\W*\n(?:.*\n){0,3}?[ "]*1[ "]*([\t;,])', re.IGNORECASE | re.MULTILINE)

SheetRow = Sequence[Any]


def is_oxysoft_export(path: Path) -> bool:
    """Return whether the workbook or text file at `path` has the legend of an OxySoft export."""
    if not path.is_file() or path.name.startswith("~$"):  # Excel's lock file for an open workbook
        return False
    if is_workbook(path):
        return bool(_load_export_sheets(path))
    return _detect_separator(path) is not None


def read_rows(path: Path) -> Generator[SheetRow]:
    """Yield the rows of the export at `path`. The cells of a text file are strings; a workbook's keep their types.

    Raises
    ------
    RecordingError
        If the file is unreadable or too large, or does not contain exactly one export.
    """
    if is_workbook(path):
        sheets = _load_export_sheets(path)
        if len(sheets) > 1:
            names = ", ".join(f'"{sheet.name}"' for sheet in sheets)
            raise RecordingError(f"{path} holds several exports, in the sheets {names}. Save each in its own file.")
        if sheets:
            yield from sheets[0].iter_rows()
            return
    else:
        separator = _detect_separator(path)
        if separator:
            yield from _read_text_rows(path, separator)
            return
    raise RecordingError(
        f'{path} is not an OxySoft export: it has no "Legend" of its columns. Export the signal as SNIRF, or from '
        "OxySoft as Excel or as text with its header."
    )


def _read_text_rows(path: Path, separator: str) -> Generator[SheetRow]:
    """Yield the cells of each line. An unterminated last line loses its last cell if that may be truncated."""
    check_count(path, path.stat().st_size, MAX_UNPACKED_BYTES, "bytes of text")
    # Each line is parsed separately, so that an unbalanced quote in a remark cannot join it with the following lines.
    for match in _LINE_PATTERN.finditer(_read_text(path)):
        line, line_ending = match.groups()
        check_count(path, len(line), _MAX_LINE_LENGTH, "characters in a line")
        try:
            cells = next(csv.reader([line], delimiter=separator)) if '"' in line else line.split(separator)
        except csv.Error as error:
            raise RecordingError(f"{path} is damaged ({error}). Export it again.") from error
        last_cell = cells[-1]
        is_truncated = not line_ending and (not last_cell[:1].isalpha() or "NULL".startswith(last_cell))
        yield cells[:-1] if is_truncated else cells


def _read_text(path: Path, max_bytes: int = -1) -> str:
    try:
        with path.open("rb") as file:
            return decode_text(file.read(max_bytes))
    except OSError as error:
        raise RecordingError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _detect_separator(path: Path) -> str | None:
    """Return the cell separator of a text export, or None if the file has no legend."""
    lines = _read_text(path, _MAX_HEADER_BYTES).splitlines()
    line_prefixes = [line[:_SEARCHED_LINE_LENGTH] for line in lines if line.strip('\t;, "')]
    legend_match = _LEGEND_PATTERN.search("\n".join(line_prefixes))
    return legend_match[1] if legend_match else None


def is_legend_row(row: SheetRow) -> bool:
    """Return whether `row` is the heading "Legend", which precedes the description of the data columns."""
    return bool(row) and str(row[0]).strip(" :").casefold() == "legend"


def _has_legend(rows: Iterable[SheetRow]) -> bool:
    return any(map(is_legend_row, itertools.islice(rows, MAX_HEADER_ROWS)))


def _load_export_sheets(path: Path) -> list[Any]:
    """Return the workbook's sheets that have a legend."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                check_unpacked_size(path, sum(member.file_size for member in archive.infolist()))
        with CalamineWorkbook.from_path(path) as workbook:
            sheets = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in workbook.sheet_names)
            return [sheet for sheet in sheets if sheet.height and _has_legend(sheet.iter_rows())]
    except (CalamineError, zipfile.BadZipFile, OSError) as error:
        raise RecordingError(f"{path} cannot be read as a workbook: {error}. Export it again, as text.") from error
