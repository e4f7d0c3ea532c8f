"""Nonparametric estimates from at-risk intervals, which allow delayed entry and recurrence.

One formula, the sum over event times of S(t-) dN(t) / Y(t), gives one minus the Kaplan-Meier estimate, the
Aalen-Johansen estimate under competing events, and Ghosh and Lin's mean cumulative count of a recurrent event.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design.events.competing import find_event_times
from longwise.model.structure import Event


@dataclass(frozen=True, eq=False)
class EventHistory:
    """The intervals (start, stop] in which subjects were at risk of one event."""

    subject_index: IntArray
    start: FloatArray
    stop: FloatArray
    is_event: BoolArray  # the event occurred at `stop`
    is_absorbed: BoolArray  # this event, unless it is recurrent, or a competing one occurred at `stop`

    def select(self, is_selected: BoolArray) -> EventHistory:
        return EventHistory(*(array[is_selected] for array in vars(self).values()))

    def truncate(self, start: float) -> EventHistory:
        """Return the parts of the intervals after `start`."""
        later = self.select(self.stop > start)
        return EventHistory(
            later.subject_index, np.maximum(later.start, start), later.stop, later.is_event, later.is_absorbed
        )

    def count_at_risk(self, times: FloatArray) -> IntArray:
        """Return the number of intervals that contain each time. At the earliest entry, it counts the entrants."""
        times = np.where(times == self.start.min(initial=np.inf), np.nextafter(times, np.inf), times)
        return np.searchsorted(np.sort(self.start), times) - np.searchsorted(np.sort(self.stop), times)

    def compute_steps(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the times of the jumps, and the survival and the cumulative incidence after 0, 1, ... jumps."""
        is_jump = self.is_event | self.is_absorbed
        times, time_index = np.unique(self.stop[is_jump], return_inverse=True)
        hazard, total_hazard = (
            np.bincount(time_index, is_counted[is_jump], len(times)) / self.count_at_risk(times)
            for is_counted in (self.is_event, self.is_absorbed)
        )
        survival = np.append(1.0, np.cumprod(1 - total_hazard))
        return times, survival, np.append(0.0, np.cumsum(survival[:-1] * hazard))

    def estimate(self, measure: str, times: FloatArray, start: float = 0.0) -> FloatArray:
        """Return `measure` at `times`, given survival to `start`. It is NaN after the last interval's end."""
        jump_times, survival, incidence = self.truncate(start).compute_steps()
        jump_count = np.searchsorted(jump_times, times, side="right")
        if measure == "restricted_mean":
            knots = np.append(start, jump_times)
            areas = np.append(0.0, np.cumsum(survival[:-1] * np.diff(knots)))
            estimates = areas[jump_count] + survival[jump_count] * (times - knots[jump_count])
        else:
            estimates = (survival if measure == "survival" else incidence)[jump_count]
        return np.where(times <= self.stop.max(initial=-np.inf), estimates, np.nan)

    def find_boundaries(self) -> tuple[FloatArray, FloatArray]:
        """Return the first start and the last stop of each subject."""
        subjects, index = np.unique(self.subject_index, return_inverse=True)
        entry_times, exit_times = np.full(len(subjects), np.inf), np.zeros(len(subjects))
        np.minimum.at(entry_times, index, self.start)
        np.maximum.at(exit_times, index, self.stop)
        return entry_times, exit_times


def build_event_history(event: Event, competitors: Iterable[Event], subject_index: IntArray) -> EventHistory:
    """`subject_index` has one entry per main row. An interval-censored event counts at its interval's end."""
    interval_subjects, is_event = subject_index[event.rows], event.count > 0
    is_absorbed = is_event & (not event.is_recurrent)
    for other in competitors:
        is_absorbed |= find_event_times(other, subject_index)[interval_subjects] == event.stop
    return EventHistory(interval_subjects, event.start, event.stop, is_event, is_absorbed)
