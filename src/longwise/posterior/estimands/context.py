"""The state that all derived tables of one prepared model share."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design.outcomes import list_covariate_columns
from longwise.design.stacked import find_imputed_rows
from longwise.posterior.estimands.covariates.cycles import find_periodicity
from longwise.posterior.estimands.covariates.dependencies import ColumnDependency, find_dependencies
from longwise.posterior.estimands.covariates.info import CovariateInfo
from longwise.posterior.estimands.covariates.momentary import is_momentary_column
from longwise.posterior.estimands.covariates.reference_values import compute_default, compute_levels
from longwise.posterior.estimands.covariates.visits import VisitSchedule
from longwise.posterior.estimands.disclosure import find_single_subject_shift
from longwise.posterior.result import PreparedModel

_CACHED_GRID_COUNT = 12


def _remove_event_covariates(prepared_model: PreparedModel) -> PreparedModel:
    design = prepared_model.design
    event_names = {event.name for event in design.events}
    used_columns = {
        name for equation in design.encoder.equations.values() for name in list_covariate_columns(equation)
    }
    coefficient_columns = tuple(
        () if coefficient.outcome in event_names else columns
        for coefficient, columns in zip(design.coefficients, design.coefficient_columns, strict=True)
    )
    groups = tuple(
        name
        for name in design.roles.groups
        if any({name, design.roles.time} <= {*term} for term in coefficient_columns)
    )
    design = replace(
        design,
        covariates={name: covariate for name, covariate in design.covariates.items() if name in used_columns},
        coefficient_columns=coefficient_columns,
        roles=replace(design.roles, groups=groups),
    )
    imputations = tuple(map(_remove_event_covariates, prepared_model.imputations))
    return replace(prepared_model, design=design, imputations=imputations)


class EstimandContext(CovariateInfo):
    """Adds the values that are derived from the covariates, each computed once for all tables."""

    def __init__(self, prepared_model: PreparedModel, *, is_private: bool = False) -> None:
        super().__init__(prepared_model, is_private=is_private)
        # For a fit to stacked imputations, the context of each. They use this context's default values.
        self.imputations = [
            EstimandContext(imputation, is_private=is_private) for imputation in prepared_model.imputations
        ]
        self.imputation_count = prepared_model.imputation_count
        self._pooled_context = self
        for context in self.imputations:
            context._pooled_context = self
        self.visits, self._prepared_model = VisitSchedule(self), prepared_model
        self.separation = prepared_model.priors.separation
        self.distribution_cache: dict[Hashable, Any] = {}  # Written by `QuantityPlan`.
        self._encoding_caches: dict[Hashable, dict[Any, Any]] = {}
        self._levels: dict[str, list[Any]] = {}
        self._defaults: dict[str, Any] = {}

    @cached_property
    def outcome_context(self) -> EstimandContext:
        """The context of the outcomes' results, which lacks the covariates that only events use."""
        if not self.design.events:
            return self
        return EstimandContext(_remove_event_covariates(self._prepared_model), is_private=self.is_private)

    def list_levels(self, column: str) -> list[Any]:
        if column not in self._levels:
            self._levels[column] = compute_levels(self, self.visits, column)
        return self._levels[column]

    def get_default(self, column: str) -> Any:
        if column not in self._defaults:
            pooled = self._pooled_context
            defaults = (
                [
                    compute_default(context, context.visits, column)
                    for context in pooled.imputations or [pooled]
                ]
                if pooled is self
                else [pooled.get_default(column)]
            )
            is_averaged = (
                len(set(defaults)) > 1 and not self.has_observed_default(column) and column != self.time
            )
            self._defaults[column] = pd.Series(defaults).mean() if is_averaged else defaults[0]
        return self._defaults[column]

    def find_imputed_rows(self, column: str) -> BoolArray:
        """Return a mask of the main rows in which stacked imputations disagree on `column`."""
        return find_imputed_rows([context.table for context in self.imputations or [self]], column)

    @cached_property
    def analysed_rows(self) -> IntArray:
        """The indices of the main rows that have a value of any outcome, except for a covariate in `mi()`."""
        responses = self.design.analysis_responses.values()
        return np.unique(np.concatenate(list(map(self.visits.find_observed_rows, responses))))

    def get_encoding_cache(self, key: Hashable) -> dict[Any, Any]:
        """Return the encoded responses of the reference grid `key`. The least recently used grids are evicted."""
        self._encoding_caches[key] = self._encoding_caches.pop(key, {})
        if len(self._encoding_caches) > _CACHED_GRID_COUNT:
            del self._encoding_caches[next(iter(self._encoding_caches))]
        return self._encoding_caches[key]

    @cached_property
    def single_subject_shift(self) -> tuple[FloatArray, tuple[int, ...]]:
        return find_single_subject_shift(self.design, self.subject_index)

    @property
    def single_subject_parameter_shift(self) -> FloatArray:
        """One entry per parameter, which is 0 unless the parameter depends on one subject's values alone."""
        return self.single_subject_shift[0]

    @cached_property
    def dependencies(self) -> dict[str, ColumnDependency]:
        """The dependency of each covariate that the time, the arm or a group determines."""
        return find_dependencies(self)

    @cached_property
    def cyclic_columns(self) -> list[str]:
        """The covariates that the time determines and that repeat, such as the hour, or are in periodic terms only."""
        return [
            name
            for name, dependency in self.dependencies.items()
            if dependency.is_cyclic()
            or (dependency.determinants == (self.time,) and self.is_periodic_only(name))
        ]

    def is_periodic_only(self, column: str) -> bool:
        has_trend, period = find_periodicity(self.design, column)
        return period is not None and not has_trend

    @cached_property
    def momentary_columns(self) -> set[str]:
        """A diary's covariates that an average over subjects takes from all rows, as opposed to the initial ones."""
        # Without an arm, a first row that is one phase of a cycle is not a pre-treatment value either.
        has_cycle = self.cyclic_columns and not self.arm and self.time not in self.model.profile
        if not (self.design.roles.is_diary or has_cycle):
            return set()
        return {
            name
            for name in set(self.input_columns) - {self.time, self.arm, *self.dependencies}
            if not (self.get_source_table(name) or self.is_constant_within_subjects(name))
            and is_momentary_column(self.visits, name)
        }

    @cached_property
    def _has_known_lags(self) -> BoolArray:
        is_known = np.ones(len(self.subject_index), bool)
        for name in self.lag_columns:
            is_known &= self.get_values(name).notna().to_numpy()
        return is_known

    def select_reference_rows(self, is_eligible: BoolArray, *, is_momentary: bool) -> BoolArray:
        """Return a mask of the eligible main rows whose covariates an average over subjects uses."""
        is_eligible = is_eligible & self._has_known_lags & (self.row_weights > 0)
        return is_eligible if is_momentary else self.visits.select_initial_rows(is_eligible)

    def describe_reference_rows(self, column: str) -> str:
        if column in self.momentary_columns:
            return "over all their rows" + " with known lags" * bool(self.lag_columns)
        if self.lag_columns and not (self._has_known_lags & (self.visits.time_since_baseline <= 0)).any():
            return "at their first visit with known lags"
        is_known = self.get_values(column).notna().to_numpy()
        rows = self.select_reference_rows(is_known, is_momentary=False)
        is_later = rows & (self.visits.time_since_baseline > 0)
        if self.visits.baseline is None:
            is_later &= ~self.select_reference_rows(np.ones_like(rows), is_momentary=False)
        later_count = len(np.unique(self.subject_index[is_later]))
        suffix = f", or when first known for {later_count:,} of them" * bool(later_count)
        return self.visits.describe_initial_rows() + suffix

    def compute_reference_mean(self, column: str) -> Any:
        """Return the mean of a numeric column over the subjects' reference rows, or else its default."""
        if self.get_source_table(column) or column in (self.time, *self.model.profile):
            return compute_default(self, self.visits, column)
        values = self.get_values(column)
        rows = self.select_reference_rows(
            values.notna().to_numpy(), is_momentary=column in self.momentary_columns
        )
        return self.compute_subject_mean(values[rows])

    def find_dependent_columns(self, determinant: str) -> dict[str, ColumnDependency]:
        """Return the covariates that `determinant` determines, alone or with another column."""
        return {
            name: dependency
            for name, dependency in self.dependencies.items()
            if determinant in dependency.determinants
        }
