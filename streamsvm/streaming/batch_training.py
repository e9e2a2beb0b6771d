"""Training of a model on all rows of a source as one batch."""

from collections.abc import Sequence
from concurrent.futures import Executor
from itertools import chain, islice
from typing import Any

import numpy as np

from streamsvm.io.read.rows import Row
from streamsvm.preprocessing.scalars import to_seconds
from streamsvm.streaming.evaluation.alerts import QuantileAlerter
from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator, RejectCallback
from streamsvm.streaming.introspection import get_model_keys, is_forecaster
from streamsvm.streaming.model_selection import get_model_task
from streamsvm.streaming.time_order import group_row_indices

_VALIDATION_WINDOW = 16  # Validity does not depend on the held samples, and a small window learns quickly.

_CALIBRATION_FOLD_COUNT = 5
_MIN_CALIBRATION_ROWS = 20
_MIN_CALIBRATION_SCORES = 2000
_CALIBRATION_TAIL_SIZE = 20  # The number of scores above the threshold at which the estimate is sufficient.


def sort_rows_by_time(rows: Sequence[Row], reject: RejectCallback) -> list[Row]:
    """Return `rows` in stable order of their time `t`, and pass those with an invalid time to `reject`."""
    timed_rows = []
    for row in rows:
        try:
            timed_rows.append((to_seconds(row[2]["t"]), row))
        except (ValueError, TypeError) as error:
            reject(row[3], error)
    return [row for _, row in sorted(timed_rows, key=lambda item: item[0])]


def select_training_rows(model: Any, rows: Sequence[Row]) -> list[Row]:
    """Return the `rows` that `model` can learn, or raise ValueError if there are none.

    A detector needs no targets. For a forecaster, a row without a target is a missing step, unless no later
    row of its series has a target. Other models learn only the rows that have one.
    """
    if not rows:
        raise ValueError("the source has no valid rows")
    if get_model_task(model) == "detection":
        return list(rows)
    indices = [index for index, row in enumerate(rows) if row[1] is not None]
    if not indices:
        raise ValueError(f"the target is missing in all {len(rows):,} rows")
    if not is_forecaster(model):
        return [rows[index] for index in indices]
    series = group_row_indices(rows, get_model_keys(model))
    for series_indices in series:
        while series_indices and rows[series_indices[-1]][1] is None:
            series_indices.pop()
    return [rows[index] for index in sorted(chain.from_iterable(series))]


def train_clone(model: Any, rows: Sequence[Row], executor: Executor | None = None) -> Any:
    """Return a new model with the parameters of `model`, trained on `rows` with one `learn_many` call.

    Only `AutoSVC` and `AutoSVR` accept an `executor`.
    """
    arguments: dict[str, Any] = {"X": [x for x, *_ in rows]}
    if executor is not None:
        arguments["executor"] = executor
    if get_model_task(model) != "detection":
        arguments["y"] = [y for _, y, *_ in rows]
    for parameter, keyword, default in (
        ("w", "w", 1.0),
        ("ids", "id", None),
        ("t", "t", None),
        ("owners", "owner", None),
    ):
        if any(keyword in row[2] for row in rows):
            arguments[parameter] = [row[2].get(keyword, default) for row in rows]
    clone = model.clone()
    clone.learn_many(**arguments)
    clone.flush()
    return clone


def train_on_valid_rows(
    model: Any, rows: list[Row], reject: RejectCallback, executor: Executor | None = None
) -> tuple[Any, list[Row]]:
    """Return a clone of `model` that is trained on the valid `rows`, and those rows.

    The line number and the error of each invalid row are passed to `reject`. `executor` is as for
    `train_clone`.
    """
    try:
        return train_clone(model, rows, executor), rows
    except ValueError, TypeError:
        # The error of a batch identifies neither the line nor the other invalid rows.
        rejected_lines = set()

        def record_rejection(line_number: int, error: Exception) -> None:
            reject(line_number, error)
            rejected_lines.add(line_number)

        validator = PrequentialEvaluator(model.clone({"window": _VALIDATION_WINDOW}))
        validator.process_rows(rows, reject=record_rejection)
        if not rejected_lines:
            raise
    valid_rows = select_training_rows(model, [row for row in rows if row[3] not in rejected_lines])
    return train_clone(model, valid_rows, executor), valid_rows


def build_batch_evaluator(model: Any, rows: Sequence[Row], **settings: Any) -> PrequentialEvaluator:
    """Build the evaluator of a `model` that has learned `rows`, with the `settings` of `configure`.

    A detector's warm-up is complete, and its threshold is a quantile of cross-validated scores. The model's
    scores for its own samples would give a threshold that is too low.
    """
    evaluator = PrequentialEvaluator(model).configure(**settings)
    alerter = evaluator.metrics
    if isinstance(alerter, QuantileAlerter) and model.n_samples >= _MIN_CALIBRATION_ROWS:
        scores = _compute_cross_validated_scores(
            model,
            [row for row in rows if row[2].get("w") != 0][-model.n_samples :],
            max(_MIN_CALIBRATION_SCORES, round(_CALIBRATION_TAIL_SIZE / (1 - alerter.quantile))),
        )
        alerter.skip_warm_up(scores, len(rows))
    return evaluator


def build_calibrated_evaluator(holdout_evaluator: PrequentialEvaluator, model: Any) -> PrequentialEvaluator:
    """Build an evaluator of `model` with the metrics, thresholds and intervals of `holdout_evaluator`."""
    return PrequentialEvaluator.from_state(holdout_evaluator.to_state(), model)


def _compute_cross_validated_scores(detector: Any, rows: Sequence[Row], max_count: int) -> list[float]:
    """Score up to `max_count` random `rows`, each with a clone of `detector` that has not learned it."""
    scores: list[float] = []
    for fold in np.array_split(np.random.default_rng(0).permutation(len(rows)), _CALIBRATION_FOLD_COUNT):
        if len(scores) == max_count:
            break
        excluded = set(fold.tolist())
        clone = train_clone(detector, [row for index, row in enumerate(rows) if index not in excluded])
        scores += [float(clone.score_one(rows[index][0])) for index in islice(fold, max_count - len(scores))]
    return scores
