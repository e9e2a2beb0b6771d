"""The cost estimates and thresholds that select a solver, and the work that each solver step is charged.

Costs are in approximate nanoseconds (suffix `_NS`). They are computed from operation counts and never timed,
so that a run repeats exactly. They decide which solver runs, and never the tolerance that it must reach.
`SolverCostModel` holds the estimates that each binary problem learns from its own solves.

The repository does not record which benchmark fitted these values.

The cost of one kernel row is estimated in `kernel.cache`, because the cache needs it too.
"""

from streamsvm.core.dual.problem import DualProblem
from streamsvm.core.kernel.cache import KernelCache, estimate_row_cost
from streamsvm.core.native.jit import inlined, inner
from streamsvm.core.native.record import Record

# The linear solver or the kernel solvers. The linear solver is used from the largest of these sample counts.
LINEAR_MIN_SAMPLES = 4096  # For a hinge or ε-insensitive loss.
LINEAR_MIN_SAMPLES_SMOOTH_LOSS = 1024  # For a smooth loss.
LINEAR_MIN_SAMPLES_PER_CLASS = 200
LINEAR_MIN_SAMPLES_PER_NONZERO = 16  # Per nonzero value of an average sample.

# The linear solver: the path or a batch solve.
LINEAR_ROWS_PER_CHANGE = 1000  # One change costs the path about as much as this many rows cost a batch solve.

# The linear solver: a factored Hessian or an iterative method.
MAX_FACTORED_COLUMNS = 1024  # Up to this many columns, the Hessian is factored for any samples.
MAX_FACTORED_DENSE_COLUMNS = 4096  # Up to this many, it is factored for dense samples.
DENSE_SAMPLE_NONZERO_COUNT = 256  # Samples count as dense above this mean number of non-zeros.

# The path (the incremental solver) or a pairwise solver (SMO, or decomposition).
MAX_INCREMENTAL_CHANGES = 8  # An update with more changed variables than this counts as a batch.
COLD_START_RATIO = 3  # If over 1 / this of the variables change, the last solution is no useful start.
CHEAP_FACTOR_FREE_COUNT = 64  # With fewer free variables, the Cholesky factor costs little to build.

# SMO alone, or after a quasi-Newton method.
QUASI_NEWTON_MIN_FREE_COUNT = 800
QUASI_NEWTON_COOLDOWN = 32  # The solves by SMO alone after the iteration has ended far from the optimum.
# Newton's method follows once SMO has cost as much as it would: about this many steps per (variable)².
NEWTON_EQUIVALENT_STEPS = 0.3
MAX_NEWTON_VARIABLES = 4096

# SMO or decomposition.
DECOMPOSITION_GRAM_RATIO = 2  # Variables per Gram row that fits in memory, above which decomposition is used.
DECOMPOSITION_MIN_ROWS_NS = 2e7  # The cost of all uncached kernel rows, above which it is used too.

# Decomposition in float32 or in float64.
FLOAT32_MIN_VARIABLES = 3000
FLOAT32_CHANGE_RATIO = 8  # Float32 is used if over 1 / this of the variables change.

# The working set is halved if the samples have over WIDE_FEATURE_COUNT dense columns and the problem is
# smaller than SMALL_PROBLEM_SET_COUNT working sets. The set's own kernel matrix is then much of the cost.
WIDE_FEATURE_COUNT = 64
SMALL_PROBLEM_SET_COUNT = 40
MIN_HALVED_SET_SIZE = 256  # Variables.

# The gradient by tiles or by cached rows. Tiles are used above both limits.
TILED_GRADIENT_MIN_ROWS = 64
TILED_GRADIENT_MIN_NS = 2e6
TILED_GRADIENT_NEW_RATIO = 4  # Gram rows are dropped for tiles only if over 1 / this of the variables is new.

