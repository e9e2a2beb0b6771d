"""The results of a comparison, and their text tables."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from streamsvm.io.read.diagnostics import quote_value
from streamsvm.streaming.evaluation.evaluator import CurvePoints
from streamsvm.streaming.evaluation.metrics import METRICS

ModelCategory = Literal["mode", "self-tuning", "baseline"]

LATENCY_PERCENTILES = {"p50": 50.0, "p90": 90.0, "p99": 99.0, "p99.9": 99.9, "max": 100.0}
_LATENCY_COLUMNS = ("mean", "p50", "p99", "p99.9")


def summarize_latencies(seconds: ArrayLike) -> dict[str, float]:
    """Return the mean and the `LATENCY_PERCENTILES` of the latencies `seconds`, in microseconds."""
    latencies_us = 1e6 * np.asarray(seconds)
    percentiles = np.percentile(latencies_us, list(LATENCY_PERCENTILES.values())).tolist()
    return {"mean": float(latencies_us.mean()), **dict(zip(LATENCY_PERCENTILES, percentiles, strict=True))}


@dataclass(frozen=True)
class Outcome:
    """One model's results on the rows after the warm-up.

    Attributes
    ----------
    name
        The model's name in the comparison.
    kind
        "mode" for a mode of the compared SVM, "self-tuning" or "baseline".
    score
        The value of the comparison's `metric`. A fraction is between 0 and 1.
    scores
        The value of each applicable metric, by name.
    recall
        The recall by class, or None for a regressor.
    latency_us
        The mean and the percentiles of the time to predict and learn one row, in microseconds.
    memory_bytes
        The model's size at the end.
    n_support
        The number of support vectors at the end, or None for a baseline.
    gap
        The mean absolute difference between the mode's decision values and the batch solution's, averaged
        over the stream. It is None unless `kind` is "mode" and solvers are compared.
    final_gap
        The largest such difference at the end, after the mode has solved for all its rows.
    curves
        "score", "gap" and "n_support" along the stream, as pairs of a row count and a value.
    """

    name: str
    kind: ModelCategory
    score: float | None
    scores: dict[str, float | None]
    recall: dict[str, float | None] | None
    latency_us: dict[str, float]
    memory_bytes: int
    n_support: int | None
    gap: float | None
    final_gap: float | None
    curves: dict[str, CurvePoints]

    def to_json(self) -> dict[str, Any]:
        """Return the results as plain data, under the keys that `streamsvm compare --json` prints."""
        return {
            "name": self.name,
            "kind": self.kind,
            "score": self.score,
            "scores": dict(self.scores),
            "recall": None if self.recall is None else dict(self.recall),
            "latency_us": dict(self.latency_us),
            "memory_bytes": self.memory_bytes,
            "n_support": self.n_support,
            "gap": self.gap,
            "final_gap": self.final_gap,
            "curves": {name: list(curve) for name, curve in self.curves.items()},
        }


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Its `str` is a table.

    Attributes
    ----------
    model, params
        The name of the compared SVM, and the parameters that its modes share.
    task
        "classification" or "regression".
    metric
        The name of the primary metric.
    rows
        The number of rows that were learned, including the warm-up.
    is_cut_short
        Whether the stream had more than `limit` rows.
    warm_up
        The number of initial rows that were not scored.
    update_every
        The number of rows between solves of the periodic modes.
    outcomes
        The results by model name.
    warnings
        A message for each baseline that failed and was removed.
    positive
        The positive class, or None unless there are two classes.
    """

    model: str
    params: dict[str, Any]
    task: str
    metric: str
    rows: int
    is_cut_short: bool
    warm_up: int
    update_every: int
    outcomes: dict[str, Outcome]
    warnings: list[str]
    positive: Any = None

    def to_json(self) -> dict[str, Any]:
        """Return the comparison as plain data, under the keys that `streamsvm compare --json` prints."""
        return {
            "model": self.model,
            "params": dict(self.params),
            "task": self.task,
            "metric": self.metric,
            "rows": self.rows,
            "is_cut_short": self.is_cut_short,
            "warm_up": self.warm_up,
            "update_every": self.update_every,
            "outcomes": {name: result.to_json() for name, result in self.outcomes.items()},
            "warnings": list(self.warnings),
            "positive": self.positive,
        }

    def describe_setup(self) -> str:
        """Describe the row count, the warm-up, the solve interval and the positive class in sentences."""
        extent = f"the first {self.rows:,}" if self.is_cut_short else f"{self.rows:,}"
        return (
            f"{self.model} on {extent} rows, scored after a warm-up of {self.warm_up:,}. "
            f"Rows between solves for chunking, osuna and the batch refit: {self.update_every:,}."
            + ("" if self.positive is None else f" The positive class is {quote_value(self.positive)}.")
        )

    def build_summary_table(self) -> list[list[str]]:
        """Return the table of scores, latencies and sizes as rows of strings, with the header first."""
        latencies = [f"{name} µs" for name in _LATENCY_COLUMNS]
        rows = [["model", METRICS[self.metric].title, *latencies, "MiB", "SVs", "gap", "final gap"]]
        for outcome in self.outcomes.values():
            rows.append(
                [
                    outcome.name,
                    format_score(self.metric, outcome.score),
                    *(f"{outcome.latency_us[name]:,.0f}" for name in _LATENCY_COLUMNS),
                    f"{outcome.memory_bytes / 2**20:,.2f}",
                    "-" if outcome.n_support is None else f"{outcome.n_support:,}",
                    _format_number(outcome.gap, 2),
                    _format_number(outcome.final_gap, 2),
                ]
            )
        return rows

    def build_score_table(self) -> list[list[str]]:
        """Return the table of all applicable metrics, header first. It is empty if only one applies."""
        metrics = list(next(iter(self.outcomes.values())).scores)
        if len(metrics) == 1:
            return []
        rows = [["model", *(METRICS[name].title for name in metrics)]]
        for outcome in self.outcomes.values():
            rows.append([outcome.name, *(format_score(name, outcome.scores[name]) for name in metrics)])
        return rows

    def __str__(self) -> str:
        tables = map(format_table, filter(None, [self.build_summary_table(), self.build_score_table()]))
        return "\n\n".join([*tables, self.describe_setup().replace(". ", ".\n", 2)])


def format_table(rows: list[list[str]]) -> str:
    """Join `rows` into lines, with the first column aligned left and the others aligned right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)])
        for row in rows
    )


def format_score(name: str, value: float | None) -> str:
    """Format a `value` of the metric `name`."""
    metric = METRICS[name]
    if metric.is_fraction:
        return format_percentage(value)
    return _format_number(value, 4) if value is None or metric.task == "regression" else f"{value:.3f}"


def format_percentage(value: float | None) -> str:
    """Format a fraction as a percentage, or None as "-"."""
    return "-" if value is None else f"{value:.2%}"


def _format_number(value: float | None, digits: int) -> str:
    """Format `value` with at least `digits` significant digits, or None as "-"."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if 10 ** (digits - 1) <= value < 1e9 else f"{value:.{digits}g}"
