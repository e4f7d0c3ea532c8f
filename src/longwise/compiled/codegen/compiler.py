"""Compiles a function to object code that depends only on the C library, so that it loads without Numba."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from longwise.compiled.codegen import matrices, random  # noqa: F401 (they register their intrinsics)
from longwise.compiled.codegen.lowering import link_libraries, lower_function, register_kernels
from longwise.compiled.codegen.memory import get_numba_type
from longwise.compiled.descriptors import TypeDescriptor
from longwise.compiled.linker import ENTRY_SYMBOL, get_target_machine


def compile_object_code(function: Callable[..., float], argument_types: Sequence[TypeDescriptor]) -> bytes:
    """Return an object file that exports `function` as `ENTRY_SYMBOL`, with the C calling convention."""
    with global_compiler_lock:
        register_kernels()
        numba_types = tuple(map(get_numba_type, argument_types))
        result = lower_function(function, numba_types, types.float64, is_inlined=False)
        result.library.add_ir_module(_build_entry_module(result))
        module = link_libraries(result.library)
        if any(variable.name.startswith("numba.dynamic.globals") for variable in module.global_variables):
            raise TypeError(
                f"{function.__qualname__} refers to a global by its address, which cannot be cached."
            )
        _optimize_module(module)
        return bytes(get_target_machine().emit_object(module))


def _build_entry_module(result: Any) -> Any:
    """Wrap Numba's calling convention. The entry point returns NaN if the function raises an exception."""
    context, descriptor = result.target_context, result.fndesc
    module = result.library.create_ir_module(ENTRY_SYMBOL)
    entry_type = ir.FunctionType(ir.DoubleType(), list(map(context.get_value_type, descriptor.argtypes)))
    entry = ir.Function(module, entry_type, ENTRY_SYMBOL)
    builder = ir.IRBuilder(entry.append_basic_block())
    status, value = context.call_conv.call_function(
        builder,
        context.declare_function(module, descriptor),
        descriptor.restype,
        descriptor.argtypes,
        entry.args,
    )
    builder.ret(builder.select(status.is_error, ir.DoubleType()(math.nan), value))
    return module


def _optimize_module(module: Any) -> None:
    """With internal linkage, LLVM generates no code for a function that it has inlined into every caller."""
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != ENTRY_SYMBOL:
            value.linkage = binding.Linkage.internal
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False
    pass_builder = binding.create_pass_builder(get_target_machine(), options)
    pass_builder.getModulePassManager().run(module, pass_builder)
