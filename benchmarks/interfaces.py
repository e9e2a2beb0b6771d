"""The cost of every model through every interface, and the fraction of `streamsvm run` spent on reading."""

import json
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from click.testing import CliRunner
from river import base, datasets
from sklearn.datasets import dump_svmlight_file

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
from benchmarks.kafka import measure_consume_microseconds
from streamsvm import cli
from streamsvm.io.options import ReadOptions
from streamsvm.io.source import open_source
from streamsvm.models.catalog import MODELS
from streamsvm.streaming.introspection import adapt_to_regressor

# For each case: the window, the number of features, and the standard deviation of the noise in the targets.
CASES = {
    "small": (200, 10, 0.0),
    "default": (2000, 10, 0.0),
    "long": (20_000, 10, 0.0),
    "wide": (2000, 100, 0.0),
    "noisy": (2000, 10, 1.5),
}
_MIN_TIMED_ROWS = 500  # The first updates after a load rebuild the caches, and would dominate fewer rows.
_MAX_TIMED_ROWS = 3000
_TIME_LIMIT_SECONDS = 2.0


def make_friedman_dataset(row_count: int, n_features: int) -> tuple[np.ndarray, np.ndarray]:
    """Generate Friedman's regression problem, which no default was tuned on.

    Features after the first ten are noisy copies of those.
    """
    pairs = list(datasets.synth.Friedman(seed=0).take(row_count))
    X = np.tile([list(x.values()) for x, _ in pairs], n_features // 10)
    X[:, 10:] += np.random.default_rng(0).normal(0, 0.1, X[:, 10:].shape)
    return X, common.standardize_columns(np.array([y for _, y in pairs]))


def run_command(*arguments: Any, command: str = "run") -> dict[str, Any]:
    return json.loads(
        CliRunner().invoke(cli.main, [command, *map(str, arguments), "--json"], catch_exceptions=False).stdout
    )


def _measure_interfaces(model_class: Any, case: str, directory: Path) -> list[Any]:
    """Return one table row. A batch fills the window, and each streaming interface resumes from it."""
    window, n_features, noise = CASES[case]
    X, y = make_friedman_dataset(window + _MAX_TIMED_ROWS, n_features)
    y += np.random.default_rng(0).normal(0, noise, len(y))
    y, model = (
        (y > 0).astype(int) if issubclass(model_class, base.Classifier) else y,
        model_class(window=window, cache_size=max(200, window / 10)),
    )
    samples, targets = convert_to_dicts(X), y.tolist()
    frame, checkpoint_path, csv_path = pd.DataFrame(samples), directory / "start.svm", directory / "rows.csv"
    batch_seconds = measure_seconds(lambda: common.learn_batch(model, frame[:window], y[:window])) / window
    predict_seconds = (
        measure_seconds(lambda: common.predict_batch(model, frame[-_MAX_TIMED_ROWS:])) / _MAX_TIMED_ROWS
    )
    adapter = getattr(streamsvm.sklearn, model_class.__name__, None)
    params = {"gamma": model.gamma_} if hasattr(model, "gamma") else {}
    fit_seconds = adapter and measure_seconds(lambda: adapter(**params).fit(X[:window], y[:window])) / window
    predict_one = getattr(adapt_to_regressor(model), "predict_one", None) or model.score_one
    predict_one_seconds = measure_seconds(lambda: list(map(predict_one, samples[-200:]))) / 200
    frame.assign(y=y)[:window].to_csv(csv_path, index=False)
    fit_arguments = (
        csv_path,
        "--target",
        "y",
        "--model",
        model_class.__name__.lower(),
        "--checkpoint",
        directory / "fit.svm",
    )
    fit_command_seconds = measure_seconds(lambda: run_command(*fit_arguments, command="fit")) / window
    (directory / "fit.svm").unlink()
    streamsvm.save(model, checkpoint_path)
    model, end, start_time = streamsvm.load(checkpoint_path), window, time.perf_counter()
    while end < window + _MIN_TIMED_ROWS or (
        end < len(y) and time.perf_counter() - start_time < _TIME_LIMIT_SECONDS
    ):
        measure_step_times(model, samples[end : end + 4], targets[end : end + 4])
        end += 4
    update_seconds = (time.perf_counter() - start_time) / (end - window)
    frame.assign(y=y)[window:end].to_csv(csv_path, index=False)
    command_seconds = run_command(csv_path, "--target", "y", "--from", checkpoint_path)["seconds"] / (
        end - window
    )
    kafka_microseconds = measure_consume_microseconds(
        samples[window:end], targets[window:end], "--from", str(checkpoint_path)
    )
    return [
        case,
        1e6 * update_seconds,
        1e6 * command_seconds,
        kafka_microseconds,
        1e6 * batch_seconds,
        1e6 * fit_seconds if fit_seconds else "",
        1e6 * fit_command_seconds,
        1e6 * predict_one_seconds,
        1e6 * predict_seconds,
    ]


def _print_interface_table(model_classes: Iterable[Any]) -> None:
    print_table_header(
        "model",
        "case",
        "one by one",
        "`run`",
        "`consume`",
        "`learn_many`",
        "adapter's `fit`",
        "`fit`",
        "`predict_one`",
        "batch prediction",
    )
    with tempfile.TemporaryDirectory() as directory:
        for model_class in model_classes:
            for case in filter_dataset_names(CASES):
                print_table_row(
                    model_class.__name__, *_measure_interfaces(model_class, case, Path(directory))
                )


def benchmark_auto() -> None:
    """The self-tuning models, in µs per row, with a cache that grows with the window."""
    _print_interface_table(model for name, model in MODELS.items() if name.startswith("auto"))


def benchmark_table() -> None:
    """The same for all other models, with default parameters."""
    _print_interface_table(model for name, model in MODELS.items() if not name.startswith("auto"))


def benchmark_reading() -> None:
    """The time to read a file, as a fraction of the time of `run` with its default model."""
    with tempfile.TemporaryDirectory() as directory:
        sparse_path, dense_path = Path(directory, "a9a.txt"), Path(directory, "elec2.csv")
        dump_svmlight_file(*common.load_dataset("a9a"), str(sparse_path), zero_based=False)
        X, y = common.load_dataset("elec2")
        pd.DataFrame(convert_to_dicts(X)).assign(y=y).to_csv(dense_path, index=False)
        for path, target in ((sparse_path, None), (dense_path, "y")):
            start_time = time.perf_counter()
            with open_source(str(path), ReadOptions(target=target)) as source:
                row_count = sum(1 for _ in source)
            read_seconds = time.perf_counter() - start_time
            total_seconds = run_command(path, *(["--target", target] if target else []))["seconds"]
            print_target_check(
                f"{path.name}, {1e6 * read_seconds / row_count:.1f} µs per row",
                read_seconds / total_seconds,
                maximum=0.2,
            )


if __name__ == "__main__":
    common.load_compiled_code()
    common.run_benchmarks(__doc__, benchmark_auto, benchmark_table, benchmark_reading)
