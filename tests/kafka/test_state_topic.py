"""The state topic: its journal, chunked checkpoints, compaction and configuration."""

import json
import random
import signal

import pytest
from click.testing import CliRunner
from confluent_kafka.admin import AdminClient, ConfigResource, ResourceType

from streamsvm.cli import main
from streamsvm.streaming.kafka.state.changelog_store import ChangelogStateStore
from tests.cli.test_cli import read_csv_column
from tests.consumers import make_events, make_mixed_messages
from tests.kafka.processes import wait_for_result


def get_state_topic_config(kafka):
    resource = ConfigResource(ResourceType.TOPIC, kafka.state_topic)
    client = AdminClient({"bootstrap.servers": kafka.broker.address})
    return {
        name: entry.value for name, entry in client.describe_configs([resource])[resource].result().items()
    }


def test_restart_replays_journal(kafka_with_state_topic):
    kafka = kafka_with_state_topic
    messages = [message for message in make_mixed_messages(200, 0) if "forget" not in str(message)]
    consumer = kafka.start_consumer("--checkpoint-every", 1000)
    consumer.wait_until(lambda: "took the partitions" in consumer.log)
    for batch in (messages[:100], messages[100:300]):
        kafka.send_events(batch)
    last_reply_key = f"{kafka.event_topic}-0-{max(index for index in range(300) if 'a' in messages[index])}"
    consumer.wait_until(lambda: last_reply_key in kafka.read_replies())
    consumer.process.kill()
    assert kafka.load_model().n_samples == 0  # The only checkpoint is the initial, empty one.
    kafka.send_events(messages[300:])
    assert kafka.start_bounded_consumer(model=()).wait_for_summary()["handled"] <= len(messages) - 298
    kafka.assert_matches_uninterrupted_run()


def test_large_checkpoint_is_chunked_and_readable_by_inspect_and_predict(kafka_with_state_topic, tmp_path):
    kafka = kafka_with_state_topic
    rng = random.Random(0)
    wide_events = [
        {"id": index, "y": index % 2, **{f"x{column}": rng.gauss(index % 2, 1) for column in range(800)}}
        for index in range(300)
    ]
    kafka.send_events(wide_events, 2)
    kafka.start_bounded_consumer(model=("--model", "svc")).wait_for_summary()
    sizes = [len(message.value() or b"") for message in kafka.broker.read_messages(kafka.state_topic)]
    assert sum(sizes) > 2 * 2**20 and max(sizes) < 1_000_000
    inspected = CliRunner().invoke(main, ["inspect", kafka.get_checkpoint_address(2), "--json"])
    assert json.loads(inspected.stdout)["n_samples"] == 300
    (tmp_path / "new.jsonl").write_text("\n".join(map(json.dumps, wide_events[:4])))
    predicted = CliRunner().invoke(
        main, ["predict", kafka.get_checkpoint_address(2), str(tmp_path / "new.jsonl")]
    )
    assert read_csv_column(predicted.stdout, "prediction") == ["0", "1", "0", "1"]
    assert (
        "no checkpoint of partition 9"
        in CliRunner().invoke(main, ["inspect", kafka.get_checkpoint_address(9)]).stderr
    )


def is_sample_on_disk(kafka, node):
    """Return whether a segment of the state topic contains the id "alice"."""
    try:
        return any(
            b"alice" in segment_path.read_bytes()
            for segment_path in node.data_directory.glob(f"{kafka.state_topic}-*/*.log")
        )
    except FileNotFoundError:  # The log cleaner has just replaced a segment.
        return True


def test_compaction_removes_erased_sample_from_broker_disk(kafka_with_state_topic, node):
    kafka = kafka_with_state_topic
    consumer = kafka.start_consumer("--erase-within", 4, "--checkpoint-every", 1)
    kafka.send_events([*make_events(10), {"id": "alice", "a": 1, "b": 2, "y": "in"}], 1)
    consumer.wait_until(lambda: len(kafka.read_replies()) == 11 and is_sample_on_disk(kafka, node))
    kafka.send_events([{"_op": "forget", "id": "alice"}])
    consumer.wait_until(kafka.read_acknowledgements)
    wait_for_result(lambda: not is_sample_on_disk(kafka, node))
    assert (
        consumer.stop()["n_samples"] == kafka.start_bounded_consumer().wait_for_summary()["n_samples"] == 10
    )
    topic_config = get_state_topic_config(kafka)
    assert (topic_config["cleanup.policy"], topic_config["max.compaction.lag.ms"]) == ("compact", "2000")


