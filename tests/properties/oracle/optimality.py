"""Each model's optimality (KKT) conditions, including the intercept.

Let f = Σ β·K + intercept. At the optimum, a sample's multiplier β is a non-increasing function of its own f.
Under the hinge loss, for example, a positive sample has β = C·w where f < 1, and β = 0 where f > 1. A
solution is therefore optimal within `tol` if each β lies between the optimal values at f + tol and at f -
tol, and the multipliers meet the equality constraints. A wrong intercept shifts every f, and so violates the
first condition.
"""

import numpy as np
from scipy.special import expit

# Relative to a multiplier's bound. The logistic loss is truncated at this distance from the bound.
MULTIPLIER_TOLERANCE = 2e-8


def assert_multipliers(beta, compute_optimal_beta, f, bound, tol):
    too_low = beta < compute_optimal_beta(f + tol) - MULTIPLIER_TOLERANCE * bound
    too_high = beta > compute_optimal_beta(f - tol) + MULTIPLIER_TOLERANCE * bound
    violators = np.flatnonzero(too_low | too_high)
    assert len(violators) == 0, (
        f"{len(violators)} of {len(beta)} samples violate the KKT conditions, such as one with "
        f"β = {beta[violators[0]]}, a bound of {bound[violators[0]]} and f = {f[violators[0]]}"
    )


def assert_sum(terms, expected):
    assert abs(terms.sum() - expected) <= 1e-10 * np.abs(terms).sum(), (
        f"the multipliers sum to {terms.sum()}, not {expected}"
    )


def compute_loss_slope(params, margins):
    """Return -L'(y·f), which decreases from 1 to 0 as the margin y·f increases."""
    loss = params.get("loss", "hinge")
    if loss == "hinge":
        return margins < 1
    if loss == "logistic":
        return expit(-margins)
    if loss == "lum":
        excess = np.maximum((1 + params["c"]) * margins - params["c"], 0)
        return (params["a"] / (excess + params["a"])) ** (params["a"] + 1)
    dwd = 1 / np.maximum(margins, 1) ** 2
    return dwd if loss == "dwd" else dwd * (params["theta"] * margins < 1)


def assert_classifier_optimal(params, solution, f, sign, weight, tol):
    """Assert the KKT conditions of one binary problem of `SVC` or `LargeMarginClassifier`."""
    bound = params["C"] * weight
    assert_multipliers(
        solution.beta, lambda f: sign * bound * compute_loss_slope(params, sign * f), f, bound, tol
    )
    assert_sum(solution.beta, 0)
    assert solution.divisor == 1


def assert_nu_classifier_optimal(params, solution, f, sign, weight, tol):
    """Assert the KKT conditions of one binary problem of `NuSVC`.

    The margin ρ is part of the solution. The total weight of the smaller class caps each side's sum.
    """
    rho = solution.half_width
    assert_multipliers(solution.beta, lambda f: sign * weight * (sign * f < rho), f, weight, tol)
    side_sum = min(params["nu"] * weight.sum() / 2, weight[sign > 0].sum(), weight[sign < 0].sum())
    assert_sum(solution.beta[sign > 0], side_sum)
    assert_sum(solution.beta[sign < 0], -side_sum)
    has_no_margin = rho <= 1e-5
    assert solution.divisor == rho or (has_no_margin and solution.divisor == 1)


def assert_regressor_optimal(params, solution, f, y, weight, tol):
    """Assert the KKT conditions of `SVR`, or of `NuSVR`, for which ε is part of the solution."""
    bound = params["C"] * weight
    epsilon = -solution.half_width if "nu" in params else params["epsilon"]

    def compute_optimal_beta(f):
        return bound * (y - f > epsilon) - bound * (f - y > epsilon)

    assert_multipliers(solution.beta, compute_optimal_beta, f, bound, tol)
    assert_sum(solution.beta, 0)
    assert solution.divisor == 1
    if "nu" in params:
        budget = params["nu"] * bound.sum()
        assert epsilon >= -tol
        assert np.abs(solution.beta).sum() <= budget * (1 + 1e-10)
        if epsilon > tol:  # The constraint Σ|β| ≤ budget may be inactive only if ε = 0.
            assert_sum(np.abs(solution.beta), budget)


def assert_one_class_optimal(params, solution, f, weight, tol):
    assert_multipliers(solution.beta, lambda f: weight * (f < 0), f, weight, tol)
    assert_sum(solution.beta, params["nu"] * weight.sum())
    assert solution.divisor == 1


def list_binary_problems(params, labels, held_labels):
    """Return (positive label, negative label) by problem index. The negative is None in one-vs-rest."""
    codes = sorted(labels.index(label) for label in set(held_labels))
    if len(codes) < 2:
        return {}
    if params["multiclass"] == "ovr":
        return {a: (labels[a], None) for a in codes}
    return {a * (a - 1) // 2 + b: (labels[a], labels[b]) for a in codes for b in codes if a > b}


def compute_signs_and_weights(params, svm, positive, negative):
    """Return each held sample's sign (0 outside this binary problem), and its sample times class weight."""
    y = np.array(svm.targets)
    is_negative = y != positive if negative is None else y == negative
    sign = 1.0 * (y == positive) - is_negative
    weight = svm.weights * np.abs(sign)
    if params["class_weight"] == "balanced":
        n_sides = 2 if negative is None else len(set(svm.targets))
        side_weight = np.where(sign > 0, weight[sign > 0].sum(), weight[sign < 0].sum())
        return sign, weight * svm.weights.sum() / n_sides / side_weight
    factors = params["class_weight"] or {}
    return sign, weight * [factors.get(label, 1.0) for label in svm.targets]
