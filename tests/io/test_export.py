"""Export to LIBSVM's model format, checked against LIBSVM's `svm-predict`."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner
from river import preprocessing

import streamsvm
from streamsvm import SVC, SVR, LargeMarginClassifier, NuSVC, NuSVR, OneClassSVM
from streamsvm.cli import main
from streamsvm.io.export import export
from tests.cli.test_cli import read_csv_column


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def make_dataset(n_classes, count=150, seed=0):
    """Return X and y, with a regression target if `n_classes` is 0.

    The columns differ in scale. One is all zeros, and one is mostly zeros. The labels first appear in
    unsorted order.
    """
    rng = np.random.default_rng(seed)
    y = (2 - np.arange(count)) % max(n_classes, 1)
    X = (rng.normal(size=(count, 5)) + 2 * np.eye(5)[y + 1]) * [0, 1, 3, 0.5, 1] + [0, 5, -2, 0, 0]
    X[:, 4] *= rng.random(count) < 0.3
    return X, 3 * y - 1 if n_classes else X[:, 1] - np.sin(X[:, 2])


def format_libsvm_rows(X, y):
    entries = (" ".join(f"{j}:{value!r}" for j, value in enumerate(row, 1) if value) for row in X.tolist())
    return "".join(f"{label} {row}\n" for label, row in zip(y, entries, strict=True))


def predict_with_libsvm(directory, X, range_file):
    if not (shutil.which("svm-predict") and shutil.which("svm-scale")):
        pytest.skip("LIBSVM's tools are not installed")
    query_path = directory / "queries"
    query_path.write_text(format_libsvm_rows(X, [0] * len(X)))
    if range_file:
        query_path.write_bytes(subprocess.check_output(["svm-scale", "-r", range_file, query_path]))
    subprocess.run(["svm-predict", "-q", query_path, "model", "predicted"], check=True)
    return np.loadtxt("predicted")


def invoke_command(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
@pytest.mark.parametrize(
    ("model_class", "n_classes"),
    [(SVC, 2), (SVC, 4), (NuSVC, 3), (LargeMarginClassifier, 2), (SVR, 0), (NuSVR, 0), (OneClassSVM, 0)],
)
def test_svm_predict_on_exported_model_matches_predict_many(
    working_directory, model_class, n_classes, kernel, standardize
):
    (X, y), queries = make_dataset(n_classes), make_dataset(n_classes, seed=1)[0]
    model = model_class(kernel=kernel, degree=2, coef0=1.0, standardize=standardize, window=120)
    model.learn_many(*((X,) if model_class is OneClassSVM else (X, y)))
    range_file = export(model, "model").range_file
    assert (range_file is not None) == standardize == (working_directory / "model.range").exists()
    libsvm_predictions = predict_with_libsvm(working_directory, queries, range_file)
    if model_class is OneClassSVM:
        values = model.decision_many(queries)
        is_nonzero = np.abs(values) > 1e-9  # On centered data, a linear one-class model is 0 everywhere.
        assert libsvm_predictions[is_nonzero].tolist() == np.sign(values[is_nonzero]).tolist()
    else:
        # svm-scale writes only six significant digits.
        assert libsvm_predictions == pytest.approx(
            model.predict_many(queries), abs=1e-3 if standardize else 1e-8
        )


@pytest.mark.parametrize("multiclass", ["ovo", "ovr", "dag"])
def test_export_omits_class_evicted_from_window(working_directory, multiclass):
    X, y = make_dataset(2)
    model = SVC(window=100, multiclass=multiclass)
    model.learn_many(X, np.where(np.arange(150) < 20, 0, y))
    assert export(model, "model").labels == {-1: -1, 2: 2}
    assert predict_with_libsvm(working_directory, X, None).tolist() == model.predict_many(X).tolist()


def test_export_handles_missing_values_and_zero_support_vectors(working_directory):
    X, y = make_dataset(0)
    for model in (SVR(), SVR(epsilon=100.0)):
        model.learn_many(np.where(np.eye(150, 5), np.nan, X), y)
        export(model, "model")
        assert predict_with_libsvm(working_directory, X, None) == pytest.approx(model.predict_many(X))
    assert model.n_support == 0


def test_export_command_preserves_libsvm_feature_indices(working_directory):
    X, y = make_dataset(3)
    (working_directory / "train").write_text(format_libsvm_rows(X, y))
    invoke_command("run", "train", "--model", "svc", "--checkpoint", "m.svm")
    result = invoke_command("export", "m.svm", "model", "--json")
    assert json.loads(result.stdout) == {"model_file": "model", "range_file": None}
    predictions = list(
        map(int, read_csv_column(invoke_command("predict", "m.svm", "train").stdout, "prediction"))
    )
    assert predict_with_libsvm(working_directory, X, None).tolist() == predictions


def test_export_command_numbers_table_columns_in_order(working_directory):
    X, y = make_dataset(2)
    rows = "".join(
        f"{a},{'yes' if label > 0 else 'no'},{b}\n" for (a, b), label in zip(X[:, 1:3], y, strict=True)
    )
    (working_directory / "train.csv").write_text("width,label,depth\n" + rows)
    invoke_command("run", "train.csv", "--target", "label", "--model", "svc", "--checkpoint", "m.svm")
    failed_result = invoke_command("export", "m.svm", "model")
    assert (failed_result.exit_code, "--number-labels" in failed_result.stderr) == (2, True)
    result = json.loads(invoke_command("export", "m.svm", "model", "--number-labels", "--json").stdout)
    assert (result["features"], result["labels"]) == ({"width": 1, "depth": 2}, {"no": 0, "yes": 1})
    predictions = streamsvm.load("m.svm").predict_many([{"width": a, "depth": b} for a, b in X[:, 1:3]])
    assert (
        predict_with_libsvm(working_directory, X[:, 1:3], result["range_file"]).tolist()
        == (predictions == "yes").tolist()
    )


def test_export_command_does_not_overwrite_checkpoint():
    streamsvm.save(SVC(), "m.svm")
    assert "would overwrite" in invoke_command("export", "m.svm", "m.svm").stderr


@pytest.mark.parametrize(
    ("make_model", "x", "labels", "expected_error"),
    [
        (lambda: SVC(kernel="laplacian"), {}, [0, 1], "the laplacian kernel"),
        (lambda: SVC(kernel=np.dot), {}, [0, 1], "a kernel function"),
        (lambda: SVC(multiclass="ovr"), {}, [0, 1, 2], "multiclass='ovr'"),
        (lambda: SVC(multiclass="dag"), {}, [0, 1, 2], "multiclass='dag'"),
        (SVC, {}, [], "no samples"),
        (SVC, {}, [1, 1], "one class"),
        (SVC, {}, [0.5, 1], "the label 0.5"),
        (SVC, {}, [0, 2**40], "the label 1099511627776"),
        (SVC, {"colour": "red"}, [0, 1], "the categories of 'colour'"),
        (SVC, {"9999999999": 1.0}, [0, 1], "too large"),
        (lambda: SVC(standardize=True), {"0": 1.0}, [0, 1], "feature 0"),
        (lambda: preprocessing.StandardScaler() | SVC(), {}, [0, 1], "Pipeline"),
        (streamsvm.AutoSVC, {}, [0, 1], "AutoSVC"),
    ],
)
def test_export_rejects_unsupported_model_and_writes_nothing(
    working_directory, make_model, x, labels, expected_error
):
    model = make_model()
    for step, label in enumerate(labels):
        model.learn_one({"1": float(step), **x}, label)
    with pytest.raises((ValueError, TypeError), match=expected_error):
        export(model, "model")
    assert list(working_directory.iterdir()) == []


@pytest.mark.parametrize(
    ("model_class", "n_classes"), [(SVC, 2), (SVC, 4), (NuSVC, 3), (SVR, 0), (NuSVR, 0), (OneClassSVM, 0)]
)
def test_linear_export_has_one_vector_per_problem_and_tolerates_large_offset(
    working_directory, model_class, n_classes
):
    (X, y), queries = make_dataset(n_classes), make_dataset(n_classes, seed=1)[0]
    X[:, 1] += 1.7e9
    queries[:, 1] += 1.7e9
    model = model_class(kernel="linear")
    model.learn_many(*((X,) if model_class is OneClassSVM else (X, y)))
    export(model, "model")
    assert (
        f"total_sv {max(n_classes * (n_classes - 1) // 2, 1)}\n" in (working_directory / "model").read_text()
    )
    predictions = (
        np.sign(model.decision_many(queries)) if model_class is OneClassSVM else model.predict_many(queries)
    )
    assert len(set(predictions)) > 1
    assert predict_with_libsvm(working_directory, queries, None) == pytest.approx(predictions, abs=1e-5)


def test_feature_indices_count_trailing_zeros_of_vector(tmp_path):
    model = SVC()
    model.learn_many([{"v": [1.0, 0.0], "z": 1.0}, {"v": [2.0, 0.0], "z": 3.0}], [0, 1])
    assert export(model, tmp_path / "model").features == {"v.0": 1, "v.1": 2, "z": 3}
