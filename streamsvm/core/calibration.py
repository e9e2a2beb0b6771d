"""Probability calibration and decision thresholds, fitted online to held-out decision values.

Both are fitted to the decision value that each sample had before it was learned.

Each binary problem has Platt's sigmoid. With more than two classes, the pairwise probabilities are coupled by
the method of Wu, Lin and Weng. The result is raised to a fitted power, because it is underconfident.

Decision thresholds apply when the metric is not plain accuracy. An SVM overfits the few samples of a rare
class, so new rows of that class get much lower decision values, and a threshold of 0 misses them. The
threshold is instead set between the two classes' held-out values, which are modelled as normal distributions.
"""

import math

import numpy as np

from streamsvm.core.native.jit import compiled, inlined, inner, jitable
from streamsvm.core.native.record import Floats, Ints, Matrix, Record
from streamsvm.core.voting import ONE_VS_REST, VoteState, get_pair_index

# The slope, the offset, and the three distinct entries of their information matrix.
INITIAL_SIGMOID = (2.0, 0.0, 0.5, 0.0, 2.0)
INITIAL_POWER = (1.0, 5.0)  # The power and its Fisher information.
CALIBRATION_DECAY = 0.999  # The discount factor per sample.
_MIN_SLOPE = 0.05
MIN_PROBABILITY = 1e-9

# The count, mean and variance of the positive class's values, those of the negative class, and the threshold.
INITIAL_THRESHOLD = (1.0, 0.5, 0.25, 1.0, -0.5, 0.25, 0.0)
THRESHOLD = 6  # The threshold's index in that layout.
_MAX_THRESHOLD_COUNT = 100.0  # Samples per class. Beyond it, the mean and variance are moving averages.


class Calibration(Record):
    """The parameters and work arrays that map decision values to class probabilities."""

    sigmoids: Matrix  # Shape (n_problems, 5), in the layout of `INITIAL_SIGMOID`.
    power: Floats
    probabilities: Floats  # By class code.
    coupling_system: Matrix
    decay: float
    has_rare_class: bool  # Set by an ensemble whose primary member weights the classes equally.
    is_erased: bool  # Reset by an erasure or a batch. It must be refitted to the held samples before use.

    def __init__(self) -> None:
        super().__init__(sigmoids=np.zeros((0, 5)), power=np.array(INITIAL_POWER), decay=CALIBRATION_DECAY)

    def reserve_classes(self, n_problems: int, n_classes: int) -> None:
        """Grow the arrays to `n_problems` and `n_classes`. Each new problem gets the initial sigmoid."""
        added = np.tile(INITIAL_SIGMOID, (n_problems - len(self.sigmoids), 1))
        self.sigmoids = np.concatenate((self.sigmoids, added))
        self.probabilities = np.zeros(n_classes)
        self.coupling_system = np.zeros((n_classes, n_classes + 1))


def correct_priors(
    calibration: Calibration, positive: Ints, negative: Ints, counts: Ints, rates: Floats
) -> None:
    """Shift the sigmoids' offsets from the class frequencies of the training set to those of the stream.

    Parameters
    ----------
    calibration
        Changed in place.
    positive, negative : shape (n_problems,)
        The class codes of each binary problem. A negative class of -1 means all other classes.
    counts : shape (n_classes,)
        The number of samples of each class that the calibration was fitted to.
    rates : shape (n_classes,)
        Each class's arrivals per sample of the stream.
    """
    negative_counts, negative_rates = (
        np.where(negative < 0, by_class.sum() - by_class[positive], by_class[negative])
        for by_class in (counts, rates)
    )
    has_both_classes = (counts[positive] > 0) & (negative_counts > 0)
    odds_ratios = (rates[positive] * negative_counts)[has_both_classes] / (counts[positive] * negative_rates)[
        has_both_classes
    ]
    calibration.sigmoids[has_both_classes, 1] += np.log(odds_ratios)


def flip_sigmoids(sigmoids: Matrix, signs: Floats) -> Matrix:
    """Return a copy of `sigmoids`, with the two classes swapped in each problem whose sign is -1."""
    flipped = sigmoids.copy()
    flipped[:, [1, 3]] = sigmoids[:, [1, 3]] * signs[:, None] + 0.0
    return flipped


