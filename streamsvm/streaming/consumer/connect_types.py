"""Decode the logical types of Kafka Connect and Debezium, which encode dates and decimals as other types."""

import base64
import datetime
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_CONNECT_DECIMAL = "org.apache.kafka.connect.data.Decimal"


def convert_unix_nanoseconds(nanoseconds: int) -> datetime.datetime:
    """Return the UTC datetime of a Unix time in `nanoseconds`, truncated to microseconds."""
    return _EPOCH + datetime.timedelta(microseconds=nanoseconds // 1000)


def convert_unscaled_decimal(unscaled: bytes | str, scale: int) -> Decimal:
    """Return `unscaled * 10 ** -scale`. `unscaled` is big-endian two's complement, in Base64 if it is text.

    >>> convert_unscaled_decimal("BOI=", 2)
    Decimal('12.50')
    """
    digits = base64.b64decode(unscaled, validate=True) if isinstance(unscaled, str) else unscaled
    return Decimal(f"{int.from_bytes(digits, signed=True)}e{-scale}")


def _convert_date(days: int) -> datetime.date:
    return _EPOCH.date() + datetime.timedelta(days=days)


# The converter of each logical type that has no parameters, by the type's name.
LOGICAL_TYPE_CONVERTERS: Mapping[str, Callable[[Any], Any]] = {
    "io.debezium.time.Date": _convert_date,
    "io.debezium.time.Timestamp": lambda count: convert_unix_nanoseconds(count * 10**6),
    "io.debezium.time.MicroTimestamp": lambda count: convert_unix_nanoseconds(count * 10**3),
    "io.debezium.time.NanoTimestamp": convert_unix_nanoseconds,
    "io.debezium.time.Time": lambda count: convert_unix_nanoseconds(count * 10**6).time(),
    "io.debezium.time.MicroTime": lambda count: convert_unix_nanoseconds(count * 10**3).time(),
    "io.debezium.time.NanoTime": lambda count: convert_unix_nanoseconds(count).time(),
    "io.debezium.data.VariableScaleDecimal": lambda fields: convert_unscaled_decimal(
        fields["value"], fields["scale"]
    ),
    "org.apache.kafka.connect.data.Date": _convert_date,
    "org.apache.kafka.connect.data.Timestamp": lambda count: convert_unix_nanoseconds(count * 10**6),
    "org.apache.kafka.connect.data.Time": lambda count: convert_unix_nanoseconds(count * 10**6).time(),
}


def convert_logical_type(name: str, value: Any) -> Any:
    """Convert `value`, whose type `name` is a key of `LOGICAL_TYPE_CONVERTERS`.

    A date outside the years 1 to 9999, such as PostgreSQL's `infinity`, is missing.
    """
    try:
        return LOGICAL_TYPE_CONVERTERS[name](value)
    except OverflowError:
        return None


def has_connect_wrapper(record: Mapping[str, Any]) -> bool:
    """Return whether `record` is a schema and a payload, as Kafka Connect's JSON converter writes them."""
    if len(record) != 2 or "payload" not in record or "schema" not in record:
        return False
    return record["schema"] is None or (type(record["schema"]) is dict and "type" in record["schema"])


def decode_connect_value(value: Any, schema: Any, to_json_type: Callable[[Any], Any]) -> Any:
    """Return the JSON `value` with each logical type decoded, and then passed through `to_json_type`.

    Raises
    ------
    ValueError
        If `schema` is not a Kafka Connect schema of `value`.
    """
    if value is None or schema is None:
        return value
    try:
        name = schema.get("name")
        if name in LOGICAL_TYPE_CONVERTERS:
            converted = convert_logical_type(name, value)
            return None if converted is None else to_json_type(converted)
        if name == _CONNECT_DECIMAL and type(value) is str:  # With decimal.format=NUMERIC, it is a number.
            return to_json_type(convert_unscaled_decimal(value, int(schema["parameters"]["scale"])))
        if type(value) is list:
            return [decode_connect_value(item, schema.get("items"), to_json_type) for item in value]
        if type(value) is dict:
            schemas = {field["field"]: field for field in schema.get("fields", ())}
            return {
                key: decode_connect_value(item, schemas.get(key), to_json_type) for key, item in value.items()
            }
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"the payload does not match its Kafka Connect schema: {error!r}") from None
    return value
