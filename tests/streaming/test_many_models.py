"""`evaluate_many` and `grid`, in one process, in threads and on Dask workers."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from river import datasets, evaluate, linear_model, metrics

from streamsvm import SVC, SVR
from streamsvm.streaming.many import FileStream, evaluate_many, grid
from tests.dask_cluster import start_local_cluster

STREAMS = {"bananas": datasets.Bananas(), "sea": datasets.synth.SEA(seed=1)}


def get_accuracies(outcomes):
    return [(outcome.model, outcome.stream, outcome.scores["accuracy"]) for outcome in outcomes]


def test_threaded_evaluation_matches_river_and_does_not_train_input_models():
    models = grid(SVC(window=100), C=[0.1, 10], gamma=[1.0])
    with ThreadPoolExecutor(4) as pool:
        outcomes = evaluate_many(models, STREAMS, pool, limit=300)
    assert [model.n_samples for model in models.values()] == [0, 0]
    assert get_accuracies(outcomes) == [
        (
            model_name,
            stream_name,
            evaluate.progressive_val_score(stream.take(300), model.clone(), metrics.Accuracy()).get(),
        )
        for model_name, model in models.items()
        for stream_name, stream in STREAMS.items()
    ]


def test_dask_evaluation_matches_single_process(tmp_path):
    def record_pid_and_make_stream():
        (tmp_path / str(os.getpid())).touch()
        return datasets.Phishing()

    models = grid(SVC(window=100), C=[0.1, 1, 10]) | {"river": linear_model.LogisticRegression()}
    streams = STREAMS | {"function": record_pid_and_make_stream}
    with start_local_cluster(tmp_path) as client:
        outcomes = evaluate_many(models, streams, client.get_executor(), limit=200, keep_models=True)
        equal_streams = dict.fromkeys(range(3), datasets.Bananas())
        equal_outcomes = evaluate_many(
            {"svc": SVC()}, equal_streams, client.get_executor(), limit=5, keep_models=True
        )
        worker_pids = set(client.run(os.getpid).values())
    assert len({id(outcome.trained) for outcome in equal_outcomes}) == 3
    assert len(worker_pids) == 2
    assert set() < {int(path.name) for path in tmp_path.glob("[0-9]*")} <= worker_pids
    assert get_accuracies(outcomes) == get_accuracies(evaluate_many(models, streams, limit=200))
    assert outcomes[0].trained.forget(199)
    assert outcomes[0].trained.certificate().kkt_violation <= 1e-6


def test_failing_model_does_not_affect_other_outcomes(tmp_path):
    table = tmp_path / "table.csv"
    table.write_text("size,label\n" + "0.5,small\n9.5,large\n" * 20 + "1,2,3\n")
    streams = {"table": FileStream(table, target="label", skip_bad_rows=True)}
    with pytest.warns(UserWarning, match="'svr' failed on the stream 'table'.*needs numbers"):
        failed, succeeded = evaluate_many({"svr": SVR(), "svc": SVC()}, streams)
    assert (type(failed.error), failed.scores) == (ValueError, {})
    assert (succeeded.error, succeeded.scores["rows"], succeeded.scores["skipped"]) == (None, 40, 1)


@pytest.mark.parametrize(
    ("call", "expected_error"),
    [
        (lambda: evaluate_many([SVC()], STREAMS), "models must be a dict"),
        (lambda: evaluate_many({"a": "svc"}, STREAMS), "not a River classifier"),
        (lambda: evaluate_many({"a": SVC()}, {"b": datasets.Bananas().take(5)}), "only once"),
        (lambda: evaluate_many({"a": SVC()}, {"b": "table.csv"}), "FileStream"),
        (lambda: evaluate_many({"a": SVC()}, STREAMS, limit=0), "limit"),
        (lambda: FileStream("-"), "only once"),
        (lambda: grid(SVC(), kernel="rbf"), "list of values"),
        (lambda: grid(SVC(), C=[1, -1]), "C must be"),
    ],
)
def test_invalid_arguments_are_rejected_before_evaluation(call, expected_error):
    with pytest.raises((TypeError, ValueError), match=expected_error):
        call()
