"""The report of a comparison: one self-contained HTML file, with its charts embedded as SVG images."""

import base64
import io
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from typing import Any, NamedTuple

from streamsvm.extras import import_optional
from streamsvm.io.atomic import write_file_atomically
from streamsvm.report.plots import (
    METRIC_TITLES,
    add_legend,
    draw_curve,
    get_color,
    label_axes,
    label_stream_axes,
)
from streamsvm.streaming.comparison.refit_result import RefitComparison
from streamsvm.streaming.comparison.result import (
    LATENCY_PERCENTILES,
    Comparison,
    Outcome,
    format_percentage,
)
from streamsvm.streaming.evaluation.metrics import METRICS

IndexedOutcomes = list[tuple[int, Outcome]]  # A model's index determines its color in every chart.

_FIGURE_SIZE_INCHES = (5.2, 3.9)
_BAR_FIGURE_SIZE_INCHES = (5.2, 2.0)
# Above this ratio of maximum to median, the y axis is logarithmic, so that one diverging model does not
# flatten the other curves.
_MAX_LINEAR_SCALE_RATIO = 20
_MIN_PLOTTED_DEVIATION = 1e-12  # A logarithmic axis has no zero.
# These modes often coincide, and solid lines would hide each other.
_LINE_STYLES = {"chunking": (0, (4, 2)), "osuna": (0, (1, 2))}


class Chart(NamedTuple):
    """A rendered chart. `uri` is a data URI of its SVG image."""

    title: str
    caption: str
    uri: str


def _describe_curve_scope(metric: str) -> str:
    return "on each segment of the stream" if METRICS[metric].is_row_mean else "on all rows so far"


def _render_refit_charts(comparison: RefitComparison) -> Iterator[Chart]:
    """Yield the charts of a comparison with refits, in page order. They omit the dummy baselines."""
    entries = [
        (index, outcome)
        for index, (name, outcome) in enumerate(comparison.outcomes.items())
        if name == comparison.model or name in comparison.differences
    ]
    metric = METRIC_TITLES[comparison.metric]
    yield Chart(
        "Difference in score",
        f"The online {metric} minus each batch model's, with its 95% confidence interval from a paired "
        f"bootstrap with a block length of {comparison.block_length:,}. An interval that crosses 0 is not "
        "significant.",
        _render_svg_uri(lambda ax: _draw_differences(ax, comparison, entries[1:])),
    )
    yield Chart(
        "Score along the stream",
        f"The {metric} {_describe_curve_scope(comparison.metric)}.",
        _render_svg_uri(lambda ax: _draw_curves(ax, entries, "score", metric)),
    )
    seconds = [comparison.seconds[outcome.name] for _, outcome in entries]
    yield Chart(
        "Time",
        "The total for predictions and training. More frequent refits take proportionally longer.",
        _render_svg_uri(lambda ax: _draw_bars(ax, entries, seconds, "seconds"), _BAR_FIGURE_SIZE_INCHES),
    )
    yield Chart(
        "Memory",
        "The size of each model at the end of the stream.",
        _render_svg_uri(lambda ax: _draw_memory(ax, entries), _BAR_FIGURE_SIZE_INCHES),
    )


