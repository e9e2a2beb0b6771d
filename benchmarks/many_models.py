"""The speedup of two Dask workers over one, and the time to save and load a checkpoint."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from distributed import Client, LocalCluster

import streamsvm
from benchmarks import common
from benchmarks.common import convert_to_dicts, make_binary_dataset, measure_seconds, print_target_check
from streamsvm.streaming.many import evaluate_many, grid


def make_stream() -> Iterator[tuple[dict[str, float], int]]:
    X, y = make_binary_dataset(5000)
    return zip(convert_to_dicts(X), y.tolist(), strict=True)


def measure_grid_seconds(n_workers: int) -> float:
    # The slowest models run first, so that both workers finish at about the same time.
    models = grid(streamsvm.SVC(window=500), C=[10, 3, 1, 0.3], gamma=[0.04, 0.02, 0.01, 0.005])
    cluster = LocalCluster(
        n_workers=n_workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster) as client:
        client.run(common.load_compiled_code)

        def evaluate_grid() -> None:
            for outcome in evaluate_many(models, {"synthetic": make_stream}, client.get_executor(pure=False)):
                if outcome.error:
                    raise outcome.error

        return measure_seconds(evaluate_grid, 3)


def benchmark_dask() -> None:
    """A grid of 16 models on 5,000 synthetic rows."""
    one_worker_seconds, two_worker_seconds = measure_grid_seconds(1), measure_grid_seconds(2)
    print(f"one worker {one_worker_seconds:.2f} s, two workers {two_worker_seconds:.2f} s")
    print_target_check("speedup", one_worker_seconds / two_worker_seconds, minimum=1.7)


def benchmark_checkpoint() -> None:
    """Milliseconds to save and load a window of 10,000 samples with 20 features and string ids."""
    model = streamsvm.SVC(window=10_000)
    model.learn_many(*make_binary_dataset(10_000), ids=[f"customer {index}" for index in range(10_000)])
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.svm")
        print_target_check(
            "save", 1e3 * measure_seconds(partial(streamsvm.save, model, path), 5), maximum=100
        )
        print_target_check("load", 1e3 * measure_seconds(partial(streamsvm.load, path), 5), maximum=100)


if __name__ == "__main__":
    common.run_benchmarks(__doc__, benchmark_checkpoint, benchmark_dask)
