"""Elementary functions of SIMD vectors, accurate to a few ULPs. LLVM's would call libm once for each lane."""

import math

from longwise.compiled.cache import inlined
from longwise.compiled.simd import SimdVector, get_exponent_field, select_less, shift_into_exponent, widen

_LOG2_E, _SQRT_2 = 1 / math.log(2), math.sqrt(2)
# log 2 in two parts, the first with enough trailing zeros that its product with an exponent is exact.
_LOG_2_HIGH, _LOG_2_LOW = 0.6931471803691238, 1.9082149292705877e-10
# Adding this constant rounds to an integer k, and leaves the biased exponent k + 1023 in the lowest bits.
_ROUNDING_BIAS = 1.5 * 2.0**52 + 1023
_EXPONENT_LIMIT = 700.0


@inlined
def _decompose_exp(x: SimdVector) -> tuple[SimdVector, SimdVector]:
    """Return 2^k and exp(r) - 1, where x = k log 2 + r."""
    x = widen(x)
    clamped = select_less(
        _EXPONENT_LIMIT, x, _EXPONENT_LIMIT, select_less(x, -_EXPONENT_LIMIT, -_EXPONENT_LIMIT, x)
    )
    biased_exponent = clamped * _LOG2_E + _ROUNDING_BIAS
    k = biased_exponent - _ROUNDING_BIAS
    r = (clamped - k * _LOG_2_HIGH) - k * _LOG_2_LOW
    r2 = r * r
    even_terms = 1 / 2 + r2 * (
        1 / 24 + r2 * (1 / 720 + r2 * (1 / 40320 + r2 * (1 / 3628800 + r2 * (1 / 479001600))))
    )
    odd_terms = 1 / 6 + r2 * (
        1 / 120 + r2 * (1 / 5040 + r2 * (1 / 362880 + r2 * (1 / 39916800 + r2 * (1 / 6227020800))))
    )
    return select_less(x, -_EXPONENT_LIMIT, 0.0, shift_into_exponent(biased_exponent)), r + r2 * (
        even_terms + r * odd_terms
    )


@inlined
def exp(x: SimdVector) -> SimdVector:
    """Return exactly 0 for x < -700 and exp(700) for x > 700, so that a lane with weight 0 stays finite."""
    power_of_two, expm1_remainder = _decompose_exp(x)
    return power_of_two + power_of_two * expm1_remainder


@inlined
def expm1(x: SimdVector) -> SimdVector:
    power_of_two, expm1_remainder = _decompose_exp(x)
    return (power_of_two - 1.0) + power_of_two * expm1_remainder


@inlined
def log(x: SimdVector) -> SimdVector:
    """Return NaN unless 1e-305 < x < 1e305."""
    x = widen(x)
    k = get_exponent_field(x * _SQRT_2) - 1023.0
    mantissa = x * shift_into_exponent(_ROUNDING_BIAS - k)
    s = (mantissa - 1.0) / (mantissa + 1.0)  # log(mantissa) = 2 atanh(s), and |s| < 0.172
    s2 = s * s
    s4 = s2 * s2
    odd_powers = 2 / 3 + s4 * (2 / 7 + s4 * (2 / 11 + s4 * (2 / 15 + s4 * (2 / 19))))
    even_powers = 2 / 5 + s4 * (2 / 9 + s4 * (2 / 13 + s4 * (2 / 17 + s4 * (2 / 21))))
    result = k * _LOG_2_HIGH + (2.0 * s + (k * _LOG_2_LOW + s * s2 * (odd_powers + s2 * even_powers)))
    return select_less(1e-305, x, select_less(x, 1e305, result, math.nan), math.nan)


@inlined
def log1p(x: SimdVector) -> SimdVector:
    one_plus_x = 1.0 + x
    return log(one_plus_x) + (x - (one_plus_x - 1.0)) / one_plus_x


@inlined
def maximum(x: SimdVector, y: SimdVector) -> SimdVector:
    return select_less(x, y, y, x)
