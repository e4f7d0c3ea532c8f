"""The Gaussian distribution of the linear predictors, given the global parameters.

Arrays have the shape (draws, rows), or broadcast to it.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.model.parameters import ParameterValues
from longwise.model.predictors import compute_fixed_predictor
from longwise.model.structure import MAIN, Predictor
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.dual import Dual
from longwise.posterior.estimands.means.imputed import append_covariate_means
from longwise.posterior.estimands.means.reference_grid import EncodedResponse

LowerTriangle = list[list[FloatArray]]  # The rows of a matrix's lower triangle. Each entry is an array.
UnitSharing = Literal["same unit", "different units", "unit alone"]


@dataclass(frozen=True, eq=False)
class PredictorDistribution:
    context: EstimandContext
    coefficients: FloatArray
    # By group. It is empty for a typical subject, whose random effects are all 0.
    covariances: dict[str, FloatArray]
    transition: dict[str, FloatArray]
    family_parameters: tuple[FloatArray, ...]
    imputed: FloatArray | None = field(default=None, kw_only=True)  # See `append_covariate_means`.
    imputation_index: IntArray | None = field(default=None, kw_only=True)
    mean_cache: dict[Hashable, Any] = field(default_factory=dict, init=False)  # Written by `MarginalMeans`.

    @classmethod
    def from_values(
        cls, context: EstimandContext, values: ParameterValues, *, is_typical: bool = False
    ) -> PredictorDistribution:
        """The arrays of `values` must have one leading axis, of draws."""
        covariances = {} if is_typical else {name: values.compute_covariance(name) for name in values.sd}
        return cls(
            context,
            values.coefficients,
            covariances,
            values.transition,
            values.family,
            imputed=append_covariate_means(context, values.imputed),
            imputation_index=values.imputation_index,
        )

    def __len__(self) -> int:
        return len(self.coefficients)

    def select_draws(self, draws: slice | IntArray) -> PredictorDistribution:
        return replace(
            self,
            coefficients=self.coefficients[draws],
            imputed=None if self.imputed is None else self.imputed[draws],
            imputation_index=None if self.imputation_index is None else self.imputation_index[draws],
            covariances={name: array[draws] for name, array in self.covariances.items()},
            transition={name: array[draws] for name, array in self.transition.items()},
            family_parameters=tuple(array[draws] for array in self.family_parameters),
        )

    def get_family_parameters(self, encoded: EncodedResponse) -> list[FloatArray]:
        return list(self.family_parameters[encoded.response_index].T[..., None])

    def compute_mean(self, predictor: Predictor) -> FloatArray:
        return compute_fixed_predictor(predictor, self.coefficients, self.imputed)

    def compute_means(self, encoded: EncodedResponse) -> list[Any]:
        """Return the mean of each predictor of `encoded`, as a `Dual` if it has tangents."""
        means = map(self.compute_mean, encoded.predictors)
        return list(
            map(Dual, means, map(self.compute_mean, encoded.tangents), strict=True)
            if encoded.tangents
            else means
        )

    def compute_covariances(self, encoded_responses: Sequence[EncodedResponse]) -> LowerTriangle:
        """Return the covariance matrix of all the responses' predictors on one unit, of `Dual`s if they have
        tangents.
        """
        predictors = [predictor for encoded in encoded_responses for predictor in encoded.predictors]
        tangents = [tangent for encoded in encoded_responses for tangent in encoded.tangents]

        def compute_entry(i: int, j: int) -> Any:
            value = self.compute_covariance(predictors[i], predictors[j], "same unit")
            if not tangents:
                return value
            pairs = (tangents[i], predictors[j]), (predictors[i], tangents[j])
            return Dual(value, sum(self.compute_covariance(*pair, "same unit") for pair in pairs))

        return [[compute_entry(i, j) for j in range(i + 1)] for i in range(len(predictors))]

    def compute_covariance(
        self, first: Predictor, second: Predictor, sharing: UnitSharing, lag: float = 0.0
    ) -> FloatArray:
        """Return the covariance of two predictors within one subject, where `second` is `lag` later than `first`.

        Over h steps, a latent process contributes (L A'^h)_ab for its effects a and b, where L is its
        stationary covariance and A its transition matrix.
        """
        if lag < 0:
            return self.compute_covariance(second, first, sharing, -lag)
        total: FloatArray = np.zeros((len(self), 1))
        for name, covariance in self.covariances.items():
            if name in first.loadings and name in second.loadings and self._is_shared(name, sharing, lag):
                first_loading = first.loadings[name]
                second_loading = second.loadings[name]
                group = self.context.design.groups[name]
                if group.is_process and lag:
                    gap = group.process.convert_to_steps(np.array(lag), group.step, None)[0]
                    covariance = covariance @ group.process.compute_transition(self.transition[name], gap).mT
                block = covariance[:, first_loading.effects[:, None], second_loading.effects]
                weights = (first_loading.matrix[:, :, None] * second_loading.matrix[:, None, :]).reshape(
                    len(first_loading.matrix), -1
                )
                weights = weights[:1] if (weights == weights[:1]).all() else weights
                total = total + block.reshape(len(self), -1) @ weights.T
        return total

    def _is_shared(self, name: str, sharing: UnitSharing, lag: float) -> bool:
        if MAIN not in self.context.design.groups[name].level:
            return sharing != "different units" and not lag
        return sharing != "unit alone" and not (lag and name in self.context.visits.visit_groups)


def compute_cholesky_factor(covariance: LowerTriangle) -> LowerTriangle:
    """Factorise entry by entry, so that the entries may differ in shape and a variance may be 0."""
    factor: LowerTriangle = []
    for i, row in enumerate(covariance):
        factor.append([])
        for j in range(i + 1):
            residual = row[j] - sum(factor[i][k] * factor[j][k] for k in range(j))
            if j == i:
                factor[i].append(np.sqrt(np.where(residual > 1e-12 * row[i], residual, 0)))
            else:
                factor[i].append(residual / np.where(factor[j][j] > 0, factor[j][j], np.inf))
    return factor


def apply_cholesky_factor(factor: LowerTriangle, standard_normals: Sequence[FloatArray]) -> list[FloatArray]:
    """Return the product of the lower triangular `factor` and the vector `standard_normals`."""
    return [
        sum(
            (entry * normal for entry, normal in zip(row[1:], standard_normals[1:], strict=False)),
            row[0] * standard_normals[0],
        )
        for row in factor
    ]


def get_symmetric_entry(matrix: LowerTriangle, i: int, j: int) -> FloatArray:
    return matrix[max(i, j)][min(i, j)]
