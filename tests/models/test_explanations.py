"""Tests of `explain_one` and `importances` against Shapley's formula, linear weights and synthetic data."""

import copy
import itertools
import json
import math
import pickle

import numpy as np
import pytest
from scipy import sparse

from streamsvm import (
    SVC,
    SVR,
    AutoDetector,
    AutoSVC,
    AutoSVR,
    LargeMarginClassifier,
    NuSVC,
    NuSVR,
    OneClassSVM,
)
from streamsvm.models import shapley

MODEL_CLASSES = [SVC, NuSVC, LargeMarginClassifier, SVR, NuSVR, OneClassSVM, AutoSVC, AutoSVR, AutoDetector]
parametrize_model_class = pytest.mark.parametrize("model_class", MODEL_CLASSES)


def make_table(count, n_numbers=3, seed=0):
    """Return rows with numbers, a category, missing values and an optional feature, and their targets."""
    rng = np.random.default_rng(seed)
    rows = []
    targets = []
    for _ in range(count):
        x = {f"n{index}": rng.normal() for index in range(n_numbers)}
        x["shop"] = str(rng.choice(["north", "south", "east"]))
        targets.append(x["n0"] * (1 + x["n1"]) + (x["shop"] == "north") - 0.3)
        if rng.random() < 0.1:
            x["n2"] = None
        if rng.random() < 0.5:
            x["extra"] = 1.0
        rows.append(x)
    return rows, np.array(targets)


def train_model(model, rows, targets, **keywords):
    if hasattr(model, "score_one"):
        model.learn_many(rows, **keywords)
    else:
        model.learn_many(rows, targets > 0 if hasattr(model, "classes") else targets, **keywords)
    return model


def compute_outputs(model, rows):
    return model.score_many(rows) if hasattr(model, "score_one") else model.decision_many(rows)


def compute_exact_shapley_values(predict, x, background, weights=None):
    names = sorted(set(x).union(*background))

    def compute_coalition_value(coalition):
        rows = [
            {name: value for name, value in row.items() if name not in coalition}
            | {name: value for name, value in x.items() if name in coalition}
            for row in background
        ]
        return np.average(predict(rows), weights=weights)

    subsets = (itertools.combinations(names, size) for size in range(len(names) + 1))
    coalition_values = {
        frozenset(subset): compute_coalition_value(subset) for subset in itertools.chain(*subsets)
    }
    return {
        name: sum(
            (coalition_values[others | {name}] - coalition_values[others])
            / (len(names) * math.comb(len(names) - 1, len(others)))
            for others in coalition_values
            if name not in others
        )
        for name in names
    }


def assert_contributions_close(first, second, tolerance=1e-9):
    for name in first.keys() | second.keys():
        assert first.get(name, 0) == pytest.approx(second.get(name, 0), abs=tolerance), name


def assert_sums_to_value(explanation, value):
    assert explanation.value == pytest.approx(value, abs=1e-9)
    assert explanation.baseline + sum(explanation.values()) == pytest.approx(value, abs=1e-9)


EDGE_CASE_ROWS = [
    {"n0": 1.0, "n1": -0.5, "n2": 0.3, "shop": "north", "extra": 1.0},
    {"n0": None, "n1": 2, "shop": "never seen"},
    {"n0": 0.0, "n1": True, "n2": math.nan, "shop": None, "new": 0.5},
    {},
]


@parametrize_model_class
def test_explain_one_matches_exact_shapley_values_for_few_features(model_class):
    rows, targets = make_table(120)
    model = train_model(model_class(), rows, targets)
    for x in EDGE_CASE_ROWS:
        explanation = model.explain_one(x)
        background = [rows[id] for id in explanation.background]
        assert_contributions_close(
            explanation,
            compute_exact_shapley_values(lambda rows: compute_outputs(model, rows), x, background),
        )
        assert explanation.baseline == pytest.approx(compute_outputs(model, background).mean())
        assert_sums_to_value(explanation, compute_outputs(model, [x])[0])
        assert explanation.keys() >= x.keys()


def test_explain_one_weights_background_by_sample_weight():
    rows, targets = make_table(20)
    weights = np.arange(1.0, 21)
    model = train_model(SVR(), rows, targets, w=weights)
    expected = compute_exact_shapley_values(model.decision_many, EDGE_CASE_ROWS[0], rows, weights)
    assert_contributions_close(model.explain_one(EDGE_CASE_ROWS[0]), expected)


