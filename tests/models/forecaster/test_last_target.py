"""Tests that `AutoSVR` matches the no-change baseline on a series, through a member with a window of 1."""

import numpy as np

from streamsvm import AutoSVR


def evaluate_prequentially(targets):
    model = AutoSVR()
    errors = []
    for x, y in zip(np.random.default_rng(1).normal(size=len(targets)), targets, strict=True):
        errors.append(abs(model.predict_one({"noise": x}) - y))
        model.learn_one({"noise": x}, y)
    return model, np.array(errors)


def has_last_target_member(model):
    return any(member.window == 1 for member in model.members)


def test_autosvr_matches_no_change_baseline_on_random_walk_and_stays_exact():
    walk = 100 + np.random.default_rng(0).normal(size=500).cumsum()
    model, errors = evaluate_prequentially(walk)
    assert errors[1:].mean() < 1.1 * np.abs(np.diff(walk)).mean()
    assert has_last_target_member(model)
    assert model.certificate().kkt_violation <= 1e-6
    assert model.forget(499)
    assert abs(model.predict_one({"noise": 0.0}) - walk[498]) < 0.5


def test_independent_targets_do_not_activate_last_target_member():
    model, _ = evaluate_prequentially(np.random.default_rng(0).normal(size=200))
    assert not has_last_target_member(model)


def test_target_sorted_batch_does_not_activate_last_target_member():
    X = np.sort(np.random.default_rng(0).random(600))[:, None]
    model = AutoSVR()
    model.learn_many(X, 10 * X[:, 0])
    assert not has_last_target_member(model)
