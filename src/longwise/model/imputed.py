"""The missing values of covariates in `mi()`, which are latent variables of the joint model.

A design matrix holds a placeholder c for each missing value x. The predictor is linear in x, so an
`ImputedTerm` adds the rest: (x - c) times the coefficients of the columns that contain x.
"""

from dataclasses import dataclass, replace

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.errors import ModelError


@dataclass(frozen=True, eq=False)
class ImputedCovariate:
    """The argument of `mi()`. The missing values of all covariates form one vector, `ParameterValues.imputed`."""

    name: str  # also the name of the response that models it
    column: str
    is_subject_level: bool
    mean: float  # of the observed values; it is the placeholder
    sd: float
    value_index: IntArray  # (rows of the main table,): the index in that vector, or -1 if nothing is imputed
    value_count: int


@dataclass(frozen=True, eq=False)
class ImputedTerm:
    """Adds `prod(x[value_indices] - placeholders) * (matrix @ alpha[coefficients])` to a predictor.

    The product has one factor for each covariate, so an interaction of two covariates in `mi()` has three terms.
    """

    value_indices: IntArray  # (observations, factors); -1 where the value is observed, which makes the term 0
    placeholders: FloatArray  # (observations, factors)
    matrix: FloatArray  # (observations, len(coefficients))
    coefficients: IntArray

    @property
    def is_nonzero(self) -> BoolArray:
        return np.all(self.value_indices >= 0, axis=1)

    def select_rows(self, rows: IntArray | BoolArray | slice) -> ImputedTerm:
        return replace(
            self,
            value_indices=self.value_indices[rows],
            placeholders=self.placeholders[rows],
            matrix=self.matrix[rows],
        )

    def append_observed_rows(self, row_count: int) -> ImputedTerm:
        """Return the term with `row_count` more observations, on which it is 0."""
        padding = ((0, row_count), (0, 0))
        return replace(
            self,
            value_indices=np.pad(self.value_indices, padding, constant_values=-1),
            placeholders=np.pad(self.placeholders, padding),
            matrix=np.pad(self.matrix, padding),
        )

    def evaluate(self, coefficients: FloatArray, imputed: FloatArray | None) -> FloatArray:
        """Return (..., observations). `coefficients` and `imputed` have the same leading axes."""
        result = np.zeros((*coefficients.shape[:-1], len(self.matrix)))
        if len(rows := np.flatnonzero(self.is_nonzero)):
            if imputed is None:
                raise make_unsupported_error("This calculation")
            deviations = imputed[..., self.value_indices[rows]] - self.placeholders[rows]
            slopes = coefficients[..., self.coefficients] @ self.matrix[rows].T
            result[..., rows] = deviations.prod(axis=-1) * slopes
        return result


def list_placeholders(covariates: tuple[ImputedCovariate, ...]) -> FloatArray:
    """Return the vector of missing values with each value at its covariate's observed mean."""
    return np.repeat(
        np.array([covariate.mean for covariate in covariates]),
        np.array([covariate.value_count for covariate in covariates], np.int64),
    )


def make_unsupported_error(feature: str) -> ModelError:
    return ModelError(
        f"{feature} does not support the missing covariate values that mi() imputes. Remove mi() from the "
        "formula to use the complete rows only."
    )
