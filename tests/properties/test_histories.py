"""Tests that, after any sequence of calls, a model is the exact SVM of the samples that it should hold."""

import dataclasses

import pytest

from streamsvm import LargeMarginClassifier
from tests.cases import mark_long
from tests.internals import get_svm_state
from tests.properties.history import History
from tests.properties.scenarios import (
    LARGE_SCENARIOS,
    LINEAR_SCENARIOS,
    MANY_CLASS_SCENARIOS,
    MODEL_CLASSES,
    PARAMETER_CHOICES,
    SELF_TUNING_SCENARIOS,
    TABLEAU_SCENARIOS,
    Scenario,
    make_random_scenario,
)
from tests.properties.streams import draw_table_row

# Each batch solve of these scenarios takes seconds, so a complete round runs only with --long.
SLOW_SCENARIOS = {
    "svr-smo": LARGE_SCENARIOS["svr-smo"],
    "svc-smo-small-cache": LARGE_SCENARIOS["svc-smo-small-cache"],
    "svc-wide": LINEAR_SCENARIOS["svc-wide"],
}


def mark_slow_scenarios(scenarios):
    return [mark_long(name) if name in SLOW_SCENARIOS else name for name in scenarios]


@pytest.mark.parametrize("name", SLOW_SCENARIOS)
def test_slow_scenario_is_exact_after_batch_and_update(name, tmp_path):
    history = History(dataclasses.replace(SLOW_SCENARIOS[name], run_lengths=(2,)), 0, tmp_path)
    for step in (history.fill_window, history.learn_one, history.relabel_samples):
        history.run_step(step)
    history.check_model()
    assert get_svm_state(history.model).has_linear_solver == (name in LINEAR_SCENARIOS)


@pytest.mark.parametrize("name", mark_slow_scenarios(LARGE_SCENARIOS))
def test_model_with_large_window_stays_exact(name, tmp_path):
    History(LARGE_SCENARIOS[name], 0, tmp_path).run_rounds(n_rounds=1)


@pytest.mark.parametrize("name", SELF_TUNING_SCENARIOS)
def test_self_tuning_members_stay_exact(name, tmp_path):
    History(SELF_TUNING_SCENARIOS[name], 0, tmp_path).run_rounds(n_rounds=2)


SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 8))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", TABLEAU_SCENARIOS)
def test_model_with_large_margin_set_stays_exact(name, seed, tmp_path):
    history = History(TABLEAU_SCENARIOS[name], seed, tmp_path)
    history.run_step(history.fill_window)
    for _ in range(3):
        history.run_step(history.learn_one)
    assert any(subproblem.tableau.n_pivots for subproblem in get_svm_state(history.model).subproblems)
    history.run_rounds(n_rounds=4 if seed else 1)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", MANY_CLASS_SCENARIOS)
def test_classifier_with_many_classes_stays_exact(name, seed, tmp_path):
    History(MANY_CLASS_SCENARIOS[name], seed, tmp_path).run_rounds(n_rounds=4 if seed else 1)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", mark_slow_scenarios(LINEAR_SCENARIOS))
def test_linear_solver_stays_exact(name, seed, tmp_path):
    history = History(LINEAR_SCENARIOS[name], (list(LINEAR_SCENARIOS).index(name), seed), tmp_path)
    history.run_step(history.fill_window)
    assert get_svm_state(history.model).has_linear_solver or LINEAR_SCENARIOS[name].choice_overrides
    history.run_rounds(n_rounds=4 if seed else 1)


@pytest.mark.parametrize("loss", PARAMETER_CHOICES["loss"])
def test_classifier_with_smooth_loss_stays_exact(loss, tmp_path):
    fixed_params = {"loss": loss, "kernel": "rbf", "solver": "auto"}
    scenario = Scenario(
        LargeMarginClassifier, draw_table_row, 200, fixed_params, n_classes=3, is_weighted=True
    )
    History(scenario, 0, tmp_path).run_rounds(n_rounds=1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("model_class", MODEL_CLASSES)
def test_model_with_random_parameters_stays_exact(model_class, seed, tmp_path):
    scenario = make_random_scenario(model_class, seed, window=160)
    History(scenario, (MODEL_CLASSES.index(model_class), seed), tmp_path).run_rounds(n_rounds=2)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(1, 3))
@pytest.mark.parametrize("name", LARGE_SCENARIOS)
def test_model_with_large_window_stays_exact_over_long_history(name, seed, tmp_path):
    History(LARGE_SCENARIOS[name], seed, tmp_path).run_rounds(n_rounds=4)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(1, 3))
@pytest.mark.parametrize("name", SELF_TUNING_SCENARIOS)
def test_large_self_tuning_members_stay_exact_over_long_history(name, seed, tmp_path):
    History(dataclasses.replace(SELF_TUNING_SCENARIOS[name], window=2100), seed, tmp_path).run_rounds(
        n_rounds=4
    )


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3, 12))
@pytest.mark.parametrize("model_class", MODEL_CLASSES)
def test_model_with_random_parameters_stays_exact_over_long_history(model_class, seed, tmp_path):
    scenario = make_random_scenario(model_class, seed, window=400)
    History(scenario, (MODEL_CLASSES.index(model_class), seed), tmp_path).run_rounds(n_rounds=4)
