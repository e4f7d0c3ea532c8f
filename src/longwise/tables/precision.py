"""Convert numbers stored in less than double precision to their shortest decimal values."""

import math

import numpy as np

from longwise.arrays import FloatArray

_MAX_EXACT_INTEGER = 2.0**31  # a smaller integer may be an id or a count, and is never rounded


def widen_floats(values: np.ndarray) -> FloatArray:
    """Convert float16 or float32 `values` to the shortest decimals that round to them: 0.1, not 0.100000001."""
    distinct_values, indices = np.unique(values, return_inverse=True)
    exact_values = distinct_values.astype(np.float64)
    is_integer = (exact_values == np.round(exact_values)) & (np.abs(exact_values) < _MAX_EXACT_INTEGER)
    return np.where(is_integer, exact_values, distinct_values.astype(str).astype(np.float64))[indices]


def widen_truncated(values: FloatArray, byte_count: int, *, is_ibm: bool) -> FloatArray:
    """Convert SAS numbers of `byte_count` bytes to the shortest decimals that truncate to them.

    SAS drops the trailing bytes of an IEEE double, or of an IBM hexadecimal one in a transport file.
    """

    def restore_decimal(value: float) -> float:
        if not math.isfinite(value) or value.is_integer():
            return value
        exponent = math.frexp(value)[1]
        last_bit = (
            4 * math.ceil(exponent / 4) - 8 * byte_count + 8 if is_ibm else exponent - 8 * byte_count + 11
        )
        decimals = (float(f"{value:.{digit_count}e}") for digit_count in range(17))
        return next(
            (decimal for decimal in decimals if 0 <= abs(decimal) - abs(value) < math.ldexp(1, last_bit)),
            value,
        )

    distinct_values, indices = np.unique(values, return_inverse=True)
    return np.array([restore_decimal(value) for value in distinct_values.tolist()], np.float64)[indices]
