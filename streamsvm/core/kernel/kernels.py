"""The kernel functions, and the computation of one kernel row: one slot against all slots."""

from typing import Any

import numpy as np

from streamsvm.core.native.arrays import add_rows, fill_zeros
from streamsvm.core.native.jit import call_address, inlined, inner
from streamsvm.core.native.record import Floats, Record
from streamsvm.core.native.simd import WIDE_LANES, absolute, exp_nonpositive, full_like, load_wide, store
from streamsvm.core.store.samples import SampleStore

LINEAR, POLY, RBF, LAPLACIAN, CUSTOM = range(5)
KERNELS = {"linear": LINEAR, "poly": POLY, "rbf": RBF, "laplacian": LAPLACIAN}
# A cap on `max_scaled_norm` for rows. They feed the Cholesky factor, which detects rank deficiency from
# differences of about 1e-13.
_MAX_ROW_SCALED_NORM = 64.0


class Kernel(Record):
    """The type and parameters of a kernel, and the state of a custom kernel's callback."""

    kind: int
    gamma: float
    degree: int
    coef0: float
    max_scaled_norm: float  # While γ‖z‖² is below this, cancellation in ‖a‖² + ‖b‖² - 2a·b is negligible.
    callback: int  # For CUSTOM: the address of a C function that takes a slot.
    callback_row: int  # The address of the row that it must fill, or 0 to request the diagonal entry.
    callback_cost: float  # For CUSTOM: the cost of one kernel value, in approximate nanoseconds.
    has_failed: bool  # The user's function has raised an exception, so the kernel values are invalid.


@inner
def _call_custom_kernel(kernel: Kernel, slot: int, row_address: int) -> None:
    """Request the row of `slot` at `row_address`, or its diagonal entry if that is 0.

    `has_failed` is set first, and the callback clears it as its last step, so any interruption is detected.
    """
    if not kernel.has_failed:
        kernel.has_failed = True
        kernel.callback_row = row_address
        call_address(kernel.callback, slot)


@inlined
def compute_kernel_values(kernel: Kernel, products: Any, squared_norm: float, squared_norms: Any) -> Any:
    """Return a vector of RBF, linear or polynomial kernel values, from inner products and squared norms."""
    if kernel.kind == RBF:
        return exp_nonpositive((products * 2.0 - squared_norms - squared_norm) * kernel.gamma)
    if kernel.kind == LINEAR:
        return products
    base = products * kernel.gamma + kernel.coef0
    power = full_like(products, 1.0)
    for _ in range(kernel.degree):
        power *= base
    return power


@inner
def set_diagonal(kernel: Kernel, samples: SampleStore, slot: int) -> None:
    """Compute K(z, z) for the sample in `slot`, and store it in `samples.diagonal`."""
    if kernel.kind == CUSTOM:
        _call_custom_kernel(kernel, slot, 0)
    elif kernel.kind == LINEAR:
        samples.diagonal[slot] = samples.squared_norm[slot]
    elif kernel.kind == POLY:
        samples.diagonal[slot] = (kernel.gamma * samples.squared_norm[slot] + kernel.coef0) ** float(
            kernel.degree
        )
    else:
        samples.diagonal[slot] = 1.0


@inner
def _compute_inner_products(samples: SampleStore, slot: int, out: Floats) -> None:
    """Add the inner product of `slot` with every slot to `out`, skipping the zeros of `slot`."""
    dense = samples.dense
    point = samples.point_buffer
    point_rows = samples.point_indices
    count = 0
    for row in range(len(dense)):
        point[count] = dense[row, slot]
        point_rows[count] = row
        count += point[count] != 0.0
    add_rows(out, dense, point_rows, point, count, samples.extent)
    if samples.n_sparse[slot] == 0:
        return
    columns = samples.sparse_columns
    values = samples.sparse_values
    scattered = samples.scatter_buffer
    starts = samples.start
    lengths = samples.n_sparse
    for entry in range(starts[slot], starts[slot] + lengths[slot]):
        scattered[columns[entry]] = values[entry]
    for other in range(samples.extent):
        product = 0.0
        for entry in range(np.uint64(starts[other]), np.uint64(starts[other] + lengths[other])):
            product += scattered[np.uint64(columns[entry])] * values[entry]
        out[other] += product
    for entry in range(starts[slot], starts[slot] + lengths[slot]):
        scattered[columns[entry]] = 0.0


