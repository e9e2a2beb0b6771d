"""The `run`, `predict` and `inspect` commands, and their error messages."""

import csv
import gzip
import json
import random
import subprocess
import sys

import pytest
from click.testing import CliRunner

import streamsvm
from streamsvm.cli import main
from tests.data import get_data_path


def invoke_command(*arguments, input=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input=input, catch_exceptions=False)


def run_json_command(*arguments, input=None):
    result = invoke_command(*arguments, "--json", input=input)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def read_csv_column(text, name):
    return [row[name] for row in csv.DictReader(text.splitlines())]


def make_table(count=200, seed=0, labels=("low", "high")):
    """Return a CSV table whose label depends on `signal`. Unless scaled, `noise` dominates distances."""
    rng = random.Random(seed)
    lines = ["signal,noise,amount,label"]
    for _ in range(count):
        class_index = rng.randrange(2)
        signal = class_index + rng.gauss(0, 0.15)
        lines.append(f"{signal:.4f},{rng.gauss(0, 1000):.1f},{10 * signal:.3f},{labels[class_index]}")
    return "\n".join(lines) + "\n"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "table.csv").write_text(make_table())
    return tmp_path


SVC_OPTIONS = ("--target", "label", "--model", "svc")


def test_help_imports_neither_numba_nor_river():
    script = (
        "import sys; from streamsvm.cli import main; main(['--help'], standalone_mode=False);"
        "print({'numba', 'river'} & set(sys.modules))"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "predict" in output
    assert output.endswith("set()\n")


def test_run_reports_scores_baselines_and_certificate():
    result = run_json_command("run", "table.csv", *SVC_OPTIONS)
    assert result["rows"] == result["n_samples"] == 200
    assert result["accuracy"] > 0.9 > max(result["majority_accuracy"], result["no_change_accuracy"])
    assert result["recall"].keys() == {"low", "high"}
    assert result["kkt_violation"] <= 1e-6


def test_run_prints_text_summary_and_no_progress_to_pipe():
    result = invoke_command("run", "river:Bananas", "--model", "svc", "--limit", 300)
    assert all(
        word in result.stdout for word in ("svc", "accuracy", "support vectors", "KKT violation", "300")
    )
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("target", "model", "score"), [("label", "autosvc", "accuracy"), ("amount", "autosvr", "mae")]
)
def test_run_selects_default_model_by_target_type(target, model, score):
    result = run_json_command("run", "table.csv", "--target", target)
    assert result["model"] == model
    assert result[score] > 0


def test_run_accuracy_drops_with_standardization_disabled():
    assert (
        run_json_command("run", "table.csv", *SVC_OPTIONS, "--param", "standardize=false")["accuracy"] < 0.7
    )


def test_run_does_not_standardize_libsvm_input():
    run_json_command("run", "-", "--model", "svc", "--checkpoint", "m.svm", input="+1 1:1\n-1 2:1\n")
    assert run_json_command("inspect", "m.svm")["params"]["standardize"] is False


def test_run_on_gzipped_stdin_matches_run_on_file():
    stdin_result = run_json_command("run", "-", *SVC_OPTIONS, input=gzip.compress(make_table().encode()))
    assert stdin_result["objective"] == run_json_command("run", "table.csv", *SVC_OPTIONS)["objective"]


def test_run_counts_unlabelled_and_invalid_rows():
    result = run_json_command(
        "run", "-", *SVC_OPTIONS, "--skip-bad-rows", input=make_table() + "1,2,3,\n1,2,3,4,5\n"
    )
    assert [result[key] for key in ("rows", "unlabelled", "skipped", "n_samples")] == [201, 1, 1, 200]


def test_class_weight_keys_are_converted_to_label_type():
    weight_options = ("--param", 'class_weight={"1": 5}')
    run_json_command(
        "run", "-", *SVC_OPTIONS, *weight_options, "--checkpoint", "m.svm", input=make_table(labels=(0, 1))
    )
    assert streamsvm.load("m.svm").class_weight == {1: 5}


def test_run_passes_ids_times_and_weights_to_model():
    rows = "who,when,w,x,label\n" + "".join(
        f"c{n},2024-01-01 00:00:{n:02},1,{n % 2},{n % 2}\n" for n in range(60)
    )
    role_options = ("--id", "who", "--time", "when", "--weight", "w")
    result = run_json_command(
        "run", "-", *SVC_OPTIONS, *role_options, "--param", "max_age=9.5", "--checkpoint", "m.svm", input=rows
    )
    assert result["n_samples"] == 10
    assert streamsvm.load("m.svm").forget("c59")


def test_predictions_file_escapes_spreadsheet_formulas(working_directory):
    run_json_command(
        "run", "-", *SVC_OPTIONS, "--predictions", "out.csv", input=make_table(labels=("=1+1", "@cmd"))
    )
    text = (working_directory / "out.csv").read_text()
    assert (
        set(read_csv_column(text, "prediction")[1:])
        == set(read_csv_column(text, "target"))
        == {"'=1+1", "'@cmd"}
    )


