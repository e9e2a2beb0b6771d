"""Show data piling: with far more features than samples, the hinge loss puts most samples on the margin.

Distance-weighted discrimination (DWD) does not.

python examples/data_piling.py --output piling.png
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from streamsvm import SVC, LargeMarginClassifier


def make_gaussian_classes(
    row_count: int, feature_count: int, seed: int
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Generate two Gaussian classes whose means differ only in the first feature."""
    X, y = np.random.default_rng(seed).normal(size=(row_count, feature_count)), np.resize([-1, 1], row_count)
    X[:, 0] += 2.2 * y
    return X, y


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=60)
    parser.add_argument("--features", type=int, default=500)
    parser.add_argument("--output", type=Path, default=Path("piling.png"))
    options = parser.parse_args(arguments)

    X, y = make_gaussian_classes(options.rows, options.features, seed=0)
    X_test, y_test = make_gaussian_classes(2000, options.features, seed=1)
    models = {
        "hinge": SVC(kernel="linear", C=1, window=None),
        "DWD": LargeMarginClassifier(loss="dwd", kernel="linear", C=1, window=None),
    }
    figure, piled_fractions = Figure(figsize=(7, 3.4), layout="constrained"), {}
    for ax, (name, model) in zip(figure.subplots(2), models.items(), strict=True):
        model.learn_many(X, y)
        values = model.decision_many(X)
        margins = y * values
        piled_fractions[name] = float(np.mean(margins < margins.min() + 1e-4))
        error = np.mean(model.predict_many(X_test) != y_test)
        summary = f"{name}: {piled_fractions[name]:.0%} at the smallest margin, test error {error:.1%}"
        print(summary)
        for label in (-1, 1):
            ax.plot(values[y == label], np.flatnonzero(y == label), ".")
        ax.set_title(summary, fontsize=10)
        ax.set(yticks=[], ylabel="sample")
    figure.supxlabel("decision value", fontsize=10)
    figure.savefig(options.output)
    return piled_fractions


if __name__ == "__main__":
    main()
