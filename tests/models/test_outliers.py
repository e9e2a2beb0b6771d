"""Tests that an extreme feature value or target has no lasting effect on a model."""

import numpy as np
import pytest

from streamsvm import SVC, SVR, AutoSVR
from tests.guarantees.checkpoints import assert_checkpoints_equivalent
from tests.guarantees.observations import assert_models_equivalent
from tests.guarantees.streams import draw_samples, learn_sample, learn_samples


def test_stored_scaling_does_not_leak_erased_value():
    samples = draw_samples(SVC(), 1500)
    models = []
    for value in (0.25, 1.75):
        samples[1].x["a"] = value
        model = learn_samples(SVC(standardize=True, tol=1e-9), samples)
        model.forget(1)
        models.append(model)
    assert_checkpoints_equivalent(*models)


@pytest.mark.parametrize("standardize", [False, True])
def test_accuracy_recovers_after_outlier_is_erased(standardize):
    X = np.random.default_rng(0).normal(size=(900, 3))
    y = X[:, 0] + X[:, 1] ** 2 > 1
    model = SVC(standardize=standardize)
    for row in range(400):
        model.learn_one(dict(enumerate(X[row])), y[row])
        if row == 200:
            model.learn_one({0: 1e9, 1: 0.0, 2: 0.0}, True, id="outlier")
    model.forget("outlier")
    assert np.mean(model.predict_many(X[400:]) == y[400:]) > 0.92


def train_with_outlier_target(model, target):
    """Learn 200 samples, of which the second has the given `target`. The model may reject that sample."""
    samples = draw_samples(model, 200)
    learn_sample(model, samples[0])
    try:
        model.learn_one(samples[1].x, target, id="huge")
    except ValueError:
        assert model.held_ids() == [0]
    return learn_samples(model, samples[2:])


@pytest.mark.parametrize("target", [1e12, 2.0**63, 3.4e38])
@pytest.mark.parametrize("model_class", [SVR, AutoSVR])
def test_regressor_stays_optimal_with_outlier_target(model_class, target):
    model = train_with_outlier_target(model_class(), target)
    assert model.certificate().kkt_violation < 1e-2
    model.forget("huge")
    assert model.certificate().kkt_violation < 1e-5
    errors = [abs(model.predict_one(x) - y) for x, y in draw_samples(model, 100, seed=1)]
    assert np.mean(errors) < 0.55


@pytest.mark.parametrize("target", [1e12, 2.0**63, 3.4e38])
def test_svr_solution_is_independent_of_outlier_target_magnitude(target):
    """The outlier's multiplier is at its bound in both models, so their solutions are equal."""
    model = train_with_outlier_target(SVR(), target)
    if "huge" in model.held_ids():
        assert_models_equivalent(model, train_with_outlier_target(SVR(), 1e3))
