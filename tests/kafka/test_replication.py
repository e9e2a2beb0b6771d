"""A cluster of three nodes: the state topic's replicas, killed brokers and lost disks.

Each test process would start its own cluster, so only one test runs without `--long`.
"""

from contextlib import closing, suppress

import pytest
from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient, NewTopic

from streamsvm.testing.broker import Broker
from tests.consumers import make_events, make_label_message, remove_label
from tests.kafka.acls import Principal, read_documented_permissions
from tests.kafka.fixture import CONSUMER_PROTOCOL_SETTINGS, SHORT_SESSION_SETTINGS, KafkaFixture
from tests.kafka.processes import wait_for_result
from tests.kafka.test_state_topic import get_state_topic_config

N_PARTITIONS = 2
BATCH_SIZE = 10


def create_admin_client(kafka):
    return AdminClient({"bootstrap.servers": kafka.broker.address, "log_level": 0})


def fetch_partitions(kafka, topic):
    """Return the metadata of the partitions of `topic`, which is empty if no broker responds."""
    client = create_admin_client(kafka)
    with suppress(KafkaException):
        return client.list_topics(topic, timeout=2).topics[topic].partitions
    return {}


def create_topics(kafka, topics, n_replicas, config={}):  # noqa: B006
    client = create_admin_client(kafka)
    new_topics = [NewTopic(topic, N_PARTITIONS, n_replicas, config=config) for topic in topics]
    for future in client.create_topics(new_topics).values():
        future.result()
    wait_for_result(lambda: all(fetch_partitions(kafka, topic) for topic in topics))


def get_replication(kafka):
    """Return the state topic's replica counts and its `min.insync.replicas`."""
    replica_counts = {len(item.replicas) for item in fetch_partitions(kafka, kafka.state_topic).values()}
    return replica_counts, int(get_state_topic_config(kafka)["min.insync.replicas"])


def wait_for_replicas(kafka):
    """Wait until every partition of three replicas, including the internal topics', has all in sync."""
    client = create_admin_client(kafka)
    wait_for_result(
        lambda: all(
            len(partition.isrs) == 3
            for topic in client.list_topics(timeout=60).topics.values()
            for partition in topic.partitions.values()
            if len(partition.replicas) == 3
        )
    )


@pytest.fixture
def kafka(nodes, tmp_path):
    broker = Broker(",".join(node.address for node in nodes))
    with closing(KafkaFixture(broker, tmp_path, uses_state_topic=True)) as kafka:
        kafka.n_partitions = N_PARTITIONS
        topics = kafka.event_topic, kafka.label_topic, kafka.output_topic, kafka.dead_letter_topic
        create_topics(kafka, topics, 3, {"min.insync.replicas": 2})
        yield kafka


@pytest.fixture
def principal(nodes, certificates, kafka):
    with closing(Principal(nodes, certificates[0])) as principal:
        principal.grant_permissions(kafka, read_documented_permissions())
        yield principal


class Workload:
    """Sends batches of events to `kafka`, and waits for their replies."""

    def __init__(self, kafka):
        self._kafka = kafka
        self._events = make_events(1000)
        self._n_sent = 0

    def send_batch(self):
        for partition in range(N_PARTITIONS):
            self._kafka.send_events(self._events[self._n_sent : self._n_sent + BATCH_SIZE], partition)
            self._n_sent += BATCH_SIZE

    def wait_for_replies(self, consumer):
        consumer.wait_until(lambda: len(self._kafka.read_replies()) >= self._n_sent)


def replace_disk(kafka, node, workload, consumer):
    """Kill `node` while events arrive, and restart it with an empty disk after the consumer has resumed."""
    workload.send_batch()
    node.stop()
    workload.send_batch()
    workload.wait_for_replies(consumer)
    node.format_storage()
    node.start()
    wait_for_replicas(kafka)


