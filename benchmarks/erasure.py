"""The cost of erasure, compared with an update and with a fit of the whole window. One thread."""

from typing import Any

import numpy as np
from river import base
from threadpoolctl import threadpool_limits

import streamsvm
from benchmarks import common
from benchmarks.common import (
    convert_to_dicts,
    filter_dataset_names,
    learn_batch,
    measure_seconds,
    measure_step_times,
    print_table_header,
    print_table_row,
    print_target_check,
)
from streamsvm.models.catalog import MODELS
from streamsvm.streaming.introspection import is_forecaster

_WINDOW = 2000
_ERASURE_COUNT = 100


def _load_stream(model_class: Any, row_count: int) -> tuple[list[Any], list[Any]]:
    has_numeric_target = issubclass(model_class, base.Regressor) or is_forecaster(model_class)
    X, y = common.load_dataset("abalone" if has_numeric_target else "weather", row_count)
    targets = common.standardize_columns(y.astype(float)) if has_numeric_target else y
    return convert_to_dicts(common.standardize_columns(X)), targets.tolist()


def _erase_and_predict(model: Any, ids: list[int], x: Any) -> None:
    """Erase `ids`, then predict `x`, which completes all work that the erasures deferred."""
    for id in ids:
        model.forget(id)
    if is_forecaster(model):
        model.forecast(1, [x])
    elif isinstance(model, base.Classifier):
        model.predict_proba_one(x)
    else:
        model.decision_one(x)


def benchmark_many() -> None:
    """100 erasures from a default model and then a prediction, compared with `learn_many` of its window."""
    print_table_header("model", "erasures, ms", "`learn_many`, ms", "time ratio")
    ratios = []
    for name in filter_dataset_names(MODELS):
        model_class = MODELS[name]
        samples, targets = _load_stream(model_class, _WINDOW)
        fit_seconds = measure_seconds(lambda: learn_batch(model_class(), samples, targets), 3)  # noqa: B023
        times = []
        for seed in range(3):
            model = learn_batch(model_class(), samples, targets)
            ids = np.random.default_rng(seed).choice(_WINDOW, _ERASURE_COUNT, replace=False).tolist()
            times.append(measure_seconds(lambda: _erase_and_predict(model, ids, samples[0])))  # noqa: B023
        ratios.append(float(np.median(times)) / fit_seconds)
        print_table_row(model_class.__name__, 1e3 * float(np.median(times)), 1e3 * fit_seconds, ratios[-1])
    print_target_check("maximum time ratio", max(ratios), maximum=3)


def benchmark_single() -> None:
    """`forget` and then `predict_one` on an `SVC`, in µs, against `predict_one` and `learn_one`."""
    print_table_header("gamma", "erasure", "update", "time ratio")
    samples, targets = _load_stream(streamsvm.SVC, _WINDOW + 1000)
    for gamma in (0.125, "scale"):
        model = streamsvm.SVC(gamma=gamma)
        update_seconds = measure_step_times(model, samples, targets)[_WINDOW:].mean()
        ids = np.random.default_rng(0).choice(model.held_ids(), 200, replace=False).tolist()
        times = [measure_seconds(lambda: (model.forget(id), model.predict_one(samples[id]))) for id in ids]  # noqa: B023
        print_table_row(
            gamma,
            1e6 * float(np.mean(times[1:])),
            1e6 * float(update_seconds),
            float(np.mean(times[1:]) / update_seconds),
        )


if __name__ == "__main__":
    common.load_compiled_code()
    with threadpool_limits(1):
        common.run_benchmarks(__doc__, benchmark_many, benchmark_single)
