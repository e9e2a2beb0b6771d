"""Tests of the partition trees of AutoSVC and AutoSVR: exact leaves, their structure, and the public API."""

import dataclasses
import itertools

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from streamsvm import AutoSVC, AutoSVR
from tests.guarantees.checkpoints import round_trip_checkpoint
from tests.guarantees.partition_trees import (
    QUERIES,
    SMALL_CONFIG,
    TrainingData,
    apply_config,
    assert_leaves_match_sklearn,
    assert_outputs_equal,
    assert_samples_partitioned,
    get_forest,
    get_partition,
    get_trained_model,
    learn_batch,
    learn_stream,
    list_leaf_arrivals,
    make_data,
)

parametrize_models = pytest.mark.parametrize("model_class", [AutoSVC, AutoSVR])
# These run the other model class only with --long.
parametrize_classifier_first = pytest.mark.parametrize(
    "model_class", [AutoSVC, pytest.param(AutoSVR, marks=pytest.mark.long)]
)
parametrize_regressor_first = pytest.mark.parametrize(
    "model_class", [pytest.param(AutoSVC, marks=pytest.mark.long), AutoSVR]
)
parametrize_learning = pytest.mark.parametrize(
    "learn", [pytest.param(learn_stream, marks=pytest.mark.long), learn_batch]
)


@pytest.fixture(autouse=True)
def use_small_config(monkeypatch):
    apply_config(monkeypatch)


def assert_exact(model, data):
    assert_samples_partitioned(model)
    assert_leaves_match_sklearn(model, data)
    assert model.certificate().kkt_violation <= model.tol


def compute_test_error(model):
    """Return the error rate or the mean absolute error on new rows."""
    rows, targets = make_data(type(model), 600, seed=1)
    errors = np.abs(np.asarray(model.predict_many(rows)) - targets)
    return np.mean(errors > 0) if isinstance(model, AutoSVC) else errors.mean()


# Exact leaves.


@parametrize_models
def test_streamed_leaves_match_sklearn(model_class):
    assert_exact(get_trained_model(model_class), TrainingData(*make_data(model_class, 400)))


@pytest.mark.parametrize("n_classes", [2, pytest.param(6, marks=pytest.mark.long)])
def test_batch_fitted_leaves_match_sklearn(n_classes):
    data = TrainingData(*make_data(AutoSVC, 350, n_classes=n_classes))
    assert_exact(learn_batch(AutoSVC(), data.rows, data.targets), data)


@parametrize_regressor_first
def test_leaves_match_sklearn_with_sample_weights(model_class):
    data = TrainingData(*make_data(model_class, 250), np.random.default_rng(0).lognormal(size=250).tolist())
    assert_exact(learn_stream(model_class(), data.rows, data.targets, w=data.weights), data)


@parametrize_classifier_first
def test_leaves_match_sklearn_with_duplicate_rows_and_conflicting_targets(model_class):
    rows, targets = make_data(model_class, 25)
    indices = np.random.default_rng(0).integers(25, size=250).tolist()
    data = TrainingData(
        [rows[index] for index in indices],
        [targets[index - (position % 7 == 0)] for position, index in enumerate(indices)],
    )
    assert_exact(learn_stream(model_class(), data.rows, data.targets), data)


@pytest.mark.long
@parametrize_models
def test_leaves_match_sklearn_with_one_feature(model_class):
    values = np.random.default_rng(0).uniform(-1, 1, 250)
    signal = np.sin(9 * values)
    data = TrainingData(
        [{"a": value} for value in values.tolist()],
        (signal > 0 if model_class is AutoSVC else signal).tolist(),
    )
    assert_exact(learn_stream(model_class(), data.rows, data.targets), data)


@pytest.mark.parametrize("constant", [pytest.param(0.0, marks=pytest.mark.long), 7.5])
def test_leaves_predict_constant_target(constant):
    data = TrainingData(make_data(AutoSVR, 220)[0], [constant] * 220)
    model = learn_stream(AutoSVR(), data.rows, data.targets)
    assert_exact(model, data)
    assert model.predict_many(QUERIES) == pytest.approx([constant] * len(QUERIES), abs=1e-6)


