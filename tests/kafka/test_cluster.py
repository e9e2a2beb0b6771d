"""Behaviour that needs Apache Kafka: transaction markers, recreated and extended topics, TLS and SASL."""

import re

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    NewPartitions,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)

from streamsvm.streaming.consumer.payloads import encode_payload
from tests.consumers import make_events
from tests.kafka.acls import USER_NAME, read_documented_permissions
from tests.kafka.processes import wait_for_result

PASSWORD = "correct-horse-battery"


@pytest.fixture
def admin(node):
    return AdminClient({"bootstrap.servers": node.address, "log_level": 0})


def recreate_event_topic(kafka, admin):
    admin.delete_topics([kafka.event_topic])[kafka.event_topic].result()
    wait_for_result(lambda: kafka.event_topic not in admin.list_topics(timeout=60).topics)
    kafka.broker.create_topic(kafka.event_topic)


def add_partitions(admin, topic, count):
    admin.create_partitions([NewPartitions(topic, count)])[topic].result()
    wait_for_result(lambda: len(admin.list_topics(topic, timeout=60).topics[topic].partitions) == count)


def test_recreated_topic_is_rejected_without_allow_gaps(kafka_with_each_store, admin):
    kafka = kafka_with_each_store
    kafka.send_events(make_events(5))
    kafka.start_bounded_consumer().wait_for_summary()
    recreate_event_topic(kafka, admin)
    kafka.send_events([*make_events(8, prefix="new"), {"_op": "forget", "id": "new7"}])
    assert "deleted and recreated" in kafka.start_bounded_consumer().wait_for_error()
    assert kafka.start_bounded_consumer("--allow-gaps").wait_for_summary()["rows"] == 13
    assert len(kafka.load_held_ids()) == 12


def test_recreated_topic_stops_running_consumer(kafka, admin):
    kafka.send_events(make_events(5))
    consumer = kafka.start_consumer()
    consumer.wait_until(lambda: len(kafka.read_replies()) == 5)
    recreate_event_topic(kafka, admin)
    kafka.send_events(make_events(8, prefix="new"))
    assert "--allow-gaps" in consumer.wait_for_error()


def test_unacknowledged_erasure_in_recreated_topic_becomes_dead_letter(kafka_with_each_store, admin):
    kafka = kafka_with_each_store
    kafka.send_events([{"_op": "forget", "id": "e0"}, *make_events(1)])
    consumer = kafka.start_consumer("--erase-every", 10**6)  # The other partitions never apply the erasure.
    consumer.wait_until(kafka.read_replies)
    consumer.stop()
    recreate_event_topic(kafka, admin)
    kafka.start_bounded_consumer("--allow-gaps").wait_for_summary()
    [dead_letter] = kafka.read_replies(kafka.dead_letter_topic).values()
    assert "send it again" in dead_letter["reason"] and not kafka.read_acknowledgements()


def test_recreated_state_topic_stops_running_consumer(kafka_with_state_topic, admin):
    kafka = kafka_with_state_topic
    consumer = kafka.start_consumer()
    consumer.wait_until(lambda: "took the partitions" in consumer.log)
    admin.delete_topics([kafka.state_topic])[kafka.state_topic].result()
    wait_for_result(lambda: kafka.state_topic not in admin.list_topics(timeout=60).topics)
    kafka.broker.create_topic(kafka.state_topic, 1)
    kafka.send_events(make_events(1))
    assert "recreated while in use" in consumer.wait_for_error()


@pytest.mark.parametrize(
    ("store_type", "attribute"),
    [
        ("topic", "output_topic"),
        pytest.param("topic", "state_topic", marks=pytest.mark.long),
        pytest.param("topic", "event_topic", marks=pytest.mark.long),
        pytest.param("directory", "output_topic", marks=pytest.mark.long),
    ],
)
def test_deleted_topic_stops_running_consumer(make_kafka_fixture, admin, store_type, attribute):
    kafka = make_kafka_fixture(store_type).create_topics()
    topic = getattr(kafka, attribute)
    consumer = kafka.start_consumer()
    consumer.wait_until(lambda: "took the partitions" in consumer.log)
    admin.delete_topics([topic])[topic].result()
    if topic != kafka.event_topic:
        kafka.send_events(make_events(1))
    assert re.search(rf"the topic {topic}[ :]", consumer.wait_for_error())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("session.timeout.ms=500", "Invalid session timeout"),
        ("transaction.timeout.ms=9000000", "Transaction timeout is larger"),
    ],
    ids=["session", "transaction"],
)
def test_setting_that_broker_rejects_stops_consumer(kafka_with_state_topic, settings, expected):
    assert expected in kafka_with_state_topic.start_consumer(settings=settings).wait_for_error()


