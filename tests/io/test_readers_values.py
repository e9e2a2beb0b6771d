"""Parsing of dates, text, vectors, labels and missing values, in files and in messages."""

import json
import re
from datetime import datetime, time, timedelta

import numpy as np
import pytest

import streamsvm
from streamsvm import SVC, SVR
from streamsvm.io import checkpoint
from streamsvm.io.options import ReadOptions
from streamsvm.io.read.diagnostics import MAX_HEAD_ROWS
from streamsvm.io.source import open_source
from streamsvm.streaming.consuming import consume
from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator
from streamsvm.streaming.many import FileStream, evaluate_many
from streamsvm.streaming.saved_model import read_saved_model
from tests.cli.test_cli import invoke_command, read_csv_column, run_json_command
from tests.source_files import write_and_read_samples, write_and_read_source


def make_date_table(*cells):
    return "at,x,y\n" + "".join(f"{cell},1,a\n" for cell in cells)


def read_dates(directory, content, **options):
    return [x["at"] for x, _ in write_and_read_samples(directory, content, target="y", **options)]


def consume_messages(messages, model, **options):
    """Consume `messages`, and return the processor and the reasons of its dead letters."""
    dead_letters = []
    processor = consume(messages, model, target="y", on_dead_letter=dead_letters.append, **options)
    return processor, [dead_letter["reason"] for dead_letter in dead_letters]


# Dates.


@pytest.mark.parametrize(
    ("cells", "expected_first"),
    [
        (["2017-12-01", "2017-12-02"], datetime(2017, 12, 1)),
        (["1949-01", "1949-02"], datetime(1949, 1, 1)),
        (["01/12/2017", "13/12/2017"], datetime(2017, 12, 1)),
        (["01/12/2017 9:30", "01/13/2017 9:30"], datetime(2017, 1, 12, 9, 30)),
        (["1 Dec 2017", "2 Dec 2017"], datetime(2017, 12, 1)),
    ],
)
def test_dates_are_parsed_as_features_and_as_times(tmp_path, cells, expected_first):
    assert read_dates(tmp_path, make_date_table(*cells))[0] == expected_first
    assert write_and_read_source(tmp_path, make_date_table(*cells), target="y", time="at")[1][0][2] == {
        "t": expected_first
    }


def test_times_of_day_are_parsed_with_missing_values(tmp_path):
    assert read_dates(tmp_path, make_date_table("09:30", "-", "21:00:05")) == [
        time(9, 30),
        None,
        time(21, 0, 5),
    ]


@pytest.mark.parametrize("options", [{}, {"time": "at"}])
@pytest.mark.parametrize("cells", [("01/12/2017", "02/12/2017"), ("13/12/2017", "12/13/2017")])
def test_ambiguous_date_order_requires_option(tmp_path, cells, options):
    with pytest.raises(ValueError, match=f"'{cells[0]}' in column 'at'.*--date-order"):
        write_and_read_source(tmp_path, make_date_table(*cells), target="y", **options)


def test_date_order_comes_from_option_or_saved_schema(tmp_path):
    assert read_dates(tmp_path, make_date_table("01/12/2017"), date_order="month-first") == [
        datetime(2017, 1, 12)
    ]
    schema_state = write_and_read_source(tmp_path, make_date_table("13/12/2017"), target="y")[
        0
    ].schema.to_state()
    assert read_dates(tmp_path, make_date_table("01/12/2017"), learned=schema_state) == [
        datetime(2017, 12, 1)
    ]


@pytest.mark.parametrize(
    ("invalid_cell", "expected_error"),
    [("12/13/2017", "is not day-first"), ("31/02/2017", "is not a date"), ("soon", "is not a date")],
)
def test_row_contradicting_inferred_date_format_is_invalid(tmp_path, invalid_cell, expected_error):
    with pytest.raises(
        ValueError, match=f"line {MAX_HEAD_ROWS + 2}: column 'at': '{invalid_cell}' {expected_error}"
    ):
        write_and_read_source(
            tmp_path, make_date_table(*["13/12/2017"] * MAX_HEAD_ROWS, invalid_cell), target="y"
        )


def test_ambiguous_dates_in_messages_require_date_order(caplog):
    messages = [{"at": "01/12/2017", "y": "a"}, {"at": "12/13/2017", "y": "b"}]
    processor, [reason] = consume_messages(messages, SVC(), date_order="day-first")
    assert "'12/13/2017' is not day-first" in reason
    assert processor.model.columns.keys() == {"at"}
    assert consume_messages(messages, SVC())[1] == []  # The second date shows the order.
    assert "--date-order" in caplog.text


# Declared feature types.


def test_schema_declares_types_only_for_numeric_looking_or_listed_columns(tmp_path):
    rows = (
        '2,red,call me now,"[1, 2]",7,a\nmore,blue,645,"[3, 4]",8,b\n' * 5
        + '4,red,see you soon,"[5, 6]",9,a\n'
    )
    content = "doors,colour,note,location,zip,y\n" + rows
    assert write_and_read_source(tmp_path, content, target="y")[0].schema.feature_types == {
        "doors": "category"
    }
    source, _ = write_and_read_source(
        tmp_path, content, target="y", categorical=("zip", "y"), text=("colour",)
    )
    assert source.schema.feature_types == {"doors": "category", "zip": "category", "colour": "text"}


