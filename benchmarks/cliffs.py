"""Inputs on which an update can be far slower than usual. One thread."""

import numpy as np
from threadpoolctl import threadpool_limits

import streamsvm
from benchmarks import common
from benchmarks.common import convert_to_dicts, measure_step_times, print_target_check


def benchmark_large_margin_set() -> None:
    """AutoSVC on poker hands, labelled by their number of repeated ranks. Most samples are on the margin."""
    common.load_compiled_code()
    rng = np.random.default_rng(0)
    category_codes, ranks = np.divmod([rng.choice(52, 5, replace=False) for _ in range(5000)], 13)
    labels = [5 - len(set(hand)) for hand in ranks.tolist()]
    times = measure_step_times(
        streamsvm.AutoSVC(), convert_to_dicts(np.hstack((category_codes, ranks))), labels
    )
    print_target_check("ms per row, from row 2,000", 1e3 * times[2000:].mean(), maximum=5)


def benchmark_equal_rows() -> None:
    """A linear SVC on 100,000 rows of binary columns, of which thousands tie on the margin."""
    rng = np.random.default_rng(0)
    for n_columns in (6, 12):
        X = (rng.random((102_000, n_columns)) > 0.5).astype(float)
        y = X[:, 0] + X[:, 1] + 0.7 * rng.normal(size=len(X)) > 1
        model = streamsvm.SVC(kernel="linear")
        model.learn_many(X[:100_000], y[:100_000])
        samples = [dict(enumerate(row)) for row in X[100_000:].tolist()]
        times = measure_step_times(model, samples, y[100_000:].tolist())
        print_target_check(f"{n_columns} columns, ms per row", 1e3 * times[20:].mean(), maximum=1)


def benchmark_wide_vectors() -> None:
    """AutoDetector on vectors of 3,840 numbers."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 20)) @ rng.normal(size=(20, 3840)) + rng.normal(size=(3000, 3840))
    samples = [{"vector": row} for row in X]
    measure_step_times(streamsvm.AutoDetector(), samples[:200], [None] * 200)  # Loads the compiled code.
    times = measure_step_times(streamsvm.AutoDetector(), samples, [None] * len(samples))
    print(f"{1e3 * times[2000:].mean():.1f} ms per row with a full window")
    print_target_check("ms per row", 1e3 * times.mean(), maximum=20)
    print_target_check("slowest row, ms", 1e3 * times.max(), maximum=200)


if __name__ == "__main__":
    with threadpool_limits(1):
        common.run_benchmarks(
            __doc__, benchmark_large_margin_set, benchmark_equal_rows, benchmark_wide_vectors
        )
