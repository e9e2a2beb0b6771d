"""Imports of optional dependencies."""

import importlib
from types import ModuleType


def import_optional(module_name: str, extra: str) -> ModuleType:
    """Import and return `module_name`, or raise a ModuleNotFoundError that names the `extra` to install."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'the module {module_name} is not installed; it is part of the "{extra}" extra: '
            f'run pip install ".[{extra}]" in a clone of streamsvm',
            name=module_name,
        ) from error
