"""The reader of delimited text: dialects, headers, column types, column roles and invalid input."""

import gzip
import tracemalloc
from datetime import datetime

import pytest

from streamsvm.io.options import ReadOptions
from streamsvm.io.read.diagnostics import MAX_FEATURES, MAX_HEAD_ROWS, MAX_LINE_CHARACTERS
from streamsvm.io.source import open_source
from tests.source_files import write_and_read_samples, write_and_read_source

CANONICAL_CSV = "size,depth,colour,kind\n1.5,2,red,a\n-2.25,1200,blue,b\n3,4,red,a\n"
EXPECTED_SAMPLES = [
    ({"size": 1.5, "depth": 2.0, "colour": "red"}, "a"),
    ({"size": -2.25, "depth": 1200.0, "colour": "blue"}, "b"),
    ({"size": 3.0, "depth": 4.0, "colour": "red"}, "a"),
]
HEADER, BODY = CANONICAL_CSV.split("\n", 1)
CONTENT_BY_DIALECT = {
    "canonical": CANONICAL_CSV,
    "semicolons": CANONICAL_CSV.replace(",", ";"),
    "decimal commas": CANONICAL_CSV.replace(",", ";").replace(".", ","),
    "decimal commas and thousands": CANONICAL_CSV.replace(",", ";")
    .replace(".", ",")
    .replace("1200", "1.200"),
    "thousands": CANONICAL_CSV.replace("1200", '"1,200"'),
    "currency": CANONICAL_CSV.replace("1.5", "$1.50").replace("-2.25", "($2.25)"),
    "minus sign": CANONICAL_CSV.replace("-", "−"),
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "pipes": CANONICAL_CSV.replace(",", "|"),
    "aligned with spaces": CANONICAL_CSV.replace(",", "   "),
    "spaces after commas": CANONICAL_CSV.replace(",", ", "),
    "all quoted": '"' + CANONICAL_CSV.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "all quoted, with tabs": '"' + CANONICAL_CSV.strip().replace(",", '"\t"').replace("\n", '"\n"') + '"',
    "byte-order mark": "\ufeff" + CANONICAL_CSV,
    "CRLF": CANONICAL_CSV.replace("\n", "\r\n"),
    "CR": CANONICAL_CSV.replace("\n", "\r"),
    "title": "Survey of 2024\n\n" + CANONICAL_CSV,
    "padded title": "Survey of 2024,,,\n,,,\n" + CANONICAL_CSV,
    "separator hint": "sep=;\n" + CANONICAL_CSV.replace(",", ";"),
    "empty rows": CANONICAL_CSV.replace("a\n", "a\n\n  \n,,,\n"),
    "trailing delimiter": CANONICAL_CSV.replace("\n", ",\n"),
    "header in capitals": CANONICAL_CSV.replace("kind", "KIND"),
    "repeated header": CANONICAL_CSV.replace("b\n", f"b\n{HEADER}\n"),
    "gzip": gzip.compress(CANONICAL_CSV.encode()),
}


@pytest.mark.parametrize("dialect", CONTENT_BY_DIALECT)
def test_all_dialects_give_same_samples(tmp_path, dialect):
    assert write_and_read_samples(tmp_path, CONTENT_BY_DIALECT[dialect], target="kind") == EXPECTED_SAMPLES


@pytest.mark.parametrize("target", ["4", "-1"])
def test_table_without_header_has_numbered_columns(tmp_path, target):
    rows = write_and_read_samples(tmp_path, BODY, target=target)
    assert rows[0] == ({"1": 1.5, "2": 2.0, "3": "red"}, "a")
    assert len(rows) == 3


def test_header_is_detected_when_target_is_position(tmp_path):
    assert write_and_read_samples(tmp_path, CANONICAL_CSV, target="4") == EXPECTED_SAMPLES


def test_header_option_overrides_detection(tmp_path):
    assert len(write_and_read_samples(tmp_path, "red,a\nblue,b\n", target="2", header=False)) == 2
    assert len(write_and_read_samples(tmp_path, "1,2\n3,4\n", target="2", header=True)) == 1


