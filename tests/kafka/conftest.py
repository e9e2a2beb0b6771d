"""Kafka fixtures. The broker is librdkafka's mock or, with `--apache-kafka`, one real node per test
process.
"""

import os
from contextlib import closing

import pytest

from streamsvm.testing.broker import open_broker
from tests.kafka.acls import Principal, make_security_settings
from tests.kafka.apache import run_cluster, run_node
from tests.kafka.certificates import write_certificates
from tests.kafka.fixture import KafkaFixture


def pytest_configure(config):
    config.addinivalue_line("markers", "schedule_first: a slow test that starts first, on its own worker")
    config.addinivalue_line("markers", "any_broker: a test that runs on the mock broker or on Apache Kafka")


def pytest_itemcollected(item):
    if not {"broker", "make_kafka_fixture"}.isdisjoint(item.fixturenames):
        item.add_marker("any_broker")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Put each `schedule_first` test at the start of a different worker's initial range of tests.

    A worker reserves its next test, so two adjacent slow tests would otherwise always run in sequence.
    """
    if not config.getoption("--apache-kafka"):
        return
    range_length = len(items) // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    slow_items = [item for item in items if item.get_closest_marker("schedule_first")]
    items[:] = [item for item in items if item not in slow_items]
    for index, item in enumerate(slow_items):
        items.insert(index * range_length, item)


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def broker_settings(request, certificates):
    if not request.config.getoption("--apache-kafka"):
        pytest.skip("needs --apache-kafka")
    return make_security_settings(certificates[1])


@pytest.fixture(scope="module")
def nodes(broker_settings):
    """Yield the nodes of a cluster of three."""
    with run_cluster(3, broker_settings) as nodes:
        yield nodes


@pytest.fixture
def principal(node, certificates):
    with closing(Principal([node], certificates[0])) as principal:
        yield principal


@pytest.fixture(scope="session")
def node(broker_settings):
    with run_node(broker_settings) as node, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KAFKA_BOOTSTRAP_SERVERS", node.address)
        yield node


@pytest.fixture(scope="session")
def broker(request):
    if request.config.getoption("--apache-kafka"):
        request.getfixturevalue("node")
    with open_broker() as broker:
        yield broker


@pytest.fixture
def kafka_with_mock_broker(request, tmp_path):
    """Yield a `KafkaFixture` on a private mock broker, which the test may suspend."""
    if request.config.getoption("--apache-kafka") or "KAFKA_BOOTSTRAP_SERVERS" in os.environ:
        pytest.skip("needs the mock broker")
    with open_broker() as broker, closing(KafkaFixture(broker, tmp_path)) as fixture:
        yield fixture.create_topics()


@pytest.fixture
def make_kafka_fixture(request, tmp_path):
    """Return a `KafkaFixture` factory, whose `store_type` is "directory" or "topic". It creates no topics."""

    def make_fixture(store_type):
        if store_type == "topic":  # The mock has neither compaction nor real transactions.
            request.getfixturevalue("node")
        fixture = KafkaFixture(request.getfixturevalue("broker"), tmp_path, store_type == "topic")
        request.addfinalizer(fixture.close)
        return fixture

    return make_fixture


@pytest.fixture
def kafka(make_kafka_fixture):
    return make_kafka_fixture("directory").create_topics()


@pytest.fixture
def kafka_with_state_topic(make_kafka_fixture):
    return make_kafka_fixture("topic").create_topics()


@pytest.fixture(params=["directory", "topic"])
def kafka_with_each_store(request, make_kafka_fixture):
    return make_kafka_fixture(request.param).create_topics()
