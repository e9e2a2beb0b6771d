"""The figures of the manual's page on partition trees. They are written to docs/images."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

import streamsvm
from benchmarks import common
from benchmarks.long import LARGE_LIGHTGBM, iter_streams
from streamsvm.core import SparseRows, build_row_table

IMAGE_DIRECTORY = Path(__file__).resolve().parents[1] / "docs" / "images"
GRID_SIZE = 360
CLASS_COLORS = ListedColormap(["#cfe3f5", "#fbdcc4"])


def compute_true_margin(X: np.ndarray) -> Any:
    """Return a function whose sign is a pattern that gets finer towards the right."""
    return np.sin(3 * X[:, 0] + 9 * X[:, 0] ** 2) * np.sin(11 * X[:, 1] + 3 * X[:, 0]) + 0.1


def benchmark_cells() -> None:
    """The cells and the decision boundaries of each tree, and of the model, on two features."""
    rng = np.random.default_rng(0)
    X = rng.random((8000, 2))
    model = streamsvm.AutoSVC()
    model.learn_many(X, compute_true_margin(X) + rng.normal(0, 0.1, len(X)) > 0)
    axis = np.linspace(0, 1, GRID_SIZE)
    grid = np.column_stack([values.ravel() for values in np.meshgrid(axis, axis)])
    # The trees have no public interface.
    state: Any = model._manager.state
    forest = state.backend._partition._get_forest()
    columns = [state.encoder.column_table.columns_by_name[name] for name in (0, 1)]
    table = build_row_table(SparseRows.from_matrix(grid, columns))
    sign = 1.0 if state.labels.codes[True] else -1.0

    figure = Figure(figsize=(11, 3.9), layout="constrained")
    *tree_axes, model_axes = figure.subplots(1, len(forest.trees) + 1)
    for number, (tree, axes) in enumerate(zip(forest.trees, tree_axes, strict=True), 1):
        values = np.empty(len(grid))
        for leaf, indices in forest.group_rows(tree, table, np.arange(len(grid))):
            svm = forest.get_svm(leaf)
            values[indices] = (
                sign * svm.compute_decision_values(svm.kernel.embed_rows(table, indices), 2)[:, 0]
            )
            (left, bottom), (right, top) = grid[indices].min(axis=0), grid[indices].max(axis=0)
            axes.plot(
                [left, right, right, left, left], [bottom, bottom, top, top, bottom], "k", linewidth=1.2
            )
        draw_classes(axes, axis, values, f"Tree {number}: {len(tree.leaves)} cells, one SVM in each")
    draw_classes(model_axes, axis, np.asarray(model.decision_many(grid)), "The model (dashed: true boundary)")
    model_axes.contour(
        axis,
        axis,
        compute_true_margin(grid).reshape(GRID_SIZE, -1),
        [0],
        colors="k",
        linewidths=0.8,
        linestyles="--",
    )
    figure.savefig(IMAGE_DIRECTORY / "partition-cells.png", dpi=90)


def draw_classes(axes: Any, axis: np.ndarray, values: np.ndarray, title: str) -> None:
    """Shade the two classes, and draw the boundary between them."""
    image = values.reshape(GRID_SIZE, -1)
    axes.imshow(image > 0, origin="lower", extent=(0, 1, 0, 1), cmap=CLASS_COLORS)
    axes.contour(axis, axis, image, [0], colors="#b2432f", linewidths=1)
    axes.set(title=title, xticks=[], yticks=[])


def benchmark_curves() -> None:
    """The error on the last quarter of each shuffled stream, after a fit on its first rows."""
    import lightgbm

    streams = [stream for stream in iter_streams() if stream.name != "flights"]
    figure = Figure(figsize=(11, 3.1), layout="constrained")
    for stream, axes in zip(streams, figure.subplots(1, len(streams), squeeze=False)[0], strict=True):
        split = len(stream.y) * 3 // 4
        row_counts = [1000, 3500, 11_000, split]
        peer_class = lightgbm.LGBMClassifier if stream.is_classification else lightgbm.LGBMRegressor
        peer_X = stream.X.astype(dict.fromkeys(stream.X.select_dtypes(exclude="number").columns, "category"))
        errors = []
        for row_count in row_counts:
            model = stream.create_model()
            model.learn_many(stream.X[:row_count], stream.y[:row_count])
            peer = peer_class(n_jobs=1, **LARGE_LIGHTGBM).fit(peer_X[:row_count], stream.y[:row_count])
            errors.append(
                [
                    stream.compute_error(predictions, split)
                    for predictions in (model.predict_many(stream.X[split:]), peer.predict(peer_X[split:]))
                ]
            )
            common.print_table_row(stream.name, row_count, *errors[-1])
        axes.plot(row_counts, errors, "o-", label=["streamsvm", "LightGBM"])
        axes.set(title=stream.name, xscale="log", xlabel="training rows", ylim=(0, None))
        axes.set_ylabel("error rate" if stream.is_classification else "mean absolute error")
    figure.axes[0].legend()
    figure.savefig(IMAGE_DIRECTORY / "partition-curves.png", dpi=90)


if __name__ == "__main__":
    with threadpool_limits(1):
        common.run_benchmarks(__doc__, benchmark_cells, benchmark_curves)
