"""Adds events to a simulated table: their times and indicators, censoring, and the end of each subject's measurements."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pydantic import ValidationError

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design import Design
from longwise.design.encoding.scope import Scope, format_count
from longwise.design.outcomes import list_covariate_columns
from longwise.errors import DataError, ModelError
from longwise.model.events import select_row_effects
from longwise.model.structure import MAIN
from longwise.simulation.effects import Effects
from longwise.simulation.event_columns import find_indicator_values, list_indicator_columns
from longwise.simulation.event_times import EventTimeSampler
from longwise.simulation.stages import get_written_columns
from longwise.spec import Model
from longwise.spec.equations import parse_equations
from longwise.spec.events import EventEquation, parse_events
from longwise.spec.messages import convert_validation_error
from longwise.spec.survival import FollowUpSpec
from longwise.tables import Table


def parse_follow_up(follow_up: Any, model: Model) -> FollowUpSpec:
    """`follow_up` is None, a duration, a column's name, or a mapping with the keys of `FollowUpSpec`."""
    if follow_up is not None and not model.event:
        raise ModelError("follow_up sets the censoring of events, but the model has no [[event]].")
    if isinstance(follow_up, FollowUpSpec):
        return follow_up
    try:
        return FollowUpSpec.model_validate(
            follow_up if isinstance(follow_up, Mapping) else {"duration": follow_up}
        )
    except ValidationError as error:
        raise convert_validation_error(error, FollowUpSpec, "follow_up") from None


def read_durations(follow_up: FollowUpSpec, rows: pd.DataFrame) -> FloatArray | None:
    """Return each row's planned duration, or None if it is the time of the latest visit."""
    if not isinstance(follow_up.duration, str):
        return None if follow_up.duration is None else np.full(len(rows), follow_up.duration)
    if follow_up.duration not in rows:
        raise DataError(f"follow_up: the rows have no column '{follow_up.duration}'.")
    durations = pd.to_numeric(rows[follow_up.duration], errors="coerce").to_numpy(float)
    if not (is_valid := np.isfinite(durations) & (durations > 0)).all():
        raise DataError(
            f"follow_up: '{follow_up.duration}' must be a positive number, and is not in row {is_valid.argmin() + 1}."
        )
    return durations


