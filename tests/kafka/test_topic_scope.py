"""`--model-scope topic`: one model from all partitions, with standby members."""

import heapq
import time
import urllib.request

import pytest
from click.testing import CliRunner
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient

from streamsvm.cli import main
from streamsvm.streaming.consumer.payloads import encode_payload
from streamsvm.streaming.consuming import Message, consume
from streamsvm.streaming.kafka.topic_task import TopicTask
from tests.consumers import (
    approximate_floats,
    assert_same_model,
    make_events,
    make_label_message,
    make_mixed_messages,
    make_model,
    remove_label,
)
from tests.kafka.fixture import LABEL_DELAY, SHORT_SESSION_SETTINGS
from tests.kafka.test_cluster import add_partitions

TOPIC_SCOPE = "--model-scope", "topic"
HOUR_AGO_MS = int(1000 * (time.time() - 3600))


def send_round_robin(kafka, topic, messages, partitions, first_timestamp=HOUR_AGO_MS):
    """Send `messages` to each of `partitions` in turn, with timestamps that are 10 ms apart."""
    producer = Producer({"bootstrap.servers": kafka.broker.address, "enable.idempotence": True})
    producer.list_topics(topic, timeout=60)
    for index, message in enumerate(messages):
        partition, timestamp = partitions[index % len(partitions)], first_timestamp + 10 * index
        producer.produce(topic, encode_payload(message), partition=partition, timestamp=timestamp)
    assert producer.flush(60) == 0


def assert_matches_merged_stream(kafka):
    """Assert that the model and the replies equal those of an in-process run in timestamp order."""
    queues = {}
    for topic, delay in ((kafka.event_topic, 0), (kafka.label_topic, LABEL_DELAY)):
        for message in kafka.broker.read_messages(topic):
            source, seconds = f"{topic}-{message.partition()}", message.timestamp()[1] / 1000
            decoded = Message(message.value(), message.offset(), seconds, source)
            queues.setdefault(source, []).append((seconds + delay, decoded))
    merged = [message for _, message in heapq.merge(*queues.values(), key=lambda pair: pair[0])]
    replies = []
    reference = consume(merged, make_model(), target="y", id="id", on_output=replies.append)
    assert_same_model(kafka.load_model(), reference.model)
    assert kafka.read_replies() == {reply["key"]: approximate_floats(reply) for reply in replies}


def test_labels_on_any_partition_train_one_model(kafka_with_each_store):
    kafka = kafka_with_each_store
    events = make_events(300)
    send_round_robin(kafka, kafka.event_topic, map(remove_label, events), [3, 1, 2])
    send_round_robin(kafka, kafka.label_topic, map(make_label_message, events), [0, 3], HOUR_AGO_MS + 5)
    options = *TOPIC_SCOPE, "--label-topic", kafka.label_topic
    summary = kafka.start_bounded_consumer(*options, batch_size=20, max_queued=60).wait_for_summary()
    assert (summary["rows"], summary["labels"], summary["dead_letters"]) == (300, 300, 0)
    assert_matches_merged_stream(kafka)
    rows_path = kafka.directory / "rows.csv"
    rows_path.write_text("a,b\n0,0\n")
    address = kafka.get_checkpoint_address()
    for arguments in (["inspect", address], ["predict", address, str(rows_path)]):
        result = CliRunner().invoke(main, arguments)
        assert result.exit_code == 0, result.output


