"""The limit on the number of classes, and the normalization of label spellings."""

import re
import unicodedata

MAX_CLASSES = 256

# "007" and "2.50" may be codes, so they do not match, and remain distinct from 7 and 2.5.
INTEGER_PATTERN = re.compile(r"\+?(-?(?:0|[1-9][0-9]*))(?:\.0)?")


def normalize_word(word: str) -> str:
    """Return `word` case-folded and without trailing periods.

    A single letter is returned unchanged, because `a` and `A` are often different categories.
    """
    normalized = unicodedata.normalize("NFKC", word).rstrip(".").replace("’", "'")
    return normalized.casefold() if len(normalized) > 1 else word


def normalize_label(label: str) -> str:
    """Normalize `label` as `normalize_word` does, and remove the plus sign and the ".0" of an integer."""
    text = normalize_word(label)
    return match[1] if (match := INTEGER_PATTERN.fullmatch(text)) else text
