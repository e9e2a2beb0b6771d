"""Reading of a file or standard input as bytes, text or lines of bounded length, and parsing line by line."""

import gzip
import io
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TextIO

from streamsvm.io.read.diagnostics import (
    MAX_HEAD_CHARACTERS,
    MAX_HEAD_ROWS,
    MAX_LINE_CHARACTERS,
    ReadDiagnostics,
    UnreadableSourceError,
)

_GZIP_MAGIC = b"\x1f\x8b"
_PEEK_BYTE_COUNT = 4096


class LineStream(NamedTuple):
    """The lines of a source. `head` has the first lines, and `all_lines` yields every line."""

    head: list[str]
    all_lines: Iterator[str]


def open_binary_stream(path: str, stack: ExitStack) -> Any:
    """Open `path`, or standard input for `-`, until `stack` closes.

    The stream supports `peek`, and decompresses gzip data.
    """
    binary_stream: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))  # noqa: SIM115
    if not hasattr(binary_stream, "peek"):
        binary_stream = io.BufferedReader(binary_stream)
    return (
        gzip.GzipFile(fileobj=binary_stream)
        if binary_stream.peek(2).startswith(_GZIP_MAGIC)
        else binary_stream
    )


def peek_bytes(binary_stream: Any) -> bytes:
    """Return the first buffered bytes of `binary_stream` without consuming them."""
    with _translate_decoding_errors(""):
        return bytes(binary_stream.peek(_PEEK_BYTE_COUNT))


def check_seekable(binary_stream: Any, format_name: str) -> None:
    """Raise `UnreadableSourceError`, which names `format_name`, if `binary_stream` is a pipe or gzip data."""
    if isinstance(binary_stream, gzip.GzipFile) or not binary_stream.seekable():
        raise UnreadableSourceError(
            f"{format_name} is read from its end, so it must be a file, neither piped nor gzipped"
        )


def open_text_stream(binary_stream: Any, encoding: str, stack: ExitStack) -> TextIO:
    """Decode `binary_stream` with `encoding` until `stack` closes."""
    try:
        text_stream = io.TextIOWrapper(binary_stream, encoding)
    except LookupError:
        raise ValueError(f"there is no text encoding named {encoding!r}") from None
    # An attached wrapper would close standard input when it is garbage-collected.
    stack.callback(text_stream.detach)
    return text_stream


def open_line_stream(text_stream: TextIO, lookahead: str = "") -> LineStream:
    """Split `text_stream` into lines, and buffer its head. `lookahead` has the lines already read from it."""
    remaining_lines = _iter_bounded_lines(text_stream, lookahead)
    head = read_head(remaining_lines, len)
    return LineStream(head, chain(head, remaining_lines))


def read_head[Item](items: Iterator[Item], get_size: Callable[[Item], int]) -> list[Item]:
    """Consume and return the first `items`, up to `MAX_HEAD_ROWS` or `MAX_HEAD_CHARACTERS`.

    `get_size` returns the length of an item in characters.
    """
    head = []
    size = 0
    for item in items:
        head.append(item)
        size += get_size(item)
        if len(head) == MAX_HEAD_ROWS or size >= MAX_HEAD_CHARACTERS:
            break
    return head


def estimate_text_length(values: Iterable[Any]) -> int:
    """Estimate the number of characters that `values` would have as text."""
    return sum(
        len(value) if type(value) is str else 8 * len(value) if type(value) is list else 8 for value in values
    )


def read_characters(text_stream: TextIO, count: int) -> str:
    """Read up to `count` characters from `text_stream`."""
    with _translate_decoding_errors(text_stream.encoding):
        return text_stream.read(count)


def read_line(text_stream: TextIO) -> str:
    """Read one line from `text_stream`, but at most one character more than `MAX_LINE_CHARACTERS`."""
    with _translate_decoding_errors(text_stream.encoding):
        return text_stream.readline(MAX_LINE_CHARACTERS + 1)


def _iter_bounded_lines(text_stream: TextIO, lookahead: str) -> Iterator[str]:
    """Yield the lines of `lookahead` and `text_stream`, and raise if one exceeds `MAX_LINE_CHARACTERS`."""
    unread_lines = iter(partial(text_stream.readline, MAX_LINE_CHARACTERS + 1), "")
    with _translate_decoding_errors(text_stream.encoding):
        for line_number, line in enumerate(chain(io.StringIO(lookahead), unread_lines), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise UnreadableSourceError(
                    f"line {line_number} is over the limit of {MAX_LINE_CHARACTERS:,} characters"
                )
            yield line


@contextmanager
def _translate_decoding_errors(encoding: str) -> Iterator[None]:
    """Convert text decoding and decompression errors to `UnreadableSourceError`."""
    try:
        yield
    except UnicodeError:
        raise UnreadableSourceError(
            f"the source is not {encoding.removesuffix('-sig')} text: save it as UTF-8 text, "
            "or name its encoding, as in --encoding cp1252 or --encoding utf-16"
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UnreadableSourceError(f"the zip or gzip data is truncated or corrupt: {error}") from None
    except zipfile.BadZipFile as error:
        raise UnreadableSourceError(f"the zip archive is corrupt: {error}") from None


def parse_lines[Line, Parsed](
    lines: Iterable[Line],
    parse: Callable[[Line], Parsed | None],
    diagnostics: ReadDiagnostics,
    first_line: int = 1,
) -> Iterator[tuple[Parsed, int]]:
    """Parse a format that has one record per line or element.

    Parameters
    ----------
    lines
        The items to parse.
    parse
        Converts an item. It returns None if there is no record, and raises ValueError for an invalid one.
    diagnostics
        Receives the invalid items.
    first_line
        The line number of the first item.

    Yields
    ------
    tuple
        Each valid record, and its line number.
    """
    for line_number, line in enumerate(lines, first_line):
        try:
            record = parse(line)
        except ValueError as error:
            diagnostics.reject_row(line_number, error)
            continue
        if record is not None:
            yield record, line_number


def parse_valid_lines[Line, Parsed](
    lines: Iterable[Line], parse: Callable[[Line], Parsed | None]
) -> list[Parsed]:
    """Return the valid records of the head. Invalid ones are reported when the full stream is parsed."""
    return [record for record, _ in parse_lines(lines, parse, ReadDiagnostics(skip_bad_rows=True))]
