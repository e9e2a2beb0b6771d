"""Tests of AutoSVC and AutoSVR: metric learning, rare classes, delayed labels, batches and configuration."""

import copy
import pickle

import numpy as np
import pytest
from sklearn import svm
from sklearn.metrics import roc_auc_score

from streamsvm import AutoDetector, AutoForecaster, AutoSVC, AutoSVR, save
from streamsvm.models.auto.config import EnsembleConfig, MemberSelectionConfig, PartitionConfig, TuningConfig
from streamsvm.models.base import capture_model, restore_model
from streamsvm.models.detector.config import DetectorConfig
from streamsvm.models.forecaster.config import ForecasterConfig, SeasonConfig
from tests.guarantees.checkpoints import (
    assert_checkpoints_equivalent,
    read_stored_content,
    round_trip_checkpoint,
    serialize_checkpoint,
)
from tests.oracle import convert_to_dicts, learn_rows
from tests.properties.oracle import kernels
from tests.properties.oracle.checkpoint_reader import read_checkpoint


def predict_prequentially(model, X, y, delay=0, method="predict_one"):
    """Return the prediction for each row, and learn its target `delay` rows later."""
    samples = convert_to_dicts(X)
    results = []
    for row, x in enumerate(samples):
        results.append(getattr(model, method)(x))
        if row >= delay:
            model.learn_one(samples[row - delay], y[row - delay].item())
    return results


def compute_prequential_errors(model, X, y):
    """Return the absolute prequential error on each row."""
    return np.abs(np.array(predict_prequentially(model, X, y)) - y)


def make_irrelevant_feature_data(n_rows, n_features=20, seed=0):
    """Return rows whose target depends on only features 3 and 7."""
    X = np.random.default_rng(seed).normal(size=(n_rows, n_features))
    return X, np.sin(2 * X[:, 3]) + X[:, 7] ** 2 / 2


# Metric learning.


def test_auto_svr_outperforms_batch_svr_with_irrelevant_features():
    X, y = make_irrelevant_feature_data(1500)
    baseline = svm.SVR(C=10).fit(X[:1200], y[:1200]).predict(X[1200:])
    assert (
        compute_prequential_errors(AutoSVR(), X, y)[1200:].mean() < 0.2 * np.abs(baseline - y[1200:]).mean()
    )


def test_metric_learns_linear_combination_of_columns():
    X = np.random.default_rng(1).normal(size=(1500, 12))
    y = np.sin(X.sum(axis=1))
    baseline = svm.SVR(C=10).fit(X[:1200], y[:1200]).predict(X[1200:])
    assert (
        compute_prequential_errors(AutoSVR(), X, y + X.sum(axis=1) / 2)[1200:].mean()
        < 0.5 * np.abs(baseline - y[1200:]).mean()
    )


def test_metric_learns_step_function_of_skewed_column():
    X = np.exp(2 * np.random.default_rng(2).normal(size=(1500, 10)))
    y = (X[:, 0] > 2) & (X[:, 1] < 3)
    assert np.mean(np.array(predict_prequentially(AutoSVC(), X, y))[1000:] == y[1000:]) > 0.97


@pytest.mark.parametrize("outlier", [-9999.0, 1e30])
def test_metric_is_robust_to_one_outlier_in_column(outlier):
    X = np.random.default_rng(0).normal(size=(1000, 3))
    y = 3 * X[:, 0] + X[:, 1] ** 2 + 0.2 * np.random.default_rng(1).normal(size=1000)
    X_with_outlier = X.copy()
    X_with_outlier[100, 0] = outlier
    assert (
        compute_prequential_errors(AutoSVR(), X_with_outlier, y)[500:].mean()
        < 1.15 * compute_prequential_errors(AutoSVR(), X, y)[500:].mean()
    )


def test_metric_adapts_when_relevant_features_change():
    X, y = make_irrelevant_feature_data(5000, n_features=10)
    y[2200:] = make_irrelevant_feature_data(5000, n_features=10)[0][2200:, [0, 1]].prod(axis=1)
    assert compute_prequential_errors(AutoSVR(window=600), X, y)[4000:].mean() < 0.15


def test_column_selection_finds_relevant_features_in_high_dimensions():
    X = np.random.default_rng(3).normal(size=(1600, 300))
    y = X[:, 17] + X[:, 290] > 0
    model = AutoSVC()
    model.learn_many(X[:1200], y[:1200])
    assert np.mean(model.predict_many(X[1200:]) == y[1200:]) > 0.93


