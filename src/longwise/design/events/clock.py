"""Validates the times of the measurements against those of an event."""

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray
from longwise.design.events.intervals import RiskIntervals, SubjectIndex
from longwise.spec.events import EventEquation

ROUNDING_TOLERANCE = 1e-4  # relative to the longest follow-up, for times that were rounded separately
# The event's clock has a smaller unit if its range is this many times that of the measurements...
_MAX_RANGE_RATIO = 25.0
# ...or this many times, while subjects with later events were also measured for longer.
_MAX_CORRELATED_RANGE_RATIO, _MAX_RANK_CORRELATION, _MIN_SUBJECT_COUNT = 5.0, 0.5, 20
# With that correlation, it also has if every subject's follow-up is this many times as long as their measurements.
_MAX_SUBJECT_RATIO = 2.5


def check_measurement_times(
    equation: EventEquation, intervals: RiskIntervals, subjects: SubjectIndex, clock: str, times: FloatArray
) -> None:
    """`times` holds the column `clock` on the rows with a measurement, and NaN on the others."""
    spec, end_times = equation.event, np.full(subjects.count, np.nan)
    np.fmax.at(end_times, intervals.subject, intervals.stop)
    last_times = subjects.reduce_rows(times, "max")
    if not (last_times[~np.isnan(end_times)] > 0).any():
        return
    assert spec.time
    max_end_time, max_time = float(np.nanmax(end_times)), float(np.nanmax(last_times))
    advice = (
        f"'{clock}' and '{spec.time}' seem to have different units: they reach {max_time:.6g} and "
        f"{max_end_time:.6g}. Express both in one unit, from one origin"
    )
    is_late = times > end_times[subjects.index] + ROUNDING_TOLERANCE * max_end_time
    if is_late.any():
        row, is_widespread = int(is_late.argmax()), is_late.sum() > np.count_nonzero(times > 0) / 2
        if is_widespread and max_time > 2 * max_end_time and (spec.is_terminal or equation.associations):
            raise subjects.make_error(row, clock, advice)
        if spec.is_terminal:
            reason = (
                f"this measurement is after the subject's time of '{spec.name}', {spec.time} = "
                f"{end_times[subjects.index[row]]:.6g}. Correct one of the times, or add terminal = false to the "
                "event if measurements continue after it"
            )
            raise subjects.make_error(row, clock, reason)
    if equation.associations and _has_smaller_unit(last_times, end_times):
        row = int(np.flatnonzero(subjects.index == np.nanargmax(end_times))[0])
        raise subjects.make_error(row, spec.time, advice)


def _has_smaller_unit(last_times: FloatArray, end_times: FloatArray) -> bool:
    max_time = np.nanmax(last_times)
    ratio = np.nanmax(end_times) / max_time
    # On one clock, the subjects who outlive the final visit were measured for equally long.
    ranks = pd.DataFrame({"last": last_times, "end": end_times})[end_times > max_time].dropna().rank()
    is_correlated = (
        len(ranks) >= _MIN_SUBJECT_COUNT
        and ranks.nunique().min() > 1
        and ranks["last"].corr(ranks["end"]) > _MAX_RANK_CORRELATION
    )
    if is_correlated and not (end_times <= _MAX_SUBJECT_RATIO * last_times).any():
        return True
    return bool(ratio > (_MAX_CORRELATED_RANGE_RATIO if is_correlated else _MAX_RANGE_RATIO))
