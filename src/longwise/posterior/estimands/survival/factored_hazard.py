"""A cumulative hazard as matrix products in single precision, for many draws and values of the effects at once.

The log hazard of `model.events` is linear in products of coefficients and effects, so it factors into a matrix
that depends on the row and the time, and one that depends on the draw and the standardised effects.
"""

from collections.abc import Mapping

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.model.structure import HazardQuadrature, Predictor

_MAX_LOG_HAZARD = 60.0  # keeps sums finite in single precision


class FactoredHazard:
    """`coefficients` is (draws, coefficients). By group, `roots` is (draws, normals, effects): the effects are
    a vector of standard normals times that matrix.
    """

    def __init__(
        self, quadrature: HazardQuadrature, coefficients: FloatArray, roots: Mapping[str, FloatArray]
    ) -> None:
        hazard, ones = quadrature.hazard, np.ones(len(coefficients))
        row_count, self._interval_count, _ = quadrature.weights.shape
        parts: list[tuple[Predictor, FloatArray, FloatArray]] = [
            (hazard.linear, np.ones(hazard.times.size), ones)
        ]
        parts += [
            (term.predictor, term.multiplier, coefficients[:, term.coefficient])
            for term in hazard.associations
        ]
        with np.errstate(divide="ignore"):
            log_weights = np.maximum(np.log(quadrature.weights.ravel()), -4 * _MAX_LOG_HAZARD)
        columns: list[FloatArray] = [log_weights[:, None]]
        factors: list[FloatArray] = [ones[None]]
        if hazard.shape_index is not None:
            shape_indices = np.unique(hazard.shape_index)
            columns.append(
                np.repeat(hazard.shape_index[:, None] == shape_indices, hazard.times.shape[1], axis=0)
            )
            factors.append(np.log(coefficients[:, shape_indices].T))
        effect_columns, effect_factors = [], []
        for predictor, multiplier, scale in parts:
            columns.append(multiplier[:, None] * np.column_stack([predictor.matrix, predictor.offset]))
            factors.append(scale * np.vstack([coefficients[:, predictor.coefficients].T, ones]))
            for name in (name for name in predictor.loadings if name in roots):
                loading = predictor.loadings[name]
                effect_columns.append(multiplier[:, None] * loading.matrix)
                effect_factors.append(scale * roots[name][..., loading.effects].transpose(1, 2, 0))
        matrix = np.hstack([*columns, *effect_columns])
        self._matrix = matrix.reshape(row_count, -1, matrix.shape[1]).astype(np.float32)
        self._fixed_factors = np.vstack(factors).astype(np.float32)
        self._effect_factors = (
            np.concatenate(effect_factors, axis=1).astype(np.float32) if effect_factors else None
        )

    def compute_increments(self, rows: IntArray, normals: FloatArray) -> np.ndarray:
        """Return the integrals as (points, intervals, draws). A point is one of `rows` and one row of `normals`."""
        factors = np.broadcast_to(self._fixed_factors, (len(rows), *self._fixed_factors.shape))
        if self._effect_factors is not None:
            effects = np.tensordot(normals.astype(np.float32), self._effect_factors, 1)
            factors = np.concatenate([factors, effects], axis=1)
        rates = self._matrix[rows] @ factors
        np.exp(np.clip(rates, -_MAX_LOG_HAZARD, _MAX_LOG_HAZARD, out=rates), out=rates)
        return rates.reshape(len(rows), self._interval_count, -1, rates.shape[-1]).sum(axis=2)
