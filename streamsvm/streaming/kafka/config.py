"""The consumer's topics and timeouts, and the checks of those topics at startup."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from streamsvm.io.read.diagnostics import MAX_HEAD_ROWS
from streamsvm.streaming.kafka.clients import ClientFactory, is_partition_eof, kafka
from streamsvm.streaming.polling import wait_until

_TOPIC_NAME_PATTERN = re.compile(r"[A-Za-z0-9._-]{1,249}")
_TOPIC_CREATION_TIMEOUT_SECONDS = 2.0
_MAX_ERASE_WITHIN_SECONDS = 10 * 365 * 86_400


@dataclass(frozen=True)
class ConsumerConfig:
    """The topics, start and stop positions and timeouts of a consumer. Durations are in seconds.

    Parameters
    ----------
    event_topic, label_topic
        The input topics. In the partition scope, they must be co-partitioned.
    output_topic, dead_letter_topic
        The topics for replies and for dead letters.
    state_topic
        The changelog topic, or None if the state is in a directory.
    state_replicas
        The replication factor of `state_topic`, or None for that of `event_topic`.
    label_delay
        The delay that is added to labels' timestamps when they are merged with events.
    erase_every
        The interval to which the merge timestamps of other partitions' erasures are rounded up.
    erase_within
        The time within which compaction should remove erased samples from `state_topic`.
    commit_every
        The interval between transactions on `state_topic`.
    start_at_end
        Whether a partition without stored state skips its existing messages.
    stop_at_end
        Whether the consumer exits at the end of the input topics.
    allow_gaps
        Whether to continue if messages were deleted before they were read.
    connect_timeout
        The timeout of the requests at startup.
    model_scope
        "partition" for one model per partition, or "topic" for one model over all partitions.
    """

    event_topic: str
    label_topic: str | None = None
    output_topic: str | None = None
    dead_letter_topic: str | None = None
    state_topic: str | None = None
    state_replicas: int | None = None
    label_delay: float = 1.0
    erase_every: float = 5.0
    erase_within: float = 3600.0
    commit_every: float = 0.1
    start_at_end: bool = False
    stop_at_end: bool = False
    allow_gaps: bool = False
    connect_timeout: float = 15.0
    model_scope: str = "partition"

    def __post_init__(self) -> None:
        if self.model_scope not in ("partition", "topic"):
            raise ValueError(f"model_scope must be 'partition' or 'topic', not {self.model_scope!r}")
        names = [*self.input_topics, *self.produced_topics]
        for name in names:
            if not _TOPIC_NAME_PATTERN.fullmatch(name):
                raise ValueError(f"{name!r} is not a valid topic name: use only letters, digits and . _ -")
        for name in filter(None, [*self.input_topics, self.state_topic]):
            if names.count(name) > 1:
                raise ValueError(f"the topic {name} is read, so it cannot have a second use")
        for name in ("label_delay", "erase_every", "commit_every", "connect_timeout"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be 0 or more seconds, not {getattr(self, name)!r}")
        if self.state_replicas is not None and self.state_topic is None:
            raise ValueError(f"--state-replicas {self.state_replicas} needs --state-topic")
        if not 1 <= self.erase_within <= _MAX_ERASE_WITHIN_SECONDS:
            raise ValueError(
                f"erase_within must be from 1 second to 10 years, not {self.erase_within!r} seconds"
            )

    @property
    def has_topic_scope(self) -> bool:
        """Whether one model learns from all partitions."""
        return self.model_scope == "topic"

    @property
    def input_topics(self) -> list[str]:
        """The event topic, followed by the label topic if there is one."""
        return [self.event_topic] if self.label_topic is None else [self.event_topic, self.label_topic]

    @property
    def reply_topics(self) -> list[str]:
        """The output topic and the dead letter topic, where they are set."""
        return [name for name in (self.output_topic, self.dead_letter_topic) if name is not None]

    @property
    def produced_topics(self) -> list[str]:
        """The reply topics, followed by the state topic if there is one."""
        return self.reply_topics if self.state_topic is None else [*self.reply_topics, self.state_topic]


def check_topics(clients: ClientFactory, config: ConsumerConfig) -> None:
    """Raise an error unless the brokers respond, the topics exist, and the inputs are co-partitioned."""
    reader = clients.create_reader(allow_gaps=True)
    try:
        _count_partitions(clients, reader, config)
    finally:
        reader.close()
    if not config.reply_topics:
        return
    producer = clients.create_producer(lambda error, message: None)
    errors: dict[str, Any] = {}

    def are_reply_topics_available() -> bool:
        for name in config.reply_topics:
            errors[name] = clients.fetch_metadata(producer, name, config.connect_timeout).topics[name].error
        return all(error is None for error in errors.values())

    # A broker that creates a topic on a producer's request first reports that the topic does not exist.
    if not wait_until(are_reply_topics_available, _TOPIC_CREATION_TIMEOUT_SECONDS, interval=0.1):
        name, error = next((name, error) for name, error in errors.items() if error is not None)
        raise ValueError(f"cannot write to the topic {name}: {clients.format_error(error)}")


def _count_partitions(clients: ClientFactory, reader: Any, config: ConsumerConfig) -> int:
    """Check that the input topics exist and suit the scope, and return the last one's partition count."""
    counts = {}
    for name in config.input_topics:
        topic = clients.fetch_metadata(reader, name, config.connect_timeout).topics[name]
        if topic.error is not None:
            raise ValueError(f"cannot read the topic {name}: {clients.format_error(topic.error)}")
        counts[name] = len(topic.partitions)
    if not config.has_topic_scope:
        check_copartitioned(counts)
    return counts[config.input_topics[-1]]


def check_copartitioned(partition_counts: Mapping[str, int]) -> None:
    """Raise ValueError if the event topic and the label topic have different `partition_counts`."""
    if len(set(partition_counts.values())) > 1:
        (event_topic, n_event_partitions), (label_topic, n_label_partitions) = partition_counts.items()
        raise ValueError(
            f"{event_topic} has {n_event_partitions} partitions and {label_topic} has {n_label_partitions}: "
            "a label must be in the same partition as its event, except with --model-scope topic"
        )


def read_first_messages(clients: ClientFactory, config: ConsumerConfig) -> Iterator[Any]:
    """Yield the oldest messages of the topic that contains the labels, without affecting the group."""
    reader = clients.create_reader(allow_gaps=True)
    try:
        n_unread_partitions = _count_partitions(clients, reader, config)
        reader.assign(
            [
                kafka.TopicPartition(config.input_topics[-1], partition, kafka.OFFSET_BEGINNING)
                for partition in range(n_unread_partitions)
            ]
        )
        messages: list[Any] = []
        deadline = time.monotonic() + config.connect_timeout
        while n_unread_partitions and len(messages) < MAX_HEAD_ROWS and time.monotonic() < deadline:
            if (message := reader.poll(0.1)) is None:
                continue
            if message.error() is None:
                messages.append(message)
            elif is_partition_eof(message):
                n_unread_partitions -= 1
    finally:
        reader.close()
    # Yield only after reading, so that the caller's wait for the schema registry is outside the deadline.
    yield from messages
