"""The most expensive exact updates, and one pass over a data set compared with LASVM. One thread."""

import time
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

import numpy as np
from sklearn import datasets, svm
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

Data = tuple[np.ndarray, np.ndarray]

# For each data set: C, gamma, and the time of one LASVM pass divided by that of a scikit-learn fit.
LASVM_CASES = {
    "banana": (10, 1.0, 1.2),
    "a9a": (1, 0.05, 1.2),
    "ijcnn1": (32, 2.0, 2.4),
    "letter": (8, 1 / 32, 2.4),
    "usps": (8, 0.008, 4.5),
    "elec2": (10, 0.125, 1.6),
}
_WARM_UP_UPDATES = 16  # The solver builds its cached state during these updates.
_MAX_TIMED_UPDATES = 1000
_TIME_LIMIT_SECONDS = 8.0


def _make_friedman(row_count: int) -> Data:
    return datasets.make_friedman1(row_count, random_state=0)


def _load_letter(row_count: int) -> Data:
    X, y = common.load_dataset("letter", row_count)
    return common.standardize_columns(X), common.binarize_labels(y)


# For each case: the data loader, the model's class name, its window and its other parameters.
CASES: dict[str, tuple[Callable[[int], Data], str, int, dict[str, Any]]] = {
    "friedman-2000": (_make_friedman, "SVR", 2000, {"C": 30, "gamma": 1.2}),
    "friedman-12000": (_make_friedman, "SVR", 12_000, {"C": 30, "gamma": 1.2}),
    "letter-10000": (_load_letter, "SVC", 10_000, {"C": 8, "gamma": 0.17}),
    "letter-balanced": (_load_letter, "SVC", 6000, {"gamma": 0.17, "class_weight": "balanced"}),
    "letter-logistic": (_load_letter, "LargeMarginClassifier", 2000, {"loss": "logistic", "gamma": 0.06}),
    "120-classes": (common.make_multiclass_dataset, "SVC", 2000, {"gamma": 0.025}),
}


def _measure_update_times(model: Any, X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Fit the first `model.window` rows, and return the seconds of each later update."""
    model.learn_many(X[: model.window], y[: model.window])
    samples = convert_to_dicts(X[model.window :])
    targets = y[model.window :].tolist()
    times = [measure_step_times(model, samples[:_WARM_UP_UPDATES], targets[:_WARM_UP_UPDATES])]
    start_time = time.perf_counter()
    for start in range(_WARM_UP_UPDATES, len(samples), _WARM_UP_UPDATES):
        if time.perf_counter() - start_time < _TIME_LIMIT_SECONDS:
            times.append(
                measure_step_times(
                    model,
                    samples[start : start + _WARM_UP_UPDATES],
                    targets[start : start + _WARM_UP_UPDATES],
                )
            )
    assert model.certificate().kkt_violation <= 1e-6
    return np.concatenate(times)


def _measure_fit_seconds(estimator: Any, X: np.ndarray, y: np.ndarray) -> float:
    return measure_seconds(lambda: estimator.fit(X, y), 1 if len(y) > 10_000 else 3)


def benchmark_cliffs() -> None:
    """An update compared with our own cold fit, or with scikit-learn's if that is faster for 120 classes."""
    print_table_header("case", "update, ms", "slowest update, ms", "cold fit, ms", "speedup")
    speedups = []
    for name in filter_dataset_names(CASES):
        load_data, class_name, window, params = CASES[name]
        X, y = load_data(window + _WARM_UP_UPDATES + _MAX_TIMED_UPDATES)
        times = _measure_update_times(getattr(streamsvm, class_name)(window=window, **params), X, y)
        peers = [streamsvm.sklearn, *([svm] if name == "120-classes" else [])]
        fit_seconds = min(
            _measure_fit_seconds(getattr(peer, class_name)(**params), X[:window], y[:window])
            for peer in peers
        )
        update_seconds = float(times[_WARM_UP_UPDATES:].mean())
        speedups.append(fit_seconds / update_seconds)
        print_table_row(name, 1e3 * update_seconds, 1e3 * float(times.max()), 1e3 * fit_seconds, speedups[-1])
    print_target_check("speedup, geometric mean", geometric_mean(speedups), minimum=75)
    print_target_check("minimum speedup", min(speedups), minimum=30)


def benchmark_balanced() -> None:
    """`class_weight="balanced"` compared with fixed weights, on a window of 6,000 rows of letter."""
    X, y = _load_letter(6000 + _WARM_UP_UPDATES + _MAX_TIMED_UPDATES)
    fixed_weights = dict(enumerate(len(y) / (2 * np.bincount(y))))
    balanced_seconds, fixed_seconds = (
        _measure_update_times(streamsvm.SVC(gamma=0.17, window=6000, class_weight=weights), X, y)[
            _WARM_UP_UPDATES:
        ].mean()
        for weights in ("balanced", fixed_weights)
    )
    print_target_check("time relative to fixed weights", balanced_seconds / fixed_seconds, maximum=2)


def _measure_pass_seconds(samples: list[dict[str, float]], labels: list[int], **params: Any) -> float:
    model = streamsvm.SVC(window=None, tol=1e-3, cache_size=256, **params)
    start_time = time.perf_counter()
    for x, y in zip(samples, labels, strict=True):
        model.learn_one(x, y)
    model.flush()
    return time.perf_counter() - start_time


def benchmark_lasvm() -> None:
    """Our speedup over LASVM, on the first 10,000 rows after a shuffle."""
    print_table_header("set", "scikit-learn's fit, s", "solving after every sample", "after every 256")
    speedups = []
    for name in filter_dataset_names(LASVM_CASES):
        C, gamma, lasvm_time_ratio = LASVM_CASES[name]
        X, y = common.load_dataset(name)
        order = np.random.default_rng(0).permutation(len(y))[:10_000]
        X = common.standardize_columns(X[order]) if name == "elec2" else X[order]
        y = common.binarize_labels(y)[order]
        samples = convert_to_dicts(X)
        if name == "a9a":
            samples = [{key: value for key, value in x.items() if value} for x in samples]
        fit_seconds = _measure_fit_seconds(svm.SVC(C=C, gamma=gamma, cache_size=256), X, y)
        pass_times = [
            _measure_pass_seconds(samples, y.tolist(), C=C, gamma=gamma, update_every=interval)
            for interval in (1, 256)
        ]
        speedups.append([lasvm_time_ratio * fit_seconds / pass_seconds for pass_seconds in pass_times])
        print_table_row(name, fit_seconds, *speedups[-1])
    per_sample, batched = zip(*speedups, strict=True)
    print_target_check("every sample, geometric mean", geometric_mean(per_sample), minimum=1)
    print_target_check("every 256, geometric mean", geometric_mean(batched), minimum=2.5)
    print_target_check("every 256, minimum", min(batched), minimum=1.2)


if __name__ == "__main__":
    common.load_compiled_code()
    with threadpool_limits(1):
        common.run_benchmarks(__doc__, benchmark_cliffs, benchmark_balanced, benchmark_lasvm)
