"""AutoDetector's test-then-train ROC AUC and cost, compared with a periodically refitted isolation forest."""

import gc
import json
from statistics import mean

import numpy as np
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

import streamsvm
from benchmarks import common
from benchmarks.common import (
    convert_to_dicts,
    filter_dataset_names,
    measure_step_times,
    print_table_header,
    print_table_row,
    print_target_check,
)

DATASET_SPLITS = {
    "first": ("annthyroid", "donors", "musk", "pageblocks", "vowels"),
    "second": ("cardio", "mammography", "optdigits", "pendigits"),
}
FIRST_SCORED_ROW = 250


def score_stream(X: np.ndarray) -> tuple[list[float], np.ndarray]:
    """Return each row's score before it is learned, and the seconds to score and learn it."""
    scores: list[float] = []
    samples = convert_to_dicts(X)
    gc.collect()  # Otherwise a collection of this script's objects could be timed as part of an update.
    return scores, measure_step_times(streamsvm.AutoDetector(), samples, [None] * len(samples), scores)


def benchmark_suite() -> None:
    """The suite's anomaly streams. The isolation forest's scores come from peers.json."""
    peers = json.loads((common.options.data / "suite" / "peers.json").read_text())["anomaly"]
    for n_features in (20, 150):  # These runs load the compiled code.
        score_stream(np.random.default_rng(0).standard_cauchy((1200, n_features)))
    print_table_header("stream", "split", "ROC AUC", "isolation forest", "µs per row", "slowest update, ms")
    advantages: dict[str, list[float]] = {}
    max_seconds = 0.0
    for split, names in DATASET_SPLITS.items():
        for name in filter_dataset_names(names):
            X, y = common.load_dataset(f"suite/anomaly_{name}")
            scores, times = score_stream(X)
            auc = roc_auc_score(y[FIRST_SCORED_ROW:], scores[FIRST_SCORED_ROW:])
            forest_auc = peers[name]["isolation forest"]
            print_table_row(
                name, split, f"{auc:.3f}", f"{forest_auc:.3f}", 1e6 * times.mean(), 1e3 * times.max()
            )
            advantages.setdefault(split, []).append(auc - forest_auc)
            max_seconds = max(max_seconds, times.max())
    print()
    for split, split_advantages in advantages.items():
        print(f"mean advantage, {split} split: {mean(split_advantages):+.3f}")
    print_target_check(
        "mean advantage",
        mean(advantage for split_advantages in advantages.values() for advantage in split_advantages),
        minimum=0.01,
    )
    print_target_check("slowest update, ms", 1e3 * max_seconds, maximum=50)


if __name__ == "__main__":
    with threadpool_limits(1):
        common.run_benchmarks(__doc__, benchmark_suite)
