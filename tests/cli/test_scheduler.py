"""`streamsvm fit --scheduler`."""

import socket
import sys
from concurrent.futures import CancelledError

import numpy as np
import pandas as pd
import pytest

import streamsvm
from streamsvm.cli.scheduler import connect_scheduler
from tests.cli.test_cli import invoke_command
from tests.dask_cluster import start_local_cluster
from tests.guarantees.partition_trees import QUERIES, apply_config, make_data

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")

FIT_ARGUMENTS = ("fit", "table.csv", "--target", "y")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    apply_config(monkeypatch)
    monkeypatch.chdir(tmp_path)
    rows, targets = make_data(streamsvm.AutoSVR, 500)
    pd.DataFrame(rows).assign(y=targets).to_csv("table.csv", index=False)


def test_fit_on_scheduler_matches_local_fit_and_reports_models_without_leaves(tmp_path):
    with start_local_cluster(tmp_path, n_workers=1, processes=False) as client:
        arguments = (*FIT_ARGUMENTS, "--scheduler", client.scheduler.address)
        result = invoke_command(*arguments, "--checkpoint", "cluster.svm")
        (worker,) = client.cluster.workers.values()
        assert worker.state.executed_count > 0
        few_rows_result = invoke_command(*arguments, "--limit", 30)
        plain_model_result = invoke_command(*arguments, "--model", "svr")
    assert (result.exit_code, result.stderr) == (0, "")
    invoke_command(*FIT_ARGUMENTS, "--holdout", 0, "--checkpoint", "local.svm")
    np.testing.assert_array_equal(
        streamsvm.load("cluster.svm").predict_many(QUERIES), streamsvm.load("local.svm").predict_many(QUERIES)
    )
    assert few_rows_result.exit_code == 0
    assert "these 30 samples has no partition trees" in few_rows_result.stderr
    assert plain_model_result.exit_code == 2
    assert "SVR has no leaves to distribute" in plain_model_result.stderr


def test_connect_scheduler_reports_missing_workers_and_cluster_failures(tmp_path, capsys):
    with start_local_cluster(tmp_path, n_workers=0, processes=False) as client:
        for error, message in (
            (CancelledError(), "closed the connection"),
            (distributed.KilledWorker("task", None, 3), "died repeatedly"),
        ):
            with pytest.raises(OSError, match=message), connect_scheduler(client.scheduler.address):
                raise error
    assert "has no workers" in capsys.readouterr().err


def test_fit_reports_scheduler_that_does_not_answer():
    with socket.socket() as unused_socket, dask.config.set({"distributed.comm.timeouts.connect": "100ms"}):
        unused_socket.bind(("127.0.0.1", 0))  # This reserves a port on which nothing listens.
        address = f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}"
        result = invoke_command(*FIT_ARGUMENTS, "--scheduler", address)
    assert result.exit_code == 2
    assert f"the Dask scheduler at {address} does not answer" in result.stderr


@pytest.mark.parametrize("address", ["", "unknown://"])
def test_fit_rejects_invalid_scheduler_address(address):
    result = invoke_command(*FIT_ARGUMENTS, "--scheduler", address)
    assert result.exit_code == 2
    assert "--scheduler" in result.stderr


def test_fit_names_dask_extra_if_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    result = invoke_command(*FIT_ARGUMENTS, "--scheduler", "")
    assert result.exit_code == 2
    assert 'the "dask" extra' in result.stderr
