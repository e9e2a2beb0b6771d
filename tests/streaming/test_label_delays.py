"""Labels whose delays differ by class do not bias the consumer's model."""

import copy
import math
import random
from statistics import fmean

import pytest
from river import dummy

import streamsvm
from streamsvm.streaming.consuming import LateLabels, Message
from streamsvm.streaming.evaluation import pending_labels
from tests.consumers import approximate_floats, assert_same_model, make_events, remove_label
from tests.payments import compute_expected_roc_auc, compute_fraud_probabilities, make_payments
from tests.streaming.test_consume import make_reference_model, run_consumer

POSITIVE_RATE = 0.2
DEFAULT_LABEL = LateLabels(timeout=1000, default="ok")


def make_delayed_stream(count, delays, seed=0):
    """Return one event per second and the labels, with `delays[label](rng)` seconds between the two.

    A delay of 0 puts the label in the event, and a delay of infinity omits it.
    """
    rng, timed_values = random.Random(seed), []
    for index in range(count):
        label = "fraud" if rng.random() < POSITIVE_RATE else "ok"
        event = {"id": index, "a": rng.gauss(label == "fraud", 1), "b": rng.gauss(0, 1)}
        delay = delays[label](rng)
        timed_values.append((index, event if delay else event | {"y": label}))
        if 0 < delay < count - index:
            timed_values.append((index + delay, {"id": index, "y": label}))
    return make_ordered_messages(timed_values)


def make_ordered_messages(timed_values):
    """Return a message for each (timestamp, value) pair, in the order of the timestamps."""
    ordered = sorted(timed_values, key=lambda item: item[0])
    return [Message(value, offset, timestamp) for offset, (timestamp, value) in enumerate(ordered)]


def make_prior_model(is_pretrained):
    """Return a model whose probability of a class is its fraction of the learned samples."""
    model = dummy.PriorClassifier()
    for label in ["fraud", *["ok"] * 4] * 20 * is_pretrained:
        model.learn_one({}, label)
    return model


def compute_mean_probability(replies):
    return fmean(reply["probabilities"].get("fraud", 0) for reply in replies if reply["probabilities"])


DELAY_SCENARIOS = {
    "default_label": ({"fraud": lambda _: 50, "ok": lambda _: math.inf}, 1000, "ok"),
    "label_in_event": ({"fraud": lambda _: 0, "ok": lambda _: math.inf}, 1000, "ok"),
    "timeout": ({"fraud": lambda _: 50, "ok": lambda _: 900}, 1000, None),
    "no_timeout": ({"fraud": lambda _: 150, "ok": lambda _: 1000}, None, None),
    "slow_minority": ({"fraud": lambda _: 1000, "ok": lambda _: 150}, None, None),
    "exponential": (
        {"fraud": lambda rng: rng.expovariate(1 / 50), "ok": lambda rng: rng.expovariate(1 / 500)},
        None,
        None,
    ),
    "missing_labels": (
        {
            "fraud": lambda rng: 150 if rng.random() < 0.8 else math.inf,
            "ok": lambda rng: rng.uniform(800, 1000) if rng.random() < 0.8 else math.inf,
        },
        None,
        None,
    ),
}


@pytest.mark.parametrize(
    ("is_pretrained", "max_waiting"), [(False, 50_000), (True, 50_000), (False, 300), (True, 300)]
)
@pytest.mark.parametrize("scenario", DELAY_SCENARIOS)
def test_mean_probability_is_near_true_rate(scenario, is_pretrained, max_waiting):
    delays, timeout, default = DELAY_SCENARIOS[scenario]
    processor, replies, _ = run_consumer(
        make_delayed_stream(3000, delays),
        make_prior_model(is_pretrained),
        late=LateLabels(max_waiting, timeout, default),
    )
    assert compute_mean_probability(replies[0 if is_pretrained else 1500 :]) == pytest.approx(
        POSITIVE_RATE, rel=0.3
    )
    assert processor.model.n > (700 if max_waiting > 3000 else 200)


@pytest.mark.parametrize(
    ("max_waiting", "max_bytes", "expected_limit"),
    [(300, 2**26, "max_waiting=300"), (50_000, 20_000, "the limit of 20000 bytes")],
)
def test_overflow_keeps_class_balance_and_logs_limit(
    max_waiting, max_bytes, expected_limit, monkeypatch, caplog
):
    monkeypatch.setattr(pending_labels, "MAX_PENDING_BYTES", max_bytes)
    processor, replies, _ = run_consumer(
        make_delayed_stream(3000, DELAY_SCENARIOS["default_label"][0]),
        streamsvm.AutoSVC(),
        late=LateLabels(max_waiting, 1000, "ok"),
    )
    assert compute_mean_probability(replies[2000:]) == pytest.approx(POSITIVE_RATE, rel=0.3)
    assert processor.summary()["waiting"] <= 330
    assert 0 < sum(expected_limit in message for message in caplog.messages) < 15


