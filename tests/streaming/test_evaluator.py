"""Prequential evaluation: scores, stored state, task inference and quantile alerts."""

import json
import random

import pytest
from river import anomaly, base, datasets, dummy, evaluate, linear_model, metrics, preprocessing, stats

from streamsvm.preprocessing.labels import MAX_CLASSES
from streamsvm.streaming.evaluation.alerts import QuantileAlerter
from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator
from streamsvm.streaming.model_selection import infer_task


def make_rows(pairs):
    return [(x, y, {}, line) for line, (x, y) in enumerate(pairs, 1)]


def make_labelled_rows(labels):
    return make_rows(({}, y) for y in labels)


class MovingAverageDetector(base.AnomalyDetector):
    """A detector whose score is the distance from the moving average of the learned values."""

    def __init__(self):
        self.mean = 0.0

    def learn_one(self, x):
        self.mean += 0.1 * (x["value"] - self.mean)

    def score_one(self, x):
        return abs(x["value"] - self.mean)


def make_gaussian_rows(count, mean=0.0, seed=0):
    rng = random.Random(seed)
    return make_rows(({"value": rng.gauss(mean, 1)}, None) for _ in range(count))


def collect_alerts(evaluator, rows):
    alerts = []
    evaluator.process_rows(rows, lambda row, result: alerts.append(result.is_alert))
    return alerts


@pytest.mark.parametrize(
    ("dataset", "model", "metric", "key"),
    [
        (datasets.Phishing(), linear_model.LogisticRegression(), metrics.Accuracy(), "accuracy"),
        (datasets.Phishing(), dummy.NoChangeClassifier(), metrics.Accuracy(), "no_change_accuracy"),
        (datasets.TrumpApproval(), linear_model.LinearRegression(), metrics.MAE(), "mae"),
        (datasets.TrumpApproval(), dummy.StatisticRegressor(stats.Mean()), metrics.MAE(), "mean_mae"),
    ],
)
def test_scores_match_river_progressive_validation(dataset, model, metric, key):
    pipeline = preprocessing.StandardScaler() | model
    evaluator = PrequentialEvaluator(pipeline.clone())
    evaluator.process_rows(make_rows(dataset))
    assert evaluator.get_summary()[key] == pytest.approx(
        evaluate.progressive_val_score(dataset, pipeline, metric).get()
    )


def test_summary_reports_recall_baselines_and_unlabelled_rows():
    evaluator = PrequentialEvaluator(dummy.NoChangeClassifier())
    predictions = []
    evaluator.process_rows(
        make_labelled_rows([0, 0, None, "", 0, 0]), lambda row, prediction: predictions.append(prediction)
    )
    assert predictions == [None, 0, 0, 0, "", 0]
    expected = {
        "task": "classification",
        "rows": 6,
        "unlabelled": 1,
        "accuracy": 2 / 4,
        "no_change_accuracy": 2 / 4,
        "majority_accuracy": 3 / 4,
        "recall": {"": 0.0, "0": 2 / 3},
    }
    assert {name: evaluator.get_summary()[name] for name in expected} == expected


def test_delayed_label_scores_original_prediction():
    evaluator = PrequentialEvaluator(dummy.NoChangeClassifier())
    evaluator.process_rows(make_labelled_rows("a"))
    early_prediction = evaluator.predict_row({})
    evaluator.process_rows(make_labelled_rows("b"))
    evaluator.learn_row({}, "a", early_prediction)
    assert evaluator.get_summary()["recall"] == {"a": 1.0, "b": 0.0}


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (dummy.NoChangeClassifier(), make_labelled_rows([1, "1", (2, "b"), None, False] * 200)),
        (dummy.StatisticRegressor(stats.Mean()), make_labelled_rows([0.5, 3, None, -2, 7] * 200)),
        (
            MovingAverageDetector(),
            make_gaussian_rows(490) + make_gaussian_rows(20, mean=30) + make_gaussian_rows(490, seed=1),
        ),
    ],
)
def test_evaluator_resumed_from_json_matches_uninterrupted_run(model, rows):
    uninterrupted, interrupted = PrequentialEvaluator(model.clone()), PrequentialEvaluator(model.clone())
    uninterrupted.process_rows(rows)
    interrupted.process_rows(rows[:498])
    resumed = PrequentialEvaluator.from_state(
        json.loads(json.dumps(interrupted.to_state(), allow_nan=False)), interrupted.model
    )
    resumed.process_rows(rows[498:])
    assert resumed.to_state() == uninterrupted.to_state()
    assert resumed.get_summary() == uninterrupted.get_summary()


