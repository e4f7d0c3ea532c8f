"""A trial's subjects, arms and scheduled visits, and the data row of each subject at each visit."""

from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, IntArray
from longwise.design.roles.names import split_words
from longwise.errors import ModelError
from longwise.formula.expressions import iterate_columns
from longwise.model.structure import MAIN
from longwise.posterior.data_summary import find_used_rows
from longwise.posterior.estimands.context import EstimandContext

_CONTROL_WORDS = {
    "placebo",
    "pbo",
    "control",
    "controls",
    "ctrl",
    "sham",
    "tau",
    "usual",
    "waitlist",
    "vehicle",
}


class TrialSchedule:
    """The visits are the times at which some outcome has a value. Raises `ModelError` if the data are no such trial."""

    def __init__(self, context: EstimandContext, arm_column: str | None, location: str) -> None:
        self.context, self.location = context, location
        self.subject_columns, self.time_column = self._require_roles()
        self.arm_column = self._require_arm(arm_column)
        times, is_used = context.get_values(self.time_column), find_used_rows(context.design)
        ranks = context.rank_times(times)
        if (is_undated := is_used & np.isnan(ranks)).any():
            reason = f"{location} needs the visit of every value. Fill it in, or remove the row."
            raise context.table.make_cell_error(int(is_undated.argmax()), self.time_column, reason)
        self.visit_ranks, first_rows = np.unique(ranks[is_used], return_index=True)
        self.visits: pd.Series = times[is_used].iloc[first_rows].reset_index(drop=True)
        self.subject_count = int(context.subject_index.max()) + 1
        # (subjects, visits): the row of the main table, or -1.
        self.rows = self._index_rows(pd.Index(self.visit_ranks).get_indexer(pd.Index(ranks)))
        self.arms = self.get_subject_values(context.get_values(self.arm_column))

    def _require_roles(self) -> tuple[tuple[str, ...], str]:
        context, location = self.context, self.location
        if not context.design.subject:
            raise ModelError(f'{location}: the model has no subject. Add subject = "COLUMN" to it.')
        if not context.time:
            raise ModelError(f'{location}: the model has no time. Add time = "COLUMN" to it.')
        if not context.design.roles.is_time_ordered:
            raise ModelError(
                f"{location}: the order of the visits is unknown. List {context.time} under [levels]."
            )
        if context.is_continuous(context.time) and context.get_values(context.time).nunique() > 1:
            raise ModelError(
                f"{location}: subjects share too few values of {context.time} for these to be scheduled visits. "
                "Fit the model with the scheduled visit as its time."
            )
        return context.design.subject, context.time

    def _require_arm(self, column: str | None) -> str:
        context, location = self.context, self.location
        if not (column := column or context.arm):
            raise ModelError(f"{location}: the model has no arm. Name its column with 'compare'.")
        context.require_column(column, f"{location}: compare")
        is_discrete = context.is_factor(column) or not context.is_continuous(column)
        if column in self.subject_columns or not (
            is_discrete and context.is_constant_within_subjects(column)
        ):
            raise ModelError(
                f"{location}: compare: '{column}' must be a factor that is constant within each subject."
            )
        return column

    def _index_rows(self, visit_index: IntArray) -> IntArray:
        source_rows = np.flatnonzero(visit_index >= 0)
        cells = self.context.subject_index[source_rows] * len(self.visits) + visit_index[source_rows]
        if (is_repeated := pd.Index(cells).duplicated()).any():
            raise ModelError(
                f"{self.location}: {self.context.table.format_location(int(source_rows[is_repeated][0]))} repeats "
                f"its subject's {self.time_column}. An estimand needs at most one row for each subject and visit."
            )
        rows = np.full(self.subject_count * len(self.visits), -1)
        rows[cells] = source_rows
        return rows.reshape(self.subject_count, -1)

    def get_subject_values(self, values: pd.Series) -> pd.Series:
        """Return each subject's first non-missing entry of `values`, which has one entry per main row."""
        return values.reset_index(drop=True).groupby(self.context.subject_index).first()

    def find_attended_visits(self) -> BoolArray:
        """Return a (subjects, visits) mask of the rows in which some outcome of the main table has a value."""
        design = self.context.design
        has_value = find_used_rows(design)
        for response in (response for response in design.responses if response.table == MAIN):
            has_value |= find_recorded_values(self.context, response.name, design.records[MAIN].frame)
        return np.append(has_value, False)[self.rows]

    def list_arms(self, reference: Any = None) -> list[Any]:
        """Return the arms in their order, with `reference` or the model's reference level first."""
        context, column = self.context, self.arm_column
        arms = list(context.count_subjects_by_value(column).index)
        reference = context.model.reference.get(column) if reference is None else reference
        if reference is not None:
            reference = context.parse_value(column, reference, f"{self.location}: reference")
            if reference not in arms:
                raise ModelError(f"{self.location}: reference: no subject has {column} = {reference}.")
        else:
            reference = getattr(context.design.covariates.get(column), "reference", None)
            reference = reference if reference in arms else arms[0]
        return sorted(arms, key=lambda arm: arm != reference)

    def check_default_reference(self) -> None:
        """Reject a reference arm that only its sort order selects, if another arm is named like a control."""
        controls = [arm for arm in self.list_arms() if _CONTROL_WORDS & set(split_words(str(arm)))]
        reference = self.list_arms()[0]
        if controls and reference not in controls and self.arm_column not in self.context.model.reference:
            raise ModelError(
                f"{self.location}: the model's reference level of {self.arm_column} is '{reference}', but "
                f"'{controls[0]}' is named like a control. State the reference arm, as in "
                f'reference = "{controls[0]}".'
            )


def find_recorded_values(context: EstimandContext, outcome: str, frame: pd.DataFrame) -> BoolArray:
    """Return a mask of the rows of `frame` with a value of `outcome`, even if they lack a covariate."""
    columns = list(iterate_columns(context.design.encoder.equations[outcome].left_side))
    return frame[columns].notna().all(axis=1).to_numpy()
