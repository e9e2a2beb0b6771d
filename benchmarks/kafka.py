"""`streamsvm consume` through Apache Kafka, with transactions. Run it under tests/kafka/apache.py."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil
from click.testing import CliRunner
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from benchmarks import common
from benchmarks.common import (
    convert_to_dicts,
    filter_dataset_names,
    measure_step_times,
    print_table_header,
    print_table_row,
    print_target_check,
)
from streamsvm import cli
from streamsvm.streaming.consumer.payloads import encode_payload
from streamsvm.streaming.model_selection import build_model
from streamsvm.testing.broker import Broker, open_broker
from tests.kafka.apache import build_java_command

_ROWS_PER_PARTITION = 3000
_SCOPE_ROW_COUNT = 20_000
_SCOPE_PARTITION_COUNT = 4
_EVENTS_PER_SECOND = 300
_LIVE_SECONDS = 20
_TIMEOUT_SECONDS = 600


class _Job:
    """An event topic and a reply topic, with consumers for them."""

    def __init__(self, broker: Broker, n_partitions: int) -> None:
        self.broker = broker
        self.n_partitions = n_partitions
        self.topic = f"benchmark-{uuid.uuid4().hex}"
        self.output = f"{self.topic}-out"
        broker.create_topic(self.topic, n_partitions)
        broker.create_topic(self.output, 1)

    def send_round_robin(self, events: Sequence[Mapping[str, Any]]) -> None:
        """Send `events` to each partition in turn, with past timestamps that preserve their order."""
        settings = {"compression.type": "zstd", "enable.idempotence": True, "queue.buffering.max.messages": 0}
        producer = Producer({"bootstrap.servers": self.broker.address, **settings})
        producer.list_topics(self.topic, timeout=_TIMEOUT_SECONDS)
        first_timestamp = int(1000 * time.time()) - len(events)
        for index, event in enumerate(events):
            partition, timestamp = index % self.n_partitions, first_timestamp + index
            producer.produce(self.topic, encode_payload(event), partition=partition, timestamp=timestamp)
        producer.flush(_TIMEOUT_SECONDS)

    def build_arguments(self, directory: str, client_property: str) -> list[str]:
        """Return the command's arguments. State is stored in a topic, or in `directory` on the mock."""
        Path(directory, "kafka.properties").write_text(client_property)
        state = ["--state", directory] if self.broker.process else ["--state-topic", f"{self.topic}-state"]
        arguments = [
            "consume",
            "--brokers",
            self.broker.address,
            "--topic",
            self.topic,
            "--group",
            self.topic,
        ]
        arguments += ["--kafka-config", f"{directory}/kafka.properties", "--output-topic", self.output]
        return [*arguments, *state, "--target", "y"]

    @contextmanager
    def run_consumer(self, *options: str) -> Iterator[psutil.Popen]:
        """Run a consumer, and kill it on exit. Static membership lets the next one join immediately."""
        with tempfile.TemporaryDirectory() as directory:
            arguments = self.build_arguments(directory, "group.instance.id=benchmark")
            with _run_process(
                [sys.executable, "-m", "streamsvm", *arguments, "--id", "id", *options]
            ) as process:
                yield process

    @contextmanager
    def open_replies(self) -> Iterator[Iterator[tuple[float, bytes]]]:
        """Yield an iterator over the committed replies, each with the time at which it was read."""
        settings = {"bootstrap.servers": self.broker.address, "group.id": "reader", "fetch.wait.max.ms": 100}
        reader = Consumer(settings | {"enable.auto.commit": False})
        reader.assign([TopicPartition(self.output, 0, OFFSET_BEGINNING)])

        def iter_replies() -> Iterator[tuple[float, bytes]]:
            while (message := reader.poll(_TIMEOUT_SECONDS)) is not None:
                if message.error() is None:
                    yield time.perf_counter(), message.value()
            raise RuntimeError(f"no reply arrived within {_TIMEOUT_SECONDS} s")

        try:
            yield iter_replies()
        finally:
            reader.close()


