"""Probabilities of a comparison with a threshold, for the beta and the semicontinuous families.

Their distribution is a mixture of point masses and a continuous part, and they have no kernel for intervals.
"""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import betainc, expit, gammainc, gammaincc, ndtr

from longwise.families.base import ArraySequence, DataColumns, Family
from longwise.families.beta import BetaFamily
from longwise.families.dispersion import DISPERSION_PREDICTOR
from longwise.families.functionals import Functional
from longwise.families.semicontinuous import HurdleGammaFamily

COMPARATORS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


@dataclass(frozen=True)
class ThresholdProbability(Functional):
    """P(Y `symbol` `threshold`), where `symbol` is a key of `COMPARATORS`."""

    symbol: str
    threshold: float

    def is_compiled(self, family: Family) -> bool:
        return True

    def evaluate(
        self, family: Family, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> Any:
        if DISPERSION_PREDICTOR in family.predictors:
            eta, parameters = eta[:-1], [np.exp(eta[-1]), *parameters]
        masses = _compute_point_masses(family.unwrapped, eta, parameters)
        if self.symbol in ("==", "!="):
            tail = np.full(np.broadcast(eta[0], parameters[0]).shape, float(self.symbol == "!="))
        else:
            tail = self._compute_continuous_tail(family.unwrapped, eta[0], parameters[0])
        selected_masses = (
            mass
            for point, mass in zip(family.point_masses, masses, strict=True)
            if COMPARATORS[self.symbol](point, self.threshold)
        )
        return sum(selected_masses, (1 - sum(masses)) * tail)

    def _compute_continuous_tail(self, family: Family, location: Any, dispersion: Any) -> Any:
        is_upper = ">" in self.symbol
        if isinstance(family, BetaFamily):
            lower, upper = family.bounds
            proportion = np.clip((self.threshold - lower) / (upper - lower), 0, 1)
            a, b = dispersion * expit(location), dispersion * expit(-location)
            return betainc(b, a, 1 - proportion) if is_upper else betainc(a, b, proportion)
        threshold = max(self.threshold, 0)
        if isinstance(family, HurdleGammaFamily):
            return (gammaincc if is_upper else gammainc)(
                dispersion, dispersion * threshold * np.exp(-location)
            )
        z = ((np.log(threshold) if threshold else -np.inf) - location) / dispersion
        return ndtr(-z if is_upper else z)


def _compute_point_masses(family: Family, eta: ArraySequence, parameters: ArraySequence) -> list[Any]:
    """Return the probability of each of `family.point_masses`."""
    if family.has_zero_part:
        return [expit(eta[1])]
    return [expit(parameters[1] - eta[0]), expit(eta[0] - parameters[2])] if family.point_masses else []
