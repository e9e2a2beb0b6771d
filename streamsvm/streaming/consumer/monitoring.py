"""Prometheus metrics. The main loop periodically publishes plain values, so a scrape never reads a model."""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from streamsvm.extras import import_optional
from streamsvm.streaming.consumer.checkpointing import CheckpointedProcessor
from streamsvm.streaming.consumer.replies import logger

_COUNTERS = {
    "messages": "Messages read.",
    "rows": "Events predicted.",
    "labels": "Delayed labels that matched a pending sample.",
    "unmatched_labels": "Delayed labels that matched no pending sample, after an erasure.",
    "corrections": "Corrections applied.",
    "unmatched_corrections": "Corrections whose sample was not held.",
    "erasures": "Erasures applied.",
    "dead_letters": "Invalid messages.",
    "timed_out": "Pending samples whose label timed out.",
    "overflowed": "Pending samples dropped because the buffer was full.",
    "alerts": "Events that alerted.",
    "incidents": "Runs of a detector's alerts.",
}
_GAUGES = {
    "lag": "Messages in the partition that are not yet handled.",
    "waiting": "Samples waiting for their label, or for the labels of earlier samples.",
    "unacknowledged_erasures": "Erasures that wait for other partitions.",
    "rolling_accuracy": "Accuracy on recent rows.",
    "rolling_mae": "Mean absolute error on recent rows.",
    "rolling_alert_rate": "Fraction of recent rows that alerted.",
    "roc_auc": "Area under the ROC curve, since the last erasure.",
    "pr_auc": "Average precision for the positive class, since the last erasure.",
    "log_loss": "Mean log loss, since the last erasure.",
    "precision": "Fraction of the positive predictions that were correct, since the last erasure.",
    "f1": "F1 for the positive class, since the last erasure.",
    "interval_coverage": "Fraction of the targets inside their 90% intervals, since the last erasure.",
    "threshold": "The score above which an event alerts.",
    "drifted_features": "Features whose recent values differ from those of the held samples.",
    "samples": "Samples held.",
    "support_vectors": "Support vectors.",
    "kkt_violation": "The certificate's KKT violation.",
    "checkpoint_timestamp_seconds": "When the checkpoint was last known to be current.",
}
_SCORE_NAME_BY_TASK = {"classification": "accuracy", "regression": "mae", "detection": "alert_rate"}
_LATENCY_BUCKETS = (0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10, 60, 600, 3600)
_ROLLING_WINDOW_ROWS = 1000
_REFRESH_SECONDS = 1.0
_CERTIFICATE_TIME_FRACTION = 0.01
_MAX_LABEL_CHARACTERS = 200


def _format_feature_label(name: str) -> str:
    """Truncate a feature's `name`, and escape lone surrogates, which would make a whole scrape fail."""
    return name[:_MAX_LABEL_CHARACTERS].encode(errors="backslashreplace").decode()


class _PartitionMetrics:
    """Computes the metric values of one partition."""

    def __init__(self, task: CheckpointedProcessor) -> None:
        self.task = task
        # The rows scored and the sum of their scores, at each refresh.
        self._cumulative_scores: deque[tuple[int, float]] = deque()
        self._erasure_count = task.processor.counts.erasures
        self._task_type = task.processor.evaluator.task
        self._kkt_violation = 0.0
        self._certified_message_count = -1
        self._next_certificate_time = 0.0

    def compute_values(self) -> dict[str, Any]:
        """Return the current values by metric name."""
        processor = self.task.processor
        summary, score_name = processor.summary(), _SCORE_NAME_BY_TASK[processor.evaluator.task]
        if processor.evaluator.task == "regression" and (
            processor.counts.erasures != self._erasure_count or self._task_type != "regression"
        ):
            self._erasure_count, self._task_type = processor.counts.erasures, "regression"
            self._cumulative_scores = deque([(0, 0.0)])  # An erasure restarts the sum of the errors.
        return summary | {
            f"rolling_{score_name}": self._update_rolling_mean(summary[score_name]),
            "unacknowledged_erasures": processor.acknowledger.n_unacknowledged,
            "drifted_features": len(summary["drifted_features"]),
            "drifted_feature_labels": set(map(_format_feature_label, summary["drifted_features"])),
            "samples": processor.model.n_samples,
            "support_vectors": processor.model.n_support,
            "kkt_violation": self._refresh_kkt_violation(),
            "checkpoint_timestamp_seconds": self.task.last_save_time,
        }

    def _update_rolling_mean(self, mean: float | None) -> float | None:
        """Record the cumulative `mean`, and return the mean of about `_ROLLING_WINDOW_ROWS` recent rows."""
        count, totals = self.task.processor.n_scored, self._cumulative_scores
        if not totals or count > totals[-1][0]:
            totals.append((count, (mean or 0.0) * count))
        while len(totals) > 2 and count - totals[1][0] >= _ROLLING_WINDOW_ROWS:
            totals.popleft()
        return (totals[-1][1] - totals[0][1]) / (count - totals[0][0]) if len(totals) > 1 else None

    def _refresh_kkt_violation(self) -> float:
        """Return the KKT violation. Recomputing it takes at most `_CERTIFICATE_TIME_FRACTION` of the time."""
        processor, start_time = self.task.processor, time.monotonic()
        if (
            start_time >= self._next_certificate_time
            and processor.counts.messages != self._certified_message_count
        ):
            self._kkt_violation = float(processor.model.certificate().kkt_violation)
            self._certified_message_count = processor.counts.messages
            self._next_certificate_time = (
                start_time + (time.monotonic() - start_time) / _CERTIFICATE_TIME_FRACTION
            )
        return self._kkt_violation


