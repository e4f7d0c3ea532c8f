"""The beta and ordered beta families, for an outcome between two `bounds`.

Rescaled to [0, 1], y ~ Beta(shape p, shape (1 - p)), where p = logistic(eta). The ordered beta (Kubinec, 2023)
first draws one of three ordered categories from the same eta: the lower bound, the interior or the upper bound.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import expit, logit

from longwise.arrays import BoolArray, FloatArray
from longwise.compiled.cache import CompiledFunction, inlined
from longwise.compiled.elementary import log
from longwise.compiled.simd import SimdVector
from longwise.compiled.special import absolute, compute_logistic, compute_stirling_error
from longwise.families.base import (
    ArraySequence,
    DataColumns,
    Family,
    FamilyParameter,
    GaussianSites,
    SupportViolations,
    drop_missing,
)
from longwise.families.buffers import LikelihoodBuffers
from longwise.families.kernels import KernelPair, KernelSource
from longwise.families.ordinal import compute_logit_category, evaluate_category_block
from longwise.families.terms import (
    KernelSignature,
    LikelihoodArguments,
    LikelihoodTerm,
    evaluate_blocks,
    make_constant_term,
    make_term,
    select_term,
)

_INTERIOR_CATEGORY = 1.0  # 0 is the lower bound, and 2 the upper bound
_MIN_BETA_PARAMETER = 1e-300


@inlined
def _compute_log_density(logit_y: SimdVector, arguments: LikelihoodArguments) -> LikelihoodTerm:
    """The log density of logit(y), with Stirling's formula for the beta function."""
    shape = arguments.first_parameter
    p, q, log_p, log_q = compute_logistic(arguments.eta)
    _, _, log_y, log_complement = compute_logistic(logit_y)
    a, b = shape * p, shape * q
    error_a, derivative_a = compute_stirling_error(a)
    error_b, derivative_b = compute_stirling_error(b)
    error_sum, derivative_sum = compute_stirling_error(shape)
    log_ratio_a, log_ratio_b = log_y - log_p, log_complement - log_q
    partial_a, partial_b = log_ratio_a - derivative_a, log_ratio_b - derivative_b
    return make_term(
        a * log_ratio_a
        + b * log_ratio_b
        + 0.5 * (log(shape) + log_p + log_q)
        + (error_sum - error_a - error_b),
        a * q * (partial_a - partial_b) + 0.5 * (q - p),
        p * partial_a + q * partial_b + 0.5 / shape + derivative_sum,
        0.0,
    )


@inlined
def _compute_interior_log_density(logit_y: SimdVector, arguments: LikelihoodArguments) -> LikelihoodTerm:
    distance = absolute(arguments.auxiliary_data - _INTERIOR_CATEGORY)
    return select_term(distance, 0.5, _compute_log_density(logit_y, arguments), make_constant_term(0.0))


@inlined
def _evaluate_ordered_blocks(buffers: LikelihoodBuffers, has_dispersion: bool) -> float:
    evaluate_blocks(buffers, _compute_interior_log_density, KernelSignature(1, 1, has_dispersion), 2)
    for block_index in range(buffers.block_count):
        offset, category = block_index * buffers.stride, buffers.data[block_index * buffers.data_stride + 2]
        log_probability, partial_eta = evaluate_category_block(
            buffers, compute_logit_category, block_index, category, 0 if has_dispersion else 1, 2
        )
        buffers.log_density[offset] += log_probability
        buffers.gradient[offset] += partial_eta
    return 0.0


@CompiledFunction
def _evaluate_ordered(buffers: LikelihoodBuffers) -> float:
    return _evaluate_ordered_blocks(buffers, has_dispersion=False)


@CompiledFunction
def _evaluate_ordered_with_dispersion(buffers: LikelihoodBuffers) -> float:
    return _evaluate_ordered_blocks(buffers, has_dispersion=True)


_KERNEL_SOURCE = KernelSource(_compute_log_density, parameter_count=1)


def draw_proportions(rng: np.random.Generator, eta: FloatArray, shape: FloatArray) -> FloatArray:
    """Draw from the beta distribution with mean logistic(`eta`) and precision `shape`."""
    return rng.beta(*(np.maximum(shape * expit(log_odds), _MIN_BETA_PARAMETER) for log_odds in (eta, -eta)))


