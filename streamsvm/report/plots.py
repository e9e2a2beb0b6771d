"""Plots of decision boundaries, learning curves and calibration, and helpers that the HTML report shares."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamsvm.extras import import_optional
from streamsvm.io.read.diagnostics import format_names
from streamsvm.models.base import Model
from streamsvm.preprocessing.feature_types import DeclaredType, get_feature_type, parse_value
from streamsvm.preprocessing.scalars import sort_values
from streamsvm.streaming.evaluation.evaluator import CurvePoints, LearningCurve, enumerate_rows, split_chunks
from streamsvm.streaming.evaluation.metrics import METRICS
from streamsvm.streaming.model_selection import get_model_task

AxisLimits = tuple[tuple[float, float], tuple[float, float]]
FeatureRows = Sequence[dict[Any, Any]]

METRIC_TITLES = {name: metric.title for name, metric in METRICS.items()} | {"mae": "mean absolute error"}

# Okabe and Ito's palette, which is distinguishable with color blindness, and four more colors.
_COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#222222"),
    *("#7b4fa3", "#8c6d31", "#999999", "#b2182b"),
)
_LINE_COLOUR = "#222222"
_PADDING_FRACTION = 0.08
_MAX_LABEL_CHARACTERS = 40
_MAX_LEGEND_ROWS = 12


def get_color(index: int) -> str:
    """Return the palette color for `index`, cyclically."""
    return _COLOURS[index % len(_COLOURS)]


def _get_or_create_axes(ax: Any) -> Any:
    return (
        import_optional("matplotlib.pyplot", "report").subplots(layout="constrained")[1] if ax is None else ax
    )


def _set_literal_text(text_artist: Any, value: object) -> None:
    """Set `text_artist` to `value`, truncated and without markup. matplotlib would parse `$` as a formula."""
    label = "".join(character if character.isprintable() else " " for character in str(value))
    if len(label) > _MAX_LABEL_CHARACTERS:
        label = label[: _MAX_LABEL_CHARACTERS - 1] + "…"
    text_artist.set(text=label, parse_math=False, usetex=False)


def label_axes(ax: Any, x_label: object, y_label: object) -> None:
    """Set both axis labels as literal text, and hide the top and right spines."""
    _set_literal_text(ax.xaxis.label, x_label)
    _set_literal_text(ax.yaxis.label, y_label)
    ax.spines[["top", "right"]].set_visible(False)


def add_legend(ax: Any, entries: Sequence[tuple[Any, object]], **options: Any) -> None:
    """Add a legend of `(artist, name)` entries, passing `options` to matplotlib.

    The names are set after the legend is created, because matplotlib can omit a label that starts with `_`.
    """
    options = {"fontsize": "small", "ncols": -(-len(entries) // _MAX_LEGEND_ROWS)} | options
    legend = ax.legend([artist for artist, _ in entries], ["?"] * len(entries), **options)
    for text, (_, name) in zip(legend.get_texts(), entries, strict=True):
        _set_literal_text(text, name)


def plot_boundary(
    model: Any,
    stream: Iterable[Any],
    *,
    features: Sequence[Hashable] | None = None,
    limits: AxisLimits | None = None,
    resolution: int = 150,
    ax: Any = None,
) -> Any:
    """Plot the decision regions of a classifier or a detector, with a ring around each support vector.

    With two classes, the boundary is a solid line and the margins are dashed lines.

    Parameters
    ----------
    model
        A streamsvm classifier or detector that has samples. It is not trained here.
    stream
        The pairs `(x, y)` to draw as points. For a detector, `y` may be None.
    features
        The two numeric features for the axes. It is required if there are more than two. Each other feature
        is fixed at its median or its most frequent category.
    limits
        `((x_min, x_max), (y_min, y_max))`, in the units of the features. The default includes all points.
    resolution
        The number of grid points along each axis at which the model is evaluated.
    ax
        The matplotlib axes to draw on. The default is those of a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    _check_boundary_model(model)
    rows = list(enumerate_rows(stream))
    if not rows or not model.n_samples:
        raise ValueError(
            f"plot_boundary needs rows to draw and a trained model, but stream has {len(rows)} rows "
            f"and model has {model.n_samples} samples"
        )
    samples, labels = [x for x, _, _, _ in rows], [y for _, y, _, _ in rows]
    typical_sample = _compute_typical_sample(samples, model.kinds or {})
    axis_features = _select_plot_features(typical_sample, features)
    points = _extract_coordinates(samples, axis_features)
    limits = limits or (_compute_padded_range(points[0]), _compute_padded_range(points[1]))
    x_grid, y_grid = (np.linspace(low, high, resolution) for low, high in limits)
    grid = [
        typical_sample | {axis_features[0]: x_value, axis_features[1]: y_value}
        for y_value in y_grid.tolist()
        for x_value in x_grid.tolist()
    ]
    support = _extract_coordinates(model.support().samples, axis_features)

    ax = _get_or_create_axes(ax)
    classes = list(getattr(model, "classes", ()))
    if len(classes) > 2:
        _draw_class_regions(ax, x_grid, y_grid, model.predict_many(grid), classes)
    else:
        _draw_decision_contours(ax, x_grid, y_grid, model.decision_many(grid), has_margins=bool(classes))
    entries = []
    for index, label in enumerate([*classes, *sort_values(set(labels).difference(classes))]):
        if any(has_label := [y == label for y in labels]):
            markers = ax.scatter(*points[:, has_label], s=12, color=get_color(index), linewidths=0, zorder=3)
            entries.append((markers, "sample" if label is None else label))
    support_markers = ax.scatter(
        *support, s=42, facecolors="none", edgecolors=_LINE_COLOUR, linewidths=0.6, zorder=3
    )
    ax.set(xlim=limits[0], ylim=limits[1])
    label_axes(ax, *axis_features)
    add_legend(ax, [*entries, (support_markers, "support vector")], loc="upper right")
    return ax


