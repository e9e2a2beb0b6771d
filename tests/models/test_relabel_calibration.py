"""Tests of a plain classifier's probabilities after `relabel`."""

import copy
import itertools

import numpy as np
import pytest

from streamsvm import SVC
from tests.guarantees.atomicity.test_every_line import interrupt_at_line
from tests.guarantees.checkpoints import read_stored_content, round_trip_checkpoint


def make_data(seed, count):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(count, 2))
    return X, (X[:, 0] + 0.5 * rng.normal(size=count) > 0.5).astype(int)


def train_model(X, y):
    model = SVC()
    model.learn_many(X, y)
    return model


def compute_log_loss(model):
    X, y = make_data(seed=1, count=1000)
    return -np.log(model.predict_proba_many(X)[np.arange(len(y)), y]).mean()


def test_probabilities_after_many_corrections_match_model_trained_on_correct_labels():
    X, y = make_data(seed=0, count=400)
    is_mislabelled = (y == 1) & (np.arange(len(y)) % 10 > 0)
    model = train_model(X, np.where(is_mislabelled, 0, y))
    for index in np.flatnonzero(is_mislabelled).tolist():
        model.relabel(index, 1)
    assert compute_log_loss(model) == pytest.approx(compute_log_loss(train_model(X, y)), rel=0.1)


def test_few_corrections_keep_calibration_and_are_counted_until_erasure():
    X, y = make_data(seed=0, count=400)
    model = train_model(X, y)
    model.relabel(0, 1 - int(y[0]))
    content = read_stored_content(round_trip_checkpoint(model))
    assert content["machines"][0]["is_calibrated"]
    assert content["tuning"]["relabelled_fraction"] > 0
    model.forget(0)
    assert read_stored_content(model)["tuning"]["relabelled_fraction"] == 0


@pytest.mark.long
@pytest.mark.parametrize("count", [20, 100], ids=["discards_calibration", "keeps_calibration"])
def test_relabel_is_atomic(count):
    X, y = make_data(seed=0, count=count)
    original = train_model(X, y)

    def correct_label(model):
        model.relabel(0, 1 - int(y[0]))

    def observe_model(model):
        content = model.__getstate__()["state"]
        svm = content["snapshots"][0]
        return svm["facts"][0, 0], svm["is_calibrated"], content["tuning"]["relabelled_fraction"]

    correct_label(corrected := copy.deepcopy(original))
    expected_states = {observe_model(original), observe_model(corrected)}
    for line_number in itertools.count():
        if not interrupt_at_line(line_number, correct_label, model := copy.deepcopy(original)):
            break
        assert observe_model(model) in expected_states, line_number
