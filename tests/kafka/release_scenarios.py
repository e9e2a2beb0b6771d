"""Scenarios that release 0.2.0 (commit 36e0a0a) started and that every later version must resume.

`python -m tests.kafka.release_scenarios CHECKOUT` regenerates `tests/kafka/stored`. It runs only the command
line of the release in the directory CHECKOUT. Each scenario has two phases:

1. The release processes the first messages, and its state is stored as the fixture.
2. The release resumes from that state on a new broker, and its results are stored in `expected.json`.

The tests repeat phase 2 with the current code.
"""

import base64
import csv
import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import uuid
import zlib
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from confluent_kafka import Producer

from streamsvm.testing.broker import Broker, open_broker
from tests.consumers import make_events
from tests.kafka.apache import run_node
from tests.kafka.processes import wait_for_result

STORED_DIRECTORY = Path(__file__).with_name("stored")
EVENT_TOPIC, OUTPUT_TOPIC, DEAD_LETTER_TOPIC, STATE_TOPIC = "events", "replies", "dead-letters", "state"
N_PARTITIONS = 4

_OPTIONS = {
    "classification": "--model svc --param window=40 --target y --owner user --alert-rate 0.2 --explain",
    "regression": "--model svr --param window=40 --param max_age=100000 --time t --target y",
    "one_class": "--model oneclasssvm --param window=40 --warm-up 20 --quantile 0.9 --adapt-after 5",
    "detection": "--model autodetector --param window=60 --warm-up 20 --quantile 0.9",
    "auto_classification": "--model autosvc --param window=40 --target y",
}
RUN_SCENARIOS = list(_OPTIONS)
CONSUMER_SCENARIOS = ["classification", "regression", "one_class", "detection"]
# This consumer is killed while its erasure watermarks still list an applied erasure.
KILLED_SCENARIO = "one_class"

_START_SECONDS = 1_700_000_000
_LABEL_LAG = 4  # The number of events between an event and its label.
_ERASURE_INDICES = (45, 95, 125)
_FIRST_BATCH, _SECOND_BATCH, _THIRD_BATCH = range(70), range(70, 100), range(100, 150)
JOURNAL_BATCH = range(70, 95)  # It has no erasure, which would force a checkpoint.
_HEADER_PREFIX = struct.Struct("<8sIQ")  # The magic bytes, the format version and the header's length.
_TIMEOUT_SECONDS = 60


def make_rows(scenario):
    """Return the 150 rows of a scenario, each with its target if the scenario has one."""
    rows = []
    for index, event in enumerate(make_events(_THIRD_BATCH.stop)):
        row = {"id": event["id"], "a": round(event["a"], 3), "b": round(event["b"], 3)}
        row["color"] = ("red", "green", "blue")[index % 3]
        if scenario == "classification":
            row["user"] = f"user{index % 11}"
        if scenario.endswith("classification"):
            row["y"] = event["y"]
        elif scenario == "regression":
            row |= {"t": _START_SECONDS + index, "y": round(row["a"] * row["b"] + row["a"], 3)}
        rows.append(row)
    return rows


def make_messages(scenario, batch):
    """Return the events with the indices in `batch`, with delayed labels, erasures and invalid messages."""
    rows, messages = make_rows(scenario), []
    for index in batch:
        row = rows[index]
        if index % 20 == 10:
            messages += ["{broken", {"_op": "unknown", "id": "e0"}]
        if index in _ERASURE_INDICES and "user" in row:
            messages.append({"_op": "forget", "user": rows[index - 9]["user"]})
        elif index in _ERASURE_INDICES:
            messages.append({"_op": "forget", "id": rows[index - 9]["id"]})
        if "y" in row and index >= _LABEL_LAG:
            messages.append({name: rows[index - _LABEL_LAG][name] for name in ("id", "y")})
        messages.append({name: value for name, value in row.items() if name != "y"})
    return messages


def read_header(checkpoint):
    """Parse the JSON header of a checkpoint's bytes, as docs/checkpoints.md describes it."""
    length = _HEADER_PREFIX.unpack_from(checkpoint)[2]
    return json.loads(checkpoint[_HEADER_PREFIX.size :][:length])


def read_records(path):
    """Return the (partition, key, value) records of a state topic that `_dump_records` wrote."""
    return [
        (partition, key.encode(), None if value is None else zlib.decompress(base64.b64decode(value)))
        for partition, key, value in json.loads(path.read_text())
    ]


