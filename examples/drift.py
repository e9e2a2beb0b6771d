"""Track two rotating classes with a River pipeline, and animate its decision boundary.

python examples/drift.py --output drift.gif
"""

import argparse
import math
import random
from collections.abc import Hashable, Iterator
from pathlib import Path

from matplotlib.animation import PillowWriter
from matplotlib.figure import Figure
from river import compose, metrics

from streamsvm import SVC
from streamsvm.report import plot_boundary

WINDOW = 120
ROWS_PER_FRAME = 60


def generate_rotating_moons(row_count: int, seed: int = 0) -> Iterator[tuple[dict[Hashable, float], str]]:
    """Yield two interlocked arcs that rotate once. `serial` is a row counter that a model must ignore."""
    generator = random.Random(seed)
    for row in range(row_count):
        label, angle = generator.choice("AB"), generator.uniform(0, math.pi)
        point = complex(math.cos(angle) - 0.5, math.sin(angle) - 0.25) * (1 if label == "A" else -1)
        point += complex(generator.gauss(0, 0.15), generator.gauss(0, 0.15))
        point *= 1j ** (4 * row / row_count)
        yield {"x": point.real, "y": point.imag, "serial": row}, label


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=40)
    parser.add_argument("--output", type=Path, default=Path("drift.gif"))
    options = parser.parse_args(arguments)

    column_filter, svm = compose.Discard("serial"), SVC(C=10, gamma=1.0, window=WINDOW)
    models = {
        "sliding window": column_filter | svm,
        "never forgets": column_filter | svm.clone({"window": None}),
    }
    scores = {name: metrics.Accuracy() for name in models}
    stream = list(generate_rotating_moons(WINDOW + options.frames * ROWS_PER_FRAME))
    figure, writer = Figure(figsize=(4.4, 4.4)), PillowWriter(fps=8)
    ax = figure.add_axes((0, 0, 1, 0.93))
    with writer.saving(figure, options.output, dpi=80):
        for row_count, (x, y) in enumerate(stream, 1):
            for name, model in models.items():
                scores[name].update(y, model.predict_one(x))
                model.learn_one(x, y)
            if row_count > WINDOW and row_count % ROWS_PER_FRAME == 0:
                ax.clear()
                window_samples = [
                    (column_filter.transform_one(x), y) for x, y in stream[row_count - WINDOW : row_count]
                ]
                plot_boundary(svm, window_samples, limits=((-2.2, 2.2), (-2.1, 2.1)), ax=ax)
                ax.set_title(f"row {row_count:,}: the exact SVM of the last {WINDOW}", fontsize=11)
                ax.set_axis_off()
                writer.grab_frame()

    for name, score in scores.items():
        print(f"{name:<16}{score}")
    return {name: score.get() for name, score in scores.items()}


if __name__ == "__main__":
    main()
