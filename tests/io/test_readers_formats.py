"""The readers of LIBSVM files, JSON Lines, ARFF and River's data sets."""

from collections import Counter
from datetime import datetime

import pytest

from streamsvm.io.options import ReadOptions
from streamsvm.io.source import open_source
from tests.data import get_data_path
from tests.source_files import write_and_read_samples, write_and_read_source

ARFF_HEADER = """\
% A comment
@RELATION things
@attribute 'the size' REAL
@attribute colour {red, 'sky, blue', "it's"}
@attribute note string
@attribute class {0,1}
@data
"""


def test_libsvm_reader_accepts_all_line_forms(tmp_path):
    lines = "# about\n+1 0:1 3:-2.5e1 \n\n-1\tqid:7  03:1 # note\n1.0\n2:1\n-1 0:1 3:1\n1 2:? 3:nan\n"
    assert write_and_read_samples(tmp_path, lines) == [
        ({"0": 1.0, "3": -25.0}, 1),
        ({"3": 1.0}, -1),
        ({}, 1),
        ({"2": 1.0}, None),
        ({"0": 1.0, "3": 1.0}, -1),
        ({"2": None, "3": None}, 1),
    ]


def test_libsvm_reader_drops_ignored_feature(tmp_path):
    assert write_and_read_samples(tmp_path, "1 1:5 2:6\n", ignore=("1",)) == [({"2": 6.0}, 1)]


def test_jsonl_reader_preserves_types_and_flattens_objects(tmp_path):
    lines = (
        '{"a": 1, "on": true, "in": {"b": [2, null]}, "y": "p"}\n\n'
        '{"a": "2.5", "on": false, "new": "red", "y": null}\n{"a": NaN}\n'
    )
    assert write_and_read_samples(tmp_path, lines, target="y") == [
        ({"a": 1, "on": True, "in.b": [2, None]}, "p"),
        ({"a": 2.5, "on": False, "new": "red"}, None),
        ({"a": None}, None),
    ]


def test_format_detection_distinguishes_json_array_from_jsonl(tmp_path):
    source, rows = write_and_read_source(tmp_path, '[\n{"a": 1}\n]')
    assert (source.format, rows[0][0]) == ("json", {"a": 1})


def test_arff_reader_accepts_dense_and_sparse_rows(tmp_path):
    rows = "1.5, 'sky, blue', 'a \\'b\\' 5%', 1 % note\n?,\"it's\",?,0\n{0 2, 1 'sky, blue'}\n{3 1}\n"
    assert write_and_read_samples(tmp_path, ARFF_HEADER + rows) == [
        ({"the size": 1.5, "colour": "sky, blue", "note": "a 'b' 5%"}, "1"),
        ({"the size": None, "colour": "it's", "note": None}, "0"),
        ({"the size": 2.0, "colour": "sky, blue"}, "0"),
        ({"the size": 0.0, "colour": "red"}, "1"),
    ]


@pytest.mark.parametrize(
    ("values", "row"),
    [
        ("{left,'far right'}", "1.5,'far right',"),
        ("{left,'far right'}", "1.5\t'far right'"),
        ("{left,'far right'}", "1.5   'far right' % a, b"),
        ("{left 'far right'}", "1.5, 'far right'"),
        ("{left,'far right',}", "1.5,'far right'"),
        ("{left,far right}", "1.5,far right"),
        ("{left,'far right'} % was {a,b}", "{0 1.5, 1 'far right'} % not {0 2}"),
        ("{left,'far right'}", "{0 1.5 1 'far right',}"),
    ],
)
def test_arff_reader_splits_values_like_weka(tmp_path, values, row):
    content = f"@relation r\n@attribute size numeric\n@attribute side {values}\n@data\n{row}\n"
    assert write_and_read_samples(tmp_path, content) == [({"size": 1.5}, "far right")]


@pytest.mark.parametrize(
    ("pattern", "cell"),
    [
        ("", "2024-03-01T21:30:00"),
        ('"dd/MM/yyyy HH:mm"', '"01/03/2024 21:30"'),
        ("'MM-dd-yy h:mm a' % American", "'03-01-24 9:30 PM'"),
        ("yyyyMMddHHmm", "202403012130"),
        ("\"d MMM yyyy'T'HH.mm\"", "'1 Mar 2024T21.30'"),
    ],
)
def test_arff_reader_parses_date_with_declared_format(tmp_path, pattern, cell):
    content = f"@relation r\n@attribute at date {pattern}\n@attribute y numeric\n@data\n{cell},1\n?,2\n"
    assert write_and_read_samples(tmp_path, content) == [
        ({"at": datetime(2024, 3, 1, 21, 30)}, 1),
        ({"at": None}, 2),
    ]


def test_arff_nominal_attributes_are_always_categories(tmp_path):
    content = "@relation r\n@attribute n {1,2}\n@attribute y {AA,Aa}\n@data\n1,AA\n2,Aa\n"
    source, rows = write_and_read_source(tmp_path, content)
    assert source.schema.feature_types == {"n": "category"}
    assert [y for _, y, _, _ in rows] == ["AA", "Aa"]


