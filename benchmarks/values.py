"""Text, dates and vectors: accuracy on real messages, and the cost of each feature type and file format."""

import csv
import datetime
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from river import base, feature_extraction, naive_bayes

import streamsvm
from benchmarks import common
from benchmarks.common import (
    measure_seconds,
    measure_step_times,
    print_table_header,
    print_table_row,
    print_target_check,
)
from benchmarks.interfaces import make_friedman_dataset, run_command
from benchmarks.kafka import measure_consume_microseconds
from streamsvm.io.options import ReadOptions
from streamsvm.io.source import open_source
from streamsvm.models.catalog import MODELS

_WINDOW = 500
_TIMED_ROWS = 1000
_FILE_ROWS = 20_000
_START_TIME = datetime.datetime(2024, 1, 1)


def _compute_accuracy_and_f1(labels: list[str], predictions: list[Any]) -> tuple[float, float]:
    """Return the accuracy and the spam F1. A row without a prediction counts as an error."""
    is_spam = np.array(labels) == "spam"
    is_flagged = np.array([prediction == "spam" for prediction in predictions])
    accuracy = np.mean([label == prediction for label, prediction in zip(labels, predictions, strict=True)])
    return float(accuracy), float(2 * np.sum(is_spam & is_flagged) / (is_spam.sum() + is_flagged.sum()))


def benchmark_text() -> None:
    """`streamsvm run sms.tsv --target 1`, compared with River's naive Bayes."""
    path = common.options.data / "sms.tsv"
    lines = path.read_text(encoding="utf-8").splitlines()
    labels, messages = map(list, zip(*(line.split("\t", 1) for line in lines), strict=True))
    print_table_header("model", "accuracy, %", "spam F1", "µs per message")
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "predictions.csv")
        result = run_command(path, "--target", "1", "--predictions", output)
        with output.open(encoding="utf-8") as file:
            accuracy, f1 = _compute_accuracy_and_f1(
                labels, [line["prediction"] for line in csv.DictReader(file)]
            )
    print_table_row("`streamsvm run`", f"{100 * accuracy:.2f}", f1, 1e6 * result["seconds"] / len(labels))
    peer_f1s = []
    for vectorizer_class in (feature_extraction.BagOfWords, feature_extraction.TFIDF):
        for classifier_class in (
            naive_bayes.MultinomialNB,
            naive_bayes.ComplementNB,
            naive_bayes.BernoulliNB,
        ):
            predictions: list[Any] = []
            microseconds = (
                1e6
                * measure_step_times(
                    vectorizer_class() | classifier_class(), messages, labels, predictions
                ).mean()
            )
            peer_accuracy, peer_f1 = _compute_accuracy_and_f1(labels, predictions)
            peer_f1s.append(peer_f1)
            print_table_row(
                f"{vectorizer_class.__name__}, {classifier_class.__name__}",
                f"{100 * peer_accuracy:.2f}",
                peer_f1,
                microseconds,
            )
    print_target_check("accuracy", accuracy, minimum=0.975)
    print_target_check("spam F1", f1, minimum=max(peer_f1s))


# For each feature type: a function from a step and ten numbers between 0 and 1 to a sample.
_SAMPLE_FACTORIES: dict[str, Callable[[int, list[float]], dict[str, Any]]] = {
    "numbers": lambda step, x: {f"x{index}": value for index, value in enumerate(x)},
    "vector": lambda step, x: {"v": x},
    "date": lambda step, x: (
        _SAMPLE_FACTORIES["numbers"](step, x) | {"at": _START_TIME + datetime.timedelta(hours=step)}
    ),
    "text": lambda step, x: {
        "note": " ".join(f"{chr(97 + n)}{chr(97 + int(20 * v))}" for n, v in enumerate(x))
    },
}


def _make_table(samples: list[dict[str, Any]], targets: list[Any]) -> pd.DataFrame:
    return pd.DataFrame(samples).assign(y=targets)


