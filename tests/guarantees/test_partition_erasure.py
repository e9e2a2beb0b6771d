"""Tests that a model with partition trees is independent of an erased sample."""

import pickle
import struct
from typing import NamedTuple

import pytest

from streamsvm import AutoSVC, AutoSVR
from tests.guarantees.checkpoints import (
    assert_checkpoints_equivalent,
    round_trip_checkpoint,
    serialize_checkpoint,
)
from tests.guarantees.partition_trees import (
    apply_config,
    assert_outputs_equal,
    assert_samples_partitioned,
    learn_batch,
    learn_stream,
    make_data,
)

SECRET_VALUE = 0.123456789


@pytest.fixture(autouse=True)
def use_small_config(monkeypatch):
    apply_config(monkeypatch)


class History(NamedTuple):
    """A stream with one row for each unit of time, and the index of the row that is erased."""

    params: dict
    row_count: int
    erased_index: int
    is_held: bool = True
    has_active_trees: bool = True


# With a window of 320, the anchor is 0 up to row 320, and then advances in steps of under 160.
HISTORIES = {
    "root_block": History({}, 330, 3),
    "leaf": History({}, 330, 320),
    "before_activation": History({}, 125, 3, has_active_trees=False),
    "before_first_anchor": History({"window": 320}, 315, 3),
    "next_root_block": History({"window": 320}, 315, 160),
    "held_before_anchor": History({"window": 320}, 340, 50),
    "held_after_anchor": History({"window": 320}, 340, 160),
    "evicted": History({"window": 320}, 340, 3, is_held=False),
    "evicted_after_second_anchor": History({"window": 320}, 520, 160, is_held=False),
    "max_age_held": History({"max_age": 300.0}, 400, 160),
    "max_age_held_before_anchor": History({"max_age": 300.0}, 400, 120),
    "max_age_expired": History({"max_age": 300.0}, 400, 3, is_held=False),
}
DEFAULT_CASES = {
    ("root_block", AutoSVC, learn_stream),
    ("leaf", AutoSVR, learn_batch),
    ("evicted", AutoSVR, learn_stream),
    ("max_age_expired", AutoSVC, learn_batch),
}


def iter_cases():
    for name in HISTORIES:
        for model_class in (AutoSVC, AutoSVR):
            for learn in (learn_stream, learn_batch):
                marks = [] if (name, model_class, learn) in DEFAULT_CASES else [pytest.mark.long]
                yield pytest.param(name, model_class, learn, marks=marks)


def train_model(model_class, history, learn, has_secret):
    rows, targets = make_data(model_class, history.row_count)
    if has_secret:
        rows[history.erased_index] = {
            "secret feature": 3.0,
            "b": 1e6,
            "a": SECRET_VALUE,
            "shop": "secret shop",
        }
        # A sample with a unique label is protected from eviction.
        label = 7 if history.is_held else (targets[history.erased_index] + 1) % 3
        targets[history.erased_index] = label if model_class is AutoSVC else 1e4
    model = model_class(tol=1e-9, **history.params)
    return learn(model, rows, targets, t=list(range(history.row_count)))


@pytest.fixture
def fit_small_batches(monkeypatch):
    """Make `learn_many` fit each batch of these tests at once."""
    monkeypatch.setattr("streamsvm.models.auto.backend.is_batch_sized", lambda *_: True)


@pytest.mark.usefixtures("fit_small_batches")
@pytest.mark.parametrize(("history_name", "model_class", "learn"), list(iter_cases()))
def test_model_is_independent_of_erased_sample(history_name, model_class, learn):
    history = HISTORIES[history_name]
    models = [train_model(model_class, history, learn, has_secret) for has_secret in (True, False)]
    for model in models:
        assert model.forget(history.erased_index) is history.is_held

    assert_checkpoints_equivalent(*models)
    assert_outputs_equal(*models)
    if history.has_active_trees:
        assert_samples_partitioned(models[0])
    for content in (serialize_checkpoint(models[0]), pickle.dumps(models[0])):
        assert b"secret" not in content
        assert struct.pack("<d", SECRET_VALUE) not in content

    models.append(round_trip_checkpoint(models[0]))
    for model in models:
        times = range(history.row_count, history.row_count + 30)
        learn_stream(model, *make_data(model_class, 30, seed=2), t=times)
    for model in models[1:]:
        assert_outputs_equal(models[0], model)
        assert_checkpoints_equivalent(models[0], model)
    assert models[0].certificate().kkt_violation <= 1e-9
