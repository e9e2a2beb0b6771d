"""AutoSVC and AutoSVR on raw tables. Every fourth row is held out, and index.json has the peers' losses."""

import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from click.testing import CliRunner
from threadpoolctl import threadpool_limits

import streamsvm
from benchmarks import common
from benchmarks.common import (
    filter_dataset_names,
    measure_seconds,
    print_table_header,
    print_table_row,
    print_target_check,
)
from streamsvm.cli import main
from streamsvm.io.options import ReadOptions
from streamsvm.io.source import open_source
from streamsvm.streaming.saved_model import read_saved_model

MIN_PROBABILITY = 1e-4


class Table(NamedTuple):
    name: str
    target: str
    is_classification: bool
    training_rows: pd.DataFrame
    test_rows: pd.DataFrame


def iter_tables() -> Iterator[Table]:
    directory = common.options.data / "tables"
    index = json.loads((directory / "index.json").read_text())
    for name in filter_dataset_names(index):
        rows = pd.read_parquet(directory / f"{name}.parquet")
        is_held_out = np.arange(len(rows)) % 4 == 3
        is_classification = index[name]["task"] == "classification"
        yield Table(name, index[name]["target"], is_classification, rows[~is_held_out], rows[is_held_out])


def compute_loss(table: Table, predictions: Any) -> float:
    """Return the log loss of a frame of probabilities by label, or the mean absolute error of predictions."""
    targets = table.test_rows[table.target]
    if not table.is_classification:
        return float(np.abs(np.asarray(predictions) - targets.to_numpy(float)).mean())
    probabilities = predictions.to_numpy()[np.arange(len(targets)), predictions.columns.get_indexer(targets)]
    return float(-np.log(probabilities.clip(MIN_PROBABILITY)).mean())


def fit_model(table: Table, rows: pd.DataFrame) -> Any:
    model: Any = streamsvm.AutoSVC() if table.is_classification else streamsvm.AutoSVR()
    model.learn_many(rows.drop(columns=table.target), rows[table.target])
    return model


def predict_test_rows(table: Table, model: Any) -> Any:
    X = table.test_rows.drop(columns=table.target)
    return model.predict_proba_many(X) if table.is_classification else model.predict_many(X)


def predict_after_learn_many(table: Table, rows: pd.DataFrame) -> Any:
    return predict_test_rows(table, fit_model(table, rows))


def fit_catboost(table: Table) -> tuple[Any, float]:
    """Return default CatBoost's predictions, with native categories, and its fit time on one thread."""
    import catboost

    X, X_test = (rows.drop(columns=table.target) for rows in (table.training_rows, table.test_rows))
    categories = X.select_dtypes(exclude=["number", "bool"]).columns.tolist()
    X, X_test = (
        rows.assign(**{name: rows[name].map(str).astype(str).fillna("") for name in categories})
        for rows in (X, X_test)
    )
    model_class = catboost.CatBoostClassifier if table.is_classification else catboost.CatBoostRegressor
    model = model_class(thread_count=1, cat_features=categories, verbose=False, allow_writing_files=False)
    seconds = measure_seconds(lambda: model.fit(X, table.training_rows[table.target]))
    if table.is_classification:
        return pd.DataFrame(model.predict_proba(X_test), columns=model.classes_), seconds
    return model.predict(X_test), seconds


def benchmark_catboost() -> None:
    """The loss and the fit time of `learn_many`, beside default CatBoost's."""
    common.load_compiled_code()
    index = json.loads((common.options.data / "tables" / "index.json").read_text())
    print_table_header("table", "loss", "over CatBoost's recorded", "over this run's", "fit, s", "CatBoost's")
    loss_ratios: dict[bool, list[float]] = {True: [], False: []}
    time_ratios = []
    for table in iter_tables():
        fit_model(table, table.training_rows[:500])  # Loads the code.
        start_time = time.perf_counter()
        model = fit_model(table, table.training_rows)
        seconds = time.perf_counter() - start_time
        loss = compute_loss(table, predict_test_rows(table, model))
        peer_predictions, peer_seconds = fit_catboost(table)
        ratio = loss / index[table.name]["peers"]["CatBoost"]
        loss_ratios[table.is_classification].append(ratio)
        time_ratios.append(seconds / peer_seconds)
        print_table_row(
            table.name, loss, ratio, loss / compute_loss(table, peer_predictions), seconds, peer_seconds
        )
    print()
    for is_classification, name, maximum in ((True, "log loss", 1.0), (False, "mean absolute error", 0.94)):
        if ratios := loss_ratios[is_classification]:
            print_target_check(f"{name}, geometric mean", geometric_mean(ratios), maximum=maximum)
    print_target_check("largest loss ratio", max(loss_ratios[True] + loss_ratios[False]), maximum=1.15)
    print_target_check("fit time over CatBoost's, geometric mean", geometric_mean(time_ratios), maximum=0.1)


