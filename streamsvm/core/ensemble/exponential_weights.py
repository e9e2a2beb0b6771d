"""The compiled part of the ensemble: it averages the members' decision values with exponential weights.

A member's weight is proportional to exp(-learning_rate * loss), where the loss is its discounted prequential
error under the scoring metric. A classifier also learns decision thresholds and a probability calibration for
the average.

Exponential weights soon select one member. A classifier's additive member instead complements the others, so
its weight is fitted to the log loss of the calibrated mixture.
"""

import math

from streamsvm.core.calibration import (
    CALIBRATION_DECAY,
    THRESHOLD,
    Calibration,
    estimate_probabilities,
    sigmoid_predict,
    update_calibration,
    update_threshold,
)
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.record import Floats, Ints, Matrix, Record
from streamsvm.core.state.svm import IDLE, SVMState
from streamsvm.core.state.transaction import commit_transaction
from streamsvm.core.store.rows import TARGET, WEIGHT, SparseRows
from streamsvm.core.update.pipeline import finish_update
from streamsvm.core.update.prediction import predict_row
from streamsvm.core.voting import VoteState, get_pair_index, select_class

ACCURACY, BALANCED_ACCURACY, F1, ABSOLUTE_ERROR = range(4)
ACTUAL, PREDICTED, TRUE_POSITIVE = range(3)  # The rows of `ExponentialWeights.class_counts`.
LOSS_DECAY = 0.998  # The discount factor per sample, as are the next two.
_CLASS_DECAY = 0.9999
_RECENT_ERROR_DECAY = 0.97
MAX_TOTAL_CLASS_COUNT = 1 / (1 - _CLASS_DECAY)  # The limit of the sum of the discounted class counts.
_LEARNING_RATE = 0.3  # Each recent misclassification multiplies a member's weight by exp(-_LEARNING_RATE).
_REGRESSION_LOSS_FACTOR = 0.5  # The misclassifications that the best regressor's mean error counts as.
_RARE_CLASS_CALIBRATION_HORIZON = 50.0  # The calibration's time constant, in samples of a rare class.
_MAX_MISCLASSIFICATION_COST = 5.0  # It keeps one error on a rare class from dominating the weights.
_MAX_RELATIVE_ERROR = 20.0  # The same for an outlier target, in units of the best regressor's mean error.
INITIAL_ADDITIVE_WEIGHT = (0.6, 3.0)  # The additive member's weight, and its Fisher information.
_MAX_ADDITIVE_WEIGHT_STEP = 0.1
KERNEL_MEMBERS, ADDITIVE_MEMBER = range(2)  # The columns of `ExponentialWeights.group_values`.


class ExponentialWeights(Record):
    """The members of an ensemble, their losses and weights, and the prediction for the latest row."""

    scoring_metric: int
    max_decision_value: float  # Each member's decision values are clipped to this absolute value.
    predicts_most_probable: bool  # Whether the calibration selects the class, instead of the members' votes.
    n_active_members: int  # Those that are engines.
    active_members: (
        Ints  # The indices of those members, and then that of the partition member if it is active.
    )
    partition_index: int  # The index of the partition member, or -1 if it is inactive.
    partition_values: Floats  # Its decision values for the latest row, which Python computes.
    has_partition_values: bool  # If False, the primary member's values stand in for them.
    svm_states: list[SVMState]  # Those of the active members, and then that of any storage-only engine.
    requester_index: int  # The index in `svm_states` of the SVM whose status `predict_ensemble` returned.

    # The learned statistics.
    losses: Floats  # By member: the discounted sum of its errors, or infinity if it is inactive.
    weights: Floats  # By member. They sum to 1.
    learning_rate: float  # The decrease of a log weight per unit of loss.
    n_learned: int
    discounted_count: float  # The number of samples, discounted like the losses.
    recent_error: float  # A moving average of the primary member's error over a few dozen samples.
    class_counts: Matrix  # Discounted counts of actual, predicted and true positive labels, by class.
    thresholds: Matrix  # By binary problem: the decision threshold and the state of its estimator.
    calibration: Calibration
    additive_weight: Floats  # In the layout of `INITIAL_ADDITIVE_WEIGHT`. The other members share the rest.

    # The prediction for the latest row.
    member_predictions: Floats  # By member: its class code or regression output, or NaN if it is inactive.
    # By binary problem: the weighted mean of the kernel members' decision values, and the additive member's
    # value, which Python computes. The second is NaN if there is no such member.
    group_values: Matrix
    raw_decision_values: Floats  # By binary problem: the mixture of those two.
    decision_values: Floats  # `raw_decision_values` minus the decision thresholds.


