"""State that Python and compiled code share.

A `Record` declares its fields as annotations. Python allocates the arrays and keeps them alive; compiled code
gets one pointer to a header of scalars, addresses and shapes. Unlike a `structref`, this needs no reference
counts in hot loops and no compiled accessor per field. Compiled code may set scalars and write into arrays.
"""

import ctypes
import inspect
from typing import Annotated, Any, get_args, get_origin

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core.typing.templates import AttributeTemplate
from numpy.typing import NDArray

Floats = Annotated[NDArray[np.float64], types.float64[::1]]
Matrix = Annotated[NDArray[np.float64], types.float64[:, ::1]]
Float32Matrix = Annotated[NDArray[np.float32], types.float32[:, ::1]]
Ints = Annotated[NDArray[np.int64], types.int64[::1]]
IntMatrix = Annotated[NDArray[np.int64], types.int64[:, ::1]]
Int32Array = Annotated[NDArray[np.int32], types.int32[::1]]
Index = int | np.uint64  # An unsigned index skips Numba's check for negative indices.

_WORD = ir.IntType(64)
_WORDS_PER_FIELD = 3  # An address and up to two extents.
_SCALAR_TYPES = {int: types.int64, float: types.float64, bool: types.boolean}
# By type name and field name: the field's word offset in the header, and its Numba type.
_LAYOUTS: dict[str, dict[str, tuple[int, Any]]] = {}


def get_data_address(array: NDArray[Any]) -> int:
    """Return `array.ctypes.data`, several times faster. In NumPy's ABI it follows the object header."""
    return ctypes.c_int64.from_address(id(array) + object.__basicsize__).value


class _RecordType(types.Type):
    """Numba's type for a pointer to the header of one `Record` subclass."""


class _ScalarField:
    """The descriptor of an int, float or bool field, whose value is stored in the header."""

    def __init__(self, word_offset: int, python_type: type) -> None:
        self.word_offset = word_offset
        self.python_type = python_type
        self.view_name = "_reals" if python_type is float else "_words"

    def __get__(self, record: Any, owner: type) -> Any:
        return self if record is None else self.python_type(record.__dict__[self.view_name][self.word_offset])

    def __set__(self, record: Any, value: Any) -> None:
        record.__dict__[self.view_name][self.word_offset] = self.python_type(value)


class _ReferenceField:
    """The descriptor of a field that refers to an array, a record or a list of records.

    It has no `__get__`, so Python reads the field directly from the instance's `__dict__`.
    """

    def __init__(self, name: str, word_offset: int, numba_type: Any) -> None:
        self.name = name
        self.word_offset = word_offset
        self.numba_type = numba_type
        self.dtype = np.dtype(numba_type.dtype.name) if isinstance(numba_type, types.Array) else None

    def __set__(self, record: Any, value: Any) -> None:
        address_table = None
        if isinstance(value, Record):
            address = value.address
            n_rows = 0
            n_columns = 0
        elif isinstance(value, list):
            address_table = np.array([member.address for member in value], dtype=np.int64)
            address = get_data_address(address_table)
            n_rows = 0
            n_columns = 0
        elif value.dtype == self.dtype and value.ndim == self.numba_type.ndim and value.flags.c_contiguous:
            address = get_data_address(value)
            n_rows = value.shape[0]
            n_columns = value.shape[-1]
        else:
            raise TypeError(
                f"{self.name} must be {self.numba_type}, got an array with dtype={value.dtype}, "
                f"ndim={value.ndim} and c_contiguous={value.flags.c_contiguous}"
            )
        # No calls from here on, so no signal handler can run between updating the header and the reference.
        words = record._words
        attributes = record.__dict__
        words[self.word_offset] = address
        words[self.word_offset + 1] = n_rows
        words[self.word_offset + 2] = n_columns
        attributes[self.name] = value
        if address_table is not None:
            attributes[self.name + " table"] = address_table


def _to_numba_type(annotation: Any) -> Any:
    """Return the Numba type of a field with the given `annotation`."""
    if get_origin(annotation) is Annotated:
        return get_args(annotation)[1]
    if get_origin(annotation) is list:
        return types.CPointer(get_args(annotation)[0]._numba_type_)
    return _SCALAR_TYPES.get(annotation) or annotation._numba_type_


