"""Splitting CSV and TSV text into records for `text_table`, and detecting an unmatched quote that joins rows."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from affectloop.core.errors import TableError
from affectloop.core.io.table_file import MAX_TABLE_COLUMNS

SEPARATORS = ",;\t"
NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_LINE_PATTERN = re.compile(r"[^\n]*\n|[^\n]+")

NumberedRow = tuple[int, list[str]]  # the line number and the cells


def iterate_lines(text: str) -> Iterator[str]:
    """Yield the lines of `text` with their line feeds. Unlike `str.splitlines`, no other character ends a line."""
    return (match[0] for match in _LINE_PATTERN.finditer(text))


def detect_separator(path: Path, line: str) -> str:
    """Return the separator that splits `line` into the most cells."""
    return max(SEPARATORS, key=lambda separator: len(split_record(path, [line], separator)))


def split_record(path: Path, lines: list[str], separator: str) -> list[str]:
    """Return the cells of the record that starts with the first of `lines`."""
    if lines[0].count(separator) >= MAX_TABLE_COLUMNS:
        raise TableError(
            f"{path} has a row of more than the {MAX_TABLE_COLUMNS:,} columns that a table may have. Split it."
        )
    try:
        return next(csv.reader(lines, delimiter=separator, skipinitialspace=True), [])
    except csv.Error as error:
        raise TableError(f"{path} is not a table ({error}). Check that it is the right file.") from error


def read_records(path: Path, text: str, header_index: int, separator: str) -> Iterator[NumberedRow]:
    """Yield each record from the header to the end of the text, with the number of its first line.

    Parameters
    ----------
    path
        The file's path, for error messages.
    text
        Its content, with line feeds as line endings.
    header_index
        The zero-based index of the header's line.
    separator
        One of `SEPARATORS`.

    Raises
    ------
    TableError
        If a quote is never closed, or if a multi-line cell seems to consist of several rows.
    """
    lines = itertools.islice(iterate_lines(text), header_index, None)
    header_line = next(lines)
    # The last line is empty, so it is a record without cells unless an unclosed quote consumes it.
    parsed_lines, raw_lines = itertools.tee(itertools.chain([header_line], lines, ["\n"]))
    reader = csv.reader(parsed_lines, delimiter=separator, skipinitialspace=True)
    line_count = text.count("\n")
    if not text.endswith("\n"):
        line_count += 1
    is_spaced = separator == "\t" or f"{separator} " in header_line
    end_line = header_index
    try:
        for cells in reader:
            start_line = end_line + 1
            end_line = header_index + reader.line_num
            record_lines = list(itertools.islice(raw_lines, end_line - start_line + 1))
            if cells and end_line > line_count:
                raise TableError(f"{path}, line {start_line}: a quote is opened and never closed. Close or remove it.")
            if end_line > start_line and (
                _has_joined_rows(cells, separator, is_spaced) or _has_text_after_quote(record_lines, separator)
            ):
                raise TableError(
                    f"{path}, line {start_line}: a quote is opened and not closed until line {end_line}, which makes "
                    "those rows one cell. Remove the quote; or, if they are one cell, remove its line breaks."
                )
            yield start_line, cells
    except csv.Error as error:
        raise TableError(
            f"{path}, line {end_line + 1}: the row cannot be read ({error}). Check that each quote is closed."
        ) from error


def _has_text_after_quote(lines: list[str], separator: str) -> bool:
    """Return whether a closing quote is followed by more of its cell, which no CSV writer produces."""
    try:
        next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    return False


def _has_joined_rows(cells: list[str], separator: str, is_spaced: bool) -> bool:
    """Return whether a multi-line cell has the separators of rows, as opposed to the punctuation of a sentence.

    Parameters
    ----------
    cells
        A record that spans several lines.
    separator
        The file's separator.
    is_spaced
        Whether a separator that is followed by a space can delimit cells in this file.
    """
    for column, cell in enumerate(cells):
        if "\n" not in cell:
            continue
        separator_count = cell.count(separator)
        if not is_spaced:
            separator_count -= cell.count(f"{separator} ") + cell.count(f"{separator}\n")
        if separator_count >= max(column, 1) and (column > 0 or _has_row_prefix(cells, separator)):
            return True
    return False


def _has_row_prefix(cells: list[str], separator: str) -> bool:
    """Return whether the first line of the first cell has a number in every column in which the record has one."""
    first_line_cells = cells[0].partition("\n")[0].split(separator)
    pairs = itertools.zip_longest(cells[1:], first_line_cells[1:], fillvalue="")
    return all(
        NUMBER_PATTERN.fullmatch(candidate.strip()) for cell, candidate in pairs if NUMBER_PATTERN.fullmatch(cell)
    )