def _render_solver_charts(comparison: Comparison) -> Iterator[Chart]:
    """Yield the charts of a comparison of solvers, in page order."""
    all_outcomes = list(enumerate(comparison.outcomes.values()))
    modes = [entry for entry in all_outcomes if entry[1].kind == "mode"]
    reference_outcomes = [all_outcomes[0], *(entry for entry in all_outcomes if entry[1].kind != "mode")]
    metric = METRIC_TITLES[comparison.metric]
    scope = _describe_curve_scope(comparison.metric)
    yield Chart(
        "Online against batch",
        f"The {metric} of one SVM {scope}, for each training mode.",
        _render_svg_uri(lambda ax: _draw_curves(ax, modes, "score", metric)),
    )
    yield Chart(
        "Against other models",
        f"The {metric} {scope}.",
        _render_svg_uri(lambda ax: _draw_curves(ax, reference_outcomes, "score", metric)),
    )
    yield Chart(
        "Latency",
        "The time to predict and learn one row. A periodic mode is slow only when it solves.",
        _render_svg_uri(lambda ax: _draw_latencies(ax, all_outcomes)),
    )
    yield Chart(
        "Deviation from the batch solution",
        "The mean absolute difference in decision values from an SVM fitted to the current window.",
        _render_svg_uri(lambda ax: _draw_deviations(ax, modes)),
    )
    yield Chart(
        "Support vectors",
        "The cost of a prediction grows with their number.",
        _render_svg_uri(lambda ax: _draw_curves(ax, modes, "n_support", "support vectors")),
    )
    yield Chart(
        "Memory",
        "At the end of the stream. An SVM's figure includes its kernel cache, which cache_size limits.",
        _render_svg_uri(lambda ax: _draw_memory(ax, all_outcomes)),
    )


def _render_svg_uri(
    draw: Callable[[Any], None], size_inches: tuple[float, float] = _FIGURE_SIZE_INCHES
) -> str:
    """Call `draw` on the axes of a new figure, and return the figure as an SVG data URI."""
    figure = import_optional("matplotlib.figure", "report").Figure(figsize=size_inches, layout="constrained")
    draw(figure.subplots())
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _get_line_style(outcome: Outcome) -> dict[str, Any]:
    """Return the matplotlib line properties for `outcome`. Dashed lines are drawn above solid ones."""
    return {
        "linestyle": _LINE_STYLES.get(outcome.name, "solid"),
        "linewidth": 1.5,
        "zorder": 2 + (outcome.name in _LINE_STYLES),
    }


def _add_top_legend(ax: Any, lines: list[tuple[Any, object]]) -> None:
    add_legend(ax, lines, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)


def _draw_curves(ax: Any, entries: IndexedOutcomes, key: str, title: str, **style: Any) -> None:
    """Draw the curve `key` of each outcome, with `title` as the label of the y axis."""
    lines: list[tuple[Any, object]] = [
        (draw_curve(ax, outcome.curves[key], index, **_get_line_style(outcome), **style), outcome.name)
        for index, outcome in entries
    ]
    values = [value for _, outcome in entries for _, value in outcome.curves[key] if value > 0]
    if values and max(values) > _MAX_LINEAR_SCALE_RATIO * statistics.median(values):
        ax.set_yscale("log")
    label_stream_axes(ax, title)
    _add_top_legend(ax, lines)


def _draw_deviations(ax: Any, entries: IndexedOutcomes) -> None:
    """Draw each mode's deviation from the batch solution, on a logarithmic axis."""
    _draw_curves(ax, entries, "gap", "gap", marker="o", markersize=3)
    for line in ax.lines:
        line.set_ydata([max(deviation, _MIN_PLOTTED_DEVIATION) for deviation in line.get_ydata()])
    ax.relim()
    ax.set_yscale("log")


def _draw_latencies(ax: Any, entries: IndexedOutcomes) -> None:
    """Draw the latency percentiles of each outcome, on a logarithmic axis."""
    lines: list[tuple[Any, object]] = []
    for index, outcome in entries:
        latencies_us = [outcome.latency_us[name] for name in LATENCY_PERCENTILES]
        (line,) = ax.semilogy(
            list(LATENCY_PERCENTILES),
            latencies_us,
            color=get_color(index),
            marker=".",
            **_get_line_style(outcome),
        )
        lines.append((line, outcome.name))
    label_axes(ax, "percentile", "µs per row")
    ax.grid(alpha=0.25)
    _add_top_legend(ax, lines)


def _draw_memory(ax: Any, entries: IndexedOutcomes) -> None:
    """Draw the final memory use of each outcome as a horizontal bar."""
    _draw_bars(ax, entries, [outcome.memory_bytes / 2**20 for _, outcome in entries], "MiB")


