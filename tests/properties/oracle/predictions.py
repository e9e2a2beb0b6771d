"""The expected results of a model's public methods, given the oracle's decision values.

`values` has one entry per feature dict in `rows`. For a classifier, it is a dict of such arrays, keyed by
(positive label, negative label).
"""

import numpy as np

from streamsvm.models.base import run_transaction
from streamsvm.preprocessing.batches import InputBatch

SINGLE_ROW_CHECK_COUNT = 8  # The number of rows that are also checked through `decision_one`.


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=tolerance, err_msg="wrong decision values")


def assert_decision_values(model, rows, values, tolerance):
    """Assert the decision values of a model that returns one number per row."""
    assert_close(model.decision_many(rows), values, tolerance)
    assert_close(
        [model.decision_one(x) for x in rows[-SINGLE_ROW_CHECK_COUNT:]],
        values[-SINGLE_ROW_CHECK_COUNT:],
        tolerance,
    )


def assert_one_class_values(model, rows, values, tolerance):
    """Assert one-class decision values. A row that is outside by at most `tol` may get exactly 0."""
    is_on_boundary = (model.decision_many(rows) == 0) & (-model.tol <= values) & (values < 0)
    assert_decision_values(model, rows, np.where(is_on_boundary, 0.0, values), tolerance)


def compute_class_margins(label, values):
    """Return the decision values signed towards `label`, with one row per binary problem that it is in."""
    as_positive = [value for (positive, _), value in values.items() if positive == label]
    as_negative = [-value for (_, negative), value in values.items() if negative == label]
    return np.array(as_positive + as_negative)


def assert_class_scores(model, multiclass, rows, values, tolerance):
    classes = model.classes
    if len(classes) == 2:
        assert_decision_values(model, rows, compute_class_margins(classes[-1], values)[0], tolerance)
        return
    if multiclass == "dag":  # DAG scores are only ranks.
        return
    # Where a decision value is within the tolerance of 0, rounding decides the vote.
    is_clear = (np.abs(list(values.values())) > tolerance).all(axis=0)
    rows = [x for x, is_included in zip(rows, is_clear, strict=True) if is_included]
    if not rows:
        return
    expected = np.column_stack(
        [_compute_class_score(label, multiclass, values, is_clear) for label in classes]
    )
    assert_close(model.decision_many(rows), expected, tolerance)
    scores = model.decision_one(rows[-1])
    assert_close([scores[label] for label in classes], expected[-1], tolerance)


def _compute_class_score(label, multiclass, values, row_mask):
    margins = compute_class_margins(label, values)
    if len(margins) == 0:  # The class is no longer held.
        return np.full(row_mask.sum(), -np.inf)
    if multiclass == "ovr":
        return margins[0, row_mask]
    # As in scikit-learn: the vote count, plus a confidence term in (-1/3, 1/3).
    votes = (margins[:, row_mask] > 0).sum(axis=0)
    confidence = margins[:, row_mask].sum(axis=0)
    return votes + confidence / (3 * (np.abs(confidence) + 1))


def is_clear_winner(label, multiclass, values, tolerance):
    """Return, per row, whether `label` beats every other class by more than `tolerance`."""
    margins = compute_class_margins(label, values)
    if len(margins) == 0:
        return np.zeros(len(next(iter(values.values()))), dtype=bool)
    if multiclass == "ovr":
        margins = np.array(
            [margins[0] - value for (other_label, _), value in values.items() if other_label != label]
        )
    return (margins > tolerance).all(axis=0)


def assert_clear_winners_predicted(model, multiclass, rows, values_by_member, tolerance):
    """Assert that a class that wins in every member is predicted, as any voting or averaging implies."""
    predicted = np.asarray(model.predict_many(rows))
    for label in model.classes:
        wins = [is_clear_winner(label, multiclass, values, tolerance) for values in values_by_member]
        assert (predicted[np.all(wins, axis=0)] == label).all(), f"{label!r} wins, but is not predicted"


def assert_mixture_of_members(model, rows, values_by_member, tolerance):
    """Assert that an AutoSVC's pairwise values are the weighted sum of its members', minus the thresholds."""
    weights = [member.say for member in model.members if member.kernel != "additive"]

    def compute_kernel_terms(state):
        """Return the model's values without their additive terms and thresholds, and the bound on a value."""
        ensemble, encoded_rows = state.backend.ensemble, InputBatch(rows, state.encoder, is_query=True).rows
        limit = ensemble.max_decision_value
        values = ensemble.compute_decision_values(encoded_rows) + ensemble.copy_statistics().thresholds[:, -1]
        if ensemble.additive is not None:
            values -= (1 - sum(weights)) * ensemble.additive.compute_decision_values(encoded_rows).clip(
                -limit, limit
            )
        return {
            problem.key: problem.sign * values[:, problem.problem_index] for problem in state.list_problems()
        }, limit

    actual, limit = run_transaction(model, compute_kernel_terms)
    for positive, negative in values_by_member[0]:
        if all((positive, negative) in values for values in values_by_member):
            expected = weights @ np.clip(
                [values[positive, negative] for values in values_by_member], -limit, limit
            )
            is_same_order = (negative, positive) in actual
            assert_close(
                actual[negative, positive] if is_same_order else -actual[positive, negative],
                expected,
                tolerance,
            )


def assert_prediction_within_member_range(model, rows, values_by_member, tolerance):
    predicted = model.predict_many(rows)
    assert_close(
        predicted, predicted.clip(np.min(values_by_member, 0), np.max(values_by_member, 0)), tolerance
    )
