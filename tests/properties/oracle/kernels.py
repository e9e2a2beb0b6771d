"""Kernel values of feature dicts, under the scaling and gamma of a stored SVM."""

import numpy as np
from scipy.spatial.distance import cdist


def get_column_name(feature, value):
    """Return the name of the column that holds `value`. Each category has its own column."""
    return (feature, value) if isinstance(value, str) else feature


def build_raw_matrix(svm, rows):
    """Return a matrix with one row per dict: 1 for a category, 0 for an absent feature, NaN if missing."""
    column_indices = {name: column for column, name in enumerate(svm.column_names)}
    matrix = np.zeros((len(rows), len(column_indices)))
    for row, x in enumerate(rows):
        for feature, value in x.items():
            if value != 0:
                number = 1.0 if isinstance(value, str) else value
                matrix[row, column_indices[get_column_name(feature, value)]] = (
                    np.nan if value is None else number
                )
            indicator_name = (feature, ("missing", 0))
            if (value is None or value != value) and indicator_name in column_indices:
                matrix[row, column_indices[indicator_name]] = 1.0
    return matrix


def scale_features(svm, raw):
    filled = np.where(np.isnan(raw), svm.fill, raw)
    points = (filled - svm.shift) * svm.scale
    metric = svm.metric
    if not metric:
        return points
    curves = zip(points[:, metric["columns"]].T, metric["knots"], metric["levels"], strict=True)
    warped = np.reshape([_warp_values(*curve) for curve in curves], (-1, len(points))).T
    return np.hstack((warped @ metric["mixing"], np.delete(points, metric["columns"], axis=1)))


def _warp_values(values, knots, knot_values):
    """Apply one column's monotone transform, using the formula in docs/checkpoints.md."""
    excess = (values - values.clip(knots[0], knots[-1])) / (knots[-1] - knots[0])
    return (
        np.interp(values, knots, knot_values)
        + (knot_values[-1] - knot_values[0]) * np.arcsinh(2 * excess) / 2
    )


def compute_kernel_matrix(params, gamma, A, B):
    if params["kernel"] == "linear":
        return A @ B.T
    if params["kernel"] == "poly":
        return (gamma * (A @ B.T) + params["coef0"]) ** params["degree"]
    if params["kernel"] == "laplacian":
        return np.exp(-gamma * cdist(A, B, "cityblock"))
    return np.exp(-gamma * _compute_squared_distances(A, B))


def _compute_squared_distances(A, B):
    centre = A.mean(axis=0)  # Centring avoids cancellation in the sum below for points far from the origin.
    A = A - centre
    B = B - centre
    distances = (-2 * A) @ B.T
    distances += (A**2).sum(axis=1)[:, None]
    distances += (B**2).sum(axis=1)
    return distances


def compute_kernel_sums(params, svm, points):
    """Return Σ β·K(held sample, point), with shape (n_points, n_problems)."""
    betas = np.column_stack([solution.beta for solution in svm.solutions])
    is_support = betas.any(axis=1)
    support = scale_features(svm, svm.raw_features[is_support])
    if params["kernel"] == "linear":  # This order of the products avoids the n × n kernel matrix.
        return points @ (support.T @ betas[is_support])
    blocks = np.array_split(points, len(points) // 256 + 1)  # A block's kernel values fit in the CPU's cache.
    return np.vstack(
        [compute_kernel_matrix(params, svm.gamma, A, support) @ betas[is_support] for A in blocks]
    )


def compute_rounding_bound(params, svm):
    """Return the bound on a decision value's rounding error, from "Limits" in docs/samples.md."""
    blocks = np.array_split(scale_features(svm, svm.raw_features), len(svm.raw_features) // 32 + 1)
    norms = np.sqrt(
        np.concatenate([compute_kernel_matrix(params, svm.gamma, A, A).diagonal() for A in blocks])
    )
    largest_sum = max(np.abs(solution.beta) @ norms for solution in svm.solutions)
    return 4 * 2.2e-16 * norms.max() * largest_sum
