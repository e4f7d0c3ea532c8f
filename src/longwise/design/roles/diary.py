"""Decides whether the data are a diary: closely spaced occasions, of which the first is not a baseline visit."""

import numpy as np
import pandas as pd

from longwise.arrays import IntArray
from longwise.design.encoding.scope import is_date, is_text
from longwise.design.roles.column_usage import ColumnUsage
from longwise.design.roles.names import is_day_name, is_prompt_name, is_visit_name
from longwise.formula.syntax import parse_lag_name

# Each minimum applies to the median subject.
_MIN_TIMES = 5
_MIN_CONSECUTIVE_TIMES = 10  # of a time whose name gives no unit
_MIN_INTENSIVE_ROWS = 20


def is_diary(usage: ColumnUsage, time: str, values: pd.Series, subject_index: IntArray) -> bool:
    """`values` are those of the column `time`. A baseline in `[profile]` rules a diary out."""
    if time in usage.model.profile or is_text(values):
        return False
    if is_prompt_name(time) or (is_day_name(time) and usage.process and is_prompt_name(usage.process.time)):
        return True
    numbers = (values - values.min()) / pd.Timedelta(days=1) if is_date(values) else values
    times = numbers.to_numpy(float)
    order = np.lexsort((times, subject_index))
    order = order[~np.isnan(times[order])]
    if not len(order):
        return False
    is_first_row, gaps = np.diff(subject_index[order], prepend=-1) != 0, np.diff(times[order], prepend=0)
    subject_index, is_new_time = np.cumsum(is_first_row) - 1, ~is_first_row & (gaps > 0)
    time_count = 1 + np.median(np.bincount(subject_index, is_new_time))
    if time_count < _MIN_TIMES:
        return False
    gap = np.median(gaps[is_new_time])
    if is_date(values) or is_day_name(time):
        return bool(gap < 1.5)
    has_lags = any(map(parse_lag_name, usage.covariates)) or bool(
        usage.process and usage.process.kind == "var1"
    )
    return not is_visit_name(time) and bool(
        has_lags
        or (time_count >= _MIN_CONSECUTIVE_TIMES and gap == 1)
        or np.median(np.bincount(subject_index)) >= _MIN_INTENSIVE_ROWS
    )
