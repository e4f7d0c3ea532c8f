"""The Numba type of SIMD vectors, and the lowering of their operators and intrinsics."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.extending import lower_builtin, lower_cast, models, register_model

from longwise.compiled import simd
from longwise.compiled.codegen.registration import declare_operator, implement
from longwise.compiled.simd import LANE_COUNT

_INT64_VECTOR = ir.VectorType(ir.IntType(64), LANE_COUNT)
_INT32 = ir.IntType(32)


class SimdType(types.Type):
    def __init__(self, scalar_type: Any) -> None:
        self.scalar_type = scalar_type
        super().__init__(f"longwise.Lanes[{scalar_type}]")

    def can_convert_to(self, _: Any, other: Any) -> Any:
        return Conversion.safe if other == SIMD_FLOAT32 else None


@register_model(SimdType)
class _SimdModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        element_type = manager.lookup(numba_type.scalar_type).get_value_type()
        super().__init__(manager, numba_type, ir.VectorType(element_type, LANE_COUNT))


SIMD_FLOAT64, SIMD_FLOAT32 = SimdType(types.float64), SimdType(types.float32)


def get_common_type(*operands: Any) -> SimdType:
    return SIMD_FLOAT32 if SIMD_FLOAT32 in operands else SIMD_FLOAT64


def emit_broadcast(builder: Any, value: Any) -> Any:
    first_lane = builder.insert_element(ir.VectorType(value.type, LANE_COUNT)(ir.Undefined), value, _INT32(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(_INT32, LANE_COUNT)(None))


@lower_cast(SimdType, SimdType)
def emit_cast(context: Any, builder: Any, source_type: Any, target_type: Any, value: Any) -> Any:
    """Cast `value` as Numba does, and also between SIMD precisions or from a scalar to a SIMD vector."""
    if source_type == target_type:
        return value
    if not isinstance(target_type, SimdType):
        return context.cast(builder, value, source_type, target_type)
    if not isinstance(source_type, SimdType):
        return emit_broadcast(builder, context.cast(builder, value, source_type, target_type.scalar_type))
    return (builder.fptrunc if target_type == SIMD_FLOAT32 else builder.fpext)(
        value, context.get_value_type(target_type)
    )


def _emit_operand_casts(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    typed_values = zip(signature.args, values, strict=True)
    return [
        emit_cast(context, builder, source_type, signature.return_type, value)
        for source_type, value in typed_values
    ]


def emit_intrinsic_call(builder: Any, name: str, *values: Any) -> Any:
    vector_type = values[0].type
    function_type, name = (
        ir.FunctionType(vector_type, [vector_type] * len(values)),
        f"{name}.v{LANE_COUNT}{vector_type.element.intrinsic_name}",
    )
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}"), values)


def _emit_arithmetic(builder: Any, instruction: str, x: Any, y: Any) -> Any:
    """Fuse `x + a * b` explicitly. With LLVM's `contract` flag, cached and fresh code could round differently."""
    if instruction in ("fadd", "fsub") and getattr(y, "opname", "") == "fmul":
        a, b = y.operands
        return emit_intrinsic_call(builder, "fmuladd", builder.fneg(a) if instruction == "fsub" else a, b, x)
    if instruction in ("fadd", "fsub") and getattr(x, "opname", "") == "fmul":
        return emit_intrinsic_call(
            builder, "fmuladd", *x.operands, builder.fneg(y) if instruction == "fsub" else y
        )
    return getattr(builder, instruction)(x, y)


def _register_arithmetic_operator(function: Callable[..., Any], instruction: str) -> None:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_arithmetic(
            builder, instruction, *_emit_operand_casts(context, builder, signature, arguments)
        )

    declare_operator(
        function,
        lambda *operand_types: (
            get_common_type(*operand_types) if {SIMD_FLOAT64, SIMD_FLOAT32} & {*operand_types} else None
        ),
    )
    for operand_pair in (SimdType, SimdType), (SimdType, types.Number), (types.Number, SimdType):
        lower_builtin(function, *operand_pair)(emit_code)


for _operator, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _register_arithmetic_operator(getattr(operator, _operator), _instruction)
    _register_arithmetic_operator(getattr(operator, f"i{_operator}"), _instruction)
declare_operator(operator.neg, lambda x: x if isinstance(x, SimdType) else None)
lower_builtin(operator.neg, SimdType)(lambda context, builder, signature, values: builder.fneg(*values))


def _make_elementwise_intrinsic(
    emit_operation: Callable[..., Any], *arguments: Any
) -> tuple[Any, Callable[..., Any]]:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_operation(builder, *_emit_operand_casts(context, builder, signature, values))

    return get_common_type(*arguments)(*arguments), emit_code


@implement(simd.splat)
def _define_splat(x: Any) -> Any:
    return _make_elementwise_intrinsic(lambda builder, x: x, x)


@implement(simd.widen)
def _define_widen(x: Any) -> Any:
    return SIMD_FLOAT64(x), lambda *arguments: _emit_operand_casts(*arguments)[0]


@implement(simd.sqrt)
def _define_sqrt(x: Any) -> Any:
    return _make_elementwise_intrinsic(lambda builder, x: emit_intrinsic_call(builder, "sqrt", x), x)


@implement(simd.select_less)
def _define_select_less(x: Any, threshold: Any, if_true: Any, if_false: Any) -> Any:
    def emit_operation(builder: Any, x: Any, threshold: Any, if_true: Any, if_false: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", x, threshold), if_true, if_false)

    return _make_elementwise_intrinsic(emit_operation, x, threshold, if_true, if_false)


@implement(simd.shift_into_exponent)
def _define_shift_into_exponent(x: Any) -> Any:
    def emit_operation(builder: Any, x: Any) -> Any:
        return builder.bitcast(
            builder.shl(builder.bitcast(x, _INT64_VECTOR), _INT64_VECTOR([52] * LANE_COUNT)), x.type
        )

    return _make_elementwise_intrinsic(emit_operation, x)


@implement(simd.get_exponent_field)
def _define_get_exponent_field(x: Any) -> Any:
    def emit_operation(builder: Any, x: Any) -> Any:
        field = builder.lshr(builder.bitcast(x, _INT64_VECTOR), _INT64_VECTOR([52] * LANE_COUNT))
        return builder.sitofp(builder.trunc(field, ir.VectorType(_INT32, LANE_COUNT)), x.type)

    return _make_elementwise_intrinsic(emit_operation, x)


def emit_horizontal_sum(builder: Any, value: Any) -> Any:
    width = LANE_COUNT
    while width > 1:
        width //= 2
        shuffle_masks = (
            ir.VectorType(_INT32, width)(list(range(start, start + width))) for start in (0, width)
        )
        value = builder.fadd(
            *(builder.shuffle_vector(value, value, half_indices) for half_indices in shuffle_masks)
        )
    return builder.extract_element(value, _INT32(0))


@implement(simd.reduce_sum)
def _define_reduce_sum(x: Any) -> Any:
    return x.scalar_type(x), lambda context, builder, signature, values: emit_horizontal_sum(builder, *values)
