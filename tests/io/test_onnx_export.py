"""Export to ONNX, checked by running ONNX Runtime and comparing it with the model's own outputs."""

import datetime
import json
import math
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner

import streamsvm
from streamsvm import (
    SVC,
    SVR,
    AutoDetector,
    AutoSVC,
    AutoSVR,
    LargeMarginClassifier,
    NuSVC,
    NuSVR,
    OneClassSVM,
)
from streamsvm.cli import main
from streamsvm.io.export import export
from streamsvm.io.onnx import graph, serialize_model
from streamsvm.models.prediction_function import WeightedMember, describe_prediction_function
from streamsvm.models.prediction_function.functions import Embedding, LinearFunction
from tests.guarantees.partition_trees import apply_config, get_trained_model, learn_stream, make_data

# The documented tolerance is 1e-4 of the outputs' scale. A tighter one detects errors in minor terms too.
TOLERANCE = 1e-7
START = datetime.datetime(2019, 11, 3)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def make_table(row_count, n_classes, seed=0):
    """Return rows with every supported feature type and missing values, and their targets."""
    rng = np.random.default_rng(seed)
    rows, signals = [], []
    for _ in range(row_count):
        size, price, noise = rng.normal(size=3).tolist()
        shop = int(rng.integers(3))
        row = {
            "size": size,
            "price": 100 + 10 * math.exp(price),
            "shop": ["north", "south", "east"][shop],
            "city": f"city {rng.integers(25)}",
            "rooms": ["1", "2.5", "many"][rng.integers(3)],
            "day": START + datetime.timedelta(seconds=int(rng.integers(10**8))),
            "opens": datetime.time(int(rng.integers(24)), 30),
            "point": [float(rng.normal()), math.nan if rng.random() < 0.1 else noise, 0.0],
        }
        signals.append(
            math.sin(2 * size) + 0.5 * price + 0.4 * shop + (row["day"].weekday() > 4) + 0.1 * noise
        )
        rows.append({name: None if rng.random() < 0.08 else value for name, value in row.items()})
    if not n_classes:
        return rows, signals
    ranks = np.argsort(np.argsort(signals)) * n_classes // row_count
    return rows, [f"class {rank}" for rank in ranks]


def make_queries():
    """Return new rows, including unseen categories, outliers and a row without values."""
    rows, _ = make_table(40, 0, seed=1)
    changes = [
        {"shop": "west"},
        {"shop": "N/A", "city": "elsewhere"},
        {"shop": "8", "rooms": "-3e-1"},
        {"size": -40.0, "price": 1e4},
        {"point": [0.5, 1.0, 8.0]},
        {"point": [0.5, 1.0, -0.3]},
        dict.fromkeys(rows[0]),
    ]
    return rows + [row | change for row, change in zip(rows, changes, strict=False)]


def convert_value(value, graph_input):
    if graph_input.type == "tensor(string)":
        return "" if value is None else str(value)
    if isinstance(value, datetime.datetime):
        return (value if value.tzinfo else value.replace(tzinfo=datetime.UTC)).timestamp()
    if isinstance(value, datetime.time):
        return 3600.0 * value.hour + 60 * value.minute
    return np.full(graph_input.shape[1:], math.nan) if value is None else value