def _dump_records(broker, path):
    """Write the state topic as compaction leaves it: the last record of each key, in offset order."""
    records = {}
    for message in broker.read_messages(STATE_TOPIC):
        key, value = (message.partition(), message.key().decode()), message.value()
        records.pop(key, None)
        records[key] = None if value is None else base64.b64encode(zlib.compress(value)).decode()
    _write_json(path, [[*key, value] for key, value in records.items()])


def _write_json(path, value):
    path.write_text(json.dumps(value) + "\n")


def _create_topics(broker):
    for topic in (EVENT_TOPIC, OUTPUT_TOPIC, DEAD_LETTER_TOPIC):
        broker.create_topic(topic, N_PARTITIONS, {"retention.ms": -1})  # The timestamps are years old.


def _send_batch(broker, scenario, batch):
    timestamp = 1000 * (_START_SECONDS + 100 * batch.start)
    broker.send_messages(EVENT_TOPIC, make_messages(scenario, batch), timestamp=timestamp)


def _read_replies(broker, topic):
    return {reply["key"]: reply for reply in map(json.loads, broker.read_values(topic))}


def _build_consume_arguments(broker, scenario, directory, state_directory=None):
    config = directory / "kafka.properties"
    config.write_text("group.protocol=consumer")
    if state_directory is None:
        state = ["--state-topic", STATE_TOPIC, "--group", "group"]
    else:
        state = ["--state", state_directory, "--group", uuid.uuid4().hex]
    arguments = ["consume", "--brokers", broker.address, "--topic", EVENT_TOPIC, "--kafka-config", config]
    arguments += ["--output-topic", OUTPUT_TOPIC, "--dead-letter-topic", DEAD_LETTER_TOPIC, *state]
    return [*map(str, arguments), "--id", "id", "--json", *_OPTIONS[scenario].split()]


def _collect_results(broker, stdout):
    return {
        "summary": json.loads(stdout),
        "replies": _read_replies(broker, OUTPUT_TOPIC),
        "dead_letters": _read_replies(broker, DEAD_LETTER_TOPIC),
    }


def resume_from_files(run_command, broker, scenario, directory):
    """Resume a consumer from its stored files, on a new mock broker, and return its results.

    `run_command` takes the arguments of `streamsvm` and returns its standard output.
    """
    state_directory = directory / "resumed"
    shutil.copytree(STORED_DIRECTORY / f"consume_{scenario}" / "state", state_directory)
    _create_topics(broker)
    for batch in (_FIRST_BATCH, _SECOND_BATCH, _THIRD_BATCH):
        _send_batch(broker, scenario, batch)
    arguments = _build_consume_arguments(broker, scenario, directory, state_directory)
    results = _collect_results(broker, run_command([*arguments, "--stop-at-end"]))
    return results | {"extra": read_header((state_directory / f"{EVENT_TOPIC}-0.svm").read_bytes())["extra"]}


def resume_from_state_topic(run_command, broker, directory):
    """Resume a consumer from the stored records, on a new Apache Kafka cluster, and return its results."""
    _create_topics(broker)
    broker.create_topic(STATE_TOPIC, N_PARTITIONS + 1, {"cleanup.policy": "compact"})
    producer = Producer({"bootstrap.servers": broker.address, "enable.idempotence": True})
    for partition, key, value in read_records(STORED_DIRECTORY / "state_topic" / "records.json"):
        producer.produce(STATE_TOPIC, value, key, partition)
    assert producer.flush(_TIMEOUT_SECONDS) == 0
    _send_batch(broker, "classification", _THIRD_BATCH)
    arguments = _build_consume_arguments(broker, "classification", directory)
    # In this cluster the event topic has another id, so --allow-gaps reads it from its start.
    return _collect_results(broker, run_command([*arguments, "--stop-at-end", "--allow-gaps"]))


def _write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)


def resume_run(run_command, scenario, directory):
    """Resume `streamsvm run` from its stored checkpoint, and return its results."""
    source = _write_rows(directory / "later.jsonl", make_rows(scenario)[_THIRD_BATCH.start :])
    stored = STORED_DIRECTORY / f"run_{scenario}" / "model.svm"
    checkpoint, predictions = directory / "resumed.svm", directory / "predictions.csv"
    options = ["--from", stored, "--checkpoint", checkpoint, "--predictions", predictions, "--json"]
    summary = json.loads(run_command(["run", source, *map(str, options)]))
    return {
        "summary": summary,
        "predictions": list(csv.reader(predictions.read_text().splitlines())),
        "extra": read_header(checkpoint.read_bytes())["extra"],
    }


