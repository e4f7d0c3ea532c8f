"""The Wishart prior on a precision matrix, as in Cowles's lecture on hierarchical normal linear models."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from longwise.arrays import FloatArray
from longwise.errors import ModelError
from longwise.priors.matrices import InverseWishart, format_constant, is_positive_definite
from longwise.priors.scalars import Gamma

# The same density is written with (R, df) in WinBUGS, with the scale (R^-1, df) in most books and in SciPy,
# and with shifted degrees of freedom, (R^-1, df - p + 1), in some others.
Parameterisation = Literal["winbugs", "scale", "shifted"]


@dataclass(frozen=True, eq=False)
class Wishart:
    """WinBUGS's `dwish(R, df)`: a density proportional to det(X) ** ((df - p - 1) / 2) exp(-tr(R X) / 2).

    Parameters
    ----------
    R : array of shape (p, p)
        The inverse scale matrix, symmetric and positive definite.
    df : float
        The degrees of freedom, greater than p - 1.
    """

    R: FloatArray
    df: float

    def __post_init__(self) -> None:
        dimension = len(_validate_matrix(self.R, "R"))
        if not self.df > dimension - 1:
            raise ModelError(
                f"'df' must be above {dimension - 1} for a {dimension} x {dimension} Wishart, not {self.df:g}."
            )

    @classmethod
    def from_parameters(cls, matrix: ArrayLike, df: float, parameterisation: Parameterisation) -> Wishart:
        """Return the distribution that `matrix` and `df` define in `parameterisation`.

        Parameters
        ----------
        matrix : array_like of shape (p, p)
            R for "winbugs", and the scale matrix R^-1 otherwise. A scalar is a 1 x 1 matrix.
        df : float
            The degrees of freedom. For "shifted", this is the WinBUGS value minus (p - 1).
        parameterisation : {"winbugs", "scale", "shifted"}
            The convention that `matrix` and `df` follow.
        """
        if _validate_parameterisation(parameterisation) == "winbugs":
            return cls(_validate_matrix(matrix, "R"), df)
        scale = _validate_matrix(matrix, "scale")
        return cls(_invert_symmetric(scale), df + (len(scale) - 1) * (parameterisation == "shifted"))

    @classmethod
    def from_guess(cls, covariance: ArrayLike, sample_size: float) -> Wishart:
        """Return the distribution whose inverse has the mean `covariance`, by Cowles's method.

        Parameters
        ----------
        covariance : array_like of shape (p, p)
            The prior mean of the covariance matrix.
        sample_size : float
            The equivalent prior sample size, which becomes `df`. It must be greater than p + 1.
        """
        prior_mean = _validate_matrix(covariance, "mean")
        dimension = len(prior_mean)
        if not sample_size > dimension + 1:
            raise ModelError(
                f"'df' must be above {dimension + 1} for a {dimension} x {dimension} covariance to have a 'mean', "
                f"not {sample_size:g}."
            )
        return cls((sample_size - dimension - 1) * prior_mean, sample_size)

    def parameters(self, parameterisation: Parameterisation) -> tuple[FloatArray, float]:
        """Return the matrix and the degrees of freedom of this distribution in `parameterisation`.

        Parameters
        ----------
        parameterisation : {"winbugs", "scale", "shifted"}
            The results are (R, df), (R^-1, df) and (R^-1, df - p + 1), respectively.
        """
        if _validate_parameterisation(parameterisation) == "winbugs":
            return self.R, self.df
        return _invert_symmetric(self.R), self.df - (len(self.R) - 1) * (parameterisation == "shifted")

    def mean(self) -> FloatArray:
        """Return the mean of the precision matrix, df R^-1."""
        return self.df * _invert_symmetric(self.R)

    def variance(self) -> FloatArray:
        """Return the variance of each element of the precision matrix, with shape (p, p)."""
        return np.einsum("ijij->ij", self.element_covariance())

    def element_covariance(self) -> FloatArray:
        """Return the array whose element [i, j, k, l] is Cov(X[i, j], X[k, l]), for the precision matrix X."""
        scale = _invert_symmetric(self.R)
        return self.df * (np.einsum("ik,jl->ijkl", scale, scale) + np.einsum("il,jk->ijkl", scale, scale))

    def mean_of_inverse(self) -> FloatArray:
        """Return the mean of the covariance matrix, R / (df - p - 1)."""
        dimension = len(self.R)
        if self.df <= dimension + 1:
            raise ModelError(f"The covariance has a mean only where 'df' is above {dimension + 1}.")
        return self.R / (self.df - dimension - 1)

    def as_gamma(self) -> Gamma:
        """Return the equivalent gamma distribution for p = 1, with shape df / 2 and rate R / 2."""
        if len(self.R) != 1:
            raise ModelError("Only a 1 x 1 Wishart is a gamma distribution.")
        return Gamma(self.df / 2, float(self.R[0, 0]) / 2)

    def to_inverse_wishart(self) -> InverseWishart:
        return InverseWishart(self.df, self.R)

    def __str__(self) -> str:
        return f"dwish(R={format_constant(self.R)}, df={format_constant(self.df)})"


@dataclass(frozen=True, eq=False)
class ParsedWishart:
    """A Wishart as parsed from a model file, before the dimension of its matrix is known."""

    name: str
    df: float
    argument: str  # the keyword of `matrix`
    matrix: FloatArray  # a scalar denotes that multiple of the identity

    @property
    def is_on_precision(self) -> bool:
        return self.name != "inverse_wishart"

    def to_inverse_wishart(self, matrix: FloatArray) -> InverseWishart:
        """Return the prior on the covariance, where `matrix` is `self.matrix` expanded to its full dimension."""
        if self.argument == "mean":
            return Wishart.from_guess(matrix, self.df).to_inverse_wishart()
        parameterisation: Parameterisation = "scale" if self.name == "wishart" else "winbugs"
        return Wishart.from_parameters(
            _validate_matrix(matrix, self.argument), self.df, parameterisation
        ).to_inverse_wishart()


def _validate_matrix(matrix: ArrayLike, argument: str) -> FloatArray:
    array = np.atleast_2d(np.asarray(matrix, dtype=float))
    is_square = array.shape == (len(array), len(array))
    if not (is_square and np.isfinite(array).all() and is_positive_definite(array)):
        raise ModelError(f"'{argument}' must be a symmetric, positive definite matrix.")
    return array


def _invert_symmetric(matrix: FloatArray) -> FloatArray:
    inverse = np.linalg.inv(matrix)
    return np.asarray((inverse + inverse.T) / 2, dtype=float)


def _validate_parameterisation(parameterisation: str) -> str:
    if parameterisation not in ("winbugs", "scale", "shifted"):
        raise ModelError(
            f"The parameterisation is 'winbugs', 'scale' or 'shifted', not '{parameterisation}'."
        )
    return parameterisation
