"""Tests of AutoDetector, and of AutoDetector and OneClassSVM inside River's anomaly filters."""

import itertools
import pickle

import numpy as np
import pytest
from river import anomaly
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from sklearn import svm
from sklearn.metrics import roc_auc_score

from streamsvm import AutoDetector, OneClassSVM
from streamsvm.core import SparseRows, warp_columns
from streamsvm.models.base import run_transaction
from streamsvm.models.detector.scoring import compute_raw_scores
from tests.cases import mark_long
from tests.guarantees.atomicity.test_every_line import interrupt_at_line
from tests.guarantees.checkpoints import assert_checkpoints_equivalent, round_trip_checkpoint
from tests.oracle import convert_to_dicts


def apply_metric(metric, values):
    """Return `values` in the space in which `metric` measures Euclidean distances."""
    return warp_columns(metric.knots, metric.knot_values, values) @ metric.projection


def make_normal_rows(n_rows, n_features=3, seed=0):
    return np.random.default_rng(seed).normal(size=(n_rows, n_features))


def score_prequentially(model, samples):
    """Return each sample's score before it is learned, and learn it."""
    scores = []
    for x in samples:
        scores.append(model.score_one(x))
        model.learn_one(x)
    return np.array(scores)


def make_trained_detector(samples, **params):
    model = AutoDetector(**params)
    score_prequentially(model, samples)
    return model


def is_refitting(model):
    return run_transaction(model, lambda state: len(state.backend.engines) > 2)


# Exactness.


@pytest.mark.parametrize("n_rows", [50, 333, 700])
def test_member_raw_scores_match_batch_svm_at_any_distance(n_rows):
    X = make_normal_rows(n_rows) @ [[1, 2, 0], [0, 1, 0], [0, 0, 50]]
    queries = make_normal_rows(30, seed=1) * np.logspace(0, 12, 30)[:, None]
    model = make_trained_detector(convert_to_dicts(X), window=300, tol=1e-9)
    held_rows = X[model.held_ids()]

    def check_members(state):
        columns = np.array([state.encoder.column_table.columns_by_name[name] for name in range(3)])
        for engine in state.backend.members:
            metric, gamma = engine.solution.metric, engine.solution.gamma
            order = [
                state.encoder.column_table.column_keys[column] for column in metric.warped_columns.tolist()
            ]
            batch = svm.OneClassSVM(nu=model.members[0].nu, gamma=gamma, tol=1e-9).fit(
                apply_metric(metric, held_rows[:, order])
            )
            distances = cdist(apply_metric(metric, queries[:, order]), batch.support_vectors_, "sqeuclidean")
            expected = np.log(batch.offset_) - logsumexp(-gamma * distances, b=batch.dual_coef_, axis=1)
            actual = compute_raw_scores(engine, SparseRows.from_matrix(queries, columns))
            assert actual == pytest.approx(expected, rel=1e-3, abs=1e-3)

    run_transaction(model, check_members)
    assert model.certificate().kkt_violation <= 1e-8
    assert model.score_many(queries) == pytest.approx(
        [model.score_one(x) for x in convert_to_dicts(queries)], abs=1e-6
    )


def test_score_is_smooth_for_distant_sparse_rows():
    rng = np.random.default_rng(0)
    samples = [dict.fromkeys(rng.choice(3000, 8).tolist(), 1.0) for _ in range(300)]
    model = make_trained_detector(samples)
    scores = [model.score_one(dict.fromkeys(samples[0], size)) for size in np.linspace(2, 20, 50).tolist()]
    # A rounding error would appear as a kink where the score switches to the log-sum-exp.
    assert (np.diff(scores) > 0).all()
    assert (np.diff(scores[10:], 2) < 0).all()


# The scale of the scores.


@pytest.mark.parametrize("n_features", [2, 10, 60])
def test_score_scale_is_stable_while_window_fills(n_features):
    scores = score_prequentially(AutoDetector(), convert_to_dicts(make_normal_rows(1200, n_features)))
    assert not scores[:24].any()
    for segment in np.split(scores, [24, 200, 600])[1:]:
        assert abs(np.median(segment)) < 0.3
        assert 0.03 < np.mean(segment > 1) < 0.2


def test_score_increases_with_distance_without_saturating():
    model = make_trained_detector(convert_to_dicts(make_normal_rows(300)))
    scores = [model.score_one({0: 10.0**power}) for power in (0.5, 1, 2, 4, 8, 16, 32, 64)]
    assert (np.diff(scores) > 0.3).all()


def test_score_is_invariant_to_feature_units():
    X = make_normal_rows(400)
    rescaled = X * [1e-6, 1, 1e6] + [0, 1e3, 1e9]
    expected = score_prequentially(AutoDetector(), convert_to_dicts(X))
    assert score_prequentially(AutoDetector(), convert_to_dicts(rescaled)) == pytest.approx(
        expected, abs=1e-3
    )