class EventSimulator:
    """Simulates the events of `design`, which was built from `table` without reading any outcome."""

    def __init__(self, design: Design, table: Table) -> None:
        self._design, self._scope = design, Scope(table, design.model)
        self._equations = parse_events(design.model)
        subject = design.roles.subject
        self._subject_index = self._scope.factorize_ids(subject)[0] if subject else np.arange(len(table))
        self._first_rows = np.unique(self._subject_index, return_index=True)[1]
        clock = design.roles.time
        is_numeric = bool(clock and design.responses and self._scope.read_covariate(clock).dtype.kind == "f")
        self._clock = clock if is_numeric else None
        self._visit_times = self._scope.read_numbers(self._clock) if self._clock else np.zeros(len(table))
        # The events that share a time column, of which each row records at most one.
        self._groups: dict[str, list[EventEquation]] = {}
        for equation in self._equations:
            if equation.event.time:
                self._groups.setdefault(equation.event.time, []).append(equation)
        self._check_columns()

    def _check_columns(self) -> None:
        equations = (*self._equations, *parse_equations(self._design.model))
        used_columns = {name for equation in equations for name in list_covariate_columns(equation)}
        used_columns |= {*self._groups, *self._design.roles.subject, *self._list_outcome_columns()}
        for time, group in self._groups.items():
            location, columns = group[0].location, list_indicator_columns(group)
            if shared_columns := used_columns.intersection(columns):
                raise ModelError(
                    f"{location}: to be simulated, the indicator needs columns of its own, but '{min(shared_columns)}' "
                    "is also a time, a covariate, an outcome or in the indicator of an event with another time."
                )
            used_columns.update(columns)
            if len({equation.event.recurrent for equation in group}) > 1 or time == self._clock:
                raise ModelError(
                    f"{location}: to be simulated, this event needs a time column other than '{time}'."
                )

    def _list_outcome_columns(self) -> list[str]:
        return [
            name
            for equation in parse_equations(self._design.model)
            for name in (
                *(() if equation.spec.per else get_written_columns(equation)),
                *equation.total_columns,
            )
        ]

    def _reduce_rows(self, values: FloatArray) -> FloatArray:
        """Return each subject's smallest value."""
        return pd.Series(values).groupby(self._subject_index).min().to_numpy(float)

    def _read_entry_times(self, equation: EventEquation) -> FloatArray:
        column = equation.event.entry
        if not column or (equation.event.recurrent and not self._scope.has_column(column)):
            return np.zeros(len(self._first_rows))
        entry_times = self._reduce_rows(self._scope.read_numbers(column))
        if not (entry_times >= 0).all():
            raise DataError(
                f"{equation.location}: entry: '{column}' must be 0 or more for every subject in rows."
            )
        return entry_times

    def _draw_censoring_times(
        self,
        follow_up: FollowUpSpec,
        durations: FloatArray | None,
        entry_times: FloatArray,
        rng: np.random.Generator,
    ) -> FloatArray:
        if durations is None:
            if not np.nanmax(self._visit_times) > 0:
                raise ModelError(
                    "follow_up: give the time at which subjects are censored, as in duration = 5."
                )
            durations = np.full(len(self._subject_index), np.nanmax(self._visit_times))
        durations = self._reduce_rows(durations)
        if late_count := np.count_nonzero(
            (durations - follow_up.accrual < entry_times) | (durations <= entry_times)
        ):
            raise DataError(
                f"follow_up: for {format_count(late_count, 'subject')}, the duration minus accrual is not after entry."
            )
        times = durations - follow_up.accrual * rng.random(len(durations))
        if follow_up.loss_rate:
            times = np.minimum(times, entry_times + rng.exponential(1 / follow_up.loss_rate, len(times)))
        return times

    def _build_sampler(
        self, name: str, coefficients: FloatArray, effects: Effects
    ) -> tuple[EventTimeSampler, IntArray]:
        """Return the sampler of the subjects whose covariates are complete, and their indices."""
        design = self._design
        event = next(event for event in design.events if event.name == name)
        row_effects = select_row_effects(
            design, event.subject_rows, {key: effects[key] for key in event.group_names}
        )
        frame = design.records[MAIN].frame.iloc[event.subject_rows]
        return EventTimeSampler(design, name, frame, coefficients, row_effects), self._subject_index[
            event.subject_rows
        ]

    def simulate(
        self,
        data: pd.DataFrame,
        coefficients: FloatArray,
        effects: Effects,
        follow_up: FollowUpSpec,
        durations: FloatArray | None,
        rng: np.random.Generator,
    ) -> tuple[pd.DataFrame, IntArray]:
        """Return `data` with the events, and for each of its rows the index of the visit in `data`, or -1.

        Visits after a terminal event, dropout or censoring are removed. A recurrent event adds rows.
        """
        entry_times = {equation.name: self._read_entry_times(equation) for equation in self._equations}
        latest_entry_times = np.stack(list(entry_times.values())).max(axis=0)
        censoring_times = self._draw_censoring_times(follow_up, durations, latest_entry_times, rng)
        ending_events = [equation.event for equation in self._equations if equation.event.is_terminal]
        if ending_events and all(event.dropout for event in ending_events) and np.ptp(censoring_times):
            raise ModelError(
                f"follow_up: no terminal event records when a subject is censored, so '{ending_events[0].name}' "
                "would count that as dropout. Give all subjects one duration, without accrual or loss_rate."
            )
        samplers = {name: self._build_sampler(name, coefficients, effects) for name in entry_times}
        first_times, end_times, dropout_times = {}, censoring_times, np.inf
        for equation in (equation for equation in self._equations if not equation.event.recurrent):
            (sampler, subjects), times = samplers[equation.name], np.full(len(end_times), np.inf)
            times[subjects] = sampler.draw_first_times(
                entry_times[equation.name][subjects], censoring_times[subjects], rng
            )
            first_times[equation.name] = times
            if equation.event.dropout:
                dropout_times = np.minimum(dropout_times, times)
            elif equation.event.is_terminal:
                end_times = np.minimum(end_times, times)
        is_measured = ~(self._visit_times > np.minimum(end_times, dropout_times)[self._subject_index])
        data, recurrence_rows = data.copy(), []
        for time, group in self._groups.items():
            values = find_indicator_values(self._design, group)
            if group[0].event.recurrent:
                records = self._draw_recurrences(group, samplers, entry_times, end_times, rng)
                recurrence_rows.append((time, group, values, records))
                continue
            times = np.array([*(first_times[equation.name] for equation in group), end_times])
            data[time] = times.min(axis=0)[self._subject_index]
            data[list(values)] = values.iloc[times.argmin(axis=0)[self._subject_index]].set_axis(data.index)
        return self._assemble_rows(data, is_measured, recurrence_rows, entry_times)

    def _draw_recurrences(
        self,
        group: Sequence[EventEquation],
        samplers: Mapping[str, tuple[EventTimeSampler, IntArray]],
        entry_times: Mapping[str, FloatArray],
        end_times: FloatArray,
        rng: np.random.Generator,
    ) -> pd.DataFrame:
        """Return the `subject`, `time` and `code` of each event and each end of follow-up. The last code is none."""
        records = [
            pd.DataFrame({"subject": np.arange(len(end_times)), "time": end_times, "code": len(group)})
        ]
        for code, equation in enumerate(group):
            sampler, subjects = samplers[equation.name]
            start = entry_times[equation.name][subjects]
            rows, times = sampler.draw_recurrences(start, np.maximum(end_times[subjects], start), rng)
            records.append(pd.DataFrame({"subject": subjects[rows], "time": times, "code": code}))
        return pd.concat(records).sort_values(["subject", "time"])

    def _assemble_rows(
        self,
        data: pd.DataFrame,
        is_measured: BoolArray,
        recurrence_rows: Sequence[tuple[str, Sequence[EventEquation], pd.DataFrame, pd.DataFrame]],
        entry_times: Mapping[str, FloatArray],
    ) -> tuple[pd.DataFrame, IntArray]:
        """A subject keeps at least one row, without outcomes if none was measured."""
        for time, group, *_ in recurrence_rows:
            for equation in (equation for equation in group if equation.event.entry):
                data[equation.event.entry] = entry_times[equation.name][self._subject_index]
            data = data.drop(columns=time)
        unmeasured = data.iloc[self._first_rows].drop(columns=self._list_outcome_columns(), errors="ignore")
        if recurrence_rows and not self._design.responses:
            is_measured = np.zeros(len(data), bool)
        subjects = np.flatnonzero(np.bincount(self._subject_index, is_measured) + len(recurrence_rows) == 0)
        visits = data[is_measured]
        parts = [(visits, self._subject_index[is_measured]), (unmeasured.iloc[subjects], subjects)]
        for time, _, values, records in recurrence_rows:
            subjects, times = records["subject"].to_numpy(), records["time"].to_numpy()
            indicators = {name: column.to_numpy()[records["code"]] for name, column in values.items()}
            clock = {self._clock: np.nan} if self._clock else {}
            parts.append((unmeasured.iloc[subjects].assign(**clock | {time: times} | indicators), subjects))
        order = np.argsort(np.concatenate([subjects for _, subjects in parts]), kind="stable")
        frame = pd.concat([part for part, _ in parts if len(part)], ignore_index=True)
        source_rows = np.pad(np.flatnonzero(is_measured), (0, len(frame) - len(visits)), constant_values=-1)
        return frame.iloc[order].reset_index(drop=True), source_rows[order]