@pytest.mark.schedule_first
def test_consumer_with_documented_acls_survives_killed_broker_and_empty_disk(kafka, nodes, principal):
    options = "--label-topic", kafka.label_topic
    workload = Workload(kafka)
    [late_event] = make_events(1, seed=1, prefix="late")
    kafka.send_events([remove_label(late_event)])
    kafka.broker.send_messages(kafka.label_topic, [make_label_message(late_event), "{broken"])
    consumer = principal.start_consumer(kafka, *options)
    consumer.wait_until(lambda: kafka.read_replies(kafka.dead_letter_topic))
    assert get_replication(kafka) == ({3}, 2) and "replica" not in consumer.log

    leader_id = fetch_partitions(kafka, kafka.state_topic)[1].leader
    [leader] = [node for node in nodes if node.id == leader_id]
    replace_disk(kafka, leader, workload, consumer)
    assert list(leader.data_directory.glob(f"{kafka.state_topic}-1/*.log"))
    consumer.stop()

    kafka.send_events([{"_op": "forget", "id": "e3"}], 1)
    successor = principal.start_consumer(kafka, *options, "--stop-at-end")
    successor.wait_for_summary()
    assert "may remain" not in successor.log and len(kafka.read_acknowledgements()) == 1
    kafka.assert_matches_uninterrupted_run()


@pytest.mark.long
@pytest.mark.parametrize(
    "settings", [SHORT_SESSION_SETTINGS, CONSUMER_PROTOCOL_SETTINGS], ids=["classic", "consumer"]
)
def test_state_survives_replacement_of_every_disk(kafka, nodes, principal, settings):
    workload = Workload(kafka)
    for node in nodes:
        consumer = principal.start_consumer(kafka, settings=settings)
        consumer.wait_until(lambda: "took the partitions" in consumer.log)  # noqa: B023
        replace_disk(kafka, node, workload, consumer)
        consumer.process.kill()
    summary = principal.start_consumer(kafka, "--stop-at-end", settings=settings).wait_for_summary()
    assert summary["handled"] == 0
    kafka.assert_matches_uninterrupted_run()


@pytest.mark.long
def test_consumer_waits_while_two_brokers_are_down(kafka, nodes, principal):
    workload = Workload(kafka)
    consumer = principal.start_consumer(kafka)
    consumer.wait_until(lambda: "took the partitions" in consumer.log)
    workload.send_batch()
    for node in nodes[:2]:
        node.stop()
    consumer.process.join(20)  # Longer than the timeouts of sessions, transactions and missing topics.
    for node in nodes[:2]:
        node.spawn_process()
    for node in nodes:
        node.wait_for_brokers([1, 2, 3])
    wait_for_replicas(kafka)
    workload.send_batch()
    workload.wait_for_replies(consumer)
    consumer.stop()
    kafka.assert_matches_uninterrupted_run()


@pytest.mark.long
def test_state_replicas_option_sets_replication_of_new_topic(kafka):
    kafka.start_bounded_consumer("--state-replicas", 2).wait_for_summary()
    assert get_replication(kafka) == ({2}, 1)


@pytest.mark.long
def test_existing_topic_with_one_replica_is_reported(kafka):
    create_topics(kafka, [kafka.state_topic], 1, {"cleanup.policy": "compact"})
    consumer = kafka.start_bounded_consumer()
    consumer.wait_for_summary()
    assert "has replication factor 1, but the event topic has 3" in consumer.log
    consumer = kafka.start_bounded_consumer("--state-replicas", 1)
    consumer.wait_for_summary()
    assert "replica" not in consumer.log and get_replication(kafka) == ({1}, 1)


@pytest.mark.long
def test_existing_topic_with_low_min_insync_replicas_is_reported(kafka):
    create_topics(kafka, [kafka.state_topic], 3, {"cleanup.policy": "compact"})
    consumer = kafka.start_bounded_consumer()
    consumer.wait_for_summary()
    assert "has min.insync.replicas=1" in consumer.log