# The tableau or the Cholesky factor.
TABLEAU_START_FREE_COUNT = 88  # The minimum number of free variables to build a tableau.
TABLEAU_KEEP_FREE_COUNT = 64  # The minimum number to keep an existing one.
TABLEAU_SLOT_RATIO = 4  # Its float32 rows span all slots, so the problem must have over 1 / this of them.
TABLEAU_MIN_ROOT = 1e-10  # The range of the largest √Kᵢᵢ for which kernel values fit in float32.
TABLEAU_MAX_ROOT = 1e10
# A margin is too dense for a tableau if it has more rows than factor · free variables + offset.
DENSE_MARGIN_ROW_FACTOR = 1.5
DENSE_MARGIN_ROW_OFFSET = 320
# Without a tableau, the same test counts the variables within the float32 error bound of the margin.
DENSE_MARGIN_COUNT_FACTOR = 1.25
DENSE_MARGIN_COUNT_OFFSET = 64
# That bound is the sum of these multiples of the KKT tolerance and of a gradient's float32 rounding error.
DENSE_MARGIN_TOLERANCE_FACTOR = 4.0
DENSE_MARGIN_ROUNDING_FACTOR = 2.0
_TABLEAU_MIN_ROWS_PER_FREE = 1.05
_TABLEAU_EXTRA_ROWS = 32

# A tableau that fails after fewer pivots per row is not tried again for a number of solves.
TABLEAU_MIN_PIVOTS_PER_ROW = 20
INITIAL_TABLEAU_COOLDOWN = 256  # Solves.
TABLEAU_COOLDOWN_GROWTH = 4  # The factor for each further failure.

# The step counts that each problem learns from its solves.
INITIAL_SEGMENTS_PER_CHANGE = 6.0  # Linear segments of the path, per changed variable.
INITIAL_STEPS_PER_FREE = 30.0  # SMO steps, per free variable.
FREE_COUNT_OFFSET = 10.0  # Added to the free variables in that ratio, since SMO takes steps even with none.
STEP_COUNT_LEARNING_RATE = 0.5  # The weight of the latest solve in both moving averages.
COLD_START_STEP_FRACTION = 0.3  # The fraction of a cold start's steps that an update is expected to need.

# The step limit of a first solver attempt.
_PATH_BASE_STEPS = 400.0
_PATH_STEPS_PER_VARIABLE = 10.0
_PATH_STEPS_PER_CHANGE = 30.0
_PAIRWISE_BASE_STEPS = 2000.0
_PAIRWISE_STEPS_PER_VARIABLE = 50.0
STEP_LIMIT_GROWTH = 4.0  # The factor after both solvers have made an attempt.

# On an ill-conditioned problem, SMO takes most of its steps near the optimum, from where the path needs few.
# So a small cold start is tested at intervals against MAX_HANDOVER_GAP and MAX_HANDOVER_FREE_COUNT.
HANDOVER_STEPS_PER_VARIABLE = 6.0  # The shortest such interval.
MAX_HANDOVER_VARIABLES = 8192
MAX_HANDOVER_GAP = 3e-3  # Of the residual scale.
MAX_HANDOVER_FREE_COUNT = 800

# The width of the active set. These costs are in units of one variable's gradient update in float64.
INITIAL_WIDTH_FRACTION = 0.03  # Of the residual scale.
MIN_WIDTH_TOLERANCE_FACTOR = 10.0  # The minimum width, in KKT tolerances.
WIDTH_LEARNING_RATE = 0.1  # A bound on the relative change in one solve.
ACTIVE_VARIABLE_COST = 0.3  # Per active variable and segment.
ACTIVE_SETUP_SEGMENTS = 4.0  # The setup of a solve costs as much as this many segments.
FLOAT32_ROUND_COST = 0.5  # Per slot, for a tableau that stores kernel values.
TILED_ROUND_COST = 8.0  # Per variable, for a tableau that does not.

# One update by the tableau path.
_TABLEAU_ROWS_PER_FREE = 1.2
_TABLEAU_EXTRA_SEGMENTS = 3.0  # Per changed variable.
_TABLEAU_SEGMENT_NS = 200.0
_TABLEAU_SEGMENT_ROW_NS = 5.0
_TABLEAU_SEGMENT_ENTRY_NS = 0.014  # Per row².
_STORED_GRADIENT_NS = 0.15  # Per free variable and variable, from stored float32 kernel values.
_TILED_GRADIENT_NS = 1.0  # Per free variable and variable, by tiles.

