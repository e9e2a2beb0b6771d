"""Evaluate several models on several streams, optionally in parallel."""

import copy
import itertools
import os
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from streamsvm.io.options import ReadOptions
from streamsvm.io.source import open_source
from streamsvm.models.parallel import submit_task
from streamsvm.streaming.column_usage import declare_feature_types
from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator
from streamsvm.streaming.model_selection import check_source_targets, get_model_task

SamplePairs = Iterable[tuple[Any, Any]]


class FileStream:
    """A file or a named data set that each worker opens separately.

    Parameters
    ----------
    source
        A path, or a name such as "river:Bananas". Standard input is not allowed.
    **options
        The fields of `ReadOptions`, such as `target`.

    Examples
    --------
    >>> from streamsvm import SVC
    >>> [outcome] = evaluate_many({"svc": SVC()}, {"bananas": FileStream("river:Bananas")}, limit=50)
    >>> outcome.scores["rows"]
    50
    """

    def __init__(self, source: str | os.PathLike[str], **options: Any) -> None:
        self.source_name, self.options = os.fspath(source), ReadOptions(**options)
        if self.source_name == "-":
            raise ValueError("standard input can be read only once, and each model reads the whole stream")


Stream = FileStream | SamplePairs | Callable[[], SamplePairs]


@dataclass(frozen=True)
class Outcome:
    """The result of evaluating one model on one stream.

    Attributes
    ----------
    model, stream
        Their keys in the arguments of `evaluate_many`.
    scores
        The metrics that `streamsvm run --json` prints, including "seconds". It is empty after an error.
    trained
        The trained model if `keep_models` was True, and otherwise None.
    error
        The exception that stopped the evaluation, or None.
    """

    model: Hashable
    stream: Hashable
    scores: dict[str, Any]
    trained: Any = None
    error: Exception | None = None


def grid(model: Any, **choices: Iterable[Any]) -> dict[str, Any]:
    """Build an untrained clone of `model` for each combination of parameter values.

    Parameters
    ----------
    model
        A River model.
    **choices
        The values to try, by parameter name.

    Returns
    -------
    dict
        The clones, each under a name that lists its parameter values.

    Examples
    --------
    >>> from streamsvm import SVC
    >>> list(grid(SVC(), C=[1, 10], kernel=["rbf"]))
    ["C=1, kernel='rbf'", "C=10, kernel='rbf'"]
    """
    for name, values in choices.items():
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise TypeError(f"{name} must be a list of values to try, not {values!r}")
    models = {}
    for values in itertools.product(*choices.values()):
        params = dict(zip(choices, values, strict=True))
        models[", ".join(f"{name}={value!r}" for name, value in params.items())] = model.clone(params)
    return models


def evaluate_many(
    models: Mapping[Any, Any],
    streams: Mapping[Any, Stream],
    executor: Executor | None = None,
    *,
    limit: int | None = None,
    keep_models: bool = False,
) -> list[Outcome]:
    """Run a test-then-train evaluation of a copy of each model on each stream.

    Parameters
    ----------
    models
        River classifiers, regressors or anomaly detectors, by name.
    streams
        The streams by name. Each is a `FileStream`, a collection of `(x, y)` such as a River data set, or a
        function that returns such pairs.
    executor
        Runs each pair of a model and a stream as one task. If None, they run in the calling thread.
    limit
        The maximum number of rows to read from each stream.
    keep_models
        Whether the outcomes include the trained models.

    Returns
    -------
    list of Outcome
        The outcomes, ordered by model and then by stream. A pair that fails issues a warning and has its
        `error` set, and the other pairs continue.

    Examples
    --------
    >>> from concurrent.futures import ThreadPoolExecutor
    >>> from river import datasets
    >>> from streamsvm import SVC
    >>> models = grid(SVC(), kernel=["linear", "rbf"])
    >>> with ThreadPoolExecutor(2) as pool:
    ...     outcomes = evaluate_many(models, {"bananas": datasets.Bananas()}, pool, limit=300)
    >>> max(outcomes, key=lambda outcome: outcome.scores["accuracy"]).model
    "kernel='rbf'"
    """
    _validate_arguments(models, streams, limit)
    tasks = {
        (model, stream): partial(_evaluate_model, models[model], streams[stream], limit, keep_models)
        for model, stream in itertools.product(models, streams)
    }
    if executor is None:
        return [_collect_outcome(*pair, task) for pair, task in tasks.items()]
    futures: list[Future[Any]] = []
    try:
        for task in tasks.values():
            futures.append(submit_task(executor, task))
        return [_collect_outcome(*pair, future.result) for pair, future in zip(tasks, futures, strict=True)]
    finally:
        for future in futures:  # After a KeyboardInterrupt, this cancels the tasks that are still queued.
            future.cancel()


def _validate_arguments(models: Mapping[Any, Any], streams: Mapping[Any, Stream], limit: int | None) -> None:
    """Raise TypeError or ValueError if an argument of `evaluate_many` is invalid."""
    for parameter, value in (("models", models), ("streams", streams)):
        if not isinstance(value, Mapping):
            raise TypeError(f"{parameter} must be a dict by name, not a {type(value).__name__}")
    if limit is not None and limit < 1:
        raise ValueError(f"limit must be at least 1 row, or None, not {limit!r}")
    for model in models.values():
        get_model_task(model)
    for name, stream in streams.items():
        if isinstance(stream, Iterator):
            raise TypeError(
                f"the stream {name!r} can be read only once: give a list, or a function that makes it"
            )
        if isinstance(stream, str) or not (isinstance(stream, FileStream | Iterable) or callable(stream)):
            raise TypeError(
                f"the stream {name!r} must be a FileStream, a collection of (x, y) or a function, "
                f"not a {type(stream).__name__}"
            )


def _collect_outcome(
    model: Hashable, stream: Hashable, get_result: Callable[[], tuple[dict[str, Any], Any]]
) -> Outcome:
    """Call `get_result`, and convert its return value or its exception to an outcome."""
    try:
        return Outcome(model, stream, *get_result())
    except Exception as error:
        warnings.warn(f"the model {model!r} failed on the stream {stream!r}: {error!r}", stacklevel=3)
        return Outcome(model, stream, {}, error=error)


def _evaluate_model(
    model: Any, stream: Stream, limit: int | None, return_model: bool
) -> tuple[dict[str, Any], Any]:
    """Evaluate a copy of `model` on `stream`. Return the scores, and the copy if `return_model` is True."""
    # Both are copied: threads share arguments, and River's synthetic streams store their random state.
    evaluator, start_time, n_skipped = PrequentialEvaluator(copy.deepcopy(model)), time.perf_counter(), 0
    if isinstance(stream, FileStream):
        with open_source(stream.source_name, stream.options) as source:
            check_source_targets(evaluator.task, source)
            declare_feature_types(evaluator.model, source.schema)
            evaluator.process_rows(itertools.islice(source, limit), reject=source.diagnostics.reject_row)
        n_skipped = source.diagnostics.n_skipped
    else:
        pairs = stream() if callable(stream) else copy.copy(stream)
        evaluator.process_rows(
            (x, y, {}, line_number) for line_number, (x, y) in enumerate(itertools.islice(pairs, limit), 1)
        )
    scores = evaluator.get_summary() | {"skipped": n_skipped, "seconds": time.perf_counter() - start_time}
    return scores, evaluator.model if return_model else None
