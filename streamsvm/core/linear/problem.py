"""One binary problem of the linear solver, and the choice between an incremental and a batch solve."""

import dataclasses
from collections.abc import Callable

import numpy as np

from streamsvm.core.dual.formulation import Formulation, compute_side_factors, compute_signed_weight
from streamsvm.core.dual.losses import HINGE
from streamsvm.core.dual.problem import NO_CLASS
from streamsvm.core.dual.rules import AT_BOUND_FRACTION
from streamsvm.core.kernel.tiles import call_with_one_blas_thread
from streamsvm.core.linear.batch import BatchSolveResult, PrecisionBounds, solve_batch
from streamsvm.core.linear.duplicates import concentrate_multipliers
from streamsvm.core.linear.path import CostChange, LinearPath, estimate_path_mebibytes
from streamsvm.core.linear.variables import LinearVariables
from streamsvm.core.native.arrays import subsample_evenly
from streamsvm.core.native.jit import compiled
from streamsvm.core.native.record import Floats, Int32Array
from streamsvm.core.settings import Settings
from streamsvm.core.solvers.cost_model import LINEAR_ROWS_PER_CHANGE, MAX_INCREMENTAL_CHANGES
from streamsvm.core.state.linear_dual import LinearDual, apply_side_factors, remove_side_factors
from streamsvm.core.state.solutions import INTERCEPT
from streamsvm.core.state.subproblems import list_slots_by_class
from streamsvm.core.state.svm import SVMState
from streamsvm.core.store.products import SampleOperator
from streamsvm.core.store.samples import SampleStore, is_held


