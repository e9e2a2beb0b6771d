"""Brokers with an authorizer, and a principal that has only the permissions in the manual's table."""

import re
import time
from pathlib import Path

from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ResourcePatternType,
    ResourceType,
)

from tests.kafka.fixture import CONSUMER_PROTOCOL_SETTINGS

USER_NAME = "fraud"
_PASSWORD = "plain-password"
_MANUAL_PATH = Path(__file__).parents[2] / "docs" / "production.md"
_PROPAGATION_SECONDS = 0.5


def make_security_settings(keystore_path):
    """Return broker settings under which only the SASL_SSL listener's users need ACLs."""
    return {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": keystore_path,
        "sasl.enabled.mechanisms": "SCRAM-SHA-512,PLAIN",
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": (
            "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        ),
        "listener.name.sasl_ssl.plain.sasl.jaas.config": (
            "org.apache.kafka.common.security.plain.PlainLoginModule required "
            f'user_{USER_NAME}="{_PASSWORD}";'
        ),
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
    }


def read_documented_permissions():
    """Return the (resource, operation) pairs of the manual's ACL table."""
    section = _MANUAL_PATH.read_text().split("\n## ACLs\n")[1].split("\n## ")[0]
    return re.findall(r"^\| ([^|]+) \| `(\w+)` \|", section, re.MULTILINE)


def list_resources(kafka, resource):
    """Return the type, name and pattern type of each Kafka resource that the manual calls `resource`."""
    if resource == "Group":
        return [(ResourceType.GROUP, kafka.event_topic, ResourcePatternType.LITERAL)]
    if resource == "Transactional ids":
        return [(ResourceType.TRANSACTIONAL_ID, f"{kafka.event_topic}-", ResourcePatternType.PREFIXED)]
    topics = {
        "Input topics": [kafka.event_topic, kafka.label_topic],
        "Reply topics": [kafka.output_topic, kafka.dead_letter_topic],
        "State topic": [kafka.state_topic],
    }[resource]
    return [(ResourceType.TOPIC, topic, ResourcePatternType.LITERAL) for topic in topics if topic]


class Principal:
    """A user of the SASL_SSL listeners of `nodes`, which starts without permissions."""

    def __init__(self, nodes, authority_path):
        self._plaintext_addresses = ",".join(node.address for node in nodes)
        self.addresses = ",".join(node.secure_address for node in nodes)
        self.settings = (
            f"security.protocol=SASL_SSL\nssl.ca.location={authority_path}\nsasl.mechanism=PLAIN\n"
            f"sasl.username={USER_NAME}\nsasl.password={_PASSWORD}\n"
        )

    def _create_admin_client(self):
        return AdminClient({"bootstrap.servers": self._plaintext_addresses, "log_level": 0})

    def grant_permissions(self, kafka, permissions):
        """Allow the (resource, operation) pairs in `permissions`, which have the manual's names."""
        operations = {operation.name.replace("_", ""): operation for operation in AclOperation}
        bindings = [
            AclBinding(
                *pattern, f"User:{USER_NAME}", "*", operations[operation.upper()], AclPermissionType.ALLOW
            )
            for resource, operation in permissions
            for pattern in list_resources(kafka, resource)
        ]
        client = self._create_admin_client()
        for future in client.create_acls(bindings).values():
            future.result()
        time.sleep(_PROPAGATION_SECONDS)

    def revoke_permissions(self, resource_name=None, operation=AclOperation.ANY):
        """Delete this user's ACLs for `operation` on `resource_name`, or on every resource if it is None."""
        pattern = ResourceType.ANY, resource_name, ResourcePatternType.ANY
        acl_filter = AclBindingFilter(*pattern, f"User:{USER_NAME}", None, operation, AclPermissionType.ANY)
        client = self._create_admin_client()
        client.delete_acls([acl_filter])[acl_filter].result()

    def start_consumer(self, kafka, *options, settings=CONSUMER_PROTOCOL_SETTINGS):
        """Start a consumer of `kafka` that authenticates as this user."""
        options = "--brokers", self.addresses, "--connect-timeout", 60, *options
        return kafka.start_consumer(*options, group=kafka.event_topic, settings=self.settings + settings)

    def close(self):
        self.revoke_permissions()
