"""Detection of a JSON object that wraps its records in an array, as the response of a web API does."""

import io
import json
from collections.abc import Iterator
from typing import Any, TextIO

from streamsvm.io.options import ReadOptions
from streamsvm.io.read.adapters import flatten_record
from streamsvm.io.read.diagnostics import MAX_LINE_CHARACTERS, UnreadableSourceError, format_names
from streamsvm.io.read.formats.json_scanner import JsonScanner, SizedElement, iter_nested_elements
from streamsvm.io.read.lines import read_characters, read_line
from streamsvm.io.read.schema import collect_expected_names, count_expected_names


def find_wrapped_records(
    text_stream: TextIO, options: ReadOptions
) -> tuple[Iterator[SizedElement] | None, str]:
    """Find the array of records in a source that starts with "{".

    Parameters
    ----------
    text_stream
        The source. At least its first line is consumed.
    options
        The columns that it names select among several arrays.

    Returns
    -------
    elements : iterator or None
        The elements of the array, or None if the source is JSON Lines.
    lookahead : str
        The lines that were consumed.

    Raises
    ------
    ValueError
        If several arrays could be the records. The message lists them.
    """
    lookahead, is_document = _read_lookahead(text_stream)
    first_elements = _collect_first_elements(lookahead) if is_document else {}
    if not first_elements:
        return None, lookahead
    expected_names = collect_expected_names(options)
    match_counts = {
        path: _count_expected_fields(element, expected_names) for path, element in first_elements.items()
    }
    max_count = max(match_counts.values())
    if _count_expected_fields(_parse_object(lookahead), expected_names) >= max(1, max_count):
        return None, lookahead  # The object is itself a record, which has a list of objects as a field.
    candidates = [path for path, count in match_counts.items() if count == max_count]
    if len(candidates) > 1:
        raise ValueError(_describe_candidates(candidates))
    elements = iter_nested_elements(JsonScanner(text_stream, lookahead))
    return _filter_elements(elements, candidates[0], set(first_elements)), lookahead


def _read_lookahead(text_stream: TextIO) -> tuple[str, bool]:
    """Read whole lines, and return them with whether the source may be a single object."""
    text = _read_nonblank_line(text_stream)
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        if error.pos < len(text.rstrip()) and len(text) <= MAX_LINE_CHARACTERS:
            return text, False
        # The value continues after the first line.
        return text + read_characters(text_stream, MAX_LINE_CHARACTERS) + read_line(text_stream), True
    except ValueError, RecursionError:
        return text, False
    next_line = _read_nonblank_line(text_stream)
    return text + next_line, not next_line.strip()


def _read_nonblank_line(text_stream: TextIO) -> str:
    """Read the next non-blank line, preceded by one newline for each blank line."""
    blank_count = 0
    while (line := read_line(text_stream)).isspace() and blank_count < MAX_LINE_CHARACTERS:
        blank_count += 1
    return "\n" * blank_count + line


def _collect_first_elements(lookahead: str) -> dict[str, Any]:
    """Return the first element of each array of objects in `lookahead`, by path."""
    first_elements: dict[str, Any] = {}
    try:
        for path, (element, _) in iter_nested_elements(JsonScanner(io.StringIO(), lookahead)):
            first_elements.setdefault(path, element)
    except UnreadableSourceError:
        pass  # A large document continues after `lookahead`. The reader reports an actual error.
    return first_elements


def _parse_object(text: str) -> Any:
    """Parse `text` as JSON, or return an empty object if it is incomplete or invalid."""
    try:
        return json.loads(text) if len(text) <= MAX_LINE_CHARACTERS else {}
    except ValueError, RecursionError:
        return {}


def _count_expected_fields(record: Any, expected_names: set[str]) -> int:
    """Count the `expected_names` among the flattened fields of `record`, or return 0 if it is invalid."""
    try:
        return count_expected_names(flatten_record(record), expected_names)
    except ValueError:
        return 0


def _filter_elements(
    elements: Iterator[tuple[str, SizedElement]], selected_path: str, known_paths: set[str]
) -> Iterator[SizedElement]:
    """Yield the elements at `selected_path`. Raise at an array that was beyond the lookahead."""
    for path, element in elements:
        if path == selected_path:
            yield element
        elif path not in known_paths:
            raise UnreadableSourceError(_describe_candidates([selected_path, path]))


def _describe_candidates(paths: list[str]) -> str:
    return (
        f"the JSON object has several arrays of records, {format_names(paths)}: "
        "save the one to read as its own file"
    )
