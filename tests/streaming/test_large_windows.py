"""The consumer's work that would otherwise grow with the window: rebuilds, checkpoints and batches."""

import datetime
import math
from types import SimpleNamespace

import numpy as np
import pytest

from streamsvm import SVC
from streamsvm.core import SparseRows
from streamsvm.models.base import read_held_samples
from streamsvm.preprocessing.columns import MISSING_KEY, ColumnTable, decode_rows
from streamsvm.preprocessing.type_examples import select_type_examples
from streamsvm.streaming.consumer import checkpointing
from streamsvm.streaming.consumer.checkpointing import CheckpointedProcessor, CheckpointScheduler
from streamsvm.streaming.consumer.schema_inference import infer_field_types
from streamsvm.streaming.consuming import consume
from streamsvm.streaming.kafka.clients import TopicPartition
from streamsvm.streaming.kafka.fetcher import RecordQueue
from streamsvm.streaming.kafka.task import PartitionTask

RARE_FEATURES = [
    {"mixed": 2.0},
    {"mixed": "high"},
    {"missing": math.nan},
    {"date": datetime.datetime(2020, 5, 17, 8)},
    {"date_or_number": datetime.datetime(2021, 1, 3)},
    {"date_or_number": 4.0},
    {"text": "one two three four five six"},
    {"vector": [0.0, 2.0]},
    {"number": 3.0},
]


def make_processor(messages=(), **options):
    return consume(messages, SVC(), target="y", id="id", **options)


@pytest.mark.parametrize("n_latest", [0, 5])
def test_limited_samples_show_field_types_of_all_samples(n_latest):
    model = SVC()
    for index in range(100):
        rare_features = RARE_FEATURES[index // 10] if index % 10 == 3 and index < 90 else {}
        model.learn_one({"a": index + 1.0, "category": f"level{index}", **rare_features}, index % 2)
    all_samples, all_labels = read_held_samples(model)
    samples, labels = read_held_samples(model, n_latest)
    assert labels == all_labels and len(samples) < 20
    assert samples[len(samples) - n_latest :] == all_samples[100 - n_latest :]
    assert infer_field_types(samples) == infer_field_types(all_samples)
    assert infer_field_types(samples)["mixed"] == "either"


def test_missing_value_indicator_is_not_an_example_of_text():
    table = ColumnTable(["a", MISSING_KEY, "high"], [-1, 0, 0])
    rows = SparseRows([0, 1, 2, 4], [2, 0, 0, 1], [1.0, 5.0, math.nan, 1.0])
    assert decode_rows(table, rows) == [{"a": "high"}, {"a": 5.0}, {"a": None}]
    assert select_type_examples(table, rows).tolist() == [0, 1]


def test_erasure_sets_alert_threshold_from_newest_samples():
    X = np.random.default_rng(0).normal(size=(700, 2)).tolist()
    events = [{"id": index, "a": a, "b": b, "y": a + b > 1} for index, (a, b) in enumerate(X)]
    processor = make_processor([*events, {"_op": "forget", "id": 0}], alert_rate=0.1)
    expected = [processor.model.predict_proba_one({"a": a, "b": b})[True] for a, b in X[-500:]]
    assert list(processor.evaluator.task_output._budget.history.values) == pytest.approx(expected)


def test_scheduler_alternates_slow_checkpoints_with_processing(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = clock.time = lambda: clock.now
    monkeypatch.setattr(checkpointing, "time", clock)
    scheduler, saved_indices = CheckpointScheduler(), []
    tasks = [CheckpointedProcessor(make_processor(), 10) for _ in range(4)]
    for second in range(60):
        clock.now += 1
        for task in tasks:
            task.processor.next_offsets["events"] = second
        for task in scheduler.select_due(tasks):
            with scheduler.time_checkpoint():
                clock.now += 5
                task.mark_saved()
            saved_indices.append(tasks.index(task))
    assert saved_indices == [0, 1, 2, 3] * 2 + [0, 1, 2]
    tasks[1].processor.needs_checkpoint = True  # As after an erasure, which never waits.
    assert scheduler.select_due(tasks) == [tasks[1]]


def test_records_after_deadline_stay_queued():
    queue = RecordQueue(TopicPartition("events", 0))
    for offset in range(5):
        queue.add_record(offset, {"a": offset, "y": offset % 2}, 1.0)
    queue.mark_end(5)
    task = PartitionTask(0, make_processor(), [queue], 10, {"topic_ids": {}, "first_count": 1})
    assert task.process_records(lambda queue: False, math.inf, deadline=0) == 1
    assert task.processor.next_offsets == {"events-0": 1} and not task.is_finished
    assert task.process_records(lambda queue: False, math.inf, deadline=math.inf) == 4
    assert task.is_finished
