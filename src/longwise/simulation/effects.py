"""Draws latent effects from their Gaussian distribution, given the global parameters."""

import numpy as np

from longwise.arrays import FloatArray
from longwise.model.parameters import ParameterValues
from longwise.model.processes.base import multiply_by_gap, standardize_transition
from longwise.model.structure import Group

Effects = dict[str, FloatArray]  # by group name; shape (..., levels, effects)


def draw_group_effects(group: Group, values: ParameterValues, rng: np.random.Generator) -> FloatArray:
    sd, correlation = values.sd[group.name], values.correlation[group.name]
    if group.is_process:
        standardized = _draw_latent_process(
            group, correlation, standardize_transition(values.transition[group.name], sd), rng
        )
    else:
        standardized = draw_correlated_normals(correlation, len(group.labels), rng)
    return standardized * sd[..., None, :]


def draw_correlated_normals(correlation: FloatArray, count: int, rng: np.random.Generator) -> FloatArray:
    """Draw `count` standard normal vectors with the given `correlation`. The shape is (..., count, size)."""
    return rng.standard_normal((*correlation.shape[:-2], count, correlation.shape[-1])) @ compute_matrix_sqrt(
        correlation
    )


def compute_matrix_sqrt(covariance: FloatArray) -> FloatArray:
    """Return the symmetric square root, which unlike the Cholesky factor exists for a singular `covariance`."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))[..., None, :]) @ eigenvectors.mT


def _draw_latent_process(
    group: Group, correlation: FloatArray, transition: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Draw a stationary process with unit variances. The shape is (..., levels, effects)."""
    distinct_gaps, gap_index = np.unique(group.gap, return_inverse=True)
    innovation_sqrt = compute_matrix_sqrt(
        group.process.compute_innovation_covariance(
            correlation[..., None, :, :], transition[..., None, :, :], distinct_gaps
        )
    )
    noise = rng.standard_normal((*innovation_sqrt.shape[:-3], len(gap_index), correlation.shape[-1]))
    innovations = multiply_by_gap(innovation_sqrt, gap_index, noise)
    return group.process.accumulate_innovations(transition, group.gap, innovations)
