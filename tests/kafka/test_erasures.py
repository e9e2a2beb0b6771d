"""An erasure is applied in every partition, and is acknowledged once, after no partition stores the
sample.
"""

import math
import subprocess
import time
import zlib

import pytest
from confluent_kafka import Producer

import streamsvm
from streamsvm.io.options import ReadOptions
from streamsvm.streaming.consumer import erasure
from streamsvm.streaming.consumer.config import ProcessorConfig, prepare_initial_model
from streamsvm.streaming.consumer.erasure import RemoteErasureResult
from streamsvm.streaming.consumer.payloads import Tombstone, encode_payload
from streamsvm.streaming.consumer.processor import MessageProcessor
from streamsvm.streaming.consumer.replies import MessageCounts, ReplySinks
from streamsvm.streaming.kafka.clients import TopicPartition
from streamsvm.streaming.kafka.erasure import (
    ErasurePropagator,
    ErasureWatermark,
    RemoteErasure,
    get_remote_erasure_result,
)
from streamsvm.streaming.kafka.fetcher import RecordQueue
from streamsvm.streaming.kafka.state.changelog_records import encode_journal, replay_journal
from streamsvm.streaming.kafka.task import PartitionTask
from streamsvm.streaming.kafka.topic_task import TopicTask
from tests.consumers import make_events, make_label_message, make_model, remove_label
from tests.kafka.apache import build_java_command
from tests.kafka.fixture import SHORT_SESSION_SETTINGS


def make_erasure(**fields):
    return {"_op": "forget", **fields}


def test_erasures_reach_events_partitioned_by_java_producer(kafka_with_each_store, node):
    kafka = kafka_with_each_store
    events = make_events(200)
    lines = "".join(f"{event['id']}\t{encode_payload(event).decode()}\n" for event in events)
    options = (
        "--bootstrap-server",
        node.address,
        "--topic",
        kafka.event_topic,
        "--reader-property",
        "parse.key=true",
    )
    subprocess.run(
        build_java_command("org.apache.kafka.tools.ConsoleProducer", *options),
        input=lines,
        text=True,
        check=True,
    )
    messages = kafka.broker.read_messages(kafka.event_topic)
    assert sum(message.partition() != zlib.crc32(message.key()) % 4 for message in messages) > 100
    model = "--model", "svc"
    assert kafka.start_bounded_consumer(model=model).wait_for_summary()["n_samples"] == 200
    producer = Producer({"bootstrap.servers": node.address})
    for index, event in enumerate(events):
        producer.produce(
            kafka.event_topic,
            encode_payload(make_erasure(id=event["id"])) if index % 2 else None,
            event["id"],
        )
    producer.flush(60)
    assert kafka.start_bounded_consumer(model=model).wait_for_summary()["n_samples"] == 0
    assert kafka.load_held_ids() == []
    replies = kafka.read_acknowledgements()
    assert sorted(reply["id"] for reply in replies if reply["found"]) == sorted(
        event["id"] for event in events
    )


def test_owner_erasure_and_tombstone_remove_held_and_pending_samples_in_all_partitions(kafka_with_each_store):
    kafka = kafka_with_each_store
    for partition in range(3):
        events = make_events(6, partition, f"p{partition}-")
        for owner, event, pending_event in zip(["ann", "bob", "cy"], events[:3], events[3:], strict=True):
            kafka.send_events(
                [event | {"who": owner}, remove_label(pending_event) | {"who": owner}], partition, key=owner
            )
    kafka.send_events([make_erasure(who="ann")], 3)
    kafka.send_events([None], 0, key="bob")
    result = kafka.start_bounded_consumer("--owner", "who").wait_for_summary()
    assert kafka.load_held_ids() == ["p0-2", "p1-2", "p2-2"] and result["waiting"] == 3
    assert {(reply["owner"], reply["found"]) for reply in kafka.read_acknowledgements()} == {
        ("ann", True),
        ("bob", True),
    }


