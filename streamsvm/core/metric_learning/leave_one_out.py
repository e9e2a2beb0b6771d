"""The leave-one-out loss of kernel ridge regression, and its gradient with respect to squared distances.

Ridge regression is a surrogate for the SVM, because its leave-one-out predictions have a closed form and are
differentiable. With P = (K + ridge·I)⁻¹ and α = P·y, the leave-one-out residual of sample i is αᵢ / Pᵢᵢ. The
kernel is exp(-distance / 2) + 1, whose constant term provides the intercept.
"""

import math

import numpy as np

from streamsvm.core.metric_learning.matrices import (
    FLOAT32_LANES,
    SWEEP_BLOCK_SIZE,
    allocate_matrix,
    invert_positive_definite,
    multiply_matrices,
)
from streamsvm.core.native.jit import inner
from streamsvm.core.native.record import Float32Matrix, Floats, Ints, Record
from streamsvm.core.native.simd import exp_nonpositive, load_wide, maximum, store

# Exponents are clipped to this, because products of smaller values are subnormal and slow.
_MIN_EXPONENT = -15.0


class LeaveOneOutLoss(Record):
    """The arrays for minibatches of `size` samples.

    A classifier's loss is the softmax cross-entropy. A regressor's is the log of the smoothed mean absolute
    error, which is scale-invariant.
    """

    size: int
    is_classification: bool
    smoothing: float  # The width over which the absolute error is smoothed, in units of the mean error.

    # The minibatch.
    n_outputs: int
    classes: Floats  # By output: its class.
    class_counts: Ints
    outputs: Ints  # By sample: the output of its class.
    targets: Float32Matrix  # By output and sample.
    weights: Floats  # They sum to 1.

    # The input is the squared distances. The output is the gradient with respect to them.
    distances: Float32Matrix
    gradients: Float32Matrix
    log_ridge_gradient: float
    log_inverse_temperature_gradient: float
    mean_error: float  # The mean absolute residual.

    # The gradient with respect to K is `left` · `right`. The rows of `right` are P, α and P · ∂loss/∂α.
    left: Float32Matrix
    right: Float32Matrix
    alpha_gradients: Float32Matrix  # By output and sample.
    diagonal_gradients: Float32Matrix  # It has one row.
    sweep_vectors: Float32Matrix
    probabilities: Floats

    def __init__(self, size: int, max_outputs: int, is_classification: bool, smoothing: float) -> None:
        super().__init__(size=size, is_classification=is_classification, smoothing=smoothing)
        self.classes, self.weights, self.probabilities = np.zeros((3, size))
        self.class_counts, self.outputs = np.zeros((2, size), dtype=np.int64)
        self.targets, self.alpha_gradients = (allocate_matrix(max_outputs, size) for _ in range(2))
        self.distances, self.gradients = (allocate_matrix(size, size) for _ in range(2))
        self.left = allocate_matrix(size, size + 2 * max_outputs)
        self.right = allocate_matrix(size + 2 * max_outputs, size)
        self.diagonal_gradients = allocate_matrix(1, size)
        self.sweep_vectors = allocate_matrix(SWEEP_BLOCK_SIZE, size)


@inner
def load_targets(loss: LeaveOneOutLoss, targets: Floats, weights: Floats, rows: Ints) -> None:
    """Load the regression `targets` or the classes, and the `weights`, of the samples `rows`."""
    loss.n_outputs = 0
    for sample in range(loss.size):
        label = targets[rows[sample]] * loss.is_classification
        output = 0
        while output < loss.n_outputs and loss.classes[output] != label:
            output += 1
        if output == loss.n_outputs:
            loss.classes[output] = label
            loss.class_counts[output] = 0
            loss.n_outputs += 1
        loss.class_counts[output] += 1
        loss.outputs[sample] = output
    total = 0.0
    for sample in range(loss.size):
        for output in range(loss.n_outputs):
            loss.targets[output, sample] = 0.0
        output = loss.outputs[sample]
        loss.targets[output, sample] = 1.0 if loss.is_classification else targets[rows[sample]]
        # The only sample of a class has no leave-one-out prediction.
        loss.weights[sample] = weights[rows[sample]] * (loss.class_counts[output] > 1)
        total += loss.weights[sample]
    for sample in range(loss.size if total else 0):
        loss.weights[sample] /= total


