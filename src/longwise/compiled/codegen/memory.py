"""The Numba types of pointers and structs, and the lowering of memory accesses and indirect calls."""

import operator
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_builtin, models, register_model

from longwise.compiled import checks, memory
from longwise.compiled.codegen.checks import emit_bounds_check, emit_signature_check
from longwise.compiled.codegen.registration import declare_operator, implement
from longwise.compiled.codegen.simd import SIMD_FLOAT64, SimdType, emit_cast
from longwise.compiled.descriptors import (
    PointerDescriptor,
    StructDescriptor,
    TypeDescriptor,
    VectorDescriptor,
)
from longwise.compiled.simd import LANE_COUNT

_WORD = ir.IntType(64)


class PointerType(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"longwise.Pointer[{element}]")

    @property
    def stride(self) -> int:
        if isinstance(self.element, StructType):
            return 8 * len(self.element.fields)
        if isinstance(self.element, SimdType):
            return LANE_COUNT * self.element.scalar_type.bitwidth // 8
        return self.element.bitwidth // 8


class StructType(types.Type):
    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.fields = fields
        super().__init__(f"longwise.{name}")


register_model(PointerType)(models.OpaqueModel)
register_model(StructType)(models.OpaqueModel)


@cache
def get_numba_type(descriptor: TypeDescriptor) -> Any:
    match descriptor:
        case VectorDescriptor(scalar_type):
            return SimdType(get_numba_type(scalar_type))
        case PointerDescriptor(element):
            return PointerType(get_numba_type(element))
        case StructDescriptor(name, fields):
            return StructType(name, {field: get_numba_type(value) for field, value in fields.items()})
        case _:
            return getattr(types, descriptor.name)


def emit_pointer_offset(builder: Any, pointer: Any, count: Any, stride: int) -> Any:
    return builder.gep(pointer, [builder.mul(count, _WORD(stride))], inbounds=True)


def emit_load(context: Any, builder: Any, address: Any, element: Any) -> Any:
    value_type = context.get_value_type(element)
    address = emit_bounds_check(context, builder, address, value_type)
    value = builder.load(builder.bitcast(address, value_type.as_pointer()), align=4)
    return _set_alias_metadata(builder, value, element)


def emit_store(context: Any, builder: Any, address: Any, element: Any, value_type: Any, value: Any) -> None:
    value = emit_cast(context, builder, value_type, element, value)
    address = emit_bounds_check(context, builder, address, value.type)
    instruction = builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=4)
    _set_alias_metadata(builder, instruction, element)


def _set_alias_metadata(builder: Any, instruction: Any, element: Any) -> Any:
    """Declare by TBAA metadata that floats never alias integers or pointers, so that LLVM can omit reloads."""
    add_metadata = builder.module.add_metadata
    type_node = add_metadata(
        [
            "real" if isinstance(element, SimdType | types.Float) else "word",
            add_metadata(["longwise"]),
            _WORD(0),
        ]
    )
    instruction.set_metadata("tbaa", add_metadata([type_node, type_node, _WORD(0)]))
    return instruction


def _emit_element_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    count = context.cast(builder, values[1], signature.args[1], types.int64)
    return emit_pointer_offset(builder, values[0], count, signature.args[0].stride)


declare_operator(
    operator.getitem, lambda pointer, _: pointer.element if isinstance(pointer, PointerType) else None
)
declare_operator(
    operator.setitem, lambda pointer, *_: types.none if isinstance(pointer, PointerType) else None
)
declare_operator(operator.add, lambda pointer, _: pointer if isinstance(pointer, PointerType) else None)
lower_builtin(operator.add, PointerType, types.Integer)(_emit_element_address)


@lower_builtin(operator.getitem, PointerType, types.Integer)
def _emit_getitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    address, element = _emit_element_address(context, builder, signature, values), signature.return_type
    return address if isinstance(element, StructType) else emit_load(context, builder, address, element)


@lower_builtin(operator.setitem, PointerType, types.Integer, types.Any)
def _emit_setitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    address = _emit_element_address(context, builder, signature, values)
    emit_store(context, builder, address, signature.args[0].element, signature.args[2], values[2])
    return context.get_dummy_value()


@infer_getattr
class _StructFieldTemplate(AttributeTemplate):
    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> Any:
        return struct.fields.get(name)


def _emit_field_address(builder: Any, struct: StructType, value: Any, name: str) -> Any:
    return emit_pointer_offset(builder, value, _WORD(list(struct.fields).index(name)), 8)


@lower_getattr_generic(StructType)
def _emit_getattr(context: Any, builder: Any, struct: StructType, value: Any, name: str) -> Any:
    return emit_load(context, builder, _emit_field_address(builder, struct, value, name), struct.fields[name])


@lower_setattr_generic(StructType)
def _emit_setattr(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    struct, value_type = signature.args
    address = _emit_field_address(builder, struct, values[0], name)
    emit_store(context, builder, address, struct.fields[name], value_type, values[1])


@implement(memory.as_float_pointer)
def _define_as_float_pointer(pointer: Any) -> Any:
    signature = PointerType(pointer.element.scalar_type)(pointer)
    return signature, lambda context, builder, signature, values: values[0]


@implement(memory.as_vector_pointer)
def _define_as_vector_pointer(pointer: Any) -> Any:
    return PointerType(SIMD_FLOAT64)(pointer), lambda context, builder, signature, values: values[0]


@implement(memory.get_tiny)
def _define_get_tiny(pointer: Any) -> Any:
    tiny = 1e-300 if pointer.element == SIMD_FLOAT64 else 1e-20
    return types.float64(pointer), lambda *_: ir.DoubleType()(tiny)


def _emit_word_pointer(context: Any, builder: Any, address: Any) -> Any:
    return builder.bitcast(emit_bounds_check(context, builder, address, _WORD), _WORD.as_pointer())


@implement(memory.atomic_add)
def _define_atomic_add(counter: Any, increment: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw(
            "add", _emit_word_pointer(context, builder, values[0]), values[1], "seq_cst"
        )

    return types.int64(counter, types.int64), emit_code


@implement(memory.atomic_read)
def _define_atomic_read(counter: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_emit_word_pointer(context, builder, values[0]), "seq_cst", 8)

    return types.int64(counter), emit_code


@implement(memory.atomic_write)
def _define_atomic_write(counter: Any, new_value: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store_atomic(values[1], _emit_word_pointer(context, builder, values[0]), "seq_cst", 8)
        return context.get_dummy_value()

    return types.none(counter, types.int64), emit_code


@implement(memory.call_indirect)
def _define_call_indirect(address: Any, arguments: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        argument_values = cgutils.unpack_tuple(builder, values[1])
        function_type = ir.FunctionType(ir.DoubleType(), [value.type for value in argument_values])
        function = builder.inttoptr(values[0], function_type.as_pointer())
        if not checks.IS_ENABLED:
            return builder.call(function, argument_values)
        result = cgutils.alloca_once_value(builder, ir.DoubleType()(np.nan))
        with builder.if_then(emit_signature_check(context, builder, values[0], signature.args[1])):
            builder.store(builder.call(function, argument_values), result)
        return builder.load(result)

    return types.float64(types.int64, arguments), emit_code
