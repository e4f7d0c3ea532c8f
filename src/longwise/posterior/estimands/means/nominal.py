"""The population probability of a nominal outcome's categories: the expectation of a softmax of Gaussians.

There is a dimension for each category but one, so a lattice rule replaces the product of trapezoid rules.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from longwise.arrays import FloatArray
from longwise.posterior.estimands.dual import Dual, map_linear
from longwise.posterior.estimands.means.lattice import POINT_COUNT, LatticeSampler
from longwise.posterior.estimands.means.predictor_distribution import LowerTriangle, apply_cholesky_factor

_BLOCK_SIZE = 1 << 16  # Number of values evaluated per block.
_MAX_LOG_ODDS = 300.0  # The product of two such odds is finite.


def integrate_softmax(means: Sequence[Any], cholesky_factor: LowerTriangle, categories: Sequence[int]) -> Any:
    """Return P(y in `categories`) as (draws, rows). Category 0 is the reference, and has no entry in `means`."""
    sampler = LatticeSampler()
    nodes = [sampler.next_normal()[:, None, None] for _ in means]
    entries = [entry for row in cholesky_factor for entry in row]
    if not any(isinstance(array, Dual) for array in (*means, *entries)) and all(
        entry.shape[1] == 1 for entry in entries
    ):
        return _integrate_common_covariance(means, cholesky_factor, categories, nodes)
    total: Any = 0.0
    odds = [_compute_odds(mean) for mean in means]
    block_length = max(_BLOCK_SIZE // int(np.prod(means[0].shape)), 1)
    for start in range(0, POINT_COUNT, block_length):
        deviations = apply_cholesky_factor(
            cholesky_factor, [axis[start : start + block_length] for axis in nodes]
        )
        terms = [1.0, *map(np.multiply, odds, map(_compute_odds, deviations), strict=True)]
        probability = sum(terms[category] for category in categories) / sum(terms)
        total = total + map_linear(partial(np.sum, axis=0), probability)
    return total / POINT_COUNT


def _compute_odds(log_odds: Any) -> Any:
    return np.exp(np.where(log_odds > _MAX_LOG_ODDS, _MAX_LOG_ODDS, log_odds))


def _integrate_common_covariance(
    means: Sequence[FloatArray],
    cholesky_factor: LowerTriangle,
    categories: Sequence[int],
    nodes: list[FloatArray],
) -> FloatArray:
    """If the rows share their covariance, the sums over categories and over nodes are matrix products."""
    odds = _compute_odds(np.stack(np.broadcast_arrays(0.0, *means), axis=-1))  # (draws, rows, categories)
    factor = np.zeros((len(odds), len(means) + 1, len(means)))
    for index, row in enumerate(cholesky_factor, 1):
        factor[:, index, :index] = np.hstack(row)
    normals, selected, result = np.array(nodes)[..., 0, 0], list(categories), np.empty(odds.shape[:2])
    block_length = max(_BLOCK_SIZE // (POINT_COUNT * odds.shape[1]), 1)
    for block in (slice(start, start + block_length) for start in range(0, len(odds), block_length)):
        multipliers = _compute_odds(factor[block] @ normals)  # (draws, categories, nodes)
        sums = np.reciprocal(odds[block] @ multipliers) @ multipliers[:, selected].mT
        result[block] = (odds[block][..., selected] * sums).sum(axis=-1)
    return result / POINT_COUNT