class Record:
    """The base class of structures that both Python and compiled code access.

    Layouts are keyed by class name, so each subclass needs a unique name.

    Parameters
    ----------
    **fields
        Initial values. Scalars default to 0. Arrays and records must be set before compiled code reads them.
    """

    __slots__ = ("__dict__", "__weakref__", "address")

    _numba_type_: Any
    _n_words: int

    def __init_subclass__(cls) -> None:
        """Lay out the header from the subclass's annotations, and install a descriptor for each field."""
        cls._numba_type_ = _RecordType(f"streamsvm.{cls.__name__}")
        layout = _LAYOUTS[cls._numba_type_.name] = {}
        word_offset = 0
        for name, annotation in inspect.get_annotations(cls).items():
            numba_type = _to_numba_type(annotation)
            layout[name] = word_offset, numba_type
            is_scalar = annotation in (int, float, bool)
            setattr(
                cls,
                name,
                _ScalarField(word_offset, annotation)
                if is_scalar
                else _ReferenceField(name, word_offset, numba_type),
            )
            word_offset += 1 if is_scalar else _WORDS_PER_FIELD
        cls._n_words = word_offset

    def __init__(self, **fields: Any) -> None:
        header = np.zeros(self._n_words, dtype=np.int64)
        self.address: int = get_data_address(header)
        self._words = header.data
        self._reals = header.view(np.float64).data
        for name, value in fields.items():
            setattr(self, name, value)

    def assign_atomically(self, **fields: Any) -> None:
        """Set all `fields` at once, so that a signal handler sees either all the new values or none."""
        header = np.array(self._words)
        staged = object.__new__(type(self))
        staged.__dict__ = vars(self) | {"_words": header.data, "_reals": header.view(np.float64).data}
        for name, value in fields.items():
            setattr(staged, name, value)
        attributes = vars(staged) | {"_words": self._words, "_reals": self._reals}
        # Python checks for signals only at calls and at loop back edges, so none can separate these two
        # lines.
        self._words[:] = staged._words
        self.__dict__ = attributes


def count_array_bytes(record: Record) -> int:
    """Return the total bytes of all arrays reachable from `record`, counting each buffer once."""
    bytes_by_buffer = {}
    pending = [record]
    visited_ids = set()
    while pending:
        for value in vars(pending.pop()).values():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, np.ndarray):
                    buffer = item.base if isinstance(item.base, np.ndarray) else item
                    bytes_by_buffer[id(buffer)] = buffer.nbytes
                elif isinstance(item, Record) and id(item) not in visited_ids:
                    visited_ids.add(id(item))
                    pending.append(item)
    return sum(bytes_by_buffer.values())


@extending.register_model(_RecordType)
class _RecordModel(extending.models.PrimitiveModel):
    """Represents a record in LLVM as a pointer to its header."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _WORD.as_pointer())


@extending.infer_getattr
class _RecordAttributeTemplate(AttributeTemplate):
    """Resolves the Numba type of a record's field."""

    key = _RecordType

    def generic_resolve(self, record: Any, name: str) -> Any:
        return _LAYOUTS[record.name][name][1]


def _emit_field_pointer(context: Any, builder: Any, header: Any, word_offset: int, numba_type: Any) -> Any:
    """Emit a pointer to the value of type `numba_type` at `word_offset` in `header`."""
    return builder.bitcast(
        builder.gep(header, [_WORD(word_offset)]), context.get_data_type(numba_type).as_pointer()
    )


@extending.lower_getattr_generic(_RecordType)
def _lower_get_field(context: Any, builder: Any, record: Any, header: Any, name: str) -> Any:
    """Emit the read of field `name`. An array is rebuilt from its address and shape in the header."""
    word_offset, numba_type = _LAYOUTS[record.name][name]
    if not isinstance(numba_type, types.Array):
        return context.unpack_value(
            builder, numba_type, _emit_field_pointer(context, builder, header, word_offset, numba_type)
        )
    data = builder.load(
        _emit_field_pointer(context, builder, header, word_offset, types.CPointer(numba_type.dtype))
    )
    shape = [
        builder.load(builder.gep(header, [_WORD(word_offset + 1 + axis)])) for axis in range(numba_type.ndim)
    ]
    itemsize = _WORD(numba_type.dtype.bitwidth // 8)
    strides = [builder.mul(shape[1], itemsize), itemsize] if numba_type.ndim == 2 else [itemsize]
    size = builder.mul(*shape) if numba_type.ndim == 2 else shape[0]
    # Numba's `populate_array` would emit four times as many instructions, which slows compilation.
    get_position = context.data_model_manager[numba_type].get_field_position
    array = context.get_value_type(numba_type)(None)
    for part, value in (("data", data), ("itemsize", itemsize), ("nitems", size)):
        array = builder.insert_value(array, value, get_position(part))
    for axis in range(numba_type.ndim):
        array = builder.insert_value(array, shape[axis], [get_position("shape"), axis])
        array = builder.insert_value(array, strides[axis], [get_position("strides"), axis])
    return array


@extending.lower_setattr_generic(_RecordType)
def _lower_set_field(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    """Emit the assignment of the scalar field `name`."""
    word_offset, numba_type = _LAYOUTS[signature.args[0].name][name]
    value = context.cast(builder, arguments[1], signature.args[1], numba_type)
    context.pack_value(
        builder,
        numba_type,
        value,
        _emit_field_pointer(context, builder, arguments[0], word_offset, numba_type),
    )


@extending.unbox(_RecordType)
def _unbox_record(record: Any, instance: Any, unboxer: Any) -> Any:
    """Emit the conversion of a Python `Record` to its header pointer.

    `address` is the only slot, so it follows the object header. Reading it there avoids an attribute lookup.
    """
    builder = unboxer.builder
    slot = builder.gep(builder.bitcast(instance, ir.IntType(8).as_pointer()), [_WORD(object.__basicsize__)])
    address = builder.load(builder.bitcast(slot, instance.type.as_pointer()))
    return extending.NativeValue(builder.bitcast(unboxer.pyapi.long_as_voidptr(address), _WORD.as_pointer()))
