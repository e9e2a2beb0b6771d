"""The block bootstrap and the weighted metrics that it resamples."""

import numpy as np
import pytest
from scipy.signal import lfilter
from sklearn import metrics

from streamsvm.streaming.comparison import bootstrap
from streamsvm.streaming.comparison.bootstrap import compute_bootstrap_interval, select_block_length
from streamsvm.streaming.comparison.weighted_metrics import Prediction, WeightedMetrics

ROW_COUNT = 1000


def compute_mean_interval(series, block_length):
    return compute_bootstrap_interval(lambda weights: weights @ series / ROW_COUNT, ROW_COUNT, block_length)


@pytest.mark.parametrize("autocorrelation", [0.0, 0.8])
def test_interval_covers_mean_of_autoregressive_series(monkeypatch, autocorrelation):
    monkeypatch.setattr(bootstrap, "_REPLICATE_COUNT", 100)
    noise = np.random.default_rng(1).normal(size=(400, ROW_COUNT + 100))
    all_series = lfilter([1], [1, -autocorrelation], noise)[:, 100:]
    low, high = np.transpose(
        [compute_mean_interval(series, select_block_length(ROW_COUNT)) for series in all_series]
    )
    assert 0.91 <= np.mean((low <= 0) & (high >= 0)) <= 0.98
    expected_standard_error = 1 / (1 - autocorrelation) / np.sqrt(ROW_COUNT)
    assert np.mean(high - low) / 2 == pytest.approx(1.96 * expected_standard_error, rel=0.1)


def test_interval_is_undefined_if_statistic_depends_on_one_row():
    assert compute_bootstrap_interval(lambda weights: weights[0] or None, 100, 5) is None


def test_weighted_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    targets = rng.random(300) < 0.3
    scores = np.round(0.3 * targets + rng.uniform(0.05, 0.65, 300), 2)
    weights = rng.poisson(1, 300).astype(float)
    labels = scores > 0.5
    predictions = list(map(Prediction, labels.tolist(), scores.tolist(), strict=True))
    weighted = WeightedMetrics(targets.tolist(), predictions, is_regression=False, positive=True)
    for name, compute_expected, values in [
        ("accuracy", metrics.accuracy_score, labels),
        ("balanced_accuracy", metrics.balanced_accuracy_score, labels),
        ("precision", metrics.precision_score, labels),
        ("f1", metrics.f1_score, labels),
        ("roc_auc", metrics.roc_auc_score, scores),
        ("pr_auc", metrics.average_precision_score, scores),
        ("log_loss", metrics.log_loss, scores),
    ]:
        expected = compute_expected(targets, values, sample_weight=weights)
        assert weighted.compute_metric(name, weights) == pytest.approx(expected), name
    weighted = WeightedMetrics(1.0 * targets, list(map(Prediction, scores)), True, None)
    expected = metrics.mean_absolute_error(targets, scores, sample_weight=weights)
    assert weighted.compute_metric("mae", weights) == pytest.approx(expected)