# One update by the Cholesky path.
_CHOLESKY_SEGMENT_NS = 700.0
_CHOLESKY_SEGMENT_FREE_NS = 40.0
_CHOLESKY_SEGMENT_ENTRY_NS = 0.17  # Per (free variable)².
_CHOLESKY_GRADIENT_NS = 0.03  # Per changed variable, free variable and variable.

# Building the Cholesky factor.
_FACTORIZATION_NS = 0.02  # Per (free variable)³.
_SUPPORT_ROW_FRACTION = 0.3  # Of the uncached row cost, per support vector, to recompute a float32 gradient.

# One update by a pairwise solver.
_PAIRWISE_STEP_NS = 80.0
_PAIRWISE_STEP_FREE_NS = 0.6
_PAIRWISE_GRADIENT_NS = 1.5  # Per moved variable and variable.
_PAIRWISE_ROW_FRACTION = 0.3  # Of the uncached row cost, per moved variable.
_DECOMPOSITION_SETUP_NS = 2e6

_SAMPLED_VARIABLE_COUNT = 64  # For the fraction of kernel rows that is not cached.

# The work charged for one step. It limits the duration of a compiled call, and selects no solver.
_SMO_WORK_NS = 60.0
_SMO_WORK_ACTIVE_NS = 0.4
_CHOLESKY_WORK_NS = 300.0
_CHOLESKY_WORK_MARGIN_NS = 10.0
_CHOLESKY_WORK_ENTRY_NS = 0.08
_PIVOT_WORK_NS = 200.0
_PIVOT_WORK_ROW_NS = 4.0
_PIVOT_WORK_ENTRY_NS = 0.012
FLOAT32_GRADIENT_WORK_NS = 0.06  # Per stored kernel value.
ADMISSION_WORK_NS = 200.0  # Per admitted sample.
ADMISSION_WORK_ENTRY_NS = 10.0  # Per entry of that sample.
BUILD_WORK_NS = 1000.0  # Per binary problem that is built.
BUILD_WORK_VARIABLE_NS = 20.0  # Per variable of that problem.


class SolverCostModel(Record):
    """The estimates that one binary problem has learned from its solves.

    They affect the cost of later solves, and never the tolerance of the solution.
    """

    segments_per_change: float  # The path's linear segments per changed variable, as a moving average.
    steps_per_free: float  # SMO's steps per free variable, as a moving average.
    regret: float  # The estimated cost that the path would have saved since it was last selected.
    active_width: float  # The largest |residual| at which a variable enters the active set.

    # The tableau rows that `cache_size` allows, with and without stored kernel values.
    max_rows_with_kernel: int
    max_tableau_rows: int
    tableau_cooldown: int  # The solves left before a tableau is tried again after a failure.
    next_cooldown: int  # The value of `tableau_cooldown` after the next failure.
    quasi_newton_cooldown: int  # The solves left before the quasi-Newton method is tried again.

    def __init__(self) -> None:
        super().__init__(
            segments_per_change=INITIAL_SEGMENTS_PER_CHANGE,
            steps_per_free=INITIAL_STEPS_PER_FREE,
            next_cooldown=INITIAL_TABLEAU_COOLDOWN,
        )


@inner
def estimate_uncached_row_cost(problem: DualProblem, cache: KernelCache) -> float:
    """Return the mean cost of fetching a variable's kernel row, from an evenly spaced sample of variables."""
    stride = problem.size // _SAMPLED_VARIABLE_COUNT + 1
    n_uncached = 0
    for variable in range(0, problem.size, stride):
        n_uncached += cache.slot_to_row[problem.slot[variable]] < 0
    return estimate_row_cost(cache) * n_uncached * stride / max(problem.size, 1)


@inlined
def estimate_min_tableau_rows(n_free: int) -> float:
    """Return the number of rows that a tableau needs for `n_free` free variables."""
    return _TABLEAU_MIN_ROWS_PER_FREE * n_free + _TABLEAU_EXTRA_ROWS