@contextmanager
def _start_release(checkout, arguments):
    command = [sys.executable, "-m", "streamsvm", *arguments]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    with subprocess.Popen(command, cwd=checkout, env=environment, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def _run_release(checkout, arguments):
    with _start_release(checkout, arguments) as process:
        stdout, _ = process.communicate()
        assert process.returncode == 0, arguments
    return stdout


def _wait_for_last_reply(broker, batch):
    last_id = f"e{batch[-1]}"
    wait_for_result(
        lambda: last_id in [reply.get("id") for reply in _read_replies(broker, OUTPUT_TOPIC).values()]
    )


def _generate_run(checkout, scenario, output_directory, directory):
    source = _write_rows(directory / "first.jsonl", make_rows(scenario)[: _THIRD_BATCH.start])
    options = ["--id", "id", "--checkpoint", str(output_directory / "model.svm")]
    options += ["--predictions", str(directory / "first.csv")]
    _run_release(checkout, ["run", source, *options, *_OPTIONS[scenario].split()])
    return resume_run(partial(_run_release, checkout), scenario, directory)


def _generate_files(checkout, scenario, output_directory, directory):
    """Store the files of a consumer whose second erasure is still in progress."""
    state_directory = output_directory / "state"
    with open_broker() as broker:
        _create_topics(broker)
        build_arguments = partial(_build_consume_arguments, broker, scenario, directory, state_directory)
        _send_batch(broker, scenario, _FIRST_BATCH)
        _run_release(checkout, [*build_arguments(), "--stop-at-end"])
        _send_batch(broker, scenario, _SECOND_BATCH)
        if scenario == KILLED_SCENARIO:
            with _start_release(checkout, [*build_arguments(), "--checkpoint-every", "1000"]):
                wait_for_result(
                    lambda: (
                        sum("erased" in reply for reply in _read_replies(broker, OUTPUT_TOPIC).values()) == 2
                    )
                )
            for path in state_directory.glob(".*"):  # Lock files and temporary files.
                path.unlink()
        else:  # The other partitions never apply the erasure, so it stays unacknowledged.
            with _start_release(checkout, [*build_arguments(), "--erase-every", "1e10"]) as process:
                _wait_for_last_reply(broker, _SECOND_BATCH)
                process.terminate()
                assert process.wait() == 0
    with open_broker() as broker:
        return resume_from_files(partial(_run_release, checkout), broker, scenario, directory)


def _generate_state_topic(checkout, output_directory, directory):
    """Store a checkpoint and the journal after it. The mock broker cannot hold a state topic."""
    with run_node() as node:
        broker = Broker(node.address)
        _create_topics(broker)
        arguments = _build_consume_arguments(broker, "classification", directory)
        _send_batch(broker, "classification", _FIRST_BATCH)
        _run_release(checkout, [*arguments, "--stop-at-end"])
        _send_batch(broker, "classification", JOURNAL_BATCH)
        with _start_release(checkout, [*arguments, "--checkpoint-every", "1000"]):
            _wait_for_last_reply(broker, JOURNAL_BATCH)
        _dump_records(broker, output_directory / "records.json")
    with run_node() as node:
        return resume_from_state_topic(partial(_run_release, checkout), Broker(node.address), directory)


def generate_fixtures(checkout, names):
    """Write the fixtures in `names`, or all of them if `names` is empty, with the release in `checkout`."""
    generators = {f"run_{name}": partial(_generate_run, checkout, name) for name in RUN_SCENARIOS}
    generators |= {f"consume_{name}": partial(_generate_files, checkout, name) for name in CONSUMER_SCENARIOS}
    generators["state_topic"] = partial(_generate_state_topic, checkout)
    for name in names or generators:
        output_directory = STORED_DIRECTORY / name
        shutil.rmtree(output_directory, ignore_errors=True)
        output_directory.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as directory:
            results = generators[name](output_directory, Path(directory))
        _write_json(output_directory / "expected.json", results)


if __name__ == "__main__":
    generate_fixtures(Path(sys.argv[1]).resolve(), sys.argv[2:])
