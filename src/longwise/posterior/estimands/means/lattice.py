"""Deterministic quasi-Monte Carlo points from a shifted rank-1 lattice."""

from functools import cache

import numpy as np
from scipy.special import gammaln, ndtri

from longwise.arrays import FloatArray, IntArray

POINT_COUNT = 1021  # Must be prime.
MAX_DIMENSIONS = POINT_COUNT // 2
_LOG_RATES = np.linspace(-7, 6, 521)


@cache
def _build_lattice_ranks() -> IntArray:
    """Return the rank of each point's coordinate, as (dimensions, points).

    The first 64 generators come from the component-by-component construction: each minimises the worst-case
    error, given the previous ones.
    """
    index, generators = np.arange(POINT_COUNT), np.arange(1, MAX_DIMENSIONS + 1)
    coordinates = np.outer(generators, index) % POINT_COUNT
    kernel = 2 * np.pi**2 * ((index / POINT_COUNT) ** 2 - index / POINT_COUNT + 1 / 6)[coordinates]
    product, order = np.ones(POINT_COUNT), [0]
    for dimension in range(63):
        product *= 1 + kernel[order[-1]] / (4 + 2 * dimension)
        errors = np.round(kernel @ product, 7)
        errors[order] = np.inf
        order.append(int(errors.argmin()))
    unused_indices = np.setdiff1d(generators - 1, order)
    shifts = (POINT_COUNT * (generators * (np.sqrt(5) - 1) / 2 % 1)).astype(np.int64)
    shifted = (coordinates[[*order, *unused_indices]] + shifts[:, None]) % POINT_COUNT
    return np.minimum(
        2 * shifted, 2 * (POINT_COUNT - shifted) - 1
    )  # The tent transform makes any integrand periodic.


class LatticeSampler:
    """Each method call consumes the next lattice dimension. Earlier dimensions have lower discrepancy."""

    def __init__(self) -> None:
        self._ranks = iter(_build_lattice_ranks())

    def next_uniform(self) -> FloatArray:
        return (next(self._ranks) + 0.5) / POINT_COUNT

    def next_normal(self) -> FloatArray:
        return _compute_normal_scores()[next(self._ranks)]

    def next_positive_poisson(self, log_rate: FloatArray) -> FloatArray:
        """Return zero-truncated Poisson counts by tabulated inversion.

        Above `_LOG_RATES[-1]`, the counts are scaled in proportion to the rate.
        """
        min_log_rate, max_log_rate, table_size = float(_LOG_RATES[0]), float(_LOG_RATES[-1]), len(_LOG_RATES)
        column_index = (
            (np.clip(np.nan_to_num(log_rate), min_log_rate, max_log_rate) - min_log_rate)
            * ((table_size - 1) / (max_log_rate - min_log_rate))
            + 0.5
        ).astype(np.int32)
        return _compute_poisson_quantiles().take(column_index + table_size * next(self._ranks)) * np.exp(
            np.maximum(log_rate - max_log_rate, 0)
        )


@cache
def _compute_normal_scores() -> FloatArray:
    return ndtri((np.arange(POINT_COUNT) + 0.5) / POINT_COUNT).astype(np.float32)


@cache
def _compute_poisson_quantiles() -> FloatArray:
    """Return the zero-truncated Poisson quantiles, as (ranks, log rates)."""
    counts = np.arange(1, 520)
    cumulative = np.exp(np.outer(_LOG_RATES, counts) - gammaln(counts + 1)).cumsum(axis=1)
    probabilities = (np.arange(POINT_COUNT) + 0.5) / POINT_COUNT
    return np.stack([1 + np.searchsorted(row, probabilities * row[-1]) for row in cumulative], axis=1).astype(
        np.float32
    )
