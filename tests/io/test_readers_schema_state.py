"""The stored state of a schema and of a message decoder has the keys of release 0.2.0."""

import copy

import pytest

from streamsvm.io.options import ReadOptions
from streamsvm.io.read.schema import Schema
from streamsvm.streaming.consumer.decoder import MessageDecoder

SCHEMA_STATE = {
    "target": "y",
    "id": "payment",
    "time": "sent",
    "weight": "w",
    "ignored": ["index"],
    "kinds": {"amount": "number", "postcode": "text", "y": "text"},
    "owner": "customer",
    "declared": {"postcode": "category"},
    "date_order": "day-first",
    "missing": ["-999"],
    "reasons": {"index": "it looks like a row id"},
    "classes": ["high", "low"],
    "is_regression": False,
    "is_flat": False,
}


def test_schema_state_round_trips_with_released_keys():
    schema: Schema = Schema.from_state(SCHEMA_STATE)
    assert list(schema.to_state().items()) == list(SCHEMA_STATE.items())


def test_schema_shares_no_mutable_value_with_its_state():
    input_state = copy.deepcopy(SCHEMA_STATE)
    schema: Schema = Schema.from_state(input_state)
    for value in [*input_state.values(), *schema.to_state().values()]:
        if isinstance(value, list | dict):
            value.clear()
    assert schema.to_state() == SCHEMA_STATE


def test_decoder_state_round_trips_with_released_keys():
    state = {"voters_left": 47, "votes": [["a", "number", 2], ["a", "text", 1]], "key_role": "owner"}
    decoder = MessageDecoder.from_state(state, ReadOptions(target="y", id="payment", owner="customer"))
    assert decoder.to_state() == state


def test_decoder_state_without_key_role_loads():
    decoder = MessageDecoder.from_state(
        {"voters_left": 0, "votes": []}, ReadOptions(target="y", id="payment", owner="customer")
    )
    assert decoder.to_state() == {"voters_left": 0, "votes": [], "key_role": None}


@pytest.mark.parametrize(("number_count", "expected_types"), [(40, {"a": "number"}), (39, {})])
def test_topic_field_is_numeric_from_40_of_50_events(number_count, expected_types):
    decoder = MessageDecoder(ReadOptions(target="y"))
    for index in range(50):
        decoder.sample_field_types({"a": 1.5 if index < number_count else "invalid"}, None)
    assert decoder.schema.column_types == expected_types
