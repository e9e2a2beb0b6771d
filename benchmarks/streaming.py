"""Exact updates on a full window, compared with a refit of the same window. One thread."""

from itertools import pairwise
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
from river import feature_extraction
from sklearn import svm
from sklearn.feature_extraction import DictVectorizer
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

BINARY_DATASETS = ("banana", "elec2", "ijcnn1", "a9a", "letter", "usps")
REGRESSION_DATASETS = ("abalone", "cpusmall", "cadata")
ANOMALY_DATASETS = ("anomaly_mammography", "anomaly_annthyroid", "anomaly_smtp")
_WARM_UP_UPDATES, _TIMED_UPDATES = 256, 4096


class StreamTiming(NamedTuple):
    model: Any
    times: np.ndarray
    refits: list[float]  # The seconds of the refit after each chunk of rows.
    X: np.ndarray  # The last window.
    y: np.ndarray

    @property
    def mean_microseconds(self) -> float:
        return 1e6 * float(self.times.mean())


def measure_refit_seconds(model: Any, X: np.ndarray, y: np.ndarray) -> float:
    """Return the seconds of a scikit-learn fit with the model's parameters and gamma, at its default tol."""
    params = {name: getattr(model, name) for name in ("C", "epsilon") if hasattr(model, name)}
    params |= {"nu": getattr(model, "nu_", model.nu)} if hasattr(model, "nu") else {}
    peer = getattr(svm, type(model).__name__)(gamma=model.gamma_, **params)
    return measure_seconds(lambda: peer.fit(X, y))


def time_stream(
    name: str,
    class_name: str = "SVC",
    is_multiclass: bool = False,
    timed_count: int = _TIMED_UPDATES,
    n_refits: int = 0,
    **params: Any,
) -> StreamTiming | None:
    """Fill the window, warm up, and time the following rows. Return None if the data set is too short."""
    model = getattr(streamsvm, class_name)(**params)
    X, y = common.load_dataset(name)
    start = model.window + min(_WARM_UP_UPDATES, timed_count)
    if len(y) < start + _WARM_UP_UPDATES:
        return None
    if name == "elec2" or name not in BINARY_DATASETS:
        X = common.standardize_columns(X)
    y = common.standardize_columns(y[:, None].astype(float))[:, 0] if name in REGRESSION_DATASETS else y
    y = common.binarize_labels(y) if name in BINARY_DATASETS and not is_multiclass else y
    X, y = X[: start + timed_count], y[: start + timed_count]
    samples, targets = convert_to_dicts(X), y.tolist()
    is_slow = class_name == "LargeMarginClassifier" or model.window > 2000 or timed_count < _WARM_UP_UPDATES
    if batch_size := model.window * is_slow:
        model.learn_many(samples[:batch_size], targets[:batch_size])
    measure_step_times(model, samples[batch_size:start], targets[batch_size:start])
    # Updates and refits alternate, because the machine's speed varies over time.
    times, refits = [], []
    for first, last in pairwise(np.linspace(start, len(y), max(n_refits, 1) + 1, dtype=int)):
        times.append(measure_step_times(model, samples[first:last], targets[first:last]))
        window_rows = slice(last - model.window, last)
        refits += [measure_refit_seconds(model, X[window_rows], y[window_rows])] if n_refits else []
    assert model.certificate().kkt_violation <= 1e-6
    return StreamTiming(model, np.concatenate(times), refits, X[window_rows], y[window_rows])


def compare_with_refit(names: tuple[str, ...], class_name: str = "SVC", **params: Any) -> list[float]:
    print_table_header(
        f"{class_name} {params or ''}", "µs per sample", "99th percentile, µs", "refit, ms", "speedup"
    )
    speedups = []
    for name in filter_dataset_names(names):
        if run := time_stream(
            name, class_name, n_refits=12 if params.get("window", 0) <= 2000 else 2, **params
        ):
            refit = float(np.mean(run.refits))
            speedups.append(1e6 * refit / run.mean_microseconds)
            print_table_row(
                name,
                run.mean_microseconds,
                1e6 * float(np.quantile(run.times, 0.99)),
                1e3 * refit,
                speedups[-1],
            )
    print(f"geometric mean: {geometric_mean(speedups):.0f}\n" if speedups else "")
    return speedups or [np.nan]


