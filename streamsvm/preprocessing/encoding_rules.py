"""The parts of a row's encoding that depend on the held samples, and their inference.

One value does not show whether its column has categories or texts, or whether its dates have the day first.
One row does not show whether an absent key is 0 or missing. `EncodingRules` answers these questions for each
feature. A `SampleSource` keeps what a sample's encoding loses, so that the rules can be inferred from the
held samples alone, and the samples can be encoded again under other rules.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamsvm.core import Ints, SparseRows
from streamsvm.preprocessing.columns import WORD, ColumnTable
from streamsvm.preprocessing.dates import DATE_ORDERS, DateOrder, list_date_orders
from streamsvm.preprocessing.quantities import infer_unit, parse_quantity
from streamsvm.preprocessing.scalars import to_builtin
from streamsvm.preprocessing.text import is_free_text

# "category", "text", a `DateOrder`, or `UNIT_PREFIX` followed by the unit of a feature's numbers.
StringType = str
UNIT_PREFIX = "unit:"

_MIN_SAMPLES_FOR_REQUIRED_FEATURES = 8
# A feature is required if more than this fraction of the samples have it: in a table, and in sparse rows.
_MIN_REQUIRED_FRACTION = 0.5
_MIN_REQUIRED_FRACTION_IF_SPARSE = 0.9
# A rarer indicator could not be learned, and would only move its rows away from all samples.
_MIN_MISSING_COUNT = 3
_MIN_MISSING_FRACTION = 0.01
# A feature whose strings rarely repeat is a text if at least this fraction of the distinct ones are long.
_MIN_FREE_TEXT_FRACTION = 0.1
_MIN_SAMPLES_FOR_REPETITION_CHECK = 20
# Long strings are categories if at most this many are distinct, and half of those occur this often.
_MAX_LONG_CATEGORIES = 100
_MIN_LONG_CATEGORY_COUNT = 5
# A feature has dates if this fraction of its strings is valid in one order of day and month.
_MIN_DATE_FRACTION = 0.9

# A model that holds more samples infers its rules from a pseudorandom subset of this size.
MAX_INFERENCE_SAMPLES = 4000
_HASH_MULTIPLIERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9)  # Those of SplitMix64.
_HASH_SHIFT = np.uint64(30)

# The rules are inferred again after the arrival of this fraction of the samples that they are inferred from.
_REFRESH_INTERVAL_FRACTION = 0.25
# Rules cannot change within a batch. This interval keeps small batches equivalent to single rows at the start
# of a stream, as River's checks require.
_MIN_REFRESH_INTERVAL = 64
MAX_REFRESH_INTERVAL = int(_REFRESH_INTERVAL_FRACTION * MAX_INFERENCE_SAMPLES)


class SampleSource(NamedTuple):
    """The information about one input row that its sparse entries do not contain.

    Attributes
    ----------
    names
        The row's feature names, including those whose value is 0. None if every absent feature is 0, as in a
        sparse matrix or a model that infers no missing values.
    texts
        The strings that are encoded as words, dates or numbers although their type is not declared, by
        feature name. Until its feature has a type, this includes a category that `is_type_evidence`.
    """

    names: tuple[Any, ...] | None
    texts: Mapping[Any, str]


EMPTY_SOURCE = SampleSource(None, {})


def describe_source(
    x: Mapping[Any, Any] | None, texts: Mapping[Any, str], previous: SampleSource
) -> SampleSource:
    """Return the source of a row with the keys of `x`. It shares its memory with `previous` where it can."""
    if x is None:
        return SampleSource(None, texts) if texts else EMPTY_SOURCE
    if (names := tuple(x)) != previous.names:
        is_builtin = {str, int}.issuperset(map(type, names))
        return SampleSource(names if is_builtin else tuple(map(to_builtin, names)), texts)
    return SampleSource(previous.names, texts) if texts or previous.texts else previous


class EncodingRules(NamedTuple):
    """The inferred encoding of each feature.

    Attributes
    ----------
    string_types
        The type of all strings of each feature in which some string is long enough to be free text, or
        `is_type_evidence`.
    required_names
        The features that are missing, and not 0, in a row that omits them.
    indicator_names
        The features whose missing values have an indicator column.
    """

    string_types: Mapping[Any, StringType] = {}
    required_names: frozenset[Any] = frozenset()
    indicator_names: frozenset[Any] = frozenset()


def schedule_refresh(rules: EncodingRules, n_samples: int, n_arrivals: int) -> int:
    """Return the number of arrivals at which `rules`, inferred now from `n_samples` samples, are refreshed.

    It is a multiple of a power of two, so that batches and single rows lead to the same schedule.
    """
    is_provisional = n_samples < _MIN_SAMPLES_FOR_REQUIRED_FEATURES or rules.string_types
    interval = min(int(_REFRESH_INTERVAL_FRACTION * n_samples), MAX_REFRESH_INTERVAL)
    interval = 1 << (max(interval, 1 if is_provisional else _MIN_REFRESH_INTERVAL).bit_length() - 1)
    return (n_arrivals // interval + 1) * interval


def select_inference_samples(arrivals: Ints) -> tuple[Ints, NDArray[np.bool_]]:
    """Select the samples from which the rules are inferred.

    The frequencies of features come from the samples whose arrival numbers have the smallest hashes. That
    subset is unbiased in a sorted table. It also changes only as fast as the window does, so a rule near its
    threshold seldom changes. The newest samples are added for the string types of new features.

    Parameters
    ----------
    arrivals : shape (n_samples,)
        The sorted arrival numbers of all samples.

    Returns
    -------
    indices : shape (n_selected,)
        The sorted indices in `arrivals` of the selected samples.
    is_counted : shape (n_selected,)
        Whether each of them is in the pseudorandom subset.
    """
    if len(arrivals) <= MAX_INFERENCE_SAMPLES:
        return np.arange(len(arrivals)), np.ones(len(arrivals), dtype=bool)
    hashes = arrivals.view(np.uint64) * _HASH_MULTIPLIERS[0]
    hashes ^= hashes >> _HASH_SHIFT
    hashes *= _HASH_MULTIPLIERS[1]
    is_counted = hashes < np.partition(hashes, MAX_INFERENCE_SAMPLES)[MAX_INFERENCE_SAMPLES]
    is_selected = is_counted.copy()
    is_selected[-MAX_REFRESH_INTERVAL:] = True
    indices = np.flatnonzero(is_selected)
    return indices, is_counted[indices]


def needs_string_type(text: str) -> bool:
    """Return whether a feature with the string `text` has an entry in `EncodingRules.string_types`."""
    return is_free_text(text) or is_type_evidence(text)


def find_typed_names(sources: Iterable[SampleSource]) -> set[Any]:
    """Return the features that have a string in `sources` that `needs_string_type`."""
    names = set()
    for source in sources:
        for name, text in source.texts.items():
            if name not in names and needs_string_type(text):
                names.add(name)
    return names


def expand_entries(rows: SparseRows) -> tuple[Ints, Ints]:
    """Return the row index and the column of each entry of `rows`."""
    columns = np.tile(rows.indices, rows.n_rows) if rows.is_uniform else rows.indices
    return np.repeat(np.arange(rows.n_rows), np.diff(rows.indptr)), columns.astype(np.int64)


def locate_entries(rows: SparseRows, entries: Ints) -> tuple[Ints, Ints]:
    """Return the result of `expand_entries` for the indices `entries`. It is faster if they are few."""
    row_indices = rows.indptr.searchsorted(entries, "right") - 1
    positions = entries - rows.indptr[row_indices] if rows.is_uniform else entries
    return row_indices, rows.indices[positions].astype(np.int64)


def infer_string_types(
    table: ColumnTable,
    rows: SparseRows,
    sources: Sequence[SampleSource],
    previous_types: Mapping[Any, StringType],
    keeps_date_orders: bool,
) -> dict[Any, StringType]:
    """Return `EncodingRules.string_types` for the samples `rows`, which have these `sources`.

    `previous_types` are the types under which the samples were encoded. If `keeps_date_orders`, a feature
    whose dates are all ambiguous keeps its previous order, which an evicted sample has shown.
    """
    texts: defaultdict[Any, list[str]] = defaultdict(list)
    for source in sources:
        for name, text in source.texts.items():
            texts[name].append(text)
    names = (texts.keys() | previous_types.keys()) & table.columns_by_name.keys()
    if not names:
        return {}
    row_indices, columns = expand_entries(rows)
    string_types: dict[Any, StringType] = {}
    for name in names:
        feature = table.columns_by_name[name]
        counts = Counter(texts[name])
        has_text = np.array([name in source.texts for source in sources], dtype=bool)
        is_child = (table.feature_column[columns] == feature) & ~has_text[row_indices]
        child_columns, child_counts = np.unique(columns[is_child], return_counts=True)
        has_tags = False  # Tags, and the texts that release 0.2.0 stored, cannot become categories.
        for column, count in zip(child_columns.tolist(), child_counts.tolist(), strict=True):
            if type(key := table.column_keys[column]) is tuple:
                has_tags |= key[0] == WORD
            else:
                counts[key] += count
        if order := _infer_date_order(counts, previous_types.get(name) if keeps_date_orders else None):
            string_types[name] = order
        elif (unit := infer_unit(counts)) is not None:
            string_types[name] = UNIT_PREFIX + unit
        elif n_free_texts := sum(map(is_free_text, counts)):
            is_text = has_tags or _is_text_feature(counts, n_free_texts)
            string_types[name] = "text" if is_text else "category"
        elif any(map(is_type_evidence, counts)):
            string_types[name] = "category"
    return string_types


def is_type_evidence(text: str) -> bool:
    """Return whether `text` is a date that shows the order of day and month, or a number with a unit."""
    return len(list_date_orders(text)) == 1 or parse_quantity(text) is not None


def _infer_date_order(counts: Counter[str], previous_type: StringType | None) -> DateOrder | None:
    """Return the date order of strings with these `counts`, if any. `previous_type` breaks a tie."""
    counts_by_orders: Counter[tuple[DateOrder, ...]] = Counter()
    for text, count in counts.items():
        counts_by_orders[list_date_orders(text)] += count
    evidence = {order: counts_by_orders[(order,)] for order in DATE_ORDERS}
    order = max(DATE_ORDERS, key=lambda order: (evidence[order], order == previous_type))
    has_dates = evidence[order] + counts_by_orders[DATE_ORDERS] >= _MIN_DATE_FRACTION * counts.total() > 0
    is_decided = evidence[order] > min(evidence.values()) or order == previous_type
    return order if has_dates and is_decided else None


def _is_text_feature(counts: Counter[str], n_free_texts: int) -> bool:
    """Return whether strings with these `counts` are texts. `n_free_texts` of the distinct ones are long."""
    # Each distinct string counts once, so that a frequent "no comment" does not make comments categories.
    n_frequent = sum(count >= _MIN_LONG_CATEGORY_COUNT for count in counts.values())
    if len(counts) <= min(2 * n_frequent, _MAX_LONG_CATEGORIES):
        return False
    is_mostly_distinct = _MIN_SAMPLES_FOR_REPETITION_CHECK <= counts.total() < 2 * len(counts)
    return 2 * n_free_texts > len(counts) or (
        is_mostly_distinct and n_free_texts >= _MIN_FREE_TEXT_FRACTION * len(counts)
    )


def infer_required_names(
    table: ColumnTable, rows: SparseRows, sources: Sequence[SampleSource]
) -> frozenset[Any]:
    """Return `EncodingRules.required_names` for the samples `rows`, which have these `sources`."""
    if rows.n_rows < _MIN_SAMPLES_FOR_REQUIRED_FEATURES:
        return frozenset()
    name_counts = _count_names(sources)
    is_feature = (table.feature_column < 0).take(rows.indices)  # Not a component, of which a vector has many.
    entries = np.flatnonzero(np.tile(is_feature, rows.n_rows) if rows.is_uniform else is_feature)
    entries = entries[np.abs(rows.data[entries]) > 0]  # Neither 0 nor NaN.
    (_, columns), values = locate_entries(rows, entries), rows.data[entries]
    n_columns = len(table.feature_column)
    n_nonzero = np.bincount(columns, minlength=n_columns).tolist()
    n_ones = np.bincount(columns[values == 1], minlength=n_columns).tolist()
    n_counts = np.bincount(columns[(values > 0) & (values == np.floor(values))], minlength=n_columns).tolist()
    flag_names = set()  # The features whose nonzero values are all 1.
    count_names = set()  # The features whose values are positive integers, including 1.
    for name, count in name_counts.items():
        if (column := table.columns_by_name.get(name)) is not None and n_ones[column]:
            if n_ones[column] == n_nonzero[column]:
                flag_names.add(name)
            if n_counts[column] == count:
                count_names.add(name)
    density = name_counts.total() / max(rows.n_rows * len(name_counts), 1)
    is_sparse = density < 0.5 or (density < 1 and len(count_names) == len(name_counts))
    min_count = rows.n_rows * (_MIN_REQUIRED_FRACTION_IF_SPARSE if is_sparse else _MIN_REQUIRED_FRACTION)
    optional_names = flag_names | count_names if is_sparse else flag_names
    return frozenset(
        name
        for name, count in name_counts.items()
        if count > min_count and name not in optional_names and not _is_libsvm_index(name)
    )


def _count_names(sources: Sequence[SampleSource]) -> Counter[Any]:
    """Return the number of `sources` that have each feature name."""
    name_counts: Counter[Any] = Counter()
    for names, count in Counter(source.names for source in sources).items():
        name_counts.update(names if count == 1 else dict.fromkeys(names or (), count))
    return name_counts


def _is_libsvm_index(name: Any) -> bool:
    return type(name) is str and name.isdigit()


def infer_indicator_names(table: ColumnTable, rows: SparseRows) -> frozenset[Any]:
    """Return `EncodingRules.indicator_names` for the samples `rows`."""
    _, columns = locate_entries(rows, np.flatnonzero(np.isnan(rows.data)))
    counts = np.bincount(columns, minlength=len(table.feature_column))
    min_count = max(_MIN_MISSING_COUNT, math.ceil(_MIN_MISSING_FRACTION * rows.n_rows))
    features = np.flatnonzero((counts >= min_count) & (counts < rows.n_rows) & (table.feature_column < 0))
    return frozenset(map(table.column_keys.__getitem__, features.tolist()))