def test_target_equal_to_label_does_not_make_first_row_header(tmp_path):
    with pytest.raises(ValueError, match="no column 'spam'"):
        write_and_read_source(tmp_path, "ham\thello\nspam\twin\nham\tbye\nspam\tprize\n", target="spam")


@pytest.mark.parametrize("missing_marker", ["?", "NA", "", "nan", "n/a", "-", "#DIV/0!"])
def test_missing_marker_reads_as_none_in_numeric_column(tmp_path, missing_marker):
    rows = write_and_read_samples(tmp_path, CANONICAL_CSV.replace("1.5", missing_marker), target="kind")
    assert [x["size"] for x, _ in rows] == [None, -2.25, 3.0]


def test_custom_missing_marker_reads_as_none(tmp_path):
    assert (
        write_and_read_samples(tmp_path, CANONICAL_CSV, target="kind", missing=("1200",))[1][0]["depth"]
        is None
    )


def test_word_none_is_category_in_text_column(tmp_path):
    assert (
        write_and_read_samples(tmp_path, CANONICAL_CSV.replace("blue", "none"), target="kind")[1][0]["colour"]
        == "none"
    )


def test_numeric_label_spellings_map_to_one_class(tmp_path):
    labels = [y for _, y in write_and_read_samples(tmp_path, "x,y\n1,1\n2,1.0\n3,+1\n4,\n", target="y")]
    assert list(map(repr, labels)) == ["1", "1", "1", "None"]


def test_column_empty_in_head_rows_is_read_later(tmp_path):
    rows = write_and_read_samples(
        tmp_path, "x,late,y\n" + "1,,a\n" * MAX_HEAD_ROWS + "1,2.5,a\n1,red,a\n", target="y"
    )
    assert [x["late"] for x, _ in rows[-3:]] == [None, 2.5, "red"]


def test_column_of_numbers_and_words_is_categorical(tmp_path):
    rows = write_and_read_samples(tmp_path, "doors,y\n" + "2,a\n4,a\nmore,b\n" * 5, target="y")
    assert {x["doors"] for x, _ in rows} == {"2", "4", "more"}


def test_categorical_option_reads_numbers_as_categories(tmp_path):
    assert (
        write_and_read_samples(tmp_path, CANONICAL_CSV, target="kind", categorical=("depth",))[0][0]["depth"]
        == "2"
    )


def test_quote_is_literal_in_unquoted_tsv(tmp_path):
    rows = write_and_read_samples(tmp_path, 'ham\t"Hi, you\nspam\t"Win" now\nham\tbye\n', target="1")
    assert [x["2"] for x, _ in rows] == ['"Hi, you', '"Win" now', "bye"]


def test_datetime_in_last_column_is_not_detected_as_libsvm(tmp_path):
    source, _ = write_and_read_source(tmp_path, "y,at\n1,2024-01-31 12:30\n0,2024-01-31 12:31\n", target="y")
    assert source.format == "csv"


def test_ambiguous_comma_requires_decimal_option(tmp_path):
    table = "x;y\n1,250;a\n3,500;b\n"
    with pytest.raises(ValueError, match=r"'1,250' in column 'x'.*--decimal"):
        write_and_read_source(tmp_path, table, target="y")
    assert write_and_read_samples(tmp_path, table, target="y", decimal=",")[0][0] == {"x": 1.25}
    assert write_and_read_samples(tmp_path, table, target="y", decimal=".")[0][0] == {"x": 1250.0}


@pytest.mark.parametrize(
    "rows", ["1.250;a\n", "7;a\n" * MAX_HEAD_ROWS + "1,250;a\n"], ids=["point", "late comma"]
)
def test_ambiguous_decimal_mark_in_semicolon_table_is_rejected(tmp_path, rows):
    with pytest.raises(ValueError, match="a decimal or a thousands separator"):
        write_and_read_source(tmp_path, "x;y\n" + rows, target="y")


