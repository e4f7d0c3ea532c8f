"""The rule that decides whether a time difference is a whole number of steps."""

import numpy as np

from longwise.arrays import BoolArray, FloatArray

# Calendar months and years differ from their mean length by up to three days and one day.
_CALENDAR_TOLERANCE = {"months": 3.1 / 30.4375, "years": 1.1 / 365.25}
_ROUNDING_TOLERANCE = 1e-6
_MAX_ELAPSED = 2**53  # larger floats do not represent every integer


def round_to_steps(elapsed: FloatArray, step: float, date_unit: str | None) -> tuple[FloatArray, BoolArray]:
    """Return `elapsed / step` rounded to integers, and whether each quotient is an integer within tolerance.

    `date_unit` is the unit of `elapsed` and `step` if the times are dates, and None if they are numbers.
    """
    steps, tolerance = np.round(elapsed / step), _CALENDAR_TOLERANCE.get(date_unit or "", _ROUNDING_TOLERANCE)
    return steps, (np.abs(elapsed - steps * step) <= tolerance) & (np.abs(elapsed) <= _MAX_ELAPSED)


def compute_common_step(gaps: FloatArray) -> float:
    """Return the greatest common divisor of the finite `gaps`, which are integers, or 1 if there are none."""
    return float(np.gcd.reduce(gaps[np.isfinite(gaps)].astype(np.int64)) or 1)


def accumulate_gaps(gap: FloatArray) -> FloatArray:
    """Return each state's time since the start of its series, which an infinite `gap` marks."""
    is_start = np.isinf(gap)
    total = np.cumsum(np.where(is_start, 0, gap))
    return total - total[is_start][np.cumsum(is_start) - 1]
