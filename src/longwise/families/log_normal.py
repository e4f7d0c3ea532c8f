"""The log-normal family: log y ~ N(eta, sd^2), so that exp(eta) is the median."""

import numpy as np

from longwise.arrays import FloatArray
from longwise.families.base import ArraySequence, DataColumns, GaussianSites, Interval, SupportViolations
from longwise.families.gaussian import GaussianFamily


class LogNormalFamily(GaussianFamily):
    name = "log_normal"
    link = "log"
    data_keys = ()
    has_gaussian_residual = False
    dispersion_effect = "unbounded"

    def find_violations(self, y: FloatArray, data: DataColumns) -> SupportViolations:
        yield y <= 0, "", "a value must be above 0"

    def get_support_interval(self, data: DataColumns) -> tuple[float, FloatArray | float]:
        return 0.0, np.inf

    def estimate_location_and_scale(self, y: FloatArray, data: DataColumns) -> tuple[float, float]:
        return super().estimate_location_and_scale(np.log(y), data)

    def initialize_sites(self, y: FloatArray, data: DataColumns) -> GaussianSites:
        return super().initialize_sites(np.log(y), data)

    def build_kernel_data(self, y: FloatArray, data: DataColumns) -> ArraySequence:
        return super().build_kernel_data(np.log(y), data)

    def compute_log_constant(self, y: FloatArray, data: DataColumns) -> FloatArray:
        return super().compute_log_constant(y, data) - np.log(y)

    def mean(self, eta: ArraySequence, parameters: ArraySequence, data: DataColumns) -> FloatArray:
        return np.exp(eta[0] + parameters[0] ** 2 / 2)

    def compute_truncated_mean(
        self, interval: Interval, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        """The size-biased density y p(y) / E[Y] is log-normal with eta + sd^2 in place of eta."""
        variance = parameters[0] ** 2
        log_shifted_probability, log_probability = (
            self.compute_log_interval_probability(interval, [log_median], parameters, data).log_density
            for log_median in (eta[0] + variance, eta[0])
        )
        return np.exp(eta[0] + variance / 2 + log_shifted_probability - log_probability)

    def draw_samples(
        self, rng: np.random.Generator, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        return np.exp(super().draw_samples(rng, eta, parameters, data))
