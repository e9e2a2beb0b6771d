"""The published solutions of an SVM's binary problems. Predictions and snapshots read only these.

All solutions share two arrays, so that thousands of class pairs do not need one object each. Each problem has
two regions in those arrays. A new solution is written to the staging region, and the two regions are swapped
when the update succeeds.
"""

import numpy as np

from streamsvm.core.dual.problem import DualProblem
from streamsvm.core.native.arrays import EMPTY_FLOATS, EMPTY_INTS, copy_prefix, gather_dot, resize_array
from streamsvm.core.native.jit import inlined, inner
from streamsvm.core.native.record import Floats, IntMatrix, Ints, Matrix, Record
from streamsvm.core.state.linear_dual import LinearDual
from streamsvm.core.store.rows import compute_offsets, copy_spans

INTERCEPT, HALF_WIDTH, DIVISOR, NU, N_FREE = range(5)  # The columns of `SolutionStore.biases`.
N_STORED_BIASES = 4  # A snapshot omits N_FREE.
_START, _COUNT, _CAPACITY = range(3)  # The columns of `SolutionStore.regions`.
_BIASES_ONLY = -1  # The count of a staging region if only the biases are staged.


class SolutionStore(Record):
    """The published and the staged solution of each binary problem."""

    n_problems: int
    positive_class: Ints  # By problem: its class codes, as in `DualProblem`.
    negative_class: Ints
    is_stale: Ints  # By problem: whether the kernel or the costs have changed since it was solved.
    n_steps: Ints  # By problem: the total number of solver steps. Snapshots omit it.
    regions: IntMatrix  # By problem: the start, count and capacity of its region of `slots` and `beta`.
    biases: Matrix  # By problem: the intercept and the other scalars of `Optimum`, and the free count.
    slots: Ints
    beta: Floats
    extent: int  # No region extends beyond this offset.

    staging_regions: IntMatrix
    staging_biases: Matrix
    n_staged: int
    staged_problems: Ints  # The indices of the `n_staged` problems with a staged solution.
    n_solves: int  # The number of published solves.

    def __init__(self) -> None:
        super().__init__(
            positive_class=EMPTY_INTS,
            negative_class=EMPTY_INTS,
            is_stale=EMPTY_INTS,
            slots=EMPTY_INTS,
            beta=EMPTY_FLOATS,
        )
        self.n_steps = EMPTY_INTS
        self.regions = self.staging_regions = np.zeros((0, 3), dtype=np.int64)
        self.biases = np.zeros((0, N_FREE + 1))
        # By problem, while the linear solver is in use. They then replace the regions.
        self.linear_duals: list[LinearDual] | None = None

    def add_problems(self, positive: Ints, negative: Ints) -> None:
        """Add an unsolved problem for each pair of class codes in `positive` and `negative`."""
        size = self.n_problems + len(positive)
        self.positive_class = np.concatenate((self.positive_class, positive))
        self.negative_class = np.concatenate((self.negative_class, negative))
        self.is_stale = resize_array(self.is_stale, size, fill=1)
        self.n_steps = resize_array(self.n_steps, size)
        self.regions = resize_array(self.regions, size, 3)
        self.staging_regions = resize_array(self.staging_regions, size, 3)
        biases = resize_array(self.biases, size, N_FREE + 1)
        biases[self.n_problems :, DIVISOR] = 1.0
        self.biases = biases
        self.staging_biases = np.zeros_like(biases)
        self.staged_problems = np.zeros(size, dtype=np.int64)
        self.n_problems = size

    def reserve_entries(self, n_extra: int) -> None:
        """Grow `slots` and `beta` for at least `n_extra` more entries.

        Outgrown regions are not reclaimed. Regions grow geometrically, so the wasted fraction is bounded.
        """
        size = 2 * (self.extent + n_extra) + 256
        self.slots = resize_array(self.slots[: self.extent], size)
        self.beta = resize_array(self.beta[: self.extent], size)

    @property
    def n_entries(self) -> int:
        """The number of support vectors in the published regions, summed over the problems."""
        return int(self.regions[:, _COUNT].sum())

    def get_support(self, problem: int) -> tuple[Ints, Floats]:
        """Return views of the slots and multipliers in the published region of the problem at that index."""
        start, count, _ = self.regions[problem]
        return self.slots[start : start + count], self.beta[start : start + count]

    def pack_solutions(self) -> tuple[Ints, Ints, Floats]:
        """Return a copy of all published solutions, in compressed sparse row form.

        Returns
        -------
        indptr : shape (n_problems + 1,)
            Problem i has the entries from `indptr[i]` to `indptr[i + 1]`.
        slots, beta : shape (n_entries,)
            The slots of the support vectors, and their multipliers.
        """
        if self.linear_duals is not None:
            supports = [dual.get_committed(self.n_solves) for dual in self.linear_duals]
            supports += [(EMPTY_INTS, EMPTY_FLOATS)] * (self.n_problems - len(supports))
            indptr = compute_offsets(np.array([len(slots) for slots, _ in supports], dtype=np.int64))
            all_slots, all_beta = zip((EMPTY_INTS, EMPTY_FLOATS), *supports, strict=True)
            return indptr, np.concatenate(all_slots), np.concatenate(all_beta)
        starts = self.regions[: self.n_problems, _START].copy()
        counts = self.regions[: self.n_problems, _COUNT].copy()
        indptr = compute_offsets(counts)
        slots = np.empty(indptr[-1], dtype=np.int64)
        beta = np.empty(indptr[-1])
        copy_spans(self.slots, starts, counts, slots, indptr)
        copy_spans(self.beta, starts, counts, beta, indptr)
        return indptr, slots, beta

    def unpack_solutions(self, indptr: Ints, slots: Ints, beta: Floats, biases: Matrix) -> None:
        """Load the output of `pack_solutions` into the first `len(biases)` problems of a new store.

        `biases` has shape (n_problems, N_STORED_BIASES).
        """
        count = len(biases)
        self.slots = slots.astype(np.int64)
        self.beta = beta.astype(np.float64)
        self.extent = len(slots)
        self.regions[:count, _START] = indptr[:-1]
        self.regions[:count, _COUNT] = self.regions[:count, _CAPACITY] = np.diff(indptr)
        self.biases[:count, :N_STORED_BIASES] = biases

    def copy_linear_solutions(self) -> None:
        """Copy the linear solver's committed solutions to the regions, which it does not maintain."""
        if self.linear_duals is not None:
            self.unpack_solutions(*self.pack_solutions(), self.biases[:, :N_STORED_BIASES])

    def stage_intercept(self, problem: int, intercept: float) -> None:
        """Stage only the `intercept` of `problem`, whose multipliers are in `linear_duals`."""
        self.staging_regions[problem, _COUNT] = _BIASES_ONLY
        self.staging_biases[problem] = intercept, 0.0, 1.0, 0.0, 0.0
        self.staged_problems[self.n_staged] = problem
        self.n_staged += 1


