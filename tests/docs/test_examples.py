"""Each example, run at a small size on bundled or generated data."""

import os
import random
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

from examples import anomaly, data_piling, drift, erasure, faces, mlflow_model, mnist, regression, text


def run_example(example, *arguments):
    return example.main(list(map(str, arguments)))


def test_drift_example_favors_sliding_window_and_writes_every_frame(tmp_path):
    scores = run_example(drift, "--frames", 12, "--output", tmp_path / "drift.gif")
    assert scores["sliding window"] > scores["never forgets"] + 0.15
    with Image.open(tmp_path / "drift.gif") as animation:
        assert animation.n_frames == 12


def test_erasure_example_matches_model_trained_without_customer():
    distances = run_example(erasure, "--rows", 300)
    assert distances["after"] < 1e-4 < 0.01 < distances["before"]


def test_regression_example_outperforms_linear_model():
    errors = run_example(regression, "--rows", 300)
    assert max(errors["SVR"], errors["NuSVR"]) < errors["linear"]


def test_anomaly_example_exceeds_random_precision_and_recall():
    # Random alerts would have a precision of 0.07 and a recall of 0.03.
    scores = run_example(anomaly, "--rows", 2000)
    assert scores["precision"] > 0.6
    assert scores["recall"] > 0.25


def test_text_example_ranks_spam_keywords_first(tmp_path):
    rng = random.Random(0)
    keywords_by_label = {"spam": ["prize", "winner"], "ham": ["lunch", "home"]}
    lines = [
        f"{label}\t{rng.choice(keywords_by_label[label])} word{rng.randrange(30)} today"
        for label in rng.choices(["ham", "spam"], [3, 1], k=200)
    ]
    (tmp_path / "sms.tsv").write_text("\n".join(lines))
    f1, words = run_example(text, tmp_path)
    assert f1 > 0.9
    assert set(words[:2]) == {"prize", "winner"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning:mlflow")
@mock.patch.dict(os.environ)  # The example sets MLflow's environment variables.
def test_mlflow_example_loads_model_with_identical_predictions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = run_example(mlflow_model, "--rows", 200)
    assert results["accuracy"] > 0.7
    assert results["max_difference"] < 1e-6
    assert results["n_erased"] == 1
    assert not list(tmp_path.iterdir())


def test_data_piling_example_shows_piling_for_hinge_but_not_dwd(tmp_path):
    piling_fractions = run_example(
        data_piling, "--rows", 30, "--features", 300, "--output", tmp_path / "piling.png"
    )
    assert piling_fractions["hinge"] > 0.9 > 0.2 > piling_fractions["DWD"]


@pytest.fixture(scope="module")
def digits():
    """Return the images and labels of 700 of scikit-learn's digits, enlarged from 8 × 8 to 19 × 19."""
    data = load_digits()
    images = 15 * ndimage.zoom(data.images[:700], (1, 19 / 8, 19 / 8), order=1)
    return images.astype(np.uint8), data.target[:700]


def test_faces_bootstrapping_raises_detection_rate_at_low_false_positive_rate(tmp_path, digits):
    X, y = digits[0].reshape(700, -1), digits[1] == 8
    np.savez(tmp_path / "cbcl_faces.npz", X=X[:300], y=y[:300], X_test=X[300:], y_test=y[300:])
    curves = run_example(faces, tmp_path, "--first", 3, "--per-round", 40, "--output", tmp_path / "roc.png")
    detection_rates = {
        name: true_positive_rates[false_positive_rates <= 0.01][-1]
        for name, (false_positive_rates, true_positive_rates) in curves.items()
    }
    assert detection_rates["after"] > detection_rates["before"] + 0.1


def test_compute_roc_curve_handles_ties():
    rng = np.random.default_rng(0)
    is_face = rng.random(200) < 0.3
    scores = rng.integers(5, size=200) + is_face
    false_positive_rates, true_positive_rates = faces.compute_roc_curve(scores, is_face)
    assert np.trapezoid(true_positive_rates, false_positive_rates) == pytest.approx(
        roc_auc_score(is_face, scores)
    )


def test_mnist_virtual_support_vectors_reduce_error_on_shifted_digits(tmp_path, digits):
    images, y = np.pad(digits[0], ((0, 0), (4, 5), (4, 5))), digits[1]
    X, X_test = (
        mnist.flatten_images(images[:150]),
        mnist.flatten_images(mnist.shift_images(images[150:], 0, 2)),
    )
    np.savez(tmp_path / "mnist.npz", X=X, y=y[:150], X_test=X_test, y_test=y[150:])
    baseline, augmented = run_example(mnist, tmp_path, "--shifts", "cross")
    assert augmented.n_samples == 150 + 4 * baseline.n_support
    assert augmented.error < baseline.error


@pytest.mark.parametrize("features", mnist.FEATURE_EXTRACTORS)
def test_mnist_validation_needs_no_test_images(tmp_path, digits, features):
    np.savez(tmp_path / "mnist.npz", X=np.pad(digits[0][:360], ((0, 0), (4, 5), (4, 5))), y=digits[1][:360])
    kernel_options = ["--param", "kernel=poly", "--param", "gamma=1", "--param", "coef0=1"]
    (baseline,) = run_example(
        mnist,
        tmp_path,
        "--validate",
        "--features",
        features,
        "--preprocess",
        *mnist.PREPROCESSING_STEPS,
        *kernel_options,
    )
    assert baseline.n_samples == 300
    assert baseline.error < 0.2


def test_deskew_images_makes_slanted_stroke_vertical():
    image = np.zeros((1, 28, 28), dtype=np.float32)
    image[0, np.arange(4, 20), np.arange(2, 18)] = 1
    assert mnist.deskew_images(image)[0, :, 12:16].sum() == pytest.approx(16, rel=0.01)


@pytest.mark.parametrize("example", [text, faces, mnist])
def test_example_reports_path_of_missing_data_file(example, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_example(example, tmp_path)
    assert str(tmp_path) in capsys.readouterr().err