# Detection.


@pytest.mark.parametrize(
    "anomaly_center", [[1.5, -1.5, 0], [3, 3, 3]], ids=["violated correlation", "cluster"]
)
def test_detector_ranks_anomalies_highest_on_contaminated_stream(anomaly_center):
    X = make_normal_rows(900) @ [[1, 1, 0], [0, 0.1, 0], [0, 0, 1]]
    is_anomaly = np.random.default_rng(1).random(900) < 0.04
    X[is_anomaly] = anomaly_center + 0.2 * X[is_anomaly]
    assert (
        roc_auc_score(is_anomaly[250:], score_prequentially(AutoDetector(), convert_to_dicts(X))[250:]) > 0.97
    )


def test_score_is_low_for_missing_value_and_high_for_unseen_category_or_changed_constant():
    samples = [
        {"a": a, "b": None if step % 7 == 0 else b, "site": "xyz"[step % 3], "volts": 230, "never": None}
        for step, (a, b) in enumerate(make_normal_rows(500, 2).tolist())
    ]
    model = AutoDetector()
    alert_threshold = np.quantile(score_prequentially(model, samples)[250:], 0.99)
    normal_sample = {"a": 0.1, "b": None, "site": "x", "volts": 230, "never": None}
    assert model.score_one(normal_sample) < 1
    for change in ({"site": "w"}, {"volts": 240}, {"new": 1.0}):
        assert model.score_one(normal_sample | change) > alert_threshold
        assert next(iter(model.explain_one(normal_sample | change))) in change


def test_score_is_low_when_every_row_has_unseen_words():
    rng = np.random.default_rng(0)
    samples = [{f"word {word}": 1.0 for word in rng.zipf(1.3, 20).tolist()} for _ in range(500)]
    assert np.mean(score_prequentially(AutoDetector(), samples)[250:] > 1) < 0.2


def test_score_is_robust_to_one_learned_outlier():
    X = make_normal_rows(400)
    X_with_outlier = X.copy()
    X_with_outlier[40, 0] = -9999
    queries = [{0: 5.0}, {0: -4.0}, {1: 5.0}]
    model = make_trained_detector(convert_to_dicts(X_with_outlier))
    assert 40 in model.held_ids()
    assert model.score_many(queries) == pytest.approx(
        make_trained_detector(convert_to_dicts(X)).score_many(queries), abs=0.3
    )


def test_score_is_zero_on_constant_stream():
    assert not score_prequentially(AutoDetector(), [{"a": 5.0, "b": 0.0}] * 200).any()


# The selection of the rows to learn.


def test_detector_skips_short_fault_across_erasures():
    model = make_trained_detector(convert_to_dicts(make_normal_rows(300)), window=300)
    for seed in range(4):
        assert score_prequentially(model, convert_to_dicts(make_normal_rows(6, seed=seed) + 5)).min() > 2
        assert max(model.held_ids()) < 300
        model.forget(100 + seed)
    assert np.mean(score_prequentially(model, convert_to_dicts(make_normal_rows(100, seed=9))) > 2) < 0.05
    assert model.held_ids()[-1] == 423


def test_detector_learns_lasting_change():
    model = make_trained_detector(convert_to_dicts(make_normal_rows(300)))
    scores = score_prequentially(model, convert_to_dicts(make_normal_rows(400, seed=1) + 20))
    assert scores[:24].min() > 2
    assert np.mean(scores[-200:] > 2) < 0.05


def test_learn_many_matches_learn_one_unless_batch_is_large():
    X = make_normal_rows(400)
    X[350:] += 9
    model = make_trained_detector(convert_to_dicts(X[:200]))
    model.learn_many(X[200:])
    assert_checkpoints_equivalent(model, make_trained_detector(convert_to_dicts(X)))
    batch_model = AutoDetector()
    batch_model.learn_many(X)
    assert batch_model.n_samples == 400


def test_learn_one_with_is_normal_adapts_to_abrupt_change():
    model = make_trained_detector(convert_to_dicts(make_normal_rows(300)), window=300)
    changed = convert_to_dicts(make_normal_rows(500, seed=1) + 20)
    for x in changed[:150]:
        model.learn_one(x, is_normal=True)
    assert np.median(score_prequentially(model, changed[150:])[-100:]) < 0.3


def test_detector_follows_gradual_drift():
    X = make_normal_rows(2000) + np.linspace(0, 12, 2000)[:, None]
    assert np.median(score_prequentially(AutoDetector(window=300), convert_to_dicts(X))[-300:]) < 1


