"""Resolves which id columns identify a subject."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from longwise.arrays import IntArray
from longwise.design.roles.column_usage import ColumnUsage, get_slope_columns
from longwise.design.roles.names import is_subject_name, is_time_name, score_arm_name

type IdColumns = tuple[str, ...]


def resolve_subject(usage: ColumnUsage) -> tuple[IdColumns, str]:
    """Return the subject's id columns and the evidence. With no columns, the text is advice, or is empty."""
    model = usage.model
    if stated_ids := model.subject or next((rule.subject for rule in model.enrolled if rule.subject), ()):
        return stated_ids, "the `subject` key"
    preferred: dict[IdColumns, str] = {}
    for units in list(model.units.values())[:1]:
        preferred[units.within[:1]] = "the first `within` key"
    if usage.process:
        preferred.setdefault(
            _drop_occasions(usage.process.columns, usage), f"the group of {usage.process.kind}"
        )
    groups = sorted(_drop_occasions(group.columns, usage) for group in usage.groups)
    ids_by_column_set: dict[frozenset[str], IdColumns] = {}
    for ids in (*preferred, *groups):
        ids_by_column_set.setdefault(frozenset(ids), ids)
    candidates = list(ids_by_column_set.values())
    if len(candidates) < 2:
        return (candidates[0], preferred.get(candidates[0], "the only group")) if candidates else ((), "")
    return _select_subject(candidates, preferred, usage)


def _select_subject(
    candidates: list[IdColumns], preferred: dict[IdColumns, str], usage: ColumnUsage
) -> tuple[IdColumns, str]:
    level_indices = {ids: usage.get_level_index(ids) for ids in candidates}
    arms = [usage.model.arm] if usage.model.arm else list(filter(score_arm_name, usage.covariates))

    times = _find_possible_times(usage, arms)

    def is_named(ids: IdColumns) -> bool:
        """`site:patient` is named like a subject, but `patient:eye` beside `patient` is not."""
        outer = {column for other in level_indices if set(other) < set(ids) for column in other}
        return any(is_subject_name(column) for column in ids if column not in outer)

    def is_innermost(ids: IdColumns) -> bool:
        return not any(_is_nested(level_indices[other], level_indices[ids]) for other in candidates)

    innermost_reason = "the innermost group with several rows to a level"
    criteria: list[tuple[Callable[[IdColumns], bool], str]] = [
        (lambda ids: not all(map(is_time_name, ids)), innermost_reason),
        (is_named, "the group that is named like a subject"),
        (lambda ids: _count_levels(level_indices[ids]) < len(level_indices[ids]), innermost_reason),
        (lambda ids: any(usage.varies_within(time, level_indices[ids]) for time in times), innermost_reason),
        (is_innermost, innermost_reason),
        (preferred.__contains__, ""),
        (
            lambda ids: any(not usage.varies_within(arm, level_indices[ids]) for arm in arms),
            "the group that has one arm",
        ),
    ]
    for is_satisfied, reason in criteria:
        candidates = list(filter(is_satisfied, candidates)) or candidates
        if len(candidates) == 1:
            return candidates[0], preferred.get(candidates[0], reason)
    first = candidates[0]
    if first in preferred or all(
        _is_same_partition(level_indices[first], level_indices[ids]) for ids in candidates
    ):
        return first, preferred.get(first, innermost_reason)
    names = " and ".join(":".join(ids) for ids in candidates)
    example = ", ".join(f'"{column}"' for column in first)
    return (), f"the groups {names} are crossed. Name the subject's columns, as in subject = [{example}]."


def _get_stated_time(usage: ColumnUsage) -> str | None:
    return usage.model.time or (usage.process.time if usage.process else None)


def _find_possible_times(usage: ColumnUsage, arms: list[str]) -> set[str]:
    """Return the candidate time columns. A group within which none varies is an occasion, such as a sample."""
    if time := _get_stated_time(usage):
        return {time}
    times = set(filter(is_time_name, usage.covariates - usage.offsets))
    if times:  # the named column may be a subject's year of entry, beside an unnamed time
        times.update(*map(usage.find_interacting, arms), *map(get_slope_columns, usage.groups))
    return times


def _drop_occasions(ids: IdColumns, usage: ColumnUsage) -> IdColumns:
    """Remove occasion columns: `id:day` gives `id`. So does `id:x`, if `x` is a covariate and `id` is a group too."""

    def is_occasion(column: str) -> bool:
        if column == _get_stated_time(usage) or is_time_name(column):
            return True
        others = set(ids) - {column}
        return column in usage.covariates and any(set(group.columns) == others for group in usage.groups)

    return tuple(column for column in ids if not is_occasion(column)) or ids


def _count_levels(level_index: IntArray) -> int:
    return int(level_index.max(initial=-1)) + 1


def _count_outer_levels(inner: IntArray, outer: IntArray) -> IntArray:
    return pd.Series(outer).groupby(inner).nunique().to_numpy(np.int64)


def _is_nested(inner: IntArray, outer: IntArray) -> bool:
    """Whether most levels of `inner` lie in one level of `outer`: a few patients may change sites."""
    is_finer = _count_levels(inner) > _count_levels(outer)
    return is_finer and bool(np.mean(_count_outer_levels(inner, outer) == 1) > 0.5)


def _is_same_partition(first: IntArray, second: IntArray) -> bool:
    is_same_size = _count_levels(first) == _count_levels(second)
    return is_same_size and bool((_count_outer_levels(first, second) == 1).all())
