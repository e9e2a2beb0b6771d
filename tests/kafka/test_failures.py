"""Recovery from killed and frozen consumers and from broker restarts, exactly once with a state topic."""

import os
import random
import re
import signal
import time

import pytest
from confluent_kafka import IsolationLevel, Producer, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    OffsetSpec,
    ResourceType,
)

import streamsvm
from streamsvm.streaming.consumer.fencing import FencingLock
from streamsvm.streaming.consumer.payloads import encode_payload
from streamsvm.streaming.consumer.processor import MessageProcessor
from streamsvm.streaming.kafka.state.producer import TransactionalProducer
from tests.consumers import make_events, make_label_message, remove_label
from tests.kafka.fixture import CONSUMER_PROTOCOL_SETTINGS, SHORT_SESSION_SETTINGS
from tests.kafka.processes import wait_for_result

N_PARTITIONS = 2
# (function, call number): between messages; before a transaction's records, offsets and commit; in an
# erasure.
KILL_POINTS = [
    (MessageProcessor.handle_message, 9),
    (TransactionalProducer._send_records, 2),
    (TransactionalProducer._send_offsets, 2),
    (TransactionalProducer._commit_transaction, 2),
    (MessageProcessor.erase_samples, 1),
]


class TrafficGenerator:
    """A transactional producer of events, delayed labels, and erasures in random partitions.

    It also sends transactions that it aborts.
    """

    def __init__(self, kafka):
        self.kafka = kafka
        self.rng = random.Random(0)
        self.events = make_events(5000)
        self.n_sent = 0
        self.n_erasures = 0
        settings = {
            "bootstrap.servers": kafka.broker.address,
            "log_level": 0,
            "reconnect.backoff.max.ms": 200,
        }
        self.producer = Producer(settings | {"transactional.id": kafka.event_topic, "retry.backoff.ms": 10})
        self.producer.init_transactions(60)
        for topic in (kafka.event_topic, kafka.label_topic):
            self.producer.list_topics(topic, timeout=60)

    def _produce(self, topic, message, partition_index):
        self.producer.produce(topic, encode_payload(message), message["id"], partition_index % N_PARTITIONS)

    def send_batch(self, count=12):
        kafka, producer = self.kafka, self.producer
        if self.rng.random() < 0.3:
            producer.begin_transaction()
            for partition_index in range(N_PARTITIONS):
                self._produce(
                    kafka.event_topic, {"id": "aborted", "a": 0, "b": 0, "y": "aborted"}, partition_index
                )
                self._produce(kafka.event_topic, {"_op": "forget", "id": "e0"}, partition_index)
            producer.flush(60)
            producer.abort_transaction(60)
        producer.begin_transaction()
        for index in range(self.n_sent, self.n_sent + count):
            self._produce(kafka.event_topic, remove_label(self.events[index]), index)
            if index >= 20:
                self._produce(kafka.label_topic, make_label_message(self.events[index - 20]), index - 20)
        if self.n_sent > 40 and self.rng.random() < 0.25:
            erasure = {"_op": "forget", "id": f"e{self.rng.randrange(1, self.n_sent)}"}
            self._produce(kafka.event_topic, erasure, self.rng.randrange(N_PARTITIONS))
            self.n_erasures += 1
        producer.commit_transaction(60)
        self.n_sent += count

    def send_until(self, condition):
        def send_and_check():
            self.send_batch()
            time.sleep(0.25)
            return condition()

        wait_for_result(send_and_check)


def has_open_transaction(kafka, topics):
    """Return whether a partition of `topics` has transactional records without a commit or abort marker."""
    client = AdminClient({"bootstrap.servers": kafka.broker.address})
    metadata = client.list_topics(timeout=60).topics
    requests = {
        TopicPartition(topic, index): OffsetSpec.latest()
        for topic in topics
        for index in metadata[topic].partitions
    }

    def fetch_end_offsets(isolation_level):
        futures = client.list_offsets(requests, isolation_level=isolation_level)
        return {(key.topic, key.partition): future.result().offset for key, future in futures.items()}

    last_stable_offsets = fetch_end_offsets(IsolationLevel.READ_COMMITTED)
    return last_stable_offsets != fetch_end_offsets(IsolationLevel.READ_UNCOMMITTED)


