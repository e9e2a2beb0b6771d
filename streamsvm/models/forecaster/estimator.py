"""The self-tuning forecaster, `AutoForecaster`, and its adapter to the regressor interface."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, ClassVar

from river.time_series.base import Forecaster

from streamsvm.core import EPSILON_SVR, ColumnNames, Transaction
from streamsvm.models.auto.estimators import SelfTuningModel
from streamsvm.models.explanation import Explanation
from streamsvm.models.forecaster.backend import ForecasterBackend
from streamsvm.models.forecaster.config import ForecasterConfig
from streamsvm.models.forecaster.derived_features import drop_derived_features
from streamsvm.models.forecaster.forecast_table import build_forecast_table
from streamsvm.models.forecaster.model_state import ForecasterModelState
from streamsvm.models.parameters import inherit_parameter_docs
from streamsvm.models.state.model_state import ModelState
from streamsvm.preprocessing.encoder import FeatureDict, to_feature_dict
from streamsvm.preprocessing.frames import to_frame
from streamsvm.preprocessing.scalars import validate_target
from streamsvm.preprocessing.series_keys import get_key_features

_MAX_HORIZON = 100_000


def _to_feature_dict(x: FeatureDict | None) -> dict[Any, Any]:
    return {} if x is None else to_feature_dict(x)


def _check_horizon(horizon: Any) -> None:
    if not isinstance(horizon, Integral) or not 0 <= int(horizon) <= _MAX_HORIZON:
        raise ValueError(f"horizon must be an integer from 0 to {_MAX_HORIZON:,}, not {horizon!r}")


def _check_level(level: Any) -> None:
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ValueError(f"level must be a number between 0 and 1, such as 0.9, not {level!r}")


@inherit_parameter_docs
@dataclasses.dataclass(eq=False, repr=False)
class AutoForecaster(SelfTuningModel, Forecaster[Any]):
    """A forecaster that detects a series' trend, lags and seasons, and its relevant exogenous features.

    Rows are placed by their dates, and must be in time order if they have none. A linear component forecasts
    each difference between consecutive values, and a self-tuning SVR learns its residuals. The result is
    combined with exponential smoothing and with an autoregression that all series share.

    Parameters
    ----------
    window
        The maximum number of samples to hold, of all series together, or None for no limit. The default is
        2,000, or 150,000 with `by`. It grows to the size of the largest batch passed to `learn_many`.
    by
        The name of the feature that identifies each row's series, or a list of such names. By default, all
        rows are one series.

    Examples
    --------
    >>> from river import datasets
    >>> from streamsvm import AutoForecaster
    >>> model = AutoForecaster()
    >>> for x, y in datasets.AirlinePassengers():
    ...     model.learn_one(y, x)
    >>> model.seasons
    (12,)
    >>> next_year = model.forecast(12)
    >>> max(next_year) in next_year[6:8]  # July or August.
    True
    """

    by: Hashable | Sequence[Hashable] = dataclasses.field(default=None, kw_only=True)

    _svm_type = EPSILON_SVR
    _state_class = ForecasterModelState
    _config: ClassVar[ForecasterConfig] = ForecasterConfig()  # A subclass overrides it for an ablation.

    @classmethod
    def _make_backend(
        cls, params: Mapping[str, Any], names: ColumnNames, transaction: Transaction
    ) -> ForecasterBackend:
        config = cls._config.adapt_to_keys() if get_key_features(params["by"]) else cls._config
        return ForecasterBackend(cls._build_shared_settings(params), names, transaction, config)

    def learn_one(
        self,
        y: float | None,
        x: FeatureDict | None = None,
        w: float = 1.0,
        id: Hashable = None,
        t: Any = None,
        owner: Hashable = None,
    ) -> None:
        """Learn one value: the next one of its series, unless its date shows another step.

        Parameters
        ----------
        y
            The value. None or NaN is a missing value, which still advances the series by one step.
        x
            The features of this step, by name.
        w
            The sample weight.
        id
            The id under which `forget` and `relabel` find the sample. The default is its arrival number.
        t
            The sample's time, for `max_age`. It is the time index if no date feature is.
        owner
            The owner under which `forget` finds the sample.
        """
        self._manager.run(ForecasterModelState.learn_target, _to_feature_dict(x), y, w, id, t, owner)

    def learn_many(
        self, y: Any, X: Any = None, w: Any = None, ids: Any = None, t: Any = None, owners: Any = None
    ) -> None:
        """Learn values atomically: after an error, none is learned. Each call refits the model.

        Parameters
        ----------
        y : shape (n_rows,)
            The values, in time order unless the rows have dates. None or NaN is a missing value.
        X : shape (n_rows, n_features), optional
            The features of each step: a data frame, an array or a list of dicts.
        w : shape (n_rows,), optional
            The sample weights.
        ids : shape (n_rows,), optional
            The samples' ids.
        t : shape (n_rows,), optional
            The samples' times.
        owners : shape (n_rows,), optional
            The samples' owners.
        """
        self._manager.run(
            ForecasterModelState.learn_history, [{}] * len(y) if X is None else X, y, w, ids, t, owners
        )

    def relabel(self, id: Hashable, y: float) -> bool:
        """Replace the target of the samples with an id, including in the lags of later samples.

        Parameters
        ----------
        id
            The samples' id.
        y
            The new target.

        Returns
        -------
        bool
            Whether any held sample has that id.
        """
        return self._manager.run(ModelState.relabel, id, validate_target(y))

    def forecast(self, horizon: int, xs: Sequence[FeatureDict | None] | None = None) -> list[float]:
        """Forecast the next values of the series.

        Parameters
        ----------
        horizon
            The number of steps, from 0 to 100,000.
        xs : length `horizon`, optional
            The features of each step, as dicts or a data frame. Omitted features are extrapolated: dates and
            counters continue, seasonal features repeat, and the others keep their last value. With `by`,
            each row needs its key, and the rows of a series are its next steps.

        Returns
        -------
        list of float
            The forecast for each step. All are 0 if nothing has been learned.

        Raises
        ------
        ValueError
            If `horizon` is out of range, or is not the length of `xs`.
        """
        _check_horizon(horizon)
        if xs is None and get_key_features(self.by):
            raise ValueError(f"with by={self.by!r}, forecast needs xs with each row's key: use forecast_many")
        if xs is not None and len(xs) != horizon:
            raise ValueError(f"xs must have a row for each of the {horizon} steps, but it has {len(xs)}")
        if xs is None:
            xs = [None] * horizon
        rows = xs if type(xs) is list or (frame := to_frame(xs)) is None else frame.iter_rows(named=True)
        return self._manager.run(ForecasterModelState.forecast, list(map(_to_feature_dict, rows)))

    def forecast_many(self, horizon: int, X: Any = None, level: float = 0.9) -> Any:
        """Forecast the next steps of every series, with intervals.

        Parameters
        ----------
        horizon
            The number of steps of each series, from 0 to 100,000.
        X : data frame or list of dicts, optional
            The features that are known in advance. Its rows are matched by their `by` columns and their time.
            A row applies to all values of a `by` column that `X` lacks. Without the time column, the rows of
            each series are its next steps. Omitted rows and features are extrapolated, as in `forecast`.
        level
            The probability with which an interval contains its value.

        Returns
        -------
        data frame or list of dicts
            A row for each series and step, sorted by key and time. Its columns are those of `by`, the time
            under the name `time_index` (or "step", counting from 1), "prediction", "low" and "high". It is a
            frame of the library of the last learned frame, or else of `X`, or else a list.

        Raises
        ------
        ValueError
            If `horizon` or `level` is out of range, or a row of `X` matches no series or is between steps.

        Examples
        --------
        >>> from streamsvm import AutoForecaster
        >>> model = AutoForecaster(by="store")
        >>> for day in range(30):
        ...     model.learn_one(10.0, {"store": "north"})
        ...     model.learn_one(500.0 + 3 * day, {"store": "south"})
        >>> [(row["store"], row["step"], round(row["prediction"], -1)) for row in model.forecast_many(1)]
        [('north', 1, 10.0), ('south', 1, 590.0)]
        """
        _check_horizon(horizon)
        _check_level(level)
        return self._manager.run(build_forecast_table, int(horizon), X, float(level))

    def explain_one(self, x: FeatureDict | None = None) -> Explanation:
        """Return each feature's contribution to `forecast(1, [x])`.

        Parameters
        ----------
        x
            The features of the next step, by name. Omitted ones are extrapolated.

        Returns
        -------
        Explanation
            The contributions by feature. Those of the lags are under "(past)" and "(season)".
        """
        return self._manager.run(ForecasterModelState.explain_first_step, _to_feature_dict(x))

    def row_by_row(self) -> RowByRow:
        """Return a view of this model with a regressor's `predict_one(x)` and `learn_one(x, y)`.

        Returns
        -------
        RowByRow
            An adapter that shares this model's state.
        """
        return RowByRow(self)

    @property
    def seasons(self) -> tuple[int, ...]:
        """The lengths of the detected seasons in steps, shortest first. There are at most two.

        With `by`, it is the season that the series share.
        """
        return self._manager.run(ForecasterModelState.get_seasons)

    @property
    def time_index(self) -> Hashable:
        """The name of the feature whose times order the steps, "t" if the samples' `t` do, or else None."""
        return self._manager.run(ForecasterModelState.get_time_index)

    @property
    def importances(self) -> dict[Any, float]:
        """The influence of each feature, "(past)" and "(season)" on the forecasts. They sum to 1."""
        return self._manager.run(ForecasterModelState.compute_importances)

    @property
    def columns(self) -> dict[Any, str]:
        """How each stored feature is used, as for the other models. The lags are not listed."""
        return drop_derived_features(super().columns)


