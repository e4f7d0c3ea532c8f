"""Builds the levels of each group: its ids, the states of a latent process, or units."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd

from longwise import limits
from longwise.arrays import FloatArray, IntArray
from longwise.design.effects import EffectStructure
from longwise.design.encoding.scope import Scope, is_date
from longwise.design.encoding.variables import Variables
from longwise.design.outcomes import OutcomeData
from longwise.design.units import UnitScope
from longwise.errors import DataError, LimitError
from longwise.formula import GroupTerm
from longwise.model.processes.steps import compute_common_step
from longwise.model.structure import MAIN, Group

_NO_LABELS = pd.DataFrame()


def build_groups(
    effects: Mapping[str, EffectStructure],
    outcomes: Sequence[OutcomeData],
    tables: Mapping[str, Variables],
    warnings: list[str],
    *,
    check_identifiability: bool,
) -> dict[str, Group]:
    scopes = {table: variables.evaluator.scope for table, variables in tables.items()}
    groups: dict[str, Group] = {}
    capacity = limits.MAX_LATENT_EFFECTS
    for name, (group_effects, blocks) in effects.items():
        term, group_outcomes = _find_term_and_outcomes(name, outcomes)
        source_table = _get_source_table(term, group_outcomes)
        scope = scopes[source_table]
        template = Group(
            name,
            term.kind,
            group_effects,
            blocks,
            _NO_LABELS,
            {},
            columns=term.columns,
            time=term.time,
            by=term.by,
        )
        if source_table in term.columns:
            _check_capacity(capacity - len(group_effects) * int(scope.size.sum()), scope)
            group = _build_unit_group(template, term, scope, groups)
        elif term.kind == "group":
            group = _build_plain_group(template, scope, source_table)
        else:
            group = _build_process_group(template, term, tables[MAIN], warnings)
        if source_table == MAIN:
            group.level.update(
                {
                    table: group.level[MAIN][table_scope.row[table_scope.size > 0]]
                    for table, table_scope in scopes.items()
                }
            )
        capacity -= len(group_effects) * len(group.labels)
        _check_capacity(capacity, scope)
        if check_identifiability:
            _check_levels(group, term, group_outcomes)
        groups[name] = group
    return groups


def _find_term_and_outcomes(
    name: str, outcomes: Sequence[OutcomeData]
) -> tuple[GroupTerm, list[OutcomeData]]:
    term = next(
        group for outcome in outcomes for group in outcome.equation.iterate_groups() if group.name == name
    )
    return term, [
        outcome
        for outcome in outcomes
        if any(
            group.kind == term.kind and {*group.columns} == {*term.columns}
            for group in outcome.equation.iterate_groups()
        )
    ]


def _get_source_table(term: GroupTerm, group_outcomes: Sequence[OutcomeData]) -> str:
    """Return the name of the table that has the group's columns."""
    columns = (*term.columns, *filter(None, [term.time]))
    source_tables = {
        MAIN if all(map(outcome.scope.is_inherited, columns)) else outcome.table for outcome in group_outcomes
    }
    if len(source_tables) > 1 or (term.kind != "group" and source_tables != {MAIN}):
        raise term.node.make_error(
            "this needs columns of the main table, since it is a latent process or is used by outcomes "
            "of different tables. Move them there, or rename those of the units."
        )
    return source_tables.pop()


def _check_capacity(capacity: int, scope: Scope) -> None:
    if capacity < 0:
        raise LimitError(
            f"{scope.model.origin}: with {scope.table.name}, the groups' levels times their effects are "
            f"past the limit of {limits.MAX_LATENT_EFFECTS:,} latent effects. Check the counts of units, or use "
            "fewer effects."
        )


def _build_labels(scope: Scope, columns: Sequence[str], records: IntArray) -> pd.DataFrame:
    ids_by_column = {column: cast("pd.Categorical", scope.read_ids(column).array) for column in columns}
    return pd.DataFrame(
        {
            column: ids.categories.array.take(ids.codes[records], allow_fill=True)
            for column, ids in ids_by_column.items()
        },
        copy=False,
    )


def _build_plain_group(group: Group, scope: Scope, source_table: str) -> Group:
    if isinstance(scope, UnitScope):
        scope.require_unlisted(group.columns, f"the group {group.name}")
    first_records, level_index = np.unique(scope.factorize_ids(group.columns)[0][scope.size > 0], True, True)[
        1:
    ]
    return replace(
        group, labels=_build_labels(scope, group.columns, first_records), level={source_table: level_index}
    )


