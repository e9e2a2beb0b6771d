"""The module paths under which pickles of release 0.2.0 name public classes that have since moved."""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

# For each removed module: its public class, and a module that exports that class now.
_MOVED_CLASSES = {
    "streamsvm.models.contents.views": ("Support", "streamsvm"),
    "streamsvm.models.explaining.decisions": ("Explanation", "streamsvm"),
    "streamsvm.streaming.consumer.waiting": ("LateLabels", "streamsvm.streaming.consuming"),
}
_REMOVED_PACKAGES = ("streamsvm.models.contents", "streamsvm.models.explaining")


def _import_moved_class(module_name: str, name: str) -> Any:
    class_name, current_module_name = _MOVED_CLASSES[module_name]
    if name != class_name:
        raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
    return getattr(importlib.import_module(current_module_name), name)


def register_removed_modules() -> None:
    """Add a placeholder to `sys.modules` for each removed module, which imports its class on first use."""
    for package_name in _REMOVED_PACKAGES:
        sys.modules[package_name] = ModuleType(package_name)
    for module_name in _MOVED_CLASSES:
        module = sys.modules[module_name] = ModuleType(module_name)
        vars(module)["__getattr__"] = partial(_import_moved_class, module_name)