@inlined
def estimate_tableau_path_cost(
    problem: DualProblem, n_changes: int, segments_per_change: float, max_rows_with_kernel: int
) -> float:
    """Return the cost of an update of `n_changes` variables by the tableau path.

    A tableau stores its kernel values only if it has fewer than `max_rows_with_kernel` rows.
    """
    n_free = float(problem.stats.n_free)
    n_rows = _TABLEAU_ROWS_PER_FREE * n_free + n_changes
    per_segment = (
        _TABLEAU_SEGMENT_ENTRY_NS * n_rows**2 + _TABLEAU_SEGMENT_ROW_NS * n_rows + _TABLEAU_SEGMENT_NS
    )
    per_entry = _STORED_GRADIENT_NS if n_free < max_rows_with_kernel else _TILED_GRADIENT_NS
    n_segments = n_changes * (segments_per_change + _TABLEAU_EXTRA_SEGMENTS)
    return n_segments * per_segment + n_free * problem.size * per_entry


@inlined
def estimate_cholesky_path_cost(problem: DualProblem, n_changes: int, segments_per_change: float) -> float:
    """Return the cost of an update of `n_changes` variables by the Cholesky path, given its factor."""
    n_free = float(problem.stats.n_free)
    per_segment = (
        _CHOLESKY_SEGMENT_ENTRY_NS * n_free**2 + _CHOLESKY_SEGMENT_FREE_NS * n_free + _CHOLESKY_SEGMENT_NS
    )
    return n_changes * (segments_per_change * per_segment + _CHOLESKY_GRADIENT_NS * n_free * problem.size)


@inlined
def estimate_path_setup_cost(problem: DualProblem, uncached_row_cost: float) -> float:
    """Return the cost of building the path's factor and, if the gradient is in float32, of recomputing it."""
    n_free = float(problem.stats.n_free)
    factor_cost = n_free * (problem.size + uncached_row_cost + _FACTORIZATION_NS * n_free**2)
    gradient_cost = _SUPPORT_ROW_FRACTION * problem.optimum.n_support * uncached_row_cost
    return factor_cost + gradient_cost * problem.is_low_precision


@inlined
def estimate_pairwise_cost(
    problem: DualProblem, n_changes: int, steps_per_free: float, uncached_row_cost: float, is_decomposed: bool
) -> float:
    """Return the cost of an update of `n_changes` variables by SMO or, if `is_decomposed`, decomposition."""
    n_free = float(problem.stats.n_free)
    n_steps = steps_per_free * (n_free + FREE_COUNT_OFFSET)
    per_moved_variable = _PAIRWISE_GRADIENT_NS * problem.size + _PAIRWISE_ROW_FRACTION * uncached_row_cost
    other_cost = (n_free + n_changes) * per_moved_variable + _DECOMPOSITION_SETUP_NS * is_decomposed
    return n_steps * (_PAIRWISE_STEP_NS + _PAIRWISE_STEP_FREE_NS * n_free) + other_cost


@inlined
def compute_step_limit(n_variables: int, n_changes: int, is_path: bool) -> float:
    """Return the step limit of a first attempt by the path or, unless `is_path`, by a pairwise solver."""
    if is_path:
        return _PATH_BASE_STEPS + _PATH_STEPS_PER_VARIABLE * n_variables + _PATH_STEPS_PER_CHANGE * n_changes
    return _PAIRWISE_BASE_STEPS + _PAIRWISE_STEPS_PER_VARIABLE * n_variables


@inlined
def estimate_smo_step_work(n_active: int) -> float:
    """Return the work of one SMO step over `n_active` variables."""
    return _SMO_WORK_NS + _SMO_WORK_ACTIVE_NS * n_active


@inlined
def estimate_cholesky_step_work(n_margin: int, n_active: int) -> float:
    """Return the work of one segment of the Cholesky path, with `n_margin` variables in the margin set."""
    per_margin_vector = _CHOLESKY_WORK_MARGIN_NS + _CHOLESKY_WORK_ENTRY_NS * (n_margin + n_active)
    return _CHOLESKY_WORK_NS + n_margin * per_margin_vector


@inlined
def estimate_pivot_work(n_rows: int) -> float:
    """Return the work of one pivot in a tableau of `n_rows` rows."""
    return _PIVOT_WORK_NS + n_rows * (_PIVOT_WORK_ROW_NS + _PIVOT_WORK_ENTRY_NS * n_rows)
