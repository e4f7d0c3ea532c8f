"""Censoring and truncation in compiled code, for any family that defines a log tail function."""

import math
from collections.abc import Callable

from longwise.compiled.cache import inlined, kernel
from longwise.compiled.simd import SimdVector, reduce_sum, select_less, splat
from longwise.compiled.special import absolute, compute_log1mexp
from longwise.families.buffers import LikelihoodBuffers
from longwise.families.terms import (
    KernelSignature,
    LikelihoodArguments,
    LikelihoodTerm,
    LogDensityFunction,
    LogTailFunction,
    accumulate_parameter_gradient,
    apply_weight,
    load_arguments,
    load_parameters,
    make_constant_term,
    select_term,
    store_predictor_gradients,
)

IntervalProbabilityFunction = Callable[
    [LogTailFunction, SimdVector, SimdVector, LikelihoodArguments], LikelihoodTerm
]


@inlined
def add_terms(left: LikelihoodTerm, sign: float, right: LikelihoodTerm) -> LikelihoodTerm:
    return LikelihoodTerm(
        left.value + sign * right.value,
        left.eta + sign * right.eta,
        left.zero_eta + sign * right.zero_eta,
        left.first_parameter + sign * right.first_parameter,
        left.second_parameter + sign * right.second_parameter,
    )


@inlined
def compute_complement(log_probability: LikelihoodTerm) -> LikelihoodTerm:
    value, derivative = compute_log1mexp(log_probability.value)
    return LikelihoodTerm(
        value,
        derivative * log_probability.eta,
        derivative * log_probability.zero_eta,
        derivative * log_probability.first_parameter,
        derivative * log_probability.second_parameter,
    )


@inlined
def _compute_finite_tails(
    log_tail_function: LogTailFunction, y: SimdVector, arguments: LikelihoodArguments
) -> tuple[LikelihoodTerm, LikelihoodTerm]:
    """Return log P(Y <= y) and log P(Y > y) for finite `y`."""
    side, computed_tail = log_tail_function(y, arguments)
    opposite_tail = compute_complement(computed_tail)
    return select_term(side, 0.0, opposite_tail, computed_tail), select_term(
        side, 0.0, computed_tail, opposite_tail
    )


@kernel
def _compute_tails(
    log_tail_function: LogTailFunction, y: SimdVector, arguments: LikelihoodArguments
) -> tuple[LikelihoodTerm, LikelihoodTerm]:
    """Return log P(Y <= y) and log P(Y > y), where `y` may be infinite."""
    limit_lower_tail = select_term(y, 0.0, make_constant_term(-math.inf), make_constant_term(0.0))
    limit_upper_tail = select_term(y, 0.0, make_constant_term(0.0), make_constant_term(-math.inf))
    magnitude = absolute(y)
    if not reduce_sum(select_less(magnitude, math.inf, 1.0, 0.0)):
        return limit_lower_tail, limit_upper_tail
    # Infinite lanes are set to NaN, which the convergence tests of the continued fractions ignore.
    lower_tail, upper_tail = _compute_finite_tails(
        log_tail_function, select_less(magnitude, math.inf, y, math.nan), arguments
    )
    return select_term(magnitude, math.inf, lower_tail, limit_lower_tail), select_term(
        magnitude, math.inf, upper_tail, limit_upper_tail
    )


@kernel
def compute_interval_probability(
    log_tail_function: LogTailFunction, lower: SimdVector, upper: SimdVector, arguments: LikelihoodArguments
) -> LikelihoodTerm:
    """Return log P(lower < Y <= upper), from the difference of the two smaller tail probabilities."""
    cdf_lower, survival_lower = _compute_tails(log_tail_function, lower, arguments)
    cdf_upper, survival_upper = _compute_tails(log_tail_function, upper, arguments)
    if not reduce_sum(select_less(-math.inf, lower, select_less(upper, math.inf, 1.0, 0.0), 0.0)):
        return select_term(-lower, math.inf, survival_lower, cdf_upper)
    # If one bound is infinite, the other bound's tail is selected: its log is accurate even if it rounds to 1.
    tail_selector = select_less(
        -math.inf, lower, select_less(upper, math.inf, cdf_upper.value - survival_lower.value, 1.0), -1.0
    )
    minuend, subtrahend = (
        select_term(tail_selector, 0.0, cdf_upper, survival_lower),
        select_term(tail_selector, 0.0, cdf_lower, survival_upper),
    )
    return add_terms(minuend, 1.0, compute_complement(add_terms(subtrahend, -1.0, minuend)))


@inlined
def _compute_probability_if_bounded(
    probability_function: IntervalProbabilityFunction,
    log_tail_function: LogTailFunction,
    lower: SimdVector,
    upper: SimdVector,
    arguments: LikelihoodArguments,
) -> LikelihoodTerm:
    if reduce_sum(select_less(-math.inf, lower, 1.0, select_less(upper, math.inf, 1.0, 0.0))):
        return probability_function(log_tail_function, lower, upper, arguments)
    return make_constant_term(0.0)


@inlined
def evaluate_interval_blocks(
    buffers: LikelihoodBuffers,
    log_density_function: LogDensityFunction,
    probability_function: IntervalProbabilityFunction,
    log_tail_function: LogTailFunction,
    signature: KernelSignature,
) -> float:
    """Evaluate the censored and truncated log density on every block of `buffers`.

    A data row is: the weight, two kernel data columns, the censoring indicator, the bounds of the censoring
    interval, and the bounds of the truncation interval.
    """
    parameters = load_parameters(buffers, signature)
    partial_first, partial_second = splat(0.0), splat(0.0)
    for block_index in range(buffers.block_count):
        offset, row = block_index * buffers.stride, buffers.data + block_index * buffers.data_stride
        arguments = load_arguments(buffers.eta + offset, parameters, row[2], signature)
        observed_term = select_term(
            row[3],
            0.5,
            log_density_function(row[1], arguments),
            _compute_probability_if_bounded(
                probability_function, log_tail_function, row[4], row[5], arguments
            ),
        )
        term = add_terms(
            observed_term,
            -1.0,
            _compute_probability_if_bounded(
                probability_function, log_tail_function, row[6], row[7], arguments
            ),
        )
        term = apply_weight(term, row[0])
        buffers.log_density[offset] = term.value
        store_predictor_gradients(buffers.gradient + offset, term, arguments, signature)
        partial_first, partial_second = (
            partial_first + term.first_parameter,
            partial_second + term.second_parameter,
        )
    accumulate_parameter_gradient(buffers, signature, partial_first, partial_second)
    return 0.0
