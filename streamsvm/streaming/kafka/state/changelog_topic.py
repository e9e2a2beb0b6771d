"""Create the changelog topic, and maintain its partitions, replication and compaction settings."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from streamsvm.streaming.consumer.replies import logger
from streamsvm.streaming.kafka.broker_errors import TRANSIENT_ERRORS
from streamsvm.streaming.kafka.clients import (
    BrokerTimeoutError,
    ClientFactory,
    ClusterAdmin,
    kafka,
    kafka_admin,
)
from streamsvm.streaming.polling import wait_until

_CLEANUP_POLICY_KEY = "cleanup.policy"
_MAX_COMPACTION_LAG_KEY = "max.compaction.lag.ms"
_MIN_INSYNC_REPLICAS_KEY = "min.insync.replicas"
_SEGMENT_DURATION_KEY = "segment.ms"
_KafkaError = kafka.KafkaError
# These errors mean that another member of the group has already made the change.
_ALREADY_APPLIED_ERRORS = (_KafkaError.TOPIC_ALREADY_EXISTS, _KafkaError.INVALID_PARTITIONS)
# A broker may not know a new topic yet. `ClusterAdmin` detects one that stays missing.
_RETRIABLE_ERRORS = TRANSIENT_ERRORS | {_KafkaError.UNKNOWN_TOPIC_OR_PART}

# The temporary `segment.ms`. It is an unusual value, so that a restart recognizes it after a crash.
_ROLL_SEGMENT_MS = "251"
_ROLL_DELAY_SECONDS = 0.5  # Longer than that, and enough for the setting to reach the brokers.
_ROLL_REQUEST_TIMEOUT_SECONDS = 4.0
_MAX_ROLL_ATTEMPTS = 5


def _choose_min_insync_replicas(n_replicas: int) -> int:
    """Return half of `n_replicas`, rounded up. With two or more, writes then survive a broker's loss."""
    return (n_replicas + 1) // 2


