"""The regressors with scikit-learn's interface."""

import dataclasses
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin

from streamsvm.core import Floats
from streamsvm.models import regressors
from streamsvm.models.array_interface import predict_values
from streamsvm.models.parameters import inherit_parameter_docs
from streamsvm.preprocessing.scalars import validate_finite
from streamsvm.sklearn.adapter import BaseAdapter


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class RegressorAdapter(RegressorMixin, BaseAdapter):
    """The base class of the regressor adapters."""

    C: float = 1.0

    def _prepare_targets(self, y: Any, is_first: bool) -> Floats:
        targets = np.asarray(y, dtype=np.float64)
        validate_finite(float(np.abs(targets).max()), "the target y")
        return targets

    def predict(self, X: Any) -> Floats:
        """Predict the target of each row.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            The rows. With `kernel="precomputed"`, their kernel values, of shape (n_rows, n_training_rows).

        Returns
        -------
        ndarray of shape (n_rows,)
            In the target's units.
        """
        return predict_values(self._model, self._prepare_queries(X))


@inherit_parameter_docs
@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class SVR(RegressorAdapter):
    """`streamsvm.SVR` as a scikit-learn regressor.

    Examples
    --------
    >>> from streamsvm.sklearn import SVR
    >>> regressor = SVR(C=100, epsilon=0.0, kernel="linear").fit([[0.0], [1.0], [2.0]], [1.0, 4.0, 7.0])
    >>> regressor.predict([[10.0]]).round(3).tolist()
    [31.0]
    """

    epsilon: float = 0.1

    model_class = regressors.SVR


@inherit_parameter_docs
@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class NuSVR(RegressorAdapter):
    """`streamsvm.NuSVR` as a scikit-learn regressor.

    Examples
    --------
    >>> from streamsvm.sklearn import NuSVR
    >>> regressor = NuSVR(C=100, kernel="linear").fit([[0.0], [1.0], [2.0], [3.0]], [1.0, 4.0, 7.0, 10.0])
    >>> regressor.coef_.round(3).tolist()
    [[3.0]]
    """

    nu: float = 0.5

    model_class = regressors.NuSVR
