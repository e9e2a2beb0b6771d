"""A configuration that builds partition trees on a few hundred rows, its data, and an oracle for leaves."""

import copy
import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from sklearn import svm

from streamsvm import AutoSVC, AutoSVR
from streamsvm.core import ARRIVAL
from streamsvm.models.auto.config import EnsembleConfig, MemberSelectionConfig, PartitionConfig, TuningConfig
from streamsvm.models.base import run_transaction
from tests.guarantees.observations import find_differences
from tests.guarantees.streams import is_classifier

SMALL_CONFIG = EnsembleConfig(
    primary_window=120,
    max_rbf_samples=300,
    # Members are never deactivated for their weight, so that every test reaches the trees.
    members=MemberSelectionConfig(short_windows=((32, 1.0), (1, 1.0)), min_relative_weight=0.0),
    tuning=TuningConfig(max_cold_start_steps=16, classifier_warm_start_steps=8, regressor_warm_start_steps=8),
    partition=PartitionConfig(
        split_size=100,
        block_size=90,
        max_leaf_size=200,
        n_tuning_steps=8,
        steps_per_update=3,
        preparation_rows=32,
        reduced_primary_window=60,
    ),
)
MAX_DECISION_VALUE = 1.5  # The bound on a classifier leaf's absolute decision value.


def apply_config(monkeypatch, config=SMALL_CONFIG):
    for model_class in (AutoSVC, AutoSVR):
        monkeypatch.setattr(model_class, "_config", config)


def make_data(model_class, row_count, seed=0, n_classes=3):
    """Return rows of two relevant numbers and a category, and their targets."""
    rng = np.random.default_rng(seed)
    a, b, group, noise = rng.uniform(-1, 1, (row_count, 4)).T
    signal = np.sin(5 * a) * np.cos(4 * b) + 0.3 * (group > 0) + 0.05 * noise
    rows = [
        {"a": first, "b": second, "shop": "north" if third > 0 else "south"}
        for first, second, third in zip(a.tolist(), b.tolist(), group.tolist(), strict=True)
    ]
    if model_class is AutoSVC:
        return rows, np.digitize(signal, np.linspace(-0.7, 1.0, n_classes + 1)[1:-1]).tolist()
    return rows, signal.tolist()


QUERIES, _ = make_data(AutoSVR, 40, seed=99)


def learn_stream(model, rows, targets, **columns):
    """Learn the rows one by one. Each of `columns` has the values of one keyword of `learn_one`."""
    for index, (x, y) in enumerate(zip(rows, targets, strict=True)):
        model.learn_one(x, y, **{name: values[index] for name, values in columns.items()})
    return model


def learn_batch(model, rows, targets, **columns):
    model.learn_many(rows, targets, **columns)
    return model


@functools.cache
def _train_model(model_class, row_count, window):
    return learn_stream(model_class(window=window, tol=1e-9), *make_data(model_class, row_count))


def get_trained_model(model_class, row_count=400, window=None):
    """Return a copy of a model that has learned `make_data` as a stream, under `SMALL_CONFIG`."""
    return copy.deepcopy(_train_model(model_class, row_count, window))


def get_partition(model):
    """Return the partition member, which must be active."""
    partition = run_transaction(model, lambda state: state.backend.ensemble.partition)
    assert partition is not None, "the partition member is inactive"
    return partition


def get_forest(model):
    return get_partition(model)._get_forest()


def list_leaf_arrivals(model):
    """Return, for each tree, a list with the arrival numbers of each leaf's samples."""
    forest = get_forest(model)
    leaves = list(forest.iter_leaves())
    return [
        [forest.list_samples(leaf)[:, ARRIVAL].tolist() for leaf in leaves if leaf.tree is tree]
        for tree in forest.trees
    ]


def assert_samples_partitioned(model):
    """Assert that each held sample, whose id must be its arrival number, is in one leaf of each tree."""
    for leaves in list_leaf_arrivals(model):
        assert len(leaves) > 1
        assert sorted(itertools.chain(*leaves)) == model.held_ids()


def observe_outputs(model):
    """Return the held ids, the members and the outputs for `QUERIES`."""
    observation = {
        "held_ids": model.held_ids(),
        "members": [tuple(member) for member in model.members],
        "decisions": np.asarray(
            (model.decision_many if is_classifier(model) else model.predict_many)(QUERIES)
        ),
    }
    if is_classifier(model):
        observation["probabilities"] = np.asarray(model.predict_proba_many(QUERIES))
    return observation


def assert_outputs_equal(first, second):
    differences = find_differences(observe_outputs(first), observe_outputs(second))
    assert not differences, "\n".join(differences)


class TrainingData(NamedTuple):
    """All that a model has learned, by arrival number."""

    rows: list[dict[str, Any]]
    targets: list[Any]
    weights: Any = None


