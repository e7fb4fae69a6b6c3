"""Reading a user's table, such as norms or features, from CSV, TSV or a workbook.

The reader accepts what spreadsheets and editors produce: title lines, multi-row headers, any of three separators, and
decimal commas. Errors name the line and the column.
"""

import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from affectloop.core.errors import TableError
from affectloop.core.io.delimited_text import (
    NUMBER_PATTERN,
    SEPARATORS,
    NumberedRow,
    detect_separator,
    iterate_lines,
    read_records,
    split_record,
)
from affectloop.core.io.table_file import check_cell_count, is_workbook, read_text, read_worksheets

_MAX_TITLE_LINES = 50
# A number with unambiguous thousands separators, such as 1,024.5 or 1.024,5 or 1'024.
_GROUPED_NUMBER_PATTERN = re.compile(
    r"[+-]?[1-9]\d{0,2}(?:(?:,\d{3})+\.\d+|(?:\.\d{3})+,\d+|(?:[\xa0\u202f'\u2019]\d{3})+(?:[.,]\d+)?)"
)
_THOUSANDS_SEPARATOR_PATTERN = re.compile(r"[\xa0\u202f'\u2019]|[.,](?=.*[.,])")
# A number such as 1,024 or 1.024, whose mark may be a decimal mark or a thousands separator.
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[.,])\d{3}")

# Given the rows up to a candidate line, returns the header that ends with that line, or None.
_HeaderFinder = Callable[[list[list[str]]], list[str] | None]


def normalize_column_name(name: str) -> str:
    """Return the key by which column names are compared: lower case, with "_" for white space and hyphens."""
    trimmed_name = unicodedata.normalize("NFC", name).strip(" \\\xa0")
    return re.sub(r"[\s-]+", "_", trimmed_name.casefold())


