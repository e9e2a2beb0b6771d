"""`streamsvm consume` as a process, against a broker."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner
from confluent_kafka import Consumer, TopicPartition
from prometheus_client.parser import text_string_to_metric_families

import streamsvm
from benchmarks.kafka import measure_consume_microseconds
from streamsvm.cli import main
from streamsvm.io import checkpoint
from streamsvm.streaming.consumer.erasure import ErasureAcknowledger
from streamsvm.streaming.consumer.processor import MessageProcessor
from streamsvm.streaming.consuming import consume
from tests.consumers import (
    WINDOW,
    assert_same_model,
    make_events,
    make_label_message,
    make_mixed_messages,
    make_model,
    remove_label,
)
from tests.kafka.fixture import CONSUMER_PROTOCOL_SETTINGS, SHORT_SESSION_SETTINGS

ROOT = Path(__file__).parents[2]


def read_checkpointed_message_count(kafka, partition=0):
    path = kafka.get_checkpoint_path(partition)
    return checkpoint.read_checkpoint(path)[1]["consumer"]["counts"]["messages"] if path.exists() else 0


def test_consumer_killed_20_times_matches_uninterrupted_run(kafka):
    streams = {partition: make_mixed_messages(700, partition) for partition in (0, 1)}
    for partition, messages in streams.items():
        kafka.send_events(messages, partition, timestamp=1000 * int(time.time() - 60))
    rng = random.Random(0)
    # Writing a checkpoint or an erasure watermark calls fsync before and after the rename. At startup each of
    # the four partitions writes both, which makes 16 calls.
    kill_points = [(os.fsync, 16 + call_number) for call_number in range(1, 7)] + [
        (ErasureAcknowledger.acknowledge_erasures, rng.randint(1, 4))
    ]
    kill_points += [(MessageProcessor.handle_message, rng.randint(1, 200)) for _ in range(13)]
    rng.shuffle(kill_points)
    for kill_point in kill_points:
        consumer = kafka.start_bounded_consumer(
            "--checkpoint-every", rng.choice([0, 0, 10]), kill_at=kill_point, batch_size=30
        )
        assert consumer.wait() == -signal.SIGKILL, consumer.log
    assert (
        0
        < read_checkpointed_message_count(kafka, 0) + read_checkpointed_message_count(kafka, 1)
        < sum(map(len, streams.values()))
    )
    result = kafka.start_bounded_consumer().wait_for_summary()
    assert result["messages"] == sum(map(len, streams.values())) and result["kkt_violation"] <= 1e-6
    kafka.assert_matches_uninterrupted_run()
    assert not list(kafka.state_directory.glob("*.tmp"))


def test_rebalance_and_killed_member_match_uninterrupted_run(kafka):
    streams = {partition: make_mixed_messages(150, partition) for partition in range(4)}

    def send_messages(start, stop):
        for partition, messages in streams.items():
            kafka.send_events(messages[start:stop], partition)

    def has_replied(start):
        return (
            len({reply["source"] for reply in kafka.read_replies().values() if reply["offset"] >= start}) == 4
        )

    member_options = {"group": kafka.event_topic, "settings": SHORT_SESSION_SETTINGS}
    send_messages(0, 90)
    first_consumer = kafka.start_consumer("--checkpoint-every", 1000, **member_options)
    first_consumer.wait_until(lambda: has_replied(80))
    second_consumer = kafka.start_consumer("--checkpoint-every", 1000, **member_options)
    send_messages(90, 120)
    second_consumer.wait_until(lambda: "took the partitions" in second_consumer.log)
    send_messages(120, 200)
    second_consumer.wait_until(lambda: has_replied(190))
    first_consumer.process.kill()
    send_messages(200, None)
    second_consumer.wait_until(
        lambda: "0, 1, 2, 3" in second_consumer.log and has_replied(len(streams[0]) - 1)
    )
    second_consumer.wait_until(lambda: len(kafka.read_acknowledgements()) == 12)
    assert len(second_consumer.stop()["partitions"]) == 4
    kafka.assert_matches_uninterrupted_run()


def test_consumer_recovers_from_unresponsive_broker(kafka_with_mock_broker):
    kafka = kafka_with_mock_broker
    messages = make_mixed_messages(1500, 0)
    kafka.send_events(messages[:-100])
    settings = "session.timeout.ms=3500\nheartbeat.interval.ms=300\nsocket.timeout.ms=1500"
    consumer = kafka.start_consumer("--checkpoint-every", 0, settings=settings, batch_size=10)
    consumer.wait_until(lambda: read_checkpointed_message_count(kafka))
    with kafka.broker.suspend_process():
        time.sleep(5)  # Longer than the session timeout, so the consumer loses its partitions.
    kafka.send_events(messages[-100:])
    consumer.wait_until(
        lambda: (
            consumer.log.count("took the partitions") > 1
            and read_checkpointed_message_count(kafka) == len(messages)
        )
    )
    consumer.stop()
    # Apply the erasures that are not yet due in the other partitions.
    kafka.start_bounded_consumer().wait_for_summary()
    kafka.assert_matches_uninterrupted_run()


def test_sigterm_stops_consumer_while_broker_is_unresponsive(kafka_with_mock_broker):
    kafka = kafka_with_mock_broker
    kafka.send_events(make_mixed_messages(1500, 0))
    consumer = kafka.start_consumer("--checkpoint-every", 0, settings="", batch_size=10, shutdown_timeout=1)
    consumer.wait_until(lambda: read_checkpointed_message_count(kafka))
    with kafka.broker.suspend_process():
        consumer.process.terminate()
        assert consumer.wait() in (0, 2), consumer.log
    kafka.start_bounded_consumer().wait_for_summary()
    kafka.assert_matches_uninterrupted_run()


def test_sigterm_checkpoints_and_commits_so_restart_repeats_no_reply(kafka):
    events = make_events(100)
    kafka.send_events(events[:60])
    consumer = kafka.start_consumer("--checkpoint-every", 1000, group=kafka.event_topic)
    consumer.wait_until(lambda: len(kafka.read_replies()) == 60)
    assert consumer.stop()["rows"] == read_checkpointed_message_count(kafka) == 60
    offset_reader = Consumer({"bootstrap.servers": kafka.broker.address, "group.id": kafka.event_topic})
    assert offset_reader.committed([TopicPartition(kafka.event_topic, 0)], timeout=60)[0].offset == 60
    offset_reader.close()
    kafka.send_events(events[60:])
    assert kafka.start_bounded_consumer(model=()).wait_for_summary()["handled"] == 40
    assert len(kafka.broker.read_values(kafka.output_topic)) == 100
    kafka.assert_matches_uninterrupted_run()
    result = CliRunner().invoke(main, ["inspect", str(kafka.get_checkpoint_path()), "--json"])
    assert json.loads(result.stdout)["rows"] == 100


def test_second_consumer_cannot_lock_checkpoint_in_use(kafka):
    kafka.send_events(make_events(30))
    first_consumer = kafka.start_consumer("--checkpoint-every", 0)
    first_consumer.wait_until(lambda: read_checkpointed_message_count(kafka) == 30)
    checkpoint_bytes = kafka.get_checkpoint_path().read_bytes()
    assert re.search(
        r"-\d\.svm is in use by another consumer",
        kafka.start_bounded_consumer("--lock-timeout", 0.1).wait_for_error(),
    )
    assert (
        kafka.get_checkpoint_path().read_bytes() == checkpoint_bytes and first_consumer.stop()["rows"] == 30
    )


def test_failed_checkpoint_write_stops_consumer_and_keeps_previous_file(kafka):
    events = make_events(100)
    kafka.send_events(events[:50])
    kafka.start_bounded_consumer().wait_for_summary()
    checkpoint_bytes = kafka.get_checkpoint_path().read_bytes()
    kafka.send_events(events[50:])
    assert (
        f"cannot write {kafka.get_checkpoint_path()}"
        in kafka.start_bounded_consumer(file_limit=1024).wait_for_error()
    )
    assert kafka.get_checkpoint_path().read_bytes() == checkpoint_bytes and not list(
        kafka.state_directory.glob("*.tmp")
    )
    kafka.start_bounded_consumer().wait_for_summary()
    kafka.assert_matches_uninterrupted_run()


def test_restart_rejects_conflicting_options_and_truncated_checkpoint(kafka):
    kafka.send_events(make_events(30))
    kafka.start_bounded_consumer().wait_for_summary()
    assert (
        f"window={WINDOW}, not 5"
        in kafka.start_bounded_consumer(model=("--param", "window=5")).wait_for_error()
    )
    assert "model='svc', not 'svr'" in kafka.start_bounded_consumer(model=("--model", "svr")).wait_for_error()
    kafka.get_checkpoint_path().write_bytes(truncated_bytes := kafka.get_checkpoint_path().read_bytes()[:-9])
    assert "truncated or altered" in kafka.start_bounded_consumer().wait_for_error()
    assert kafka.get_checkpoint_path().read_bytes() == truncated_bytes


def test_invalid_messages_are_counted_and_do_not_stop_consumer(kafka):
    rng, events = random.Random(0), make_events(40)
    invalid_messages = [
        None,
        b"\xff",
        "[" * 200_000,
        b"\0" * 2_000_000,
        json.dumps({"id": 1, "a": "x" * 20_000_000}),
    ]
    invalid_messages += [rng.randbytes(rng.randint(1, 50)) for _ in range(50)]
    unusual_id_events = [{"id": "\ud800", "a": 1}, {"id": 2**80, "a": 1}]
    kafka.send_events([*events[:20], *invalid_messages, *unusual_id_events, *events[20:]])
    result = kafka.start_bounded_consumer().wait_for_summary()
    assert (result["rows"], result["dead_letters"], result["messages"]) == (
        42,
        len(invalid_messages),
        42 + len(invalid_messages),
    )
    assert sorted(
        dead_letter["offset"] for dead_letter in kafka.read_replies(kafka.dead_letter_topic).values()
    ) == [*range(20, 75)]
    assert {reply["id"] for reply in kafka.read_replies().values()} == {
        event["id"] for event in events + unusual_id_events
    }


def test_expired_checkpoint_offset_is_rejected_without_allow_gaps(kafka_with_mock_broker):
    kafka = kafka_with_mock_broker
    kafka.send_events(make_events(5))
    kafka.start_bounded_consumer().wait_for_summary()
    for _ in range(8):
        kafka.send_events([os.urandom(900_000)])
    kafka.send_events(make_events(5, prefix="later"))
    assert "does not hold offset 5" in kafka.start_bounded_consumer().wait_for_error()
    consumer = kafka.start_bounded_consumer("--allow-gaps")
    assert consumer.wait_for_summary()["rows"] == 10 and "skips from offset 5" in consumer.log


def test_event_and_label_backlogs_are_merged_by_timestamp_across_kills(kafka):
    events, start = make_events(600), int(time.time() - 3600) * 1000
    ordered_messages = []
    for step in range(6):
        batch = events[100 * step : 100 * (step + 1)]
        kafka.send_events(map(remove_label, batch), timestamp=start + 10_000 * step)
        # The label producer's clock is 100 ms behind.
        kafka.broker.send_messages(
            kafka.label_topic, map(make_label_message, batch), timestamp=start + 10_000 * step - 100
        )
        ordered_messages += [*map(remove_label, batch), *map(make_label_message, batch)]
    kafka.broker.send_messages(kafka.label_topic, [{"id": "unknown", "y": "in", "note": "not a feature"}])
    options = "--label-topic", kafka.label_topic, "--max-waiting", 100, "--checkpoint-every", 0
    buffer_sizes = {"batch_size": 20, "max_queued": 150}
    for call_number in (150, 400):
        assert (
            kafka.start_bounded_consumer(
                *options, kill_at=(MessageProcessor.handle_message, call_number), **buffer_sizes
            ).wait()
            == -signal.SIGKILL
        )
    result = kafka.start_bounded_consumer(*options, **buffer_sizes).wait_for_summary()
    assert (result["labels"], result["overflowed"], result["dead_letters"]) == (600, 0, 1)
    assert_same_model(
        streamsvm.load(kafka.get_checkpoint_path()),
        consume(ordered_messages, make_model(), target="y", id="id").model,
    )
    assert [
        dead_letter["source"] for dead_letter in kafka.read_replies(kafka.dead_letter_topic).values()
    ] == [f"{kafka.label_topic}-0"]


def test_each_partition_starts_from_own_copy_of_trained_model(kafka):
    trained_model = consume(make_events(30, prefix="old"), make_model(), target="y", id="id").model
    streamsvm.save(trained_model, path := kafka.directory / "trained.svm")
    kafka.send_events(make_events(5, prefix="skipped"))
    kafka.start_bounded_consumer("--start-at-end", model=("--from", path)).wait_for_summary()
    for partition in (0, 1):
        kafka.send_events(make_events(1, prefix=f"p{partition}-"), partition)
    kafka.start_bounded_consumer("--start-at-end", model=("--from", path)).wait_for_summary()
    for partition in (0, 1):
        assert streamsvm.load(kafka.get_checkpoint_path(partition)).held_ids() == [
            *trained_model.held_ids(),
            f"p{partition}-0",
        ]


@pytest.mark.parametrize(("target", "model"), [("y", "autosvc"), ("b", "autosvr")])
def test_consumer_selects_default_model_by_labels_in_topic(kafka, target, model):
    kafka.send_events(make_events(40))
    assert kafka.start_bounded_consumer("--target", target, model=()).wait_for_summary()["model"] == model
    kafka.send_events(make_events(5), partition=1)
    assert kafka.start_bounded_consumer("--target", target, model=()).wait_for_summary()["rows"] == 45


def test_metrics_match_summary_and_sockets_are_on_loopback(kafka):
    consumer = kafka.start_consumer("--metrics-port", 0)
    url = consumer.wait_until(
        lambda: "took the partitions" in consumer.log and re.search(r"http://\S+", consumer.log)
    )[0]
    kafka.send_events([*make_events(100), "bad", {"id": "late", "a": 1}])

    def scrape_metrics():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = (sample for family in families for sample in family.samples)
        values = {
            item.name.removeprefix("streamsvm_"): item.value
            for item in samples
            if item.labels.get("partition", "0") == "0"
        }
        return values.get("messages_total") == 102 and values.get("lag") == 0 and values

    values = consumer.wait_until(scrape_metrics)
    sockets = psutil.Process(consumer.process.pid).net_connections()
    assert [item.laddr.ip for item in sockets if item.status == "LISTEN"] == ["127.0.0.1"]
    if kafka.broker.process is not None:
        assert {ip_address(item.raddr.ip).is_loopback for item in sockets if item.raddr} == {True}
    result = consumer.stop()
    assert [values[name] for name in ("rows_total", "dead_letters_total", "waiting")] == [101, 1, 1]
    assert (values["samples"], values["support_vectors"]) == (WINDOW, result["n_support"])
    assert values["rolling_accuracy"] == pytest.approx(result["accuracy"])
    for name in ("roc_auc", "pr_auc", "log_loss", "precision", "f1"):
        assert values[name] == pytest.approx(result[name])
    assert values["kkt_violation"] <= 1e-6 and values["latency_seconds_count"] >= 1


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ("sasl.password hunter2", "line 1: a setting is written key=value"),
        ("sasl.password=hunter2\nsecurity.protocol=hunter2", "security.protocol"),
        ("sasl.pasword=hunter2", "sasl.pasword"),
        ("acks=0", "acks=0, replies could be lost"),
        ("isolation.level=read_uncommitted", "aborted transactions would be read"),
        ("enable.auto.commit=true", "enable.auto.commit is set by the consumer"),
    ],
)
def test_invalid_kafka_config_is_reported_without_secrets(kafka, settings, expected_error):
    consumer = kafka.start_bounded_consumer(settings=settings)
    assert expected_error in consumer.wait_for_error() and "hunter2" not in consumer.log


def test_kafka_config_is_applied_and_debug_log_has_no_secret(kafka):
    consumer = kafka.start_bounded_consumer(
        settings=f"{CONSUMER_PROTOCOL_SETTINGS}\n# Note\nclient.id=test\nsasl.password = hunter2\ndebug=conf"
    )
    assert consumer.wait_for_summary()["rows"] == 0
    assert "client.id = test" in consumer.log and "hunter2" not in consumer.log


def test_startup_error_prints_one_line_and_creates_no_state(kafka):
    assert (
        "cannot have a second use"
        in kafka.start_bounded_consumer("--output-topic", kafka.event_topic).wait_for_error()
    )
    assert "not a valid topic name" in kafka.start_bounded_consumer("--topic", "../up").wait_for_error()
    assert "needs a label timeout" in kafka.start_bounded_consumer("--default-label", "0").wait_for_error()
    assert "two roles" in kafka.start_bounded_consumer("--weight", "y").wait_for_error()
    assert (
        "cannot read the topic"
        in kafka.start_bounded_consumer("--topic", f"{kafka.event_topic}.absent").wait_for_error()
    )
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{non_listening_socket.getsockname()[1]}"
        assert (
            f"cannot reach Kafka at {address}"
            in kafka.start_bounded_consumer("--brokers", address, "--connect-timeout", 1).wait_for_error()
        )
    assert not kafka.state_directory.exists()


def test_kafka_flow_example_learns_predicts_and_erases(broker):
    output = subprocess.run(
        [sys.executable, ROOT / "examples" / "kafka_flow.py"], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    for line in (
        "learned: 599, waiting for a label: 0",
        "predictions: 600",
        "erased: v7",
        "v7 is held: False",
    ):
        assert line in output


def test_kafka_benchmark_processes_all_rows(broker, monkeypatch):
    monkeypatch.chdir(ROOT)
    samples, targets = zip(
        *(({"a": event["a"], "b": event["b"]}, event["y"]) for event in make_events(50)), strict=True
    )
    assert measure_consume_microseconds(samples, targets, "--model", "svc") > 0
