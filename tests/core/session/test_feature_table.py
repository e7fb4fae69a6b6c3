import csv

import numpy as np
import pytest

from affectloop.core.config.settings import TrialSettings
from affectloop.core.errors import TableError
from affectloop.core.session.feature_table import read_feature_table
from tests.support import synthetic_cohorts

PARTICIPANTS = synthetic_cohorts.make_cohort(2, trial_count=4, channels=("S2_D1", "S10_D1"))
ROWS = synthetic_cohorts.build_feature_table_rows(PARTICIPANTS)


def read_rows(tmp_path, rows, **options):
    return read_feature_table(synthetic_cohorts.write_csv(tmp_path / "a.csv", rows, **options), TrialSettings())


def replace_cell(row_index, column_index, text):
    rows = [original_row.copy() for original_row in ROWS]
    rows[row_index][column_index] = text
    return rows


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (ROWS, {"encoding": "utf-8-sig", "quoting": csv.QUOTE_ALL}),
        ([[cell.replace(".", ",") for cell in row] for row in ROWS], {"delimiter": ";"}),
        ([[f" {cell.upper()} " for cell in ROWS[0]], *ROWS[1:]], {"delimiter": "\t", "lineterminator": "\r"}),
        ([["Study 3, export"], [], ROWS[0], [""] * 9, *ROWS[1:5], ROWS[0], *ROWS[5:], []], {}),
        ([row[::-1] for row in (ROWS[0], *ROWS[4:0:-1], *ROWS[5:])], {}),
    ],
    ids=["excel", "decimal commas", "upper case and tabs", "title and empty rows", "other order"],
)
def test_table_variants_give_same_participants(tmp_path, rows, options):
    for actual, expected in zip(read_rows(tmp_path, rows, **options), PARTICIPANTS, strict=True):
        np.testing.assert_equal(vars(actual), vars(expected))


def test_label_and_arousal_can_be_separate_columns(tmp_path):
    label_cells = [["label", "arousal"], ["Positive", "high"], ["negative", ""]]
    rows = [[*row[:2], *cells, *row[3:]] for row, cells in zip(ROWS, label_cells, strict=False)]
    (participant,) = read_rows(tmp_path, rows)
    assert participant.condition_indices.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (replace_cell(3, 4, ""), 'line 4, column "S10_D1_w1": the cell is empty'),
        (replace_cell(3, 4, "NaN"), 'line 4, column "S10_D1_w1": "NaN" is not a number'),
        (replace_cell(2, 2, "neutral"), 'line 3, column "condition": "neutral" is none of'),
        (replace_cell(2, 0, ""), 'line 3, column "subject"'),
        (replace_cell(0, 4, "S2_D1_w1"), "two columns named"),
        ([row[:-1] for row in ROWS], 'no column "S10_D1_w3"'),
        ([row[1:] for row in ROWS], 'no column "subject"'),
        ([row[:2] + row[3:] for row in ROWS], 'no column "condition"'),
        ([ROWS[0], [*ROWS[1], "7"]], "line 2: 10 cells under 9"),
        (ROWS[:1], "no trials"),
        (ROWS[1:], "no header row"),
    ],
)
def test_invalid_table_error_names_cause_and_location(tmp_path, rows, message):
    with pytest.raises(TableError, match=message):
        read_rows(tmp_path, rows)