@pytest.mark.parametrize(("kernel", "relative_tolerance"), [("poly", 1e-9), ("rbf", 0.05)])
def test_sampled_shapley_values_are_exact_for_pairwise_interactions_else_close(kernel, relative_tolerance):
    rows, targets = make_table(200, n_numbers=8)
    model = train_model(SVR(kernel=kernel, degree=2, coef0=1), rows, targets)
    explanation = model.explain_one(rows[0])
    expected = compute_exact_shapley_values(
        model.decision_many, rows[0], [rows[id] for id in explanation.background]
    )
    assert_contributions_close(explanation, expected, relative_tolerance * max(map(abs, expected.values())))


@parametrize_model_class
def test_explanations_of_many_features_sum_to_value_with_common_baseline(model_class):
    rows, targets = make_table(150, n_numbers=18)
    model = train_model(model_class(), rows, targets)
    explanations = [model.explain_one(x) for x in rows[:3]]
    for explanation, value in zip(explanations, compute_outputs(model, rows[:3]), strict=True):
        assert_sums_to_value(explanation, value)
        assert explanation.baseline == pytest.approx(explanations[0].baseline)
        assert list(explanation.values()) == sorted(explanation.values(), key=abs, reverse=True)


@pytest.mark.parametrize("n_features", [3, 30, 700])
def test_linear_contribution_is_weight_times_deviation_from_mean(n_features):
    X = np.random.default_rng(0).normal(size=(100, n_features))
    model = SVC(kernel="linear", standardize=True)
    model.learn_many(X, X[:, 0] > X[:, 1])
    explanation = model.explain_one(dict(enumerate(X[0])))
    deviations = X[0] - X[explanation.background].mean(axis=0)
    assert_contributions_close(
        explanation, {name: weight * deviations[name] for name, weight in model.weights.items()}
    )


def test_explain_one_is_independent_of_internal_batch_size(monkeypatch):
    rows, targets = make_table(100, n_numbers=12)
    model = train_model(SVR(), rows, targets)
    expected = model.explain_one(rows[0])
    monkeypatch.setattr(shapley, "_MAX_BATCH_VALUES", 500)
    monkeypatch.setattr(shapley, "_FLAGS_PER_BLOCK", 50)
    assert_contributions_close(model.explain_one(rows[0]), expected)


def test_background_covers_all_phases_of_periodic_stream():
    model = SVR()
    model.learn_many([{"phase": step % 4} for step in range(128)], np.arange(128) % 4)
    assert {id % 4 for id in model.explain_one({"phase": 1}).background} == {0, 1, 2, 3}


# Classification.


def train_on_three_classes(model):
    X = np.random.default_rng(0).normal(size=(150, 4))
    model.learn_many(X, np.array(["c", "a", "b"])[X[:, :3].argmax(axis=1)])
    return X


@pytest.mark.parametrize("multiclass", ["ovo", "dag"])
def test_pairwise_class_margin_is_mean_decision_value_against_other_classes(multiclass):
    model = SVC(kernel="linear", multiclass=multiclass)
    X = train_on_three_classes(model)
    for label in model.classes:
        explanation = model.explain_one(dict(enumerate(X[0])), label=label)
        deviations = X[0] - X[explanation.background].mean(axis=0)
        signs = [(pair[1] == label) - (pair[0] == label) for pair in model.weights]
        weights = signs @ np.array(
            [[by_name[name] for name in range(4)] for by_name in model.weights.values()]
        )
        assert_contributions_close(explanation, dict(enumerate(weights * deviations / 2)))
        assert_sums_to_value(
            explanation, (weights @ X[0] + np.dot(signs, list(model.intercept.values()))) / 2
        )


def test_one_vs_rest_class_margin_is_decision_value():
    model = SVC(multiclass="ovr")
    x = dict(enumerate(train_on_three_classes(model)[0]))
    for label, value in model.decision_one(x).items():
        assert_sums_to_value(model.explain_one(x, label=label), value)


