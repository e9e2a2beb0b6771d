"""A zero that a file format or the sample store omits is not read as a missing value."""

import io

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from streamsvm import AutoDetector, AutoSVR
from streamsvm.cli import main
from streamsvm.models.base import read_held_samples
from streamsvm.streaming.consuming import consume


def invoke_command(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def write_arff(path, rows, is_sparse):
    header = ["@relation r", *(f"@attribute a{index} numeric" for index in range(len(rows[0]))), "@data"]
    lines = [
        "{" + ",".join(f"{index} {value}" for index, value in enumerate(row) if value) + "}"
        if is_sparse
        else ",".join(map(str, row))
        for row in rows
    ]
    path.write_text("\n".join(header + lines) + "\n")
    return path


@pytest.mark.parametrize("padding_count", [0, 300])
def test_sparse_arff_is_equivalent_to_dense(tmp_path, padding_count):
    rng = np.random.default_rng(0)
    X = np.where(rng.random((60, 3)) < 0.2, 0, rng.uniform(1, 3, (60, 3))).round(2)
    rows = np.column_stack((X, np.zeros((60, padding_count)), X @ [3, 2, 1])).tolist()
    query = [0.0, 2.0, 0.0, *[0.0] * padding_count, 4.0]
    checkpoint = tmp_path / "model.svm"
    predictions = []
    for is_sparse in (False, True):
        training_path = write_arff(tmp_path / "training.arff", rows, is_sparse)
        invoke_command("fit", training_path, "--holdout", 0, "--checkpoint", checkpoint)
        for is_query_sparse in (False, True):
            query_path = write_arff(tmp_path / "query.arff", [query], is_query_sparse)
            output = invoke_command("predict", checkpoint, query_path)
            predictions.append(pd.read_csv(io.StringIO(output))["prediction"][0])
    assert predictions == pytest.approx([4.0] * 4, abs=0.5)


def make_machine_rows(row_count):
    rng = np.random.default_rng(0)
    return [
        {"load": rng.normal(50, 2) * is_on, "heat": rng.normal(30 + 30 * is_on), "site": "north"}
        for is_on in (rng.random(row_count) < 0.7).tolist()
    ]


def test_decoded_samples_have_the_predictions_of_the_learned_rows():
    rows = make_machine_rows(60)
    model = AutoSVR()
    model.learn_many(rows, [x["load"] / 10 for x in rows])
    assert model.predict_many(read_held_samples(model)[0]) == pytest.approx(model.predict_many(rows))
    support = model.support()
    assert support.samples == [rows[index] for index in support.ids]


def test_erasure_does_not_raise_the_threshold_of_a_detector_with_zeros():
    thresholds = []
    for offset in (0.0, 1e-9):
        messages = [
            x | {"load": x["load"] + offset, "id": index} for index, x in enumerate(make_machine_rows(100))
        ]
        processor = consume(
            [*messages, {"_op": "forget", "id": 3}], AutoDetector(), id="id", alarm={"warm_up": 80}
        )
        thresholds.append(processor.evaluator.get_summary()["threshold"])
    assert thresholds[0] == pytest.approx(thresholds[1], rel=0.1)