class LinearProblem:
    """The solver state of one binary problem. It solves a few changes by the path, and many as a batch.

    Parameters
    ----------
    svm_state
        The SVM that the problem belongs to.
    index
        The problem's index in `svm_state.solutions`.
    dual
        The problem's multipliers.

    Attributes
    ----------
    n_steps : int
        The number of solver steps in the last solve.
    """

    def __init__(self, svm_state: SVMState, index: int, dual: LinearDual) -> None:
        self.dual = dual
        self.path: LinearPath | None = None
        self.n_steps = 0
        self._svm_state = svm_state
        self._problem_index = index
        self._class_codes = (
            svm_state.solutions.positive_class.item(index),
            svm_state.solutions.negative_class.item(index),
        )
        self._last_batch_result = BatchSolveResult(PrecisionBounds(0.0, 1.0, 0.0))
        self._n_path_changes = 0  # Since the last batch solve.

    def invalidate_column_caches(self) -> None:
        """Discard the state that depends on the number of columns, after that has changed."""
        self.path = None
        self._last_batch_result.inverse_hessian = None

    def would_be_ill_conditioned(self, sample_norm: float) -> bool:
        """Return whether a sample with ‖z‖ = `sample_norm` would make the problem ill-conditioned.

        This check avoids a solve that would take seconds to fail.
        """
        precision = self._last_batch_result.precision
        if (
            sample_norm <= precision.max_sample_norm
            or self._svm_state.solutions.is_stale[self._problem_index]
        ):
            return False
        return dataclasses.replace(precision, max_sample_norm=sample_norm).is_ill_conditioned

    def solve(self, settings: Settings, progress_callback: Callable[[float], object]) -> Floats | None:
        """Solve the problem for the pending changes of the SVM.

        The multipliers in `dual` change in place, and its committed solution stays readable.

        Parameters
        ----------
        settings
            Provides `tol`, `balanced` and `cache_size`.
        progress_callback
            Called regularly during a batch solve, with a measure of the remaining error.

        Returns
        -------
        ndarray of shape (n_columns + 1,) or None
            w and then the bias, or None if rounding errors prevent reaching the optimum.
        """
        svm_state = self._svm_state
        dual = self.dual
        dual.begin_solve(svm_state.solutions.n_solves)
        side_factors = (
            compute_side_factors(*self._class_codes, svm_state.formulation)
            if settings.balanced
            else (1.0, 1.0)
        )
        max_changes = max(MAX_INCREMENTAL_CHANGES, dual.size // LINEAR_ROWS_PER_CHANGE)
        has_few_changes = dual.is_built and svm_state.changes.size <= max_changes
        if (
            has_few_changes
            and not svm_state.solutions.is_stale[self._problem_index]
            and self._n_path_changes < dual.size
        ):
            changes = self._collect_changes()
            point = None if changes is None else self._solve_incrementally(changes, side_factors, settings)
            if point is not None:
                return point
        self.path = None
        return call_with_one_blas_thread(
            lambda: self._solve_batch(np.array(side_factors), settings, progress_callback)
        )

    def _compute_costs(self, slots: Int32Array) -> Floats:
        """Return the cost of each of `slots`, before balanced class weights."""
        costs = np.empty(len(slots))
        _fill_costs(self._svm_state.formulation, self._svm_state.samples, *self._class_codes, slots, costs)
        return costs

    def _collect_changes(self) -> list[CostChange] | None:
        """Return the pending changes that affect this problem, or None if `dual` has no capacity for them."""
        dual = self.dual
        slots = self._svm_state.changes.slots[: self._svm_state.changes.size]
        changes = []
        for slot, cost in zip(slots.tolist(), self._compute_costs(slots).tolist(), strict=True):
            entry = dual.find_entry(slot)
            if entry is None and cost != 0.0 and (entry := dual.add_entry(slot)) is None:
                return None
            if entry is not None and (cost != 0.0 or dual.cost[entry] != 0.0):
                changes.append((entry, cost))
        self._n_path_changes += len(changes)
        return changes

    def _get_published_weights_and_bias(self) -> Floats:
        """Return w and then the bias, as of the last solve."""
        svm_state = self._svm_state
        return np.append(
            svm_state.weights[self._problem_index], svm_state.solutions.biases[self._problem_index, INTERCEPT]
        )

    def _solve_incrementally(
        self, changes: list[CostChange], side_factors: tuple[float, float], settings: Settings
    ) -> Floats | None:
        """Apply `changes`, and return w and then the bias. Return None if a batch solve is needed."""
        self.n_steps = 0
        if (
            self.path is None
            and not settings.balanced
            and self._last_batch_result.n_margin_vectors
            and self._apply_non_support_changes(changes)
        ):
            return self._get_published_weights_and_bias()
        self.path = self.path or self._create_path(
            self._svm_state.solutions.biases[self._problem_index, INTERCEPT], settings
        )
        if self.path is None or not self.path.apply_changes(changes, side_factors):
            return None
        self.n_steps = self.path.n_steps
        return self.path.weights_and_bias

    def _create_path(self, bias: float, settings: Settings) -> LinearPath | None:
        """Return a new path, or None for a smooth loss or if it exceeds this problem's memory budget."""
        svm_state = self._svm_state
        cache_size = settings.cache_size / svm_state.solutions.n_problems
        if (
            svm_state.formulation.loss.kind != HINGE
            or estimate_path_mebibytes(
                self.dual, self._last_batch_result.n_margin_vectors, svm_state.formulation
            )
            > cache_size
        ):
            return None
        return LinearPath(
            self.dual, svm_state.samples, svm_state.formulation, self._last_batch_result, bias, cache_size
        )

    def _apply_non_support_changes(self, changes: list[CostChange]) -> bool:
        """Apply `changes` and return True if every added or removed sample has an optimal multiplier of 0.

        The solution is then unchanged. Otherwise change nothing, and return False.
        """
        dual = self.dual
        entries = [entry for entry, _ in changes]
        if dual.beta[entries].any():
            return False
        added = [(entry, cost) for entry, cost in changes if cost != 0.0]
        slots = dual.slots[[entry for entry, _ in added]]
        costs = np.array([cost for _, cost in added])
        variables = LinearVariables(
            self._svm_state.formulation, SampleOperator(self._svm_state.samples), slots, costs, 0 * costs
        )
        variables.set_primal_point(self._get_published_weights_and_bias())
        if not (variables.compute_stats().slack >= 0).all():
            return False
        dual.cost[entries] = [cost for _, cost in changes]
        return True

    def _list_candidate_slots(self) -> Int32Array:
        """Return the sorted slots of the held samples that may belong to this problem."""
        svm_state = self._svm_state
        if self._class_codes[1] == NO_CLASS or svm_state.solutions.n_problems == 1:
            return svm_state.samples.list_slots().astype(np.int32)
        update = svm_state.update
        if not update.has_class_lists:
            list_slots_by_class(svm_state)
        class_slots = [
            update.slots_by_class[slice(*update.class_indptr[code : code + 2])] for code in self._class_codes
        ]
        return np.sort(np.concatenate(class_slots), kind="stable").astype(np.int32)

    def _solve_batch(
        self, side_factors: Floats, settings: Settings, progress_callback: Callable[[float], object]
    ) -> Floats | None:
        """Solve for all samples, with a warm start if few have changed. Return the same as `solve`."""
        svm_state = self._svm_state
        samples = svm_state.samples
        slots = self._list_candidate_slots()
        cost = self._compute_costs(slots)
        if not cost.all():
            slots = slots[cost != 0]
            cost = cost[cost != 0]
        variables = LinearVariables(
            svm_state.formulation,
            SampleOperator(samples),
            slots,
            apply_side_factors(cost, side_factors),
            np.zeros(len(slots)),
        )
        support, beta = self.dual.save_committed()
        if len(support):
            variables.beta = _clip_to_boxes(
                variables, np.asarray(np.bincount(support, beta, samples.extent), float)[slots]
            )
        is_warm = (
            len(support)
            and not svm_state.solutions.is_stale[self._problem_index]
            and 4 * svm_state.changes.size < len(slots)
        )
        if is_warm:
            variables.primal_point = self._get_published_weights_and_bias()
        if svm_state.formulation.is_regression and len(slots):
            variables.target_offset = np.median(samples.target[subsample_evenly(slots)])
            variables.primal_point[-1] -= variables.target_offset * bool(is_warm)
        inverse_hessian = self._last_batch_result.inverse_hessian if is_warm else None
        result = solve_batch(
            variables,
            settings.tol,
            svm_state.changes.size if is_warm else None,
            inverse_hessian,
            progress_callback,
        )
        if result.is_optimal and svm_state.formulation.loss.kind == HINGE:
            concentrate_multipliers(variables)
        self._last_batch_result = result
        self._n_path_changes = 0
        self.n_steps = result.n_steps
        self.dual.replace_entries(
            slots, cost, remove_side_factors(variables.beta, cost, side_factors), side_factors
        )
        variables.primal_point[-1] += variables.target_offset
        if result.is_optimal:
            return variables.primal_point
        # On badly scaled columns, the path can converge where rounding errors stall Newton's method.
        self.path = (
            None
            if result.precision.is_ill_conditioned
            else self._create_path(variables.primal_point[-1], settings)
        )
        return self.path.weights_and_bias if self.path is not None and self.path.refine_solution() else None


def _clip_to_boxes(variables: LinearVariables, beta: Floats) -> Floats:
    """Return `beta` clipped to the boxes of `variables`, with values very near a bound set to it."""
    cost = variables.cost
    fraction = np.clip(beta / cost, -1.0 if variables.formulation.is_regression else 0.0, 1.0)
    return np.where(np.abs(fraction) > AT_BOUND_FRACTION, np.sign(fraction), fraction) * cost + 0.0


@compiled
def _fill_costs(
    formulation: Formulation,
    samples: SampleStore,
    positive: int,
    negative: int,
    slots: Int32Array,
    out: Floats,
) -> None:
    """Write each slot's signed cost to `out`, or 0 if the slot holds no sample of this problem."""
    for index, slot in enumerate(slots):
        has_weight = is_held(samples, slot) and samples.weight[slot] != 0.0
        weight = compute_signed_weight(formulation, samples, positive, negative, slot) if has_weight else 0.0
        out[index] = formulation.C * weight
