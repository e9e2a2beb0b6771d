"""A Kafka broker for tests, examples and benchmarks, with helpers that write and read topics."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from streamsvm.streaming.consumer.payloads import encode_payload
from streamsvm.streaming.kafka.clients import is_partition_eof, kafka, kafka_admin
from streamsvm.streaming.polling import wait_until

# The mock runs until its standard input closes, so it cannot outlive a killed parent.
_MOCK_BROKER_SCRIPT = """
import sys, confluent_kafka
cluster = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
[broker] = cluster.list_topics(timeout=60).brokers.values()
print(f"{broker.host}:{broker.port}", flush=True)
sys.stdin.read()
"""
_TIMEOUT_SECONDS = 60


@dataclass
class Broker:
    """A mock broker or a real Kafka cluster.

    Parameters
    ----------
    address
        The value of `bootstrap.servers`.
    process
        The process of the mock, or None for a real cluster.
    """

    address: str
    process: subprocess.Popen[str] | None = None

    def create_topic(self, topic: str, n_partitions: int = 4, config: Mapping[str, Any] = {}) -> None:
        """Create a topic unless it exists.

        Parameters
        ----------
        topic
            The topic's name.
        n_partitions, config
            Its partition count and settings. The mock ignores both, and always creates four partitions.
        """
        if self.process is not None:
            kafka.Producer(self._make_client_settings({})).list_topics(topic, timeout=_TIMEOUT_SECONDS)
            return
        client = kafka_admin.AdminClient(self._make_client_settings({}))
        if topic not in client.list_topics(timeout=_TIMEOUT_SECONDS).topics:
            new_topic = kafka_admin.NewTopic(topic, n_partitions, config=dict(config))
            client.create_topics([new_topic])[topic].result()
            if not wait_until(
                lambda: topic in client.list_topics(timeout=_TIMEOUT_SECONDS).topics, _TIMEOUT_SECONDS, 0.02
            ):
                raise OSError(
                    f"the topic {topic} is not listed {_TIMEOUT_SECONDS} seconds after its creation"
                )

    def send_messages(self, topic: str, values: Iterable[Any], partition: int = 0, **options: Any) -> None:
        """Write messages to one partition, and wait for their delivery.

        Parameters
        ----------
        topic
            The topic, which is created if it does not exist.
        values
            Dicts, text or bytes. None writes a message without a value.
        partition
            The partition's number.
        **options
            Further arguments of `Producer.produce`, such as `key` or `timestamp`.

        Raises
        ------
        OSError
            If a delivery fails or times out.
        """
        failures: list[Any] = []
        # Compression lets a long stream fit into the 5 MiB that the mock retains per partition.
        settings = {"compression.type": "zstd", "enable.idempotence": True, "message.max.bytes": 2**25}
        settings |= {"queue.buffering.max.messages": 0, "delivery.report.only.error": True}
        producer = kafka.Producer(
            self._make_client_settings(settings), on_delivery=lambda error, _: failures.append(error)
        )
        self.create_topic(topic)
        producer.list_topics(topic, timeout=_TIMEOUT_SECONDS)
        for value in values:
            producer.produce(
                topic, None if value is None else encode_payload(value), partition=partition, **options
            )
        if producer.flush(_TIMEOUT_SECONDS) or failures:
            raise OSError(f"cannot write to {topic}: {failures[0].str() if failures else 'timed out'}")

    def read_values(self, topic: str) -> list[bytes]:
        """Read the value of every committed message in a topic.

        Parameters
        ----------
        topic
            The topic's name.

        Returns
        -------
        list of bytes
            The values, in order within each partition.
        """
        return [message.value() for message in self.read_messages(topic)]

    def read_messages(self, topic: str) -> list[Any]:
        """Read every committed message in a topic.

        Parameters
        ----------
        topic
            The topic's name.

        Returns
        -------
        list of confluent_kafka.Message
            The messages, in order within each partition.

        Raises
        ------
        OSError
            If the broker does not respond.
        """
        settings = {"group.id": "reader", "enable.auto.commit": False, "enable.partition.eof": True}
        consumer = kafka.Consumer(self._make_client_settings(settings | {"fetch.wait.max.ms": 10}))
        try:
            unread_partitions = set(
                consumer.list_topics(topic, timeout=_TIMEOUT_SECONDS).topics[topic].partitions
            )
            consumer.assign(
                [
                    kafka.TopicPartition(topic, partition, kafka.OFFSET_BEGINNING)
                    for partition in unread_partitions
                ]
            )
            messages = []
            while unread_partitions:
                if (message := consumer.poll(_TIMEOUT_SECONDS)) is None:
                    raise OSError(f"cannot read {topic}: no response within {_TIMEOUT_SECONDS} seconds")
                if message.error() is None:
                    messages.append(message)
                elif is_partition_eof(message):
                    unread_partitions.discard(message.partition())
            return messages
        finally:
            consumer.close()

    def _make_client_settings(self, overrides: dict[str, Any]) -> dict[str, Any]:
        return {"bootstrap.servers": self.address, "log_level": 3, **overrides}

    @contextmanager
    def suspend_process(self) -> Iterator[None]:
        """Suspend the mock inside a `with` block. Its connections stay open, but it sends no responses.

        Raises
        ------
        ValueError
            If this is a real cluster.
        """
        if self.process is None:
            raise ValueError(f"only the mock broker can be suspended, not the cluster at {self.address}")
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


@contextmanager
def open_broker() -> Iterator[Broker]:
    """Provide a broker for the duration of a `with` block.

    Yields
    ------
    Broker
        The cluster in the environment variable `KAFKA_BOOTSTRAP_SERVERS` if that is set. Otherwise
        librdkafka's mock, which runs in a subprocess and listens on the loopback interface.
    """
    if address := os.environ.get("KAFKA_BOOTSTRAP_SERVERS"):
        yield Broker(address)
        return
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", _MOCK_BROKER_SCRIPT], stdin=pipe, stdout=pipe, text=True
    ) as process:
        try:
            if process.stdout is None or not (address := process.stdout.readline().strip()):
                raise OSError("the mock broker did not start")
            yield Broker(address, process)
        finally:
            process.kill()
