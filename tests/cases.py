"""Helpers that divide the parameter sets of a test between the default run and `--long`."""

import itertools

import pytest


def mark_long(*values):
    """Return one parameter set that runs only with `--long`."""
    return pytest.param(*values, marks=pytest.mark.long)


def combine_parameters(*axes, stride):
    """Return the Cartesian product of `axes`, with about 1 in `stride` combinations in the default run.

    A combination runs by default if the sum of its indices is a multiple of `stride`. So if one axis has at
    least `stride` values, every combination of the other axes runs by default.
    """
    cases = []
    for indexed_values in itertools.product(*map(enumerate, axes)):
        indices, values = zip(*indexed_values, strict=True)
        cases.append(mark_long(*values) if sum(indices) % stride else pytest.param(*values))
    return cases
