"""Detect faces in 19 × 19 patches, and improve the detector by learning its false positives.

python examples/faces.py DIRECTORY --output roc.png

DIRECTORY contains cbcl_faces.npz: 361 grey levels per row in X and X_test, and 1 for a face in y and y_test.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.stats import rankdata

from streamsvm import SVC

Array = NDArray[Any]

PATCH_SIZE = 19
FALSE_ALARM_RATES = (0.001, 0.01, 0.1)


def normalize_patches(patches: Array) -> Array:
    """Subtract each patch's linear illumination gradient, then equalize its histogram."""
    pixels = patches.reshape(len(patches), -1).astype(float)
    plane = np.column_stack([np.ones(PATCH_SIZE**2), *np.indices((PATCH_SIZE, PATCH_SIZE)).reshape(2, -1)])
    return np.asarray(rankdata(pixels - pixels @ np.linalg.pinv(plane).T @ plane.T, axis=1) / PATCH_SIZE**2)


def build_non_face_pool(faces: Array, non_faces: Array) -> Array:
    """Return every rotation and mirror image of the non-faces, and the faces rotated from upright."""
    rotated = [
        np.rot90(patches, rotation_count, (1, 2))
        for patches in (non_faces, faces)
        for rotation_count in (1, 2, 3)
    ]
    mirrored = [np.rot90(non_faces[:, :, ::-1], rotation_count, (1, 2)) for rotation_count in range(4)]
    return np.concatenate([non_faces, *rotated, *mirrored])


def compute_roc_curve(scores: Array, is_face: Array) -> tuple[Array, Array]:
    """Return the false alarm rate and the detection rate with each distinct score as the threshold."""
    ranks = np.unique(-scores, return_inverse=True)[1]
    false_alarm_rates, detection_rates = (
        np.r_[0, np.bincount(ranks, mask).cumsum()] for mask in (~is_face, is_face)
    )
    return false_alarm_rates / false_alarm_rates[-1], detection_rates / detection_rates[-1]


def learn_hard_negatives(model: SVC, pool: Array, rounds: int, per_round: int) -> None:
    """Learn the non-faces with the highest scores. Those outside the margin would not change the model."""
    for _ in range(rounds):
        scores = model.decision_many(pool)
        hard_negatives = np.argsort(-scores)[: min(per_round, np.count_nonzero(scores > -1))]
        print(
            f"{np.sum(scores > 0):,} false alarms in {len(pool):,} patches; learning {len(hard_negatives):,}"
        )
        if not len(hard_negatives):
            return
        model.learn_many(pool[hard_negatives], np.zeros(len(hard_negatives), dtype=int))
        model.flush()
        pool = np.delete(pool, hard_negatives, axis=0)


def main(arguments: list[str] | None = None) -> dict[str, tuple[Array, Array]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--first", type=int, default=1000, help="the number of non-faces in the first fit")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--per-round", type=int, default=500)
    parser.add_argument("--output", type=Path, default=Path("roc.png"))
    options = parser.parse_args(arguments)
    if not (path := options.directory / "cbcl_faces.npz").is_file():
        parser.error(f"{path} does not exist")

    with np.load(path) as data:
        patches, is_face = data["X"].reshape(-1, PATCH_SIZE, PATCH_SIZE), data["y"] == 1
        X_test, is_test_face = normalize_patches(data["X_test"]), data["y_test"] == 1
    faces, non_faces = patches[is_face], np.random.default_rng(0).permutation(patches[~is_face])
    initial_patches = np.concatenate([faces, non_faces[: options.first]])
    model = SVC(C=10, window=None, update_every=options.per_round)  # One solve for each round.
    model.learn_many(
        normalize_patches(initial_patches), (np.arange(len(initial_patches)) < len(faces)).astype(int)
    )
    model.flush()
    curves = {"before": compute_roc_curve(model.decision_many(X_test), is_test_face)}
    pool = normalize_patches(build_non_face_pool(faces, non_faces)[len(initial_patches) - len(faces) :])
    learn_hard_negatives(model, pool, options.rounds, options.per_round)
    curves["after"] = compute_roc_curve(model.decision_many(X_test), is_test_face)

    figure = Figure(figsize=(5, 3.6), layout="constrained")
    ax = figure.subplots()
    for name, (false_alarm_rates, detection_rates) in curves.items():
        auc = np.trapezoid(detection_rates, false_alarm_rates)
        detections = ", ".join(
            f"{detection_rates[false_alarm_rates <= rate][-1]:.1%} at {rate:.1%}"
            for rate in FALSE_ALARM_RATES
        )
        print(f"{name:<7}ROC AUC {auc:.4f}; faces found by false alarm rate: {detections}")
        ax.semilogx(false_alarm_rates, detection_rates, label=f"{name} bootstrapping, AUC {auc:.3f}")
    ax.set(xlabel="false alarm rate", ylabel="detection rate", xlim=(1e-4, 1), ylim=(0, 1))
    ax.legend(loc="lower right", fontsize="small")
    figure.savefig(options.output)
    return curves


if __name__ == "__main__":
    main()
