"""Functionals of an outcome's distribution given its predictors: probabilities, and back-transformed means.

Each is presented as the `mean` of a wrapped family, so that it is averaged over effects and subjects as a mean is.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.special import expit

from longwise.arrays import FloatArray
from longwise.families.base import ArraySequence, DataColumns, Family
from longwise.families.bounded import TRUNCATION_DEFAULTS
from longwise.families.dispersion import DISPERSION_PREDICTOR
from longwise.families.links import PROBABILITY_LINKS
from longwise.families.nominal import NominalFamily
from longwise.families.ordinal import OrdinalFamily

_NORMAL_NODES = np.arange(-24, 25) / 4  # the trapezoid rule, to 6 sds


@dataclass(frozen=True)
class Functional:
    """A function of the family's arguments. `label` describes it in tables."""

    label: str
    is_probability: ClassVar[bool] = True

    def get_link(self) -> str:
        """Return "log" if the value may be proportional to exp(eta), which is integrated in closed form."""
        return "logit"

    def is_compiled(self, family: Family) -> bool:
        """Return whether `evaluate` calls a compiled kernel, which accepts only plain arrays."""
        return False

    def list_predictors(self, family: Family) -> list[int]:
        """Return the indices of the predictors on which the value depends."""
        return list(range(len(family.predictors)))

    def evaluate(
        self, family: Family, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class ZeroPartProbability(Functional):
    """The probability of the zero part, or with `is_complement` of the other part."""

    is_complement: bool = False

    def list_predictors(self, family: Family) -> list[int]:
        return [1]

    def evaluate(
        self, family: Family, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> Any:
        return expit(-eta[1] if self.is_complement else eta[1])


@dataclass(frozen=True)
class CategoryProbability(Functional):
    """The probability that an ordinal, nominal or binary outcome is in one of `categories`, which are indices."""

    categories: tuple[int, ...]

    def evaluate(
        self, family: Family, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> Any:
        if isinstance(family, NominalFamily):
            probabilities = family.compute_probabilities(eta)
            return sum(probabilities[category] for category in self.categories)
        if not isinstance(family, OrdinalFamily):
            probability = family.mean(eta, parameters, data)
            return probability if self.categories == (1,) else 1 - probability
        survival = PROBABILITY_LINKS[family.link].survival
        # P(category >= k), without the terms that cancel between adjacent categories.
        signs = np.diff(np.isin(np.arange(len(parameters) + 1), self.categories).astype(int))
        terms = (
            sign * survival(cutpoint - eta[0])
            for sign, cutpoint in zip(signs, parameters, strict=True)
            if sign
        )
        return sum(terms, float(0 in self.categories))


@dataclass(frozen=True)
class IntervalProbability(Functional):
    """P(lower < Y <= upper) for the truncated, uncensored outcome, or with `is_complement` one minus that."""

    lower: float
    upper: float
    is_complement: bool = False

    def is_compiled(self, family: Family) -> bool:
        return True

    def evaluate(
        self, family: Family, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> Any:
        unbounded = family if family.bounded_kernel else family.inner  # type: ignore[attr-defined]

        def compute_log_probability(lower: Any, upper: Any) -> FloatArray:
            support_lower, support_upper = unbounded.get_support_interval(data)
            is_empty = np.maximum(lower, support_lower) >= np.minimum(upper, support_upper)
            interval = np.where(is_empty, -np.inf, lower), np.where(is_empty, np.inf, upper)
            result = unbounded.compute_log_interval_probability(interval, eta, parameters, data)
            return np.where(is_empty, -np.inf, result.log_density)

        minimum, maximum = (data.get(key, default) for key, default in TRUNCATION_DEFAULTS.items())
        minimum = minimum - (family.support == "count")
        log_probability = compute_log_probability(
            np.maximum(self.lower, minimum), np.minimum(self.upper, maximum)
        )
        if TRUNCATION_DEFAULTS.keys() & data.keys():
            log_probability = log_probability - compute_log_probability(minimum, maximum)
        probability = -np.expm1(log_probability) if self.is_complement else np.exp(log_probability)
        return np.where(np.isnan(sum(eta)), np.nan, probability)


@dataclass(frozen=True)
class BackTransformedMean(Functional):
    """E[g^-1(Y)] for a Gaussian Y = g(column): `multiplier * inverse(Y) + shift`, averaged over the residual."""

    function: str  # a key of `INVERSE_TRANSFORMS`
    multiplier: float
    shift: float
    is_probability = False

    def get_link(self) -> str:
        return "log" if self.function in _LOG_BASES else "logit"

    def evaluate(
        self, family: Family, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> Any:
        sd = np.exp(eta[-1]) if DISPERSION_PREDICTOR in family.predictors else parameters[0]
        return self.multiplier * INVERSE_TRANSFORMS[self.function](eta[0], sd) + self.shift


def _compute_logistic_normal_mean(mean: Any, sd: Any) -> Any:
    weights = np.exp(-0.5 * _NORMAL_NODES**2)
    return sum(
        weight * expit(mean + sd * node)
        for node, weight in zip(_NORMAL_NODES, weights / weights.sum(), strict=True)
    )


def _make_log_normal_mean(base: float) -> Callable[[Any, Any], Any]:
    return lambda mean, sd: np.exp(math.log(base) * mean + (math.log(base) * sd) ** 2 / 2)


_LOG_BASES = {"log": math.e, "log2": 2.0, "log10": 10.0}
# By the function g on the left side: E[g^-1(Y)] as a function of the mean and the sd of a Gaussian Y.
INVERSE_TRANSFORMS: dict[str, Callable[[Any, Any], Any]] = {
    **{name: _make_log_normal_mean(base) for name, base in _LOG_BASES.items()},
    "sqrt": lambda mean, sd: mean * mean + sd * sd,
    "qlogis": _compute_logistic_normal_mean,
}


class FunctionalFamily:
    """The part of a family's interface that marginal means use. Its `mean` is `functional` of `family`.

    It takes only the predictors in `predictor_indices`.
    """

    support = "continuous"

    def __init__(self, family: Family, functional: Functional) -> None:
        self._family, self._functional = family, functional
        self.predictor_indices = functional.list_predictors(family)
        self.link, self.is_compiled = functional.get_link(), functional.is_compiled(family)
        self.compute_site_scale = family.compute_site_scale

    @property
    def nominal_categories(self) -> tuple[int, ...]:
        """The categories whose probability this is, if the family is nominal."""
        functional, is_nominal = self._functional, self._family.support == "nominal"
        return functional.categories if is_nominal and isinstance(functional, CategoryProbability) else ()

    def count_mean_predictors(self, data: DataColumns) -> int:
        return len(self.predictor_indices)

    def find_unbounded_predictor(self, data: DataColumns) -> None:
        return None

    def mean(self, eta: ArraySequence, parameters: ArraySequence, data: DataColumns) -> Any:
        eta_by_index = dict(zip(self.predictor_indices, eta, strict=True))
        all_eta = [eta_by_index.get(index, np.zeros(())) for index in range(len(self._family.predictors))]
        return self._functional.evaluate(self._family, all_eta, parameters, data)