@pytest.mark.long
def test_trees_of_one_class_predict_that_class():
    model = learn_stream(AutoSVC(), make_data(AutoSVC, 220)[0], ["only"] * 220)
    assert model.predict_proba_one(QUERIES[0]) == {"only": 1.0}
    assert model.certificate().kkt_violation == 0


@pytest.mark.parametrize("scale", [pytest.param(1e-9, marks=pytest.mark.long), 1e12])
def test_leaves_match_sklearn_at_extreme_target_scale(scale):
    rows, targets = make_data(AutoSVR, 250)
    data = TrainingData(rows, [scale * y for y in targets])
    model = learn_stream(AutoSVR(), data.rows, data.targets)
    assert_leaves_match_sklearn(model, data)
    assert get_partition(model).compute_certificate().kkt_violation <= 1e-6 * scale


@parametrize_regressor_first
def test_leaves_match_sklearn_after_evictions(model_class):
    data = TrainingData(*make_data(model_class, 570))
    model = get_trained_model(model_class, 450, window=400)
    for start in range(450, 570, 40):
        learn_stream(model, data.rows[start : start + 40], data.targets[start : start + 40])
        assert_exact(model, data)


@pytest.mark.parametrize("read_model", [lambda model: model.members, round_trip_checkpoint])
def test_reading_model_leaves_no_evicted_sample_in_a_leaf(read_model):
    data = TrainingData(*make_data(AutoSVR, 453))
    model = get_trained_model(AutoSVR, 450, window=400)
    model.certificate()
    learn_stream(model, data.rows[450:], data.targets[450:])
    read_model(model)
    assert model.certificate().kkt_violation <= model.tol
    assert_exact(model, data)


@pytest.mark.long
def test_leaves_match_sklearn_when_cache_holds_one_leaf():
    data = TrainingData(*make_data(AutoSVC, 250))
    assert_exact(learn_stream(AutoSVC(cache_size=0.001), data.rows, data.targets), data)


@parametrize_models
def test_certificate_detects_each_corrupted_leaf(model_class):
    model = get_trained_model(model_class)
    for leaf_svm, _ in list(get_partition(model).iter_svms()):
        if leaf_svm.multipliers.any():
            multipliers = leaf_svm.multipliers.copy()
            leaf_svm.multipliers *= 0.5
            assert model.certificate().kkt_violation > 1e-3
            leaf_svm.multipliers[:] = multipliers
    assert model.certificate().kkt_violation <= model.tol


@pytest.mark.parametrize("erased_ids", [[], pytest.param([399], marks=pytest.mark.long)])
def test_mutating_tol_solves_leaves_again(erased_ids):
    model = learn_batch(AutoSVR(tol=0.1), *make_data(AutoSVR, 500))
    model.forget_many(erased_ids)
    model.mutate({"tol": 1e-8})
    assert model.certificate().kkt_violation <= 1e-8


# Structure.


@parametrize_regressor_first
def test_leaves_merge_after_many_erasures(model_class):
    model = get_trained_model(model_class)
    leaf_counts = [len(leaves) for leaves in list_leaf_arrivals(model)]
    assert model.forget_many(range(0, 400, 2)) == 200
    assert all(
        len(leaves) < count for leaves, count in zip(list_leaf_arrivals(model), leaf_counts, strict=True)
    )
    assert_exact(model, TrainingData(*make_data(model_class, 400)))

    model.forget_many(range(300))
    assert "partitioned_rbf" not in [member.kernel for member in model.members]
    learn_stream(model, *make_data(model_class, 150, seed=2))
    assert_samples_partitioned(model)


@pytest.mark.long
def test_unsplittable_leaf_holds_newest_samples():
    _, targets = make_data(AutoSVR, 500)
    rows = [{"a": float(index % 2)} for index in range(500)]
    model = learn_batch(AutoSVR(), rows, targets)
    for leaves in list_leaf_arrivals(model):
        assert sorted(leaves) == [list(range(100, 500, 2)), list(range(101, 500, 2))]
    assert_leaves_match_sklearn(model, TrainingData(rows, targets))


def test_batch_fit_keeps_primary_window(monkeypatch):
    monkeypatch.setattr("streamsvm.models.auto.online.should_reduce_primary_window", lambda *_: True)
    rows, targets = make_data(AutoSVR, 280)
    config = dataclasses.replace(
        SMALL_CONFIG, batch=dataclasses.replace(SMALL_CONFIG.batch, min_fit_threshold=200)
    )
    monkeypatch.setattr(AutoSVR, "_config", config)
    assert learn_batch(AutoSVR(), rows, targets).members[0].n_samples == len(rows)