def test_transaction_marker_causes_no_lag_or_missing_offset_error(kafka_with_each_store, admin):
    kafka = kafka_with_each_store
    producer = Producer({"bootstrap.servers": kafka.broker.address, "transactional.id": kafka.event_topic})
    producer.init_transactions(60)
    producer.list_topics(kafka.event_topic, timeout=60)
    producer.begin_transaction()
    for event in make_events(5):
        producer.produce(kafka.event_topic, encode_payload(event), partition=0)
    producer.commit_transaction(60)
    kafka.start_bounded_consumer(group=kafka.event_topic).wait_for_summary()
    offset_reader = Consumer({"bootstrap.servers": kafka.broker.address, "group.id": kafka.event_topic})
    assert offset_reader.committed([TopicPartition(kafka.event_topic, 0)], timeout=60)[0].offset == 6
    offset_reader.close()
    [deletion] = admin.delete_records([TopicPartition(kafka.event_topic, 0, 6)]).values()
    deletion.result()
    kafka.send_events(make_events(1, prefix="later"))
    assert kafka.start_bounded_consumer().wait_for_summary()["rows"] == 6


def test_added_partitions_are_read_from_beginning(kafka_with_each_store, admin):
    kafka = kafka_with_each_store
    kafka.send_events(make_events(5, prefix="old"))
    kafka.start_bounded_consumer("--start-at-end").wait_for_summary()
    add_partitions(admin, kafka.event_topic, 5)
    kafka.send_events(make_events(3, prefix="stopped"), 4)
    consumer = kafka.start_consumer("--start-at-end")
    consumer.wait_until(lambda: len(kafka.read_replies()) == 3)
    add_partitions(admin, kafka.event_topic, 6)
    kafka.send_events([*make_events(3, prefix="running"), {"_op": "forget", "id": "stopped0"}], 5)
    [reply] = consumer.wait_until(kafka.read_acknowledgements)
    assert reply["found"] and consumer.stop()["n_samples"] == 5


def test_partition_missing_from_label_topic_stops_consumer(kafka, admin):
    consumer = kafka.start_consumer("--label-topic", kafka.label_topic)
    consumer.wait_until(lambda: "took the partitions" in consumer.log)
    add_partitions(admin, kafka.event_topic, 5)
    assert f"has 5 partitions and {kafka.label_topic} has 4" in consumer.wait_for_error()


def test_missing_output_topic_is_rejected_at_startup(kafka_with_each_store, node):
    consumer = kafka_with_each_store.start_consumer(
        "--output-topic", f"{kafka_with_each_store.event_topic}.absent"
    )
    assert (
        "cannot write to the topic" in consumer.wait_for_error() and "took the partitions" not in consumer.log
    )


def test_consumer_connects_with_tls_and_scram_and_logs_no_password(
    kafka_with_state_topic, node, admin, certificates, principal
):
    kafka = kafka_with_state_topic
    scram = ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096)
    credential = UserScramCredentialUpsertion(USER_NAME, scram, PASSWORD.encode())
    admin.alter_user_scram_credentials([credential])[USER_NAME].result()
    principal.grant_permissions(kafka, read_documented_permissions())  # This also waits for the credential.
    kafka.send_events([*make_events(20), {"_op": "forget", "id": "e3"}])
    sasl_settings = f"security.protocol=SASL_SSL\nsasl.mechanism=SCRAM-SHA-512\nsasl.username={USER_NAME}\n"
    settings_with_ca = f"{sasl_settings}ssl.ca.location={certificates[0]}\n"
    options = "--brokers", node.secure_address, "--connect-timeout"

    consumer = kafka.start_bounded_consumer(
        *options, 60, settings=f"{settings_with_ca}sasl.password={PASSWORD}\ndebug=all"
    )
    assert consumer.wait_for_summary()["n_samples"] == 19
    assert "SCRAM" in consumer.log and PASSWORD not in consumer.log
    kafka.assert_matches_uninterrupted_run()

    wrong_password_consumer = kafka.start_bounded_consumer(
        *options, 3, settings=f"{settings_with_ca}sasl.password=not-{PASSWORD}"
    )
    consumer_without_ca = kafka.start_bounded_consumer(
        *options, 3, settings=f"{sasl_settings}sasl.password={PASSWORD}"
    )
    assert (
        "Authentication failed" in wrong_password_consumer.wait_for_error()
        and PASSWORD not in wrong_password_consumer.log
    )
    assert (
        "certificate verify failed" in consumer_without_ca.wait_for_error()
        and PASSWORD not in consumer_without_ca.log
    )
