"""Tests of the order of day and month that a model infers for strings such as "31/01/2024"."""

import datetime
import warnings

import numpy as np
import pandas as pd
import pytest

from streamsvm import SVR, AutoForecaster, AutoSVR, FeatureWarning
from tests.guarantees.checkpoints import (
    assert_checkpoints_equivalent,
    round_trip_checkpoint,
)

DAY_FIRST = "%d/%m/%Y"
MONTH_FIRST = "%m/%d/%Y"
DATES = [datetime.date(2024, 1, 1) + datetime.timedelta(days=day) for day in range(70)]
TARGETS = [float(date.weekday() >= 5) for date in DATES]

pytestmark = pytest.mark.filterwarnings("ignore:feature 'at' has dates that are read as categories")


def make_rows(dates, date_format=None):
    return [{"at": date if date_format is None else date.strftime(date_format)} for date in dates]


def learn_rows(model, rows):
    for index, x in enumerate(rows):
        model.predict_one(x)
        model.learn_one(x, TARGETS[index])
    return model


@pytest.mark.parametrize("model_class", [SVR, AutoSVR])
@pytest.mark.parametrize("date_format", [DAY_FIRST, MONTH_FIRST])
def test_frame_of_date_strings_predicts_as_frame_of_dates(model_class, date_format):
    predictions = []
    for rows in (make_rows(DATES), make_rows(DATES, date_format)):
        model = model_class()
        with warnings.catch_warnings(action="error", category=FeatureWarning):
            model.learn_many(pd.DataFrame(rows[:60]), TARGETS[:60])
            predictions.append(np.asarray(round_trip_checkpoint(model).predict_many(pd.DataFrame(rows[60:]))))
    assert predictions[1] == pytest.approx(predictions[0], abs=1e-3)


def test_forecaster_reads_date_strings_as_its_time_index():
    forecasts = []
    for rows in (make_rows(DATES), make_rows(DATES, DAY_FIRST)):
        model = AutoForecaster()
        model.learn_many(TARGETS[:60], rows[:60])
        model.learn_one(TARGETS[63], rows[63])  # The date shows that three steps are missing.
        forecasts.append(model.forecast(6, rows[64:]))
    assert forecasts[1] == pytest.approx(forecasts[0], abs=1e-3)


def test_first_unambiguous_date_converts_held_categories():
    model = learn_rows(SVR(), make_rows(DATES[:13], DAY_FIRST))
    expected_model = learn_rows(SVR(), make_rows(DATES[:13]))
    for candidate in (model, expected_model):
        candidate.forget(0)  # An erasure recomputes gamma, which otherwise depends on the history.
    assert model.columns == {"at": "date"}
    assert model.predict_many(make_rows(DATES, DAY_FIRST)) == pytest.approx(
        expected_model.predict_many(make_rows(DATES)), abs=1e-3
    )


def test_date_order_outlasts_eviction_of_unambiguous_dates():
    model = learn_rows(SVR(window=8), make_rows(DATES[:43], DAY_FIRST))  # Until 12 February.
    assert model.columns == {"at": "date"}


def test_erasure_of_only_unambiguous_date_erases_date_order():
    models = [
        learn_rows(SVR(), [*make_rows(DATES[:12], DAY_FIRST), {"at": last_date}])
        for last_date in ("13/01/2024", "01/13/2024")
    ]
    for model in models:
        assert model.columns == {"at": "date"}
        model.forget(12)
        assert model.columns != {"at": "date"}
    assert_checkpoints_equivalent(*models)


def test_later_evidence_reverses_date_order():
    rows = make_rows([DATES[12]], MONTH_FIRST) + make_rows(DATES[:40], DAY_FIRST)
    model = learn_rows(SVR(window=20), rows)
    held_dates = {sample["at"].strftime("%Y-%m") for sample in model.support().samples}
    assert held_dates == {"2024-01", "2024-02"}


def test_version_numbers_remain_categories():
    model = learn_rows(SVR(), [{"at": version} for version in ["1.2.3", "1.13.10", "2.0.1"] * 8])
    assert model.columns == {"at": "category"}
