"""The readers accept tables as spreadsheets, data frames and web APIs export them."""

import json
from datetime import datetime

import pytest

from streamsvm import SVC
from streamsvm.io.read.diagnostics import MAX_FEATURES
from streamsvm.streaming.column_usage import build_model_schema
from tests.io.test_readers_typed import build_workbook, encode_csv, encode_parquet, encode_xlsx
from tests.source_files import write_and_read_samples, write_and_read_source


@pytest.mark.parametrize(
    ("cell", "expected_code"),
    [
        *((cell, "10115") for cell in ("10115", "10115.0", "10115.000", '"10115,00"', "1.0115e+04")),
        *((cell, cell) for cell in ("007", "1.10", "1.000", "12E3", "1.25e+01")),
    ],
)
def test_category_code_is_independent_of_float_spelling(tmp_path, cell, expected_code):
    source, _ = write_and_read_source(tmp_path, "zip,y\n10115,a\n", target="y", categorical=("zip",))
    samples = write_and_read_samples(tmp_path, f"zip,y\n{cell},a\n", learned=source.schema.to_state())
    assert samples == [({"zip": expected_code}, "a")]


@pytest.mark.parametrize(("codes", "expected_code"), [((1, 2), "2"), (("1.0", "2.0"), "2.0")])
def test_category_code_matches_model_trained_in_python(tmp_path, codes, expected_code):
    model = SVC(kinds={"version": "category"})
    model.learn_many([{"version": code} for code in codes], ["a", "b"])
    samples = write_and_read_samples(tmp_path, "version\n2.0\n", learned=build_model_schema(model).to_state())
    assert samples == [({"version": expected_code}, None)]


def test_owner_written_as_float_keeps_its_spelling(tmp_path):
    """An erasure must match the owner as a program or an earlier release passed it to the model."""
    _, rows = write_and_read_source(tmp_path, "x,customer\n1,7.0\n2,\n", owner="customer")
    assert [keywords for _, _, keywords, _ in rows] == [{"owner": "7.0"}, {}]


def test_nominal_arff_code_matches_csv_code(tmp_path):
    content = "@relation r\n@attribute zip {1.0,2.0}\n@attribute y {a,b}\n@data\n1.0,a\n"
    assert write_and_read_samples(tmp_path, content) == [({"zip": "1"}, "a")]


def test_schema_of_earlier_release_preserves_float_spelling(tmp_path):
    learned = {"kinds": {"zip": "text"}, "declared": {"zip": "category"}, "is_flat": False}
    source, rows = write_and_read_source(tmp_path, "zip\n10115.0\n", learned=learned)
    assert rows[0][0] == {"zip": "10115.0"}
    assert "normalizes_codes" not in source.schema.to_state()


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_omitted_trailing_cells_are_missing(tmp_path, delimiter):
    rows = [["2024-01-01 10:00", "1", "2", "3"][: 1 + index % 4] for index in range(12)]
    content = "".join(delimiter.join(row) + "\n" for row in [["time", "a", "b", "c"], *rows])
    values = [[x["a"], x["b"], x["c"]] for x, _ in write_and_read_samples(tmp_path, content)]
    assert values == [[None, None, None], [1, None, None], [1, 2, None], [1, 2, 3]] * 3


@pytest.mark.parametrize("row_count", [5, 1200])
def test_short_last_line_without_line_break_is_rejected_as_truncated(tmp_path, row_count):
    content = "a,b,y\n" + "1,25,yes\n" * row_count + "1,2"
    with pytest.raises(ValueError, match=f"line {row_count + 2}: .* 2 of 3 cells .* truncated"):
        write_and_read_samples(tmp_path, content, target="y")
    assert len(write_and_read_samples(tmp_path, content, target="y", skip_bad_rows=True)) == row_count


@pytest.mark.parametrize("ending", ["1,2\n", "1,2\r", "1,2,", "3,4\n1,2"])
def test_last_row_with_missing_cell_is_read_unless_file_appears_truncated(tmp_path, ending):
    samples = write_and_read_samples(tmp_path, "a,b,y\n" + "1,25,yes\n" * 5 + ending, target="y")
    assert samples[-1] == ({"a": 1, "b": 2}, None)


