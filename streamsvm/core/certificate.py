"""The optimality certificate of an SVM, recomputed from its samples and multipliers."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from streamsvm.core.dual.losses import HINGE, compute_losses
from streamsvm.core.dual.problem import NO_CLASS, DualProblem
from streamsvm.core.kernel.kernels import LINEAR
from streamsvm.core.kernel.subsets import SampleSubset
from streamsvm.core.kernel.tiles import TileExecutor
from streamsvm.core.native.arrays import PADDING
from streamsvm.core.native.record import Floats
from streamsvm.core.state.subproblems import (
    build_indexed_problem,
    count_required_variables,
    list_slots_by_class,
)
from streamsvm.core.state.svm import SVMState
from streamsvm.core.store.products import SampleOperator


class Certificate(NamedTuple):
    """Evidence that a model is optimal for its samples.

    Attributes
    ----------
    kkt_violation
        The largest violation of the KKT conditions in any binary problem. It is at most `tol` after a solve.
    duality_gap
        The difference between the primal and dual objectives, summed over the binary problems.
    objective
        The dual objective in LIBSVM's form, ½βᵀKβ - tᵀβ, summed over the binary problems. It is minimised,
        and at the optimum it is the negative of the primal objective.

    Examples
    --------
    >>> from streamsvm import SVC
    >>> model = SVC()
    >>> model.learn_many([[0.0], [1.0]], ["off", "on"])
    >>> model.certificate().kkt_violation <= model.tol
    True
    """

    kkt_violation: float
    duality_gap: float
    objective: float


class ProblemEvaluation(NamedTuple):
    """A binary problem rebuilt at its published solution, and Kβ for each of its variables."""

    problem: DualProblem
    kernel_products: Floats

    @property
    def squared_norm(self) -> float:
        """The squared norm of the weight vector, ‖w‖² = βᵀKβ."""
        return float(self.problem.beta[: self.problem.size] @ self.kernel_products)


def iter_problem_evaluations(
    svm_state: SVMState, indices: Iterable[int], tiles: TileExecutor
) -> Iterator[ProblemEvaluation]:
    """Yield an evaluation of each binary problem in `indices`. Each invalidates the previous one."""
    problem = DualProblem(NO_CLASS, NO_CLASS, svm_state.formulation.loss)
    list_slots_by_class(svm_state)
    svm_state.solutions.copy_linear_solutions()
    linear_operator = SampleOperator(svm_state.samples) if svm_state.cache.kernel.kind == LINEAR else None
    for index in indices:
        problem.is_built = False
        if (n_variables := count_required_variables(svm_state, index, problem)) + PADDING > len(problem.slot):
            problem.reserve_variables(n_variables)
        build_indexed_problem(svm_state, index, problem)
        slots, beta = svm_state.solutions.get_support(index)
        if linear_operator is not None:
            weights = linear_operator.compute_weighted_sum(slots.astype(np.int32), beta)[:-1]
            yield ProblemEvaluation(
                problem,
                linear_operator.multiply_vector(problem.slot[: problem.size].astype(np.int32), weights),
            )
            continue
        unique_slots, inverse_indices = np.unique(problem.slot[: problem.size], return_inverse=True)
        points = SampleSubset.from_slots(svm_state.cache, tiles, unique_slots)
        yield ProblemEvaluation(
            problem,
            SampleSubset.from_slots(svm_state.cache, tiles, slots).compute_product(beta, points)[
                inverse_indices
            ],
        )


def _compute_problem_certificate(svm_state: SVMState, evaluation: ProblemEvaluation) -> Certificate:
    """Compute the certificate of one binary problem."""
    problem, products = evaluation
    optimum = problem.optimum
    beta, low, high, target, sign = (
        array[: problem.size]
        for array in (problem.beta, problem.low, problem.high, problem.target, problem.sign)
    )
    decision = products + (optimum.intercept - problem.target_offset)
    residual = decision - sign * optimum.half_width - target
    positive_violations = np.maximum(residual, 0.0) * (beta > low)
    negative_violations = np.maximum(-residual, 0.0) * (beta < high)
    groups = [sign > 0, sign < 0] if problem.n_groups == 2 else [sign != 0]
    sum_error = max(
        abs(beta[group].sum() - rhs) for group, rhs in zip(groups, problem.constraint_rhs, strict=False)
    )
    # Multipliers outside their box constraints were clipped or dropped when the problem was rebuilt.
    box_error = abs(np.abs(optimum.beta[: optimum.n_support]).sum() - np.abs(beta).sum())
    infeasibility = (sum_error + box_error) / max(np.abs(beta).sum(), 1.0)
    violation = max(positive_violations.max(initial=0.0), negative_violations.max(initial=0.0), infeasibility)
    objective = 0.5 * evaluation.squared_norm - target @ beta
    if problem.loss.kind != HINGE:
        loss_at_target = (high - low) @ compute_losses(problem.loss, sign * target)
        objective -= loss_at_target
        duality_gap = (
            (high - low) @ compute_losses(problem.loss, sign * decision) - loss_at_target + beta @ residual
        )
    elif svm_state.formulation.is_hard_margin:
        duality_gap = np.abs(beta) @ np.abs(residual)
    else:
        duality_gap = (beta - low) @ positive_violations + (high - beta) @ negative_violations
    return Certificate(float(violation), max(float(duality_gap), 0.0), float(objective))


def list_nonempty_problems(svm_state: SVMState) -> list[int]:
    """Return the indices of the binary problems that have samples of both classes."""
    solutions = svm_state.solutions
    classes = svm_state.votes.classes[: svm_state.votes.n_classes]
    if not svm_state.formulation.is_classification:
        return [0] * len(classes)
    has_negative_class = (solutions.negative_class == NO_CLASS) | np.isin(solutions.negative_class, classes)
    indices: list[int] = np.flatnonzero(
        np.isin(solutions.positive_class, classes) & has_negative_class & (len(classes) > 1)
    ).tolist()
    return indices


def combine_certificates(certificates: list[Certificate]) -> Certificate:
    """Return the maximum KKT violation, and the summed duality gaps and objectives, of `certificates`."""
    violations, gaps, objectives = zip(Certificate(0.0, 0.0, 0.0), *certificates, strict=True)
    return Certificate(max(violations), sum(gaps), sum(objectives))


def compute_certificate(svm_state: SVMState, tiles: TileExecutor) -> Certificate:
    """Compute the combined certificate of all non-empty binary problems."""
    evaluations = iter_problem_evaluations(svm_state, list_nonempty_problems(svm_state), tiles)
    return combine_certificates(
        [_compute_problem_certificate(svm_state, evaluation) for evaluation in evaluations]
    )
