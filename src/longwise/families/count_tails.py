"""The distribution function of a count at a small bound, as a finite sum.

It is several times faster than the continued fraction of the incomplete beta function, which serves all other bounds.
"""

from typing import NamedTuple

from longwise.compiled.cache import inlined
from longwise.compiled.elementary import log
from longwise.compiled.simd import SimdVector, reduce_sum, select_less, splat
from longwise.families.terms import LikelihoodTerm, make_term

_MAX_BOUND, _TERMS_PER_CHECK = 128, 4
# The upper tail is the sum's complement, so its relative error is about 1e-15 over its size.
_MIN_UPPER_TAIL = 1e-4


class CountRecurrence(NamedTuple):
    """P(k + 1) / P(k) = (intercept + slope k) / (k + 1). A prefix d denotes the derivative by the first parameter."""

    log_zero_probability: SimdVector
    intercept: SimdVector
    slope: SimdVector
    d_log_zero_probability: SimdVector
    d_intercept: SimdVector
    d_slope: SimdVector


@inlined
def sum_lower_tail(y: SimdVector, recurrence: CountRecurrence) -> tuple[bool, LikelihoodTerm]:
    """Return whether both tails are accurate in every lane where `y` is not NaN, and log P(Y <= y)."""
    term, d_term, total, d_total, last_term = splat(1.0), splat(0.0), splat(1.0), splat(0.0), splat(1.0)
    is_small = not reduce_sum(select_less(_MAX_BOUND, y, 1.0, select_less(y, 0.0, 1.0, 0.0)))
    start = 0
    while is_small and reduce_sum(select_less(start, y, 1.0, 0.0)):
        for k in range(start, start + _TERMS_PER_CHECK):
            reciprocal = 1.0 / (k + 1)
            ratio = select_less(k, y, (recurrence.intercept + recurrence.slope * k) * reciprocal, 0.0)
            d_ratio = select_less(k, y, (recurrence.d_intercept + recurrence.d_slope * k) * reciprocal, 0.0)
            term, d_term = term * ratio, d_term * ratio + term * d_ratio
            total, d_total, last_term = total + term, d_total + d_term, select_less(k, y, term, last_term)
        start += _TERMS_PER_CHECK
    log_tail = recurrence.log_zero_probability + log(total)
    # At y = 0 there is no cancellation. An overflow makes `log_tail` NaN.
    is_inaccurate = select_less(0.0, y, select_less(log_tail, -_MIN_UPPER_TAIL, 0.0, 1.0), 0.0)
    # Under a log link, the derivative of P(Y <= y) by eta is -(y + 1) P(y + 1).
    partial_eta = -last_term / total * (recurrence.intercept + recurrence.slope * y)
    return is_small and not reduce_sum(is_inaccurate), make_term(
        log_tail, partial_eta, recurrence.d_log_zero_probability + d_total / total, 0.0
    )
