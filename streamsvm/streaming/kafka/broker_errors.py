"""Classify Kafka's errors by whether a retry can succeed."""

import math
import time
from collections.abc import Hashable

from streamsvm.extras import import_optional

_KafkaError = import_optional("confluent_kafka", "kafka").KafkaError

AUTHORIZATION_ERRORS = frozenset(
    {
        _KafkaError.TOPIC_AUTHORIZATION_FAILED,
        _KafkaError.GROUP_AUTHORIZATION_FAILED,
        _KafkaError.CLUSTER_AUTHORIZATION_FAILED,
        _KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
    }
)
# The request or the client's settings are invalid for this cluster.
PERMANENT_ERRORS = frozenset(
    {
        _KafkaError.MSG_SIZE_TOO_LARGE,
        _KafkaError.RECORD_LIST_TOO_LARGE,
        _KafkaError.INVALID_RECORD,
        _KafkaError.INVALID_TIMESTAMP,
        _KafkaError.TOPIC_EXCEPTION,
        _KafkaError.POLICY_VIOLATION,
        _KafkaError.INVALID_GROUP_ID,
        _KafkaError.INVALID_SESSION_TIMEOUT,
        _KafkaError.INVALID_TRANSACTION_TIMEOUT,
        _KafkaError.INCONSISTENT_GROUP_PROTOCOL,
        _KafkaError.UNSUPPORTED_COMPRESSION_TYPE,
        _KafkaError.UNSUPPORTED_FOR_MESSAGE_FORMAT,
        _KafkaError.UNSUPPORTED_VERSION,
        _KafkaError._UNSUPPORTED_FEATURE,
    }
)
REBALANCE_ERRORS = frozenset(
    {
        _KafkaError.REBALANCE_IN_PROGRESS,
        _KafkaError.ILLEGAL_GENERATION,
        _KafkaError.UNKNOWN_MEMBER_ID,
        _KafkaError.STALE_MEMBER_EPOCH,
    }
)
# These last as long as an outage or a rebalance, so their retries have no limit.
TRANSIENT_ERRORS = frozenset(
    {
        _KafkaError._TIMED_OUT,
        _KafkaError._TIMED_OUT_QUEUE,
        _KafkaError._MSG_TIMED_OUT,
        _KafkaError._TRANSPORT,
        _KafkaError._ALL_BROKERS_DOWN,
        _KafkaError._WAIT_COORD,
        _KafkaError.REQUEST_TIMED_OUT,
        _KafkaError.NETWORK_EXCEPTION,
        _KafkaError.KAFKA_STORAGE_ERROR,
        _KafkaError.LEADER_NOT_AVAILABLE,
        _KafkaError.NOT_LEADER_FOR_PARTITION,
        _KafkaError.NOT_ENOUGH_REPLICAS,
        _KafkaError.NOT_ENOUGH_REPLICAS_AFTER_APPEND,
        _KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
        _KafkaError.COORDINATOR_NOT_AVAILABLE,
        _KafkaError.NOT_COORDINATOR,
        _KafkaError.CONCURRENT_TRANSACTIONS,
        *REBALANCE_ERRORS,
    }
)
# The client fails its queued records with these after another error, which is the cause.
PURGE_ERRORS = frozenset({_KafkaError._PURGE_QUEUE, _KafkaError._PURGE_INFLIGHT})


class ErrorTimer:
    """Detects errors that persist, which one occurrence cannot distinguish from transient ones.

    Parameters
    ----------
    timeout
        The seconds after its first occurrence from which an error counts as persistent.
    max_interval
        The seconds without an occurrence after which the next one counts as the first.
    """

    def __init__(self, timeout: float, max_interval: float = math.inf) -> None:
        self._timeout = timeout
        self._max_interval = max_interval
        self._first_and_last_times: dict[Hashable, tuple[float, float]] = {}

    def record_error(self, key: Hashable) -> bool:
        """Record an occurrence of the error `key`, and return whether that error is persistent."""
        now = time.monotonic()
        first_time, last_time = self._first_and_last_times.get(key, (now, now))
        if now - last_time > self._max_interval:
            first_time = now
        self._first_and_last_times[key] = first_time, now
        return now - first_time >= self._timeout

    def clear_error(self, key: Hashable) -> None:
        """Record that the error `key` has ended."""
        self._first_and_last_times.pop(key, None)
