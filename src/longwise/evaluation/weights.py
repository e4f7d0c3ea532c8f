"""Selects the values that predictive checks compare, with repetition in proportion to their weights."""

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.families.base import WEIGHTS_KEY, DataColumns

_MAX_VALUE_COUNT = 20_000


def select_checked_indices(y: FloatArray, data: DataColumns) -> IntArray:
    """Return the indices of the observed values of `y`. Under weights they are a systematic sample.

    An integer weight w repeats its index w times, unless the weights' sum exceeds `_MAX_VALUE_COUNT`. Replicates
    take the same indices, so each statistic is the same weighted function of the data and of a replicate.
    """
    indices = np.flatnonzero(~np.isnan(y))
    if WEIGHTS_KEY not in data or not len(indices):
        return indices
    cumulative_weights = np.cumsum(data[WEIGHTS_KEY][indices])
    sample_size = max(min(cumulative_weights[-1], _MAX_VALUE_COUNT), len(indices))
    cumulative_counts = np.floor(cumulative_weights * (sample_size / cumulative_weights[-1]) + 0.5)
    return np.repeat(indices, np.diff(cumulative_counts, prepend=0).astype(np.int64))
