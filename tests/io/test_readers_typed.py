"""The readers of Parquet files, xlsx workbooks and JSON arrays."""

import csv
import gzip
import io
import json
import sys
import tracemalloc
import zipfile
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

import streamsvm
from streamsvm.io.options import ReadOptions
from streamsvm.io.read.diagnostics import MAX_FEATURES, MAX_LINE_CHARACTERS, MAX_SHEET_ROWS
from streamsvm.io.read.formats import parquet as parquet_reader
from streamsvm.io.source import open_source
from tests.cli.test_cli import invoke_command, run_json_command
from tests.source_files import write_and_read_samples, write_and_read_source


def make_records(count=60):
    rng = np.random.default_rng(0)
    return [
        {
            "key": 100 + index,
            "label": bool(class_index),
            "at": datetime(2024, 1, 1) + index * timedelta(hours=30),
            "day": date(2024, 1, 1 + index % 28),
            "clock": time(index % 24, 30),
            "on": index % 3 == 0,
            "doors": ["2", "4", "more"][index % 3],
            "note": " ".join(rng.choice(["win", "call", "now", "lunch"][class_index:], 3)),
            "location": rng.normal(class_index, 1, 2).round(3).tolist(),
            "size": None if index % 7 == 0 else round(float(rng.normal(class_index)), 3),
        }
        for index, class_index in enumerate(rng.integers(2, size=count).tolist())
    ]


def encode_csv(records):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]))
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().encode()


def encode_parquet(records, **options):
    data = io.BytesIO()
    arrow_table = pyarrow.table(records) if isinstance(records, dict) else pyarrow.Table.from_pylist(records)
    parquet.write_table(arrow_table, data, **options)
    return data.getvalue()


def build_workbook(**sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    data = io.BytesIO()
    workbook.save(data)
    return data.getvalue()


def encode_xlsx(records):
    rows = [
        [str(value) if isinstance(value, list) else value for value in record.values()] for record in records
    ]
    return build_workbook(data=[list(records[0]), *rows])


def replace_in_first_sheet(workbook, old, new):
    """Return `workbook` with the bytes `old` replaced by `new` in the XML of its first sheet."""
    data = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(workbook)) as input_archive,
        zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as output_archive,
    ):
        for name in input_archive.namelist():
            part = input_archive.read(name)
            assert old in part or "sheet1" not in name
            output_archive.writestr(name, part.replace(old, new) if "sheet1" in name else part)
    return data.getvalue()


ENCODERS = {
    "csv": encode_csv,
    "jsonl": lambda records: "\n".join(json.dumps(record, default=str) for record in records).encode(),
    "json": lambda records: json.dumps(records, default=str, indent=1).encode(),
    "parquet": encode_parquet,
    "xlsx": encode_xlsx,
}
SMALL_WORKBOOK = build_workbook(data=[["x", "y"], [1.5, "a"], [2.5, "b"], [3.5, "a"]])


@pytest.mark.parametrize("format", ENCODERS)
def test_run_on_each_format_matches_learn_one_loop(tmp_path, format):
    records = make_records()
    path = tmp_path / "data"
    path.write_bytes(ENCODERS[format](records))
    run_json_command(
        "run", path, "--target", "label", "--id", "key", "--model", "svc", "--checkpoint", tmp_path / "m"
    )
    reference = streamsvm.SVC(standardize=True, kinds={"doors": "category"})
    for x in records:
        reference.learn_one(x, x.pop("label"), id=x.pop("key"))
    model = streamsvm.load(tmp_path / "m")
    assert repr((model.classes, model.held_ids())) == repr((reference.classes, reference.held_ids()))
    assert model.columns == reference.columns
    np.testing.assert_allclose(model.decision_many(records), reference.decision_many(records), atol=1e-6)


@pytest.mark.parametrize("format", ["json", "parquet", "xlsx"])
@pytest.mark.parametrize("fraction", [0.1, 0.6, 0.999])
def test_truncated_file_is_rejected_despite_skip_bad_rows(tmp_path, format, fraction):
    content = ENCODERS[format](make_records())
    with pytest.raises(OSError, match=r"is truncated|cannot be read"):
        write_and_read_source(tmp_path, content[: int(fraction * len(content))], skip_bad_rows=True)


