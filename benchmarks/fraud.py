"""Fraud scores from the raw columns of synthetic payments, through the consumer, with delayed labels."""

import runpy
from collections.abc import Iterator
from statistics import mean
from typing import Any

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score
from threadpoolctl import threadpool_limits

import streamsvm
from benchmarks import common
from benchmarks.common import filter_dataset_names, print_table_header, print_table_row, print_target_check
from streamsvm.streaming.consuming import consume

N_PAYMENTS = 60_000
LABEL_DELAY = 2000
FIRST_SCORED_ROW = 20_000
ALERT_RATE = 0.01
SEEDS = ("4", "5", "6")  # Seeds 0 to 3 were used to design the date features.


def generate_messages(table: Any) -> Iterator[dict[str, Any]]:
    """Yield each payment without its label, and yield that label `LABEL_DELAY` payments later."""
    events = table.drop(columns="fraud").astype({"time": str}).to_dict("records")
    labels = table[["payment", "fraud"]].to_dict("records")
    for index, event in enumerate(events):
        yield event
        if index >= LABEL_DELAY:
            yield labels[index - LABEL_DELAY]


def collect_replies(table: Any) -> list[dict[str, Any]]:
    replies: list[dict[str, Any]] = []
    roles = {"target": "fraud", "id": "payment", "owner": "customer"}
    processor = consume(
        generate_messages(table),
        streamsvm.AutoSVC(),
        **roles,
        alert_rate=ALERT_RATE,
        on_output=replies.append,
    )
    assert processor.counts.dead_letters == 0
    return replies


def benchmark_payments() -> None:
    """AutoSVC with default settings. `--only` selects seeds."""
    make_table = runpy.run_path(str(common.options.data / "payments.py"))["payments"]
    print_table_header(
        "seed", "ROC AUC", "PR AUC", "mean probability / fraud rate", "alerted, %", "frauds caught, %"
    )
    results = []
    for seed in filter_dataset_names(SEEDS):
        table = make_table(N_PAYMENTS, int(seed))
        replies = collect_replies(table)[FIRST_SCORED_ROW:]
        is_fraud = table["fraud"].to_numpy()[FIRST_SCORED_ROW:]
        scores = np.array([reply["score"] for reply in replies])
        alerts = np.array([reply["alert"] for reply in replies])
        auc = roc_auc_score(is_fraud, scores)
        rate_ratio = scores.mean() / is_fraud.mean()
        pr_auc = average_precision_score(is_fraud, scores)
        print_table_row(seed, auc, pr_auc, rate_ratio, 100 * alerts.mean(), 100 * alerts[is_fraud].mean())
        results.append((auc, max(rate_ratio, 1 / rate_ratio), 100 * alerts.mean()))
    aucs, factors, alert_percentages = zip(*results, strict=True)
    print()
    print_target_check("mean ROC AUC", mean(aucs), minimum=0.85)
    print_target_check(
        "largest factor between the mean probability and the fraud rate", max(factors), maximum=1.5
    )
    print_target_check("minimum alert rate, %", min(alert_percentages), minimum=0.7)
    print_target_check("maximum alert rate, %", max(alert_percentages), maximum=1.3)


if __name__ == "__main__":
    with threadpool_limits(1):
        common.run_benchmarks(__doc__, benchmark_payments)