def test_primary_member_matches_sklearn_svr_under_stored_metric(tmp_path):
    X, y = make_irrelevant_feature_data(700, n_features=8)
    model = learn_rows(AutoSVR(window=400, tol=1e-8), X, y)
    save(model, tmp_path / "model.svm")
    checkpoint = read_checkpoint(tmp_path / "model.svm")
    stored_svm = checkpoint.svms[0]
    C, epsilon, *_ = checkpoint.tuning["setting"]
    points = kernels.scale_features(stored_svm, stored_svm.raw_features)
    batch = svm.SVR(C=C, epsilon=epsilon, gamma=stored_svm.gamma, tol=1e-9).fit(points, stored_svm.targets)
    (solution,) = stored_svm.solutions
    decision_values = (
        kernels.compute_kernel_sums({"kernel": "rbf"}, stored_svm, points)[:, 0] + solution.intercept
    )
    assert stored_svm.metric
    assert decision_values == pytest.approx(batch.predict(points), abs=1e-3)


def test_metric_keeps_many_weakly_relevant_columns():
    X = np.random.default_rng(8).normal(size=(2400, 300))
    y = X.sum(axis=1) > 0
    model = AutoSVC()
    model.learn_many(X[:2000], y[:2000])
    baseline = svm.SVC().fit(X[:2000], y[:2000]).score(X[2000:], y[2000:])
    assert np.mean(model.predict_many(X[2000:]) == y[2000:]) > baseline - 0.03


@pytest.mark.filterwarnings("error")
def test_metric_recovers_from_target_level_shift():
    X = np.random.default_rng(9).normal(size=(4500, 4))
    y = X[:, 0] + 1000.0 * (np.arange(4500) >= 1000)
    assert compute_prequential_errors(AutoSVR(window=400), X, y)[4000:].mean() < 0.03


def test_auto_svr_learns_large_targets_among_mostly_small_ones():
    X = np.random.default_rng(10).normal(size=(2000, 4))
    y = np.where(X[:, 0] > 1.5, 1000 * X[:, 0], 0.01 * X[:, 1])
    assert compute_prequential_errors(AutoSVR(), X, y)[1000:].mean() < 0.25 * np.abs(y).mean()


# Incremental tuning.


@pytest.mark.parametrize("saved_after", [256, 258, 260, 261])
@pytest.mark.parametrize("model_class", [AutoSVC, AutoSVR])
def test_checkpoint_saved_during_tuning_continues_like_original(model_class, saved_after):
    X, y = make_irrelevant_feature_data(330, n_features=8)
    samples = [x | {"shop": f"shop {row * 7 % 5}"} for row, x in enumerate(convert_to_dicts(X))]
    targets = ((y > 0.4) if model_class is AutoSVC else y).tolist()
    model = model_class(tol=1e-9)
    for x, target in zip(samples[:saved_after], targets, strict=False):
        model.learn_one(x, target)
    assert "next_setting" in read_stored_content(model)["tuning"]
    loaded = round_trip_checkpoint(model)
    for x, target in zip(samples[saved_after:], targets[saved_after:], strict=True):
        assert loaded.decision_one(x) == pytest.approx(model.decision_one(x), abs=1e-6)
        model.learn_one(x, target)
        loaded.learn_one(x, target)
    learned = [read_stored_content(candidate)["tuning"]["learned_by_column"] for candidate in (model, loaded)]
    assert np.array_equal(*learned)


def test_tuning_is_deterministic():
    X, y = make_irrelevant_feature_data(600)
    assert serialize_checkpoint(learn_rows(AutoSVR(), X, y)) == serialize_checkpoint(
        learn_rows(AutoSVR(), X, y)
    )


def test_relabel_during_tuning_updates_background_model():
    X, y = make_irrelevant_feature_data(300, n_features=8)
    model = learn_rows(AutoSVR(), X[:262], y[:262])
    assert model.relabel(5, 0.25)
    learn_rows(model, X[262:], y[262:])
    content = read_stored_content(model)
    assert "next_setting" not in content["tuning"]
    assert content["machines"][0]["facts"][5, 0] == 0.25


# Rare classes and delayed labels.


def make_daily_stream(n_rows, seed=0):
    """Return a stream with a class of 1%. Feature 0 predicts it; feature 3, the hour, does not.

    A day has 4,000 rows.
    """
    rng = np.random.default_rng(seed)
    y = rng.random(n_rows) < 0.01
    X = rng.normal(size=(n_rows, 4))
    X[:, 0] += 2 * y
    X[:, 3] = np.arange(n_rows) * 24 / 4000 % 24
    return X, y


