"""The beta-binomial family: y ~ Binomial(trials, P), where P is beta with mean logistic(eta) and precision `shape`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from longwise.arrays import FloatArray
from longwise.compiled.cache import inlined
from longwise.compiled.simd import SimdVector
from longwise.compiled.special import compute_log_rising_factorial, compute_logistic
from longwise.families.base import (
    ArraySequence,
    DataColumns,
    Family,
    FamilyParameter,
    GaussianSites,
    LinkName,
)
from longwise.families.beta import draw_proportions
from longwise.families.binomial import BinomialFamily
from longwise.families.kernels import KernelSource
from longwise.families.terms import LikelihoodArguments, LikelihoodTerm, make_term

_SHAPE_PARAMETER = FamilyParameter("shape", default_prior="log_normal(meanlog=2, sdlog=2)", initial_value=8.0)


@inlined
def _compute_log_density(y: SimdVector, arguments: LikelihoodArguments) -> LikelihoodTerm:
    """The binomial's log density, plus rising factorials that vanish as the shape grows."""
    shape, trials = arguments.first_parameter, arguments.auxiliary_data
    p, q, log_p, log_q = compute_logistic(arguments.eta)
    failures = trials - y
    success_term, partial_a = compute_log_rising_factorial(shape * p, y)
    failure_term, partial_b = compute_log_rising_factorial(shape * q, failures)
    total_term, partial_total = compute_log_rising_factorial(shape, trials)
    return make_term(
        y * log_p + failures * log_q + (success_term + failure_term - total_term),
        y * q - failures * p + shape * p * q * (partial_a - partial_b),
        p * partial_a + q * partial_b - partial_total,
        0.0,
    )


_KERNEL_SOURCE = KernelSource(_compute_log_density, parameter_count=1, column_count=2)


class BetaBinomialFamily(BinomialFamily):
    name = "beta_binomial"
    setting_keys = ()
    kernel, bounded_kernel = _KERNEL_SOURCE.build_kernels()
    dispersion_kernels = _KERNEL_SOURCE.build_kernels(has_dispersion=True)
    dispersion_site_precision = 0.1

    def __init__(self, link: LinkName = "logit") -> None:
        self.link = link

    def apply_settings(self, settings: Mapping[str, Any]) -> Family:
        return self

    def list_parameters(self, y: FloatArray, data: DataColumns) -> tuple[FamilyParameter, ...]:
        return (_SHAPE_PARAMETER,)

    def initialize_sites(self, y: FloatArray, data: DataColumns) -> GaussianSites:
        ((site_precision, site_mean),) = super().initialize_sites(y, data)
        shape = _SHAPE_PARAMETER.initial_value
        return [(site_precision * (shape + 1) / (shape + data["trials"]), site_mean)]

    def draw_samples(
        self, rng: np.random.Generator, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        probability = draw_proportions(rng, eta[0], parameters[0])
        return np.asarray(rng.binomial(np.asarray(data.get("trials", 1), np.int64), probability), float)
