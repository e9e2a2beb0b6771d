"""Tests that, after `forget`, two histories that differ only in the erased sample give the same model."""

import itertools
import pickle
import struct

import pytest

from streamsvm import AutoSVC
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
    ErasureSetup,
    make_secret_sample,
    make_substitute_sample,
    train_with_sample,
)
from tests.guarantees.observations import QUERIES, assert_models_equivalent, observe_model
from tests.guarantees.streams import draw_samples, learn_sample, learn_samples

SECRETS = {"ordinary": [], "all_properties": SECRET_PROPERTIES} | {name: [name] for name in SECRET_PROPERTIES}

ONE_SETUP_PER_MODEL = ["SVC-mixed_features", "NuSVC", "LargeMarginClassifier", "SVR-standardize", "NuSVR"]
ONE_SETUP_PER_MODEL += ["OneClassSVM", "AutoSVC-160-balanced", "AutoSVR-160", "AutoDetector-160"]


def is_in_default_suite(setup_name, position_name, secret_name):
    pair = (position_name, secret_name)
    if setup_name in ["AutoSVC-640-balanced", "AutoDetector-640"]:
        return pair == ("held", "all_properties")
    if "640" in setup_name:
        return pair == ("evicted_first", "ordinary")
    if "Auto" in setup_name:
        return secret_name == "all_properties" or pair in [
            ("held", "ordinary"),
            ("evicted_first", "ordinary"),
        ]
    return (
        setup_name == "SVC-mixed_features" or secret_name == "all_properties" or pair == ("held", "ordinary")
    )


def iter_erasure_cases():
    for names in itertools.product(SETUPS, STREAM_POSITIONS, SECRETS):
        marks = [] if is_in_default_suite(*names) else [pytest.mark.long]
        yield pytest.param(*names, marks=marks)


