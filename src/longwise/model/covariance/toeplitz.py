"""The Toeplitz covariance: one autocorrelation for each lag.

R is positive definite if and only if every partial autocorrelation is in (-1, 1), so the priors are on those.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.model.covariance.base import CorrelationParameter, CorrelationTable, CovarianceStructure


class Toeplitz(CovarianceStructure):
    description = "Toeplitz"
    spacing = "steps"

    def list_correlations(self, positions: FloatArray) -> list[CorrelationParameter]:
        max_lag = int(positions[-1] - positions[0])
        return [CorrelationParameter("autocorrelation", lag=lag) for lag in range(1, max_lag + 1)]

    def tabulate_correlations(
        self, parameters: Sequence[Any], positions: FloatArray, first: IntArray, second: IntArray
    ) -> CorrelationTable:
        return list(parameters), (positions[second] - positions[first]).astype(np.int64) - 1

    def convert_from_prior_scale(self, values: Sequence[Any]) -> list[Any]:
        return _run_durbin_levinson(values, is_partial=True)[0]

    def convert_to_prior_scale(self, parameters: Sequence[Any]) -> list[Any]:
        return _run_durbin_levinson(parameters, is_partial=False)[1]


def _run_durbin_levinson(values: Sequence[Any], *, is_partial: bool) -> tuple[list[Any], list[Any]]:
    """Return the autocorrelations and the partial autocorrelations by lag. `is_partial` states which `values` has."""
    autocorrelations, partials, coefficients = list[Any](), list[Any](), list[Any]()
    innovation_variance: Any = 1.0
    for value in values:
        prediction = sum(a * b for a, b in zip(coefficients, reversed(autocorrelations), strict=True))
        partial = value if is_partial else (value - prediction) / innovation_variance
        autocorrelations.append(prediction + partial * innovation_variance if is_partial else value)
        partials.append(partial)
        coefficients = [a - partial * b for a, b in zip(coefficients, reversed(coefficients), strict=True)]
        coefficients.append(partial)
        innovation_variance = innovation_variance * (1 - partial * partial)
    return autocorrelations, partials
