"""Tests on realistic streams: mixed feature types, eviction rules, rare classes and self-tuning models."""

import datetime
import pickle

import numpy as np
import pytest
from river import feature_extraction, metrics
from sklearn import svm
from sklearn.feature_extraction import DictVectorizer

from streamsvm import SVC, SVR, AutoSVC, AutoSVR, NuSVR, OneClassSVM
from tests.cases import mark_long
from tests.internals import get_svm_state
from tests.oracle import assert_optimal, convert_to_dicts, learn_rows, make_blobs, make_sine_regression


def compute_recent_accuracy(count, model, samples, labels):
    """Predict and then learn each sample, and return the accuracy of the last `count` predictions."""
    is_correct = []
    for x, y in zip(samples, np.asarray(labels).tolist(), strict=True):
        is_correct.append(model.predict_one(x) == y)
        model.learn_one(x, y)
    return np.mean(is_correct[-count:])


@pytest.mark.parametrize("kernel", ["linear", "rbf", "poly"])
def test_categories_and_growing_vocabulary_match_one_hot_encoding(kernel):
    rng, samples = np.random.default_rng(0), []
    for step in range(500):
        words = {f"word {step + offset}": rng.random() for offset in rng.integers(400, size=4)}
        samples.append(words | {"colour": str(rng.choice(["red", "blue", "green"])), "flag": bool(step % 3)})
    y = np.array([(x["colour"] == "red") ^ (rng.random() < 0.2) for x in samples])
    model = SVC(kernel=kernel, gamma=0.3, window=200)
    compute_recent_accuracy(1, model, samples, y)
    X = DictVectorizer(sparse=False).fit_transform(samples)
    expected = svm.SVC(kernel=kernel, gamma=0.3, tol=1e-8).fit(X[300:], y[300:]).decision_function(X)
    np.testing.assert_allclose([model.decision_one(x) for x in samples], expected, atol=1e-4)
    np.testing.assert_allclose(model.decision_many(samples), expected, atol=1e-4)


def test_tfidf_pipeline_classifies_text():
    rng = np.random.default_rng(1)
    y = rng.integers(2, size=300)
    texts = [
        f"{('meeting', 'prize')[label]} " + " ".join(f"w{n}" for n in rng.integers(900, size=5))
        for label in y
    ]
    assert compute_recent_accuracy(100, feature_extraction.TFIDF() | SVC(kernel="linear"), texts, y) > 0.95


@pytest.mark.parametrize("missing", [None, float("nan")])
def test_missing_value_is_imputed_with_mean(missing):
    X, y = make_blobs(2, 300)
    model = learn_rows(SVC(), X + 100, y)
    x, at_mean = {0: missing, 1: 100.0, 2: 100.0}, {0: X[:, 0].mean() + 100, 1: 100.0, 2: 100.0}
    assert model.decision_one(x) == pytest.approx(model.decision_one(at_mean), abs=0.2)
    model.learn_one(x, 0)
    assert model.certificate().kkt_violation < 1e-6


@pytest.mark.parametrize("model_class", [SVC, AutoSVC])
def test_id_like_columns_do_not_reduce_accuracy(model_class):
    X, y = make_blobs(3, 600, spread=0.7)
    clean_rows = convert_to_dicts(X)
    noisy_rows = [x | {f"id{k}": f"{k}-{row}" for k in range(20)} for row, x in enumerate(clean_rows)]
    assert (
        compute_recent_accuracy(400, model_class(), noisy_rows, y)
        >= compute_recent_accuracy(400, model_class(), clean_rows, y) - 0.015
    )


@pytest.mark.parametrize("model_class", [SVC, AutoSVC])
def test_memory_is_bounded_with_unique_categories(model_class):
    model, sizes = model_class(window=100), []
    for step in range(6000):
        model.learn_one({"user": f"u{step // 3}", f"tag {step}": 1.0, "size": step % 7}, step % 7 > 3)
        sizes += [model._raw_memory_usage] if step % 500 == 0 else []
    assert max(sizes[6:]) <= 1.2 * max(sizes[:6])


