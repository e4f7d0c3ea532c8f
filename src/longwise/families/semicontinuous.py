"""The hurdle gamma and hurdle log-normal families: a zero with log odds `zero`, or else a positive value."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from longwise.arrays import FloatArray
from longwise.compiled.cache import inlined
from longwise.compiled.simd import SimdVector
from longwise.families import gamma, gaussian
from longwise.families.base import (
    ArraySequence,
    DataColumns,
    Family,
    FamilyParameter,
    GaussianSites,
    SupportViolations,
)
from longwise.families.binomial import compute_logistic_site
from longwise.families.intervals import add_terms
from longwise.families.kernels import KernelSource
from longwise.families.log_normal import LogNormalFamily
from longwise.families.terms import LikelihoodArguments, LikelihoodTerm, select_term
from longwise.families.zeros import ZERO_PREDICTOR, compute_zero_terms


@inlined
def _apply_hurdle(positive_term: LikelihoodTerm, arguments: LikelihoodArguments) -> LikelihoodTerm:
    """The auxiliary column is 1 for a positive value and 0 for a zero."""
    zero_term, nonzero_term = compute_zero_terms(arguments)
    return select_term(arguments.auxiliary_data, 0.5, zero_term, add_terms(positive_term, 1.0, nonzero_term))


@inlined
def _compute_gamma_log_density(log_y: SimdVector, arguments: LikelihoodArguments) -> LikelihoodTerm:
    return _apply_hurdle(gamma.compute_log_density(log_y, arguments), arguments)


@inlined
def _compute_log_normal_log_density(log_y: SimdVector, arguments: LikelihoodArguments) -> LikelihoodTerm:
    """The Gaussian reads the auxiliary column as its known precision, which is 1 for every positive value."""
    return _apply_hurdle(gaussian.compute_log_density(log_y, arguments), arguments)


_GAMMA_SOURCE, _LOG_NORMAL_SOURCE = (
    KernelSource(log_density, predictor_count=2, parameter_count=1, column_count=2)
    for log_density in (_compute_gamma_log_density, _compute_log_normal_log_density)
)


def _replace_zeros(y: FloatArray) -> FloatArray:
    return np.where(y == 0, 1.0, y)


class _SemicontinuousFamily(Family):
    link = "log"
    support = "continuous"
    other_predictors = (ZERO_PREDICTOR,)
    has_zero_part = is_hurdle = True
    positive_family: Family

    @property
    def point_masses(self) -> tuple[float, ...]:
        return (0.0,)

    def find_violations(self, y: FloatArray, data: DataColumns) -> SupportViolations:
        yield y < 0, "", "a value must be 0 or more"

    def list_parameters(self, y: FloatArray, data: DataColumns) -> tuple[FamilyParameter, ...]:
        return self.positive_family.list_parameters(y[y > 0], {})

    def estimate_location_and_scale(self, y: FloatArray, data: DataColumns) -> tuple[float, float]:
        return self.positive_family.estimate_location_and_scale(y[y > 0], {})

    def initialize_sites(self, y: FloatArray, data: DataColumns) -> GaussianSites:
        site_precision, site_mean = np.zeros((2, len(y)))
        ((site_precision[y > 0], site_mean[y > 0]),) = self.positive_family.initialize_sites(y[y > 0], {})
        return [(site_precision, site_mean), compute_logistic_site(1.0 * (y == 0), 1.0)]

    def compute_site_scale(self, parameters: Sequence[Any]) -> Any:
        return self.positive_family.compute_site_scale(parameters)

    def build_kernel_data(self, y: FloatArray, data: DataColumns) -> ArraySequence:
        return [np.log(_replace_zeros(y)), 1.0 * (y > 0)]

    def compute_log_constant(self, y: FloatArray, data: DataColumns) -> FloatArray:
        return np.where(y == 0, 0.0, self.positive_family.compute_log_constant(_replace_zeros(y), {}))

    def mean(self, eta: ArraySequence, parameters: ArraySequence, data: DataColumns) -> FloatArray:
        return expit(-eta[1]) * self.positive_family.mean(eta[:1], parameters, {})

    def draw_samples(
        self, rng: np.random.Generator, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        samples = self.positive_family.draw_samples(rng, np.broadcast_arrays(*eta)[:1], parameters, {})
        return samples * (rng.random(np.shape(samples)) >= expit(eta[1]))


class HurdleGammaFamily(_SemicontinuousFamily):
    name = "hurdle_gamma"
    positive_family = gamma.GammaFamily()
    has_log_mean = True
    kernel = _GAMMA_SOURCE.build_kernels().unbounded
    dispersion_kernels = _GAMMA_SOURCE.build_kernels(has_dispersion=True)


class HurdleLogNormalFamily(_SemicontinuousFamily):
    name = "hurdle_log_normal"
    positive_family = LogNormalFamily()
    kernel = _LOG_NORMAL_SOURCE.build_kernels().unbounded
    dispersion_kernels = _LOG_NORMAL_SOURCE.build_kernels(has_dispersion=True)
    dispersion_site_precision = 1.0
    dispersion_effect = "unbounded"
