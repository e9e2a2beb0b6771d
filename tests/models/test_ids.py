"""Tests of explicit integer ids that collide with the default ids, which are arrival numbers."""

import pytest

from streamsvm import SVC, SVR, AutoSVC, OneClassSVM
from tests.guarantees.checkpoints import round_trip_checkpoint, round_trip_pickle
from tests.guarantees.streams import draw_samples, learn_sample, learn_samples


def train_with_colliding_id(model):
    """Learn 20 samples with default ids, and then one with the explicit id 7."""
    samples = draw_samples(model, 21)
    learn_samples(model, samples[:20])
    learn_sample(model, samples[20], id=7)
    return model


@pytest.mark.parametrize("model_class", [SVC, SVR, OneClassSVM, AutoSVC])
def test_explicit_id_is_not_treated_as_arrival_number(model_class):
    model = train_with_colliding_id(model_class())
    assert model.forget(7)
    assert model.n_samples == 20
    assert not model.forget(7)
    assert model.n_samples == 20


def test_forget_erases_sample_with_explicit_id():
    model = train_with_colliding_id(SVC(gamma=0.3))
    model.forget(7)
    reference = learn_samples(SVC(gamma=0.3), draw_samples(model, 20))
    assert model.decision_one({"a": 0.1, "b": 3.0}) == pytest.approx(
        reference.decision_one({"a": 0.1, "b": 3.0}), abs=1e-4
    )


def test_relabel_changes_only_sample_with_explicit_id():
    model = train_with_colliding_id(SVC())
    model.relabel(7, "a class of its own")
    model.forget(7)
    assert model.n_samples == 20
    assert "a class of its own" not in model.classes


@pytest.mark.parametrize("round_trip", [lambda model: model, round_trip_checkpoint, round_trip_pickle])
def test_forgetting_all_held_ids_empties_model_with_colliding_ids(round_trip):
    model = round_trip(train_with_colliding_id(SVC()))
    assert all(model.forget(id) for id in model.held_ids())
    assert model.n_samples == 0
