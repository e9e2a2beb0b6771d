"""The output of a detector, and the selection of the rows that it learns."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from streamsvm.models.detector.estimator import AutoDetector, holds_series, read_series_key
from streamsvm.streaming.evaluation.alerts import AnomalyResult, QuantileAlerter
from streamsvm.streaming.evaluation.outputs import TaskOutput

_MAX_KEYED_REBUILD_SCORES = 1000  # Each needs a baseline, and the window may be very large.


class AnomalyOutput(TaskOutput[AnomalyResult]):
    """The output of a detector: its score, whether that alerts, and the number of the incident.

    All state is in `alerter`, which is also the evaluator's `metrics`. The alerter selects the rows that the
    detector learns, unless the detector's `learn_one` has an `is_normal` parameter.
    """

    SETTING_NAMES = ("quantile", "warm_up", "adapt_after")
    field_names = ("prediction", "score", "alert", "incident")
    has_settings = False
    has_threshold = True
    n_rebuild_samples = None

    def __init__(self, model: Any, alerter: QuantileAlerter) -> None:
        self.model = model
        self.is_detailed = False
        self._has_row_filter = "is_normal" in inspect.signature(model.learn_one).parameters
        self._convert_score_to_level = getattr(model, "distance_of", float)
        self._score_next = getattr(model, "score_next", model.score_one)
        self._is_keyed = isinstance(model, AutoDetector) and model.by not in (None, [], ())
        self._set_alerter(alerter)

    def _set_alerter(self, alerter: QuantileAlerter) -> None:
        self.alerter = alerter
        alerter.set_score_scale(is_normalized=isinstance(self.model, AutoDetector))

    def compute_output(self, x: dict[Any, Any]) -> AnomalyResult:
        return self._apply_threshold(self.model.score_one(x), x)

    def compute_next_output(self, x: dict[Any, Any]) -> AnomalyResult:
        """Compute the output for a row that is about to be learned, and so continues its series."""
        return self._apply_threshold(self._score_next(x), x)

    def _apply_threshold(self, score: float, x: dict[Any, Any]) -> AnomalyResult:
        return self.alerter.apply_threshold(score, read_series_key(self.model, x) if self._is_keyed else ())

    def learn_row(self, x: dict[Any, Any], result: AnomalyResult, keywords: Mapping[str, Any]) -> None:
        """Train the detector on `x` unless the row is filtered out, and update the alerter with `result`."""
        alerter = self.alerter
        level = self._convert_score_to_level(result.score)
        if self._has_row_filter:
            # The detector would accept a lasting change before an explicit `adapt_after`.
            if alerter.adapt_after is not None and not alerter.should_learn_row(result, level):
                keywords = {**keywords, "w": 0.0}
            is_normal = alerter.is_warming_up or alerter.is_adapting(result.key)
            self.model.learn_one(x, is_normal=is_normal, **keywords)
        elif alerter.should_learn_row(result, level):
            self.model.learn_one(x, **keywords)
        alerter.update(result, level)
        if self._is_keyed:
            alerter.remove_idle_series(functools.partial(holds_series, self.model))

    def record_output(self, result: AnomalyResult) -> None:
        self.alerter.record_incident(result)

    def rebuild_state(self, targets: Sequence[Any], samples: Sequence[dict[Any, Any]]) -> None:
        if self._is_keyed:
            samples = samples[-_MAX_KEYED_REBUILD_SCORES:]
            self.alerter.retain_series(functools.partial(holds_series, self.model))
        scores = list(self.model.score_many(samples)) if samples else []
        self.alerter.rebuild_state(scores, includes_alerts=self._has_row_filter)

    def build_reply_fields(self, result: AnomalyResult) -> dict[str, Any]:
        return {
            "prediction": "anomaly" if result.is_alert else "normal",
            "score": result.score,
            "alert": result.is_alert,
            "incident": result.incident,
        }

    def configure(self, **settings: Any) -> None:
        self._set_alerter(QuantileAlerter.from_state(self.alerter.to_state(), **settings))

    def reset_metrics(self) -> None:
        self.alerter.reset_counts()