@contextmanager
def _run_process(command: list[str]) -> Iterator[psutil.Popen]:
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def measure_consume_microseconds(
    samples: Sequence[Mapping[str, Any]], targets: Sequence[Any], *options: str, n_partitions: int = 1
) -> float:
    """Return the mean µs per message, with predictions sent to an output topic."""
    with open_broker() as broker, tempfile.TemporaryDirectory() as directory:
        job = _Job(broker, n_partitions)
        job.send_round_robin([{**x, "y": y} for x, y in zip(samples, targets, strict=True)])
        arguments = [
            *job.build_arguments(directory, "group.protocol=consumer"),
            "--stop-at-end",
            "--json",
            *options,
        ]
        invocation = CliRunner().invoke(cli.main, arguments, catch_exceptions=False)
    if invocation.exit_code:
        raise RuntimeError(f"the consumer failed: {invocation.stderr}")
    result = json.loads(invocation.stdout)
    if result["rows"] != len(samples):
        raise RuntimeError(f"the consumer learned {result['rows']:,} of {len(samples):,} rows")
    return 1e6 * result["seconds"] / len(samples)


def _load_events(row_count: int) -> list[dict[str, Any]]:
    X, y = common.load_dataset("elec2", row_count)
    return [
        {"id": index, **x, "y": label}
        for index, (x, label) in enumerate(zip(convert_to_dicts(X), y.tolist(), strict=True))
    ]


def benchmark_elec2() -> None:
    """Throughput relative to `predict_one` and `learn_one` in process; the median of three runs."""
    common.load_compiled_code()
    X, y = common.load_dataset("elec2")
    samples, targets, fractions = convert_to_dicts(X), y.tolist(), []
    print_table_header("model", "in process, µs", "through the broker, µs", "relative throughput")
    for name in filter_dataset_names(("autosvc", "svc")):
        repetitions = [
            (
                1e6 * measure_step_times(build_model(name, {}, standardize=True), samples, targets).mean(),
                measure_consume_microseconds(samples, targets, "--model", name),
            )
            for _ in range(3)
        ]
        direct_microseconds, kafka_microseconds = map(median, zip(*repetitions, strict=True))
        fractions.append(direct_microseconds / kafka_microseconds)
        print_table_row(name, direct_microseconds, kafka_microseconds, fractions[-1])
    print_target_check("minimum relative throughput", min(fractions), minimum=0.8)


def _measure_direct_microseconds(
    samples: Sequence[Mapping[str, Any]], targets: Sequence[Any], model_count: int
) -> float:
    """Return the mean µs per row of `model_count` default models in process, which take the rows in turn."""
    total_seconds = sum(
        measure_step_times(
            build_model("autosvc", {}, standardize=True),
            samples[index::model_count],
            targets[index::model_count],
        ).sum()
        for index in range(model_count)
    )
    return 1e6 * float(total_seconds) / len(samples)


def benchmark_scopes() -> None:
    """The default model on four partitions, relative to the same models in process; the median of 3 runs."""
    common.load_compiled_code()
    X, y = common.load_dataset("elec2", _SCOPE_ROW_COUNT)
    samples, targets, fractions = convert_to_dicts(X), y.tolist(), []
    print_table_header("model scope", "in process, µs", "through the broker, µs", "relative throughput")
    for scope, model_count in (("partition", _SCOPE_PARTITION_COUNT), ("topic", 1)):
        repetitions = [
            (
                _measure_direct_microseconds(samples, targets, model_count),
                measure_consume_microseconds(
                    samples, targets, "--model-scope", scope, n_partitions=_SCOPE_PARTITION_COUNT
                ),
            )
            for _ in range(3)
        ]
        direct_microseconds, kafka_microseconds = map(median, zip(*repetitions, strict=True))
        fractions.append(direct_microseconds / kafka_microseconds)
        print_table_row(scope, direct_microseconds, kafka_microseconds, fractions[-1])
    print_target_check("minimum relative throughput", min(fractions), minimum=0.85)


