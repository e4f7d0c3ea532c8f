"""R-hat, effective sample sizes and Monte Carlo errors of Vehtari et al. (2021), for many quantities at once.

Draws have the shape (chains, draws, quantities). These agree with ArviZ, which is slow to import.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from longwise.arrays import FloatArray

_MIN_DRAW_COUNT = 4
_BATCH_VALUE_COUNT = 30_000  # small enough for a batch's arrays to stay in the cache


class Diagnostics(NamedTuple):
    mcse: FloatArray
    ess_bulk: FloatArray
    ess_tail: FloatArray
    r_hat: FloatArray


def compute_diagnostics(draws: FloatArray, imputation_count: int = 1) -> Diagnostics:
    """Return NaN for a constant quantity, and for all quantities if a chain has under `_MIN_DRAW_COUNT` draws.

    The chains form `imputation_count` consecutive sets, which sample different posteriors. R-hat and the ESS are
    then the worst within any set, and the MCSE includes the error due to the finite number of imputations.
    """
    if imputation_count > 1:
        sets = np.split(draws, imputation_count)
        mcse, ess_bulk, ess_tail, r_hat = np.stack(list(map(compute_diagnostics, sets)), axis=1)
        with np.errstate(all="ignore"):
            between_variance = np.var([chains.mean(axis=(0, 1)) for chains in sets], axis=0, ddof=1)
        pooled_mcse = np.sqrt(np.maximum((mcse**2).mean(axis=0), between_variance) / imputation_count)
        return Diagnostics(pooled_mcse, ess_bulk.min(axis=0), ess_tail.min(axis=0), r_hat.max(axis=0))
    result = np.full((len(Diagnostics._fields), draws.shape[2]), np.nan)
    batch_size = 1 + _BATCH_VALUE_COUNT // max(draws.shape[0] * draws.shape[1], 1)
    for start in range(0, draws.shape[2] if draws.shape[1] >= _MIN_DRAW_COUNT else 0, batch_size):
        batch = np.ascontiguousarray(draws[..., start : start + batch_size].transpose(2, 0, 1))
        with np.errstate(all="ignore"):
            result[:, start : start + len(batch)] = _diagnose_batch(batch)
    return Diagnostics(*result)


def _diagnose_batch(draws: FloatArray) -> list[FloatArray]:
    """Here and in the functions below, `draws` is (quantities, chains, draws)."""
    split_chains, pooled_draws = _split_chains(draws), draws.reshape(len(draws), -1)
    lower_quantile, upper_quantile = np.quantile(pooled_draws, [0.05, 0.95], axis=1)[:, :, None, None]
    folded_chains = np.abs(split_chains - np.median(split_chains, axis=(1, 2), keepdims=True))
    scores = _rank_normalize(np.concatenate([split_chains, folded_chains]))
    series = [
        split_chains,
        scores[: len(draws)],
        split_chains <= lower_quantile,
        split_chains <= upper_quantile,
    ]
    mean_ess, bulk_ess, *tail_ess = _compute_ess(np.concatenate(series)).reshape(len(series), -1)
    return [
        pooled_draws.std(axis=1, ddof=1) / np.sqrt(mean_ess),
        bulk_ess,
        # Ties can leave no draw beyond a quantile. That tail then counts as independent draws.
        np.where(np.isnan(bulk_ess), np.nan, np.nan_to_num(tail_ess, nan=split_chains[0].size).min(axis=0)),
        np.fmax(*_compute_r_hat(scores).reshape(2, -1)),
    ]


def _split_chains(draws: FloatArray) -> FloatArray:
    half_length = draws.shape[2] // 2
    return np.concatenate([draws[..., :half_length], draws[..., -half_length:]], axis=1)


def _rank_normalize(draws: FloatArray) -> FloatArray:
    """Return normal scores. Ties, which rejected proposals cause, get their mean rank."""
    pooled_draws = draws.reshape(len(draws), -1)
    draw_count, order = pooled_draws.shape[1], np.argsort(pooled_draws, axis=1)
    flat_order = (order + draw_count * np.arange(len(draws))[:, None]).ravel()
    sorted_draws = pooled_draws.ravel()[flat_order]
    is_new_value = np.ones(draws.size + 1, bool)
    is_new_value[1:-1], is_new_value[::draw_count] = np.diff(sorted_draws) != 0, True
    run_bounds = np.flatnonzero(is_new_value)
    run_lengths = np.diff(run_bounds)
    doubled_ranks = 2 * (run_bounds[:-1] % draw_count) + run_lengths - 1
    scores = np.empty(draws.size)
    scores[flat_order] = np.repeat(_tabulate_scores(draw_count)[doubled_ranks], run_lengths)
    return scores.reshape(draws.shape)


@lru_cache(maxsize=4)
def _tabulate_scores(draw_count: int) -> FloatArray:
    """Return the normal score of each doubled zero-based rank."""
    return ndtri((np.arange(2 * draw_count - 1) / 2 + 5 / 8) / (draw_count + 1 / 4))


def _compute_r_hat(draws: FloatArray) -> FloatArray:
    draw_count = draws.shape[2]
    between_variance = draws.mean(axis=2).var(axis=1, ddof=1)
    within_variance = draws.var(axis=2, ddof=1).mean(axis=1)
    return np.sqrt(between_variance / within_variance + (draw_count - 1) / draw_count)


def _compute_ess(draws: FloatArray) -> FloatArray:
    """Estimate the ESS by Geyer's initial monotone sequence of sums of pairs of autocorrelations."""
    quantity_count, chain_count, draw_count = draws.shape
    means, fft_size = draws.mean(axis=2, keepdims=True), 1 << (2 * draw_count - 1).bit_length()
    spectrum = np.fft.rfft(draws - means, fft_size)
    autocovariance = (
        np.fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(axis=1), fft_size)[:, :draw_count]
        / draw_count
    )
    within_variance = autocovariance[:, :1] * draw_count / (draw_count - 1)
    rho = 1 - (within_variance - autocovariance) / (autocovariance[:, :1] + means.var(axis=1, ddof=1))
    rho[:, 0] = 1
    pair_count = max((draw_count - 1) // 2, 1)
    pair_sums = rho[:, : 2 * pair_count].reshape(quantity_count, pair_count, 2).sum(axis=2)
    # The pair that ends the sequence contributes its first term only.
    end_index = np.minimum(np.cumprod(pair_sums > 0, axis=1).sum(axis=1), pair_count - 1)
    monotone_sum = np.where(
        np.arange(pair_count) < end_index[:, None], np.minimum.accumulate(pair_sums, axis=1), 0
    ).sum(axis=1)
    last_rho = rho[np.arange(quantity_count), 2 * end_index]
    last_pair = pair_sums[np.arange(quantity_count), end_index]
    autocorrelation_time = -1 + 2 * monotone_sum + np.where(last_pair >= 0, last_rho, np.maximum(last_rho, 0))
    ess = chain_count * draw_count / np.maximum(autocorrelation_time, 1 / np.log10(chain_count * draw_count))
    return np.where(np.ptp(draws, axis=(1, 2)) > 0, ess, np.nan)
