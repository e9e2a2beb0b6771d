"""scikit-learn's fitted attributes, read from the streaming model so that they follow its updates."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from streamsvm.core import Floats, Ints, Matrix, uses_gamma
from streamsvm.models.dual_solution import (
    NamedColumns,
    get_dual_solution,
    get_primal_solution,
    get_support_vectors,
)
from streamsvm.sklearn.base import ModelAdapter
from streamsvm.sklearn.kernels import MatrixFunction, compute_held_scale_gamma


class FittedAttributes(ModelAdapter):
    """The fitted attributes of scikit-learn's SVMs.

    Attributes
    ----------
    shape_fit_
        The shape of the X of `fit`, or of the first `partial_fit`.
    """

    shape_fit_: Any
    _is_sparse: bool
    _uses_kernel_matrix = False  # Whether the model was fitted to a kernel matrix, and holds row indices.
    _matrix_function: MatrixFunction | None = None  # The source of that matrix, unless it was precomputed.
    # If that function also takes vectors: the parameters and arguments for a refit when streaming starts.
    _deferred_fit: tuple[dict[str, Any], Any] | None = None

    def _get_sign(self, n_classes: int) -> float:
        """Return -1 for pairs of more than two classes, where scikit-learn's first label is positive."""
        return -1.0 if n_classes > 2 and self._model.multiclass != "ovr" else 1.0

    def _to_input_columns(self, columns: NamedColumns) -> Any:
        """Rearrange `columns` into a matrix with the columns of X. It is sparse if X was."""
        indices = {name: index for index, name in enumerate(self._feature_names)}
        for name in (name for name in columns.names if name not in indices):
            raise AttributeError(f"model_ has learned {name!r}, not a column of X: use model_.support()")
        entries = sparse.coo_array(columns.matrix)
        input_indices = np.array([indices[name] for name in columns.names], dtype=np.int64)
        matrix = sparse.csr_array(
            (entries.data, (entries.row, input_indices[entries.col])), (entries.shape[0], len(indices))
        )
        return matrix if self._is_sparse else matrix.toarray()

    @property
    def support_(self) -> Ints:
        """The support vectors' row indices, of shape (n_support,), counted over all `partial_fit` calls."""
        return get_dual_solution(self._model).arrivals

    @property
    def support_vectors_(self) -> Any:
        """The support vectors, of shape (n_support, n_features).

        It is empty with `kernel="precomputed"` or a function that only takes matrices. Use `support_` then.
        """
        if self._deferred_fit is not None:
            X = check_array(self._deferred_fit[1].X, accept_sparse="csr", dtype=np.float64)
            return X[self.support_]
        if self._uses_kernel_matrix:
            return np.empty((0, 0))
        return self._to_input_columns(get_support_vectors(self._model))

    @property
    def n_support_(self) -> Ints:
        """The number of support vectors by class, of shape (n_classes,), or (1,) without classes."""
        return get_dual_solution(self._model).support_counts

    @property
    def dual_coef_(self) -> Any:
        """The signed multipliers in LIBSVM's layout, of shape (max(n_classes - 1, 1), n_support).

        With `multiclass="ovr"`, there is one row for each binary problem.
        """
        solution = get_dual_solution(self._model)
        is_one_vs_rest = getattr(self._model, "multiclass", None) == "ovr"
        dense: Matrix = solution.multipliers.toarray() if is_one_vs_rest else solution.pack_multipliers()
        dense *= self._get_sign(len(solution.labels))
        return sparse.csr_array(dense) if self._is_sparse else dense

    @property
    def intercept_(self) -> Floats:
        """The constant terms of the decision functions, of shape (n_problems,)."""
        if self._model.kernel == "linear":
            primal = get_primal_solution(self._model)
            return self._get_sign(primal.n_classes) * primal.intercepts
        dual = get_dual_solution(self._model)
        return self._get_sign(len(dual.labels)) * dual.intercepts

    @property
    def coef_(self) -> Any:
        """The read-only weights of a linear kernel in the units of X, of shape (n_problems, n_features)."""
        (names, matrix), _, n_classes = get_primal_solution(self._model)
        weights = self._to_input_columns(NamedColumns(names, self._get_sign(n_classes) * matrix))
        # A write would not reach the model.
        (weights.data if self._is_sparse else weights).flags.writeable = False
        return weights

    def _is_gamma_deferred(self) -> bool:
        """Return whether `gamma="scale"` is still unevaluated, because the kernel does not use gamma."""
        model = self._model
        return model.gamma == "scale" and not model.standardize and not uses_gamma(model.kernel)

    @property
    def gamma_(self) -> float:
        """The kernel's current gamma."""
        is_deferred = self._is_gamma_deferred() and not self._uses_kernel_matrix
        scale_gamma = compute_held_scale_gamma(self._model, self.shape_fit_) if is_deferred else None
        return float(scale_gamma or self._model.gamma_)
