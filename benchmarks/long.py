"""AutoSVC and AutoSVR on long streams, compared with LightGBM in accuracy and in cost."""

import gc
import itertools
import json
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import psutil
from threadpoolctl import threadpool_limits

import streamsvm
from benchmarks import common
from benchmarks.common import (
    filter_dataset_names,
    measure_seconds,
    measure_step_times,
    print_table_header,
    print_table_row,
    print_target_check,
)

LARGE_LIGHTGBM = {"n_estimators": 300, "num_leaves": 127, "reg_lambda": 1, "verbose": -1}
REFIT_FRACTIONS = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0)  # The peers are refitted at each but the last.
N_FEATURES = 20
BASE_ROW_COUNT = 50_000
TIMED_ROW_COUNT = 4000
N_ERASURES = 7


class Stream(NamedTuple):
    name: str
    X: pd.DataFrame
    y: np.ndarray
    is_classification: bool
    best_peer_error: float

    def create_model(self) -> Any:
        return streamsvm.AutoSVC() if self.is_classification else streamsvm.AutoSVR()

    def compute_error(self, predictions: Any, start: int, stop: int | None = None) -> float:
        """Return the error rate or mean absolute error of `predictions` for the rows from `start`."""
        predictions, targets = np.asarray(predictions), self.y[start:stop]
        return float(
            np.mean(predictions != targets if self.is_classification else abs(predictions - targets))
        )


def iter_streams() -> Iterator[Stream]:
    directory = common.options.data / "long"
    index = json.loads((directory / "index.json").read_text())
    for name in filter_dataset_names(index):
        X = pd.read_parquet(directory / f"{name}.parquet")
        is_classification = index[name]["task"] == "classification"
        y = X.pop("target").to_numpy(None if is_classification else float)
        yield Stream(name, X, y, is_classification, min(index[name]["peers"].values()))


def check_error_ratios(ratios: list[float]) -> None:
    print()
    print_target_check(
        "error over the best peer's, geometric mean", statistics.geometric_mean(ratios), maximum=1.0
    )
    print_target_check("maximum", max(ratios), maximum=1.35)


def benchmark_streaming() -> None:
    """Test-then-train row by row, scored on the second half. The curve is the error in each tenth."""
    print_table_header("stream", "error", "best peer's", "ratio", "ms per row", "slowest, ms", "curve")
    ratios = []
    for stream in iter_streams():
        samples = stream.X.to_dict("records")
        measure_step_times(stream.create_model(), samples[:2400], stream.y[:2400].tolist())  # Loads the code.
        gc.collect()
        gc.freeze()  # Otherwise a collection of this script's objects could be timed as an update.
        predictions: list[Any] = []
        times = measure_step_times(stream.create_model(), samples, stream.y.tolist(), predictions)
        half = len(samples) // 2
        error = stream.compute_error(predictions[half:], half)
        ratios.append(error / stream.best_peer_error)
        edges = np.linspace(1, len(samples), 11).astype(int).tolist()
        curve = " ".join(
            f"{stream.compute_error(predictions[start:stop], start, stop):.4g}"
            for start, stop in itertools.pairwise(edges)
        )
        print_table_row(
            stream.name,
            error,
            stream.best_peer_error,
            ratios[-1],
            1e3 * times.mean(),
            1e3 * times.max(),
            curve,
        )
    check_error_ratios(ratios)


def benchmark_batches() -> None:
    """`learn_many` on the first half and then on each tenth, after predicting it, as the peers are scored."""
    print_table_header("stream", "error", "best peer's", "ratio", "seconds")
    ratios = []
    for stream in iter_streams():
        model = stream.create_model()
        edges = [0, *(int(fraction * len(stream.y)) for fraction in REFIT_FRACTIONS)]
        predictions = []
        start_time = time.process_time()
        for start, stop, next_stop in zip(edges, edges[1:], edges[2:], strict=False):
            model.learn_many(stream.X[start:stop], stream.y[start:stop])
            predictions.append(model.predict_many(stream.X[stop:next_stop]))
        error = stream.compute_error(np.concatenate(predictions), edges[1])
        ratios.append(error / stream.best_peer_error)
        print_table_row(
            stream.name, error, stream.best_peer_error, ratios[-1], time.process_time() - start_time
        )
    check_error_ratios(ratios)


