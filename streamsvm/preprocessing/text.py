"""Detection of free text, and its tokenization into a set of words."""

import re
import unicodedata
from functools import cache
from typing import Any

MIN_TEXT_WORDS = 3  # A string with fewer words, such as "New York", is a category.
_MIN_UNSPACED_CHARACTERS = 8  # The minimum length of a text in a script that has no spaces.
_DIGIT = re.compile(r"\d")
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"


@cache
def _compile_patterns() -> tuple[Any, Any]:
    """Compile the pattern for a word or symbol, and the pattern for a run of a script that has no spaces."""
    # Slow to import. Python's `re` has no script classes, and splits Hindi words at vowel signs.
    import regex

    word_pattern = regex.compile(rf"[^\W{_UNSPACED_SCRIPTS}]+|[\p{{Sc}}\p{{So}}!?%]")
    return word_pattern, regex.compile(rf"[{_UNSPACED_SCRIPTS}]+")


def is_free_text(text: str) -> bool:
    """Return whether `text` is long enough to be free text instead of a category.

    Examples
    --------
    >>> is_free_text("New York"), is_free_text("call me now"), is_free_text("今日はいい天気ですね")
    (False, True, True)
    """
    if len(text.split(maxsplit=MIN_TEXT_WORDS)) >= MIN_TEXT_WORDS:
        return True
    return (
        not text.isascii() and sum(map(len, _compile_patterns()[1].findall(text))) >= _MIN_UNSPACED_CHARACTERS
    )


def tokenize_text(text: str) -> set[str]:
    """Return the case-folded words and symbols of `text`.

    A word with digits also yields a copy with each digit replaced by 0, so that phone numbers, for example,
    share a token. A script without spaces yields its characters and character bigrams.

    Examples
    --------
    >>> sorted(tokenize_text("WIN £900, win now!"))
    ['!', '000', '900', 'now', 'win', '£']
    """
    word_pattern, unspaced_pattern = _compile_patterns()
    text = unicodedata.normalize("NFKC", text).casefold()
    words = set(word_pattern.findall(text))
    words.update([_DIGIT.sub("0", word) for word in words if not word.isalpha()])
    for run in () if text.isascii() else unspaced_pattern.findall(text):
        words.update(run)
        words.update(run[start : start + 2] for start in range(len(run) - 1))
    return words
