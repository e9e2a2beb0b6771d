"""Incremental updates of a linear problem, by the Cauwenberghs–Poggio path over the first screening tier."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from streamsvm.core.dual.formulation import Formulation
from streamsvm.core.kernel.tiles import call_with_tiles
from streamsvm.core.linear.active_subproblem import (
    ActiveSubproblem,
    add_active_entries,
    apply_solution,
    can_satisfy_constraint,
    replace_entry,
    rescale_class_weights,
    set_active_entries,
)
from streamsvm.core.linear.batch import BatchSolveResult
from streamsvm.core.linear.screening import ALL_TIERS, MAX_ADDED_FRACTION, SafeScreening
from streamsvm.core.linear.variables import LinearVariables
from streamsvm.core.native.arrays import EMPTY_INTS, PADDING, allocate_zeros, pad_length
from streamsvm.core.native.record import Floats, Ints
from streamsvm.core.native.status import DONE, INVALID_VALUE
from streamsvm.core.settings import C_SVC, Settings
from streamsvm.core.solvers.dispatch import solve_problem
from streamsvm.core.solvers.progress import start_solve
from streamsvm.core.state.capacity import create_svm_state, grow_variables, reserve_slots
from streamsvm.core.state.linear_dual import LinearDual, apply_side_factors
from streamsvm.core.state.subproblems import handle_solver_request
from streamsvm.core.state.transaction import Transaction
from streamsvm.core.store.products import SampleOperator
from streamsvm.core.store.rows import SparseRows
from streamsvm.core.store.samples import SampleStore

CostChange = tuple[int, float]  # An entry, and its new cost.

_CHANGE_BATCH_SIZE = 8  # Changes per solve.
_MIN_EXTRA_SLOTS = 192  # Capacity for the samples that are added to the first tier before it is rebuilt.
_MAX_ROUNDS = 6  # Of solving and screening, per batch of changes.

# Fractions of the KKT tolerance.
_SCREENING_TOL_FRACTION = 0.8  # The violation allowed outside the first tier.
# The active subproblem's tolerance. If thousands of samples tie on the margin, an error in w as large as the
# KKT tolerance would exceed their screening radii.
_ACTIVE_TOL_FRACTION = 1e-3
_MAX_ERROR_TOL_FRACTION = 0.1  # The effect of accumulated rounding errors at which the sums are recomputed.

# Once Σ|β| falls to this fraction of its maximum, earlier rounding errors in Σ β may be significant.
_MIN_L1_NORM_RATIO = 0.01


def _compute_active_sizes(dual: LinearDual, n_free: int) -> tuple[int, int]:
    """Return the size of the first tier and the capacity of its store.

    If the tier would hold more than half of the samples, it holds all of them.
    """
    size = 256 + min(12 * n_free, 2 * n_free + 2000)
    if size < dual.size < 2 * size:
        size = dual.size + dual.size // 8
    return size, size + max(_MIN_EXTRA_SLOTS, size // 4)


def estimate_path_mebibytes(dual: LinearDual, n_free: int, formulation: Formulation) -> float:
    """Return the `cache_size`, in MiB, that the path needs with `n_free` margin vectors."""
    n_variables = _compute_active_sizes(dual, n_free)[1] * (2 if formulation.is_regression else 1)
    return 1.5 * (n_free + 48) * (n_variables + n_free) * 8 / 2**20


class LinearPath:
    """The incremental solver of one linear problem with a hinge or ε-insensitive loss.

    It solves the first screening tier as a kernel problem, and then checks by safe screening that the other
    samples are still optimal. After any method returns False, discard the object. The multipliers in `dual`
    are then only a warm start for a batch solve.

    Parameters
    ----------
    dual
        The problem's multipliers, which must be optimal or nearly so. They are updated in place.
    samples
        The model's sample store.
    formulation
        The model's formulation.
    batch_result
        The result of the last batch solve. Its `precision` is updated in place.
    bias
        The current bias.
    cache_size
        The memory budget, in MiB.

    Attributes
    ----------
    n_steps : int
        The number of solver steps since the last call to `apply_changes` began.

    References
    ----------
    G. Cauwenberghs and T. Poggio, "Incremental and decremental support vector machine learning", NIPS 13,
    2001.
    """

    def __init__(
        self,
        dual: LinearDual,
        samples: SampleStore,
        formulation: Formulation,
        batch_result: BatchSolveResult,
        bias: float,
        cache_size: float,
    ) -> None:
        self.precision = precision = batch_result.precision
        self.n_steps = 0
        self._max_tolerance = precision.tolerance
        self._max_beta_l1_norm = 0.0
        self._bias = bias
        self._bias_range = 0.0
        tier_size, capacity = _compute_active_sizes(dual, batch_result.n_margin_vectors)
        self._screening = SafeScreening(dual, tier_size)
        self._settings = Settings(
            C_SVC, kernel="linear", gamma=1.0, solver="incremental", cache_size=cache_size
        )
        self.svm_state = svm_state = create_svm_state(self._settings, Transaction())
        self._kernel_subproblem = svm_state.subproblems[0]
        n_columns = len(samples.parent_column)
        svm_state.samples.reserve_columns(np.full(n_columns, -1))
        reserve_slots(svm_state, self._settings, capacity)
        n_slots = len(svm_state.samples.state)
        grow_variables(
            svm_state,
            self._settings,
            self._kernel_subproblem,
            n_slots * (2 if formulation.is_regression else 1),
        )
        self.active_subproblem = ActiveSubproblem(
            dual=dual,
            samples=samples,
            formulation=formulation,
            problem=self._kernel_subproblem.problem,
            cache=svm_state.cache,
            residual_scale=2.0 ** round(math.log2(precision.residual_scale)),
            slot_to_entry=np.full(n_slots, -1),
            synced_beta=np.zeros(n_slots),
            net_beta=allocate_zeros(pad_length(n_slots)),
            active_sums=np.zeros(n_columns + 1),
            row_buffer=SparseRows([0, 0], np.zeros(n_columns), np.zeros(n_columns)),
        )
        self._recompute_sums()
        self._is_built = False

    @property
    def weights_and_bias(self) -> Floats:
        """A new array with w by column, then the bias."""
        point: Floats = self.active_subproblem.dual_sums.copy()
        point[-1] = self._bias
        return point

    def apply_changes(self, changes: Sequence[CostChange], side_factors: tuple[float, float]) -> bool:
        """Add, remove or replace samples, and restore optimality.

        Parameters
        ----------
        changes
            Pairs of an entry and its new cost. A cost of 0 removes the entry's sample.
        side_factors
            The new balanced class weights of the positive and the negative side.

        Returns
        -------
        bool
            True if `weights_and_bias` is optimal, and False if the problem needs a batch solve.
        """
        subproblem = self.active_subproblem
        self.n_steps = 0
        if subproblem.formulation.is_balanced:
            if not (self._is_built or self._build_active_subproblem(ALL_TIERS)):
                return False
            rescale_class_weights(subproblem, *side_factors)
            if not changes:
                return self._solve_with_screening()
        for start in range(0, len(changes), _CHANGE_BATCH_SIZE):
            batch = changes[start : start + _CHANGE_BATCH_SIZE]
            if not (
                self._ensure_capacity(2 * len(batch))
                and all(map(self._apply_change, batch))
                and self._solve_with_screening()
            ):
                return False
        return True

    def refine_solution(self) -> bool:
        """Solve from nearly optimal multipliers, and return whether the optimum was reached."""
        return self._build_active_subproblem(ALL_TIERS) and self._solve_with_screening()

    def _ensure_capacity(self, count: int) -> bool:
        """Rebuild the subproblem unless it can take `count` more samples. Return False on failure."""
        store = self.svm_state.samples
        if not self._is_built or store.n_held + count + 2 >= store.capacity:
            n_tiers = 1 if self._is_built else ALL_TIERS
            self._is_built = False
            self._build_active_subproblem(n_tiers)
        self._reserve_entries(count * len(store.parent_column))
        return self._is_built

    def _reserve_entries(self, count: int) -> None:
        """Reserve space for `count` more nonzero values in the small store."""
        store = self.svm_state.samples
        required = count + 3 * len(store.parent_column) + PADDING
        if store.n_entries + required > len(store.values):
            store.reserve_entries(2 * required)

    def _apply_change(self, change: CostChange) -> bool:
        """Apply one change to the subproblem without solving. Return False if a batch solve is needed."""
        entry, cost = change
        subproblem = self.active_subproblem
        precision = self.precision
        sample_norm = math.sqrt(subproblem.samples.squared_norm[subproblem.dual.slots[entry]])
        if (
            cost == 0.0
            and sample_norm == precision.max_sample_norm
            and precision.min_rounding_error == precision.tolerance
        ):
            return False  # Without this sample, the attainable tolerance may be tighter.
        precision.max_sample_norm = max(precision.max_sample_norm, sample_norm)
        subproblem.dual.reserve_undo_log(1)
        self._screening.add_entry(entry)
        return bool(replace_entry(subproblem, entry, cost))

    def _solve_with_screening(self) -> bool:
        """Solve the subproblem and rebuild tiers until screening passes. Return False on failure."""
        subproblem = self.active_subproblem
        precision = self.precision
        for _ in range(_MAX_ROUNDS):
            if not self._solve_active_subproblem():
                return False
            precision.weighted_square_sum = subproblem.weighted_square_sum
            self._max_tolerance = max(self._max_tolerance, tolerance := precision.tolerance)
            if precision.is_ill_conditioned or tolerance < 0.5 * self._max_tolerance:
                return False
            n_exceeded = self._screening.count_exceeded_tiers(self.weights_and_bias, self._bias_range)
            if (
                math.sqrt(subproblem.squared_error) * precision.max_sample_norm
                > _MAX_ERROR_TOL_FRACTION * tolerance
            ):
                self._recompute_sums()
                self._is_built = False
                n_exceeded = ALL_TIERS
            if not n_exceeded:
                return True
            if not self._build_active_subproblem(n_exceeded):
                return False
        return False

    def _solve_active_subproblem(self) -> bool:
        """Solve the subproblem and apply its solution. Return False if it is infeasible or inaccurate."""
        subproblem = self.active_subproblem
        svm_state = self.svm_state
        progress = svm_state.solvers.progress
        problem = subproblem.problem
        if not can_satisfy_constraint(subproblem):
            return False
        self._max_beta_l1_norm = max(self._max_beta_l1_norm, problem.stats.beta_l1_norm)
        progress.tol = _ACTIVE_TOL_FRACTION * self.precision.tolerance / subproblem.residual_scale
        start_solve(progress)
        while True:
            svm_state.cache.work = 0.0
            status = solve_problem(
                self._kernel_subproblem, svm_state.formulation, svm_state.cache, svm_state.solvers
            )
            if status == DONE:
                break
            if status >= INVALID_VALUE:
                return False
            with_tiles = partial(call_with_tiles, svm_state.cache.kernel, 1)
            handle_solver_request(
                status, svm_state, self._settings, self._kernel_subproblem, with_tiles, None
            )
        self.n_steps += progress.n_steps
        if problem.stats.beta_l1_norm < _MIN_L1_NORM_RATIO * self._max_beta_l1_norm:
            return False
        subproblem.dual.reserve_undo_log(svm_state.samples.extent)
        self._bias = apply_solution(subproblem, svm_state.formulation)
        # With ε = 0, a sample's two variables can grow large and cancel, which loses precision.
        is_inexact = problem.tolerance * subproblem.residual_scale > self.precision.tolerance
        if is_inexact and problem.stats.beta_l1_norm > 2 * np.abs(subproblem.synced_beta).sum():
            return False
        # With no free variable, an interval of biases is optimal. Screening must cover all of it.
        gap = problem.stats.gap * subproblem.residual_scale
        self._bias_range = -0.5 * gap if gap < -self.precision.tolerance else 0.0
        return True

    def _build_variables(self, sample_operator: SampleOperator, entries: Ints) -> LinearVariables:
        """Return the variables of `entries`, with the current w and bias as their primal point."""
        subproblem = self.active_subproblem
        dual = subproblem.dual
        cost, beta = (
            apply_side_factors(values[entries], dual.side_factors) for values in (dual.cost, dual.beta)
        )
        variables = LinearVariables(subproblem.formulation, sample_operator, dual.slots[entries], cost, beta)
        variables.primal_point = self.weights_and_bias
        return variables

    def _build_active_subproblem(self, n_tiers: int) -> bool:
        """Rebuild the first `n_tiers` tiers, and make the first one active. Return False on failure."""
        subproblem = self.active_subproblem
        store = self.svm_state.samples
        tolerance = max(self.precision.tolerance, subproblem.problem.tolerance * subproblem.residual_scale)
        build_variables = partial(self._build_variables, SampleOperator(subproblem.samples))
        can_extend = self._is_built and store.n_held + _MIN_EXTRA_SLOTS // 4 < store.capacity * (
            1 - MAX_ADDED_FRACTION
        )
        active_entries = subproblem.slot_to_entry[subproblem.slot_to_entry >= 0] if can_extend else EMPTY_INTS
        entries, are_added = self._screening.rebuild_tiers(
            n_tiers, build_variables, _SCREENING_TOL_FRACTION * tolerance, active_entries
        )
        lengths = subproblem.samples.length[subproblem.dual.slots[entries]]
        n_entries = int(lengths.sum()) + int(np.count_nonzero(subproblem.samples.shift)) * len(entries)
        self._reserve_entries(n_entries if are_added else n_entries - store.n_entries)
        if are_added:
            return bool(add_active_entries(subproblem, entries))
        subproblem.target_offset = self._bias if subproblem.formulation.is_regression else 0.0
        subproblem.problem.optimum.intercept = (
            self._bias - subproblem.target_offset
        ) / subproblem.residual_scale
        self._is_built = set_active_entries(subproblem, entries)
        store.optimize_layout()
        return self._is_built

    def _recompute_sums(self) -> None:
        """Recompute the sums from the multipliers, which clears their accumulated rounding errors."""
        subproblem = self.active_subproblem
        dual = subproblem.dual
        sample_operator = SampleOperator(subproblem.samples)
        slots = dual.slots[: dual.size]
        beta = apply_side_factors(dual.beta[: dual.size], dual.side_factors)
        subproblem.dual_sums = subproblem.positive_sums = sample_operator.compute_weighted_sum(slots, beta)
        if subproblem.formulation.is_balanced:
            subproblem.positive_sums = sample_operator.compute_weighted_sum(slots, np.maximum(beta, 0.0))
        subproblem.weighted_square_sum = np.einsum(
            "i,i,i", beta, beta, subproblem.samples.squared_norm[slots]
        )
        subproblem.squared_error = 0.0
