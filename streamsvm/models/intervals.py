"""Prediction intervals for regressors, from the cross-validated residuals of the held samples."""

import dataclasses
import math
from typing import NamedTuple, cast

import numpy as np

from streamsvm.core import TARGET, Engine, Floats, Fold, assign_blocked_folds, cross_val_decision_values
from streamsvm.models.state.backend import SupervisedBackend
from streamsvm.models.state.model_state import ModelState
from streamsvm.preprocessing.encoder import FeatureDict

_N_FOLDS = 5
_MAX_SAMPLES = 3000  # A larger window is subsampled at random, because its rows may be sorted.
# The residuals expire when new arrivals exceed this fraction of the cross-validated samples.
_STALE_FRACTION = 0.1


class _CachedResiduals(NamedTuple):
    """The cross-validated residuals, and when they expire."""

    absolute_residuals: Floats  # Sorted.
    expiry_arrival: float  # They are valid while `n_arrivals` is at most this.


class RegressorState(ModelState):
    """The state of a regressor. Its residuals are computed on demand, and are never saved or copied."""

    _residuals: _CachedResiduals | None = None

    def commit(self) -> None:
        """Commit, and discard the residuals, which every erasure, relabelling and batch invalidates."""
        self._residuals = None
        super().commit()

    def predict_interval(self, x: FeatureDict, confidence_level: float) -> tuple[float, float]:
        """Return the bounds for `x`. They are infinite if `confidence_level` needs more samples."""
        prediction = self.predict_value(x)
        solution = self.backend.full_window_engine.solution
        if self._residuals is None or solution.n_arrivals > self._residuals.expiry_arrival:
            n_covered = solution.n_held
            residuals = cast("SupervisedBackend", self.backend).compute_held_out_residuals(_MAX_SAMPLES)
            if residuals is None:
                n_covered = min(self.backend.best_member.solution.n_held, _MAX_SAMPLES)
                residuals = _compute_held_out_residuals(self.backend.best_member)
            expiry_arrival = solution.n_arrivals + _STALE_FRACTION * n_covered
            self._residuals = _CachedResiduals(np.sort(np.abs(residuals)), expiry_arrival)
        residuals = self._residuals.absolute_residuals
        rank = math.ceil(confidence_level * (len(residuals) + 1))
        half_width = residuals.item(rank - 1) if rank <= len(residuals) else math.inf
        return prediction - half_width, prediction + half_width


def _compute_held_out_residuals(engine: Engine) -> Floats:
    """Return the residuals of a blocked cross-validation.

    No fold is warm-started, so that the result does not depend on the current solution.
    """
    snapshot = engine.take_random_snapshot(_MAX_SAMPLES).clear_solution()
    n_samples = len(snapshot.arrival)
    if n_samples < _N_FOLDS:
        return np.zeros(0)
    settings = dataclasses.replace(engine.settings, max_age=math.inf)
    fold_indices = assign_blocked_folds(n_samples, _N_FOLDS)
    folds = (Fold(fold_indices != index, np.flatnonzero(fold_indices == index)) for index in range(_N_FOLDS))
    predictions = cross_val_decision_values(engine, folds, snapshot=snapshot, settings=settings)
    residuals = [values[:, 0] - rows.metadata[:, TARGET] for _, rows, values in predictions]
    return np.concatenate(residuals)
