"""The models of a comparison (SVM modes, batch refits and River baselines), and their measurements."""

import math
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

from river import base, compose, dummy, forest, linear_model, optim, preprocessing, tree

from streamsvm.io.read.rows import Row
from streamsvm.models.base import KernelModel
from streamsvm.models.catalog import MODELS
from streamsvm.preprocessing.feature_types import DeclaredType, encode_as_numbers, parse_value
from streamsvm.preprocessing.scalars import sort_values
from streamsvm.streaming.comparison.result import ModelCategory, Outcome, summarize_latencies
from streamsvm.streaming.evaluation.evaluator import CurvePoints, LearningCurve, RejectCallback
from streamsvm.streaming.evaluation.metrics import DEFAULT_METRICS, get_metric_value
from streamsvm.streaming.model_selection import TaskType, build_model, get_model_task, to_by_parameter
from streamsvm.streaming.series_detection import SeriesLayout
from streamsvm.streaming.time_order import get_row_key

_MAX_DENSE_FEATURES = 1000


def build_river_baselines(
    task: TaskType, categorical: list[Any], key_features: Sequence[Any] = ()
) -> dict[str, Any]:
    """Build River's forest, tree, linear model and dummy models for `task`, by name.

    `categorical` lists the categorical features, and `key_features` those that identify a series.
    """
    numeric_encoder = compose.SelectType(float) | preprocessing.StandardScaler()
    category_encoder = compose.SelectType(str) | preprocessing.OneHotEncoder(drop_zeros=True)
    encoder = numeric_encoder + category_encoder
    if task == "classification":
        return {
            "adaptive forest": forest.ARFClassifier(nominal_attributes=categorical, seed=0),
            "Hoeffding tree": tree.HoeffdingTreeClassifier(nominal_attributes=categorical),
            "linear model": encoder | linear_model.SoftmaxRegression(),
            **build_dummy_baselines(task),
        }
    # River's defaults, linear leaves and the squared loss, reject categories and can diverge.
    leaf_params: dict[str, Any] = {"leaf_prediction": "mean", "nominal_attributes": categorical}
    linear = linear_model.LinearRegression(loss=optim.losses.Absolute())
    return {
        "adaptive forest": forest.ARFRegressor(seed=0, **(leaf_params if categorical else {})),
        "Hoeffding tree": tree.HoeffdingTreeRegressor(**leaf_params),
        "linear model": encoder | preprocessing.TargetStandardScaler(linear),
        **build_dummy_baselines(task, key_features),
    }


class NoChangeRegressor(base.Regressor):
    """Predicts the last target of a row's series, which `key_features` identify, or 0 if it has none."""

    def __init__(self, key_features: Sequence[Any] = ()) -> None:
        self.key_features = list(key_features)  # River's `clone` reads a tuple as a class and its parameters.
        self._last_targets: dict[tuple[str, ...], float] = {}

    def learn_one(self, x: dict[Any, Any], y: float) -> None:
        self._last_targets[get_row_key(x, self.key_features)] = y

    def predict_one(self, x: dict[Any, Any]) -> float:
        return self._last_targets.get(get_row_key(x, self.key_features), 0.0)


def build_dummy_baselines(task: TaskType, key_features: Sequence[Any] = ()) -> dict[str, Any]:
    """Build the models for `task` that ignore all features except `key_features`, by name."""
    if task == "classification":
        return {"no change": dummy.NoChangeClassifier(), "majority": dummy.PriorClassifier()}
    return {"no change": NoChangeRegressor(key_features)}


class RiverRowEncoder:
    """Converts rows to numbers and categories, encoding dates, text and vectors as the SVM does.

    River's models treat an absent feature as missing, and an SVM treats it as zero. Absent numeric features
    are therefore set to zero, unless there are more than `_MAX_DENSE_FEATURES`.

    Parameters
    ----------
    rows
        All rows of the stream, from which the features are collected.
    feature_types
        The SVM's `kinds` parameter.
    """

    def __init__(self, rows: Sequence[Row], feature_types: Mapping[Any, DeclaredType] | None = None) -> None:
        self._feature_types = feature_types or {}
        categories = set()
        zeros: dict[Any, float] = {}
        for x, _, _, _ in rows:
            for name, value in self._parse_features(x).items():
                if isinstance(value, str):
                    categories.add(name)
                else:
                    zeros[name] = 0.0
        self.categorical_features = sort_values(categories)
        zeros = {name: 0.0 for name in zeros if name not in categories}
        self._default_features = zeros if len(zeros) <= _MAX_DENSE_FEATURES else {}

    def __call__(self, rows: Sequence[Row]) -> list[Row]:
        return [(self._encode_features(x), y, keywords, line_number) for x, y, keywords, line_number in rows]

    def _encode_features(self, x: dict[Any, Any]) -> dict[Any, Any]:
        """Parse `x`, set its absent numeric features to zero, and drop its missing values."""
        features = self._default_features | self._parse_features(x)
        return {
            name: value for name, value in features.items() if isinstance(value, str) or not math.isnan(value)
        }

    def _parse_features(self, x: dict[Any, Any]) -> dict[Any, Any]:
        """Convert each valid value of `x` to a category, or to one or more numbers."""
        features: dict[Any, Any] = {}
        for name, raw_value in x.items():
            try:
                value = parse_value(raw_value, self._feature_types.get(name))
            except TypeError, ValueError:
                continue  # The SVM rejects this row and reports the cause.
            features |= (
                {name: value}
                if isinstance(value, float | str)
                else encode_as_numbers({name: raw_value}, self._feature_types)
            )
        return features