@dataclass(frozen=True)
class BetaFamily(Family):
    bounds: tuple[float, float] = (0.0, 1.0)

    name = "beta"
    link = "logit"
    support = "continuous"
    setting_keys = ("bounds",)
    kernel = _KERNEL_SOURCE.build_kernels().unbounded
    dispersion_kernels = _KERNEL_SOURCE.build_kernels(has_dispersion=True)

    def apply_settings(self, settings: Mapping[str, Any]) -> Self:
        bounds = settings.get("bounds", self.bounds)
        if not (
            isinstance(bounds, list | tuple)
            and len(bounds) == 2
            and all(type(bound) in (int, float) and abs(bound) < 2**53 for bound in bounds)
            and bounds[0] < bounds[1]
        ):
            raise ValueError("bounds must list two increasing finite numbers, as in [0, 100]")
        return replace(self, bounds=(float(bounds[0]), float(bounds[1])))

    @property
    def _width(self) -> float:
        return self.bounds[1] - self.bounds[0]

    def _is_interior(self, y: FloatArray) -> BoolArray:
        return (y > self.bounds[0]) & (y < self.bounds[1])

    def _compute_log_distances(self, y: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the log distances of `y` from the two bounds, or 0 where `y` is not in the interior."""
        is_interior = self._is_interior(y)
        return np.log(np.where(is_interior, y - self.bounds[0], 1)), np.log(
            np.where(is_interior, self.bounds[1] - y, 1)
        )

    def _to_proportions(self, y: FloatArray) -> FloatArray:
        return (y - self.bounds[0]) / self._width

    def find_violations(self, y: FloatArray, data: DataColumns) -> SupportViolations:
        lower, upper = self.bounds
        yield (y < lower) | (y > upper), "", f"a value must lie within bounds = [{lower:g}, {upper:g}]"
        if not self.point_masses:
            yield np.isin(y, self.bounds), "", 'a value cannot equal a bound, as it can under "ordered_beta"'

    def get_support_interval(self, data: DataColumns) -> tuple[float, FloatArray | float]:
        return self.bounds

    def list_parameters(self, y: FloatArray, data: DataColumns) -> tuple[FamilyParameter, ...]:
        """The initial shape is the moment estimate, from Var(y) = p (1 - p) / (1 + shape)."""
        proportions = self._to_proportions(y[self._is_interior(y)])
        variance = proportions.var() if len(proportions) else 0.0
        shape = proportions.mean() * (1 - proportions.mean()) / variance - 1 if variance > 1e-12 else 5.0
        return (
            FamilyParameter(
                "shape", default_prior="log_normal(meanlog=2, sdlog=2)", initial_value=max(float(shape), 1.0)
            ),
        )

    def estimate_location_and_scale(self, y: FloatArray, data: DataColumns) -> tuple[float, float]:
        proportions = self._to_proportions(y[self._is_interior(y)])
        return float(logit((proportions.sum() + 0.5) / (len(proportions) + 1))), 1.0

    def initialize_sites(self, y: FloatArray, data: DataColumns) -> GaussianSites:
        proportions = np.clip(self._to_proportions(y), 0.03, 0.97)
        return [(proportions * (1 - proportions), logit(proportions))]

    def compute_site_scale(self, parameters: Sequence[Any]) -> Any:
        return 1 + parameters[0]

    def build_kernel_data(self, y: FloatArray, data: DataColumns) -> ArraySequence:
        return [np.subtract(*self._compute_log_distances(y))]

    def compute_log_constant(self, y: FloatArray, data: DataColumns) -> FloatArray:
        log_jacobian = math.log(self._width) - np.add(*self._compute_log_distances(y))
        return np.where(self._is_interior(y), log_jacobian - math.log(2 * math.pi) / 2, 0.0)

    def mean(self, eta: ArraySequence, parameters: ArraySequence, data: DataColumns) -> FloatArray:
        return self.bounds[0] + self._width * expit(eta[0])

    def draw_samples(
        self, rng: np.random.Generator, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        """A draw that rounds to a bound is replaced by the nearest float in the interior."""
        lower, upper = self.bounds
        samples = lower + self._width * draw_proportions(rng, eta[0], parameters[0])
        return np.clip(samples, np.nextafter(lower, upper), np.nextafter(upper, lower))


@dataclass(frozen=True)
class OrderedBetaFamily(BetaFamily):
    """P(y = lower bound) = logistic(lower cutpoint - eta), and P(y = upper bound) = logistic(eta - upper cutpoint)."""

    name = "ordered_beta"
    kernel = _evaluate_ordered
    dispersion_kernels = KernelPair(_evaluate_ordered_with_dispersion, None)

    @property
    def point_masses(self) -> tuple[float, ...]:
        return self.bounds

    def _get_categories(self, y: FloatArray) -> FloatArray:
        return 1.0 * (y > self.bounds[0]) + (y >= self.bounds[1])

    def list_parameters(self, y: FloatArray, data: DataColumns) -> tuple[FamilyParameter, ...]:
        counts = np.bincount(self._get_categories(drop_missing(y)).astype(int), minlength=3) + 0.5
        lower, upper = self.estimate_location_and_scale(y, data)[0] + logit(
            np.cumsum(counts)[:2] / counts.sum()
        )
        cutpoint = FamilyParameter(
            "cutpoint", prior_key="cutpoints", default_prior="normal(mean=0, sd=5)", support="increasing"
        )
        return (
            *super().list_parameters(y, data),
            replace(cutpoint, term="lower", initial_value=float(lower), support="real"),
            replace(cutpoint, term="upper", initial_value=float(upper)),
        )

    def build_kernel_data(self, y: FloatArray, data: DataColumns) -> ArraySequence:
        return [*super().build_kernel_data(y, data), self._get_categories(y)]

    def mean(self, eta: ArraySequence, parameters: ArraySequence, data: DataColumns) -> FloatArray:
        above_lower, at_upper = (expit(eta[0] - cutpoint) for cutpoint in parameters[1:])
        return self.bounds[0] + self._width * (at_upper + (above_lower - at_upper) * expit(eta[0]))

    def draw_samples(
        self, rng: np.random.Generator, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        location, shape, lower_cutpoint, upper_cutpoint = np.broadcast_arrays(eta[0], *parameters)
        latent, interior = rng.logistic(location), super().draw_samples(rng, [location], [shape], data)
        return np.where(
            latent < lower_cutpoint,
            self.bounds[0],
            np.where(latent > upper_cutpoint, self.bounds[1], interior),
        )