@pytest.mark.parametrize("model_class", [SVC, AutoSVC])
def test_predicted_class_is_explained_by_its_discriminative_feature(model_class):
    model = model_class()
    train_on_three_classes(model)
    for feature, label in enumerate("cab"):
        explanation = model.explain_one({feature: 2.0})
        assert explanation.label == label
        assert max(explanation, key=explanation.get) == feature


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
@pytest.mark.parametrize("sign", [1, -1])
def test_negative_class_gets_negated_contributions(multiclass, sign):
    rows, targets = make_table(60)
    model = SVC(multiclass=multiclass)
    for x, target in zip(rows, sign * targets, strict=True):
        model.learn_one(x, bool(target > 0))
    default_explanation = model.explain_one(rows[0])
    assert default_explanation.label is True
    assert_sums_to_value(default_explanation, model.decision_one(rows[0]))
    assert_contributions_close(
        model.explain_one(rows[0], label=False),
        {name: -contribution for name, contribution in default_explanation.items()},
    )


def test_explain_one_accepts_only_classes_in_window():
    model = SVC(window=4)
    for step, label in enumerate("bbaaaa"):
        model.learn_one({"step": step}, label)
        assert_sums_to_value(model.explain_one({"step": 1}), model.decision_one({"step": 1}))
    model.learn_one({"step": 9}, "c")
    assert model.explain_one({"step": 9}).label == model.predict_one({"step": 9})
    for label in ("b", "unknown"):
        with pytest.raises(ValueError, match=rf"\['a', 'c'\], not '{label}'"):
            model.explain_one({"step": 1}, label=label)


# Edge cases.


@parametrize_model_class
def test_empty_model_gives_zero_contributions(model_class):
    rows, targets = make_table(10)
    emptied = train_model(model_class(), rows, targets)
    emptied.forget_many(range(10))
    for model in (model_class(), emptied):
        explanation = model.explain_one({"amount": 3, "shop": "north"})
        assert explanation == {"amount": 0, "shop": 0}
        assert explanation.background == []
        assert_sums_to_value(explanation, 0)


def test_samples_without_features_give_empty_explanation():
    model = AutoSVR()
    model.learn_many([{}, {}], [1.0, 2.0])
    assert model.explain_one({}) == model.importances == {}


def test_explanation_excludes_time_feature():
    rows, targets = make_table(50)
    timed_rows = [x | {"when": step} for step, x in enumerate(rows)]
    model = train_model(AutoSVR(time_feature="when"), timed_rows, targets)
    assert model.explain_one(timed_rows[0]).keys() == model.importances.keys() == {*EDGE_CASE_ROWS[0]}


@pytest.mark.parametrize(("value", "error"), [(math.inf, ValueError), (object(), TypeError)])
def test_explain_one_error_names_invalid_feature(value, error):
    rows, targets = make_table(50)
    model = train_model(SVC(), rows, targets)
    before = model.explain_one(rows[0])
    with pytest.raises(error, match="feature 'n1'"):
        model.explain_one({"n0": 1.0, "n1": value})
    assert_contributions_close(model.explain_one(rows[0]), before)


def test_explanation_supports_json_deepcopy_and_pickle():
    rows, targets = make_table(50)
    explanation = train_model(SVC(), rows, targets).explain_one(rows[0])
    assert json.loads(json.dumps(explanation)) == explanation
    for variant in (copy.deepcopy(explanation), pickle.loads(pickle.dumps(explanation))):
        assert variant == explanation
        assert vars(variant) == vars(explanation)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_explain_one_cost_scales_with_nonzeros_of_sparse_rows(kernel, monkeypatch):
    X = sparse.random_array((400, 20_000), density=5 / 20_000, format="csr", rng=np.random.default_rng(0))
    model = SVR(kernel=kernel)
    model.learn_many(X, X.sum(axis=1))
    sizes = []
    concatenate_blocks = shapley._concatenate_blocks
    monkeypatch.setattr(
        shapley,
        "_concatenate_blocks",
        lambda blocks: sizes.append(len((rows := concatenate_blocks(blocks)).data)) or rows,
    )
    x = dict(zip(X[[0]].indices.tolist(), X[[0]].data, strict=True))
    explanation = model.explain_one(x)
    assert_sums_to_value(explanation, model.predict_one(x))
    assert 0 < sum(sizes) < 50_000
    if kernel == "linear":
        deviations = X[[0]].toarray()[0] - X[explanation.background].mean(axis=0)
        assert_contributions_close(
            explanation, {name: weight * deviations[name] for name, weight in model.weights.items()}
        )


