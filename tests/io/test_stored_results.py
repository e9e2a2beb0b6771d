"""Tests that release 0.2.0's pickles of results, options and wrappers load."""

import pickle

import pytest

from tests.checkpoints.make_version_4_results import RESULT_DIRECTORY, make_results
from tests.guarantees.subprocesses import assert_succeeded, run_python

# For each fixture: a function that reads its contents.
READERS = {
    "certificate": lambda certificate: certificate.objective,
    "support": lambda support: support.ids,
    "explanation": lambda explanation: {**explanation, "baseline": explanation.baseline},
    "row_by_row": lambda forecaster: forecaster.predict_one({}),
    "late_labels": vars,
    "read_options": repr,
    "outcome": lambda outcome: outcome.scores["accuracy"],
    "comparison": lambda comparison: list(comparison.to_json()["outcomes"]),
}


@pytest.fixture(scope="module")
def current_results():
    return make_results()


@pytest.mark.parametrize("name", READERS)
def test_released_pickle_matches_current_object(name, current_results):
    loaded = pickle.loads((RESULT_DIRECTORY / f"{name}.pickle").read_bytes())
    assert type(loaded) is type(current_results[name])
    assert READERS[name](loaded) == pytest.approx(READERS[name](current_results[name]), abs=1e-4)


def test_pickle_of_moved_class_loads_before_package_is_imported():
    script = "import pickle, sys; assert pickle.load(open(sys.argv[1], 'rb')).ids"
    assert_succeeded(run_python("-c", script, RESULT_DIRECTORY / "support.pickle"))
