"""Univariate prior distributions.

`log_density` is traced on a tape, so the only operations that it applies to x are + - * /, log, log1p, exp and sqrt.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np

from longwise.arrays import FloatArray

SampleShape = int | tuple[int, ...]


def import_scipy_special() -> Any:
    from scipy import special  # imported lazily: it is slow to load, and most fits do not need it

    return special


class Distribution(ABC):
    name: ClassVar[str]
    is_proper: ClassVar[bool] = True
    _support: ClassVar[tuple[float, float]] = (-math.inf, math.inf)

    @property
    def support(self) -> tuple[float, float]:
        return self._support

    @property
    def lower(self) -> float:
        return self.support[0]

    @property
    def upper(self) -> float:
        return self.support[1]

    @abstractmethod
    def log_density(self, x: Any) -> Any:
        """Return the normalised log density of each element of `x`, which must be in the support."""

    @abstractmethod
    def cdf(self, x: Any) -> Any:
        """Return P(X <= x), where `x` must be in the support."""

    @abstractmethod
    def quantile(self, p: Any) -> Any: ...

    def draw_samples(self, rng: np.random.Generator, size: SampleShape = ()) -> FloatArray:
        return np.asarray(self.quantile(rng.random(size)))

    def __str__(self) -> str:
        arguments = (f"{field.name}={getattr(self, field.name):.12g}" for field in fields(self))  # type: ignore[arg-type]
        return f"{self.name}({', '.join(arguments)})"


class _PositiveDistribution(Distribution):
    _support = (0.0, math.inf)


@dataclass(frozen=True)
class Normal(Distribution):
    name = "normal"
    mean: float
    sd: float

    def log_density(self, x: Any) -> Any:
        z = (x - self.mean) / self.sd
        return -0.5 * z * z - math.log(self.sd * math.sqrt(2 * math.pi))

    def cdf(self, x: Any) -> Any:
        return import_scipy_special().ndtr((x - self.mean) / self.sd)

    def quantile(self, p: Any) -> Any:
        return self.mean + self.sd * import_scipy_special().ndtri(p)


@dataclass(frozen=True)
class StudentT(Distribution):
    name = "student_t"
    df: float
    location: float
    scale: float

    def log_density(self, x: Any) -> Any:
        z, power = (x - self.location) / self.scale, (self.df + 1) / 2
        log_constant = math.lgamma(power) - math.lgamma(self.df / 2) - math.log(self.df * math.pi) / 2
        return -power * np.log1p(z * z / self.df) + (log_constant - math.log(self.scale))

    def cdf(self, x: Any) -> Any:
        return import_scipy_special().stdtr(self.df, (x - self.location) / self.scale)

    def quantile(self, p: Any) -> Any:
        return self.location + self.scale * import_scipy_special().stdtrit(self.df, p)


@dataclass(frozen=True)
class Cauchy(Distribution):
    name = "cauchy"
    location: float
    scale: float

    def log_density(self, x: Any) -> Any:
        return StudentT(1, self.location, self.scale).log_density(x)

    def cdf(self, x: Any) -> Any:
        return np.arctan2(self.scale, self.location - x) / math.pi

    def quantile(self, p: Any) -> Any:
        return self.location - self.scale / np.tan(math.pi * p)


class _HalfDistribution(_PositiveDistribution):
    """The distribution of |X|, where X follows `base_distribution`, which is symmetric about 0."""

    @property
    @abstractmethod
    def base_distribution(self) -> Distribution: ...

    def log_density(self, x: Any) -> Any:
        return self.base_distribution.log_density(x) + math.log(2)

    def cdf(self, x: Any) -> Any:
        return 2 * self.base_distribution.cdf(x) - 1

    def quantile(self, p: Any) -> Any:
        return self.base_distribution.quantile((1 + p) / 2)


@dataclass(frozen=True)
class HalfNormal(_HalfDistribution):
    name = "half_normal"
    sd: float

    @property
    def base_distribution(self) -> Distribution:
        return Normal(0, self.sd)


@dataclass(frozen=True)
class HalfT(_HalfDistribution):
    name = "half_t"
    df: float
    scale: float

    @property
    def base_distribution(self) -> Distribution:
        return StudentT(self.df, 0, self.scale)


@dataclass(frozen=True)
class HalfCauchy(_HalfDistribution):
    name = "half_cauchy"
    scale: float

    @property
    def base_distribution(self) -> Distribution:
        return Cauchy(0, self.scale)


@dataclass(frozen=True)
class Exponential(_PositiveDistribution):
    name = "exponential"
    rate: float

    def log_density(self, x: Any) -> Any:
        return -self.rate * x + math.log(self.rate)

    def cdf(self, x: Any) -> Any:
        return -np.expm1(-self.rate * x)

    def quantile(self, p: Any) -> Any:
        return -np.log1p(-p) / self.rate


@dataclass(frozen=True)
class Gamma(_PositiveDistribution):
    name = "gamma"
    shape: float
    rate: float

    def log_density(self, x: Any) -> Any:
        log_constant = self.shape * math.log(self.rate) - math.lgamma(self.shape)
        return (self.shape - 1) * np.log(x) - self.rate * x + log_constant

    def cdf(self, x: Any) -> Any:
        return import_scipy_special().gammainc(self.shape, self.rate * x)

    def quantile(self, p: Any) -> Any:
        return import_scipy_special().gammaincinv(self.shape, p) / self.rate


@dataclass(frozen=True)
class InverseGamma(_PositiveDistribution):
    name = "inverse_gamma"
    shape: float
    scale: float

    def log_density(self, x: Any) -> Any:
        log_constant = self.shape * math.log(self.scale) - math.lgamma(self.shape)
        return -(self.shape + 1) * np.log(x) - self.scale / x + log_constant

    def cdf(self, x: Any) -> Any:
        return import_scipy_special().gammaincc(self.shape, self.scale / x)

    def quantile(self, p: Any) -> Any:
        return self.scale / import_scipy_special().gammainccinv(self.shape, p)


@dataclass(frozen=True)
class LogNormal(_PositiveDistribution):
    name = "log_normal"
    meanlog: float
    sdlog: float

    def log_density(self, x: Any) -> Any:
        log_x = np.log(x)
        return Normal(self.meanlog, self.sdlog).log_density(log_x) - log_x

    def cdf(self, x: Any) -> Any:
        return Normal(self.meanlog, self.sdlog).cdf(np.log(x))

    def quantile(self, p: Any) -> Any:
        return np.exp(Normal(self.meanlog, self.sdlog).quantile(p))


@dataclass(frozen=True)
class Beta(Distribution):
    name = "beta"
    _support = (0.0, 1.0)
    a: float
    b: float

    def log_density(self, x: Any) -> Any:
        log_density = 0 * x + (math.lgamma(self.a + self.b) - math.lgamma(self.a) - math.lgamma(self.b))
        # A factor with exponent 0 is omitted, so that an x that rounds to 0 or 1 does not give 0 times infinity.
        if self.a != 1:
            log_density = log_density + (self.a - 1) * np.log(x)
        if self.b != 1:
            log_density = log_density + (self.b - 1) * np.log1p(-x)
        return log_density

    def cdf(self, x: Any) -> Any:
        return import_scipy_special().betainc(self.a, self.b, x)

    def quantile(self, p: Any) -> Any:
        return import_scipy_special().betaincinv(self.a, self.b, p)


@dataclass(frozen=True)
class Uniform(Distribution):
    name = "uniform"
    start: float
    end: float

    @property
    def support(self) -> tuple[float, float]:
        return self.start, self.end

    def log_density(self, x: Any) -> Any:
        return 0 * x - math.log(self.end - self.start)

    def cdf(self, x: Any) -> Any:
        return (x - self.start) / (self.end - self.start)

    def quantile(self, p: Any) -> Any:
        return self.start + p * (self.end - self.start)

    def __str__(self) -> str:
        return f"uniform(lower={self.start:.12g}, upper={self.end:.12g})"


@dataclass(frozen=True)
class Flat(Distribution):
    name = "flat"
    is_proper = False
    start: float = -math.inf

    @property
    def support(self) -> tuple[float, float]:
        return self.start, math.inf

    def log_density(self, x: Any) -> Any:
        return 0 * x

    def cdf(self, x: Any) -> Any:
        raise ValueError("an improper distribution has no probabilities")

    quantile = cdf  # type: ignore[assignment]

    def __str__(self) -> str:
        return "flat()"


@dataclass(frozen=True)
class Truncated(Distribution):
    """`base_distribution` truncated to [start, end]. `mass` is P(start <= X <= end) before truncation."""

    base_distribution: Distribution
    start: float
    end: float
    lower_tail_probability: float
    mass: float

    @property
    def support(self) -> tuple[float, float]:
        return self.start, self.end

    def log_density(self, x: Any) -> Any:
        return self.base_distribution.log_density(x) - math.log(self.mass)

    def cdf(self, x: Any) -> Any:
        return (self.base_distribution.cdf(x) - self.lower_tail_probability) / self.mass

    def quantile(self, p: Any) -> Any:
        return self.base_distribution.quantile(self.lower_tail_probability + p * self.mass)

    def __str__(self) -> str:
        return str(self.base_distribution)


def truncate_distribution(distribution: Distribution, lower: float, upper: float) -> Distribution | None:
    """Return `distribution` truncated to [lower, upper], or None if that interval's probability is at most 1e-6."""
    lower, upper = max(lower, distribution.lower), min(upper, distribution.upper)
    if lower >= upper:
        return None
    if (lower, upper) == distribution.support:
        return distribution
    if isinstance(distribution, Flat | Uniform):
        return Uniform(lower, upper) if math.isfinite(upper - lower) else Flat(lower)
    lower_tail_probability = float(distribution.cdf(lower)) if lower > distribution.lower else 0.0
    mass = (float(distribution.cdf(upper)) if upper < distribution.upper else 1.0) - lower_tail_probability
    return Truncated(distribution, lower, upper, lower_tail_probability, mass) if mass > 1e-6 else None
