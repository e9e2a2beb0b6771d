"""Batch training and prediction, compared with scikit-learn-intelex and scikit-learn, on two threads."""

import time
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

import numpy as np
import sklearnex.svm
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel
from threadpoolctl import threadpool_limits

import streamsvm.sklearn
from benchmarks import common
from benchmarks.common import (
    filter_dataset_names,
    measure_seconds,
    print_table_header,
    print_table_row,
    print_target_check,
)

THREAD_COUNT = 2
# The C and gamma of each data set.
HYPERPARAMETERS = {
    "a9a": (1, 0.05),
    "ijcnn1": (32, 2.0),
    "letter": (8, 1 / 32),
    "usps": (8, "scale"),
    "elec2": (10, "scale"),
}


def load_binary_problem(name: str) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    (X, y), (C, gamma) = common.load_dataset(name), HYPERPARAMETERS[name]
    X = common.standardize_columns(X) if name == "elec2" else X
    return (
        X,
        common.binarize_labels(y),
        {"C": C, "gamma": 1 / (X.shape[1] * X.var()) if gamma == "scale" else gamma},
    )


def make_streamsvm_estimator(class_name: str, **params: Any) -> Any:
    """Create an adapter with scikit-learn's default `tol`."""
    return getattr(streamsvm.sklearn, class_name)(tol=1e-3, n_jobs=THREAD_COUNT, **params)


def measure_median_seconds(function: Callable[[], object]) -> float:
    """Return the median duration of up to nine calls, stopping after about four seconds."""
    time.sleep(0.5)  # The previous library's idle threads spin for a short time.
    times = [measure_seconds(function)]
    while len(times) < 9 and sum(times) < 4:
        times.append(measure_seconds(function))
    return float(np.median(times))


def measure_fit_seconds(model: Any, X: np.ndarray, y: np.ndarray) -> float:
    return measure_median_seconds(lambda: model.fit(X, y))


def measure_intelex_fits(
    class_name: str, X: np.ndarray, y: np.ndarray, **params: Any
) -> list[tuple[float, Any, np.ndarray]]:
    """Return the seconds, the fitted model and its input, for float32 and for float64."""
    fits = []
    for dtype in (np.float32, np.float64):
        model, points = getattr(sklearnex.svm, class_name)(n_jobs=THREAD_COUNT, **params), X.astype(dtype)
        fits.append((measure_fit_seconds(model, points, y), model, points))
    return fits


def compute_dual_objective(fitted: Any, gamma: float) -> float:
    beta, vectors = fitted.dual_coef_[0], fitted.support_vectors_
    blocks = np.array_split(np.arange(len(beta)), 20)
    quadratic = sum(beta[block] @ rbf_kernel(vectors[block], vectors, gamma) @ beta for block in blocks)
    return float(0.5 * quadratic - np.abs(beta).sum())


def benchmark_classification() -> None:
    """SVC: a fit, and then a prediction of 10,000 of the rows."""
    print_table_header(
        "set",
        "fit, s",
        "speedup, intelex",
        "speedup, scikit-learn",
        "objective difference",
        "predict, s",
        "speedup",
    )
    results = []
    for name in filter_dataset_names(HYPERPARAMETERS):
        X, y, params = load_binary_problem(name)
        model, sklearn_model, intelex_fits = (
            make_streamsvm_estimator("SVC", **params),
            svm.SVC(**params),
            measure_intelex_fits("SVC", X, y, **params),
        )
        fit_seconds, sklearn_seconds = (
            measure_fit_seconds(model, X, y),
            measure_fit_seconds(sklearn_model, X, y),
        )
        difference = abs(
            compute_dual_objective(model, params["gamma"])
            / compute_dual_objective(sklearn_model, params["gamma"])
            - 1
        )
        predict_seconds, *peer_seconds = (
            measure_median_seconds(
                lambda estimator=estimator, points=points: estimator.predict(points[:10_000])
            )
            for estimator, points in [(model, X), (sklearn_model, X), *(entry[1:] for entry in intelex_fits)]
        )
        results.append(
            (
                min(entry[0] for entry in intelex_fits) / fit_seconds,
                sklearn_seconds / fit_seconds,
                difference,
                min(peer_seconds) / predict_seconds,
            )
        )
        print_table_row(name, fit_seconds, *results[-1][:3], predict_seconds, results[-1][3])
    intelex_speedups, sklearn_speedups, differences, prediction_speedups = zip(*results, strict=True)
    print_target_check("minimum speedup over intelex", min(intelex_speedups), minimum=2)
    print_target_check("speedup over intelex, geometric mean", geometric_mean(intelex_speedups), minimum=4)
    print_target_check(
        "speedup over scikit-learn, geometric mean", geometric_mean(sklearn_speedups), minimum=10
    )
    print_target_check("maximum objective difference", max(differences), maximum=1e-4)
    print_target_check("minimum prediction speedup", min(prediction_speedups), minimum=2)


def benchmark_family() -> None:
    """The other models, on standardized data with default parameters."""
    print_table_header("model", "set", "fit, s", "peer", "peer's fit, s", "speedup")
    speedups = []
    for class_name, names in [
        ("SVR", ("cpusmall", "cadata")),
        ("NuSVR", ("cpusmall", "cadata")),
        ("NuSVC", ("letter", "weather")),
        ("OneClassSVM", ("anomaly_mammography", "anomaly_annthyroid")),
    ]:
        for name in filter_dataset_names(names):
            X, y = common.load_dataset(name)
            X, y = (
                common.standardize_columns(X),
                common.standardize_columns(y.astype(float))
                if "SVR" in class_name
                else common.binarize_labels(y),
            )
            fit_seconds, has_intelex = (
                measure_fit_seconds(make_streamsvm_estimator(class_name), X, y),
                hasattr(sklearnex.svm, class_name),
            )
            peer_seconds = (
                min(entry[0] for entry in measure_intelex_fits(class_name, X, y))
                if has_intelex
                else measure_fit_seconds(getattr(svm, class_name)(), X, y)
            )
            speedups.append(peer_seconds / fit_seconds)
            print_table_row(
                class_name,
                name,
                fit_seconds,
                "intelex" if has_intelex else "scikit-learn",
                peer_seconds,
                speedups[-1],
            )
    print_target_check("minimum speedup", min(speedups), minimum=2)


def benchmark_classes() -> None:
    """SVC on 2,000 rows of 120 classes, against scikit-learn."""
    X, y = common.make_multiclass_dataset(2000)
    fit_seconds, sklearn_seconds = (
        measure_fit_seconds(make_streamsvm_estimator("SVC"), X, y),
        measure_fit_seconds(svm.SVC(), X, y),
    )
    print(f"{1e3 * fit_seconds:.0f} ms, against {1e3 * sklearn_seconds:.0f} ms")
    print_target_check("speedup over scikit-learn", sklearn_seconds / fit_seconds, minimum=2)


if __name__ == "__main__":
    common.load_compiled_code()
    with threadpool_limits(THREAD_COUNT):
        common.run_benchmarks(__doc__, benchmark_classification, benchmark_family, benchmark_classes)
