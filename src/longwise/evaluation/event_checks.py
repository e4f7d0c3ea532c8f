"""Predictive checks of events: observed survival, incidence or counts beside those of replicated subjects."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray
from longwise.evaluation.check_statistics import MIN_SUBJECTS
from longwise.evaluation.row_index import RowIndex
from longwise.inference.density.subjects import find_shared_groups
from longwise.model.events import compute_cumulative_hazard, select_row_effects
from longwise.model.structure import MAIN
from longwise.posterior.draws import DrawSubset
from longwise.posterior.estimands.survival.catalog import EventCatalog
from longwise.posterior.estimands.survival.nonparametric import EventHistory
from longwise.posterior.estimands.survival.standardization import build_time_grid
from longwise.posterior.estimands.survival.times import find_disclosable_times
from longwise.simulation.effects import draw_group_effects

_BATCH_VALUES, _NODE_COUNT = 500_000, 2
_MAX_MEAN_COUNT = 100.0  # of one subject's recurrences, which a vague prior can make too many to simulate


class EventReplicator:
    """Replicates one event for new subjects with the observed covariates, entry times and censoring times.

    The censoring time of a subject whose follow-up an event ended is drawn from the Kaplan-Meier estimate of the
    censoring distribution, given that it is later.
    """

    def __init__(self, catalog: EventCatalog, name: str, rows: RowIndex) -> None:
        design, self._name, self._event = catalog.design, name, catalog.events[name]
        self._design, self._measure = design, catalog.get_default_measure(name)
        self._observed, self._absorbing_names = catalog.intervals[name], catalog.absorbing_events[name]
        self._subjects, first_intervals = np.unique(self._observed.subject_index, return_index=True)
        self._rows = self._event.rows[first_intervals]
        self._entry_times, self._exit_times = self._observed.find_boundaries()
        self._is_absorbed = np.isin(self._subjects, self._observed.subject_index[self._observed.is_absorbed])
        self._shared_groups = find_shared_groups(design, rows.subject)
        self._visits = design.event_encoders[name].visits
        self._start, *times = catalog.list_default_times([name])
        self._times, self._grid = np.array(times), build_time_grid(self._start, np.array(times))
        frame = design.records[MAIN].frame.iloc[self._rows]
        self._edges = np.maximum(self._grid, self._entry_times[:, None])
        self._quadratures = {
            other: design.encode_cumulative_hazard(
                other, frame, self._edges[:, :-1], self._edges[:, 1:], _NODE_COUNT
            )
            for other in {name: None} | dict.fromkeys(self._absorbing_names)
        }
        self._arm_index = np.full(rows.subject.max() + 1, -1)
        self._arm_index[self._subjects] = rows.arm[self._rows]
        self._arms, self._min_cell_size = rows.arms, catalog.min_cell_size

    def _estimate(self, intervals: EventHistory) -> FloatArray:
        """Return the nonparametric estimates by arm and then by time."""
        arm_index = self._arm_index[intervals.subject_index]
        return np.concatenate(
            [
                intervals.select(arm_index == arm).estimate(self._measure, self._times, self._start)
                for arm in range(len(self._arms))
            ]
        )

    def _draw_censoring_times(self, rng: np.random.Generator) -> FloatArray:
        is_censored = ~self._is_absorbed
        reverse = EventHistory(self._subjects, self._entry_times, self._exit_times, is_censored, is_censored)
        times, survival, _ = reverse.compute_steps()
        thresholds = survival[np.searchsorted(times, self._exit_times)] * rng.random(len(is_censored))
        drawn_times = np.append(times, self._exit_times.max())[np.searchsorted(-survival[1:], -thresholds)]
        return np.where(is_censored, self._exit_times, np.maximum(drawn_times, self._exit_times))

    def _invert(self, cumulative_hazard: FloatArray, indices: np.ndarray, targets: FloatArray) -> FloatArray:
        """Return the times at which the subjects `indices` reach `targets`, or inf if that is after the grid."""
        hazards, edges = cumulative_hazard[indices], self._edges[indices]
        upper = (hazards < targets[:, None]).sum(axis=1).clip(1, hazards.shape[1] - 1)
        lower_hazard, upper_hazard, lower_time, upper_time = (
            array[np.arange(len(indices)), index]
            for array in (hazards, edges)
            for index in (upper - 1, upper)
        )
        times = lower_time + (upper_time - lower_time) * (targets - lower_hazard) / (
            upper_hazard - lower_hazard
        )
        return np.where(
            targets <= hazards[:, -1], np.maximum(times, np.nextafter(lower_time, np.inf)), np.inf
        )

    def _draw_intervals(self, hazards: dict[str, FloatArray], rng: np.random.Generator) -> EventHistory:
        """`hazards` holds each event's cumulative hazard, as (subjects, grid)."""
        indices = np.arange(len(self._subjects))
        times = {
            name: self._invert(hazards[name], indices, rng.exponential(size=len(indices)))
            for name in self._absorbing_names
        }
        if len(self._visits):  # Dropout is recorded at the first missed visit.
            times[self._name] = np.append(self._visits, np.inf)[
                np.searchsorted(self._visits, times[self._name])
            ]
        absorption_times = np.min([np.full(len(indices), np.inf), *times.values()], axis=0)
        stop = np.minimum(absorption_times, self._draw_censoring_times(rng))
        is_absorbed = absorption_times == stop
        if not self._event.is_recurrent:
            return EventHistory(
                self._subjects, self._entry_times, stop, times[self._name] == stop, is_absorbed
            )
        totals = np.nan_to_num(hazards[self._name][:, -1])
        owners = np.repeat(indices, rng.poisson(np.minimum(totals, _MAX_MEAN_COUNT)))
        recurrences = self._invert(hazards[self._name], owners, totals[owners] * rng.random(len(owners)))
        is_observed = recurrences < stop[owners]
        owners, stop = np.append(owners[is_observed], indices), np.append(recurrences[is_observed], stop)
        order = np.lexsort((stop, owners))
        owners, stop, is_event = owners[order], stop[order], order < np.count_nonzero(is_observed)
        start = np.where(np.diff(owners, prepend=-1) > 0, self._entry_times[owners], np.roll(stop, 1))
        return EventHistory(self._subjects[owners], start, stop, is_event, is_absorbed[owners] & ~is_event)

    def _iterate_replicates(self, draws: DrawSubset, rng: np.random.Generator) -> Iterator[FloatArray]:
        design, batch_size = self._design, max(_BATCH_VALUES // self._edges.size, 1)
        group_names = {
            name
            for rows in self._quadratures.values()
            for part in rows.hazard.predictors
            for name in part.loadings
        }
        for batch in (draws[first : first + batch_size] for first in range(0, len(draws), batch_size)):
            values = batch.values
            effects = {
                name: batch.get_effects(name)
                if name in self._shared_groups and batch.stored_effects
                else draw_group_effects(design.groups[name], values, rng)
                for name in sorted(group_names)
            }
            row_effects = select_row_effects(design, self._rows, effects)
            increments = {
                name: compute_cumulative_hazard(quadrature, values.coefficients, row_effects)
                for name, quadrature in self._quadratures.items()
            }
            for index in range(len(batch)):
                hazards = {
                    name: np.pad(np.nan_to_num(array[index]).clip(0, 1e100).cumsum(axis=1), ((0, 0), (1, 0)))
                    for name, array in increments.items()
                }
                yield self._estimate(self._draw_intervals(hazards, rng))

    def compare(
        self, draws: DrawSubset, rng: np.random.Generator
    ) -> tuple[pd.DataFrame, FloatArray, FloatArray]:
        """Return the labels of the statistics that disclose no time, their observed values and their replicates."""
        masks = []
        for arm in range(len(self._arms)):
            intervals = self._observed.select(self._arm_index[self._observed.subject_index] == arm)
            intervals = intervals.truncate(self._start)
            event_times = [(intervals.stop[intervals.is_event], intervals.subject_index[intervals.is_event])]
            # The same rule as in the results' tables selects the same times, so they cannot be differenced.
            is_disclosable = find_disclosable_times(
                event_times, self._times, np.ones(len(self._times), bool), self._min_cell_size
            )
            masks.append(is_disclosable & (intervals.count_at_risk(self._times) >= MIN_SUBJECTS))
        is_shown = np.concatenate(masks)
        labels = pd.MultiIndex.from_product(
            [[self._name], self._arms, self._times, [self._measure]],
            names=["outcome", "arm", "time", "statistic"],
        ).to_frame(index=False)
        replicates = np.array(list(self._iterate_replicates(draws, rng)))
        return labels[is_shown], self._estimate(self._observed)[None, is_shown], replicates[:, is_shown]
