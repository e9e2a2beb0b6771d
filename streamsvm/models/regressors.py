"""The regressor base classes, and `SVR` and `NuSVR`.

Pickles store the estimators' module and class names, so neither may change.
"""

# River's pipelines call `inspect.signature` on `predict_one`, which would evaluate the annotation `Interval`.
from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from river import base

from streamsvm.core import EPSILON_SVR, NU_SVR, predict_leave_one_out
from streamsvm.models.base import KernelModel, Model
from streamsvm.models.intervals import RegressorState
from streamsvm.models.parameters import inherit_parameter_docs
from streamsvm.models.state.model_state import ModelState
from streamsvm.preprocessing.encoder import FeatureDict
from streamsvm.preprocessing.scalars import validate_target

if TYPE_CHECKING:
    from river.conf import Interval


class BaseRegressor(Model, base.Regressor):
    """The base class of all regressors."""

    _state_class = RegressorState

    def learn_one(
        self,
        x: FeatureDict,
        y: float,
        w: float = 1.0,
        id: Hashable = None,
        t: Any = None,
        owner: Hashable = None,
    ) -> None:
        """Learn one sample.

        Parameters
        ----------
        x
            The row, as a dict of values by feature name.
        y
            The target, a finite number.
        w
            The sample's non-negative weight. A sample with weight 0 is not stored.
        id
            The sample's identifier for `forget`. The default is its arrival number, which counts from 0.
        t
            The sample's time, for `max_age`: a number, a date or a datetime. The default is the value of
            `time_feature`.
        owner
            An identifier by which `forget` erases a group of samples.
        """
        self._manager.run(ModelState.learn_sample, x, validate_target(y), w, id, t, owner)

    def learn_many(
        self, X: Any, y: Any, w: Any = None, ids: Any = None, t: Any = None, owners: Any = None
    ) -> None:
        """Learn a batch of samples. After an error, none of them is learned.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            A data frame, an array, a sparse matrix or a list of dicts.
        y : shape (n_rows,)
            The targets, which must be finite.
        w : scalar or shape (n_rows,)
            The non-negative sample weights. The default is 1.
        ids : shape (n_rows,)
            Each sample's identifier for `forget`. The default is its arrival number.
        t : scalar or shape (n_rows,)
            The samples' times, as for `learn_one`.
        owners : shape (n_rows,)
            Each sample's owner, by which `forget` erases a group of samples.
        """
        self._manager.run(ModelState.learn_many, X, y, w, ids, t, owners)

    def relabel(self, id: Hashable, y: float) -> bool:
        """Change the target of the held samples with the given id.

        Parameters
        ----------
        id
            The samples' id, as for `forget`.
        y
            The new target.

        Returns
        -------
        bool
            Whether any such sample was held.
        """
        return self._manager.run(ModelState.relabel, id, validate_target(y))

    @overload
    def predict_one(self, x: FeatureDict, with_interval: Literal[False] = False, **kwargs: Any) -> float: ...

    @overload
    def predict_one(self, x: FeatureDict, with_interval: Literal[True], **kwargs: Any) -> Interval: ...

    def predict_one(self, x: FeatureDict, with_interval: bool = False, **kwargs: Any) -> float | Interval:
        """Predict the target of one row.

        Parameters
        ----------
        x
            The row, as a dict of values by feature name.
        with_interval
            Whether to return a prediction interval. Its width comes from the cross-validated residuals of
            the held samples.
        **kwargs
            `confidence_level` is the interval's coverage, between 0 and 1. Its default is 0.9.

        Returns
        -------
        float or river.conf.Interval
            The prediction in the target's units, or an interval centred on it. An untrained model
            predicts 0.0.
        """
        if with_interval:
            return self._predict_interval(x, kwargs.get("confidence_level", 0.9))
        return self._manager.run(ModelState.predict_value, x)

    def _predict_interval(self, x: FeatureDict, confidence_level: float) -> Interval:
        """Validate `confidence_level`, and return the prediction interval for `x`."""
        from river.conf import Interval  # Slow to import.

        if not 0 < confidence_level < 1:
            raise ValueError(f"confidence_level must be between 0 and 1, not {confidence_level!r}")
        return Interval(*self._manager.run(RegressorState.predict_interval, x, confidence_level))

    def predict_many(self, X: Any) -> Any:
        """Predict the target of each row, as `predict_one` does.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            A data frame, an array, a sparse matrix or a list of dicts.

        Returns
        -------
        array or series of shape (n_rows,)
            The predictions, as a series if `X` is a data frame.
        """
        return self._manager.run(ModelState.predict_values, X)

    decision_one = predict_one
    decision_many = predict_many


@dataclasses.dataclass(eq=False, repr=False)
class KernelRegressor(BaseRegressor, KernelModel):
    """The base class of `SVR` and `NuSVR`."""

    def leave_one_out_error(self) -> float:
        """Compute the exact leave-one-out error on the held samples.

        Returns
        -------
        float
            The mean absolute error in the target's units, or 0.0 if no sample is held.
        """
        targets, _, values = self._manager.run(lambda state: predict_leave_one_out(state.backend.best_member))
        return float(np.mean(np.abs(targets - values))) if len(targets) else 0.0


@inherit_parameter_docs
@dataclasses.dataclass(eq=False, repr=False)
class SVR(KernelRegressor):
    """The exact online support vector regressor.

    Parameters
    ----------
    C
        The cost per unit of error outside the ε-tube.
    epsilon
        The half width of the tube within which errors have no cost, in the target's units.

    Examples
    --------
    >>> from streamsvm import SVR
    >>> model = SVR(C=100, epsilon=0.0, kernel="linear")
    >>> for hours in range(10):
    ...     model.learn_one({"hours": hours}, 3 * hours + 1)
    >>> round(model.predict_one({"hours": 20}), 6)
    61.0
    """

    C: float = 1.0
    epsilon: float = 0.1

    _svm_type = EPSILON_SVR


@inherit_parameter_docs
@dataclasses.dataclass(eq=False, repr=False)
class NuSVR(KernelRegressor):
    """The exact online ν-SVR, which solves for the width of its ε-tube.

    Parameters
    ----------
    nu
        An upper bound on the fraction of samples outside the tube, and a lower bound on the fraction of
        support vectors.
    C
        The cost per unit of error outside the tube.

    Examples
    --------
    >>> from streamsvm import NuSVR
    >>> model = NuSVR(nu=0.2, C=100, kernel="linear")
    >>> for hours in range(20):
    ...     model.learn_one({"hours": hours}, 3 * hours + (-1) ** hours)
    >>> round(model.epsilon_, 6)
    1.0
    """

    nu: float = 0.5
    C: float = 1.0

    _svm_type = NU_SVR

    @property
    def epsilon_(self) -> float:
        """The half width of the tube in the latest solution, in the target's units."""
        return self._manager.run(lambda state: max(-state.get_latest_solution().get_half_width(0), 0.0))
