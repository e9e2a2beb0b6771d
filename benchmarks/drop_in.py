"""Run scikit-learn's own SVM tests, from its installed package, with our five classes substituted.

The script prints the failures by category, and passes its arguments to pytest:
`python -m benchmarks.drop_in -k precomputed --tb=short`.
"""

import sys
import tempfile
from collections import defaultdict

import pytest
import sklearn.svm

import streamsvm.sklearn

CLASS_NAMES = ("SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM")
TEST_MODULES = ("sklearn.svm.tests.test_svm", "sklearn.svm.tests.test_sparse")
# A failure belongs to the first category with a pattern that occurs in its test name or error message.
FAILURE_CATEGORIES = {
    "the sigmoid kernel": ("sigmoid",),
    "negative weights": ("negative",),
    "private attributes": ("has no attribute '_",),
    "deprecation warnings": ("futurewarning",),
    "max_iter does not stop a fit": ("terminated early",),
    "the wording of an error": ("regex pattern",),
    "the last digits": ("arrays are not",),
}


class OutcomeCollector:
    """A pytest plugin that counts the passed tests and groups the failures by category."""

    def __init__(self) -> None:
        self.passed_count = 0
        self.failures: dict[str, list[str]] = defaultdict(list)

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if call.excinfo is None:
            self.passed_count += call.when == "call"
        elif not call.excinfo.errisinstance(pytest.skip.Exception):
            error = " ".join(call.excinfo.exconly().split())
            categories = (
                category
                for category, patterns in FAILURE_CATEGORIES.items()
                if any(pattern in f"{item.name} {error}".lower() for pattern in patterns)
            )
            self.failures[next(categories, "other")].append(f"{item.name}: {error[:160]}")


def main() -> None:
    for name in CLASS_NAMES:
        setattr(sklearn.svm, name, getattr(streamsvm.sklearn, name))
    collector = OutcomeCollector()
    # The file is empty, so that this project's pytest settings do not apply.
    with tempfile.NamedTemporaryFile(suffix=".ini") as config_file:
        options = [
            "-c",
            config_file.name,
            "-p",
            "no:cacheprovider",
            "-qq",
            "--tb=no",
            "-rN",
            "--disable-warnings",
        ]
        status = pytest.main([*options, *sys.argv[1:], "--pyargs", *TEST_MODULES], plugins=[collector])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        sys.exit(status)
    for category, failures in collector.failures.items():
        print(f"\n{category}: {len(failures)}", *failures, sep="\n  ")
    print(f"\n{sum(map(len, collector.failures.values()))} failed, {collector.passed_count} passed")


if __name__ == "__main__":
    main()
