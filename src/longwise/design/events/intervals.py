"""Reads the intervals in which each subject is at risk of an event, and validates them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design.encoding.expressions import ExpressionEvaluator
from longwise.design.encoding.scope import Scope, format_level
from longwise.errors import DataError, ModelError
from longwise.formula import SyntaxNode
from longwise.formula.expressions import iterate_columns
from longwise.spec.events import EventEquation


@dataclass(frozen=True, eq=False)
class RiskIntervals:
    """Each is (start, stop], with `count` events at its stop, or with one inside it if `is_interval_censored`."""

    subject: IntArray
    start: FloatArray
    stop: FloatArray
    count: FloatArray
    is_interval_censored: BoolArray

    def select_intervals(self, mask: BoolArray) -> RiskIntervals:
        return RiskIntervals(*(array[mask] for array in vars(self).values()))


NO_INTERVALS = RiskIntervals(np.empty(0, np.int64), np.empty(0), np.empty(0), np.empty(0), np.empty(0, bool))


@dataclass(frozen=True, eq=False)
class SubjectIndex:
    """The subject of each row of the main table."""

    scope: Scope
    columns: tuple[str, ...]  # empty if each row is a subject
    index: IntArray

    @property
    def count(self) -> int:
        return int(self.index.max(initial=-1)) + 1

    def make_error(self, row: int, column: str, reason: str) -> DataError:
        """Return the error for a cell, with the ids of its subject."""
        ids = f" This is the row of {self.scope.format_row_id(row, self.columns)}." if self.columns else ""
        return self.scope.table.make_cell_error(row, column, f"{reason}.{ids}")

    def reduce_rows(self, values: FloatArray | pd.Series, function: str) -> FloatArray:
        """Return each subject's "first", "min" or "max" of the non-missing `values`."""
        return pd.Series(values).groupby(self.index).agg(function).to_numpy(float)

    def check_constant(self, values: FloatArray | pd.Series, column: str, requirement: str) -> None:
        """Raise if the non-missing `values` differ within a subject."""
        values = pd.Series(values)
        first = values.groupby(self.index).transform("first")
        if (is_different := (values.notna() & (values != first)).to_numpy()).any():
            row = int(is_different.argmax())
            value = first.iloc[row]
            text = f" ({format_level(float(value))})" if isinstance(value, float) else ""
            raise self.make_error(
                row, column, f"an earlier row of this subject has another value{text}. {requirement}"
            )


def read_intervals(
    equation: EventEquation, evaluator: ExpressionEvaluator, subjects: SubjectIndex, *, is_fitting: bool
) -> RiskIntervals:
    """Omit the subjects whose time, entry or indicator is missing. New data may also have empty intervals."""
    spec, scope = equation.event, evaluator.scope
    assert spec.time
    assert equation.indicator
    stop, count = scope.read_numbers(spec.time), _evaluate_indicator(equation.indicator, evaluator)
    start = scope.read_numbers(spec.entry) if spec.entry else np.zeros(len(scope))
    indicator_column = next(iterate_columns(equation.indicator), spec.time)
    if (is_invalid := (stop < 0) | ((stop == 0) & (is_fitting | (count == 1)))).any():
        reason = (
            f"the time of the event '{spec.name}' must be positive. If it fell on the day of entry, use a "
            "fraction of a day"
        )
        raise subjects.make_error(int(is_invalid.argmax()), spec.time, reason)
    if spec.entry and (is_invalid := (start < 0) | ((start >= stop) & (is_fitting | (count == 1)))).any():
        reason = f"the entry time of '{spec.name}' must be 0 or more, and less than '{spec.time}'"
        raise subjects.make_error(int(is_invalid.argmax()), spec.entry, reason)
    if spec.recurrent:
        intervals = _build_recurrent_intervals(equation, subjects, start, stop, count, indicator_column)
    else:
        requirement = (
            f"The event '{spec.name}' has one time and one indicator for each subject. If it can occur "
            "repeatedly, with times from one origin, add recurrent = true"
        )
        for values, column in (stop, spec.time), (count, indicator_column), (start, spec.entry or spec.time):
            subjects.check_constant(values, column, requirement)
        start, stop, count = (subjects.reduce_rows(values, "first") for values in (start, stop, count))
        intervals = RiskIntervals(
            np.arange(subjects.count), start, stop, count, np.zeros(subjects.count, bool)
        )
    return intervals.select_intervals((intervals.stop > intervals.start) & ~np.isnan(intervals.count))


