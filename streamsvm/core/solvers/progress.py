"""The solver codes, and the progress of the current solve."""

from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.record import Record

AUTO, INCREMENTAL, SMO, CHUNKING, OSUNA = range(5)
# The linear solver never runs on a kernel problem. Where it does not apply, "linear" behaves as "auto".
SOLVERS = {
    "auto": AUTO,
    "incremental": INCREMENTAL,
    "smo": SMO,
    "chunking": CHUNKING,
    "osuna": OSUNA,
    "linear": AUTO,
}
STEPS_PER_ROUND = 4.0  # Charged per round, so that rounds without a step also use up an attempt.


class SolveProgress(Record):
    """The settings and counters of the current solve.

    An SVM solves one binary problem at a time, so it has one instance. A solve is a sequence of attempts. In
    each, one solver runs rounds until it finishes, stalls or reaches its step limit.
    """

    requested_solver: int  # The code of the `solver` parameter.
    tol: float

    n_changes: int  # The estimated number of variables for which the last optimum is no longer optimal.
    n_attempts: int  # Including the current one.
    solver: int  # The solver of the current attempt.
    uses_tableau: bool  # The incremental solver uses the tableau instead of the Cholesky factor.
    n_inexact_rounds: int  # Tableau rounds after the first that began with a large residual on the margin.
    max_steps: float  # The step limit of the current attempt.
    n_steps_left: float
    n_withheld_steps: float  # Further steps that the attempt gets while it is far from the optimum.
    n_rounds: int  # A round solves for the active set, and then checks all variables.
    n_steps: int  # Over all attempts: SMO's pair updates and the path's linear segments.


@compiled
def start_solve(progress: SolveProgress) -> None:
    """Reset the counters of `progress` for a new solve."""
    progress.n_attempts = progress.n_rounds = progress.n_inexact_rounds = progress.n_steps = 0
    progress.n_steps_left = progress.n_withheld_steps = 0.0


@inner
def uses_working_sets(solver: int) -> bool:
    """Return whether the code `solver` is that of a decomposition method."""
    return solver in (CHUNKING, OSUNA)