def test_standby_takes_over_after_kill(kafka_with_each_store):
    kafka = kafka_with_each_store
    messages = make_mixed_messages(120, seed=0)
    send_round_robin(kafka, kafka.event_topic, messages[:150], range(4))
    options = {"group": kafka.event_topic, "settings": SHORT_SESSION_SETTINGS}
    consumers = [kafka.start_consumer(*TOPIC_SCOPE, "--checkpoint-every", 1000, **options) for _ in range(2)]

    def find_roles():
        last_lines = [consumer.log.rpartition("Info: this consumer ")[2] for consumer in consumers]
        roles = {
            line.partition(" ")[0]: consumer for line, consumer in zip(last_lines, consumers, strict=True)
        }
        return roles.keys() == {"took", "stands"} and (roles["took"], roles["stands"])

    active, standby = consumers[0].wait_until(find_roles)
    active.wait_until(kafka.read_acknowledgements)
    # These messages are after the last checkpoint, and so in the journal of a state topic.
    send_round_robin(kafka, kafka.event_topic, messages[150:160], [2], HOUR_AGO_MS + 1500)
    reply_count = 1 + sum("a" in message for message in messages[:160])  # One erasure, and the events.
    active.wait_until(lambda: len(kafka.read_replies()) == reply_count)
    active.process.kill()
    send_round_robin(kafka, kafka.event_topic, messages[160:], range(4), HOUR_AGO_MS + 1600)
    standby.wait_until(lambda: len(kafka.read_replies()) == 122)
    assert standby.stop()["rows"] == 120
    assert_matches_merged_stream(kafka)


@pytest.mark.parametrize("is_killed", [False, True])
def test_erasure_covers_earlier_events_with_later_timestamps(kafka_with_each_store, is_killed):
    kafka = kafka_with_each_store
    events = make_events(40)
    send_round_robin(kafka, kafka.event_topic, events, [1, 2], HOUR_AGO_MS + 1_800_000)
    # Both erasures are written last, by a producer whose clock is half an hour behind.
    messages = [{"_op": "forget", "id": "e38"}, {"_op": "forget", "id": "new"}, events[0] | {"id": "new"}]
    send_round_robin(kafka, kafka.event_topic, messages, [3])
    if is_killed:  # Between the erasure and its event.
        options = {"kill_at": (TopicTask._erase_covered_event, 20), "max_batch_seconds": 0}
        assert kafka.start_consumer(*TOPIC_SCOPE, "--commit-every", 0, **options).wait() == -9
    kafka.start_bounded_consumer(*TOPIC_SCOPE).wait_for_summary()
    assert {reply["id"]: reply["found"] for reply in kafka.read_acknowledgements()} == {
        "e38": True,
        "new": False,
    }
    assert set(kafka.load_model().held_ids()) == {event["id"] for event in events} - {"e38"} | {"new"}


def test_event_after_acknowledgement_is_learned_and_lag_is_reported(kafka):
    consumer = kafka.start_consumer(*TOPIC_SCOPE, "--metrics-port", 0)
    kafka.send_events([{"_op": "forget", "id": "e0"}], 1)
    consumer.wait_until(kafka.read_acknowledgements)
    kafka.send_events(make_events(1), 2)
    [url] = [word for word in consumer.log.split() if word.startswith("http://127.0.0.1")]

    def has_published():
        with urllib.request.urlopen(url) as response:
            lines = set(response.read().decode().splitlines())
        return {'streamsvm_rows_total{partition="0"} 1.0', 'streamsvm_lag{partition="0"} 0.0'} <= lines

    consumer.wait_until(has_published)
    assert consumer.stop()["n_samples"] == 1


@pytest.mark.parametrize(("stored", "other"), [("topic", "partition"), ("partition", "topic")])
def test_restart_uses_stored_scope_and_rejects_another(kafka_with_each_store, stored, other):
    kafka = kafka_with_each_store
    kafka.start_bounded_consumer("--model-scope", stored).wait_for_summary()
    error = kafka.start_bounded_consumer("--model-scope", other).wait_for_error()
    assert f"was made with --model-scope {stored}, not {other}" in error
    summary = kafka.start_bounded_consumer().wait_for_summary()
    assert len(summary["partitions"]) == {"topic": 1, "partition": 4}[stored]


def test_added_partition_is_merged(kafka_with_each_store, node):
    kafka = kafka_with_each_store
    consumer = kafka.start_consumer(*TOPIC_SCOPE, "--label-topic", kafka.label_topic)
    consumer.wait_until(lambda: "took the partitions" in consumer.log)
    add_partitions(AdminClient({"bootstrap.servers": node.address}), kafka.event_topic, 5)
    kafka.send_events(make_events(3), 4)
    kafka.send_events([{"_op": "forget", "id": "e1"}], 1)
    [reply] = consumer.wait_until(kafka.read_acknowledgements)
    assert reply["found"] and consumer.stop()["n_samples"] == 2
