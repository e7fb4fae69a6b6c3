import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat

from affectloop.core.errors import TableError
from affectloop.core.io import matlab
from affectloop.core.io.table_file import MAX_TABLE_BYTES
from affectloop.core.io.text_table import read_table
from tests.support.workbooks import write_workbook

limit_examples = settings(max_examples=150, deadline=None, database=None)
TEXTS = st.text("ab é,;\t\n\"'", max_size=6).map(lambda text: f"<{text}>")


def read_named_numbers(directory, content):
    """Write `content` as a file, and return the (name, x) of each row."""
    (directory / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    table = read_table(directory / "a.csv", {"name", "x"}.issubset, "name and x")
    name_column = table.find_column(["name"])
    number_column = table.find_column(["x"])
    return [(row[name_column], table.parse_number(line_number, row, number_column)) for line_number, row in table.rows]


@limit_examples
@given(
    rows=st.lists(st.tuples(TEXTS, st.floats(allow_nan=False, allow_infinity=False)), max_size=5),
    separator=st.sampled_from(",;\t"),
    decimal_mark=st.sampled_from(".,"),
    line_ending=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    title_rows=st.lists(st.lists(st.sampled_from(["", "Study 3", "x"]), max_size=3), max_size=3),
    header=st.sampled_from([["name", "x"], [" NAME", "X "]]),
)
def test_any_csv_dialect_gives_same_rows(
    tmp_path_factory, rows, separator, decimal_mark, line_ending, encoding, title_rows, header
):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=line_ending)
    writer.writerows([*title_rows, header])
    for name, number in rows:
        writer.writerow([name, repr(number).replace(".", decimal_mark)])
        writer.writerow(["", ""])
    content = text.getvalue().encode(encoding)
    assert read_named_numbers(tmp_path_factory.getbasetemp(), content) == rows


@limit_examples
@given(st.binary(max_size=30) | st.text('12,;.e-"\n\r\0 ', max_size=30).map(str.encode))
def test_any_content_gives_finite_numbers_or_one_line_error_that_names_file(tmp_path_factory, content):
    try:
        rows = read_named_numbers(tmp_path_factory.getbasetemp(), b"name;x\n" + content)
    except TableError as error:
        assert "a.csv" in str(error)
        assert "\n" not in str(error)
    else:
        assert np.isfinite([number for _, number in rows]).all()


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1,234.5", "1.125"], [1234.5, 1.125]),
        (["1.234,5", "1,125"], [1234.5, 1.125]),
        (["1\xa0024", "1'234.5"], [1024, 1234.5]),
        (["1,125", "5", "40"], [1.125, 5, 40]),
        (["1,125", "400", "0,125"], [1.125, 400, 0.125]),
    ],
)
def test_thousands_separators_and_decimal_marks_are_distinguished(tmp_path, cells, numbers):
    body = "".join(f"a;{cell}\n" for cell in cells)
    rows = read_named_numbers(tmp_path, f"name;x\n{body}")
    assert [number for _, number in rows] == numbers


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a;1,024\nb;12.25", r'line 2, column "x": "1,024" may be a decimal or 1024'),
        ("a;1.024\nb;12,25", "may be a decimal or 1024"),
        ("a;1,024\nb;400", "may be a decimal or 1024"),
        ('a;1\n"b;2\nc;3', "line 3: a quote is opened and never closed"),
        pytest.param("\n" * 20_000_001, "20,000,000 cells", id="too many rows"),
    ],
)
def test_ambiguous_malformed_or_oversized_content_is_rejected(tmp_path, body, message):
    with pytest.raises(TableError, match=message):
        read_named_numbers(tmp_path, "name;x\n" + body)