def fit_batch_model(template: Any, rows: Collection[Row], **overrides: Any) -> Any:
    """Fit a clone of `template`, with the parameters in `overrides` replaced, to `rows` in one call."""
    model = template.clone({"solver": "auto", "update_every": 1, **overrides})
    times = [keywords.get("t") for _, _, keywords, _ in rows]
    model.learn_many(
        [x for x, _, _, _ in rows],
        [y for _, y, _, _ in rows],
        w=[keywords.get("w", 1.0) for _, _, keywords, _ in rows],
        t=None if all(time is None for time in times) else times,
    )
    return model


class PeriodicRefit:
    """A batch baseline that periodically fits a new model to the latest window of rows.

    Parameters
    ----------
    template
        The model to clone for each fit.
    refit_interval
        The number of rows between fits. If None, the first `flush` is the only fit.
    """

    def __init__(self, template: Any, refit_interval: int | None) -> None:
        self.template, self.refit_interval = template, refit_interval
        self.fitted_model = template.clone()
        self._rows: deque[Row] = deque(maxlen=template.window)
        self._n_pending = 0
        self._is_frozen = False

    def learn_one(self, x: dict[Any, Any], y: Any, **keywords: Any) -> None:
        """Add a row to the window, and refit if `refit_interval` rows have arrived since the last fit."""
        if self._is_frozen:
            return
        self._rows.append((x, y, keywords, 0))
        self._n_pending += 1
        if self._n_pending == self.refit_interval:
            self.flush()

    def flush(self) -> None:
        """Refit now if any row has arrived since the last fit."""
        if self._n_pending:
            self.fitted_model = fit_batch_model(self.template, self._rows, window=None)
        self._n_pending, self._is_frozen = 0, self.refit_interval is None

    def predict_one(self, x: dict[Any, Any], **keywords: Any) -> Any:
        """Predict `x` with the model of the last fit."""
        return self.fitted_model.predict_one(x)


class _RefitClassifier(PeriodicRefit, base.Classifier):
    """A `PeriodicRefit` that River recognises as a classifier."""

    def predict_proba_one(self, x: dict[Any, Any], **keywords: Any) -> Any:
        return self.fitted_model.predict_proba_one(x)


class _RefitRegressor(PeriodicRefit, base.Regressor):
    """A `PeriodicRefit` that River recognises as a regressor."""


def build_refit_model(template: Any, refit_interval: int | None) -> PeriodicRefit:
    """Build the `PeriodicRefit` that matches the task of `template`."""
    refit_class = _RefitClassifier if get_model_task(template) == "classification" else _RefitRegressor
    return refit_class(template, refit_interval)


def compute_decision_differences(model: Any, reference: Any, probe_rows: Iterable[Row]) -> list[float]:
    """Return the absolute differences of the decision values that both models define on `probe_rows`."""
    differences = []
    for x, _, _, _ in probe_rows:
        values, reference_values = _compute_decision_values(model, x), _compute_decision_values(reference, x)
        differences += [
            abs(value - reference_values[key]) for key, value in values.items() if key in reference_values
        ]
    return differences


def _compute_decision_values(model: Any, x: dict[Any, Any]) -> dict[Any, float]:
    """Return the finite decision values of `model` at `x`, by binary problem."""
    values = model.decision_one(x)
    if not isinstance(values, dict):
        # A single value is comparable only between models that have the same two classes.
        values = {tuple(getattr(model, "classes", ())): values}
    return {key: value for key, value in values.items() if math.isfinite(value)}


