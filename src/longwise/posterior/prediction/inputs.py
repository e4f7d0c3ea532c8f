"""Resolves the rows of a prediction, and the values, events and fitted levels on which it is conditional."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design import Design
from longwise.design.encoding.scope import Scope, format_count
from longwise.errors import ModelError
from longwise.inference.density.subjects import find_shared_groups
from longwise.model.structure import MAIN
from longwise.posterior.prediction.enrolment import select_applicable_constraints
from longwise.posterior.prediction.follow_up import FollowUp, FollowUpResolver
from longwise.posterior.prediction.history import check_distinct_visits
from longwise.posterior.prediction.landmarks import (
    LAST_MEASUREMENT,
    Landmark,
    compute_subject_maxima,
    find_measured_rows,
    has_shared_clock,
    remove_row_values,
    validate_landmark,
)
from longwise.posterior.prediction.new_data import (
    build_new_design,
    find_id_indices,
    index_subjects,
    match_levels,
)
from longwise.posterior.prediction.observed_values import (
    list_count_responses,
    match_records,
    read_observed_values,
    retain_values,
)
from longwise.posterior.prediction.updating import FitCorrespondence
from longwise.posterior.result import PreparedModel

SUBJECT_MODES = ("known", "new", "typical")


class PredictionInputs:
    """The constructor validates the input. The parameters are those of `Fit.predict`.

    With a landmark, the fitted rows are treated as new subjects' rows, since their stored effects depend on
    later data. `fitted` and `design` then lack the values after the landmark.
    """

    def __init__(
        self,
        prepared_model: PreparedModel,
        data: Any,
        units: Mapping[str, Any] | None,
        subjects: str,
        landmark: Landmark,
    ) -> None:
        if subjects not in SUBJECT_MODES:
            raise ModelError(f"subjects must be {' or '.join(SUBJECT_MODES)}, not {subjects!r}.")
        if units is not None and (data is None or not isinstance(units, Mapping)):
            raise ModelError("units maps each table's name to its new units, and goes with new data.")
        if landmark is not None and subjects == "typical":
            raise ModelError(
                "A typical subject has no history, so landmark needs subjects to be known or new."
            )
        self.prepared_model, self.fitted = prepared_model, (fitted := prepared_model.design)
        self.fitted_scope = fitted_scope = Scope(prepared_model.tables[MAIN], fitted.model)
        validate_landmark(landmark, fitted, fitted_scope)
        has_data = data is not None
        self.is_new_data = has_data or landmark is not None
        design, self._tables = (
            build_new_design(prepared_model, data, units or {})
            if has_data
            else (fitted, prepared_model.tables)
        )
        self.table_names = {MAIN, *(units or {})} if has_data else set(self._tables)
        self.scope = scope = Scope(self._tables[MAIN], fitted.model, fitted.roles.subject)
        self.subject_index, fitted_subject = (
            index_subjects(source, fitted.subject) for source in (scope, fitted_scope)
        )
        fitted_row = _find_fitted_rows(fitted_scope, scope, fitted.subject)
        is_known = (fitted_row >= 0) & (subjects == "known")
        self.subject_status = np.where(is_known, "known", "typical" if subjects == "typical" else "new")
        self.warnings = [note for table in self._tables.values() for note in table.notes if has_data]
        self.warnings += self._list_warnings(design, ~is_known & (subjects == "known") & bool(fitted.subject))
        if landmark is not None and not has_data:
            subjects, is_known = "new", np.zeros_like(is_known)
        self.subjects = subjects
        self.has_unit_count = {
            name: _find_rows_with_unit_count(scope, name) & (name in self.table_names)
            for name in fitted.model.units
        }
        if has_data:
            is_counted = np.logical_and.reduce([np.ones(len(scope), bool), *self.has_unit_count.values()])
            design = select_applicable_constraints(fitted, design, is_known, is_counted)
        if subjects == "typical":
            design = retain_values(design, ())
        elif has_data:
            design = read_observed_values(
                design, self._tables, self.table_names, read_all=landmark is not None
            )
            check_distinct_visits(design)
        elif subjects == "new" and landmark is None:
            design = retain_values(design, list_count_responses(design))
        self.design = design
        shared_groups = find_shared_groups(fitted, fitted_subject)
        self.matches = {
            name: match_levels(
                fitted,
                design,
                self._tables,
                name,
                use_fitted_levels=subjects == "known" or (subjects == "new" and name in shared_groups),
            )
            for name, group in fitted.groups.items()
            if subjects != "typical" or group.is_residual_process
        }
        self.landmarks: FloatArray | None = None  # One element for each row.
        self.times: FloatArray = np.empty(0)  # With a landmark: of each fitted row, and then of each new row.
        self.correspondence: FitCorrespondence | None = None
        if subjects == "new" or (has_data and subjects == "known"):
            subject = np.where(is_known, fitted_subject[fitted_row], len(fitted_subject) + self.subject_index)
            records = match_records(fitted, design, fitted_scope, scope, is_known)
            follow_up = self._apply_landmark(landmark, np.append(fitted_subject, subject))
            self.correspondence = FitCorrespondence(
                fitted_subject, subject, is_known, self.matches, records, follow_up, landmark is not None
            )

    def _list_warnings(self, design: Design, is_unknown: BoolArray) -> Iterator[str]:
        if is_unknown.any():
            count = len(np.unique(self.subject_index[is_unknown]))
            yield f"{format_count(count, 'subject')} not in the fit, and so new."
        for name in design.records.keys() - self.table_names:
            yield f"The outcomes of each {name} are not predicted, since no table of them was given."

    def _apply_landmark(self, landmark: Landmark, subject: IntArray) -> FollowUp | None:
        """Remove the values after `landmark`, and resolve the events. `subject` covers fitted and then new rows."""
        fitted, design, fitted_count = self.fitted, self.design, len(self.fitted_scope)
        has_events = bool(fitted.events) and self.is_new_data
        if landmark is None and not has_events:
            return None
        is_measured = np.append(
            find_measured_rows(fitted, fitted_count), find_measured_rows(design, len(self.scope))
        )
        time = np.full(len(subject), np.nan)
        if has_shared_clock(fitted, self.fitted_scope):
            time[:fitted_count] = self.fitted_scope.read_numbers(fitted.roles.time or "")
            if landmark is not None or is_measured[fitted_count:].any():
                time[fitted_count:] = self.scope.read_numbers(fitted.roles.time or "")
        self.times = time
        last_time = compute_subject_maxima(
            np.where(is_measured, time, np.nan), subject, int(subject.max()) + 1
        )
        resolver = FollowUpResolver(fitted, design, self.scope, subject, last_time) if has_events else None
        landmarks = None
        if landmark is not None:
            landmarks = (
                last_time if landmark == LAST_MEASUREMENT else np.full(len(last_time), float(landmark))
            )
            if resolver and landmark == LAST_MEASUREMENT:
                landmarks = np.max(
                    [landmarks, *(resolver.read_entry_times(event.name) for event in fitted.events)], axis=0
                )
            is_later = ~(time <= landmarks[subject])
            self.fitted = remove_row_values(fitted, is_later[:fitted_count])
            self.design = remove_row_values(design, is_later[fitted_count:])
            self.landmarks = landmarks[subject[fitted_count:]]
        return resolver.resolve_follow_up(landmarks) if resolver else None


def _find_fitted_rows(fitted_scope: Scope, new_scope: Scope, ids: tuple[str, ...] | None) -> IntArray:
    """Return, for each new row, the index of a fitted row with the same `ids`, or -1."""
    if not ids:
        return np.full(len(new_scope), -1)
    fitted_ids, new_ids = (
        pd.DataFrame({column: scope.read_ids(column) for column in ids})
        for scope in (fitted_scope, new_scope)
    )
    distinct_ids = fitted_ids.drop_duplicates()
    return np.append(distinct_ids.index, -1)[find_id_indices(distinct_ids, new_ids)]


def _find_rows_with_unit_count(scope: Scope, table_name: str) -> BoolArray:
    """Return a mask of the rows with a non-missing count of the units of `table_name`."""
    has_count = np.ones(len(scope), bool)
    for column in scope.model.units[table_name].count_columns:
        has_count &= ~np.isnan(scope.read_numbers(column)) if scope.has_column(column) else False
    return has_count
