"""The Student t family: y = eta + scale * T, where T follows Student's t with df degrees of freedom."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from longwise.arrays import FloatArray
from longwise.compiled.cache import inlined
from longwise.compiled.elementary import log, log1p, maximum
from longwise.compiled.simd import SimdVector, select_less, splat
from longwise.compiled.special import compute_beta_log_tail, compute_log1mexp, compute_log_rising_factorial
from longwise.families.base import (
    ArraySequence,
    DataColumns,
    Family,
    FamilyParameter,
    GaussianSites,
    Interval,
)
from longwise.families.gaussian import compute_mean_and_sd, make_residual_scale_parameter
from longwise.families.kernels import KernelSource
from longwise.families.terms import LikelihoodArguments, LikelihoodTerm, make_term

_DF_PARAMETER = FamilyParameter(
    "df", prior_key="df", default_prior="gamma(shape=2, rate=0.1)", initial_value=8.0
)
_LOG_HALF = float(np.log(0.5))


@inlined
def _compute_log_density(y: SimdVector, arguments: LikelihoodArguments) -> LikelihoodTerm:
    scale, df = arguments.first_parameter, arguments.second_parameter
    z = (y - arguments.eta) / scale
    log_rising_factorial, partial_half_df = compute_log_rising_factorial(0.5 * df, splat(0.5))
    log_kernel, weighted_z = log1p(z * z / df), (df + 1.0) * z / (df + z * z)
    log_density = log_rising_factorial - log(scale) - 0.5 * (df + 1.0) * log_kernel
    return make_term(
        log_density,
        weighted_z / scale,
        (weighted_z * z - 1.0) / scale,
        0.5 * (partial_half_df - log_kernel + weighted_z * z / df),
    )


@inlined
def _compute_log_tail(y: SimdVector, arguments: LikelihoodArguments) -> tuple[SimdVector, LikelihoodTerm]:
    """The smaller tail is P(T^2 > z^2) / 2, where T^2 / (df + T^2) ~ Beta(1/2, df/2)."""
    side = select_less(y, arguments.eta, 1.0, -1.0)
    z = maximum(side * (arguments.eta - y) / arguments.first_parameter, splat(1e-100))
    beta_side, log_beta_tail, partial_log_z_squared, partial_log_df = compute_beta_log_tail(
        splat(0.5), 0.5 * arguments.second_parameter, 2.0 * log(z), 0.0, 1.0
    )
    log_complement, complement_derivative = compute_log1mexp(log_beta_tail)
    log_two_sided_tail, complement_derivative = (
        select_less(beta_side, 0.0, log_beta_tail, log_complement),
        select_less(beta_side, 0.0, 1.0, complement_derivative),
    )
    partial_scale = -2.0 * complement_derivative * partial_log_z_squared / arguments.first_parameter
    return side, make_term(
        log_two_sided_tail + _LOG_HALF,
        -side * partial_scale / z,
        partial_scale,
        complement_derivative * partial_log_df / arguments.second_parameter,
    )


_KERNEL_SOURCE = KernelSource(_compute_log_density, _compute_log_tail, parameter_count=2)


class StudentTFamily(Family):
    name = "student_t"
    link = "identity"
    support = "continuous"
    has_finite_variance = False
    dispersion_site_precision = 1.5
    kernel, bounded_kernel = _KERNEL_SOURCE.build_kernels()
    dispersion_kernels = _KERNEL_SOURCE.build_kernels(has_dispersion=True)

    def list_parameters(self, y: FloatArray, data: DataColumns) -> tuple[FamilyParameter, ...]:
        return make_residual_scale_parameter("scale", "scale", compute_mean_and_sd(y)[1]), _DF_PARAMETER

    def estimate_location_and_scale(self, y: FloatArray, data: DataColumns) -> tuple[float, float]:
        return compute_mean_and_sd(y)

    def initialize_sites(self, y: FloatArray, data: DataColumns) -> GaussianSites:
        return [(np.full_like(y, (_DF_PARAMETER.initial_value + 1) / (_DF_PARAMETER.initial_value + 3)), y)]

    def compute_site_scale(self, parameters: Sequence[Any]) -> Any:
        return 1 / (parameters[0] * parameters[0])

    def compute_log_constant(self, y: FloatArray, data: DataColumns) -> FloatArray:
        return np.full_like(y, -np.log(2 * np.pi) / 2)

    def mean(self, eta: ArraySequence, parameters: ArraySequence, data: DataColumns) -> FloatArray:
        """Return the location `eta[0]`, also for df <= 1, where the mean is undefined."""
        return eta[0]

    def compute_truncated_mean(
        self, interval: Interval, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        scale, df = parameters
        log_probability = self.compute_log_interval_probability(interval, eta, parameters, data).log_density

        def compute_partial_moment(bound: FloatArray) -> FloatArray:
            finite_bound = np.where(np.isinf(bound), eta[0], bound)
            density = np.exp(self.log_density(finite_bound, eta, parameters, data) - log_probability)
            return np.where(
                np.isinf(bound), 0.0, (df * scale**2 + (finite_bound - eta[0]) ** 2) * density / (df - 1)
            )

        with np.errstate(over="ignore"):
            shift = compute_partial_moment(interval[0]) - compute_partial_moment(interval[1])
        unbounded_direction = np.isinf(interval[1]) * 1.0 - np.isinf(interval[0])
        return np.where(
            (df <= 1) & (unbounded_direction != 0), np.copysign(np.inf, unbounded_direction), eta[0] + shift
        )

    def draw_samples(
        self, rng: np.random.Generator, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        location, scale, df = np.broadcast_arrays(eta[0], *parameters)
        return location + scale * rng.standard_t(df)