def _measure_interfaces(
    model_class: Any, samples: list[dict[str, Any]], targets: list[Any], directory: Path
) -> list[float]:
    """Return the µs per row of each interface. The streaming ones start from a window that a batch filled."""
    model = model_class(window=_WINDOW)
    initial_frame = pd.DataFrame(samples[:_WINDOW])
    batch_seconds = measure_seconds(lambda: common.learn_batch(model, initial_frame, targets[:_WINDOW]))
    samples = samples[_WINDOW:]
    targets = targets[_WINDOW:]
    frame = pd.DataFrame(samples)
    predict_seconds = measure_seconds(lambda: common.predict_batch(model, frame))
    checkpoint_path = directory / "start.svm"
    streamsvm.save(model, checkpoint_path)
    update_seconds = measure_step_times(streamsvm.load(checkpoint_path), samples, targets).sum()
    _make_table(samples, targets).to_csv(directory / "rows.csv", index=False)
    command_seconds = run_command(directory / "rows.csv", "--target", "y", "--from", checkpoint_path)[
        "seconds"
    ]
    kafka_microseconds = measure_consume_microseconds(samples, targets, "--from", str(checkpoint_path))
    return [
        1e6 * update_seconds / _TIMED_ROWS,
        1e6 * command_seconds / _TIMED_ROWS,
        kafka_microseconds,
        1e6 * batch_seconds / _WINDOW,
        1e6 * predict_seconds / _TIMED_ROWS,
    ]


def benchmark_kinds() -> None:
    """µs per row of Friedman's problem, with its ten numbers encoded as each feature type."""
    X, y = make_friedman_dataset(_WINDOW + _TIMED_ROWS, 10)
    print_table_header(
        "model", "feature type", "one by one", "`run`", "`consume`", "`learn_many`", "`decision_many`"
    )
    with tempfile.TemporaryDirectory() as directory:
        for name in common.filter_dataset_names(MODELS):
            targets = ((y > 0).astype(int) if issubclass(MODELS[name], base.Classifier) else y).tolist()
            for feature_type, make_sample in _SAMPLE_FACTORIES.items():
                samples = [make_sample(step, x) for step, x in enumerate(X.tolist())]
                print_table_row(
                    MODELS[name].__name__,
                    feature_type,
                    *_measure_interfaces(MODELS[name], samples, targets, Path(directory)),
                )


_WRITERS: dict[str, Callable[[pd.DataFrame, Path], object]] = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True, date_format="iso"),
    "json": lambda table, path: table.to_json(path, orient="records", date_format="iso"),
    "parquet": lambda table, path: table.to_parquet(path),
    "xlsx": lambda table, path: table.to_excel(path, index=False),
}


def _measure_read_microseconds(path: Path) -> float:
    start_time = time.perf_counter()
    with open_source(str(path), ReadOptions(target="y")) as source:
        row_count = sum(1 for _ in source)
    return 1e6 * (time.perf_counter() - start_time) / row_count


def benchmark_formats() -> None:
    """µs to read a row in each file format. This cost is independent of the model."""
    X, y = make_friedman_dataset(_FILE_ROWS, 10)
    print_table_header("feature type", *_WRITERS)
    with tempfile.TemporaryDirectory() as directory:
        for feature_type, make_sample in _SAMPLE_FACTORIES.items():
            table = _make_table(
                [make_sample(step, x) for step, x in enumerate(X.round(6).tolist())], y.tolist()
            )
            costs = []
            for suffix, write in _WRITERS.items():
                path = Path(directory, f"rows.{suffix}")
                write(
                    table.assign(v=table["v"].map(json.dumps))
                    if suffix == "xlsx" and "v" in table
                    else table,
                    path,
                )
                costs.append(min(_measure_read_microseconds(path) for _ in range(2)))
            print_table_row(feature_type, *costs)


if __name__ == "__main__":
    common.load_compiled_code()
    common.run_benchmarks(__doc__, benchmark_text, benchmark_kinds, benchmark_formats)
