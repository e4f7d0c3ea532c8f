"""Declares the functions that compiled code can call, without importing Numba."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple


class KernelOptions(NamedTuple):
    is_inlined: bool


# Filled in by the decorators `kernel` and `inlined`.
KERNELS: dict[Callable[..., Any], KernelOptions] = {}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Register `function` as callable from compiled code only."""
    KERNELS[function] = KernelOptions(is_inlined=False)
    return function


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Register `function` as a kernel that is always inlined into its callers."""
    KERNELS[function] = KernelOptions(is_inlined=True)
    return function


def intrinsic(declaration: Callable[..., Any]) -> Any:
    """Declare a function whose typing and LLVM IR are defined in `codegen`, with `implement`."""

    @wraps(declaration)
    def raise_error(*_: Any) -> None:
        raise TypeError(f"{declaration.__name__} can be called only from compiled code.")

    return raise_error
