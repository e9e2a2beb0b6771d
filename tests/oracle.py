"""Each model's dual problem in plain NumPy, sharing no code with the package."""

import itertools
from typing import NamedTuple

import cvxpy as cp
import numpy as np
from scipy.spatial.distance import cdist

from streamsvm import SVC, SVR, NuSVC, NuSVR, OneClassSVM


def convert_to_dicts(X):
    return [dict(enumerate(row)) for row in np.asarray(X).tolist()]


def compute_gram_matrix(model, A, B):
    gamma = model.gamma_
    if model.kernel == "linear":
        return A @ B.T
    if model.kernel == "poly":
        return (gamma * A @ B.T + model.coef0) ** model.degree
    return np.exp(-gamma * cdist(A, B, "sqeuclidean" if model.kernel == "rbf" else "cityblock"))


class ReferenceDual(NamedTuple):
    """The problem of minimising ½βᵀKβ - targetᵀβ subject to lower ≤ β ≤ upper and a fixed sum per group.

    `beta` is the solution that the model reports.
    """

    K: np.ndarray
    target: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    groups: list
    sums: list
    beta: np.ndarray

    def compute_objective(self, beta=None):
        beta = self.beta if beta is None else beta
        return 0.5 * beta @ self.K @ beta - self.target @ beta

    def assert_optimal(self, tol):
        beta, beta_l1_norm = self.beta, np.abs(self.beta).sum()
        slack = 1e-9 * np.minimum(self.upper - self.lower, beta_l1_norm + 1e-300)
        assert (beta >= self.lower - slack).all() and (beta <= self.upper + slack).all()
        gradient = self.K @ beta - self.target
        rounding_bound = 2.2e-16 * (np.abs(self.K) @ np.abs(beta)).max(initial=0)
        for group, expected_sum in zip(self.groups, self.sums, strict=True):
            assert abs(beta[group].sum() - expected_sum) <= 1e-10 * beta_l1_norm + 1e-300
            min_increase_gradient = gradient[group & (beta < self.upper - slack)].min(initial=np.inf)
            max_decrease_gradient = gradient[group & (beta > self.lower + slack)].max(initial=-np.inf)
            # The optimal intercept is the midpoint of the two, so the violation is half their difference.
            assert (max_decrease_gradient - min_increase_gradient) / 2 <= max(tol, 20 * rounding_bound)

    def solve_with_cvxpy(self):
        eigenvalues, eigenvectors = np.linalg.eigh(self.K)
        root = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
        scale = max(np.abs(self.beta).max(), 1e-12)
        beta = cp.Variable(len(self.beta))
        has_upper, has_lower = np.isfinite(self.upper), np.isfinite(self.lower)
        constraints = [
            beta[has_lower] >= self.lower[has_lower] / scale,
            beta[has_upper] <= self.upper[has_upper] / scale,
        ]
        constraints += [
            cp.sum(beta[group]) == total / scale for group, total in zip(self.groups, self.sums, strict=True)
        ]
        objective = 0.5 * scale * cp.sum_squares(root.T @ beta) - self.target @ beta
        return scale * cp.Problem(cp.Minimize(objective), constraints).solve(solver=cp.CLARABEL)


def _build_binary_dual(model, K, sign, w, beta):
    if isinstance(model, NuSVC):
        side_sum = min(model.nu * w.sum() / 2, w[sign > 0].sum(), w[sign < 0].sum())
        return ReferenceDual(
            K,
            0 * sign,
            w * np.minimum(sign, 0),
            w * np.maximum(sign, 0),
            [sign > 0, sign < 0],
            [side_sum, -side_sum],
            beta,
        )
    bound = model.C * w
    return ReferenceDual(
        K, sign, np.where(sign < 0, -bound, 0), np.where(sign > 0, bound, 0), [sign != 0], [0], beta
    )


