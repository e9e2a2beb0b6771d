"""Create Kafka clients with the settings that the delivery guarantees need, and query topics and offsets.

Secrets are redacted from all log and error messages.
"""

import logging
import math
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from urllib.parse import unquote

from streamsvm.extras import import_optional
from streamsvm.streaming.consumer.replies import logger
from streamsvm.streaming.kafka.broker_errors import AUTHORIZATION_ERRORS, PERMANENT_ERRORS, ErrorTimer

kafka = import_optional("confluent_kafka", "kafka")
kafka_admin = import_optional("confluent_kafka.admin", "kafka")

_RESERVED_SETTINGS = frozenset(
    {
        "auto.offset.reset",
        "bootstrap.servers",
        "delivery.report.only.error",
        "enable.auto.commit",
        "enable.auto.offset.store",
        "enable.partition.eof",
        "group.id",
        "metadata.broker.list",
        "transactional.id",
    }
)
_KafkaError = kafka.KafkaError
_COMMON_SETTINGS = {
    "client.id": "streamsvm",
    "socket.nagle.disable": True,
    "reconnect.backoff.max.ms": 1000,
    # By default librdkafka discards its broker list when all brokers are down, and may then never send its
    # queued records.
    "metadata.recovery.strategy": "none",
}
_REGISTRY_PREFIX = "schema.registry."
_CLOSE_TIMEOUT_SECONDS = 5.0
_LOG_SUPPRESSION_SECONDS = 10.0
_SHUTDOWN_TIMEOUT_SECONDS = 10.0
_URL_PASSWORD_PATTERN = re.compile(r"//[^/:@]*:([^/]+)@")
_SECRET_KEY_PATTERN = re.compile(r"password|secret|passphrase|token|jaas|\.pem$|\.config$|user\.info")
_PROPERTY_PATTERN = re.compile(r"([a-z][\w.]*)\s*=\s*(.*)")

_REQUEST_TIMEOUT_SECONDS = 2.0
_RETRY_INTERVAL_SECONDS = 0.1
_SESSION_TIMEOUT_MS = 10_000
_HEARTBEAT_INTERVAL_MS = 3000
# One erasure rebuilds and checkpoints the model of every assigned partition between two polls.
_MAX_POLL_INTERVAL_MS = 1_800_000
# A broker's metadata can lag behind the controller's, so a topic may be missing from it briefly.
_MISSING_TOPIC_TIMEOUT_SECONDS = 10.0
# A handshake also fails if the broker stops during it. librdkafka repeats an identical error every 30 s.
_HANDSHAKE_TIMEOUT_SECONDS = 60.0
_MAX_HANDSHAKE_ERROR_INTERVAL_SECONDS = 45.0


def read_client_settings(path: str) -> dict[str, str]:
    """Read the `key=value` lines of the file at `path`. Errors never quote a line, which may be secret."""
    settings = {}
    text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    for line_number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line and not line.startswith(("#", "!")):
            if (match := _PROPERTY_PATTERN.fullmatch(line)) is None:
                raise ValueError(f"{path}, line {line_number}: a setting is written key=value")
            settings[match[1]] = match[2]
    return settings


def is_partition_eof(message: Any) -> bool:
    """Return whether an error event marks the end of a partition. Its offset is then the end offset."""
    return bool(message.error().code() == _KafkaError._PARTITION_EOF)


def close_with_timeout(consumer: Any) -> None:
    """Close `consumer` with a timeout, because `close` blocks on pending commits if the broker is down."""
    close_thread = threading.Thread(target=consumer.close, daemon=True)
    close_thread.start()
    close_thread.join(_CLOSE_TIMEOUT_SECONDS)


