"""A SIMD vector type for compiled code. Its arithmetic is elementwise over `LANE_COUNT` lanes.

Lanes are float64 or float32, and an operation on both yields float32. That includes `splat(1.0)`: apply `widen`
to the other operand if the range of float32 is too small.
"""

from typing import Any, Protocol

from longwise.compiled.declarations import intrinsic

LANE_COUNT = 16


class SimdVector(Protocol):
    """`LANE_COUNT` floats. A scalar operand is broadcast to every lane."""

    def __add__(self, other: SimdVector | float, /) -> SimdVector: ...
    def __radd__(self, other: float, /) -> SimdVector: ...
    def __sub__(self, other: SimdVector | float, /) -> SimdVector: ...
    def __rsub__(self, other: float, /) -> SimdVector: ...
    def __mul__(self, other: SimdVector | float, /) -> SimdVector: ...
    def __rmul__(self, other: float, /) -> SimdVector: ...
    def __truediv__(self, other: SimdVector | float, /) -> SimdVector: ...
    def __rtruediv__(self, other: float, /) -> SimdVector: ...
    def __neg__(self) -> SimdVector: ...


@intrinsic
def splat(x: float) -> Any:
    """Broadcast the scalar `x` to every lane."""


@intrinsic
def widen(x: SimdVector) -> Any:
    """Convert `x` to float64."""


@intrinsic
def sqrt(x: SimdVector) -> Any:
    """Return the square root of each lane."""


@intrinsic
def select_less(x: SimdVector, threshold: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in lanes where x < threshold, and `if_false` in the others, including those with NaN."""


@intrinsic
def shift_into_exponent(x: SimdVector) -> Any:
    """Return the float64 whose exponent field is the lowest 11 bits of the float64 `x`, and whose fraction is 0."""


@intrinsic
def get_exponent_field(x: SimdVector) -> Any:
    """Return floor(log2(x)) + 1023, for a positive normal float64 `x`."""


@intrinsic
def reduce_sum(x: SimdVector) -> Any:
    """Return the sum of the lanes of `x`, added in a fixed order."""
