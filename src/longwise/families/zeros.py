"""The zero-inflated and hurdle count families.

The second predictor, `zero`, is the log odds of a structural zero, or in a hurdle family of any zero.
"""

import numpy as np
from scipy.special import expit

from longwise.arrays import FloatArray
from longwise.compiled.cache import inlined
from longwise.compiled.elementary import maximum
from longwise.compiled.simd import SimdVector, splat
from longwise.compiled.special import compute_logistic
from longwise.families import negative_binomial, poisson
from longwise.families.base import (
    ArraySequence,
    DataColumns,
    Family,
    FamilyParameter,
    FamilyPredictor,
    GaussianSites,
    Interval,
    SupportViolations,
)
from longwise.families.binomial import compute_logistic_site
from longwise.families.intervals import (
    add_terms,
    compute_complement,
    compute_interval_probability,
)
from longwise.families.kernels import KernelSource
from longwise.families.terms import (
    LikelihoodArguments,
    LikelihoodTerm,
    LogDensityFunction,
    LogTailFunction,
    select_term,
)

# Below this log rate, P(Y = 1 | Y > 0) is 1 to rounding error, and P(Y > 0) would underflow.
_MIN_ETA = -600.0


@inlined
def compute_zero_terms(arguments: LikelihoodArguments) -> tuple[LikelihoodTerm, LikelihoodTerm]:
    """Return log p and log(1 - p), where p = logistic(zero_eta) is the probability of the zero component."""
    p, q, log_p, log_q = compute_logistic(arguments.zero_eta)
    zero_derivative = splat(0.0)
    return LikelihoodTerm(log_p, zero_derivative, q, zero_derivative, zero_derivative), LikelihoodTerm(
        log_q, zero_derivative, -p, zero_derivative, zero_derivative
    )


@inlined
def _mix_with_zero(
    count_term: LikelihoodTerm, min_count: SimdVector, arguments: LikelihoodArguments
) -> LikelihoodTerm:
    """Return log((1 - p) exp(count_term) + p) where `min_count` <= 0, and omit the addend p elsewhere."""
    zero_term, nonzero_term = compute_zero_terms(arguments)
    count_term = add_terms(count_term, 1.0, nonzero_term)
    count_weight, zero_weight, log_count_weight, log_zero_weight = compute_logistic(
        count_term.value - zero_term.value
    )
    log_probability = maximum(count_term.value, zero_term.value) - maximum(log_count_weight, log_zero_weight)
    partial_zero_eta = count_weight * count_term.zero_eta + zero_weight * zero_term.zero_eta
    return select_term(
        min_count,
        0.5,
        LikelihoodTerm(
            log_probability,
            count_weight * count_term.eta,
            partial_zero_eta,
            count_weight * count_term.first_parameter,
            count_term.second_parameter,
        ),
        count_term,
    )


@inlined
def _compute_inflated_log_density(
    log_density_function: LogDensityFunction, y: SimdVector, arguments: LikelihoodArguments
) -> LikelihoodTerm:
    return _mix_with_zero(log_density_function(y, arguments), y, arguments)


@inlined
def _compute_inflated_interval_probability(
    log_tail_function: LogTailFunction, lower: SimdVector, upper: SimdVector, arguments: LikelihoodArguments
) -> LikelihoodTerm:
    return _mix_with_zero(
        compute_interval_probability(log_tail_function, lower, upper, arguments), lower + 1.0, arguments
    )


@inlined
def _clamp_eta(arguments: LikelihoodArguments) -> LikelihoodArguments:
    return LikelihoodArguments(
        maximum(arguments.eta, splat(_MIN_ETA)),
        arguments.zero_eta,
        arguments.first_parameter,
        arguments.second_parameter,
        arguments.auxiliary_data,
    )


@inlined
def _compute_hurdle_log_density(
    log_density_function: LogDensityFunction, y: SimdVector, arguments: LikelihoodArguments
) -> LikelihoodTerm:
    arguments, (zero_term, nonzero_term) = _clamp_eta(arguments), compute_zero_terms(arguments)
    count_term = add_terms(
        log_density_function(y, arguments),
        -1.0,
        compute_complement(log_density_function(splat(0.0), arguments)),
    )
    return select_term(y, 0.5, zero_term, add_terms(count_term, 1.0, nonzero_term))


@inlined
def _compute_hurdle_interval_probability(
    log_tail_function: LogTailFunction, lower: SimdVector, upper: SimdVector, arguments: LikelihoodArguments
) -> LikelihoodTerm:
    arguments, zeros = _clamp_eta(arguments), splat(0.0)
    count_term = add_terms(
        compute_interval_probability(log_tail_function, maximum(lower, zeros), upper, arguments),
        -1.0,
        compute_interval_probability(log_tail_function, zeros, splat(np.inf), arguments),
    )
    return select_term(
        upper, 0.5, compute_zero_terms(arguments)[0], _mix_with_zero(count_term, lower + 1.0, arguments)
    )


@inlined
def _compute_inflated_poisson_log_density(y: SimdVector, arguments: LikelihoodArguments) -> LikelihoodTerm:
    return _compute_inflated_log_density(poisson.compute_log_density, y, arguments)


@inlined
def _compute_hurdle_poisson_log_density(y: SimdVector, arguments: LikelihoodArguments) -> LikelihoodTerm:
    return _compute_hurdle_log_density(poisson.compute_log_density, y, arguments)


@inlined
def _compute_inflated_negative_binomial_log_density(
    y: SimdVector, arguments: LikelihoodArguments
) -> LikelihoodTerm:
    return _compute_inflated_log_density(negative_binomial.compute_log_density, y, arguments)


