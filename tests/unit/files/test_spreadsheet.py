import csv
import io

import pytest

from dunnage.files.spreadsheet import write_csv


def rows(objects, delimiter=","):
    return list(
        csv.reader(io.StringIO(write_csv(objects).decode("utf-8-sig"), newline=""), delimiter=delimiter)
    )


def test_each_path_to_a_value_is_a_column():
    objects = [
        {"name": "né", "capacity": {"cpu": 4}, "traits": ["A", "B"], "ready": True, "pool": None},
        {"name": 'a "b", c', "priority": -5, "traits": []},
    ]
    assert rows(objects) == [
        ["name", "capacity.cpu", "traits", "ready", "priority"],
        ["né", "4", '["A","B"]', "true", ""],
        ['a "b", c', "", "", "", "-5"],
    ]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("before", ["", " ", "\t", "\r", "\n", '"', "a;", "a,", "a\t", "a\n", 'a;"'])
def test_no_cell_starts_a_formula_whatever_separator_a_spreadsheet_expects(before, delimiter):
    signs = "=+-@\uff1d"
    texts = [f"{before}{sign}1" for sign in signs]
    objects = [{"name": text, text: "x", "labels": {text: text}, "traits": [text]} for text in texts]
    cells = [cell.lstrip(' \t\r\n"') for row in rows(objects, delimiter) for cell in row]
    assert [cell for cell in cells if cell.startswith(tuple(signs))] == []


def test_text_that_is_no_formula_is_left_alone():
    assert rows([{"name": "web-1", "reason": "a=b; needs 2 - 1"}])[1] == ["web-1", "a=b; needs 2 - 1"]
