"""A precomputed kernel matrix, used as a kernel function."""

import numpy as np

from streamsvm.core.native.record import Floats, Matrix

DEFINITENESS_TOLERANCE = 1e-6  # Allows for a kernel computed in float32.
INDEFINITE_MESSAGE = "the kernel function is not positive semi-definite"
_CHECKED_SAMPLE_COUNT = 128  # The size limit of the evenly spaced submatrix whose eigenvalues are checked.
_SYMMETRY_TOLERANCE = 10 * DEFINITENESS_TOLERANCE


def check_positive_semidefinite(block: Matrix) -> None:
    """Raise ValueError if the symmetric matrix `block` has a significantly negative eigenvalue."""
    eigenvalues = np.linalg.eigvalsh(block)
    if not eigenvalues[0] >= -DEFINITENESS_TOLERANCE * len(block) * eigenvalues[-1]:
        raise ValueError(f"{INDEFINITE_MESSAGE}: a kernel matrix has the eigenvalue {eigenvalues[0]:g}")


# Released pickles name this class, its module, and its attributes `_values` and `diagonal`. Do not rename or
# move them.
class KernelMatrix:
    """A kernel function that looks up precomputed values.

    Each sample has one feature, its 1-based row number, as given by `create_index_samples`.

    Parameters
    ----------
    values : shape (n_samples, n_samples)
        The finite kernel values. They are not copied.

    Raises
    ------
    ValueError
        If `values` is found not to be symmetric or positive semi-definite. The checks are partial, so that
        none costs more than reading the matrix.
    """

    def __init__(self, values: Matrix) -> None:
        self._values: Matrix | None = values
        self.diagonal: Floats = values.diagonal().copy()
        if self.diagonal.min() < 0:
            raise ValueError(f"{INDEFINITE_MESSAGE}: k(x, x) is {self.diagonal.min():g}")
        probe = np.random.default_rng(0).normal(size=len(values))
        asymmetry = np.abs(values @ probe - probe @ values).max()
        if asymmetry > _SYMMETRY_TOLERANCE * self.diagonal.max() * np.linalg.norm(probe):
            raise ValueError(
                f"the kernel matrix is not symmetric: K·v and Kᵀ·v differ by {asymmetry:g} for a random v"
            )
        stride = len(values) // _CHECKED_SAMPLE_COUNT + 1
        check_positive_semidefinite(values[::stride, ::stride])

    def create_index_samples(self) -> Matrix:
        """Return the samples, of shape (n_samples, 1). They count from 1, because the store omits zeros."""
        return np.arange(1.0, len(self.diagonal) + 1)[:, None]

    @staticmethod
    def to_row_index(feature: float) -> int:
        """Return the 0-based row index of the sample whose only feature is `feature`."""
        return int(feature) - 1

    def get_row(self, index: int) -> Floats:
        """Return row `index` of the matrix. Raise ValueError after `release_values`."""
        if self._values is None:
            raise ValueError("the kernel matrix is not kept after the fit")
        row: Floats = self._values[index]
        return row

    def release_values(self) -> None:
        """Drop the matrix. A solved engine needs only the diagonal to be read, copied and pickled."""
        self._values = None

    def __call__(self, first: Floats, second: Floats) -> float:
        """Return the kernel value of two index samples."""
        return float(self.get_row(self.to_row_index(first[0]))[self.to_row_index(second[0])])