@inner
def _compute_misclassification_cost(state: ExponentialWeights, actual: int, predicted: int) -> float:
    """Return the first-order decrease of the scoring metric if class `actual` is classified as `predicted`.

    The unit is the cost of a misclassification between classes of average size.
    """
    if state.scoring_metric == ACCURACY:
        return 1.0
    actual_counts = state.class_counts[ACTUAL]
    predicted_counts = state.class_counts[PREDICTED]
    true_positives = state.class_counts[TRUE_POSITIVE]
    n_classes = 0
    total_count = 0.0
    for count in actual_counts:
        n_classes += count > 0.0
        total_count += count
    if state.scoring_metric == BALANCED_ACCURACY:
        return float(total_count / n_classes / max(actual_counts[actual], 1.0))
    actual_total = actual_counts[actual] + predicted_counts[actual] + 1.0
    predicted_total = actual_counts[predicted] + predicted_counts[predicted] + 1.0
    false_negative_cost = (2.0 - 2.0 * true_positives[actual] / actual_total) / actual_total
    false_positive_cost = (2.0 * true_positives[predicted] + 0.5) / predicted_total**2
    return float(total_count / n_classes * (false_negative_cost + false_positive_cost))


@inner
def _update_thresholds(state: ExponentialWeights, votes: VoteState, values: Floats, label: int) -> None:
    """Update the decision threshold of each binary problem of class `label` from one sample's `values`."""
    actual_counts = state.class_counts[ACTUAL]
    for code in votes.classes[: votes.n_classes]:
        if code != label:
            problem_index = get_pair_index(label, code)
            positive_class = max(label, code)
            negative_class = min(label, code)
            false_positive_cost = max(actual_counts[negative_class], 1.0) * _compute_misclassification_cost(
                state, negative_class, positive_class
            )
            false_negative_cost = max(actual_counts[positive_class], 1.0) * _compute_misclassification_cost(
                state, positive_class, negative_class
            )
            value = min(max(values[problem_index], -state.max_decision_value), state.max_decision_value)
            imbalance = abs(actual_counts[negative_class] - actual_counts[positive_class]) / max(
                actual_counts[negative_class], actual_counts[positive_class], 1.0
            )
            update_threshold(
                state.thresholds[problem_index],
                value,
                label == positive_class,
                math.log(false_positive_cost / false_negative_cost),
                imbalance,
            )


@compiled
def fit_thresholds(state: ExponentialWeights, votes: VoteState, values: Matrix, labels: Ints) -> None:
    """Update the decision thresholds from `values`, of shape (n_rows, n_problems), and the rows' `labels`."""
    for row in range(len(labels)):
        _update_thresholds(state, votes, values[row], labels[row])


@compiled
def adapt_to_rare_class(state: ExponentialWeights) -> None:
    """Set the calibration's decay and, for accuracy, the decision thresholds.

    The most accurate threshold is where the calibrated probability is 0.5. With a rare class, the calibration
    decays slowly enough to cover many of its samples.
    """
    calibration = state.calibration
    if state.predicts_most_probable or (calibration.has_rare_class and state.scoring_metric == ACCURACY):
        for index in range(len(state.thresholds)):
            state.thresholds[index, THRESHOLD] = (
                -calibration.sigmoids[index, 1] / calibration.sigmoids[index, 0]
            )
    if not calibration.has_rare_class:
        calibration.decay = CALIBRATION_DECAY
        return
    total_count = 0.0
    majority_count = 0.0
    for count in state.class_counts[ACTUAL]:
        total_count += count
        majority_count = max(majority_count, count)
    calibration.decay = max(
        CALIBRATION_DECAY,
        1.0 - (total_count - majority_count + 1.0) / (total_count + 1.0) / _RARE_CLASS_CALIBRATION_HORIZON,
    )


