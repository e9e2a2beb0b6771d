"""The fraud guide's deployment: a trained model, disputes after 3 days, and the label "ok" after 30 days."""

import time

import numpy as np
import pytest

import streamsvm
from tests.payments import compute_expected_roc_auc, make_payments

SECONDS_PER_DAY = 86_400
PAYMENTS_PER_DAY, HISTORY_COUNT, LIVE_DAYS = 40, 1000, 45


def test_fraud_deployment_keeps_calibration_and_ranking_across_restart(make_kafka_fixture):
    kafka = make_kafka_fixture("directory").create_topics(config={"retention.ms": -1})
    model = streamsvm.AutoSVC()
    for payment, label in zip(*make_payments(HISTORY_COUNT, seed=0), strict=True):
        model.learn_one(payment, label)
    streamsvm.save(model, path := kafka.directory / "fraud.svm")
    payments, labels = make_payments(LIVE_DAYS * PAYMENTS_PER_DAY, seed=1)
    is_fraud = np.array(labels) == "fraud"
    options = ["--alert-rate", 0.02, "--label-topic", kafka.label_topic, "--max-waiting", 200_000]
    options += ["--label-timeout", 30 * SECONDS_PER_DAY, "--default-label", "ok"]

    start_time = int(time.time()) - (LIVE_DAYS + 1) * SECONDS_PER_DAY
    for day in range(LIVE_DAYS):
        timestamp = 1000 * (start_time + day * SECONDS_PER_DAY)
        indices = range(day * PAYMENTS_PER_DAY, (day + 1) * PAYMENTS_PER_DAY)
        kafka.send_events([{"id": index} | payments[index] for index in indices], timestamp=timestamp)
        disputed_ids = [index - 3 * PAYMENTS_PER_DAY for index in indices if day >= 3]
        disputes = [{"id": id, "y": "fraud"} for id in disputed_ids if is_fraud[id]]
        kafka.broker.send_messages(kafka.label_topic, disputes, timestamp=timestamp)
        if day in (20, LIVE_DAYS - 1):
            summary = kafka.start_bounded_consumer(*options, model=("--from", path)).wait_for_summary()

    assert (summary["waiting"], summary["dead_letters"]) == (31 * PAYMENTS_PER_DAY, 0)
    assert kafka.load_model().n_samples == HISTORY_COUNT + (LIVE_DAYS - 31) * PAYMENTS_PER_DAY
    scores_by_id = {reply["id"]: reply["score"] for reply in kafka.read_replies().values()}
    scores = [scores_by_id[index] for index in range(len(payments))]
    frozen_scores = [model.predict_proba_one(payment)["fraud"] for payment in payments]
    assert np.mean(scores) == pytest.approx(is_fraud.mean(), rel=0.3)
    assert (
        compute_expected_roc_auc(payments, scores) > compute_expected_roc_auc(payments, frozen_scores) - 0.005
    )
    assert compute_expected_roc_auc(payments, scores) > 0.84  # The optimum is 0.87.
