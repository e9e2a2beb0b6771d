"""Tests that raise KeyboardInterrupt while an update changes the partition trees."""

import contextlib
import copy
import sys

import numpy as np
import pytest

from streamsvm import AutoSVC, AutoSVR
from streamsvm.models.auto.backend import EnsembleBackend
from streamsvm.models.auto.partition.forest import Forest
from streamsvm.models.auto.partition.member import PartitionMember
from streamsvm.models.auto.partition.tree import Tree
from tests.guarantees.atomicity.test_every_line import PACKAGE_DIRECTORY, interrupt_at_line
from tests.guarantees.checkpoints import assert_checkpoints_equivalent
from tests.guarantees.partition_trees import (
    apply_config,
    assert_outputs_equal,
    get_trained_model,
    learn_stream,
    make_data,
)

WINDOW = 320

# The number of rows to learn first, and the method whose next call marks the update that is interrupted.
EVENTS = {
    "store_creation": (119, EnsembleBackend, "_attach_store"),
    "activation": (150, EnsembleBackend, "_update_partition_activity"),
    "split": (200, Tree, "split_leaf"),
    "tuning": (200, Forest, "set_kernel"),
    "next_trees": (290, Forest, "__init__"),
    "anchor_change": (WINDOW, PartitionMember, "learn_new_samples"),
}
parametrize_interrupt_count = pytest.mark.parametrize(
    "interrupt_count", [3, pytest.param(40, marks=pytest.mark.long)]
)


@pytest.fixture(autouse=True)
def use_small_config(monkeypatch):
    apply_config(monkeypatch)


class EventReachedError(Exception):
    """Raised in place of the method that marks an event."""


def find_event_row(model, rows, targets, owner, method_name):
    """Return the index of the first of `rows` whose update calls the method. `model` learns the others."""

    def raise_event(*_):
        raise EventReachedError

    start = model.n_samples
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method_name, raise_event)
        for index in range(start, len(rows)):
            try:
                model.learn_one(rows[index], targets[index])
            except EventReachedError:
                return index
    raise AssertionError(f"no update called {method_name}")


def count_lines(call, model):
    """Run `call(model)`, and return the number of lines of the package that it executes."""
    line_count = 0

    def trace(frame, event, argument):
        nonlocal line_count
        line_count += event == "line"
        return trace if frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY) else None

    with contextlib.ExitStack() as stack:
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(trace)
        call(model)
    return line_count


def assert_atomic(make_model, call, interrupt_count):
    """Interrupt `call` at evenly spaced lines. Each model must equal the one before or after the call."""
    before, after = make_model(), make_model()
    line_count = count_lines(call, after)
    # A checkpoint omits the leaves that are not solved yet. `certificate` solves them all.
    for model in (before, after):
        model.certificate()
    for line_number in np.linspace(0, line_count, interrupt_count + 2, dtype=int)[1:-1].tolist():
        model = make_model()
        assert interrupt_at_line(line_number, call, model)
        if model.held_ids() != after.held_ids():
            assert model.certificate().kkt_violation <= model.tol
            assert_checkpoints_equivalent(model, before)
            call(model)
        assert model.certificate().kkt_violation <= model.tol
        assert_checkpoints_equivalent(model, after)
    assert_outputs_equal(model, after)


@parametrize_interrupt_count
@pytest.mark.parametrize("model_class", [AutoSVC, pytest.param(AutoSVR, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "event",
    [
        "store_creation",
        "split",
        "tuning",
        "anchor_change",
        *(pytest.param(name, marks=pytest.mark.long) for name in ("activation", "next_trees")),
    ],
)
def test_learn_one_is_atomic(event, model_class, interrupt_count):
    row_count, owner, method_name = EVENTS[event]
    rows, targets = make_data(model_class, 400)
    original = get_trained_model(model_class, row_count, WINDOW)
    index = find_event_row(copy.deepcopy(original), rows, targets, owner, method_name)
    # A copy has no tuning in progress, so each model learns the last rows before the event by itself.
    start = max(index - 4, row_count)
    learn_stream(original, rows[row_count:start], targets[row_count:start])
    assert_atomic(
        lambda: learn_stream(copy.deepcopy(original), rows[start:index], targets[start:index]),
        lambda model: model.learn_one(rows[index], targets[index]),
        interrupt_count,
    )


@pytest.mark.long
@pytest.mark.parametrize("row_count", [30, 500], ids=["row_by_row", "fitted_at_once"])
def test_learn_many_across_anchor_change_is_atomic(row_count):
    rows, targets = make_data(AutoSVR, row_count, seed=2)
    assert_atomic(
        lambda: get_trained_model(AutoSVR, 300, WINDOW),
        lambda model: model.learn_many(rows, targets),
        interrupt_count=6,
    )


@pytest.mark.long
def test_interrupted_refit_after_erasure_is_repeated():
    def make_model():
        model = get_trained_model(AutoSVR, 300, WINDOW)
        model.forget(3)
        return model

    assert_atomic(make_model, AutoSVR.certificate, interrupt_count=6)
