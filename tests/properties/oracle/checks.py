"""Checks that a model is the exact SVM of the samples in its reference window."""

import numpy as np

from streamsvm import AutoSVC, AutoSVR, OneClassSVM
from tests.properties.oracle import kernels, optimality, predictions

DEFAULT_TOL = 1e-6
MEMBER_PARAMS = {"kernel": "rbf", "standardize": True, "multiclass": "ovo"}


def check_model(model, params, reference_window, checkpoint, rows):
    """Assert that `model` holds the expected samples, is optimal for them, and predicts accordingly.

    `params` are the parameters that were passed to the model. Decision values are compared on the feature
    dicts `rows`.
    """
    assert model.held_ids() == reference_window.get_held_ids(), (
        "the held ids differ from the reference window"
    )
    assert checkpoint.svms[0].arrivals == list(reference_window.held_samples)
    members = list(zip(_get_member_params(model, params, checkpoint), checkpoint.svms, strict=True))
    for member_params, svm in members:
        assert_samples_stored(svm, reference_window)
        assert_params_applied(member_params, svm)
        assert_optimal(type(model), member_params, svm, checkpoint.labels)
    active_members = members[: len(_list_kernel_members(model))] if hasattr(model, "members") else members
    assert_predictions(
        model, active_members, checkpoint.labels, _restrict_to_held_columns(rows, checkpoint.svms)
    )


def _list_kernel_members(model):
    """Return the members that a checkpoint stores. `test_additive_member.py` has the other's oracle."""
    return [member for member in model.members if member.kernel != "additive"]


def _get_member_params(model, params, checkpoint):
    if not isinstance(model, AutoSVC | AutoSVR):
        return [params]
    tuning = checkpoint.tuning
    members = [
        {"C": member.C, "gamma": member.gamma, "epsilon": 0.1 * tuning["spread"]}
        for member in _list_kernel_members(model)
    ]
    members[0] |= _parse_hyperparameters(tuning["setting"])
    if len(checkpoint.svms) > len(members):  # The extra SVM is the background model of a tuning in progress.
        members.append(_parse_hyperparameters(tuning["next_setting"]) | {"gamma": "scale"})
    return [params | MEMBER_PARAMS | member for member in members]


def _parse_hyperparameters(hyperparameters):
    C, epsilon, _, has_rare_class = hyperparameters
    return {"C": C, "epsilon": epsilon} | ({"class_weight": "balanced"} if has_rare_class else {})


def assert_samples_stored(svm, reference_window):
    """Assert that `svm` stores the reference window's samples, so that later checks can read them from it."""
    samples = [reference_window.held_samples[arrival] for arrival in svm.arrivals]
    expected = kernels.build_raw_matrix(svm, [sample.x for sample in samples])
    assert np.array_equal(svm.raw_features, expected, equal_nan=True), "the stored features are wrong"
    assert svm.weights.tolist() == [sample.w for sample in samples], "the stored weights are wrong"
    if samples[0].y is not None:
        assert svm.targets == [sample.y for sample in samples], "the stored targets are wrong"


def assert_params_applied(params, svm):
    """Assert that `svm` uses the explicit gamma and scaling in `params`. Only estimates may be stale."""
    if not isinstance(params["gamma"], str) and params["kernel"] != "linear":
        assert svm.gamma == params["gamma"]
    if not params["standardize"]:
        is_number = [not isinstance(name, tuple) for name in svm.column_names]
        assert (svm.scale[svm.raw_features.any(axis=0) & is_number] == 1).all()
        assert params["kernel"] != "poly" or not svm.shift.any()


def assert_optimal(model_class, params, svm, labels):
    if not svm.solutions:  # A classifier that has seen only one class.
        return
    sums = kernels.compute_kernel_sums(params, svm, kernels.scale_features(svm, svm.raw_features))
    f = sums + [solution.intercept for solution in svm.solutions]
    rounding_bound = kernels.compute_rounding_bound(params, svm)
    tol = (
        max(params.get("tol", DEFAULT_TOL), rounding_bound) + rounding_bound
    )  # The oracle has its own rounding error.
    if labels:
        assert_problem_optimal = (
            optimality.assert_nu_classifier_optimal
            if "nu" in params
            else optimality.assert_classifier_optimal
        )
        for problem_index, sides in optimality.list_binary_problems(params, labels, svm.targets).items():
            sign, weight = optimality.compute_signs_and_weights(params, svm, *sides)
            assert_problem_optimal(
                params, svm.solutions[problem_index], f[:, problem_index], sign, weight, tol
            )
    elif model_class is OneClassSVM:
        optimality.assert_one_class_optimal(params, svm.solutions[0], f[:, 0], svm.weights, tol)
    else:
        y = np.array(svm.targets)
        optimality.assert_regressor_optimal(params, svm.solutions[0], f[:, 0], y, svm.weights, tol)


def _restrict_to_held_columns(rows, svms):
    """Remove from `rows` the columns that no held sample uses, for which a checkpoint stores no scale."""
    used_columns = [
        {svm.column_names[column] for column in np.flatnonzero(svm.raw_features.any(axis=0))} for svm in svms
    ]
    common_columns = set.intersection(*used_columns)
    return [
        {name: value for name, value in x.items() if kernels.get_column_name(name, value) in common_columns}
        for x in rows
    ]


def compute_decision_values(params, svm, labels, rows):
    """Return an array of decision values or, for a classifier, a dict of them by (positive, negative)
    label.
    """
    sums = kernels.compute_kernel_sums(
        params, svm, kernels.scale_features(svm, kernels.build_raw_matrix(svm, rows))
    )
    values = [
        (sums[:, problem_index] + solution.intercept) / solution.divisor
        for problem_index, solution in enumerate(svm.solutions)
    ]
    if not labels:
        return values[0]
    sides_by_problem = optimality.list_binary_problems(params, labels, svm.targets)
    return {sides: values[problem_index] for problem_index, sides in sides_by_problem.items()}


def _compute_error_tolerance(params, svm):
    """Return the tolerance of a decision value. It is far below `tol`, as model and oracle sum the same
    terms.
    """
    smallest_divisor = min(solution.divisor for solution in svm.solutions)
    return (1e-9 + 100 * kernels.compute_rounding_bound(params, svm)) / smallest_divisor


def assert_predictions(model, members, labels, rows):
    if labels and any(len(set(svm.targets)) < 2 for _, svm in members):
        return  # A classifier with one class has no decision values.
    values = [compute_decision_values(params, svm, labels, rows) for params, svm in members]
    tolerance = max(_compute_error_tolerance(params, svm) for params, svm in members)
    params = members[0][0]
    if isinstance(model, AutoSVR):
        predictions.assert_prediction_within_member_range(model, rows, values, tolerance)
    elif isinstance(model, AutoSVC):
        predictions.assert_mixture_of_members(model, rows, values, tolerance)
    elif labels:
        predictions.assert_class_scores(model, params["multiclass"], rows, values[0], tolerance)
        predictions.assert_clear_winners_predicted(model, params["multiclass"], rows, values, tolerance)
    elif isinstance(model, OneClassSVM):
        predictions.assert_one_class_values(model, rows, values[0], tolerance)
    else:
        predictions.assert_decision_values(model, rows, values[0], tolerance)
