"""A wrapper that gives a family's sd, scale or shape a linear predictor, with a log link."""

import numpy as np

from longwise.arrays import FloatArray
from longwise.families.base import (
    ArraySequence,
    DataColumns,
    Family,
    FamilyParameter,
    FamilyPredictor,
    FamilyWrapper,
    GaussianSites,
    Interval,
    SupportViolations,
)

DISPERSION_PREDICTOR = FamilyPredictor("dispersion", "log")


def _to_inner_arguments(eta: ArraySequence, parameters: ArraySequence) -> tuple[ArraySequence, ArraySequence]:
    *inner_eta, log_dispersion = np.broadcast_arrays(*eta)
    return inner_eta, [np.exp(log_dispersion), *parameters]


class DispersionFamily(FamilyWrapper):
    """The last predictor is the log of the first parameter of `inner`."""

    def __init__(self, inner: Family) -> None:
        assert inner.dispersion_kernels
        super().__init__(inner)
        self.kernel, self.bounded_kernel = inner.dispersion_kernels
        self.other_predictors = (*inner.other_predictors, DISPERSION_PREDICTOR)

    def count_mean_predictors(self, data: DataColumns) -> int:
        return len(self.predictors) - (self.inner.dispersion_effect == "none")

    def find_unbounded_predictor(self, data: DataColumns) -> int | None:
        return len(self.predictors) - 1 if self.inner.dispersion_effect == "unbounded" else None

    def find_violations(self, y: FloatArray, data: DataColumns) -> SupportViolations:
        return self.inner.find_violations(y, data)

    def list_parameters(self, y: FloatArray, data: DataColumns) -> tuple[FamilyParameter, ...]:
        return self.inner.list_parameters(y, data)[1:]

    def estimate_location_and_scale(self, y: FloatArray, data: DataColumns) -> tuple[float, float]:
        return self.inner.estimate_location_and_scale(y, data)

    def estimate_predictor_location_and_scale(
        self, predictor_index: int, y: FloatArray, data: DataColumns
    ) -> tuple[float, float]:
        if predictor_index < len(self.inner.predictors):
            return self.inner.estimate_predictor_location_and_scale(predictor_index, y, data)
        return float(np.log(self.inner.list_parameters(y, data)[0].initial_value)), 1.0

    def initialize_sites(self, y: FloatArray, data: DataColumns) -> GaussianSites:
        initial_values = [parameter.initial_value for parameter in self.inner.list_parameters(y, data)]
        (site_precision, site_mean), *other_sites = self.inner.initialize_sites(y, data)
        return [
            (site_precision * self.inner.compute_site_scale(initial_values), site_mean),
            *other_sites,
            (
                np.full_like(y, self.inner.dispersion_site_precision),
                np.full_like(y, np.log(initial_values[0])),
            ),
        ]

    def build_kernel_data(self, y: FloatArray, data: DataColumns) -> ArraySequence:
        return self.inner.build_kernel_data(y, data)

    def compute_log_constant(self, y: FloatArray, data: DataColumns) -> FloatArray:
        return self.inner.compute_log_constant(y, data)

    def get_support_interval(self, data: DataColumns) -> tuple[float, FloatArray | float]:
        return self.inner.get_support_interval(data)

    def mean(self, eta: ArraySequence, parameters: ArraySequence, data: DataColumns) -> FloatArray:
        return self.inner.mean(*_to_inner_arguments(eta, parameters), data)

    def compute_truncated_mean(
        self, interval: Interval, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        return self.inner.compute_truncated_mean(interval, *_to_inner_arguments(eta, parameters), data)

    def draw_samples(
        self, rng: np.random.Generator, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        return self.inner.draw_samples(rng, *_to_inner_arguments(eta, parameters), data)
