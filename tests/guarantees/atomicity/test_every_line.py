"""Tests that raise KeyboardInterrupt at each line of a call that resizes a model's arrays.

Randomly timed signals rarely hit those lines.
"""

import itertools
import pickle
import sys
from pathlib import Path

import pytest

import streamsvm
from streamsvm import SVC, AutoSVC
from streamsvm.core.update import batch
from streamsvm.core.update.driver import UpdateDriver
from tests.cases import mark_long
from tests.oracle import make_blobs

PACKAGE_DIRECTORY = str(Path(streamsvm.__file__).parent)


def run_with_line_callback(on_line, call, model):
    """Run `call(model)`, and call `on_line(frame)` before each executed line of the package."""

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY):
            return None
        if event == "line":
            on_line(frame)
        return trace

    previous_trace = sys.gettrace()
    sys.settrace(trace)
    try:
        call(model)
    finally:
        sys.settrace(previous_trace)


def interrupt_at_line(line_number, call, model):
    """Run `call(model)`, and raise KeyboardInterrupt after `line_number` executed lines of the package.

    Return whether the call ran long enough to be interrupted.
    """
    line_counter = itertools.count()

    def raise_at_line(frame):
        if next(line_counter) == line_number:
            raise KeyboardInterrupt

    try:
        run_with_line_callback(raise_at_line, call, model)
    except KeyboardInterrupt:
        return True
    return False


def list_first_and_last_executions(call, model):
    """Return the `line_number` of the first and of the last execution of each source line in the call."""
    locations = []
    run_with_line_callback(
        lambda frame: locations.append((frame.f_code.co_filename, frame.f_lineno)), call, model
    )
    executions = list(zip(locations, itertools.count()))
    return sorted({*dict(executions).values(), *dict(reversed(executions)).values()})


def learn_new_class_and_feature(model):
    model.learn_one({0: 0.5, "new": 2.0}, 7)


def observe_model(model):
    x = {0: 0.4, 1: -0.2, "new": 1.0}
    decision = model.decision_one(x)
    decision_values = [*decision.values()] if isinstance(decision, dict) else [decision]
    return model.held_ids(), model.classes, [*decision_values, *model.predict_proba_one(x).values()]


def assert_atomic_at_every_line(make_model, call, is_exhaustive):
    """Interrupt each source line at its first and last execution or, if `is_exhaustive`, at every one."""
    call(updated_model := make_model())
    before, after = observe_model(make_model()), observe_model(updated_model)
    line_numbers = itertools.count() if is_exhaustive else list_first_and_last_executions(call, make_model())
    for line_number in line_numbers:
        model = make_model()
        if not interrupt_at_line(line_number, call, model):
            break
        ids, classes, values = observe_model(model)
        expected = after if ids == after[0] else before
        assert (ids, classes, values) == (*expected[:2], pytest.approx(expected[2], abs=1e-5)), line_number
    assert line_number > 100


# An AutoSVC starts a tuning at sample 32, runs its last steps at 36, and replaces a member at 37.
@pytest.mark.parametrize(
    ("model_class", "count", "is_exhaustive"),
    [
        (SVC, 31, False),
        (AutoSVC, 47, False),
        mark_long(SVC, 31, True),
        *(mark_long(AutoSVC, count, True) for count in (31, 35, 36, 47)),
    ],
)
def test_learn_one_with_new_class_is_atomic(model_class, count, is_exhaustive):
    original = model_class()
    original.learn_many(*make_blobs(0, count, n_classes=3))
    pickled_model = pickle.dumps(original)
    assert_atomic_at_every_line(
        lambda: pickle.loads(pickled_model), learn_new_class_and_feature, is_exhaustive
    )


@pytest.mark.parametrize(
    ("class_weight", "is_exhaustive"),
    [("balanced", False), mark_long("balanced", True), mark_long(None, True)],
)
def test_small_batch_on_linear_solver_is_atomic_without_savepoint(class_weight, is_exhaustive, monkeypatch):
    monkeypatch.setattr(batch, "LARGE_MODEL_SAMPLES", 20)
    X, y = make_blobs(0, 35, spread=2.0)
    original = SVC(kernel="linear", solver="linear", window=30, class_weight=class_weight)
    original.learn_many(X[:30], y[:30])
    pickled_model = pickle.dumps(original)

    def make_model_with_path():
        model = pickle.loads(pickled_model)
        for rows in (slice(30, 31), slice(31, 33)):
            model.learn_many(X[rows], y[rows])
        return model

    monkeypatch.setattr(
        UpdateDriver, "save_full_state", lambda driver: pytest.fail("a savepoint was created")
    )
    assert_atomic_at_every_line(
        make_model_with_path, lambda model: model.learn_many(X[33:], 1 - y[33:]), is_exhaustive
    )
