"""The output of a forecaster: its forecast, and the model's own prediction interval."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from streamsvm.streaming.evaluation.metrics import RegressionMetrics, compute_ratio
from streamsvm.streaming.evaluation.outputs import INTERVAL_COVERAGE, TaskOutput

# The forecast, and the bounds of its interval. They are None until the model has enough errors.
IntervalForecast = tuple[float, Sequence[float] | None]


class ForecastOutput(TaskOutput[IntervalForecast]):
    """The output of a forecaster, whose interval depends on the series and on the horizon.

    Parameters
    ----------
    model
        The result of the forecaster's `row_by_row`.

    Attributes
    ----------
    n_scored, n_covered
        The number of labelled rows that had an interval, and of those whose target was inside it.
    """

    field_names = ("prediction", "low", "high")
    has_settings = False
    has_threshold = False
    n_rebuild_samples = None

    def __init__(self, model: Any) -> None:
        self.model = model
        self.is_detailed = False
        self.reset_metrics()

    def reset_metrics(self) -> None:
        self.n_scored = 0
        self.n_covered = 0

    def rebuild_state(self, targets: Sequence[float], samples: Sequence[dict[Any, Any]]) -> None:
        self.reset_metrics()

    def compute_output(self, x: dict[Any, Any], t: Any = None) -> IntervalForecast:
        """Forecast the step that the features `x` and the time `t` identify."""
        prediction, low, high = self.model.predict_interval_one(x, t, INTERVAL_COVERAGE)
        return prediction, (low, high) if math.isfinite(high - low) else None

    def update(self, y: float, output: IntervalForecast) -> None:
        # A pending sample of checkpoint format 4 has a scale in place of the bounds.
        if isinstance(bounds := output[1], Sequence):
            self.n_scored += 1
            self.n_covered += bool(bounds[0] <= y <= bounds[1])

    def build_reply_fields(self, output: IntervalForecast) -> dict[str, Any]:
        prediction, bounds = output
        low, high = bounds or (None, None)
        return {"prediction": prediction, "low": low, "high": high}

    def get_summary(self, metrics: RegressionMetrics) -> dict[str, Any]:
        return {"interval_coverage": compute_ratio(self.n_covered, self.n_scored)}

    def to_state(self) -> dict[str, Any]:
        return {"totals": [self.n_scored, self.n_covered]}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], model: Any) -> Self:
        """Build the output of `model` from the `state` that `to_state` returned."""
        output = cls(model)
        output.n_scored, output.n_covered = state["totals"]
        return output