def _evaluate_indicator(node: SyntaxNode, evaluator: ExpressionEvaluator) -> FloatArray:
    """Return 1, 0 or NaN for each row. A bare column must be 1 where the event occurred."""
    if node.kind != "name":
        return evaluator.evaluate_condition(node)
    if node.value.upper() == "CNSR":
        raise node.make_error(
            f'ADaM\'s {node.label} is 0 for an event and positive for censoring. Write indicator = "{node.label} == 0".'
        )
    try:
        return evaluator.evaluate_condition(node)
    except ModelError:
        raise node.make_error(
            f"'{node.label}' has values other than 0 and 1. State which value is the event, as in "
            f"{node.label} == 2 or {node.label} == 'dead'. Write one [[event]] for each competing cause."
        ) from None


def _build_recurrent_intervals(
    equation: EventEquation,
    subjects: SubjectIndex,
    start: FloatArray,
    stop: FloatArray,
    count: FloatArray,
    indicator_column: str,
) -> RiskIntervals:
    """Each distinct time of a subject ends an interval, which starts at its entry or at the preceding time."""
    spec = equation.event
    assert spec.time
    for values, column in (count, indicator_column), (start, spec.entry or spec.time):
        if (is_missing := np.isnan(values) & ~np.isnan(stop)).any():
            reason = f"this row has a time of the recurrent event '{spec.name}', so this cannot be missing"
            raise subjects.make_error(int(is_missing.argmax()), column, reason)
    rows = pd.DataFrame({"subject": subjects.index, "start": start, "stop": stop, "count": count}).dropna()
    frame = (
        rows.assign(row=rows.index)
        .groupby(["subject", "stop"], as_index=False)
        .agg({"start": "min", "count": "max", "row": "first"})
    )
    previous_stop = frame.groupby("subject")["stop"].shift(fill_value=0.0)
    has_own_start = frame.groupby("subject")["start"].transform("nunique") > 1
    if (is_overlapping := has_own_start & (frame["start"] < previous_stop)).any():
        reason = f"this interval of '{spec.name}' starts before the subject's preceding one ends"
        raise subjects.make_error(int(frame["row"][is_overlapping].iloc[0]), spec.entry or spec.time, reason)
    return RiskIntervals(
        frame["subject"].to_numpy(np.int64),
        np.maximum(frame["start"], previous_stop).to_numpy(float),
        frame["stop"].to_numpy(float),
        frame["count"].to_numpy(float),
        np.zeros(len(frame), bool),
    )


def find_scheduled_visits(equation: EventEquation, subjects: SubjectIndex, times: FloatArray) -> FloatArray:
    """Return the distinct `times`, which are NaN on the rows without a measurement."""
    visits = np.unique(times[~np.isnan(times)])
    max_visit_count = int(pd.Series(times).groupby(subjects.index).nunique().max())
    if len(visits) > 2 * max_visit_count:
        raise DataError(
            f"{equation.location}: dropout = true needs a schedule of visits that the subjects share, but the "
            f"data have {len(visits):,} distinct times and at most {max_visit_count:,} for one subject. Give the "
            "columns of dropout as `time` and `indicator` instead."
        )
    return visits[visits > 0]


def build_dropout_intervals(
    last_times: FloatArray, visits: FloatArray, end_times: FloatArray
) -> RiskIntervals:
    """A subject drops out between their last measurement and the next of `visits`.

    They are censored at that measurement if it is the final visit, or if another event ends their follow-up, at
    `end_times`, by the next visit.
    """
    last_times = np.fmax(last_times, 0)
    next_times = np.append(visits, np.inf)[np.searchsorted(visits, last_times, side="right")]
    has_dropped_out, subjects = next_times < end_times, np.arange(len(last_times))
    is_final = np.repeat([False, True], len(subjects))
    intervals = RiskIntervals(
        np.tile(subjects, 2),
        np.append(np.zeros(len(subjects)), last_times),
        np.append(last_times, next_times),
        is_final.astype(float),
        is_final,
    )
    return intervals.select_intervals(np.append(last_times > 0, has_dropped_out))
