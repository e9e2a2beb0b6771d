"""Linear SVMs on many rows, compared with LIBLINEAR through scikit-learn's `LinearSVC`. One thread."""

import time
import warnings
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits

import streamsvm.sklearn
from benchmarks import common
from benchmarks.common import (
    convert_to_dicts,
    filter_dataset_names,
    measure_seconds,
    measure_step_times,
    print_table_header,
    print_table_row,
    print_target_check,
)
from benchmarks.memory import get_peak_mebibytes, reset_peak_memory, run_in_subprocess

Data = tuple[Any, np.ndarray]
MILLION = 1_000_000
_TIMED_UPDATES = 20_000
_ERASURE_COUNT = 5000


def make_dense_dataset(row_count: int, n_features: int) -> Data:
    """Generate Gaussian features for two overlapping classes."""
    rng = np.random.default_rng(0)
    direction = rng.normal(size=n_features) / np.sqrt(n_features)
    X = rng.normal(size=(row_count, n_features))
    return X, (2 * X @ direction + rng.normal(size=row_count) > 0.3).astype(int)


def make_sparse_dataset(row_count: int, is_zipf: bool, n_features: int = 100_000) -> Data:
    """Generate sparse unit rows with about 50 non-zeros, whose columns are uniform or follow Zipf's law."""
    rng = np.random.default_rng(0)
    draws = rng.random((row_count, 60 if is_zipf else 50))
    columns = (n_features**draws - 1 if is_zipf else n_features * draws).astype(np.int32)
    indptr = np.arange(row_count + 1, dtype=np.int32) * columns.shape[1]
    X = sparse.csr_array((rng.random(columns.size), columns.ravel(), indptr), (row_count, n_features))
    X.sum_duplicates()
    X = normalize(X)
    scores = X @ rng.normal(size=n_features)
    return X, ((scores - np.median(scores)) / scores.std() + rng.normal(0, 0.3, row_count) > 0).astype(int)


def _load_binary_dataset(name: str) -> Data:
    X, y = common.load_dataset(name)
    return X, common.binarize_labels(y)


# For each case: the data loader and the minimum speedup.
FIT_CASES: dict[str, tuple[Callable[[], Data], float]] = {
    "million-20": (lambda: make_dense_dataset(MILLION, 20), 3),
    "million-50": (lambda: make_dense_dataset(MILLION, 50), 3),
    "50000-20": (lambda: make_dense_dataset(50_000, 20), 1),
    "50000-50": (lambda: make_dense_dataset(50_000, 50), 1),
    "a9a": (lambda: _load_binary_dataset("a9a"), 1),
    "ijcnn1": (lambda: _load_binary_dataset("ijcnn1"), 1),
}


def _make_linear_svc(**params: Any) -> Any:
    return streamsvm.sklearn.SVC(kernel="linear", **params)


def compute_hinge_objective(fitted: Any, X: Any, y: np.ndarray) -> float:
    """Return the primal objective ½‖w‖² + Σ max(0, 1 - y·f), at C = 1."""
    weights = np.ravel(fitted.coef_.toarray() if sparse.issparse(fitted.coef_) else fitted.coef_)
    margins = (2 * y - 1) * (X @ weights + fitted.intercept_[0])
    return float(0.5 * weights @ weights + np.maximum(1 - margins, 0).sum())


def _measure_fit_seconds(estimator: Any, X: Any, y: np.ndarray, repeats: int = 3) -> float:
    return measure_seconds(lambda: estimator.fit(X, y), repeats)


def _measure_fit_times(estimator: Any, X: Any, y: np.ndarray, repeats: int) -> list[float]:
    """Return the seconds of each fit. A large first fit follows a pause, in which a VM may free memory."""
    time.sleep(3 * (len(y) >= MILLION))
    return [measure_seconds(lambda: clone(estimator).fit(X, y)) for _ in range(repeats)]


def benchmark_fit() -> None:
    """A fit compared with `LinearSVC()`. Its objective is also compared with `LinearSVC(loss="hinge")`."""
    print_table_header(
        "data",
        "fit, s",
        "`LinearSVC()`, s",
        "speedup",
        "speedup of the first fit",
        "peer's excess objective",
        "with its hinge loss",
    )
    results = []
    for name in filter_dataset_names(FIT_CASES):
        load_data, min_speedup = FIT_CASES[name]
        X, y = load_data()
        our_seconds, peer_seconds = (
            _measure_fit_times(estimator, X, y, 3 if len(y) >= MILLION else 9)
            for estimator in (_make_linear_svc(), LinearSVC())
        )
        speedup = median(peer_seconds) / median(our_seconds)
        objective, *peer_objectives = (
            compute_hinge_objective(estimator.fit(X, y), X, y)
            for estimator in (_make_linear_svc(), LinearSVC(), LinearSVC(loss="hinge", random_state=0))
        )
        excess = [peer_objective / objective - 1 for peer_objective in peer_objectives]
        print_table_row(
            name,
            median(our_seconds),
            median(peer_seconds),
            speedup,
            peer_seconds[0] / our_seconds[0],
            *excess,
        )
        results.append((name, speedup, min_speedup, min(excess)))
    for name, speedup, min_speedup, min_excess in results:
        print_target_check(f"{name}, speedup", speedup, minimum=min_speedup)
        print_target_check(f"{name}, the peer's excess", min_excess, minimum=0)


