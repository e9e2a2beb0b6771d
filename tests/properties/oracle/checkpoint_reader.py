"""A reader of the checkpoint format in docs/checkpoints.md that shares no code with the package."""

import dataclasses
import json
import math
import struct

import numpy as np

PREFIX_STRUCT = struct.Struct("<8sIQ")  # The magic bytes, the version, and the header's length.
CHECKSUM_SIZE = 4


@dataclasses.dataclass
class Solution:
    """The solution of one binary problem, whose decision value is (Σ β·K + intercept) / divisor."""

    beta: np.ndarray  # One entry per held sample.
    intercept: float
    half_width: float  # ρ of NuSVC, or -ε of NuSVR.
    divisor: float


@dataclasses.dataclass
class StoredSVM:
    """One stored SVM. A self-tuning model has one per member, and any other model has exactly one."""

    column_names: list  # Per column: a feature name, or (name, value) for a category.
    arrivals: list  # This field and the next three have one entry per held sample.
    raw_features: np.ndarray
    targets: list  # Labels or numbers.
    weights: np.ndarray
    shift: np.ndarray  # This field and the next two have one entry per column.
    scale: np.ndarray
    fill: np.ndarray
    gamma: float
    solutions: list  # One per binary problem.
    metric: dict  # The arrays of the learned metric by name, or empty without one.


@dataclasses.dataclass
class Checkpoint:
    labels: list  # Indexed by class code.
    svms: list  # Only the SVMs that hold samples.
    tuning: dict


def read_header(content):
    """Return the header of the checkpoint bytes `content`, with each array descriptor replaced by its
    array.
    """
    _, _, header_size = PREFIX_STRUCT.unpack_from(content)
    offset = PREFIX_STRUCT.size + header_size

    def decode_array(entry):
        """Read the next array if `entry` describes one. Arrays are stored in the order of their
        descriptors.
        """
        nonlocal offset
        if entry.keys() != {"dtype", "shape"}:
            return entry
        array = np.frombuffer(content, entry["dtype"], math.prod(entry["shape"]), offset)
        offset += array.nbytes
        return array.reshape(entry["shape"])

    header = json.loads(content[PREFIX_STRUCT.size : offset], object_hook=decode_array)
    assert offset + CHECKSUM_SIZE == len(content), (
        "the checkpoint has bytes that its header does not describe"
    )
    return header


def read_checkpoint(path):
    header = read_header(path.read_bytes())
    svms = [_parse_svm(header, stored) for stored in header["machines"] if len(stored["arrival"])]
    return Checkpoint(header["labels"], svms, header.get("tuning"))


def _parse_svm(header, stored):
    keys = [tuple(key) if isinstance(key, list) else key for key in header["keys"]]
    names = [
        key if feature < 0 else (keys[feature], key)
        for key, feature in zip(keys, header["field"], strict=True)
    ]
    n_samples = len(stored["arrival"])
    raw = np.zeros((n_samples, len(names)))
    rows = np.repeat(np.arange(n_samples), np.diff(stored["bounds"]))
    raw[rows, stored["columns"]] = stored["values"]
    targets = stored["facts"][:, 0].tolist()
    if header["labels"]:
        targets = [header["labels"][int(code)] for code in targets]
    return StoredSVM(
        column_names=names,
        arrivals=stored["arrival"].astype(int).tolist(),
        raw_features=raw,
        targets=targets,
        weights=stored["facts"][:, 1],
        shift=stored["scaling"][0],
        scale=stored["scaling"][1],
        fill=stored["scaling"][2],
        gamma=stored["gamma"],
        solutions=[_parse_solution(stored, problem_index) for problem_index in range(len(stored["biases"]))],
        metric={
            key.removeprefix("metric_"): value for key, value in stored.items() if key.startswith("metric_")
        },
    )


def _parse_solution(stored, problem_index):
    entries = slice(*stored["support_bounds"][problem_index : problem_index + 2])
    beta = np.zeros(len(stored["arrival"]))
    # A regression sample may be listed twice: once for each side of the tube.
    np.add.at(beta, stored["support"][entries], stored["beta"][entries])
    intercept, half_width, divisor, _ = stored["biases"][problem_index]
    return Solution(beta, intercept, half_width, divisor)