def test_run_resumed_from_checkpoint_matches_uninterrupted_run():
    header, *rows = make_table().splitlines(keepends=True)
    run_json_command("run", "-", *SVC_OPTIONS, "--checkpoint", "m.svm", input=header + "".join(rows[:120]))
    resumed = run_json_command(
        "run", "-", "--from", "m.svm", "--checkpoint", "m.svm", input=header + "".join(rows[120:])
    )
    assert resumed["rows"] == 80
    assert resumed["objective"] == pytest.approx(
        run_json_command("run", "table.csv", *SVC_OPTIONS)["objective"], rel=1e-5
    )


def test_predict_needs_no_target_and_does_not_modify_checkpoint(working_directory):
    run_json_command("run", "table.csv", *SVC_OPTIONS, "--checkpoint", "m.svm")
    before = (working_directory / "m.svm").read_bytes()
    result = invoke_command("predict", "m.svm", "-", input="amount,noise,signal\n0,5,0\n10,5,1\n")
    first_cells = [line.split(",")[:2] for line in result.stdout.splitlines()]
    assert first_cells == [["line", "prediction"], ["2", "low"], ["3", "high"]]
    assert (working_directory / "m.svm").read_bytes() == before


def test_inspect_and_predict_accept_model_saved_from_python():
    model = streamsvm.SVC(C=3.0)
    model.learn_one({"a": 0.0}, "no")
    model.learn_one({"a": 1.0}, "yes")
    streamsvm.save(model, "m.svm")
    assert run_json_command("inspect", "m.svm")["params"]["C"] == 3.0
    assert read_csv_column(
        invoke_command("predict", "m.svm", "-", input="a\n1\n0\n").stdout, "prediction"
    ) == ["yes", "no"]


def test_inspect_output_matches_run_output():
    run_output = run_json_command("run", "table.csv", *SVC_OPTIONS, "--checkpoint", "m.svm")
    inspect_output = run_json_command("inspect", "m.svm")
    assert all(
        inspect_output[key] == run_output[key] for key in ("model", "target", "rows", "accuracy", "n_support")
    )
    assert "signal, noise, amount" in invoke_command("inspect", "m.svm").stdout


@pytest.mark.parametrize("name", ["oneclasssvm", "autodetector"])
def test_detector_alerts_on_sustained_anomaly_until_adapt_after(working_directory, name):
    rng = random.Random(0)
    centers = [0] * 600 + [12] * 600
    rows = "a,b\n" + "".join(f"{rng.gauss(c, 1):.3f},{rng.gauss(c, 1):.3f}\n" for c in centers)
    arguments = ("run", "-", "--model", name, "--predictions", "out.csv")
    summary = run_json_command(*arguments, "--adapt-after", 1000, "--checkpoint", "m.svm", input=rows)
    assert summary["n_samples"] <= 602
    alerts = read_csv_column((working_directory / "out.csv").read_text(), "alert")
    assert alerts[:600].count("1") < 30
    assert set(alerts[600:]) == {"1"}
    assert read_csv_column(
        invoke_command("predict", "m.svm", "-", input="a,b\n0,0\n12,12\n").stdout, "alert"
    ) == ["0", "1"]
    assert run_json_command("inspect", "m.svm")["model"] == name

    run_json_command(*arguments, input=rows)
    incidents = read_csv_column((working_directory / "out.csv").read_text(), "incident")
    assert len(set(incidents[600:630])) == 1 and incidents[600]
    assert incidents[-200:].count("") > 180


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("run absent.csv", "absent.csv: No such file"),
        ("run table.csv", "--target; the columns are 'signal'"),
        ("run table.csv --target class", "no column 'class'"),
        ("run table.csv --target label --model tree", "no model 'tree'"),
        ("run table.csv --target label --model svc --param c=1", "no parameter 'c'"),
        ("run table.csv --target label --model svc --param C", "KEY=VALUE"),
        ("run table.csv --target label --model svc --param C=-1", "C"),
        ("run table.csv --target amount --model svc", "continuous"),
        ("run table.csv --target label --model svr", "needs numbers"),
        ("run table.csv --target label --quantile 0.9", "detector"),
        ("run table.csv --target label --predictions table.csv", "would overwrite"),
        ("run table.csv --target label --checkpoint absent/m.svm", "directory does not exist"),
        ("run table.csv --from m.svm --model svc", "--model and --param cannot be used with --from"),
        ("run table.csv --delimiter ab", "one character"),
        ("run table.csv --colour", "No such option"),
        ("inspect table.csv", "checkpoint"),
        ("learn", "No such command"),
    ],
)
def test_usage_error_prints_one_line_and_exits_with_status_2(arguments, expected_error):
    result = invoke_command(*arguments.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert expected_error in result.stderr
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("name", "target", "accuracy"),
    [("breast-cancer-wisconsin.data", "11", 0.94), ("titanic_train.csv", "Survived", 0.77)],
)
def test_run_is_accurate_on_table_with_id_column(name, target, accuracy):
    result = run_json_command("run", get_data_path(f"files/{name}"), "--target", target, "--model", "svc")
    assert result["accuracy"] > accuracy
