"""What the results of a model's events share: their covariates, competitors, observed intervals and default times."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray
from longwise.design.events.competing import find_competing_events, find_event_times
from longwise.errors import ModelError, format_suggestion
from longwise.formula.expressions import iterate_columns
from longwise.model.structure import MAIN
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.survival.nonparametric import (
    EventHistory,
    build_event_history,
)
from longwise.posterior.estimands.survival.times import find_supported_range, list_round_times
from longwise.spec.events import parse_events
from longwise.spec.quantities import BaselineSpec


class EventCatalog:
    """Each mapping is keyed by the event's name."""

    def __init__(self, context: EstimandContext, location: str = "survival") -> None:
        if not context.design.events:
            raise ModelError(f"{location}: the model has no [[event]].")
        self.context, self.design = context, context.design
        self.events = {event.name: event for event in self.design.events}
        self.equations = {equation.name: equation for equation in parse_events(context.model)}
        self.min_cell_size = (context.model.baseline or BaselineSpec()).smallest_cell

    @cached_property
    def intervals(self) -> dict[str, EventHistory]:
        return {
            name: build_event_history(
                event,
                [self.events[other] for other in self.absorbing_events[name]],
                self.context.subject_index,
            )
            for name, event in self.events.items()
        }

    @cached_property
    def absorbing_events(self) -> dict[str, list[str]]:
        """The events that end the time at risk of each event: itself unless it is recurrent, and its competitors."""
        competitors = find_competing_events(self.design, self.context.subject_index)
        return {
            name: [
                other
                for other in self.events
                if other in competitors[name] or (other == name and not event.is_recurrent)
            ]
            for name, event in self.events.items()
        }

    def select_names(self, names: Sequence[str], location: str) -> list[str]:
        for name in (name for name in names if name not in self.events):
            hint = format_suggestion(name, self.events) or f" It has {', '.join(self.events)}."
            raise ModelError(f"{location}: of: the model has no event '{name}'.{hint}")
        return list(dict.fromkeys(names or self.events))

    def get_default_measure(self, name: str) -> str:
        if self.events[name].is_recurrent:
            return "count"
        return "incidence" if len(self.absorbing_events[name]) > 1 else "survival"

    def list_own_columns(self, name: str) -> list[str]:
        """Return the covariates in the formula of the event `name`, without the time."""
        return self._filter_covariates(self.equations[name].iterate_variables())

    def list_marker_columns(self, name: str) -> list[str]:
        """Return the covariates of the outcomes that the event `name` is associated with, without the time."""
        equations = self.design.encoder.equations
        return self._filter_covariates(
            node
            for _, outcome in self.equations[name].associations.values()
            for node in equations[outcome].right_sides[0].iterate_variables()
        )

    def _filter_covariates(self, nodes: Any) -> list[str]:
        columns = dict.fromkeys(column for node in nodes for column in iterate_columns(node))
        return [name for name in columns if name in self.design.covariates and name != self.context.time]

    def list_columns(self, names: Sequence[str]) -> list[str]:
        """Return the covariates on which the curves of the events `names` depend."""
        events = [other for name in names for other in (name, *self.absorbing_events[name])]
        return list(
            dict.fromkeys(
                column
                for name in events
                for column in (*self.list_own_columns(name), *self.list_marker_columns(name))
            )
        )

    def select_subject_frame(self, names: Sequence[str]) -> pd.DataFrame:
        """Return one row for each subject who has the covariates of the events `names` and of their competitors."""
        subject_index, rows = self.context.subject_index, self.events[names[0]].subject_rows
        frame = self.design.records[MAIN].frame
        columns = self.list_columns(names)
        values = frame[columns].groupby(subject_index).first().loc[subject_index[rows]]
        subject_frame = frame.iloc[rows].assign(**{name: values[name].array for name in columns})
        return subject_frame[values.notna().all(axis=1).to_numpy()]

    def expand_values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values`, and the values of the covariates that one of them determines, such as an arm's dose."""
        context, dependent_values = self.context, {}
        for column, value in values.items():
            for name, dependency in context.find_dependent_columns(column).items():
                matches = context.get_values(name)[context.get_values(column) == value].dropna()
                if dependency.determinants == (column,) and len(matches):
                    dependent_values[name] = matches.iloc[0]
        return dependent_values | dict(values)

    def is_used(self, column: str, columns: Sequence[str]) -> bool:
        """Return whether `column`, or a covariate that it determines, is among `columns`."""
        return not {column, *self.context.find_dependent_columns(column)}.isdisjoint(columns)

    def match_subjects(self, values: Mapping[str, Any]) -> BoolArray:
        """Return a mask of the subjects who have `values`."""
        subject_index = self.context.subject_index
        is_match = np.ones(subject_index.max() + 1, bool)
        for column, value in values.items():
            is_match &= np.bincount(subject_index, self.context.get_values(column) == value) > 0
        return is_match

    def select_intervals(self, name: str, values: Mapping[str, Any]) -> EventHistory:
        intervals = self.intervals[name]
        return intervals.select(self.match_subjects(values)[intervals.subject_index])

    def list_default_times(self, names: Sequence[str], start: float | None = None) -> FloatArray:
        """Return the start, and round times after it at which enough subjects are at risk of the events `names`."""
        lower, upper = find_supported_range([self.intervals[name] for name in names])
        if start is None:
            return list_round_times(lower, upper)
        last_time = max(float(self.intervals[name].stop.max()) for name in names)
        if start >= last_time:
            raise ModelError(f"survival: start = {start:g} is after the end of follow-up.")
        return np.union1d(start, list_round_times(start, upper if upper > start else last_time))

    def get_time_label(self) -> str:
        """Return the label of the clock, or else of the time column that all the events share."""
        columns = {equation.event.time for equation in self.equations.values()}
        column = self.context.time or (columns.pop() if len(columns) == 1 else None)
        return self.context.get_label(column) if column else "time"

    def list_later_competitors(self, name: str) -> list[str]:
        """Return the competitors of the non-recurrent event `name` whose time at risk continues after it."""
        event, subject_index = self.events[name], self.context.subject_index
        times = find_event_times(event, subject_index)
        return [
            other
            for other in (() if event.is_recurrent else self.absorbing_events[name])
            if (self.events[other].stop > times[subject_index[self.events[other].rows]]).any()
        ]

    def format_absorbing_label(self, name: str) -> str:
        return " or ".join(map(self.context.get_label, self.absorbing_events[name]))
