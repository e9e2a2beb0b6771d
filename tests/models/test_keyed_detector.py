"""Tests of `AutoDetector(by=...)`."""

import copy
import itertools
import pickle

import numpy as np
import pandas as pd
import pytest

from streamsvm import AutoDetector
from tests.guarantees.atomicity.test_every_line import interrupt_at_line
from tests.guarantees.checkpoints import assert_checkpoints_equivalent, round_trip_checkpoint

LEVELS = np.array([10.0, 20.0, 30.0, 40.0, 50.0, 60.0])
QUERIES = [{"host": host, "cpu": cpu, "disk": 1.0} for host in ("h0", "h3", "new") for cpu in (11.0, 42.0)]


def make_samples(step_count, seed=0):
    noise = np.random.default_rng(seed).normal(size=(step_count, len(LEVELS), 2))
    return [
        {"host": f"h{host}", "cpu": LEVELS.item(host) + cpu, "disk": disk}
        for step in noise.tolist()
        for host, (cpu, disk) in enumerate(step)
    ]


def train_model(samples, **params):
    model = AutoDetector(by="host", tol=1e-9, **params)
    for x in samples:
        model.learn_one(x)
    return model


@pytest.fixture(scope="module")
def trained_model():
    return train_model(make_samples(30))


def test_value_of_another_key_is_anomalous(trained_model):
    x = {"host": "h0", "cpu": 40.0, "disk": 0.0}
    assert trained_model.score_one(x) > 3
    assert trained_model.score_one(x | {"host": "h3"}) < 1
    explanation = trained_model.explain_one(x)
    assert next(iter(explanation)) == "cpu"
    assert explanation.baseline + sum(explanation.values()) == pytest.approx(trained_model.score_one(x))
    assert trained_model.certificate().kkt_violation <= 1e-8


def test_new_key_uses_other_keys_as_prior(trained_model):
    model = copy.deepcopy(trained_model)
    x = {"host": "new", "cpu": 33.0, "disk": 0.0}
    assert model.score_one(x) < 1 < 3 < model.score_one(x | {"cpu": 500.0})
    model.learn_one(x)
    assert model.score_one(x | {"cpu": 34.0}) < 1 < 3 < model.score_one(x | {"cpu": 55.0})


@pytest.mark.long
def test_keys_of_several_features_may_have_different_units():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"host": np.repeat([1, 2, 3], 2).tolist() * 60, "metric": ["load", "bytes"] * 180})
    frame["value"] = np.where(frame.metric == "load", 0.01, 1e6) * rng.normal(50, 1, len(frame))
    model = AutoDetector(by=["host", "metric"])
    model.learn_many(frame)
    queries = pd.DataFrame({"host": 2, "metric": ["load", "bytes"] * 2, "value": [0.5, 5e7, 0.65, 6.5e7]})
    scores = model.score_many(queries)
    assert (scores > 2.5).tolist() == [False, False, True, True]
    assert scores.tolist() == pytest.approx([model.score_one(x) for x in queries.to_dict("records")])
    assert model.score_one({"host": "2", "metric": "load", "value": 0.65}) == pytest.approx(scores[2])


def test_small_batch_matches_learn_one(trained_model):
    samples = make_samples(30)
    model = train_model(samples[:120])
    model.learn_many(samples[120:])
    assert model.score_many(QUERIES) == pytest.approx(trained_model.score_many(QUERIES), abs=1e-6)


@pytest.mark.parametrize("restore", [round_trip_checkpoint, lambda model: pickle.loads(pickle.dumps(model))])
def test_restored_model_continues_like_original(trained_model, restore):
    models = [copy.deepcopy(trained_model), restore(trained_model)]
    assert models[1].score_many(QUERIES) == pytest.approx(trained_model.score_many(QUERIES), abs=1e-6)
    for model in models:
        model.learn_many(make_samples(10, seed=1))
    assert models[1].score_many(QUERIES) == pytest.approx(models[0].score_many(QUERIES), abs=1e-6)
    assert models[1].window_ == 250_000


@pytest.mark.parametrize("position", [5, 100], ids=["evicted", "held"])
def test_forget_erases_sample_and_its_key(position):
    samples = make_samples(20)
    models = []
    for secret in ({"host": "secret", "cpu": 1e6, "other": 2.0}, {"host": "h0", "cpu": 12.0, "disk": 0.0}):
        model = train_model([*samples[:position], secret, *samples[position:]], window=80)
        assert model.forget(position) == (position == 100)
        assert b"secret" not in pickle.dumps(model)
        models.append(model)
    assert_checkpoints_equivalent(*models)
    assert models[0].score_many(QUERIES) == pytest.approx(models[1].score_many(QUERIES), abs=1e-9)


def test_model_is_usable_after_all_samples_are_erased():
    model = train_model(make_samples(6))
    model.forget_many(model.held_ids())
    assert model.score_one(QUERIES[0]) == 0
    model.learn_many(make_samples(15))
    assert model.score_one(QUERIES[1]) > 3


@pytest.mark.parametrize("params", [{"window": 30}, {"max_age": 30}])
def test_idle_key_leaves_with_its_samples(params):
    model = AutoDetector(by="host", **params)
    for time, x in enumerate([{"host": "idle", "cpu": 1.0}, *make_samples(10)]):
        model.learn_one(x, t=time)
    assert b"idle" not in pickle.dumps(model)
    assert set(model.support().ids) <= set(model.held_ids())


def test_smaller_window_applies_to_store_and_members(trained_model):
    model = trained_model.clone({"window": 60}, include_attributes=True)
    assert model.n_samples == 60
    assert model.score_one(QUERIES[1]) > 3
    assert [member.window for member in model.members] == [60, 60]


@pytest.mark.parametrize("x", [{"cpu": 1.0}, {"host": "h0", "cpu": np.inf}], ids=["no key", "infinity"])
def test_invalid_row_is_rejected_without_change(trained_model, x):
    model = copy.deepcopy(trained_model)
    for method in (model.score_one, model.learn_one):
        with pytest.raises(ValueError, match=r"host|cpu"):
            method(x)
    assert_checkpoints_equivalent(model, trained_model)


@pytest.mark.parametrize(
    ("row_count", "line_step"),
    [(1, 211), pytest.param(1, 5, marks=pytest.mark.long), pytest.param(3, 11, marks=pytest.mark.long)],
)
def test_learning_is_atomic_under_interrupts(row_count, line_step):
    original = train_model(make_samples(15), window=80)
    samples = make_samples(1, seed=1)[:row_count]

    def learn_samples(model):
        model.learn_one(samples[0]) if row_count == 1 else model.learn_many(samples)

    def observe_state(model):
        return model.held_ids(), round(model.score_one(QUERIES[0]), 5)

    finished = copy.deepcopy(original)
    learn_samples(finished)
    expected_states = observe_state(original), observe_state(finished)
    for line_number in itertools.count(step=line_step):
        model = copy.deepcopy(original)
        if not interrupt_at_line(line_number, learn_samples, model):
            break
        assert observe_state(model) in expected_states, line_number
    assert line_number > 100