def test_evaluator_passes_only_keywords_that_model_accepts():
    model, reference = linear_model.LinearRegression(), linear_model.LinearRegression()
    PrequentialEvaluator(model).process_rows([({"a": 1.0}, 2.0, {"w": 3.0, "id": 7, "t": 1.0}, 1)])
    reference.learn_one({"a": 1.0}, 2.0, w=3.0)
    assert model.weights == reference.weights


def test_rejected_row_is_reported_and_does_not_change_scores():
    evaluator = PrequentialEvaluator(dummy.StatisticRegressor(stats.Mean()))
    rejected_lines = []
    evaluator.process_rows(
        make_labelled_rows([2, "many", 2]), reject=lambda line, error: rejected_lines.append(line)
    )
    assert rejected_lines == [2]
    assert (evaluator.n_rows, evaluator.get_summary()["mae"]) == (2, 1.0)


def test_evaluator_rejects_more_than_max_classes():
    with pytest.raises(ValueError, match=f"limit of {MAX_CLASSES}"):
        PrequentialEvaluator(dummy.NoChangeClassifier()).process_rows(
            make_labelled_rows(range(MAX_CLASSES + 1))
        )


def test_evaluator_rejects_transformer():
    with pytest.raises(TypeError, match="StandardScaler is not"):
        PrequentialEvaluator(preprocessing.StandardScaler())


@pytest.mark.parametrize(
    ("targets", "task"),
    [
        ([True, False], "classification"),
        ([str(n) for n in range(100)], "classification"),
        (list(range(26)) * 30, "classification"),
        (list(range(1, 30)) + [9] * 100, "regression"),
        (list(range(100)), "regression"),
        ([1, 1.5] * 50, "regression"),
    ],
)
def test_infer_task_distinguishes_classification_from_regression(targets, task):
    assert infer_task(targets) == task


@pytest.mark.parametrize("quantile", [0.5, 0.9, 0.99, 0.999])
def test_alert_rate_on_stationary_stream_matches_quantile(quantile):
    evaluator = PrequentialEvaluator(MovingAverageDetector(), QuantileAlerter(quantile))
    alerts = collect_alerts(evaluator, make_gaussian_rows(30_000))
    assert not any(alerts[: evaluator.metrics.warm_up])
    assert evaluator.get_summary()["alert_rate"] == pytest.approx(1 - quantile, rel=0.35)


@pytest.mark.parametrize("quantile", [0.9, 0.99, 0.999])
def test_alerts_continue_throughout_sustained_anomaly(quantile):
    evaluator = PrequentialEvaluator(MovingAverageDetector(), QuantileAlerter(quantile, adapt_after=10_000))
    evaluator.process_rows(make_gaussian_rows(300))
    assert all(collect_alerts(evaluator, make_gaussian_rows(5000, mean=30)))
    assert sum(collect_alerts(evaluator, make_gaussian_rows(100, seed=1))) < 25
    assert all(collect_alerts(evaluator, make_gaussian_rows(100, mean=30, seed=2)))


def test_interleaved_anomalies_do_not_raise_threshold():
    evaluator = PrequentialEvaluator(MovingAverageDetector(), QuantileAlerter(adapt_after=10_000))
    evaluator.process_rows(make_gaussian_rows(300))
    interleaved_rows = [
        row
        for pair in zip(make_gaussian_rows(2000, mean=30), make_gaussian_rows(2000, seed=1), strict=True)
        for row in pair
    ]
    assert all(collect_alerts(evaluator, interleaved_rows)[::2])


def test_alerter_adapts_to_persistent_change_with_adapt_after():
    evaluator = PrequentialEvaluator(MovingAverageDetector(), QuantileAlerter(adapt_after=100))
    evaluator.process_rows(make_gaussian_rows(500))
    alerts = collect_alerts(evaluator, make_gaussian_rows(1000, mean=30))
    assert all(alerts[:95])
    assert sum(alerts[100:]) < 30
    assert evaluator.get_summary()["adaptations"] == 1
    assert all(collect_alerts(evaluator, make_gaussian_rows(20)))


def test_evaluator_accepts_river_detector():
    evaluator = PrequentialEvaluator(
        preprocessing.MinMaxScaler() | anomaly.HalfSpaceTrees(n_trees=3, window_size=50, seed=0)
    )
    evaluator.process_rows(make_gaussian_rows(400))
    assert evaluator.get_summary()["threshold"] > 0


@pytest.mark.parametrize("settings", [{"quantile": 99}, {"warm_up": 0}, {"adapt_after": 0}])
def test_alerter_error_names_invalid_parameter(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        QuantileAlerter(**settings)
