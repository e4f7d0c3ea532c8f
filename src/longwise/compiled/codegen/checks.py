"""Emits the checked build's calls to the run-time checks in `compiled.checks`."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from longwise.compiled import checks

_WORD = ir.IntType(64)


def _emit_runtime_call(builder: Any, symbol: str, arguments: list[Any]) -> Any:
    function_type = ir.FunctionType(_WORD, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, symbol), arguments)


def emit_bounds_check(context: Any, builder: Any, pointer: Any, value_type: Any) -> Any:
    """Return the pointer through which to access a `value_type`: `pointer` itself in a normal build."""
    if not checks.IS_ENABLED:
        return pointer
    module, size = builder.module, context.get_abi_sizeof(value_type)
    table = module.globals.get("longwise_bounds") or ir.GlobalVariable(module, _WORD, "longwise_bounds")
    arguments = [table, builder.ptrtoint(table, _WORD), builder.ptrtoint(pointer, _WORD), _WORD(size)]
    return builder.inttoptr(_emit_runtime_call(builder, "longwise_resolve_pointer", arguments), pointer.type)


def emit_signature_check(context: Any, builder: Any, address: Any, argument_types: Sequence[Any]) -> Any:
    """Return a boolean value: whether the function at `address` takes `argument_types`."""
    description = context.insert_const_string(
        builder.module, ";".join(map(checks.format_type, argument_types))
    )
    return cgutils.is_true(
        builder, _emit_runtime_call(builder, "longwise_verify_call", [address, description])
    )