def test_consume_passes_declared_feature_types_to_model():
    messages = [{"zip": 10 + n % 2, "note": f"room {n % 2}", "y": n % 2} for n in range(20)]
    processor, _ = consume_messages(messages, SVC(), categorical=["zip"], text=["note"])
    assert processor.model.columns == {"note": "text", "zip": "category"}


def test_run_compare_and_evaluate_many_pass_declared_categories_to_models(tmp_path):
    """As numbers, the codes are too close together for the default kernel to separate them."""
    codes = np.random.default_rng(0).choice([1, 2, 3, 4, 5, 6, 1000], 400)
    table = tmp_path / "codes.csv"
    table.write_text("code,y\n" + "".join(f"{code},{code % 2}\n" for code in codes))
    options = [table, "--target", "y", "--model", "svc"]
    assert run_json_command("run", *options)["accuracy"] < 0.8
    assert run_json_command("run", *options, "--categorical", "code")["accuracy"] > 0.95
    comparison = run_json_command("compare", *options, "--categorical", "code", "--metric", "accuracy")
    assert comparison["params"]["kinds"] == {"code": "category"}
    [outcome] = evaluate_many({"svc": SVC()}, {"codes": FileStream(table, target="y", categorical=("code",))})
    assert outcome.scores["accuracy"] > 0.95


def test_predict_reads_declared_categories_of_saved_model_verbatim(tmp_path):
    model = SVC(kinds={"zip": "category"})
    model.learn_many([{"zip": "01234"}, {"zip": "1234"}], ["east", "west"])
    streamsvm.save(model, tmp_path / "m.svm")
    output = invoke_command("predict", tmp_path / "m.svm", "-", input="zip\n01234\n1234\n").stdout
    assert read_csv_column(output, "prediction") == ["east", "west"]


def test_inspect_reports_usage_of_each_column(tmp_path):
    start = datetime(2024, 1, 1)
    lines = ["id,at,size,zip,note,location,ticket,unused,y"]
    for n in range(100):
        note = f"{['call me', 'see you'][n % 2]} in {n % 50} minutes"
        lines.append(f'{n},{start + n * timedelta(days=1)},{n % 7},{n % 3},{note},"[{n}, 1]",T{n},1,{n % 2}')
    options = ["--target", "y", "--model", "svc", "--categorical", "zip", "--ignore", "unused"]
    result = invoke_command("run", "-", *options, "--checkpoint", tmp_path / "m.svm", input="\n".join(lines))
    assert result.exit_code == 0
    assert "FeatureWarning" not in result.stderr
    assert "Warning: column 'ticket' is left out" in result.stderr
    assert re.search(r"^  note +text$", result.stdout, re.MULTILINE)
    columns = run_json_command("inspect", tmp_path / "m.svm")["columns"]
    assert columns.pop("ticket").startswith("left out: most of its values occur only once")
    assert columns == {
        "at": "date",
        "size": "number",
        "zip": "category",
        "note": "text",
        "location": "vector",
        "y": "target",
        "id": "left out: it looks like a row id",
        "unused": "left out: it is ignored",
    }


# Messages.


def generate_mixed_type_samples(count):
    rng = np.random.default_rng(0)
    for n in range(count):
        x = {
            "at": datetime(2024, 1, 13) + n * timedelta(hours=31),
            "note": " ".join(rng.choice(["win", "call", "now", "lunch", "soon"], 3)),
            "location": [float(rng.normal()), None if n % 5 == 4 else 1.0],
        }
        yield x, n % 2


def test_checkpoint_preserves_pending_samples_with_mixed_types(tmp_path):
    events = list(generate_mixed_type_samples(20))
    reference = SVC(standardize=True)
    for x, y in events:
        reference.learn_one(x, y)
    options = {"id": "id", "date_order": "day-first", "checkpoint": tmp_path / "state.svm"}
    unlabelled = [x | {"id": n, "at": f"{x['at']:%d/%m/%Y %H:%M}"} for n, (x, _) in enumerate(events)]
    consume_messages(unlabelled, SVC(standardize=True), **options)
    labels = [{"id": n, "y": y} for n, (_, y) in enumerate(events)]
    processor, reasons = consume_messages(labels, SVC(standardize=True), **options)
    assert not reasons
    queries = [x for x, _ in events]
    np.testing.assert_allclose(
        processor.model.decision_many(queries), reference.decision_many(queries), atol=1e-6
    )


def test_mixed_type_messages_are_parsed_after_erasure():
    messages = [x | {"id": n, "y": y} for n, (x, y) in enumerate(generate_mixed_type_samples(70))]
    processor, reasons = consume_messages(
        [*messages[:60], {"_op": "forget", "id": 3}, *messages[60:]], SVC(), id="id"
    )
    assert not reasons
    assert processor.model.columns == {"at": "date", "note": "text", "location": "vector"}