class ShutdownDeadline:
    """Limits the wait for an unresponsive broker, but only after a shutdown has been requested.

    Parameters
    ----------
    is_stopping
        Returns whether a shutdown has been requested.
    """

    def __init__(self, is_stopping: Callable[[], bool]) -> None:
        self._is_stopping = is_stopping
        self._deadline = math.inf

    def raise_if_expired(self, message: str) -> None:
        """Raise OSError with `message` if a call saw the shutdown request over the shutdown timeout ago."""
        if self._is_stopping():
            self._deadline = min(self._deadline, time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS)
        if time.monotonic() > self._deadline:
            raise OSError(message)


class ClientFactory:
    """Creates Kafka clients, and receives their errors and logs. librdkafka retries most errors itself.

    Parameters
    ----------
    brokers, group
        The values of `bootstrap.servers` and `group.id`.
    settings
        The user's client settings. Those prefixed with "schema.registry." are for the registry client.

    Attributes
    ----------
    error_listener
        Called once for each error that `on_error` receives.
    transaction_timeout_ms
        The timeout of new producers. It bounds how long readers wait for a killed consumer's transaction.

    Raises
    ------
    ValueError
        If one of the `settings` is reserved, or would break the delivery guarantees.
    """

    def __init__(self, brokers: str, group: str, settings: Mapping[str, str]) -> None:
        if reserved := sorted(_RESERVED_SETTINGS.intersection(settings)):
            raise ValueError(f"the Kafka setting {reserved[0]} is set by the consumer: remove it")
        for name in ("acks", "request.required.acks"):
            if settings.get(name, "all") not in ("all", "-1"):
                raise ValueError(
                    f"with the Kafka setting {name}={settings[name]}, replies could be lost: remove it"
                )
        if (level := settings.get("isolation.level", "read_committed")).lower() != "read_committed":
            raise ValueError(
                f"with the Kafka setting isolation.level={level}, aborted transactions would be read: "
                "remove it"
            )
        self.brokers = brokers
        self.group = group
        self._settings = {
            key: value for key, value in settings.items() if not key.startswith(_REGISTRY_PREFIX)
        }
        try:
            self.transaction_timeout_ms = int(timeout := settings.get("transaction.timeout.ms", "10000"))
        except ValueError:
            raise ValueError(
                f"the Kafka setting transaction.timeout.ms must be a decimal integer, not {timeout!r}"
            ) from None
        self.registry_settings = {
            key.removeprefix(_REGISTRY_PREFIX): settings[key]
            for key in settings.keys() - self._settings.keys()
        }
        self._secrets = {
            value for key, value in settings.items() if value and _SECRET_KEY_PATTERN.search(key)
        }
        self._transactional_id = f"{group}-{uuid.uuid4().hex}"
        self.has_connected = False
        self.last_error = ""
        self.error_listener: Callable[[], object] = lambda: None
        self._fatal_error = ""
        self._handshake_errors = ErrorTimer(_HANDSHAKE_TIMEOUT_SECONDS, _MAX_HANDSHAKE_ERROR_INTERVAL_SECONDS)
        self._log_suppression_deadlines: dict[int, float] = {}  # By error code.

    def create_group_member(self) -> Any:
        """Create the consumer that joins the group. It is not used for fetching."""
        # Refresh often, because a new partition delays acknowledgements until it is assigned.
        defaults = {"topic.metadata.refresh.interval.ms": 5000}
        return self._create_consumer(defaults, {"auto.offset.reset": "latest"})

    def create_reader(self, allow_gaps: bool, wait_ms: int = 100) -> Any:
        """Create a consumer for manually assigned partitions, which never joins the group.

        Parameters
        ----------
        allow_gaps
            Whether an out-of-range offset resets to the earliest one, instead of causing an error.
        wait_ms
            The default of `fetch.wait.max.ms`.
        """
        # By default, a full queue suspends fetching for one second, during which the tasks would be idle.
        defaults = {"fetch.queue.backoff.ms": 10, "fetch.wait.max.ms": wait_ms}
        offset_reset = "earliest" if allow_gaps else "error"
        return self._create_consumer(
            defaults, {"auto.offset.reset": offset_reset, "enable.partition.eof": True}
        )

    def create_producer(self, on_failure: Callable[[Any, Any], object]) -> Any:
        """Create an idempotent producer that reports each failed delivery to `on_failure`."""
        # No delivery timeout, so that replies survive an outage.
        return self._create_reporting_producer(
            on_failure, {"enable.idempotence": True, "message.timeout.ms": 0}, {}
        )

    def create_transactional_producer(self, on_failure: Callable[[Any, Any], object]) -> Any:
        """Create a transactional producer that reports each failed delivery to `on_failure`."""
        # A fatal error ends only this producer, which is then replaced.
        fixed_settings: dict[str, Any] = {
            "error_cb": lambda error: None if error.fatal() else self.on_error(error),
            "transactional.id": self._transactional_id,
            "transaction.timeout.ms": self.transaction_timeout_ms,
        }
        return self._create_reporting_producer(on_failure, {"retry.backoff.ms": 10}, fixed_settings)

    def create_admin_client(self) -> Any:
        """Create an admin client."""
        return self._create_client(kafka_admin.AdminClient, {}, {})

    def _create_reporting_producer(
        self, on_failure: Any, defaults: Mapping[str, Any], fixed_settings: Mapping[str, Any]
    ) -> Any:
        """Create a producer whose delivery reports cover only failures."""
        report_settings = {"delivery.report.only.error": True, "on_delivery": on_failure}
        return self._create_client(kafka.Producer, defaults, {**fixed_settings, **report_settings})

    def fetch_metadata(self, client: Any, topic: str | None, timeout: float) -> Any:
        """Fetch the metadata of `topic`, or of all topics if it is None. Raise OSError if that fails."""
        try:
            metadata = client.list_topics(topic, timeout=timeout)
        except kafka.KafkaException as error:
            client.poll(0)  # Runs the error callback, which sets `last_error`.
            cause = self.last_error or self.format_error(error.args[0])
            raise OSError(f"cannot reach Kafka at {self.brokers}: {cause}") from None
        self.has_connected = True
        return metadata

    def _create_consumer(self, defaults: Mapping[str, Any], fixed_settings: Mapping[str, Any]) -> Any:
        """Create a consumer that neither stores nor commits offsets automatically."""
        manual_offset_settings = {
            "group.id": self.group,
            "enable.auto.commit": False,
            "enable.auto.offset.store": False,
        }
        return self._create_client(
            kafka.Consumer,
            {**self._choose_group_timeouts(), **defaults},
            {**fixed_settings, **manual_offset_settings},
        )

    def _choose_group_timeouts(self) -> dict[str, int]:
        """Return defaults that are consistent with the user's timeouts.

        librdkafka requires `session.timeout.ms <= max.poll.interval.ms` even of a consumer that never joins.
        """
        defaults = {"max.poll.interval.ms": _MAX_POLL_INTERVAL_MS}
        # Under the "consumer" group protocol, the broker sets the other timeouts.
        if self._settings.get("group.protocol", "classic") == "classic":
            with suppress(ValueError):  # librdkafka reports a value that is not an integer.
                max_poll_ms = int(self._settings.get("max.poll.interval.ms", _MAX_POLL_INTERVAL_MS))
                session_ms = int(
                    self._settings.get("session.timeout.ms", min(_SESSION_TIMEOUT_MS, max_poll_ms))
                )
                defaults["session.timeout.ms"] = session_ms
                defaults["heartbeat.interval.ms"] = min(_HEARTBEAT_INTERVAL_MS, math.ceil(session_ms / 3))
        return defaults

    def _create_client(
        self, client_class: Any, defaults: Mapping[str, Any], fixed_settings: Mapping[str, Any]
    ) -> Any:
        """Create a client. The user's settings override `defaults`, and `fixed_settings` override both."""
        base_settings = {"bootstrap.servers": self.brokers, "error_cb": self.on_error, "logger": self}
        try:
            return client_class(
                {**_COMMON_SETTINGS, **defaults, **self._settings, **base_settings, **fixed_settings}
            )
        except kafka.KafkaException as error:
            raise ValueError(f"the Kafka settings are invalid: {self.format_error(error.args[0])}") from None

    def format_error(self, error: Any) -> str:
        """Return the text of a `KafkaError`, with secrets redacted."""
        return self.redact_secrets(error.str())

    def redact_secrets(self, text: str) -> str:
        """Replace each known secret in `text` with "[hidden]"."""
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "[hidden]")
        return text

    def register_url_passwords(self, urls: str) -> None:
        """Add the passwords in `urls` to the secrets that are redacted."""
        for password in _URL_PASSWORD_PATTERN.findall(urls):
            self._secrets |= {password, unquote(password)}

    def raise_if_denied(self, error: Any, topic: str | None = None) -> None:
        """Raise OSError if `error` is an authorisation failure. `topic` is the request's topic, if known."""
        if error.code() not in AUTHORIZATION_ERRORS:
            return
        resource = {
            _KafkaError.TOPIC_AUTHORIZATION_FAILED: f"the topic {topic}" if topic else "a topic",
            _KafkaError.GROUP_AUTHORIZATION_FAILED: f"the group {self.group}",
            _KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED: (
                f"the transactional ids with the prefix {self.group}-"
            ),
        }.get(error.code(), "the cluster")
        raise OSError(f"Kafka denies access to {resource}: {self.format_error(error)}")

    def on_error(self, error: Any) -> None:
        """Record a client's `error`, and log it unless it is fatal or its code was logged recently."""
        self.error_listener()
        text = self.format_error(error)
        is_handshake_error = (
            error.code() == _KafkaError._AUTHENTICATION or "certificate verify failed" in text
        )
        if (
            error.fatal()
            or error.code() in PERMANENT_ERRORS
            or (is_handshake_error and self._handshake_errors.record_error(error.code()))
        ):
            self._fatal_error = text
        elif error.code() != _KafkaError._ALL_BROKERS_DOWN:
            self.last_error = text
            # Rate-limit the log, because every client reports every connection attempt.
            suppressed_until = self._log_suppression_deadlines.get(error.code(), 0.0)
            if self.has_connected and time.monotonic() >= suppressed_until:
                self._log_suppression_deadlines[error.code()] = time.monotonic() + _LOG_SUPPRESSION_SECONDS
                logger.warning("Kafka: %s", text)

    def raise_if_fatal(self) -> None:
        """Raise OSError if any client has reported a fatal error."""
        if self._fatal_error:
            raise OSError(f"the Kafka client reported a fatal error: {self._fatal_error}")

    def log(self, level: int, template: str, facility: str, *details: Any) -> None:
        """Forward a record of librdkafka's log. The clients call this as they would `Logger.log`.

        Failures that `on_error` also receives, and warnings about settings for another client type, are
        demoted to the debug level.
        """
        level = min(level, logging.WARNING)  # The consumer reports fatal errors itself.
        if "debug" in self._settings:
            level = max(level, logging.INFO)
        elif facility in ("FAIL", "CONFWARN") or not self.has_connected:
            level = logging.DEBUG
        logger.log(level, "Kafka: %s", self.redact_secrets(template % (facility, *details)))


