"""The callback through which compiled code evaluates a user-defined kernel function."""

import ctypes
import weakref
from collections.abc import Callable, Generator
from typing import Any, NoReturn

import numba
import numpy as np

from streamsvm.core.kernel.kernel_matrix import (
    DEFINITENESS_TOLERANCE,
    INDEFINITE_MESSAGE,
    KernelMatrix,
    check_positive_semidefinite,
)
from streamsvm.core.kernel.kernels import Kernel
from streamsvm.core.native.arrays import resize_array
from streamsvm.core.native.jit import is_compiled
from streamsvm.core.native.record import Floats, Ints, Matrix
from streamsvm.core.settings import KernelFunction
from streamsvm.core.store.samples import DROPPED, SampleStore
from streamsvm.core.store.scaling import get_scaled_matrix
from streamsvm.errors import InvalidSampleError

_CALLBACK_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_int64)
_ROW_POINTER_TYPE = ctypes.POINTER(ctypes.c_double)
_CHECKED_NEIGHBOR_COUNT = 8  # The most similar samples, whose kernel matrix is checked with each row.
_ABSOLUTE_TOLERANCE = 1e-300  # Of the Cauchy-Schwarz check, to allow for underflow.
# The cost of one kernel value in approximate nanoseconds, from a function and from a `KernelMatrix`.
_CALL_NS = 1000.0
_LOOKUP_NS = 3.0


def _evaluate_kernel(function: Any, point: Floats, points: Matrix) -> Floats:
    """Return `function(point, other)` for each row `other` of `points`."""
    values = np.empty(len(points))
    for index in range(len(points)):
        values[index] = function(point, points[index])
    return values


_evaluate_compiled_kernel = numba.njit(_evaluate_kernel)


class CustomKernel:
    """Serves compiled code's requests for kernel values by calling the user's function.

    Parameters
    ----------
    function
        Takes two vectors of scaled values, and returns their kernel value. It may be a `KernelMatrix`.
    kernel
        The record in which the callback is installed.
    samples
        The sample store.
    order_columns
        Takes the used columns, and returns them in the order in which `function` expects the features.
    """

    def __init__(
        self,
        function: KernelFunction,
        kernel: Kernel,
        samples: SampleStore,
        order_columns: Callable[[Ints], Ints],
    ) -> None:
        self.function = function
        self.kernel = kernel
        self.samples = samples
        self.order_columns = order_columns
        self.error: BaseException | None = None
        self._evaluate_kernel = _evaluate_compiled_kernel if is_compiled(function) else _evaluate_kernel
        self._matrix_indices = np.zeros(0, dtype=np.int64)  # By slot: its row in a `KernelMatrix`.
        kernel.callback_cost = _LOOKUP_NS if isinstance(function, KernelMatrix) else _CALL_NS
        self._callbacks: list[Any] = []
        self._install_callback()

    def _install_callback(self) -> None:
        """Start a new request handler, and store the address of its C callback in the kernel."""
        # A weak proxy, because a reference cycle would keep the samples alive until the next garbage
        # collection.
        handler = CustomKernel._handle_requests(weakref.proxy(self))
        next(handler)
        callback = _CALLBACK_TYPE(handler.send)
        # The old callback must stay alive until its address is replaced, even if a signal interrupts this.
        self._callbacks.append(callback)
        self.kernel.callback = ctypes.cast(callback, ctypes.c_void_p).value or 0
        del self._callbacks[:-1]

    def raise_error(self) -> NoReturn:
        """Raise the exception that made the callback fail, after resetting the callback for further use.

        If none was recorded, a second signal ended `_handle_requests` while it was handling the first, and
        KeyboardInterrupt is raised.
        """
        error = self.error or KeyboardInterrupt()
        self._install_callback()
        self.error = None
        self.kernel.has_failed = False
        raise error

    def _handle_requests(self) -> Generator[None, int]:
        """Compute the kernel row or the diagonal entry of each slot that is sent, and record any exception.

        This is a generator because it resumes inside its `try`. A function could run a pending signal handler
        before entering the `try`.
        """
        while True:
            try:
                while True:
                    slot = yield
                    row = ctypes.cast(self.kernel.callback_row, _ROW_POINTER_TYPE)
                    if isinstance(self.function, KernelMatrix):
                        self._read_matrix_row(self.function, slot, row)
                    else:
                        self._compute_row(slot, row)
                    self.kernel.has_failed = False
            except GeneratorExit:
                return
            except BaseException as error:
                self.error = error  # An exception cannot propagate through compiled code.
                self.kernel.has_failed = True

    def _read_matrix_row(self, matrix: KernelMatrix, slot: int, row: Any) -> None:
        """Copy the kernel row of `slot` from `matrix` to the pointer `row`.

        If `row` is null, set the slot's diagonal entry instead. That is requested whenever a slot gets a
        sample, so `_matrix_indices` is set before any row needs it.
        """
        samples = self.samples
        if row:
            matrix_indices = self._matrix_indices[: samples.extent]
            matrix.get_row(matrix_indices[slot]).take(
                matrix_indices, out=np.ctypeslib.as_array(row, matrix_indices.shape), mode="clip"
            )
            return
        if slot >= len(self._matrix_indices):
            self._matrix_indices = resize_array(self._matrix_indices, 2 * slot + 1)
        matrix_index = self._matrix_indices[slot] = matrix.to_row_index(samples.values[samples.start[slot]])
        samples.diagonal[slot] = matrix.diagonal[matrix_index]

    def _compute_row(self, slot: int, row: Any) -> None:
        """Compute and validate the kernel row of `slot`, and write it to the pointer `row`.

        If `row` is null, set the slot's diagonal entry instead.
        """
        samples = self.samples
        other_slots = samples.list_slots(DROPPED) if row else np.zeros(0, dtype=np.int64)
        slot_columns = samples.columns[samples.start[slot] :][: samples.length[slot]]
        columns = self.order_columns(np.union1d(np.flatnonzero(samples.use_counts), slot_columns))
        points = np.ascontiguousarray(
            get_scaled_matrix(samples, np.append(other_slots, slot))[:, columns].toarray()
        )
        values = self._evaluate_kernel(self.function, points[-1], points[:-1] if row else points)
        if not np.isfinite(values).all():
            raise InvalidSampleError(f"the kernel function returned {values[~np.isfinite(values)][0]}")
        if not row:
            if values[0] < 0:
                raise ValueError(f"{INDEFINITE_MESSAGE}: k(x, x) is {values[0]:g}")
            samples.diagonal[slot] = values[0]
        elif (
            values**2
            > (1 + DEFINITENESS_TOLERANCE) * samples.diagonal[other_slots] * samples.diagonal[slot]
            + _ABSOLUTE_TOLERANCE
        ).any():
            raise ValueError(f"{INDEFINITE_MESSAGE}: k(x, z)² exceeds k(x, x)·k(z, z)")
        else:
            self._check_block(
                points[np.union1d(np.argsort(np.abs(values))[-_CHECKED_NEIGHBOR_COUNT:], [len(other_slots)])]
            )
            np.ctypeslib.as_array(row, (samples.extent,))[other_slots] = values

    def _check_block(self, points: Matrix) -> None:
        """Raise ValueError unless the kernel matrix of `points` is positive semi-definite.

        Checking the full matrix would cost too much, but most violations appear among a sample's nearest
        neighbors.
        """
        check_positive_semidefinite(
            np.array([self._evaluate_kernel(self.function, point, points) for point in points])
        )
