"""Reduces a long diary's rows to a systematic sample, with weights that are calibrated to the moments of all rows."""

import math
from itertools import combinations_with_replacement

import numpy as np

from longwise.arrays import FloatArray, IntArray

MIN_SAMPLE_SIZE, _ROWS_PER_DIMENSION = 600, 150
_MAX_DEGREE = 4
_MAX_MOMENT_COUNT = 200
_MAX_ABSOLUTE_WEIGHT = 1.5  # of the sample in total, which bounds its negative weights
_RANK_TOLERANCE = _CALIBRATION_TOLERANCE = 1e-9


def select_calibrated_sample(matrix: FloatArray, weights: FloatArray) -> tuple[IntArray, FloatArray]:
    """Return row indices and weights that reproduce `weights @ matrix` exactly, and the low moments of its columns.

    `weights` sums to 1. If no sample can be calibrated, all rows are returned.
    """
    scores = _compute_principal_scores(matrix, weights)
    dimension = scores.shape[1]
    if not dimension:
        return np.zeros(1, np.int64), np.ones(1)
    sample_size = max(MIN_SAMPLE_SIZE, _ROWS_PER_DIMENSION * dimension)
    rows, base_weights = _draw_systematic_sample(scores, weights, sample_size)
    for degree in range(_MAX_DEGREE, 0, -1) if 2 * sample_size < len(weights) else ():
        if degree > 1 and math.comb(dimension + degree, degree) > _MAX_MOMENT_COUNT:
            continue
        moments = _expand_monomials(scores, degree)
        moments /= np.sqrt(weights @ moments**2)
        expected, sampled, root_weights = weights @ moments, moments[rows].T, np.sqrt(base_weights)
        # The regression estimator: the smallest change of the weights, in the chi-square distance.
        change = np.linalg.lstsq(sampled * root_weights, expected - sampled @ base_weights)[0]
        sample_weights = base_weights + root_weights * change
        is_calibrated = np.abs(sampled @ sample_weights - expected).max() < _CALIBRATION_TOLERANCE
        if is_calibrated and np.abs(sample_weights).sum() < _MAX_ABSOLUTE_WEIGHT:
            return rows, sample_weights
    return np.arange(len(weights)), weights


def _draw_systematic_sample(
    scores: FloatArray, weights: FloatArray, sample_size: int
) -> tuple[IntArray, FloatArray]:
    """Return rows and their inverse-probability weights. Outliers, which can dominate a mean, are oversampled."""
    sizes = weights * (1 + np.mean(scores**2, axis=1))
    order, interval = np.argsort(scores[:, 0], kind="stable"), sizes.sum() / sample_size
    indices = np.searchsorted(np.cumsum(sizes[order]), (np.arange(sample_size) + 0.5) * interval)
    rows, counts = np.unique(order[indices], return_counts=True)
    return rows, counts * interval * weights[rows] / sizes[rows]


def _compute_principal_scores(matrix: FloatArray, weights: FloatArray) -> FloatArray:
    """Return uncorrelated columns of unit variance that span the finite, non-constant columns of `matrix`."""
    matrix = matrix[:, np.isfinite(matrix).all(axis=0) & (matrix != matrix[0]).any(axis=0)]
    centred = matrix - weights @ matrix
    standardized = centred / np.sqrt(weights @ centred**2)
    variances, directions = np.linalg.eigh(standardized.T * weights @ standardized)
    indices = np.flatnonzero(variances > _RANK_TOLERANCE)[::-1]
    return standardized @ directions[:, indices] / np.sqrt(variances[indices])


def _expand_monomials(scores: FloatArray, max_degree: int) -> FloatArray:
    """Return the nonzero products of up to `max_degree` columns of `scores`, starting with the constant."""
    monomials: dict[tuple[int, ...], FloatArray] = {(): np.ones(len(scores))}
    for degree in range(1, max_degree + 1):
        for indices in combinations_with_replacement(range(scores.shape[1]), degree):
            monomials[indices] = monomials[indices[:-1]] * scores[:, indices[-1]]
    return np.column_stack([column for column in monomials.values() if column.any()])
