"""The commands on checkpoints that `streamsvm.save` wrote."""

import json

import numpy as np
import pandas as pd
import pytest

import streamsvm
from streamsvm import SVR, AutoDetector, OneClassSVM
from tests.cli.test_cli import invoke_command, read_csv_column, run_json_command

MATRIX = np.random.default_rng(0).normal(size=(60, 2)).round(3)
FEATURES = pd.DataFrame(MATRIX, columns=["size", "age"])
TABLE = FEATURES.assign(price=(5 + MATRIX[:, 0]).round(3), code=[f"c{index}" for index in range(len(MATRIX))])


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_regressor(X):
    model = SVR()
    model.learn_many(X, TABLE.price)
    streamsvm.save(model, "m.svm")
    return model


def predict_text(text, column="prediction"):
    result = invoke_command("predict", "m.svm", "-", input=text)
    assert result.exit_code == 0, result.stderr
    return read_csv_column(result.stdout, column)


@pytest.mark.parametrize(
    "text",
    [
        TABLE.to_csv(index=False),
        TABLE.rename(columns=str.upper).to_csv(index=False),
        TABLE.to_json(orient="records", lines=True),
    ],
    ids=["csv", "upper_case_header", "jsonl"],
)
def test_predict_ignores_columns_that_model_did_not_learn(text):
    expected = save_regressor(FEATURES).predict_many(FEATURES)
    assert list(map(float, predict_text(text))) == pytest.approx(expected.tolist())


@pytest.mark.parametrize("X", [FEATURES, FEATURES.to_dict("records")])
def test_predict_rejects_table_without_learned_column(X):
    save_regressor(X)
    result = invoke_command("predict", "m.svm", "-", input=TABLE.drop(columns="age").to_csv(index=False))
    assert result.exit_code == 2
    assert "age" in result.stderr.partition("lacks")[2]


@pytest.mark.parametrize("text", [FEATURES.to_csv(index=False), "5 1:0.5 2:0.1\n"], ids=["csv", "libsvm"])
def test_predict_rejects_model_trained_on_array(text):
    save_regressor(MATRIX)
    result = invoke_command("predict", "m.svm", "-", input=text)
    assert result.exit_code == 2
    assert "not on an array" in result.stderr


def test_predict_uses_learned_feature_that_resembles_row_id():
    features = FEATURES.assign(id=range(len(FEATURES)))
    expected = save_regressor(features).predict_many(features)
    assert list(map(float, predict_text(features.to_csv(index=False)))) == pytest.approx(expected.tolist())


def test_predict_accepts_new_and_absent_fields_for_sparse_model():
    model = save_regressor([{f"word {index}": 1.0} for index in range(len(TABLE))])
    x = {"word 3": 1.0, "new word": 1.0}
    assert float(*predict_text(json.dumps(x))) == pytest.approx(model.predict_one(x))


def test_save_after_erasure_keeps_command_settings_but_no_erased_value(tmp_path):
    records = TABLE.assign(price=np.where(TABLE.price > 5, "high", "low"), user="ann").to_dict("records")
    records[0] |= {"user": "bob", "secret": 1.0}
    options = ["--target", "price", "--id", "code", "--owner", "user", "--missing", "-999", "--model", "svc"]
    options += ["--threshold", "0.9", "--positive", "low", "--checkpoint", "m.svm"]
    run_json_command("run", "-", *options, input="\n".join(map(json.dumps, records)))
    for _ in range(2):
        model = streamsvm.load("m.svm")
        model.forget(owner="bob")
        streamsvm.save(model, "m.svm")
    assert b"secret" not in (tmp_path / "m.svm").read_bytes()

    text = "code,user,size,age,price\nnew,eve,-999,0.5,low\n"
    assert predict_text(text, "id") == ["new"]
    probability = model.predict_proba_one({"size": None, "age": 0.5})["low"]
    assert float(*predict_text(text, "score")) == pytest.approx(probability, abs=1e-4)
    result = run_json_command("run", "-", "--from", "m.svm", "--checkpoint", "m.svm", input=text)
    assert (result["threshold"], result["positive"]) == (0.9, "low")
    assert streamsvm.load("m.svm").forget(owner="eve")


def test_threshold_is_dropped_if_model_gains_third_class():
    text = FEATURES.assign(label=MATRIX[:, 0] > 0).to_csv(index=False)
    options = ["--target", "label", "--model", "svc", "--threshold", "0.9", "--checkpoint", "m.svm"]
    run_json_command("run", "-", *options, input=text)
    model = streamsvm.load("m.svm")
    model.learn_one({"size": 9.0, "age": 9.0}, 2)
    streamsvm.save(model, "m.svm")
    assert len(predict_text("size,age\n1,1\n")) == 1


@pytest.mark.parametrize("model_class", [AutoDetector, OneClassSVM])
def test_predict_alerts_with_detector_trained_in_python(model_class):
    rows = pd.DataFrame(np.random.default_rng(1).normal(size=(400, 2)), columns=FEATURES.columns)
    model = model_class()
    model.learn_many(rows[:200])
    streamsvm.save(model, "m.svm")
    *alerts, outlier_alert = map(int, predict_text(rows[200:].to_csv(index=False) + "9,-9\n", "alert"))
    assert outlier_alert
    assert np.mean(alerts) < 0.04
