"""The checked build: with LONGWISE_CHECKED=1, every memory access and indirect call is verified at run time.

A pointer to an array carries a tag in its unused high bits, which indexes a table of bounds. Pointer arithmetic
preserves the tag, so an access is checked against the array that the pointer came from. Compiled code cannot
raise: a violation is recorded, the access or call is skipped, and `raise_violation` raises it in Python.
"""

import ctypes
import os
import weakref
from collections import deque
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

IS_ENABLED = os.environ.get("LONGWISE_CHECKED") == "1"

_TAG_SHIFT, _TAG_COUNT = 48, 2**15
_ADDRESS_MASK = (1 << _TAG_SHIFT) - 1
_NULL_PAGE_BYTES = 1 << 16
# The table has (start, end) for each tag. Tag 0 is untagged memory, so its slots hold the last violation.
_VIOLATION_SIZE, _VIOLATION_OFFSET = 0, 1
_SCRATCH_INDEX, _SCRATCH_WORDS = 2 * _TAG_COUNT, 32

_table = np.zeros(_SCRATCH_INDEX + _SCRATCH_WORDS if IS_ENABLED else 0, np.int64)
_free_tags = deque(range(1, _TAG_COUNT if IS_ENABLED else 0))
_tags: dict[int, int] = {}  # by the id of a live array
_signatures: dict[int, tuple[str, list[str]]] = {}  # the name and argument types, by address
_call_errors: deque[str] = deque(maxlen=1)


def get_pointer(array: np.ndarray) -> int:
    """Return the address of `array` for compiled code, tagged in the checked build."""
    address = array.ctypes.data
    if not IS_ENABLED:
        return address
    if id(array) not in _tags:
        tag = _tags[id(array)] = _free_tags.popleft()
        _table[2 * tag : 2 * tag + 2] = address, address + array.nbytes
        weakref.finalize(array, _release_tag, id(array))
    return _tags[id(array)] << _TAG_SHIFT | address


def _release_tag(array_id: int) -> None:
    """Empty bounds make a use after free a violation too, until the tag is reused."""
    tag = _tags.pop(array_id)
    _table[2 * tag + 1] = _table[2 * tag]
    _free_tags.append(tag)


def register_signature(address: int, name: str, argument_types: Sequence[Any]) -> None:
    _signatures[address] = name, list(map(format_type, argument_types))


def format_type(value_type: Any) -> str:
    """A struct has the same layout in both precisions, so its class alone identifies it."""
    name = str(value_type)
    return name.partition("[")[0] if _is_struct_name(name) else name


def raise_violation(name: str) -> None:
    """Raise any violation recorded since the last call. `name` is the function that Python called."""
    size, offset = _table[_VIOLATION_SIZE], _table[_VIOLATION_OFFSET]
    _table[_VIOLATION_SIZE] = 0
    if _call_errors:
        raise TypeError(f"In {name}: {_call_errors.pop()}")
    if size:
        raise IndexError(f"In {name}: an access of {size} bytes at byte offset {offset} is out of bounds.")


def _resolve_pointer(table: Any, table_address: int, pointer: int, size: int) -> int:
    """Return the untagged address, or that of scratch memory if `size` bytes there are out of bounds."""
    tag, address = pointer >> _TAG_SHIFT, pointer & _ADDRESS_MASK
    if tag == 0 and address >= _NULL_PAGE_BYTES:
        return address
    if tag > 0 and table[2 * tag] <= address and address + size <= table[2 * tag + 1]:
        return address
    table[_VIOLATION_SIZE], table[_VIOLATION_OFFSET] = size, address - (table[2 * tag] if tag > 0 else 0)
    return table_address + 8 * _SCRATCH_INDEX


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)
def _verify_call(address: int, description: bytes) -> bool:
    """An int is accepted for a struct, as an opaque handle. Only a C library's functions are unregistered."""
    if not address:
        _call_errors.append("a null function pointer was called.")
        return False
    actual_types = description.decode().split(";")
    name, expected_types = _signatures.get(address, ("", actual_types))
    is_valid = len(actual_types) == len(expected_types) and all(
        actual_type == expected_type or (actual_type == "int64" and _is_struct_name(expected_type))
        for actual_type, expected_type in zip(actual_types, expected_types, strict=True)
    )
    if not is_valid:
        _call_errors.append(
            f"{name} takes ({', '.join(expected_types)}), but was called with ({', '.join(actual_types)})."
        )
    return is_valid


def _is_struct_name(type_name: str) -> bool:
    return type_name.startswith("longwise.") and not type_name.startswith("longwise.Pointer[")


@cache
def _compile_resolver() -> Any:
    """The result is cached to keep the machine code alive."""
    import numba

    signature = numba.int64(numba.types.CPointer(numba.int64), numba.int64, numba.int64, numba.int64)
    return numba.cfunc(signature)(_resolve_pointer)


def get_runtime_symbols() -> dict[str, Any]:
    """Return the address of each symbol that checked code refers to."""
    if not IS_ENABLED:
        return {}
    return {
        "longwise_bounds": _table.ctypes.data,
        "longwise_resolve_pointer": _compile_resolver().address,
        "longwise_verify_call": ctypes.cast(_verify_call, ctypes.c_void_p).value,
    }