def make_rows(row_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Generate two classes whose noisy boundary has detail at several scales, in 6 of the features."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, N_FEATURES))
    signal = X[:, 0] * X[:, 1] + X[:, 2] + np.sin(3 * X[:, 3] * X[:, 4]) + np.sign(np.sin(5 * X[:, 5])) / 2
    return X, (signal + rng.normal(0, 0.3, row_count) > 0).astype(int)


def measure_updates(model: Any) -> np.ndarray:
    """Return the seconds to predict and learn each of `TIMED_ROW_COUNT` new rows."""
    X, y = make_rows(TIMED_ROW_COUNT, seed=1)
    return measure_step_times(model, [dict(enumerate(row)) for row in X.tolist()], y.tolist())


def measure_erasure(model: Any, arrival: int) -> float:
    """Return the seconds to erase a sample and to predict a row."""
    return measure_seconds(
        lambda: (model.forget(arrival), model.predict_one(dict.fromkeys(range(N_FEATURES), 0.5)))
    )


def compare_costs(row_count: int, min_erasure_speedup: float) -> None:
    """Fit `row_count` rows as a batch on two threads, continue row by row, and erase random samples."""
    import lightgbm

    base_model = streamsvm.AutoSVC()
    base_model.learn_many(*make_rows(BASE_ROW_COUNT, seed=0))
    base_seconds = measure_updates(base_model).mean()
    measure_erasure(base_model, 0)  # Loads the code.
    del base_model
    X, y = make_rows(row_count, seed=0)
    X_test, y_test = make_rows(20_000, seed=2)
    gc.collect()
    initial_bytes = psutil.Process().memory_info().rss
    model = streamsvm.AutoSVC(window=2 * row_count, n_jobs=2)
    fit_seconds = measure_seconds(lambda: model.learn_many(X, y))
    error = np.mean(model.predict_many(X_test) != y_test)
    times = measure_updates(model)
    gc.collect()
    model_bytes = psutil.Process().memory_info().rss - initial_bytes
    arrivals = np.random.default_rng(0).choice(row_count, N_ERASURES, replace=False).tolist()
    erasure_seconds = statistics.median(measure_erasure(model, arrival) for arrival in arrivals)
    peer = lightgbm.LGBMClassifier(n_jobs=2, **LARGE_LIGHTGBM)
    with threadpool_limits(2, user_api="openmp"):
        peer_seconds = measure_seconds(lambda: peer.fit(X, y))

    print_table_header("model", "error", "fit, s", "row, ms", "slowest row, ms", "erasure, s", "memory, MiB")
    print_table_row(
        "AutoSVC",
        error,
        fit_seconds,
        1e3 * times.mean(),
        1e3 * times.max(),
        erasure_seconds,
        model_bytes / 2**20,
    )
    print_table_row("LightGBM", np.mean(peer.predict(X_test) != y_test), peer_seconds, *[""] * 4)
    print()
    print_target_check("ms per row", 1e3 * times.mean(), maximum=2)
    print_target_check(
        f"time per row over that at row {BASE_ROW_COUNT:,}", times.mean() / base_seconds, maximum=1.5
    )
    print_target_check("LightGBM's refit over a row", peer_seconds / times.mean(), minimum=1000)
    print_target_check("slowest row, ms", 1e3 * times.max(), maximum=100)
    print_target_check("fit over LightGBM's", fit_seconds / peer_seconds, maximum=8)
    print_target_check("fit over an erasure", fit_seconds / erasure_seconds, minimum=min_erasure_speedup)
    print_target_check(
        "memory beyond cache_size over the samples' size",
        (model_bytes - model.cache_size * 2**20) / X.nbytes,
        maximum=4,
    )


def benchmark_cost() -> None:
    """The costs at 200,000 synthetic rows."""
    compare_costs(200_000, min_erasure_speedup=30)


def benchmark_million() -> None:
    """The costs at 1,000,000 synthetic rows."""
    compare_costs(1_000_000, min_erasure_speedup=100)


if __name__ == "__main__":
    with threadpool_limits(1):
        common.run_benchmarks(
            __doc__, benchmark_streaming, benchmark_batches, benchmark_cost, benchmark_million
        )
