"""The readers find the table in a zip archive, a JSON object or a workbook with several sheets."""

import bz2
import io
import json
import lzma
import zipfile

import pytest

from streamsvm.io.read.formats import json_document, json_scanner
from tests.io.test_readers_typed import build_workbook
from tests.source_files import write_and_read_samples, write_and_read_source

CSV_TEXT = "x,y\n1,a\n2,b\n"
RECORDS = [{"x": 1, "y": "a"}, {"x": 2, "y": "b"}]
SHEET_ROWS = [["x", "y"], [1, "a"], [2, "b"]]
EXPECTED_SAMPLES = [({"x": 1}, "a"), ({"x": 2}, "b")]


def build_archive(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


@pytest.mark.parametrize(
    "files",
    [
        {"data.csv": CSV_TEXT},
        {"data.json": json.dumps({"data": RECORDS})},
        {"export/": "", "export/data.csv": CSV_TEXT, "__MACOSX/._data.csv": "", "README.txt": "Sales"},
    ],
)
def test_only_data_file_of_zip_archive_is_read(tmp_path, files):
    assert write_and_read_samples(tmp_path, build_archive(files), target="y") == EXPECTED_SAMPLES


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (build_archive({"train.csv": CSV_TEXT, "test.csv": CSV_TEXT}), "files 'train.csv', 'test.csv'"),
        (build_archive({"README.md": ""}), "no data file among 'README.md'"),
        (build_archive({"data.parquet": ""}), "'data.parquet' cannot be read inside"),
        (build_archive({"mimetype": "", "content.xml": ""}), "OpenDocument"),
        (build_archive({"data.csv": CSV_TEXT})[:-10], "truncated or corrupt"),
        (build_archive({"data.csv": CSV_TEXT}).replace(b"1,a", b"7,a"), "corrupt: Bad CRC"),
        (bz2.compress(CSV_TEXT.encode()), "the bzip2 format"),
        (lzma.compress(CSV_TEXT.encode()), "the xz format"),
    ],
    ids=["several", "none", "parquet", "ods", "truncated", "checksum", "bzip2", "xz"],
)
def test_unreadable_archive_error_names_cause(tmp_path, content, expected_error):
    with pytest.raises((ValueError, OSError), match=expected_error):
        write_and_read_source(tmp_path, content, target="y")


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "document",
    [
        {"data": RECORDS},
        {"count": 2, "tags": ["a"], "errors": [], "result": {"meta": {}, "rows": RECORDS}, "next": None},
        {"fields": [{"name": "x"}, {"name": "y"}], "data": RECORDS, "links": [{"rel": "self"}]},
    ],
)
def test_array_inside_json_object_is_read(tmp_path, document, indent):
    assert (
        write_and_read_samples(tmp_path, json.dumps(document, indent=indent), target="y") == EXPECTED_SAMPLES
    )


@pytest.mark.parametrize("chunk_size", [1, 2, 3, 7])
def test_json_object_is_streamed_beyond_lookahead(tmp_path, monkeypatch, chunk_size):
    monkeypatch.setattr(json_document, "MAX_LINE_CHARACTERS", 50)
    monkeypatch.setattr(json_scanner, "_CHUNK_CHARACTERS", chunk_size)
    content = json.dumps({"data": RECORDS * 9, "seconds": 1.25e30, "count": 123456}, indent=0)
    assert write_and_read_samples(tmp_path, content, target="y") == EXPECTED_SAMPLES * 9
    with pytest.raises(OSError, match="'train', 'test'"):
        write_and_read_source(tmp_path, json.dumps({"train": RECORDS * 9, "test": RECORDS}, indent=0))


def test_ambiguous_json_object_error_lists_arrays(tmp_path):
    with pytest.raises(ValueError, match="several arrays of records, 'train', 'test'"):
        write_and_read_source(tmp_path, json.dumps({"train": RECORDS, "test": RECORDS}), target="y")


def test_truncated_json_object_is_rejected(tmp_path):
    with pytest.raises(OSError, match="truncated or corrupt"):
        write_and_read_source(tmp_path, json.dumps({"data": RECORDS})[:-1], target="y")


@pytest.mark.parametrize("line_count", [1, 3])
def test_json_line_with_list_of_objects_is_one_row(tmp_path, line_count):
    content = '{"items": [{"n": 3}], "y": "a"}\n' * line_count
    assert write_and_read_samples(tmp_path, content, target="y") == [({"items.0.n": 3}, "a")] * line_count


@pytest.mark.parametrize("target", ["y", None])
@pytest.mark.parametrize(
    "notes", [[], [["Exported on Monday"]], [["column", "meaning"], ["x", "The size"], ["y", "The class"]]]
)
def test_table_after_notes_sheet_is_read(tmp_path, notes, target):
    source, rows = write_and_read_source(
        tmp_path, build_workbook(Notes=notes, Sales=SHEET_ROWS), target=target
    )
    assert [x["x"] for x, *_ in rows] == [1, 2]
    assert "only 'Sales' is read" in source.diagnostics.warnings[0]


def test_categorical_table_outranks_numeric_summary_sheet(tmp_path):
    table = [["color", "y"], *[["red", "a"], ["blue", "b"]] * 30]
    content = build_workbook(Data=table, Summary=[["class", "rows"], ["a", 30], ["b", 30]])
    assert len(write_and_read_source(tmp_path, content)[1]) == 60


def test_ambiguous_workbook_error_lists_sheets(tmp_path):
    content = build_workbook(Notes=[["Exported on Monday"]], North=SHEET_ROWS, South=SHEET_ROWS)
    with pytest.raises(ValueError, match="'North', 'South' each have a table"):
        write_and_read_source(tmp_path, content, target="y")