def test_standardize_makes_model_invariant_to_feature_units():
    X, y = make_blobs(4, 400)
    raw = X * [1e6, 1e-4, 1] + [0, 50, -1e7]
    models = [learn_rows(SVC(standardize=True), points, y) for points in (X, raw)]
    np.testing.assert_allclose(models[0].decision_many(X), models[1].decision_many(raw), atol=0.25)
    assert models[1].certificate().kkt_violation < 1e-6


def test_standardized_model_matches_sklearn_on_scaled_samples():
    X, y = make_blobs(5, 300)
    X *= [1e3, 1e-2, 1]
    model = learn_rows(SVC(standardize=True, window=200), X, y)
    scaled = X * get_svm_state(model).samples.scale[:3]
    assert (np.abs(np.log(scaled[100:].std(axis=0))) < 0.5).all()
    reference = svm.SVC(gamma=model.gamma_, tol=1e-8).fit(scaled[100:], y[100:])
    np.testing.assert_allclose(model.decision_many(X), reference.decision_function(scaled), atol=1e-4)


def test_standardize_rescales_constant_column_that_starts_to_vary():
    X = np.random.default_rng(6).normal(size=(1400, 2))
    y = X[:, 1] > 0
    X[:800, 1], X[800:, 1] = 7.0, 7.0 + 1e-3 * X[800:, 1]
    assert compute_recent_accuracy(200, SVC(standardize=True, window=300), convert_to_dicts(X), y) > 0.9


def test_standardized_model_recovers_after_outlier_is_evicted():
    X, y = make_blobs(7, 900, spread=0.6)
    with_outlier = X.copy()
    with_outlier[300, 0] = 1e12
    clean, recovered = (
        learn_rows(SVC(standardize=True, window=200), points, y) for points in (X, with_outlier)
    )
    assert (clean.predict_many(X) == recovered.predict_many(X)).mean() > 0.98


def test_max_age_accepts_timedelta_with_datetime_time_feature():
    start, model = (
        datetime.datetime(2020, 1, 1),
        SVC(max_age=datetime.timedelta(hours=3), time_feature="when"),
    )
    for hour in range(10):
        model.learn_one({"load": hour, "when": start + datetime.timedelta(hours=hour)}, hour % 2)
    assert model.held_ids() == [6, 7, 8, 9]
    with pytest.raises(ValueError, match="max_age needs"):
        model.learn_one({"load": 1}, 0)


@pytest.mark.parametrize("evict", ["sparing", "balanced", "farthest"])
def test_eviction_rule_keeps_rare_class_in_window(evict):
    X, y = make_blobs(8, 5000)[0], np.arange(5000) % 500 == 7
    model = learn_rows(SVC(window=300, evict=evict, class_weight="balanced"), X, y)
    assert y[model.held_ids()].sum() == 10
    assert_optimal(model, X, y)


@pytest.mark.parametrize("model_class", [SVC, SVR, NuSVR, OneClassSVM])
@pytest.mark.parametrize("evict", ["farthest", "non_support"])
def test_solution_based_eviction_rule_evicts_expected_sample(model_class, evict):
    X, y = make_blobs(9, 61, spread=0.6)
    model = learn_rows(
        model_class(window=60, evict=evict, gamma=0.3), X[:60], None if model_class is OneClassSVM else y[:60]
    )
    values = model.decision_many(X[:60])
    distance = {SVC: np.abs(values - (2 * y[:60] - 1)), OneClassSVM: np.abs(values)}.get(model_class)
    if distance is None:
        distance = np.abs(np.abs(values - y[:60]) - getattr(model, "epsilon_", 0.1))
    expected = distance.argmax() if evict == "farthest" else min(set(range(60)) - set(model.support().ids))
    learn_rows(model, X[60:], None if model_class is OneClassSVM else y[60:])
    assert set(range(61)) - set(model.held_ids()) == {expected}


def test_classifier_rejects_continuous_target():
    with pytest.raises(ValueError, match="regressor"):
        learn_rows(SVC(), *make_sine_regression(10, 100))


def test_autosvc_adapts_to_abrupt_drift():
    X, y = make_blobs(11, 3400, spread=0.4)
    y[3000:] = 1 - y[3000:]
    model = AutoSVC()
    assert compute_recent_accuracy(250, model, convert_to_dicts(X), y) > 0.9
    assert max(model.members, key=lambda member: member.say).window < 2000


