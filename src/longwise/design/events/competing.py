"""Determines which events compete."""

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.design.design import Design
from longwise.model.structure import Event


def find_competing_events(design: Design, subject_index: IntArray) -> dict[str, list[str]]:
    """Return, by event name, the other events that preclude it. `subject_index` has one element for each row.

    An event precludes another that has the same time column. So does a terminal event, unless some subject is
    still at risk of the other after it, as they are of death after a relapse. A composite event and its
    component do not compete. Dropout is censoring, so it neither competes nor has competitors.
    """
    specs = {spec.name: spec for spec in design.model.event}
    competitors: dict[str, list[str]] = {event.name: [] for event in design.events}
    for other in (other for other in design.events if not (other.is_recurrent or specs[other.name].dropout)):
        event_times = find_event_times(other, subject_index)
        for event in design.events:
            other_times = event_times[subject_index[event.rows]]
            if (
                event is not other
                and not specs[event.name].dropout
                and (other.is_terminal or specs[other.name].time == specs[event.name].time)
                and (event.stop <= other_times).all()
                and not _shares_occurrences(event, other_times)
            ):
                competitors[event.name].append(other.name)
    return competitors


def find_event_times(event: Event, subject_index: IntArray) -> FloatArray:
    """Return the time of a non-recurrent event by subject index, or inf if it was not observed."""
    times = np.full(subject_index.max() + 1, np.inf)
    times[subject_index[event.rows[event.count > 0]]] = event.stop[event.count > 0]
    return times


def _shares_occurrences(event: Event, other_times: FloatArray) -> bool:
    """Return whether one of two events includes the other, as progression-free survival includes death.

    `other_times` has the other event's time for each interval of `event`. Distinct events have occasional ties, so
    most of the occurrences of one must coincide with the other.
    """
    has_event, has_other = event.count > 0, event.stop == other_times
    tie_count = np.count_nonzero(has_event & has_other)
    return not event.is_recurrent and bool(2 * tie_count > min(has_event.sum(), has_other.sum()))