@pytest.mark.parametrize(("format", "module"), [("parquet", "pyarrow.parquet"), ("xlsx", "openpyxl")])
def test_error_names_missing_extra(tmp_path, monkeypatch, format, module):
    (tmp_path / "data").write_bytes(ENCODERS[format](make_records(3)))
    monkeypatch.setitem(sys.modules, module, None)
    result = invoke_command("run", tmp_path / "data")
    assert result.exit_code == 2
    assert f'the "{format}" extra' in result.stderr


@pytest.mark.parametrize("format", ["parquet", "xlsx"])
def test_gzipped_parquet_or_xlsx_is_rejected(tmp_path, format):
    with pytest.raises(OSError, match="neither piped nor gzipped"):
        write_and_read_source(tmp_path, gzip.compress(ENCODERS[format](make_records(3))))


@pytest.mark.parametrize("format", ["json", "parquet"])
def test_reader_memory_is_bounded_for_long_file(tmp_path, format):
    path = tmp_path / "long"
    path.write_bytes(ENCODERS[format]([{"x": n / 7, "y": n % 2} for n in range(40_000)]))
    with open_source(str(path), ReadOptions(target="y")) as source:
        tracemalloc.start()
        last_row = max((line, x["x"]) for x, _, _, line in source)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert last_row == (40_000, 39_999 / 7)
    assert peak < 1_000_000


# JSON arrays.


def test_json_array_accepts_same_values_as_jsonl(tmp_path):
    content = (
        f'\ufeff [{{"id": {2**70}, "a": NaN, "b": {{"c": "]"}}}} , {{"id": 1, "a": 2, "b": {{"c": "x"}}}}]\n'
    )
    _, rows = write_and_read_source(tmp_path, gzip.compress(content.encode()), id="id")
    assert rows[0] == ({"a": None, "b.c": "]"}, None, {"id": 2**70}, 1)


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ("[]", "no rows"),
        ("[[1, 2]]", "row 1: each element of the array must be an object"),
        ('[{"a": 1} {"a": 2}]', "corrupt after element 1"),
        ('[{"a": 1},]', "element 2 .* cannot be read"),
        ('[{"a": 1}]\n[{"a": 2}]', "more text after the end"),
        pytest.param("[" + '{"a":' * 100_000, "element 1 .* cannot be read", id="deep"),
        pytest.param(f'[{{"a": "{"x" * MAX_LINE_CHARACTERS}"}}]', "over the limit", id="long"),
        pytest.param(json.dumps([{"a": [0] * (MAX_FEATURES + 1)}]), "over the limit", id="wide"),
    ],
)
def test_invalid_json_array_is_rejected(tmp_path, content, expected_error):
    with pytest.raises((ValueError, OSError), match=expected_error):
        write_and_read_source(tmp_path, content, name="data.json")


# Parquet.


def test_arrow_types_are_converted_to_python_values(tmp_path):
    timestamp = datetime(2024, 1, 31, 9, 30, tzinfo=UTC)
    columns = {
        "at": pyarrow.array([int(timestamp.timestamp()) * 10**9 + 1], pyarrow.timestamp("ns", "UTC")),
        "wait": pyarrow.array([timedelta(minutes=2)], pyarrow.duration("ns")),
        "price": [Decimal("1.25")],
        "shop": pyarrow.array(["north"]).dictionary_encode(),
        "raw": [b"south"],
        "size": [{"width": 2}],
        "count": pyarrow.array([[("k", 3)]], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
        "tags": [["red", "big"]],
        "missing": [float("nan")],
    }
    [(x, _)] = write_and_read_samples(tmp_path, encode_parquet(columns))
    assert x == {
        "at": timestamp,
        "wait": 120,
        "price": 1.25,
        "shop": "north",
        "raw": "south",
        "size.width": 2,
        "count.k": 3,
        "tags": ["red", "big"],
        "missing": None,
    }


def test_parquet_file_must_have_columns_of_saved_schema(tmp_path):
    schema_state = write_and_read_source(tmp_path, "a,b,y\n1,2,u\n", target="y")[0].schema.to_state()
    content = encode_parquet({"B": [3], "a": [4], "new": [5]})
    assert write_and_read_samples(tmp_path, content, learned=schema_state)[0][0] == {"a": 4, "b": 3}
    with pytest.raises(ValueError, match="lacks: 'b'"):
        write_and_read_source(tmp_path, encode_parquet({"a": [1]}), learned=schema_state)


def test_csv_starting_with_parquet_magic_bytes_is_read_as_csv(tmp_path):
    assert write_and_read_source(tmp_path, "PAR1,y\n1,a\n", target="y")[0].format == "csv"


def test_corrupted_parquet_page_is_rejected(tmp_path):
    content = encode_parquet(
        {"x": [1.5, 2.5]}, write_page_checksum=True, compression="none", write_statistics=False
    )
    with pytest.raises(OSError, match="corrupt"):
        write_and_read_source(tmp_path, content.replace(np.float64(2.5).tobytes(), np.float64(9.5).tobytes()))


@pytest.mark.parametrize(
    "make_cells",
    [
        lambda: ["x" * (MAX_LINE_CHARACTERS + 1)],
        lambda: ["x" * (MAX_LINE_CHARACTERS + 1), *["y"] * 9],
        lambda: [[0] * (MAX_FEATURES + 1)],
    ],
)
def test_oversized_parquet_row_is_rejected(tmp_path, make_cells):
    with pytest.raises(OSError, match="a row is over the limit"):
        write_and_read_source(tmp_path, encode_parquet({"x": make_cells()}, compression="zstd"))


def test_oversized_row_group_is_rejected_before_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_reader, "MAX_ROW_GROUP_BYTES", 10_000)
    zeros = {"x": [0] * 5000}
    with pytest.raises(OSError, match="smaller row_group_size"):
        write_and_read_source(tmp_path, encode_parquet(zeros))
    assert len(write_and_read_samples(tmp_path, encode_parquet(zeros, row_group_size=1000))) == 5000