def test_members_omit_trees_whose_samples_have_expired():
    rows, targets = make_data(AutoSVR, 401)
    model = AutoSVR(max_age=1000.0)
    model.learn_many(rows[:400], targets[:400], t=range(400))
    assert model.members[-1].kernel == "partitioned_rbf"
    model.learn_one(rows[400], targets[400], t=5000.0)
    assert {(member.kernel, member.n_samples) for member in model.members} == {("rbf", 1)}
    assert sum(member.say for member in model.members) == pytest.approx(1.0)


@pytest.mark.long
def test_trees_follow_max_age_across_a_gap():
    rows, targets = make_data(AutoSVR, 600)
    times = [index + 1000.0 * (index >= 350) for index in range(600)]
    model = learn_stream(AutoSVR(max_age=300.0), rows[:350], targets[:350], t=times)
    assert_exact(model, TrainingData(rows, targets))
    learn_stream(model, rows[350:351], targets[350:351], t=times[350:])
    assert model.held_ids() == [350]
    assert model.predict_one(rows[350]) == pytest.approx(targets[350], abs=0.2)
    learn_stream(model, rows[351:], targets[351:], t=times[351:])
    assert model.certificate().kkt_violation <= model.tol
    assert_outputs_equal(model, round_trip_checkpoint(model))


@parametrize_regressor_first
def test_error_falls_as_rows_grow(model_class):
    errors = [
        compute_test_error(learn_batch(model_class(), *make_data(model_class, row_count)))
        for row_count in (120, 500, 1500)
    ]
    assert all(later < 0.8 * earlier for earlier, later in itertools.pairwise(errors)), errors


@pytest.mark.long
@parametrize_models
def test_streamed_trees_outperform_primary_window(model_class):
    limited_model = get_trained_model(model_class, window=SMALL_CONFIG.primary_window)
    assert compute_test_error(get_trained_model(model_class)) < 0.8 * compute_test_error(limited_model)


@pytest.mark.long
@parametrize_models
def test_sorted_batch_is_as_accurate_as_shuffled(model_class):
    rows, targets = make_data(model_class, 800)
    expected = compute_test_error(learn_batch(model_class(), rows, targets))
    for keys in (targets, [x["a"] for x in rows]):
        order = np.argsort(keys, kind="stable")
        data = TrainingData([rows[index] for index in order], [targets[index] for index in order])
        model = learn_batch(model_class(), data.rows, data.targets)
        assert compute_test_error(model) < 1.3 * expected
        assert_samples_partitioned(model)


# Windows.


@parametrize_regressor_first
@pytest.mark.parametrize(
    "window", [300, pytest.param(1000, marks=pytest.mark.long), pytest.param(None, marks=pytest.mark.long)]
)
def test_mutating_window_keeps_leaves_exact(model_class, window):
    data = TrainingData(*make_data(model_class, 480))
    model = get_trained_model(model_class, 450, window=400)
    model.mutate({"window": window})
    learn_stream(model, data.rows[450:], data.targets[450:])
    assert model.n_samples == min(window or 430, 430)
    assert_exact(model, data)


@pytest.mark.long
def test_mutating_window_below_primary_window_removes_trees():
    model = get_trained_model(AutoSVR)
    model.mutate({"window": 100})
    assert model.held_ids() == list(range(300, 400))
    assert "partitioned_rbf" not in [member.kernel for member in model.members]
    model.mutate({"window": 1000})
    assert_samples_partitioned(learn_stream(model, *make_data(AutoSVR, 100, seed=2)))


def test_memory_budget_limits_only_default_window(monkeypatch):
    row_bytes = 3 * 12
    partition_config = dataclasses.replace(SMALL_CONFIG.partition, max_sample_bytes=350 * row_bytes)
    apply_config(monkeypatch, dataclasses.replace(SMALL_CONFIG, partition=partition_config))
    data = TrainingData(*make_data(AutoSVR, 500))
    model = learn_stream(AutoSVR(), data.rows[:360], data.targets[:360])
    assert 350 / 2**0.5 < model.n_samples == model.window_ <= 350
    assert_exact(model, data)
    assert round_trip_checkpoint(model).window_ == model.window_

    model.learn_many(data.rows, data.targets)
    assert set(model.held_ids()) >= set(range(360, 860))
    assert learn_stream(AutoSVR(window=100_000), data.rows[:130], data.targets[:130]).window_ == 100_000


