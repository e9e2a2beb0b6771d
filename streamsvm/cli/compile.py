"""The `streamsvm compile` command, which fills Numba's cache."""

import pickle
from typing import Any

import click

from streamsvm.cli.options import json_option
from streamsvm.cli.output import print_result


@click.command("compile")
@json_option
def command(as_json: bool) -> None:
    """Compile all solver code ahead of time.

    Later runs then start quickly. Use this when you build a container image.
    """
    from streamsvm.core import can_cache, get_compilation_seconds

    if can_cache():
        _compile_all_routines()
    if not can_cache():  # This also detects a write that failed during the compilation.
        raise OSError("no cache directory for compiled code is writable: set NUMBA_CACHE_DIR to one that is")
    print_result({"seconds": get_compilation_seconds()}, as_json)


def _compile_all_routines() -> None:
    """Train small models that call every compiled function, so that Numba compiles each signature."""
    import numpy as np

    from streamsvm.models.auto import AutoSVC, AutoSVR
    from streamsvm.models.classifiers import SVC, LargeMarginClassifier
    from streamsvm.models.detector.estimator import AutoDetector

    X = np.random.default_rng(0).normal(size=(3600, 64))
    y = X[:, 0] + X[:, 1] ** 2 > 1
    # Large batches: dense and sparse kernel tiles, cached or not, in float32 and in float64.
    for rows in (X, X[:, :44], X[:, :4]):
        for row_count in (len(rows), 1500):
            model = SVC(solver="osuna", tol=0.01)
            model.learn_many(rows[:row_count], y[:row_count])
            model.predict_many(rows)
            model.decision_many(rows)
    SVC(kernel="laplacian", class_weight="balanced", solver="osuna").learn_many(X[:100], y[:100])
    for small_model in (SVC(gamma=0.5), AutoSVC(class_weight="balanced"), SVC(kernel="linear", solver="smo")):
        _exercise_model(small_model, X[:400, :4], y[:400])
    read_only_rows = X[:10, :4].copy()  # Numba types such an array differently inside a tuple.
    read_only_rows.flags.writeable = False
    # The partition trees. The window is smaller than the batch, so that each further row evicts a sample.
    for tree_model, targets in ((AutoSVC(window=3500), y), (AutoSVR(window=3500), X[:, 0])):
        tree_model.learn_many(X[:, :4], targets)
        tree_model.predict_many(X[:10, :4])
        tree_model.predict_many(read_only_rows)
        tree_model.learn_many(X[:10, :4], targets[:10])
        tree_model.forget(len(X))
        tree_model.certificate()
    smooth_model = LargeMarginClassifier(loss="logistic")
    smooth_model.learn_many(X[:1000, :4], y[:1000])
    smooth_model.learn_many(X[1000:1001, :4], y[1000:1001])
    sparse_model, sparse_rows = SVC(), [{f"word{index}": 1.0} for index in range(400)]
    sparse_model.learn_many(sparse_rows, y[:400])
    sparse_model.predict_many(sparse_rows)
    # Tuning on wide rows, and on rare categories.
    AutoSVC().learn_many(X.reshape(-1, 320)[:40], y[:40])
    AutoSVC().learn_many([{"x": X[index, 0], "name": f"n{index // 2}"} for index in range(40)], y[:40])
    detector = AutoDetector()
    detector.learn_many(X[:100, :4])
    detector.learn_many(X[100:200, :4])
    detector.score_one({0: 1e9})
    # The linear solver: a large batch, small batches on a large model, and many columns.
    narrow_rows = X.reshape(-1, 8)
    model = SVC(kernel="linear", class_weight="balanced", window=None)
    model.learn_many(narrow_rows, narrow_rows[:, 0] + narrow_rows[:, 1] ** 2 > 1)
    for start in range(0, 100, 10):
        model.learn_many(narrow_rows[start : start + 10], narrow_rows[start : start + 10, 1] > 0)
    _exercise_model(model, narrow_rows[:20], narrow_rows[:20, 0] > 0)
    SVC(kernel="linear", solver="linear").learn_many(np.eye(1100), y[:1100])


def _exercise_model(model: Any, X: Any, y: Any) -> None:
    """Call the methods that learn, relabel, erase, predict, resize and restore `model`."""
    model.learn_many(X, y)
    model.relabel(1, not y[1])
    model.forget(0)
    model.predict_proba_many(X)
    model.predict_proba_one({0: None})
    model.mutate({"window": 100})
    pickle.loads(pickle.dumps(model)).certificate()
