"""C-style pointers and structs for compiled code.

Numba's arrays are reference-counted, and a tuple of them is slow both to pass and to compile. With structs, a
model is passed as one address. Python owns the memory: a `Struct` holds a reference to everything that it points
to. Bounds are checked only in the checked build; see `checks`.
"""

import math
from functools import cache, cached_property
from typing import Annotated, Any, ClassVar, Protocol, Self, get_args, get_origin, get_type_hints

import numpy as np

from longwise.arrays import FloatArray
from longwise.compiled import checks
from longwise.compiled.declarations import intrinsic
from longwise.compiled.descriptors import (
    FLOAT32_VECTOR,
    FLOAT64,
    FLOAT64_VECTOR,
    INT64,
    PointerDescriptor,
    StructDescriptor,
    VectorDescriptor,
)
from longwise.compiled.simd import SimdVector

_CACHE_LINE_BYTES = 64
_SCALAR_TYPES = {int: INT64, bool: INT64, float: FLOAT64}


class Pointer[T](Protocol):
    """Python passes a contiguous array or a list of structs. `pointer + n` advances by n elements."""

    def __getitem__(self, index: int, /) -> T: ...
    def __setitem__(self, index: int, value: T | float, /) -> None: ...
    def __add__(self, count: int, /) -> Self: ...


FloatPointer = Pointer[float]
IntPointer = Pointer[int]
VectorPointer = Pointer[SimdVector]  # in the precision of the enclosing `CompiledFunction`
DoubleVectorPointer = Pointer[Annotated[SimdVector, FLOAT64_VECTOR]]


def describe_type(annotation: Any, precision: VectorDescriptor = FLOAT64_VECTOR) -> Any:
    """Return the `TypeDescriptor` of `annotation`, in which a `SimdVector` has `precision`."""
    if get_origin(annotation) is Annotated:
        return get_args(annotation)[1]
    if get_origin(annotation) is Pointer:
        return PointerDescriptor(describe_type(get_args(annotation)[0], precision))
    if annotation is SimdVector:
        return precision
    return _SCALAR_TYPES.get(annotation) or _describe_struct(annotation, precision)


@cache
def _describe_struct(struct_class: Any, precision: VectorDescriptor) -> StructDescriptor:
    hints = get_type_hints(struct_class, include_extras=True)
    fields = {name: describe_type(hints[name], precision) for name in struct_class.__annotations__}
    if precision == FLOAT32_VECTOR and fields == struct_class.descriptor.fields:
        return struct_class.descriptor
    return StructDescriptor(f"{struct_class.__name__}[{precision.scalar_type}]", fields)


def allocate_aligned_zeros(*shape: int, dtype: Any = np.float64) -> FloatArray:
    byte_count = int(math.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


class Struct:
    """Subclasses declare fields by annotation: int, bool, float, a pointer or another struct.

    Assigning a `CompiledFunction` to an int field stores its address.
    """

    descriptor: ClassVar[StructDescriptor]
    words: np.ndarray
    address: int
    _field_indices: ClassVar[dict[str, int]]

    def __init_subclass__(cls) -> None:
        cls.descriptor = describe_type(cls)
        cls._field_indices = {name: index for index, name in enumerate(cls.descriptor.fields)}

    def __init__(self, **values: Any) -> None:
        """Fields that are not in `values` are initialised to 0."""
        self.words = np.zeros(len(self._field_indices), np.int64)
        self.address, self._float_words = self.words.ctypes.data, self.words.view(np.float64)
        self._referents: dict[str, Any] = {}
        self.set_fields(**values)

    def set_fields(self, **values: Any) -> None:
        for name, value in values.items():
            index, field = self._field_indices[name], self.descriptor.fields[name]
            if field is FLOAT64:
                self._float_words[index] = value
            elif hasattr(value, "address"):
                self._referents[name], self.words[index] = value, value.address
            elif field is INT64:
                self.words[index] = value
            else:
                memory = _to_contiguous_array(field, value)
                self._referents[name], self.words[index] = (value, memory), checks.get_pointer(memory)

    def copy(self) -> Self:
        """Return a struct with the same fields, which shares the memory that they point to."""
        struct = type(self)()
        struct.words[:], struct._referents = self.words, dict(self._referents)
        return struct

    @cached_property
    def single_precision(self) -> Self:
        """A snapshot for float32 functions. It copies the SIMD vector arrays, and shares all other memory."""
        float32_copy, fields = self.copy(), describe_type(type(self), FLOAT32_VECTOR).fields
        for name, value in self._referents.items():
            if not isinstance(field := fields[name], PointerDescriptor):
                float32_copy.set_fields(**{name: value.single_precision})
            elif isinstance(field.element, StructDescriptor):
                float32_copy.set_fields(**{name: [struct.single_precision for struct in value[0]]})
            elif field.element == FLOAT32_VECTOR:
                float32_copy._referents[name] = memory = allocate_aligned_zeros(
                    *value[1].shape, dtype=np.float32
                )
                memory[:], float32_copy.words[self._field_indices[name]] = (
                    value[1],
                    checks.get_pointer(memory),
                )
        return float32_copy

    def get_array(self, name: str) -> np.ndarray:
        """Return the array that the pointer field `name` points to."""
        return self._referents[name][1]

    def __getattr__(self, name: str) -> Any:
        """Return the value of the scalar or struct field `name`."""
        field = self.descriptor.fields.get(name)
        if field is FLOAT64 or field is INT64:
            return (self.words if field is INT64 else self._float_words).item(self._field_indices[name])
        if isinstance(field, StructDescriptor):
            return self._referents[name]
        raise AttributeError(name)


def _to_contiguous_array(pointer: Any, value: Any) -> np.ndarray:
    if isinstance(pointer.element, StructDescriptor):
        return np.array([struct.words for struct in value], np.int64)
    dtype = np.int64 if pointer.element is INT64 else np.float64
    return np.ascontiguousarray(value, dtype)


@intrinsic
def as_float_pointer(pointer: Any) -> Any:
    """Reinterpret a pointer to SIMD vectors as a pointer to floats."""


@intrinsic
def as_vector_pointer(pointer: FloatPointer) -> Any:
    """Reinterpret a pointer to floats as a pointer to float64 SIMD vectors."""


@intrinsic
def get_tiny(pointer: VectorPointer) -> Any:
    """Return a positive number that is representable in the precision of `pointer` and negligible in a sum of rates."""


@intrinsic
def atomic_add(counter: IntPointer, increment: int) -> Any:
    """Add `increment` to counter[0] with sequential consistency, and return the previous value."""


@intrinsic
def atomic_read(counter: IntPointer) -> Any:
    """Return counter[0], with sequential consistency."""


@intrinsic
def atomic_write(counter: IntPointer, new_value: int) -> None:
    """Set counter[0], with sequential consistency."""


@intrinsic
def call_indirect(address: int, *arguments: Any) -> Any:
    """Call the `CompiledFunction` at `address`. Only the checked build verifies the types of `arguments`."""