@compiled
def compute_exponential_weights(losses: Floats, rate: float, loss_scale: float, weights: Floats) -> None:
    """Compute weights that are proportional to exp(-rate * loss / loss_scale) and sum to 1.

    Parameters
    ----------
    losses : ndarray of shape (n_experts,)
        At least one loss is finite. An infinite loss gets the weight 0.
    rate : float
        The learning rate, per `loss_scale` of loss.
    loss_scale : float
        The unit of the losses. It is positive.
    weights : ndarray of shape (n_experts,)
        The output.
    """
    min_loss = math.inf
    for loss in losses:
        min_loss = min(min_loss, loss)
    total = 0.0
    for index in range(len(weights)):
        regret = losses[index] - min_loss
        weights[index] = math.exp(-rate * regret / loss_scale) if regret < math.inf else 0.0
        total += weights[index]
    for index in range(len(weights)):
        weights[index] /= total


@compiled
def update_learning_rate(state: ExponentialWeights) -> None:
    """Set the learning rate. In regression, it is inversely proportional to the best member's mean error."""
    state.learning_rate = _LEARNING_RATE
    if state.scoring_metric == ABSOLUTE_ERROR:
        min_loss = math.inf
        for loss in state.losses:
            min_loss = min(min_loss, loss)
        state.learning_rate *= (
            _REGRESSION_LOSS_FACTOR * state.discounted_count / min_loss if min_loss > 0.0 else 1e300
        )


@inner
def _subtract_thresholds(state: ExponentialWeights) -> None:
    """Compute `decision_values` from `raw_decision_values`."""
    for index in range(len(state.decision_values)):
        state.decision_values[index] = state.raw_decision_values[index] - state.thresholds[index, THRESHOLD]


@inner
def _mix_group_values(state: ExponentialWeights) -> None:
    """Compute `raw_decision_values` from `group_values`."""
    for index in range(len(state.raw_decision_values)):
        value = state.group_values[index, KERNEL_MEMBERS]
        difference = state.group_values[index, ADDITIVE_MEMBER] - value
        state.raw_decision_values[index] = (
            value if math.isnan(difference) else value + state.additive_weight[0] * difference
        )


@inner
def _update_mixture(state: ExponentialWeights, votes: VoteState, label: int) -> None:
    """Apply one discounted Newton step to the additive member's weight, and one to the calibration."""
    _mix_group_values(state)
    calibration, weight = state.calibration, state.additive_weight
    gradient = information = 0.0
    for code in votes.classes[: votes.n_classes]:
        if code == label:
            continue
        index = get_pair_index(label, code)
        sigmoid = calibration.sigmoids[index]
        slope = sigmoid[0] * (
            state.group_values[index, ADDITIVE_MEMBER] - state.group_values[index, KERNEL_MEMBERS]
        )
        if not math.isnan(slope):
            probability = sigmoid_predict(sigmoid, state.raw_decision_values[index])
            gradient += ((label > code) - probability) * slope
            information += probability * (1.0 - probability) * slope * slope
    weight[1] += information + (1.0 - calibration.decay) * (INITIAL_ADDITIVE_WEIGHT[1] - weight[1])
    step = min(max(gradient / weight[1], -_MAX_ADDITIVE_WEIGHT_STEP), _MAX_ADDITIVE_WEIGHT_STEP)
    weight[0] = min(max(weight[0] + step, 0.0), 1.0)
    update_calibration(calibration, votes, state.raw_decision_values, label)


@compiled
def fit_mixture(
    state: ExponentialWeights, votes: VoteState, values: tuple[Matrix, Matrix], labels: Ints
) -> None:
    """Update the additive member's weight and the calibration from the two groups' held-out `values`."""
    for row in range(len(labels)):
        for index in range(len(state.group_values)):
            state.group_values[index, KERNEL_MEMBERS] = values[KERNEL_MEMBERS][row, index]
            state.group_values[index, ADDITIVE_MEMBER] = values[ADDITIVE_MEMBER][row, index]
        _update_mixture(state, votes, labels[row])


