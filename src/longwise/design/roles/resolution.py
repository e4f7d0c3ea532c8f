"""Resolves the roles from a model and its data. The order of terms and rows is never evidence."""

import json
import math
from collections.abc import Collection, Mapping, Sequence

import pandas as pd

from longwise.arrays import IntArray
from longwise.design.encoding.levels import find_level, format_key, sort_levels
from longwise.design.encoding.scope import Scope, format_level, is_date, is_text, parse_date
from longwise.design.roles.column_usage import ColumnUsage, get_slope_columns
from longwise.design.roles.diary import is_diary
from longwise.design.roles.names import has_time_word, is_centred_name, is_time_name, score_arm_name
from longwise.design.roles.roles import Roles
from longwise.design.roles.subject import resolve_subject
from longwise.design.roles.visit_labels import find_baseline_label, sort_visit_labels
from longwise.spec.equations import Equation

MAX_NUMERIC_GROUP_LEVELS = 6  # a numeric covariate with more distinct values is continuous
_MAX_EXAMPLE_LEVELS = 12


def resolve_roles(equations: Sequence[Equation], scopes: Mapping[str, Scope]) -> Roles:
    """`scopes` has the main table under `MAIN`. The tables of units are optional."""
    usage, evidence = ColumnUsage(equations, scopes), {}
    subject, evidence["subject"] = resolve_subject(usage)
    subject_index = usage.get_level_index(subject)
    factors = [
        column
        for column in sorted(usage.covariates - usage.offsets - set(subject[-1:]) - {usage.model.time or ""})
        if _is_subject_factor(column, usage, subject_index)
    ]
    arms = (
        [usage.model.arm]
        if usage.model.arm
        else _select_maxima({name: score_arm_name(name) for name in factors})
    )
    # In a crossover trial `group` is the sequence, and the column that is named like an arm varies within subjects.
    has_varying_arm = any(score_arm_name(name) > 1 for name in usage.covariates.difference(factors))
    if has_varying_arm and not usage.model.arm:
        arms = [name for name in arms if score_arm_name(name) > 1]
    time, evidence["time"] = _resolve_time(usage, subject, subject_index, arms, factors)
    interacting_columns = [column for column in factors if column in usage.find_interacting(time)]
    arm, evidence["arm"] = _resolve_arm(usage, arms, interacting_columns)
    groups = tuple(column for column in interacting_columns if column != arm)
    if groups:
        evidence["groups"] = f"constant within subjects, and in an interaction with {time}"
    visit_order, baseline = None, None
    values = usage.read_values(time) if time else None
    if time and values is not None:
        if is_text(values):
            visit_order, evidence["visit_order"] = _resolve_visit_order(usage, time, values)
        baseline, evidence["baseline"] = _resolve_baseline(usage, time, values)
        if baseline is None and (arm or groups):
            evidence["baseline"] = (
                f"{time} has no value that marks one, such as 0 or 'baseline', so no change from baseline is "
                f"compared. If the data include one, add profile.{format_key(time)} = VALUE."
            )
    is_time_ordered = values is not None and (visit_order is not None or not is_text(values))
    evidence = {role: reason for role, reason in evidence.items() if reason}
    has_diary = bool(subject and time and values is not None and is_diary(usage, time, values, subject_index))
    return Roles(subject, time, visit_order, is_time_ordered, baseline, arm, groups, evidence, has_diary)


def _select_maxima(scores: Mapping[str, int]) -> list[str]:
    """Return the columns with the highest score, if that score is positive."""
    return [column for column, score in scores.items() if score == max(*scores.values(), 1)]


def _is_subject_factor(column: str, usage: ColumnUsage, subject_index: IntArray) -> bool:
    values = usage.read_values(column)
    if values is None or usage.varies_within(column, subject_index):
        return False
    subject_counts = pd.Series(subject_index).groupby(values, observed=True).nunique()
    is_discrete = usage.is_factor(column) or len(subject_counts) <= MAX_NUMERIC_GROUP_LEVELS
    return is_discrete and (subject_counts > 1).sum() >= 2


