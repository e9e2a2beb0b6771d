"""The one-class SVM with scikit-learn's interface."""

import dataclasses
from typing import Any

import numpy as np
from sklearn.base import OutlierMixin
from sklearn.utils.validation import validate_data

from streamsvm.core import Floats, Ints
from streamsvm.models import one_class
from streamsvm.models.array_interface import predict_values
from streamsvm.models.parameters import inherit_parameter_docs
from streamsvm.sklearn.adapter import ARRAY_CHECK_OPTIONS, BaseAdapter


@inherit_parameter_docs
@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class OneClassSVM(OutlierMixin, BaseAdapter):
    """`streamsvm.OneClassSVM` as a scikit-learn outlier detector, in which a higher score is more normal.

    Examples
    --------
    >>> from streamsvm.sklearn import OneClassSVM
    >>> detector = OneClassSVM(nu=0.2, gamma=0.01).fit([[float(load)] for load in range(10)])
    >>> detector.predict([[5.0], [50.0]]).tolist()
    [1, -1]
    """

    nu: float = 0.5

    model_class = one_class.OneClassSVM

    def _validate_inputs(self, X: Any, y: Any, reset: bool) -> tuple[Any, Any]:
        return validate_data(self, X, reset=reset, **ARRAY_CHECK_OPTIONS), None

    @property
    def offset_(self) -> Floats:
        """The difference between `score_samples` and `decision_function`, of shape (1,)."""
        return -self.intercept_

    def decision_function(self, X: Any) -> Floats:
        """Compute the decision value of each row.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            The rows. With `kernel="precomputed"`, their kernel values, of shape (n_rows, n_training_rows).

        Returns
        -------
        ndarray of shape (n_rows,)
            Positive inside the region that contains most of the samples.
        """
        return predict_values(self._model, self._prepare_queries(X))

    def score_samples(self, X: Any) -> Floats:
        """Compute the score of each row, which is its decision value plus `offset_`.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            The rows. With `kernel="precomputed"`, their kernel values, of shape (n_rows, n_training_rows).

        Returns
        -------
        ndarray of shape (n_rows,)
            Higher for a more normal row.
        """
        return self.decision_function(X) + self.offset_

    def predict(self, X: Any) -> Ints:
        """Classify each row as an inlier or an outlier.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            The rows. With `kernel="precomputed"`, their kernel values, of shape (n_rows, n_training_rows).

        Returns
        -------
        ndarray of shape (n_rows,)
            1 for an inlier, and -1 for an outlier.
        """
        return np.where(self.decision_function(X) >= 0, 1, -1)