class ChangelogTopicAdmin:
    """Creates the changelog topic, and maintains its settings and its partition count.

    Parameters
    ----------
    clients, cluster
        Provide the admin client.
    topic
        The topic's name.
    timeout
        The timeout of requests, in seconds.
    """

    def __init__(self, clients: ClientFactory, cluster: ClusterAdmin, topic: str, timeout: float) -> None:
        self._clients = clients
        self._cluster = cluster
        self._topic = topic
        self._timeout = timeout
        self._topic_id = ""
        self._segment_ms: str | None = None  # The topic's own setting, or None for the brokers' default.

    def exists(self) -> bool:
        """Return whether the topic exists."""
        # List all topics: a request by name could auto-create the topic with the wrong settings.
        return (
            self._topic
            in self._clients.fetch_metadata(self._cluster.admin_client, None, self._timeout).topics
        )

    def ensure_topic(self, n_partitions: int, n_replicas: int, compaction_lag: float) -> None:
        """Create the topic, or check and adjust an existing one.

        Parameters
        ----------
        n_partitions
            The minimum partition count.
        n_replicas
            The replication factor of a new topic.
        compaction_lag
            The maximum time, in seconds, for which a record may remain ineligible for compaction.

        Raises
        ------
        ValueError
            If an existing topic's cleanup policy is not "compact".
        """
        lag_ms = str(round(1000 * compaction_lag))
        if not self.exists():
            config = {
                _CLEANUP_POLICY_KEY: "compact",
                _MAX_COMPACTION_LAG_KEY: lag_ms,
                _MIN_INSYNC_REPLICAS_KEY: str(_choose_min_insync_replicas(n_replicas)),
            }
            new_topic = kafka_admin.NewTopic(self._topic, n_partitions, n_replicas, config=config)
            self._wait_for_result(
                self._cluster.admin_client.create_topics([new_topic], request_timeout=self._timeout), "create"
            )
            self._wait_for_partitions(1)
        settings = self._fetch_settings(self._timeout)
        if (policy := settings[_CLEANUP_POLICY_KEY].value) != "compact":
            raise ValueError(
                f"the state topic {self._topic} has {_CLEANUP_POLICY_KEY}={policy}, "
                "which would delete the models: it must be compact"
            )
        if int(settings[_MAX_COMPACTION_LAG_KEY].value) > int(lag_ms):
            self._alter_setting(_MAX_COMPACTION_LAG_KEY, lag_ms, self._timeout)
        segment_entry = settings[_SEGMENT_DURATION_KEY]
        if segment_entry.value == _ROLL_SEGMENT_MS:
            self._alter_setting(_SEGMENT_DURATION_KEY, None, self._timeout)
        elif kafka_admin.ConfigSource(segment_entry.source) == kafka_admin.ConfigSource.DYNAMIC_TOPIC_CONFIG:
            self._segment_ms = segment_entry.value
        self.ensure_partitions(n_partitions)

    def check_replication(self, n_replicas: int, is_required: bool) -> None:
        """Warn if the topic is less durable than a new one with `n_replicas` would be.

        Raises
        ------
        ValueError
            If `is_required`, and the topic has fewer replicas.
        """
        actual_n_replicas = self._cluster.fetch_replica_count(self._topic)
        if actual_n_replicas < n_replicas:
            message = (
                f"the state topic {self._topic} has replication factor {actual_n_replicas}, but "
                f"{'--state-replicas is' if is_required else 'the event topic has'} {n_replicas}: "
                "add replicas with kafka-reassign-partitions.sh, "
                f"or pass --state-replicas {actual_n_replicas}"
            )
            if is_required:
                raise ValueError(message)
            logger.warning("%s", message)
        actual_min_insync = int(self._fetch_settings(self._timeout)[_MIN_INSYNC_REPLICAS_KEY].value)
        expected_min_insync = _choose_min_insync_replicas(min(n_replicas, actual_n_replicas))
        if actual_min_insync < expected_min_insync:
            logger.warning(
                "the state topic %s has %s=%d, so a lost disk can lose committed state: set it to %d",
                self._topic,
                _MIN_INSYNC_REPLICAS_KEY,
                actual_min_insync,
                expected_min_insync,
            )

    def roll_segments(self, write_records: Callable[[int], None]) -> None:
        """Make the brokers close each partition's active segment, or raise OSError.

        Kafka has no request for that. It closes a segment when a record arrives `segment.ms` after the
        segment's first one, so this lowers that setting during one write.

        Parameters
        ----------
        write_records
            Writes a record to the partitions, given their count.
        """
        timeout = _ROLL_REQUEST_TIMEOUT_SECONDS
        n_partitions = self._fetch_partition_count()
        for _ in range(_MAX_ROLL_ATTEMPTS):
            self._alter_setting(_SEGMENT_DURATION_KEY, _ROLL_SEGMENT_MS, timeout)
            try:
                time.sleep(_ROLL_DELAY_SECONDS)
                write_records(n_partitions)
                # Another member that starts or stops may have restored the setting before the write.
                if self._fetch_settings(timeout)[_SEGMENT_DURATION_KEY].value == _ROLL_SEGMENT_MS:
                    return
            finally:
                self._alter_setting(_SEGMENT_DURATION_KEY, self._segment_ms, timeout)
        raise OSError(f"{_SEGMENT_DURATION_KEY}={_ROLL_SEGMENT_MS} did not take effect on {self._topic}")

    def _fetch_settings(self, timeout: float) -> Any:
        """Fetch the topic's `ConfigEntry` objects, by name."""
        futures = self._cluster.admin_client.describe_configs(
            [self._make_config_resource()], request_timeout=timeout
        )
        return self._wait_for_result(futures, "read the settings of")

    def _alter_setting(self, name: str, value: str | None, timeout: float) -> None:
        """Set the topic's setting `name` to `value`, or to the brokers' default if that is None."""
        operations = kafka_admin.AlterConfigOpType
        entry = kafka_admin.ConfigEntry(
            name, value, incremental_operation=operations.DELETE if value is None else operations.SET
        )
        futures = self._cluster.admin_client.incremental_alter_configs(
            [self._make_config_resource(incremental_configs=[entry])], request_timeout=timeout
        )
        self._wait_for_result(futures, f"reset {name} on" if value is None else f"set {name}={value} on")

    def ensure_partitions(self, n_partitions: int) -> None:
        """Add partitions if the topic has fewer than `n_partitions`."""
        if self._fetch_partition_count() < n_partitions:
            new_partitions = kafka_admin.NewPartitions(self._topic, n_partitions)
            futures = self._cluster.admin_client.create_partitions(
                [new_partitions], request_timeout=self._timeout
            )
            self._wait_for_result(futures, f"create {n_partitions} partitions in")
            self._wait_for_partitions(n_partitions)

    def _make_config_resource(self, **changes: Any) -> Any:
        return kafka_admin.ConfigResource(kafka_admin.ResourceType.TOPIC, self._topic, **changes)

    def _fetch_partition_count(self) -> int:
        """Fetch the topic's partition count. Raise OSError if its id has changed since the first call."""
        metadata = self._cluster.fetch_topic_metadata([self._topic])[self._topic]
        self._topic_id = self._topic_id or metadata.id
        # A broker that auto-creates topics would recreate a deleted one with the wrong settings.
        if metadata.id != self._topic_id:
            raise OSError(f"the state topic {self._topic} has been deleted and recreated while in use")
        return metadata.n_partitions

    def _wait_for_partitions(self, count: int) -> None:
        """Wait until the brokers' metadata, which lags behind the controller's, shows `count` partitions."""
        if not wait_until(
            lambda: self.exists() and self._fetch_partition_count() >= count, self._timeout, interval=0.05
        ):
            raise BrokerTimeoutError(f"the state topic {self._topic} does not have {count} partitions yet")

    def _wait_for_result(self, futures: dict[Any, Future[Any]], action: str) -> Any:
        """Return the result of the single future in `futures`. `action` describes it in an error message."""
        [future] = futures.values()
        try:
            return future.result()
        except kafka.KafkaException as error:
            if error.args[0].code() in _ALREADY_APPLIED_ERRORS:
                return None
            cause = self._clients.format_error(error.args[0])
            error_class = BrokerTimeoutError if error.args[0].code() in _RETRIABLE_ERRORS else OSError
            raise error_class(f"cannot {action} the state topic {self._topic}: {cause}") from None