@pytest.mark.parametrize(("is_pretrained", "max_waiting"), [(False, 50_000), (True, 300)])
def test_auto_svc_with_default_label_is_calibrated_and_ranks_like_frozen_model(is_pretrained, max_waiting):
    frozen_model = streamsvm.AutoSVC()
    frozen_model.learn_many(*make_payments(600, seed=0))
    model = copy.deepcopy(frozen_model) if is_pretrained else streamsvm.AutoSVC()
    payments, labels = make_payments(2400, seed=1)
    timed_values = [(index, {"id": index} | payment) for index, payment in enumerate(payments)]
    timed_values += [
        (index + 50, {"id": index, "y": "fraud"}) for index in range(2350) if labels[index] == "fraud"
    ]
    _, replies, _ = run_consumer(
        make_ordered_messages(timed_values), model, late=LateLabels(max_waiting, 500, "ok")
    )
    payments, replies = payments[1500:], replies[1500:]
    scores = [reply["probabilities"]["fraud"] for reply in replies]
    frozen_scores = [frozen_model.predict_proba_one(payment)["fraud"] for payment in payments]
    assert fmean(scores) == pytest.approx(compute_fraud_probabilities(payments).mean(), rel=0.3)
    assert (
        compute_expected_roc_auc(payments, scores) > compute_expected_roc_auc(payments, frozen_scores) - 0.005
    )


def test_equal_delays_without_timeout_do_not_postpone_learning():
    delays = dict.fromkeys(
        ["fraud", "ok"], lambda rng: rng.uniform(1, 400) if rng.random() < 0.5 else math.inf
    )
    processor, _, _ = run_consumer(make_delayed_stream(1500, delays), make_prior_model(False))
    assert processor.model.n == processor.counts.labels > 500


@pytest.mark.parametrize("scenario", ["default_label", "label_in_event", "missing_labels"])
def test_restart_matches_uninterrupted_run(scenario, tmp_path):
    delays, timeout, default = DELAY_SCENARIOS[scenario]
    values = make_delayed_stream(1600, delays)
    values[1300] = values[1300]._replace(value={"_op": "forget", "id": 700})
    late = LateLabels(400, timeout, default)
    reference, expected, _ = run_consumer(values, late=late)
    replies = []
    for stop in (300, 900, 1301, 1500, len(values)):
        processor, _, _ = run_consumer(
            values[:stop], late=late, checkpoint=tmp_path / "m.svm", on_output=replies.append
        )
    assert reference.counts.overflowed and reference.model.n_samples == 60
    assert_same_model(processor.model, reference.model)
    assert [reply["key"] for reply in replies if "erased" not in reply] == [
        reply["key"] for reply in expected if "erased" not in reply
    ]
    assert processor.pending_samples.to_state() == approximate_floats(reference.pending_samples.to_state())
    assert processor.counts == reference.counts


def test_correction_and_erasure_reach_labelled_pending_samples(tmp_path):
    events = make_events(30)
    secret = {"id": "alice", "who": "alice", "a": 0.123456789, "b": 0.0}
    options = {"late": DEFAULT_LABEL, "owner": "who", "checkpoint": tmp_path / "m.svm"}
    values = [
        remove_label(events[0]),
        events[1] | {"y": "wrong"},
        secret,
        {"id": "alice", "y": "alices_label"},
        *events[2:],
    ]
    processor, _, _ = run_consumer(values, **options)
    assert (processor.model.n_samples, processor.summary()["waiting"]) == (0, 31)

    commands = [
        {"_op": "relabel", "id": "e1", "y": events[1]["y"]},
        {"id": "e1", "y": "duplicate"},
        {"_op": "forget", "who": "alice"},
    ]
    _, [acknowledgement], [dead_letter] = run_consumer(commands, **options)
    assert acknowledgement["found"] and "no sample is waiting" in dead_letter["reason"]
    stored = (tmp_path / "m.svm").read_bytes()
    assert b"alice" not in stored and b"0.123456789" not in stored

    processor, _, _ = run_consumer([{"id": "e0", "y": events[0]["y"]}], **options)
    assert_same_model(processor.model, make_reference_model(events))


def test_erasure_removes_class_from_label_delays():
    values = [{"id": index, "a": index} for index in range(200)]
    values += [{"id": 150, "y": "alices_label"}, {"_op": "forget", "id": 150}]
    assert "alices_label" in str(run_consumer(values[:-1])[0].to_state())
    assert "alices_label" not in str(run_consumer(values)[0].to_state())


def test_invalid_label_is_rejected_on_arrival_while_earlier_sample_waits():
    values = [{"id": 1, "a": 1}, {"id": 2, "a": 2}, {"id": 2, "y": "high"}, {"id": 3, "a": 3, "y": "high"}]
    values += [{"id": 2, "y": 2.5}, {"id": 1, "y": 1.5}]
    processor, _, dead_letters = run_consumer(
        values, streamsvm.SVR(), late=LateLabels(timeout=1000, default=0)
    )
    assert [dead_letter["offset"] for dead_letter in dead_letters] == [2, 3]
    assert processor.model.held_ids() == [1, 2]


@pytest.mark.parametrize("timeout", [None, 2000])
@pytest.mark.parametrize("positive_interval", [5, 3000])
def test_unlabelled_events_cause_no_loss_of_labelled_events(positive_interval, timeout):
    values = [
        {"id": index, "a": index % 7} | ({"y": int(index % positive_interval == 1)} if index % 100 else {})
        for index in range(1000)
    ]
    model = dummy.PriorClassifier()
    messages = [Message(value, index, index) for index, value in enumerate(values)]
    processor, _, _ = run_consumer(messages, model, late=LateLabels(max_waiting=200, timeout=timeout))
    pending_count = sum(sample.label is not None for sample in processor.pending_samples)
    assert model.n + pending_count == 990