@inner
def _add_member_values(state: ExponentialWeights, member_index: int, values: Floats, class_code: int) -> None:
    """Record a member's prediction, and add its weighted decision `values` to the average."""
    state.member_predictions[member_index] = (
        values[0] if state.scoring_metric == ABSOLUTE_ERROR else class_code
    )
    for index in range(len(state.raw_decision_values)):
        state.group_values[index, KERNEL_MEMBERS] += state.weights[member_index] * min(
            max(values[index], -state.max_decision_value), state.max_decision_value
        )


@inner
def _select_ensemble_class(state: ExponentialWeights, with_probabilities: bool) -> int:
    """Compute the scores, and if needed the probabilities, of the latest row. Return its class code."""
    votes = state.svm_states[0].votes
    winner = select_class(votes, state.decision_values)
    # With two classes, the threshold already makes the more probable one win.
    needs_probabilities = state.predicts_most_probable and votes.n_classes > 2
    if with_probabilities or needs_probabilities:
        estimate_probabilities(state.calibration, votes, state.raw_decision_values)
    if not needs_probabilities:
        return winner
    probabilities, scores = state.calibration.probabilities, votes.scores
    best = top = votes.classes[0]
    for code in votes.classes[: votes.n_classes]:
        best = code if probabilities[code] > probabilities[best] else best
        top = code if scores[code] > scores[top] else top
    scores[best], scores[top] = scores[top], scores[best]  # The predicted class has the highest score.
    return int(best)


@compiled
def predict_ensemble(state: ExponentialWeights, rows: SparseRows, with_probabilities: bool) -> int:
    """Predict the first row of `rows` with every active member, and average their decision values.

    The results are written to `state`, and the votes to the primary member's buffers.

    Returns
    -------
    int
        The class code, -1 if there is no class, or 0 for a regressor. A value below -1 is `-1 - status`: the
        caller must handle that status for the member `state.requester_index`, and call again.
    """
    for index in range(len(state.group_values)):
        state.group_values[index, KERNEL_MEMBERS] = 0.0
        value = state.group_values[index, ADDITIVE_MEMBER]
        if abs(value) > state.max_decision_value:
            state.group_values[index, ADDITIVE_MEMBER] = math.copysign(state.max_decision_value, value)
    for member_index in range(len(state.member_predictions)):
        state.member_predictions[member_index] = math.nan
    for active_index in range(state.n_active_members):
        svm = state.svm_states[active_index]
        member_index = state.active_members[active_index]
        outcome = predict_row(svm, rows, 0, with_probabilities=False)
        if outcome < -1:
            state.requester_index = active_index
            return outcome
        _add_member_values(state, member_index, svm.decision_values, outcome)
    if state.partition_index >= 0:
        primary = state.svm_states[0]
        values = state.partition_values if state.has_partition_values else primary.decision_values
        outcome = select_class(primary.votes, values) if primary.formulation.is_classification else 0
        _add_member_values(state, state.partition_index, values, outcome)
    _mix_group_values(state)
    _subtract_thresholds(state)
    if state.scoring_metric == ABSOLUTE_ERROR:
        return 0
    return _select_ensemble_class(state, with_probabilities)


@compiled
def predict_classes(
    state: ExponentialWeights, raw_values: Matrix, with_probabilities: bool, class_codes: Ints, out: Matrix
) -> None:
    """Write each row's class to `class_codes`, and its probabilities or else its scores to `out`."""
    results = state.calibration.probabilities if with_probabilities else state.svm_states[0].votes.scores
    for row in range(len(raw_values)):
        for index in range(len(state.raw_decision_values)):
            state.raw_decision_values[index] = raw_values[row, index]
        _subtract_thresholds(state)
        class_codes[row] = _select_ensemble_class(state, with_probabilities)
        for code in range(out.shape[1]):
            out[row, code] = results[code]


@inner
def _compute_member_error(state: ExponentialWeights, member_index: int, target: float) -> float:
    """Return a member's error on the latest row, or the primary member's if it was inactive at the time.

    That applies with a rare class too, where the number of errors says little about how well a member ranks.
    """
    uses_primary = state.calibration.has_rare_class or math.isnan(state.member_predictions[member_index])
    prediction = state.member_predictions[0 if uses_primary else member_index]
    if state.scoring_metric == ABSOLUTE_ERROR:
        return float(abs(prediction - target))
    return (
        0.0
        if prediction == target or prediction < 0
        else _compute_misclassification_cost(state, int(target), int(prediction))
    )


