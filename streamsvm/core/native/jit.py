"""The decorators through which all of the core is compiled.

`compiled` marks an entry point that Python calls; `inner`, `inlined` and `jitable` mark functions that
compiled code calls. This module also times compilation, logs a notice about it, and lets compiled code call
a C function pointer.
"""

import gc
import hashlib
import logging
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import event, registry

from streamsvm.core.native.disk_cache import enable_disk_cache
from streamsvm.core.native.linking import EntryCompiler, InnerCompiler
from streamsvm.core.native.signals import call_with_signals_deferred, deliver_deferred_signals

if numba.config.DISABLE_JIT:
    raise OSError("streamsvm runs only as compiled code, so it cannot work while NUMBA_DISABLE_JIT is set")

# Python owns every array, so compiled code neither allocates nor counts references.
_NUMBA_OPTIONS: dict[str, Any] = {
    "nopython": True,
    "error_model": "numpy",
    "_nrt": False,
    "no_cfunc_wrapper": True,
}
_COMPILATION_GC_THRESHOLDS = 1_000_000, 1000, 1000
_compilation_durations: list[float] = []  # In seconds.


def get_compilation_seconds() -> float:
    """Return the seconds that this process has spent compiling code or loading it from the disk cache."""
    return sum(_compilation_durations)


def get_time_excluding_compilation() -> float:
    """Return `time.perf_counter()` minus the compilation time, in seconds."""
    return time.perf_counter() - get_compilation_seconds()


@cache
def log_compilation_notice() -> None:
    """Log once that code is being compiled, as a warning, since Python hides lower levels by default."""
    logging.getLogger("streamsvm").warning(
        "streamsvm is compiling for this machine; later runs load the compiled code from the disk cache"
    )


def run_compilation[Result](function: Callable[[], Result]) -> Result:
    """Return `function()`, which compiles code. The call is timed, and signals are deferred during it.

    Garbage collection is made less frequent, because it would repeatedly scan Numba's millions of objects.
    """

    def call_timed() -> Result:
        start_time = time.perf_counter()
        thresholds = gc.get_threshold()
        try:
            if thresholds != _COMPILATION_GC_THRESHOLDS:
                gc.set_threshold(*_COMPILATION_GC_THRESHOLDS)
            return function()
        finally:
            _compilation_durations.append(time.perf_counter() - start_time)
            # If they were already raised, another thread is compiling and will restore them.
            if thresholds != _COMPILATION_GC_THRESHOLDS:
                gc.set_threshold(*thresholds)

    return call_with_signals_deferred(call_timed)


def _compute_source_digest() -> str:
    """Return a hash of all sources of the core, for the key of Numba's disk cache.

    On its own, that cache does not detect a change to a callee in another file.
    """
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]


_SOURCE_DIGEST = _compute_source_digest()


class _InnerDispatcher(registry.CPUDispatcher):
    """The dispatcher of a function that only compiled code calls. It has no Python wrapper."""

    def __init__(self, function: Any, **options: Any) -> None:
        options |= _NUMBA_OPTIONS | {"no_cpython_wrapper": True}
        super().__init__(function, targetoptions=options, pipeline_class=InnerCompiler)

    def get_call_template(self, args: Any, kws: Any) -> Any:
        # With literal types, Numba would compile the function again for each constant that a caller passes.
        nonliteral_args = tuple(map(types.unliteral, args))
        nonliteral_kws = {name: types.unliteral(numba_type) for name, numba_type in dict(kws).items()}
        return super().get_call_template(nonliteral_args, nonliteral_kws)

    def compile(self, signature: Any) -> Any:
        # This is a safe point: Numba unwinds from here as it does from a typing error.
        deliver_deferred_signals()
        return super().compile(signature)


class _EntryDispatcher(registry.CPUDispatcher):
    """The dispatcher of a function that Python calls. The function releases the GIL."""

    def __init__(self, function: Any) -> None:
        super().__init__(
            function, targetoptions=_NUMBA_OPTIONS | {"nogil": True}, pipeline_class=EntryCompiler
        )

    @property
    def _numba_type_(self) -> Any:
        """Return the type of an `inner` version, so that compiled callers skip the Python wrapper."""
        if "_inner_dispatcher" not in vars(self):
            self._inner_dispatcher = _InnerDispatcher(self.py_func)
        return types.Dispatcher(self._inner_dispatcher)

    def _compile_for_args(self, *args: Any, **keywords: Any) -> Any:
        if any(isinstance(arg, np.ndarray) and not arg.flags.writeable for arg in args):
            return self._get_writable_overload(args)
        dispatcher: Any = super()
        return run_compilation(lambda: dispatcher._compile_for_args(*args, **keywords))

    def _get_writable_overload(self, args: tuple[Any, ...]) -> Any:
        """Return the code for `args` with every array typed as writable. Outputs must not be read-only.

        Numba would compile another signature for each combination of read-only inputs, such as memory maps.
        """
        signature = tuple(
            numba_type.copy(readonly=False) if isinstance(numba_type, types.Array) else numba_type
            for numba_type in map(numba.typeof, args)
        )
        if signature not in self.overloads:
            run_compilation(lambda: self.compile(signature))
        return self.overloads[signature].entry_point


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls. It is cached on disk and releases the GIL."""
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    dispatcher = _EntryDispatcher(function)
    enable_disk_cache(dispatcher)
    return cast(Function, dispatcher)


def inner[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only compiled code calls."""
    return cast(Function, _InnerDispatcher(function))


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function like `inner`, and force LLVM to inline it, so that its vectors stay in registers."""
    return cast(Function, _InnerDispatcher(function, forceinline=True))


def jitable[Function: Callable[..., Any]](function: Function) -> Function:
    """Let compiled code inline `function`. A call from Python runs it as plain Python, without compiling."""
    dispatcher = _InnerDispatcher(function, forceinline=True)
    # Numba's type refers to its dispatcher weakly, so the function keeps it alive.
    vars(function).update(_dispatcher=dispatcher, _numba_type_=types.Dispatcher(dispatcher))
    return function


class _CompilationListener(event.Listener):
    """Logs the compilation notice when an entry point is not in the disk cache."""

    def on_start(self, start_event: Any) -> None:
        if isinstance(start_event.data["dispatcher"], _EntryDispatcher):
            log_compilation_notice()

    def on_end(self, end_event: Any) -> None:
        """Do nothing. Numba requires this method."""


event.register("numba:compile", _CompilationListener())


def _define_call_address(typing_context: Any, address: Any, slot: Any) -> Any:
    """Define the intrinsic that calls the C function `void f(int64)` at `address` with `slot`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [values[1].type])
        builder.call(builder.inttoptr(values[0], function_type.as_pointer()), values[1:])

    return types.none(types.int64, types.int64), generate


call_address: Any = extending.intrinsic(_define_call_address)


def is_compiled(function: Any) -> bool:
    """Return whether `function` is compiled with Numba."""
    return bool(extending.is_jitted(function))
