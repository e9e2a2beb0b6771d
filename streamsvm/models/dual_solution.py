"""Read a single SVM's solution in LIBSVM's layout, for model files and scikit-learn's fitted attributes.

Each public function is one transaction on the model. It returns copies, which later updates do not change.
"""

from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import scipy

from streamsvm.core import Floats, Ints, Matrix, Settings, SupportVectors
from streamsvm.models.base import KernelModel, compute_linear_terms
from streamsvm.models.state.model_state import ModelState
from streamsvm.preprocessing.columns import ColumnTable


def get_packed_rows(ranks: Ints, first: Any, second: Any) -> Ints:
    """Return the rows of LIBSVM's coefficient matrix for the pair of classes `first` < `second`.

    That matrix gives each support vector one row for each other class. `ranks` has the vectors' classes.
    """
    rows: Ints = np.where(ranks == first, second - 1, first)
    return rows


class DualSolution(NamedTuple):
    """The multipliers and intercepts of a model, with the support vectors sorted by class and then arrival.

    A binary problem's decision value is multipliers · K(support vectors, x) + intercept, and is positive for
    the later label of a pair. The kernel takes raw features, unless the model standardizes.

    Attributes
    ----------
    labels
        The sorted labels that have weight in the solution. Empty if the model is not a classifier.
    arrivals : ndarray of shape (n_support,)
        The support vectors' arrival numbers.
    ranks : ndarray of shape (n_support,)
        The index of each support vector's class in `labels`.
    multipliers : sparse array of shape (n_problems, n_support)
    intercepts : ndarray of shape (n_problems,)
    """

    labels: list[Any]
    arrivals: Ints
    ranks: Ints
    multipliers: scipy.sparse.csr_array
    intercepts: Floats

    @property
    def support_counts(self) -> Ints:
        """The number of support vectors of each class, or of the model if it has no classes."""
        return np.bincount(self.ranks, minlength=max(len(self.labels), 1))

    def pack_multipliers(self) -> Matrix:
        """Return LIBSVM's coefficient matrix, of shape (max(n_classes - 1, 1), n_support).

        The problems must be pairs of classes, or a single problem.
        """
        if len(self.labels) <= 2:
            dense: Matrix = self.multipliers.toarray()
            return dense
        entries = self.multipliers.tocoo()
        first, second = np.array(list(combinations(range(len(self.labels)), 2)))[entries.row].T
        packed = np.zeros((len(self.labels) - 1, len(self.arrivals)))
        packed[get_packed_rows(self.ranks[entries.col], first, second), entries.col] = entries.data
        return packed


class NamedColumns(NamedTuple):
    """A dense or sparse `matrix`, and the feature name of each of its columns."""

    names: list[Any]
    matrix: Any


class PrimalSolution(NamedTuple):
    """The weights and intercepts of a linear model, in raw units, by binary problem.

    The signs are those of `DualSolution`. `n_classes` counts the classes that have weight in the solution.
    """

    weights: NamedColumns
    intercepts: Floats
    n_classes: int


class ExportData(NamedTuple):
    """The data that an exported model file needs.

    Attributes
    ----------
    settings, solution
        The model's settings and its dual solution.
    vectors : sparse array of shape (n_support, n_columns)
        The support vectors in the order of `solution`. They are shifted and scaled if the model standardizes
        or its kernel is linear, and otherwise raw, with missing values imputed.
    column_table, used_columns
        The names of the columns, and the indices of those that the samples use.
    shift, scale : ndarray of shape (n_columns,)
        The kernel takes (x - shift) · scale.
    gamma, n_samples
        The kernel's current gamma, and the number of samples held.
    """

    settings: Settings
    solution: DualSolution
    vectors: scipy.sparse.csr_array
    column_table: ColumnTable
    used_columns: Ints
    shift: Floats
    scale: Floats
    gamma: float
    n_samples: int


