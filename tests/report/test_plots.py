"""Decision boundary plots, learning curves and reliability diagrams."""

import datetime
import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from river import datasets, dummy, preprocessing

from streamsvm import SVC, SVR, OneClassSVM
from streamsvm.report import plot_boundary, plot_learning_curves, plot_reliability

INVALID_MATHTEXT = r"$\nope{$"
BANANAS = list(datasets.Bananas().take(200))


@pytest.fixture
def ax():
    return Figure().subplots()


def train_model(model, stream):
    for x, y in stream:
        model.learn_one(x, y)
    return model


def get_legend_labels(ax):
    ax.figure.savefig(io.BytesIO(), format="svg")  # Text is parsed only when it is drawn.
    return [text.get_text() for text in ax.get_legend().get_texts()]


def get_contour_vertices(ax, level):
    contour_sets = [item for item in ax.collections if getattr(item, "filled", True) is False]
    (path,) = [
        path
        for contour_set in contour_sets
        for path_level, path in zip(contour_set.levels, contour_set.get_paths(), strict=True)
        if path_level == level
    ]
    return path.vertices


def test_plot_boundary_fixes_date_text_and_vector_features(ax):
    fixed_features = {
        "day": datetime.date(2024, 5, 1),
        "note": "just a few plain words",
        "location": [1.0, 2.0],
    }
    stream = [({name: str(value) for name, value in x.items()} | fixed_features, y) for x, y in BANANAS]
    model = train_model(SVC(C=10), stream)
    plot_boundary(model, stream, ax=ax)
    boundary_points = [
        dict(zip(BANANAS[0][0], point, strict=True)) | fixed_features
        for point in get_contour_vertices(ax, 0)[::20].tolist()
    ]
    assert np.abs(model.decision_many(boundary_points)).max() < 0.05


def test_plot_boundary_contours_match_decision_values(ax):
    model = train_model(SVC(C=10), BANANAS)
    plot_boundary(model, BANANAS, ax=ax)
    for level in (-1, 0, 1):
        points = [{"1": a, "2": b} for a, b in get_contour_vertices(ax, level)]
        assert model.decision_many(points) == pytest.approx(level, abs=0.02)
    support_markers = sorted(map(tuple, ax.collections[-1].get_offsets()))
    assert support_markers == sorted((x["1"], x["2"]) for x in model.support().samples)


def test_plot_boundary_fixes_other_features_at_median(ax):
    stream = [(x | {"3": float(index % 3), "kind": "p"}, y) for index, (x, y) in enumerate(BANANAS)]
    model = train_model(SVC(C=10), stream)
    plot_boundary(model, stream, features=("2", "1"), ax=ax)
    points = [{"2": a, "1": b, "3": 1.0, "kind": "p"} for a, b in get_contour_vertices(ax, 0)]
    assert model.decision_many(points) == pytest.approx(0, abs=0.02)
    with pytest.raises(ValueError, match="features must name two"):
        plot_boundary(model, stream, ax=ax)


@pytest.mark.parametrize(
    "labels", [[INVALID_MATHTEXT], [INVALID_MATHTEXT, "_b"], [INVALID_MATHTEXT, "_b", "c"]]
)
def test_plot_boundary_does_not_parse_names_as_mathtext(ax, labels):
    stream = [
        ({INVALID_MATHTEXT: x["1"], "b": x["2"]}, labels[int(x["1"] + 9) % len(labels)]) for x, _ in BANANAS
    ]
    plot_boundary(train_model(SVC(), stream), stream, resolution=30, ax=ax)
    assert get_legend_labels(ax) == [*labels, "support vector"]
    assert ax.get_xlabel() == INVALID_MATHTEXT


def test_plot_boundary_of_detector_is_zero_score_contour(ax):
    model = OneClassSVM(nu=0.2)
    model.learn_many([x for x, _ in BANANAS])
    plot_boundary(model, [(x, None) for x, _ in BANANAS], ax=ax)
    assert model.score_many([{"1": a, "2": b} for a, b in get_contour_vertices(ax, 0)]) == pytest.approx(
        0, abs=0.01
    )


def test_plot_learning_curves_scores_each_interval_separately(ax):
    stream = [({"a": 1.0}, y) for y in "aaaaababab"]
    models = {
        INVALID_MATHTEXT: dummy.NoChangeClassifier(),
        "pipeline": preprocessing.StandardScaler() | SVC(),
    }
    plot_learning_curves(models, stream, points=2, ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[5, 1.0], [10, 0.0]]
    assert get_legend_labels(ax) == [INVALID_MATHTEXT, "pipeline"]


def test_plot_reliability_plots_frequency_against_probability(ax):
    probabilities = [{}] + [{INVALID_MATHTEXT: 0.25, "b": 0.75}] * 4 + [{INVALID_MATHTEXT: 1.0}] * 4
    labels = ["b", INVALID_MATHTEXT, "b", "b", "b", INVALID_MATHTEXT, INVALID_MATHTEXT, "b", "b"]
    plot_reliability(probabilities, labels, positive=INVALID_MATHTEXT, ax=ax)
    assert ax.lines[1].get_xydata().tolist() == [[0.25, 0.25], [1.0, 0.5]]
    assert get_legend_labels(ax)[0] == "calibration error 0.250"
    plot_reliability(probabilities, labels, ax=ax)
    assert ax.lines[3].get_xydata().tolist() == [[0.75, 0.75], [1.0, 0.5]]


@pytest.mark.parametrize(
    ("plot", "message"),
    [
        (lambda: plot_boundary(SVR(), BANANAS), "not SVR"),
        (lambda: plot_boundary(SVC(), BANANAS), "a trained model"),
        (lambda: plot_learning_curves({"a": SVC(), "b": SVR()}, BANANAS), "either classifiers or regressors"),
        (lambda: plot_learning_curves({"a": OneClassSVM()}, BANANAS), "not OneClassSVM"),
        (lambda: plot_learning_curves({"a": SVC()}, []), "no rows"),
        (lambda: plot_reliability([{1: 1.0}], [1, 1]), "1 predictions for 2 labels"),
        (lambda: plot_reliability(np.ones(2), [1, 1]), "dict of probabilities"),
        (lambda: plot_reliability([{1: 1.0}], [1], positive=2), "probability for 2"),
        (lambda: plot_reliability([{1: 7.0}], [1]), "from 0 to 1"),
    ],
)
def test_plot_functions_reject_invalid_input(plot, message):
    with pytest.raises((ValueError, TypeError), match=message):
        plot()
