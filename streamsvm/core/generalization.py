"""Generalization diagnostics of a solved SVM: its norm, its radius and its leave-one-out predictions."""

import dataclasses

import numpy as np

from streamsvm.core.certificate import iter_problem_evaluations, list_nonempty_problems
from streamsvm.core.dual.problem import NO_CLASS
from streamsvm.core.engine import Engine
from streamsvm.core.native.record import Floats, Ints
from streamsvm.core.settings import ENCLOSING_BALL
from streamsvm.core.snapshot import Snapshot
from streamsvm.core.state.solutions import DIVISOR
from streamsvm.core.state.svm import CURRENT, NEVER_REFRESH
from streamsvm.core.store.rows import EMPTY_ROWS, TARGET, WEIGHT
from streamsvm.core.update.admission import remove_samples


def compute_squared_norms(engine: Engine) -> Floats:
    """Compute ‖w‖² of each binary problem's decision function, as an array of shape (n_problems,)."""
    svm_state = engine.svm_state
    indices = list_nonempty_problems(svm_state)
    norms = np.zeros(svm_state.solutions.n_problems)
    norms[indices] = engine.driver.call_with_tiles(
        lambda tiles: [
            evaluation.squared_norm for evaluation in iter_problem_evaluations(svm_state, indices, tiles)
        ]
    )
    return np.asarray(np.maximum(norms, 0.0) / svm_state.solutions.biases[:, DIVISOR] ** 2)


def _take_frozen_snapshot(engine: Engine) -> Snapshot:
    """Solve, and return a snapshot whose scaling and gamma are never refreshed."""
    engine.flush()
    return engine.take_snapshot()._replace(refresh_countdown=NEVER_REFRESH, estimates_status=CURRENT)


def compute_squared_radius(engine: Engine, problem_index: int) -> float:
    """Compute the squared radius of the smallest ball around one binary problem's samples in feature space.

    This is the same dual problem as the SVM's, with the targets Kᵢᵢ / 2.
    """
    negative, positive = engine.solution.get_problem_classes(problem_index)
    snapshot = _take_frozen_snapshot(engine)
    codes = snapshot.metadata[:, TARGET]
    problem_snapshot = snapshot.select_samples(
        (codes == positive) | (codes == negative) | (negative == NO_CLASS)
    )
    problem_snapshot.metadata[:, WEIGHT] = 1.0
    settings = dataclasses.replace(engine.settings, svm_type=ENCLOSING_BALL, C=1.0, loss=None, balanced=False)
    ball = engine.clone_empty(
        settings, problem_snapshot.clear_solution()._replace(has_evicted=problem_snapshot.has_evicted[:1])
    )
    return max(-2 * ball.compute_certificate().objective, 0.0)


def predict_leave_one_out(engine: Engine) -> tuple[Floats, Ints, Floats]:
    """Predict each held sample with a clone of `engine` from which that sample is removed.

    Parameters
    ----------
    engine
        It is solved first, and otherwise not changed.

    Returns
    -------
    targets : ndarray of shape (n_samples,)
        Each sample's target or class code, in order of arrival.
    predicted_codes : ndarray of shape (n_samples,)
        A classifier's leave-one-out predictions.
    decision_values : ndarray of shape (n_samples,)
        The leave-one-out decision values of the first binary problem.
    """
    snapshot = _take_frozen_snapshot(engine)
    settings = dataclasses.replace(
        engine.settings, update_every=1, window=None, max_age=np.inf, evict="oldest"
    )
    clone = engine.clone_empty(settings, snapshot)
    # The extra count keeps a column's scale while its only sample is removed.
    clone.svm_state.samples.use_counts[:] += 1
    rows = snapshot.to_rows()
    predicted_codes = np.zeros(rows.n_rows, dtype=np.int64)
    values = np.zeros(rows.n_rows)
    for slot in range(rows.n_rows):
        clone.driver.begin_update()
        remove_samples(clone.svm_state, np.array([slot]))
        clone.driver.run_updates(EMPTY_ROWS)
        predicted_codes[slot] = clone.predict_row(rows, row_index=slot)
        values[slot] = clone.last_prediction.decision_values[:1].sum()
        clone.learn_rows(rows.slice_rows(slot, slot + 1))
    return rows.metadata[:, TARGET], predicted_codes, values
