"""scikit-learn's kernel conventions: kernel matrices, and the rules for gamma.

A kernel matrix is either precomputed or returned by a function of two sets of samples. `gamma="scale"` uses
the variance of all entries of X, whereas the streaming model sums the variances of the columns.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from streamsvm.core import Matrix
from streamsvm.models.array_interface import get_earliest_values
from streamsvm.models.base import KernelModel
from streamsvm.models.fitted_gamma import FittedGamma

PRECOMPUTED = "precomputed"
_PROBE_SHAPE = 2, 3  # The row counts of the two arguments. They differ, to detect a transposed result.


def is_precomputed(kernel: Any) -> bool:
    """Return whether `kernel` is "precomputed"."""
    return isinstance(kernel, str) and kernel == PRECOMPUTED


def _select_probe_rows(X: Any, n_rows: int) -> Any:
    """Return the first `n_rows` rows of `X` as floats, repeating them if `X` has fewer."""
    matrix = check_array(X, accept_sparse="csr", dtype=np.float64, ensure_all_finite=False)
    return matrix[np.arange(n_rows) % matrix.shape[0]]


def _to_dense(matrix: Any) -> Any:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def _passes_probe(probe: Callable[[], Any]) -> bool:
    """Return whether `probe()` is true, ignoring warnings and treating any exception as False.

    A kernel function can fail in any way on the wrong kind of input. A faulty one fails again when it is
    used.
    """
    with warnings.catch_warnings(action="ignore"):
        try:
            return bool(probe())
        except Exception:
            return False


def accepts_vectors(kernel: Any, X: Any) -> bool:
    """Return whether the streaming model can evaluate `kernel`. A function is probed on rows of `X`."""
    if not callable(kernel):
        return not is_precomputed(kernel)
    return _passes_probe(lambda: np.ndim(kernel(*_to_dense(_select_probe_rows(X, 2)))) == 0)


def also_accepts_matrices(kernel: Any, X: Any) -> bool:
    """Return whether a function of two vectors, such as `a @ b.T`, gives the same values for two matrices."""

    def matches_pairwise_values() -> bool:
        rows = _select_probe_rows(X, sum(_PROBE_SHAPE))
        first, second = rows[: _PROBE_SHAPE[0]], rows[_PROBE_SHAPE[0] :]
        matrix_values = _to_dense(kernel(first, second))
        pairwise_values = [[kernel(a, b) for b in _to_dense(second)] for a in _to_dense(first)]
        return np.shape(matrix_values) == _PROBE_SHAPE and np.allclose(
            matrix_values, pairwise_values, rtol=1e-6, atol=0
        )

    # A Numba function is fast on vectors, and a probe would compile it again.
    is_compiled = hasattr(kernel, "py_func")
    return callable(kernel) and not is_compiled and _passes_probe(matches_pairwise_values)


class MatrixFunction(NamedTuple):
    """A kernel function of two matrices, bound to the training samples as its second argument.

    Pickles store this class's module and name, and the order of its fields, so none of these may change.
    """

    function: Callable[[Any, Any], Any]
    samples: Any

    def __call__(self, X: Any) -> Matrix:
        """Return the validated kernel values of `X`, of shape (n_rows, n_training_rows)."""
        values: Matrix = np.ascontiguousarray(_to_dense(self.function(X, self.samples)), dtype=np.float64)
        expected = tuple(
            np.shape(rows)[0] if hasattr(rows, "shape") else len(rows) for rows in (X, self.samples)
        )
        if values.shape != expected:
            raise ValueError(f"the kernel function must return the shape {expected}, not {values.shape}")
        if not np.isfinite(values.sum()):
            raise ValueError(f"the kernel function returned values whose sum is {values.sum()}")
        return values


def resolve_gamma(gamma: Any, X: Any) -> Any:
    """Evaluate the `gamma` rules "scale" and "auto" on `X` as scikit-learn does. Return others unchanged."""
    if not isinstance(gamma, str) or gamma not in ("scale", "auto"):
        return gamma
    if gamma == "auto":
        return 1 / X.shape[1]
    return FittedGamma.from_variance(
        X.multiply(X).mean() - X.mean() ** 2 if sparse.issparse(X) else X.var(), X.shape[1]
    )


def compute_held_scale_gamma(model: KernelModel, shape: tuple[int, int]) -> float | None:
    """Evaluate `gamma="scale"` on the held rows of the first X, whose shape was `shape`.

    Return None if none of those rows is still held.
    """
    n_rows, stored_values = get_earliest_values(model, shape[0])
    return FittedGamma.from_entries(stored_values, n_rows, shape[1]) if n_rows else None
