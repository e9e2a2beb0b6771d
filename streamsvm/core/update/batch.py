"""Learning many rows with few solves, to reach the same solution as learning them one by one."""

from collections.abc import Callable

import numpy as np

from streamsvm.core.calibration import erase_calibration, update_calibration_many
from streamsvm.core.native.record import Matrix
from streamsvm.core.state.svm import SVMState
from streamsvm.core.store.rows import EMPTY_ROWS, TARGET, WEIGHT, SparseRows
from streamsvm.core.update.driver import UpdateDriver
from streamsvm.core.update.pipeline import STORE_ONLY, STORE_WITHOUT_REFRESH, admit_rows

CALIBRATION_TAIL_ROWS = 256  # The number of rows at the end of a batch that update the calibration.
LARGE_MODEL_SAMPLES = 20_000  # From this size, a linear model learns a small batch without a savepoint.
_N_ORDER_TEST_BLOCKS = 4
_ORDER_TEST_Z_SCORE = 3.09  # A significance level of 0.001.


def learn_batch(
    driver: UpdateDriver, rows: SparseRows, calibrate: bool, compute_values: Callable[[SparseRows], Matrix]
) -> None:
    """Learn `rows` in a compound transaction.

    Parameters
    ----------
    driver
        The driver of the SVM.
    rows
        The input rows, with their metadata.
    calibrate
        If True, the calibration learns from the last rows, and the estimates are refreshed as in a loop over
        the rows. If False, only the held samples must be the same as after such a loop.
    compute_values
        Returns the decision values of the given rows, with shape (n_rows, n_problems).
    """
    svm_state = driver.svm_state
    is_most_of_window = rows.n_rows >= max(svm_state.samples.n_held, 1)
    _learn_rows(driver, rows, calibrate, compute_values)
    # The last rows of a sorted table have other class frequencies than new rows. Only a batch that at least
    # doubles the window pays for a cross-validation, which runs when probabilities are next requested.
    if (
        svm_state.is_calibration_enabled
        and is_most_of_window
        and (not calibrate or _are_labels_ordered(rows))
    ):
        erase_calibration(svm_state.calibration)


def _are_labels_ordered(rows: SparseRows) -> bool:
    """Return whether class frequencies differ between consecutive blocks of `rows`, by a chi-squared test."""
    codes = rows.metadata[rows.metadata[:, WEIGHT] > 0, TARGET].astype(np.int64)
    if len(codes) < _N_ORDER_TEST_BLOCKS:
        return False
    n_codes = codes.max() + 1
    blocks = np.array_split(codes, _N_ORDER_TEST_BLOCKS)
    counts = np.array([np.bincount(block, minlength=n_codes) for block in blocks])
    counts = counts[:, counts.any(axis=0)]
    expected_counts = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / len(codes)
    statistic = (np.square(counts - expected_counts) / expected_counts).sum()
    degrees_of_freedom = (_N_ORDER_TEST_BLOCKS - 1) * (counts.shape[1] - 1)
    if not degrees_of_freedom:
        return False
    # The Wilson-Hilferty approximation of the quantile avoids the slow import of `scipy.special`.
    variance = 2 / (9 * degrees_of_freedom)
    return bool(statistic > degrees_of_freedom * (1 - variance + _ORDER_TEST_Z_SCORE * variance**0.5) ** 3)


def _learn_rows(
    driver: UpdateDriver, rows: SparseRows, calibrate: bool, compute_values: Callable[[SparseRows], Matrix]
) -> None:
    """Add `rows`, solve and update the calibration online. The parameters are those of `learn_batch`."""
    svm_state = driver.svm_state
    driver.maybe_use_linear_solver(rows)
    if calibrate and (rows.n_rows <= CALIBRATION_TAIL_ROWS or svm_state.window.is_solution_dependent):
        driver.run_updates(rows)
        return
    n_head = (
        rows.n_rows - CALIBRATION_TAIL_ROWS
        if calibrate and svm_state.formulation.is_classification
        else rows.n_rows
    )
    _add_and_solve(
        driver, rows.slice_rows(0, n_head), with_refreshes=calibrate and _depends_on_estimates(driver, rows)
    )
    if n_head < rows.n_rows:
        tail = rows.slice_rows(n_head, rows.n_rows)
        _calibrate_on_rows(svm_state, tail, compute_values(tail))
        _add_and_solve(driver, tail, with_refreshes=True)


def is_small_batch(driver: UpdateDriver, rows: SparseRows) -> bool:
    """Return whether a savepoint of all held samples would cost more than learning `rows`."""
    n_held = driver.svm_state.samples.n_held
    is_large = driver.linear_solver is not None and n_held >= max(LARGE_MODEL_SAMPLES, 4 * rows.n_rows)
    return is_large and not driver.transaction.is_compound


def learn_in_one_update(
    driver: UpdateDriver, rows: SparseRows, calibrate: bool, compute_values: Callable[[SparseRows], Matrix]
) -> None:
    """Learn `rows` in a single update, which needs no savepoint of the held samples.

    The estimates are refreshed at the end, if a refresh is due. The parameters are those of `learn_batch`.
    """
    svm_state = driver.svm_state
    tail = rows.slice_rows(max(rows.n_rows - CALIBRATION_TAIL_ROWS, 0), rows.n_rows)
    values = compute_values(tail) if calibrate and svm_state.formulation.is_classification else None
    driver.begin_update()
    driver.save_overwritten_values()
    if values is not None:
        _calibrate_on_rows(svm_state, tail, values)
    while status := admit_rows(svm_state, rows):
        driver.handle_status(status, rows)
    svm_state.changes.is_solve_due = True
    driver.run_updates(EMPTY_ROWS)


def _calibrate_on_rows(svm_state: SVMState, rows: SparseRows, values: Matrix) -> None:
    """Update the calibration from the decision `values` of the rows that have a positive weight."""
    has_weight = rows.metadata[:, WEIGHT] > 0
    codes = rows.metadata[has_weight, TARGET].astype(np.int64)
    update_calibration_many(svm_state.calibration, svm_state.votes, values[has_weight], codes)


def _depends_on_estimates(driver: UpdateDriver, rows: SparseRows) -> bool:
    """Return whether the solution depends on when the estimates are refreshed."""
    has_categories = (driver.svm_state.samples.parent_column >= 0).any()
    return bool(driver.settings.has_estimates or has_categories or np.isnan(rows.data.sum()))


def _add_and_solve(driver: UpdateDriver, rows: SparseRows, with_refreshes: bool) -> None:
    """Store `rows`, and solve once.

    Unless `with_refreshes`, a batch with more rows than the SVM holds gets a single refresh at its end.
    """
    samples = driver.svm_state.samples
    skips_refreshes = not with_refreshes and rows.n_rows > samples.n_held
    # If the kernel cannot overflow, admitting a sample does not need its scaled values.
    samples.is_unscaled = skips_refreshes and (
        driver.settings.has_distance_kernel or driver.linear_solver is not None
    )
    driver.run_updates(rows, STORE_WITHOUT_REFRESH if skips_refreshes else STORE_ONLY)
    samples.is_unscaled = False
    driver.begin_update()
    driver.svm_state.changes.is_solve_due = True
    if skips_refreshes:
        driver.refresh_estimates(force=True)
    driver.run_updates(EMPTY_ROWS)