def test_clean_stop_after_erasure_closes_last_segment(kafka_with_state_topic, node):
    kafka = kafka_with_state_topic
    # With this ratio a closed segment is compacted at once, although none closes by age for 30 minutes.
    topic_config = {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": 0, "segment.ms": 10**8}
    kafka.broker.create_topic(kafka.state_topic, 5, topic_config)
    kafka.send_events([*make_events(10), {"id": "alice", "a": 1, "b": 2, "y": "in"}], 1)
    kafka.start_bounded_consumer().wait_for_summary()
    assert is_sample_on_disk(kafka, node)
    kafka.send_events([{"_op": "forget", "id": "alice"}])
    kafka.start_bounded_consumer().wait_for_summary()
    wait_for_result(lambda: not is_sample_on_disk(kafka, node))
    assert get_state_topic_config(kafka)["segment.ms"] == str(10**8)
    assert kafka.start_bounded_consumer().wait_for_summary()["n_samples"] == 10


@pytest.mark.long
def test_restart_resets_segment_duration_after_crash_during_shutdown(kafka_with_state_topic):
    kafka = kafka_with_state_topic
    kafka.send_events([{"_op": "forget", "id": "alice"}])
    consumer = kafka.start_bounded_consumer(kill_at=(ChangelogStateStore._write_roll_records, 1))
    assert consumer.wait() == -signal.SIGKILL
    assert int(get_state_topic_config(kafka)["segment.ms"]) < 1000
    kafka.start_bounded_consumer().wait_for_summary()
    wait_for_result(lambda: get_state_topic_config(kafka)["segment.ms"] == str(7 * 86_400_000))


def test_existing_state_topic_gets_partitions_and_max_compaction_lag(kafka_with_state_topic):
    kafka_with_state_topic.broker.create_topic(
        kafka_with_state_topic.state_topic, 1, {"cleanup.policy": "compact"}
    )
    assert len(kafka_with_state_topic.start_bounded_consumer().wait_for_summary()["partitions"]) == 4
    assert get_state_topic_config(kafka_with_state_topic)["max.compaction.lag.ms"] == "1800000"


@pytest.mark.parametrize("policy", ["delete", "compact,delete"])
def test_state_topic_with_delete_policy_is_rejected(kafka_with_state_topic, policy):
    kafka_with_state_topic.broker.create_topic(
        kafka_with_state_topic.state_topic, 5, {"cleanup.policy": policy}
    )
    assert "it must be compact" in kafka_with_state_topic.start_bounded_consumer().wait_for_error()


def test_state_topic_rejects_other_group_other_model_and_state_directory(kafka_with_state_topic):
    kafka = kafka_with_state_topic
    kafka.send_events(make_events(5))
    kafka.start_bounded_consumer().wait_for_summary()
    assert "a state topic of their own" in kafka.start_bounded_consumer(group="another").wait_for_error()
    assert "model='svc', not 'svr'" in kafka.start_bounded_consumer(model=("--model", "svr")).wait_for_error()
    assert (
        "exactly one of --state-topic"
        in kafka.start_bounded_consumer("--state", kafka.state_directory).wait_for_error()
    )


def test_unsatisfiable_state_replicas_is_rejected(kafka_with_state_topic):
    kafka = kafka_with_state_topic
    assert "cannot create the state topic" in kafka.start_consumer("--state-replicas", 3).wait_for_error()
    kafka.broker.create_topic(kafka.state_topic, 5, {"cleanup.policy": "compact"})
    error = kafka.start_consumer("--state-replicas", 3).wait_for_error()
    assert "has replication factor 1, but --state-replicas is 3" in error
