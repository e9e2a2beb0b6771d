"""Tests of erasing several samples in one call, by owner or by a list of ids."""

import pickle

import pytest

from streamsvm import SVC
from tests.guarantees.checkpoints import (
    assert_checkpoints_equivalent,
    round_trip_checkpoint,
    round_trip_pickle,
    serialize_checkpoint,
)
from tests.guarantees.erasure_cases import (
    ALL_MODELS,
    SECRET_PROPERTIES,
    SETUPS,
    STREAM_POSITIONS,
    make_secret_sample,
    make_substitute_sample,
    train_with_sample,
)
from tests.guarantees.observations import assert_models_equivalent
from tests.guarantees.streams import build_learn_many_arguments, draw_samples, learn_sample, learn_samples

OWNERS = ["secret customer", ("shop", 2), 7, None] * 8

parametrize_model_class = pytest.mark.parametrize("model_class", ALL_MODELS)


def list_ids_without_owners(*owners):
    return [index for index, owner in enumerate(OWNERS) if owner not in owners]


def learn_one_with_owners(model):
    for sample, owner in zip(draw_samples(model, len(OWNERS)), OWNERS, strict=True):
        learn_sample(model, sample, owner=owner)
    return model


def learn_many_with_owners(model):
    model.learn_many(*build_learn_many_arguments(draw_samples(model, len(OWNERS))), owners=OWNERS)
    return model


@parametrize_model_class
@pytest.mark.parametrize("train", [learn_one_with_owners, learn_many_with_owners])
def test_forget_owner_removes_exactly_that_owners_samples(model_class, train):
    model = train(model_class())
    assert model.forget(owner="secret customer") is True
    assert model.held_ids() == list_ids_without_owners("secret customer")
    assert model.forget(owner="secret customer") is False
    assert model.forget(owner="unknown owner") is False
    assert model.held_ids() == list_ids_without_owners("secret customer")


def test_owners_and_ids_are_separate_namespaces():
    model = learn_one_with_owners(SVC())
    assert not model.forget("secret customer")
    assert not model.forget(owner=3)
    assert model.forget(owner=7)
    assert model.held_ids() == list_ids_without_owners(7)


def test_learn_many_rejects_too_few_owners():
    model = SVC()
    with pytest.raises(ValueError, match="owners"):
        model.learn_many([[0.0], [1.0]], ["off", "on"], owners=["one"])
    assert model.held_ids() == []


def test_relabel_and_mutate_preserve_owners():
    model = learn_one_with_owners(SVC())
    model.relabel(0, "another class")
    model.mutate({"C": 3.0})
    assert model.forget(owner="secret customer")
    assert model.held_ids() == list_ids_without_owners("secret customer")


@parametrize_model_class
@pytest.mark.parametrize("round_trip", [round_trip_checkpoint, round_trip_pickle])
def test_serialization_preserves_owners(model_class, round_trip):
    model = round_trip(learn_one_with_owners(model_class()))
    assert model.forget(owner=("shop", 2))
    assert model.forget(owner=7)
    assert model.held_ids() == list_ids_without_owners(("shop", 2), 7)


@parametrize_model_class
@pytest.mark.parametrize("serialize", [serialize_checkpoint, pickle.dumps])
def test_owner_is_not_serialized_after_its_samples_are_erased(model_class, serialize):
    erased_by_owner = learn_one_with_owners(model_class())
    erased_by_id = learn_one_with_owners(model_class())
    assert b"secret customer" in serialize(erased_by_owner)

    erased_by_owner.forget(owner="secret customer")
    erased_by_id.forget_many(range(0, len(OWNERS), 4))

    assert b"secret customer" not in serialize(erased_by_owner)
    assert b"secret customer" not in serialize(erased_by_id)


@pytest.mark.parametrize("position_name", ["held_first", "evicted"])
@pytest.mark.parametrize(
    "setup_name", ["SVC-mixed_features", "SVR", "OneClassSVM-standardize", "AutoSVR-160"]
)
def test_model_is_independent_of_erased_owner(setup_name, position_name):
    setup = SETUPS[setup_name]
    position = STREAM_POSITIONS[position_name]
    first = train_with_sample(
        make_secret_sample(setup, SECRET_PROPERTIES), setup, position, owner="one customer"
    )
    second = train_with_sample(make_substitute_sample(setup), setup, position, owner="another")

    assert first.forget(owner="one customer") is position.is_held
    assert second.forget(owner="another") is position.is_held

    assert_models_equivalent(first, second)
    assert_checkpoints_equivalent(first, second)


@parametrize_model_class
def test_forget_many_returns_count_of_held_ids(model_class):
    model = model_class(window=20)
    samples = draw_samples(model, 30)
    learn_samples(model, samples[:28])
    learn_sample(model, samples[28], id="two samples")
    learn_sample(model, samples[29], id="two samples")

    assert model.forget_many([0, 15, 16, "two samples", "never seen"]) == 3

    assert model.held_ids() == [*range(10, 15), *range(17, 28)]
    assert model.forget_many([]) == 0


@parametrize_model_class
def test_forget_many_matches_repeated_forget(model_class):
    samples = draw_samples(model_class(), 50, has_mixed_features=True)
    batch_erased = learn_samples(model_class(tol=1e-9), samples)
    individually_erased = learn_samples(model_class(tol=1e-9), samples)
    ids = [0, 31, 7, 49]

    assert batch_erased.forget_many(ids) == len(ids)
    assert all(individually_erased.forget(id) for id in ids)

    assert_models_equivalent(batch_erased, individually_erased)
    assert_checkpoints_equivalent(batch_erased, individually_erased)


def test_forget_many_erases_evicted_sample():
    setup = SETUPS["SVC-mixed_features"]
    first = train_with_sample(
        make_secret_sample(setup, SECRET_PROPERTIES), setup, STREAM_POSITIONS["evicted"], id="secret"
    )
    second = train_with_sample(make_substitute_sample(setup), setup, STREAM_POSITIONS["evicted"], id="secret")

    assert first.forget_many(["secret"]) == 0
    assert second.forget_many(["secret"]) == 0

    assert_models_equivalent(first, second)
    assert_checkpoints_equivalent(first, second)