@inlined
def get_problem_support(solutions: SolutionStore, problem: int) -> tuple[Ints, Floats]:
    """Return the same as `SolutionStore.get_support`, in compiled code."""
    start = solutions.regions[problem, _START]
    stop = start + solutions.regions[problem, _COUNT]
    return solutions.slots[start:stop], solutions.beta[start:stop]


@inlined
def compute_raw_decision(solutions: SolutionStore, problem: int, kernel_row: Floats) -> float:
    """Return Σ β·K + intercept for a sample's `kernel_row`, which is indexed by slot."""
    slots, beta = get_problem_support(solutions, problem)
    return float(gather_dot(kernel_row, slots, beta, len(slots)) + solutions.biases[problem, INTERCEPT])


@inner
def load_solution(solutions: SolutionStore, index: int, problem: DualProblem) -> None:
    """Load the classes and the published solution of problem `index` into `problem`.

    `problem` must have capacity for the support vectors.
    """
    problem.positive_class = solutions.positive_class[index]
    problem.negative_class = solutions.negative_class[index]
    optimum = problem.optimum
    slots, beta = get_problem_support(solutions, index)
    for entry in range(len(slots)):
        optimum.slots[entry] = slots[entry]
        optimum.beta[entry] = beta[entry]
    optimum.n_support = len(slots)
    optimum.intercept = solutions.biases[index, INTERCEPT]
    optimum.half_width = solutions.biases[index, HALF_WIDTH]


@inner
def stage_solution(solutions: SolutionStore, index: int, problem: DualProblem, has_moved: bool) -> bool:
    """Stage `problem.optimum` as the solution of problem `index`. Return False if the arrays are too small.

    If `has_moved` is False, no multiplier has changed, and only the biases are staged.
    """
    optimum = problem.optimum
    region = solutions.staging_regions[index]
    count = optimum.n_support
    if has_moved and count > region[_CAPACITY]:
        capacity = count + count // 2 + 2
        if solutions.extent + capacity > len(solutions.slots):
            return False
        region[_START] = solutions.extent
        region[_CAPACITY] = capacity
        solutions.extent += capacity
    region[_COUNT] = count if has_moved else _BIASES_ONLY
    if has_moved:
        copy_prefix(optimum.slots, solutions.slots[region[_START] :], count)
        copy_prefix(optimum.beta, solutions.beta[region[_START] :], count)
    biases = solutions.staging_biases[index]
    biases[INTERCEPT] = optimum.intercept
    biases[HALF_WIDTH] = optimum.half_width
    biases[DIVISOR] = optimum.decision_divisor
    biases[NU] = optimum.nu
    biases[N_FREE] = problem.stats.n_free
    solutions.staged_problems[solutions.n_staged] = index
    solutions.n_staged += 1
    return True


@inner
def publish_staged_solutions(solutions: SolutionStore) -> None:
    """Make the staged solutions the published ones. This cannot fail."""
    for index in solutions.staged_problems[: solutions.n_staged]:
        region = solutions.regions[index]
        staging_region = solutions.staging_regions[index]
        if staging_region[_COUNT] != _BIASES_ONLY:
            for column in range(len(region)):
                region[column], staging_region[column] = staging_region[column], region[column]
        for column in range(solutions.biases.shape[1]):
            solutions.biases[index, column] = solutions.staging_biases[index, column]
        solutions.is_stale[index] = 0
    solutions.n_staged = 0
    solutions.n_solves += 1
