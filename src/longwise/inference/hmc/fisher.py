"""Estimates the covariance of a nearly Gaussian posterior from few draws and their gradients."""

import numpy as np

from longwise.arrays import FloatArray

_HESSIAN_DRAW_COUNT = 5  # the weight of the Hessian, in draws


def estimate_fisher_covariance(
    hessian: FloatArray, positions: FloatArray, gradients: FloatArray
) -> FloatArray:
    """Return the geometric mean of the covariance of `positions` and the inverse covariance of `gradients`.

    That minimises the Fisher divergence to a normal density. For a Gaussian posterior
    the sampling errors of the two cancel exactly, even with fewer draws than coordinates. Both are shrunk towards
    the values that `hessian` implies.

    Where a coordinate is correlated with the latent ones, the result lies between its conditional and its marginal
    variance.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(hessian)
    factor: FloatArray = eigenvectors / np.sqrt(eigenvalues)  # of the inverse of `hessian`
    x = (positions - positions.mean(axis=0)) @ (factor * eigenvalues)
    g = (gradients - gradients.mean(axis=0)) @ factor
    prior = _HESSIAN_DRAW_COUNT * np.eye(len(hessian))
    gradient_factor = np.linalg.cholesky(g.T @ g + prior)
    eigenvalues, eigenvectors = np.linalg.eigh(gradient_factor.T @ (x.T @ x + prior) @ gradient_factor)
    factor = factor @ np.linalg.solve(gradient_factor.T, eigenvectors * np.abs(eigenvalues) ** 0.25)
    return factor @ factor.T
