"""A builder of ONNX graphs, with operator overloading, loops and tables of arrays.

An operand is a `Tensor` or a constant. ONNX has no implicit conversions: a Python float is a double, and a
Python int is an int64.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

DOUBLE, INT64 = TensorProto.DOUBLE, TensorProto.INT64
ML_DOMAIN = "ai.onnx.ml"
END = 2**62  # As the end of a slice, the end of the axis.

# Protobuf's limit is 2 GiB. The margin covers the names and the framing, which are not counted.
MAX_MODEL_BYTES = 2**31 - 2**24
# The number of values in the largest intermediate tensor of one batch of rows, and the limit on its rows.
_MAX_BATCH_VALUES = 2**20
_MAX_BATCH_SIZE = 8192
_MAX_LOCAL_CONSTANT_SIZE = 16  # Larger constants are in the main graph, because a loop's body is copied.
_OPSET_VERSIONS = {"": 22, ML_DOMAIN: 4}


class Tensor:
    """A named value of `graph`. Each method and operator adds a node to the graph's current scope."""

    __array_ufunc__ = None  # NumPy then defers to the reflected operators.

    def __init__(self, graph: Graph, name: str) -> None:
        self.graph = graph
        self.name = name

    def apply(self, operator: str, *operands: Any, **attributes: Any) -> Tensor:
        """Return the result of `operator`, with this tensor as its first input."""
        return self.graph.add_node(operator, self, *operands, **attributes)

    def __add__(self, other: Any) -> Tensor:
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> Tensor:
        return self.apply("Sub", other)

    def __rsub__(self, other: Any) -> Tensor:
        return self.graph.add_node("Sub", other, self)

    def __mul__(self, other: Any) -> Tensor:
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> Tensor:
        return self.apply("Div", other)

    def __matmul__(self, other: Any) -> Tensor:
        return self.apply("MatMul", other)

    def take(self, indices: Any, axis: int = 0) -> Tensor:
        """Return the entries at `indices` along `axis`, as `numpy.take` does."""
        return self.apply("Gather", indices, axis=axis)

    def slice_axis(self, start: Any, stop: Any, axis: int = 0) -> Tensor:
        """Return a range along `axis`. Each bound is an int, or a tensor of shape (1,)."""
        bounds = ([bound] if isinstance(bound, int) else bound for bound in (start, stop))
        return self.apply("Slice", *bounds, [axis])

    def add_axis(self, axis: int) -> Tensor:
        """Insert an axis of length 1."""
        return self.apply("Unsqueeze", [axis])

    def get_length(self, axis: int = 0) -> Tensor:
        """Return the length of `axis`, in a tensor of shape (1,)."""
        return self.apply("Shape", start=axis, end=axis + 1)

    def sum_axis(self, axis: int, keepdims: bool = False) -> Tensor:
        """Return the sum along `axis`."""
        return self.apply("ReduceSum", [axis], keepdims=int(keepdims))

    def clip(self, low: float, high: float) -> Tensor:
        """Clip the values to a range."""
        return self if (low, high) == (-np.inf, np.inf) else self.apply("Clip", float(low), float(high))

    def cast(self, element_type: int) -> Tensor:
        """Convert the values to `element_type`."""
        return self.apply("Cast", to=element_type)

    def select(self, if_true: Any, if_false: Any) -> Tensor:
        """Choose between two operands by this boolean tensor, as `numpy.where` does."""
        return self.apply("Where", if_true, if_false)


