"""The result of comparing an online model with batch refits, and its conclusion in sentences."""

import math
import textwrap
from dataclasses import dataclass
from typing import Any, Literal

from streamsvm.io.read.diagnostics import quote_value
from streamsvm.streaming.comparison.bootstrap import CONFIDENCE_LEVEL, ConfidenceInterval
from streamsvm.streaming.comparison.result import Comparison, format_score, format_table
from streamsvm.streaming.comparison.schedule import RefitSchedule
from streamsvm.streaming.evaluation.metrics import METRICS

Significance = Literal["better", "worse", "not significant", "undetermined"]

BATCH_REFIT_NAME = "batch refit"
LIGHTGBM_NAME = "lightgbm"

_LOSS_METRICS = ("mae", "log_loss")
_BASELINE_TITLES = {BATCH_REFIT_NAME: "its batch refit", LIGHTGBM_NAME: "LightGBM"}
_SIGNIFICANCE_PHRASES: dict[Significance, str] = {
    "better": "is significantly better than",
    "worse": "is significantly worse than",
    "not significant": "does not differ significantly from",
    "undetermined": "cannot be ranked against",
}
_LINE_WIDTH = 100


@dataclass(frozen=True)
class ScoreDifference:
    """The online model's score minus a batch model's, on the same rows.

    Attributes
    ----------
    baseline
        The name of the batch model.
    metric
        The name of the metric.
    value
        The difference, or None if either score is undefined.
    interval
        Its 95% confidence interval, or None if too few rows define the metric.
    """

    baseline: str
    metric: str
    value: float | None
    interval: ConfidenceInterval | None

    @property
    def is_significant(self) -> bool:
        """Whether the interval excludes 0."""
        return self.interval is not None and not self.interval.low <= 0 <= self.interval.high

    @property
    def is_lower_better(self) -> bool:
        """Whether the metric is a loss."""
        return self.metric in _LOSS_METRICS

    @property
    def significance(self) -> Significance:
        """How the online model compares with the batch model."""
        if self.interval is None:
            return "undetermined"
        if not self.is_significant:
            return "not significant"
        return "better" if (self.interval.high < 0) == self.is_lower_better else "worse"


