"""The data completed to one *cell* for each subject and visit, in the subject's own arm and in the reference arm."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, IntArray
from longwise.design import Design, build_design
from longwise.design.encoding.levels import format_key
from longwise.design.outcomes import list_covariate_columns
from longwise.errors import ModelError
from longwise.formula.expressions import iterate_columns
from longwise.model.structure import MAIN, Predictor
from longwise.posterior.estimands.dropout.schedule import TrialSchedule, find_recorded_values
from longwise.spec.source import FileSource
from longwise.tables import Table, read_table

type PredictorPair = tuple[
    Predictor, Predictor
]  # On every cell: in the subject's arm, and in the reference arm.


class VisitGrid:
    """Cells are sorted by subject, then by visit. Subjects who lack the arm or a subject-level covariate are omitted.

    `fill_values` gives time-varying covariates where neither the subject, the visit nor the arm determines them.
    """

    def __init__(
        self, schedule: TrialSchedule, outcome: str, arms: list[Any], fill_values: Mapping[str, Any]
    ) -> None:
        self.schedule, self.outcome, self.arms = schedule, outcome, arms
        self._context, self._fitted = schedule.context, schedule.context.design
        role_columns = {
            name: self._context.get_values(name) for name in (schedule.time_column, schedule.arm_column)
        }
        self._source = self._fitted.records[MAIN].frame.assign(**role_columns)
        self._covariates = list_covariate_columns(self._fitted.encoder.equations[outcome])
        self.subject_level_columns = [
            name
            for name in self.list_input_columns()
            if self._source[name].groupby(self._context.subject_index).nunique().max() <= 1
        ]
        required_columns = {*self._covariates, schedule.arm_column}.intersection(self.subject_level_columns)
        is_included = np.logical_and.reduce(
            [schedule.get_subject_values(self._source[name]).notna() for name in required_columns]
        )
        self.subjects: IntArray = np.flatnonzero(is_included)  # Indices among the schedule's subjects.
        self.shape = len(self.subjects), len(schedule.visits)
        self.arm_index: IntArray = pd.Index(arms).get_indexer(
            schedule.arms.iloc[self.subjects].astype(object)
        )
        self.subject_index, self.visit_index = np.divmod(np.arange(np.prod(self.shape)), self.shape[1])
        self.frame = self._build_frame(fill_values)
        self._reference_values = self._find_reference_values()
        self.tables = {MAIN: self._read_frame(self.frame)}
        self.design = self._build_design()
        self.response_index = [response.name for response in self.design.responses].index(outcome)
        self.response = self.design.responses[self.response_index]
        y = np.full(len(self.frame), np.nan)
        y[self.response.records] = self.response.y
        self.y = y.reshape(self.shape)
        self.require_predictors(find_recorded_values(self._context, outcome, self.frame))

    @property
    def treatment_columns(self) -> list[str]:
        """The arm's column, and the covariates that change with it, such as a dose."""
        return list(self._reference_values)

    def list_input_columns(self) -> list[str]:
        """Return the columns other than the time and the outcomes."""
        equations = self._fitted.encoder.equations.values()
        outcomes = {name for equation in equations for name in iterate_columns(equation.left_side)}
        excluded = {*(outcomes - self._fitted.covariates.keys()), self.schedule.time_column}
        return [name for name in self._source if name not in excluded]

    def _build_frame(self, fill_values: Mapping[str, Any]) -> pd.DataFrame:
        schedule = self.schedule
        frame = self._source.reindex(schedule.rows[self.subjects].ravel()).reset_index(drop=True)
        frame[schedule.time_column] = schedule.visits.array.take(self.visit_index)
        for name in self.subject_level_columns:
            values = schedule.get_subject_values(self._source[name])
            frame[name] = values.array.take(self.subjects[self.subject_index])
        varying_columns = [
            name for name in self.list_input_columns() if name not in self.subject_level_columns
        ]
        for name in fill_values.keys() - set(varying_columns):
            raise ModelError(
                f"{schedule.location}: at: '{name}' is neither the time, {schedule.time_column}, nor a "
                "covariate that varies within subjects."
            )
        for name in varying_columns:
            if name in fill_values:
                value = self._context.parse_value(name, fill_values[name], f"{schedule.location}: at")
                frame[name] = frame[name].fillna(value)
            else:
                frame[name] = self._fill_determined_values(frame[name])
        for name in {name for group in self._fitted.groups.values() for name in group.columns}:
            frame[name] = self._complete_ids(frame[name])
        return frame

    def _fill_determined_values(self, values: pd.Series) -> pd.Series:
        """Fill the missing cells of a column that is constant within visits, or within visits and arms."""
        for keys in [self.visit_index], [self.visit_index, self.arm_index[self.subject_index]]:
            if (grouped := values.groupby(keys)).nunique().max() <= 1:
                return values.fillna(grouped.transform("first"))
        return values

    def _complete_ids(self, ids: pd.Series) -> pd.Series:
        """Give each added cell a new level of a group that has one level per row."""
        if not ids.isna().any():
            return ids
        if ids.dropna().duplicated().any() or ids.name in self._fitted.covariates:
            raise self._make_missing_covariate_error(str(ids.name))
        return ids.astype(object).fillna("imputed row " + ids.index.to_series().astype(str))

    def _make_missing_covariate_error(self, name: str) -> ModelError:
        return ModelError(
            f"{self.schedule.location}: '{name}' varies within subjects, and is unknown at some of their visits. "
            f"Add those rows to the data, or give the value for them, as in at = {{ {format_key(name)} = VALUE }}."
        )

    def _find_reference_values(self) -> dict[str, Any]:
        """Return, by treatment column, each cell's value in the reference arm.

        A treatment column has one value at each visit in the reference arm, and another in most other subjects.
        """
        is_reference = self.arm_index[self.subject_index] == 0
        if not is_reference.any() or is_reference.all():
            raise ModelError(
                f"{self.schedule.location}: the reference arm '{self.arms[0]}' and another arm of "
                f"{self.schedule.arm_column} must both have subjects with complete covariates."
            )
        reference_values = {}
        for name in dict.fromkeys([self.schedule.arm_column, *self._fitted.covariates]):
            grouped = self.frame[name][is_reference].groupby(self.visit_index[is_reference])
            if grouped.nunique().max() == 1:
                values = grouped.first().array.take(self.visit_index)
                differs = (self.frame[name] != values) & self.frame[name].notna() & ~pd.isna(values)
                if differs[~is_reference].groupby(self.subject_index[~is_reference]).any().mean() > 0.5:
                    reference_values[name] = values
        return reference_values

    def _read_frame(self, frame: pd.DataFrame) -> Table:
        # The fit has already parsed these columns, so text must not be interpreted again.
        types: dict[str, Any] = {
            str(name): "text" for name, dtype in frame.dtypes.items() if dtype.kind == "O"
        }
        return read_table(frame, FileSource(types=types), "the data with every visit")

    def _build_design(self) -> Design:
        """Return the design of the cells, with each latent process's gaps in the steps of the fit."""
        design = build_design(self._fitted.model, self.tables, reference_design=self._fitted)
        groups = dict(design.groups)
        for name, group in design.groups.items():
            step = self._fitted.groups[name].step
            if group.step % step:
                raise ModelError(
                    f"{self.schedule.location}: {name} moves in steps of {step:.15g}, and some visits lie between "
                    "a subject's steps. Fit car1 in its place."
                )
            groups[name] = replace(group, gap=group.gap * group.step / step, step=step)
        return replace(design, groups=groups)

    @cached_property
    def reference_table(self) -> Table:
        return self._read_frame(self.frame.assign(**self._reference_values))

    @cached_property
    def predictors(self) -> list[list[PredictorPair]]:
        """By response and predictor. The offset is NaN in the cells where the predictor is undefined."""
        encode = self._fitted.encoder.encode
        return [
            list(zip(encode(name, self.tables[MAIN]), encode(name, self.reference_table), strict=True))
            for name in (response.name for response in self.design.responses)
        ]

    def require_predictors(self, is_required: BoolArray, is_defined: BoolArray | None = None) -> None:
        """Raise an error unless the outcome's predictors are defined in the cells of `is_required`."""
        if is_defined is None:
            is_defined = np.isin(np.arange(len(self.frame)), self.response.records)
        if not (is_undefined := is_required.ravel() & ~is_defined).any():
            return
        for name in self._covariates:
            if self.frame[name][is_undefined].isna().any():
                raise self._make_missing_covariate_error(name)
        visit = self.schedule.visits.iloc[self.visit_index[is_undefined.argmax()]]
        raise ModelError(
            f"{self.schedule.location}: {self.outcome} cannot be imputed at "
            f"{self._context.format_full_label(self.schedule.time_column, visit)}, since the model has no "
            "coefficient for some subjects' covariates there or at the visit before their dropout."
        )