def _measure_model_seconds(fit: Callable[[], Any], predict_many: Any, predict_one: Any) -> list[float]:
    """Return the seconds of `fit`, and of the other two functions on its result. Each is a median."""
    model = fit()
    return [
        measure_seconds(fit, 3),
        measure_seconds(lambda: predict_many(model), 5),
        measure_seconds(lambda: predict_one(model), 25),
    ]


def _compare_with_lightgbm(table: Table) -> tuple[list[float], list[float]]:
    """Return the seconds of a fit, a batch prediction and one prediction: streamsvm's, and LightGBM's."""
    import lightgbm

    X, X_test = (rows.drop(columns=table.target) for rows in (table.training_rows, table.test_rows))
    samples = itertools.cycle(X_test.to_dict("records"))
    own_seconds = _measure_model_seconds(
        lambda: fit_model(table, table.training_rows),
        lambda model: model.predict_many(X_test),
        lambda model: model.predict_one(next(samples)),
    )
    # LightGBM needs declared categories and plain names. That conversion is not timed.
    types = dict.fromkeys(X.select_dtypes(exclude=["number", "bool"]), "category")
    peer_X, peer_X_test = (rows.astype(types).set_axis(range(X.shape[1]), axis=1) for rows in (X, X_test))
    first_row = peer_X_test[:1]
    peer_class = lightgbm.LGBMClassifier if table.is_classification else lightgbm.LGBMRegressor
    return own_seconds, _measure_model_seconds(
        lambda: peer_class(n_jobs=1, verbose=-1).fit(peer_X, table.training_rows[table.target]),
        lambda peer: peer.predict(peer_X_test),
        lambda peer: peer.predict(first_row),
    )


def benchmark_lightgbm() -> None:
    """The time of a fit and of predictions, over default LightGBM's on the same frames."""
    print_table_header("table", "fit, s", "fit", "`predict_many`", "`predict_one`")
    ratios = []
    for table in iter_tables():
        own_seconds, peer_seconds = _compare_with_lightgbm(table)
        ratios.append(np.divide(own_seconds, peer_seconds).tolist())
        print_table_row(table.name, own_seconds[0], *ratios[-1])
    print()
    for name, column, maximum in zip(
        ("fit", "predict_many", "predict_one"), zip(*ratios, strict=True), (4, 1.5, 0.2), strict=True
    ):
        print_target_check(f"{name}, geometric mean", geometric_mean(column), maximum=maximum)


def predict_after_run(table: Table, rows: pd.DataFrame) -> Any:
    """Run the command on `rows`, and predict the test rows as they are read from a file."""
    with tempfile.TemporaryDirectory() as directory:
        training_path, test_path, checkpoint = (
            str(Path(directory) / name) for name in ("training.parquet", "test.parquet", "model.svm")
        )
        rows.to_parquet(training_path, index=False)
        table.test_rows.drop(columns=table.target).to_parquet(test_path, index=False)
        arguments = ["run", training_path, "--target", table.target, "--checkpoint", checkpoint]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        if result.exit_code:
            raise RuntimeError(result.output)
        saved_model = read_saved_model(checkpoint)
        options = ReadOptions(learned=saved_model.schema_state)
        with open_source(test_path, options) as source:
            X = [x for x, *_ in source]
    model = saved_model.model
    return pd.DataFrame(map(model.predict_proba_one, X)) if table.is_classification else model.predict_many(X)


def compare_row_orders(predict: Callable[[Table, pd.DataFrame], Any]) -> None:
    """Print the loss of each order over that of the shuffled rows."""
    print_table_header("table", "loss, shuffled", "file order", "by target", "by a feature", "feature")
    ratios = []
    for table in iter_tables():
        rows = table.training_rows
        numbers = rows.drop(columns=table.target).select_dtypes("number")
        # The feature that is most correlated with the target is the hardest case.
        feature = numbers.rank().corrwith(rows[table.target].rank()).abs().idxmax()
        shuffled_loss, *losses = (
            compute_loss(table, predict(table, ordered))
            for ordered in (
                rows.sample(frac=1, random_state=0),
                rows,
                rows.sort_values(table.target, kind="stable"),
                rows.sort_values(feature, kind="stable"),
            )
        )
        ratios += [loss / shuffled_loss for loss in losses]
        print_table_row(table.name, shuffled_loss, *ratios[-3:], feature)
    print()
    print_target_check("largest loss over the shuffled table's", max(ratios), maximum=1.1)


def benchmark_batch_order() -> None:
    """The effect of row order on `learn_many`."""
    compare_row_orders(predict_after_learn_many)


def benchmark_run_order() -> None:
    """The effect of row order on the model that `streamsvm run` saves."""
    compare_row_orders(predict_after_run)


if __name__ == "__main__":
    with threadpool_limits(1):
        common.run_benchmarks(
            __doc__, benchmark_catboost, benchmark_lightgbm, benchmark_batch_order, benchmark_run_order
        )
