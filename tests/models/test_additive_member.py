"""AutoSVC's additive member equals scikit-learn's ridge regression, and improves noisy tables."""

import dataclasses
import pickle

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss

from streamsvm import AutoSVC
from streamsvm.core import ARRIVAL, LeastSquaresSVM
from streamsvm.models.auto.config import AdditiveConfig
from streamsvm.models.base import run_transaction
from tests.guarantees.partition_trees import SMALL_CONFIG, apply_config, learn_stream, make_data
from tests.oracle import learn_rows


def get_additive_member(model):
    return run_transaction(model, lambda state: state.backend.additive_member)


def get_additive_weight(model):
    (weight,) = (member.say for member in model.members if member.kernel == "additive")
    return weight


def fit_ridge(features, codes, weights, n_classes, ridge):
    return Ridge(ridge, fit_intercept=False).fit(features, np.eye(n_classes)[codes], weights)


def assert_matches_ridge_regression(model):
    """Compare the member with a batch fit, and return the arrival numbers of its samples."""
    member = get_additive_member(model)
    references = member.list_samples()
    positions, codes, weights = member._read_samples(references)
    actual = member.get_svm().coefficients
    features = member.basis.compute_features(positions)
    expected = fit_ridge(features, codes, weights, len(actual), member.parameters.ridge).coef_
    np.testing.assert_allclose(actual, expected, atol=1e-8)
    return references[:, ARRIVAL].tolist()