def _draw_bars(ax: Any, entries: IndexedOutcomes, values: list[float], unit: str) -> None:
    """Draw one of `values` for each outcome as a horizontal bar."""
    positions = [index for index, _ in entries]
    ax.bar_label(ax.barh(positions, values, color=list(map(get_color, positions))), fmt="{:,.2f}", padding=3)
    ax.set_yticks(positions, [outcome.name for _, outcome in entries], parse_math=False, usetex=False)
    ax.invert_yaxis()
    ax.margins(x=0.15)
    label_axes(ax, unit, "")


def _draw_differences(ax: Any, comparison: RefitComparison, entries: IndexedOutcomes) -> None:
    """Draw the online model's difference from each batch model in `entries`, with its interval."""
    scale, unit = (100, ", points") if METRICS[comparison.metric].is_fraction else (1, "")
    for index, outcome in entries:
        difference = comparison.differences[outcome.name]
        if difference.value is not None and difference.interval is not None:
            limits = [scale * limit for limit in difference.interval]
            ax.plot(limits, [index, index], "|-", color=get_color(index), linewidth=2.5, markersize=14)
            ax.plot(scale * difference.value, index, "o", color=get_color(index), markersize=9)
    ax.axvline(0, color="#222222", linewidth=1)
    extent = max(map(abs, ax.get_xlim()))
    ax.set(xlim=(-extent, extent), ylim=(entries[-1][0] + 0.7, entries[0][0] - 0.7))
    ax.set_yticks([index for index, _ in entries], [outcome.name for _, outcome in entries])
    is_lower_better = comparison.differences[entries[0][1].name].is_lower_better
    left, right = ("online", "batch") if is_lower_better else ("batch", "online")
    ax.set_title(f"← {left} is better", loc="left", fontsize="medium")
    ax.set_title(f"{right} is better →", loc="right", fontsize="medium")
    ax.locator_params(axis="x", nbins=6)
    ax.grid(axis="x", alpha=0.25)
    label_axes(ax, f"difference in {METRICS[comparison.metric].title}{unit}", "")


def require_report_libraries() -> None:
    """Raise ModuleNotFoundError if the `report` extra is missing. Call this before a long comparison."""
    for module in ("jinja2", "matplotlib"):
        import_optional(module, "report")


def write_report(
    comparison: Comparison,
    path: str | os.PathLike[str],
    *,
    source: str | None = None,
    target: Any = None,
    features: Sequence[Any] = (),
) -> None:
    """Write the tables and charts of a comparison as a self-contained HTML file.

    Parameters
    ----------
    comparison
        The result of `compare_refits` or `compare`, from `streamsvm.streaming.comparison`.
    path
        The file to create or replace.
    source
        The name or path of the data, for the title. Only its last path segment is shown.
    target
        The name of the target, to show on the page.
    features
        The names of the features. The page lists the first 100.
    """
    jinja2 = import_optional("jinja2", "report")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"percentage": format_percentage, "color": get_color}
    template = resources.files("streamsvm.report").joinpath("page.html").read_text(encoding="utf-8")
    if isinstance(comparison, RefitComparison):
        title, conclusion = "Online learning versus batch refits", comparison.describe_conclusion()
        differences = [
            (name, item.significance, comparison.describe_difference(name), comparison.describe_cost(name))
            for name, item in comparison.differences.items()
        ]
        charts = _render_refit_charts(comparison)
    else:
        title, conclusion, differences = "Batch versus online", "", []
        charts = _render_solver_charts(comparison)
    page = environment.from_string(template).render(
        # The template gets only plain data with literal keys, so it depends on no attribute name.
        comparison=comparison.to_json(),
        title=title,
        conclusion=conclusion,
        differences=differences,
        description=comparison.describe_setup(),
        summary_table=comparison.build_summary_table(),
        score_table=comparison.build_score_table(),
        charts=[(chart.title, chart.caption, chart.uri) for chart in charts],
        source=source and os.path.basename(source),
        target=target,
        features=features,
    )
    write_file_atomically(path, [page.encode(errors="replace")])