@pytest.mark.parametrize(
    ("row", "expected_error"),
    [
        ("(3 rows)", "expected 4 cells, found 1"),
        ("1,2,red,a,5", "expected 4 cells, found 5"),
        ("about 1,2,red,a", "column 'size': 'about 1' is not a number"),
        ("inf,2,red,a", "column 'size': 'inf' is not a finite number"),
        ('1,2,"red"dish,a', "a quote is misplaced"),
    ],
)
def test_invalid_row_raises_with_line_number_or_is_skipped(tmp_path, row, expected_error):
    table = CANONICAL_CSV.replace("b\n", f"b\n\n{row}\n")
    with pytest.raises(ValueError, match=f"line 5: {expected_error}"):
        write_and_read_source(tmp_path, table, target="kind")
    source, rows = write_and_read_source(tmp_path, table, target="kind", skip_bad_rows=True)
    assert [(x, y) for x, y, _, _ in rows] == EXPECTED_SAMPLES
    assert source.diagnostics.n_skipped == 1


def test_unclosed_quote_raises_with_line_number(tmp_path):
    with pytest.raises(ValueError, match="line 3: a quote"):
        write_and_read_source(tmp_path, CANONICAL_CSV.replace(",b\n", ',"b\n'), target="kind")


def test_line_numbers_count_newlines_inside_cells(tmp_path):
    _, rows = write_and_read_source(tmp_path, CANONICAL_CSV.replace("blue", '"sky\nblue"'), target="kind")
    assert [line for *_, line in rows] == [2, 3, 5]


def test_totals_row_is_rejected_only_as_last_row(tmp_path):
    table = "region,x,y\nNorth,1,a\nTotal,2,b\n"
    with pytest.raises(ValueError, match=r"line 3: .*totals"):
        write_and_read_source(tmp_path, table, target="y")
    samples = write_and_read_samples(tmp_path, table + "South,3,a\n", target="y")
    assert [x["x"] for x, _ in samples] == [1, 2, 3]


def test_role_columns_become_keyword_arguments(tmp_path):
    table = "who,when,w,note,x,y\n7,2024-01-31 09:30,2,hi,1,a\n007,12.5,0.5,ho,2,b\n"
    _, rows = write_and_read_source(
        tmp_path, table, target="y", id="who", time="when", weight="w", ignore=("note",)
    )
    assert rows == [
        ({"x": 1.0}, "a", {"id": 7, "t": datetime(2024, 1, 31, 9, 30), "w": 2.0}, 2),
        ({"x": 2.0}, "b", {"id": "007", "t": 12.5, "w": 0.5}, 3),
    ]


@pytest.mark.parametrize(
    "name", ["id", "PassengerId", "user_id", "userid", "", "No", "#", "RowNumber", "Serial No."]
)
def test_row_id_column_is_ignored_with_warning(tmp_path, name):
    source, rows = write_and_read_source(tmp_path, f"{name},paid,y\n1,10,a\n2,35,b\n3,20,a\n", target="y")
    assert rows[0][0] == {"paid": 10.0}
    assert "row id" in source.diagnostics.warnings[0]


@pytest.mark.parametrize(
    ("name", "values"), [("dose", (1, 2, 3)), ("casino", (1, 2, 3)), ("number", (4, 9, 2))]
)
def test_integer_column_that_is_no_row_number_is_a_feature(tmp_path, name, values):
    _, rows = write_and_read_source(tmp_path, f"{name},y\n" + "".join(f"{n},a\n" for n in values), target="y")
    assert rows[0][0] == {name: values[0]}


@pytest.mark.parametrize(
    ("values", "expected_warning"),
    [
        (["male", "Male", "female"] * 3, "'male' and 'Male'"),
        ([f"{n} {'g' if n % 2 else 'kg'}" for n in range(9)], "'0 kg'"),
    ],
)
def test_suspicious_categories_produce_warning(tmp_path, values, expected_warning):
    source, _ = write_and_read_source(
        tmp_path, "x,y\n" + "".join(f"{value},a\n" for value in values), target="y"
    )
    assert expected_warning in source.diagnostics.warnings[0]


