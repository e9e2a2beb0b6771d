"""Tests of the role that a tombstone's key gets."""

import pytest

from streamsvm.io.read.schema import Schema
from streamsvm.streaming.consumer.tombstones import TombstoneRouter


@pytest.mark.parametrize("key", ["42", "ann"])
def test_key_is_id_and_owner_until_an_event_shows_its_role(key):
    router = TombstoneRouter(Schema(id="order", owner="customer"))
    assert router.build_erasure_command(key.encode()) == {"_op": "forget", "order": key, "customer": key}
    router.infer_key_role(b"7", {"id": 7, "owner": 42})
    assert router.build_erasure_command(key.encode()) == {"_op": "forget", "order": key}