@dataclass(frozen=True, kw_only=True)
class RefitComparison(Comparison):
    """The result of `compare_refits`. Its `str` is the conclusion, followed by tables.

    It has the attributes of `Comparison`. `task` can also be "detection", and `update_every` is the mean
    number of rows between fits.

    Attributes
    ----------
    differences
        The online model's difference from each batch model, by that model's name.
    seconds
        The time that each model took to predict and learn the rows after the warm-up, by name.
    schedule
        When the batch models were fitted.
    label_delay
        The number of further rows after which each label arrived.
    block_length
        The number of consecutive scored rows in a block of the bootstrap.
    """

    differences: dict[str, ScoreDifference]
    seconds: dict[str, float]
    schedule: RefitSchedule
    label_delay: int
    block_length: int

    def to_json(self) -> dict[str, Any]:
        """Return the comparison as plain data, under the keys that `streamsvm compare --json` prints."""
        differences = {
            name: {
                "text": f"{self.describe_difference(name)} {self.describe_cost(name)}",
                "difference": difference.value,
                "low": difference.interval and difference.interval.low,
                "high": difference.interval and difference.interval.high,
                "is_significant": difference.is_significant,
                "significance": difference.significance,
                "seconds": self.seconds[name],
                "memory_bytes": self.outcomes[name].memory_bytes,
            }
            for name, difference in self.differences.items()
        }
        return {
            "conclusion": {
                "text": self.describe_conclusion(),
                "seconds": self.seconds[self.model],
                "memory_bytes": self.outcomes[self.model].memory_bytes,
                "confidence_level": CONFIDENCE_LEVEL,
                "block_length": self.block_length,
                "baselines": differences,
            },
            **super().to_json(),
            "label_delay": self.label_delay,
            "schedule": {
                "interval": self.schedule.interval,
                "fits": len(self.schedule.indices),
                "reason": self.schedule.reason,
            },
        }

    def describe_conclusion(self) -> str:
        """State in one sentence whether the online model differs significantly from each batch model."""
        titles: dict[Significance, list[str]] = {}
        for name, difference in self.differences.items():
            titles.setdefault(difference.significance, []).append(_BASELINE_TITLES[name])
        clauses = [
            f"{_SIGNIFICANCE_PHRASES[significance]} "
            + (" and " if significance in ("better", "worse") else " or ").join(names)
            for significance, names in titles.items()
        ]
        return f"With refits {self.schedule.interval}, online {self.model} {', and '.join(clauses)}."

    def describe_difference(self, name: str) -> str:
        """State the scores of the online model and the batch model `name`, and their difference."""
        difference, metric = self.differences[name], METRICS[self.metric]
        online_score, batch_score = (
            "undefined" if score is None else format_score(self.metric, score)
            for score in (self.outcomes[self.model].score, self.outcomes[name].score)
        )
        direction = " (lower is better)" if difference.is_lower_better else ""
        scores = (
            f"{metric.title[0].upper()}{metric.title[1:]}{direction} is {online_score} online and "
            f"{batch_score} for {_BASELINE_TITLES[name]}."
        )
        if difference.value is None or difference.interval is None:
            return f"{scores} A class is too rare or too clustered to test the difference."
        scale, unit = (100, " points") if metric.is_fraction else (1, "")
        value, low, high = _format_signed([scale * x for x in (difference.value, *difference.interval)])
        return (
            f"{scores} The difference of {value}{unit} is {'' if difference.is_significant else 'not '}"
            f"significant ({CONFIDENCE_LEVEL:.0%} confidence interval: {low} to {high})."
        )

    def describe_cost(self, name: str) -> str:
        """State the time and the memory of the online model and of the batch model `name`."""
        online_cost, batch_cost = (
            f"{self.seconds[key]:,.2f} s and {self.outcomes[key].memory_bytes / 2**20:,.2f} MiB"
            for key in (self.model, name)
        )
        return f"The cost is {online_cost} online, against {batch_cost}."

    def describe_setup(self) -> str:
        """Describe the rows, the schedule, the label delay and the positive class in sentences."""
        extent = f"the first {self.rows:,}" if self.is_cut_short else f"{self.rows:,}"
        fit_count = len(self.schedule.indices)
        sentences = [
            f"{self.model} on {extent} rows, scored after a warm-up of {self.warm_up:,}.",
            f"Batch models are refitted {self.schedule.interval} ({fit_count:,} fit{'s' * (fit_count > 1)}).",
            self.schedule.reason,
        ]
        if self.label_delay:
            sentences.append(f"The label delay is {self.label_delay:,} row{'s' * (self.label_delay > 1)}.")
        if self.task == "detection":
            lightgbm_clause = ", and LightGBM with them" if LIGHTGBM_NAME in self.differences else ""
            sentences.append(f"The detectors learn without labels{lightgbm_clause}.")
        if self.model == "autoforecaster":
            sentences.append("A batch model forecasts all steps until its next fit without new targets.")
        if self.positive is not None:
            sentences.append(f"The positive class is {quote_value(self.positive)}.")
        return " ".join(filter(None, sentences))

    def build_summary_table(self) -> list[list[str]]:
        """Return the table of scores and costs as rows of strings, with the header first."""
        rows = [["model", METRICS[self.metric].title, "seconds", "p50 µs", "max µs", "MiB"]]
        for name, outcome in self.outcomes.items():
            rows.append(
                [
                    name,
                    format_score(self.metric, outcome.score),
                    f"{self.seconds[name]:,.2f}",
                    *(f"{outcome.latency_us[key]:,.0f}" for key in ("p50", "max")),
                    f"{outcome.memory_bytes / 2**20:,.2f}",
                ]
            )
        return rows

    def __str__(self) -> str:
        paragraphs = [
            self.describe_conclusion(),
            *(f"{self.describe_difference(name)} {self.describe_cost(name)}" for name in self.differences),
        ]
        tables = filter(None, [self.build_summary_table(), self.build_score_table()])
        return "\n\n".join(
            [*map(_wrap_text, paragraphs), *map(format_table, tables), _wrap_text(self.describe_setup())]
        )


def _wrap_text(text: str) -> str:
    return textwrap.fill(text, _LINE_WIDTH, break_on_hyphens=False)


def _format_signed(values: list[float]) -> list[str]:
    """Format `values` with signs and equal decimals, enough for 3 significant digits of the largest."""
    magnitude = max(map(abs, values))
    decimals = max(2 - math.floor(math.log10(magnitude)), 0) if 0 < magnitude < math.inf else 0
    return [f"{value:+,.{decimals}f}" if value else "0" for value in values]