@inner
def _compute_output_gradients(loss: LeaveOneOutLoss, inverse_temperature: float) -> None:
    """Compute the mean error, and the gradients with respect to α, Pᵢᵢ and the log `inverse_temperature`."""
    alpha, probabilities = loss.right[loss.size :], loss.probabilities
    error = 0.0
    for sample in range(loss.size):
        for output in range(loss.n_outputs):
            error += loss.weights[sample] * abs(alpha[output, sample] / loss.right[sample, sample])
    loss.mean_error = error = max(error / loss.n_outputs, 1e-9)
    loss.log_inverse_temperature_gradient = 0.0
    for sample in range(loss.size):
        diagonal = loss.right[sample, sample]
        max_score, total, diagonal_gradient = -math.inf, 0.0, 0.0
        for output in range(loss.n_outputs):
            score = inverse_temperature * (loss.targets[output, sample] - alpha[output, sample] / diagonal)
            probabilities[output], max_score = score, max(max_score, score)
        for output in range(loss.n_outputs):
            probabilities[output] = math.exp(max(probabilities[output] - max_score, _MIN_EXPONENT))
            total += probabilities[output]
        for output in range(loss.n_outputs):
            target, residual = loss.targets[output, sample], alpha[output, sample] / diagonal
            if loss.is_classification:
                gradient = (
                    loss.weights[sample] * inverse_temperature * (target - probabilities[output] / total)
                )
                loss.log_inverse_temperature_gradient -= gradient * (target - residual)
            else:
                gradient = loss.weights[sample] * math.tanh(residual / (loss.smoothing * error)) / error
            loss.alpha_gradients[output, sample] = gradient / diagonal
            diagonal_gradient -= gradient * residual / diagonal
        loss.diagonal_gradients[0, sample] = diagonal_gradient


@inner
def compute_distance_gradients(loss: LeaveOneOutLoss, ridge: float, inverse_temperature: float) -> bool:
    """Compute the outputs of `loss`, or return False if K + `ridge`·I is not numerically positive definite.

    `loss.distances` is overwritten.
    """
    size, n_outputs = loss.size, loss.n_outputs
    kernel, inverse, left = loss.distances, loss.right[:size], loss.left
    for row in range(size):
        for start in range(0, size, FLOAT32_LANES):
            values = exp_nonpositive(maximum(load_wide(kernel[row], start) * -0.5, _MIN_EXPONENT))
            store(kernel[row], start, values)
            store(inverse[row], start, values + 1.0)
        inverse[row, row] = 2.0 + ridge
    if not invert_positive_definite(inverse, loss.sweep_vectors, left):
        return False
    right = loss.right[: size + 2 * n_outputs]
    alpha, adjoint = right[size : size + n_outputs], right[size + n_outputs :]
    multiply_matrices(loss.targets, inverse, size, alpha, False)
    _compute_output_gradients(loss, inverse_temperature)
    multiply_matrices(loss.alpha_gradients, inverse, size, adjoint, False)
    # dP = -P·dK·P, and each residual depends on P through both αᵢ and Pᵢᵢ.
    for row in range(size):
        for start in range(0, size, FLOAT32_LANES):
            store(
                left[row],
                start,
                load_wide(inverse[row], start) * load_wide(loss.diagonal_gradients[0], start),
            )
        for output in range(n_outputs):
            left[row, size + output] = 0.5 * adjoint[output, row]
            left[row, size + n_outputs + output] = 0.5 * alpha[output, row]
    multiply_matrices(left, right, size, loss.gradients, False)
    loss.log_ridge_gradient = 0.0
    for row in range(size):
        gradients = loss.gradients[row]
        loss.log_ridge_gradient -= ridge * gradients[row]
        for start in range(0, size, FLOAT32_LANES):
            store(gradients, start, load_wide(gradients, start) * load_wide(kernel[row], start) * 0.5)
    return True