def test_forget_erases_effect_of_skipped_row():
    models = []
    for secret in (1e6, 30.0):
        model = make_trained_detector(convert_to_dicts(make_normal_rows(200)) + [{0: 20.0}] * 5)
        model.learn_one({0: secret}, id="secret")
        assert not model.forget("secret")
        models.append(model)
    assert_checkpoints_equivalent(*models)


# Checkpoints, atomicity and the window.


def test_checkpoint_saved_during_refit_continues_like_original():
    samples = ({"z": a, "a": b, "kind": "pq"[a > 0]} for a, b in make_normal_rows(900, 2).tolist())
    model = make_trained_detector(itertools.islice(samples, 300), tol=1e-9)
    while not is_refitting(model):
        model.learn_one(next(samples))
    model.learn_one(next(samples))
    loaded = round_trip_checkpoint(model)
    assert is_refitting(loaded)
    remaining_samples = list(samples)
    assert score_prequentially(loaded, remaining_samples) == pytest.approx(
        score_prequentially(model, remaining_samples), abs=1e-5
    )


@pytest.mark.parametrize("scenario", ["no refit", "during refit", "fault detected"])
def test_learn_one_is_atomic_under_interrupts(scenario):
    original = make_trained_detector(convert_to_dicts(make_normal_rows(110)), window=90, tol=1e-9)
    samples = iter(convert_to_dicts(make_normal_rows(100, seed=1)))
    while is_refitting(original) != (scenario == "during refit"):
        original.learn_one(next(samples))
    x = next(samples)
    if scenario == "fault detected":
        x = {0: 50.0}
        score_prequentially(original, [x, x])
    pickled_model = pickle.dumps(original)
    finished = pickle.loads(pickled_model)
    finished.learn_one(x)

    def observe_state(model):
        tuning = run_transaction(model, lambda state: state.get_committed_snapshot().tuning_state)
        n_observations = tuning["watch"][2]
        return model.held_ids(), tuning["until_refit"], n_observations, round(model.score_one({0: 2.0}), 5)

    expected_states = observe_state(original), observe_state(finished)
    for line_number in itertools.count(step=23):
        model = pickle.loads(pickled_model)
        if not interrupt_at_line(line_number, lambda model: model.learn_one(x), model):
            break
        assert observe_state(model) in expected_states, line_number
    assert line_number > 50


def test_max_age_and_smaller_window_apply_to_both_members():
    model = AutoDetector(max_age=150)
    for time, x in enumerate(convert_to_dicts(make_normal_rows(400))):
        model.learn_one(x, t=time)
    assert min(model.held_ids()) >= 249
    model.mutate({"window": 70})
    model.learn_many(make_normal_rows(30, seed=1), t=400)
    sample_counts = run_transaction(
        model, lambda state: [engine.solution.n_held for engine in state.backend.members]
    )
    assert sample_counts == [70, 70]
    assert [member.window for member in model.members] == [70, 70]
    assert model.certificate().kkt_violation <= 1e-6


# River's filters.

DETECTORS = {"auto": AutoDetector, "plain": lambda: OneClassSVM(nu=0.1, standardize=True)}


def collect_alerts(model, X):
    """Return whether the anomaly filter `model` alerts on each row before it learns the row."""
    alerts = []
    for x in convert_to_dicts(X):
        alerts.append(model.classify(model.score_one(x)))
        model.learn_one(x)
    return np.array(alerts)


@pytest.mark.parametrize("seed", [0, mark_long(1), mark_long(2)])
@pytest.mark.parametrize("name", DETECTORS)
def test_quantile_filter_alerts_at_nominal_rate_from_empty_model(name, seed):
    X = make_normal_rows(1000, seed=seed)
    X[499::250, 1] = 7
    alerts = collect_alerts(anomaly.QuantileFilter(DETECTORS[name](), 0.98), X)
    assert alerts[499::250].all()
    assert 0.005 < alerts.mean() < 0.045


@pytest.mark.parametrize("seed", [0, mark_long(1), mark_long(2)])
@pytest.mark.parametrize(("name", "threshold"), [("auto", 2.0), ("plain", 0.9)])
def test_threshold_filter_lets_empty_model_learn(name, threshold, seed):
    X = make_normal_rows(600, seed=seed)
    X[199::200, 1] = 7
    alerts = collect_alerts(anomaly.ThresholdFilter(DETECTORS[name](), threshold), X)
    assert alerts[199::200].all()
    assert alerts.mean() < 0.04


def test_one_class_svm_scores_when_max_age_keeps_few_samples():
    model = OneClassSVM(max_age=3)
    for time in range(6):
        model.learn_one({"a": time % 3}, t=time)
    assert model.score_one({"a": 50}) == pytest.approx(1)