class BrokerTimeoutError(OSError):
    """A broker request failed in a way that may be transient, so a running consumer retries it."""


def call_with_retries[Result](request: Callable[[], Result], timeout: float) -> Result:
    """Return the result of `request`. Retry it after a `BrokerTimeoutError`, for up to `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(BrokerTimeoutError):
            return request()
        time.sleep(_RETRY_INTERVAL_SECONDS)
    return request()


class TopicPartition(NamedTuple):
    """One partition of one topic."""

    topic: str
    partition: int

    def __str__(self) -> str:
        return f"{self.topic}-{self.partition}"

    def to_client_partition(self, offset: int = kafka.OFFSET_INVALID) -> Any:
        """Convert to a `confluent_kafka.TopicPartition` with the given `offset`."""
        return kafka.TopicPartition(self.topic, self.partition, offset)


class TopicMetadata(NamedTuple):
    """A topic's id and partition count. A topic that is deleted and recreated has a new `id`."""

    id: str
    n_partitions: int


def list_topic_partitions(topic_metadata: Mapping[str, TopicMetadata]) -> list[TopicPartition]:
    """List every partition of the topics in `topic_metadata`, which is keyed by topic name."""
    return [
        TopicPartition(topic, partition)
        for topic, metadata in topic_metadata.items()
        for partition in range(metadata.n_partitions)
    ]


