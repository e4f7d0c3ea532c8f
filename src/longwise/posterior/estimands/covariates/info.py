"""Covariate metadata: each column's values, type and labels, and the conversion of user-supplied values."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray, IntArray
from longwise.design.encoding.levels import find_level, sort_levels
from longwise.design.encoding.scope import Scope, format_level, is_date, is_text
from longwise.design.roles.names import is_subject_name
from longwise.errors import ModelError, format_suggestion
from longwise.families.base import WEIGHTS_KEY
from longwise.formula import SyntaxNode
from longwise.formula.expressions import iterate_columns
from longwise.formula.syntax import parse_lag_name
from longwise.model.structure import MAIN, Response
from longwise.posterior.estimands.covariates.labels import format_value
from longwise.posterior.result import PreparedModel
from longwise.spec.equations import Equation, parse_enrolment_rules
from longwise.spec.events import parse_events

MAX_DISCRETE_LEVELS = 12  # A numeric column with more distinct values is continuous.
# The times are a visit schedule if the median time is shared by at least this fraction of the subjects.
_MIN_SCHEDULE_FRACTION = 0.25


class CovariateInfo:
    """The data columns of a prepared model.

    If `is_private`, levels that only one subject has are not listed, and that subject's mean is withheld.
    """

    def __init__(self, prepared_model: PreparedModel, *, is_private: bool = False) -> None:
        self.design, self.model, self.is_private = prepared_model.design, prepared_model.model, is_private
        self.table = prepared_model.tables[MAIN]
        self.time, self.arm = self.design.roles.time, self.design.roles.arm
        self.rules = parse_enrolment_rules(self.model, list(self.design.encoder.equations.values()))
        self._values: dict[str, pd.Series] = {}
        self._is_constant: dict[str, bool] = {}
        self._subject_counts: dict[str, pd.Series] = {}

    @cached_property
    def subject_index(self) -> IntArray:
        """The subject index of each main row. If the model has no subjects, each row is one."""
        frame, ids = self.design.records[MAIN].frame, self.design.subject
        if not ids:
            return np.arange(len(frame))
        return frame.groupby(list(ids), observed=True).ngroup().to_numpy(np.int64)

    @cached_property
    def id_columns(self) -> list[str]:
        """The columns of the subject key, except covariates that subjects share, such as the site in `site:id`."""
        frame, subject_count = self.design.records[MAIN].frame, self.subject_index.max() + 1
        return [
            name
            for name in self.design.subject or ()
            if name not in self.design.covariates
            or is_subject_name(name)
            or 2 * frame[name].nunique() > subject_count
        ]

    @cached_property
    def input_columns(self) -> list[str]:
        """The columns that a covariate profile can set."""
        equations = self.design.encoder.equations.values()
        family_columns = (
            source for equation in equations for source in get_mean_data_sources(equation).values()
        )
        rule_columns = (name for rule in self.rules if rule.where for name in iterate_columns(rule.where))
        names = [*self.design.covariates, *family_columns, *rule_columns, self.time, self.arm]
        return list(dict.fromkeys(name for name in names if isinstance(name, str)))

    @cached_property
    def offset_columns(self) -> set[str]:
        """The columns that only offsets use."""
        right_sides = [
            side for equation in self.design.encoder.equations.values() for side in equation.right_sides
        ]
        offset_names = {
            name for side in right_sides for node in side.offsets for name in iterate_columns(node)
        }
        nodes = (node for side in right_sides for node in replace(side, offsets=()).iterate_variables())
        return (
            offset_names - {name for node in nodes for name in iterate_columns(node)} - {self.time, self.arm}
        )

    @cached_property
    def averaged_columns(self) -> set[str]:
        """The columns that only `mean(x, by=id)` uses. Setting them in a profile does not change that mean."""

        def iterate_direct_columns(node: SyntaxNode) -> Iterator[str]:
            if node.kind == "name":
                yield node.value
            for child in () if node.is_call_to("mean") else node.children:
                yield from iterate_direct_columns(child)

        equations = (*self.design.encoder.equations.values(), *parse_events(self.model))
        nodes = (node for equation in equations for node in equation.iterate_variables())
        direct_columns = {name for node in nodes for name in iterate_direct_columns(node)}
        return self.design.covariates.keys() - direct_columns - {self.time, self.arm}

    @cached_property
    def lag_columns(self) -> list[str]:
        """The covariates such as `lag(x)`."""
        return [name for name in self.design.covariates if parse_lag_name(name)]

    @cached_property
    def row_weights(self) -> FloatArray:
        """Each main row's likelihood weight, averaged over the outcomes that have `weights`; 1 if none has."""
        sums, counts = np.zeros((2, len(self.subject_index)))
        for response in self.design.responses:
            if WEIGHTS_KEY in response.data and not response.table:
                sums[response.records] += response.data[WEIGHTS_KEY]
                counts[response.records] += 1
        return sums / np.maximum(counts, 1) if counts.any() else np.ones(len(sums))

    def compute_row_mean(self, values: pd.Series) -> Any:
        """Return the mean of `values`, which are indexed by main row, under `row_weights`."""
        return _compute_weighted_mean(values, self.row_weights[values.index])

    def compute_subject_mean(self, values: pd.Series) -> Any:
        """Return the mean of the subjects' means of `values`, which are indexed by main row, under `row_weights`."""
        if (self.row_weights == 1).all():
            return values.groupby(self.subject_index[values.index]).mean().mean()
        values = values[values.notna() & (self.row_weights[values.index] > 0)]
        weights, subject_index = self.row_weights[values.index], self.subject_index[values.index]
        if self.design.subject:
            weights = weights / np.bincount(subject_index, weights)[subject_index]
        return _compute_weighted_mean(values, weights)

    def get_exposure_columns(self, response: Response) -> set[str]:
        """Return the columns of the response's offset, if its link is the log."""
        offsets = self.design.encoder.equations[response.name].right_sides[0].offsets
        return {name for node in offsets for name in iterate_columns(node) if response.family.link == "log"}

    def get_source_table(self, column: str) -> str:
        if column in self.design.covariates:
            return self.design.covariates[column].table
        candidate_tables = (name for name, records in self.design.records.items() if column in records.frame)
        return MAIN if self.table.has_column(column) else next(candidate_tables, MAIN)

    def get_values(self, column: str) -> pd.Series:
        """Return `column` on the records of its source table, including unlisted units."""
        if column not in self._values:
            source_table = self.get_source_table(column)
            values = (
                self.design.records[source_table].frame[column]
                if source_table
                else self.table.read_covariate(column)
            )
            self._values[column] = values.reset_index(drop=True)
        return self._values[column]

    def get_subject_indices(self, column: str) -> IntArray:
        """Return the subject index of each entry of `get_values(column)`."""
        return self.subject_index[self.design.records[self.get_source_table(column)].row]

    def count_subjects_by_value(self, column: str) -> pd.Series:
        """Return the number of subjects with each value of `column`, in the order of the values."""
        if column not in self._subject_counts:
            subject_indices = pd.Series(self.get_subject_indices(column))
            counts = subject_indices.groupby(self.get_values(column), observed=True).nunique()
            if column in self.model.levels and is_text(self.get_values(column)):
                counts = counts.loc[list(sort_levels(list(counts.index), self.model.levels[column]))]
            if column == self.time:
                counts = counts.iloc[np.argsort(self.rank_times(counts.index), kind="stable")]
            self._subject_counts[column] = counts
        return self._subject_counts[column]

    def rank_times(self, times: Any) -> FloatArray:
        """Return numbers that sort as `times` do. Visits with no known order tie, after the baseline."""
        series, order = pd.Series(times), self.design.roles.visit_order
        if is_date(series):
            return Scope.convert_to_seconds(series)
        if not is_text(self.get_values(self.time or "")):
            return series.to_numpy(float)
        series = series.astype(object)
        if order is None:
            return np.where(series.isna(), np.nan, series != self.design.roles.baseline)
        return series.map({name: index for index, name in enumerate(order)}).to_numpy(float)

    def is_factor(self, column: str) -> bool:
        covariate = self.design.covariates.get(column)
        return is_text(self.get_values(column)) or (covariate is not None and covariate.kind == "factor")

    def is_indicator(self, column: str) -> bool:
        values = self.get_values(column)
        is_numeric = values.dtype.kind == "f" and column not in self.offset_columns
        return is_numeric and bool(values.dropna().isin((0, 1)).all())

    def is_continuous(self, column: str) -> bool:
        """Return whether `column` has too many values to list. A visit schedule of any length is discrete."""
        subject_counts = self.count_subjects_by_value(column)
        if self.is_factor(column) or self.is_indicator(column):
            return False
        is_step_time = any(
            group.has_discrete_time and group.time == column for group in self.design.groups.values()
        )
        is_scheduled = column == self.time and subject_counts.median() >= _MIN_SCHEDULE_FRACTION * (
            self.subject_index.max() + 1
        )
        return (subject_counts > 1).sum() < 2 or not (
            len(subject_counts) <= MAX_DISCRETE_LEVELS or is_step_time or is_scheduled
        )

    def is_constant_within_subjects(self, column: str) -> bool:
        if column not in self._is_constant:
            self._is_constant[column] = (
                self.get_values(column).groupby(self.get_subject_indices(column)).nunique().max() <= 1
            )
        return bool(self._is_constant[column])

    def has_observed_default(self, column: str) -> bool:
        """Return whether the default of `column` is a value from the data, rather than a mean or a round number."""
        return self.is_factor(column) or column not in (*self.design.covariates, self.time)

    def is_identifying(self, column: str, value: Any) -> bool:
        """Return whether a private table must not show that `column` has `value`."""
        if not self.is_private:
            return False
        is_id = column in self.id_columns
        return is_id or (
            self.has_observed_default(column) and self.count_subjects_by_value(column).get(value) == 1
        )

    def require_column(self, column: str, location: str) -> str:
        if column not in self.input_columns:
            hint = (
                format_suggestion(column, self.input_columns)
                or f" It has {', '.join(self.input_columns[:20]) or 'none'}."
            )
            raise ModelError(f"{location}: the model has no covariate '{column}'.{hint}")
        if column in self.averaged_columns:
            raise ModelError(
                f"{location}: the model uses '{column}' only as each subject's mean, which one row's value does not "
                "set. Read its coefficient, or add the means to the data as a column."
            )
        return column

    def parse_value(self, column: str, value: Any, location: str) -> Any:
        """Convert a user-supplied `value` to the type of `column`."""
        values = self.get_values(column)
        try:
            if is_date(values):
                value = pd.to_datetime(str(value), format="ISO8601")
                value = value if value.tz else value.tz_localize(values.dt.tz)
            elif not is_text(values):
                value = float(value)
        except ValueError:
            value = None
        if pd.isna(value) or value in (np.inf, -np.inf):
            expected = "a date such as '2020-12-31'" if is_date(values) else "a number"
            raise ModelError(f"{location}: {column} must be {expected}, to match the column's type.")
        if not self.is_factor(column):
            return value
        levels = {format_level(level): level for level in self.count_subjects_by_value(column).index}
        if (name := find_level(value, levels)) is not None:
            return levels[name]
        hint = (
            format_suggestion(format_level(value), levels)
            or f" Its levels are {', '.join(list(levels)[:12])}."
        )
        raise ModelError(f"{location}: {column} has no level '{format_level(value)}'.{hint}")

    def convert_to_numbers(self, column: str, values: Any) -> FloatArray:
        """Return `values` as floats. Dates are converted to the model's time unit."""
        series = pd.Series(values)
        if is_date(self.get_values(column)):
            return Scope(self.table, self.model).convert_to_time_units(series, column)
        return series.to_numpy(float)

    def shift_value(self, column: str, value: Any, increment: float) -> Any:
        """Return `value + increment`. For a date, `increment` is in the model's time unit."""
        if not is_date(self.get_values(column)):
            return value + increment
        day = pd.Timedelta(days=1)
        return value + day * increment / float(
            np.diff(self.convert_to_numbers(column, [value, value + day]))[0]
        )

    def get_label(self, name: str) -> str:
        return self.model.labels.get(name, name)

    def format_level_label(self, column: str, value: Any) -> str:
        return self.model.labels.get(f"{column}[{format_level(value)}]", format_value(value))

    def join_labels(self, names: Iterable[str]) -> str:
        return " and ".join(map(self.get_label, names))

    def format_assignment(self, column: str, value: Any) -> str:
        """Return `column = value` with their labels. An identifying value is withheld."""
        text = "(withheld)" if self.is_identifying(column, value) else self.format_level_label(column, value)
        return f"{self.get_label(column)} = {text}"

    def format_full_label(self, column: str, value: Any) -> str:
        """Return the level's label, prefixed with the column's label if it is an unlabelled number or date."""
        label = self.format_level_label(column, value)
        return (
            label
            if isinstance(value, str) or label != format_value(value)
            else f"{self.get_label(column)} {label}"
        )


def _compute_weighted_mean(values: pd.Series, weights: FloatArray) -> Any:
    """Return the weighted mean of the non-missing numbers or dates in `values`."""
    mean, total_weight = values.mean(), weights[values.notna()].sum()
    if (weights == 1).all() or not total_weight:
        return mean
    return mean + ((values - mean) * (weights / total_weight)).sum()


def get_mean_data_sources(equation: Equation) -> dict[str, str | float]:
    """Return the family's data keys that its mean depends on. An untruncated binomial's mean is that of one trial."""
    bounds = [key for key in equation.family_data if key.startswith("truncate")]
    mean_keys = (*bounds, "trials", "known_sd") if bounds else ()
    return {key: source for key, source in equation.family_data.items() if key in mean_keys}
