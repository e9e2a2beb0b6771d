"""Detection of a sorted or grouped table while it is streamed, and its refit as one batch.

A stream's model is adapted to its last rows. After a sorted table, it would predict other rows badly.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from streamsvm.io.read.rows import Row
from streamsvm.io.source import Source
from streamsvm.models.auto import AutoSVC, AutoSVR
from streamsvm.models.auto.estimators import are_rows_ordered
from streamsvm.models.auto.row_order import compute_serial_correlation
from streamsvm.models.parameters import DEFAULT_PARTITIONED_WINDOW, is_default_window
from streamsvm.streaming.batch_training import (
    build_batch_evaluator,
    build_calibrated_evaluator,
    train_clone,
)
from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator
from streamsvm.streaming.holdout import score_holdout, split_rows

_RECENT_ROW_COUNT = 1000
_MAX_THINNED_ROWS = 512
_HOLDOUT_FRACTION = 0.2
_MIN_GROUPED_CORRELATION = 0.9  # Labels change a tenth as often as they would in random order.
# Drift requires the batch model's recent error to exceed the stream model's by this factor, significantly.
_DRIFT_ERROR_RATIO = 1.5
_DRIFT_Z_SCORE = 2.0


def can_refit_table(model: Any, source: Source) -> bool:
    """Return whether `source` is a file that can be read again, and no setting says that it is a stream."""
    return (
        isinstance(model, AutoSVC | AutoSVR)
        and is_default_window(model.window)
        and model.time_feature is None
        and source.schema.time is None
        and source.reread_rows is not None
    )


class RowOrderMonitor:
    """Keeps the last rows of a stream with their predictions, and an evenly spaced sample of all its rows.

    Parameters
    ----------
    model
        The `AutoSVC` or `AutoSVR` that learns the stream.
    source
        The stream.
    """

    def __init__(self, model: Any, source: Source) -> None:
        self._model = model
        self._source = source
        self._is_classifier = isinstance(model, AutoSVC)
        self._recent: deque[tuple[Row, Any]] = deque(maxlen=_RECENT_ROW_COUNT)
        self._thinned_rows: list[Row] = []
        self._stride = 1
        self._row_count = 0
        self._rejected_lines: set[int] = set()

    def record_prediction(self, row: Row, prediction: Any) -> None:
        """Record a `row` that the model has learned, and its `prediction` from before that."""
        if row[1] is None:
            return
        self._recent.append((row, prediction))
        if self._row_count % self._stride == 0:
            self._thinned_rows.append(row)
            if len(self._thinned_rows) == _MAX_THINNED_ROWS:
                del self._thinned_rows[1::2]
                self._stride *= 2
        self._row_count += 1

    def reject_row(self, line_number: int, error: Exception) -> None:
        """Pass a row that the model has rejected to the diagnostics, and exclude it from the refit."""
        self._source.diagnostics.reject_row(line_number, error)
        self._rejected_lines.add(line_number)

    def _is_ordered(self) -> bool:
        """Return whether the rows so far are sorted or grouped by the target or by a feature."""
        return any(
            are_rows_ordered(self._model, [x for x, *_ in rows], [y for _, y, *_ in rows])
            for rows in (self._thinned_rows, [row for row, _ in self._recent])
        )

    def _iter_learned_rows(self) -> Iterator[Row]:
        """Read the source again, and yield the rows that have been recorded."""
        assert self._source.reread_rows is not None
        rows = self._source.reread_rows()
        return itertools.islice(
            (row for row in rows if row[1] is not None and row[3] not in self._rejected_lines),
            self._row_count,
        )

    def refit_ordered_table(self, settings: Mapping[str, Any]) -> PrequentialEvaluator | None:
        """Read the recorded rows again and fit a new model on them as one batch, if they are ordered.

        Parameters
        ----------
        settings
            The arguments of `PrequentialEvaluator.configure`.

        Returns
        -------
        PrequentialEvaluator or None
            The evaluator of the new model. It is None if the rows are in random order, or if they have
            concept drift, so that the last ones should indeed count more.
        """
        if not self._is_ordered():
            return None
        # The test for drift reads no more rows than a stream's model holds.
        is_drawn = np.random.default_rng(0).permutation(self._row_count) < DEFAULT_PARTITIONED_WINDOW
        rows = list(itertools.compress(self._iter_learned_rows(), is_drawn))
        split = split_rows(self._model, rows, _HOLDOUT_FRACTION, seed=0)
        if not split.held_out_rows:
            return None
        holdout_model = train_clone(self._model, split.training_rows)
        if not _is_ordered_by_target(rows, self._is_classifier) and self._has_concept_drift(
            holdout_model, split.training_rows
        ):
            return None
        holdout_evaluator = build_batch_evaluator(holdout_model, split.training_rows, **settings)
        score_holdout(holdout_evaluator, split, split.held_out_rows)
        model = train_clone(self._model, rows if is_drawn.all() else list(self._iter_learned_rows()))
        evaluator = build_calibrated_evaluator(holdout_evaluator, model)
        evaluator.n_rows = self._row_count
        return evaluator

    def _has_concept_drift(self, batch_model: Any, training_rows: Sequence[Row]) -> bool:
        """Return whether `batch_model` is much worse than the stream's model on the last held-out rows."""
        training_lines = {row[3] for row in training_rows}
        differences = []
        for (x, y, _, line), stream_prediction in self._recent:
            if line not in training_lines:
                batch_error, stream_error = (
                    float(prediction != y) if self._is_classifier else abs(prediction - y)
                    for prediction in (batch_model.predict_one(x), stream_prediction)
                )
                differences.append(batch_error - _DRIFT_ERROR_RATIO * stream_error)
        return sum(differences) > _DRIFT_Z_SCORE * math.hypot(*differences)


def _is_ordered_by_target(rows: Sequence[Row], is_classifier: bool) -> bool:
    """Return whether `rows` are grouped by class or sorted by their target, which only resembles drift."""
    targets = [y for _, y, *_ in rows]
    if is_classifier:
        return compute_serial_correlation(list(map(repr, targets))) > _MIN_GROUPED_CORRELATION
    return sorted(targets) in (targets, targets[::-1])
