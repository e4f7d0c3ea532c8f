"""The Gaussian family: y ~ N(eta, sd^2), where sd is either a parameter or known for each row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from longwise.arrays import FloatArray
from longwise.compiled.cache import inlined
from longwise.compiled.elementary import log
from longwise.compiled.simd import SimdVector, select_less, sqrt
from longwise.compiled.special import compute_normal_log_tail
from longwise.families.base import (
    ArraySequence,
    DataColumns,
    Family,
    FamilyParameter,
    GaussianSites,
    LinkName,
    SupportViolations,
    drop_missing,
)
from longwise.families.kernels import KernelSource
from longwise.families.terms import LikelihoodArguments, LikelihoodTerm, make_term


@inlined
def compute_log_density(y: SimdVector, arguments: LikelihoodArguments) -> LikelihoodTerm:
    """The sd is the sd parameter / sqrt(known precision). One of the two is always 1."""
    inverse_sd, residual = 1.0 / arguments.first_parameter, y - arguments.eta
    gradient = arguments.auxiliary_data * (inverse_sd * inverse_sd) * residual
    return make_term(
        -0.5 * gradient * residual - log(arguments.first_parameter),
        gradient,
        (gradient * residual - 1.0) * inverse_sd,
        0.0,
    )


@inlined
def _compute_log_tail(y: SimdVector, arguments: LikelihoodArguments) -> tuple[SimdVector, LikelihoodTerm]:
    side = select_less(y, arguments.eta, 1.0, -1.0)
    dz_deta = side * sqrt(arguments.auxiliary_data) / arguments.first_parameter
    z = (arguments.eta - y) * dz_deta
    log_tail, gradient = compute_normal_log_tail(z)
    return side, make_term(log_tail, gradient * dz_deta, -gradient * z / arguments.first_parameter, 0.0)


_KERNEL_SOURCE = KernelSource(compute_log_density, _compute_log_tail, parameter_count=1, column_count=2)


def _compute_known_precision(y: FloatArray, data: DataColumns) -> FloatArray:
    return data.get("known_sd", np.ones_like(y)) ** -2.0


def compute_mean_and_sd(y: FloatArray) -> tuple[float, float]:
    observed = drop_missing(y)
    return (float(observed.mean()), float(observed.std()) or 1.0) if len(observed) else (0.0, 1.0)


def make_residual_scale_parameter(kind: str, prior_key: str, scale: float) -> FamilyParameter:
    prior = f"half_t(df=3, scale={2.5 * scale:.3g})"
    return FamilyParameter(
        kind, "residual", prior_key=prior_key, default_prior=prior, initial_value=scale / 2
    )


class GaussianFamily(Family):
    name = "gaussian"
    link: LinkName = "identity"
    support = "continuous"
    data_keys: tuple[str, ...] = ("known_sd",)
    is_conjugate = True
    has_gaussian_residual = True
    dispersion_site_precision = 2.0
    kernel, bounded_kernel = _KERNEL_SOURCE.build_kernels()
    dispersion_kernels = _KERNEL_SOURCE.build_kernels(has_dispersion=True)

    def find_violations(self, y: FloatArray, data: DataColumns) -> SupportViolations:
        if "known_sd" in data:
            yield data["known_sd"] <= 0, "known_sd", "a known sd must be above 0"

    def list_parameters(self, y: FloatArray, data: DataColumns) -> tuple[FamilyParameter, ...]:
        if "known_sd" in data:
            return ()
        return (
            make_residual_scale_parameter("sd", "residual", self.estimate_location_and_scale(y, data)[1]),
        )

    def get_residual_sd_index(self, data: DataColumns) -> int | None:
        return 0 if self.has_gaussian_residual and "known_sd" not in data else None

    def estimate_location_and_scale(self, y: FloatArray, data: DataColumns) -> tuple[float, float]:
        return compute_mean_and_sd(y)

    def initialize_sites(self, y: FloatArray, data: DataColumns) -> GaussianSites:
        return [(_compute_known_precision(y, data), y)]

    def compute_site_scale(self, parameters: Sequence[Any]) -> Any:
        return 1 / (parameters[0] * parameters[0]) if parameters else 1.0

    def build_kernel_data(self, y: FloatArray, data: DataColumns) -> ArraySequence:
        return [y, _compute_known_precision(y, data)]

    def compute_log_constant(self, y: FloatArray, data: DataColumns) -> FloatArray:
        return np.log(_compute_known_precision(y, data) / (2 * np.pi)) / 2

    def mean(self, eta: ArraySequence, parameters: ArraySequence, data: DataColumns) -> FloatArray:
        return eta[0]

    def draw_samples(
        self, rng: np.random.Generator, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        return rng.normal(eta[0], data["known_sd"] if "known_sd" in data else parameters[0])
