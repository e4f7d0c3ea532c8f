"""The unstructured covariance: one correlation for each pair of visits."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

from longwise.arrays import FloatArray, IntArray
from longwise.model.covariance.base import CorrelationParameter, CorrelationTable, CovarianceStructure


def compute_pair_indices(first: IntArray, second: IntArray, visit_count: int) -> IntArray:
    """Return the index of each pair (`first`, `second`) in `combinations(range(visit_count), 2)`."""
    return first * (2 * visit_count - first - 1) // 2 + second - first - 1


class Unstructured(CovarianceStructure):
    description = "unstructured"
    spacing = "none"
    has_matrix_prior = True

    def list_correlations(self, positions: FloatArray) -> list[CorrelationParameter]:
        return [CorrelationParameter("correlation", pair) for pair in combinations(range(len(positions)), 2)]

    def tabulate_correlations(
        self, parameters: Sequence[Any], positions: FloatArray, first: IntArray, second: IntArray
    ) -> CorrelationTable:
        return list(parameters), compute_pair_indices(first, second, len(positions))
