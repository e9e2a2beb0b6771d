"""The columns of learned data frames after an erasure."""

import pickle

import numpy as np
import pandas as pd
import pytest

from streamsvm import SVR, AutoSVR
from tests.guarantees.checkpoints import (
    assert_checkpoints_equivalent,
    round_trip_checkpoint,
)

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["a", "b"]).assign(refund=0.0)


@pytest.mark.parametrize("model_class", [SVR, AutoSVR])
def test_predict_many_accepts_training_frame_after_erasure_of_nonzero_rows(model_class):
    frame = FRAME.assign(refund=[2.5] * 25 + [0.0] * 15)
    model = model_class()
    model.learn_many(frame, frame["a"])
    model = pickle.loads(pickle.dumps(round_trip_checkpoint(model)))
    model.forget_many(range(25))
    expected = model.predict_many(frame.to_dict("records"))
    for restored_model in (model, round_trip_checkpoint(model)):
        assert restored_model.predict_many(frame).to_numpy() == pytest.approx(expected)
        with pytest.raises(ValueError, match=r"has not learned: \['order'\]"):
            restored_model.predict_many(frame[:1].assign(order=1234))


@pytest.mark.parametrize("erased_index", [0, 20, 39])
def test_forget_removes_columns_of_erased_frame_and_keeps_those_of_others(erased_index):
    row = FRAME[erased_index : erased_index + 1]
    models = []
    for erased_rows in (row, row.assign(secret=0.0), row.to_dict("records")):
        model = SVR()
        for X in (FRAME[:erased_index], erased_rows, FRAME[erased_index + 1 :]):
            model.learn_many(X, pd.DataFrame(X)["a"])
        model.forget(erased_index)
        models.append(model)
        assert len(model.predict_many(FRAME.assign(refund=2.5))) == len(FRAME)
    for model in models[1:]:
        assert_checkpoints_equivalent(model, models[0])
