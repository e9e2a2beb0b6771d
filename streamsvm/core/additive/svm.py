"""A least-squares SVM (Suykens and Vandewalle, 1999) with an additive kernel, solved in the primal.

Each class's score is a sum of piecewise-linear functions of single columns, and estimates its probability.
The optimum is a ridge regression, so adding or removing a sample is an exact rank-one update.
"""

from typing import NamedTuple

import numpy as np

from streamsvm.core.certificate import Certificate
from streamsvm.core.native.arrays import allocate_zeros, dot, fill_zeros, pad_length, resize_array
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.record import Floats, Ints, Matrix
from streamsvm.core.native.simd import LANES, load, store
from streamsvm.core.partition.rows import LeafKernel, RowTable
from streamsvm.core.store.metric import LearnedMetric

# The features' scales set their prior variances, relative to that of a binary column.
_SEGMENT_SCALE = 0.5
_TREND_SCALE = 2.0
_INTERCEPT_SCALE = 30.0
_RIDGE_GRID = 2.0 ** np.arange(-2, 14, 0.5)


class AdditiveBasis(NamedTuple):
    """The features: ramps over a range of one column's knots. The first is constant.

    Attributes
    ----------
    embedding
        It maps a row to each column's position among its distinct knots.
    dimensions : shape (n_features,)
    ramps : shape (3, n_features)
        A feature's start, width and scale. It is `scale * clip((position[dimension] - start) / width, 0, 1)`.
    """

    embedding: LeafKernel
    dimensions: Ints
    ramps: Matrix

    @classmethod
    def from_metric(
        cls, metric: LearnedMetric, fill: Floats, max_features: int, max_segments: int
    ) -> AdditiveBasis:
        """Build the features of the warped columns of `metric`, whose missing values become `fill`.

        Each column has one ramp over its whole range. It has up to `max_segments` more over parts of that
        range, as far as the total stays within `max_features`.
        """
        columns = metric.warped_columns
        positions = np.zeros(metric.knots.shape)
        positions[:, 1:] = (np.diff(metric.knots) > 0).cumsum(axis=1)
        lengths = positions[:, -1].astype(np.int64)
        n_divisible = max(int((lengths > 1).sum()), 1)
        max_segments = min(max_segments, (max_features - len(columns)) // n_divisible)
        ramps = [(0, -1e6, 1.0, _INTERCEPT_SCALE)]  # Every position is beyond its end.
        for dimension, length in enumerate(lengths.tolist()):
            ramps.append((dimension, 0.0, max(length, 1), _TREND_SCALE if length > 1 else 1.0))
            if (n_segments := min(length, max_segments)) > 1:
                edges = np.linspace(0, length, n_segments + 1).round()
                ramps += [
                    (dimension, start, width, _SEGMENT_SCALE)
                    for start, width in zip(edges, np.diff(edges), strict=False)
                ]
        scaling = np.array([fill[columns], np.zeros(len(columns)), np.ones(len(columns))])
        embedding = LeafKernel(
            columns, scaling, metric.knots.copy(), positions, np.zeros((len(columns), 0)), 1.0, 0.0, 1.0
        )
        table = np.array(ramps).T.copy()
        return cls(embedding, table[0].astype(np.int64), table[1:])

    def locate_rows(self, table: RowTable, row_indices: Ints) -> Matrix:
        """Return the positions of the rows `row_indices` of `table`."""
        return self.embedding.embed_rows(table, row_indices)

    def compute_features(self, positions: Matrix) -> Matrix:
        """Return the features of `positions`, of shape (n_rows, n_features)."""
        features = np.empty((len(positions), len(self.dimensions)))
        _compute_features(positions, self.dimensions, self.ramps, features)
        return features


@inner
def compute_row_features(position: Floats, dimensions: Ints, ramps: Matrix, out: Floats) -> None:
    """Write the features of one `position` to `out`."""
    for feature in range(len(dimensions)):
        fraction = (position[dimensions[feature]] - ramps[0, feature]) / ramps[1, feature]
        out[feature] = ramps[2, feature] * min(max(fraction, 0.0), 1.0)


@compiled
def _compute_features(positions: Matrix, dimensions: Ints, ramps: Matrix, out: Matrix) -> None:
    """Write the result of `compute_features` to `out`."""
    for row in range(len(out)):
        compute_row_features(positions[row], dimensions, ramps, out[row])


def _compute_moments(features: Matrix, codes: Ints, weights: Floats, n_classes: int) -> tuple[Matrix, Matrix]:
    """Return ΦᵀWΦ, and YᵀWΦ for the one-hot classes Y."""
    roots = np.sqrt(weights)
    weighted_features = features * roots[:, None]
    weighted_targets = (codes == np.arange(n_classes)[:, None]) * roots
    return weighted_features.T @ weighted_features, weighted_targets @ weighted_features


def select_ridge(features: Matrix, codes: Ints, weights: Floats) -> float:
    """Return the ridge of the largest marginal likelihood, for samples whose `weights` have a mean of 1."""
    gram, products = _compute_moments(features, codes, weights, int(codes.max()) + 1)
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    spectra = eigenvalues.clip(min=0.0) + _RIDGE_GRID[:, None]
    explained = (np.square(products @ eigenvectors).sum(axis=0) / spectra).sum(axis=1)
    residuals = np.maximum(weights.sum() - explained, 1e-9)
    losses = len(codes) * np.log(residuals) + np.log(spectra / _RIDGE_GRID[:, None]).sum(axis=1)
    return float(_RIDGE_GRID[losses.argmin()])


class LeastSquaresSVM:
    """The minimizer of Σ wᵢ‖Cφᵢ - yᵢ‖² + ridge·‖C‖², for features φ and one-hot classes y.

    Parameters
    ----------
    features : shape (n_samples, n_features)
    codes, weights : shape (n_samples,)
        The class codes, and w.
    n_classes
        The number of class codes.
    ridge
        The inverse of the SVM's C.

    Attributes
    ----------
    inverse, padded_coefficients
        (ΦᵀWΦ + ridge·I)⁻¹ and C, with rows that are padded for `update_sample`.
    """

    def __init__(self, features: Matrix, codes: Ints, weights: Floats, n_classes: int, ridge: float) -> None:
        self.ridge = ridge
        gram, products = _compute_moments(features, codes, weights, n_classes)
        gram[np.diag_indices_from(gram)] += ridge
        size = len(gram)
        self.inverse = allocate_zeros(size, pad_length(size))
        self.inverse[:, :size] = np.linalg.inv(gram)
        self.padded_coefficients: Matrix = products @ self.inverse

    @property
    def coefficients(self) -> Matrix:
        """The solution C, of shape (n_classes, n_features)."""
        return self.padded_coefficients[:, : len(self.inverse)]

    def reserve_classes(self, n_classes: int) -> None:
        """Add classes without samples, up to a total of `n_classes`."""
        self.padded_coefficients = resize_array(self.padded_coefficients, n_classes, self.inverse.shape[1])

    def compute_held_out_scores(self, features: Matrix, codes: Ints, weights: Floats) -> Matrix:
        """Return each sample's leave-one-out scores. Its weight is 0 if this SVM does not hold it."""
        leverages = (weights * ((features @ self.inverse[:, : len(self.inverse)]) * features).sum(axis=1))[
            :, None
        ]
        targets = codes[:, None] == np.arange(len(self.coefficients))
        return np.asarray((features @ self.coefficients.T - leverages * targets) / (1 - leverages))

    def compute_certificate(self, features: Matrix, codes: Ints, weights: Floats) -> Certificate:
        """Recompute the certificate from all samples. The violation is the largest error of a score."""
        gram, products = _compute_moments(features, codes, weights, len(self.coefficients))
        gram[np.diag_indices_from(gram)] += self.ridge
        gradient = self.coefficients @ gram - products
        errors = np.linalg.solve(gram, gradient.T)
        primal = weights.sum() + np.vdot(self.coefficients, gradient - products)
        return Certificate(
            float(np.abs(features @ errors).max(initial=0.0)),
            float(np.square(gradient).sum() / (2 * self.ridge**2)),
            float(-primal / (2 * self.ridge)),
        )


@inner
def update_sample(
    inverse: Matrix, coefficients: Matrix, point: Floats, code: int, weight: float, direction: Floats
) -> None:
    """Add a sample by the Sherman–Morrison formula, or remove one that was added with the opposite `weight`.

    `point` holds its features. It and the scratch space `direction` are padded with zeros.
    """
    size = len(inverse)
    fill_zeros(direction, size)
    for feature in range(size):
        row, value = inverse[feature], point[feature]
        for start in range(0, size if value != 0.0 else 0, LANES):
            store(direction, start, load(direction, start) + load(row, start) * value)
    gain = weight / (1.0 + weight * dot(point, direction, size))
    for index in range(size + len(coefficients)):
        if index < size:
            row, factor = inverse[index], -gain * direction[index]
        else:
            row = coefficients[index - size]
            factor = gain * ((index - size == code) - dot(row, point, size))
        for start in range(0, size, LANES):
            store(row, start, load(row, start) + load(direction, start) * factor)
