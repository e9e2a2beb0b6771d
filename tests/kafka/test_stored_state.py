"""State that release 0.2.0 stored opens, resumes with its recorded results, and keeps its keys."""

import json
import zlib
from contextlib import suppress

import pytest
from click.testing import CliRunner

from streamsvm.cli import main
from streamsvm.streaming.consumer.payloads import encode_payload
from streamsvm.streaming.consumer.processor import MessageProcessor
from streamsvm.streaming.kafka.clients import TopicPartition
from streamsvm.streaming.kafka.erasure import ErasureWatermark
from streamsvm.streaming.kafka.fetcher import QueuedRecord, RecordQueue
from streamsvm.streaming.kafka.state.changelog_records import (
    _ChangelogTailReader,
    encode_journal,
    replay_journal,
)
from tests.kafka.release_scenarios import (
    CONSUMER_SCENARIOS,
    EVENT_TOPIC,
    JOURNAL_BATCH,
    KILLED_SCENARIO,
    N_PARTITIONS,
    RUN_SCENARIOS,
    STATE_TOPIC,
    STORED_DIRECTORY,
    make_messages,
    read_header,
    read_records,
    resume_from_files,
    resume_from_state_topic,
    resume_run,
)

# Only the type of these values is compared: durations, and the wording of messages.
VARIABLE_KEYS = {"seconds", "rows_per_second", "reason"}
# A detector's keys that release 0.2.0 lacks, and those that the keys "rows_seen" and "series" replace.
UNSHARED_KEYS = {"incident", "incidents", "rows_seen", "series", "counters", "episode"}
# The keys that it lacks for erasures, including the time of a pending sample.
UNSHARED_KEYS |= {"unmatched_labels", "has_erased", "end_offsets", "repeats", "t"}
UNSHARED_KEYS |= {"drifted_features"}


def run_command(arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def assert_same_data(actual, expected, path="results"):
    """Assert equal keys, lengths and values at every depth. Floats agree to the solver's tolerance."""
    if isinstance(expected, dict):
        expected = {key: value for key, value in expected.items() if key not in UNSHARED_KEYS}
        assert actual.keys() - UNSHARED_KEYS == expected.keys(), path
        for key, value in expected.items():
            if key in VARIABLE_KEYS:
                assert type(actual[key]) is type(value), f"{path}.{key}"
            elif key == "loss":  # A sum of floats in fixed point.
                assert actual[key] == pytest.approx(value, rel=1e-4) and type(actual[key]) is int, path
            else:
                assert_same_data(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_same_data(actual[index], value, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-4, nan_ok=True), path
    else:
        assert actual == expected and type(actual) is type(expected), path


def read_expected(name):
    return json.loads((STORED_DIRECTORY / name / "expected.json").read_text())


def parse_cell(text):
    with suppress(ValueError):
        return json.loads(text)
    return text


def read_stored_partition(state_partition):
    """Return the manifest, the state and the records that the fixture holds for `state_partition`."""
    records = read_records(STORED_DIRECTORY / "state_topic" / "records.json")
    records = [(key, value) for partition, key, value in records if partition == state_partition]
    reader = _ChangelogTailReader(TopicPartition(STATE_TOPIC, state_partition), len(records))
    for key, value in records:
        reader.add_record(key, value)
    return *reader.assemble_state(), dict(records)


@pytest.mark.usefixtures("released_ensemble_rules")
@pytest.mark.parametrize("scenario", RUN_SCENARIOS)
def test_run_resumes_from_released_checkpoint(scenario, tmp_path):
    actual, expected = resume_run(run_command, scenario, tmp_path), read_expected(f"run_{scenario}")
    if actual["predictions"][0][-1] == "incident":
        actual["predictions"] = [row[:-1] for row in actual["predictions"]]
    for results in (actual, expected):
        results["predictions"] = [list(map(parse_cell, row)) for row in results["predictions"]]
    assert_same_data(actual, expected)


@pytest.mark.parametrize("scenario", CONSUMER_SCENARIOS)
def test_consumer_resumes_from_released_files(scenario, kafka_with_mock_broker, tmp_path):
    expected = read_expected(f"consume_{scenario}")
    assert any("erased" in reply for reply in expected["replies"].values()) and expected["dead_letters"]
    assert_same_data(
        resume_from_files(run_command, kafka_with_mock_broker.broker, scenario, tmp_path), expected
    )


def test_consumer_resumes_from_released_state_topic(node, broker, tmp_path):
    assert_same_data(resume_from_state_topic(run_command, broker, tmp_path), read_expected("state_topic"))


@pytest.mark.parametrize("partition", range(N_PARTITIONS))
def test_released_watermark_is_rewritten_unchanged(partition):
    path = STORED_DIRECTORY / f"consume_{KILLED_SCENARIO}/state/{EVENT_TOPIC}-{partition}.svm.receipt"
    watermark = ErasureWatermark.from_bytes(path.read_bytes(), path)
    assert watermark.initial_partition_count == N_PARTITIONS
    assert watermark.erasure_results.get(f"{EVENT_TOPIC}-0") == (None if partition == 0 else {106: False})
    assert zlib.decompress(watermark.to_bytes()) == zlib.decompress(path.read_bytes())


def test_next_checkpoint_supersedes_every_released_state_topic_record():
    manifest, stored, records = read_stored_partition(1)
    assert read_header(stored.checkpoint.data)["extra"]["consumer"]["waiting"] and stored.journal
    assert stored.checkpoint.data == records[b"checkpoint/0"]
    new_manifest, new_records = manifest.replace_checkpoint([b"replacement"])
    live_records = {key: value for key, value in (records | dict(new_records)).items() if value}
    assert live_records.keys() == {b"checkpoint/0", b"index/0", b"head"}
    assert new_manifest.assemble_state(live_records, "state")[1].checkpoint.data == b"replacement"


def test_released_journal_is_replayed_and_rewritten_unchanged():
    _, stored, _ = read_stored_partition(1)
    queue, replayed = RecordQueue(TopicPartition(EVENT_TOPIC, 0)), []

    class RecordingProcessor(MessageProcessor):
        def __init__(self):
            pass

        def handle_message(self, source, offset, value, timestamp, is_label=False, key=None):
            assert (source, is_label) == (f"{EVENT_TOPIC}-0", False)
            replayed.append((queue, QueuedRecord(timestamp, 0.0, offset, value, timestamp, key)))

    replay_journal(stored.journal, RecordingProcessor(), [queue])
    expected = [encode_payload(message) for message in make_messages("classification", JOURNAL_BATCH)]
    assert [record.value for _, record in replayed] == expected
    assert encode_journal(replayed) == stored.journal