class MetricsServer:
    """An HTTP server that serves /metrics until it is closed.

    Parameters
    ----------
    port
        The TCP port. 0 selects any free port.
    host
        The address to listen on.

    Attributes
    ----------
    latency
        The Prometheus histogram of batch latencies, in seconds.
    client_errors
        The Prometheus counter of the Kafka client's errors.
    """

    def __init__(self, port: int, host: str = "127.0.0.1") -> None:
        prometheus = import_optional("prometheus_client", "kafka")
        self._prometheus_core = import_optional("prometheus_client.core", "kafka")
        self._partition_metrics: dict[int, _PartitionMetrics] = {}
        self._published_values: dict[int, dict[str, Any]] = {}
        self._next_refresh_time = 0.0
        registry = prometheus.CollectorRegistry()
        registry.register(self)
        self.latency = prometheus.Histogram(
            "streamsvm_latency_seconds",
            "From the timestamp of a batch's first event to the batch's end.",
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self.client_errors = prometheus.Counter(
            "streamsvm_kafka_errors", "Errors that the Kafka client reported.", registry=registry
        )
        try:
            self._server, _ = prometheus.start_http_server(port, host, registry)
        except OSError as error:
            raise OSError(f"cannot serve metrics on {host}:{port}: {error.strerror}") from None
        logger.info("metrics are at http://%s:%d/metrics", host, self._server.server_port)

    def add_partition(self, partition: int, task: CheckpointedProcessor) -> None:
        """Start to report the metrics of `task` under the label `partition`."""
        self._partition_metrics[partition] = metrics = _PartitionMetrics(task)
        metrics.compute_values()

    def remove_partition(self, partition: int) -> None:
        """Stop reporting `partition`, from the next call of `publish`."""
        self._partition_metrics.pop(partition, None)

    def is_refresh_due(self) -> bool:
        """Return whether `_REFRESH_SECONDS` have elapsed since the last call of `publish`."""
        return time.monotonic() >= self._next_refresh_time

    def publish(self, lags: Mapping[int, int | None]) -> None:
        """Replace the values that scrapes read. `lags` is the consumer lag in messages, by partition."""
        self._published_values = {
            partition: metrics.compute_values() | {"lag": lags[partition]}
            for partition, metrics in self._partition_metrics.items()
        }
        self._next_refresh_time = time.monotonic() + _REFRESH_SECONDS

    def collect(self) -> Iterator[Any]:
        """Yield the published metric families. Prometheus calls this on the server's thread."""
        published = self._published_values
        families = [
            (self._prometheus_core.CounterMetricFamily, _COUNTERS),
            (self._prometheus_core.GaugeMetricFamily, _GAUGES),
        ]
        for family_class, descriptions in families:
            for name, description in descriptions.items():
                family = family_class(f"streamsvm_{name}", description, labels=["partition"])
                for partition, values in published.items():
                    if values.get(name) is not None:
                        family.add_metric([str(partition)], values[name])
                yield family
        family = self._prometheus_core.GaugeMetricFamily(
            "streamsvm_feature_drift", "1 for each drifted feature.", labels=["partition", "feature"]
        )
        for partition, values in published.items():
            for label in sorted(values["drifted_feature_labels"]):
                family.add_metric([str(partition), label], 1)
        yield family

    def close(self) -> None:
        """Stop the server and close its socket."""
        self._server.shutdown()
        self._server.server_close()