def test_short_rows_with_decimal_commas_are_split_at_semicolons(tmp_path):
    samples = write_and_read_samples(tmp_path, "x;y;note\n" + "1,5;a\n2,5;b;late\n" * 3, target="y")
    assert samples == [({"x": 1.5, "note": None}, "a"), ({"x": 2.5, "note": "late"}, "b")] * 3


def test_short_rows_of_headerless_table_are_padded(tmp_path):
    samples = write_and_read_samples(tmp_path, "1,2,3\n" * 2 + "4,5\n" * 3)
    assert [x["3"] for x, _ in samples] == [3, 3, None, None, None]


def test_short_row_of_space_delimited_table_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="line 4: expected 3 cells, found 2"):
        write_and_read_source(tmp_path, "a b c\n1 2 3\n4 5 6\n7   9\n")


@pytest.mark.parametrize("note", ["```", "(2 rows)", "Source: the sales team"])
def test_note_below_table_is_not_a_sample(tmp_path, note):
    rows = [["city", "x"], ["Paris", 1], ["Rome", 2], [note]]
    for content in (f"city,x\nParis,1\nRome,2\n{note}\n", build_workbook(data=rows)):
        with pytest.raises(ValueError, match="4: expected 2 cells, found 1"):
            write_and_read_source(tmp_path, content)


def test_text_without_trailing_label_is_a_sample(tmp_path):
    samples = write_and_read_samples(tmp_path, "text,y\ncall me now,a\nsee you soon\n", target="y")
    assert samples[1] == ({"text": "see you soon"}, None)


def encode_arff(records):
    attributes = "".join(f"@attribute {name} string\n" for name in records[0])
    rows = "".join(",".join(map(repr, record.values())) + "\n" for record in records)
    return f"@relation r\n{attributes}@data\n{rows}"


def encode_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    "encode", [encode_csv, encode_jsonl, json.dumps, encode_parquet, encode_xlsx, encode_arff]
)
def test_vector_cells_over_feature_limit_are_rejected(tmp_path, encode):
    vector = "[" + "1 " * 15_000 + "]"  # A workbook's cell has at most 32,767 characters.
    record = {**{f"v{index}": vector for index in range(7)}, "y": "a"}
    with pytest.raises(ValueError, match="'v6': the row is over the limit of 100,000 features"):
        write_and_read_source(tmp_path, encode([record]), target="y")


def test_feature_limit_counts_distinct_words(tmp_path):
    text = " ".join(f"w{index}" for index in range(MAX_FEATURES + 1))
    with pytest.raises(ValueError, match="over the limit of 100,000 features"):
        write_and_read_source(tmp_path, f"text,y\n{text},a\n", target="y")
    assert write_and_read_samples(tmp_path, f"text,y\n{'word ' * (MAX_FEATURES + 1)},a\n", target="y")


def test_vector_cell_at_feature_limit_is_read(tmp_path):
    assert write_and_read_samples(tmp_path, encode_csv([{"v": [1] * MAX_FEATURES, "y": "a"}]), target="y")


@pytest.mark.parametrize("encode", [encode_csv, encode_jsonl, encode_xlsx])
def test_serial_numbers_in_date_column_are_dates(tmp_path, encode):
    records = [dict.fromkeys(["OrderDate", "year_to_date", "updates"], value) for value in (45292, 45293.25)]
    assert [x for x, _ in write_and_read_samples(tmp_path, encode(records))] == [
        {**records[0], "OrderDate": datetime(2024, 1, 1)},
        {**records[1], "OrderDate": datetime(2024, 1, 2, 6)},
    ]


def test_two_spellings_of_learned_category_give_warning(tmp_path):
    source, _ = write_and_read_source(tmp_path, "city,y\nParis,a\nRome,b\n", target="y")
    content = "city,y\n" + "Paris,a\n" * 3 + "PARIS,a\n"
    source, _ = write_and_read_source(tmp_path, content, learned=source.schema.to_state())
    assert "has both 'Paris' and 'PARIS'" in source.diagnostics.warnings[0]