def test_acknowledgement_waits_for_partitions_of_frozen_member(kafka_with_each_store):
    kafka = kafka_with_each_store
    for partition in range(4):
        kafka.send_events(make_events(5, partition), partition)  # Every partition has the same five ids.
    member_options = {"group": kafka.event_topic, "settings": SHORT_SESSION_SETTINGS}
    healthy_consumer = kafka.start_consumer(**member_options)
    healthy_consumer.wait_until(lambda: "took the partitions" in healthy_consumer.log)
    frozen_consumer = kafka.start_consumer(freeze_at=(MessageProcessor.erase_samples, 1), **member_options)
    healthy_consumer.wait_until(
        lambda: (
            "took the partitions" in frozen_consumer.log
            and healthy_consumer.log.count("took the partitions") > 1
        )
    )
    healthy_partition = int(healthy_consumer.log.rsplit("partitions ", 1)[1][0])
    kafka.send_events([make_erasure(id="e3")], healthy_partition)
    [reply] = healthy_consumer.wait_until(kafka.read_acknowledgements)
    assert frozen_consumer.is_suspended and reply["found"]
    assert kafka.load_held_ids() == ["e0", "e1", "e2", "e4"] * 4


def test_erasure_removes_earlier_events_with_any_timestamp_and_keeps_later_events(kafka):
    start = 1000 * int(time.time() - 600)
    earlier_event, other_event, out_of_order_event, skewed_event, later_event = (
        event | {"who": "ann"} for event in make_events(5)
    )
    kafka.send_events([earlier_event], 1, timestamp=start)
    # One producer's clock is ahead, so the erasure is due before the next events are read.
    kafka.send_events([other_event | {"who": "bob"}], 1, timestamp=start + 30_000)
    kafka.send_events([out_of_order_event], 1, timestamp=start + 500)
    kafka.send_events([skewed_event], 1, timestamp=start + 40_000)
    kafka.send_events([make_erasure(who="ann")], 0, timestamp=start + 1000)
    consumer = kafka.start_consumer("--owner", "who")
    consumer.wait_until(kafka.read_acknowledgements)
    assert kafka.load_held_ids() == ["e1"]
    kafka.send_events([later_event], 1, timestamp=start + 2000)
    consumer.wait_until(lambda: len(kafka.read_replies()) == 6)
    consumer.process.terminate()
    consumer.wait_for_summary()
    assert kafka.load_held_ids() == ["e1", "e4"]


def test_owner_tombstone_applies_before_partition_infers_key_role(kafka):
    start = 1000 * int(time.time() - 600)
    skewed_event, out_of_order_event = make_events(2)
    kafka.send_events([skewed_event | {"who": "bob"}], 1, key="bob", timestamp=start + 30_000)
    kafka.send_events([out_of_order_event | {"who": "ann"}], 1, key="ann", timestamp=start)
    kafka.send_events([None], 0, key="ann", timestamp=start + 1000)
    kafka.start_bounded_consumer("--owner", "who").wait_for_summary()
    assert kafka.load_held_ids() == ["e0"]


def test_restart_from_trained_model_uses_saved_owner_field_for_erasures(kafka):
    streamsvm.save(make_model(), path := kafka.directory / "trained.svm")
    kafka.send_events([event | {"who": "ann"} for event in make_events(2)], 1)
    kafka.start_bounded_consumer("--owner", "who", model=("--from", path)).wait_for_summary()
    kafka.send_events([make_erasure(who="ann")], 0)
    kafka.start_bounded_consumer(model=("--from", path)).wait_for_summary()
    assert kafka.load_held_ids() == []


def test_erasure_on_label_topic_removes_out_of_order_event(kafka_with_each_store):
    kafka = kafka_with_each_store
    start = 1000 * int(time.time() - 600)
    skewed_event, out_of_order_event = make_events(2)
    kafka.send_events([skewed_event], timestamp=start + 30_000)
    kafka.send_events([out_of_order_event], timestamp=start)
    kafka.broker.send_messages(kafka.label_topic, [make_erasure(id="e1")], timestamp=start + 1000)
    kafka.start_bounded_consumer("--label-topic", kafka.label_topic).wait_for_summary()
    [reply] = kafka.read_acknowledgements()
    assert kafka.load_held_ids() == ["e0"] and reply["found"]


def test_label_in_wrong_partition_becomes_dead_letter_naming_partitioner(kafka):
    [event] = make_events(1)
    kafka.send_events([remove_label(event)], 0)
    kafka.send_events([make_label_message(event)], 1)
    kafka.start_bounded_consumer().wait_for_summary()
    [dead_letter] = kafka.read_replies(kafka.dead_letter_topic).values()
    assert "murmur2" in dead_letter["reason"]


