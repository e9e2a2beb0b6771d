"""The size limits of a source, and the reporting of warnings and invalid rows.

Input that exceeds a limit is rejected before it can exhaust memory.
"""

import reprlib
from collections import deque
from collections.abc import Callable, Sequence

from streamsvm.errors import InvalidFieldError

MAX_LINE_CHARACTERS = 2**24
MAX_FEATURES = 100_000
# The limit for a nested JSON field, whose name includes the names of its parents.
MAX_NAME_CHARACTERS = 1000

# Sizes after decompression.
MAX_ROW_GROUP_BYTES = 2**31
MAX_SHEET_BYTES = 2**31
MAX_WORKBOOK_BYTES = 2**28  # Everything but the sheets, such as the shared strings, is loaded into memory.
MAX_COMPRESSION_RATIO = 100
MAX_SHEET_ROWS = 2**20  # Excel's limit.

# The head of a source is buffered in memory, to infer the format and the column types.
MAX_HEAD_ROWS = 1000
MAX_HEAD_CHARACTERS = 2**23

_MAX_LISTED_NAMES = 40

# `quote_value` is a `repr` of bounded length, for messages.
_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxstring = 60
quote_value = _SHORT_REPR.repr


def check_feature_count(count: int) -> None:
    """Raise ValueError if a row with `count` features exceeds `MAX_FEATURES`."""
    if count > MAX_FEATURES:
        raise ValueError(f"{count:,} features in one row are over the limit of {MAX_FEATURES:,}")


def format_names(names: Sequence[str]) -> str:
    """Format `names` for a message, as a quoted and comma-separated list of bounded length."""
    n_omitted = len(names) - _MAX_LISTED_NAMES
    return ", ".join(map(quote_value, names[:_MAX_LISTED_NAMES])) + (
        f" and {n_omitted:,} more" if n_omitted > 0 else ""
    )


class UnreadableSourceError(OSError):
    """An error in the source as a whole, which skipping a row cannot recover from."""


class ReadDiagnostics:
    """The handler of a source's invalid rows, and the collector of its warnings.

    Parameters
    ----------
    skip_bad_rows
        Whether to skip and count invalid rows, instead of raising ValueError.

    Attributes
    ----------
    position_unit : str
        What positions in messages count: "line", or "row" in a format that has no lines.
    n_skipped : int
        The number of invalid rows skipped so far.
    warnings : list of str
        The warnings that have not been printed yet.
    """

    def __init__(self, skip_bad_rows: bool = False) -> None:
        self.skip_bad_rows = skip_bad_rows
        self.position_unit = "line"
        self.n_skipped = 0
        self.warnings: list[str] = []
        self._field_listener: Callable[[str, int], object] | None = None
        self._invalid_fields: deque[tuple[str, int]] = deque(maxlen=MAX_HEAD_ROWS)

    def set_field_listener(self, listener: Callable[[str, int], object]) -> None:
        """Call `listener` with the field name and the line of each row that an invalid value makes it skip.

        This starts with the latest rows that are already skipped, because a source reads its head in advance.
        """
        self._field_listener = listener
        while self._invalid_fields:
            listener(*self._invalid_fields.popleft())

    def reject_row(self, line: int, reason: object, row_count: int = 1) -> None:
        """Report an invalid row. Only the first skipped row adds a warning.

        Parameters
        ----------
        line
            The line or row number in the source, from 1.
        reason
            The exception or text that explains why the row is invalid.
        row_count
            The number of rows that are skipped, if the error spans several.

        Raises
        ------
        ValueError
            If `skip_bad_rows` is false.
        """
        if not self.skip_bad_rows:
            raise ValueError(
                f"{self.position_unit} {line}: {reason} (--skip-bad-rows skips such rows)"
            ) from None
        if not self.n_skipped:
            self.warnings.append(f"the first row skipped is at {self.position_unit} {line}: {reason}")
        self.n_skipped += row_count
        if isinstance(reason, InvalidFieldError):
            if self._field_listener is None:
                self._invalid_fields.append((reason.field_name, line))
            else:
                self._field_listener(reason.field_name, line)
