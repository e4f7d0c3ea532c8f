"""Finite mixture priors for coefficients, with RBesT's names: `mixnorm`, `mixbeta` and `mixgamma`.

A beta mixture describes the inverse logit of a coefficient, and a gamma mixture its exponential. All three are
represented as densities of the coefficient itself.
"""

import math
from dataclasses import asdict, dataclass
from functools import reduce
from typing import Any

import numpy as np

from longwise.arrays import FloatArray
from longwise.priors.scalars import Beta, Distribution, Gamma, Normal, SampleShape, import_scipy_special

_BISECTION_COUNT = 100
_MAX_BRACKET = (
    1e4  # replaces an infinite quantile of a component, whose probability or rate rounds to a bound
)


def compute_log_add_exp(x: Any, y: Any) -> Any:
    """Return log(exp(x) + exp(y)), with operations that a tape records. `shift` is a smooth maximum."""
    difference = x - y
    shift = (x + y + np.sqrt(difference * difference + 1)) / 2
    return shift + np.log(np.exp(x - shift) + np.exp(y - shift))


@dataclass(frozen=True)
class LogitBeta(Distribution):
    """The distribution of logit(p), where p is beta(a, b)."""

    name = "beta"
    a: float
    b: float

    @property
    def mean(self) -> float:
        return float(np.subtract(*import_scipy_special().digamma([self.a, self.b])))

    @property
    def sd(self) -> float:
        return math.sqrt(import_scipy_special().polygamma(1, [self.a, self.b]).sum())

    def log_density(self, x: Any) -> Any:
        log_constant = math.lgamma(self.a + self.b) - math.lgamma(self.a) - math.lgamma(self.b)
        return self.a * x - (self.a + self.b) * compute_log_add_exp(x, 0.0) + log_constant

    def cdf(self, x: Any) -> Any:
        return Beta(self.a, self.b).cdf(import_scipy_special().expit(x))

    def quantile(self, p: Any) -> Any:
        return np.log(Beta(self.a, self.b).quantile(p)) - np.log(Beta(self.b, self.a).quantile(1 - p))

    def draw_samples(self, rng: np.random.Generator, size: SampleShape = ()) -> FloatArray:
        return LogGamma(self.a, 1).draw_samples(rng, size) - LogGamma(self.b, 1).draw_samples(rng, size)


@dataclass(frozen=True)
class LogGamma(Distribution):
    """The distribution of log(r), where r is gamma with `shape` and `rate`."""

    name = "gamma"
    shape: float
    rate: float

    @property
    def mean(self) -> float:
        return float(import_scipy_special().digamma(self.shape)) - math.log(self.rate)

    @property
    def sd(self) -> float:
        return math.sqrt(import_scipy_special().polygamma(1, self.shape))

    def log_density(self, x: Any) -> Any:
        return (
            self.shape * x
            - self.rate * np.exp(x)
            + (self.shape * math.log(self.rate) - math.lgamma(self.shape))
        )

    def cdf(self, x: Any) -> Any:
        return Gamma(self.shape, self.rate).cdf(np.exp(x))

    def quantile(self, p: Any) -> Any:
        return np.log(Gamma(self.shape, self.rate).quantile(p))

    def draw_samples(self, rng: np.random.Generator, size: SampleShape = ()) -> FloatArray:
        """Use gamma(a) = gamma(a + 1) uniform^(1 / a), whose log does not underflow for a small shape a."""
        return np.asarray(
            np.log(rng.gamma(self.shape + 1, 1 / self.rate, size)) - rng.exponential(1 / self.shape, size)
        )


type MixtureComponent = Normal | LogitBeta | LogGamma

# By component type: the link that the coefficient must have, and the quantity that the mixture describes.
_COMPONENT_SCALES: dict[type, tuple[str | None, str]] = {
    Normal: (None, ""),
    LogitBeta: ("logit", "as a probability (its inverse logit)"),
    LogGamma: ("log", "as a rate (its exponential)"),
}


@dataclass(frozen=True)
class Mixture(Distribution):
    weights: tuple[float, ...]  # positive, with sum 1
    components: tuple[MixtureComponent, ...]  # all of one type

    @property
    def required_link(self) -> str | None:
        return _COMPONENT_SCALES[type(self.components[0])][0]

    @property
    def scale_description(self) -> str:
        return _COMPONENT_SCALES[type(self.components[0])][1]

    def compute_component_log_densities(self, x: Any) -> list[Any]:
        """Return log(weight * density) of each component."""
        return [
            component.log_density(x) + math.log(weight)
            for weight, component in zip(self.weights, self.components, strict=True)
        ]

    def log_density(self, x: Any) -> Any:
        return reduce(compute_log_add_exp, self.compute_component_log_densities(x))

    def cdf(self, x: Any) -> Any:
        return sum(
            weight * component.cdf(x) for weight, component in zip(self.weights, self.components, strict=True)
        )

    def quantile(self, p: Any) -> Any:
        """Bisect between the smallest and the largest of the components' quantiles."""
        with np.errstate(divide="ignore", over="ignore"):
            quantiles = [component.quantile(p) for component in self.components]
            brackets = np.nan_to_num(quantiles, posinf=_MAX_BRACKET, neginf=-_MAX_BRACKET)
            lower, upper = brackets.min(axis=0), brackets.max(axis=0)
            for _ in range(_BISECTION_COUNT):
                middle = (lower + upper) / 2
                is_below = self.cdf(middle) < p
                lower, upper = np.where(is_below, middle, lower), np.where(is_below, upper, middle)
        return upper

    def draw_samples(self, rng: np.random.Generator, size: SampleShape = ()) -> FloatArray:
        samples = np.array([component.draw_samples(rng, size) for component in self.components])
        component_index = np.asarray(rng.choice(len(self.weights), size, p=self.weights))
        return np.take_along_axis(samples, component_index[None], axis=0)[0]

    def __str__(self) -> str:
        return " + ".join(
            f"{weight:.4g} {component.name}("
            + ", ".join(f"{name}={value:.6g}" for name, value in asdict(component).items())
            + ")"
            for weight, component in zip(self.weights, self.components, strict=True)
        )
