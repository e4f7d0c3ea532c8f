"""The event intervals on which a prediction is conditional: stated or fitted ones, and survival to a landmark.

Rows are numbered over the fitted rows and then the new rows. Subjects have the numbering of `FitCorrespondence`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design import Design
from longwise.design.encoding.expressions import ExpressionEvaluator
from longwise.design.encoding.scope import Scope
from longwise.design.events.clock import ROUNDING_TOLERANCE
from longwise.design.events.competing import find_competing_events
from longwise.design.events.intervals import NO_INTERVALS, SubjectIndex, read_intervals
from longwise.model.structure import MAIN, Event
from longwise.posterior.prediction.landmarks import compute_subject_maxima
from longwise.spec.schema import EventSpec


class EventIntervals(NamedTuple):
    """The fields of an `Event` that define its at-risk intervals."""

    rows: IntArray
    start: FloatArray
    stop: FloatArray
    event_count: FloatArray
    is_interval_censored: BoolArray

    def select(self, mask: BoolArray) -> EventIntervals:
        return EventIntervals._make(array[mask] for array in self)

    def append(self, other: EventIntervals) -> EventIntervals:
        return EventIntervals._make(map(np.append, self, other, strict=True))

    def censor_at(self, time: FloatArray) -> EventIntervals:
        """Return what is known at `time`, which has one element for each interval."""
        is_complete = self.stop <= time
        censored = self._replace(
            stop=np.minimum(self.stop, time),
            event_count=self.event_count * is_complete,
            is_interval_censored=self.is_interval_censored & is_complete,
        )
        return censored.select(self.start < time)


def get_intervals(event: Event) -> EventIntervals:
    return EventIntervals(event.rows, event.start, event.stop, 1.0 * event.count, event.is_interval_censored)


def get_event_spec(design: Design, name: str) -> EventSpec:
    return next(spec for spec in design.model.event if spec.name == name)


def read_stated_intervals(design: Design, scope: Scope, subject_index: IntArray) -> dict[str, EventIntervals]:
    """Return the intervals that the new rows of `design` state. Dropout is not derived, as their visits may go on."""
    subjects, stated = SubjectIndex(scope, design.roles.subject, subject_index), {}
    evaluator = ExpressionEvaluator(scope, dict(design.encoder.transform_states[MAIN]))
    for event in design.events:
        equation, intervals = design.event_encoders[event.name].equation, NO_INTERVALS
        if not equation.event.dropout and all(map(scope.has_column, equation.data_columns)):
            intervals = read_intervals(equation, evaluator, subjects, is_fitting=False)
        subject_rows = np.full(subjects.count, -1)
        subject_rows[subject_index[event.subject_rows]] = event.subject_rows
        rows = subject_rows[intervals.subject]
        stated[event.name] = EventIntervals(
            rows, intervals.start, intervals.stop, intervals.count, intervals.is_interval_censored
        ).select(rows >= 0)
    return stated


@dataclass(frozen=True, eq=False)
class FollowUp:
    """Every dictionary is by event name, and every array has one element for each new row."""

    intervals: dict[str, EventIntervals]  # What the effects are conditional on.
    recorded_intervals: dict[str, EventIntervals]  # The whole follow-up, whatever the landmark.
    competitors: dict[str, list[str]]
    is_at_risk: dict[str, BoolArray]  # At the landmark.
    adds_information: BoolArray  # Whether the subject has an interval that the fit lacks.


class FollowUpResolver:
    """`subject` has one element for each fitted row and then each new row; `last_time` one for each subject.

    `design` holds the new rows, and is `fitted` if they are the fitted ones. `last_time` is that of the last value.
    """

    def __init__(
        self, fitted: Design, design: Design, scope: Scope, subject: IntArray, last_time: FloatArray
    ) -> None:
        self._fitted, self._scope, self._subject, self._last_time = fitted, scope, subject, last_time
        self._offset, self._subject_count = len(subject) - len(scope), len(last_time)
        self._events = {event.name: event for event in design.events}
        self._is_stated, self._is_new_data = np.zeros(self._subject_count, bool), design is not fitted
        self._stated = {event.name: get_intervals(event) for event in design.events}
        if self._is_new_data:
            new_subject_index = np.unique(subject[self._offset :], return_inverse=True)[1]
            self._stated = read_stated_intervals(design, scope, new_subject_index)
        self._competitors = find_competing_events(fitted, subject[: self._offset])
        self._recorded = {event.name: self._select_recorded(event) for event in fitted.events}

    def _mark_subjects(self, rows: IntArray) -> BoolArray:
        return np.bincount(self._subject[rows], minlength=self._subject_count) > 0

    def _compute_maxima(self, intervals: EventIntervals) -> FloatArray:
        return compute_subject_maxima(intervals.stop, self._subject[intervals.rows], self._subject_count)

    def _select_recorded(self, fitted_event: Event) -> EventIntervals:
        """A known subject keeps its fitted intervals, except for the period that the new rows state."""
        fitted, stated = get_intervals(fitted_event), self._stated[fitted_event.name]
        stated = stated._replace(rows=stated.rows + self._offset)
        is_stated = self._mark_subjects(stated.rows)
        self._is_stated |= is_stated
        is_retained = self._mark_subjects(np.arange(self._offset, len(self._subject)))
        if get_event_spec(self._fitted, fitted_event.name).dropout:  # A later value disproves a dropout.
            dropouts = fitted.select(fitted.is_interval_censored)
            subjects = self._subject[dropouts.rows]
            is_retained[subjects[self._last_time[subjects] > dropouts.start]] = False
        fitted = fitted.select(is_retained[self._subject[fitted.rows]])
        if not fitted_event.is_recurrent:
            return fitted.select(~is_stated[self._subject[fitted.rows]]).append(stated)
        # Recurrences in the fit stand, so the new rows may repeat them or list only the later ones.
        fitted_stop = self._compute_maxima(fitted)[self._subject[stated.rows]]
        stated = stated._replace(start=np.maximum(stated.start, fitted_stop))
        return fitted.append(stated.select(stated.stop > fitted_stop))

    def read_entry_times(self, name: str) -> FloatArray:
        """Return the time at which each subject without a recorded interval entered the risk set."""
        entry_times, spec = np.zeros(self._subject_count), get_event_spec(self._fitted, name)
        if spec.entry and not spec.recurrent and self._scope.has_column(spec.entry):
            np.fmax.at(entry_times, self._subject[self._offset :], self._scope.read_numbers(spec.entry))
        return entry_times

    def resolve_follow_up(self, landmarks: FloatArray | None) -> FollowUp:
        """`landmarks` has one element for each subject. Without it, a subject survived to its last measurement."""
        recorded, new_subject = self._recorded, self._subject[self._offset :]
        known = recorded
        if landmarks is not None:
            known = {
                name: part.censor_at(landmarks[self._subject[part.rows]]) for name, part in known.items()
            }
        event_times = {}
        for event in self._fitted.events:
            event_time = self._compute_maxima(known[event.name].select(known[event.name].event_count > 0))
            event_times[event.name] = np.where(
                np.isfinite(event_time) & (not event.is_recurrent), event_time, np.inf
            )
            self._check_measurement_order(event, event_times[event.name])
        intervals, is_at_risk, adds_information = dict(known), {}, self._is_stated.copy()
        for event in self._fitted.events:
            name = event.name
            exit_names = [name, *self._competitors[name]]
            if get_event_spec(self._fitted, name).dropout:
                exit_names += [other.name for other in self._fitted.events if other.is_terminal]
            exit_time = np.min([event_times[key] for key in exit_names], axis=0)
            is_at_risk[name] = np.isinf(exit_time)[new_subject]
            # Neither a measurement nor survival shows that a recurrent event did not occur.
            if event.is_recurrent or (landmarks is None and not event.is_terminal):
                continue
            rows = self._offset + self._events[name].subject_rows
            subjects = self._subject[rows]
            start = np.maximum(self._compute_maxima(known[name]), self.read_entry_times(name))[subjects]
            stop = np.minimum(self._last_time if landmarks is None else landmarks, exit_time)[subjects]
            survival = EventIntervals(rows, start, stop, np.zeros(len(rows)), np.zeros(len(rows), bool))
            intervals[name] = known[name].append(survival.select(stop > start))
            adds_information[subjects[stop > start]] = True
        return FollowUp(intervals, recorded, self._competitors, is_at_risk, adds_information[new_subject])

    def _check_measurement_order(self, event: Event, event_times: FloatArray) -> None:
        new_subject, time = self._subject[self._offset :], self._fitted.roles.time
        latest_times = (event_times + ROUNDING_TOLERANCE * event.stop.max())[new_subject]
        is_late = self._last_time[new_subject] > latest_times
        if self._is_new_data and event.is_terminal and time and is_late.any():
            row = int(np.argmax(self._scope.read_numbers(time) > np.where(is_late, latest_times, np.inf)))
            raise self._scope.make_cell_error(
                row,
                time,
                f"this value is later than the subject's event '{event.name}' at {event_times[new_subject[row]]:g}. "
                "If this is not the fitted subject with the same id, set subjects to new",
            )