def _measure_reply_latencies(job: _Job) -> np.ndarray:
    """Warm up the consumer, send events at a constant rate, and return each reply's latency in ms."""
    events = _load_events(_ROWS_PER_PARTITION + _EVENTS_PER_SECOND * _LIVE_SECONDS)
    job.broker.send_messages(job.topic, events[:_ROWS_PER_PARTITION])
    producer = Producer({"bootstrap.servers": job.broker.address, "linger.ms": 0})
    producer.list_topics(job.topic, timeout=_TIMEOUT_SECONDS)
    send_times = []

    def send_events() -> None:
        start_time = time.perf_counter()
        for index, event in enumerate(events[_ROWS_PER_PARTITION:]):
            time.sleep(max(0.0, start_time + index / _EVENTS_PER_SECOND - time.perf_counter()))
            send_times.append(time.perf_counter())
            producer.produce(job.topic, json.dumps(event), "key", partition=0)
        producer.flush()

    with job.open_replies() as replies:
        for _ in range(_ROWS_PER_PARTITION):
            next(replies)
        threading.Thread(target=send_events, daemon=True).start()
        read_times = [next(replies)[0] for _ in events[_ROWS_PER_PARTITION:]]
    return 1e3 * (np.array(read_times) - send_times)


def benchmark_latency() -> None:
    """The time from `produce` until a `read_committed` reader has the reply, compared with Kafka Streams."""
    print_table_header("consumer", "median, ms", "99th percentile, ms")
    p99_latencies = {}
    with open_broker() as broker, tempfile.TemporaryDirectory() as directory:
        for name in ("Kafka Streams", "autosvc", "svc"):
            job = _Job(broker, 1)
            peer_command = build_java_command(
                Path(__file__).with_name("StreamsPeer.java"), broker.address, job.topic, directory
            )
            with _run_process(peer_command) if name == "Kafka Streams" else job.run_consumer("--model", name):
                median_latency, p99_latencies[name] = np.percentile(
                    _measure_reply_latencies(job), [50, 99]
                ).tolist()
            print_table_row(name, median_latency, p99_latencies[name])
    for name in ("autosvc", "svc"):
        print_target_check(
            f"Kafka Streams' 99th percentile over {name}'s",
            p99_latencies["Kafka Streams"] / p99_latencies[name],
            minimum=2,
        )


def benchmark_partitions() -> None:
    """One consumer with 3,000 events per partition. After a kill, the time until every partition replies."""
    events = _load_events(_ROWS_PER_PARTITION + 1)
    print_table_header("model", "partitions", "events per second", "resident MiB", "recovery, s")
    with open_broker() as broker:
        for name, n_partitions in (
            (name, n) for name in filter_dataset_names(("autosvc", "svc")) for n in (1, 4, 32)
        ):
            job = _Job(broker, n_partitions)
            for partition in range(n_partitions):
                broker.send_messages(job.topic, events[:-1], partition)
            with job.open_replies() as replies:
                with job.run_consumer("--model", name) as process:
                    times = [next(replies)[0] for _ in range(n_partitions * _ROWS_PER_PARTITION)]
                    resident_mebibytes = process.memory_info().rss / 2**20
                for partition in range(n_partitions):
                    broker.send_messages(job.topic, events[-1:], partition)
                start_time = time.perf_counter()
                with job.run_consumer():
                    recovery_seconds = max(next(replies)[0] for _ in range(n_partitions)) - start_time
            # The first transaction's replies arrive together, so they would count as taking no time.
            later_times = [timestamp for timestamp in times if timestamp > times[0] + 0.02]
            print_table_row(
                name,
                n_partitions,
                len(later_times) / (times[-1] - times[0]),
                resident_mebibytes,
                recovery_seconds,
            )


if __name__ == "__main__":
    if not os.environ.get("KAFKA_BOOTSTRAP_SERVERS"):
        sys.exit("run it as: python tests/kafka/apache.py python -m benchmarks.kafka")
    common.run_benchmarks(__doc__, benchmark_elec2, benchmark_scopes, benchmark_latency, benchmark_partitions)