def get_dual_solution(model: KernelModel) -> DualSolution:
    """Solve for any pending samples, and return the model's multipliers and intercepts."""
    return model._manager.run(_arrange_solution)[0]


def get_support_vectors(model: KernelModel) -> NamedColumns:
    """Return the raw support vectors, in the order of `DualSolution`, with missing values imputed."""

    def read_vectors(state: ModelState) -> NamedColumns:
        _, vectors, order = _arrange_solution(state)
        return _name_used_columns(state, vectors.to_imputed_matrix()[order])

    return model._manager.run(read_vectors)


def get_primal_solution(model: KernelModel) -> PrimalSolution:
    """Return the weights and intercepts of a linear model. Raise AttributeError for any other kernel."""

    def read_solution(state: ModelState) -> PrimalSolution:
        weights, intercepts = compute_linear_terms(state)
        problems = state.list_problems()
        indices = [problem.problem_index for problem in problems]
        signs = np.array([problem.sign for problem in problems])
        return PrimalSolution(
            _name_used_columns(state, signs[:, None] * weights[indices]),
            signs * intercepts[indices],
            len(state.get_flushed_solution().classes) if state.backend.settings.is_classifier else 0,
        )

    return model._manager.run(read_solution)


def get_export_data(model: KernelModel) -> ExportData:
    """Refresh any estimates that depend on an erased sample, and return what an exported file needs."""

    def read_data(state: ModelState) -> ExportData:
        state.backend.full_window_engine.refresh_and_flush()
        settings = state.backend.settings
        dual_solution, vectors, order = _arrange_solution(state)
        is_scaled = settings.standardize or settings.kernel == "linear"
        solution = state.get_flushed_solution()
        scaling = solution.scaling
        return ExportData(
            settings=settings,
            solution=dual_solution,
            vectors=(vectors.to_scaled_matrix() if is_scaled else vectors.to_imputed_matrix())[order],
            column_table=state.encoder.column_table.copy(),
            used_columns=state.encoder.get_used_columns(),
            shift=scaling.shift,
            scale=scaling.scale,
            gamma=float(solution.gamma),
            n_samples=state.count_samples(),
        )

    return model._manager.run(read_data)


def _name_used_columns(state: ModelState, matrix: Any) -> NamedColumns:
    """Select the columns of `matrix` that the samples use, and attach their names."""
    used_columns = state.encoder.get_used_columns().tolist()
    return NamedColumns(
        list(map(state.encoder.column_table.get_column_name, used_columns)), matrix[:, used_columns]
    )


def _arrange_solution(state: ModelState) -> tuple[DualSolution, SupportVectors, Ints]:
    """Return the dual solution, the engine's support vectors, and the indices that sort those to match it."""
    solution = state.get_flushed_solution()
    problems = state.list_problems()
    indices = [problem.problem_index for problem in problems]
    signs = np.array([problem.sign for problem in problems])
    factors = signs / [solution.get_divisor(index) for index in indices]
    vectors = solution.get_support_vectors()
    multipliers = scipy.sparse.csr_array(vectors.multipliers[indices].multiply(factors[:, None]))
    multipliers.eliminate_zeros()
    labels = []
    ranks = np.zeros(len(vectors.arrivals), dtype=np.int64)
    for rank, code in enumerate(solution.classes if state.backend.settings.is_classifier else ()):
        labels.append(state.labels.labels_by_code[code])
        ranks[vectors.targets == code] = rank
    order = np.argsort(ranks, kind="stable")
    order = order[np.isin(order, multipliers.indices)]
    if state.params["kernel"] == "linear" and not state.params["standardize"]:
        # The engine shifts the origin, so its own intercepts do not apply to raw features.
        intercepts = signs * solution.compute_linear_coefficients()[1][indices]
    else:
        intercepts = factors * [solution.get_intercept(index) for index in indices]
    dual_solution = DualSolution(
        labels, vectors.arrivals[order], ranks[order], multipliers[:, order], intercepts
    )
    return dual_solution, vectors, order