# Probabilities, explanations and intervals.


def test_probabilities_are_calibrated():
    model = get_trained_model(AutoSVC)
    rows, targets = make_data(AutoSVC, 600, seed=1)
    probabilities = np.asarray(model.predict_proba_many(rows))
    assert probabilities.sum(axis=1) == pytest.approx(1.0)
    assert list(model.predict_proba_one(rows[0]).values()) == pytest.approx(probabilities[0])
    accuracy = np.mean(probabilities.argmax(axis=1) == targets)
    assert probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.12)


@parametrize_regressor_first
def test_explanations_and_importances_ignore_irrelevant_feature(model_class):
    rows, targets = make_data(model_class, 500)
    rows = [
        x | {"noise": other["a"]}
        for x, other in zip(rows, make_data(model_class, 500, seed=5)[0], strict=True)
    ]
    model = learn_batch(model_class(), rows, targets)
    assert max(model.members, key=lambda member: member.say).kernel == "partitioned_rbf"
    importances = model.importances
    assert importances["noise"] < 0.5 * min(importances["a"], importances["b"])
    explanation = model.explain_one(rows[0])
    assert explanation.baseline + sum(explanation.values()) == pytest.approx(explanation.value)
    if model_class is AutoSVR:
        assert explanation.value == pytest.approx(model.predict_one(rows[0]))


@parametrize_learning
def test_intervals_have_nominal_coverage(learn):
    model = learn(AutoSVR(), *make_data(AutoSVR, 600))
    rows, targets = make_data(AutoSVR, 300, seed=1)
    intervals = [model.predict_one(x, with_interval=True) for x in rows]
    coverage = np.mean([each.lower <= y <= each.upper for each, y in zip(intervals, targets, strict=True)])
    assert 0.8 < coverage < 0.98


# Classes and labels.


def make_rare_class_data(row_count, seed):
    rows, _ = make_data(AutoSVC, row_count, seed)
    return rows, [(x["a"] - 0.4) ** 2 + x["b"] ** 2 < 0.035 for x in rows]


@parametrize_learning
def test_trees_hold_and_rank_every_sample_of_rare_class(learn):
    data = TrainingData(*make_rare_class_data(2500, seed=0))
    model = learn(AutoSVC(), data.rows, data.targets)
    assert get_forest(model).plan.majority_fraction < 1
    for leaves in list_leaf_arrivals(model):
        assert set(itertools.chain(*leaves)) >= set(np.flatnonzero(data.targets))
    assert_leaves_match_sklearn(model, data)
    rows, targets = make_rare_class_data(2500, seed=1)
    probabilities = np.asarray(model.predict_proba_many(rows))[:, 1]
    assert roc_auc_score(targets, probabilities) > 0.98
    assert probabilities.mean() == pytest.approx(np.mean(targets), rel=0.5)


def test_leaves_apply_class_weight_before_and_after_mutation():
    rows, targets = make_data(AutoSVC, 250)
    model = learn_stream(AutoSVC(class_weight={0: 5.0, 2: 0.2}), rows, targets)
    assert_exact(model, TrainingData(rows, targets, np.array([5.0, 1.0, 0.2])[targets]))
    model.mutate({"class_weight": {1: 3.0}})
    assert_exact(model, TrainingData(rows, targets, np.array([1.0, 3.0, 1.0])[targets]))


@pytest.mark.long
def test_leaves_balance_classes():
    rows, signal = make_data(AutoSVR, 500)
    data = TrainingData(rows, [value > 0.7 for value in signal])
    model = learn_batch(AutoSVC(class_weight="balanced"), data.rows, data.targets)
    factors = get_forest(model).plan.class_factors
    assert max(factors) / min(factors) >= 4
    assert_exact(model, data)


