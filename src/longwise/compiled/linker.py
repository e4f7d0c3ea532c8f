"""Links object code into this process with LLVM's ORC JIT, which raises an error for an undefined symbol."""

import os
from functools import cache
from itertools import count
from typing import Any

from llvmlite import binding

from longwise.compiled import checks

ENTRY_SYMBOL = "longwise_entry"
# Windows has no JITLink. Its linker makes no stubs for distant symbols, so it needs the large code model.
_HAS_JIT_LINK = os.name != "nt"
# Machine code is unloaded with its resource tracker, and structs hold only addresses.
_RESOURCE_TRACKERS: list[Any] = []
_LIBRARY_NAMES = map(str, count())


@cache
def get_cpu_description() -> tuple[str, str, str]:
    """Return the target triple, CPU name and feature flags that code is generated for."""
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot read them on every platform, and then infers them from the CPU name
        features = ""
    return binding.get_process_triple(), binding.get_host_cpu_name(), features


@cache
def get_target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple, cpu_name, features = get_cpu_description()
    reloc, codemodel = ("pic", "small") if _HAS_JIT_LINK else ("static", "jitdefault")
    return binding.Target.from_triple(triple).create_target_machine(
        cpu_name, features, opt=3, reloc=reloc, codemodel=codemodel, jit=True
    )


@cache
def _get_jit() -> Any:
    return binding.create_lljit_compiler(
        get_target_machine(), use_jit_link=_HAS_JIT_LINK, suppress_errors=True
    )


def link_object_code(object_code: bytes) -> int:
    """Return the address of `ENTRY_SYMBOL`. Raise RuntimeError if a symbol is undefined."""
    builder = binding.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    for name, address in checks.get_runtime_symbols().items():
        builder.import_symbol(name, address)
    _RESOURCE_TRACKERS.append(builder.export_symbol(ENTRY_SYMBOL).link(_get_jit(), next(_LIBRARY_NAMES)))
    return int(_RESOURCE_TRACKERS[-1][ENTRY_SYMBOL])
