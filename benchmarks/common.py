"""Data loading, timing and table output shared by the benchmarks."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from river import base

import streamsvm
from streamsvm.streaming.introspection import adapt_to_regressor, is_forecaster

# `run_benchmarks` overwrites these defaults from the command line.
options = argparse.Namespace(data=Path(__file__).resolve().parents[2] / "shared" / "data", only=None)

_SHUFFLED_DATASETS = ("a9a", "letter")


def load_dataset(
    name: str, row_count: int | None = None, split_suffix: str = ""
) -> tuple[np.ndarray, np.ndarray]:
    """Return `X` and `y` of a data set in file order, or shuffled if the set is in `_SHUFFLED_DATASETS`."""
    with np.load(options.data / f"{name}.npz") as data:
        X, y = data[f"X{split_suffix}"].astype(float), data[f"y{split_suffix}"]
    order = np.random.default_rng(0).permutation(len(y)) if name in _SHUFFLED_DATASETS else np.arange(len(y))
    return X[order[:row_count]], y[order[:row_count]]


def binarize_labels(y: np.ndarray) -> np.ndarray:
    """Return 1 for the upper half of the sorted labels, and 0 for the lower half."""
    labels = np.unique(y)
    return (y >= labels[len(labels) // 2]).astype(int)


def standardize_columns(X: np.ndarray) -> np.ndarray:
    deviation = X.std(axis=0)
    return (X - X.mean(axis=0)) / np.where(deviation > 0, deviation, 1)


def make_binary_dataset(row_count: int, n_features: int = 20, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Generate two classes with a nonlinear, noisy boundary."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, n_features))
    return X, (X[:, 0] * X[:, 1] + X[:, 2] + rng.normal(0, 0.3, row_count) > 0).astype(int)


def make_multiclass_dataset(row_count: int, n_classes: int = 120) -> tuple[np.ndarray, np.ndarray]:
    """Generate Gaussian classes in 20 dimensions, with equal variance between and within classes."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(n_classes, 20))
    y = rng.integers(n_classes, size=row_count)
    return centres[y] + rng.normal(size=(row_count, 20)), y


def convert_to_dicts(X: np.ndarray) -> list[dict[str, float]]:
    names = [f"x{column}" for column in range(X.shape[1])]
    return [dict(zip(names, row, strict=True)) for row in X.tolist()]


def measure_seconds(function: Callable[[], object], repeats: int = 1) -> float:
    """Return the median duration of `repeats` calls of `function`, in seconds."""
    times = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return statistics.median(times)


def measure_step_times(
    model: Any, samples: Sequence[Any], targets: Sequence[Any], predictions: list[Any] | None = None
) -> np.ndarray:
    """Return the seconds to predict and then learn each row. Append each prediction to `predictions`."""
    model = adapt_to_regressor(model)
    is_detector = isinstance(model, base.AnomalyDetector)
    timestamps = [time.perf_counter()]
    predict = model.score_one if is_detector else model.predict_one
    for x, y in zip(samples, targets, strict=True):
        prediction = predict(x)
        if predictions is not None:
            predictions.append(prediction)
        model.learn_one(x) if is_detector else model.learn_one(x, y)
        timestamps.append(time.perf_counter())
    return np.diff(timestamps)


def learn_batch(model: Any, samples: Any, targets: Any) -> Any:
    if is_forecaster(model):
        model.learn_many(targets, samples)
    elif isinstance(model, base.AnomalyDetector):
        model.learn_many(samples)
    else:
        model.learn_many(samples, targets)
    return model


def predict_batch(model: Any, samples: Any) -> Any:
    """Return the decision values of `samples`, or a forecast of one step per sample."""
    return model.forecast(len(samples), samples) if is_forecaster(model) else model.decision_many(samples)


def load_compiled_code() -> None:
    """Load the compiled code, so that no measurement includes that time."""
    for n_features in (20, 100):
        X, y = make_binary_dataset(3500, n_features)
        model = streamsvm.SVC(window=None, solver="osuna", tol=1e-3)
        model.learn_many(X, y)
        model.predict_many(X), model.certificate()
    streamsvm.SVC().learn_many(X[:300], y[:300])
    streamsvm.AutoSVC().learn_many(X[:200], y[:200])
    measure_step_times(streamsvm.AutoSVC(), convert_to_dicts(X[:5]), y[:5].tolist())


def filter_dataset_names(names: Iterable[str]) -> list[str]:
    return [name for name in names if not options.only or name in options.only]


def print_table_header(*titles: str) -> None:
    print_table_row(*titles)
    print_table_row(*["---"] * len(titles))


def print_table_row(*cells: Any) -> None:
    texts = (
        (f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.3g}") if isinstance(cell, float) else str(cell)
        for cell in cells
    )
    print("|", " | ".join(texts), "|", flush=True)


def print_target_check(
    description: str, value: float, minimum: float = -np.inf, maximum: float = np.inf
) -> None:
    target = f"at least {minimum:g}" if minimum > -np.inf else f"at most {maximum:g}"
    outcome = "met" if minimum <= value <= maximum else "MISSED"
    print(f"{description}: {value:.4g}, against a target of {target}: {outcome}")


def run_benchmarks(description: str | None, *parts: Callable[[], None]) -> None:
    """Run the `parts` that the command line selects. The function `benchmark_x` is the part named `x`."""
    parts_by_name = {part.__name__.removeprefix("benchmark_"): part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts_by_name)}; all by default")
    parser.add_argument("--data", type=Path, default=options.data, help="the directory of data sets")
    parser.add_argument("--only", nargs="+", metavar="SET", help="run only on these data sets")
    parser.parse_args(namespace=options)
    for name in options.parts or parts_by_name:
        if name not in parts_by_name:
            parser.error(f"unknown part {name!r}; the parts are {', '.join(parts_by_name)}")
        print(f"\n## {name}: {parts_by_name[name].__doc__}\n")
        parts_by_name[name]()