def test_rare_class_is_retained_and_ranked_with_delayed_labels():
    X, y = make_daily_stream(9000)
    model = AutoSVC(window=600)
    results = predict_prequentially(model, X, y, delay=600, method="predict_proba_one")
    probabilities = np.array([by_class[True] for by_class in results[4000:]])
    assert roc_auc_score(y[4000:], probabilities) > 0.87  # The optimal AUC is 0.92.
    assert 0.007 < probabilities.mean() < 0.014
    held_ids = np.array(model.held_ids())
    assert y[held_ids].sum() == y[:8400].sum()
    assert np.array_equal(held_ids[-150:], np.arange(8250, 8400))
    assert np.mean(model.predict_many(X) == y) > 0.985


def test_balanced_weights_keep_positive_rate_low_with_delayed_labels_and_daily_cycle():
    X, y = make_daily_stream(8000, seed=1)
    immediate_rate, delayed_rate = (
        np.mean(predict_prequentially(AutoSVC(window=600, class_weight="balanced"), X, y, delay)[4000:])
        for delay in (0, 600)
    )
    assert delayed_rate < 2 * immediate_rate < 0.5


def test_undersampling_stops_when_class_is_no_longer_rare():
    X = np.random.default_rng(4).normal(size=(3000, 3))
    y = X[:, 0] > np.where(np.arange(3000) < 1500, 2.2, 0.0)
    model = learn_rows(AutoSVC(window=400), X, y)
    assert model.held_ids() == list(range(2600, 3000))


def test_auto_svc_adapts_quickly_when_rare_class_becomes_majority():
    X = np.random.default_rng(11).normal(size=(2500, 4))
    y = (X[:, 0] > 2) ^ (np.arange(2500) >= 2000)
    assert np.mean(np.array(predict_prequentially(AutoSVC(), X, y))[2100:] == y[2100:]) > 0.93


