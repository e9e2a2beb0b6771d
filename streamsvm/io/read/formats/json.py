"""The readers for JSON Lines, and for a JSON array of objects, which is parsed one element at a time.

Both use Python's `json` module, so they accept the NaN that Python writes, and integer ids of any length.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

from streamsvm.io.options import ReadOptions
from streamsvm.io.read.adapters import flatten_record, select_record_adapter
from streamsvm.io.read.diagnostics import ReadDiagnostics, quote_value
from streamsvm.io.read.formats.json_scanner import SizedElement
from streamsvm.io.read.lines import LineStream, parse_lines, parse_valid_lines, read_head
from streamsvm.io.read.records import infer_record_schema
from streamsvm.io.read.schema import Record, RecordStream, load_learned_schema


def read_jsonl(lines: LineStream, options: ReadOptions, diagnostics: ReadDiagnostics) -> RecordStream:
    """Return the schema and the records of a file with one JSON object per line."""
    flatten = select_record_adapter(load_learned_schema(options)).flatten
    parse_unconverted = partial(parse_json_object, flatten=flatten)
    head = parse_valid_lines(lines.head, parse_unconverted)
    if not head:
        # Report the invalid lines now. Otherwise the error would be about a missing target column.
        list(parse_lines(lines.head, parse_unconverted, diagnostics))
    schema, convert = infer_record_schema(head, options, diagnostics)

    def parse_line(line: str) -> Record | None:
        record = parse_json_object(line, flatten)
        return None if record is None else convert(record)

    return RecordStream(schema, parse_lines(lines.all_lines, parse_line, diagnostics))


def parse_json_object(text: str, flatten: Callable[[Record], Record] = flatten_record) -> Record | None:
    """Parse one JSON object and apply `flatten` to it. Return None for blank text."""
    if not (text := text.strip()):
        return None
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"expected one complete JSON object on each line: {error.msg.removesuffix(' at')} "
            f"at character {error.pos + 1} of {quote_value(text)}"
        ) from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if type(record) is not dict:
        raise ValueError(f"expected one JSON object on each line, found {quote_value(text)}")
    return flatten(record)


def read_json_array(
    elements: Iterator[SizedElement], options: ReadOptions, diagnostics: ReadDiagnostics
) -> RecordStream:
    """Return the schema and the records of a JSON array of objects, given its `elements`."""
    flatten = select_record_adapter(load_learned_schema(options)).flatten

    def to_record(sized_element: SizedElement) -> Record:
        if type(element := sized_element[0]) is not dict:
            raise ValueError(f"each element of the array must be an object, not {quote_value(element)}")
        return flatten(element)

    head_elements = read_head(elements, lambda sized_element: sized_element[1])
    if not (head := parse_valid_lines(head_elements, to_record)):
        list(parse_lines(head_elements, to_record, diagnostics))
        raise ValueError("the source has no rows")
    schema, convert = infer_record_schema(head, options, diagnostics)
    return RecordStream(
        schema,
        parse_lines(
            chain(head_elements, elements),
            lambda sized_element: convert(to_record(sized_element)),
            diagnostics,
        ),
    )