@jitable
def erase_calibration(calibration: Calibration) -> None:
    """Reset `calibration` to its initial values, and mark it for refitting."""
    if not calibration.is_erased:
        for sigmoid in calibration.sigmoids:
            for entry in range(len(sigmoid)):
                sigmoid[entry] = INITIAL_SIGMOID[entry]
        calibration.power[0], calibration.power[1] = INITIAL_POWER
        calibration.is_erased = True


@inlined
def sigmoid_predict(sigmoid: Floats, value: float) -> float:
    """Return the probability of the positive class at the decision `value`, clipped away from 0 and 1."""
    return min(
        max(1.0 / (1.0 + math.exp(-sigmoid[0] * value - sigmoid[1])), MIN_PROBABILITY),
        1.0 - MIN_PROBABILITY,
    )


@inner
def update_sigmoid(sigmoid: Floats, value: float, outcome: float, calibration: Calibration) -> None:
    """Apply one discounted recursive Newton step, for a decision `value` whose `outcome` is 1 or 0."""
    predicted = sigmoid_predict(sigmoid, value)
    value = min(max(value, -5.0), 5.0)  # An outlier would inflate the information and stall the fit.
    error = outcome - predicted
    # Both estimates have the same mean at convergence. Before it, the second converges slowly for a rare
    # class.
    variance = error * error if calibration.has_rare_class else predicted * (1.0 - predicted)
    decay = calibration.decay
    a = sigmoid[2] = decay * sigmoid[2] + (1.0 - decay) * INITIAL_SIGMOID[2] + variance * value * value
    b = sigmoid[3] = decay * sigmoid[3] + variance * value
    c = sigmoid[4] = decay * sigmoid[4] + (1.0 - decay) * INITIAL_SIGMOID[4] + variance
    step = error / (a * c - b * b)
    sigmoid[0] = max(sigmoid[0] + min(max(step * (c * value - b), -0.5), 0.5), _MIN_SLOPE)
    sigmoid[1] += min(max(step * (a - b * value), -0.5), 0.5)


@inner
def _couple_pairwise_probabilities(calibration: Calibration, votes: VoteState, values: Floats) -> None:
    """Set `probabilities` to the unnormalised minimiser of Σ (rⱼᵢ pᵢ - rᵢⱼ pⱼ)², which is (Q + 11ᵀ)⁻¹1."""
    system = calibration.coupling_system
    classes = votes.classes
    n_classes = votes.n_classes
    for i in range(n_classes):
        system[i, i] = system[i, n_classes] = 1.0
        for j in range(i):
            index = get_pair_index(classes[i], classes[j])
            pairwise_probability = sigmoid_predict(calibration.sigmoids[index], values[index])
            pairwise_probability = (
                pairwise_probability if classes[i] > classes[j] else 1.0 - pairwise_probability
            )
            system[j, i] = 1.0 - pairwise_probability * (1.0 - pairwise_probability)
            system[i, i] += (1.0 - pairwise_probability) ** 2
            system[j, j] += pairwise_probability**2
    for i in range(n_classes):
        for j in range(i + 1, n_classes):
            ratio = system[i, j] / system[i, i]
            row = system[j, j:]
            pivot = system[i, j:]
            for k in range(n_classes + 1 - j):
                row[k] -= ratio * pivot[k]
    for i in range(n_classes - 1, -1, -1):
        for j in range(i + 1, n_classes):
            system[i, n_classes] -= system[i, j] * system[j, n_classes]
        system[i, n_classes] /= system[i, i]
        calibration.probabilities[classes[i]] = max(system[i, n_classes], MIN_PROBABILITY)


@inner
def estimate_probabilities(calibration: Calibration, votes: VoteState, values: Floats) -> None:
    """Compute `calibration.probabilities` from decision `values`. A class outside the solution gets 0."""
    probabilities = calibration.probabilities
    classes = votes.classes[: votes.n_classes]
    for code in range(len(probabilities)):
        probabilities[code] = 0.0
    if votes.scheme == ONE_VS_REST:
        for code in classes:
            probabilities[code] = sigmoid_predict(calibration.sigmoids[code], values[code])
    else:
        _couple_pairwise_probabilities(calibration, votes, values)
    total = 0.0
    for code in classes:
        if len(classes) > 2:
            probabilities[code] **= calibration.power[0]
        total += probabilities[code]
    for code in classes:
        probabilities[code] /= total