def make_noisy_table(row_count, seed):
    """Return rows, labels and true probabilities. The log odds are a sum of effects of single columns."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 8))
    probabilities = expit(0.6 * X[:, :4].sum(axis=1) + 0.8 * np.abs(X[:, 4]) - 2.5)
    return X, rng.random(row_count) < probabilities, probabilities


@pytest.mark.parametrize("options", [{"window": 70}, {"window": 200}, {"max_age": 150}], ids=str)
def test_stream_with_evictions_new_class_and_relabelling_stays_optimal(monkeypatch, options):
    additive = AdditiveConfig(updates_per_solve=150, max_removals_per_update=8)
    apply_config(monkeypatch, dataclasses.replace(SMALL_CONFIG, additive=additive))
    rows, labels = make_data(AutoSVC, 480)
    labels[300::9] = [7] * 20
    weights = np.random.default_rng(0).uniform(0.1, 5, 480).tolist()
    times = [index + 40 * (index >= 350) for index in range(480)]
    model = AutoSVC(**options)
    for start in range(0, 480, 40):
        part = slice(start, start + 40)
        learn_stream(model, rows[part], labels[part], w=weights[part], t=times[part])
        assert assert_matches_ridge_regression(model) == model.held_ids()
    model.relabel(479, 7)
    assert_matches_ridge_regression(model)
    assert model.certificate().kkt_violation <= model.tol


def test_large_window_is_subsampled_alike_after_loading(monkeypatch):
    apply_config(monkeypatch, dataclasses.replace(SMALL_CONFIG, additive=AdditiveConfig(max_samples=100)))
    rows, labels = make_data(AutoSVC, 550)
    model = AutoSVC()
    model.learn_many(rows[:500], labels[:500])
    learn_stream(model, rows[500:], labels[500:])
    arrivals = assert_matches_ridge_regression(model)
    assert 80 < len(arrivals) < 140
    assert assert_matches_ridge_regression(pickle.loads(pickle.dumps(model))) == arrivals


def test_held_out_scores_match_refits():
    rng = np.random.default_rng(0)
    features, codes, weights = rng.random((30, 6)), rng.integers(3, size=30), rng.uniform(0.5, 2, 30)
    actual = LeastSquaresSVM(features, codes, weights, 3, 0.7).compute_held_out_scores(
        features, codes, weights
    )
    for index in range(0, 30, 7):
        reference = fit_ridge(features, codes, weights * (np.arange(30) != index), 3, 0.7)
        np.testing.assert_allclose(actual[index], reference.predict(features[[index]])[0], atol=1e-10)


def test_certificate_detects_wrong_coefficients():
    model = AutoSVC()
    learn_rows(model, *make_noisy_table(60, seed=0)[:2])
    assert model.certificate().kkt_violation <= model.tol
    get_additive_member(model).get_svm().coefficients[0, 1] += 0.01
    assert model.certificate().kkt_violation > 1e-3


@pytest.mark.parametrize("learn", [learn_rows, AutoSVC.learn_many])
def test_noisy_table_gets_nearly_optimal_log_loss(learn):
    learn(model := AutoSVC(), *make_noisy_table(1000, seed=0)[:2])
    X, y, probabilities = make_noisy_table(5000, seed=1)
    assert log_loss(y, model.predict_proba_many(X)) < 1.05 * log_loss(y, probabilities)


def test_member_loses_weight_if_classes_depend_on_interaction():
    X = np.random.default_rng(0).normal(size=(600, 2))
    learn_rows(model := AutoSVC(), X, X[:, 0] * X[:, 1] > 0)
    assert get_additive_weight(model) < 0.3
    assert sum(member.say for member in model.members) == pytest.approx(1)


@pytest.mark.parametrize("is_noisy", [True, False])
def test_primary_member_gets_whole_batch_unless_additive_member_dominates(monkeypatch, is_noisy):
    validation = dataclasses.replace(SMALL_CONFIG.validation, sufficient_held_out_samples=100)
    config = dataclasses.replace(
        SMALL_CONFIG, max_rbf_samples=1000, validation=validation, has_partition=False
    )
    apply_config(monkeypatch, config)
    X, y, _ = make_noisy_table(900, seed=0)
    model = AutoSVC()
    model.learn_many(*((X, y) if is_noisy else (X[:, :2], X[:, 0] * X[:, 1] > 0)))
    assert model.members[0].n_samples == (120 if is_noisy else 900)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_predicted_class_has_largest_probability_and_score(n_classes):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(900, 3))
    y = (X @ rng.normal(size=(3, n_classes)) + rng.gumbel(size=(900, n_classes))).argmax(axis=1)
    learn_rows(model := AutoSVC(), X[:200], y[:200])
    predictions, scores = model.predict_many(X), model.decision_many(X)
    assert (predictions == model.predict_proba_many(X).argmax(axis=1)).all()
    assert (predictions == (scores > 0 if n_classes == 2 else scores.argmax(axis=1))).all()
    assert predictions[:100].tolist() == [model.predict_one(dict(enumerate(row))) for row in X[:100].tolist()]


@pytest.mark.parametrize("uses_class_weight", [True, False])
def test_weights_shift_predictions_towards_heavier_class(uses_class_weight):
    X, y, _ = make_noisy_table(600, seed=0)
    model = AutoSVC(class_weight={True: 6.0} if uses_class_weight else None)
    model.learn_many(X, y, w=None if uses_class_weight else np.where(y, 6.0, 1.0))
    assert model.predict_many(make_noisy_table(1000, seed=1)[0]).mean() > 1.3 * y.mean()


@pytest.mark.parametrize("uses_class_weight", [True, False])
def test_first_unequal_weight_after_tuning_restores_vote(uses_class_weight):
    X, y, _ = make_noisy_table(40, seed=0)
    learn_rows(model := AutoSVC(class_weight={2: 5.0} if uses_class_weight else None), X, y.astype(int))

    def predicts_most_probable(candidate):
        return run_transaction(candidate, lambda state: state.backend.ensemble.predicts_most_probable)

    with pytest.raises(ValueError, match="finite"):
        model.learn_one({0: np.inf}, 2, w=5.0)
    assert predicts_most_probable(model)
    model.learn_one({0: 1.0}, 2, w=1.0 if uses_class_weight else 5.0)
    assert not predicts_most_probable(model)
    assert not predicts_most_probable(pickle.loads(pickle.dumps(model)))
