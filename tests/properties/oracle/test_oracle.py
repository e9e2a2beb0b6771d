"""Tests that the oracle rejects incorrect models."""

import pytest

from streamsvm import SVC, AutoSVC, AutoSVR
from tests.properties.history import History
from tests.properties.oracle import checks
from tests.properties.scenarios import BASE_PARAMS, MODEL_CLASSES, Scenario
from tests.properties.streams import draw_dense_row

parametrize_model_class = pytest.mark.parametrize("model_class", [*MODEL_CLASSES, AutoSVC, AutoSVR])


def make_checked_history(model_class, directory):
    history = History(
        Scenario(
            model_class, draw_dense_row, 100, BASE_PARAMS | {"C": 5.0, "multiclass": "ovo", "epsilon": 0.1}
        ),
        0,
        directory,
    )
    history.fill_window()
    history.check_model()
    return history


def assert_rejected(history, checkpoint, message):
    with pytest.raises(AssertionError, match=message):
        checks.check_model(
            history.model, history.params, history.reference_window, checkpoint, history.draw_probes()
        )


@parametrize_model_class
@pytest.mark.parametrize("offset", [-1e-5, 1e-5])
def test_oracle_rejects_shifted_intercept(model_class, offset, tmp_path):
    history = make_checked_history(model_class, tmp_path)
    checkpoint = history.save_and_read_checkpoint()
    checkpoint.svms[-1].solutions[0].intercept += offset
    assert_rejected(history, checkpoint, "KKT")


@parametrize_model_class
def test_oracle_rejects_scaled_multiplier(model_class, tmp_path):
    history = make_checked_history(model_class, tmp_path)
    checkpoint = history.save_and_read_checkpoint()
    beta = checkpoint.svms[-1].solutions[0].beta
    beta[beta.argmax()] *= 0.9999
    assert_rejected(history, checkpoint, "KKT")


@pytest.mark.parametrize("model_class", MODEL_CLASSES)
def test_oracle_rejects_predictions_that_differ_from_saved_solution(model_class, tmp_path):
    history = make_checked_history(model_class, tmp_path)
    checkpoint = history.save_and_read_checkpoint()
    history.model.mutate({"gamma": 1.001 * history.model.gamma_})
    assert_rejected(history, checkpoint, "wrong decision values")


def test_oracle_rejects_sample_that_should_have_been_erased(tmp_path):
    history = make_checked_history(SVC, tmp_path)
    del history.reference_window.held_samples[7]
    assert_rejected(history, history.save_and_read_checkpoint(), "held ids differ")
