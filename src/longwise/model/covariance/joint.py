"""The joint distribution of a response's structured residuals: draws, and conditioning on observed ones."""

import numpy as np

from longwise.arrays import FloatArray
from longwise.model.covariance.structured import StructuredResidual

# A relative increment of the variances. A prior draw of a correlation can round to 1.
_JITTER = 1e-12


def draw_residuals(
    residual: StructuredResidual, parameters: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Draw (..., observations) residuals. Two observations at one visit of a series get the same residual."""
    leading_shape = parameters.shape[:-1]
    draws = np.empty((*leading_shape, len(residual.visit_index)))
    for stratum_index, visit_indices, observations in residual.iterate_patterns():
        distinct_visits, column_indices = np.unique(visit_indices, return_inverse=True)
        covariance = residual.compute_covariance(parameters, distinct_visits, stratum_index)
        factor = np.linalg.cholesky(covariance * (1 + _JITTER * np.eye(len(distinct_visits))))
        normals = rng.standard_normal((*leading_shape, len(observations), len(distinct_visits)))
        draws[..., observations] = (normals @ factor.mT)[..., column_indices]
    return draws


def complete_residuals(
    residual: StructuredResidual, parameters: FloatArray, errors: FloatArray
) -> FloatArray:
    """Return `errors`, (..., observations), with each NaN replaced by its mean given the series' other residuals.

    The NaNs must be at the same observations for all leading indices.
    """
    is_observed = ~np.isnan(errors).all(axis=tuple(range(errors.ndim - 1)))
    result = np.where(is_observed, errors, 0.0)
    for stratum_index, visit_indices, observations in residual.iterate_patterns(is_observed):
        is_given = is_observed[observations[0]]
        if is_given.any() and not is_given.all():
            given_rows = residual.compute_covariance(parameters, visit_indices, stratum_index)[
                ..., is_given, :
            ]
            slopes = np.linalg.solve(given_rows[..., is_given], given_rows[..., ~is_given])
            result[..., observations[:, ~is_given]] = errors[..., observations[:, is_given]] @ slopes
    return result


def whiten_residuals(residual: StructuredResidual, parameters: FloatArray, errors: FloatArray) -> FloatArray:
    """Return each of `errors`, (..., observations), standardised given its series' earlier ones.

    Under the model these innovations are independent and standard normal, also if dropout depends on earlier
    values. No error may be NaN.
    """
    innovations = np.empty_like(errors)
    for stratum_index, visit_indices, observations in residual.iterate_patterns():
        factor = np.linalg.cholesky(residual.compute_covariance(parameters, visit_indices, stratum_index))
        innovations[..., observations] = errors[..., observations] @ np.linalg.inv(factor).mT
    return innovations
