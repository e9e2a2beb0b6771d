"""The rows, the warm-up, the task and the positive class, which both kinds of comparison select alike."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from numbers import Integral
from typing import Any

from streamsvm.io.read.diagnostics import MAX_HEAD_ROWS
from streamsvm.io.read.rows import Row
from streamsvm.streaming.evaluation.classification import check_binary_labels, select_positive_class
from streamsvm.streaming.model_selection import TaskType
from streamsvm.streaming.sample_task import infer_sample_task

DEFAULT_ROW_LIMIT = 50_000
_MIN_ROWS = 20
_MAX_WARM_UP_ROWS = 2000


def read_rows(source: Iterable[Row], limit: int) -> tuple[list[Row], bool]:
    """Return the first `limit` rows and whether `source` has more. Raise ValueError if few have a target."""
    if not isinstance(limit, Integral) or limit < _MIN_ROWS:
        raise ValueError(f"limit must be an integer of at least {_MIN_ROWS}, not {limit!r}")
    remaining = iter(source)
    rows = list(islice(remaining, limit))
    if (labelled_count := sum(row[1] is not None for row in rows)) < _MIN_ROWS:
        raise ValueError(f"compare needs at least {_MIN_ROWS} rows with a target, but found {labelled_count}")
    return rows, next(remaining, None) is not None


def count_warm_up_rows(labelled_count: int) -> int:
    """Return how many of `labelled_count` rows are learned before any is scored."""
    return min(labelled_count // 5, _MAX_WARM_UP_ROWS)


def infer_row_task(rows: Sequence[Row]) -> TaskType:
    """Infer the task from the first `rows` that have a target."""
    samples = (
        (x | {"t": keywords["t"]} if "t" in keywords else x, y) for x, y, keywords, _ in rows if y is not None
    )
    return infer_sample_task(list(islice(samples, MAX_HEAD_ROWS)))


def select_common_positive_class(task: TaskType, counts: Counter[Any], name: Any) -> Any:
    """Select the positive class from the `counts` of all rows, so that it is the same for every model."""
    if task == "regression":
        if name is not None:
            raise ValueError(
                f"a positive class applies to a classifier, but positive={name!r} is set for {task}"
            )
        return None
    if name is not None:
        check_binary_labels(counts, name)
    return select_positive_class(counts, name)