# Workbooks.


def test_sheet_is_selected_by_name_or_position(tmp_path):
    content = build_workbook(Notes=[["x"], [1]], Sales=[["x"], [2]])
    assert (
        "'Notes', 'Sales', only the first"
        in write_and_read_source(tmp_path, content)[0].diagnostics.warnings[0]
    )
    assert (
        write_and_read_samples(tmp_path, content, sheet="sales")
        == write_and_read_samples(tmp_path, content, sheet="2")
        == [({"x": 2}, None)]
    )
    with pytest.raises(ValueError, match="no sheet 'Costs'; the sheets are 'Notes', 'Sales'"):
        write_and_read_source(tmp_path, content, sheet="Costs")


def test_xlsx_reader_handles_title_empty_margins_and_error_cells(tmp_path):
    rows = [["y", "x", "z"], ["a", 1.234, 1], [], ["b", "2,5"], ["a", "#DIV/0!"], ["b", 4]]
    content = build_workbook(data=[[None, None, "Survey of 2024"], [], *([None, None, *row] for row in rows)])
    _, parsed_rows = write_and_read_source(tmp_path, content, target="y")
    assert [(x, line) for x, _, _, line in parsed_rows] == [
        ({"x": 1.234, "z": 1}, 4),
        ({"x": 2.5, "z": None}, 6),
        ({"x": None, "z": None}, 7),
        ({"x": 4, "z": None}, 8),
    ]


def test_xlsx_reader_ignores_wrong_sheet_dimensions(tmp_path):
    assert (
        len(
            write_and_read_samples(
                tmp_path, replace_in_first_sheet(SMALL_WORKBOOK, b"A1:B4", b"A1:A1"), target="y"
            )
        )
        == 3
    )


@pytest.mark.parametrize(
    ("row", "expected_error"),
    [(MAX_SHEET_ROWS, f"row {MAX_SHEET_ROWS}: expected 2 cells, found 16384"), (10**12, "over the limit")],
)
def test_xlsx_cell_with_extreme_coordinates_is_rejected(tmp_path, row, expected_error):
    cell = f'<row r="{row}"><c r="XFD{row}"><v>1</v></c></row></sheetData>'
    with pytest.raises((ValueError, OSError), match=expected_error):
        write_and_read_source(
            tmp_path, replace_in_first_sheet(SMALL_WORKBOOK, b"</sheetData>", cell.encode()), target="y"
        )


def test_workbook_over_compression_ratio_limit_is_rejected(tmp_path):
    with pytest.raises(OSError, match="over the limit of 100 times"):
        write_and_read_source(
            tmp_path, replace_in_first_sheet(SMALL_WORKBOOK, b"</sheetData>", b" " * 2**25 + b"</sheetData>")
        )


def test_non_xlsx_office_document_and_xls_workbook_are_rejected(tmp_path):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("[Content_Types].xml", "<Types/>")
    with pytest.raises(OSError, match="not an xlsx workbook"):
        write_and_read_source(tmp_path, data.getvalue())
    with pytest.raises(ValueError, match="old xls workbook"):
        write_and_read_source(tmp_path, b"\xd0\xcf\x11\xe0" + bytes(100))
