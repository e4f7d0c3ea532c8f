"""Estimates the metric: a dense inverse mass matrix, and diagonal scales for the latent coordinates."""

from collections.abc import Sequence

import numpy as np

from longwise.arrays import FloatArray
from longwise.inference.hmc.kernel import HMCKernel

_FINITE_DIFFERENCE_STEP = 1e-6
_MIN_EIGENVALUE = 0.2
_MAX_INFLATION = 1.2
_MIN_SCALE = 0.1
_MAX_STANDARD_ERRORS = 4
# At this draw count, a coordinate's variance ratio and the mean ratio of its kind have equal weight.
_POOLING_DRAW_COUNT = 80


def compute_negative_hessian(kernel: HMCKernel) -> FloatArray:
    """Return the dense coordinates' negative Hessian, by finite differences, made positive definite."""
    dense_size, position = kernel.dense_size, kernel.position
    kernel.evaluate_density()
    initial_gradient, hessian = kernel.gradient[:dense_size].copy(), np.empty((dense_size, dense_size))
    for i in range(dense_size):
        initial_value = position[i]
        position[i] += _FINITE_DIFFERENCE_STEP
        kernel.evaluate_density()
        hessian[i] = (initial_gradient - kernel.gradient[:dense_size]) / _FINITE_DIFFERENCE_STEP
        position[i] = initial_value
    kernel.evaluate_density()
    eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(hessian + hessian.T, posinf=0, neginf=0) / 2)
    return eigenvectors * np.maximum(np.abs(eigenvalues), _MIN_EIGENVALUE) @ eigenvectors.T


def estimate_inverse_mass_matrix(
    hessian: FloatArray, positions: FloatArray, gradients: FloatArray, kinds: Sequence[str], inflate: bool
) -> FloatArray:
    """Estimate the posterior covariance from `positions` and `gradients`, which are (draws, dense_size).

    `hessian`, from one point, is accurate for a large, nearly Gaussian posterior; the gradients' covariance is its
    posterior mean. Both condition on the latent coordinates, so each variance is rescaled to that of the draws. The
    weight of the sample covariance grows with the draw count.

    A kind whose marginal variance exceeds its conditional one is correlated with the latent coordinates, and mixes
    better at a higher velocity than theirs. `inflate` multiplies its sd by up to `_MAX_INFLATION` for that.
    """
    draw_count, dimension = positions.shape
    if draw_count < 5 or not positions.std(axis=0).all():
        return np.linalg.inv(hessian)
    shrinkage_weight = draw_count / (draw_count + 4 * dimension)
    conditional_covariance = np.linalg.inv(
        (1 - shrinkage_weight) * hessian + shrinkage_weight * np.cov(gradients.T)
    )
    log_variance_ratio = np.log(positions.var(axis=0, ddof=1) / np.diag(conditional_covariance))
    kind_index = np.unique(kinds, return_inverse=True)[1]
    pooled_log_ratio = (np.bincount(kind_index, log_variance_ratio) / np.bincount(kind_index))[kind_index]
    sd_ratio = np.exp(
        (
            pooled_log_ratio
            + (log_variance_ratio - pooled_log_ratio) * draw_count / (draw_count + _POOLING_DRAW_COUNT)
        )
        / 2
    )
    shrinkage_weight = draw_count / (draw_count + 10 * dimension)
    covariance = (1 - shrinkage_weight) * np.outer(
        sd_ratio, sd_ratio
    ) * conditional_covariance + shrinkage_weight * np.cov(positions.T)
    inflation = np.clip(np.exp(pooled_log_ratio), 1, _MAX_INFLATION if inflate else 1)
    return covariance * np.outer(inflation, inflation)


def estimate_conditional_precision(hessian: FloatArray, gradients: FloatArray) -> FloatArray:
    """Estimate the posterior mean of `hessian`, which is the covariance of `gradients`: (draws, dense_size).

    One point's Hessian is the more accurate where the density is nearly quadratic. A coordinate is therefore rescaled
    only by as much as its gradient's variance differs beyond sampling error.
    """
    log_ratio = np.log(np.maximum(gradients.var(axis=0) / np.diag(hessian), _MIN_SCALE**2))
    tolerance = _MAX_STANDARD_ERRORS * np.sqrt(2 / len(gradients))
    scales = np.exp((log_ratio - np.clip(log_ratio, -tolerance, tolerance)) / 2)
    return hessian * np.outer(scales, scales)


def compute_cholesky_factor(covariance: FloatArray) -> FloatArray:
    """Return a lower triangular L with L L' = `covariance`, even where rounding makes it slightly indefinite."""
    scale = np.sqrt(np.abs(np.diag(covariance)))
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(scale, scale))
    return scale[:, None] * np.linalg.qr((eigenvectors * np.sqrt(np.maximum(eigenvalues, 1e-14))).T).R.T


def compute_diagonal_scales(gradient_variance: FloatArray, draw_count: int) -> FloatArray:
    """Return 1, except where `gradient_variance` exceeds that of a standard normal by more than sampling error.

    One stiff coordinate among thousands would otherwise limit the step size for all. No scale exceeds 1, because
    some of so many variances are always underestimated. None is below `_MIN_SCALE`, because no convergence
    diagnostic covers the latent coordinates.
    """
    is_stiff = gradient_variance > 1.5 + 6 * np.sqrt(2 / draw_count)
    return np.maximum(np.where(is_stiff, gradient_variance / 1.5, 1) ** -0.5, _MIN_SCALE)
