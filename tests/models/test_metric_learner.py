"""Metric learning: its gradient against finite differences of a brute-force loss, and its minibatches."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

from streamsvm.core import NeighborSearch, Scaling, select_neighbors, take_adam_step
from streamsvm.models.auto.config import MetricLearningConfig, MinibatchConfig
from streamsvm.models.auto.metric_learning import MetricLearner
from streamsvm.models.auto.minibatches import SamplePool, UnwarpedValues
from streamsvm.preprocessing.transforms import MonotoneTransform

_STEP = 1e-4


def predict_leave_one_out(kernel, ridge, targets):
    """Return each sample's prediction by a kernel ridge regression on the other samples."""
    predictions = np.empty(targets.shape)
    for sample in range(len(targets)):
        others = np.arange(len(targets)) != sample
        system = kernel[np.ix_(others, others)] + ridge * np.eye(others.sum())
        predictions[sample] = kernel[sample, others] @ np.linalg.solve(system, targets[others])
    return predictions


def compute_reference_loss(learner, values, minibatch, mean_error):
    """Return the leave-one-out loss of `learner`. `mean_error` sets the absolute error's smoothing width."""
    metric = learner.build_metric(np.arange(3), np.arange(3))
    column_transforms = zip(values.T, metric.knots, metric.knot_values, strict=True)
    points = np.column_stack([np.interp(*arguments) for arguments in column_transforms]) @ metric.projection
    distances = (
        cdist(points, points, "sqeuclidean") + metric.new_column_scale**2 * minibatch.unwarped_distances
    )
    predictions = predict_leave_one_out(
        np.exp(-distances / 2) + 1, learner.ridge, minibatch.targets.astype(float)
    )
    if not minibatch.is_classification:
        smoothing = learner.config.absolute_error_smoothing
        residuals = (predictions - minibatch.targets)[:, 0]
        return minibatch.weights @ np.log(np.cosh(residuals / (smoothing * mean_error))) * smoothing
    scores = np.exp(learner.shared_parameters[0, 3]) * predictions
    return minibatch.weights @ (np.log(np.exp(scores).sum(axis=1)) - (scores * minibatch.targets).sum(axis=1))


def perturb_parameter(learner, is_shared, index, step):
    """Return a copy of `learner` with `step` added to one shared or per-column parameter."""
    array = (learner.shared_parameters if is_shared else learner.column_parameters).copy()
    array[(slice(None), *index)] += step
    return (
        learner._replace(shared_parameters=array) if is_shared else learner._replace(column_parameters=array)
    )


def make_unwarped_values(values, minibatch_size):
    n_columns = values.shape[1]
    scaling = Scaling(np.zeros(n_columns), np.ones(n_columns), np.zeros(n_columns), np.zeros(n_columns))
    return UnwarpedValues(sparse.csr_array(values), scaling, np.arange(n_columns), minibatch_size)


@pytest.mark.parametrize("has_classes", [False, True])
def test_gradients_match_finite_differences(has_classes):
    rng = np.random.default_rng(0)
    size = 35  # More than one SIMD vector with AVX2, and an odd number of rows.
    values = rng.normal(size=(size, 3))
    unwarped_values = rng.normal(size=(size, 1))
    targets = values[:, 0] * values[:, 1] + unwarped_values[:, 0] / 3
    targets = np.digitize(targets, [-0.3, 0.3]).astype(float) if has_classes else targets
    weights = rng.dirichlet(np.ones(size))
    transform = MonotoneTransform.fit(values)
    pool = SamplePool(
        *transform.locate_segments(values),
        make_unwarped_values(unwarped_values, size),
        targets,
        weights,
        has_classes,
        1.0,
        size,
        1.0,
        MinibatchConfig(),
    )
    minibatch = SimpleNamespace(
        unwarped_distances=cdist(unwarped_values, unwarped_values, "sqeuclidean"),
        targets=np.eye(3)[targets.astype(int)] if has_classes else targets[:, None],
        is_classification=has_classes,
        weights=weights,
    )
    learner = MetricLearner.create_initial(transform, variance=4.0, config=MetricLearningConfig())
    learner.column_parameters[:] += rng.normal(0, 0.3, learner.column_parameters.shape[1:])

    optimizer, rows = learner.create_optimizer(pool), rng.permutation(size)
    pool.compute_unwarped_products(rows, optimizer.unwarped_products)
    assert take_adam_step(optimizer, rows)

    shared_gradients, column_gradients = (
        optimizer.loss_gradients[:4],
        optimizer.loss_gradients[4:].reshape(3, -1),
    )
    mean_error = optimizer.loss.mean_error
    for is_shared, gradients in ((False, column_gradients), (True, shared_gradients)):
        for index in np.ndindex(gradients.shape):
            upper_loss, lower_loss = (
                compute_reference_loss(
                    perturb_parameter(learner, is_shared, index, step), values, minibatch, mean_error
                )
                for step in (_STEP, -_STEP)
            )
            expected = pytest.approx((upper_loss - lower_loss) / (2 * _STEP), rel=2e-3, abs=2e-4)
            assert gradients[index] == expected, (is_shared, index)


def test_unwarped_products_match_dense_product():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(200, 40)) * (rng.random((200, 40)) < np.linspace(0.01, 0.3, 40))
    unwarped_values = make_unwarped_values(values, 50)
    for _ in range(2):
        rows = rng.permutation(200)[:50]
        products = unwarped_values.compute_products(rows)
        distances = products.diagonal() + products.diagonal()[:, None] - 2 * products
        np.testing.assert_allclose(distances, cdist(values[rows], values[rows], "sqeuclidean"), atol=1e-10)


def test_anchors_near_class_boundary_take_their_nearest_points_in_turn():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(301, 3)).astype(np.float32)
    labels, candidates = (points[:, 0] > 0).astype(float), rng.permutation(301)[:20]
    distances = cdist(points[candidates], points)
    is_near_boundary = np.ptp(labels[distances.argsort(axis=1)[:, :8]], axis=1) > 0
    anchors = np.flatnonzero(is_near_boundary)[:3]
    assert len(anchors) == 3
    assert anchors.tolist() != [0, 1, 2]
    expected = []
    for anchor in np.resize(anchors, 60):
        expected.append(distances[anchor].argmin())
        distances[:, expected[-1]] = np.inf

    rows = np.empty(60, dtype=np.int64)
    select_neighbors(NeighborSearch(points, 20), candidates, 3, labels, 8, rows)

    assert rows.tolist() == expected