VALID_CONTENT = {
    "libsvm": "1 1:1 2:1\n" * 2,
    "jsonl": '{"a": 1, "y": 0}\n' * 2,
    "arff": ARFF_HEADER + "1,red,a,0\n" * 2,
}


@pytest.mark.parametrize(
    ("format", "line", "expected_error"),
    [
        ("libsvm", "1 1:x", "expected index:number, found '1:x'"),
        ("libsvm", "1 1:1 2", "expected index:number, found '2'"),
        ("libsvm", "1 -1:1", "expected index:number"),
        ("libsvm", "1 1:1 1:1", "index appears twice"),
        ("libsvm", "1 1:inf", "not a finite number"),
        ("libsvm", "1,2 1:1", "one label"),
        ("jsonl", '{"a": 1', "complete JSON object"),
        ("jsonl", "[1]", "one JSON object"),
        ("jsonl", '{"a": 1e999}', "not a finite number"),
        ("jsonl", '{"a": "many"}', "'many' is not a number"),
        pytest.param("jsonl", '{"a":' * 100_000, "nested too deeply", id="deep"),
        ("arff", "1,red,a", "expected 4 values, found 3"),
        ("arff", "1,green,a,0", "'green' is not among the declared values"),
        ("arff", "1,'red,a,0", "quote"),
        ("arff", "{9 1}", "index under 4"),
        ("arff", "1,red,a,0,{2}", "weights in braces"),
        ("arff", "{0 1}, {2}", "weights in braces"),
        ("arff", "1,,red,a,0", "expected 4 values, found 5"),
        ("jsonl", '{"a": 1, "v": [1e999]}', "not finite"),
    ],
)
def test_invalid_line_raises_with_line_number_or_is_skipped(tmp_path, format, line, expected_error):
    content = VALID_CONTENT[format] + line + "\n"
    line_number = content.count("\n")
    with pytest.raises(ValueError, match=f"line {line_number}: .*{expected_error}"):
        write_and_read_source(tmp_path, content)
    source, rows = write_and_read_source(tmp_path, content, skip_bad_rows=True)
    assert (source.format, len(rows), source.diagnostics.n_skipped) == (format, 2, 1)


def test_river_source_preserves_dates():
    with open_source("river:airlinepassengers") as source:
        assert next(iter(source))[:2] == ({"month": datetime(1949, 1, 1)}, 112)
        assert source.row_count == 144


@pytest.mark.parametrize(("name", "expected_error"), [("Banana", "Bananas"), ("Yeast", "several targets")])
def test_open_source_rejects_unknown_or_multi_target_river_dataset(name, expected_error):
    with pytest.raises(ValueError, match=expected_error), open_source(f"river:{name}"):
        pass


@pytest.mark.parametrize(
    ("name", "target", "class_counts", "n_features", "n_missing"),
    [
        ("files/heart_scale", None, {-1: 150, 1: 120}, 13, 0),
        ("files/svmguide1", None, {0: 1089, 1: 2000}, 4, 0),
        ("files/agaricus.txt.test", None, {0: 835, 1: 776}, 116, 0),
        ("files/svmlight_classification.txt", None, {1: 2, 2: 2, 3: 1, 4: 1}, 7, 0),
        ("files/sample_judgments_wfeatures.txt", None, {0: 14, 3: 8, 4: 3}, 2, 0),
        ("files/winequality-red.csv", "quality", {3: 10, 4: 53, 5: 681, 6: 638, 7: 199, 8: 18}, 11, 0),
        ("files/bank.csv", "y", {"no": 4000, "yes": 521}, 16, 0),
        ("files/breast-cancer-wisconsin.data", "11", {2: 458, 4: 241}, 10, 16),
        ("files/titanic_train.csv", "Survived", {0: 549, 1: 342}, 10, 866),
        ("files/credit-g.arff", None, {"good": 700, "bad": 300}, 20, 0),
        ("files/penguins.jsonl", "species", {"Adelie": 152, "Gentoo": 124, "Chinstrap": 68}, 6, 19),
        ("files/titanic.parquet", "Survived", {0: 549, 1: 342}, 10, 866),
        ("files/cars.json", "Origin", {"USA": 254, "Japan": 79, "Europe": 73}, 8, 14),
        ("sms.tsv", "1", {"ham": 4827, "spam": 747}, 1, 0),
    ],
)
def test_real_files_need_only_target_option(name, target, class_counts, n_features, n_missing):
    with open_source(str(get_data_path(name)), ReadOptions(target=target)) as source:
        rows = list(source)
    assert Counter(y for _, y, _, _ in rows) == class_counts
    assert len({feature for x, *_ in rows for feature in x}) == n_features
    assert sum(value is None for x, *_ in rows for value in x.values()) == n_missing
