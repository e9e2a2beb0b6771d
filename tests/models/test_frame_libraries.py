"""Tests that the frames, columns and scalars of pandas, Polars and pyarrow give the same results."""

import datetime
import pickle

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from streamsvm import SVC, SVR, AutoForecaster

COLUMNS = {
    "size": [0, 1, None, 3, 4, 5],
    "shop": ["north", "south"] * 3,
    "point": [[float(step), 1.0] for step in range(6)],
    "label": ["no"] * 3 + ["yes"] * 3,
    "target": [0.5, 1.0, 2.0, 2.5, 4.0, 4.5],
    "weight": [1, 2, 1, 1, 3, 1],
    "id": list("abcdef"),
    "time": [datetime.datetime(2024, 1, day) for day in range(1, 7)],
    "owner": [7, 7, 7, 8, 8, 9],
}
FEATURES = {name: COLUMNS[name] for name in ("size", "shop", "point")}
ROWS = pa.table(FEATURES).to_pylist()
FRAME_FACTORIES = [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]
TASKS = [(SVC, "label"), (SVR, "target")]


def learn_and_edit(model, X, columns, target_name):
    y, ids, owners = columns[target_name], columns["id"], columns["owner"]
    model.learn_many(X, y, w=columns["weight"], ids=ids, t=columns["time"], owners=owners)
    assert model.relabel(ids[2], y[5])
    assert model.forget(ids[0])
    assert model.forget(owner=owners[5])
    assert model.forget_many(ids[:2]) == 1
    return model


@pytest.mark.parametrize(("model_class", "target_name"), TASKS)
@pytest.mark.parametrize("make_frame", FRAME_FACTORIES)
def test_frame_arguments_give_same_model_as_lists(make_frame, model_class, target_name):
    expected = learn_and_edit(model_class(), ROWS, COLUMNS, target_name)
    model = learn_and_edit(model_class(), make_frame(FEATURES), make_frame(COLUMNS), target_name)
    assert model.held_ids() == ["c", "d", "e"]
    assert model.predict_many(ROWS).tolist() == expected.predict_many(ROWS).tolist()
    assert model.decision_many(make_frame(FEATURES)).to_numpy() == pytest.approx(expected.decision_many(ROWS))


@pytest.mark.parametrize(("model_class", "target_name"), TASKS)
def test_learn_one_reads_pyarrow_scalars_as_python_values(model_class, target_name):
    def train_by_row(columns):
        model = model_class()
        for index in range(6):
            x = {name: columns[name][index] for name in FEATURES}
            model.learn_one(
                x, *(columns[name][index] for name in (target_name, "weight", "id", "time", "owner"))
            )
        return model

    model, expected = (train_by_row(columns) for columns in (pa.table(COLUMNS), COLUMNS))
    assert model.forget("a") and model.forget(owner=9)
    assert expected.forget("a") and expected.forget(owner=9)
    assert model.predict_many(ROWS).tolist() == expected.predict_many(ROWS).tolist()


def test_pyarrow_scalars_in_lists_and_tuples_are_converted():
    table = pa.table(COLUMNS)
    model = SVC()
    model.learn_many(ROWS, list(table["label"]), ids=list(zip(table["id"], table["owner"], strict=True)))
    assert model.classes == ["no", "yes"]
    assert model.forget(("a", 7))


@pytest.mark.parametrize("make_frame", FRAME_FACTORIES)
def test_frame_in_place_of_column_raises_and_leaves_model_unchanged(make_frame):
    model = learn_and_edit(SVC(), ROWS, COLUMNS, "label")
    before = pickle.dumps(model)
    frame = make_frame({"id": COLUMNS["id"]})
    with pytest.raises(TypeError, match="ids must be one column"):
        model.forget_many(frame)
    with pytest.raises(TypeError, match="an id must be hashable"):
        model.forget(frame["id"])
    with pytest.raises(ValueError, match=r"ids must be a sequence .* \(6, 1\)"):
        model.learn_many(ROWS, COLUMNS["label"], ids=frame)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("make_frame", FRAME_FACTORIES)
def test_forecaster_accepts_frames_and_missing_targets(make_frame):
    columns = {"y": [1.0, 3.0, None, 4.0, 2.0, 5.0]}
    expected = AutoForecaster()
    expected.learn_many(columns["y"], ROWS)
    expected.learn_one(None)
    model = AutoForecaster()
    y = make_frame(columns)["y"]
    model.learn_many(y, make_frame(FEATURES))
    model.learn_one(y[2])
    assert model.forecast(6, make_frame(FEATURES)) == pytest.approx(expected.forecast(6, ROWS))
