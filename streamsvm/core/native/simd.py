"""Explicit SIMD vectors for Numba, which LLVM maps onto the processor's registers.

The solvers' loops are short, masked or searching, which the automatic vectorizer handles badly. Arrays are
padded to a multiple of the vector width (`arrays.pad_length`), so no loop needs a scalar tail.

Vectors support arithmetic and comparisons with each other and with scalars. A comparison gives a mask. The
first parameter of each intrinsic is Numba's typing context, which callers do not pass.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils, config

_CPU_FEATURES = (
    config.CPU_FEATURES if config.CPU_FEATURES is not None else binding.get_host_cpu_features().flatten()
)
LANES = 8 if "+avx512f" in _CPU_FEATURES else 4  # The float64 values in one register.
WIDE_LANES = 4 * LANES  # Four registers at a time hide the latency of a chain of multiply-adds.

_INDEX_TYPE = ir.IntType(32)
_ELEMENT_TYPES = {types.float64: ir.DoubleType(), types.float32: ir.FloatType(), types.boolean: ir.IntType(1)}
_CONTRACT_FLAGS = ("contract",)  # Allows fused multiply-adds.


class _VectorType(types.Type):
    """Numba's type for a vector of `width` lanes."""

    def __init__(self, width: int, element_type: Any = types.float64) -> None:
        self.width = width
        self.element_type = element_type
        super().__init__(f"{element_type}x{width}")

    @property
    def llvm_type(self) -> Any:
        return ir.VectorType(_ELEMENT_TYPES[self.element_type], self.width)


@extending.register_model(_VectorType)
class _VectorModel(extending.models.PrimitiveModel):
    """Represents a vector as an LLVM vector value."""

    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector_type: _VectorType) -> Any:
    """Emit a vector with the scalar `value` in every lane. A vector is returned unchanged."""
    if isinstance(value_type, _VectorType):
        return value
    undefined = vector_type.llvm_type(ir.Undefined)
    first_lane = builder.insert_element(
        undefined, context.cast(builder, value, value_type, vector_type.element_type), _INDEX_TYPE(0)
    )
    return builder.shuffle_vector(first_lane, undefined, ir.VectorType(_INDEX_TYPE, vector_type.width)(None))


def _find_common_vector_type(*operand_types: Any) -> Any:
    """Return the numeric vector type of an operation on `operand_types`, or None if all are scalars."""
    vectors = [operand_type for operand_type in operand_types if isinstance(operand_type, _VectorType)]
    numeric_vectors = (vector for vector in vectors if vector.element_type != types.boolean)
    return next(numeric_vectors, _VectorType(vectors[0].width)) if vectors else None


