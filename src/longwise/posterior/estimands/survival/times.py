"""The round times at which curves are shown, and those at which observed values disclose no subject's time."""

import math
from collections.abc import Sequence

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.posterior.estimands.survival.nonparametric import EventHistory

_MIN_RISK_FRACTION = 0.1  # of the largest risk set, at the first and the last default time
_MAX_TABLE_INTERVALS = 6
_MIN_CURVE_INTERVALS = 16


def find_supported_range(groups: Sequence[EventHistory]) -> tuple[float, float]:
    """Return the range of times at which every group has `_MIN_RISK_FRACTION` of its largest risk set."""
    ranges = []
    for intervals in (intervals for intervals in groups if len(intervals.stop)):
        times = np.unique(np.append(intervals.start, intervals.stop))
        counts = intervals.count_at_risk(times[1:])
        supported_indices = np.flatnonzero(counts >= _MIN_RISK_FRACTION * counts.max())
        first_time = times[supported_indices[0]] if intervals.start.min() > 0 else 0.0
        ranges.append((first_time, times[supported_indices[-1] + 1]))
    lower, upper = np.array(ranges).T
    return (lower.max(), upper.min()) if lower.max() < upper.min() else (lower.min(), upper.max())


def list_round_times(lower: float, upper: float) -> FloatArray:
    """Return the multiples of a round step from `lower` to `upper`, of which there are 3 to 7."""
    power = math.floor(math.log10((upper - lower) / (_MAX_TABLE_INTERVALS + 1)))
    for mantissa in (1, 2, 5, 10):
        step = mantissa * 10.0**power
        multiples = np.arange(math.ceil(lower / step - 1e-9), math.floor(upper / step + 1e-9) + 1)
        if len(multiples) <= _MAX_TABLE_INTERVALS + 1:
            break
    return np.round(multiples * step, -power)


def subdivide_times(times: FloatArray) -> FloatArray:
    """Return the increasing `times`, with each interval split into a power of 2 of equal parts."""
    part_count = 2 ** max(math.ceil(math.log2(_MIN_CURVE_INTERVALS / (len(times) - 1))), 1)
    positions = np.arange((len(times) - 1) * part_count + 1) / part_count
    return np.interp(positions, np.arange(len(times)), times)


def find_disclosable_times(
    change_times: Sequence[tuple[FloatArray, IntArray]],
    times: FloatArray,
    is_preferred: BoolArray,
    min_cell_size: int,
) -> BoolArray:
    """Return a mask of `times`, such that no window that they bound has a small positive number of subjects.

    Each of `change_times` pairs the times of one kind of change, such as an event, with their subjects' indices.
    The windows before the first time and after the last count too. Times in `is_preferred` are selected first.
    """
    is_selected = np.zeros(len(times), bool)
    for index in np.lexsort((-times, ~is_preferred)):
        time, selected_times = times[index], times[is_selected]
        previous_time = selected_times[selected_times < time].max(initial=-np.inf)
        next_time = selected_times[selected_times > time].min(initial=np.inf)
        is_selected[index] = not any(
            0 < len(np.unique(subjects[(lower < changes) & (changes <= upper)])) < min_cell_size
            for changes, subjects in change_times
            for lower, upper in ((previous_time, time), (time, next_time))
        )
    return is_selected
