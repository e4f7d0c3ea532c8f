"""The gamma family: positive values with mean exp(eta) and variance mean^2 / shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from longwise.arrays import FloatArray
from longwise.compiled.cache import inlined
from longwise.compiled.elementary import expm1, log
from longwise.compiled.simd import SimdVector, splat
from longwise.compiled.special import GAMMA_LIMIT_SHAPE, compute_beta_log_tail, compute_stirling_error
from longwise.families.base import (
    ArraySequence,
    DataColumns,
    Family,
    FamilyParameter,
    GaussianSites,
    SupportViolations,
    drop_missing,
)
from longwise.families.gaussian import compute_mean_and_sd
from longwise.families.kernels import KernelSource
from longwise.families.terms import LikelihoodArguments, LikelihoodTerm, make_term


@inlined
def compute_log_density(log_y: SimdVector, arguments: LikelihoodArguments) -> LikelihoodTerm:
    shape, log_ratio = arguments.first_parameter, log_y - arguments.eta
    stirling_error, error_derivative = compute_stirling_error(shape)
    relative_residual = expm1(log_ratio)
    log_density = 0.5 * log(shape) - stirling_error + shape * (log_ratio - relative_residual)
    return make_term(
        log_density,
        shape * relative_residual,
        0.5 / shape - error_derivative + (log_ratio - relative_residual),
        0.0,
    )


@inlined
def _compute_log_tail(log_y: SimdVector, arguments: LikelihoodArguments) -> tuple[SimdVector, LikelihoodTerm]:
    side, log_tail, gradient, partial_log_shape = compute_beta_log_tail(
        arguments.first_parameter, splat(GAMMA_LIMIT_SHAPE), log_y - arguments.eta, 1.0, 0.0
    )
    return side, make_term(log_tail, -gradient, partial_log_shape / arguments.first_parameter, 0.0)


_KERNEL_SOURCE = KernelSource(compute_log_density, _compute_log_tail, parameter_count=1)


class GammaFamily(Family):
    name = "gamma"
    link = "log"
    support = "continuous"
    has_log_mean = True
    kernel, bounded_kernel = _KERNEL_SOURCE.build_kernels()
    dispersion_kernels = _KERNEL_SOURCE.build_kernels(has_dispersion=True)

    def find_violations(self, y: FloatArray, data: DataColumns) -> SupportViolations:
        yield y <= 0, "", "a value must be above 0"

    def get_support_interval(self, data: DataColumns) -> tuple[float, FloatArray | float]:
        return 0.0, np.inf

    def list_parameters(self, y: FloatArray, data: DataColumns) -> tuple[FamilyParameter, ...]:
        log_sd = compute_mean_and_sd(np.log(y))[1]
        initial_shape = 1 / log_sd + 2 / log_sd**2
        return (
            FamilyParameter(
                "shape", default_prior="log_normal(meanlog=1, sdlog=3)", initial_value=initial_shape
            ),
        )

    def estimate_location_and_scale(self, y: FloatArray, data: DataColumns) -> tuple[float, float]:
        observed = drop_missing(y)
        return float(np.log(observed.mean())) if len(observed) else 0.0, 1.0

    def initialize_sites(self, y: FloatArray, data: DataColumns) -> GaussianSites:
        """Site means are clipped to the first decile of `y`, since the log density is nearly linear for y << mean."""
        lower_decile = np.quantile(y, 0.1) if len(y) else 0.0
        return [(np.ones_like(y), np.log(np.maximum(y, lower_decile)))]

    def compute_site_scale(self, parameters: Sequence[Any]) -> Any:
        return parameters[0]

    def build_kernel_data(self, y: FloatArray, data: DataColumns) -> ArraySequence:
        return [np.log(y)]

    def compute_log_constant(self, y: FloatArray, data: DataColumns) -> FloatArray:
        return -np.log(y) - np.log(2 * np.pi) / 2

    def mean(self, eta: ArraySequence, parameters: ArraySequence, data: DataColumns) -> FloatArray:
        return np.exp(eta[0])

    def draw_samples(
        self, rng: np.random.Generator, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        """Draws are clipped to the smallest normal float, since with a small shape they can underflow to 0."""
        return np.maximum(rng.gamma(parameters[0], np.exp(eta[0]) / parameters[0]), np.finfo(float).tiny)
