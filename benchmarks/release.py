"""Speed compared with release 0.2.0 from the git history. Each measurement has its own process."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks import common
from benchmarks.common import measure_seconds, print_table_header, print_table_row, print_target_check

RELEASE = "36e0a0a"
_ROOT = Path(__file__).resolve().parents[1]

# This script prints the µs of an update and of a scikit-learn refit, for each stream in its arguments.
_STREAM_SCRIPT = """
import json, sys, time
import numpy as np, streamsvm
from sklearn import svm

for path in sys.argv[1:]:
    X, y = (np.load(path)[name].astype(float) for name in "Xy")
    X = (X - X.mean(axis=0)) / np.maximum(X.std(axis=0), 1e-12)
    class_name = "SVR" if "regression" in path else "SVC"
    y = (y - y.mean()) / y.std() if class_name == "SVR" else y.astype(int)
    model, timestamps = getattr(streamsvm, class_name)(window=2000), []
    for x, target in zip([dict(enumerate(x)) for x in X.tolist()], y.tolist()):
        timestamps.append(time.perf_counter())
        model.predict_one(x)
        model.learn_one(x, target)
    start_time = time.perf_counter()
    getattr(svm, class_name)(gamma=model.gamma_).fit(X[-2000:], y[-2000:])
    print(json.dumps([1e6 * np.diff(timestamps[2000:]).mean(), 1e6 * (time.perf_counter() - start_time)]))
"""

# This script prints the seconds of an update, for each data set and loss in its second argument.
_SMOOTH_SCRIPT = """
import json, sys, time
import numpy as np, streamsvm

for name, loss in json.loads(sys.argv[2]):
    X, y = (np.load(f"{sys.argv[1]}/{name}.npz")[key][:2100].astype(float) for key in "Xy")
    X = (X - X.mean(axis=0)) / np.maximum(X.std(axis=0), 1e-12) if name == "elec2" else X
    model, timestamps = streamsvm.LargeMarginClassifier(loss=loss, window=2000), []
    model.learn_many(X[:2000], y[:2000] > 0)
    for x, label in zip(X[2000:].tolist(), (y[2000:] > 0).tolist()):
        model.learn_one(dict(enumerate(x)), label)
        timestamps.append(time.perf_counter())
    print(np.diff(timestamps[20:]).mean())
"""


@contextmanager
def _extract_release() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        archive = subprocess.run(["git", "archive", RELEASE], cwd=_ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "x"], cwd=directory, input=archive.stdout, check=True)
        yield Path(directory)


def _run_python(source: Path, *arguments: str) -> str:
    """Run Python on the package in `source`, with an empty compilation cache and one thread."""
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory, "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=source, env=environment, check=True, capture_output=True, text=True
        ).stdout


def benchmark_first_result() -> None:
    """`streamsvm run river:Phishing` with an empty compilation cache; the median of three runs."""

    def measure_first_run(source: Path) -> float:
        return measure_seconds(lambda: _run_python(source, "-m", "streamsvm", "run", "river:Phishing"))

    with _extract_release() as release_directory:
        current, previous = map(
            median,
            zip(
                *((measure_first_run(_ROOT), measure_first_run(release_directory)) for _ in range(3)),
                strict=True,
            ),
        )
    print(f"{current:.1f} s, against {previous:.1f} s")
    print_target_check("time relative to the release", current / previous, maximum=0.75)


def benchmark_first_update() -> None:
    """A process that makes its first updates from a warm cache, beside one that imports the libraries."""
    scripts = {
        name: f"import streamsvm; m = streamsvm.{name}(); [m.learn_one({{0: y}}, y) for y in (0, 1)]"
        for name in ("SVC", "AutoSVC")
    } | {"imports": "import numba, river.base"}
    times: dict[str, list[float]] = {name: [] for name in scripts}
    for _ in range(9):
        for name, script in scripts.items():
            command = [sys.executable, "-c", script]
            times[name].append(measure_seconds(partial(subprocess.run, command, cwd=_ROOT, check=True)))
    import_seconds = median(times.pop("imports"))
    for name, seconds in times.items():
        print_target_check(f"{name}, {median(seconds):.2f} s", median(seconds) / import_seconds, maximum=2.5)


def benchmark_smooth() -> None:
    """An update under each smooth loss, at window 2,000."""
    cases = [
        (name, loss) for name in ("banana", "elec2", "a9a") for loss in ("dwd", "flame", "logistic", "lum")
    ]
    arguments = "-c", _SMOOTH_SCRIPT, str(common.options.data.resolve()), json.dumps(cases)
    with _extract_release() as release_directory:
        current, previous = (
            map(float, _run_python(source, *arguments).split()) for source in (_ROOT, release_directory)
        )
    print_table_header("set", "loss", "ms per sample", "speedup over the release")
    speedups = []
    for case, seconds, released_seconds in zip(cases, current, previous, strict=True):
        speedups.append(released_seconds / seconds)
        print_table_row(*case, 1e3 * seconds, speedups[-1])
    print_target_check("geometric mean", geometric_mean(speedups), minimum=3)


def benchmark_suite() -> None:
    """Default `SVC` and `SVR` with a full window, on the standardized streams of the directory `suite`."""
    candidates = (common.options.data / "suite").resolve().glob("*.npz")
    paths = sorted(path for path in candidates if not path.name.startswith("anomaly"))
    paths = [path for path in paths if len(common.load_dataset(f"suite/{path.stem}")[1]) > 2200]
    with _extract_release() as release_directory:
        current, previous = (
            map(json.loads, _run_python(source, "-c", _STREAM_SCRIPT, *map(str, paths)).splitlines())
            for source in (_ROOT, release_directory)
        )
    print_table_header("stream", "µs per sample", "speedup over the release", "speedup over a refit")
    speedups = []
    for path, (update, refit), (released_update, _) in zip(paths, current, previous, strict=True):
        speedups.append((released_update / update, refit / update))
        print_table_row(path.stem, update, *speedups[-1])
    print_table_row("geometric mean", "", *map(geometric_mean, zip(*speedups, strict=True)))


if __name__ == "__main__":
    common.run_benchmarks(
        __doc__, benchmark_first_result, benchmark_first_update, benchmark_smooth, benchmark_suite
    )
