"""The rule that distinguishes integer class codes from integer quantities, such as prices and counts."""

import math
import re
import statistics
from collections import Counter
from itertools import accumulate

from streamsvm.preprocessing.labels import MAX_CLASSES

MAX_INTEGER_CLASSES = 20
_MAX_CLASS_CODE_COUNT_RATIO = 5  # Integer targets with more uneven counts are not class codes.
_MIN_QUANTITY_VALUES = 4
_MIN_HISTOGRAM_VALUES = 6  # A rating from 1 to 5 is bell-shaped too.
_MAX_RANKED_CLASSES = 10  # Codes in order of frequency, as of poker hands, have the histogram of a count.
_MAX_NOISE_SIGMAS = 3

_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_COUNT_PREFIXES = frozenset({"n", "num", "number", "count", "total"})
_CLASS_WORDS = frozenset({"class", "label", "category", "type", "code", "cluster", "digit", "status", "id"})
_QUANTITY_WORDS = frozenset(
    {"count", "counts", "cnt", "total", "quantity", "qty", "amount", "price", "cost"}
    | {"sales", "sold", "demand", "units", "orders", "visits", "calls"}
)


def are_class_codes(counts: Counter[int], name: str = "", is_daily: bool = False) -> bool:
    """Return whether integer targets are class codes, and not quantities.

    Parameters
    ----------
    counts
        The number of rows that have each target.
    name
        The name of the target column, if it is known.
    is_daily
        Whether each row has its own calendar date.

    Examples
    --------
    >>> are_class_codes(Counter([0, 1, 2] * 6)), are_class_codes(Counter(range(1000, 19_000, 1000)))
    (True, False)
    >>> [are_class_codes(Counter([0, 1, 2] * 6), name) for name in ("num", "num_orders")]
    [True, False]
    """
    if len(counts) > MAX_INTEGER_CLASSES:
        return _are_balanced_codes(counts)
    words = [word.lower() for word in _WORD_PATTERN.findall(name)] or [""]
    if len(counts) <= 2 or words[-1] in _CLASS_WORDS:
        return True
    if words[-1] in _QUANTITY_WORDS or (len(words) > 1 and words[0] in _COUNT_PREFIXES):
        return False
    if len(counts) < _MIN_QUANTITY_VALUES:
        return True
    value_range = max(counts) - min(counts) + 1
    distinct_fraction = len(counts) / counts.total()
    if (distinct_fraction > 0.5 and value_range > MAX_INTEGER_CLASSES) or (
        distinct_fraction > 0.75 and len(counts) > _MAX_RANKED_CLASSES
    ):
        return False
    if value_range > 3 * len(counts):  # Repeated and sparse, as HTTP status codes are.
        return True
    histogram = [counts[value] for value in range(min(counts), max(counts) + 1)]
    if len(counts) < _MIN_HISTOGRAM_VALUES:
        return not (is_daily and _is_unimodal(histogram))
    has_offset = min(counts) > 1 and len(counts) > _MAX_RANKED_CLASSES
    return not (is_daily or has_offset or _is_count_histogram(counts, histogram))


def _are_balanced_codes(counts: Counter[int]) -> bool:
    """Return whether the targets are consecutive and roughly balanced, as the codes of 26 letters are."""
    are_consecutive = min(counts) in (0, 1) and max(counts) - min(counts) + 1 == len(counts) <= MAX_CLASSES
    min_count = min(counts.values())
    return (
        are_consecutive and min_count > 1 and max(counts.values()) <= _MAX_CLASS_CODE_COUNT_RATIO * min_count
    )


def _is_count_histogram(counts: Counter[int], histogram: list[int]) -> bool:
    """Return whether `histogram` is significantly narrower than a uniform one, with one peak and tails."""
    uniform_variance = (len(histogram) ** 2 - 1) / 12
    relative_error = math.sqrt(0.8 / counts.total())  # Of the variance of a uniform sample.
    max_variance = uniform_variance * (1 - _MAX_NOISE_SIGMAS * relative_error)
    has_two_tails = 2 * max(histogram[0], histogram[-1]) < max(histogram)
    return (
        (has_two_tails or len(counts) > _MAX_RANKED_CLASSES)
        and statistics.pvariance(counts.elements()) < max_variance
        and _is_unimodal(histogram)
    )


def _is_unimodal(histogram: list[int]) -> bool:
    """Return whether `histogram` decreases on both sides of its peak, up to Poisson noise."""
    peak = histogram.index(max(histogram))
    return all(
        count - min_count <= _MAX_NOISE_SIGMAS * math.sqrt(count + min_count)
        for side in (histogram[peak:], histogram[peak::-1])
        for count, min_count in zip(side, accumulate(side, min), strict=True)
    )