class RowByRow:
    """A forecaster with a regressor's interface, for a loop that predicts each row and then learns it.

    A predicted row is pending until a target arrives, and each further row is forecast one step further
    ahead. The pending rows are part of the model's state, so a checkpoint includes them.
    Released pickles store the name of this class and of `_model`.

    Parameters
    ----------
    model
        The forecaster.
    """

    def __init__(self, model: AutoForecaster) -> None:
        self._model = model

    def predict_one(self, x: FeatureDict, t: Any = None) -> float:
        """Forecast the step of the row's time, or else the step after the pending rows. Add `x` to them.

        Parameters
        ----------
        x
            The row's features, by name.
        t
            The row's time, as for `learn_one`.

        Returns
        -------
        float
            The forecast.
        """
        return self._model._manager.run(ForecasterModelState.forecast_next_row, to_feature_dict(x), t, None)[
            0
        ]

    def predict_interval_one(
        self, x: FeatureDict, t: Any = None, level: float = 0.9
    ) -> tuple[float, float, float]:
        """Do what `predict_one` does, and also return an interval.

        Parameters
        ----------
        x, t
            As in `predict_one`.
        level
            The probability with which the interval contains the value.

        Returns
        -------
        prediction, low, high : float
            The bounds are infinite while the size of the series' errors is unknown.
        """
        _check_level(level)
        return self._model._manager.run(ForecasterModelState.forecast_next_row, to_feature_dict(x), t, level)

    def is_past(self, x: FeatureDict, t: Any = None) -> bool:
        """Return whether the row's time is not after the last learned step of its series.

        Parameters
        ----------
        x, t
            As in `predict_one`.

        Returns
        -------
        bool
            False if the model or the row has no time.
        """
        return self._model._manager.run(ForecasterModelState.is_past_row, to_feature_dict(x), t)

    def learn_one(
        self,
        x: FeatureDict,
        y: float,
        w: float = 1.0,
        id: Hashable = None,
        t: Any = None,
        owner: Hashable = None,
    ) -> None:
        """Learn the next value. If `x` is pending, the pending rows before it count as missing values.

        Parameters
        ----------
        x
            The row's features, by name.
        y
            The value.
        w, id, t, owner
            As in `AutoForecaster.learn_one`.
        """
        self._model.learn_one(y, x, w, id, t, owner)

    def explain_one(self, x: FeatureDict) -> Explanation:
        """Return each feature's contribution to the forecast that `predict_one(x)` just made, or would make.

        Parameters
        ----------
        x
            The row's features, by name.

        Returns
        -------
        Explanation
            The contributions by feature. Those of the lags are under "(past)" and "(season)".
        """
        return self._model._manager.run(ForecasterModelState.explain_next_row, to_feature_dict(x))