def _check_boundary_model(model: Any) -> None:
    """Raise TypeError unless `model` is a streamsvm classifier or detector."""
    if not isinstance(model, Model) or get_model_task(model) == "regression":
        raise TypeError(f"a boundary needs a streamsvm classifier or detector, not {type(model).__name__}")


def _compute_typical_sample(samples: FeatureRows, kinds: Mapping[Any, DeclaredType]) -> dict[Any, Any]:
    """Return each feature's median number, most frequent category, or middle row's date, text or vector."""
    typical_sample: dict[Any, Any] = {}
    for name in dict.fromkeys(name for x in samples for name in x):
        values_by_type: defaultdict[str, list[Any]] = defaultdict(list)
        for x in samples:
            value = parse_value(x[name], kinds.get(name)) if name in x else 0.0
            values_by_type[get_feature_type(value)].append(
                value if isinstance(value, float | str) else x[name]
            )
        numbers = [number for number in values_by_type.pop("number", ()) if not math.isnan(number)]
        if "category" in values_by_type:
            typical_sample[name] = statistics.mode(values_by_type["category"])
        elif values_by_type:
            values = max(values_by_type.values(), key=len)
            typical_sample[name] = values[len(values) // 2]
        elif numbers:
            typical_sample[name] = statistics.median(numbers)
    return typical_sample


def _select_plot_features(typical_sample: dict[Any, Any], features: Sequence[Hashable] | None) -> list[Any]:
    """Return the two numeric features for the axes: `features`, or else the only two in `typical_sample`."""
    numeric_names = [name for name, value in typical_sample.items() if isinstance(value, float)]
    axis_features = list(numeric_names if features is None else features)
    if (
        len(axis_features) != 2
        or axis_features[0] == axis_features[1]
        or any(name not in numeric_names for name in axis_features)
    ):
        raise ValueError(
            f"features must name two of the numeric features, which are {format_names(numeric_names)}, "
            f"but features={features!r}"
        )
    return axis_features


def _extract_coordinates(samples: FeatureRows, axis_features: Sequence[Hashable]) -> NDArray[np.float64]:
    return np.array([[parse_value(x.get(name, 0.0)) for x in samples] for name in axis_features], dtype=float)


def _compute_padded_range(values: NDArray[np.float64]) -> tuple[float, float]:
    """Return axis limits that include all `values`, with padding on both sides."""
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    padding = _PADDING_FRACTION * (high - low) or 1.0
    return low - padding, high + padding


def _draw_class_regions(ax: Any, x_grid: Any, y_grid: Any, predictions: Any, classes: Sequence[Any]) -> None:
    """Draw each class region and its border, given the `predictions` on the grid in row-major order."""
    class_indices = {label: index for index, label in enumerate(classes)}
    indices = np.array([class_indices[label] for label in predictions]).reshape(len(y_grid), len(x_grid))
    for index in np.unique(indices).tolist():
        region = (indices == index).astype(float)
        ax.contourf(x_grid, y_grid, region, levels=[0.5, 1.5], colors=[get_color(index)], alpha=0.18)
        ax.contour(x_grid, y_grid, region, levels=[0.5], colors=_LINE_COLOUR, linewidths=0.8)


def _draw_decision_contours(
    ax: Any, x_grid: Any, y_grid: Any, decision_values: Any, has_margins: bool
) -> None:
    """Draw the zero contour of the grid's `decision_values`, and the contours at ±1 if `has_margins`."""
    values = decision_values.reshape(len(y_grid), len(x_grid))
    level_bound = np.abs(values).max() + 1
    fill_colors = [get_color(0), get_color(1)] if has_margins else ["white", get_color(0)]
    ax.contourf(x_grid, y_grid, values, levels=[-level_bound, 0, level_bound], colors=fill_colors, alpha=0.18)
    ax.contour(x_grid, y_grid, values, levels=[0], colors=_LINE_COLOUR, linewidths=1.5)
    if has_margins:
        ax.contour(
            x_grid, y_grid, values, levels=[-1, 1], colors=_LINE_COLOUR, linewidths=0.8, linestyles="dashed"
        )


def plot_learning_curves(
    models: Mapping[Any, Any], stream: Iterable[Any], *, points: int = 25, ax: Any = None
) -> Any:
    """Plot the accuracy or mean absolute error of each model while it learns a stream.

    Parameters
    ----------
    models
        River classifiers or River regressors, by name. Each predicts every row and then learns it.
    stream
        The pairs `(x, y)`. They are loaded into memory.
    points
        The number of segments to divide the stream into. The metric is computed for each separately.
    ax
        The matplotlib axes to draw on. The default is those of a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    if not isinstance(models, Mapping):
        raise TypeError(f"models must be a dict of models by name, not {type(models).__name__}")
    curves = {name: LearningCurve(model) for name, model in models.items()}
    metric_names = {curve.metric_name for curve in curves.values()}
    if len(metric_names) != 1:
        raise ValueError(
            "models must hold either classifiers or regressors, but its tasks are "
            f"{sorted({curve.evaluator.task for curve in curves.values()})}"
        )
    if points < 1:
        raise ValueError(f"points must be at least 1, not {points!r}")
    if not (rows := list(enumerate_rows(stream))):
        raise ValueError("the stream has no rows")
    ax = _get_or_create_axes(ax)
    for chunk in split_chunks(rows, len(rows), points):
        for curve in curves.values():
            curve.process_rows(chunk)
    lines = [
        (draw_curve(ax, curve.points, index), name) for index, (name, curve) in enumerate(curves.items())
    ]
    label_stream_axes(ax, METRIC_TITLES[metric_names.pop()])
    add_legend(ax, lines)
    return ax


def draw_curve(ax: Any, curve: CurvePoints, index: int, **style: Any) -> Any:
    """Plot the `(row count, value)` points of `curve` in the color for `index`, and return the line."""
    return ax.plot(
        [row_count for row_count, _ in curve], [value for _, value in curve], color=get_color(index), **style
    )[0]


def label_stream_axes(ax: Any, title: str) -> None:
    """Label the x axis as a row count and the y axis as `title`, and add a grid."""
    label_axes(ax, "rows seen", title)
    ax.locator_params(axis="x", nbins=5, integer=True)
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.grid(alpha=0.25)


def plot_reliability(
    probabilities: Iterable[Mapping[Any, float]],
    labels: Iterable[Any],
    *,
    positive: Any = None,
    bins: int = 10,
    ax: Any = None,
) -> Any:
    """Plot a reliability diagram: the observed frequency of a class against its predicted probability.

    A marker's size shows the fraction of the predictions in its bin. The legend gives the expected
    calibration error: the mean distance from the diagonal, weighted by those fractions.

    Parameters
    ----------
    probabilities : shape (n_rows,)
        The result of `predict_proba_one` for each row, before the model learned it.
    labels : shape (n_rows,)
        The true labels.
    positive
        The class whose probability is evaluated. The default is each row's most probable class.
    bins
        The number of equal-width bins of probability.
    ax
        The matplotlib axes to draw on. The default is those of a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    probabilities, labels = list(probabilities), list(labels)
    if len(probabilities) != len(labels):
        raise ValueError(f"there are {len(probabilities)} predictions for {len(labels)} labels")
    if not all(isinstance(row_probabilities, Mapping) for row_probabilities in probabilities):
        raise TypeError("each prediction must be a dict of probabilities by label, as from predict_proba_one")
    if bins < 1:
        raise ValueError(f"bins must be at least 1, not {bins!r}")
    if not any(
        row_probabilities if positive is None else positive in row_probabilities
        for row_probabilities in probabilities
    ):
        raise ValueError(
            "no prediction has a probability" + ("" if positive is None else f" for {positive!r}")
        )

    observations = []
    for row_probabilities, label in zip(probabilities, labels, strict=True):
        if row_probabilities:
            evaluated_class = (
                max(row_probabilities, key=row_probabilities.__getitem__) if positive is None else positive
            )
            observations.append((row_probabilities.get(evaluated_class, 0.0), label == evaluated_class))
    confidences, is_correct = np.array(observations, dtype=float).T
    if len(invalid_values := confidences[~((confidences >= 0) & (confidences <= 1))]):
        raise ValueError(f"each probability must be from 0 to 1, not {invalid_values[0]:g}")
    bin_indices = np.unique(np.minimum((confidences * bins).astype(int), bins - 1), return_inverse=True)[1]
    counts = np.bincount(bin_indices)
    predicted, observed = (np.bincount(bin_indices, values) / counts for values in (confidences, is_correct))
    bin_fractions = counts / counts.sum()

    ax = _get_or_create_axes(ax)
    (diagonal,) = ax.plot([0, 1], [0, 1], color="grey", linestyle="dashed", linewidth=1)
    (line,) = ax.plot(predicted, observed, color=get_color(0))
    ax.scatter(predicted, observed, s=10 + 300 * bin_fractions, color=get_color(0))
    label_axes(
        ax, f"probability of {'the predicted class' if positive is None else positive}", "observed frequency"
    )
    calibration_error = bin_fractions @ np.abs(observed - predicted)
    add_legend(
        ax, [(line, f"calibration error {calibration_error:.3f}"), (diagonal, "ideal")], loc="upper left"
    )
    return ax