def test_erasures_due_at_same_time_share_one_rebuild(monkeypatch):
    read_options = ReadOptions(target="y", id="id")
    processor = ProcessorConfig(
        prepare_initial_model(make_model(), read_options), read_options
    ).build_processor(ReplySinks())
    events = make_events(41)
    for offset, event in enumerate(events[:40]):
        processor.handle_message("local", offset, event, 0.0)
    rebuild_sample_counts = []
    monkeypatch.setattr(
        erasure, "rebuild_derived_state", lambda *_: rebuild_sample_counts.append(processor.model.n_samples)
    )
    propagator = ErasurePropagator(processor)
    for index, source in enumerate("ab"):
        propagator.track_source(source, 0)
        erasures = [
            RemoteErasure(offset, make_erasure(id=f"e{10 * index + offset}"), 5.0, {"local": 40})
            for offset in range(10)
        ]
        propagator.add_erasures(source, erasures, 10)
    propagator.apply_due_erasures(5.0)
    processor.handle_message("local", 40, events[40], 5.0)
    assert rebuild_sample_counts == [20]


@pytest.mark.parametrize(
    ("applied_offset", "erasure_results", "expected"),
    [
        (7, {}, None),
        (8, {7: True}, RemoteErasureResult(is_found=True)),
        (8, {}, RemoteErasureResult(failed_partition=2)),
    ],
)
def test_remote_erasure_result_requires_every_watermark_to_list_erasure(
    applied_offset, erasure_results, expected
):
    watermarks = {
        1: ErasureWatermark({}, 3, {"t-0": 9}, {"t-0": {7: False}}, {}),
        2: ErasureWatermark.from_bytes(
            ErasureWatermark({}, 3, {"t-0": applied_offset}, {"t-0": erasure_results}, {}).to_bytes(),
            "test watermark",
        ),
    }
    assert get_remote_erasure_result(watermarks, [1, 2], "t-0", 7) == expected
    assert get_remote_erasure_result(watermarks, [1, 2, 3], "t-0", 7) is None


@pytest.mark.parametrize("scope", ["partition", "topic"])
def test_period_erasure_uses_message_timestamps_without_id_or_time_field(kafka_with_each_store, scope):
    kafka = kafka_with_each_store
    start = int(time.time() - 600)
    for partition in range(3):
        for index, event in enumerate(make_events(4, partition)):
            kafka.send_events([event], partition, timestamp=1000 * (start + 10 * index))
    # The erasure's own timestamp precedes some events of its period.
    bounds = {"from": start + 10, "to": start + 30}
    kafka.send_events([make_erasure(**bounds)], 3, timestamp=1000 * (start + 11))
    summary = kafka.start_bounded_consumer("--model-scope", scope, id_options=()).wait_for_summary()
    [reply] = kafka.read_acknowledgements()
    assert reply.items() >= (bounds | {"found": True}).items()
    assert (summary["n_samples"], summary["dead_letters"]) == (6, 0)
    assert kafka.load_model(0).held_ids() == ([0, 3] if scope == "partition" else [0, 1, 2, 9, 10, 11])


def list_state_records(kafka):
    """Return the set of the state topic's values, or of the contents of the state files."""
    if kafka.state_topic:
        return set(filter(None, kafka.broker.read_values(kafka.state_topic)))
    return {path.read_bytes() for path in kafka.state_directory.glob("*.svm")}


@pytest.mark.parametrize("scope", ["partition", "topic"])
def test_label_after_erasure_is_only_counted(kafka_with_each_store, scope):
    kafka = kafka_with_each_store
    start = 1000 * int(time.time() - 600)
    [event] = make_events(1, prefix="secret")
    kafka.send_events([remove_label(event) | {"who": "ann"}], 0, timestamp=start)
    kafka.send_events([make_erasure(who="ann")], 1, timestamp=start + 1000)
    consumer = kafka.start_consumer("--owner", "who", "--model-scope", scope)
    consumer.wait_until(kafka.read_acknowledgements)
    old_records = list_state_records(kafka)
    label = make_label_message(event)
    kafka.send_events([label, label | {"_op": "relabel"}], 0, key=event["id"])
    kafka.send_events(make_events(1), 0)
    consumer.wait_until(lambda: len(kafka.read_replies()) == 3)
    consumer.process.terminate()
    summary = consumer.wait_for_summary()
    assert (summary["unmatched_labels"], summary["unmatched_corrections"], summary["dead_letters"]) == (
        1,
        1,
        0,
    )
    new_records = list_state_records(kafka) - old_records
    assert new_records and not any(b"secret" in record for record in new_records)
    assert "secret" not in consumer.log