def crash_broker_during_transaction(kafka, node, traffic, idle_consumer, committing_consumer):
    """Kill and restart the broker while only `committing_consumer` has an open transaction.

    No transaction may await its markers at the crash, or time out during the restart. A single Kafka 4.4 node
    can complete such a transaction during its startup without writing the markers. The partitions' last
    stable offsets then stop advancing, which blocks every `read_committed` reader. `commit_transaction`
    returns before the markers are written, so both consumers are suspended at known points until the crash.
    """
    idle_consumer.request_freeze()
    traffic.send_until(lambda: idle_consumer.is_suspended)
    written_topics = kafka.state_topic, kafka.output_topic, kafka.dead_letter_topic, "__consumer_offsets"
    wait_for_result(lambda: not has_open_transaction(kafka, written_topics))
    committing_consumer.request_freeze()
    traffic.send_batch(100)
    traffic.send_until(lambda: committing_consumer.is_suspended)
    wait_for_result(lambda: not has_open_transaction(kafka, (kafka.event_topic, kafka.label_topic)))
    assert has_open_transaction(kafka, [kafka.state_topic])
    node.stop()
    for consumer in (idle_consumer, committing_consumer):
        consumer.resume_process()
    node.start()


def create_compacted_backlog(kafka):
    """Let compaction remove some events, and then disable it, so that the log can be read again."""
    old_events = make_events(40, seed=1, prefix="old")

    def is_compacted():
        for event in old_events[::3]:
            kafka.send_events([event], key=event["id"])
        messages = kafka.broker.read_messages(kafka.event_topic)
        return len(messages) < messages[-1].offset()

    for event in old_events[:10]:
        kafka.send_events([event], key=event["id"])
    wait_for_result(is_compacted)
    compaction_lag = ConfigEntry(
        "min.compaction.lag.ms", str(10**9), incremental_operation=AlterConfigOpType.SET
    )
    segment_duration = ConfigEntry("segment.ms", str(10**9), incremental_operation=AlterConfigOpType.SET)
    client = AdminClient({"bootstrap.servers": kafka.broker.address})
    for topic in (kafka.event_topic, kafka.label_topic):
        resource = ConfigResource(
            ResourceType.TOPIC, topic, incremental_configs=[compaction_lag, segment_duration]
        )
        client.incremental_alter_configs([resource])[resource].result()
    time.sleep(1)  # Wait for a compaction in progress to finish.


@pytest.mark.schedule_first
@pytest.mark.parametrize(
    "settings", [SHORT_SESSION_SETTINGS, CONSUMER_PROTOCOL_SETTINGS], ids=["classic", "consumer"]
)
def test_kills_freeze_and_broker_restart_match_uninterrupted_run(make_kafka_fixture, node, settings):
    topic_config = {"cleanup.policy": "compact", "segment.ms": 100, "min.cleanable.dirty.ratio": 0.01}
    kafka = make_kafka_fixture("topic").create_topics(N_PARTITIONS, topic_config)
    create_compacted_backlog(kafka)
    traffic = TrafficGenerator(kafka)
    options = "--label-topic", kafka.label_topic, "--checkpoint-every", 2

    def start_consumer(extra_settings="", **faults):
        return kafka.start_consumer(*options, settings=f"{settings}\n{extra_settings}", model=(), **faults)

    def was_killed(consumer):
        if not consumer.process.is_alive():
            assert consumer.wait() == -signal.SIGKILL, consumer.log
        return not consumer.process.is_alive()

    traffic.send_batch(60)
    kill_points = iter(KILL_POINTS * 4)
    consumers = [start_consumer(kill_at=next(kill_points)) for _ in range(2)]
    for fault_point in kill_points:
        traffic.send_until(lambda: any(map(was_killed, consumers)))
        consumers[[was_killed(consumer) for consumer in consumers].index(True)] = start_consumer(
            kill_at=fault_point
        )
    traffic.send_until(lambda: all(map(was_killed, consumers)))

    # This consumer freezes after the broker has accepted its offsets, and before it commits.
    frozen_consumer = start_consumer(
        freeze_at=(TransactionalProducer._commit_transaction, 4),
        freeze_on_request_at=TransactionalProducer._run_transaction,
    )
    traffic.send_until(lambda: frozen_consumer.is_suspended)
    # The timeout outlasts the test, so this consumer itself must end its transaction after the crash.
    healthy_consumer = start_consumer(
        "transaction.timeout.ms=900000", freeze_on_request_at=TransactionalProducer._commit_transaction
    )
    # The partitions come one by one if their previous owners' sessions expire at different times.
    traffic.send_until(
        lambda: {"0", "1"} <= set("".join(re.findall(r"took the partitions ([\d, ]+)", healthy_consumer.log)))
    )
    traffic.send_batch()
    frozen_consumer.resume_process()
    traffic.send_until(
        lambda: was_killed(frozen_consumer) or frozen_consumer.log.count("took the partitions") > 1
    )

    crash_broker_during_transaction(kafka, node, traffic, frozen_consumer, healthy_consumer)
    initial_reply_count = len(kafka.read_replies())
    for partition in range(N_PARTITIONS):
        kafka.send_events([{"id": "after", "a": 0, "b": 0}], partition, key="after")
    healthy_consumer.wait_until(
        lambda: [reply.get("id") for reply in kafka.read_replies().values()].count("after") == 2
    )
    for consumer in (frozen_consumer, healthy_consumer):
        consumer.stop()
    assert (
        kafka.start_bounded_consumer(*options, settings=settings, model=()).wait_for_summary()["model"]
        == "autosvc"
    )

    assert (
        len(kafka.read_acknowledgements()) == traffic.n_erasures > 5
        and len(kafka.read_replies()) > initial_reply_count
    )
    kafka.assert_matches_uninterrupted_run(streamsvm.AutoSVC)


