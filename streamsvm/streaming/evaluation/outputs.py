"""The evaluator's interface to task-specific outputs, and the output of a regressor."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, Self

from streamsvm.models.regressors import BaseRegressor
from streamsvm.streaming.evaluation.metrics import RegressionMetrics, compute_ratio

INTERVAL_COVERAGE = 0.9

_N_INITIAL_ERRORS = 10
_N_PROVISIONAL_ERRORS = 50  # Until then, an early outlier target can still have inflated the scale.
_SCALE_LEARNING_RATE = 0.05
_FACTOR_LEARNING_RATE = 0.05
_FACTOR_INCREASE = math.exp(_FACTOR_LEARNING_RATE * INTERVAL_COVERAGE)
_FACTOR_DECREASE = math.exp(-_FACTOR_LEARNING_RATE * (1 - INTERVAL_COVERAGE))
_INITIAL_FACTOR = 2.06  # For normal errors, the 90% quantile of the absolute error divided by its mean.
_MIN_FACTOR = 0.05
_MAX_FACTOR = 20.0
# In multiples of the scale. It keeps one outlier from widening many later intervals.
_MAX_SCALED_ERROR = 20.0

# The prediction, and the scale and the factor of its interval. The scale is None if there is no interval.
IntervalPrediction = tuple[float, float | None, float]


class TaskOutput[Output](Protocol):
    """Computes a model's output for a row, and maintains the thresholds or intervals that it includes.

    An output is a tuple: the prediction or the anomaly score, followed by task-specific details. The default
    methods are those of a task with no settings and no state.

    Attributes
    ----------
    SETTING_NAMES
        The names of the keyword arguments that `configure` accepts.
    is_detailed
        Whether outputs are passed to `build_reply_fields`, so that they must include every detail.
    has_settings
        Whether a setting restricts the labels, so that `check_labels` must be called.
    has_threshold
        Whether a threshold determines the prediction, so that `record_output` must be called.
    """

    SETTING_NAMES: ClassVar[tuple[str, ...]] = ()
    is_detailed: bool
    has_settings: bool
    has_threshold: bool

    @property
    def field_names(self) -> tuple[str, ...]:
        """The keys of the dictionary that `build_reply_fields` returns."""

    def compute_output(self, x: dict[Any, Any]) -> Output:
        """Compute the output for the features `x`, without training the model."""

    def build_reply_fields(self, output: Output, /) -> dict[str, Any]:
        """Convert `output` to the fields of a reply."""

    def reset_metrics(self) -> None:
        """Reset the counts that `get_summary` reports. Thresholds and intervals are unchanged."""

    def configure(self, *args: Any, **kwargs: Any) -> None:
        """Change the settings given as keyword arguments, whose names must be in `SETTING_NAMES`."""
        return

    def check_labels(self, labels: Iterable[Any]) -> None:
        """Raise ValueError if `labels` are incompatible with the settings."""
        return

    def record_output(self, output: Output, /) -> None:
        """Update the alert counts and the threshold with the `output` of an accepted row."""
        return

    def update(self, y: Any, output: Output, /) -> None:
        """Update the state with a row's target `y` and the `output` that was computed before it was known."""
        return

    def trim_output(self, output: Output, /) -> Output:
        """Return `output` without the details that `update` does not read, for storage."""
        return output

    @property
    def n_rebuild_samples(self) -> int | None:
        """The number of newest samples whose features are read after an erasure, or None for all."""
        return 0

    def rebuild_state(self, targets: Sequence[Any], samples: Sequence[dict[Any, Any]], /) -> None:
        """Rebuild the state from the `targets` and the features in `samples` that remain after an erasure."""
        return

    def get_summary(self, metrics: Any, /) -> dict[str, Any]:
        """Return the task's additional metrics by name, given the evaluator's `metrics`."""
        return {}

    def to_state(self) -> dict[str, Any]:
        """Return the state as plain JSON values."""
        return {}


