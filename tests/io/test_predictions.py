"""The predictions file has no formula, at whichever delimiter a spreadsheet splits it."""

import csv
import io
import json

import pytest

from streamsvm.io.predictions import PredictionWriter
from streamsvm.io.read.schema import Schema


def write_prediction(text):
    file = io.StringIO(newline="")
    write_row = PredictionWriter(file, Schema(id="id", target="y"), ["prediction", "probabilities"])
    write_row(({}, text, {"id": text}, 2), {"prediction": text, "probabilities": {text: 1.0}})
    file.seek(0)
    return file


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("text", ["x;=1+1;", "x\t@A1", "x\n=1+1", 'x;"=1+1"', "x; +A1", "=1;-A1", "x;;=1"])
def test_no_cell_starts_a_formula(text, delimiter):
    rows = csv.reader(write_prediction(text), delimiter=delimiter)
    assert not [cell for row in rows for cell in row if cell.lstrip().startswith(tuple("=+-@"))]


def test_json_cell_preserves_label_with_semicolon():
    (row,) = csv.DictReader(write_prediction("x;=1+1;"))
    assert json.loads(row["probabilities"]) == {"x;=1+1;": 1.0}


@pytest.mark.parametrize("text", ["a;b", "-1", "a-b", "x=1"])
def test_text_without_formula_is_unchanged(text):
    (row,) = csv.DictReader(write_prediction(text))
    assert row["id"] == row["prediction"] == text
