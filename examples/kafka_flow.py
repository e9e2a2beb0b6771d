"""Run the Kafka consumer through predictions, delayed labels, a restart, a correction and an erasure.

Run `python examples/kafka_flow.py`. It starts its own broker, unless KAFKA_BOOTSTRAP_SERVERS is set.
"""

import json
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

from river import datasets

import streamsvm
from streamsvm.testing.broker import Broker, open_broker

TOPIC_PREFIX = f"flow-{uuid.uuid4().hex[:8]}"
VISITS, LABELS, PREDICTIONS, DEAD_LETTERS = (
    f"{TOPIC_PREFIX}-{suffix}" for suffix in ("visits", "labels", "out", "dead")
)


def run_consumer(broker: Broker, state_directory: str) -> dict:
    """Run the consumer to the end of its topics, and return its result."""
    command = [
        sys.executable,
        "-m",
        "streamsvm",
        "consume",
        "--brokers",
        broker.address,
        "--state",
        state_directory,
    ]
    command += ["--topic", VISITS, "--label-topic", LABELS, "--target", "phishing", "--id", "visit"]
    command += ["--output-topic", PREDICTIONS, "--dead-letter-topic", DEAD_LETTERS, "--model", "svc"]
    # The checkpoints store the offsets, so even a new consumer group resumes where the last one stopped.
    command += ["--group", uuid.uuid4().hex, "--stop-at-end", "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    rows = list(datasets.Phishing().take(600))
    visits = [{"visit": f"v{index}", **x} for index, (x, _) in enumerate(rows)]
    labels = [{"visit": f"v{index}", "phishing": y} for index, (_, y) in enumerate(rows)]

    with open_broker() as broker, tempfile.TemporaryDirectory() as state_directory:
        for topic in (VISITS, LABELS, PREDICTIONS, DEAD_LETTERS):
            broker.create_topic(topic)
        print("400 visits arrive, and the labels of the first 300.")
        broker.send_messages(VISITS, visits[:400])
        broker.send_messages(LABELS, labels[:300])
        result = run_consumer(broker, state_directory)
        print(f"  learned: {result['n_samples']}, waiting for a label: {result['waiting']}")

        print("While it is stopped: 200 visits, the other labels, a correction, an erasure, invalid JSON.")
        broker.send_messages(VISITS, [*visits[400:], "not JSON"])
        correction = {"_op": "relabel", "visit": "v3", "phishing": not labels[3]["phishing"]}
        broker.send_messages(LABELS, [*labels[300:], correction, {"_op": "forget", "visit": "v7"}])
        result = run_consumer(broker, state_directory)
        print(f"  learned: {result['n_samples']}, waiting for a label: {result['waiting']}")
        print(f"  KKT violation: {result['kkt_violation']:.1e}")

        replies = list(map(json.loads, broker.read_values(PREDICTIONS)))
        predicted = {reply["id"]: reply["prediction"] for reply in replies if "prediction" in reply}
        correct_count = sum(predicted[label["visit"]] == label["phishing"] for label in labels[400:])
        print(f"predictions: {len(predicted)}; correct after the restart: {correct_count} of 200")
        print("erased:", *(reply["id"] for reply in replies if "erased" in reply))
        print("dead letters:", *(json.loads(letter)["reason"] for letter in broker.read_values(DEAD_LETTERS)))
        print("v7 is held:", "v7" in streamsvm.load(Path(state_directory, f"{VISITS}-0.svm")).held_ids())


if __name__ == "__main__":
    main()
