"""The script that wrote `v4_results`: pickles of public objects other than estimators.

It needs release 0.2.0, at commit 36e0a0a. Never write its files again.

    PYTHONPATH=path/to/that/checkout python tests/checkpoints/make_version_4_results.py
"""

import pickle
from pathlib import Path

import streamsvm
from streamsvm.io.options import ReadOptions
from streamsvm.streaming.comparison import compare
from streamsvm.streaming.consuming import LateLabels
from streamsvm.streaming.many import evaluate_many

RESULT_DIRECTORY = Path(__file__).with_name("v4_results")


def make_results():
    """Return an instance of each class, by the name of its fixture."""
    rows = [({"a": index % 7, "b": index % 3}, index % 7 > 3) for index in range(40)]
    model = streamsvm.SVC()
    forecaster = streamsvm.AutoForecaster().row_by_row()
    for x, y in rows:
        model.learn_one(x, y)
        forecaster.learn_one({}, float(x["a"]))
    return {
        "certificate": model.certificate(),
        "support": model.support(),
        "explanation": model.explain_one(rows[0][0]),
        "row_by_row": forecaster,
        "late_labels": LateLabels(timeout=3, default=False),
        "read_options": ReadOptions(target="y"),
        "outcome": next(iter(evaluate_many({"svc": streamsvm.SVC()}, {"rows": rows}))),
        "comparison": compare(rows, streamsvm.SVC(window=20)),
    }


if __name__ == "__main__":
    assert not hasattr(streamsvm, "Certificate"), "run this script with release 0.2.0 on PYTHONPATH"
    RESULT_DIRECTORY.mkdir()
    for name, result in make_results().items():
        (RESULT_DIRECTORY / f"{name}.pickle").write_bytes(pickle.dumps(result))
