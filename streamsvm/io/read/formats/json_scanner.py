"""Incremental scanning of a JSON document, one array element at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from streamsvm.io.read.diagnostics import MAX_LINE_CHARACTERS, UnreadableSourceError, quote_value
from streamsvm.io.read.lines import read_characters

# A value, and its length in characters.
SizedElement = tuple[Any, int]

_CHUNK_CHARACTERS = 2**16
_MAX_OBJECT_DEPTH = 20  # An array below this depth is not a candidate for the records.
_NON_SPACE_PATTERN = re.compile(r"\S")
_decode_json_prefix = json.JSONDecoder().raw_decode


class JsonScanner:
    """An incremental scanner of JSON text, which buffers little more than the current value.

    Parameters
    ----------
    text_stream
        The unread text.
    lookahead
        The text that precedes it, and was already read.
    """

    def __init__(self, text_stream: TextIO, lookahead: str = "") -> None:
        self._stream = text_stream
        self._buffer = lookahead
        self._position = 0

    def _refill_buffer(self) -> bool:
        """Discard the consumed text, and read up to `MAX_LINE_CHARACTERS`. Return whether any was read."""
        unread = self._buffer[self._position :]
        read_size = min(max(_CHUNK_CHARACTERS, len(unread)), MAX_LINE_CHARACTERS - len(unread))
        chunk = read_characters(self._stream, max(0, read_size))
        self._buffer = unread + chunk
        self._position = 0
        return bool(chunk)

    def peek_character(self) -> str:
        """Skip whitespace, and return the next character without consuming it, or "" at the end."""
        while not (match := _NON_SPACE_PATTERN.search(self._buffer, self._position)):
            self._position = len(self._buffer)
            if not self._refill_buffer():
                return ""
        self._position = match.start()
        return match[0]

    def read_character(self) -> str:
        """Consume and return the next non-whitespace character, or "" at the end."""
        character = self.peek_character()
        self._position += len(character)
        return character

    def read_value(self) -> SizedElement:
        """Consume the next JSON value, and return it with its length in characters."""
        self.peek_character()
        while True:
            try:
                value, end = _decode_json_prefix(self._buffer, self._position)
            except json.JSONDecodeError as error:
                if self._refill_buffer():
                    continue
                cause = (
                    f"{error.msg.removesuffix(' at')} at {quote_value(error.doc[error.pos : error.pos + 40])}"
                )
                if len(self._buffer) >= MAX_LINE_CHARACTERS:
                    cause = f"it is over the limit of {MAX_LINE_CHARACTERS:,} characters, or else: {cause}"
                raise ValueError(cause) from None
            size = end - self._position
            # A number near the end of the buffer may continue, even after a "." or an "e+".
            if type(value) in (int, float) and len(self._buffer) - end <= 2 and self._refill_buffer():
                continue
            self._position += size
            return value, size


def iter_array_elements(scanner: JsonScanner) -> Iterator[SizedElement]:
    """Yield each element of a document that is one array."""
    if scanner.read_character() != "[":
        raise UnreadableSourceError(
            "a JSON array must start with [; for one object on each line, pass --format jsonl"
        )
    yield from _iter_remaining_elements(scanner)
    if scanner.peek_character():
        raise UnreadableSourceError("there is more text after the end of the JSON array")


def _iter_remaining_elements(scanner: JsonScanner) -> Iterator[SizedElement]:
    """Yield each element of the array whose opening bracket has been consumed."""
    separator = scanner.read_character() if scanner.peek_character() == "]" else ","
    element_count = 0
    while separator == ",":
        element_count += 1
        try:
            yield scanner.read_value()
        except (ValueError, RecursionError) as error:
            raise UnreadableSourceError(
                f"element {element_count:,} of the JSON array cannot be read: {error}"
            ) from None
        separator = scanner.read_character()
    if separator != "]":
        raise UnreadableSourceError(f"the JSON array is truncated or corrupt after element {element_count:,}")


def iter_nested_elements(scanner: JsonScanner) -> Iterator[tuple[str, SizedElement]]:
    """Yield each element of each array of objects in a document that is one object, with the array's path."""
    try:
        yield from _scan_value(scanner, ())
    except (ValueError, RecursionError) as error:
        raise UnreadableSourceError(f"the JSON object is truncated or corrupt: {error}") from None
    if scanner.peek_character():
        raise UnreadableSourceError("there is more text after the end of the JSON object")


def _scan_value(scanner: JsonScanner, path: tuple[str, ...]) -> Iterator[tuple[str, SizedElement]]:
    """Consume the value at `path`, and yield the elements of its arrays of objects."""
    if scanner.peek_character() == "[":
        scanner.read_character()
        has_objects, name = scanner.peek_character() == "{", ".".join(path)
        yield from ((name, element) for element in _iter_remaining_elements(scanner) if has_objects)
    elif scanner.peek_character() == "{" and len(path) < _MAX_OBJECT_DEPTH:
        scanner.read_character()
        separator = scanner.read_character() if scanner.peek_character() == "}" else ","
        while separator == ",":
            key, _ = scanner.read_value()
            if type(key) is not str or scanner.read_character() != ":":
                raise ValueError(f"expected a key and ':', found {quote_value(key)}")
            yield from _scan_value(scanner, (*path, key))
            separator = scanner.read_character()
        if separator != "}":
            raise ValueError(f"expected ',' or '}}', found {quote_value(separator)}")
    else:
        scanner.read_value()
