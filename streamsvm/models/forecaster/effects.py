"""The linear effects of features on the scaled targets, which all series share.

The long-range forecasts are fitted to the targets without these effects, which are then added to them.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamsvm.core import Floats, Ints, Matrix, SparseRows
from streamsvm.models.forecaster.config import ForecasterConfig
from streamsvm.models.forecaster.linear_model import fit_least_absolute_deviations
from streamsvm.preprocessing.columns import ColumnTable

_RIDGE_PENALTY = 1e-6


class FeatureEffects(NamedTuple):
    """A coefficient for each of some numeric features and categories."""

    names: tuple[Any, ...] = ()  # As `ColumnTable.get_column_name` returns them.
    # By name: the coefficient, the mean value, and the smallest and largest value that has an effect.
    parameters: Matrix = np.zeros((4, 0))

    def compute_effects(self, table: ColumnTable, matrix: Any) -> Floats:
        """Return the effect for each row of the sparse `matrix`. A missing value has none."""
        return self._sum_effects(read_named_columns(table, matrix, self.names))

    def compute_row_effect(self, table: ColumnTable, row: SparseRows) -> float:
        """Return the effect for a single `row`, without the cost of a sparse matrix."""
        if not self.names:
            return 0.0
        length = row.indptr[1]
        entries = dict(zip(row.indices[:length].tolist(), row.data[:length].tolist(), strict=True))
        return self._sum_effects(
            np.array([[entries.get(_find_column(table, name), 0.0) for name in self.names]])
        ).item()

    def _sum_effects(self, values: Matrix) -> Floats:
        """Return the effect for each row of `values`, which has a column for each name."""
        coefficients, means, lower_bounds, upper_bounds = self.parameters
        return np.asarray(np.nan_to_num(values.clip(lower_bounds, upper_bounds) - means) @ coefficients)

    def to_state(self) -> dict[str, Any]:
        """Return the fields under their stored keys. A category's name becomes a list."""
        names = [list(name) if type(name) is tuple else name for name in self.names]
        return {"effect_names": names, "effect_parameters": self.parameters}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> FeatureEffects:
        """Build the effects from the result of `to_state`."""
        names = tuple(tuple(name) if type(name) is list else name for name in state["effect_names"])
        return cls(names, state["effect_parameters"].reshape(4, len(names)))


def read_named_columns(table: ColumnTable, matrix: Any, names: Sequence[Any]) -> Matrix:
    """Return the columns `names` of the sparse `matrix` as an array. One that `table` lacks is 0."""
    if not names:
        return np.zeros((matrix.shape[0], 0))
    columns = np.array([_find_column(table, name) for name in names], dtype=np.int64)
    return np.where(columns >= 0, matrix[:, columns.clip(0)].toarray(), 0.0)


def _find_column(table: ColumnTable, name: Any) -> int:
    """Return the column of a numeric feature or of a (feature, category) pair, or -1 if it has none."""
    if type(name) is tuple:
        return table.columns_by_key.get((table.columns_by_name.get(name[0], -1), name[1]), -1)
    return table.columns_by_name.get(name, -1)


def fit_effects(
    names: Sequence[Any], matrix: Any, pairs: Ints, value_differences: Floats, config: ForecasterConfig
) -> FeatureEffects:
    """Regress the differences between pairs of samples on those of their features.

    Parameters
    ----------
    names : shape (n_columns,)
        The names of the candidate columns.
    matrix : shape (n_samples, n_columns)
        Their sparse values.
    pairs : shape (n_pairs, 2)
        The indices of a later and an earlier sample of one series. The difference removes its level.
    value_differences : shape (n_pairs,)
        The differences between their scaled targets.
    config
        The tuning values.

    Returns
    -------
    FeatureEffects
        The significant effects.
    """
    stride = 1 + len(pairs) // config.effects.max_pairs
    later, earlier = (matrix[indices].toarray() for indices in pairs[::stride].T)
    differences = np.nan_to_num(later - earlier)
    targets = value_differences[::stride]
    if len(targets) < config.effects.min_pairs:
        return FeatureEffects()
    differences -= np.median(differences, axis=0)  # The intercept absorbs a counter.
    norms = np.linalg.norm(differences, axis=0)
    magnitudes = np.linalg.norm(np.nan_to_num(later), axis=0)
    selected = np.flatnonzero(norms > 1e-9 * magnitudes)
    selected = selected[
        _select_significant_columns(differences[:, selected], targets, config.effects.min_z_score)
    ]
    _, coefficients = fit_least_absolute_deviations(
        differences[:, selected], targets, np.ones(len(targets)), config
    )
    values = np.ma.masked_invalid(np.vstack((later[:, selected], earlier[:, selected])))
    lower_bounds, upper_bounds = values.min(axis=0), values.max(axis=0)
    margins = config.effects.extrapolation_fraction * (upper_bounds - lower_bounds)
    parameters = np.array([coefficients, values.mean(axis=0), lower_bounds - margins, upper_bounds + margins])
    return FeatureEffects(tuple(names[index] for index in selected.tolist()), parameters)


def _select_significant_columns(inputs: Matrix, targets: Floats, min_z_score: float) -> Ints:
    """Return the columns that backward elimination keeps. Collinear ones could cancel only in the fit."""
    design = inputs - inputs.mean(axis=0)
    design /= np.linalg.norm(design, axis=0).clip(1e-300)
    targets = targets - targets.mean()
    gram, products = design.T @ design + _RIDGE_PENALTY * np.eye(design.shape[1]), design.T @ targets
    selected = np.arange(design.shape[1])
    while len(selected):
        inverse = np.linalg.inv(gram[np.ix_(selected, selected)])
        coefficients = inverse @ products[selected]
        variance = (targets @ targets - coefficients @ products[selected]) / max(
            len(targets) - len(selected) - 1, 1e-9
        )
        squared_scores = coefficients**2 / inverse.diagonal()
        if squared_scores.min() > min_z_score**2 * variance:
            break
        selected = np.delete(selected, squared_scores.argmin())
    return selected