# Labels and missing values.


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([True, "true", "FALSE", False], [False, True]),
        ([1, "1", "2", 2.0], [1, 2]),
        (["high", "high.", "Low", "low"], ["Low", "high"]),
        (["a", "A", "x007", "x7"], ["A", "a", "x007", "x7"]),
    ],
)
def test_label_spellings_map_to_one_class(tmp_path, labels, classes):
    records = [{"x": n, "y": label} for n, label in enumerate(labels)]
    rows = write_and_read_samples(tmp_path, "\n".join(map(json.dumps, records)), target="y")
    assert sorted({y for _, y in rows}) == classes
    assert len(consume_messages(records, SVC())[0].model.classes) == len(classes)


@pytest.mark.parametrize(
    ("saved_labels", "input_labels"),
    [(["high", "low"], ["high.", "LOW"]), (["true", "false"], ["True", "False"]), (["1", "2"], ["1", "2.0"])],
)
def test_saved_model_keeps_its_label_spellings(tmp_path, saved_labels, input_labels):
    path = tmp_path / "m.svm"
    model = SVC()
    model.learn_many([{"x": 0}, {"x": 1}], saved_labels)
    streamsvm.save(model, path)
    table = f"x,y\n0,{input_labels[0]}\n1,{input_labels[1]}\n"
    assert (
        invoke_command(
            "run", "-", "--target", "y", "--from", path, "--checkpoint", path, input=table
        ).exit_code
        == 0
    )
    assert streamsvm.load(path).classes == sorted(saved_labels)
    assert consume_messages([{"x": 0, "y": label} for label in input_labels], model)[
        0
    ].model.classes == sorted(saved_labels)


def test_merged_labels_produce_warning_unless_target_is_categorical(tmp_path):
    table = "x,y\n1,AA\n2,Aa\n"
    assert (
        "'Aa' is merged with 'AA'"
        in write_and_read_source(tmp_path, table, target="y")[0].diagnostics.warnings[0]
    )
    samples = write_and_read_samples(tmp_path, table, target="y", categorical=("y",))
    assert [y for _, y in samples] == ["AA", "Aa"]


def test_consume_parses_string_targets_for_regressor():
    processor, reasons = consume_messages([{"x": n, "y": f"{n}.5"} for n in range(60)], SVR())
    assert (processor.model.n_samples, reasons) == (60, [])


@pytest.mark.parametrize(
    "content",
    ["x,y\n-999.0,a\n2.5,a\n", "x;y\n-999,00;a\n2,5;a\n", '{"x": -999.0, "y": "a"}\n{"x": 2.5, "y": "a"}'],
)
def test_numeric_missing_marker_matches_any_spelling(tmp_path, content):
    source, rows = write_and_read_source(tmp_path, content, target="y", missing=("-999",))
    assert [x["x"] for x, *_ in rows] == [None, 2.5]
    assert write_and_read_samples(tmp_path, content, learned=source.schema.to_state())[0][0] == {"x": None}


def test_list_valued_target_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="line 1: column 'y': the target must be one value"):
        write_and_read_source(tmp_path, '{"x": 1, "y": [1, 2]}', target="y")


# Schemas stored by earlier releases.

LEGACY_ROLES = {"target": "y", "id": None, "time": None, "weight": None, "ignored": []}


def test_legacy_schema_keeps_categories_and_flattened_lists(tmp_path):
    column_types = {
        "at": "text",
        "note": "text",
        "point.0": "number",
        "point.1": "number",
        "on": "text",
        "y": "text",
    }
    flat_rows = [
        {"at": f"0{n % 3 + 1}/12/2017", "note": f"call me {n % 2}", "point.0": n, "point.1": 1, "on": n < 4}
        for n in range(9)
    ]
    model = SVC(kinds={"at": "category", "note": "category"})
    model.learn_many(flat_rows, list("abbabaaba"))
    expected = model.decision_many(flat_rows)
    model.mutate({"kinds": None})  # The feature types must come from the stored schema alone.
    extra = {"layout": LEGACY_ROLES | {"kinds": column_types}, "loop": PrequentialEvaluator(model).to_state()}
    checkpoint.write_checkpoint(model, tmp_path / "old.svm", extra)
    nested_rows = [
        {"point": [x["point.0"], 1], **{name: x[name] for name in ("at", "note", "on")}} for x in flat_rows
    ]

    saved = read_saved_model(str(tmp_path / "old.svm"))
    source, rows = write_and_read_source(
        tmp_path, "\n".join(map(json.dumps, nested_rows)), learned=saved.schema_state
    )
    assert [x for x, *_ in rows] == flat_rows
    np.testing.assert_allclose(saved.model.decision_many(flat_rows), expected, atol=1e-6)
    assert [
        x
        for x, _ in write_and_read_samples(
            tmp_path, json.dumps(nested_rows), learned=source.schema.to_state()
        )
    ] == flat_rows


def test_legacy_schema_reads_river_dates_as_numbers():
    schema_state = LEGACY_ROLES | {"target": "target", "kinds": {"month": "number", "target": "number"}}
    with open_source("river:AirlinePassengers", ReadOptions(learned=schema_state)) as source:
        assert next(iter(source))[:2] == ({"month": -662688000.0}, 112)
