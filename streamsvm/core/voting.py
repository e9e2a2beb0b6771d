"""Multi-class voting: selection of a class from the decision values of the binary problems."""

import math

import numpy as np

from streamsvm.core.native.jit import inlined, inner
from streamsvm.core.native.record import Floats, Ints, Record

ONE_VS_ONE, ONE_VS_REST, DAG = range(3)
MULTICLASS_SCHEMES = {"ovo": ONE_VS_ONE, "ovr": ONE_VS_REST, "dag": DAG}


class VoteState(Record):
    """The voting scheme, the classes that take part, and the scores of the last predicted row."""

    scheme: int  # ONE_VS_ONE, ONE_VS_REST or DAG.
    sorted_codes: Ints  # The class codes, sorted by label.
    n_classes: int
    # The first `n_classes` entries are the codes that have weight in the solution, sorted by label.
    classes: Ints
    scores: Floats  # By class code.
    confidence: Floats  # By class code: the sum of its pairwise decision values.


@inlined
def get_pair_index(first: int, second: int) -> int:
    """Return the index of the binary problem of two class codes. The higher code is its positive class."""
    higher = max(first, second)
    return higher * (higher - 1) // 2 + min(first, second)


@inlined
def get_pairwise_value(values: Floats, first: int, second: int) -> float:
    """Return the decision value of the class `first` against the class `second`."""
    value = float(values[get_pair_index(first, second)])
    return value if first > second else -value


@inner
def _count_votes(votes: VoteState, values: Floats) -> int:
    """Return the class with the most pairwise wins. As in LIBSVM, a tie goes to the label that sorts first.

    Each class's score is its vote count plus a confidence term of magnitude below 1/3.
    """
    classes = votes.classes
    scores = votes.scores
    confidence = votes.confidence
    winner = votes.classes[0]
    for position in range(votes.n_classes):
        class_code = classes[position]
        scores[class_code] = confidence[class_code] = 0.0
        for other_code in classes[:position]:
            value = get_pairwise_value(values, class_code, other_code)
            scores[class_code if value >= 0.0 else other_code] += 1.0
            confidence[class_code] += value
            confidence[other_code] -= value
    for code in classes[: votes.n_classes]:
        winner = code if scores[code] > scores[winner] else winner
    for code in classes[: votes.n_classes]:
        scores[code] += confidence[code] / (3.0 * (abs(confidence[code]) + 1.0))
    return int(winner)


@inner
def _traverse_decision_dag(votes: VoteState, values: Floats) -> int:
    """Compare the first and last remaining classes and eliminate the loser, until one remains. Return it.

    Each class's score is the number of classes that were eliminated before it.
    """
    first = 0
    last = votes.n_classes - 1
    for n_eliminated in range(votes.n_classes - 1):
        last_wins = get_pairwise_value(values, votes.classes[last], votes.classes[first]) >= 0.0
        votes.scores[votes.classes[first if last_wins else last]] = n_eliminated
        first = first + last_wins
        last = last - (not last_wins)
    votes.scores[votes.classes[first]] = votes.n_classes - 1
    return int(votes.classes[first])


@inner
def select_class(votes: VoteState, values: Floats) -> int:
    """Compute `votes.scores` from decision `values`, and return the predicted class code, or -1 for none."""
    for code in range(len(votes.scores)):
        votes.scores[code] = -math.inf
    if votes.n_classes == 0:
        return -1
    if votes.scheme != ONE_VS_REST:
        return _traverse_decision_dag(votes, values) if votes.scheme == DAG else _count_votes(votes, values)
    winner = votes.classes[0]
    for code in votes.classes[: votes.n_classes]:
        votes.scores[code] = values[code]
        winner = code if values[code] > values[winner] else winner
    return int(winner)


def renumber_problems(codes: Ints, scheme: int) -> tuple[Ints, Floats]:
    """Map the binary problems to a numbering in which the classes `codes` become 0, 1, 2 and so on.

    Returns
    -------
    old_indices : ndarray of shape (n_problems,)
        The previous index of each problem.
    signs : ndarray of shape (n_problems,)
        -1 where a problem's positive and negative classes are swapped, and otherwise 1.
    """
    if scheme == ONE_VS_REST:
        return codes, np.ones(len(codes))
    positive, negative = (codes[side] for side in np.tril_indices(len(codes), -1))
    higher = np.maximum(positive, negative)
    return higher * (higher - 1) // 2 + np.minimum(positive, negative), np.sign(positive - negative) * 1.0
