"""The limit on a row's features, applied to the vectors and texts that a model would parse from strings."""

import re
from itertools import islice

from streamsvm.io.read.diagnostics import MAX_FEATURES, quote_value
from streamsvm.io.read.schema import Record, Schema
from streamsvm.preprocessing.text import tokenize_text

# A character yields at most two features, as a unigram and a bigram. Shorter rows need no check.
MAX_UNCHECKED_CHARACTERS = MAX_FEATURES // 2

_LIST_ENTRY_PATTERN = re.compile(r"""'[^']*+'|"[^"]*+"|[^\s,\[\]]+""")
_TEXT_CHUNK_PATTERN = re.compile(r".{1,65536}\S{0,1000}", re.DOTALL)


def check_expanded_feature_count(record: Record, schema: Schema) -> None:
    """Check the number of features of a converted record, without allocating them.

    Parameters
    ----------
    record
        The values of one row. Each entry of a list and each distinct word of a text is a feature.
    schema
        The roles and declared types of its columns.

    Raises
    ------
    ValueError
        If `record` has more than `MAX_FEATURES` features.
    """
    roles = schema.roles_by_column
    feature_count = 0
    for name, value in record.items():
        if name in roles:
            continue
        declared_type = schema.declared_types.get(name)
        if type(value) is not str or declared_type == "category":
            feature_count += len(value) if type(value) is list else 1
        elif declared_type is None and value.startswith("[") and value.endswith("]"):
            feature_count += sum(1 for _ in islice(_LIST_ENTRY_PATTERN.finditer(value), MAX_FEATURES + 1))
        else:
            feature_count += _count_distinct_words(value)
        if feature_count > MAX_FEATURES:
            raise ValueError(
                f"column {quote_value(name)}: the row is over the limit of {MAX_FEATURES:,} features, "
                "counting each entry of a vector and each distinct word of a text"
            )


def _count_distinct_words(text: str) -> int:
    """Count the tokens of `text` chunk by chunk, and stop once they exceed `MAX_FEATURES`."""
    words: set[str] = set()
    for chunk in _TEXT_CHUNK_PATTERN.finditer(text):
        words |= tokenize_text(chunk[0])
        if len(words) > MAX_FEATURES:
            break
    return len(words)
