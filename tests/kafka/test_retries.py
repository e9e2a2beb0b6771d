"""The limits on retries, and the clients' default timeouts. These tests need no broker."""

import itertools
from contextlib import closing
from unittest.mock import MagicMock, Mock

import pytest
from confluent_kafka import KafkaError, KafkaException

from streamsvm.streaming.consumer.fencing import FencedError
from streamsvm.streaming.kafka import broker_errors
from streamsvm.streaming.kafka.clients import BrokerTimeoutError, ClientFactory, TopicPartition
from streamsvm.streaming.kafka.config import ConsumerConfig
from streamsvm.streaming.kafka.state import changelog_store
from streamsvm.streaming.kafka.state import producer as producer_module
from streamsvm.streaming.kafka.state.producer import TransactionalProducer


@pytest.mark.parametrize(
    "settings",
    [
        {"max.poll.interval.ms": "10000"},
        {"max.poll.interval.ms": "7000"},
        {"max.poll.interval.ms": "10000", "group.protocol": "consumer"},
        {"session.timeout.ms": "400000"},
    ],
    ids=str,
)
def test_single_timeout_setting_is_accepted_by_every_consumer(settings):
    clients = ClientFactory("", "group", settings)
    with closing(clients.create_group_member()), closing(clients.create_reader(allow_gaps=True)):
        pass


def test_non_integer_timeout_is_rejected():
    with pytest.raises(ValueError, match=r"max\.poll\.interval\.ms"):
        ClientFactory("", "group", {"max.poll.interval.ms": "soon"}).create_group_member()


def test_state_replicas_needs_state_topic():
    with pytest.raises(ValueError, match="needs --state-topic"):
        ConsumerConfig("events", state_replicas=3)


def count_retried_transactions(error_codes):
    """Return how many commits are retried before a fatal error. A code of None is a successful commit."""
    clients = ClientFactory("", "group", {})
    client = Mock(**{"flush.return_value": 0})
    client.commit_transaction.side_effect = [
        code and KafkaException(KafkaError(code)) for code in error_codes
    ]
    clients.create_transactional_producer = lambda _: client
    clients.create_admin_client = MagicMock
    producer = TransactionalProducer(clients, [])
    n_retried = 0
    for _ in error_codes:
        producer.commit_async([], [], None)
        try:
            assert producer.wait_until_idle(60)
        except FencedError:
            n_retried += 1
        except OSError:
            break
    return n_retried


@pytest.mark.parametrize(
    ("error_codes", "expected"),
    [
        ([KafkaError.NOT_ENOUGH_REPLICAS, KafkaError._TIMED_OUT, KafkaError.ILLEGAL_GENERATION] * 12, 36),
        ([KafkaError.INVALID_TIMESTAMP] * 2, 0),
        ([KafkaError.GROUP_AUTHORIZATION_FAILED] * 2, 0),
        ([KafkaError.UNKNOWN] * 30, 9),
        ([KafkaError.UNKNOWN, None] * 30, 30),
    ],
    ids=["transient", "permanent", "denied", "unknown", "intermittent"],
)
def test_failed_transaction_is_retried_according_to_error(error_codes, expected):
    assert count_retried_transactions(error_codes) == expected


@pytest.mark.parametrize(("times", "is_fatal"), [([0, 30, 59], False), ([0, 30, 61], True), ([0, 99], False)])
def test_only_persistent_authentication_failure_is_fatal(monkeypatch, times, is_fatal):
    monkeypatch.setattr(broker_errors, "time", Mock(**{"monotonic.side_effect": times}))
    clients = ClientFactory("", "group", {})
    for _ in times:
        clients.on_error(KafkaError(KafkaError._AUTHENTICATION, "Invalid username or password"))
    if is_fatal:
        with pytest.raises(OSError, match="Invalid username or password"):
            clients.raise_if_fatal()
    else:
        clients.raise_if_fatal()


def fail_slow_transaction(monkeypatch, timeout_ms, pending_counts, code=KafkaError._FENCED, init_errors=()):
    """Run a transaction whose flushes take 10 s each, and whose commit fails. Return the next timeout."""
    monkeypatch.setattr(producer_module, "time", Mock(monotonic=itertools.count(step=10).__next__))
    clients = ClientFactory("", "group", {"transaction.timeout.ms": str(timeout_ms)})
    client = Mock(**{"flush.side_effect": pending_counts})
    client.commit_transaction.side_effect = KafkaException(KafkaError(code))
    client.init_transactions.side_effect = [*init_errors, None]
    clients.create_transactional_producer = lambda _: client
    clients.create_admin_client = MagicMock
    producer = TransactionalProducer(clients, [])
    producer.commit_async([], [], None)
    with pytest.raises(FencedError):
        producer.wait_until_idle(60)
    return clients.transaction_timeout_ms


def test_transaction_timeout_grows_only_while_deliveries_progress(monkeypatch):
    assert fail_slow_transaction(monkeypatch, 10_000, [2, 1, 0]) == 20_000
    assert fail_slow_transaction(monkeypatch, 10_000, [2, 2]) == 10_000
    with pytest.raises(OSError, match=r"within transaction\.timeout\.ms=900000"):
        fail_slow_transaction(monkeypatch, 900_000, range(100, -1, -1))


def test_transaction_timeout_is_kept_after_rebalance_and_at_broker_maximum(monkeypatch):
    assert fail_slow_transaction(monkeypatch, 10_000, [2, 1, 0], KafkaError.ILLEGAL_GENERATION) == 10_000
    rejection = KafkaException(KafkaError(KafkaError.INVALID_TRANSACTION_TIMEOUT, fatal=True))
    assert fail_slow_transaction(monkeypatch, 10_000, [2, 1, 0], init_errors=[rejection]) == 10_000


@pytest.mark.parametrize(
    ("last_stable_offset", "expected"), [(7, "hanging transaction at offset 7"), (9, "down")]
)
def test_hanging_transaction_ends_restoration(monkeypatch, last_stable_offset, expected):
    monkeypatch.setattr(broker_errors, "time", Mock(monotonic=itertools.count(step=700).__next__))
    monkeypatch.setattr(changelog_store, "read_task_states", Mock(side_effect=BrokerTimeoutError("down")))
    monkeypatch.setattr(changelog_store, "ChangelogTopicAdmin", Mock())
    cluster = Mock()
    cluster.fetch_high_watermarks.return_value = {TopicPartition("state", 1): 9}
    cluster.fetch_last_stable_offsets.return_value = {TopicPartition("state", 1): last_stable_offset}
    store = changelog_store.ChangelogStateStore(
        "state", Mock(transaction_timeout_ms=10_000), cluster, ConsumerConfig("events"), bool
    )
    for _ in range(2):
        with pytest.raises(BrokerTimeoutError):
            store.restore([0], 1)
    with pytest.raises(OSError, match=expected):
        store.restore([0], 1)