@inner
def _compute_error_limits(state: ExponentialWeights, target: float) -> tuple[float, float]:
    """Return the members' smallest error on the latest row, and the limit for it and for each regret."""
    min_error = math.inf
    min_loss = math.inf
    for member_index in state.active_members:
        min_error = min(min_error, _compute_member_error(state, member_index, target))
        min_loss = min(min_loss, state.losses[member_index])
    if state.scoring_metric != ABSOLUTE_ERROR or min_loss <= 0.0:
        return 0.0, math.inf
    return min_error, _MAX_RELATIVE_ERROR * min_loss / max(state.discounted_count, 1.0)


@inner
def _update_class_statistics(state: ExponentialWeights, primary: SVMState, label: int) -> float:
    """Update the class counts, calibration and thresholds with `label`, and return the losses' step size.

    The step size is at most 1. It is smaller with a rare class, so that the losses cover enough of its
    samples.
    """
    class_counts = state.class_counts
    was_known = primary.formulation.class_count[label] > 1
    if was_known:
        _update_mixture(state, primary.votes, label)
        _subtract_thresholds(state)
        predicted = select_class(primary.votes, state.decision_values)
        class_counts[PREDICTED, predicted] += 1.0
        class_counts[TRUE_POSITIVE, predicted] += predicted == label
    class_counts[ACTUAL, label] += 1.0
    if state.scoring_metric != ACCURACY and was_known:
        _update_thresholds(state, primary.votes, state.raw_decision_values, label)
    rarest = label
    for code in range(class_counts.shape[1]):
        for count_index in range(len(class_counts)):
            class_counts[count_index, code] *= _CLASS_DECAY
        rarest = code if 0.0 < class_counts[ACTUAL, code] < class_counts[ACTUAL, rarest] else rarest
    adapt_to_rare_class(state)
    return min(1.0, _MAX_MISCLASSIFICATION_COST / _compute_misclassification_cost(state, rarest, rarest))


@inner
def _update_losses(state: ExponentialWeights, target: float) -> None:
    """Update the losses and weights from the predictions that were made before the latest row was learned."""
    step_size = (
        1.0
        if state.scoring_metric == ABSOLUTE_ERROR
        else _update_class_statistics(state, state.svm_states[0], int(target))
    )
    decay = 1.0 - (1.0 - LOSS_DECAY) * step_size
    min_error, limit = _compute_error_limits(state, target)
    state.n_learned += 1
    state.discounted_count = decay * state.discounted_count + 1.0
    for member_index in state.active_members:
        regret = _compute_member_error(state, member_index, target) - min_error
        error = step_size * (min(min_error, limit) + min(regret, limit))
        state.losses[member_index] = decay * state.losses[member_index] + error
        if member_index == 0:
            state.recent_error += (1.0 - _RECENT_ERROR_DECAY) * (error - state.recent_error)
    update_learning_rate(state)
    compute_exponential_weights(state.losses, state.learning_rate, 1.0, state.weights)


@compiled
def finish_ensemble_update(
    state: ExponentialWeights, rows: SparseRows, should_score: bool, n_finished: int, should_commit: bool
) -> None:
    """Complete the update for a row that every member has prepared.

    The selected steps run in one compiled call, so no Python exception can interrupt them.

    Parameters
    ----------
    state
        The ensemble's state.
    rows
        The row, with its target and weight. It is read only if `should_score` is true.
    should_score
        Whether to update the losses and weights.
    n_finished
        The number of `svm_states` whose prepared solutions to publish.
    should_commit
        Whether to commit the transaction.
    """
    if should_score and rows.metadata[0, WEIGHT] > 0.0:
        _update_losses(state, rows.metadata[0, TARGET])
    for active_index in range(n_finished):
        if state.svm_states[active_index].phase != IDLE:
            finish_update(state.svm_states[active_index])
    if should_commit:
        commit_transaction(state.svm_states[0].transaction)