class ComparedModel:
    """One model of a comparison, and its measurements.

    Parameters
    ----------
    name, category
        The `name` and the `kind` of its outcome.
    model
        The model, which is trained in place.
    """

    def __init__(self, name: str, category: ModelCategory, model: Any) -> None:
        self.name, self.category, self.model = name, category, model
        self.learning_curve = LearningCurve(model)
        self.deviation_curve: CurvePoints = []
        self.support_count_curve: CurvePoints = []
        self.final_deviation: float | None = None

    @property
    def _predictor(self) -> Any:
        return self.model.fitted_model if isinstance(self.model, PeriodicRefit) else self.model

    def process_rows(self, rows: list[Row], reject: RejectCallback | None = None) -> list[Row]:
        """Predict and learn `rows`, extend the curves, and return the rows that the model accepted."""
        accepted = self.learning_curve.process_rows(rows, reject)
        if self.category != "baseline" and self.learning_curve.points:
            self.support_count_curve.append((self.learning_curve.points[-1][0], self._predictor.n_support))
        return accepted

    def start_scoring(self, metric: str, positive: Any) -> None:
        """End the warm-up, and score the following rows by `metric` with the positive class `positive`."""
        if self.category == "mode":
            self.model.flush()
        self.learning_curve.evaluator.configure(positive=positive)
        self.learning_curve.reset_curve(metric)
        self.support_count_curve = []

    def measure_deviation(self, reference: Any, probe_rows: Sequence[Row], row_count: int) -> None:
        """Record the mean difference from the decision values of `reference` after `row_count` rows."""
        if differences := compute_decision_differences(self._predictor, reference, probe_rows):
            self.deviation_curve.append((row_count, fmean(differences)))

    def measure_final_deviation(self, reference: Any, probe_rows: Sequence[Row]) -> None:
        """Solve for all rows, and record the largest difference from the decision values of `reference`."""
        self.model.flush()
        self.final_deviation = max(
            compute_decision_differences(self._predictor, reference, probe_rows), default=None
        )

    def build_outcome(self, metrics: Sequence[str]) -> Outcome:
        """Collect the measurements, with the value of each of the `metrics`."""
        summary = self.learning_curve.evaluator.get_summary()
        return Outcome(
            name=self.name,
            kind=self.category,
            score=self.learning_curve.score,
            scores={name: get_metric_value(summary, name) for name in metrics},
            recall=summary.get("recall"),
            latency_us=summarize_latencies(self.learning_curve.row_latencies),
            memory_bytes=int(self._predictor._raw_memory_usage),
            n_support=None if self.category == "baseline" else self._predictor.n_support,
            gap=fmean(value for _, value in self.deviation_curve) if self.deviation_curve else None,
            final_gap=self.final_deviation,
            curves={
                "score": self.learning_curve.points,
                "gap": self.deviation_curve,
                "n_support": self.support_count_curve,
            },
        )


def build_compared_svms(template: Any, update_every: int, layout: SeriesLayout) -> list[ComparedModel]:
    """Build the modes of `template`, starting with the incremental one, and the self-tuning models.

    A forecaster is included if `layout` says that the rows are series.
    """
    modes = {
        "incremental": template.clone({"solver": "incremental", "update_every": 1}),
        "chunking": template.clone({"solver": "chunking", "update_every": update_every}),
        "osuna": template.clone({"solver": "osuna", "update_every": update_every}),
        "batch refit": build_refit_model(template, update_every),
        "trained once": build_refit_model(template, None),
    }
    default_name = "autosvc" if get_model_task(template) == "classification" else "autosvr"
    self_tuning_models = {default_name: MODELS[default_name](kinds=template.kinds)}
    if layout.is_series:
        self_tuning_models["autoforecaster"] = build_model(
            "autoforecaster", {"kinds": template.kinds, "by": to_by_parameter(layout.key_features)}
        )
    return [
        *(ComparedModel(name, "mode", model) for name, model in modes.items()),
        *(ComparedModel(name, "self-tuning", model) for name, model in self_tuning_models.items()),
    ]


def build_template_model(
    task: TaskType,
    targets: Sequence[Any],
    name: str | None = None,
    params: Mapping[str, Any] = {},
    standardize: bool = True,
) -> Any:
    """Build the model `name`, or else the `svc` or `svr` for `task`, with defaults from `targets`."""
    name = (name or ("svr" if task == "regression" else "svc")).lower()
    if name in ("svr", "nusvr") and targets and not any(isinstance(y, str) for y in targets):
        # C and epsilon are in the target's units, so their defaults must scale with it.
        deviation = float(f"{pstdev(map(float, targets)):.2g}") or 1.0
        params = {"C": 3 * deviation, **({"epsilon": deviation / 10} if name == "svr" else {}), **params}
    return build_model(name, params, standardize=standardize, labels=targets)


def check_template_model(template: Any) -> None:
    """Raise ValueError unless `template` is a supervised kernel SVM that evicts its oldest samples."""
    if not isinstance(template, KernelModel) or get_model_task(template) not in DEFAULT_METRICS:
        raise ValueError(
            "comparing solvers needs a classifier or a regressor with a choice of them, such as SVC or SVR, "
            f"not {type(template).__name__}"
        )
    if template.evict != "oldest":
        raise ValueError(
            f"compare needs evict='oldest', so that every mode holds the same rows, not {template.evict!r}"
        )