@pytest.mark.parametrize(
    "settings", [SHORT_SESSION_SETTINGS, CONSUMER_PROTOCOL_SETTINGS], ids=["classic", "consumer"]
)
@pytest.mark.parametrize(
    "fault_point",
    [(MessageProcessor.handle_message, 30), (TransactionalProducer._send_records, 2)],
    ids=["learning", "sending"],
)
def test_broker_fences_resumed_member_with_uncommitted_work(kafka_with_state_topic, settings, fault_point):
    kafka = kafka_with_state_topic
    events = make_events(120)
    frozen_consumer = kafka.start_consumer(settings=settings, freeze_at=fault_point)
    frozen_consumer.wait_until(
        lambda: "took the partitions" in frozen_consumer.log or frozen_consumer.is_suspended
    )
    kafka.send_events(events[:60])
    frozen_consumer.wait_until(lambda: frozen_consumer.is_suspended)
    kafka.send_events(events[60:])
    assert kafka.start_bounded_consumer(settings=settings).wait_for_summary()["rows"] == 120
    frozen_consumer.resume_process()
    frozen_consumer.wait_until(lambda: frozen_consumer.log.count("took the partitions") > 1)
    assert frozen_consumer.stop()["rows"] == 120
    kafka.assert_matches_uninterrupted_run()


@pytest.mark.parametrize(
    "fault_point", [(FencingLock.write, 9), (os.fsync, 17)], ids=["before writing", "before renaming"]
)
def test_resumed_member_does_not_write_files_after_losing_lock(kafka, fault_point):
    events = make_events(120)
    member_options = {"group": kafka.event_topic, "settings": SHORT_SESSION_SETTINGS}
    kafka.send_events(events[:60])
    frozen_consumer = kafka.start_consumer("--checkpoint-every", 0, freeze_at=fault_point, **member_options)
    frozen_consumer.wait_until(lambda: frozen_consumer.is_suspended)
    kafka.send_events(events[60:])
    healthy_consumer = kafka.start_consumer("--checkpoint-every", 0, **member_options)
    healthy_consumer.wait_until(lambda: len(kafka.read_replies()) == 120)
    assert healthy_consumer.stop()["rows"] == 120
    checkpoint_bytes = {path: path.read_bytes() for path in kafka.state_directory.glob("*.svm")}
    frozen_consumer.process.terminate()
    frozen_consumer.resume_process()
    assert frozen_consumer.wait() == 0 and "another consumer has taken over" in frozen_consumer.log
    assert {path: path.read_bytes() for path in kafka.state_directory.glob("*.svm")} == checkpoint_bytes
    kafka.assert_matches_uninterrupted_run()


def test_stop_at_end_waits_for_partitions_of_killed_member(kafka_with_each_store, node):
    kafka = kafka_with_each_store
    consumers = [kafka.start_consumer(group=kafka.event_topic)]
    consumers[0].wait_until(lambda: "took the partitions" in consumers[0].log)
    consumers.append(kafka.start_consumer(group=kafka.event_topic))
    consumers[1].wait_until(lambda: "took the partitions" in consumers[1].log)
    consumers[0].stop()
    consumers[1].process.kill()
    for partition in range(4):
        kafka.send_events(make_events(10, partition), partition)
    assert kafka.start_bounded_consumer(group=kafka.event_topic).wait_for_summary()["rows"] == 40


def test_two_members_with_stop_at_end_complete_all_erasures(kafka_with_each_store, node):
    kafka = kafka_with_each_store
    for partition in range(4):
        kafka.send_events(
            [*make_events(300, partition, f"p{partition}-"), {"_op": "forget", "id": "p0-299"}], partition
        )
    for consumer in [kafka.start_bounded_consumer(group=kafka.event_topic) for _ in range(2)]:
        consumer.wait_for_summary()
    assert len(kafka.read_acknowledgements()) == 4
    kafka.assert_matches_uninterrupted_run()
