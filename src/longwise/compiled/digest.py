"""A digest of everything that determines a compiled function's machine code.

It is computed from the loaded objects that the function refers to, as Numba's compilation is. So it is unaffected
by files that change under a running process, and by edits to anything that the function does not use.
"""

import hashlib
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numpy as np

from longwise.compiled import checks
from longwise.compiled.declarations import KERNELS
from longwise.compiled.descriptors import PointerDescriptor, StructDescriptor, TypeDescriptor
from longwise.compiled.linker import get_cpu_description

DIGEST_LENGTH = 20
# These modules define the types, operators and compiler passes, which no function refers to by name.
_COMPILER_SOURCES = [
    path.read_bytes()
    for pattern in ("codegen/*.py", "checks.py", "descriptors.py", "digest.py", "linker.py", "simd.py")
    for path in sorted(Path(__file__).parent.glob(pattern))
]


@cache
def _get_versions() -> tuple[str, ...]:
    return version("numba"), llvmlite.__version__, np.__version__, sys.implementation.cache_tag


def compute_digest(function: Callable[..., Any], argument_types: Sequence[TypeDescriptor]) -> str:
    """Return the digest of `function`, compiled for `argument_types` on this machine."""
    parts = [_get_versions(), get_cpu_description(), checks.IS_ENABLED]
    parts += [_describe_value(argument_types, {}), _describe_function(function, {})]
    return hashlib.sha256(b"\0".join([*_COMPILER_SOURCES, repr(parts).encode()])).hexdigest()[:DIGEST_LENGTH]


def _describe_value(value: Any, visited: dict[Any, int]) -> Any:
    """Return nested lists and strings that determine `value`, and are equal from one process to the next."""
    match value:
        case FunctionType() if value in KERNELS:
            return _describe_function(value, visited)
        case CodeType():
            layout = value.co_names, value.co_varnames, value.co_freevars, value.co_argcount
            return [value.co_qualname, value.co_code, layout, _describe_value(value.co_consts, visited)]
        case tuple() | list():
            return [getattr(value, "_fields", ()), *(_describe_value(item, visited) for item in value)]
        case frozenset():
            return sorted(map(repr, value))
        case np.ndarray():
            return [str(value.dtype), value.shape, value.tobytes()]
        case StructDescriptor():
            return [value.name, _describe_value(list(value.fields.items()), visited)]
        case PointerDescriptor():
            return ["pointer", _describe_value(value.element, visited)]
        case _ if hasattr(value, "__name__"):  # a module, an intrinsic or a library's function
            return [getattr(value, "__module__", None), value.__name__]
        case _ if (
            vars(object)["__repr__"] is type(value).__repr__
        ):  # a global that only shares an attribute's name
            return type(value).__name__
        case _:
            return repr(value)


def _describe_function(function: Any, visited: dict[Any, int]) -> Any:
    if function in visited:
        return visited[function]
    visited[function] = len(visited)
    names = dict.fromkeys(_iterate_names(function.__code__))
    referents = [cell.cell_contents for cell in function.__closure__ or ()]
    referents += [function.__globals__.get(name) for name in names]
    for referent in referents:  # grows, so that `package.module.name` is followed
        # NumPy's attributes depend on what has been imported, and its version determines them.
        if isinstance(referent, ModuleType) and referent is not np:
            attributes = [vars(referent).get(name) for name in names]
            referents += [
                item
                for item in attributes
                if not (isinstance(item, ModuleType) and id(item) in map(id, referents))
            ]
    parts = function.__module__, function.__code__, function.__defaults__, referents
    return [KERNELS.get(function), _describe_value(parts, visited)]


def _iterate_names(code: CodeType) -> Iterator[str]:
    """Yield the names of the globals and attributes that `code` and its nested functions use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)
