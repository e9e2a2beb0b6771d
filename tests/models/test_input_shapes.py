"""Tests of batches that lack a learned column, and of vectors of another length."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from streamsvm import SVR, AutoForecaster, AutoSVR
from tests.guarantees.checkpoints import round_trip_checkpoint

MATRIX = np.random.default_rng(0).normal(size=(12, 3))
COLUMNS = {"size": MATRIX[:, 0].tolist(), "shop": ["north", "south"] * 6, "flag": [1, 0, 0, 0] * 3}
TARGETS = MATRIX[:, 1]


def train_model(X, model_class=SVR):
    model = model_class()
    model.learn_many(X, np.resize(TARGETS, len(X)))
    return model


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frame_without_learned_column_raises_and_leaves_model_unchanged(make_frame, name):
    incomplete = make_frame({key: values for key, values in COLUMNS.items() if key != name})
    erased = train_model(make_frame(COLUMNS))
    erased.forget(0)
    from_dicts = train_model(pa.table(COLUMNS).to_pylist())
    for model in (round_trip_checkpoint(train_model(make_frame(COLUMNS), AutoSVR)), erased, from_dicts):
        before = pickle.dumps(model)
        with pytest.raises(ValueError, match=rf"lacks columns .*\['{name}'\]"):
            model.predict_many(incomplete)
        with pytest.raises(ValueError, match=rf"lacks columns .*\['{name}'\]"):
            model.learn_many(incomplete, TARGETS)
        assert pickle.dumps(model) == before


@pytest.mark.parametrize("model_class", [SVR, AutoSVR])
def test_learned_frame_may_omit_columns_only_while_columns_vary(model_class):
    frame = pd.DataFrame(MATRIX, columns=["a", "b", "c"])
    model = train_model(frame[["a", "b"]], model_class)
    with pytest.raises(ValueError, match=r"lacks columns .*\['b'\]"):  # A renamed column.
        model.learn_many(frame[["a", "c"]], TARGETS)
    model.learn_many(frame, TARGETS)
    model = round_trip_checkpoint(model)
    for names in (["b", "c"], ["a", "b", "c"], ["c", "b", "a"]):
        model.learn_many(frame[names], TARGETS)
    with pytest.raises(ValueError, match=r"lacks columns .*\['a'\]"):
        model.learn_many(frame[["b", "c"]], TARGETS)


@pytest.mark.parametrize("make_array", [np.asarray, np.ndarray.tolist])
def test_array_without_learned_column_raises(make_array):
    model = train_model(MATRIX)
    with pytest.raises(ValueError, match=r"shape \(12, 2\) lacks columns .*\[2\]"):
        model.predict_many(make_array(MATRIX[:, :2]))
    with pytest.raises(ValueError, match="lacks columns"):
        model.learn_many(make_array(MATRIX[:, :2]), TARGETS)


def test_absent_feature_of_sparse_input_is_zero():
    model = train_model(MATRIX)
    expected = pytest.approx(model.predict_many(MATRIX * [1, 1, 0]))
    narrow = MATRIX[:, :2]
    assert model.predict_many(sparse.csr_array(narrow)) == expected
    assert model.predict_many([dict(enumerate(row)) for row in narrow]) == expected
    assert model.predict_many(pd.DataFrame(narrow).astype(pd.SparseDtype(float, 0))).to_numpy() == expected


def test_frame_may_omit_rare_features_of_sparse_dicts():
    model = train_model([{"length": 1.0 + step, f"word {step}": 1} for step in range(12)])
    x = {"length": 2.0, "word 3": 1}
    assert model.predict_many(pd.DataFrame([x]))[0] == pytest.approx(model.predict_one(x))
    with pytest.raises(ValueError, match=r"lacks columns .*\['length'\]"):
        model.predict_many(pd.DataFrame([{"word 3": 1}]))


def test_forecaster_requires_input_columns_but_not_lags():
    model = AutoForecaster()
    model.learn_many(TARGETS, MATRIX)
    model.learn_many(TARGETS, MATRIX)
    with pytest.raises(ValueError, match=r"lacks columns .*\[2\]"):
        model.learn_many(TARGETS, MATRIX[:, :2])


def make_vector_rows():
    """Return rows whose vectors have length 4, and all end with a zero."""
    return [{"point": [*row, 0.0]} for row in MATRIX.tolist()]


@pytest.mark.parametrize("length", [1, 3, 5])
@pytest.mark.parametrize("model_class", [SVR, AutoSVR])
def test_vector_of_another_length_raises_and_leaves_model_unchanged(model_class, length):
    model = train_model(make_vector_rows(), model_class)
    model.forget(0)
    message = f"feature 'point': .* length {length}, .* length 4"
    for copy in (model, round_trip_checkpoint(model), pickle.loads(pickle.dumps(model))):
        before = pickle.dumps(copy)
        with pytest.raises(ValueError, match=message):
            copy.predict_one({"point": [1.0] * length})
        with pytest.raises(ValueError, match=message):
            copy.learn_one({"point": str([1.0] * length)}, 0.0)
        assert pickle.dumps(copy) == before
        assert len(copy.predict_many([{"point": value} for value in ([1, 2, 3, 4], [], None)])) == 3


def test_vector_length_is_set_only_by_learned_rows():
    model = SVR()
    with pytest.raises(ValueError, match=r"length 2, .* length 1"):
        model.learn_many([{"point": [1.0]}, {"point": [1.0, 2.0]}], [0.0, 1.0])
    model.predict_one({"point": [1.0] * 7})
    model.learn_many(make_vector_rows(), TARGETS)
    assert {len(x["point"]) for x in model.support().samples} == {4}


def test_vector_length_is_erased_with_its_last_sample():
    models = [train_model([{"size": 1.0}, {"size": 2.0, "point": [1.0] * length}]) for length in (2, 5)]
    for model in models:
        model.forget(1)
    assert pickle.dumps(models[0]) == pickle.dumps(models[1])
    models[0].learn_one({"point": [1.0] * 3}, 0.0)


def test_state_without_vector_lengths_accepts_its_training_rows():
    stored = train_model(make_vector_rows()).__getstate__()
    stored["state"]["vector_lengths"] = []  # As after a migration from format 4.
    model = SVR()
    model.__setstate__(stored)
    model.learn_many(make_vector_rows(), TARGETS)
    model.predict_many(model.support().samples)
    with pytest.raises(ValueError, match="length 2"):
        model.predict_one({"point": [1.0, 2.0]})