def _iter_classification_duals(model, K, y, w, multipliers):
    classes = sorted(set(y.tolist()))
    if len(classes) < 2:
        return
    if isinstance(model.class_weight, dict):
        w = w * [model.class_weight.get(label, 1.0) for label in y.tolist()]
    if model.multiclass == "ovr":
        problems = [(label, label, y == y) for label in (classes if len(classes) > 2 else classes[1:])]
    else:
        problems = [((a, b), b, (y == a) | (y == b)) for a, b in itertools.combinations(classes, 2)]
    for key, positive, in_problem in problems:
        beta = np.array([m.get(key, 0.0) if isinstance(m, dict) else m for m in multipliers])
        sign, weight = np.where(y[in_problem] == positive, 1.0, -1.0), w[in_problem]
        if model.class_weight == "balanced":
            n_sides = 2 if model.multiclass == "ovr" else len(classes)
            weight = (
                weight
                * w.sum()
                / n_sides
                / np.where(sign > 0, weight[sign > 0].sum(), weight[sign < 0].sum())
            )
        assert not beta[~in_problem].any()
        yield _build_binary_dual(model, K[np.ix_(in_problem, in_problem)], sign, weight, beta[in_problem])


def _build_regression_dual(model, K, y, w, net_beta):
    """Return the dual of a regressor, with two variables per sample.

    They are recovered from their sum `net_beta`, since making both nonzero would cost ε and gain nothing.
    """
    bound, zero, sign = model.C * w, 0 * w, np.repeat([1.0, -1.0], len(y))
    boxes = np.concatenate((zero, -bound)), np.concatenate((bound, zero))
    beta, tiled_kernel = (
        np.concatenate((np.maximum(net_beta, 0), np.minimum(net_beta, 0))),
        np.tile(K, (2, 2)),
    )
    if isinstance(model, SVR):
        return ReferenceDual(
            tiled_kernel, np.tile(y, 2) - sign * model.epsilon, *boxes, [sign != 0], [0], beta
        )
    # If ε = 0, ν-SVR spends the rest of its budget on pairs of variables that cancel.
    side_sum, headroom = model.C * model.nu * w.sum() / 2, bound - np.abs(net_beta)
    unused_budget = max(side_sum - np.maximum(net_beta, 0).sum(), 0.0)
    if unused_budget > 1e-9 * side_sum:
        beta = beta + sign * np.tile(headroom * unused_budget / headroom.sum(), 2)
    return ReferenceDual(
        tiled_kernel, np.tile(y, 2), *boxes, [sign > 0, sign < 0], [side_sum, -side_sum], beta
    )


def build_duals(model, ids, X, y, w):
    """Return the model's binary problems on the given samples, each with the multipliers that it reports."""
    if len(ids) == 0:
        return []
    support = model.support()
    multipliers_by_id = dict(zip(support.ids, support.multipliers, strict=True))
    assert multipliers_by_id.keys() <= set(ids)
    multipliers, K = [multipliers_by_id.get(id, 0.0) for id in ids], compute_gram_matrix(model, X, X)
    if isinstance(model, SVC | NuSVC):
        return list(_iter_classification_duals(model, K, y, w, multipliers))
    if isinstance(model, SVR | NuSVR):
        return [_build_regression_dual(model, K, y, w, np.array(multipliers))]
    assert isinstance(model, OneClassSVM)
    return [ReferenceDual(K, 0 * w, 0 * w, w, [w > 0], [model.nu * w.sum()], np.array(multipliers))]


def build_held_duals(model, X, y=None, w=None):
    """Return `build_duals` for the held samples of a model whose ids are row indices of `X`."""
    X, ids = np.asarray(X, dtype=float), model.held_ids()
    y, w = (np.ones(len(X)) if values is None else np.asarray(values) for values in (y, w))
    return build_duals(model, ids, X[ids], y[ids], w[ids])


def assert_optimal(model, X, y=None, w=None):
    for dual in build_held_duals(model, X, y, w):
        dual.assert_optimal(model.tol)


def learn_rows(model, X, y=None, w=None):
    """Learn each row of `X` with `learn_one`, and return the model."""
    for row, x in enumerate(convert_to_dicts(X)):
        target = () if y is None else (np.asarray(y[row]).item(),)
        model.learn_one(x, *target, w=1.0 if w is None else float(w[row]))
    return model


def make_blobs(seed, count, n_classes=2, n_features=3, spread=1.0):
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(count) % n_classes)
    return rng.normal(size=(n_classes, n_features))[y] + spread * rng.normal(size=(count, n_features)), y


def make_sine_regression(seed, count, n_features=3):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(count, n_features))
    return X, np.sin(2 * X[:, 0]) + X[:, -1] + 0.2 * rng.normal(size=count)
