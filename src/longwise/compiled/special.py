"""Special functions of SIMD vectors and their derivatives, in forms that are accurate for extreme arguments."""

import math
from typing import Any

import numpy as np
from scipy.special import erfcx

from longwise.compiled.cache import inlined, kernel
from longwise.compiled.elementary import exp, expm1, log, log1p, maximum
from longwise.compiled.simd import SimdVector, reduce_sum, select_less, splat

_LOG_2_PI = math.log(2 * math.pi)
_STIRLING_SHIFT = 12  # for x >= 12, Stirling's series is exact to rounding error
_MILLS_MIDPOINT = 5.0
_MAX_FRACTION_TERMS = 100_000
# With one shape parameter this large, a scaled beta distribution equals its gamma limit to rounding error.
GAMMA_LIMIT_SHAPE = 1e30


def _compute_scaled_mills_ratio(u: Any) -> Any:
    z = _MILLS_MIDPOINT * (1 + u) / (1 - u)
    return (1 + z) * erfcx(z / math.sqrt(2)) * math.sqrt(math.pi / 2)


_MILLS_COEFFICIENTS = tuple(
    map(float, np.polynomial.chebyshev.chebinterpolate(_compute_scaled_mills_ratio, 25)[::-1])
)


@inlined
def absolute(x: SimdVector) -> SimdVector:
    return maximum(x, -x)


@inlined
def compute_logistic(x: SimdVector) -> tuple[SimdVector, SimdVector, SimdVector, SimdVector]:
    """Return p, 1 - p, log p and log(1 - p), where p = 1 / (1 + exp(-x))."""
    odds = exp(-absolute(x))
    max_probability, log_max_probability = 1.0 / (1.0 + odds), -log1p(odds)
    return (
        select_less(x, 0.0, odds * max_probability, max_probability),
        select_less(x, 0.0, max_probability, odds * max_probability),
        log_max_probability + select_less(x, 0.0, x, 0.0),
        log_max_probability - select_less(x, 0.0, 0.0, x),
    )


@inlined
def compute_log1mexp(x: SimdVector) -> tuple[SimdVector, SimdVector]:
    """Return log(1 - exp(x)) and its derivative."""
    probability, complement = exp(x), -expm1(x)
    return select_less(probability, 0.5, log1p(-probability), log(complement)), -probability / complement


@inlined
def compute_stirling_error(x: SimdVector) -> tuple[SimdVector, SimdVector]:
    """Return lgamma(x) - (x - 1/2) log x + x - log(2 pi) / 2 and its derivative, digamma(x) - log x + 1 / (2 x).

    Differences of lgamma suffer cancellation for large arguments, whereas differences of this remainder do not.
    """
    r = 1.0 / select_less(x, _STIRLING_SHIFT, x + _STIRLING_SHIFT, x)
    s = r * r
    value = r * (
        1 / 12 - s * (1 / 360 - s * (1 / 1260 - s * (1 / 1680 - s * (1 / 1188 - s * (691 / 360360)))))
    )
    derivative = -s * (
        1 / 12 - s * (1 / 120 - s * (1 / 252 - s * (1 / 240 - s * (1 / 132 - s * (691 / 32760)))))
    )
    product, product_derivative = splat(1.0), splat(0.0)
    for shift in range(_STIRLING_SHIFT):
        factor = (x + shift) * r
        product, product_derivative = product * factor, product_derivative * factor + product * r
    log_ratio = -log(x * r)
    return (
        value + select_less(x, _STIRLING_SHIFT, (x - 0.5) * log_ratio - _STIRLING_SHIFT - log(product), 0.0),
        derivative
        + select_less(
            x, _STIRLING_SHIFT, log_ratio + 0.5 * _STIRLING_SHIFT * r / x - product_derivative / product, 0.0
        ),
    )


@inlined
def compute_log_rising_factorial(x: SimdVector, n: SimdVector) -> tuple[SimdVector, SimdVector]:
    """Return lgamma(x + n) - lgamma(x) - n log x and its derivative with respect to x."""
    shifted_error, shifted_derivative = compute_stirling_error(x + n)
    base_error, base_derivative = compute_stirling_error(x)
    log_ratio = log1p(n / x)
    value = (x + n - 0.5) * log_ratio - n + (shifted_error - base_error)
    return value, log_ratio - n / x * (1.0 - 0.5 / (x + n)) + (shifted_derivative - base_derivative)


@inlined
def compute_normal_log_tail(z: SimdVector) -> tuple[SimdVector, SimdVector]:
    """Return log P(Z > z) for z >= 0 and its derivative, by a Chebyshev series for Mills's ratio."""
    u = (z - _MILLS_MIDPOINT) / (z + _MILLS_MIDPOINT)
    current, previous = splat(0.0), splat(0.0)
    for coefficient in _MILLS_COEFFICIENTS:
        current, previous = 2.0 * u * current + (coefficient - previous), current
    mills_ratio = (current - u * previous) / (1.0 + z)
    return log(mills_ratio) - 0.5 * (z * z + _LOG_2_PI), -1.0 / mills_ratio


