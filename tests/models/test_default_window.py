"""Tests that the default window grows to hold a batch, and that an explicit `window` does not."""

import numpy as np
import pytest

from streamsvm import SVC, AutoSVC
from tests.guarantees.checkpoints import round_trip_checkpoint, round_trip_pickle

parametrize_round_trip = pytest.mark.parametrize("round_trip", [round_trip_checkpoint, round_trip_pickle])


def make_class_sorted_data(count):
    y = np.arange(count) * 5 // count
    X = np.random.default_rng(0).normal(size=(count, 2)) + 6 * y[:, None]
    return X, y


def test_default_window_grows_to_batch_size():
    X, y = make_class_sorted_data(10_000)
    model = SVC()
    assert model.window_ == 2000
    model.learn_many(X, y)
    assert model.n_samples == 10_000
    assert model.window == 2000
    assert model.window_ == 10_000
    assert np.mean(model.predict_many(X) == y) > 0.99


def test_autosvc_default_window_grows_beyond_batch_size():
    assert AutoSVC().window_ == 100_000
    model = AutoSVC(window=SVC().window)  # The smaller default window of the plain models.
    model.learn_many(*make_class_sorted_data(2100))
    assert model.window_ == 2625
    assert model.n_samples == 2100


def test_default_window_equals_largest_batch_size():
    X, y = make_class_sorted_data(2500)
    model = SVC()
    model.learn_many(X, y)
    model.learn_many(X[:2200], y[:2200])
    model.learn_one({0: 0.0, 1: 0.0}, 0)
    assert model.window_ == 2500
    assert model.n_samples == 2500


@parametrize_round_trip
def test_grown_window_is_serialized_and_can_grow_again(round_trip):
    model = SVC()
    model.learn_many(*make_class_sorted_data(2500))
    model = round_trip(model)
    assert model.window == 2000
    assert model.window_ == 2500
    model.learn_one({0: 0.0, 1: 0.0}, 0)
    assert model.n_samples == 2500
    model.learn_many(*make_class_sorted_data(2600))
    assert model.window_ == 2600


def test_mutating_other_parameter_preserves_grown_window():
    model = SVC()
    model.learn_many(*make_class_sorted_data(2500))
    model.mutate({"C": 2.0})
    assert model.n_samples == 2500


def test_rejected_batch_does_not_grow_window():
    X, y = make_class_sorted_data(2500)
    X[-1, 0] = np.inf
    model = SVC()
    with pytest.raises(ValueError, match="finite"):
        model.learn_many(X, y)
    assert model.window_ == 2000


@pytest.mark.parametrize(
    "round_trip", [lambda model: model, round_trip_checkpoint, round_trip_pickle, SVC.clone]
)
def test_explicit_window_never_grows(round_trip):
    model = round_trip(SVC(window=2000))
    model.learn_many(*make_class_sorted_data(2500))
    assert model.n_samples == 2000
    assert model.window_ == 2000


def test_default_window_of_clone_grows():
    model = SVC().clone()
    model.learn_many(*make_class_sorted_data(2500))
    assert model.n_samples == 2500