def _resolve_arm(
    usage: ColumnUsage, arms: list[str], interacting_columns: list[str]
) -> tuple[str | None, str]:
    if usage.model.arm:
        return usage.model.arm, "the `arm` key"
    arms = [column for column in arms if column in interacting_columns] or arms
    if len(arms) == 1:
        return arms[0], "constant within subjects, and named like an arm"
    if arms:
        return None, f'it could be {" or ".join(arms)}. Name it, as in arm = "{arms[0]}".'
    if interacting_columns:
        return None, (
            f"the levels of {' and '.join(interacting_columns)} are compared as groups. If they are treatments, add "
            f'arm = "{interacting_columns[0]}".'
        )
    return None, ""


def _resolve_time(
    usage: ColumnUsage,
    subject: tuple[str, ...],
    subject_index: IntArray,
    arms: Collection[str],
    factors: Collection[str],
) -> tuple[str | None, str]:
    if usage.model.time:
        return usage.model.time, "the `time` key"
    arm_interactions = {column for arm in arms for column in usage.find_interacting(arm)}
    if usage.process and not _is_restarted_by_trial_time(usage, subject, arm_interactions):
        return usage.process.time, f"the time of {usage.process.kind}"
    varying_columns = _find_time_candidates(usage, subject_index)
    named_times = list(filter(is_time_name, varying_columns))
    subject_groups = (group for group in usage.groups if set(group.columns) == set(subject))
    slope_columns = {column for group in subject_groups for column in get_slope_columns(group)}
    structural_columns = [column for column in varying_columns if column in arm_interactions | slope_columns]
    candidates = [column for column in structural_columns if column in named_times]
    if len(candidates) > 1:  # as in visit * arm + (1 + week | id)
        candidates = [column for column in candidates if column in arm_interactions] or candidates
    if not candidates:
        # A column that is not monotone in the named time, such as a stress score, is not a time.
        monotone_columns = [
            column
            for column in structural_columns
            if all(
                _is_monotone(usage, column, time, subject_index)
                or _is_occasion_counter(usage, column, time, subject_index)
                for time in named_times
            )
        ]
        candidates = monotone_columns or sorted({*named_times, *filter(has_time_word, structural_columns)})
    if len(candidates) == 1:
        (time,) = candidates
        reason = "is named like a time" if time not in structural_columns else "has a subject slope"
        return (
            time,
            f"varies within subjects, and {'interacts with the arm' if time in arm_interactions else reason}",
        )
    if candidates:
        return None, f'it could be {" or ".join(candidates)}. Name it, as in time = "{candidates[0]}".'
    factor_interactions = {column for factor in factors for column in usage.find_interacting(factor)}
    if varying_columns := [column for column in varying_columns if column in factor_interactions] or (
        varying_columns if arms else []
    ):
        return (
            None,
            f'if one of the columns that vary within subjects is the time, add it: time = "{varying_columns[0]}".',
        )
    return None, ""


def _is_restarted_by_trial_time(
    usage: ColumnUsage, subject: tuple[str, ...], arm_interactions: set[str]
) -> bool:
    """Whether the series restart with the only time that interacts with the arm, as in `var1(beep | id:day)`."""
    process = usage.process
    if process is None or process.kind not in ("ar1", "car1", "var1") or process.time in arm_interactions:
        return False
    times = set(filter(is_time_name, arm_interactions))
    return len(times) == 1 and times <= set(process.columns) - set(subject)


def _is_occasion_counter(usage: ColumnUsage, column: str, time: str, subject_index: IntArray) -> bool:
    """Whether `column` numbers all occasions of a shared schedule, over which `time` restarts, as a beep does."""
    frame = pd.DataFrame(
        {"subject": subject_index, "value": usage.read_values(column), "time": usage.read_values(time)}
    ).dropna()
    schedule = frame[["value", "time"]].drop_duplicates()
    return bool(
        not usage.is_factor(column)
        and not frame.duplicated(["subject", "value"]).any()
        and schedule["value"].is_unique
        and 2 * schedule["time"].nunique() <= len(schedule) <= len(frame) / 2
        and frame.duplicated(["subject", "time"]).any()
    )


