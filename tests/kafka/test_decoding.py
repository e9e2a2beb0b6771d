"""Decoding of Avro, Protobuf and JSON Schema messages with a mock Schema Registry, and custom decoders."""

import base64
import datetime
import io
import json
import threading
import uuid
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fastavro
import pytest
from confluent_kafka import Message
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format, timestamp_pb2

from streamsvm.models.base import read_held_samples
from streamsvm.streaming.consumer.payloads import encode_payload
from streamsvm.streaming.consuming import consume
from streamsvm.streaming.kafka.clients import ClientFactory
from streamsvm.streaming.kafka.schema_registry import SchemaRegistryFormat
from streamsvm.streaming.kafka.serdes import Deserializer
from tests.consumers import assert_same_model, make_events, make_label_message, make_model, remove_label

EVENT_SCHEMA = {
    "type": "record",
    "name": "Event",
    "fields": [
        {"name": "id", "type": "string"},
        *({"name": name, "type": ["null", "double"], "default": None} for name in "ab"),
        {"name": "y", "type": ["null", "string"], "default": None},
        {
            "name": "_op",
            "type": ["null", {"type": "enum", "name": "Op", "symbols": ["forget"]}],
            "default": None,
        },
    ],
}
LOGICAL_TYPES_SCHEMA = {
    "type": "record",
    "name": "LogicalTypes",
    "fields": [
        {"name": "id", "type": {"type": "string", "logicalType": "uuid"}},
        {"name": "at", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "price", "type": {"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2}},
        {"name": "y", "type": "boolean"},
    ],
}
ROW_SCHEMA = {"type": "record", "name": "Value", "fields": EVENT_SCHEMA["fields"][:4]}
ENVELOPE_SCHEMA = {
    "type": "record",
    "name": "Envelope",
    "fields": [
        {"name": "before", "type": ["null", ROW_SCHEMA], "default": None},
        {"name": "after", "type": ["null", "Value"], "default": None},
        {"name": "op", "type": "string"},
    ],
}
VARIABLE_DECIMAL_SCHEMA = {
    "type": "record",
    "name": "VariableScaleDecimal",
    "connect.name": "io.debezium.data.VariableScaleDecimal",
    "fields": [{"name": "scale", "type": "int"}, {"name": "value", "type": "bytes"}],
}
CONNECT_TYPES_SCHEMA = {
    "type": "record",
    "name": "ConnectTypes",
    "fields": [
        {"name": "at", "type": {"type": "long", "logicalType": "timestamp-nanos"}},
        {"name": "local", "type": ["null", {"type": "long", "logicalType": "local-timestamp-nanos"}]},
        {"name": "day", "type": ["null", {"type": "int", "connect.name": "io.debezium.time.Date"}]},
        {"name": "price", "type": VARIABLE_DECIMAL_SCHEMA},
    ],
}
SHOP_PROTO = """
name: "shop.proto" package: "shop" syntax: "proto3"
message_type { name: "Shop" field { name: "size" number: 1 type: TYPE_INT32 } }
"""
EVENTS_PROTO = """
name: "events.proto" syntax: "proto3" dependency: ["shop.proto", "google/protobuf/timestamp.proto"]
enum_type { name: "Kind" value { name: "CARD" number: 0 } value { name: "CASH" number: 1 } }
message_type {
  name: "Payment"
  field { name: "id" number: 1 type: TYPE_INT64 }
  field { name: "amount" number: 2 type: TYPE_DOUBLE }
  field { name: "kind" number: 3 type: TYPE_ENUM type_name: ".Kind" }
  field { name: "at" number: 4 type: TYPE_MESSAGE type_name: ".google.protobuf.Timestamp" }
  field { name: "shop" number: 5 type: TYPE_MESSAGE type_name: ".shop.Shop" }
  field { name: "vector" number: 6 type: TYPE_DOUBLE label: LABEL_REPEATED }
  field { name: "y" number: 7 type: TYPE_BOOL oneof_index: 0 proto3_optional: true }
  field { name: "_op" number: 8 type: TYPE_STRING }
  oneof_decl { name: "_y" }
}
message_type {
  name: "Envelope"
  field { name: "before" number: 1 type: TYPE_MESSAGE type_name: ".Envelope.Value" }
  field { name: "after" number: 2 type: TYPE_MESSAGE type_name: ".Envelope.Value" }
  field { name: "op" number: 3 type: TYPE_STRING }
  nested_type {
    name: "Value"
    field { name: "id" number: 1 type: TYPE_STRING }
    field { name: "a" number: 2 type: TYPE_DOUBLE }
    field { name: "b" number: 3 type: TYPE_DOUBLE }
    field { name: "y" number: 4 type: TYPE_STRING }
  }
}
"""
# The zigzag-encoded length and entries of each message type's path in its file.
MESSAGE_INDEXES = {"Payment": b"\0", "Envelope": b"\2\2", "Envelope.Value": b"\4\2\0"}
DESCRIPTOR_POOL = descriptor_pool.DescriptorPool()
DESCRIPTOR_POOL.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)


def register_protobuf_schema(text):
    """Add the file descriptor `text` to `DESCRIPTOR_POOL`, and return the registry's response for it."""
    serialized = text_format.Parse(text, descriptor_pb2.FileDescriptorProto()).SerializeToString()
    DESCRIPTOR_POOL.AddSerializedFile(serialized)
    return {"schema": base64.b64encode(serialized).decode(), "schemaType": "PROTOBUF"}


SCHEMAS = {
    1: {"schema": json.dumps(EVENT_SCHEMA)},
    2: {"schema": json.dumps({"type": "object"}), "schemaType": "JSON"},
    3: {"schema": json.dumps("string")},
    4: {"schema": 'syntax = "proto3";', "schemaType": "PROTOBUF"},
    5: {"schema": json.dumps(LOGICAL_TYPES_SCHEMA)},
    6: {"schema": json.dumps(ENVELOPE_SCHEMA)},
    7: {"schema": json.dumps(CONNECT_TYPES_SCHEMA)},
    8: register_protobuf_schema(SHOP_PROTO),
    9: register_protobuf_schema(EVENTS_PROTO)
    | {"references": [{"name": "shop.proto", "subject": "shop", "version": 8}]},
}


def make_header(schema_id):
    return b"\0" + schema_id.to_bytes(4)


def encode_avro(value, schema_id=1):
    body = io.BytesIO()
    fastavro.schemaless_writer(body, json.loads(SCHEMAS[schema_id]["schema"]), value)
    return make_header(schema_id) + body.getvalue()


def encode_protobuf(type_name, fields):
    message = message_factory.GetMessageClass(DESCRIPTOR_POOL.FindMessageTypeByName(type_name))(**fields)
    return make_header(9) + MESSAGE_INDEXES[type_name] + message.SerializeToString()


class RegistryRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.n_requests += 1
        path, _, query = self.path.partition("?")
        schema_id = path.rpartition("/")[2]  # In this mock, it is also the version and the GUID's value.
        if "/guids/" in path:
            schema_id = str(uuid.UUID(schema_id).int)
        if self.server.error_status:
            status, body = self.server.error_status, "<html>unavailable</html>"
        elif schema_id.isdigit() and int(schema_id) in SCHEMAS:
            schema = SCHEMAS[int(schema_id)]
            if schema.get("schemaType") == "PROTOBUF" and "format=serialized" not in query:
                schema = schema | {"schema": 'syntax = "proto3";'}
            status, body = 200, json.dumps(schema | {"id": int(schema_id)})
        else:
            status, body = 404, json.dumps({"error_code": 40403, "message": "Schema not found"})
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def registry():
    """Yield a mock registry that has bound its port, but refuses connections until `start` is called."""
    with ThreadingHTTPServer(("127.0.0.1", 0), RegistryRequestHandler, bind_and_activate=False) as server:
        server.server_bind()
        server.error_status, server.n_requests = None, 0
        server.options = "--schema-registry", f"http://user:hunter2@127.0.0.1:{server.server_port}"
        server_thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        server.start = lambda: (server.server_activate(), server_thread.start())
        yield server
        if server_thread.is_alive():
            server.shutdown()


@pytest.fixture
def deserializer(registry):
    registry.start()
    clients = ClientFactory("", "unused", {})
    return Deserializer(SchemaRegistryFormat(registry.options[1], clients, threading.Event()))


def test_protobuf_keeps_zero_values_and_decodes_nested_and_well_known_types(deserializer):
    fields = {"id": 2**60 + 1, "kind": "CASH", "at": {"seconds": 86_400}, "shop": {}, "vector": [0.0, 1.5]}
    values = [encode_protobuf("Payment", fields | {"y": False}), encode_protobuf("Payment", {})]
    assert [json.loads(deserializer.deserialize_value(Message(value=value))) for value in values] == [
        fields | {"amount": 0.0, "at": "1970-01-02T00:00:00+00:00", "shop": {"size": 0}, "y": False},
        {"id": 0, "amount": 0.0, "kind": "CARD"},
    ]
    erasure = Message(value=encode_protobuf("Payment", {"id": 3, "_op": "forget"}))
    assert deserializer.may_be_erasure(erasure)
    assert json.loads(deserializer.deserialize_value(erasure))["_op"] == "forget"


def test_avro_nanosecond_timestamps_and_debezium_types_are_decoded(deserializer):
    row = {"at": 86_400 * 10**9 + 1500, "local": 10**9, "day": 31, "price": {"scale": 1, "value": b"\x7d"}}
    assert json.loads(deserializer.deserialize_value(Message(value=encode_avro(row, 7)))) == {
        "at": "1970-01-02T00:00:00.000001+00:00",
        "local": "1970-01-01T00:00:01",
        "day": "1970-02-01",
        "price": 12.5,
    }


@pytest.mark.parametrize("schema_id", [1, 9])
def test_schema_guid_in_record_header_decodes_key_and_value(deserializer, schema_id):
    [event] = make_events(1)
    encoded = encode_avro(event) if schema_id == 1 else encode_protobuf("Envelope.Value", event)
    prefix_size = 5 if schema_id == 1 else 8
    header = b"\1" + uuid.UUID(int=schema_id).bytes + encoded[5:prefix_size]
    payload = encoded[prefix_size:]
    message = Message(value=payload, headers=[("__value_schema_id", header)])
    assert json.loads(deserializer.deserialize_value(message)) == event and deserializer.may_be_erasure(
        message
    )
    key = deserializer.deserialize_key(Message(key=payload, headers=[("__key_schema_id", header)]))
    assert json.loads(key)["id"] == event["id"]
    truncated = Message(value=payload, headers=[("__value_schema_id", header[:9])])
    assert "neither an id nor a GUID" in deserializer.deserialize_value(truncated).reason


def test_undecodable_change_event_is_not_quoted(deserializer):
    value = encode_avro({"before": make_events(1)[0], "op": "d"}, 6)[:-1]
    assert encode_payload(deserializer.deserialize_value(Message(value=value))) == b""


def test_rejected_registry_request_is_not_retried(deserializer, registry):
    registry.error_status = 400
    with pytest.raises(OSError, match="check --schema-registry"):
        deserializer.deserialize_value(Message(value=encode_avro(make_events(1)[0])))


def test_change_events_of_each_format_replace_and_erase_across_partitions(kafka, registry):
    registry.start()
    rows = make_events(30)
    encoders = [
        encode_payload,
        lambda change: encode_avro(change, 6),
        lambda change: encode_protobuf("Envelope", change),
    ]
    new_rows = [row | {"a": 0.0} for row in rows[:3]]
    changes = [{"op": "c", "after": row} for row in rows] + [{"op": "u", "after": row} for row in new_rows]
    kafka.send_events([encoders[index % 3](change) for index, change in enumerate(changes)])
    kafka.send_events([encoders[index]({"op": "d", "before": rows[3 + index]}) for index in range(3)], 1)
    kafka.send_events([None], 1, key=encode_protobuf("Envelope.Value", {"id": "e5"}))
    kafka.send_events([None], 2, key=b"Struct{id=e6}")
    assert kafka.start_bounded_consumer(*registry.options).wait_for_summary()["dead_letters"] == 0
    samples, _ = read_held_samples(model := kafka.load_model())
    assert model.held_ids() == [row["id"] for row in rows[7:] + new_rows]
    assert [x.get("a", 0.0) for x in samples] == [row["a"] for row in rows[7:] + new_rows]
    acknowledgements = kafka.read_acknowledgements()
    assert sorted(reply["id"] for reply in acknowledgements if reply["found"]) == ["e3", "e4", "e5", "e6"]


def test_model_of_topic_without_labels_is_selected_when_labels_arrive(kafka):
    events = [event | {"y": event["a"] * 2} for event in make_events(20)]
    kafka.send_events(map(remove_label, events))
    kafka.send_events([remove_label(events[0]) | {"id": "unlabelled"}], 1)
    assert kafka.start_bounded_consumer(model=()).wait_for_summary()["model"] == "autosvc"
    for batch in (events[:10], events[10:]):  # The last run restores partitions with different models.
        kafka.send_events(map(make_label_message, batch))
        summary = kafka.start_bounded_consumer(model=()).wait_for_summary()
        assert (summary["model"], summary["dead_letters"]) == ("autosvr", 0) and "accuracy" not in summary
    assert kafka.load_model().held_ids() == [event["id"] for event in events]


def test_avro_and_json_schema_messages_give_same_model_as_plain_json(kafka_with_each_store, registry):
    kafka = kafka_with_each_store
    registry.start()
    events = make_events(60)
    encoders = [encode_avro, lambda event: make_header(2) + encode_payload(event), encode_payload]
    kafka.send_events([encoders[index % 3](event) for index, event in enumerate(events)])
    kafka.send_events([encode_avro({"id": "e1", "_op": "forget"})], 1)
    kafka.send_events([None], 2, key=encode_avro("e2", 3))
    assert kafka.start_bounded_consumer(*registry.options).wait_for_summary()["dead_letters"] == 0
    erasures = [{"_op": "forget", "id": id} for id in ("e1", "e2")]
    assert_same_model(kafka.load_model(), consume(events + erasures, make_model(), target="y", id="id").model)
    assert {(reply["id"], reply["found"]) for reply in kafka.read_acknowledgements()} == {
        ("e1", True),
        ("e2", True),
    }
    assert registry.n_requests == 3


def test_avro_logical_types_decode_to_dates_numbers_and_ids(kafka, registry):
    registry.start()
    start = datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)
    ids = [f"{index:08}-0000-0000-0000-000000000000" for index in range(40)]
    rows = (
        {"id": id, "at": start + datetime.timedelta(days=n), "price": Decimal(n) / 4, "y": n % 7 > 4}
        for n, id in enumerate(ids)
    )
    kafka.send_events([encode_avro(row, 5) for row in rows])
    kafka.start_bounded_consumer(*registry.options, model=()).wait_for_summary()
    assert kafka.load_model().held_ids() == ids
    assert kafka.load_model().columns == {"at": "date", "price": "number"}


