"""Distributions of vectors and matrices, and fixed values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from longwise.arrays import FloatArray


def format_constant(value: Any) -> str:
    """Format a scalar, vector or matrix in the syntax of a model file."""
    return f"[{', '.join(map(format_constant, value))}]" if np.ndim(value) else f"{float(value):.12g}"


def is_positive_definite(matrix: FloatArray) -> bool:
    """Test the correlation matrix, since the variances may differ by many orders of magnitude."""
    if (np.diag(matrix) <= 0).any():
        return False
    correlation = split_covariance(matrix)[1]
    return bool(np.allclose(correlation, correlation.T) and np.linalg.eigvalsh(correlation)[0] > 1e-12)


def split_covariance(covariance: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the sds (..., p) and the correlation matrices (..., p, p) of `covariance` (..., p, p)."""
    sd = np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1))
    return sd, covariance / sd[..., :, None] / sd[..., None, :]


def join_covariance(sd: FloatArray, correlation: FloatArray) -> FloatArray:
    return sd[..., :, None] * correlation * sd[..., None, :]


def _draw_bartlett_factor(
    rng: np.random.Generator, df: float, dimension: int, shape: tuple[int, ...]
) -> FloatArray:
    """Draw a lower triangular B such that B B' is Wishart with the identity as its scale."""
    factor = np.tril(rng.standard_normal((*shape, dimension, dimension)), -1)
    diagonal_indices = np.arange(dimension)
    factor[..., diagonal_indices, diagonal_indices] = np.sqrt(
        rng.chisquare(df - diagonal_indices, (*shape, dimension))
    )
    return factor


@dataclass(frozen=True, eq=False)
class Fixed:
    value: Any  # a float; once resolved, a full matrix where it fixes a covariance or correlations

    def __str__(self) -> str:
        return f"fixed(value={format_constant(self.value)})"


@dataclass(frozen=True)
class LKJ:
    """A density on correlation matrices, proportional to det ** (eta - 1)."""

    eta: float

    def draw_samples(
        self, rng: np.random.Generator, dimension: int, shape: tuple[int, ...] = ()
    ) -> FloatArray:
        # The correlations of a Wishart with 2 eta + dimension - 1 degrees of freedom have this density.
        factor = _draw_bartlett_factor(rng, 2 * self.eta + dimension - 1, dimension, shape)
        return split_covariance(factor @ factor.mT)[1]

    def __str__(self) -> str:
        return f"lkj(eta={format_constant(self.eta)})"


@dataclass(frozen=True, eq=False)
class MultivariateNormal:
    """After parsing, `mean` and `precision` may be scalars. After resolution they are a vector and a matrix."""

    mean: FloatArray
    precision: FloatArray

    def draw_samples(self, rng: np.random.Generator, shape: tuple[int, ...] = ()) -> FloatArray:
        standard_normals = rng.standard_normal((*shape, len(self.mean)))
        return self.mean + standard_normals @ np.linalg.inv(np.linalg.cholesky(self.precision))

    def __str__(self) -> str:
        return f"multivariate_normal(mean={format_constant(self.mean)}, precision={format_constant(self.precision)})"


@dataclass(frozen=True, eq=False)
class InverseWishart:
    """A density on a covariance C, proportional to det(C) ** -((df + p + 1) / 2) exp(-tr(scale C^-1) / 2)."""

    df: float
    scale: FloatArray

    def get_marginal(self, indices: list[int]) -> InverseWishart:
        """Return the distribution of the covariance's submatrix at `indices`."""
        excluded_count = len(self.scale) - len(indices)
        return InverseWishart(self.df - excluded_count, self.scale[np.ix_(indices, indices)])

    def draw_samples(self, rng: np.random.Generator, shape: tuple[int, ...] = ()) -> FloatArray:
        factor = _draw_bartlett_factor(rng, self.df, len(self.scale), shape)
        diagonal_indices = np.arange(len(self.scale))
        # For df close to p - 1, a chi-square draw can underflow to 0 and make `factor` singular.
        factor[..., diagonal_indices, diagonal_indices] = np.maximum(
            factor[..., diagonal_indices, diagonal_indices], 1e-50
        )
        covariance_factor = np.linalg.inv(factor.mT).mT @ np.linalg.cholesky(self.scale).T
        return covariance_factor.mT @ covariance_factor

    def __str__(self) -> str:
        return f"inverse_wishart(df={format_constant(self.df)}, scale={format_constant(self.scale)})"
