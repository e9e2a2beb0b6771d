"""Classify handwritten digits, then add virtual support vectors: shifted copies of the real ones.

python examples/mnist.py DIRECTORY --validate --preprocess deskew unit --shifts box --param C=10

DIRECTORY contains mnist.npz: 784 grey levels from 0 to 255 per row in X and X_test, and digits in y and
y_test.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from streamsvm import SVC
from streamsvm.streaming.model_selection import build_model, parse_params

Array = NDArray[Any]
Features = Callable[[Array], Array]
Shifts = Sequence[tuple[int, int]]

IMAGE_SIZE = 28
PARAMS = {"C": 2.83, "gamma": 0.02916, "window": None, "tol": 1e-3, "cache_size": 1000, "n_jobs": -1}


class Split(NamedTuple):
    """Training and test images of shape (n_images, 28, 28), with values from 0 to 1, and their labels."""

    images: Array
    labels: Array
    test_images: Array
    test_labels: Array


class Stage(NamedTuple):
    name: str
    error: float
    n_samples: int
    n_support: int
    seconds: float  # The time for feature extraction and training.


def load_mnist(directory: Path, validate: bool = False, row_count: int | None = None) -> Split:
    """Load the images. With `validate`, the last sixth of the training set replaces the unread test set."""
    with np.load(Path(directory) / "mnist.npz") as data:
        X, y = data["X"], data["y"]
        split_index = len(X) - len(X) // 6 if validate else len(X)
        X_test, y_test = (X[split_index:], y[split_index:]) if validate else (data["X_test"], data["y_test"])
    images, test_images = (
        pixels.reshape(-1, IMAGE_SIZE, IMAGE_SIZE) / np.float32(255)
        for pixels in (X[:split_index][:row_count], X_test)
    )
    return Split(images, y[:split_index][:row_count], test_images, y_test)


def deskew_images(images: Array) -> Array:
    """Shear each digit upright, and move its centre of mass to the middle."""
    grid, upright = np.indices((IMAGE_SIZE, IMAGE_SIZE)).reshape(2, -1), np.zeros_like(images)
    for image, out in zip(images, upright, strict=True):
        if image.any():
            mass = image.ravel() / image.sum()
            centre = grid @ mass
            down, across = grid - centre[:, None]
            shear = np.array([[1, 0], [(down * across) @ mass / max(down**2 @ mass, 1e-9), 1]])
            ndimage.affine_transform(
                image, shear, centre - shear @ np.full(2, (IMAGE_SIZE - 1) / 2), output=out, order=1
            )
    return upright


def normalize_images(images: Array) -> Array:
    """Scale each image to unit norm, which compensates for the stroke width."""
    return np.asarray(images / np.maximum(np.linalg.norm(images, axis=(1, 2), keepdims=True), 1e-9))


def blur_images(images: Array) -> Array:
    return np.asarray(ndimage.gaussian_filter(images, 0.75, axes=(1, 2), mode="constant"))


PREPROCESSING_STEPS: dict[str, Callable[[Array], Array]] = {
    "deskew": deskew_images,
    "blur": blur_images,
    "sqrt": np.sqrt,
    "unit": normalize_images,
}


def _list_shifts(squared_radius: int) -> Shifts:
    return [(a, b) for a in range(-2, 3) for b in range(-2, 3) if 0 < a * a + b * b <= squared_radius]


SHIFTS = {
    "none": _list_shifts(0),
    "cross": _list_shifts(1),
    "box": _list_shifts(2),
    "diamond": _list_shifts(4),
    "box2": _list_shifts(8),
}


def preprocess_split(split: Split, steps: Sequence[str]) -> Split:
    for step in map(PREPROCESSING_STEPS.__getitem__, steps):
        split = split._replace(images=step(split.images), test_images=step(split.test_images))
    return split


def shift_images(images: Array, down: int, right: int) -> Array:
    padding = max(abs(down), abs(right))
    padded = np.pad(images, ((0, 0), (padding, padding), (padding, padding)))
    return padded[:, padding - down :, padding - right :][:, :IMAGE_SIZE, :IMAGE_SIZE]


def flatten_images(images: Array) -> Array:
    return images.reshape(len(images), -1)


def extract_stroke_features(images: Array) -> Array:
    """Return the gradient magnitude in each of eight directions, pooled around each point of a 7 × 7 grid."""
    pooling = np.exp(
        -0.5 * ((np.arange(IMAGE_SIZE) - np.arange(1.5, IMAGE_SIZE, 4)[:, None]) / 1.8) ** 2
    ).astype(np.float32)
    parts = []
    for chunk in np.array_split(images, len(images) // 1000 + 1):
        down, right = np.gradient(chunk, axis=(1, 2))
        strength, angle = np.hypot(down, right), np.arctan2(down, right) * np.float32(4 / np.pi)
        bin_weights = (np.maximum(1 - np.abs((angle - direction + 4) % 8 - 4), 0) for direction in range(8))
        parts.append(np.hstack([pooling @ (strength * bin_weight) @ pooling.T for bin_weight in bin_weights]))
    return flatten_images(normalize_images(np.sqrt(np.concatenate(parts))))


FEATURE_EXTRACTORS: dict[str, Features] = {"pixels": flatten_images, "strokes": extract_stroke_features}


def train_model(split: Split, params: Mapping[str, Any] = {}, features: Features = flatten_images) -> SVC:
    model: SVC = build_model("svc", {**PARAMS, **params})
    model.learn_many(features(split.images), split.labels)
    return model


def add_virtual_support_vectors(
    model: SVC, split: Split, shifts: Shifts, features: Features = flatten_images
) -> None:
    """Add shifted copies of the support vectors to a model from `train_model`, with a warm start."""
    indices = model.support().ids  # An id defaults to the arrival number, which is the row index.
    originals = split.images[indices]
    copies = np.concatenate([shift_images(originals, *shift) for shift in shifts])
    model.learn_many(features(copies), np.tile(split.labels[indices], len(shifts)))


def compute_error_rate(model: SVC, split: Split, features: Features = flatten_images) -> float:
    return float(np.mean(model.predict_many(features(split.test_images)) != split.test_labels))


def run_stages(
    split: Split, params: Mapping[str, Any] = {}, shifts: Shifts = (), features: Features = flatten_images
) -> Iterator[Stage]:
    def evaluate_stage(name: str, start_time: float) -> Stage:
        seconds = time.perf_counter() - start_time
        return Stage(
            name, compute_error_rate(model, split, features), model.n_samples, model.n_support, seconds
        )

    start_time = time.perf_counter()
    model = train_model(split, params, features)
    yield evaluate_stage("plain", start_time)
    if shifts:
        start_time = time.perf_counter()
        add_virtual_support_vectors(model, split, shifts, features)
        yield evaluate_stage("virtual", start_time)


def main(arguments: list[str] | None = None) -> list[Stage]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--validate", action="store_true", help="score on held-out training images")
    parser.add_argument("--rows", type=int, help="train on this many images")
    parser.add_argument(
        "--preprocess", nargs="*", choices=PREPROCESSING_STEPS, default=[], help="steps, in order"
    )
    parser.add_argument(
        "--features", choices=FEATURE_EXTRACTORS, default="pixels", help="extracted after any shift"
    )
    parser.add_argument(
        "--shifts", choices=SHIFTS, default="none", help="the shifts to apply to each support vector"
    )
    parser.add_argument("--param", action="append", default=[], metavar="KEY=VALUE", help="an SVC parameter")
    options = parser.parse_args(arguments)

    results, split_name = [], "validation" if options.validate else "test"
    try:
        params = parse_params(options.param)
        split = preprocess_split(
            load_mnist(options.directory, options.validate, options.rows), options.preprocess
        )
        for stage in run_stages(split, params, SHIFTS[options.shifts], FEATURE_EXTRACTORS[options.features]):
            print(
                f"{stage.name:<8}{split_name} error {stage.error:.2%}, {stage.n_samples:,} samples, "
                f"{stage.n_support:,} support vectors, trained in {stage.seconds:.1f} s",
                flush=True,
            )
            results.append(stage)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")
    return results


if __name__ == "__main__":
    main()
