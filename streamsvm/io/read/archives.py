"""Selection and opening of the data file in a zip archive."""

import io
import zipfile
from contextlib import ExitStack
from pathlib import PurePosixPath
from typing import Any

from streamsvm.io.read.diagnostics import UnreadableSourceError, format_names, quote_value
from streamsvm.io.read.lines import check_seekable

ZIP_SIGNATURE = b"PK\x03\x04"

_DOCUMENTATION_STEMS = frozenset({"readme", "license", "licence"})
_DOCUMENTATION_SUFFIXES = frozenset({".md", ".pdf", ".html", ".names"})


def open_zip_member(binary_stream: Any, stack: ExitStack) -> tuple[Any, str] | None:
    """Open the only data file of a zip archive until `stack` closes.

    Parameters
    ----------
    binary_stream
        A stream that starts with `ZIP_SIGNATURE`.
    stack
        Receives the open archive.

    Returns
    -------
    tuple or None
        The file's stream, which supports `peek`, and its name. None if the archive is an xlsx workbook.

    Raises
    ------
    ValueError
        If the archive does not have exactly one data file. The message lists its files.
    UnreadableSourceError
        If the archive is piped, corrupt or encrypted.
    """
    check_seekable(binary_stream, "a zip archive or a workbook")
    try:
        archive = stack.enter_context(zipfile.ZipFile(binary_stream))
        names = archive.namelist()
        if "[Content_Types].xml" in names:
            return None
        name = _select_data_file(names)
        return stack.enter_context(io.BufferedReader(archive.open(name))), name  # type: ignore[type-var]
    except (zipfile.BadZipFile, UnicodeError) as error:
        raise UnreadableSourceError(f"the zip archive or workbook is truncated or corrupt: {error}") from None
    except RuntimeError as error:  # A password, or an unsupported compression method.
        raise UnreadableSourceError(f"the zip archive cannot be read, so extract it first: {error}") from None


def _select_data_file(names: list[str]) -> str:
    """Return the one of `names` that is not a directory, a hidden file or documentation."""
    if {"mimetype", "content.xml"} <= set(names):
        raise ValueError("the file is an OpenDocument spreadsheet: save it as xlsx or CSV")
    candidates = [name for name in names if not name.endswith("/") and _is_data_path(PurePosixPath(name))]
    if not candidates:
        raise ValueError(f"the zip archive has no data file among {format_names(names)}")
    if len(candidates) > 1:
        raise ValueError(f"the zip archive has the files {format_names(candidates)}: extract the one to read")
    if candidates[0].lower().endswith((".xlsx", ".parquet", ".zip", ".gz")):
        raise ValueError(
            f"{quote_value(candidates[0])} cannot be read inside a zip archive: extract it first"
        )
    return candidates[0]


def _is_data_path(path: PurePosixPath) -> bool:
    return not (
        path.name.startswith(".")
        or path.stem.lower() in _DOCUMENTATION_STEMS
        or path.suffix.lower() in _DOCUMENTATION_SUFFIXES
    )