def test_trees_learn_class_that_appears_late():
    rows, targets = make_data(AutoSVC, 520)
    targets[400:] = [-1 if x["b"] > 0.5 else y for x, y in zip(rows[400:], targets[400:], strict=True)]
    rows[400:] = [x | {"b": x["b"] + 1} if x["b"] > 0.5 else x for x in rows[400:]]
    model = learn_stream(get_trained_model(AutoSVC), rows[400:], targets[400:])
    assert_exact(model, TrainingData(rows, targets))
    assert model.predict_one({"a": 0.0, "b": 1.8, "shop": "north"}) == -1
    assert_outputs_equal(model, round_trip_checkpoint(model))


@pytest.mark.long
def test_code_of_expired_class_is_reused():
    rows, targets = make_data(AutoSVC, 440)
    for start, label in ((0, 8), (400, 9)):
        targets[start : start + 40 : 2] = [label] * 20
    model = learn_stream(AutoSVC(max_age=300.0), rows[:400], targets[:400], t=range(400))
    assert 8 not in model.predict_many(rows[:40])
    assert_exact(model, TrainingData(rows, targets))
    assert not model.forget(0)
    assert list(model.predict_proba_one(rows[0])) == [0, 1, 2]
    learn_stream(model, rows[400:], targets[400:], t=range(400, 440))
    assert_exact(model, TrainingData(rows, targets))
    assert_outputs_equal(model, round_trip_checkpoint(model))


def test_erased_class_is_never_predicted():
    rows, targets = make_data(AutoSVC, 400)
    model = get_trained_model(AutoSVC)
    model.forget_many(np.flatnonzero(np.array(targets) == 0).tolist())
    assert set(model.predict_many(rows)) == {1, 2}
    assert_exact(model, TrainingData(rows, targets))


@parametrize_classifier_first
def test_late_labels_keep_leaves_exact(model_class):
    rows, targets = make_data(model_class, 500)
    model = get_trained_model(model_class)
    for index in range(400, 450):
        model.predict_one(rows[index + 50])
        model.learn_one(rows[index], targets[index])
    loaded = round_trip_checkpoint(model)
    for each in (model, loaded):
        learn_stream(each, rows[450:], targets[450:])
    assert_outputs_equal(model, loaded)
    assert_exact(model, TrainingData(rows, targets))


@parametrize_classifier_first
@pytest.mark.parametrize(
    "ids",
    [
        [3],
        pytest.param([395], marks=pytest.mark.long),
        pytest.param(range(0, 400, 8), marks=pytest.mark.long),
    ],
    ids=["root_block", "leaf", "many"],
)
def test_relabel_updates_leaves(model_class, ids):
    rows, targets = make_data(model_class, 400)
    model = get_trained_model(model_class)
    model.predict_one(rows[ids[0]])
    for id in ids:
        targets[id] = (targets[id] + 1) % 3
        assert model.relabel(id, targets[id])
    assert_exact(model, TrainingData(rows, targets))
    assert_outputs_equal(model, round_trip_checkpoint(model))


# The linear member.


def make_documents(row_count, seed):
    """Return bags of 12 out of 300 words, and the sum of their words' scores."""
    scores = np.random.default_rng(0).normal(size=300)
    words = np.random.default_rng(seed).random((row_count, 300)).argsort(axis=1)[:, :12]
    return [{f"word {word}": 1.0 for word in row} for row in words.tolist()], scores[words].sum(axis=1)


@parametrize_classifier_first
def test_large_batch_of_sparse_rows_gets_linear_member(model_class, monkeypatch):
    partition_config = dataclasses.replace(SMALL_CONFIG.partition, max_columns=32)
    apply_config(monkeypatch, dataclasses.replace(SMALL_CONFIG, partition=partition_config))
    rows, scores = make_documents(1800, seed=1)
    targets = scores > 0 if model_class is AutoSVC else scores / scores.std()
    model = learn_batch(model_class(), rows[:1500], targets[:1500])
    assert [(member.kernel, member.n_samples) for member in model.members] == [("linear", 1500)]
    assert np.abs(np.asarray(model.predict_many(rows[1500:]), dtype=float) - targets[1500:]).mean() < 0.2

    assert model.forget(7)
    loaded = learn_stream(round_trip_checkpoint(model), rows[1500:1520], targets[1500:1520].tolist())
    assert (loaded.members[0].kernel, loaded.members[0].n_samples) == ("linear", 1519)
    assert loaded.certificate().kkt_violation <= loaded.tol