def benchmark_headline() -> None:
    """SVC at window 2000, C = 1, RBF."""
    speedups = compare_with_refit(BINARY_DATASETS)
    print_target_check("geometric mean", geometric_mean(speedups), minimum=1000)
    print_target_check("minimum", min(speedups), minimum=350)


def _measure_bandwidth(n_bytes: float) -> float:
    """Return the bytes per second at which one thread repeatedly reads an array of `n_bytes`."""
    values = np.ones(int(n_bytes / 8))
    n_reads = int(1e8 / values.nbytes) + 1
    return n_reads * values.nbytes / measure_seconds(lambda: [values @ values for _ in range(n_reads)], 5)


def benchmark_memory_limit() -> None:
    """The headline's updates, beside the time to read what an exact update needs.

    Each update reads the n samples' values in the new sample's nonzero columns. If the solution changes, it
    also reads the float32 kernel rows of the m margin vectors, and half of an m × m float64 matrix.
    """
    print_table_header("set", "m", "changed", "kB per update", "GB/s", "limit, µs", "update, µs", "ratio")
    ratios = []
    for name in filter_dataset_names(BINARY_DATASETS):
        run = time_stream(name)
        assert run is not None
        model = run.model
        magnitudes = np.abs(model.support().multipliers)
        m, support_fraction = int(np.count_nonzero(magnitudes < model.C)), len(magnitudes) / model.window
        changed_fraction = (
            1 - (1 - support_fraction) ** 2
        )  # The new or the evicted sample is a support vector.
        row_bytes, margin_bytes = 8.0 * np.count_nonzero(run.X), 4 * m * (model.window + m)
        n_bytes, bandwidth = (
            row_bytes + changed_fraction * margin_bytes,
            _measure_bandwidth(row_bytes + margin_bytes),
        )
        limit = 1e6 * n_bytes / bandwidth
        ratios.append(run.mean_microseconds / limit)
        print_table_row(
            name,
            m,
            changed_fraction,
            n_bytes / 1e3,
            bandwidth / 1e9,
            limit,
            run.mean_microseconds,
            ratios[-1],
        )
    print_target_check("largest ratio", max(ratios), maximum=2)


def benchmark_variations() -> None:
    """Other windows, a large C, and 26 classes."""
    for params in ({"window": 200}, {"window": 10_000}, {"C": 100}):
        compare_with_refit(BINARY_DATASETS, **params)
    compare_with_refit(("letter",), is_multiclass=True)


def benchmark_family() -> None:
    """The other hinge-type models at window 2000."""
    for class_name, names, min_speedup in [
        ("SVR", REGRESSION_DATASETS, 200),
        ("OneClassSVM", ANOMALY_DATASETS, 200),
        ("NuSVC", BINARY_DATASETS, 100),
        ("NuSVR", REGRESSION_DATASETS, 100),
    ]:
        params = {"nu": 0.15} if class_name == "NuSVC" else {}  # The default is infeasible on ijcnn1 and a9a.
        print_target_check(
            class_name, geometric_mean(compare_with_refit(names, class_name, **params)), minimum=min_speedup
        )


def benchmark_smooth() -> None:
    """An update under a smooth loss, compared with our own cold fit of the same window."""
    print_table_header("set", "loss", "µs per sample", "cold fit, ms", "speedup")
    speedups = []
    for name in filter_dataset_names(("banana", "elec2", "a9a")):
        for loss in ("dwd", "flame", "logistic", "lum"):
            run = time_stream(name, "LargeMarginClassifier", timed_count=_WARM_UP_UPDATES, loss=loss)
            estimator = streamsvm.sklearn.LargeMarginClassifier(loss=loss, gamma=run.model.gamma_)
            fit_seconds = measure_seconds(lambda run=run, estimator=estimator: estimator.fit(run.X, run.y), 3)
            speedups.append(1e6 * fit_seconds / run.mean_microseconds)
            print_table_row(name, loss, run.mean_microseconds, 1e3 * fit_seconds, speedups[-1])
    print_target_check("geometric mean", geometric_mean(speedups), minimum=20)