def run_onnx(source, rows):
    """Return the outputs by name of the ONNX model `source`, for `rows` of feature values."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    feed = {
        item.name: np.array(
            [convert_value(row[item.name], item) for row in rows],
            dtype=object if item.type == "tensor(string)" else float,
        ).reshape(len(rows), *item.shape[1:])
        for item in session.get_inputs()
    }
    return dict(zip((item.name for item in session.get_outputs()), session.run(None, feed), strict=True))


def assert_export_matches(model, rows):
    export(model, "model.onnx")
    onnx.checker.check_model("model.onnx", full_check=True)
    outputs = run_onnx("model.onnx", rows)
    expected = np.asarray(model.predict_many(rows))
    if hasattr(model, "classes"):
        assert list(outputs) == ["prediction", "probabilities"]
        np.testing.assert_allclose(outputs["probabilities"], model.predict_proba_many(rows), 0, TOLERANCE)
        assert outputs["prediction"].tolist() == expected.tolist()
    else:
        assert list(outputs) == ["prediction"]
        np.testing.assert_allclose(outputs["prediction"], expected, 0, TOLERANCE * np.abs(expected).max())
    return outputs


def fit_model(model, rows, targets):
    model.learn_many(rows, targets)
    return model


def list_kernels(model):
    return [member.kernel for member in model.members]


# Plain models.


@pytest.mark.parametrize(
    ("model", "n_classes"),
    [
        (SVC(), 2),
        (SVC(standardize=True, C=10), 4),
        (SVC(standardize=True, multiclass="ovr"), 2),
        (SVC(standardize=True, multiclass="ovr", kernel="laplacian"), 3),
        (SVC(standardize=True, multiclass="dag", C=10), 6),
        (SVC(standardize=True, kernel="linear", solver="linear"), 3),
        (NuSVC(standardize=True, kernel="poly", coef0=1.0, nu=0.3), 3),
        (LargeMarginClassifier(standardize=True), 2),
        (SVR(standardize=True), 0),
        (SVR(kernel="laplacian"), 0),
        (SVR(kernel="linear", C=0.01), 0),
        (SVR(epsilon=100.0), 0),
        (NuSVR(standardize=True, kernel="poly", degree=2), 0),
    ],
)
def test_plain_model_matches_onnx_runtime(model, n_classes):
    assert_export_matches(fit_model(model.clone(), *make_table(80, n_classes)), make_queries())


def test_export_includes_deferred_samples_and_erasures():
    rows, targets = make_table(60, 3)
    rows[7]["city"] = "secret city"
    model = learn_stream(SVC(standardize=True, update_every=25), rows, targets)
    model.forget(7)
    assert_export_matches(model, make_queries())
    assert b"secret" not in onnx.load("model.onnx").SerializeToString()


def test_evicted_class_has_zero_probability():
    rows, targets = make_data(AutoSVC, 40)
    model = learn_stream(SVC(window=30), rows, [-5, -5, *targets[2:]])
    assert not assert_export_matches(model, rows)["probabilities"][:, 0].any()


def test_rbf_kernel_is_accurate_for_widely_spread_samples():
    values = np.random.default_rng(0).uniform(0, 1e8, 30).tolist()
    model = fit_model(SVR(gamma=1.0, C=10), [{"a": value} for value in values], np.sin(values))
    assert_export_matches(model, [{"a": value + 0.7} for value in values])


@pytest.mark.parametrize("time_zone", [None, datetime.timezone(datetime.timedelta(hours=-5.5))])
def test_calendar_terms_match_across_leap_years_and_centuries(time_zone):
    rows = [
        {"day": datetime.datetime(year, month, day, hour, 59, 59, 500_000, time_zone)}
        for year in (1899, 1900, 1969, 2000, 2023, 2024, 2100)
        for month, day, hour in ((1, 1, 0), (2, 28, 23), (3, 1, 5), (12, 31, 23))
    ]
    model = fit_model(SVR(standardize=True, C=10), rows, np.sin(np.arange(len(rows))))
    assert_export_matches(model, rows)


def test_declared_category_is_never_parsed():
    rows = [{"code": code} for code in [7, 8, "NA", None] * 5]
    model = fit_model(SVR(kinds={"code": "category"}), rows, [0.0, 1.0, 2.0, 3.0] * 5)
    assert_export_matches(model, [*rows, {"code": 9}, {"code": "null"}])


@pytest.mark.parametrize("kinds", [None, {"shop": "category"}])
def test_none_and_not_a_time_are_missing_values(kinds):
    rows = [{"day": datetime.date(2024, 3, 1 + index), "shop": "abc"[index % 3]} for index in range(9)]
    missing_row = {"day": None, "shop": None}
    model = fit_model(SVR(kinds=kinds, standardize=True), [*rows, missing_row], list(range(10)))
    export(model, "model.onnx")
    feed = {"day": np.array(["NaT"], "datetime64[s]").astype(float), "shop": np.array([None], dtype=object)}
    (actual,) = onnxruntime.InferenceSession("model.onnx").run(None, feed)
    assert actual[0] == pytest.approx(model.predict_one(missing_row))


def test_boolean_declared_as_category_is_number_input():
    rows = [{"flag": True}, {"flag": False}]
    assert_export_matches(fit_model(SVR(kinds={"flag": "category"}), rows, [1.0, 0.0]), rows)


@pytest.mark.parametrize(
    ("labels", "dtype"), [([True, False], bool), ([7, -1], np.int64), ([0.5, 2], float), (["é", "b"], object)]
)
def test_prediction_has_type_of_labels(labels, dtype):
    rows = [{"a": 0.0}, {"a": 1.0}]
    assert assert_export_matches(fit_model(SVC(), rows, labels), rows)["prediction"].dtype == dtype
    assert json.loads(onnx.load("model.onnx").metadata_props[0].value) == sorted(labels)


def test_number_labels_exports_class_indices():
    rows = [{"a": 0.0}, {"a": 1.0}]
    assert export(fit_model(SVC(), rows, [(2, 1), (1, 2)]), "model.onnx", number_labels=True).classes == [
        (1, 2),
        (2, 1),
    ]
    assert run_onnx("model.onnx", rows)["prediction"].tolist() == [1, 0]


def test_inputs_follow_features_and_omit_time_feature():
    rows = [{"a": 1.0, "b": "x", "_0": 2.0, "t": 1}, {"a": 2.0, "b": "y", "_0": 1.0, "t": 2}]
    model = fit_model(SVR(time_feature="t"), rows, [0.0, 1.0])
    assert list(export(model, "model.ONNX", features=["t", "b", "zero"]).inputs) == ["b", "zero", "_0", "a"]
    query = rows[0] | {"zero": 0.5}
    assert run_onnx("model.ONNX", [query])["prediction"] == pytest.approx([model.predict_one(query)])


def test_array_columns_are_named_by_index():
    X = np.random.default_rng(0).normal(size=(20, 2))
    model = fit_model(SVR(), X, X[:, 0])
    export(model, "model.onnx")
    outputs = run_onnx("model.onnx", [{"0": first, "1": second} for first, second in X])
    np.testing.assert_allclose(outputs["prediction"], model.predict_many(X), atol=TOLERANCE)


# Self-tuning models.


@pytest.mark.parametrize(
    ("model_class", "n_classes"),
    [
        pytest.param(AutoSVC, 2, marks=pytest.mark.long),
        (AutoSVC, 5),
        pytest.param(AutoSVR, 0, marks=pytest.mark.long),
    ],
)
def test_batch_fitted_trees_match_onnx_runtime(monkeypatch, model_class, n_classes):
    apply_config(monkeypatch)
    model = fit_model(model_class(), *make_table(420, n_classes))
    assert "partitioned_rbf" in list_kernels(model)
    assert_export_matches(model, make_queries())


@pytest.mark.parametrize("model_class", [pytest.param(AutoSVC, marks=pytest.mark.long), AutoSVR])
def test_streamed_members_match_onnx_runtime_in_any_batch_size(monkeypatch, model_class):
    apply_config(monkeypatch)
    model = get_trained_model(model_class)
    assert "partitioned_rbf" in list_kernels(model) and len(model.members) > 2
    rows, _ = make_data(model_class, 101, seed=5)
    assert_export_matches(model, rows[:1])
    assert {len(output) for output in run_onnx("model.onnx", []).values()} == {0}
    monkeypatch.setattr(graph, "_MAX_BATCH_VALUES", 400)
    monkeypatch.setattr(graph, "_MAX_BATCH_SIZE", 30)
    assert_export_matches(model, rows)


@pytest.mark.parametrize("thresholds", [[0.5], [-0.1, 0.3, 0.7]])
def test_leaves_that_lack_classes_match_onnx_runtime(monkeypatch, thresholds):
    apply_config(monkeypatch)
    rows, _ = make_data(AutoSVC, 260)
    model = learn_stream(AutoSVC(), rows, np.digitize([row["a"] for row in rows], thresholds).tolist())
    assert "partitioned_rbf" in list_kernels(model)
    assert_export_matches(model, rows)


def test_decision_thresholds_match_onnx_runtime():
    rows, targets = make_table(120, 6)
    labels = [{"class 0": "z", "class 5": "a"}.get(target, "m") for target in targets]
    model = learn_stream(AutoSVC(metric="balanced_accuracy"), rows, labels)
    assert describe_prediction_function(model).classification.thresholds.all()
    assert_export_matches(model, make_queries())


def test_identifier_values_are_not_stored():
    rows, targets = make_data(AutoSVR, 150)
    rows = [row | {"id": f"customer-{index}"} for index, row in enumerate(rows)]
    model = fit_model(AutoSVR(), rows, targets)
    assert_export_matches(model, [*rows[:5], rows[0] | {"id": "new"}])
    assert b"customer" not in onnx.load("model.onnx").SerializeToString()


def test_linear_function_of_warps_matches_interpolation():
    rows = [{"a": value, "b": value**2} for value in np.linspace(-2, 3, 11).tolist()]
    function = describe_prediction_function(fit_model(SVR(), rows, np.arange(11.0)))
    knots, knot_values = (
        np.array([[-1.0, 0.0, 2.0], [0.0, 1.0, 1.0]]),
        np.array([[1.0, 3.0, 2.0], [0.0, 1.0, 1.0]]),
    )
    embedding = Embedding(
        np.array([0, 0, 1]),
        np.zeros(3),
        np.zeros(3),
        np.ones(3),
        knots,
        knot_values,
        np.zeros(2),
        np.zeros((2, 0)),
    )
    member = WeightedMember(0.5, LinearFunction(embedding, np.array([[1.0], [2.0], [3.0]]), np.array([4.0])))
    outputs = run_onnx(serialize_model(function._replace(members=[member]), "additive", False), rows)
    a = np.linspace(-2, 3, 11)
    expected = 0.5 * (np.interp(a, knots[0], knot_values[0]) + 2 * a.clip(0, 1) + 3 * a**2 + 4)
    np.testing.assert_allclose(outputs["prediction"], expected)


# Errors.


def compute_dot_product(first, second):
    return float(np.dot(first, second))


TWO_ZONES = [
    datetime.datetime(2024, 1, 1, tzinfo=datetime.timezone(datetime.timedelta(hours=h))) for h in (1, 2)
]


@pytest.mark.parametrize(
    ("model", "name", "values", "labels", "expected_error"),
    [
        (SVC(kinds={"note": "text"}), "note", ["late", "on time"], [0, 1], "feature 'note' has free text"),
        (AutoSVC(), "tags", [["a"], ["b"]], [0, 1], "feature 'tags' has free text or tags"),
        (SVC(), "point", [[1.0, 2.0], "far"], [0, 1], "feature 'point' has both vectors and other values"),
        (SVC(), "day", TWO_ZONES, [0, 1], "feature 'day' has dates with several UTC offsets"),
        (SVR(), "prediction", [1.0, 2.0], [0, 1], "feature 'prediction' has a name that"),
        (
            SVC(kernel=compute_dot_product),
            "a",
            [1.0, 2.0],
            [0, 1],
            "kernel 'compute_dot_product' is a Python",
        ),
        (SVC(), "a", [1.0, 2.0], [0, "one"], "number_labels=True"),
        (SVC(), "a", [1.0, 2.0], [0, 0], "only one class"),
        (AutoSVR(), "a", [], [], "holds no samples"),
    ],
)
def test_unsupported_model_is_rejected_and_file_is_unchanged(
    working_directory, model, name, values, labels, expected_error
):
    path = working_directory / "model.onnx"
    path.write_text("previous")
    with pytest.raises(ValueError, match=expected_error):
        export(learn_stream(model.clone(), [{name: value} for value in values], labels), path)
    assert list(working_directory.iterdir()) == [path] and path.read_text() == "previous"


@pytest.mark.parametrize("model_class", [OneClassSVM, AutoDetector, streamsvm.AutoForecaster])
def test_unsupported_model_class_is_rejected(model_class):
    with pytest.raises(TypeError, match=f"{model_class.__name__} to ONNX"):
        export(model_class(), "model.onnx")


def test_model_beyond_size_limit_is_rejected(monkeypatch, working_directory):
    monkeypatch.setattr(graph, "MAX_MODEL_BYTES", 2000)
    with pytest.raises(ValueError, match="limit is 2 GiB"):
        export(fit_model(SVR(), *make_data(AutoSVR, 100)), "model.onnx")
    assert not list(working_directory.iterdir())


def test_missing_library_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ModuleNotFoundError, match='"onnx" extra'):
        export(SVC(), "model.onnx")


# The command.


def test_command_exports_fitted_checkpoint(working_directory):
    rows, targets = make_data(AutoSVC, 60, n_classes=2)
    lines = [f"{row['shop']},{row['b']},{row['a']},{'ny'[y]}" for row, y in zip(rows, targets, strict=True)]
    (working_directory / "table.csv").write_text("\n".join(["shop,b,a,label", *lines]))
    runner = CliRunner(catch_exceptions=False)
    assert runner.invoke(main, "fit table.csv --target label --checkpoint model.svm").exit_code == 0
    result = json.loads(runner.invoke(main, "export model.svm model.onnx --json").stdout)
    assert result == {
        "model_file": "model.onnx",
        "inputs": {"shop": "category, as string", "b": "number, as double", "a": "number, as double"},
        "classes": ["n", "y"],
    }
    expected = streamsvm.load("model.svm").predict_proba_many(rows)
    np.testing.assert_allclose(run_onnx("model.onnx", rows)["probabilities"], expected, atol=TOLERANCE)