def test_autosvc_tunes_gamma_for_checkerboard():
    X = np.random.default_rng(12).uniform(0, 4, size=(3000, 2))
    y = X.astype(int).sum(axis=1) % 2
    assert compute_recent_accuracy(800, AutoSVC(), convert_to_dicts(X), y) > 0.92
    assert compute_recent_accuracy(800, SVC(standardize=True), convert_to_dicts(X), y) < 0.8


@pytest.mark.parametrize("metric", [None, "f1", metrics.BalancedAccuracy()])
def test_balanced_autosvc_has_high_recall_on_rare_class(metric):
    X, y = np.random.default_rng(13).normal(size=(6000, 3)), np.arange(6000) % 200 == 50
    X[y] += 2.5
    model = learn_rows(AutoSVC(class_weight="balanced", metric=metric, window=1000), X[:5000], y[:5000])
    assert y[model.held_ids()].sum() == 25
    assert model.predict_many(X[5000:][y[5000:]]).mean() >= 0.8


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_autosvr_is_accurate_at_any_scale(unit):
    X, y = make_sine_regression(14, 900)
    model = learn_rows(AutoSVR(), X[:700] * unit, y[:700] * unit)
    assert np.abs(model.predict_many(X[700:] * unit) / unit - y[700:]).mean() < 0.3


@pytest.mark.parametrize("model_class", [AutoSVC, AutoSVR])
def test_self_tuning_model_erases_from_every_member_and_resumes_from_pickle(model_class):
    X, y = make_blobs(15, 900, n_classes=3)
    model = learn_rows(model_class(window=500), X[:600], y[:600])
    assert len(model.members) > 1 or model_class is AutoSVC
    assert model.forget(599) and model.relabel(598, 0) and not model.forget(599)
    assert X[599].tobytes()[:8] not in pickle.dumps(model)
    restored = pickle.loads(pickle.dumps(model))
    for variant in (model, restored):
        variant.mutate({"window": 400})
        assert learn_rows(variant, X[600:], y[600:]).certificate().kkt_violation < 1e-6
    np.testing.assert_allclose(restored.decision_many(X), model.decision_many(X), atol=1e-4)
    assert all(model.forget(id) for id in model.held_ids())
    assert model.predict_one({0: 1.0}) == model_class().predict_one({0: 1.0})


# The seed selects the model and the kernel. A self-tuning model has no kernel, so one seed runs by default.
@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 5, 8, 9, *map(mark_long, (6, 7, 10, 11))])
def test_model_on_mixed_features_stays_optimal_and_matches_its_copy(seed):
    """The stream has missing values, categories, unscaled and transient features, and drifting estimates."""
    rng = np.random.default_rng(seed)
    model_class = [SVC, SVR, AutoSVC, AutoSVR][seed % 4]
    params = (
        {"standardize": True, "kernel": ["rbf", "linear", "poly"][seed % 3]}
        if model_class in (SVC, SVR)
        else {}
    )
    model = model_class(window=90, max_age=150, **params)
    for step in range(300):
        x = {"drifts": 1e4 * step + 1e5 * rng.normal(), "kind": f"k{rng.integers(3 + step // 50)}"}
        x |= {
            "has_missing": None if rng.random() < 0.2 else rng.normal(),
            f"transient {step // 40}": rng.random(),
        }
        model.predict_one(x | {"unknown": 1e3})
        model.learn_one(x, int(x["kind"] == "k1") + int(rng.random() < 0.2), t=step + 100 * (step > 200))
        if step % 13 == 0:
            model.forget(int(rng.choice(model.held_ids())))
        if step % 30 == 29:
            restored = pickle.loads(pickle.dumps(model))
            assert max(model.certificate().kkt_violation, restored.certificate().kkt_violation) < 1e-6
            assert restored.decision_one(x) == pytest.approx(model.decision_one(x), abs=1e-8)
            assert restored.decision_many([x] * 20) == pytest.approx(
                np.array([model.decision_many([x])[0]] * 20), abs=1e-8
            )