def test_oversized_table_is_rejected_before_reading(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(MAX_TABLE_BYTES + 1)
    with pytest.raises(TableError, match="larger than the 200 MB"):
        read_table(tmp_path / "a.csv", bool, "")


def test_matlab_file_that_is_oversized_after_decompression_is_rejected(tmp_path, monkeypatch):
    savemat(tmp_path / "a.mat", {"a": np.zeros(500_000)}, do_compression=True)
    (values,) = matlab.read_matlab(tmp_path / "a.mat", "a")
    assert len(values) == 500_000
    monkeypatch.setattr(matlab, "MAX_TABLE_BYTES", 2_000_000)
    with pytest.raises(TableError, match="more than the 2 MB"):
        matlab.read_matlab(tmp_path / "a.mat", "a")


@pytest.mark.parametrize("separator", ["\t", ",", ";", ", "])
@pytest.mark.parametrize(
    "rows",
    [
        [["image", "caption"], ["a.jpg", '"Stop sign'], ["b.jpg", "A dog"], ["c.jpg", 'A 5" nail'], ["d.jpg", "A"]],
        [["image", "x", "note"], ["a", "1", '"sneezed'], ["b", "2", 'cap 5"'], ["c", "3", "ok"]],
        [["image", "note", "x"], ["a", '"sneezed', "1"], ["b", 'cap 5"', "2"], ["c", "ok", "3"]],
        [["image", "x"], ['"a', "1"], ['b"', "2"], ["c", "3"]],
        [["image", "x", "note"], ['"a', "1", "ok"], ["b", "2", 'cap 5"'], ["c", "3", "ok"]],
    ],
)
def test_unmatched_quotes_that_join_rows_raise_error_that_names_line(tmp_path, rows, separator):
    (tmp_path / "a.csv").write_text("".join(separator.join(row) + "\n" for row in rows))
    with pytest.raises(TableError, match="line 2: a quote is opened and not closed until line"):
        read_table(tmp_path / "a.csv", {"image"}.issubset, "image")


def test_cell_with_line_breaks_and_punctuation_stays_one_cell(tmp_path):
    (tmp_path / "a.csv").write_text('image,caption\na,"A dog, wet,\nand a cat, dry"\nb,A 5" nail\n')
    rows = read_table(tmp_path / "a.csv", {"image"}.issubset, "image").rows
    assert rows == [(2, ["a", "A dog, wet,\nand a cat, dry"]), (4, ["b", 'A 5" nail'])]


@pytest.mark.parametrize(
    ("header", "separator_count", "message"),
    [("", 25_000_000, "20,000,000 cells"), ("name,x\n", 25_000_000, "20,000,000 cells"), ("", 10**6, "columns")],
)
def test_row_with_too_many_cells_is_rejected_before_splitting(tmp_path, header, separator_count, message):
    with pytest.raises(TableError, match=message):
        read_named_numbers(tmp_path, header + "," * separator_count)


def test_workbook_requires_exactly_one_visible_sheet_with_header(tmp_path):
    sheets = [
        [["Notes"]],
        [["Title"], ["name", "x"], ["a", 1.125], ["b", "?"]],
        [["name", "x"], ["c", 2]],
    ]
    table = read_table(write_workbook(tmp_path / "a.xlsx", *sheets, hidden_indices=[2]), {"x"}.issubset, "x")
    assert table.rows == [(3, ["a", "1.125"]), (4, ["b", "?"])]
    with pytest.raises(TableError, match='"Sheet1", "Sheet2"'):
        read_table(write_workbook(tmp_path / "b.xlsx", *sheets), {"x"}.issubset, "x")


@pytest.mark.parametrize("cell", ["Z1048576", "XFD1048576"])
def test_sparse_workbook_with_too_many_cells_is_rejected(tmp_path, cell):
    last_row_xml = f'<row r="1048576"><c r="{cell}"><v>1</v></c></row>'
    with pytest.raises(TableError, match="cells"):
        read_table(write_workbook(tmp_path / "a.xlsx", [["x"]], extra_xml=last_row_xml), {"x"}.issubset, "x")


def test_damaged_and_missing_workbooks_are_rejected(tmp_path):
    (tmp_path / "a.xlsx").write_text("x\n1\n")
    with pytest.raises(TableError, match="cannot be read as a workbook"):
        read_table(tmp_path / "a.xlsx", bool, "")
    with pytest.raises(TableError, match=r"Cannot read .*b\.xlsx: .* Check the path"):
        read_table(tmp_path / "b.xlsx", bool, "")


def test_header_cell_may_contain_line_break(tmp_path):
    assert read_named_numbers(tmp_path, 'name,"Own\nnote",x\na,ok,1\n') == [("a", 1)]


def test_unmatched_quote_closed_inside_later_row_raises_error(tmp_path):
    path = tmp_path / "captions.csv"
    path.write_text('image,caption\na.jpg,"Stop sign\nb.jpg, A dog\nc.jpg, A 5" nail\nd.jpg, A cat\n')
    with pytest.raises(TableError, match=r"line 2.*line 4"):
        read_table(path, {"image"}.issubset, "the column image")