def assert_equivalent_before_and_after_training(first, second, setup):
    assert_models_equivalent(first, second)
    assert_checkpoints_equivalent(first, second)
    later_samples = setup.draw_samples(first.window // 2, seed=1)
    assert_models_equivalent(learn_samples(first, later_samples), learn_samples(second, later_samples))
    assert_checkpoints_equivalent(first, second)


@pytest.mark.parametrize(("setup_name", "position_name", "secret_name"), list(iter_erasure_cases()))
def test_model_is_independent_of_erased_sample(setup_name, position_name, secret_name):
    setup = SETUPS[setup_name]
    position = STREAM_POSITIONS[position_name]
    properties = SECRETS[secret_name]
    if isinstance(setup.make_model(), AutoSVC) and not position.is_held:
        # Its eviction rule protects rare classes, so a sample with a unique label would stay held.
        properties = [name for name in properties if name != "unique_label"]
    first = train_with_sample(make_secret_sample(setup, properties), setup, position, id="secret", w=2.0)
    second = train_with_sample(make_substitute_sample(setup), setup, position, id="secret")
    assert first.held_ids() == second.held_ids()

    assert first.forget("secret") is position.is_held
    assert second.forget("secret") is position.is_held

    assert_equivalent_before_and_after_training(first, second, setup)
    assert first.certificate().kkt_violation <= 1e-5


@pytest.mark.parametrize("round_trip", [round_trip_checkpoint, round_trip_pickle])
@pytest.mark.parametrize("setup_name", ONE_SETUP_PER_MODEL)
def test_forget_after_load_erases_sample_evicted_before_save(setup_name, round_trip):
    setup = SETUPS[setup_name]
    position = STREAM_POSITIONS["evicted"]
    first = round_trip(
        train_with_sample(make_secret_sample(setup, ["unique_category"]), setup, position, id="secret")
    )
    second = round_trip(train_with_sample(make_substitute_sample(setup), setup, position, id="secret"))

    assert not first.forget("secret")
    assert not second.forget("secret")

    assert_equivalent_before_and_after_training(first, second, setup)


@pytest.mark.parametrize("setup_name", ONE_SETUP_PER_MODEL)
def test_forget_erases_sample_evicted_after_earlier_erasure(setup_name):
    setup = SETUPS[setup_name]
    position = STREAM_POSITIONS["held_first"]
    first = train_with_sample(make_secret_sample(setup, ["unique_feature"]), setup, position, id="secret")
    second = train_with_sample(make_substitute_sample(setup), setup, position, id="secret")
    for model in (first, second):
        assert model.forget(5)
        observe_model(model)
        learn_samples(model, setup.draw_samples(model.window // 4, seed=2))
        assert not model.forget("secret")

    assert_equivalent_before_and_after_training(first, second, setup)


@pytest.mark.parametrize("model_class", ALL_MODELS)
def test_model_is_independent_of_erased_only_sample(model_class):
    setup = ErasureSetup(lambda: model_class(window=40))
    first = setup.make_model()
    second = setup.make_model()
    learn_sample(first, make_secret_sample(setup, SECRET_PROPERTIES), id="secret")
    learn_sample(second, make_substitute_sample(setup), id="secret")

    assert first.forget("secret")
    assert second.forget("secret")

    assert_equivalent_before_and_after_training(first, second, setup)


@pytest.mark.parametrize("serialize", [serialize_checkpoint, pickle.dumps])
@pytest.mark.parametrize("setup_name", ONE_SETUP_PER_MODEL)
def test_serialized_model_contains_no_name_or_value_of_erased_sample(setup_name, serialize):
    setup = SETUPS[setup_name]
    sample = make_secret_sample(setup, SECRET_PROPERTIES)
    sample.x["c"] = 0.123456789
    secret_bytes = [b"secret", struct.pack("<d", sample.x["c"])]
    model = train_with_sample(sample, setup, STREAM_POSITIONS["held"], id="secret")
    assert all(pattern in serialize(model) for pattern in secret_bytes)

    model.forget("secret")

    assert not any(pattern in serialize(model) for pattern in secret_bytes)


@pytest.mark.parametrize("model_class", ALL_MODELS)
def test_forget_unknown_id_is_no_op_before_any_eviction(model_class):
    samples = draw_samples(model_class(), 70, has_mixed_features=True)
    model = learn_samples(model_class(), samples[:50])
    reference = learn_samples(model_class(), samples[:50])

    assert model.forget("never seen") is False

    assert_models_equivalent(model, reference)
    assert_checkpoints_equivalent(model, reference)
    assert_models_equivalent(learn_samples(model, samples[50:]), learn_samples(reference, samples[50:]))


def compute_decision_values(model):
    model.decision_many(QUERIES[:3])


@pytest.mark.parametrize("read_model", [serialize_checkpoint, pickle.dumps, compute_decision_values])
@pytest.mark.parametrize("setup_name", ONE_SETUP_PER_MODEL)
def test_save_or_predict_after_forget_does_not_affect_later_training(setup_name, read_model):
    setup = SETUPS[setup_name]
    model = train_with_sample(make_substitute_sample(setup), setup, STREAM_POSITIONS["held"], id="secret")
    reference = train_with_sample(make_substitute_sample(setup), setup, STREAM_POSITIONS["held"], id="secret")
    model.forget("secret")
    reference.forget("secret")

    read_model(model)

    later_samples = setup.draw_samples(20, seed=2)
    assert_models_equivalent(learn_samples(model, later_samples), learn_samples(reference, later_samples))
    assert_checkpoints_equivalent(model, reference)


@pytest.mark.parametrize("setup_name", ONE_SETUP_PER_MODEL)
def test_model_saved_after_forget_resumes_like_original(setup_name):
    setup = SETUPS[setup_name]
    model = train_with_sample(make_substitute_sample(setup), setup, STREAM_POSITIONS["held"], id="secret")
    model.forget("secret")

    loaded = round_trip_checkpoint(model)

    later_samples = setup.draw_samples(20, seed=2)
    assert_models_equivalent(learn_samples(model, later_samples), learn_samples(loaded, later_samples))
