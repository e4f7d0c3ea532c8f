"""Type aliases for the NumPy arrays that packages exchange, indexing of ragged arrays, and a blocked QR."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.floating[Any]]
type IntArray = NDArray[np.int64]
type BoolArray = NDArray[np.bool_]
# Maps a name to (dimension names, array). An array that has the name of its only dimension is a coordinate.
type NamedArrays = dict[str, tuple[tuple[str, ...], np.ndarray]]

_QR_BLOCK_ENTRIES = 1 << 23


def expand_segments(sizes: IntArray) -> tuple[IntArray, IntArray]:
    """For each element of consecutive segments of `sizes`, return its segment index and its index in the segment."""
    segment_indices = np.repeat(np.arange(len(sizes)), sizes)
    return segment_indices, np.arange(len(segment_indices)) - (np.cumsum(sizes) - sizes)[segment_indices]


def compute_r_factor(build_rows: Callable[[slice], FloatArray], shape: tuple[int, ...]) -> FloatArray:
    """Return R of the QR decomposition of a matrix of `shape`, whose rows `build_rows` returns.

    A tall matrix is decomposed in blocks of rows, since NumPy makes two copies of its input.
    """
    row_count, column_count = shape
    block_length = max(_QR_BLOCK_ENTRIES // column_count, 2 * column_count)
    factor = np.linalg.qr(build_rows(slice(block_length)), mode="r")
    for start in range(block_length, row_count, block_length):
        factor = np.linalg.qr(np.vstack([factor, build_rows(slice(start, start + block_length))]), mode="r")
    return factor
