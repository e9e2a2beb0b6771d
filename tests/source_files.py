"""Helpers that write a small file and read it with `open_source`."""

from streamsvm.io.options import ReadOptions
from streamsvm.io.source import open_source


def write_and_read_source(directory, content, name="data", **options):
    """Write `content` to a file in `directory`, and return the closed source and the list of its rows."""
    path = directory / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with open_source(str(path), ReadOptions(**options)) as source:
        return source, list(source)


def write_and_read_samples(directory, content, name="data", **options):
    """Write `content` to a file in `directory`, and return its rows as (x, y) pairs."""
    return [(x, y) for x, y, _, _ in write_and_read_source(directory, content, name, **options)[1]]