@inner
def _update_power(calibration: Calibration, votes: VoteState, values: Floats, label: int) -> None:
    """Apply one discounted Newton step to the power, for a sample whose class code is `label`."""
    estimate_probabilities(calibration, votes, values)
    power = calibration.power
    mean = 0.0
    mean_square = 0.0
    for code in votes.classes[: votes.n_classes]:
        probability = calibration.probabilities[code]
        logarithm = math.log(probability) / power[0]
        mean = mean + probability * logarithm
        mean_square = mean_square + probability * logarithm * logarithm
    power[1] = (
        CALIBRATION_DECAY * power[1]
        + (1.0 - CALIBRATION_DECAY) * INITIAL_POWER[1]
        + mean_square
        - mean * mean
    )
    step = (math.log(calibration.probabilities[label]) / power[0] - mean) / power[1]
    power[0] = min(max(power[0] + min(max(step, -0.2), 0.2), 0.3), 5.0)


@inner
def update_calibration(calibration: Calibration, votes: VoteState, values: Floats, label: int) -> None:
    """Update `calibration` with one sample's decision `values` and its class code `label`."""
    classes = votes.classes[: votes.n_classes]
    is_present = False
    for code in classes:
        is_present |= code == label
    if calibration.is_erased or not is_present or len(classes) < 2:
        return
    if len(classes) > 2:
        _update_power(calibration, votes, values, label)
    for code in classes:
        if votes.scheme == ONE_VS_REST:
            update_sigmoid(calibration.sigmoids[code], values[code], 1.0 * (code == label), calibration)
        elif code != label:
            index = get_pair_index(label, code)
            update_sigmoid(calibration.sigmoids[index], values[index], 1.0 * (label > code), calibration)


@compiled
def update_calibration_many(calibration: Calibration, votes: VoteState, values: Matrix, labels: Ints) -> None:
    """Apply `update_calibration` to each row of `values`, of shape (n_rows, n_problems), in order."""
    for row in range(len(labels)):
        update_calibration(calibration, votes, values[row], labels[row])


@inner
def update_threshold(
    threshold: Floats, value: float, is_positive: bool, log_odds: float, imbalance: float
) -> None:
    """Update one binary problem's class moments with a decision value, and recompute its threshold.

    Parameters
    ----------
    threshold : shape (7,)
        In the layout of `INITIAL_THRESHOLD`. Changed in place.
    value, is_positive
        A sample's held-out decision value, and whether it belongs to the positive class.
    log_odds
        The log ratio of the total costs of false positives and false negatives, if every prediction were
        wrong.
    imbalance
        A factor from 0 to 1 on the threshold. For balanced classes, the SVM's own threshold of 0 is better.
    """
    moments = threshold[0 if is_positive else 3 :]
    deviation = value - moments[1]
    moments[0] = min(moments[0] + 1.0, _MAX_THRESHOLD_COUNT)
    moments[1] += deviation / moments[0]
    moments[2] += (deviation * deviation - moments[2]) / (moments[0] + 2.0)
    positive_std = math.sqrt(threshold[2]) + 1e-3
    negative_std = math.sqrt(threshold[5]) + 1e-3
    distance = max(threshold[1] - threshold[4], 0.25 * (positive_std + negative_std))
    midpoint = (threshold[1] * negative_std + threshold[4] * positive_std) / (positive_std + negative_std)
    cost_shift = min(max(log_odds * positive_std * negative_std / distance, -0.5 * distance), 0.5 * distance)
    threshold[THRESHOLD] = imbalance * (midpoint + cost_shift)


def flip_thresholds(thresholds: Matrix, signs: Floats) -> Matrix:
    """Return a copy of `thresholds`, with the two classes swapped in each problem whose sign is -1."""
    flipped = thresholds[:, [3, 4, 5, 0, 1, 2, THRESHOLD]] * [1, -1, 1, 1, -1, 1, -1] + 0.0
    return np.where(signs[:, None] < 0, flipped, thresholds)
