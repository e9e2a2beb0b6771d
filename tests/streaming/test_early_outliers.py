"""An outlier among the first targets has no lasting effect on a command's prediction intervals."""

import numpy as np
import pytest

from streamsvm import AutoSVR
from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator


@pytest.mark.parametrize("outlier_index", [0, 1, 4])
def test_early_outlier_does_not_widen_later_intervals(outlier_index):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 2))
    targets = X @ [3, 2] + rng.normal(0, 0.3, 100)
    targets[outlier_index] = 1e12
    evaluator = PrequentialEvaluator(AutoSVR())
    evaluator.process_rows(({"a": a, "b": b}, y, {}, 0) for (a, b), y in zip(X, targets, strict=True))
    x = {"a": 0.0, "b": 0.0}
    fields = evaluator.build_reply_fields(x, evaluator.predict_row(x))
    assert fields["high"] - fields["low"] < 3
