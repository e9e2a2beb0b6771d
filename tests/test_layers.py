"""Tests that the package satisfies the rules in `layer_rules`, and that each rule detects violations."""

import subprocess
import sys

import pytest

from tests import layer_rules as rules
from tests.layer_rules import Module

# For each rule: (a file's path, source that violates the rule in that file).
VIOLATING_SNIPPETS = {
    rules.check_imports_are_absolute: [("io/a.py", "from ..cli import main")],
    rules.check_layer_import_order: [
        ("models/a.py", "from streamsvm.io import checkpoint"),
        ("io/a.py", "def late():\n    import streamsvm.cli"),
        ("io/a.py", "from streamsvm import SVC"),
        ("unlisted.py", ""),
    ],
    rules.check_core_import_order: [
        ("core/store/a.py", "from streamsvm.core.kernel.cache import KernelCache"),
        ("core/store/a.py", "from streamsvm.core import Engine"),
        ("core/unlisted/a.py", ""),
    ],
    rules.check_core_does_not_import_river: [("core/engine.py", "from river import base")],
    rules.check_core_is_imported_from_top_level: [
        ("models/a.py", "from streamsvm.core.engine import Engine"),
        ("models/a.py", "from streamsvm.core import engine"),
        ("io/a.py", "import streamsvm.core.store.rows"),
    ],
    rules.check_only_core_reads_svm_state: [
        ("models/a.py", "self.engine.svm_state.samples"),
        ("models/a.py", "engine.driver"),
        ("io/a.py", "getattr(engine, 'svm_state')"),
    ],
    rules.check_private_names_stay_in_layer: [
        ("io/a.py", "from streamsvm.models.base import _update_params_and_state"),
        ("io/a.py", "model._manager"),
        ("sklearn/a.py", "self.model_._manager"),
        ("cli/a.py", "getattr(model, '_manager', None)"),
        ("models/a.py", "from streamsvm.preprocessing.dates import _parse"),
    ],
    rules.check_only_native_uses_numba_internals: [
        ("core/kernel/a.py", "from llvmlite import ir"),
        ("core/kernel/a.py", "from numba import extending"),
        ("models/a.py", "from numba.core.types import int64"),
        ("core/kernel/a.py", "import numba\nnumba.extending.overload"),
    ],
    rules.check_consumer_does_not_import_kafka: [
        ("streaming/consumer/a.py", "import confluent_kafka"),
        ("streaming/consumer/a.py", "from streamsvm.streaming.kafka import service"),
    ],
}
RULES = list(VIOLATING_SNIPPETS)
MODEL_MODULE = Module("models/base.py", "self._manager = None\ndef _get_params(self): ...")


@pytest.fixture(scope="module")
def modules():
    return rules.read_package()


@pytest.mark.parametrize("rule", RULES)
def test_package_satisfies_rule(rule, modules):
    violations = list(rule(modules))
    assert not violations, "\n".join(violations)


def test_rules_name_only_existing_layers_and_core_parts(modules):
    assert {module.parts[0] for module in modules} >= set(rules.LAYERS)
    assert {module.parts[1] for module in modules if module.is_in("core")} >= set(rules.CORE_PARTS)


@pytest.mark.parametrize(
    ("rule", "path", "source"),
    [(rule, *snippet) for rule in VIOLATING_SNIPPETS for snippet in VIOLATING_SNIPPETS[rule]],
)
def test_rule_reports_path_of_violating_file(rule, path, source):
    violations = list(rule([MODEL_MODULE, Module(path, source)]))
    assert violations
    assert all(line.startswith(path) for line in violations)


@pytest.mark.parametrize(
    "source",
    ["from streamsvm.core import Engine", "self._manager", "model._get_params()", "state._replace()"],
)
def test_rules_accept_valid_code(source):
    assert [line for rule in RULES for line in rule([MODEL_MODULE, Module("io/a.py", source)])] == []


def test_help_imports_neither_numba_nor_river():
    command = [sys.executable, "-X", "importtime", "-m", "streamsvm", "--help"]
    imported_modules = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "click" in imported_modules
    assert not {"numba", "river"} & set(imported_modules)
