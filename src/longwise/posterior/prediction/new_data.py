"""Reads and encodes new data as the fitted data were, and matches its levels to the fitted levels of each group."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray, IntArray
from longwise.design import Design
from longwise.design.build import add_lags, build_design
from longwise.design.encoding.scope import Scope, is_date
from longwise.design.row_filter import filter_new_rows
from longwise.errors import ModelError, format_suggestion
from longwise.inference.density.tree import compute_series_indices
from longwise.model.processes.steps import accumulate_gaps
from longwise.model.structure import MAIN, Group
from longwise.posterior.prediction.column_types import convert_columns
from longwise.posterior.prediction.conditioning import NewStates
from longwise.posterior.result import PreparedModel
from longwise.spec.source import FileSource
from longwise.tables import Table, read_table
from longwise.tables.clean import get_column_setting
from longwise.tables.read import find_source_joins, inherit_parse_options, inherit_source_keys


@dataclass(frozen=True, eq=False)
class LevelMatch:
    """The fitted level of each level of a group in the new rows, or -1. A latent process also has `states`."""

    fitted_level: IntArray
    states: NewStates | None = None

    def select(self, levels: IntArray) -> LevelMatch:
        return LevelMatch(self.fitted_level[levels], self.states and self.states.select(levels))


def build_new_design(
    prepared_model: PreparedModel, data: Any, units: Mapping[str, Any]
) -> tuple[Design, dict[str, Table]]:
    """Return the design and the tables of the new `data`. A table that `units` lacks is taken as empty."""
    fitted = prepared_model.design
    for name in units.keys() - prepared_model.model.units.keys():
        raise ModelError(
            f"The model has no units '{name}'.{format_suggestion(name, prepared_model.model.units)}"
        )
    tables = {MAIN: _read_new_table(prepared_model, MAIN, data)}
    if not len(tables[MAIN]):
        raise ModelError(f"{tables[MAIN].name} has headers but no rows of data.")
    for name in prepared_model.model.units:
        empty_table = prepared_model.tables[name].take(np.empty(0, np.int64))
        tables[name] = _read_new_table(prepared_model, name, units[name]) if name in units else empty_table
    tables = add_lags(prepared_model.model, tables, prepared_model.tables[MAIN], fitted.roles)
    _check_levels(fitted, tables)
    return build_design(prepared_model.model, tables, read_outcomes=False, reference_design=fitted), tables


def _read_new_table(prepared_model: PreparedModel, table: str, data: Any) -> Table:
    """Read `data` with the fit's settings for cell values, but not with its settings for file layout."""
    model, fitted = prepared_model.model, prepared_model.design
    table_source = inherit_source_keys(model.units[table], model) if table else model
    keys: dict[str, Any] = {key: getattr(table_source, key) for key in ("missing", "decimal", "date_order")}
    keys |= {key: dict(getattr(table_source, key)) for key in ("missing_in", "recode", "types")}
    for column in fitted.used_columns[table]:
        for join in find_source_joins(table_source, prepared_model.tables[table], column):
            for key in "recode", "types":
                if setting := get_column_setting(getattr(join, key), column):
                    keys[key][column] = setting
            codes = (
                get_column_setting(by_column, column) or ()
                for by_column in (keys["missing_in"], join.missing_in)
            )
            keys["missing_in"][column] = tuple(chain(join.missing, *codes))
    name = f"the new data for '{table}'" if table else "the new data"
    name = name if hasattr(data, "columns") else str(data)
    new_table = read_table(data, FileSource(**keys), name)
    column_headers: dict[str, int | str] = {
        column: header
        for source in (model, *table_source.join.values(), table_source)
        for column, header in source.columns.items()
        if isinstance(header, str) and new_table.has_column(header)
    }
    if column_headers:
        new_table = read_table(data, FileSource(**keys, columns=column_headers), name)
    new_table = filter_new_rows(new_table, table_source.where, model, fitted.used_columns[table])
    covariates, ids = _list_columns_by_use(fitted)
    return convert_columns(
        inherit_parse_options(new_table, prepared_model.tables[table]),
        prepared_model.tables[table],
        covariates,
        ids,
    )


def _list_columns_by_use(fitted: Design) -> tuple[set[str], set[str]]:
    """Return the columns that the model reads as covariates, and those that it reads as ids."""
    groups, units = fitted.groups.values(), fitted.model.units
    times = {group.time for group in groups if group.time}
    types = {source.type for source in units.values() if source.type}
    residuals = (response.residual for response in fitted.responses if response.residual)
    group_ids = [
        *(column for group in groups for column in group.columns),
        *(column for residual in residuals for column in residual.columns),
    ]
    row_ids = (column for source in units.values() for column in source.within)
    return {*fitted.covariates, *times, *types}, {*fitted.roles.subject, *group_ids, *row_ids, *units}


def _has_text_levels(levels: tuple[Any, ...]) -> bool:
    return bool(levels) and isinstance(levels[0], str)


def _check_levels(fitted: Design, tables: Mapping[str, Table]) -> None:
    """Reject unknown text levels. In a comparison, a misspelt level would otherwise evaluate as not equal."""
    for name, covariate in fitted.covariates.items():
        table = tables[covariate.table]
        if not (_has_text_levels(covariate.levels) and table.has_column(name)):
            continue
        values, levels = table.read_covariate(name), covariate.levels
        if (is_unknown := (values.notna() & ~values.isin(levels)).to_numpy()).any():
            level = str(values.iloc[is_unknown.argmax()])
            hint = format_suggestion(level, levels) or f" Its levels are {', '.join(levels[:12])}."
            raise table.make_cell_error(
                int(is_unknown.argmax()), name, f"the fit has no level '{level}' of {name}.{hint}"
            )


