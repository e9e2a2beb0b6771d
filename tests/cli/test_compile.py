"""After `streamsvm compile`, no later run has to compile anything."""

import json

from tests.guarantees.subprocesses import run_python

# The script runs in a new process, because other tests have already compiled functions in this one.
COUNT_SIGNATURES_SCRIPT = """
import gc, json
from streamsvm.cli.compile import command
from streamsvm.core.native.jit import _EntryDispatcher

command(["--json"], standalone_mode=False)
functions = [item for item in gc.get_objects() if type(item) is _EntryDispatcher]
counts = {function.py_func.__name__: len(function.signatures) for function in functions}

# One numeric feature, and read-only input, must need no further signature.
import numpy, streamsvm
X = numpy.random.default_rng(0).normal(size=(500, 1))
X.flags.writeable = False
for model, y in ((streamsvm.AutoSVR(), X[:, 0] ** 2), (streamsvm.AutoSVC(), X[:, 0] ** 2 > 1)):
    model.learn_many(X, y)
    model.predict_many(X)

# Nor must the partition trees, which this configuration builds on fewer rows.
from concurrent.futures import ThreadPoolExecutor
from tests.guarantees.partition_trees import SMALL_CONFIG
streamsvm.AutoSVC._config = streamsvm.AutoSVR._config = SMALL_CONFIG
for model, y in ((streamsvm.AutoSVR(), X[:, 0] ** 2), (streamsvm.AutoSVC(), X[:, 0] // 2)):
    with ThreadPoolExecutor(1) as executor:
        model.learn_many(X, y, executor=executor)
    model.predict_many(X)
    model.learn_one({0: None}, y[0])
    model.forget(0)
    model.explain_one({0: 1.0})
    model.certificate()
    assert model.members[-1].kernel == "partitioned_rbf"
assert counts == {function.py_func.__name__: len(function.signatures) for function in functions}
print(json.dumps(counts))
"""


def test_compile_command_compiles_every_signature_of_every_entry_point():
    process = run_python("-c", COUNT_SIGNATURES_SCRIPT)
    assert process.returncode == 0, process.stderr
    *output_lines, counts = process.stdout.splitlines()
    assert json.loads("".join(output_lines))["seconds"] >= 0
    counts = json.loads(counts)
    assert [name for name, count in counts.items() if count == 0] == []
    # A kernel tile has three type combinations: float64, and float32 with float32 or float64 results.
    tile_functions = ("finish_dense_tile", "compute_sparse_tile", "add_rows_in_range")
    assert [counts[name] for name in tile_functions] == [3, 3, 2]
