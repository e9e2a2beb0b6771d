"""Consumers and readers whose permissions are limited to the manual's table, or lack one of its rows."""

import json

import pytest
from click.testing import CliRunner
from confluent_kafka.admin import AclOperation

from streamsvm.cli import main
from tests.cli.test_cli import read_csv_column
from tests.consumers import make_events
from tests.kafka.acls import list_resources, read_documented_permissions
from tests.kafka.fixture import SVC_OPTIONS
from tests.kafka.processes import ConsumerProcess

PERMISSIONS = read_documented_permissions()
READ_PERMISSIONS = [("Input topics", "Read"), ("Group", "Read")]


@pytest.mark.long
@pytest.mark.parametrize(("resource", "operation"), PERMISSIONS)
def test_each_missing_permission_is_error_that_names_resource(
    kafka_with_state_topic, principal, resource, operation
):
    kafka = kafka_with_state_topic
    if operation != "Create":  # The consumer must add partitions, and lower the compaction lag.
        kafka.broker.create_topic(kafka.state_topic, 1, {"cleanup.policy": "compact"})
    missing_permissions = {(resource, operation)}
    if operation == "DescribeConfigs":
        missing_permissions.add((resource, "AlterConfigs"))  # This one implies it.
    principal.grant_permissions(kafka, set(PERMISSIONS) - missing_permissions)
    kafka.send_events(make_events(5))
    error = principal.start_consumer(kafka).wait_for_error()
    assert any(name in error for _, name, _ in list_resources(kafka, resource))
    assert "authorization failed" in error.lower()


def test_revoked_write_permission_stops_running_consumer(kafka_with_each_store, principal):
    kafka = kafka_with_each_store
    # With Read, the topic's metadata stays visible, and only the write itself fails.
    principal.grant_permissions(kafka, [*PERMISSIONS, ("Reply topics", "Read")])
    consumer = principal.start_consumer(kafka)
    consumer.wait_until(lambda: "took the partitions" in consumer.log)
    principal.revoke_permissions(kafka.output_topic, AclOperation.WRITE)
    while consumer.process.is_alive() and len(kafka.read_replies()) < 100:
        kafka.send_events(make_events(1))
        consumer.process.join(1)
        assert consumer.log.count("a transaction has failed") < 3
    error = consumer.wait_for_error()
    assert f"the topic {kafka.output_topic}:" in error and "authorization failed" in error


def test_read_only_principal_consumes_without_reply_topics(kafka, principal, tmp_path):
    principal.grant_permissions(kafka, [*READ_PERMISSIONS, ("Reply topics", "Read")])
    kafka.send_events(make_events(5))
    config_path = tmp_path / "client.properties"
    config_path.write_text(principal.settings)
    arguments = ["consume", "--brokers", principal.addresses, "--kafka-config", str(config_path), "--json"]
    arguments += ["--topic", kafka.event_topic, "--group", kafka.event_topic, "--target", "y", *SVC_OPTIONS]
    arguments += ["--state", str(kafka.state_directory), "--stop-at-end"]
    kafka.consumers.append(ConsumerProcess(arguments, tmp_path / "reader"))
    assert kafka.consumers[0].wait_for_summary()["rows"] == 5
    kafka.send_events(make_events(1, prefix="later"))
    kafka.consumers.append(
        ConsumerProcess([*arguments, "--output-topic", kafka.output_topic], tmp_path / "w")
    )
    assert f"cannot write to the topic {kafka.output_topic}" in kafka.consumers[1].wait_for_error()


def test_inspect_and_predict_need_only_read_on_state_topic(kafka_with_state_topic, principal, tmp_path):
    kafka = kafka_with_state_topic
    events = make_events(20)
    kafka.send_events(events)
    kafka.start_bounded_consumer().wait_for_summary()
    config_path, input_path = tmp_path / "client.properties", tmp_path / "new.jsonl"
    config_path.write_text(principal.settings)
    input_path.write_text("\n".join(map(json.dumps, events[:3])))
    arguments = ["--kafka-config", str(config_path), f"kafka://{principal.addresses}/{kafka.state_topic}/0"]
    denied = CliRunner().invoke(main, ["inspect", *arguments])
    assert denied.exit_code == 2 and f"denies access to the topic {kafka.state_topic}" in denied.stderr
    principal.grant_permissions(kafka, [("State topic", "Read")])
    assert json.loads(CliRunner().invoke(main, ["inspect", *arguments, "--json"]).stdout)["n_samples"] == 20
    predicted = CliRunner().invoke(main, ["predict", *arguments, str(input_path)])
    assert len(read_csv_column(predicted.stdout, "prediction")) == 3


@pytest.mark.long
def test_shutdown_without_alter_configs_warns_about_last_segment(kafka_with_state_topic, principal):
    kafka = kafka_with_state_topic
    principal.grant_permissions(kafka, set(PERMISSIONS) - {("State topic", "AlterConfigs")})
    kafka.send_events([*make_events(5), {"_op": "forget", "id": "e3"}])
    consumer = principal.start_consumer(kafka, "--stop-at-end")
    assert consumer.wait_for_summary()["n_samples"] == 4
    assert f"erased samples may remain in the topic {kafka.state_topic}" in consumer.log
