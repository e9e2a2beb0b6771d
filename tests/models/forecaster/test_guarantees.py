"""Tests of the forecaster's erasure, atomicity and serialisation guarantees."""

import pickle
import struct

import pytest

from streamsvm import AutoForecaster
from streamsvm.models.auto.backend import EnsembleBackend
from tests.cases import mark_long
from tests.guarantees.checkpoints import (
    assert_checkpoints_equivalent,
    round_trip_checkpoint,
    round_trip_pickle,
    serialize_checkpoint,
)
from tests.models.forecaster.series import make_daily_sales, make_trained_forecaster

YS, XS = make_daily_sales(140)
SECRET_VALUE = 987.654321
N_INITIAL_ROWS = 90


def train_with_secret_sample(index, y, extra_features, window=60):
    model = make_trained_forecaster(YS[:index], XS[:index], AutoForecaster(window=window))
    model.learn_one(y, XS[index] | extra_features, id="secret", owner="secret owner")
    return make_trained_forecaster(YS[index + 1 : N_INITIAL_ROWS], XS[index + 1 : N_INITIAL_ROWS], model)


def assert_equivalent_before_and_after_training(first, second):
    assert first.forecast(9) == pytest.approx(second.forecast(9), abs=1e-4)
    assert_checkpoints_equivalent(first, second)
    for model in (first, second):
        make_trained_forecaster(YS[N_INITIAL_ROWS:], XS[N_INITIAL_ROWS:], model)
    assert first.forecast(9) == pytest.approx(second.forecast(9), abs=1e-3)
    assert first.held_ids() == second.held_ids()


@pytest.mark.parametrize("index", [mark_long(0), 29, 30, mark_long(70), N_INITIAL_ROWS - 1])
def test_forecaster_is_independent_of_erased_sample(index):
    first = train_with_secret_sample(
        index, -SECRET_VALUE, {"price": SECRET_VALUE, "day": "1999-01-01", "secret feature": "secret"}
    )
    second = train_with_secret_sample(index, YS[index], {})
    assert first.forget("secret") is second.forget(owner="secret owner") is (index >= 30)
    for stored in (serialize_checkpoint(first), pickle.dumps(first)):
        assert b"secret" not in stored
        assert (
            struct.pack("<d", SECRET_VALUE)[:7] not in stored
        )  # The last byte holds the sign, so it is excluded.
    assert_equivalent_before_and_after_training(first, second)
    assert first.certificate().kkt_violation <= 1e-6


def test_erased_sample_is_equivalent_to_missing_target():
    model = train_with_secret_sample(50, SECRET_VALUE, {}, window=None)
    assert model.forget_many(["secret", "never seen"]) == 1
    reference = AutoForecaster(window=None)
    reference.learn_many([*YS[:50], None, *YS[51:N_INITIAL_ROWS]], XS[:N_INITIAL_ROWS])
    assert model.forecast(9) == pytest.approx(reference.forecast(9), abs=1e-4)


def test_erasing_all_samples_leaves_empty_forecaster():
    model = make_trained_forecaster(YS[:20], XS[:20])
    assert model.forget_many(range(20)) == 20
    assert (model.forecast(1), model.columns) == ([0.0], {})
    assert make_trained_forecaster([5.0], model=round_trip_checkpoint(model)).forecast(1) == [5.0]


def test_relabel_updates_lag_features():
    first = train_with_secret_sample(88, SECRET_VALUE, {})
    second = train_with_secret_sample(88, 0.0, {})
    assert first.relabel("secret", YS[88])
    assert second.relabel("secret", YS[88])
    assert first.forecast(1, XS[N_INITIAL_ROWS:][:1]) == pytest.approx([YS[N_INITIAL_ROWS]], abs=3)
    assert_equivalent_before_and_after_training(first, second)


@pytest.mark.parametrize("round_trip", [round_trip_checkpoint, round_trip_pickle])
def test_copy_with_pending_rows_resumes_like_original(round_trip):
    model = make_trained_forecaster(
        YS[: N_INITIAL_ROWS - 2], XS[: N_INITIAL_ROWS - 2], AutoForecaster(window=60)
    )
    model.row_by_row().predict_one(XS[N_INITIAL_ROWS - 2])
    reference = round_trip(model)
    forecasts = [
        forecaster.row_by_row().predict_one(XS[N_INITIAL_ROWS - 1]) for forecaster in (model, reference)
    ]
    assert forecasts[0] == pytest.approx(forecasts[1], abs=1e-9)
    for forecaster in (model, reference):
        forecaster.learn_one(YS[N_INITIAL_ROWS - 1], XS[N_INITIAL_ROWS - 1])
    assert model.held_ids()[-2:] == [N_INITIAL_ROWS - 3, N_INITIAL_ROWS - 1]
    assert_equivalent_before_and_after_training(model, reference)


def test_clone_with_smaller_window_preserves_series():
    model = make_trained_forecaster(YS[:N_INITIAL_ROWS], XS[:N_INITIAL_ROWS]).clone(
        {"window": 50}, include_attributes=True
    )
    assert (model.n_samples, model.seasons) == (50, (7,))
    make_trained_forecaster(YS[N_INITIAL_ROWS:-1], XS[N_INITIAL_ROWS:-1], model)
    assert model.forecast(1, XS[-1:]) == pytest.approx(YS[-1:], abs=3)


@pytest.mark.parametrize(
    "step", [EnsembleBackend._fit_store, EnsembleBackend.learn_rows, EnsembleBackend._replay_rows]
)
def test_interrupted_call_leaves_forecaster_unchanged(step, monkeypatch):
    is_learn_step = step is EnsembleBackend.learn_rows

    def run_step_and_interrupt(*arguments, **keywords):
        is_last_step = is_learn_step and not arguments[0].full_window_engine.transaction.is_compound
        if not is_last_step:
            step(*arguments, **keywords)
        raise KeyboardInterrupt

    model = make_trained_forecaster(YS[:40], XS[:40])
    reference = round_trip_pickle(model)
    monkeypatch.setattr(EnsembleBackend, step.__name__, run_step_and_interrupt)
    for call in (
        lambda: model.relabel(30, SECRET_VALUE),
        lambda: model.learn_many([SECRET_VALUE] * 3, XS[40:43]),
    ):
        with pytest.raises(KeyboardInterrupt):
            call()
    n_learned = 40
    try:
        while True:  # Loop until the update for some row calls `step`.
            model.learn_one(YS[n_learned], XS[n_learned])
            n_learned += 1
    except KeyboardInterrupt:
        monkeypatch.undo()
    assert_equivalent_before_and_after_training(
        model, make_trained_forecaster(YS[40:n_learned], XS[40:n_learned], reference)
    )
