"""Loading the text or the worksheets of a table file, within the size limits."""

import zipfile
from pathlib import Path

from affectloop.core.errors import TableError
from affectloop.core.io.text_decoding import decode_text

MAX_TABLE_BYTES = 200_000_000
MAX_TABLE_CELLS = 20_000_000
MAX_TABLE_COLUMNS = 100_000
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def is_workbook(path: Path) -> bool:
    """Return whether `path` has the suffix of an Excel or OpenDocument workbook."""
    return path.suffix.lower() in _WORKBOOK_SUFFIXES


def check_cell_count(path: Path, cell_count: int) -> None:
    """Raise a `TableError` that names `path` if `cell_count` exceeds `MAX_TABLE_CELLS`."""
    if cell_count > MAX_TABLE_CELLS:
        raise TableError(f"{path} has more than the {MAX_TABLE_CELLS:,} cells that a table may have. Split it.")


def read_text(path: Path, max_bytes: int = MAX_TABLE_BYTES) -> str:
    """Return the decoded content of the file at `path`, with every line ending converted to a line feed.

    Raises
    ------
    TableError
        If the file is unreadable or larger than `max_bytes`.
    """
    try:
        size = path.stat().st_size
        _check_size(path, size, max_bytes)
        with path.open("rb") as file:
            content = file.read(size + 1)  # not `max_bytes`, for which Windows would commit that much memory
            if len(content) > size:
                content += file.read(max_bytes - size)
    except OSError as error:
        raise TableError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    _check_size(path, len(content), max_bytes)  # a pipe or a device reports no size
    return decode_text(content).replace("\r\n", "\n").replace("\r", "\n")


def read_worksheets(path: Path, max_bytes: int = MAX_TABLE_BYTES) -> dict[str, list[list[str]]]:
    """Return the cells of each visible worksheet as rows of text, starting at cell A1, by worksheet name.

    Raises
    ------
    TableError
        If the workbook is unreadable, has too many cells, or is larger than `max_bytes` before or after decompression.
    """
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    worksheets = {}
    cell_count = 0
    try:
        _check_size(path, path.stat().st_size, max_bytes)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                _check_size(path, sum(member.file_size for member in archive.infolist()), max_bytes)
        with CalamineWorkbook.from_path(path) as workbook:
            names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            for name in names:
                sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
                last_row, last_column = sheet.end or (0, 0)
                cell_count += (last_row + 1) * (last_column + 1)
                check_cell_count(path, cell_count)
                worksheets[name] = [list(map(_format_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
    except FileNotFoundError as error:
        raise TableError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (CalamineError, zipfile.BadZipFile, OSError) as error:
        raise TableError(f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx or CSV.") from error
    return worksheets


def _format_cell(value: object) -> str:
    """Return a cell as text. A workbook stores the image number 1050 as the float 1050.0."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _check_size(path: Path, byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise TableError(
            f"{path} is larger than the {max_bytes // 10**6} MB that it may have. "
            "Check that it is the right file, or split it."
        )