def test_consumer_retries_while_registry_is_unavailable(kafka, registry):
    kafka.send_events(map(encode_avro, make_events(20)))
    stopped_consumer = kafka.start_consumer(*registry.options)
    stopped_consumer.wait_until(lambda: "waiting for the schema registry" in stopped_consumer.log)
    assert stopped_consumer.stop()["messages"] == 0
    consumer = kafka.start_bounded_consumer(*registry.options)
    consumer.wait_until(lambda: "waiting for the schema registry" in consumer.log)
    registry.error_status = 503
    registry.start()
    # 404 and 200 with an HTML body, as from a proxy in front of the registry.
    for registry.error_status in (503, 404, 200):
        request_count = registry.n_requests
        consumer.wait_until(lambda request_count=request_count: registry.n_requests > request_count)
    registry.error_status = None
    result = consumer.wait_for_summary()
    assert (result["rows"], result["dead_letters"]) == (20, 0) and "hunter2" not in consumer.log


def test_registry_authorization_failure_stops_consumer(kafka, registry):
    registry.error_status = 401
    registry.start()
    kafka.send_events(map(encode_avro, make_events(1)))
    assert (
        "the schema registry denies access"
        in kafka.start_bounded_consumer(*registry.options).wait_for_error()
    )


def test_invalid_registry_framed_message_becomes_dead_letter_with_reason(kafka, registry):
    registry.start()
    kafka.send_events([make_header(99) + b"x", make_header(4) + b"x", make_header(1) + b"\xff\xff"])
    kafka.send_events([make_header(2**31) + b"x"])
    kafka.start_bounded_consumer(*registry.options).wait_for_summary()
    kafka.send_events([encode_avro(make_events(1)[0])])
    kafka.start_bounded_consumer().wait_for_summary()
    expected_reasons = [
        "lacks the message's schema",
        "PROTOBUF",
        "does not match its schema",
        "schema id is 2147483648",
        "give --schema-registry",
    ]
    dead_letters = sorted(
        kafka.read_replies(kafka.dead_letter_topic).values(), key=lambda dead_letter: dead_letter["offset"]
    )
    assert [
        expected_reason in dead_letter["reason"]
        for expected_reason, dead_letter in zip(expected_reasons, dead_letters, strict=True)
    ] == [True] * 5


