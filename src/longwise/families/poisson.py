"""The Poisson family, y ~ Poisson(exp(eta)), and the base class of unbounded counts."""

from abc import abstractmethod

import numpy as np
from scipy.special import gammaln

from longwise.arrays import FloatArray
from longwise.compiled.cache import inlined
from longwise.compiled.elementary import exp, log
from longwise.compiled.simd import SimdVector, splat
from longwise.compiled.special import GAMMA_LIMIT_SHAPE, compute_beta_log_tail
from longwise.families.base import (
    ArraySequence,
    DataColumns,
    Family,
    GaussianSites,
    SupportViolations,
    drop_missing,
)
from longwise.families.count_tails import CountRecurrence, sum_lower_tail
from longwise.families.kernels import KernelSource
from longwise.families.terms import LikelihoodArguments, LikelihoodTerm, make_term

_MAX_COUNT = 1e15  # below 2**53, above which float64 cannot represent every integer


@inlined
def compute_log_density(y: SimdVector, arguments: LikelihoodArguments) -> LikelihoodTerm:
    rate = exp(arguments.eta)
    return make_term(y * arguments.eta - rate, y - rate, 0.0, 0.0)


@inlined
def compute_log_tail(y: SimdVector, arguments: LikelihoodArguments) -> tuple[SimdVector, LikelihoodTerm]:
    rate, zero = exp(arguments.eta), splat(0.0)
    is_accurate, lower_tail = sum_lower_tail(y, CountRecurrence(-rate, rate, zero, zero, zero, zero))
    if is_accurate:
        return splat(1.0), lower_tail
    side, log_tail, gradient, _ = compute_beta_log_tail(
        y + 1.0, splat(GAMMA_LIMIT_SHAPE), arguments.eta - log(y + 1.0), 0.0, 0.0
    )
    return -side, make_term(log_tail, gradient, 0.0, 0.0)


_KERNEL_SOURCE = KernelSource(compute_log_density, compute_log_tail)


def draw_time_after_first_event(rng: np.random.Generator, rate: FloatArray) -> FloatArray:
    """Draw 1 - T, where T is the first event time of a Poisson process with `rate`, conditional on T <= 1."""
    rate = np.maximum(rate, 1e-300)
    return np.maximum(1 + np.log1p(rng.random(rate.shape) * np.expm1(-rate)) / rate, 0)


class CountFamily(Family):
    """The base class of families of unbounded counts with mean exp(eta)."""

    link = "log"
    support = "count"
    has_log_mean = True

    def find_violations(self, y: FloatArray, data: DataColumns) -> SupportViolations:
        yield (y < 0) | (y % 1 > 0), "", "a count must be a whole number, 0 or more"
        yield y > _MAX_COUNT, "", f"a count cannot exceed {_MAX_COUNT:g}"

    def estimate_location_and_scale(self, y: FloatArray, data: DataColumns) -> tuple[float, float]:
        observed = drop_missing(y)
        return float(np.log((observed.sum() + 0.5) / (len(observed) + 0.5))), 1.0

    def initialize_sites(self, y: FloatArray, data: DataColumns) -> GaussianSites:
        rate = y + 0.3
        return [(rate, np.log(rate) - 0.3 / rate)]

    def compute_log_constant(self, y: FloatArray, data: DataColumns) -> FloatArray:
        return -gammaln(y + 1)

    def mean(self, eta: ArraySequence, parameters: ArraySequence, data: DataColumns) -> FloatArray:
        return np.exp(eta[0])

    @abstractmethod
    def compute_positive_probability(self, eta: FloatArray, parameters: ArraySequence) -> FloatArray: ...

    @abstractmethod
    def draw_positive_counts(
        self, rng: np.random.Generator, eta: FloatArray, parameters: ArraySequence
    ) -> FloatArray: ...


class PoissonFamily(CountFamily):
    name = "poisson"
    is_additive = True
    kernel, bounded_kernel = _KERNEL_SOURCE.build_kernels()

    def draw_samples(
        self, rng: np.random.Generator, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        return np.asarray(rng.poisson(np.exp(eta[0])), float)

    def compute_positive_probability(self, eta: FloatArray, parameters: ArraySequence) -> FloatArray:
        return -np.expm1(-np.exp(eta))

    def draw_positive_counts(
        self, rng: np.random.Generator, eta: FloatArray, parameters: ArraySequence
    ) -> FloatArray:
        rate = np.exp(eta)
        return 1.0 + rng.poisson(rate * draw_time_after_first_event(rng, rate))
