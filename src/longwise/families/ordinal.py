"""The ordinal (cumulative) family: P(y <= k) = F(cutpoint_k - eta). A larger eta raises the category."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from longwise.arrays import FloatArray
from longwise.compiled.cache import CompiledFunction, inlined
from longwise.compiled.memory import as_float_pointer
from longwise.compiled.simd import SimdVector, select_less, splat
from longwise.compiled.special import absolute, compute_log1mexp, compute_logistic
from longwise.families.base import (
    ArraySequence,
    DataColumns,
    FamilyParameter,
    GaussianSites,
    LinkName,
)
from longwise.families.buffers import LikelihoodBuffers
from longwise.families.categorical import CategoricalFamily
from longwise.families.links import (
    PROBABILITY_LINKS,
    LogOddsFunction,
    compute_cloglog_log_odds,
    compute_probit_log_odds,
    read_link,
)

_OUTER_CUTPOINT = 1e300  # represents the infinite cutpoints below the first category and above the last
_OUTER_LOG_ODDS = 1e30

# Maps a category's lower cutpoint, its upper cutpoint and eta to its log probability, and to the derivatives with
# respect to eta, the lower cutpoint and the upper cutpoint.
CategoryFunction = Callable[
    [SimdVector, SimdVector, SimdVector], tuple[SimdVector, SimdVector, SimdVector, SimdVector]
]


@inlined
def compute_logit_category(
    lower: SimdVector, upper: SimdVector, eta: SimdVector
) -> tuple[SimdVector, SimdVector, SimdVector, SimdVector]:
    """Uses logistic(b) - logistic(a) = logistic(b) logistic(-a) (1 - exp(a - b)) to avoid cancellation."""
    _, partial_upper, log_upper, _ = compute_logistic(upper - eta)
    partial_lower, _, _, log_lower = compute_logistic(lower - eta)
    log_gap, partial_gap = compute_log1mexp(lower - upper)
    return (
        log_upper + log_lower + log_gap,
        partial_lower - partial_upper,
        partial_gap - partial_lower,
        partial_upper - partial_gap,
    )


@inlined
def _compute_linked_category(
    log_odds_function: LogOddsFunction, lower: SimdVector, upper: SimdVector, eta: SimdVector
) -> tuple[SimdVector, SimdVector, SimdVector, SimdVector]:
    lower_log_odds, lower_derivative = log_odds_function(
        select_less(-_OUTER_LOG_ODDS, lower, lower - eta, 0.0)
    )
    upper_log_odds, upper_derivative = log_odds_function(
        select_less(upper, _OUTER_LOG_ODDS, upper - eta, 0.0)
    )
    log_probability, _, partial_lower, partial_upper = compute_logit_category(
        select_less(-_OUTER_LOG_ODDS, lower, lower_log_odds, -_OUTER_LOG_ODDS),
        select_less(upper, _OUTER_LOG_ODDS, upper_log_odds, _OUTER_LOG_ODDS),
        splat(0.0),
    )
    partial_lower, partial_upper = partial_lower * lower_derivative, partial_upper * upper_derivative
    return log_probability, -partial_lower - partial_upper, partial_lower, partial_upper


@inlined
def _compute_probit_category(
    lower: SimdVector, upper: SimdVector, eta: SimdVector
) -> tuple[SimdVector, SimdVector, SimdVector, SimdVector]:
    return _compute_linked_category(compute_probit_log_odds, lower, upper, eta)


@inlined
def _compute_cloglog_category(
    lower: SimdVector, upper: SimdVector, eta: SimdVector
) -> tuple[SimdVector, SimdVector, SimdVector, SimdVector]:
    return _compute_linked_category(compute_cloglog_log_odds, lower, upper, eta)


@inlined
def evaluate_category_block(
    buffers: LikelihoodBuffers,
    category_function: CategoryFunction,
    block_index: int,
    category: SimdVector,
    cutpoint_offset: int,
    cutpoint_count: int,
) -> tuple[SimdVector, SimdVector]:
    """Return one block's weighted log probabilities and their eta derivatives, and accumulate the cutpoints'.

    The cutpoints start at index `cutpoint_offset` of the parameters.
    """
    weight = buffers.data[block_index * buffers.data_stride]
    cutpoints, cutpoint_gradient = (
        buffers.parameters + cutpoint_offset,
        buffers.parameter_gradient + cutpoint_offset,
    )
    lower, upper = splat(-_OUTER_CUTPOINT), splat(_OUTER_CUTPOINT)
    for k in range(cutpoint_count):
        lower = select_less(k + 0.5, category, cutpoints[k], lower)
        upper = select_less(absolute(category - k), 0.5, cutpoints[k], upper)
    log_probability, partial_eta, partial_lower, partial_upper = category_function(
        lower, upper, select_less(0.0, weight, buffers.eta[block_index * buffers.stride], 0.0)
    )
    partial_lower, partial_upper = weight * partial_lower, weight * partial_upper
    for k in range(cutpoint_count):
        partial_if_lower = select_less(absolute(category - (k + 1)), 0.5, partial_lower, 0.0)
        cutpoint_gradient[k] += select_less(absolute(category - k), 0.5, partial_upper, partial_if_lower)
    return weight * log_probability, weight * partial_eta


@inlined
def _evaluate_categories(buffers: LikelihoodBuffers, category_function: CategoryFunction) -> float:
    for block_index in range(buffers.block_count):
        offset, row = block_index * buffers.stride, buffers.data + block_index * buffers.data_stride
        buffers.log_density[offset], buffers.gradient[offset] = evaluate_category_block(
            buffers, category_function, block_index, row[1], 0, int(as_float_pointer(row + 2)[0])
        )
    return 0.0


@CompiledFunction
def _evaluate_logit(buffers: LikelihoodBuffers) -> float:
    return _evaluate_categories(buffers, compute_logit_category)


@CompiledFunction
def _evaluate_probit(buffers: LikelihoodBuffers) -> float:
    return _evaluate_categories(buffers, _compute_probit_category)


@CompiledFunction
def _evaluate_cloglog(buffers: LikelihoodBuffers) -> float:
    return _evaluate_categories(buffers, _compute_cloglog_category)


_KERNEL_BY_LINK = {"logit": _evaluate_logit, "probit": _evaluate_probit, "cloglog": _evaluate_cloglog}


@dataclass(frozen=True)
class OrdinalFamily(CategoricalFamily):
    link: LinkName = "logit"

    name = "ordinal"
    support = "ordered"
    setting_keys = ("levels", "scores", "link")

    @property
    def kernel(self) -> CompiledFunction:  # type: ignore[override]
        return _KERNEL_BY_LINK[self.link]

    def apply_settings(self, settings: Mapping[str, Any]) -> Self:
        return replace(super().apply_settings(settings), link=read_link(settings))

    def _compute_cumulative_proportions(self, y: FloatArray) -> FloatArray:
        """Return the smoothed proportion of `y` below each category, followed by 1."""
        counts = self.count_categories(y)
        return np.append(0, np.cumsum(counts) / counts.sum())

    def list_parameters(self, y: FloatArray, data: DataColumns) -> tuple[FamilyParameter, ...]:
        return tuple(
            FamilyParameter(
                "cutpoint",
                "",
                "|".join(label_pair),
                "centred_cutpoints",
                "normal(mean=0, sd=5)",
                initial_value,
                "increasing",
            )
            for label_pair, initial_value in zip(
                pairwise(self.labels),
                PROBABILITY_LINKS[self.link].quantile(self._compute_cumulative_proportions(y)[1:-1]).tolist(),
                strict=True,
            )
        )

    def estimate_location_and_scale(self, y: FloatArray, data: DataColumns) -> tuple[float, float]:
        return 0.0, 1.0

    def initialize_sites(self, y: FloatArray, data: DataColumns) -> GaussianSites:
        """The site precision is the curvature at eta = 0, and the site mean is the Newton step from there."""
        cumulative_proportions, category = (
            self._compute_cumulative_proportions(y),
            self.get_category_indices(y),
        )
        lower_cdf, upper_cdf = cumulative_proportions[category], cumulative_proportions[category + 1]
        site_precision = lower_cdf * (1 - lower_cdf) + upper_cdf * (1 - upper_cdf)
        variance_ratio = PROBABILITY_LINKS[self.link].variance / PROBABILITY_LINKS["logit"].variance
        site_mean = (lower_cdf + upper_cdf - 1) / site_precision
        return [(site_precision / variance_ratio, site_mean * np.sqrt(variance_ratio))]

    def build_kernel_data(self, y: FloatArray, data: DataColumns) -> ArraySequence:
        return [1.0 * self.get_category_indices(y), np.full_like(y, len(self.levels) - 1)]

    def mean(self, eta: ArraySequence, parameters: ArraySequence, data: DataColumns) -> FloatArray:
        score_increments = zip(np.diff(self.scores), parameters, strict=True)
        return self.scores[0] + sum(
            increment * PROBABILITY_LINKS[self.link].survival(cutpoint - eta[0])
            for increment, cutpoint in score_increments
        )

    def draw_samples(
        self, rng: np.random.Generator, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        location = np.broadcast_arrays(eta[0], *parameters)[0]
        latent = location + PROBABILITY_LINKS[self.link].quantile(rng.random(location.shape))
        return self.scores[sum(latent > cutpoint for cutpoint in parameters)]