@kernel
def compute_beta_log_tail(
    a: SimdVector, b: SimdVector, t: SimdVector, da: float, db: float
) -> tuple[SimdVector, SimdVector, SimdVector, SimdVector]:
    """Compute a tail of X ~ Beta(a, b), the regularised incomplete beta function, at logit(x) = t + log(a / b).

    Return the side (1 for P(X <= x), -1 for P(X > x)) whose continued fraction converges, the log probability of
    that tail, its derivative with respect to t, and its derivative at fixed t in the direction
    (d log a, d log b) = (da, db).
    """
    side = select_less(t, log1p(1.0 / a) - log1p(1.0 / b), 1.0, -1.0)
    a, b, t = select_less(side, 0.0, b, a), select_less(side, 0.0, a, b), side * t
    dlog_a, dlog_b = select_less(side, 0.0, db, da), select_less(side, 0.0, da, db)
    x0, y0 = a / (a + b), b / (a + b)
    log_x, log_y = _compute_log_ratio(x0, y0, -t), _compute_log_ratio(y0, x0, t)
    x, y = x0 * exp(log_x), y0 * exp(log_y)
    deviation = select_less(t, 0.0, -a * y * expm1(t), b * x * expm1(-t))  # a y - b x

    # The prefactor x^a y^b / B(a, b) is the density of t.
    error_sum, d_error_sum = compute_stirling_error(a + b)
    error_a, d_error_a = compute_stirling_error(a)
    error_b, d_error_b = compute_stirling_error(b)
    log_prefactor = a * log_x + b * log_y + 0.5 * (log(a * y0) - _LOG_2_PI) + error_sum - error_a - error_b
    partial_log_a = a * (log_x + d_error_sum - d_error_a) + y0 * 0.5 + deviation
    partial_log_b = b * (log_y + d_error_sum - d_error_b) + x0 * 0.5 - deviation

    fraction, d_fraction = _evaluate_beta_continued_fraction(a, b, x, y, deviation, dlog_a, dlog_b)
    return (
        side,
        log_prefactor - log(fraction),
        side * fraction,
        dlog_a * partial_log_a + dlog_b * partial_log_b - d_fraction / fraction,
    )


@inlined
def _compute_log_ratio(weight: SimdVector, complement: SimdVector, t: SimdVector) -> SimdVector:
    """Return -log(weight + complement exp(t)), where weight + complement = 1."""
    increment = complement * expm1(t)
    return -select_less(increment, -0.5, log(weight + complement * exp(t)), log1p(increment))


@inlined
def _evaluate_beta_continued_fraction(
    a: SimdVector,
    b: SimdVector,
    x: SimdVector,
    y: SimdVector,
    deviation: SimdVector,
    dlog_a: SimdVector,
    dlog_b: SimdVector,
) -> tuple[SimdVector, SimdVector]:
    """Evaluate the even part of the incomplete beta function's continued fraction, by Steed's method.

    Using `deviation` = a y - b x avoids cancellation for large a. The prefix d denotes a derivative in the
    direction (dlog_a, dlog_b). Return the fraction and its derivative.
    """
    da, db, dx = a * dlog_a, b * dlog_b, x * y * (dlog_a - dlog_b)
    d_deviation = deviation * (dlog_a * y + dlog_b * x)
    fraction = a / (a + 1.0) * (deviation + 1.0)
    d_fraction = fraction * dlog_a / (a + 1.0) + a / (a + 1.0) * d_deviation
    inverse, d_inverse, multiplier, d_multiplier = splat(0.0), splat(0.0), splat(1.0), splat(0.0)
    for m in range(1, _MAX_FRACTION_TERMS):
        lower_reciprocal, upper_reciprocal = 1.0 / (a + (2 * m - 1)), 1.0 / (a + (2 * m + 1))
        even_factor = m * (b - m) * x * lower_reciprocal
        d_even_factor = m * (db * x + (b - m) * dx) * lower_reciprocal - even_factor * da * lower_reciprocal
        lower_ratio, shape_sum = (a + (m - 1)) * lower_reciprocal, a + b + (m - 1)
        odd_factor = lower_ratio * shape_sum * x
        d_odd_factor = m * da * lower_reciprocal * lower_reciprocal * shape_sum * x + lower_ratio * (
            (da + db) * x + shape_sum * dx
        )
        numerator, d_numerator = (
            even_factor * odd_factor,
            d_even_factor * odd_factor + even_factor * d_odd_factor,
        )
        upper_ratio, shifted_deviation = (a + m) * upper_reciprocal, deviation + 1.0 + m * (1.0 + y)
        denominator = m + even_factor + upper_ratio * shifted_deviation
        d_denominator = (
            d_even_factor
            + (m + 1) * da * upper_reciprocal * upper_reciprocal * shifted_deviation
            + upper_ratio * (d_deviation - m * dx)
        )

        d_divisor = d_denominator + d_numerator * inverse + numerator * d_inverse
        inverse = 1.0 / (denominator + numerator * inverse)
        d_inverse = -inverse * inverse * d_divisor
        increment = numerator * inverse * multiplier
        d_increment = (
            d_numerator * inverse + numerator * d_inverse
        ) * multiplier + numerator * inverse * d_multiplier
        multiplier, d_multiplier = -inverse * increment, -(d_inverse * increment + inverse * d_increment)
        fraction, d_fraction = fraction + increment, d_fraction + d_increment
        if not reduce_sum(
            select_less(1e-16 * fraction, absolute(increment) + absolute(d_increment), 1.0, 0.0)
        ):
            return fraction, d_fraction
    return splat(math.nan), d_fraction
