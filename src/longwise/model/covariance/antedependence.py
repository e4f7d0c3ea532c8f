"""First-order antedependence: R_jk is the product of the correlations of adjacent visits from j to k."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import Any

from longwise.arrays import FloatArray, IntArray
from longwise.model.covariance.base import CorrelationParameter, CorrelationTable, CovarianceStructure
from longwise.model.covariance.unstructured import compute_pair_indices


class Antedependence(CovarianceStructure):
    description = "first-order antedependent"
    spacing = "order"

    def list_correlations(self, positions: FloatArray) -> list[CorrelationParameter]:
        return [CorrelationParameter("correlation", pair) for pair in pairwise(range(len(positions)))]

    def tabulate_correlations(
        self, parameters: Sequence[Any], positions: FloatArray, first: IntArray, second: IntArray
    ) -> CorrelationTable:
        products = [
            value for start in range(len(parameters)) for value in accumulate(parameters[start:], mul)
        ]
        return products, compute_pair_indices(first, second, len(positions))
