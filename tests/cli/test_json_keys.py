"""The keys of each command's `--json` output, which scripts rely on, include those of release 0.2.0."""

import pytest

from tests.cli.test_cli import make_table, run_json_command

CLASSIFICATION_KEYS = [
    *("task", "rows", "unlabelled", "accuracy", "no_change_accuracy", "majority_accuracy", "recall"),
    *("positive", "precision", "f1", "roc_auc", "pr_auc", "log_loss"),
]
REGRESSION_KEYS = ["task", "rows", "unlabelled", "mae", "no_change_mae", "mean_mae", "interval_coverage"]
DETECTION_KEYS = ["task", "rows", "alerts", "incidents", "alert_rate", "threshold", "adaptations"]
STATUS_KEYS = ["n_samples", "n_support", "gamma", "kkt_violation", "duality_gap", "objective"]


@pytest.fixture(autouse=True)
def write_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "table.csv").write_text(make_table())


@pytest.mark.parametrize(
    ("model_name", "target", "score_keys"),
    [
        ("svc", "label", CLASSIFICATION_KEYS),
        ("svr", "amount", REGRESSION_KEYS),
        ("oneclasssvm", "label", DETECTION_KEYS),
    ],
)
def test_run_and_inspect_print_released_keys(model_name, target, score_keys):
    run_output = run_json_command(
        "run", "table.csv", "--target", target, "--model", model_name, "--checkpoint", "m.svm"
    )
    assert list(run_output) == [
        *("model", "target", *score_keys, "skipped", "seconds", "rows_per_second"),
        *(*STATUS_KEYS, "columns", "drifted_features"),
    ]
    inspect_output = run_json_command("inspect", "m.svm")
    assert list(inspect_output) == [
        "model",
        "params",
        *STATUS_KEYS,
        "target",
        "features",
        "columns",
        *score_keys,
    ]


def test_export_prints_released_keys():
    run_json_command("run", "table.csv", "--target", "label", "--model", "svc", "--checkpoint", "m.svm")
    output = run_json_command("export", "m.svm", "m.model", "--number-labels")
    assert list(output) == ["model_file", "range_file", "features", "labels"]


def test_compare_prints_released_keys():
    output = run_json_command("compare", "table.csv", "--target", "label", "--limit", 40, "--solvers")
    assert list(output) == [
        *("target", "skipped", "model", "params", "task", "metric", "rows", "is_cut_short", "warm_up"),
        *("update_every", "outcomes", "warnings", "positive"),
    ]
    assert list(output["outcomes"]) == [
        *("incremental", "chunking", "osuna", "batch refit", "trained once", "autosvc"),
        *("adaptive forest", "Hoeffding tree", "linear model", "no change", "majority"),
    ]
    for outcome in output["outcomes"].values():
        assert list(outcome) == [
            *("name", "kind", "score", "scores", "recall", "latency_us", "memory_bytes", "n_support"),
            *("gap", "final_gap", "curves"),
        ]
        assert list(outcome["latency_us"]) == ["mean", "p50", "p90", "p99", "p99.9", "max"]
        assert list(outcome["curves"]) == ["score", "gap", "n_support"]
