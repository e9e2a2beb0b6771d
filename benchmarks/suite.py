"""AutoSVC and AutoSVR compared with the best of River, MOA and LightGBM, whose scores are in peers.json."""

import gc
import json
import runpy
from statistics import geometric_mean
from typing import Any

import numpy as np
from river import forest, preprocessing
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

import streamsvm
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

DATASET_SPLITS = {
    "classification": {
        "tuned on": ("elec2", "hypothyroid", "interchanging_rbf", "kr_vs_kp", "magic", "segment"),
        "held out": ("campaign", "chessboard", "keystroke", "letter", "optdigits", "weather"),
    },
    "regression": {
        "tuned on": ("bank32nh", "bike", "cadata", "mv", "puma8NH"),
        "held out": ("abalone", "ailerons", "fried", "pol"),
    },
}
FIRST_SCORED_ROW = 10


def compare_with_peers(task: str, model: Any, river_forest: Any, targets: tuple[float, float, float]) -> None:
    """Print one task's results. `targets` bound the mean error ratio, the maximum one, and the time ratio."""
    peers = json.loads((common.options.data / "suite" / "peers.json").read_text())[task]
    is_classification = task == "classification"
    print_table_header(
        "stream",
        "split",
        "error",
        "best peer's",
        "peer",
        "ratio",
        "µs per row",
        "ARF's",
        "99th percentile, ms",
        "slowest, ms",
    )
    ratios: dict[str, list[float]] = {}
    time_ratios = []
    max_seconds = max_mean_seconds = max_p99_seconds = 0.0
    for split, names in DATASET_SPLITS[task].items():
        for name in filter_dataset_names(names):
            X, y = common.load_dataset(f"suite/{task}_{name}")
            samples = convert_to_dicts(X)
            # A short first run loads the compiled code.
            measure_step_times(model.clone(), samples[:2200], y[:2200].tolist())
            gc.collect()  # Otherwise a collection of this script's objects could be timed as an update.
            predictions: list[Any] = []
            times = measure_step_times(model.clone(), samples, y.tolist(), predictions)
            forest_times = measure_step_times(river_forest.clone(), samples, y.tolist())
            scored_predictions = np.array(predictions[FIRST_SCORED_ROW:])
            error = np.mean(
                100 * (scored_predictions != y[FIRST_SCORED_ROW:])
                if is_classification
                else abs(scored_predictions - y[FIRST_SCORED_ROW:])
            )
            errors = {
                peer: 100 - score if is_classification else score for peer, score in peers[name].items()
            }
            best_peer = min(errors, key=errors.__getitem__)
            ratio = float(error / errors[best_peer])
            p99_seconds = float(np.quantile(times, 0.99))
            max_mean_seconds, max_p99_seconds = (
                max(max_mean_seconds, times.mean()),
                max(max_p99_seconds, p99_seconds),
            )
            timings = 1e6 * times.mean(), 1e6 * forest_times.mean(), 1e3 * p99_seconds, 1e3 * times.max()
            print_table_row(name, split, float(error), errors[best_peer], best_peer, f"{ratio:.2f}", *timings)
            ratios.setdefault(split, []).append(ratio)
            time_ratios.append(times.mean() / forest_times.mean())
            if not is_classification or len(np.unique(y)) <= 10:
                max_seconds = max(max_seconds, times.max())
    print()
    for split, split_ratios in ratios.items():
        print(f"error over the best peer's, {split}: {geometric_mean(split_ratios):.3f}")
    all_ratios = [ratio for split_ratios in ratios.values() for ratio in split_ratios]
    print_target_check(
        "error over the best peer's, geometric mean", geometric_mean(all_ratios), maximum=targets[0]
    )
    print_target_check("maximum", max(all_ratios), maximum=targets[1])
    print_target_check("time over ARF's, geometric mean", geometric_mean(time_ratios), maximum=targets[2])
    print_target_check("largest mean time, ms", 1e3 * max_mean_seconds, maximum=5)
    print_target_check("largest 99th percentile, ms", 1e3 * max_p99_seconds, maximum=15)
    print_target_check("slowest update with up to 10 classes, ms", 1e3 * max_seconds, maximum=50)


def benchmark_classification() -> None:
    """AutoSVC, as error rate in percent."""
    compare_with_peers("classification", streamsvm.AutoSVC(), forest.ARFClassifier(seed=0), (0.95, 1.5, 1.5))


def benchmark_regression() -> None:
    """AutoSVR, as mean absolute error."""
    river_forest = preprocessing.StandardScaler() | forest.ARFRegressor(seed=0)
    compare_with_peers("regression", streamsvm.AutoSVR(), river_forest, (0.88, 1.1, 0.7))


def make_payments(row_count: int, seed: int) -> tuple[Any, np.ndarray]:
    """Generate card payments with 0.5% fraud, with the hour as a numeric feature."""
    table = runpy.run_path(str(common.options.data / "payments.py"))["payments"](row_count, seed)
    table["hour"] = table["time"].dt.hour + table["time"].dt.minute / 60
    return table.drop(columns=["payment", "customer", "time", "fraud"]), table["fraud"].to_numpy()


def benchmark_delayed_labels() -> None:
    """AutoSVC() on 60,000 payments with labels delayed by 2,000 rows, scored from row 20,000."""
    print_table_header("seed", "ROC AUC", "mean probability over the fraud rate")
    for seed in range(3):
        X, y = make_payments(60_000, seed)
        samples = X.to_dict("records")
        model = streamsvm.AutoSVC()
        probabilities = []
        for index, x in enumerate(samples):
            probabilities.append(model.predict_proba_one(x).get(True, 0.0))
            if index >= 2000:
                model.learn_one(samples[index - 2000], y.item(index - 2000))
        print_table_row(
            seed,
            roc_auc_score(y[20_000:], probabilities[20_000:]),
            float(np.mean(probabilities[20_000:]) / y[20_000:].mean()),
        )


def benchmark_large_batch() -> None:
    """A batch of 1,000,000 payments, scored on the next 100,000, compared with default LightGBM."""
    import lightgbm

    common.load_compiled_code()
    X, y = make_payments(1_100_000, seed=0)
    categorical_X = X.astype({"merchant": "category", "region": "category"})
    model = streamsvm.AutoSVC()
    peer = lightgbm.LGBMClassifier(n_jobs=1, verbose=-1)
    seconds = measure_seconds(lambda: model.learn_many(X[:1_000_000], y[:1_000_000]))
    peer_seconds = measure_seconds(lambda: peer.fit(categorical_X[:1_000_000], y[:1_000_000]))
    score = roc_auc_score(y[1_000_000:], model.predict_proba_many(X[1_000_000:])[True])
    peer_score = roc_auc_score(y[1_000_000:], peer.predict_proba(categorical_X[1_000_000:])[:, 1])
    print_table_header("model", "seconds", "ROC AUC")
    print_table_row(model.members[0], seconds, score)
    print_table_row("LightGBM", peer_seconds, peer_score)
    print_target_check("seconds", seconds, maximum=60)
    print_target_check("advantage in ROC AUC", score - peer_score, minimum=-0.01)


if __name__ == "__main__":
    with threadpool_limits(1):
        common.run_benchmarks(
            __doc__,
            benchmark_classification,
            benchmark_regression,
            benchmark_delayed_labels,
            benchmark_large_batch,
        )