def _find_time_candidates(usage: ColumnUsage, subject_index: IntArray) -> list[str]:
    ids = {column for group in usage.groups for column in group.columns}
    ids.update(column for units in usage.model.units.values() for column in units.within)
    candidates = []
    for column in sorted((usage.covariates | ids) - usage.offsets):
        values = usage.read_values(column)
        if values is None or score_arm_name(column) or column == usage.model.arm:
            continue
        if is_date(values) and usage.model.time_unit is None:
            continue
        if column not in usage.covariates and not (
            is_time_name(column) and (not is_text(values) or _resolve_visit_order(usage, column, values)[0])
        ):
            continue
        if usage.varies_within(column, subject_index):
            candidates.append(column)
    return candidates


def _is_monotone(usage: ColumnUsage, column: str, time: str, subject_index: IntArray) -> bool:
    """Whether `column` increases with `time` within every subject."""
    frame = pd.DataFrame({"subject": subject_index})
    for key, name in ("time", time), ("value", column):
        values = usage.read_values(name)
        assert values is not None
        if is_text(values):
            order = _resolve_visit_order(usage, name, values)[0]
            if order is None:
                return False
            values = values.astype(object).map({label: index for index, label in enumerate(order)})
        frame[key] = values.rank(method="dense")
    frame = frame.dropna().drop_duplicates().sort_values(["subject", "time", "value"])
    return bool((frame.groupby("subject")["value"].diff().dropna() > 0).all())


def _resolve_visit_order(
    usage: ColumnUsage, time: str, values: pd.Series
) -> tuple[tuple[str, ...] | None, str]:
    labels = tuple(map(format_level, values.cat.categories))
    if time in usage.model.levels:
        return sort_levels(labels, usage.model.levels[time]), "[levels]"
    cells = usage.get_table(time).get_column(time)
    # Codes and ordered categoricals rank the levels. A plain list of levels may be in order of appearance,
    # or start with a reference level, so the labels take precedence.
    is_ranked = cells.is_ordered or bool((cells.has_value == cells.is_present).all())
    # pandas, R and Stata declare the alphabetical order by default, so that order is no evidence.
    is_alphabetical = list(labels) in (sorted(labels), sorted(labels, key=str.casefold))
    if is_ranked and not is_alphabetical:
        return labels, "declared in the data"
    if order := sort_visit_labels(labels):
        return order, "from the labels"
    if cells.is_ordered or (cells.levels is not None and not is_alphabetical):
        return labels, "declared in the data"
    example = (
        json.dumps(sorted(labels), ensure_ascii=False) if len(labels) <= _MAX_EXAMPLE_LEVELS else "[...]"
    )
    return None, (
        f"the labels of {time} do not determine one. Add levels.{format_key(time)} = {example}, rearranged "
        "from the earliest to the latest."
    )


def _resolve_baseline(usage: ColumnUsage, time: str, values: pd.Series) -> tuple[float | str | None, str]:
    if time in usage.model.profile:
        baseline = _parse_time_value(usage.model.profile[time], values)
        return baseline, "" if baseline is None else "[profile]"
    if is_text(values):
        label = find_baseline_label(list(map(format_level, values.cat.categories)))
        return label, "from its label" if label else ""
    has_time_zero = not is_date(values) and not is_centred_name(time) and (values == 0).any()
    return (0.0, "time 0") if has_time_zero else (None, "")


def _parse_time_value(value: object, values: pd.Series) -> float | str | None:
    """Parse `value` as the type of `values`. Return None if it is invalid, which `[profile]` validation reports."""
    if is_text(values):
        return find_level(value, list(map(format_level, values.cat.categories)))
    try:
        if is_date(values):
            return parse_date(str(value), values).isoformat().removesuffix("T00:00:00")
        number = float(value if isinstance(value, int | float) else str(value))
    except ValueError:
        return None
    return number if math.isfinite(number) else None
