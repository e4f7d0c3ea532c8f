"""Forward-mode differentiation of NumPy code: an array together with its derivative in one direction."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy.special import expit, ndtr

# For each ufunc, the partial derivative in each input, as a function of the result and the inputs.
_PARTIALS: dict[Any, tuple[Callable[..., Any], ...]] = {
    np.positive: (lambda result, x: 1.0,),
    np.negative: (lambda result, x: -1.0,),
    np.exp: (lambda result, x: result,),
    np.expm1: (lambda result, x: np.exp(x),),
    np.log: (lambda result, x: 1 / x,),
    np.log1p: (lambda result, x: 1 / (1 + x),),
    np.log2: (lambda result, x: 1 / (x * np.log(2)),),
    np.log10: (lambda result, x: 1 / (x * np.log(10)),),
    np.sin: (lambda result, x: np.cos(x),),
    np.cos: (lambda result, x: -np.sin(x),),
    np.sqrt: (lambda result, x: 0.5 / result,),
    expit: (lambda result, x: result * expit(-x),),
    ndtr: (lambda result, x: np.exp(-x * x / 2) / np.sqrt(2 * np.pi),),
    np.add: (lambda result, x, y: 1.0, lambda result, x, y: 1.0),
    np.subtract: (lambda result, x, y: 1.0, lambda result, x, y: -1.0),
    np.multiply: (lambda result, x, y: y, lambda result, x, y: x),
    np.divide: (lambda result, x, y: np.divide(1, y), lambda result, x, y: -result / y),
    np.power: (
        lambda result, x, y: np.where(y == 0, 0.0, y * np.power(x, y - 1.0)),
        lambda result, x, y: np.where(result == 0, 0.0, result * np.log(x)),
    ),
    np.maximum: (lambda result, x, y: x >= y, lambda result, x, y: x < y),
    np.mod: (lambda result, x, y: 1.0, lambda result, x, y: -np.floor_divide(x, y)),
    np.logaddexp: (lambda result, x, y: expit(x - y), lambda result, x, y: expit(y - x)),
}


class Dual(NDArrayOperatorsMixin):
    """Supports the ufuncs of `_PARTIALS`, `abs`, comparisons, `np.where` and `np.broadcast_arrays`."""

    def __init__(self, value: Any, tangent: Any) -> None:
        self.value, self.tangent = np.broadcast_arrays(value, tangent)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        values = [get_value(operand) for operand in inputs]
        result = ufunc(*values)
        if result.dtype == bool:
            return result
        if ufunc is np.absolute:  # At 0 this is the right-hand derivative.
            signed = np.sign(self.value) * self.tangent
            return Dual(result, np.where(self.value == 0, np.abs(self.tangent), signed))
        with np.errstate(all="ignore"):  # A constant input contributes 0, even with an infinite partial.
            tangent = sum(
                np.where(operand.tangent == 0, 0.0, partial(result, *values) * operand.tangent)
                for operand, partial in zip(inputs, _PARTIALS[ufunc], strict=True)
                if isinstance(operand, Dual)
            )
        return Dual(result, tangent)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        values, tangents = map(get_value, arguments), map(get_tangent, arguments)
        if function is np.where:
            condition = arguments[0]
            return Dual(np.where(*values), np.where(condition, *list(tangents)[1:]))
        if function is np.broadcast_arrays:
            return list(map(Dual, np.broadcast_arrays(*values), tangents, strict=True))
        return NotImplemented


def get_value(operand: Any) -> Any:
    return operand.value if isinstance(operand, Dual) else operand


def get_tangent(operand: Any) -> Any:
    """Return the derivative, which is 0 for a plain array."""
    return operand.tangent if isinstance(operand, Dual) else np.zeros(np.shape(operand))


def map_linear(function: Callable[[Any], Any], operand: Any) -> Any:
    """Apply a linear `function` to a plain array, or to both parts of a `Dual`."""
    if isinstance(operand, Dual):
        return Dual(function(operand.value), function(operand.tangent))
    return function(operand)
