"""First-order autoregression: R_jk = rho^|t_j - t_k|, for t in integer steps or in real time."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.model.covariance.base import (
    CorrelationParameter,
    CorrelationTable,
    CovarianceStructure,
    VisitSpacing,
)


class Autoregressive(CovarianceStructure):
    description = "first-order autoregressive"
    spacing: ClassVar[VisitSpacing] = "steps"
    can_extrapolate = True

    def list_correlations(self, positions: FloatArray) -> list[CorrelationParameter]:
        return [CorrelationParameter("autocorrelation", lower=0.0 if self.spacing == "time" else -1.0)]

    def tabulate_correlations(
        self, parameters: Sequence[Any], positions: FloatArray, first: IntArray, second: IntArray
    ) -> CorrelationTable:
        gaps = positions[second] - positions[first]
        gaps, gap_indices = np.unique(
            np.round(gaps) if self.spacing == "steps" else gaps, return_inverse=True
        )
        return [parameters[0] ** gaps], gap_indices


class ContinuousAutoregressive(Autoregressive):
    description = "continuous-time autoregressive"
    spacing: ClassVar[VisitSpacing] = "time"
