"""Tests of features whose strings are numbers with a unit."""

import numpy as np
import pytest

from streamsvm import SVR, AutoSVR
from tests.guarantees.checkpoints import assert_checkpoints_equivalent, round_trip_checkpoint

WEIGHTS = np.arange(40.0)
TARGETS = np.sin(WEIGHTS / 8)


def make_rows(weights, unit=None):
    return [{"weight": weight if unit is None else f"{weight:g} {unit}"} for weight in weights]


@pytest.mark.parametrize("model_class", [SVR, AutoSVR])
def test_numbers_with_one_unit_predict_as_plain_numbers(model_class):
    predictions = []
    for unit in (None, "kg"):
        model = model_class()
        model.learn_many(make_rows(WEIGHTS, unit), TARGETS)
        predictions.append(round_trip_checkpoint(model).predict_many(make_rows(WEIGHTS + 0.5, unit)))
    assert predictions[1] == pytest.approx(predictions[0], abs=1e-3)


@pytest.mark.parametrize(
    ("values", "expected_type"),
    [
        ([f"{number} kg" for number in range(8)], "number"),
        (["2WD", "4WD"], "category"),
        ([f"{number}{suffix}" for number in range(6) for suffix in "AB"], "category"),
    ],
)
def test_stream_infers_a_unit_only_from_many_values_that_share_it(values, expected_type):
    model = SVR()
    for step, value in enumerate(values * 4):
        model.predict_one({"value": value})
        model.learn_one({"value": value}, step % 3)
    assert model.columns == {"value": expected_type}


def test_erasure_of_sample_that_decided_the_unit_erases_the_unit():
    models = [SVR(), SVR()]
    for model, last_weight in zip(models, (5, 4), strict=True):
        model.learn_many(make_rows([*range(5), last_weight], "kg"), TARGETS[:6])
        model.forget(5)
    assert_checkpoints_equivalent(*models)