@dataclass(frozen=True)
class TextTable:
    """A table whose cells are text without surrounding white space.

    Attributes
    ----------
    path
        The file, for error messages.
    header
        The column names as written.
    rows
        The line number and the cells of each non-empty row. Every row has a cell for each column.
    separator
        The character between cells, or "" for a workbook.
    """

    path: Path
    header: list[str]
    rows: list[NumberedRow]
    separator: str

    @property
    def column_keys(self) -> set[str]:
        """The normalised column names."""
        return set(map(normalize_column_name, self.header))

    def find_column(self, names: Iterable[str]) -> int | None:
        """Return the index of the first of the normalised `names` that the table has, or None if it has none.

        Raises
        ------
        TableError
            If two columns have that name.
        """
        for name in names:
            columns = self._columns_by_key.get(name, [])
            if len(columns) > 1:
                raise TableError(f'{self.path} has two columns named "{name}". Remove or rename one.')
            if columns:
                return columns[0]
        return None

    def build_cell_error(self, line_number: int, column: int, problem: str) -> TableError:
        """Build an error that names the file, the line and the column, followed by `problem` on one line."""
        single_line_problem = " ".join(problem.split())
        return TableError(f'{self.path}, line {line_number}, column "{self.header[column]}": {single_line_problem}')

    def get_required_text(self, line_number: int, cells: list[str], column: int) -> str:
        """Return `cells[column]`. If it is empty, raise a `TableError` that names `line_number`."""
        if not cells[column]:
            raise self.build_cell_error(line_number, column, "the cell is empty. Fill it in, or remove the row.")
        return cells[column]

    def parse_number(self, line_number: int, cells: list[str], column: int) -> float:
        """Parse `cells[column]` as a finite number with a decimal point or a decimal comma.

        Raises
        ------
        TableError
            If the cell is not a number, or if it is like "1,024" and other cells suggest that it may mean 1024.
        """
        text = self.get_required_text(line_number, cells, column).replace("−", "-")
        if _GROUPED_NUMBER_PATTERN.fullmatch(text):
            text = _THOUSANDS_SEPARATOR_PATTERN.sub("", text)
        else:
            ambiguous_match = _AMBIGUOUS_NUMBER_PATTERN.fullmatch(text)
            if ambiguous_match and self._can_be_thousands_separator(ambiguous_match["mark"], column):
                integer_text = text.replace(ambiguous_match["mark"], "")
                advice = f"Write {text}0 or {integer_text}, whichever is meant."
                problem = f'"{text}" may be a decimal or {integer_text}. {advice}'
                raise self.build_cell_error(line_number, column, problem)
        value = float(text.replace(",", ".")) if NUMBER_PATTERN.fullmatch(text) else math.nan
        if not math.isfinite(value):
            problem = f'"{text}" is not a number. Correct it, or remove the row.'
            raise self.build_cell_error(line_number, column, problem)
        return value

    @cached_property
    def _columns_by_key(self) -> dict[str, list[int]]:
        columns: dict[str, list[int]] = {}
        for column, name in enumerate(self.header):
            columns.setdefault(normalize_column_name(name), []).append(column)
        return columns

    def _can_be_thousands_separator(self, mark: str, column: int) -> bool:
        """Return whether the other cells suggest that `mark`, a point or a comma, separates thousands in `column`."""
        if self._decimal_marks:
            return mark not in self._decimal_marks
        # A point separates thousands only in locales with a decimal comma, whose CSV files have semicolons.
        is_plausible_mark = mark == "," or self.separator == ";"
        return column in self._three_digit_columns and is_plausible_mark

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The characters, of point and comma, that are the decimal mark of an unambiguous number in any cell."""
        cells = (cell for _, row in self.rows for cell in row)
        decimal_marks = set()
        for cell in cells:
            is_number = NUMBER_PATTERN.fullmatch(cell) or _GROUPED_NUMBER_PATTERN.fullmatch(cell)
            if is_number and not _AMBIGUOUS_NUMBER_PATTERN.fullmatch(cell):
                marks = re.findall("[.,]", cell)
                if marks:
                    decimal_marks.add(marks[-1])
        return decimal_marks

    @cached_property
    def _three_digit_columns(self) -> set[int]:
        """The columns that have an integer of three digits, and so may have integers with a thousands separator."""
        return {
            column for _, row in self.rows for column, cell in enumerate(row) if len(cell) == 3 and cell.isdecimal()
        }


def read_table(
    path: Path, is_header: Callable[[set[str]], bool], header_description: str, max_header_rows: int = 1
) -> TextTable:
    """Read a text table or a workbook, skipping any title lines above the header.

    Parameters
    ----------
    path
        The file. Its suffix determines whether it is read as a workbook.
    is_header
        Returns whether a row with these normalised column names is the header.
    header_description
        Describes the expected columns, for the error message if no row is the header.
    max_header_rows
        The number of rows that the header may span. A column's name then joins its cells, as in "All Valence M".

    Raises
    ------
    TableError
        If the file is unreadable, too large or malformed, has no header, or has several worksheets with such a table.
    """

    def find_header(rows: list[list[str]]) -> list[str] | None:
        """Return the header with the fewest rows that ends with the last of `rows`, if there is one."""
        for row_count in range(1, min(max_header_rows, len(rows)) + 1):
            header = _join_header_rows(rows[-row_count:])
            if is_header(set(map(normalize_column_name, header))):
                return header
        return None

    table = (
        _read_workbook(path, find_header) if is_workbook(path) else _read_delimited(path, find_header, max_header_rows)
    )
    if table is None:
        raise TableError(f"{path} has no header row with {header_description}. Add those names above the data.")
    return table


def _read_delimited(path: Path, find_header: _HeaderFinder, max_header_rows: int) -> TextTable | None:
    """Read a CSV or TSV file, or return None if none of its first `_MAX_TITLE_LINES` lines ends a header."""
    text = read_text(path)
    line_count = text.count("\n")
    separator_count = max(map(text.count, SEPARATORS))
    check_cell_count(path, line_count + separator_count)
    lines = list(itertools.islice(iterate_lines(text), _MAX_TITLE_LINES))
    for index, line in enumerate(lines):
        separator = detect_separator(path, line)
        starts = range(max(index + 1 - max_header_rows, 0), index + 1)
        rows = [split_record(path, lines[start:], separator) for start in starts]
        header = find_header(rows)
        if header:
            check_cell_count(path, len(header) * line_count)
            return _build_table(path, header, read_records(path, text, index, separator), separator)
    return None


def _read_workbook(path: Path, find_header: _HeaderFinder) -> TextTable | None:
    """Read the one visible worksheet that has a header and data. Without data, read the first that has a header."""
    tables = {}
    for name, rows in read_worksheets(path).items():
        for index in range(min(len(rows), _MAX_TITLE_LINES)):
            header = find_header(rows[: index + 1])
            if header:
                records = enumerate(rows[index:], start=index + 1)
                tables[name] = _build_table(path, header, records, separator="")
                break
    names = [name for name, table in tables.items() if table.rows]
    if not names:
        return next(iter(tables.values()), None)
    if len(names) > 1:
        sheet_list = ", ".join(f'"{name}"' for name in names)
        raise TableError(
            f"{path} has such a table in each of the sheets {sheet_list}. Hide all but one of those sheets."
        )
    return tables[names[0]]


def _join_header_rows(rows: list[list[str]]) -> list[str]:
    """Return one name per column. A merged cell is stored in its first column, and applies to those on its right."""
    names = []
    parts = [""] * len(rows)
    for column in itertools.zip_longest(*map(_trim_cells, rows), fillvalue=""):
        first_filled = next((level for level, cell in enumerate(column) if cell), 0)
        parts = [*parts[:first_filled], *column[first_filled:]]
        names.append(" ".join(filter(None, parts)))
    return names


def _trim_cells(row: list[str]) -> list[str]:
    """Remove white space around each cell, and trailing backslashes and null characters."""
    return [cell.strip().rstrip("\\\0").strip() for cell in row]  # IAPS's lines can end in a backslash


def _build_table(path: Path, header: list[str], records: Iterator[NumberedRow], separator: str) -> TextTable:
    """Build the table from `records`, the first of which is the last row of the header."""
    _, header_row = next(records)
    header_row = _trim_cells(header_row)
    rows = []
    for line_number, row in records:
        cells = _trim_cells(row)
        if any(cells[len(header) :]):
            raise TableError(
                f"{path}, line {line_number}: {len(cells)} cells under {len(header)} column names. "
                "Put quotes around a cell that contains the separator."
            )
        if any(cells) and cells != header_row:  # a header is repeated where files were joined
            rows.append((line_number, cells + [""] * (len(header) - len(cells))))
    return TextTable(path, header, rows, separator)
