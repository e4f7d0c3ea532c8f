"""The time axis: the baseline, each subject's initial rows, and the times at which responses were observed."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.model.structure import MAIN, Response
from longwise.posterior.data_summary import find_file_rows
from longwise.posterior.estimands.covariates.info import CovariateInfo

MIN_ATTENDANCE = 0.25  # Below this fraction of attended visits, the subjects share no schedule.


class VisitSchedule:
    def __init__(self, covariates: CovariateInfo) -> None:
        self.covariates, self.design, self.time = covariates, covariates.design, covariates.time

    @cached_property
    def baseline(self) -> Any:
        """The baseline in the time column's type, or None."""
        baseline = self.design.roles.baseline
        if self.time is None or baseline is None:
            return None
        return self.covariates.parse_value(self.time, baseline, f"{self.covariates.model.origin}: profile")

    @cached_property
    def time_since_baseline(self) -> FloatArray:
        """Each main row's `rank_times` relative to the baseline, or else to the earliest time. It is inf if missing."""
        if self.time is None:
            return np.zeros(len(self.covariates.subject_index))
        ranks = self.covariates.rank_times(self.covariates.get_values(self.time))
        origin = np.nanmin(ranks) if self.baseline is None else self.covariates.rank_times([self.baseline])[0]
        return np.nan_to_num(ranks - origin, nan=np.inf)

    def select_initial_rows(self, is_eligible: BoolArray) -> BoolArray:
        """Return a mask of each subject's last eligible rows up to the baseline, or else their first. Ties are kept."""
        elapsed = self.time_since_baseline
        ranks = np.unique(np.abs(elapsed), return_inverse=True)[1] + len(elapsed) * (elapsed > 0)
        priorities = pd.Series(np.where(is_eligible, ranks, np.inf))
        return (
            is_eligible
            & (priorities == priorities.groupby(self.covariates.subject_index).transform("min")).to_numpy()
        )

    def describe_initial_rows(self) -> str:
        if self.baseline is not None:
            return "at baseline"
        return (
            "at their first visit"
            if self.time and self.design.roles.is_time_ordered
            else "over all their rows"
        )

    def find_observed_rows(self, response: Response) -> IntArray:
        """Return the main rows in which `response` has a value or contributes to a total."""
        is_observed = ~np.isnan(response.y) | (response.remainder >= 0)
        return np.unique(self.design.records[response.table].row[response.records[is_observed]])

    def get_fitted_values(self, column: str) -> pd.Series:
        """Return the values of `column`. In a model with `lag()`, they are missing on the rows that were not fitted."""
        values = self.covariates.get_values(column)
        if not self.covariates.lag_columns or self.covariates.get_source_table(column):
            return values
        responses = self.design.analysis_responses.values()
        return values.where(values.index.isin(np.concatenate(list(map(self.find_observed_rows, responses)))))

    def count_subjects_by_fitted_value(self, column: str) -> pd.Series:
        """Return `count_subjects_by_value` for `get_fitted_values`, and for the time only in its observed range."""
        counts = self.covariates.count_subjects_by_value(column)
        if self.covariates.lag_columns:
            counts = counts[counts.index.isin(self.get_fitted_values(column).dropna())]
        return counts[self.is_within_observed_times(counts.index)] if column == self.time else counts

    @cached_property
    def _observed_time_ranges(self) -> dict[str, tuple[float, float]]:
        """The minimum and maximum `rank_times` at which each response was observed."""
        ranks = pd.Series(self.covariates.rank_times(self.covariates.get_values(self.time or "")))
        observed = {
            response.name: ranks.iloc[self.find_observed_rows(response)] for response in self.design.responses
        }
        return {name: (values.min(), values.max()) for name, values in observed.items()}

    def is_within_observed_times(self, times: Any, response: Response | None = None) -> BoolArray:
        """Return a mask of the `times` within the observed range of `response`, or by default of any response."""
        ranks, ranges = self.covariates.rank_times(times), self._observed_time_ranges
        selected = [ranges[response.name]] if response else ranges.values()
        return np.any([(first <= ranks) & (ranks <= last) for first, last in selected], axis=0)

    @cached_property
    def visit_groups(self) -> frozenset[str]:
        """The groups whose every level occurs at one time only, such as `patient:visit`."""
        if self.time is None:
            return frozenset()
        times = self.covariates.get_values(self.time)
        return frozenset(
            name
            for name, group in self.design.groups.items()
            if not group.is_process
            and MAIN in group.level
            and times.groupby(group.level[MAIN]).nunique().max() <= 1
        )


def find_visits_after_events(covariates: CovariateInfo, times: Any) -> BoolArray:
    """Return a (subjects, times) mask of the `times` at or after a terminal event other than dropout."""
    end_times = np.full(covariates.subject_index.max() + 1, np.inf)
    for event in covariates.design.events:
        if event.is_terminal:
            has_occurred = (event.count > 0) & ~event.is_interval_censored
            np.minimum.at(
                end_times, covariates.subject_index[event.rows[has_occurred]], event.stop[has_occurred]
            )
    if not pd.api.types.is_numeric_dtype(pd.Series(times)):
        return np.zeros((len(end_times), len(times)), bool)
    return np.asarray(times, float) >= end_times[:, None]


def describe_absent_visits(covariates: CovariateInfo) -> Iterator[str]:
    """If the subjects share a schedule of visits, yield a line that counts the visits that have no row."""
    time = covariates.time
    if not (time and covariates.design.subject and covariates.design.responses) or covariates.is_continuous(
        time
    ):
        return
    subject_counts, subject_count = (
        covariates.count_subjects_by_value(time),
        covariates.subject_index.max() + 1,
    )
    ended_count, present_count = 0, int(subject_counts.sum())
    if covariates.design.events:  # A row can exist for a visit after the event, without values.
        row_visits = subject_counts.index.get_indexer(pd.Index(covariates.get_values(time)))
        is_ended = find_visits_after_events(covariates, subject_counts.index)
        has_row, is_visit = np.zeros_like(is_ended), (row_visits >= 0) & find_file_rows(covariates.design)
        has_row[covariates.subject_index[is_visit], row_visits[is_visit]] = True
        ended_count, present_count = int((is_ended & ~has_row).sum()), int(has_row.sum())
    scheduled_count = subject_count * len(subject_counts) - ended_count
    if MIN_ATTENDANCE * scheduled_count <= present_count < scheduled_count:
        yield (
            f"Visits with no row, which the counts of missing values exclude: {scheduled_count - present_count:,} "
            f"of {scheduled_count:,} ({subject_count:,} subjects at {len(subject_counts):,} times"
            f"{', without the visits after an event' * bool(ended_count)})"
        )
