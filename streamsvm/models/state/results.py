"""A model's binary problems and support vectors, in terms of the user's labels and ids."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from streamsvm.core import SupportVectors


class BinaryProblemRef(NamedTuple):
    """A reference to one of a model's binary problems.

    Attributes
    ----------
    key
        Its key in results: a pair of labels, one label with "ovr", or None if the model is not a classifier.
    problem_index
        Its index in the engine.
    sign
        The factor, 1 or -1, that makes its decision value positive for the label that sorts last.
    """

    key: Any
    problem_index: int
    sign: float


class Support(NamedTuple):
    """A model's support vectors, in order of arrival. Each list has one entry for each support vector.

    Attributes
    ----------
    ids
        The ids, or the arrival numbers of samples without one.
    samples
        The features, as dicts by feature name.
    multipliers
        The signed multipliers. With more than two classes, each is a dict by binary problem.

    Examples
    --------
    >>> from streamsvm import SVC
    >>> model = SVC(kernel="linear")
    >>> model.learn_many([[1.0], [3.0], [9.0]], ["low", "high", "high"], ids=["a", "b", "c"])
    >>> model.support().ids
    ['a', 'b']
    """

    ids: list[Any]
    samples: list[dict[Any, Any]]
    multipliers: list[Any]


def map_problems(
    problems: list[BinaryProblemRef], function: Callable[[BinaryProblemRef], Any], default: Any
) -> Any:
    """Apply `function` to `problems`. Return a dict by key for several, one result for one, or `default`."""
    if len(problems) > 1:
        return {problem.key: function(problem) for problem in problems}
    return function(problems[0]) if problems else default


def compute_signed_multipliers(vectors: SupportVectors, problems: list[BinaryProblemRef]) -> list[Any]:
    """Return each support vector's multiplier, or with several `problems` a dict of them by problem key."""
    by_vector = vectors.multipliers[[problem.problem_index for problem in problems]].T.tocsr()
    if len(problems) <= 1:
        multipliers: list[Any] = (by_vector @ np.array([problem.sign for problem in problems])).tolist()
        return multipliers
    pairs = zip(by_vector.indices.tolist(), by_vector.data.tolist(), strict=True)
    entries = [(problems[index].key, problems[index].sign * beta) for index, beta in pairs]
    return [dict(entries[start:stop]) for start, stop in itertools.pairwise(by_vector.indptr)]
