"""The negative binomial family: counts with mean exp(eta) and variance mean + mean^2 / shape."""

import numpy as np
from scipy.special import expit

from longwise.arrays import FloatArray
from longwise.compiled.cache import inlined
from longwise.compiled.elementary import log
from longwise.compiled.simd import SimdVector, splat
from longwise.compiled.special import compute_beta_log_tail, compute_log_rising_factorial, compute_logistic
from longwise.families.base import ArraySequence, DataColumns, FamilyParameter, GaussianSites
from longwise.families.count_tails import CountRecurrence, sum_lower_tail
from longwise.families.kernels import KernelSource
from longwise.families.poisson import CountFamily, draw_time_after_first_event
from longwise.families.terms import LikelihoodArguments, LikelihoodTerm, make_term

# Equidispersed counts bound the shape only from below, so its posterior mean is finite only if its prior mean is.
_SHAPE_PARAMETER = FamilyParameter(
    "shape", default_prior="log_normal(meanlog=1.5, sdlog=2)", initial_value=2.0
)


@inlined
def compute_log_density(y: SimdVector, arguments: LikelihoodArguments) -> LikelihoodTerm:
    shape = arguments.first_parameter
    p, q, _, log_q = compute_logistic(arguments.eta - log(shape))
    log_rising_factorial, partial_shape = compute_log_rising_factorial(shape, y)
    log_density = log_rising_factorial + y * arguments.eta + (y + shape) * log_q
    return make_term(log_density, y * q - shape * p, partial_shape + log_q + (y + shape) * p / shape, 0.0)


@inlined
def compute_log_tail(y: SimdVector, arguments: LikelihoodArguments) -> tuple[SimdVector, LikelihoodTerm]:
    shape = arguments.first_parameter
    p, q, _, log_q = compute_logistic(arguments.eta - log(shape))
    recurrence = CountRecurrence(shape * log_q, shape * p, p, log_q + p, p * p, -p * q / shape)
    is_accurate, lower_tail = sum_lower_tail(y, recurrence)
    if is_accurate:
        return splat(1.0), lower_tail
    side, log_tail, gradient, partial_log_shape = compute_beta_log_tail(
        y + 1.0, shape, arguments.eta - log(y + 1.0), 0.0, 1.0
    )
    return -side, make_term(log_tail, gradient, partial_log_shape / shape, 0.0)


_KERNEL_SOURCE = KernelSource(compute_log_density, compute_log_tail, parameter_count=1)


def _compute_cluster_rate(eta: FloatArray, shape: FloatArray) -> FloatArray:
    """Return the rate of the compound Poisson representation, whose cluster sizes follow a logarithmic series."""
    return shape * np.logaddexp(0, eta - np.log(shape))


class NegativeBinomialFamily(CountFamily):
    name = "negative_binomial"
    dispersion_site_precision = 0.1
    kernel, bounded_kernel = _KERNEL_SOURCE.build_kernels()
    dispersion_kernels = _KERNEL_SOURCE.build_kernels(has_dispersion=True)

    def list_parameters(self, y: FloatArray, data: DataColumns) -> tuple[FamilyParameter, ...]:
        return (_SHAPE_PARAMETER,)

    def initialize_sites(self, y: FloatArray, data: DataColumns) -> GaussianSites:
        ((site_precision, site_mean),) = super().initialize_sites(y, data)
        return [(1 / (1 / site_precision + 1 / _SHAPE_PARAMETER.initial_value), site_mean)]

    def draw_samples(
        self, rng: np.random.Generator, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        return np.asarray(rng.poisson(rng.gamma(parameters[0], np.exp(eta[0]) / parameters[0])), float)

    def compute_positive_probability(self, eta: FloatArray, parameters: ArraySequence) -> FloatArray:
        return -np.expm1(-_compute_cluster_rate(eta, parameters[0]))

    def draw_positive_counts(
        self, rng: np.random.Generator, eta: FloatArray, parameters: ArraySequence
    ) -> FloatArray:
        shape = parameters[0]
        first_cluster_size = rng.logseries(expit(eta - np.log(shape)))
        remaining_time = draw_time_after_first_event(rng, _compute_cluster_rate(eta, shape))
        return np.asarray(
            first_cluster_size + rng.poisson(rng.gamma(shape * remaining_time, np.exp(eta) / shape)), float
        )