def benchmark_update_every() -> None:
    """Solving every 256 samples, compared with solving every sample."""
    print_table_header("set", "every sample, µs", "every 256, µs", "speedup")
    speedups = {}
    for name in filter_dataset_names(BINARY_DATASETS):
        repetitions = [
            (time_stream(name).mean_microseconds, time_stream(name, update_every=256).mean_microseconds)
            for _ in range(3)
        ]
        per_sample, batched = np.median(repetitions, axis=0)
        speedups[name] = per_sample / batched
        print_table_row(name, per_sample, batched, speedups[name])
    for name, speedup in speedups.items():
        print_target_check(name, speedup, minimum=5 if name in ("a9a", "letter", "usps") else 1)


def benchmark_solvers() -> None:
    """`solver="auto"` against each fixed solver, in µs per sample."""
    names, max_ratio = ("auto", "incremental", "smo", "chunking", "osuna"), 0.0
    print_table_header("set", "C", "update_every", *names, "auto / best")
    for name in filter_dataset_names(BINARY_DATASETS):
        for C, interval in ((1, 1), (100, 1), (1, 256), (100, 256)):
            # The pairwise solvers are slow with update_every=1, so they are timed on fewer rows.
            costs = [
                time_stream(
                    name,
                    C=C,
                    update_every=interval,
                    solver=solver,
                    timed_count=1024 if interval > 1 or solver in names[:2] else 64,
                ).mean_microseconds
                for solver in names
            ]
            max_ratio = max(max_ratio, costs[0] / min(costs[1:]))
            print_table_row(name, C, interval, *costs, costs[0] / min(costs[1:]))
    print_target_check("maximum of auto / best", max_ratio, maximum=1.25)


def benchmark_text() -> None:
    """`TFIDF() | SVC(kernel="linear")` on the SMS spam collection, including vectorization."""
    lines = (common.options.data / "sms.tsv").read_text(encoding="utf-8").split("\n")
    labels, texts = zip(*(line.split("\t", 1) for line in lines), strict=True)
    pipeline, is_correct_by_row = feature_extraction.TFIDF() | streamsvm.SVC(kernel="linear"), []
    for message, label in zip(texts, labels, strict=True):
        probabilities = pipeline.predict_proba_one(message)
        is_correct_by_row.append(
            (
                pipeline.predict_one(message) == label,
                max(probabilities, key=probabilities.get, default=None) == label,
            )
        )
        pipeline.learn_one(message, label)
    update_seconds = measure_step_times(pipeline.clone(), texts, labels)[2000:].mean()
    X = DictVectorizer().fit_transform(map(pipeline["TFIDF"].transform_one, texts[-2000:]))
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    fit_seconds = measure_seconds(lambda: svm.SVC(kernel="linear").fit(X, labels[-2000:]), 5)
    print(f"{1e6 * update_seconds:.0f} µs per message; a refit takes {1e3 * fit_seconds:.0f} ms")
    by_sign, by_probability = np.transpose(is_correct_by_row)
    print(f"on a full window {by_sign[2000:].mean():.2%}; by highest probability {by_probability.mean():.2%}")
    print_target_check("accuracy", by_sign.mean(), minimum=0.97)
    print_target_check("speedup over a refit", fit_seconds / update_seconds, minimum=100)


if __name__ == "__main__":
    with threadpool_limits(1):
        common.run_benchmarks(
            __doc__,
            benchmark_headline,
            benchmark_memory_limit,
            benchmark_variations,
            benchmark_family,
            benchmark_smooth,
            benchmark_update_every,
            benchmark_solvers,
            benchmark_text,
        )