def index_subjects(scope: Scope, ids: tuple[str, ...] | None) -> IntArray:
    """Return the subject index of each row. Without `ids`, each row is a separate subject."""
    return scope.factorize_ids(ids)[0] if ids else np.arange(len(scope))


def find_id_indices(reference_ids: pd.DataFrame, query_ids: pd.DataFrame) -> IntArray:
    """Return the row of `reference_ids` that equals each row of `query_ids`, or -1. Missing ids never match."""
    complete_rows = np.flatnonzero(reference_ids.notna().all(axis=1))
    reference_index, query_index = (
        pd.MultiIndex.from_frame(ids.astype(object)) for ids in (reference_ids.iloc[complete_rows], query_ids)
    )
    return np.append(complete_rows, -1)[reference_index.get_indexer(query_index)]


def match_levels(
    fitted: Design, design: Design, tables: Mapping[str, Table], name: str, *, use_fitted_levels: bool
) -> LevelMatch:
    """Match the levels of the group `name`. Unless `use_fitted_levels`, every level is new."""
    fitted_group, new_group = fitted.groups[name], design.groups[name]
    if use_fitted_levels and new_group is fitted_group:
        return LevelMatch(np.arange(len(fitted_group.labels)))
    if not fitted_group.is_process:
        return LevelMatch(
            find_id_indices(fitted_group.labels, new_group.labels)
            if use_fitted_levels
            else np.full(len(new_group.labels), -1)
        )
    scope, series_index = Scope(tables[MAIN], design.model), compute_series_indices(new_group)
    columns, fitted_starts = list(fitted_group.columns), np.flatnonzero(np.isinf(fitted_group.gap))
    fitted_series = (
        find_id_indices(fitted_group.labels.iloc[fitted_starts][columns], new_group.labels[columns])
        if use_fitted_levels
        else np.full(len(series_index), -1)
    )
    fitted_time, time = _read_state_times(fitted_group, scope), _read_state_times(new_group, scope)
    origin = np.where(
        fitted_series >= 0,
        fitted_time[fitted_starts[fitted_series]],
        time[np.isinf(new_group.gap)][series_index],
    )
    series_of_fitted = compute_series_indices(fitted_group)
    time, fitted_time = time - origin, fitted_time - fitted_time[fitted_starts][series_of_fitted]
    if fitted_group.has_discrete_time:
        # As in the fit, steps are counted from an adjacent state, so that calendar differences do not accumulate.
        previous_state, next_state = _find_adjacent_states(series_of_fitted, fitted_time, fitted_series, time)
        is_previous_nearer = time - fitted_time[previous_state] <= fitted_time[next_state] - time
        nearest = np.where(
            (next_state < 0) | (previous_state >= 0) & is_previous_nearer, previous_state, next_state
        )
        new_gap = np.where(np.isinf(new_group.gap), 0, np.diff(time, prepend=0))
        steps = _convert_to_steps(
            fitted_group, np.where(nearest >= 0, time - fitted_time[nearest], new_gap), scope, new_group
        )
        fitted_time = accumulate_gaps(fitted_group.gap)
        time = np.where(
            nearest >= 0,
            fitted_time[nearest] + steps,
            accumulate_gaps(np.where(np.isinf(new_group.gap), np.inf, steps)),
        )
    previous_state, next_state = _find_adjacent_states(series_of_fitted, fitted_time, fitted_series, time)
    time_since_previous = np.where(previous_state >= 0, time - fitted_time[previous_state], np.inf)
    time_until_next = np.where(next_state >= 0, fitted_time[next_state] - time, np.inf)
    return LevelMatch(
        np.where(time_since_previous == 0, previous_state, -1),
        NewStates(series_index, time, previous_state, next_state, time_since_previous, time_until_next),
    )


def _find_adjacent_states(
    fitted_series: IntArray, fitted_time: FloatArray, series: IntArray, time: FloatArray
) -> tuple[IntArray, IntArray]:
    """Return the last fitted state at or before each (`series`, `time`) and the first one after it, or -1."""
    # Fitted states are sorted by (series, time), so a binary search on that key finds the adjacent ones.
    ranks = np.unique(np.append(fitted_time, time), return_inverse=True)[1]
    keys = np.append(fitted_series, series) * len(ranks) + ranks
    next_state = np.searchsorted(keys[: len(fitted_time)], keys[len(fitted_time) :], side="right")
    state_series = np.append(fitted_series, -2)
    return (
        np.where(state_series[next_state - 1] == series, next_state - 1, -1),
        np.where(state_series[next_state] == series, next_state, -1),
    )


def _read_state_times(group: Group, scope: Scope) -> FloatArray:
    column = group.labels[group.time]
    if is_date(column) != is_date(scope.read_covariate(group.time)):
        raise scope.make_cell_error(
            0, group.time, f"the fit's times are {'dates' if is_date(column) else 'numbers'}"
        )
    return scope.convert_to_time_units(column, group.time) if is_date(column) else column.to_numpy(float)


def _convert_to_steps(fitted_group: Group, elapsed: FloatArray, scope: Scope, new_group: Group) -> FloatArray:
    date_unit = scope.model.time_unit if is_date(fitted_group.labels[fitted_group.time]) else None
    steps, is_whole = fitted_group.process.convert_to_steps(elapsed, fitted_group.step, date_unit)
    is_between_steps = ~is_whole
    if is_between_steps.any():
        reason = (
            f"{fitted_group.kind} moves in steps of {fitted_group.step:.15g}, and this time lies between two steps "
            f"from the subject's other visits. Move it to a step, or fit car1 in place of {fitted_group.kind}"
        )
        raise scope.make_cell_error(
            int(is_between_steps[new_group.level[MAIN]].argmax()), fitted_group.time, reason
        )
    return steps
