"""Producers of replies and changelog records, with and without transactions."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from streamsvm.streaming.consumer.fencing import FencedError
from streamsvm.streaming.consumer.payloads import encode_reply
from streamsvm.streaming.consumer.replies import Reply, ReplyCallback, logger
from streamsvm.streaming.kafka.broker_errors import (
    PERMANENT_ERRORS,
    PURGE_ERRORS,
    REBALANCE_ERRORS,
    TRANSIENT_ERRORS,
)
from streamsvm.streaming.kafka.clients import (
    BrokerTimeoutError,
    ClientFactory,
    ClusterAdmin,
    ShutdownDeadline,
    kafka,
)

ProducerRecord = tuple[str, bytes | None, bytes | str, int]  # A topic, a value, a key and a partition.
ANY_PARTITION = -1

_FLUSH_INTERVAL_SECONDS = 0.1

_KafkaError = kafka.KafkaError
_MAX_FAILED_ATTEMPTS = 10  # Consecutive ones, not counting those that fail with a transient error.
_REQUEST_TIMEOUT_SECONDS = 4.0
_MAX_TRANSACTION_TIMEOUT_MS = 900_000  # The brokers' default transaction.max.timeout.ms.


class DeliveryFailure(NamedTuple):
    """The topic of a record that could not be written, and the `KafkaError`."""

    topic: str
    error: Any


class TrackedProducer:
    """A Kafka producer that keeps its first delivery failure, preferring one that is not a purge.

    Parameters
    ----------
    create_client
        Creates the `confluent_kafka.Producer`, given the callback for its delivery reports.

    Attributes
    ----------
    client
        The `confluent_kafka.Producer`.
    """

    def __init__(self, create_client: Callable[[Callable[[Any, Any], None]], Any]) -> None:
        failures: list[DeliveryFailure] = []

        # It must not refer to `self`: a reference cycle would keep a replaced client and its threads alive.
        def on_delivery(error: Any, message: Any) -> None:
            if error is not None and all(failure.error.code() in PURGE_ERRORS for failure in failures):
                failures[:] = [DeliveryFailure(message.topic(), error)]

        self._failures = failures
        self.client = create_client(on_delivery)

    @property
    def failure(self) -> DeliveryFailure | None:
        """The first failure that `produce_all` or a delivery report has shown, if any."""
        return self._failures[0] if self._failures else None

    def produce_all(self, records: Iterable[ProducerRecord], on_queue_full: Callable[[], object]) -> None:
        """Enqueue `records` in order.

        Parameters
        ----------
        records
            The arguments of `Producer.produce`, for each record.
        on_queue_full
            Called before a record is tried again. It waits for deliveries, or raises to give up.

        Raises
        ------
        KafkaException
            If the client rejects a record. That also counts as a `failure`.
        """
        produce = self.client.produce
        for record in records:
            while True:
                try:
                    produce(*record)
                    break
                except BufferError:
                    on_queue_full()
                except kafka.KafkaException as error:
                    self._failures.append(DeliveryFailure(record[0], error.args[0]))
                    raise

    def discard_pending(self) -> None:
        """Drop the records that are not yet delivered, without waiting for the broker."""
        with suppress(kafka.KafkaException):  # The client raises an earlier fatal error again.
            self.client.purge(blocking=False)
            self.client.poll(0)


class ReplyProducer:
    """Sends replies without transactions, and tracks their delivery.

    Parameters
    ----------
    clients
        Creates the producer.
    is_stopping
        Returns whether a shutdown has been requested, which limits the wait for deliveries.
    """

    def __init__(self, clients: ClientFactory, is_stopping: Callable[[], bool]) -> None:
        self._clients = clients
        self._shutdown_deadline = ShutdownDeadline(is_stopping)
        self._topics: list[str] = []

    @cached_property
    def _producer(self) -> TrackedProducer:
        """Created on first use, because an idempotent producer fails without any Write permission."""
        return TrackedProducer(self._clients.create_producer)

    def make_sender(self, topic: str | None) -> ReplyCallback | None:
        """Return a callback that sends a reply to `topic`, or None if `topic` is None."""
        if topic is None:
            return None
        self._topics.append(topic)
        produce = self._producer.client.produce

        def send_reply(reply: Reply) -> None:
            value = encode_reply(reply)
            try:
                produce(topic, value, reply["key"])  # Called directly, since this runs for every message.
            except BufferError, kafka.KafkaException:
                self._retry_record((topic, value, reply["key"], ANY_PARTITION))

        return send_reply

    def _retry_record(self, record: ProducerRecord) -> None:
        """Wait for space in the producer's queue, and raise OSError if the client rejects `record`."""
        try:
            self._producer.produce_all([record], self._wait_for_deliveries)
        except kafka.KafkaException as error:
            raise OSError(self._format_write_error(record[0], error.args[0])) from None

    def _format_write_error(self, topic: str, error: Any) -> str:
        return f"cannot write to the topic {topic}: {self._clients.format_error(error)}"

    def raise_if_failed(self) -> None:
        """Raise OSError if a delivery has failed. A restart then sends the reply again."""
        if self._topics:
            self._call_client(self._producer.client.poll, 0)
            if (failure := self._producer.failure) is not None:
                raise OSError(self._format_write_error(*failure))
        self._clients.raise_if_fatal()

    def _call_client(self, method: Callable[[float], object], timeout: float) -> None:
        """Call the client's `method`, and convert a fatal error of the client to OSError."""
        try:
            method(timeout)
        except kafka.KafkaException as error:
            raise OSError(self._format_write_error(" or ".join(self._topics), error.args[0])) from None

    def flush(self) -> None:
        """Block until every reply is delivered, and raise OSError if one fails."""
        while self._topics and len(self._producer.client):
            self._wait_for_deliveries()
        self.raise_if_failed()

    def _wait_for_deliveries(self) -> None:
        """Wait up to `_FLUSH_INTERVAL_SECONDS`. Raise OSError on a failure or at the shutdown deadline."""
        self._call_client(self._producer.client.flush, _FLUSH_INTERVAL_SECONDS)
        self.raise_if_failed()
        if len(self._producer.client):
            self._shutdown_deadline.raise_if_expired(
                "the broker did not acknowledge the last replies; a restart will send them again"
            )

    def close(self) -> None:
        """Discard the undelivered replies."""
        if self._topics:
            self._producer.discard_pending()