class RegressionOutput(TaskOutput[IntervalPrediction]):
    """The output of a regressor: its prediction, and the interval `prediction ± scale * factor`.

    The scale is an exponential moving average of the absolute error. The factor increases when a target is
    outside its interval and decreases otherwise. The two step sizes balance at a coverage of 90%, for any
    distribution of the errors.

    Parameters
    ----------
    model
        The regressor.

    Attributes
    ----------
    n_scored, n_covered
        The number of labelled rows that had an interval, and of those whose target was inside it.
    """

    field_names = ("prediction", "low", "high")
    has_settings = False
    has_threshold = False

    def __init__(self, model: Any) -> None:
        self.model = model
        self.is_detailed = False
        self.rebuild_state((), ())

    def rebuild_state(self, targets: Sequence[float], samples: Sequence[dict[Any, Any]]) -> None:
        """Reset the interval and its coverage counts, which depend on past errors."""
        self._error_scale: float | None = None
        self._interval_factor = _INITIAL_FACTOR
        self._initial_errors: list[float] = []
        self._needs_model_interval = isinstance(self.model, BaseRegressor)
        self.reset_metrics()

    def reset_metrics(self) -> None:
        self.n_scored = 0
        self.n_covered = 0

    def compute_output(self, x: dict[Any, Any]) -> IntervalPrediction:
        if self._needs_model_interval:
            self._initialize_scale_from_model(x)
        return self.model.predict_one(x), self._error_scale, self._interval_factor

    def _initialize_scale_from_model(self, x: dict[Any, Any]) -> None:
        """Initialize the scale from a trained model's own interval at `x`, since there are no errors yet."""
        half_width = self.model.predict_one(x, with_interval=True).width / 2
        if math.isfinite(half_width):
            self._error_scale = half_width / self._interval_factor
        self._needs_model_interval = False

    def update(self, y: float, output: IntervalPrediction) -> None:
        prediction, row_scale, row_factor = output
        if prediction is None or not (error := abs(float(y - prediction))) < math.inf:
            return
        if row_scale is not None:
            self.n_scored += 1
            self.n_covered += error <= row_scale * row_factor
            # Compare with the current factor. With `row_factor`, delayed labels would make it oscillate.
            factor = self._interval_factor
            if error > row_scale * factor:
                self._interval_factor = min(factor * _FACTOR_INCREASE, _MAX_FACTOR)
            elif factor > _MIN_FACTOR:
                self._interval_factor = factor * _FACTOR_DECREASE
        scale = self._error_scale
        if scale is not None:
            limited_error = _MAX_SCALED_ERROR * scale if error > _MAX_SCALED_ERROR * scale > 0 else error
            self._error_scale = scale + _SCALE_LEARNING_RATE * (limited_error - scale)
        if scale is None or self._initial_errors:
            self._record_initial_error(error)

    def set_half_width(self, half_width: float) -> None:
        """Set the current interval to `prediction ± half_width`. It continues to adapt."""
        self._error_scale = half_width / self._interval_factor
        self._initial_errors = []

    def _record_initial_error(self, error: float) -> None:
        """Store `error`, and initialize the scale once there are `_N_INITIAL_ERRORS`.

        The scale starts at their median, because a new model's first errors are as large as its targets.
        One outlier target distorts most of those predictions, so a provisional scale is initialized again if
        it is far above the latest errors.
        """
        errors = self._initial_errors
        errors.append(error)
        if len(errors) >= _N_INITIAL_ERRORS:
            median = statistics.median(errors[-_N_INITIAL_ERRORS:])
            if self._error_scale is None or self._error_scale > _MAX_SCALED_ERROR * median > 0:
                self._error_scale = median
        if len(errors) >= _N_PROVISIONAL_ERRORS:
            errors.clear()

    def build_reply_fields(self, output: IntervalPrediction) -> dict[str, Any]:
        prediction, scale, factor = output
        if prediction is None or scale is None:
            return {"prediction": prediction, "low": None, "high": None}
        return {
            "prediction": prediction,
            "low": prediction - scale * factor,
            "high": prediction + scale * factor,
        }

    def get_summary(self, metrics: RegressionMetrics) -> dict[str, Any]:
        return {"interval_coverage": compute_ratio(self.n_covered, self.n_scored)}

    def to_state(self) -> dict[str, Any]:
        """Return the state as plain JSON values."""
        return {
            "scale": self._error_scale,
            "factor": self._interval_factor,
            "first_errors": list(self._initial_errors),
            "asks_model": self._needs_model_interval,
            "totals": [self.n_scored, self.n_covered],
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], model: Any) -> Self:
        """Build the output of `model` from the `state` that `to_state` returned."""
        output = cls(model)
        output._error_scale = state["scale"]
        output._interval_factor = state["factor"]
        output._initial_errors = list(state["first_errors"])
        output._needs_model_interval = state["asks_model"]
        output.n_scored, output.n_covered = state["totals"]
        return output
