"""Sums and means of draws by segment, such as the units of a row or the rows of a subject."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from longwise.arrays import FloatArray, IntArray

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def make_segment_sum_matrix(segment_index: IntArray, segment_count: int) -> csr_array:
    """Return the sparse (segment_count, items) matrix that sums items by `segment_index`."""
    from scipy.sparse import csr_array

    return csr_array(
        (np.ones(len(segment_index)), (segment_index, np.arange(len(segment_index)))),
        shape=(segment_count, len(segment_index)),
    )


def make_segment_mean(segment_index: IntArray, segment_count: int) -> Callable[[FloatArray], FloatArray]:
    """Return a function that averages (draws, values) by `segment_index`. An empty segment has mean 0."""
    sum_matrix, sizes = (
        make_segment_sum_matrix(segment_index, segment_count),
        np.maximum(np.bincount(segment_index, minlength=segment_count), 1),
    )
    return lambda y: (sum_matrix @ y.T).T / sizes
