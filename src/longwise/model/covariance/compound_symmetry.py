"""Compound symmetry: R_jk = rho, which is positive definite over m visits for -1 / (m - 1) < rho < 1."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.model.covariance.base import CorrelationParameter, CorrelationTable, CovarianceStructure


class CompoundSymmetry(CovarianceStructure):
    description = "compound symmetric"
    spacing = "none"

    def list_correlations(self, positions: FloatArray) -> list[CorrelationParameter]:
        return [CorrelationParameter("correlation", lower=-1 / max(len(positions) - 1, 1))]

    def tabulate_correlations(
        self, parameters: Sequence[Any], positions: FloatArray, first: IntArray, second: IntArray
    ) -> CorrelationTable:
        return list(parameters), np.zeros_like(first)