def _build_unit_group(group: Group, term: GroupTerm, scope: Scope, others: Mapping[str, Group]) -> Group:
    assert isinstance(scope, UnitScope)
    for other in others.values():
        if other.kind == "units" and scope.name in other.level:
            raise term.node.make_error(
                f"this is the group {other.name} again: each {scope.name} is its own level of both."
            )
    for column in group.columns:
        scope.read_ids(column)
    columns, size = (*scope.keys.within, scope.name), scope.size[scope.size > 0]
    labels = _build_labels(scope, columns, np.repeat(np.arange(len(size)), size))
    return replace(
        group, kind="units", labels=labels, level={scope.name: np.cumsum(size) - size}, columns=columns
    )


def _build_process_group(group: Group, term: GroupTerm, variables: Variables, warnings: list[str]) -> Group:
    scope = variables.evaluator.scope
    time, series_index = variables.evaluator.read_column(term.time), scope.factorize_ids(term.columns)[0]
    if np.isnan(time).any():
        reason = f"a time of {group.name} cannot be missing. Fill it in, or remove the row"
        raise scope.make_cell_error(int(np.isnan(time).argmax()), term.time, reason)
    distinct_times, time_index = np.unique(time, return_inverse=True)
    _, first_rows, level_index = np.unique(
        series_index * len(distinct_times) + time_index, return_index=True, return_inverse=True
    )
    gap = np.where(
        np.diff(series_index[first_rows], prepend=-1) > 0, np.inf, np.diff(time[first_rows], prepend=0)
    )
    labels = _build_labels(scope, term.columns, first_rows).assign(
        **{term.time: scope.read_covariate(term.time).take(first_rows).array}
    )
    unit = f" {scope.model.time_unit}" if is_date(scope.read_covariate(term.time)) else ""
    step = 1.0
    if group.has_discrete_time:
        gap = _round_gaps(gap, time[first_rows], first_rows, group, scope)
        step = compute_common_step(gap)
        warnings.append(f"{group.kind}: one step is {step:.15g}{unit} of {term.time}.")
    elif unit:
        warnings.append(f"{group.name}: {term.time} is measured in{unit}.")
    if len(first_rows) < len(level_index) and not group.is_residual_process:
        shared_count = np.count_nonzero(np.bincount(level_index)[level_index] > 1)
        series_name = ":".join(term.columns)
        warnings.append(
            f"{group.name}: {shared_count:,} of {len(level_index):,} rows share a state with another row, since they "
            f"have the same {series_name} and {term.time}; there are {len(first_rows):,} states. If {term.time} "
            f"restarts within {series_name}, add the column that separates the series, as in "
            f"{group.name}({term.time} | {series_name}:day)."
        )
    return replace(group, labels=labels, level={MAIN: level_index}, gap=gap / step, step=step)


def _round_gaps(gap: FloatArray, time: FloatArray, rows: IntArray, group: Group, scope: Scope) -> FloatArray:
    """Return `gap` rounded to integers. Numeric times must be integers; for dates, only the gaps must be."""
    has_dates = is_date(scope.read_covariate(group.time))
    values = np.nan_to_num(gap, posinf=0) if has_dates else time
    is_whole = group.process.convert_to_steps(values, 1.0, scope.model.time_unit if has_dates else None)[1]
    is_invalid = ~is_whole | (gap < 0.5)
    if is_invalid.any():
        requirement = (
            f"a whole number of {scope.model.time_unit} between visits" if has_dates else "whole-number times"
        )
        reason = f"{group.kind} needs {requirement}. For irregular times write car1 in its place"
        raise scope.make_cell_error(int(rows[is_invalid].min()), group.time, reason)
    return np.round(gap)


def _check_levels(group: Group, term: GroupTerm, group_outcomes: Sequence[OutcomeData]) -> None:
    table = group_outcomes[0].scope.table.name
    if group.is_process and np.isinf(group.gap).all():
        raise DataError(
            f"{term.node.token.location}: in {table} no {':'.join(term.columns)} has two values of "
            f"{term.time}, so {term.node.label} has no autocorrelation to estimate. Check those columns, or "
            "remove the term."
        )
    levels = np.concatenate(
        [group.level[outcome.table][np.flatnonzero(outcome.is_informative)] for outcome in group_outcomes]
    )
    if len(np.unique(levels)) < 2:
        raise DataError(
            f"{term.node.token.location}: the group '{group.name}' has only one level among the rows of "
            f"{table} that have values, so its variance cannot be estimated. Check its column, or remove "
            "the term."
        )
