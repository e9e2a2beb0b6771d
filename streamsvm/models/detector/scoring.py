"""The raw anomaly score of a one-class SVM, and its normalization to the detector's common scale."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamsvm.core import Engine, Floats, Ints, SparseRows
from streamsvm.models.detector.config import ScoringConfig

# As a fraction of ρ. A smaller kernel sum loses too many digits when it is recovered from a decision value.
_MIN_RELATIVE_KERNEL_SUM = 1e-8
_ASINH_ONE = math.asinh(1.0)


def is_warmed_up(engine: Engine, min_samples: int) -> bool:
    """Return whether `engine` has `min_samples` samples, has a full window, or has evicted a sample.

    Until then, every score is 0. A model of a few samples scores every row as anomalous, so an anomaly filter
    around it would block all further learning. Smaller scores would not help: River's quantile filter passes
    every row only while its quantile is 0.
    """
    solution = engine.solution
    n_held = solution.n_held
    return n_held >= min(min_samples, engine.settings.window or min_samples) or (
        n_held > 0 and bool(solution.has_evicted.any())
    )


def compute_raw_score(engine: Engine, rows: SparseRows, row_index: int = 0) -> float:
    """Return log ρ - log Σ βᵢ K(xᵢ, x) for the row at `row_index`.

    It is 0 on the decision boundary, and far from the samples it grows like the squared distance.
    """
    engine.predict_row(rows, row_index=row_index)
    rho = _get_rho(engine)
    relative_sum = 1 + engine.last_prediction.decision_values.item(0) / rho
    if relative_sum > _MIN_RELATIVE_KERNEL_SUM:
        return -math.log(relative_sum)
    return math.log(rho) - engine.compute_log_kernel_sum()


def compute_raw_scores(engine: Engine, rows: SparseRows) -> Floats:
    """Return `compute_raw_score` for each of `rows`."""
    relative_sums = 1 + engine.compute_decision_values(rows)[:, 0] / _get_rho(engine)
    values: Floats = -np.log(np.maximum(relative_sums, _MIN_RELATIVE_KERNEL_SUM))
    for index in np.flatnonzero(relative_sums <= _MIN_RELATIVE_KERNEL_SUM).tolist():
        values[index] = compute_raw_score(engine, rows, index)
    return values


def _get_rho(engine: Engine) -> float:
    return -engine.solution.get_intercept(0)


def convert_score_to_distance(score: float) -> float:
    """Return the square root of the uncompressed `score`, shifted to be 0 at 0. It grows like a distance."""
    return math.sqrt(1 + 2 * math.sinh(score * _ASINH_ONE)) - 1 if score > 0 else score


class ScoreNormalizer(NamedTuple):
    """A monotone map that takes the median raw score of new rows to 0, and an upper quantile to 1."""

    center: float = 0.0
    scale: float = 1.0

    @classmethod
    def fit(cls, engine: Engine, arrivals: Ints, config: ScoringConfig) -> ScoreNormalizer:
        """Fit on the held samples `arrivals`, each scored without its own kernel term, like a new row."""
        vectors = engine.solution.get_support_vectors()
        _, indices, support_indices = np.intersect1d(arrivals, vectors.arrivals, return_indices=True)
        own_terms = np.zeros(len(arrivals))
        own_terms[indices] = vectors.multipliers.toarray()[0, support_indices]
        decisions = (
            engine.compute_decision_values(engine.solution.get_held_rows(arrivals.tolist()))[:, 0] - own_terms
        )
        values = -np.log(np.maximum(1 + decisions / _get_rho(engine), _MIN_RELATIVE_KERNEL_SUM))
        median, upper_quantile = np.quantile(values, [0.5, config.scale_quantile]).tolist()
        center = max(median, 0.0)
        # The spread is unreliable if the samples are few, or if most of them are tied on the boundary.
        small_sample_scale = config.small_sample_scale / len(arrivals)
        tied_fraction = float(np.mean(np.abs(values) <= config.min_scale))
        return cls(
            center, max(upper_quantile - center, config.min_scale, small_sample_scale, 2 * tied_fraction - 1)
        )

    def normalize_scores(self, values: Floats | float, config: ScoringConfig) -> Floats:
        """Return the normalized raw scores `values`, compressed by asinh so that no member dominates.

        Every value between the boundary and `center` maps to 0. A row that makes up most of a stream lies on
        the boundary. Its score must be constant, or it would cross a threshold that was learned from it.
        """
        excess = np.maximum(values - self.center - config.boundary_half_width, 0.0) + np.minimum(
            values + config.boundary_half_width, 0.0
        )
        scores: Floats = np.arcsinh(excess / self.scale) / _ASINH_ONE
        return scores

    def to_state(self) -> list[float]:
        """Return the center and the scale, in their stored order."""
        return [self.center, self.scale]

    @classmethod
    def from_state(cls, state: Sequence[float]) -> ScoreNormalizer:
        """Build the normalizer from the result of `to_state`."""
        center, scale = state
        return cls(center=center, scale=scale)
