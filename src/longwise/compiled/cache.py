"""Compiled functions, with an on-disk cache of object code that is never stale.

Each `CompiledFunction` is cached in a directory that is named by a digest of all its inputs. Only a cache miss
imports Numba, which takes longer than a small model takes to fit.
"""

import ctypes
import hashlib
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np
import platformdirs

from longwise.compiled import checks
from longwise.compiled.declarations import inlined, kernel
from longwise.compiled.descriptors import (
    FLOAT32_VECTOR,
    FLOAT64_VECTOR,
    PointerDescriptor,
    StructDescriptor,
    TypeDescriptor,
    VectorDescriptor,
)
from longwise.compiled.digest import compute_digest
from longwise.compiled.linker import link_object_code
from longwise.compiled.memory import Struct, describe_type
from longwise.compiled.pruning import prune_cache

__all__ = [
    "CompiledFunction",
    "get_cache_directory",
    "inlined",
    "is_cache_empty",
    "kernel",
    "register_compile_callback",
]

_OBJECT_FILE_NAME = "function.o"
_CHECKSUM_BYTES = 32
_COMPILE_LOCK = threading.RLock()
_COMPILE_CALLBACKS: list[Callable[[], None]] = []


class CompiledFunction:
    """A function that is compiled on first use, for its annotated types. It returns a float and releases the GIL.

    Python calls it with structs, arrays and scalars. Compiled code passes its `address` to `call_indirect`.
    """

    def __init__(self, function: Callable[..., float]) -> None:
        self._function, self._precision = function, FLOAT64_VECTOR
        hints = get_type_hints(function, include_extras=True)
        self._annotations = [hint for name, hint in hints.items() if name != "return"]

    def _describe_arguments(self, precision: VectorDescriptor) -> list[TypeDescriptor]:
        return [describe_type(annotation, precision) for annotation in self._annotations]

    @cached_property
    def single_precision(self) -> CompiledFunction:
        """The same function, compiled with float32 SIMD vectors."""
        if self._describe_arguments(FLOAT32_VECTOR) == self._describe_arguments(self._precision):
            return self
        float32_function = CompiledFunction(self._function)
        float32_function._precision = FLOAT32_VECTOR
        return float32_function

    @property
    def digest(self) -> str:
        return compute_digest(self._function, self._describe_arguments(self._precision))

    @cached_property
    def address(self) -> int:
        with _COMPILE_LOCK:
            address = self._load_or_compile()
        checks.register_signature(
            address, self._function.__qualname__, self._describe_arguments(self._precision)
        )
        return address

    def _load_or_compile(self) -> int:
        directory = get_cache_directory() / self.digest
        if object_code := _read_object_code(directory):
            with suppress(RuntimeError):  # a symbol that the C library of another host defined
                return link_object_code(object_code)
        for callback in _COMPILE_CALLBACKS:
            callback()
        object_code = self._compile_object_code()
        with suppress(OSError):  # a read-only directory, or a full disk
            _write_object_code(directory, object_code)
            _prune_cache_once(directory.parent)
        return link_object_code(object_code)

    def _compile_object_code(self) -> bytes:
        from longwise.compiled.codegen.compiler import compile_object_code

        return compile_object_code(self._function, self._describe_arguments(self._precision))

    @cached_property
    def _ctypes_function(self) -> Callable[..., float]:
        scalar_ctypes: dict[type, Any] = {float: ctypes.c_double, int: ctypes.c_int64, bool: ctypes.c_int64}
        arguments = [scalar_ctypes.get(annotation, ctypes.c_void_p) for annotation in self._annotations]
        return ctypes.CFUNCTYPE(ctypes.c_double, *arguments)(self.address)

    def bind_arguments(self, *arguments: Any) -> Callable[..., float]:
        """As `partial(self, *arguments)`, but convert them once. The caller must keep them alive."""
        if checks.IS_ENABLED:
            return partial(self, *arguments)
        return partial(self._ctypes_function, *map(_to_c_argument, arguments))

    def __call__(self, *arguments: Any) -> float:
        if not checks.IS_ENABLED:
            return self._ctypes_function(*map(_to_c_argument, arguments))
        name, expected_types = self._function.__qualname__, self._describe_arguments(self._precision)
        if len(arguments) != len(expected_types):
            raise TypeError(f"{name} takes {len(expected_types)} arguments, not {len(arguments)}.")
        for index, (value, expected) in enumerate(zip(arguments, expected_types, strict=True)):
            if not _has_type(value, expected, self._precision):
                actual = getattr(value, "dtype", type(value).__name__)
                raise TypeError(
                    f"Argument {index} of {name} must be {expected} (if an array, contiguous), not {actual}."
                )
        result = self._ctypes_function(*map(_to_c_argument, arguments))
        checks.raise_violation(name)
        return result


def _has_type(value: Any, expected: TypeDescriptor, precision: VectorDescriptor) -> bool:
    """Whether `value` can be passed as the type `expected`. Numbers are verified by ctypes."""
    if isinstance(expected, StructDescriptor):
        return isinstance(value, Struct) and describe_type(type(value), precision) == expected
    if not isinstance(expected, PointerDescriptor):
        return True
    scalar_type = (
        expected.element.scalar_type if isinstance(expected.element, VectorDescriptor) else expected.element
    )
    return isinstance(value, np.ndarray) and value.flags.c_contiguous and value.dtype.name == str(scalar_type)


def _to_c_argument(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return checks.get_pointer(value)
    return value.address if isinstance(value, Struct) else value


@contextmanager
def register_compile_callback(callback: Callable[[], None]) -> Iterator[None]:
    """Within the context, call `callback` before each compilation."""
    _COMPILE_CALLBACKS.append(callback)
    try:
        yield
    finally:
        _COMPILE_CALLBACKS.remove(callback)


def get_cache_directory() -> Path:
    return Path(os.environ.get("LONGWISE_CACHE") or platformdirs.user_cache_dir("longwise"))


def is_cache_empty() -> bool:
    return not any(get_cache_directory().glob(f"*/{_OBJECT_FILE_NAME}"))


def _read_object_code(directory: Path) -> bytes | None:
    """Return None if the file is missing or corrupt. Update the modification time, by which `directory` is pruned."""
    try:
        contents = (directory / _OBJECT_FILE_NAME).read_bytes()
    except OSError:
        return None
    with suppress(OSError):  # a read-only cache is still read
        os.utime(directory)
    object_code, checksum = contents[:-_CHECKSUM_BYTES], contents[-_CHECKSUM_BYTES:]
    return object_code if hashlib.sha256(object_code).digest() == checksum else None


def _write_object_code(directory: Path, object_code: bytes) -> None:
    """Write `object_code` and its checksum atomically, since processes share the cache."""
    directory.mkdir(parents=True, exist_ok=True)
    temporary_path = directory / f"{uuid.uuid4().hex}.o"
    temporary_path.write_bytes(object_code + hashlib.sha256(object_code).digest())
    temporary_path.replace(directory / _OBJECT_FILE_NAME)


_prune_cache_once = cache(prune_cache)
