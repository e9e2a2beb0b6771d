"""Opening of a source for training: the selection of its model, of its series' keys and of its row order."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from streamsvm.io.options import ReadOptions
from streamsvm.io.read.diagnostics import MAX_HEAD_ROWS, format_names
from streamsvm.io.read.rows import Row
from streamsvm.io.source import Source, open_source
from streamsvm.streaming.introspection import get_model_keys, get_model_name
from streamsvm.streaming.model_selection import (
    KEYED_MODEL_NAMES,
    build_model,
    check_model_accepts_keys,
    infer_source_task,
    infer_task,
    to_by_parameter,
)
from streamsvm.streaming.series_detection import SeriesLayout, find_series, list_key_candidates
from streamsvm.streaming.time_order import list_time_columns, sort_rows

ProgressCallback = Callable[[Iterable[Row], int | None], Iterable[Row]]


class TrainingSource(NamedTuple):
    """An open source, and the model that is to learn it.

    Attributes
    ----------
    source
        The source.
    model_name
        The requested model, or else the self-tuning model that matches the source.
    params
        The requested parameters, with `by` if the source holds several series.
    layout
        The result of the rule for series.
    has_requested_keys
        Whether the options name the key columns, so that the rule has not selected them.
    """

    source: Source
    model_name: str
    params: dict[str, Any]
    layout: SeriesLayout
    has_requested_keys: bool

    def build_model(self) -> Any:
        """Build the untrained model."""
        source = self.source
        return build_model(
            self.model_name, self.params, standardize=source.is_table, labels=source.head_targets
        )

    def order_rows(self, rows: Iterable[Row]) -> Iterable[Row]:
        """Return `rows`, sorted in memory if they are series that are not in time order."""
        return sort_rows(rows, self.layout.time_names) if self.layout.time_names else rows


@contextmanager
def open_training_source(
    name: str,
    options: ReadOptions,
    model_name: str | None,
    params: Mapping[str, Any],
    limit: int | None,
    trained_model: Any = None,
    buffer_progress: ProgressCallback | None = None,
) -> Iterator[TrainingSource]:
    """Open a source, and apply the rule for series to it.

    Parameters
    ----------
    name, options
        As for `open_source`.
    model_name, params
        The requested model, or None, and its parameters.
    limit
        The number of rows that will be read, or None for all.
    trained_model
        The model whose training continues, if any. It determines the name and the keys.
    buffer_progress
        If given, all rows are read into memory first, through this wrapper, and all targets decide the task.
    """
    params = dict(params)
    has_fixed_keys = bool(options.by) or "by" in params or trained_model is not None
    if (by := params.pop("by", None)) is not None:
        if options.by:
            raise ValueError("--by and --param by both name the key columns; give only one")
        options = replace(options, by=tuple(map(str, by if isinstance(by, list | tuple) else [by])))
    if trained_model is not None:
        model_name = get_model_name(trained_model)
    if options.by and model_name:
        check_model_accepts_keys(model_name)
    with ExitStack() as stack:
        source = stack.enter_context(open_source(name, options, needs_features=False))
        if buffer_progress is not None:
            _buffer_rows(source, limit, buffer_progress)
        keys: tuple[Any, ...] = tuple(source.schema.key_columns)
        if options.by and not keys:
            raise ValueError(f"--by needs a source with named columns, but its format is {source.format}")
        if trained_model is not None:
            check_trained_keys(trained_model, keys)
            keys = get_model_keys(trained_model)
        if model_name is None:
            source.require_target()
            model_name, layout = _select_model(source, name, options, limit, keys if has_fixed_keys else None)
        elif model_name.lower() in KEYED_MODEL_NAMES:
            layout = _find_source_series(source, name, options, limit, keys or None, False)
            if has_fixed_keys and layout.key_features != keys:
                layout = SeriesLayout(False)
            if model_name.lower() == "autoforecaster" and not layout.is_series:
                layout = _find_source_series(source, name, options, limit, (), False)
        else:
            layout = SeriesLayout(False)
        if layout.key_features and not has_fixed_keys and source.reread_rows:
            stack.close()  # The keys are read again as categories, which keeps the spelling of a code.
            options = replace(options, by=tuple(map(str, layout.key_features)))
            source = stack.enter_context(open_source(name, options, needs_features=False))
        if layout.key_features and trained_model is None:
            params["by"] = to_by_parameter(layout.key_features)
            if layout.time_feature is not None and model_name.lower() == "autoforecaster":
                params.setdefault("time_feature", layout.time_feature)
        if layout.n_repeated and layout.key_features and model_name.lower() == "autoforecaster":
            source.diagnostics.warnings.append(
                f"rows that repeat the time and the {format_names(list(map(str, layout.key_features)))} "
                f"of an earlier row: {layout.n_repeated:,}; if they are distinct, add a column to --by"
            )
        yield TrainingSource(source, model_name, params, layout, has_fixed_keys)


def _buffer_rows(source: Source, limit: int | None, progress: ProgressCallback) -> None:
    """Read up to `limit` rows of `source` into memory, and update its head to represent them."""
    rows = list(progress(islice(source, limit), min(filter(None, [limit, source.row_count]), default=None)))
    source.unread_rows(rows)
    # The first targets of a sorted table can have so few values that they resemble classes.
    targets = [y for _, y, *_ in rows if y is not None]
    if limit is None and infer_task(targets) != infer_task(source.head_targets):
        source.head_targets = targets


def check_trained_keys(model: Any, keys: tuple[str, ...]) -> None:
    """Raise ValueError if `keys`, the columns of --by, are given and are not those of the trained `model`."""
    if keys and keys != get_model_keys(model):
        raise ValueError(
            f"--by is {format_names(keys)}, but the checkpoint's model has by={getattr(model, 'by', None)!r}"
        )


def _select_model(
    source: Source, name: str, options: ReadOptions, limit: int | None, keys: tuple[str, ...] | None
) -> tuple[str, SeriesLayout]:
    """Return the name of the self-tuning model for `source`, and the result of the rule for series."""
    if keys:
        if any(isinstance(y, str) for y in source.head_targets):
            raise ValueError(
                f"--by needs a numeric target or a detector, but {source.schema.target!r} holds text"
            )
        layout = _find_source_series(source, name, options, limit, keys, False)
        return "autoforecaster", layout._replace(reason="--by names the key columns")
    is_regression = infer_source_task(source) == "regression"
    if is_regression and not source.has_features:
        layout = _find_source_series(source, name, options, limit, keys, False)
        if not layout.key_features:
            layout = _find_source_series(source, name, options, limit, (), False)
            layout = layout._replace(reason="the rows have no feature")
        return "autoforecaster", layout
    # Small integers are counts, and not classes, if each series has one for each date.
    if is_regression or infer_task(source.head_targets, source.schema.target or "", True) == "regression":
        layout = _find_source_series(source, name, options, limit, None, True)
        if keys is not None and layout.key_features:
            layout = SeriesLayout(False, f"{layout.reason}, but by is none")
        if layout.is_series and (is_regression or layout.key_features):
            return "autoforecaster", layout
        if is_regression:
            return "autosvr", layout
    return "autosvc", SeriesLayout(False)


def _find_source_series(
    source: Source,
    name: str,
    options: ReadOptions,
    limit: int | None,
    keys: tuple[str, ...] | None,
    tests_target: bool,
) -> SeriesLayout:
    """Apply the rule to the first `limit` rows of a file, or to the head of a source that is read once."""
    with ExitStack() as stack:
        head_rows = source.head_rows
        rows: Iterable[Row] = source.buffered_rows or head_rows
        if source.reread_rows and list_time_columns(head_rows):
            categorical = options.categorical
            if keys is None:
                # With many series, a key can be distinct in all of the first rows, and so resemble a row id.
                names = [*list_key_candidates(head_rows), *source.schema.ignore_reasons]
                categorical += tuple(name for name in names if name not in source.schema.declared_types)
            options = replace(options, categorical=categorical, skip_bad_rows=True)
            scanned = stack.enter_context(open_source(name, options, needs_features=False))
            head_rows, rows = scanned.head_rows, islice(scanned, limit and max(limit, MAX_HEAD_ROWS))
        return find_series(
            head_rows,
            lambda: rows,
            key_features=keys,
            tests_target=tests_target,
            time_column=source.schema.time,
        )
