"""Translates a function and the kernels that it calls to unoptimised LLVM IR, each once for its argument types.

Numba's own libraries optimise every function and generate machine code for it, and repeat both in each caller.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from llvmlite import binding
from numba.core import cgutils, compiler, imputils, typed_passes, untyped_passes
from numba.core.codegen import CPUCodeLibrary
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target

from longwise.compiled.codegen.registration import implement
from longwise.compiled.declarations import KERNELS

_REGISTERED_KERNELS: set[Callable[..., Any]] = set()
# Numba's default pipeline, less the passes for arrays, closures, `with` statements and inlining of Numba's IR.
_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.DeadBranchPrune,
    untyped_passes.GenericRewrites,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.IRLegalization,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class _Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = PassManager("longwise")
        for compiler_pass in _PASSES:
            manager.add_pass(compiler_pass)
        manager.finalize()
        return [manager]


class IrLibrary(CPUCodeLibrary):
    """Collects the LLVM IR of one function, and the libraries that it calls."""

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.modules: list[Any] = []
        self.dependencies: list[Any] = []

    def add_ir_module(self, ir_module: Any) -> None:
        self.modules.append(binding.parse_assembly(cgutils.normalize_ir_text(str(ir_module))))

    def add_linking_library(self, library: Any) -> None:
        self.dependencies.append(library)


def lower_function(
    function: Callable[..., Any],
    argument_types: tuple[Any, ...],
    return_type: Any = None,
    *,
    is_inlined: bool,
) -> Any:
    """Return Numba's `CompileResult`, whose library is an `IrLibrary`."""
    flags = compiler.Flags()
    options = {"nopython": True, "error_model": "numpy", "_nrt": False, "forceinline": is_inlined}
    cpu_target.options.parse_as_flags(flags, options)
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    return compiler.compile_extra(
        cpu_target.typing_context,
        cpu_target.target_context,
        function,
        argument_types,
        return_type,
        flags,
        locals={},
        library=IrLibrary(function.__qualname__),
        pipeline_class=_Pipeline,
    )


def _define_kernel(function: Callable[..., Any], *argument_types: Any) -> tuple[Any, Callable[..., Any]]:
    result = lower_function(function, argument_types, is_inlined=KERNELS[function].is_inlined)

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        context.add_linking_libs([result.library])
        return imputils.user_function(result.fndesc, ())(context, builder, signature, values)

    return result.signature, emit_code


def register_kernels() -> None:
    """Register with Numba the kernels that were declared since the last call."""
    for function in KERNELS.copy().keys() - _REGISTERED_KERNELS:
        implement(function)(partial(_define_kernel, function))
        _REGISTERED_KERNELS.add(function)


@cache
def _parse_library(library: Any) -> Any:
    return binding.parse_assembly(library.get_llvm_str())


def link_libraries(root: IrLibrary) -> Any:
    """Return one LLVM module with the IR of `root` and of everything that it calls."""
    linked_module, libraries = binding.parse_assembly(str(root.create_ir_module(root.name))), [root]
    for library in libraries:  # grows
        if isinstance(library, IrLibrary):
            libraries += [item for item in dict.fromkeys(library.dependencies) if item not in libraries]
        for module in library.modules if isinstance(library, IrLibrary) else [_parse_library(library)]:
            linked_module.link_in(module, preserve=True)
    return linked_module
