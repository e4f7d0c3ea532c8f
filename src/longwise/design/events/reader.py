"""Reads a model's events from the main table, in the two stages that `build_design` needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design.encoding.encoder import PredictorLayout
from longwise.design.encoding.expressions import ExpressionEvaluator
from longwise.design.encoding.scope import format_count, is_date, is_text
from longwise.design.encoding.variables import Variables, get_factor_source
from longwise.design.events.baseline import SPLINE, TIME_COLUMN, add_baseline_terms, fit_baseline_basis
from longwise.design.events.clock import check_measurement_times
from longwise.design.events.encoder import EventEncoder, extract_trajectory_layout
from longwise.design.events.intervals import (
    NO_INTERVALS,
    RiskIntervals,
    SubjectIndex,
    build_dropout_intervals,
    find_scheduled_visits,
    read_intervals,
)
from longwise.design.events.scope import OverlayScope
from longwise.design.outcomes import OutcomeData
from longwise.design.roles.roles import Roles
from longwise.errors import DataError, ModelError
from longwise.formula import RightSide, SyntaxNode
from longwise.formula.expressions import iterate_by_columns, iterate_columns
from longwise.model.structure import MAIN, Event
from longwise.spec.equations import Equation
from longwise.spec.events import EventEquation


@dataclass(frozen=True, eq=False)
class _EventData:
    equation: EventEquation
    outcome: OutcomeData  # the right side's variables, with one informative record for each subject
    subject_rows: IntArray  # (subjects,): a row with complete covariates, or -1
    intervals: RiskIntervals
    max_time: float
    visits: FloatArray


class EventReader:
    """`outcomes` joins the parameter plan, whose layouts then give `build_events` its columns."""

    def __init__(
        self,
        equations: Sequence[EventEquation],
        measured: Sequence[OutcomeData],
        variables: Variables,
        roles: Roles,
        references: Mapping[str, EventEncoder],
        *,
        read_outcomes: bool,
    ) -> None:
        """`measured` holds the model's outcomes, and `references` a reference design's encoders by event name."""
        self._variables, self._scope, self._references = variables, variables.evaluator.scope, references
        self._markers = {outcome.equation.name: outcome for outcome in measured}
        self._is_fitting = read_outcomes and not references
        self._read_outcomes, self._clock = read_outcomes, roles.time
        self.warnings: list[str] = []
        self._events: list[_EventData] = []
        if not equations:
            return
        scope = self._scope
        index = scope.factorize_ids(roles.subject)[0] if roles.subject else np.arange(len(scope))
        self._subjects = SubjectIndex(scope, roles.subject, index)
        intervals = {equation.name: self._read_intervals(equation) for equation in equations}
        end_times = np.full(self._subjects.count, np.inf)
        for equation in (equation for equation in equations if equation.event.is_terminal):
            # A subject who is censored at a visit's time could have attended it.
            event_intervals, event_end_times = intervals[equation.name], np.full(self._subjects.count, np.nan)
            np.fmax.at(
                event_end_times,
                event_intervals.subject,
                np.where(
                    event_intervals.count > 0,
                    event_intervals.stop,
                    np.nextafter(event_intervals.stop, np.inf),
                ),
            )
            end_times = np.fmin(end_times, event_end_times)
        self._events = [
            self._read_event(equation, intervals[equation.name], end_times) for equation in equations
        ]

    @property
    def outcomes(self) -> list[OutcomeData]:
        return [event.outcome for event in self._events]

    def build_events(
        self, layouts: Mapping[str, tuple[PredictorLayout, ...]]
    ) -> tuple[tuple[Event, ...], dict[str, EventEncoder]]:
        """Return the events, and their encoders by name."""
        events, encoders = [], {}
        for data in self._events:
            equation = data.equation
            encoder = self._references.get(equation.name) or EventEncoder(
                equation,
                layouts[equation.name][0],
                data.outcome.variables.evaluator.transform_state,
                {
                    name: extract_trajectory_layout(layouts[name][0])
                    for _, name in equation.associations.values()
                },
                self._variables.evaluator.transform_state,
                self._clock,
                data.max_time,
                data.visits,
            )
            subject_rows = np.flatnonzero(data.outcome.is_included)
            is_estimable = np.zeros(len(self._scope), bool)
            probe_times = np.full((len(subject_rows), 1), encoder.max_time)
            probe = encoder.encode_hazard(self._scope, subject_rows, probe_times)
            is_estimable[subject_rows] = ~np.isnan(sum(part.offset for part in probe.predictors))
            if excluded_count := len(subject_rows) - np.count_nonzero(is_estimable):
                self.warnings.append(
                    f"{equation.name}: {format_count(excluded_count, 'subject')} left out, at levels that the fit lacks."
                )
            intervals = data.intervals.select_intervals(
                is_estimable[data.subject_rows[data.intervals.subject]]
            )
            event = encoder.build_event(
                self._scope,
                np.flatnonzero(is_estimable),
                data.subject_rows[intervals.subject],
                (intervals.start, intervals.stop),
                intervals.count,
                intervals.is_interval_censored,
            )
            events.append(event)
            encoders[equation.name] = encoder
        return tuple(events), encoders

    def _read_intervals(self, equation: EventEquation) -> RiskIntervals:
        has_columns = self._is_fitting or all(map(self._scope.has_column, equation.data_columns))
        if equation.event.dropout or not self._read_outcomes or not has_columns:
            return NO_INTERVALS
        return read_intervals(
            equation, self._variables.evaluator, self._subjects, is_fitting=self._is_fitting
        )

    def _read_event(
        self, equation: EventEquation, intervals: RiskIntervals, end_times: FloatArray
    ) -> _EventData:
        reference = self._references.get(equation.name)
        visits: FloatArray = np.empty(0)
        columns = {name for node in equation.iterate_variables() for name in iterate_columns(node)}
        uses_clock = bool(equation.associations) or self._clock in columns
        if uses_clock or equation.event.dropout:
            self._check_clock(equation)
        if equation.event.dropout and not self._read_outcomes:
            planned_times = np.unique(self._variables.evaluator.read_column(self._clock or ""))
            visits = planned_times[planned_times > 0]
        elif equation.event.dropout:
            times = self._read_measurement_times()
            visits = reference.visits if reference else find_scheduled_visits(equation, self._subjects, times)
            intervals = build_dropout_intervals(self._subjects.reduce_rows(times, "max"), visits, end_times)
        elif self._is_fitting and self._has_numeric_clock() and (uses_clock or self._scope.model.time):
            assert self._clock
            check_measurement_times(
                equation, intervals, self._subjects, self._clock, self._read_measurement_times()
            )
        subject_rows = self._select_subject_rows(equation)
        if self._is_fitting:
            self._check_counts(equation, intervals, subject_rows)
        intervals = intervals.select_intervals(subject_rows[intervals.subject] >= 0)
        max_time = reference.max_time if reference else self._find_max_time(equation, intervals)
        equation = add_baseline_terms(equation, self._clock)
        outcome = self._build_outcome(equation, subject_rows, intervals, max_time)
        return _EventData(equation, outcome, subject_rows, intervals, max_time, visits)

    def _has_numeric_clock(self) -> bool:
        if not self._clock or not self._scope.has_column(self._clock):
            return False
        values = self._scope.read_covariate(self._clock)
        return not (is_text(values) or is_date(values))

    def _check_clock(self, equation: EventEquation) -> None:
        feature = next(
            (node.label for node in equation.associations),
            "dropout = true" if equation.event.dropout else "its formula",
        )
        if not self._clock:
            raise ModelError(
                f'{equation.location}: {feature} needs the column of the measurements\' times. Add time = "COLUMN" '
                "at the top of the model."
            )
        if self._is_fitting and not self._has_numeric_clock():
            self._scope.read_covariate(self._clock)  # reports an absent column
            raise DataError(
                f"{equation.location}: {feature} needs '{self._clock}' to hold numbers: the time since the start "
                "of follow-up, and not labels or dates."
            )
        for node, (kind, name) in equation.associations.items():
            variables = _list_trajectory_variables(self._markers[name].equation.right_sides[0])
            timed_variables = [variable for variable in variables if self._clock in iterate_columns(variable)]
            for variable in timed_variables:
                if variable.is_call_to("factor") and get_factor_source(variable).kind == "name":
                    raise node.make_error(
                        f"{node.label} needs '{name}' between visits, where {variable.label} is undefined. Use a "
                        f"function of time, such as ns({self._clock}, df=3)."
                    )
            if kind == "slope" and not timed_variables:
                raise node.make_error(
                    f"{node.label} is 0, since the formula of '{name}' lacks '{self._clock}'."
                )

    def _read_measurement_times(self) -> FloatArray:
        """Return the clock on the rows that have a value of an outcome, and NaN on the others."""
        assert self._clock
        is_measured = np.zeros(len(self._scope), bool)
        for outcome in self._markers.values():
            rows = outcome.scope.row if outcome.table != MAIN else np.arange(len(self._scope))
            is_measured[rows[~np.isnan(outcome.y)]] = True
        return np.where(is_measured, self._variables.evaluator.read_column(self._clock), np.nan)

    def _select_subject_rows(self, equation: EventEquation) -> IntArray:
        """Require constant covariates, and return each subject's first row on which all are known, or -1."""
        scope, is_complete = self._scope, np.ones(len(self._scope), bool)
        sources: list[tuple[str, list[SyntaxNode], Equation]] = [
            (f"The formula of '{equation.name}'", list(equation.iterate_variables()), equation)
        ]
        for node, (_, name) in equation.associations.items():
            marker = self._markers[name].equation
            sources.append((node.label, _list_trajectory_variables(marker.right_sides[0]), marker))
        for user, variables, source in sources:
            requirement = (
                f"{user} needs it at every time, so it must be constant within a subject. Use its baseline value, "
                "or model it as an outcome"
            )
            for column in dict.fromkeys(name for node in variables for name in iterate_columns(node)):
                if column != self._clock:
                    self._subjects.check_constant(values := scope.read_covariate(column), column, requirement)
                    is_complete &= values.notna().to_numpy()
            id_columns = [name for node in variables for name in iterate_by_columns(node)]
            for group in (group for group in source.right_sides[0].groups if not group.is_residual):
                id_columns += group.columns
            for column in dict.fromkeys(id_columns):
                reason = f"{user} needs the effects of '{column}' at every time, so it must be constant within a subject"
                self._subjects.check_constant(scope.read_ids(column), column, reason)
        rows = self._subjects.reduce_rows(np.where(is_complete, np.arange(len(scope)), np.nan), "first")
        return np.nan_to_num(rows, nan=-1).astype(np.int64)

    def _check_counts(
        self, equation: EventEquation, intervals: RiskIntervals, subject_rows: IntArray
    ) -> None:
        has_interval = np.bincount(intervals.subject, minlength=len(subject_rows)) > 0
        for is_excluded, cause in (
            (~has_interval & (not equation.event.dropout), "time or indicator"),
            (has_interval & (subject_rows < 0), "covariate"),
        ):
            if is_excluded.any():
                self.warnings.append(
                    f"{equation.name}: {format_count(is_excluded.sum(), 'subject')} left out, for a missing {cause}."
                )
        if not intervals.count[subject_rows[intervals.subject] >= 0].any():
            cause = (
                f"the indicator {equation.indicator.label} is true for none of the"
                if equation.indicator
                else "no visit is missed for good by any of the"
            )
            subjects = format_count(np.count_nonzero(has_interval & (subject_rows >= 0)), "subject")
            raise DataError(
                f"{equation.location}: there are no events of '{equation.name}': {cause} {subjects} with complete "
                f"data in {self._scope.table.name}."
            )

    def _find_max_time(self, equation: EventEquation, intervals: RiskIntervals) -> float:
        """Without intervals, as in a simulation, the planned follow-up or the last visit ends the baseline's range."""
        if len(intervals.stop):
            return float(intervals.stop.max())
        columns = [equation.event.time, self._clock if self._has_numeric_clock() else None]
        times = [
            self._scope.table.read_numbers(name) for name in columns if name and self._scope.has_column(name)
        ]
        return float(np.nanmax(np.concatenate([[0.0], *times]))) or 1.0

    def _build_outcome(
        self, equation: EventEquation, subject_rows: IntArray, intervals: RiskIntervals, max_time: float
    ) -> OutcomeData:
        """Blank all but one row of each subject, so that centres, knots and the rank check count it once."""
        row_count, reference = len(self._scope), self._references.get(equation.name)
        is_included: BoolArray = np.isin(np.arange(row_count), subject_rows)
        # Generic values stand for the times and the trajectories, which vary within each interval.
        rng = np.random.default_rng(0)
        overrides = {node.value: rng.standard_normal(row_count) for node in equation.associations}
        overrides[TIME_COLUMN] = max_time * rng.uniform(0.1, 1, row_count)
        is_informative = np.zeros(row_count, bool)
        is_informative[subject_rows[intervals.subject]] = True
        if self._clock:
            overrides[self._clock] = np.where(is_informative, 0.0, overrides[TIME_COLUMN])
            np.maximum.at(overrides[self._clock], subject_rows[intervals.subject], intervals.stop)
        transform_state = dict(reference.transform_state) if reference else {}
        if SPLINE in equation.baseline_variables and not reference:
            transform_state[SPLINE] = fit_baseline_basis(intervals.stop[intervals.count > 0], max_time)
        evaluator = ExpressionEvaluator(
            OverlayScope(self._scope, np.arange(row_count), overrides, is_included),
            transform_state,
            is_fitting=self._is_fitting,
        )
        variables = Variables(evaluator, self._scope.model, self._variables.level_orders)
        no_index, y = np.full(row_count, -1), np.where(is_informative, 0.0, np.nan)
        return OutcomeData(
            equation, variables, y, np.zeros(row_count), {}, is_included, y * np.nan, no_index, no_index
        )


def _list_trajectory_variables(right_side: RightSide) -> list[SyntaxNode]:
    groups = tuple(group for group in right_side.groups if not group.is_residual)
    return list(replace(right_side, offsets=(), groups=groups).iterate_variables())