def decode_csv_line(value):
    if value == b"outage":
        raise ConnectionError
    id, a, b, y = value.decode().split(",")
    return {"_op": "forget", "id": id} if y == "erase" else {"id": id, "a": float(a), "b": float(b), "y": y}


def test_custom_decoder_reads_other_format_and_reports_errors(kafka):
    events = make_events(30)
    kafka.send_events([*(",".join(map(str, event.values())) for event in events), "too,short"])
    kafka.send_events(["e4,,,erase"], 1)
    options = "--decoder", f"{__name__}:decode_csv_line"
    assert kafka.start_bounded_consumer(*options).wait_for_summary()["n_samples"] == 29
    [dead_letter] = kafka.read_replies(kafka.dead_letter_topic).values()
    assert "the decoder raised ValueError" in dead_letter["reason"]
    kafka.send_events(["outage"])
    assert "the decoder cannot continue" in kafka.start_bounded_consumer(*options).wait_for_error()
    assert "cannot be loaded" in kafka.start_bounded_consumer("--decoder", "json:absent").wait_for_error()


@pytest.mark.parametrize(
    ("schema_id", "operation", "is_quoted"),
    [(99, b"\x01d", False), (99, b"\x02d", False), (99, b"\x01c", True), (7, b"\x02d", True)],
)
def test_binary_delete_is_not_quoted_if_schema_is_unknown(deserializer, schema_id, operation, is_quoted):
    value = schema_id.to_bytes(5) + b"alice" + operation
    unreadable = deserializer.deserialize_value(Message(value=value))
    assert (b"alice" in unreadable.raw_value) == is_quoted