class TransactionalProducer:
    """Commits records and offsets on a background thread, one transaction at a time.

    Processing continues meanwhile. All records of a transaction are sent together, so a killed process rarely
    leaves an open transaction that blocks readers.

    Parameters
    ----------
    clients
        Creates the producer, and a replacement after a failure.
    topics
        The topics that it writes to.

    Attributes
    ----------
    last_start_time
        The monotonic time at which the last background operation started.
    """

    def __init__(self, clients: ClientFactory, topics: list[str]) -> None:
        self._clients = clients
        self._topics = topics
        self._is_closed = False
        self._producer = TrackedProducer(clients.create_transactional_producer)
        self._pending_future: Future[None] | None = None
        self._n_failed_attempts = 0
        # The time from the latest transaction's start to its last delivery. It is 0 in a total outage.
        self._progress_seconds = 0.0
        # The longest timeout that the brokers accept, as far as is known, and the last one that they did.
        self._max_timeout_ms = _MAX_TRANSACTION_TIMEOUT_MS
        self._accepted_timeout_ms = clients.transaction_timeout_ms
        self.last_start_time = 0.0

    @cached_property
    def _cluster(self) -> ClusterAdmin:
        """Diagnoses failures. The background thread cannot share the main thread's admin client."""
        return ClusterAdmin(self._clients)

    def start(self) -> None:
        """Initialize transactions in the background. `wait_until_idle` reports the result."""
        self._run_in_background(self._init_transactions)

    def commit_async(self, records: list[ProducerRecord], offsets: list[Any], group_metadata: Any) -> None:
        """Start a transaction in the background. The producer must be idle.

        Parameters
        ----------
        records
            The records to write.
        offsets
            The input offsets to commit, as `confluent_kafka.TopicPartition` objects. Without any, the
            transaction is not fenced.
        group_metadata
            The member's group metadata. The broker rejects the transaction if its generation is stale.
        """
        self._run_in_background(lambda: self._run_transaction(records, offsets, group_metadata))

    def wait_until_idle(self, timeout: float = 0.0) -> bool:
        """Wait up to `timeout` seconds for the background operation, and return whether none is running.

        Raises
        ------
        FencedError
            If the last transaction failed with a retriable error.
        OSError
            If the operation failed permanently.
        """
        if self._pending_future is not None and wait([self._pending_future], timeout).done:
            finished, self._pending_future = self._pending_future, None
            finished.result()
        return self._pending_future is None

    def _run_in_background(self, operation: Callable[[], None]) -> None:
        """Call `operation` on a new thread, and store its future."""
        future: Future[None] = Future()

        def run_operation() -> None:
            try:
                operation()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(None)

        self._pending_future = future
        self.last_start_time = time.monotonic()
        # A daemon, so that an unresponsive broker cannot block the exit.
        threading.Thread(target=run_operation, daemon=True).start()

    def _init_transactions(self) -> None:
        """Initialize transactions, with retries. This ends any open transaction of a replaced producer."""
        while not self._is_closed:
            try:
                self._producer.client.init_transactions(_REQUEST_TIMEOUT_SECONDS)
                # Prefetch the metadata, or the first record would wait a second for it.
                for topic in self._topics:
                    self._producer.client.list_topics(topic, timeout=_REQUEST_TIMEOUT_SECONDS)
                return
            except kafka.KafkaException as error:
                self._clients.raise_if_denied(error.args[0])
                is_extended = self._clients.transaction_timeout_ms > self._accepted_timeout_ms
                if is_extended and error.args[0].code() == _KafkaError.INVALID_TRANSACTION_TIMEOUT:
                    self._clients.transaction_timeout_ms = self._max_timeout_ms = self._accepted_timeout_ms
                elif error.args[0].fatal() or self._record_failure(error.args[0]):
                    cause = self._clients.format_error(error.args[0])
                    raise OSError(f"Kafka rejects transactions: {cause}") from None
            self._replace_producer()
            self._clients.raise_if_fatal()

    def _record_failure(self, error: Any) -> bool:
        """Count an attempt that has failed with `error`, and return whether to stop retrying."""
        self._n_failed_attempts += not (error.retriable() or error.code() in TRANSIENT_ERRORS)
        return error.code() in PERMANENT_ERRORS or self._n_failed_attempts >= _MAX_FAILED_ATTEMPTS

    def _run_transaction(
        self, records: list[ProducerRecord], offsets: list[Any], group_metadata: Any
    ) -> None:
        """Write `records` and `offsets` in one transaction."""
        self._progress_seconds = 0.0
        try:
            self._producer.client.begin_transaction()
            # Send the records first, so that a successor sees the open transaction and waits for its end.
            self._send_records(records)
            if offsets:
                self._send_offsets(offsets, group_metadata)
            self._commit_transaction()
        except kafka.KafkaException as error:
            self._recover_from_error(error.args[0], sorted({offset.topic for offset in offsets}))
        self._n_failed_attempts = 0

    def _send_records(self, records: list[ProducerRecord]) -> None:
        self._producer.produce_all(records, self._flush_records)
        self._flush_records()

    def _flush_records(self) -> None:
        """Flush while deliveries make progress. A disconnected producer may never time a record out."""
        n_pending = self._producer.client.flush(0)
        deadline = time.monotonic() + _REQUEST_TIMEOUT_SECONDS
        while n_pending and self._producer.failure is None:
            n_before, n_pending = n_pending, self._producer.client.flush(_FLUSH_INTERVAL_SECONDS)
            now = time.monotonic()
            if n_pending < n_before and self._producer.failure is None:
                deadline, self._progress_seconds = now + _REQUEST_TIMEOUT_SECONDS, now - self.last_start_time
            elif now > deadline:
                raise kafka.KafkaException(_KafkaError(_KafkaError._TIMED_OUT))
        if self._producer.failure is not None:
            raise kafka.KafkaException(self._producer.failure.error)

    def _send_offsets(self, offsets: list[Any], group_metadata: Any) -> None:
        self._producer.client.send_offsets_to_transaction(offsets, group_metadata, _REQUEST_TIMEOUT_SECONDS)

    def _commit_transaction(self) -> None:
        self._producer.client.commit_transaction(_REQUEST_TIMEOUT_SECONDS)

    def _extend_timeout(self) -> None:
        """Double the transaction timeout, without which a large checkpoint would fail on every attempt."""
        timeout_ms = self._accepted_timeout_ms = self._clients.transaction_timeout_ms
        if timeout_ms >= self._max_timeout_ms:
            raise OSError(f"a transaction cannot be sent within transaction.timeout.ms={timeout_ms}")
        self._clients.transaction_timeout_ms = min(2 * timeout_ms, self._max_timeout_ms)
        logger.warning(
            "a transaction is too slow to send within transaction.timeout.ms=%d; using %d from now on",
            timeout_ms,
            self._clients.transaction_timeout_ms,
        )

    def _recover_from_error(self, error: Any, input_topics: list[str]) -> None:
        """Replace the producer and raise FencedError, or raise OSError if a retry cannot succeed.

        After a broker restart, the old producer may never find its coordinators again.
        """
        topic, error = self._find_cause(error)
        cause = self._clients.format_error(error)
        if error.code() == _KafkaError.TOPIC_AUTHORIZATION_FAILED:
            # The error does not name the topic, and it can fail the records of the other topics too.
            with suppress(BrokerTimeoutError):
                if unwritable_topics := self._cluster.find_unwritable_topics(self._topics):
                    raise OSError(f"Kafka denies Write on the topic {unwritable_topics[0]}: {cause}")
        self._clients.raise_if_denied(error, topic or " or ".join([*input_topics, *self._topics]))
        is_slow = 1000 * self._progress_seconds > self._clients.transaction_timeout_ms / 2
        if is_slow and error.code() not in REBALANCE_ERRORS:
            self._extend_timeout()
        if self._record_failure(error):
            raise OSError(
                f"cannot write to the topic {topic}: {cause}" if topic else f"cannot commit: {cause}"
            )
        self._replace_producer()
        self._init_transactions()
        # Records for a deleted topic only time out, as they do in an outage.
        with suppress(BrokerTimeoutError):
            self._cluster.fetch_topic_metadata(self._topics)
        raise FencedError(f"a transaction has failed: {cause}")

    def _find_cause(self, error: Any) -> tuple[str | None, Any]:
        """Return the topic, if it is known, and the original error of a transaction that raised `error`."""
        failure = self._producer.failure
        if failure is not None and failure.error.code() not in PURGE_ERRORS:
            return failure
        if error.code() in PURGE_ERRORS:
            try:
                self._producer.client.begin_transaction()
            except kafka.KafkaException as state_error:  # It has the error that caused the purge.
                return None, state_error.args[0]
        return None, error

    def _replace_producer(self) -> None:
        self._producer.discard_pending()
        self._producer = TrackedProducer(self._clients.create_transactional_producer)

    def close(self) -> None:
        """Stop the retries, and discard the producer unless a background operation is using it."""
        self._is_closed = True
        if self._pending_future is None:
            self._producer.discard_pending()
