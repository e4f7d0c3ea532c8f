"""Pareto-smoothed importance sampling, PSIS (Vehtari, Simpson, Gelman, Yao and Gabry), vectorised over columns."""

import numpy as np
from scipy.special import logsumexp, softmax

from longwise.arrays import FloatArray

_MIN_TAIL_LENGTH = 5


def compute_pareto_k_threshold(draw_count: int) -> float:
    """Return the largest Pareto shape k at which an estimate from `draw_count` draws is reliable."""
    return min(1 - 1 / np.log10(max(draw_count, 2)), 0.7)


def compute_psis_weights(log_ratios: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return normalised log weights of the shape of `log_ratios`, (draws, columns), and each column's Pareto k."""
    draw_count = len(log_ratios)
    tail_length = int(np.ceil(min(draw_count / 5, 3 * np.sqrt(draw_count))))
    with np.errstate(all="ignore"):
        log_weights = log_ratios - log_ratios.max(axis=0)
        if tail_length < _MIN_TAIL_LENGTH:
            return log_weights - logsumexp(log_weights, axis=0), np.full(log_weights.shape[1], np.inf)
        tail_indices = np.argsort(log_weights, axis=0)[-tail_length - 1 :]
        largest_weights = np.exp(np.take_along_axis(log_weights, tail_indices, axis=0))
        cutoff, tail = largest_weights[0], largest_weights[1:]
        shape, scale = _fit_generalised_pareto(tail - cutoff)
        survival = 1 - (np.arange(tail_length)[:, None] + 0.5) / tail_length
        smoothed_tail = np.minimum(cutoff + scale * np.expm1(-shape * np.log(survival)) / shape, 1)
        np.put_along_axis(
            log_weights, tail_indices[1:], np.log(np.where(np.isfinite(shape), smoothed_tail, tail)), axis=0
        )
        # The fit fails if the tail is constant (k = -inf, reliable) or a few weights dominate (k = inf).
        fallback_shape = np.where(cutoff > 0.5, -np.inf, np.inf)
        return log_weights - logsumexp(log_weights, axis=0), np.where(
            np.isfinite(shape), shape, fallback_shape
        )


def _fit_generalised_pareto(exceedances: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Estimate the shape and scale from sorted columns (Zhang and Stephens), shrinking the shape towards 0.5."""
    tail_length = len(exceedances)
    grid_size = 30 + int(np.sqrt(tail_length))
    grid_offsets = 1 - np.sqrt(grid_size / (np.arange(grid_size)[:, None] + 0.5))
    theta_grid = 1 / exceedances[-1] + grid_offsets / (3 * exceedances[int(tail_length / 4 + 0.5) - 1])
    shapes = np.array([np.log1p(-theta * exceedances).mean(axis=0) for theta in theta_grid])
    theta_mean = (
        theta_grid * softmax(tail_length * (np.log(-theta_grid / shapes) - shapes - 1), axis=0)
    ).sum(axis=0)
    shape = np.log1p(-theta_mean * exceedances).mean(axis=0)
    return (tail_length * shape + 5) / (tail_length + 10), -shape / theta_mean