def test_saved_schema_determines_columns_and_types(tmp_path):
    source, _ = write_and_read_source(tmp_path, "code,size,y\nA1,1,a\nB2,2,b\n", target="y")
    schema_state = source.schema.to_state()
    assert write_and_read_samples(tmp_path, "Size,new,CODE\n3,9,17\n", learned=schema_state) == [
        ({"code": "17", "size": 3.0}, None)
    ]
    with pytest.raises(ValueError, match="lacks: 'size'"):
        write_and_read_source(tmp_path, "code\nA1\n", learned=schema_state)


@pytest.mark.parametrize(
    ("content", "options", "expected_error"),
    [
        (
            CANONICAL_CSV,
            {"target": "class"},
            "no column 'class'; the columns are 'size', 'depth', 'colour', 'kind'",
        ),
        (CANONICAL_CSV, {"target": "kind", "ignore": ("kind",)}, "both --ignore and --target"),
        (CANONICAL_CSV, {"weight": "size"}, "line 3: the weight must be"),
        (CANONICAL_CSV, {"time": "colour"}, "line 2: the time 'red' is neither a number nor a date"),
        (CANONICAL_CSV, {"encoding": "utf-9"}, "no text encoding"),
        ("about 1,2,3\n4,5,6\n7,8,9\n", {}, "'about 1' among numbers.*--no-header"),
        ("1,2,3,4\n4,5,6\n7,8,9\n", {"target": "3"}, "line 1: expected 3 cells"),
        ("x,x,y\n1,2,a\n", {}, "2 columns are named 'x'"),
        ("y\na\nb\n", {"target": "y"}, "no column left"),
        (HEADER, {"target": "kind"}, "no rows"),
        ("\n", {}, "empty"),
    ],
)
def test_invalid_table_or_options_raise_value_error(tmp_path, content, options, expected_error):
    with pytest.raises(ValueError, match=expected_error):
        write_and_read_source(tmp_path, content, **options)


def test_non_utf8_file_requires_encoding_option(tmp_path):
    content = CANONICAL_CSV.replace("red", "rosé").encode("cp1252")
    with pytest.raises(OSError, match="--encoding"):
        write_and_read_source(tmp_path, content)
    assert (
        write_and_read_samples(tmp_path, content, target="kind", encoding="cp1252")[0][0]["colour"] == "rosé"
    )


def test_truncated_gzip_is_rejected_despite_skip_bad_rows(tmp_path):
    with pytest.raises(OSError, match="gzip data is truncated"):
        write_and_read_source(tmp_path, gzip.compress(CANONICAL_CSV.encode())[:-12], skip_bad_rows=True)


def test_input_over_line_or_feature_limit_is_rejected(tmp_path):
    with pytest.raises(OSError, match="line 5 is over the limit"):
        write_and_read_source(tmp_path, CANONICAL_CSV + "x" * (MAX_LINE_CHARACTERS + 1))
    with pytest.raises(ValueError, match="features in one row are over the limit"):
        write_and_read_source(tmp_path, "1," * MAX_FEATURES + "1\n")


def test_reader_memory_is_bounded_with_unique_categories(tmp_path):
    path = tmp_path / "long.csv"
    path.write_text("x,name,y\n" + "".join(f"{n},name {n},a\n" for n in range(30_000)))
    with open_source(str(path), ReadOptions(target="y")) as source:
        tracemalloc.start()
        count = sum(1 for _ in source)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert count == 30_000
    assert peak < 200_000


def test_single_text_column_of_saved_schema_is_not_split_at_spaces(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("note,team\ncall me back,sales\nwhere is it,shipping\n")
    with open_source(str(path), ReadOptions(target="team")) as source:
        schema_state = source.schema.to_state()
    notes = ["please call me back", "where is my order", "hello, is it late"]
    path.write_text(f'note\n{notes[0]}\n{notes[1]}\n"{notes[2]}"\n')
    with open_source(str(path), ReadOptions(learned=schema_state)) as source:
        assert [x for x, *_ in source] == [{"note": note} for note in notes]
