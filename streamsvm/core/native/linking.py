"""Numba compiler pipelines that reduce compilation time.

Numba optimizes each function together with all its callees, and generates machine code for all of them. A
function at call depth five is thus compiled five times. Here it remains LLVM IR until an entry point links
it.
"""

from typing import Any

from llvmlite import binding
from numba.core import codegen, compiler, typed_passes, untyped_passes

# The core has no closures, `with` blocks, array expressions or inlined overloads for these passes to process.
_UNUSED_PASSES = (
    untyped_passes.InlineClosureLikes,
    untyped_passes.InlineInlinables,
    untyped_passes.WithLifting,
    typed_passes.InlineOverloads,
    typed_passes.NopythonRewrites,
    typed_passes.IRLegalization,  # It ends each variable's lifetime, which matters only for reference counts.
)
_DEFAULT_FLAGS = compiler.Flags().values()


class _CompilerFlags(compiler.Flags):
    """Flags with a faster `values`, which Numba calls for every `min`, `max` and `int` that it types."""

    def values(self) -> Any:
        return _DEFAULT_FLAGS | self._values


class _NullCodegen:
    """A code generator that registers no environment, which only a function that Python calls needs."""

    def set_env(self, name: str, environment: Any) -> None:
        pass


class _BaseLibrary(codegen.JITCodeLibrary):
    """A code library that skips Numba's per-function optimization."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout


class _InnerLibrary(_BaseLibrary):
    """The LLVM IR of one function. It records the libraries that it calls, and does not link them."""

    @property
    def codegen(self) -> Any:
        return _NullCodegen()

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class _EntryLibrary(_BaseLibrary):
    """The library of an entry point, which links and optimizes all its direct and indirect callees."""

    def finalize(self) -> None:
        self.enable_object_caching()
        self._linking_libraries = _sort_callers_first(self._linking_libraries)
        super().finalize()

    def _optimize_final_module(self) -> None:
        """Optimize in a single run. Numba's second run serves reference counting, which is disabled."""
        options = binding.create_pipeline_tuning_options(speed_level=3)
        options.loop_vectorization = True
        # Hot loops are unrolled in the source. Unrolling all others adds a second of compilation and no
        # speed.
        options.loop_unrolling = options.loop_interleaving = False
        builder = binding.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


def _sort_callers_first(libraries: list[Any]) -> list[Any]:
    """Return `libraries` and all their callees, with each caller before its callees.

    The order matters because the linker drops a function that nothing has referenced yet.
    """
    visited: dict[Any, None] = {}

    def visit(library: Any) -> None:
        if library not in visited:
            for callee in library._linking_libraries if isinstance(library, _InnerLibrary) else ():
                visit(callee)
            visited[library] = None

    for library in libraries:
        visit(library)
    return list(reversed(visited))


class _BaseCompiler(compiler.CompilerBase):
    """Numba's nopython pipeline without the unused passes, compiling into a `library_class`."""

    library_class: type[_BaseLibrary]

    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [entry for entry in pipeline.passes if entry[0] not in _UNUSED_PASSES]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Any) -> Any:
        self.state.flags = _CompilerFlags(self.state.flags)
        self.state.library = self.library_class(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


class InnerCompiler(_BaseCompiler):
    """The pipeline for a function that only compiled code calls."""

    library_class = _InnerLibrary


class EntryCompiler(_BaseCompiler):
    """The pipeline for a function that Python calls."""

    library_class = _EntryLibrary
