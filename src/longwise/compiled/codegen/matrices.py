"""The lowering of matrices of SIMD vectors, and of gather and scatter-add operations."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model

from longwise.compiled import matrices
from longwise.compiled.codegen.memory import (
    PointerType,
    emit_load,
    emit_pointer_offset,
    emit_store,
)
from longwise.compiled.codegen.registration import declare_operator, implement
from longwise.compiled.codegen.simd import (
    SimdType,
    emit_broadcast,
    emit_cast,
    emit_horizontal_sum,
    emit_intrinsic_call,
    get_common_type,
)
from longwise.compiled.simd import LANE_COUNT

_WORD, _INT32 = ir.IntType(64), ir.IntType(32)


class MatrixType(types.Type):
    def __init__(self, row: PointerType) -> None:
        self.row, self.element = row, row.element
        super().__init__(f"longwise.Matrix[{row.element}]")


@register_model(MatrixType)
class _MatrixModel(models.StructModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, [("first", numba_type.row), ("row_length", types.int64)])


@implement(matrices.as_matrix)
def _define_as_matrix(pointer: Any, row_length: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.make_anonymous_struct(builder, values)

    return MatrixType(pointer)(pointer, types.int64), emit_code


def _emit_element_address(builder: Any, view_type: MatrixType, view: Any, row: Any, column: Any) -> Any:
    index = builder.add(builder.mul(row, builder.extract_value(view, 1)), column)
    return emit_pointer_offset(builder, builder.extract_value(view, 0), index, view_type.row.stride)


@implement(matrices.get_column)
def _define_get_column(view: Any, index: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.insert_value(
            values[0], _emit_element_address(builder, view, values[0], _WORD(0), values[1]), 0
        )

    return view(view, types.int64), emit_code


def _get_item_type(view: Any, index: Any) -> Any:
    if not isinstance(view, MatrixType):
        return None
    return view.row if isinstance(index, types.Integer) else view.element


declare_operator(operator.getitem, _get_item_type)
declare_operator(operator.setitem, lambda view, *_: types.none if isinstance(view, MatrixType) else None)


@lower_builtin(operator.getitem, MatrixType, types.Integer)
def _emit_get_row(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _emit_element_address(builder, signature.args[0], values[0], values[1], _WORD(0))


@lower_builtin(operator.getitem, MatrixType, types.BaseTuple)
def _emit_getitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    address = _emit_element_address(
        builder, signature.args[0], values[0], *cgutils.unpack_tuple(builder, values[1])
    )
    return emit_load(context, builder, address, signature.return_type)


@lower_builtin(operator.setitem, MatrixType, types.BaseTuple, types.Any)
def _emit_setitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    view_type, _, value_type = signature.args
    address = _emit_element_address(builder, view_type, values[0], *cgutils.unpack_tuple(builder, values[1]))
    emit_store(context, builder, address, view_type.element, value_type, values[2])
    return context.get_dummy_value()


@contextmanager
def _emit_short_loop(builder: Any, start: Any, stop: Any) -> Iterator[Any]:
    """Emit a loop with runtime unrolling disabled, since its overhead exceeds the gain for a few iterations."""
    entry_block, body_block, exit_block = (
        builder.block,
        builder.append_basic_block(),
        builder.append_basic_block(),
    )
    builder.cbranch(builder.icmp_signed("<", start, stop), body_block, exit_block)
    builder.position_at_end(body_block)
    index = builder.phi(_WORD)
    yield index
    next_index = builder.add(index, _WORD(1), flags=["nsw"])
    index.add_incoming(start, entry_block)
    index.add_incoming(next_index, builder.block)
    module = builder.module
    unroll_hint = module.add_metadata(["llvm.loop.unroll.runtime.disable"])
    loop_id = module.add_metadata([str(len(module.metadata))])
    loop_id.operands = loop_id, unroll_hint  # LLVM requires a loop id to be a self-referential node
    builder.cbranch(builder.icmp_signed("<", next_index, stop), body_block, exit_block).set_metadata(
        "llvm.loop", loop_id
    )
    builder.position_at_end(exit_block)


@implement(matrices.dot)
def _define_dot(x: Any, y: Any, start: Any, stop: Any) -> Any:
    result_type = get_common_type(x.element, y.element)

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def emit_element_load(view_type: Any, view: Any, k: Any) -> Any:
            if isinstance(view_type, MatrixType):
                address = _emit_element_address(builder, view_type, view, k, _WORD(0))
            else:
                address = emit_pointer_offset(builder, view, k, view_type.stride)
            return emit_cast(
                context,
                builder,
                view_type.element,
                result_type,
                emit_load(context, builder, address, view_type.element),
            )

        result = cgutils.alloca_once_value(builder, context.get_value_type(result_type)(None))
        with _emit_short_loop(builder, values[2], values[3]) as k:
            factors = emit_element_load(x, values[0], k), emit_element_load(y, values[1], k)
            builder.store(emit_intrinsic_call(builder, "fmuladd", *factors, builder.load(result)), result)
        return builder.load(result)

    return result_type(x, y, types.int64, types.int64), emit_code


def _get_simd_type(pointer: PointerType) -> SimdType:
    return pointer.element if isinstance(pointer.element, SimdType) else SimdType(pointer.element)


def _emit_indexed_address(
    context: Any, builder: Any, values: Any, scalar_type: Any, slot: int
) -> tuple[Any, Any]:
    """Return the index in `slot` of the index vector `values[1]`, and the address of that element of `values[0]`."""
    index = emit_load(context, builder, emit_pointer_offset(builder, values[1], _WORD(slot), 8), types.int64)
    return index, emit_pointer_offset(builder, values[0], index, scalar_type.bitwidth // 8)


def _make_gather_intrinsic(pointer: Any, indices: Any, is_contiguous: bool) -> Any:
    simd_type = _get_simd_type(pointer)

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = cgutils.alloca_once(builder, context.get_value_type(simd_type))
        fast_path_index, address = _emit_indexed_address(context, builder, values, simd_type.scalar_type, 0)
        with builder.if_else(builder.icmp_signed(">=", fast_path_index, _WORD(0))) as (
            fast_path,
            general_path,
        ):
            with fast_path:
                value = emit_load(
                    context, builder, address, simd_type if is_contiguous else simd_type.scalar_type
                )
                builder.store(value if is_contiguous else emit_broadcast(builder, value), result)
            with general_path:
                value = context.get_value_type(simd_type)(ir.Undefined)
                for lane in range(LANE_COUNT):
                    address = _emit_indexed_address(
                        context, builder, values, simd_type.scalar_type, lane + 1
                    )[1]
                    value = builder.insert_element(
                        value, emit_load(context, builder, address, simd_type.scalar_type), _INT32(lane)
                    )
                builder.store(value, result)
        return builder.load(result)

    return simd_type(pointer, indices), emit_code


def _make_scatter_intrinsic(pointer: Any, indices: Any, increment: Any, is_contiguous: bool) -> Any:
    simd_type = _get_simd_type(pointer)

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def emit_add(address: Any, element: Any, value_type: Any, addend: Any) -> None:
            addend = emit_cast(context, builder, value_type, element, addend)
            emit_store(
                context,
                builder,
                address,
                element,
                element,
                builder.fadd(emit_load(context, builder, address, element), addend),
            )

        fast_path_index, address = _emit_indexed_address(context, builder, values, simd_type.scalar_type, 0)
        with builder.if_else(builder.icmp_signed(">=", fast_path_index, _WORD(0))) as (
            fast_path,
            general_path,
        ):
            with fast_path:
                if is_contiguous:
                    emit_add(address, simd_type, increment, values[2])
                else:
                    emit_add(
                        address,
                        simd_type.scalar_type,
                        increment.scalar_type,
                        emit_horizontal_sum(builder, values[2]),
                    )
            with general_path:
                for lane in range(LANE_COUNT):
                    address = _emit_indexed_address(
                        context, builder, values, simd_type.scalar_type, lane + 1
                    )[1]
                    emit_add(
                        address,
                        simd_type.scalar_type,
                        increment.scalar_type,
                        builder.extract_element(values[2], _INT32(lane)),
                    )
        return context.get_dummy_value()

    return types.none(pointer, indices, increment), emit_code


@implement(matrices.gather)
def _define_gather(source: Any, indices: Any) -> Any:
    return _make_gather_intrinsic(source, indices, is_contiguous=True)


@implement(matrices.gather_indexed)
def _define_gather_indexed(source: Any, indices: Any) -> Any:
    return _make_gather_intrinsic(source, indices, is_contiguous=False)


@implement(matrices.scatter)
def _define_scatter(target: Any, indices: Any, increment: Any) -> Any:
    return _make_scatter_intrinsic(target, indices, increment, is_contiguous=True)


@implement(matrices.scatter_add_indexed)
def _define_scatter_add_indexed(target: Any, indices: Any, increment: Any) -> Any:
    return _make_scatter_intrinsic(target, indices, increment, is_contiguous=False)
