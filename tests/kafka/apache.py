"""Fetch Apache Kafka through Maven, and run KRaft nodes on loopback. This needs Java 25 and `mvn`.

`python tests/kafka/apache.py [--nodes COUNT] COMMAND...` runs a command with KAFKA_BOOTSTRAP_SERVERS set to
the nodes' addresses. Without a command, the nodes run until Ctrl-C.
"""

import argparse
import itertools
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient
from filelock import FileLock

KAFKA_VERSION = "4.4.0"
MIN_JAVA_VERSION = 25
_SLF4J_VERSION = "2.0.20"
_CACHE_DIRECTORY = Path(__file__).resolve().parents[2] / ".kafka" / KAFKA_VERSION
_START_TIMEOUT_SECONDS = 120
_CLUSTER_ID = "c3RyZWFtc3ZtLXRlc3RzAA"

_ARTIFACTS = [
    ("org.apache.kafka", "kafka_2.13", KAFKA_VERSION),
    ("org.apache.kafka", "kafka-tools", KAFKA_VERSION),
    ("org.apache.kafka", "kafka-streams", KAFKA_VERSION),  # The benchmarks compare with Kafka Streams.
    ("org.slf4j", "slf4j-api", _SLF4J_VERSION),  # Kafka depends on 1.7, which cannot load a 2.0 logger.
    ("org.slf4j", "slf4j-simple", _SLF4J_VERSION),
]
_DEPENDENCY_TEMPLATE = (
    "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
)
_POM_TEMPLATE = """<project><modelVersion>4.0.0</modelVersion>
<groupId>streamsvm</groupId><artifactId>broker</artifactId><version>0</version>
<dependencies>{}</dependencies></project>"""

_BROKER_SETTINGS = {
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "listener.security.protocol.map": "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL",
    "inter.broker.listener.name": "PLAINTEXT",
    "auto.create.topics.enable": "false",
    "offsets.topic.num.partitions": 2,
    "transaction.state.log.num.partitions": 2,
    # Short timeouts and intervals, so that the failure and compaction tests take seconds.
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "group.consumer.min.session.timeout.ms": 1000,
    "group.consumer.session.timeout.ms": 3000,
    "group.consumer.min.heartbeat.interval.ms": 100,
    "group.consumer.heartbeat.interval.ms": 300,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 500,
    "log.cleaner.backoff.ms": 300,
    "log.cleaner.dedupe.buffer.size": 2**23,
    "log.initial.task.delay.ms": 0,
    "log.retention.check.interval.ms": 1000,
}
_MULTI_NODE_HEAP_MEGABYTES = 256
_MULTI_NODE_SETTINGS = {"broker.heartbeat.interval.ms": 500, "broker.session.timeout.ms": 4000}


@cache
def resolve_class_path():
    """Return the class path of Kafka's jars, and download them on first use."""
    _CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    class_path_file = _CACHE_DIRECTORY / "class-path"
    with FileLock(_CACHE_DIRECTORY / "lock"):
        if not class_path_file.exists():
            dependencies = "".join(_DEPENDENCY_TEMPLATE.format(*artifact) for artifact in _ARTIFACTS)
            (_CACHE_DIRECTORY / "pom.xml").write_text(_POM_TEMPLATE.format(dependencies))
            goal = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:build-classpath"
            subprocess.run(
                ["mvn", "-q", "-B", goal, f"-Dmdep.outputFile={class_path_file}"],
                cwd=_CACHE_DIRECTORY,
                check=True,
            )
    # The jars include two SLF4J providers. Keep slf4j-simple, which needs no configuration file.
    jars = class_path_file.read_text().strip().split(os.pathsep)
    return os.pathsep.join(jar for jar in jars if "log4j-slf4j" not in jar)


@cache
def check_java_version():
    """Raise OSError unless the `java` on PATH is at least `MIN_JAVA_VERSION`."""
    requirement = f"the Apache Kafka tests need Java {MIN_JAVA_VERSION} or newer"
    try:
        output = subprocess.run(["java", "-version"], capture_output=True, text=True).stderr
    except FileNotFoundError:
        raise OSError(f"{requirement}, but there is no `java` on PATH") from None
    match = re.search(r'version "(\d+)', output)
    if match is None or int(match[1]) < MIN_JAVA_VERSION:
        raise OSError(f"{requirement}, but `java -version` prints: {output.strip()}")