def make_label_runs(n_rows):
    """Return runs of 20 rows with similar features and one label. The features do not predict other runs."""
    rng = np.random.default_rng(5)
    X = np.repeat(rng.normal(size=(n_rows // 20, 4)), 20, axis=0) + 0.02 * rng.normal(size=(n_rows, 4))
    return X, np.repeat(rng.random(n_rows // 20) < 0.5, 20)


@pytest.mark.parametrize("batch", [1, 50])
def test_calibration_uses_predictions_cached_at_query_time(batch):
    X, y = make_label_runs(3000)
    model = learn_rows(AutoSVC(window=500), X[:100], y[:100])
    probabilities = []
    for start in range(300, 3000, batch):
        rows = convert_to_dicts(X[start : start + batch])
        probabilities += (
            [model.predict_proba_one(rows[0])[True]]
            if batch == 1
            else [*model.predict_proba_many(rows)[:, 1]]
        )
        learn_rows(model, X[start - 200 : start - 200 + batch], y[start - 200 : start - 200 + batch])
    assert np.abs(np.array(probabilities[-1000:]) - 0.5).mean() < 0.15


def test_pending_predictions_are_saved_and_cleared_by_any_forget():
    X, y = make_label_runs(600)
    model = AutoSVC(tol=1e-9)
    predict_prequentially(model, X[:400], y[:400], delay=100)
    loaded = round_trip_checkpoint(model)
    erased = copy.deepcopy(model)
    assert len(read_stored_content(loaded)["tuning"]["served"]) == 100
    assert_checkpoints_equivalent(
        learn_rows(model, X[300:400], y[300:400]), learn_rows(loaded, X[300:400], y[300:400])
    )
    assert not erased.forget("the id of no sample")
    assert len(read_stored_content(erased)["tuning"]["served"]) == 0


# Batches.

# With this configuration, 3,000 rows are too many for one RBF model.
SMALL_RBF_CONFIG = EnsembleConfig(
    primary_window=600, max_rbf_samples=600, partition=PartitionConfig(n_tuning_steps=60)
)


class SmallRBFAutoSVC(AutoSVC):
    _config = SMALL_RBF_CONFIG


class SmallRBFAutoSVR(AutoSVR):
    _config = SMALL_RBF_CONFIG


def convert_to_base_class(model):
    """Return the same state as an instance of the base class, because a checkpoint cannot hold a subclass."""
    return restore_model(type(model).__base__, *capture_model(model))


def round_trip_subclass_checkpoint(model):
    """Save and load the state of `model`, and return it as an instance of the same subclass."""
    loaded = round_trip_checkpoint(convert_to_base_class(model))
    return restore_model(type(model), *capture_model(loaded))


def test_learn_many_tunes_once():
    X, y = make_irrelevant_feature_data(1800)
    model = AutoSVR()
    model.learn_many(X[:1500], y[:1500])
    tuning_state = read_stored_content(model)["tuning"]
    assert "next_setting" not in tuning_state  # No second tuning is in progress.
    assert tuning_state["learned_n_steps"] == TuningConfig().max_cold_start_steps
    assert model.held_ids() == list(range(1500))
    assert np.abs(model.predict_many(X[1500:]) - y[1500:]).mean() < 0.06


def make_nonlinear_data(n_rows, seed=6):
    X = np.random.default_rng(seed).normal(size=(n_rows, 4))
    return X, X[:, 0] * X[:, 1]


def make_high_dimensional_linear_data(n_rows, seed=7):
    X = np.random.default_rng(seed).normal(size=(n_rows, 150))
    return X, X.sum(axis=1) / 12


@pytest.mark.parametrize("model_class", [SmallRBFAutoSVC, SmallRBFAutoSVR])
@pytest.mark.parametrize(
    ("make_data", "expected_members"),
    [
        (make_nonlinear_data, [("rbf", 600), ("partitioned_rbf", 3000)]),
        (make_high_dimensional_linear_data, [("linear", 3000)]),
    ],
)
def test_large_batch_selects_partition_trees_or_linear_member(model_class, make_data, expected_members):
    X, y = make_data(3400)
    y = y > 0 if issubclass(model_class, AutoSVC) else y
    model = model_class(window=3000)
    model.learn_many(X[:3000], y[:3000])
    members = [(member.kernel, member.n_samples) for member in model.members]
    assert [member for member in members if member != ("additive", 3000)] == expected_members
    assert model.n_samples == 3000

    for candidate in (model, round_trip_subclass_checkpoint(model)):
        assert np.abs(candidate.predict_many(X[3100:]).astype(float) - y[3100:]).mean() < 0.06
        learn_rows(candidate, X[3000:3100], y[3000:3100])
        assert candidate.held_ids() == list(range(100, 3100))
        assert candidate.certificate().kkt_violation <= 1e-6
    model.mutate({"window": 500})
    assert (model.members[0].kernel, model.members[0].n_samples, model.n_samples) == ("rbf", 500, 500)


@pytest.mark.parametrize("make_data", [make_nonlinear_data, make_high_dimensional_linear_data])
def test_large_batch_checkpoint_is_independent_of_erased_sample(make_data):
    X, y = make_data(1500)
    models = []
    for value in (0.3, 50.0):
        X[700, :3] = value
        model = SmallRBFAutoSVC(tol=1e-9)
        model.learn_many(X, y > 0)
        assert model.forget(700)
        models.append(convert_to_base_class(model))
    assert_checkpoints_equivalent(*models)


# Configuration.


class OneShortWindowAutoSVR(AutoSVR):
    _config = EnsembleConfig(
        members=MemberSelectionConfig(short_windows=((32, 1.0), (1, 1.0)), min_relative_weight=0.0)
    )


class SlowWarmupAutoDetector(AutoDetector):
    _config = DetectorConfig(nu=0.5, warmup_samples=50)


class ShortSeasonAutoForecaster(AutoForecaster):
    _config = ForecasterConfig(seasons=SeasonConfig(max_length=5))


def test_ensemble_config_sets_members_and_is_not_stored():
    X, y = make_irrelevant_feature_data(200, n_features=8)
    model = learn_rows(OneShortWindowAutoSVR(window=150), X, y)
    assert model.params == AutoSVR(window=150).params
    pickled = pickle.dumps(model)
    assert b"Config" not in pickled
    for candidate in (model, pickle.loads(pickled)):
        assert [member.window for member in candidate.members] == [150, 32]


def test_detector_config_sets_nu_and_warmup():
    model = SlowWarmupAutoDetector()
    samples = convert_to_dicts(np.random.default_rng(0).normal(size=(50, 3)))
    for x in samples:
        assert model.score_one({0: 100.0}) == 0
        model.learn_one(x)
    assert model.score_one({0: 100.0}) > 1
    assert [member.nu for member in model.members] == [0.5, 0.5]


def test_forecaster_config_limits_season_length():
    series = (np.arange(120) % 12 + np.random.default_rng(0).normal(0, 0.1, 120)).tolist()
    default_model, limited_model = AutoForecaster(), ShortSeasonAutoForecaster()
    default_model.learn_many(series)
    limited_model.learn_many(series)
    assert default_model.seasons == (12,)
    assert max(limited_model.seasons, default=0) <= 5