@inner
def _compute_sparse_distance(samples: SampleStore, first: int, second: int, squared: bool) -> float:
    """Return the L1 distance, or if `squared` the squared L2 distance, over two slots' sparse entries."""
    columns = samples.sparse_columns
    values = samples.sparse_values
    a = samples.start[first]
    b = samples.start[second]
    distance = 0.0
    a_end = a + samples.n_sparse[first]
    b_end = b + samples.n_sparse[second]
    while a < a_end or b < b_end:
        take_a = b == b_end or (a < a_end and columns[a] <= columns[b])
        take_b = a == a_end or (b < b_end and columns[b] <= columns[a])
        difference = (values[a] if take_a else 0.0) - (values[b] if take_b else 0.0)
        distance += difference * difference if squared else abs(difference)
        a = a + take_a
        b = b + take_b
    return distance


@inner
def _compute_distances(samples: SampleStore, slot: int, squared: bool, out: Floats) -> None:
    """Add the L1 distance, or if `squared` the squared L2 distance, from `slot` to every slot to `out`.

    Summing the differences directly avoids the cancellation that inner products have far from the origin.
    """
    for row in range(len(samples.dense)):
        values = samples.dense[row]
        slot_value = values[slot]
        for start in range(0, samples.extent, WIDE_LANES):
            difference = load_wide(values, start) - slot_value
            term = difference * difference if squared else absolute(difference)
            store(out, start, load_wide(out, start) + term)
    if samples.n_sparse_entries:
        for other in range(samples.extent):
            out[other] += _compute_sparse_distance(samples, slot, other, squared)


@inlined
def convert_inner_products(
    kernel: Kernel, samples: SampleStore, slot: int, products: Floats, out: Floats
) -> None:
    """Write the kernel values of `slot` to `out`, from its inner `products` with every slot."""
    squared_norm, squared_norms = samples.squared_norm[slot], samples.squared_norm
    for start in range(0, samples.extent, WIDE_LANES):
        values = compute_kernel_values(
            kernel, load_wide(products, start), squared_norm, load_wide(squared_norms, start)
        )
        store(out, start, values)


@inner
def needs_exact_distances(kernel: Kernel, squared_norm: float) -> bool:
    """Return whether inner products lose too many digits for the row of a sample with `squared_norm`."""
    limit = min(kernel.max_scaled_norm, _MAX_ROW_SCALED_NORM)
    return kernel.kind == RBF and kernel.gamma * squared_norm > limit


@inner
def compute_kernel_row(kernel: Kernel, samples: SampleStore, slot: int, out: Floats) -> None:
    """Write the kernel value of `slot` with every slot below `samples.extent` to `out`."""
    fill_zeros(out, samples.extent)
    squared_norm = samples.squared_norm[slot]
    has_cancellation = needs_exact_distances(kernel, squared_norm)
    if kernel.kind == CUSTOM:
        _call_custom_kernel(kernel, slot, out.ctypes.data)
    elif kernel.kind == LAPLACIAN or has_cancellation:
        _compute_distances(samples, slot, has_cancellation, out)
        for start in range(0, samples.extent, WIDE_LANES):
            store(out, start, exp_nonpositive(load_wide(out, start) * -kernel.gamma))
    else:
        _compute_inner_products(samples, slot, out)
        convert_inner_products(kernel, samples, slot, out, out)
    out[slot] = samples.diagonal[slot]
