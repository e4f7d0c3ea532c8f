"""Small matrices of SIMD vectors, and gather and scatter-add operations on arrays of floats."""

from typing import Any, Protocol, overload

from longwise.compiled.declarations import intrinsic
from longwise.compiled.memory import IntPointer, VectorPointer
from longwise.compiled.simd import LANE_COUNT, SimdVector

# An index vector is a header followed by the indices of LANE_COUNT floats. The header is -1 unless a fast path
# applies. For `gather` and `scatter` it is then the first of consecutive indices; for `gather_indexed` and
# `scatter_add_indexed` it is the index that all lanes have in common.
GATHER_INDICES_SIZE = LANE_COUNT + 1


class SimdMatrix(Protocol):
    """`matrix[i, j]` is an element, and `matrix[i]` a row."""

    @overload
    def __getitem__(self, index: int, /) -> VectorPointer: ...
    @overload
    def __getitem__(self, index: tuple[int, int], /) -> SimdVector: ...
    def __setitem__(self, index: tuple[int, int], value: SimdVector | float, /) -> None: ...


@intrinsic
def as_matrix(pointer: Any, row_length: int) -> Any:
    """Return a row-major `SimdMatrix` view of the vectors at `pointer`."""


@intrinsic
def get_column(view: SimdMatrix, index: int) -> Any:
    """Return a strided view of column `index`, for use in `dot`."""


@intrinsic
def dot(x: Any, y: Any, start: int, stop: int) -> Any:
    """Return the sum of x[k] * y[k] for start <= k < stop. Each operand is a pointer or a `get_column` view."""


@intrinsic
def gather(source: Any, indices: IntPointer) -> Any:
    """Load each lane from `source` at that lane's index, with a fast path for consecutive indices."""


@intrinsic
def gather_indexed(source: Any, indices: IntPointer) -> Any:
    """Load each lane from `source` at that lane's index, with a fast path for equal indices."""


@intrinsic
def scatter(target: Any, indices: IntPointer, increment: SimdVector) -> None:
    """Add each lane of `increment` to `target` at that lane's index. This is the adjoint of `gather`."""


@intrinsic
def scatter_add_indexed(target: Any, indices: IntPointer, increment: SimdVector) -> None:
    """Add each lane of `increment` to `target` at that lane's index. This is the adjoint of `gather_indexed`."""