def _make_lanewise_codegen(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Return a Numba code generator that broadcasts scalar operands, and then calls `emit`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = _find_common_vector_type(*signature.args)
        pairs = zip(values, signature.args, strict=True)
        return emit(
            builder,
            *(_emit_broadcast(context, builder, value, value_type, vector) for value, value_type in pairs),
        )

    return generate


def _define_operator(function: Any, emit: Callable[..., Any], returns_mask: bool = False) -> None:
    """Register the operator `function` for two vectors, and for a vector and a scalar in either order."""

    def infer_result_type(left: Any, right: Any) -> Any:
        vector = _find_common_vector_type(left, right)
        return _VectorType(vector.width, types.boolean) if vector and returns_mask else vector

    extending.type_callable(function)(lambda context: infer_result_type)
    for operand_types in (
        (_VectorType, _VectorType),
        (_VectorType, types.Number),
        (types.Number, _VectorType),
    ):
        extending.lower_builtin(function, *operand_types)(_make_lanewise_codegen(emit))


def _make_arithmetic_emitter(name: str) -> Callable[..., Any]:
    return lambda builder, left, right: getattr(builder, name)(left, right, flags=_CONTRACT_FLAGS)


def _make_comparison_emitter(symbol: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.fcmp_ordered(symbol, left, right)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _make_arithmetic_emitter(_instruction))
    _define_operator(getattr(operator, f"i{_name}"), _make_arithmetic_emitter(_instruction))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define_operator(getattr(operator, _name), _make_comparison_emitter(_symbol), returns_mask=True)
_define_operator(operator.and_, ir.IRBuilder.and_, returns_mask=True)
_define_operator(operator.or_, ir.IRBuilder.or_, returns_mask=True)


def _define_intrinsic(function: Callable[..., Any]) -> Any:
    return extending.intrinsic(function)


def _emit_call(builder: Any, name: str, result_type: Any, *values: Any) -> Any:
    """Emit a call of the LLVM function `name` with `values`."""
    function_type = ir.FunctionType(result_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


def _emit_vector_pointer(context: Any, builder: Any, array_type: Any, values: Any, width: int) -> Any:
    """Emit a pointer to `width` entries of an array. `values` begins with the array and the start index."""
    get_position = context.data_model_manager[array_type].get_field_position
    array, start = values[:2]
    if context.enable_boundscheck:
        size = builder.extract_value(array, [get_position("shape"), 0])
        for index in (start, builder.add(start, start.type(width - 1))):
            cgutils.do_boundscheck(context, builder, index, size)
    first_element = builder.gep(builder.extract_value(array, get_position("data")), [start])
    return builder.bitcast(first_element, _VectorType(width, array_type.dtype).llvm_type.as_pointer())


def _is_float_array(array: Any) -> bool:
    return bool(isinstance(array.dtype, types.Float) and array.ndim == 1 and array.layout == "C")


def _define_load(n_doubles: int) -> Any:
    """Define `load(array, start)` for a vector of `n_doubles` float64 lanes, or twice as many of float32."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(
            _emit_vector_pointer(context, builder, signature.args[0], values, signature.return_type.width),
            align=4,
        )

    def load(typing_context: Any, array: Any, start: Any) -> Any:
        if not _is_float_array(array):
            return None
        return _VectorType(n_doubles * 64 // array.dtype.bitwidth, array.dtype)(array, types.int64), generate

    return _define_intrinsic(load)


def _define_full(width: int) -> Any:
    """Define `full(value)`, which returns a float64 vector with `value` in all `width` lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_broadcast(context, builder, values[0], types.float64, _VectorType(width))

    def full(typing_context: Any, value: Any) -> Any:
        return _VectorType(width)(types.float64), generate

    return _define_intrinsic(full)


load = _define_load(LANES)
load_wide = _define_load(WIDE_LANES)
full = _define_full(LANES)
full_wide = _define_full(WIDE_LANES)


@_define_intrinsic
def load_as_double(typing_context: Any, array: Any, start: Any) -> Any:
    """Load WIDE_LANES entries from `start` of a float32 or float64 array, as a float64 vector."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        loaded = builder.load(_emit_vector_pointer(context, builder, array, values, WIDE_LANES), align=4)
        return (
            loaded
            if array.dtype == types.float64
            else builder.fpext(loaded, _VectorType(WIDE_LANES).llvm_type)
        )

    return (_VectorType(WIDE_LANES)(array, types.int64), generate) if _is_float_array(array) else None


@_define_intrinsic
def store(typing_context: Any, array: Any, start: Any, vector: Any) -> Any:
    """Store `vector` in `array` from `start`. A float32 vector is widened for a float64 array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _emit_vector_pointer(context, builder, array, values, vector.width)
        widened = (
            values[2]
            if vector.element_type == array.dtype
            else builder.fpext(values[2], address.type.pointee)
        )
        builder.store(widened, address, align=4)

    return (types.none(array, types.int64, vector), generate) if _is_float_array(array) else None


@_define_intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Prefetch the cache line of `array[index]`. The index may be out of bounds."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = builder.extract_value(values[0], context.data_model_manager[array].get_field_position("data"))
        address = builder.bitcast(builder.gep(data, [values[1]]), ir.IntType(8).as_pointer())
        _emit_call(
            builder,
            "llvm.prefetch.p0",
            ir.VoidType(),
            address,
            _INDEX_TYPE(0),  # For reading.
            _INDEX_TYPE(3),  # Into all cache levels.
            _INDEX_TYPE(1),  # Data, not instructions.
        )

    return types.none(array, types.int64), generate


@_define_intrinsic
def full_like(typing_context: Any, vector: Any, value: Any) -> Any:
    """Return a vector of the type of `vector`, with `value` in every lane."""
    return vector(vector, types.float64), _make_lanewise_codegen(lambda builder, _, broadcast: broadcast)


@_define_intrinsic
def get_lane_indices(typing_context: Any) -> Any:
    """Return the float64 vector 0, 1, ..., LANES - 1."""
    return _VectorType(LANES)(), lambda *_: _VectorType(LANES).llvm_type([float(n) for n in range(LANES)])


@_define_intrinsic
def where(typing_context: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `mask` is set, and `if_false` in the others."""
    return _find_common_vector_type(mask, if_true, if_false)(mask, if_true, if_false), _make_lanewise_codegen(
        ir.IRBuilder.select
    )


def _make_select_emitter(symbol: str) -> Callable[..., Any]:
    """Return an emitter that selects `left` where the comparison `symbol` holds, and else `right`."""
    return lambda builder, left, right: builder.select(builder.fcmp_ordered(symbol, left, right), left, right)


@_define_intrinsic
def minimum(typing_context: Any, left: Any, right: Any) -> Any:
    """Return the lanewise minimum, which is `right` where either operand is NaN."""
    return _find_common_vector_type(left, right)(left, right), _make_lanewise_codegen(
        _make_select_emitter("<")
    )


@_define_intrinsic
def maximum(typing_context: Any, left: Any, right: Any) -> Any:
    """Return the lanewise maximum, which is `right` where either operand is NaN."""
    return _find_common_vector_type(left, right)(left, right), _make_lanewise_codegen(
        _make_select_emitter(">")
    )


@_define_intrinsic
def absolute(typing_context: Any, vector: Any) -> Any:
    """Return the lanewise absolute value of a float64 vector."""
    name = f"llvm.fabs.v{vector.width}f64"
    return vector(vector), _make_lanewise_codegen(
        lambda builder, value: _emit_call(builder, name, value.type, value)
    )


@_define_intrinsic
def to_bitmask(typing_context: Any, mask: Any) -> Any:
    """Return an integer whose bit n is lane n of `mask`."""

    def emit(builder: Any, value: Any) -> Any:
        bits = builder.bitcast(value, ir.IntType(mask.width))
        return bits if mask.width == 64 else builder.zext(bits, ir.IntType(64))

    return types.int64(mask), _make_lanewise_codegen(emit)


@_define_intrinsic
def count_trailing_zeros(typing_context: Any, word: Any) -> Any:
    """Return the index of the lowest set bit of `word`, which must not be 0."""
    return types.int64(types.int64), lambda _, builder, __, values: builder.cttz(values[0], cgutils.true_bit)


def _define_reduction(combine: Callable[..., Any]) -> Any:
    """Define an intrinsic that reduces a vector to a scalar by repeatedly combining its halves."""

    def emit(builder: Any, value: Any) -> Any:
        while (half := value.type.count // 2) > 0:
            shuffle_masks = (
                ir.VectorType(_INDEX_TYPE, half)(list(range(start, start + half))) for start in (0, half)
            )
            value = combine(
                builder,
                *(builder.shuffle_vector(value, value, shuffle_mask) for shuffle_mask in shuffle_masks),
            )
        return builder.extract_element(value, _INDEX_TYPE(0))

    def reduce(typing_context: Any, vector: Any) -> Any:
        return vector.element_type(vector), _make_lanewise_codegen(emit)

    return _define_intrinsic(reduce)


reduce_sum = _define_reduction(ir.IRBuilder.fadd)
reduce_min = _define_reduction(_make_select_emitter("<"))
reduce_max = _define_reduction(_make_select_emitter(">"))


@_define_intrinsic
def exp_nonpositive(typing_context: Any, exponent: Any) -> Any:
    """Return exp(x) for x ≤ 0, with an absolute error of about one machine epsilon.

    A positive x is assumed to be a rounding error, and is treated as 0.
    """
    is_double = exponent.element_type == types.float64
    # Exponents are clamped at the cutoff to avoid denormal results, which are slow.
    mantissa_bits, bias, degree, cutoff = (52, 1023, 12, -200.0) if is_double else (23, 127, 6, -50.0)

    def emit(builder: Any, value: Any) -> Any:
        def make_constant(number: float) -> Any:
            return value.type([number] * exponent.width)

        def multiply_add(left: Any, right: Any, term: Any) -> Any:
            return builder.fadd(builder.fmul(left, right, flags=_CONTRACT_FLAGS), term, flags=_CONTRACT_FLAGS)

        clamped = _make_select_emitter("<")(
            builder, _make_select_emitter(">")(builder, value, make_constant(cutoff)), make_constant(0.0)
        )
        # Adding this rounds to an integer, and leaves a biased exponent in the low bits.
        rounding_offset = make_constant(1.5 * 2.0**mantissa_bits + bias)
        rounded = multiply_add(clamped, make_constant(1 / math.log(2)), rounding_offset)
        remainder = multiply_add(builder.fsub(rounded, rounding_offset), make_constant(-math.log(2)), clamped)
        series = make_constant(1 / math.factorial(degree))
        for power in range(degree - 1, -1, -1):
            series = multiply_add(series, remainder, make_constant(1 / math.factorial(power)))
        integer_type = ir.VectorType(ir.IntType(exponent.element_type.bitwidth), exponent.width)
        scale = builder.shl(
            builder.bitcast(rounded, integer_type), integer_type([mantissa_bits] * exponent.width)
        )
        return builder.fmul(series, builder.bitcast(scale, value.type), flags=_CONTRACT_FLAGS)

    return exponent(exponent), _make_lanewise_codegen(emit)
