"""`OneClassSVM`, and the scaling of its decision values to anomaly scores.

Pickles store the estimator's module and class name, so neither may change.
"""

import dataclasses
import math
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from river import base

from streamsvm.core import ONE_CLASS, Floats, Matrix
from streamsvm.models.base import KernelModel
from streamsvm.models.detector.scoring import is_warmed_up
from streamsvm.models.parameters import inherit_parameter_docs
from streamsvm.models.state.model_state import ModelState
from streamsvm.preprocessing.batches import InputBatch
from streamsvm.preprocessing.encoder import FeatureDict

_MIN_SCORING_SAMPLES = 10  # Every score is 0 until the model is warmed up with this many samples.


@inherit_parameter_docs
@dataclasses.dataclass(eq=False, repr=False)
class OneClassSVM(KernelModel, base.AnomalyDetector):
    """The exact online one-class SVM, which learns a region that contains most of the held samples.

    Parameters
    ----------
    nu
        An upper bound on the fraction of samples outside the region, and a lower bound on the fraction of
        support vectors.

    Examples
    --------
    >>> from streamsvm import OneClassSVM
    >>> model = OneClassSVM(nu=0.2)
    >>> for step in range(100):
    ...     model.learn_one({"load": step % 10})
    >>> model.score_one({"load": 50}) > 0
    True
    """

    nu: float = 0.5

    _svm_type = ONE_CLASS

    def learn_one(
        self, x: FeatureDict, w: float = 1.0, id: Hashable = None, t: Any = None, owner: Hashable = None
    ) -> None:
        """Learn one sample.

        Parameters
        ----------
        x
            The row, as a dict of values by feature name.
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
        self._manager.run(ModelState.learn_sample, x, 0.0, w, id, t, owner)

    def learn_many(self, X: Any, w: Any = None, ids: Any = None, t: Any = None, owners: Any = None) -> None:
        """Learn a batch of samples. After an error, none of them is learned.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            A data frame, an array, a sparse matrix or a list of dicts.
        w : scalar or shape (n_rows,)
            The non-negative sample weights. The default is 1.
        ids : shape (n_rows,)
            Each sample's identifier for `forget`. The default is its arrival number.
        t : scalar or shape (n_rows,)
            The samples' times, as for `learn_one`.
        owners : shape (n_rows,)
            Each sample's owner, by which `forget` erases a group of samples.
        """
        self._manager.run(ModelState.learn_many, X, None, w, ids, t, owners)

    def score_one(self, x: FeatureDict, **kwargs: Any) -> float:
        """Compute the anomaly score of one row.

        Parameters
        ----------
        x
            The row, as a dict of values by feature name.
        **kwargs
            Ignored. River's pipelines may pass them.

        Returns
        -------
        float
            Above 0 outside the region, and higher for a more abnormal row. It is 0.0 until the model holds
            ten samples, its window is full, or it has evicted a sample.
        """
        return self._manager.run(_compute_score, x)

    def decision_one(self, x: FeatureDict, **kwargs: Any) -> float:
        """Compute the decision value of one row.

        Parameters
        ----------
        x
            The row, as a dict of values by feature name.
        **kwargs
            Ignored. River's pipelines may pass them.

        Returns
        -------
        float
            Positive inside the region, on scikit-learn's scale.
        """
        return self._manager.run(_compute_decision, x)

    def score_many(self, X: Any) -> Any:
        """Compute the anomaly score of each row, as `score_one` does.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            A data frame, an array, a sparse matrix or a list of dicts.

        Returns
        -------
        array or series of shape (n_rows,)
            The scores, as a series if `X` is a data frame.
        """
        return self._manager.run(_compute_scaled_decisions, X, _compute_score_factor)

    def decision_many(self, X: Any) -> Any:
        """Compute the decision value of each row, as `decision_one` does.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            A data frame, an array, a sparse matrix or a list of dicts.

        Returns
        -------
        array or series of shape (n_rows,)
            The decision values, as a series if `X` is a data frame.
        """
        return self._manager.run(_compute_scaled_decisions, X, lambda state: 1.0)

    def distance_of(self, score: float) -> float:
        """Convert an anomaly score, which saturates at 1, to an approximate distance from the region.

        Parameters
        ----------
        score
            A result of `score_one`.

        Returns
        -------
        float
            The distance in kernel widths. A score of at most 0, or of a kernel other than "rbf" and
            "laplacian", is returned unchanged.
        """
        if self.kernel not in ("rbf", "laplacian") or score <= 0:
            return score
        return math.sqrt(1 - 2 * math.log(max(1 - score, sys.float_info.epsilon))) - 1

    @staticmethod
    def _compute_explained_output(state: ModelState, values: Matrix) -> Matrix:
        """Convert decision `values` to anomaly scores, of shape (n_rows, 1)."""
        return snap_to_boundary(state, values[:, :1]) * _compute_score_factor(state)


def _compute_boundary_tolerance(state: ModelState) -> float:
    """Return the solver's effective tolerance. A negative decision value within it is on the boundary."""
    solution = state.backend.full_window_engine.solution
    return state.backend.settings.tol * min(
        solution.compute_multiplier_sum(0) * solution.compute_mean_diagonal(), 1.0
    )


def _compute_decision(state: ModelState, x: FeatureDict) -> float:
    """Compute the result of `OneClassSVM.decision_one`."""
    value = state.predict_value(x)
    is_on_boundary = -state.backend.settings.tol <= value < 0 and -_compute_boundary_tolerance(state) <= value
    return 0.0 if is_on_boundary else value


def snap_to_boundary(state: ModelState, values: Floats) -> Floats:
    """Return decision `values` with 0 for those that are negative only within the solver's tolerance."""
    return np.where((-_compute_boundary_tolerance(state) <= values) & (values < 0), 0.0, values)


def _compute_score_factor(state: ModelState) -> float:
    """Return the factor that converts decision values to anomaly scores, or 0 during the warm-up.

    It divides by the offset ρ, or else by Σ βᵢ, so that scores do not grow with the number of samples.
    """
    if not is_warmed_up(state.backend.full_window_engine, _MIN_SCORING_SAMPLES):
        return 0.0
    solution = state.backend.full_window_engine.solution
    intercept = solution.get_intercept(0)
    if intercept < 0 and state.backend.settings.has_distance_kernel:
        return 1 / intercept
    multiplier_sum = solution.compute_multiplier_sum(0)
    return -1 / multiplier_sum if multiplier_sum > 0 else 0.0


def _compute_score(state: ModelState, x: FeatureDict) -> float:
    return _compute_decision(state, x) * _compute_score_factor(state)


def _compute_scaled_decisions(state: ModelState, X: Any, get_factor: Callable[[ModelState], float]) -> Any:
    """Compute the decision values of the batch `X`, multiplied by `get_factor(state)`."""

    def compute_values(batch: InputBatch) -> Any:
        values = snap_to_boundary(state, state.backend.compute_decision_values(batch.rows)[:, 0])
        return batch.wrap_series(values * get_factor(state))

    return state.run_query_batch(X, compute_values)
