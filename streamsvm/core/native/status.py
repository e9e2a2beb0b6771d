"""The status codes that compiled code returns to Python. Every call does bounded work and can be resumed."""

# Plain integers, because returning an IntEnum to Python costs more than an easy update does.
DONE = 0
BUSY = 1  # The work limit was reached; call again. Python can handle signals between the calls.

# Requests. Python serves the request, and then calls again.
NEED_SAMPLE_CAPACITY = 2
NEED_VARIABLE_CAPACITY = 3
NEED_GRAM_CAPACITY = 4
NEED_REFRESH = 5
NEED_ESTIMATES = 6
NEED_GRADIENT = 7
NEED_WORKING_SETS = 8
NEED_WEIGHTS = 9
NEED_SOLVE = 10
NEED_CALIBRATION = 11
NEED_TABLEAU_CAPACITY = 12
NEED_SOLUTION_CAPACITY = 13
NEED_RESIDENT_SUBPROBLEM = 14
NEED_LINEAR_SOLVE = 15
NEED_QUASI_NEWTON = 16
NEED_NEWTON = 17

# Errors.
INVALID_VALUE = 20
KERNEL_OVERFLOW = 21
KERNEL_FAILED = 22
INDEFINITE = 23
ILL_CONDITIONED = 24
INSEPARABLE = 25

STALLED = 30  # A solver abandons its attempt. Its caller then tries another solver, or reports an error.

# Work is counted in estimated nanoseconds instead of being timed, so that runs are reproducible.
MAX_WORK_PER_CALL = 1e8