@inlined
def _compute_hurdle_negative_binomial_log_density(
    y: SimdVector, arguments: LikelihoodArguments
) -> LikelihoodTerm:
    return _compute_hurdle_log_density(negative_binomial.compute_log_density, y, arguments)


ZERO_PREDICTOR = FamilyPredictor("zero", "logit")
_INFLATED_NEGATIVE_BINOMIAL = KernelSource(
    _compute_inflated_negative_binomial_log_density,
    negative_binomial.compute_log_tail,
    predictor_count=2,
    parameter_count=1,
    interval_probability=_compute_inflated_interval_probability,
)
_HURDLE_NEGATIVE_BINOMIAL = KernelSource(
    _compute_hurdle_negative_binomial_log_density,
    negative_binomial.compute_log_tail,
    predictor_count=2,
    parameter_count=1,
    interval_probability=_compute_hurdle_interval_probability,
)


class _ZeroModifiedFamily(Family):
    link = "log"
    support = "count"
    other_predictors = (ZERO_PREDICTOR,)
    has_log_mean = has_zero_part = True
    dispersion_site_precision = 0.05
    count_family: poisson.CountFamily

    def find_violations(self, y: FloatArray, data: DataColumns) -> SupportViolations:
        return self.count_family.find_violations(y, data)

    def list_parameters(self, y: FloatArray, data: DataColumns) -> tuple[FamilyParameter, ...]:
        return self.count_family.list_parameters(y, data)

    def estimate_location_and_scale(self, y: FloatArray, data: DataColumns) -> tuple[float, float]:
        return self.count_family.estimate_location_and_scale(y[y > 0], data)

    def initialize_sites(self, y: FloatArray, data: DataColumns) -> GaussianSites:
        ((site_precision, site_mean),) = self.count_family.initialize_sites(y, data)
        return [(site_precision * (y > 0), site_mean), compute_logistic_site(1.0 * (y == 0), 1.0)]

    def compute_log_constant(self, y: FloatArray, data: DataColumns) -> FloatArray:
        return self.count_family.compute_log_constant(y, data)

    def compute_truncated_mean(
        self, interval: Interval, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        """Zeros contribute 0 to the mean, and positive counts have the relative probabilities of `count_family`."""
        positive_interval = np.maximum(interval[0], 0), interval[1]
        log_positive_probability, log_probability = (
            self.compute_log_interval_probability(bounds, eta, parameters, data).log_density
            for bounds in (positive_interval, interval)
        )
        mean = np.exp(log_positive_probability - log_probability) * self.count_family.compute_truncated_mean(
            positive_interval, eta[:1], parameters, data
        )
        return np.where(interval[1] > 0, mean, 0.0)


class _ZeroInflatedFamily(_ZeroModifiedFamily):
    def mean(self, eta: ArraySequence, parameters: ArraySequence, data: DataColumns) -> FloatArray:
        return expit(-eta[1]) * np.exp(eta[0])

    def draw_samples(
        self, rng: np.random.Generator, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        counts = self.count_family.draw_samples(rng, np.broadcast_arrays(*eta), parameters, data)
        return counts * (rng.random(counts.shape) >= expit(eta[1]))


class _HurdleFamily(_ZeroModifiedFamily):
    is_hurdle = True

    def mean(self, eta: ArraySequence, parameters: ArraySequence, data: DataColumns) -> FloatArray:
        log_rate = np.maximum(eta[0], _MIN_ETA)
        return expit(-eta[1]) * (
            np.exp(log_rate) / self.count_family.compute_positive_probability(log_rate, parameters)
        )

    def draw_samples(
        self, rng: np.random.Generator, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        counts = self.count_family.draw_positive_counts(rng, np.broadcast_arrays(*eta)[0], parameters)
        return counts * (rng.random(np.shape(counts)) >= expit(eta[1]))


class ZeroInflatedPoissonFamily(_ZeroInflatedFamily):
    name = "zero_inflated_poisson"
    count_family = poisson.PoissonFamily()
    kernel, bounded_kernel = KernelSource(
        _compute_inflated_poisson_log_density,
        poisson.compute_log_tail,
        predictor_count=2,
        interval_probability=_compute_inflated_interval_probability,
    ).build_kernels()


class HurdlePoissonFamily(_HurdleFamily):
    name = "hurdle_poisson"
    count_family = poisson.PoissonFamily()
    kernel, bounded_kernel = KernelSource(
        _compute_hurdle_poisson_log_density,
        poisson.compute_log_tail,
        predictor_count=2,
        interval_probability=_compute_hurdle_interval_probability,
    ).build_kernels()


class ZeroInflatedNegativeBinomialFamily(_ZeroInflatedFamily):
    name = "zero_inflated_negative_binomial"
    count_family = negative_binomial.NegativeBinomialFamily()
    kernel, bounded_kernel = _INFLATED_NEGATIVE_BINOMIAL.build_kernels()
    dispersion_kernels = _INFLATED_NEGATIVE_BINOMIAL.build_kernels(has_dispersion=True)


class HurdleNegativeBinomialFamily(_HurdleFamily):
    name = "hurdle_negative_binomial"
    count_family = negative_binomial.NegativeBinomialFamily()
    kernel, bounded_kernel = _HURDLE_NEGATIVE_BINOMIAL.build_kernels()
    dispersion_kernels = _HURDLE_NEGATIVE_BINOMIAL.build_kernels(has_dispersion=True)
    dispersion_effect = "bounded"