def _measure_forget_seconds(model: Any, ids: list[int], query: dict[str, float]) -> float:
    """Return the mean seconds of an erasure and the next prediction, which completes any deferred work."""
    start_time = time.perf_counter()
    for id in ids:
        assert model.forget(id)
        model.predict_one(query)
    return (time.perf_counter() - start_time) / len(ids)


def benchmark_update() -> None:
    """With a million samples in the window: one update with an eviction, and one erasure by id."""
    print_table_header(
        "features", "settings", "update, µs", "speedup", "slowest, ms", "`forget`, µs", "speedup"
    )
    speedups = []
    for n_features in (20, 50):
        X, y = make_dense_dataset(MILLION + _TIMED_UPDATES, n_features)
        refit_seconds = _measure_fit_seconds(LinearSVC(), X[:MILLION], y[:MILLION], 1)
        samples = [dict(enumerate(x)) for x in X[MILLION:].tolist()]
        for params in ({}, {"standardize": True}, {"class_weight": "balanced"}):
            model = streamsvm.SVC(kernel="linear", **params)
            model.learn_many(X[:MILLION], y[:MILLION], ids=range(-MILLION, 0))
            times = measure_step_times(model, samples, y[MILLION:].tolist())
            ids = np.random.default_rng(0).choice(MILLION - _TIMED_UPDATES, _ERASURE_COUNT, replace=False)
            forget_seconds = _measure_forget_seconds(model, (-1 - ids).tolist(), samples[0])
            assert model.certificate().kkt_violation <= 1e-6
            update_seconds = float(times.mean())
            print_table_row(
                n_features,
                params or "",
                1e6 * update_seconds,
                refit_seconds / update_seconds,
                1e3 * times.max(),
                1e6 * forget_seconds,
                refit_seconds / forget_seconds,
            )
            speedups += [] if params else [(refit_seconds / update_seconds, refit_seconds / forget_seconds)]
    update_speedup, forget_speedup = np.min(speedups, axis=0)
    print_target_check("speedup of an update over a refit", update_speedup, minimum=10_000)
    print_target_check("speedup of an erasure over a refit", forget_speedup, minimum=10_000)


def benchmark_wide() -> None:
    """200,000 sparse rows at tol=1e-3, compared with `LinearSVC(loss="hinge")` at an equally accurate tol."""
    print_table_header(
        "columns", "fit, s", "peer's tol", "peer's fit, s", "speedup", "peer's excess objective"
    )
    speedups = []
    for is_zipf in (False, True):
        X, y = make_sparse_dataset(200_000, is_zipf)
        model = _make_linear_svc(tol=1e-3)
        our_seconds = _measure_fit_seconds(model, X, y)
        for tol in (0.1, 0.03, 0.01, 0.003, 0.001, 0.0001):
            peer = LinearSVC(loss="hinge", tol=tol, max_iter=100_000, random_state=0)
            peer_seconds = _measure_fit_seconds(peer, X, y, 1)
            excess = compute_hinge_objective(peer, X, y) / compute_hinge_objective(model, X, y) - 1
            if excess <= 1e-6:  # The peer penalizes the intercept, so it may never reach our objective.
                break
        speedups.append(peer_seconds / our_seconds)
        print_table_row(
            "Zipf" if is_zipf else "uniform", our_seconds, tol, peer_seconds, speedups[-1], excess
        )
    print_target_check("minimum speedup", min(speedups), minimum=1)


def _warm_up() -> None:
    for X, y in (make_dense_dataset(6000, 5), make_sparse_dataset(6000, False, 3000)):
        model = _make_linear_svc().fit(X, y).model_
        measure_step_times(model, convert_to_dicts(np.ones((3, 1))), [0, 1, 0])


def _measure_fit_resources(row_count: int) -> tuple[float, float]:
    """Return the seconds of a fit, and its peak memory divided by the size of X."""
    _warm_up()
    X, y = make_dense_dataset(row_count, 20)
    initial_mebibytes = reset_peak_memory()
    elapsed = measure_seconds(lambda: _make_linear_svc().fit(X, y), 3)
    return elapsed, (get_peak_mebibytes() - initial_mebibytes) / (X.nbytes / 2**20)


def benchmark_growth() -> None:
    """Fits of 20 features and increasing row counts, each in its own process."""
    print_table_header("rows", "fit, s", "µs per row", "peak memory beyond X, in sizes of X")
    results = []
    for row_count in (100_000, MILLION, 5 * MILLION):
        elapsed, memory = run_in_subprocess(_measure_fit_resources, row_count)
        results.append((1e6 * elapsed / row_count, memory))
        print_table_row(f"{row_count:,}", elapsed, *results[-1])
    print_target_check(
        "time per row, largest relative to smallest fit", results[-1][0] / results[0][0], maximum=1
    )
    print_target_check("memory", max(memory for _, memory in results), maximum=4)


if __name__ == "__main__":
    warnings.simplefilter("ignore", ConvergenceWarning)
    _warm_up()
    with threadpool_limits(1):
        common.run_benchmarks(__doc__, benchmark_fit, benchmark_update, benchmark_wide, benchmark_growth)
