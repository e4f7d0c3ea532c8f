"""The nominal (multinomial logit) family: log(P(y = k) / P(y = reference)) = eta_k, for unordered categories."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from longwise.arrays import FloatArray
from longwise.compiled.cache import CompiledFunction
from longwise.compiled.elementary import exp, log, maximum
from longwise.compiled.simd import select_less, splat
from longwise.compiled.special import absolute
from longwise.families.base import ArraySequence, DataColumns, FamilyPredictor, GaussianSites
from longwise.families.buffers import LikelihoodBuffers
from longwise.families.categorical import CategoricalFamily


@CompiledFunction
def _evaluate_unbounded(buffers: LikelihoodBuffers) -> float:
    predictor_count = buffers.stride
    for block_index in range(buffers.block_count):
        offset, row = block_index * predictor_count, buffers.data + block_index * buffers.data_stride
        weight, category, eta, gradient = row[0], row[1], buffers.eta + offset, buffers.gradient + offset
        max_eta, observed_eta = splat(0.0), splat(0.0)
        for k in range(predictor_count):
            max_eta = maximum(max_eta, eta[k])
            observed_eta = select_less(absolute(category - (k + 1)), 0.5, eta[k], observed_eta)
        total = exp(-max_eta)
        for k in range(predictor_count):
            gradient[k] = exp(eta[k] - max_eta)
            total = total + gradient[k]
        for k in range(predictor_count):
            indicator = select_less(absolute(category - (k + 1)), 0.5, 1.0, 0.0)
            gradient[k] = weight * (indicator - gradient[k] / total)
        buffers.log_density[offset] = weight * (observed_eta - max_eta - log(total))
    return 0.0


@dataclass(frozen=True)
class NominalFamily(CategoricalFamily):
    """The first of `levels` is the reference. Each other category has a predictor, with the outcome's formula."""

    name = "nominal"
    link = "logit"
    support = "nominal"
    setting_keys = ("levels",)
    kernel = _evaluate_unbounded

    @property
    def predictors(self) -> tuple[FamilyPredictor, ...]:
        """Until `levels` is set there is one predictor, which represents them all."""
        if not self.levels:
            return super().predictors
        return tuple(
            FamilyPredictor(f"category[{label}]", "logit", uses_main_formula=True)
            for label in self.labels[1:]
        )

    def estimate_location_and_scale(self, y: FloatArray, data: DataColumns) -> tuple[float, float]:
        return self.estimate_predictor_location_and_scale(0, y, data)

    def estimate_predictor_location_and_scale(
        self, predictor_index: int, y: FloatArray, data: DataColumns
    ) -> tuple[float, float]:
        counts = self.count_categories(y)
        return float(np.log(counts[predictor_index + 1] / counts[0])), 1.0

    def initialize_sites(self, y: FloatArray, data: DataColumns) -> GaussianSites:
        """Each site is the Newton step in one predictor, from the categories' overall proportions."""
        counts, category = self.count_categories(y), self.get_category_indices(y)
        sites = []
        for index, proportion in enumerate(counts[1:] / counts.sum(), 1):
            site_precision = np.full_like(y, proportion * (1 - proportion))
            step = ((category == index) - proportion) / site_precision
            sites.append((site_precision, np.log(counts[index] / counts[0]) + step))
        return sites

    def build_kernel_data(self, y: FloatArray, data: DataColumns) -> ArraySequence:
        return [1.0 * self.get_category_indices(y)]

    def compute_probabilities(self, eta: ArraySequence) -> list[FloatArray]:
        """Return the probability of each category of `levels`."""
        log_total = reduce(np.logaddexp, eta, np.zeros(()))
        return [np.exp(category_eta - log_total) for category_eta in [np.zeros(()), *eta]]

    def mean(self, eta: ArraySequence, parameters: ArraySequence, data: DataColumns) -> FloatArray:
        """Return NaN, since unordered categories have no mean."""
        return sum(eta) * np.nan  # type: ignore[return-value]

    def draw_samples(
        self, rng: np.random.Generator, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        cumulative_probabilities = np.cumsum(self.compute_probabilities(eta)[:-1], axis=0)
        uniform = rng.random(cumulative_probabilities.shape[1:])
        return self.scores[(uniform > cumulative_probabilities).sum(axis=0)]
