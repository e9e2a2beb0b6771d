"""Generators of four types of random row. Each returns a feature dict, and a signal for the target."""

import math

import numpy as np
from scipy import sparse

LABELS = ("pear", "apple", "quince", "fig")  # Not in sorted order, so codes and labels sort differently.
VOCABULARY_SIZE = 400
TOWNS = ("Ayr", "Bath", "Cork", "Derry", "Ely")


def draw_dense_row(rng, arrival):
    """Draw six numbers, one of which drifts. 10% of rows lie on a coarse grid, which gives duplicates."""
    values = rng.normal(size=6)
    if rng.random() < 0.1:
        values = np.sign(values)
    signal = math.sin(2 * values[0]) + values[1]
    values[2] += math.sin(arrival / 700)
    return dict(enumerate(values.tolist())), signal


def draw_sparse_row(rng, arrival):
    """Draw a few words from a skewed distribution, whose most frequent words change with `arrival`."""
    ranks = (VOCABULARY_SIZE * rng.random(rng.integers(0, 9)) ** 3).astype(int)
    words = (ranks + arrival // 500) % VOCABULARY_SIZE
    x = {word: rng.uniform(0.5, 1.5) for word in words.tolist()}
    return x, sum(value * math.cos(word) for word, value in x.items())


def draw_wide_row(rng, arrival):
    """Draw ten words from a vocabulary that is too large for the solver to form a Hessian."""
    words = (4 * VOCABULARY_SIZE * rng.random(10) ** 2).astype(int)
    x = {word: rng.uniform(0.2, 0.5) for word in words.tolist()}
    return x, sum(2 * value * math.cos(word) for word, value in x.items())


def draw_table_row(rng, arrival):
    """Draw named features: numbers on several scales, a flag, categories and missing values."""
    size, heat = rng.normal(size=2).tolist()
    town = int(rng.integers(len(TOWNS)))
    x = {
        "size": size * (1.5 + math.sin(arrival / 300)),
        "heat": 3 + 0.2 * heat,
        "is_new": bool(rng.random() < 0.2),
        "town": TOWNS[town],
        "season": f"season {arrival // 400}",  # Each category appears in only 400 consecutive rows.
    }
    if rng.random() < 0.02:
        x["ticket"] = f"ticket {arrival}"  # These values never repeat, so the model excludes the feature.
    for feature, missing_value in (("size", None), ("heat", math.nan), ("town", None)):
        if rng.random() < 0.08:
            x[feature] = missing_value
    return x, math.sin(2 * size) + 0.7 * heat + 0.4 * (town - 2)


def draw_label(rng, signal, n_classes):
    """Draw a noisy label. A fourth class is so rare that it appears late, and may leave the window again."""
    if n_classes > len(LABELS):  # The classes in the middle are common, and the others rare.
        return f"kind {round(np.clip(n_classes * (0.5 + signal / 8) + 0.5 * rng.normal(), 0, n_classes - 1))}"
    if n_classes == 4 and rng.random() < 0.005:
        return LABELS[3]
    thresholds = [0.3] if n_classes == 2 else [-0.6, 0.8]
    return LABELS[np.searchsorted(thresholds, signal + 0.3 * rng.normal())]


def build_batch(rng, draw_row, rows):
    """Return `rows` unchanged or, with probability 0.5, as the dense or sparse matrix for `draw_row`."""
    if draw_row is draw_table_row or rng.random() < 0.5:
        return rows
    if draw_row is draw_dense_row:
        return np.array([list(x.values()) for x in rows])
    matrix = sparse.lil_array((len(rows), 4 * VOCABULARY_SIZE))
    for row_index, x in enumerate(rows):
        for word, value in x.items():
            matrix[row_index, word] = value
    return matrix.tocsr()
