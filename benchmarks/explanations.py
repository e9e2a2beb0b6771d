"""The time of `explain_one` and `importances`, on synthetic rows."""

import timeit

import numpy as np
from scipy import sparse

from streamsvm import SVC, AutoSVC


def format_duration(function):
    function()  # The first call may compile.
    return f"{1000 * np.median(timeit.repeat(function, number=1, repeat=9)):.1f} ms"


def print_durations(name, model, X, y, x):
    model.learn_many(X, y)
    explain_duration = format_duration(lambda: model.explain_one(x))
    importances_duration = format_duration(lambda: model.importances) if isinstance(model, AutoSVC) else ""
    print(f"| {name} | {explain_duration} | {importances_duration} |")


def main():
    rng = np.random.default_rng(0)
    for n_features in (10, 20, 100):
        X = rng.normal(size=(2001, n_features))
        y = X[:, 0] * X[:, 1] + X[:, 2] > 0
        print_durations(
            f"`AutoSVC`, 2,001 rows of {n_features} features", AutoSVC(), X, y, dict(enumerate(X[0]))
        )
    X = sparse.random_array((2000, 50_000), density=20 / 50_000, format="csr", rng=rng)
    x = dict(zip(X[[0]].indices.tolist(), X[[0]].data, strict=True))
    print_durations("`SVC`, 2,000 rows with 20 non-zeros among 50,000", SVC(), X, rng.random(2000) > 0.5, x)
    X = rng.normal(size=(1_000_000, 10))
    y = X[:, 0] + rng.normal(size=len(X)) > 0
    print_durations(
        "Linear `SVC`, 1,000,000 rows of 10 features", SVC(kernel="linear"), X, y, dict(enumerate(X[0]))
    )


if __name__ == "__main__":
    main()
