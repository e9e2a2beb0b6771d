"""The topics, state and consumers of one test, and their comparison with an uninterrupted run."""

import heapq
import json
import math
import uuid

from streamsvm.cli.options import read_checkpoint_argument
from streamsvm.streaming.consuming import Message, consume
from tests.consumers import WINDOW, approximate_floats, assert_same_model, make_model
from tests.kafka.processes import ConsumerProcess

SVC_OPTIONS = "--model", "svc", "--param", f"window={WINDOW}"
SHORT_SESSION_SETTINGS = "session.timeout.ms=3000\nheartbeat.interval.ms=300\ntransaction.timeout.ms=3000"
CONSUMER_PROTOCOL_SETTINGS = "group.protocol=consumer\ntransaction.timeout.ms=3000"
LABEL_DELAY = 2
ERASE_EVERY = 1


class KafkaFixture:
    """Uniquely named topics, a state directory or state topic, and the consumer processes that use them."""

    def __init__(self, broker, directory, uses_state_topic=False):
        self.broker = broker
        self.directory = directory
        self.state_directory = directory / "state"
        self.event_topic = f"t{uuid.uuid4().hex}"
        self.label_topic, self.output_topic, self.dead_letter_topic = (
            f"{self.event_topic}.{suffix}" for suffix in ("labels", "out", "dead")
        )
        self.state_topic = f"{self.event_topic}.state" if uses_state_topic else None
        self.consumers = []
        self._uses_label_topic = False

    def create_topics(self, n_partitions=4, config={}):  # noqa: B006
        self.n_partitions = n_partitions
        for topic in (self.event_topic, self.label_topic):
            self.broker.create_topic(topic, n_partitions, {"max.message.bytes": 2**25, **config})
        for topic in (self.output_topic, self.dead_letter_topic):
            self.broker.create_topic(topic, 1)
        return self

    def send_events(self, messages, partition=0, **options):
        self.broker.send_messages(self.event_topic, messages, partition, **options)

    def start_consumer(
        self, *options, group=None, settings=None, model=SVC_OPTIONS, id_options=("--id", "id"), **faults
    ):
        """Start a consumer process, and return its `ConsumerProcess`.

        With a state directory, `group` defaults to a new group, which need not wait for the session of a
        killed member to expire.
        """
        directory = self.directory / f"consumer{len(self.consumers)}"
        config_path = directory.with_suffix(".properties")
        # With group.protocol=consumer, the mock broker does not delay a join by three seconds.
        config_path.write_text(CONSUMER_PROTOCOL_SETTINGS if settings is None else settings)
        state_options = (
            ["--state-topic", self.state_topic] if self.state_topic else ["--state", self.state_directory]
        )
        group = group or (self.event_topic if self.state_topic else uuid.uuid4().hex)
        arguments = ["consume", "--brokers", self.broker.address, "--topic", self.event_topic, *state_options]
        arguments += ["--group", group, "--kafka-config", config_path, "--json", *model]
        arguments += ["--target", "y", *id_options, "--output-topic", self.output_topic]
        arguments += ["--label-delay", LABEL_DELAY, "--erase-every", ERASE_EVERY]
        arguments += ["--dead-letter-topic", self.dead_letter_topic, *options]
        self._uses_label_topic |= "--label-topic" in options
        self.consumers.append(ConsumerProcess(list(map(str, arguments)), directory, **faults))
        return self.consumers[-1]

    def start_bounded_consumer(self, *options, **keywords):
        """Start a consumer process that exits at the end of its topics."""
        return self.start_consumer("--stop-at-end", *options, **keywords)

    def get_checkpoint_path(self, partition=0):
        return self.state_directory / f"{self.event_topic}-{partition}.svm"

    def get_checkpoint_address(self, partition=0):
        """Return the path or kafka:// URL by which a command refers to the partition's checkpoint."""
        if self.state_topic is None:
            return str(self.get_checkpoint_path(partition))
        return f"kafka://{self.broker.address}/{self.state_topic}/{partition}"

    def load_model(self, partition=0):
        return read_checkpoint_argument(self.get_checkpoint_address(partition), None).model

    def load_held_ids(self):
        return [id for partition in range(self.n_partitions) for id in self.load_model(partition).held_ids()]

    def read_replies(self, topic=None):
        """Return the replies by key. With a state topic, assert that there are no duplicates."""
        replies = list(map(json.loads, self.broker.read_values(topic or self.output_topic)))
        by_key = {reply["key"]: reply for reply in replies}
        assert self.state_topic is None or len(by_key) == len(replies)
        return by_key

    def read_acknowledgements(self):
        return [reply for reply in self.read_replies().values() if reply.get("erased")]

    def assert_matches_uninterrupted_run(self, model_factory=make_model):
        """Assert that each partition's model, replies and dead letters equal an in-process run's."""
        topics = [self.event_topic, self.label_topic] if self._uses_label_topic else [self.event_topic]
        messages = [message for topic in topics for message in self.broker.read_messages(topic)]
        expected_replies, expected_dead_letters = {}, {}
        for partition in range(self.n_partitions):
            replies, dead_letters = [], []
            options = {
                "target": "y",
                "id": "id",
                "on_output": replies.append,
                "on_dead_letter": dead_letters.append,
            }
            reference = consume(
                self._merge_partition_messages(messages, partition), model_factory(), **options
            )
            assert_same_model(self.load_model(partition), reference.model)
            for reply in replies:
                was_found = expected_replies.get(reply["key"], {}).get("found")
                expected_replies[reply["key"]] = reply | {"found": True} if was_found else reply
            expected_dead_letters |= {item["key"]: item["message"] for item in dead_letters}
        actual_replies = self.read_replies()
        assert actual_replies.keys() == expected_replies.keys()
        for key, reply in expected_replies.items():
            assert actual_replies[key] == approximate_floats(reply)
        assert {
            key: item["message"] for key, item in self.read_replies(self.dead_letter_topic).items()
        } == expected_dead_letters

    def _merge_partition_messages(self, messages, partition):
        """Return the partition's messages and other partitions' erasures, in the documented merge order."""
        local_queues, remote_erasure_queues = {}, {}
        for message in messages:
            source, seconds = f"{message.topic()}-{message.partition()}", message.timestamp()[1] / 1000
            decoded = Message(message.value(), message.offset(), seconds, source, message.key())
            if message.partition() == partition:
                merge_timestamp = seconds + LABEL_DELAY * (message.topic() == self.label_topic)
                local_queues.setdefault(source, []).append((merge_timestamp, decoded))
            elif message.value() is None or b'"forget"' in message.value():
                merge_timestamp = math.ceil((seconds + LABEL_DELAY + 1) / ERASE_EVERY) * ERASE_EVERY
                remote_erasure_queues.setdefault(source, []).append((merge_timestamp, decoded))
        merged = heapq.merge(
            *remote_erasure_queues.values(), *local_queues.values(), key=lambda pair: pair[0]
        )
        return [message for _, message in merged]

    def close(self):
        for consumer in self.consumers:
            consumer.process.kill()
            consumer.wait()
