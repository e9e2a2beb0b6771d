"""Raise alerts on the Statlog shuttle readings, with a detector that is initialized on normal rows.

python examples/anomaly.py
"""

import argparse
from itertools import islice

from river import datasets, metrics

from streamsvm import OneClassSVM
from streamsvm.streaming.evaluation.alerts import QuantileAlerter
from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator

WARM_UP_ROWS = 1000


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    options = parser.parse_args(arguments)

    # The evaluator does not learn a row that alerts, unless its incident has lasted for 50 alerts.
    evaluator = PrequentialEvaluator(
        OneClassSVM(nu=0.5, window=1000, standardize=True),
        QuantileAlerter(quantile=0.97, warm_up=WARM_UP_ROWS),
    )
    stream = iter(datasets.Shuttle().take(options.rows))
    # As in a commissioning run, the first readings are known to be normal.
    for x in islice((x for x, is_anomaly in stream if not is_anomaly), WARM_UP_ROWS):
        evaluator.learn_row(x, None, evaluator.predict_row(x))

    precision, recall = metrics.Precision(), metrics.Recall()
    for x, is_anomaly in stream:
        result = evaluator.predict_row(x)
        evaluator.learn_row(x, None, result)
        precision.update(bool(is_anomaly), result.is_alert)
        recall.update(bool(is_anomaly), result.is_alert)
    print(f"{evaluator.metrics.n_alerts:,} alerts in {evaluator.n_rows:,} rows. {precision}. {recall}.")
    return {"precision": precision.get(), "recall": recall.get()}


if __name__ == "__main__":
    main()