# Erasure and determinism.


@parametrize_model_class
def test_explanation_is_independent_of_erased_sample(model_class):
    rows, targets = make_table(120, n_numbers=10)
    # The two secret samples allocate different columns, which shifts the columns of all later features.
    secrets = [{"shop": "secret", "a": 5.0, "n7": 1.0}, {"n3": -4.0, "z": "other"}]
    models = [
        train_model(model_class(tol=1e-9), [secret, *rows], np.array([target, *targets]))
        for secret, target in zip(secrets, (3.0, -3.0), strict=True)
    ]
    for variant in models:
        variant.forget(0)
    first, second = (variant.explain_one(rows[0]) for variant in models)
    assert first.keys() == second.keys()
    assert_contributions_close(first, second, 1e-6)
    assert first.baseline == pytest.approx(second.baseline, abs=1e-6)
    if model_class in (AutoSVC, AutoSVR, AutoDetector):
        assert models[0].importances == models[1].importances


def test_explanation_is_independent_of_arrival_numbers_slots_and_key_order():
    rows, targets = make_table(200, n_numbers=10)
    streamed = SVR(window=80, gamma=0.1, tol=1e-9)
    batch_trained = streamed.clone()
    # Remove the missing values, whose imputed mean lags behind the stream.
    rows = [x | {"n2": 0.5} for x in rows]
    for x, target in zip(rows, targets, strict=True):
        streamed.learn_one(dict(reversed(x.items())), target)
    batch_trained.learn_many(rows[-80:], targets[-80:])
    assert_contributions_close(
        streamed.explain_one(rows[0]), batch_trained.explain_one(dict(reversed(rows[0].items()))), 1e-6
    )


@pytest.mark.parametrize("model", [SVC(window=60, update_every=7), OneClassSVM(), AutoSVC(), AutoSVR()])
def test_explain_one_does_not_affect_later_predictions(model):
    rows, targets = make_table(150, n_numbers=8)
    explained = model.clone()
    reference = model.clone()
    for step, x in enumerate(rows):
        for variant in (explained, reference):
            train_model(variant, [x], targets[step : step + 1])
        if step % 10 == 0:
            assert explained.explain_one(x) == explained.explain_one(x)
            explained.explain_one(x | {"shop": f"new {step}"})
            getattr(explained, "importances", None)
    np.testing.assert_allclose(
        compute_outputs(explained, rows), compute_outputs(reference, rows), rtol=0, atol=1e-9
    )


# Importances.

IMPORTANCE_CASES = {
    "numbers": (lambda x: 2 * x["n3"] - x["n5"], {"n3", "n5"}),
    "a category": (lambda x: 2.0 * (x["shop"] == "north") - 1 + x["n4"], {"shop", "n4"}),
    "an interaction": (lambda x: x["n1"] * x["n6"], {"n1", "n6"}),
}


@pytest.mark.parametrize("model_class", [AutoSVC, AutoSVR])
@pytest.mark.parametrize("case_name", IMPORTANCE_CASES)
def test_importances_rank_the_relevant_features_first(model_class, case_name):
    compute_target, relevant = IMPORTANCE_CASES[case_name]
    rows, _ = make_table(600, n_numbers=7)
    importances = train_model(model_class(), rows, np.array(list(map(compute_target, rows)))).importances
    assert set(list(importances)[:2]) == relevant
    assert importances.keys() == set().union(*rows)
    assert sum(importances.values()) == pytest.approx(1)
    assert list(importances.values()) == sorted(importances.values(), reverse=True)


def test_importances_include_features_of_rare_class():
    X = np.random.default_rng(0).normal(size=(1500, 6))
    y = (X[:, 4] > 0).astype(int)
    y[::100] = 2
    X[::100, 1] += 6
    model = AutoSVC()
    model.learn_many(X, y)
    assert set(list(model.importances)[:2]) == {1, 4}


def test_importances_are_uniform_with_one_class():
    model = AutoSVC()
    assert model.importances == {}
    for step in range(3):
        model.learn_one({"step": step + 1, "shop": "north"}, "the only class")
        assert model.importances == {"shop": 0.5, "step": 0.5}