def build_java_command(main_class, *arguments, heap_megabytes=768):
    """Return the command line that runs `main_class` with Kafka's class path."""
    check_java_version()
    options = [f"-Xmx{heap_megabytes}m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
    options += ["-Djava.net.preferIPv4Stack=true", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
    return ["java", *options, "-cp", resolve_class_path(), main_class, *map(str, arguments)]


def _find_free_ports(count):
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


class KafkaNode:
    """One broker and controller process. It has a SASL_SSL listener if `settings` enable a SASL mechanism."""

    def __init__(self, directory, addresses, settings, **java_options):
        directory.mkdir()
        self.id = settings["node.id"]
        self.data_directory = directory / "data"
        self._log_path = directory / "broker.log"
        self._properties_path = directory / "server.properties"
        self._java_options = java_options
        controller_address, self.address, self.secure_address = addresses
        client_listeners = f"PLAINTEXT://{self.address}" + (
            f",SASL_SSL://{self.secure_address}" if "sasl.enabled.mechanisms" in settings else ""
        )
        settings = _BROKER_SETTINGS | settings
        settings["listeners"] = f"{client_listeners},CONTROLLER://{controller_address}"
        settings["advertised.listeners"] = client_listeners
        settings["log.dirs"] = self.data_directory
        self._properties_path.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        self.process = None

    def format_storage(self):
        """Replace the data directory with an empty one, as on a new disk. The node must be stopped."""
        shutil.rmtree(self.data_directory, ignore_errors=True)
        format_command = build_java_command(
            "kafka.tools.StorageTool", "format", "-t", _CLUSTER_ID, "-c", self._properties_path
        )
        subprocess.run(format_command, check=True, stdout=subprocess.DEVNULL)

    def spawn_process(self):
        command = build_java_command("kafka.Kafka", self._properties_path, **self._java_options)
        with self._log_path.open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def wait_for_brokers(self, node_ids):
        """Wait until this node's metadata lists the brokers with `node_ids`."""
        client = AdminClient(
            {"bootstrap.servers": self.address, "log_level": 0, "reconnect.backoff.max.ms": 200}
        )
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(KafkaException):
                if client.list_topics(timeout=1).brokers.keys() >= set(node_ids):
                    return
            time.sleep(0.05)
        raise OSError(f"Kafka did not start:\n{self._log_path.read_text()[-5000:]}")

    def start(self):
        self.spawn_process()
        self.wait_for_brokers([self.id])

    def stop(self):
        """Kill the process, as in a crash."""
        if self.process is not None:
            self.process.kill()
            self.process.wait()


@contextmanager
def run_cluster(n_nodes=3, settings=None):
    """Yield a list of running nodes. `settings` override the brokers' settings.

    The internal topics have up to three replicas. Other topics have one by default, as in Kafka's defaults.
    """
    addresses = [f"127.0.0.1:{port}" for port in _find_free_ports(3 * n_nodes)]
    addresses_by_id = dict(enumerate(itertools.batched(addresses, 3, strict=True), 1))
    n_replicas = min(n_nodes, 3)
    cluster_settings = {
        "controller.quorum.voters": ",".join(
            f"{node_id}@{controller_address}" for node_id, (controller_address, *_) in addresses_by_id.items()
        ),
        "offsets.topic.replication.factor": n_replicas,
        "transaction.state.log.replication.factor": n_replicas,
        "transaction.state.log.min.isr": (n_replicas + 1) // 2,
        **(_MULTI_NODE_SETTINGS if n_nodes > 1 else {}),
        **(settings or {}),
    }
    java_options = {"heap_megabytes": _MULTI_NODE_HEAP_MEGABYTES} if n_nodes > 1 else {}
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        nodes = []
        for node_id, node_addresses in addresses_by_id.items():
            node_settings = cluster_settings | {"node.id": node_id}
            node = KafkaNode(Path(directory, str(node_id)), node_addresses, node_settings, **java_options)
            stack.callback(node.stop)
            node.format_storage()
            node.spawn_process()  # No node is ready until a majority of the controllers is running.
            nodes.append(node)
        for node in nodes:
            node.wait_for_brokers(addresses_by_id)
        yield nodes


@contextmanager
def run_node(settings=None):
    """Yield the node of a single-node cluster."""
    with run_cluster(1, settings) as [node]:
        yield node


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1, choices=range(1, 6), help="the number of nodes")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM must also stop the nodes.
    with run_cluster(arguments.nodes) as nodes, suppress(KeyboardInterrupt):
        addresses = ",".join(node.address for node in nodes)
        if arguments.command:
            environment = os.environ | {"KAFKA_BOOTSTRAP_SERVERS": addresses}
            return subprocess.run(arguments.command, env=environment).returncode
        print(f"KAFKA_BOOTSTRAP_SERVERS={addresses}", flush=True)
        return nodes[0].process.wait()


if __name__ == "__main__":
    sys.exit(main())
