"""Re-exports every distribution that a prior can specify."""

from longwise.priors.matrices import LKJ, Fixed, InverseWishart, MultivariateNormal
from longwise.priors.scalars import (
    Beta,
    Cauchy,
    Distribution,
    Exponential,
    Flat,
    Gamma,
    HalfCauchy,
    HalfNormal,
    HalfT,
    InverseGamma,
    LogNormal,
    Normal,
    StudentT,
    Truncated,
    Uniform,
)

__all__ = [
    "LKJ",
    "Beta",
    "Cauchy",
    "Distribution",
    "Exponential",
    "Fixed",
    "Flat",
    "Gamma",
    "HalfCauchy",
    "HalfNormal",
    "HalfT",
    "InverseGamma",
    "InverseWishart",
    "LogNormal",
    "MultivariateNormal",
    "Normal",
    "StudentT",
    "Truncated",
    "Uniform",
]
