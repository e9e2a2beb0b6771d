"""The package's architectural boundaries, as checks on its source. Each yields one message per violation."""

import ast
from pathlib import Path, PurePosixPath

import streamsvm

# Lowest layer first. A layer may import from itself and from those before it.
LAYERS = [
    *("errors", "extras", "core", "migrations", "preprocessing", "models", "io", "sklearn", "streaming"),
    *("report", "cli", "testing"),
]
CORE_PARTS = [
    *("native", "settings", "store", "kernel", "dual", "solvers", "voting", "calibration", "state"),
    *("snapshot", "linear", "update", "solution", "sync", "cross_validation", "certificate", "engine"),
    *("generalization", "partition", "additive", "metric_learning", "ensemble", "__init__"),
]
# No other layer may use the private names of these layers.
ENCAPSULATED_LAYERS = ["preprocessing", "models"]
# These names start with an underscore, but belong to a public protocol.
RIVER_PROTOCOL = {"_get_params", "_mutable_attributes", "_raw_memory_usage", "_multiclass", "_supervised"}
NAMED_TUPLE_PROTOCOL = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}


class Module:
    """A parsed source file of the package."""

    def __init__(self, path, text):
        self.path = PurePosixPath(path)  # Relative to the package directory, such as "core/engine.py".
        self.parts = self.path.with_suffix("").parts
        self.nodes = list(ast.walk(ast.parse(text)))

    def is_in(self, directory):
        return self.path.is_relative_to(directory)

    def iter_imports(self):
        """Yield (location, dotted name) for each import. `from a import b` gives "a.b"."""
        for node in self.nodes:
            if isinstance(node, ast.Import):
                yield from ((self.format_location(node), alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = "." * node.level + (node.module or "")
                yield from ((self.format_location(node), f"{source}.{alias.name}") for alias in node.names)

    def iter_attributes(self):
        """Yield (location, source of the object, attribute name) for each `a.b` and `getattr(a, "b")`."""
        for node in self.nodes:
            match node:
                case (
                    ast.Attribute(value=owner, attr=name)
                    | ast.Call(
                        func=ast.Name(id="getattr" | "hasattr" | "setattr"),
                        args=[owner, ast.Constant(value=name), *_],
                    )
                ):
                    yield self.format_location(node), ast.unparse(owner), name

    def iter_dotted_names(self):
        """Yield (location, dotted name) for imports, and for uses such as `numba.core` after `import
        numba`.
        """
        yield from self.iter_imports()
        yield from ((location, f"{owner}.{name}") for location, owner, name in self.iter_attributes())

    def iter_defined_names(self):
        for node in self.nodes:
            match node:
                case (
                    ast.FunctionDef(name=name)
                    | ast.ClassDef(name=name)
                    | ast.Name(id=name, ctx=ast.Store())
                    | ast.Attribute(attr=name, ctx=ast.Store())
                ):
                    yield name

    def format_location(self, node):
        return f"{self.path}:{node.lineno}"


def read_package():
    directory = Path(streamsvm.__file__).parent
    paths = sorted(directory.rglob("*.py"))
    return [
        Module(path.relative_to(directory).as_posix(), path.read_text(encoding="utf-8")) for path in paths
    ]


def _is_within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def _is_private(name):
    return name.startswith("_") and not name.endswith("__")


def _find_upward_imports(module, package, component, order):
    if component not in order:
        yield f"{module.path} is missing from the import order of {package}"
        return
    allowed = [f"{package}.{part}" for part in order[: order.index(component) + 1]]
    for location, name in module.iter_imports():
        if _is_within(name, package) and not _is_within(name, *allowed):
            yield f"{location} imports {name}"


def check_imports_are_absolute(modules):
    for module in modules:
        yield from (
            f"{location} imports {name}" for location, name in module.iter_imports() if name.startswith(".")
        )


def check_layer_import_order(modules):
    for module in modules:
        if module.parts[0] not in ("__init__", "__main__"):
            yield from _find_upward_imports(module, "streamsvm", module.parts[0], LAYERS)


def check_core_import_order(modules):
    for module in modules:
        if module.is_in("core"):
            yield from _find_upward_imports(module, "streamsvm.core", module.parts[1], CORE_PARTS)


def check_core_does_not_import_river(modules):
    for module in modules:
        for location, name in module.iter_imports():
            if module.is_in("core") and _is_within(name, "river"):
                yield f"{location} imports {name}"


def check_core_is_imported_from_top_level(modules):
    core_packages = [f"streamsvm.core.{part}" for part in CORE_PARTS]
    for module in modules:
        for location, name in module.iter_dotted_names():
            if not module.is_in("core") and _is_within(name, *core_packages):
                yield f"{location} uses {name}"


def check_only_core_reads_svm_state(modules):
    for module in modules:
        for location, owner, name in module.iter_attributes():
            if not module.is_in("core") and name in ("svm_state", "driver"):
                yield f"{location} reads {owner}.{name}"


def check_private_names_stay_in_layer(modules):
    for layer in ENCAPSULATED_LAYERS:
        yield from _find_private_name_uses(modules, layer)


def _find_private_name_uses(modules, layer):
    defined = {name for module in modules if module.is_in(layer) for name in module.iter_defined_names()}
    private = set(filter(_is_private, defined)) - RIVER_PROTOCOL - NAMED_TUPLE_PROTOCOL
    for module in modules:
        if module.is_in(layer):
            continue
        for location, name in module.iter_imports():
            if _is_within(name, f"streamsvm.{layer}") and any(map(_is_private, name.split("."))):
                yield f"{location} imports {name}"
        for location, owner, name in module.iter_attributes():
            if name in private and owner not in ("self", "cls", "super()"):
                yield f"{location} uses {owner}.{name}"


def check_only_native_uses_numba_internals(modules):
    for module in modules:
        for location, name in module.iter_dotted_names():
            if not module.is_in("core/native") and _is_within(
                name, "llvmlite", "numba.core", "numba.extending"
            ):
                yield f"{location} uses {name}"


def check_consumer_does_not_import_kafka(modules):
    for module in modules:
        for location, name in module.iter_imports():
            if module.is_in("streaming/consumer") and "kafka" in name.lower():
                yield f"{location} imports {name}"
