"""Writing minimal .xlsx files."""

import zipfile
from xml.sax.saxutils import escape

TABLE_FORMATS = ("utf-8", "cp1252", "utf-16", "xlsx")

_RELATIONSHIPS_NAMESPACE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def format_cell(value):
    if isinstance(value, str):
        return f'<c t="inlineStr"><is><t>{escape(value)}</t></is></c>' if value else "<c/>"
    return f"<c><v>{value}</v></c>"


def format_relationships(kind, targets):
    items = (
        f'<Relationship Id="r{index}" Type="{_RELATIONSHIPS_NAMESPACE}/{kind}" Target="{target}"/>'
        for index, target in enumerate(targets)
    )
    return f"<Relationships>{''.join(items)}</Relationships>"


def write_workbook(path, *sheets, hidden_indices=(), extra_xml=""):
    """Write each of `sheets`, a list of rows, as a worksheet named Sheet0, Sheet1 and so on."""
    targets = [f"worksheets/{index}.xml" for index in range(len(sheets))]
    states = ["hidden" if index in hidden_indices else "visible" for index in range(len(sheets))]
    entries = "".join(
        f'<sheet name="Sheet{index}" sheetId="{index + 1}" state="{state}" r:id="r{index}"/>'
        for index, state in enumerate(states)
    )
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("_rels/.rels", format_relationships("officeDocument", ["xl/workbook.xml"]))
        archive.writestr("xl/_rels/workbook.xml.rels", format_relationships("worksheet", targets))
        archive.writestr(
            "xl/workbook.xml", f'<workbook xmlns:r="{_RELATIONSHIPS_NAMESPACE}"><sheets>{entries}</sheets></workbook>'
        )
        for target, rows in zip(targets, sheets, strict=True):
            rows_xml = "".join(f"<row>{''.join(map(format_cell, row))}</row>" for row in rows)
            archive.writestr(f"xl/{target}", f"<worksheet><sheetData>{rows_xml}{extra_xml}</sheetData></worksheet>")
    return path


def save_table(directory, rows, file_format):
    """Save `rows` as Excel does in one of `TABLE_FORMATS`, and return the path."""
    if file_format == "xlsx":
        return write_workbook(directory / "table.xlsx", rows)
    if file_format == "utf-16":
        path = directory / "table.txt"
        separator = "\t"
    else:
        path = directory / "table.csv"
        separator = ";"
    lines = [separator.join(map(str, row)) + "\r\n" for row in rows]
    path.write_bytes("".join(lines).encode(file_format))
    return path