class ClusterAdmin:
    """Fetches topic metadata and offsets.

    A failed request raises `BrokerTimeoutError` if a retry may succeed, and a plain OSError otherwise.

    Parameters
    ----------
    clients
        Creates the admin client, and a replacement after a failure.
    """

    def __init__(self, clients: ClientFactory) -> None:
        self._clients = clients
        self.admin_client = clients.create_admin_client()
        self._has_controller = False
        self._missing_topics = ErrorTimer(_MISSING_TOPIC_TIMEOUT_SECONDS)

    def fetch_topic_metadata(
        self, topics: list[str], timeout: float = _REQUEST_TIMEOUT_SECONDS
    ) -> dict[str, TopicMetadata]:
        """Fetch the metadata of `topics` by name, with a `timeout` in seconds for each request."""
        self.admin_client.poll(0)
        if not self._has_controller:
            try:
                metadata = self.admin_client.list_topics(timeout=timeout)
            except kafka.KafkaException as error:
                raise BrokerTimeoutError(
                    f"cannot list the topics: {self._clients.format_error(error.args[0])}"
                ) from None
            self._has_controller = metadata.controller_id in metadata.brokers
            if not self._has_controller:  # Topic ids need a controller, and librdkafka's mock has none.
                for name in topics:
                    if name not in metadata.topics:
                        self._raise_missing_topic(name)
                return {name: TopicMetadata("", len(metadata.topics[name].partitions)) for name in topics}
        return {
            name: TopicMetadata(str(topic.topic_id), len(topic.partitions))
            for name, topic in self._describe_topics(topics, timeout).items()
        }

    def fetch_replica_count(self, topic: str) -> int:
        """Fetch the lowest replica count of the partitions of `topic`, including offline replicas."""
        try:
            metadata = self._clients.fetch_metadata(self.admin_client, None, _REQUEST_TIMEOUT_SECONDS)
        except OSError as error:
            raise BrokerTimeoutError(str(error)) from None
        if topic not in metadata.topics or not metadata.topics[topic].partitions:
            self._raise_missing_topic(topic)
        return min(len(partition.replicas) for partition in metadata.topics[topic].partitions.values())

    def find_unwritable_topics(self, topics: list[str]) -> list[str]:
        """Return those of `topics` on which the brokers report no Write permission."""
        descriptions = self._describe_topics(topics, include_authorized_operations=True)
        return [
            name
            for name, description in descriptions.items()
            if kafka_admin.AclOperation.WRITE not in (description.authorized_operations or ())
        ]

    def _describe_topics(
        self, topics: list[str], timeout: float = _REQUEST_TIMEOUT_SECONDS, **options: bool
    ) -> dict[str, Any]:
        """Fetch the `TopicDescription` of each of `topics`."""
        futures = self.admin_client.describe_topics(
            kafka.TopicCollection(topics), request_timeout=timeout, **options
        )
        for name, future in futures.items():
            if (error := future.exception()) is None:
                self._missing_topics.clear_error(name)
            elif error.args[0].code() == _KafkaError.UNKNOWN_TOPIC_OR_PART:
                self._raise_missing_topic(name)
        return self._collect_results(futures, "cannot read the topic")

    def _raise_missing_topic(self, topic: str) -> NoReturn:
        """Raise `BrokerTimeoutError`, or a plain OSError if `topic` has been missing for some time."""
        if self._missing_topics.record_error(topic):
            raise OSError(f"the topic {topic} has been deleted, or never existed")
        raise BrokerTimeoutError(f"the topic {topic} does not exist")

    def fetch_start_offsets(self, topic_partitions: Iterable[TopicPartition]) -> dict[TopicPartition, int]:
        """Fetch the log start offset of each partition."""
        return self._fetch_offsets(
            topic_partitions, kafka_admin.OffsetSpec.earliest(), kafka.IsolationLevel.READ_UNCOMMITTED
        )

    def fetch_last_stable_offsets(
        self, topic_partitions: Iterable[TopicPartition]
    ) -> dict[TopicPartition, int]:
        """Fetch the offset up to which each partition is readable. An open transaction limits it."""
        return self._fetch_offsets(
            topic_partitions, kafka_admin.OffsetSpec.latest(), kafka.IsolationLevel.READ_COMMITTED
        )

    def fetch_high_watermarks(self, topic_partitions: Iterable[TopicPartition]) -> dict[TopicPartition, int]:
        """Fetch the end offset of each partition, including the records of open transactions."""
        return self._fetch_offsets(
            topic_partitions, kafka_admin.OffsetSpec.latest(), kafka.IsolationLevel.READ_UNCOMMITTED
        )

    def _fetch_offsets(
        self, topic_partitions: Iterable[TopicPartition], offset_spec: Any, isolation_level: Any
    ) -> dict[TopicPartition, int]:
        """Fetch the offset that `offset_spec` selects in each partition."""
        if not (
            requests := {
                topic_partition.to_client_partition(): offset_spec for topic_partition in topic_partitions
            }
        ):
            return {}
        client_futures = self.admin_client.list_offsets(
            requests, isolation_level=isolation_level, request_timeout=_REQUEST_TIMEOUT_SECONDS
        )
        futures = {
            TopicPartition(client_partition.topic, client_partition.partition): future
            for client_partition, future in client_futures.items()
        }
        results = self._collect_results(futures, "cannot fetch the offsets of")
        return {topic_partition: result.offset for topic_partition, result in results.items()}

    def fetch_committed_offsets(
        self, topic_partitions: Iterable[TopicPartition]
    ) -> dict[TopicPartition, int]:
        """Fetch the group's committed offset in each partition, or 0 where it has none."""
        if not (
            client_partitions := [
                topic_partition.to_client_partition() for topic_partition in topic_partitions
            ]
        ):
            return {}
        request = kafka.ConsumerGroupTopicPartitions(self._clients.group, client_partitions)
        futures = self.admin_client.list_consumer_group_offsets(
            [request], request_timeout=_REQUEST_TIMEOUT_SECONDS
        )
        [group] = self._collect_results(futures, "cannot fetch the offsets of the group").values()
        return {
            TopicPartition(client_partition.topic, client_partition.partition): max(
                client_partition.offset, 0
            )
            for client_partition in group.topic_partitions
        }

    def _collect_results(self, futures: Mapping[Any, Future[Any]], error_prefix: str) -> dict[Any, Any]:
        """Wait for `futures`, and return their results under the same keys."""
        results = {}
        for name, future in futures.items():
            try:
                results[name] = future.result()
            except kafka.KafkaException as error:
                self._clients.raise_if_denied(
                    error.args[0], name.topic if isinstance(name, TopicPartition) else name
                )
                message = f"{error_prefix} {name}: {self._clients.format_error(error.args[0])}"
                if error.args[0].code() in PERMANENT_ERRORS:
                    raise OSError(message) from None
                self.admin_client.poll(0)  # Runs the error callback.
                self._clients.raise_if_fatal()
                # After a broker's restart, the old client never finds the group's coordinator again.
                self.admin_client = self._clients.create_admin_client()
                raise BrokerTimeoutError(message) from None
        return results