def _get_column_value(x, key):
    """Return the value of `x` in the column `key`, which is a numeric feature's name or a category."""
    value = x.get(key, key in x.values())
    return 0.0 if isinstance(value, str) else float(np.nan if value is None else value)


def compute_kernel_matrix(kernel, column_keys, rows):
    """Return the Gram matrix of the feature dicts `rows` under the leaf's `kernel`, by its docstring."""
    values = np.array(
        [[_get_column_value(x, column_keys[column]) for column in kernel.columns] for x in rows]
    )
    fill, shift, scale = kernel.scaling
    values = np.where(np.isnan(values), fill, values)
    for column, (knots, levels) in enumerate(zip(kernel.knots, kernel.knot_values, strict=True)):
        raw = values[:, column]
        excess = (raw - raw.clip(knots[0], knots[-1])) / (knots[-1] - knots[0])
        values[:, column] = (
            np.interp(raw, knots, levels) + (levels[-1] - levels[0]) * np.arcsinh(2 * excess) / 2
        )
    points = np.hstack(((values - shift) * scale, values[:, : len(kernel.knots)] @ kernel.directions))
    return np.exp(-cdist(points, points, "sqeuclidean"))


def _fit_sklearn_regressor(kernel, gram, targets, weights):
    """Return the fitted values, of shape (n_samples, 1). LIBSVM gets targets of unit scale."""
    scale = kernel.target_scale
    batch = svm.SVR(kernel="precomputed", C=kernel.C / scale, epsilon=kernel.epsilon / scale, tol=1e-7)
    return scale * batch.fit(gram, targets / scale, weights).predict(gram)[:, None]


def _fit_sklearn_classifiers(kernel, gram, codes, weights, n_classes):
    """Return the decision values for each pair of class codes, of shape (n_samples, n_problems)."""
    columns = []
    for positive, negative in ((first, second) for first in range(n_classes) for second in range(first)):
        if not (positive in codes and negative in codes):
            columns.append(np.full(len(codes), float(positive in codes) - float(negative in codes)))
            continue
        is_used = np.isin(codes, (positive, negative))
        batch = svm.SVC(kernel="precomputed", C=kernel.C, tol=1e-7)
        batch.fit(gram[np.ix_(is_used, is_used)], codes[is_used] == positive, weights[is_used])
        columns.append(
            batch.decision_function(gram[:, is_used]).clip(-MAX_DECISION_VALUE, MAX_DECISION_VALUE)
        )
    return np.column_stack(columns)


def assert_leaves_match_sklearn(model, data):
    """Assert that the trees' values for their samples are the mean of scikit-learn's, fitted on each leaf."""
    partition, forest = get_partition(model), get_forest(model)
    references = forest.samples.list_references()
    arrivals = references[:, ARRIVAL]
    actual = partition.compute_decision_values(forest.samples.get_rows(references))
    targets = np.array(data.targets)[arrivals]
    weights = np.ones(len(arrivals)) if data.weights is None else np.array(data.weights)[arrivals]
    codes = forest.samples.get_targets(references).astype(int) if is_classifier(model) else None
    if codes is not None:
        assert len(set(zip(codes, targets, strict=True))) == len(set(codes)) == len(set(targets))
        weights *= [dict(enumerate(forest.plan.class_factors)).get(code, 1.0) for code in codes]

    expected, leaf_counts = np.zeros(actual.shape), np.zeros(len(arrivals))
    for leaf in forest.iter_leaves():
        leaf_arrivals = forest.list_samples(leaf)[:, ARRIVAL]
        assert np.isin(leaf_arrivals, arrivals).all()
        indices = arrivals.searchsorted(leaf_arrivals)
        kernel = forest.get_kernel(leaf.kernel_key)
        rows = [data.rows[arrival] for arrival in leaf_arrivals]
        gram = compute_kernel_matrix(kernel, forest.context.table.column_keys, rows)
        if codes is None:
            expected[indices] += _fit_sklearn_regressor(kernel, gram, targets[indices], weights[indices])
        else:
            n_classes = len(forest.context.store.solution.class_weights)
            expected[indices] += _fit_sklearn_classifiers(
                kernel, gram, codes[indices], weights[indices], n_classes
            )
        leaf_counts[indices] += 1
    is_compared = leaf_counts == len(forest.trees)
    assert is_compared.sum() >= SMALL_CONFIG.partition.split_size
    scale = 1.0 if codes is not None else targets.std() or 1.0
    # LIBSVM keeps its kernel values in single precision.
    expected /= len(forest.trees)
    np.testing.assert_allclose(actual[is_compared], expected[is_compared], rtol=0, atol=1e-3 * scale)