class Graph:
    """An ONNX model under construction.

    Parameters
    ----------
    reserved_names
        The names of the inputs and outputs, which no other value may have.
    """

    def __init__(self, reserved_names: Iterable[str]) -> None:
        opsets = list(itertools.starmap(helper.make_opsetid, _OPSET_VERSIONS.items()))
        self.model = onnx.ModelProto(ir_version=helper.find_min_ir_version_for(opsets), opset_import=opsets)
        self._scope = self.model.graph
        self._n_bytes = 0
        reserved = set(reserved_names)
        self._names = (name for index in itertools.count() if (name := f"_{index}") not in reserved)

    def check_capacity(self, n_bytes: int) -> None:
        """Raise ValueError if `n_bytes` more would exceed `MAX_MODEL_BYTES`."""
        if self._n_bytes + n_bytes > MAX_MODEL_BYTES:
            raise ValueError(
                f"the file would take at least {(self._n_bytes + n_bytes) / 2**30:.2f} GiB, and the format's "
                "limit is 2 GiB; train with a smaller window"
            )

    def _count_bytes(self, n_bytes: int) -> None:
        self.check_capacity(n_bytes)
        self._n_bytes += n_bytes

    def add_input(self, name: str, element_type: int, shape: Sequence[int | str], description: str) -> Tensor:
        """Declare an input of the model."""
        self.model.graph.input.append(helper.make_tensor_value_info(name, element_type, shape, description))
        return Tensor(self, name)

    def add_output(self, name: str, tensor: Tensor, element_type: int, shape: Sequence[int | str]) -> None:
        """Declare `tensor` as the output `name` of the model."""
        self.model.graph.node.append(helper.make_node("Identity", [tensor.name], [name]))
        self.model.graph.output.append(helper.make_tensor_value_info(name, element_type, shape))

    def add_constant(self, value: Any) -> Tensor:
        """Store a scalar or an array in the model."""
        array = np.asarray(value)
        self._count_bytes(array.nbytes)
        tensor = Tensor(self, next(self._names))
        scope = self._scope if array.size <= _MAX_LOCAL_CONSTANT_SIZE else self.model.graph
        scope.initializer.append(numpy_helper.from_array(array, tensor.name))
        return tensor

    def add_multi_output_node(
        self, operator: str, operands: Sequence[Any], n_outputs: int, **attributes: Any
    ) -> list[Tensor]:
        """Add a node, and return its first `n_outputs` outputs."""
        inputs = [(item if isinstance(item, Tensor) else self.add_constant(item)).name for item in operands]
        outputs = list(itertools.islice(self._names, n_outputs))
        node = helper.make_node(operator, inputs, outputs, **attributes)
        if operator != "Loop":  # The nodes of its body are already counted.
            self._count_bytes(node.ByteSize())
        self._scope.node.append(node)
        return [Tensor(self, name) for name in outputs]

    def add_node(self, operator: str, *operands: Any, **attributes: Any) -> Tensor:
        """Add a node, and return its first output."""
        return self.add_multi_output_node(operator, operands, 1, **attributes)[0]

    def concatenate(self, operands: Sequence[Any], axis: int = 0) -> Tensor:
        """Join `operands` along `axis`."""
        return self.add_node("Concat", *operands, axis=axis)

    def add_loop(
        self,
        trip_count: Tensor | int,
        compute_step: Callable[..., Tensor],
        initial_state: Tensor | None = None,
        should_continue: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Add a loop, whose body is built once.

        Parameters
        ----------
        trip_count
            The maximum number of iterations, as a scalar.
        compute_step
            Takes the scalar iteration number, and the state if there is one. Returns the step's result.
        initial_state
            With it, each result is the next state, and the last is returned. Without it, the results must
            have equal shapes, and are stacked along a new first axis.
        should_continue
            Takes a step's result, and returns a boolean scalar.
        """
        states = [] if initial_state is None else [initial_state]
        iteration, condition, *carried = (Tensor(self, next(self._names)) for _ in range(2 + len(states)))
        outer_scope, self._scope = self._scope, onnx.GraphProto(name=next(self._names))
        body = self._scope
        body.input.append(helper.make_tensor_value_info(iteration.name, INT64, []))
        body.input.append(helper.make_tensor_value_info(condition.name, TensorProto.BOOL, []))
        body.input.extend(helper.make_empty_tensor_value_info(state.name) for state in carried)
        result = compute_step(iteration, *carried)
        next_condition = condition.apply("Identity") if should_continue is None else should_continue(result)
        body.output.append(helper.make_tensor_value_info(next_condition.name, TensorProto.BOOL, []))
        body.output.append(helper.make_empty_tensor_value_info(result.name))
        self._scope = outer_scope
        return self.add_node("Loop", trip_count, True, *states, body=body)

    def map_batches(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], batch_size: int, n_outputs: int
    ) -> Tensor:
        """Apply `function` to at most `batch_size` rows of `inputs` at a time, which bounds the memory.

        `function` takes one batch of each input, which is never empty. It returns a matrix with a row for
        each of its rows and `n_outputs` columns.
        """
        n_rows = inputs[0].apply("Shape").take(0)
        n_batches = (n_rows + (batch_size - 1)) / batch_size
        size = (n_rows + n_batches - 1) / n_batches.apply("Max", 1)
        first_indices = self.add_node("Range", 0, size, 1)

        def compute_batch(batch_index: Tensor) -> Tensor:
            # A loop's results must have equal shapes, so the last batch repeats the last row.
            indices = (first_indices + batch_index * size).apply("Min", n_rows - 1)
            return function(*(tensor.take(indices) for tensor in inputs)).apply("Reshape", [-1, n_outputs])

        results = self.add_loop(n_batches, compute_batch).apply("Reshape", [-1, n_outputs])
        return results.slice_axis(0, n_rows.add_axis(0))

    def select_array(self, arrays: Iterable[Any], index: Tensor | None) -> Tensor:
        """Store `arrays`, and return the one at the scalar `index`, at a cost that ignores the others.

        The arrays must have the same type and rank. If `index` is None, there must be only one.
        """
        parts = list(map(np.asarray, arrays))
        if index is None:
            (array,) = parts
            return self.add_constant(array)
        self.check_capacity(sum(part.nbytes for part in parts))
        shapes = [part.shape for part in parts]
        if len(set(shapes)) == 1:
            return self.add_constant(np.stack(parts)).take(index)
        offsets = np.cumsum([0, *(part.size for part in parts)])[:, None]
        start, stop, shape = (
            self.add_constant(table).take(index) for table in (offsets[:-1], offsets[1:], shapes)
        )
        values = self.add_constant(np.concatenate([part.ravel() for part in parts]))
        return values.slice_axis(start, stop).apply("Reshape", shape, allowzero=1)


def compute_batch_size(values_per_row: int) -> int:
    """Return the number of rows to process together, if the largest tensor has `values_per_row` values."""
    return min(max(_MAX_BATCH_VALUES // max(values_per_row, 1), 1), _MAX_BATCH_SIZE)