def restore_processor(task, directory):
    """Return the processor and the Kafka state from the checkpoint of `task`, or new ones for None."""
    read_options = ReadOptions(target="y", id="id", owner="who")
    config = ProcessorConfig(prepare_initial_model(make_model(), read_options), read_options)
    if task is None:
        return config.build_processor(ReplySinks()), {"topic_ids": {}, "first_count": 2}
    path = directory / "task.svm"
    path.write_bytes(b"".join(task.serialize_checkpoint()))
    processor, extra = config.restore_processor(path, ReplySinks())
    return processor, extra["kafka"]


def restore_task(task, directory):
    """Return the task of partition 0 that a restart would load from `task`, or a new one for None."""
    processor, state = restore_processor(task, directory)
    restored_task = PartitionTask(0, processor, [RecordQueue(TopicPartition("t", 0))], 10, state)
    if task is None:
        restored_task.propagator.track_source("t-1", 0)
    return restored_task


@pytest.mark.parametrize("restart_offset", [None, 1, 2, 3, 4])
def test_replay_covers_offsets_that_were_recorded_first(restart_offset, tmp_path):
    task = restore_task(None, tmp_path)
    erasure = RemoteErasure(0, make_erasure(who="ann"), 5.0, {"t-0": 4})
    task.propagator.add_erasures("t-1", [erasure], 1)
    owners = ["ann", "bob", "ann", "bob", "ann", "bob"]
    for offset, (event, owner) in enumerate(zip(make_events(6), owners, strict=True)):
        if offset == restart_offset:
            task = restore_task(task, tmp_path)
            # The partition has grown by the time that the scanner finds the erasure again.
            task.propagator.add_erasures("t-1", [erasure._replace(end_offsets={"t-0": 6})], 1)
        task.queues[0].add_record(offset, encode_payload(event | {"who": owner}), 10.0 * offset)
        task.process_records(lambda queue: True, 0.0, math.inf)
        assert task.build_watermark().applied_offsets == {"t-1": int(offset >= 3)}
    assert task.processor.model.held_ids() == ["e1", "e3", "e4", "e5"]


def test_journal_omits_unmatched_ids_and_replays_their_counts(tmp_path):
    task = restore_task(None, tmp_path)
    task.processor.erase_samples({"id": "secret"})
    restored_task = restore_task(task, tmp_path)
    task.unjournaled_records = []
    for offset, operation in enumerate(["label", "relabel"]):
        value = encode_payload({"_op": operation, "id": "secret", "y": "in"})
        task.queues[0].add_record(offset, value, 0.0, b"secret")
    task.process_records(lambda queue: True, 0.0, math.inf)
    journal = encode_journal(task.unjournaled_records)
    replay_journal(journal, restored_task.processor, restored_task.queues)
    assert b"secret" not in journal
    expected = MessageCounts(messages=2, unmatched_labels=1, unmatched_corrections=1)
    assert restored_task.processor.counts == task.processor.counts == expected


def test_tombstone_with_verbatim_key_covers_event_with_later_timestamp(tmp_path):
    task = restore_task(None, tmp_path)
    id = '{"order": 7}'
    task.propagator.add_erasures("t-1", [RemoteErasure(0, Tombstone(id.encode()), 5.0, {"t-0": 1})], 1)
    task.queues[0].add_record(0, encode_payload(make_events(1)[0] | {"id": id}), 10.0)
    task.process_records(lambda queue: True, 0.0, math.inf)
    assert task.processor.model.held_ids() == [] and task.propagator.erasure_logs["t-1"].erasure_results[0]


@pytest.mark.parametrize("restart_offset", [None, 1, 2, 3])
def test_topic_task_repeats_period_erasure_at_recorded_offset(restart_offset, tmp_path):
    def start_task(previous_task, end_offset):
        processor, state = restore_processor(previous_task, tmp_path)
        queues = [RecordQueue(TopicPartition("t", partition)) for partition in range(2)]
        end_offsets = {"t-0": end_offset, "t-1": 1}
        task = TopicTask(processor, queues, 10, state, lambda: end_offsets)
        task.resume_erasures(end_offsets)
        queues[1].add_record(0, encode_payload(make_erasure(**{"from": 0, "to": 100})), 1.0)
        return task

    task = start_task(None, 4)
    for offset, event in enumerate(make_events(6)):
        if offset == restart_offset:
            task = start_task(task, 6)
        task.queues[0].add_record(offset, encode_payload(event), 10.0 + offset)
        task.process_records(lambda queue: False, 0.0, math.inf)
        assert task.acknowledge_erasures({}) == (offset == 3)
    assert task.processor.model.held_ids() == ["e4", "e5"]
