"""The baseline characteristics table: counts with percentages and means with sds, by arm.

Without a baseline, it describes each subject's first visit.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from longwise.design.encoding.levels import sort_levels
from longwise.design.encoding.scope import format_level, is_date, is_text
from longwise.design.roles.names import is_time_name
from longwise.errors import DataError, ModelError
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.results import DerivedResult, Priority, pivot_texts
from longwise.spec.quantities import BaselineSpec

_POOLED, _WITHHELD, _MISSING = "Rare levels, pooled", "Withheld", "Missing"
_SEVERAL_VALUES = "Several values"
_MAX_LEVELS = 30
_TIDY_COLUMNS = ["variable", "level", "group", "subjects", "n", "percent", "mean", "sd"]
BaselineRecord = dict[str, Any]


def list_default_columns(context: EstimandContext) -> list[str]:
    time_dependent_columns = context.find_dependent_columns(context.time) if context.time else {}
    excluded_columns = {
        context.time,
        *time_dependent_columns,
        *context.offset_columns,
        *context.lag_columns,
        *context.id_columns,
    }
    if context.design.roles.is_diary:  # The day, beep and hour describe the schedule, not the subjects.
        excluded_columns.update(
            name
            for name in filter(is_time_name, context.design.covariates)
            if not (context.get_source_table(name) or context.is_constant_within_subjects(name))
        )
    names = (
        name
        for name in context.design.covariates
        if not context.get_source_table(name) and name not in excluded_columns
    )
    has_initial_visit = context.visits.baseline is not None or context.design.roles.is_time_ordered
    return [name for name in names if has_initial_visit or context.is_constant_within_subjects(name)]


def build_baseline_result(context: EstimandContext, request: BaselineSpec, location: str) -> DerivedResult:
    group_column, min_cell_size = request.by or context.arm, request.smallest_cell
    names = list(dict.fromkeys(request.columns)) or [
        name for name in list_default_columns(context) if name != group_column
    ]
    subject_count = int(context.subject_index.max()) + 1
    group_masks = (
        build_group_masks(
            context, group_column, _read_column(context, group_column, f"{location}: by"), min_cell_size
        )
        if group_column
        else {}
    )
    is_split = bool(group_masks)
    group_masks[f"Total (n={subject_count:,})"] = np.ones(subject_count, bool)
    records: list[BaselineRecord] = []
    for name in names:
        values = _read_column(context, name, f"{location}: columns")
        is_categorical = context.is_factor(name) or context.is_indicator(name)
        column_records = (
            _tabulate_counts(context, name, values, group_masks, min_cell_size)
            if is_categorical
            else _tabulate_means(values, group_masks, min_cell_size)
        )
        heading = f"{context.get_label(name)}, {'n (%)' if is_categorical else 'mean (sd)'}"
        records += [
            {"variable": name, "heading": heading} | record
            for record in (*column_records, *_tabulate_missing(values, group_masks))
        ]
    table = pd.DataFrame(records, columns=[*_TIDY_COLUMNS, "heading", "text"])
    wide = pivot_texts(
        [table["heading"].tolist(), table["level"].tolist()], table["group"].tolist(), table["text"].tolist()
    )
    caption = (
        f"The {subject_count:,} subjects {context.visits.describe_initial_rows()}"
        + f", by {context.get_label(group_column or '')}" * is_split
        + "."
    )
    if group_column and not is_split:
        caption += f" They are not split by {context.get_label(group_column)}, which has too small a group or too many."
    if table["level"].isin([_POOLED, _WITHHELD]).any() or (table["text"] == _WITHHELD).any():
        caption += f" Cells of fewer than {min_cell_size} subjects are pooled or withheld."
    title = request.title or "Baseline characteristics"
    return DerivedResult("", title, caption, table[_TIDY_COLUMNS], wide, priority=Priority.DATA_DESCRIPTION)


def _read_column(context: EstimandContext, name: str, location: str) -> pd.Series:
    """Return one value per subject. Several rows at one visit give their mean, or `_SEVERAL_VALUES` for a factor."""
    if not context.table.has_column(name):
        raise ModelError(f"{location}: {context.table.make_missing_column_error(name)}")
    if name in context.id_columns:
        raise ModelError(f"{location}: '{name}' identifies the subjects, so it cannot be in this table.")
    try:
        values = context.table.read_covariate(name).reset_index(drop=True)
        if context.imputations:  # The table describes the observed values only.
            values = values.mask(context.find_imputed_rows(name))
    except DataError as error:
        raise DataError(f"{location}: {error}") from None
    is_eligible = np.ones(len(values), bool)
    if context.is_constant_within_subjects(name):
        is_eligible = values.notna().to_numpy()
    elif context.time and context.visits.baseline is not None and not context.is_continuous(context.time):
        is_eligible = context.visits.time_since_baseline <= 0  # Exclude values recorded after the baseline.
    is_selected = context.visits.select_initial_rows(is_eligible)
    grouped = values[is_selected].groupby(context.subject_index[is_selected])
    result, is_mixed = grouped.first(), grouped.nunique() > 1
    if is_mixed.any() and (context.is_factor(name) or context.is_indicator(name)):
        names = result.astype(object).map(format_level, na_action="ignore")
        result = names.mask(is_mixed, _SEVERAL_VALUES).astype("category")
    elif is_mixed.any():
        result = grouped.mean()
    if is_text(result):
        order = sort_levels(list(result.cat.categories), context.model.levels.get(name, ()))
        result = result.cat.reorder_categories(order)
    return result.reindex(range(context.subject_index.max() + 1))


def build_group_masks(
    context: EstimandContext, group_column: str, values: pd.Series, min_cell_size: int
) -> dict[str, np.ndarray]:
    """Return a mask over the subjects for each level of `group_column`, keyed by its column header.

    The result is empty if there are more than `_MAX_LEVELS` levels or a group is smaller than
    `min_cell_size`.
    """
    levels = values.dropna().drop_duplicates().sort_values()
    if len(levels) > _MAX_LEVELS:
        return {}
    masks = {context.format_full_label(group_column, level): (values == level).to_numpy() for level in levels}
    if values.isna().any():
        masks[f"{context.get_label(group_column)} missing"] = values.isna().to_numpy()
    if min(mask.sum() for mask in masks.values()) < min_cell_size:
        return {}
    return {f"{label} (n={mask.sum():,})": mask for label, mask in masks.items()}


def _make_count_record(
    level: str, group: str, is_member: np.ndarray, count: int, non_missing_count: int
) -> BaselineRecord:
    percent = 100 * count / non_missing_count if non_missing_count else np.nan
    text = f"{count:,} ({percent:.1f})" if non_missing_count else f"{count:,}"
    return {
        "level": level,
        "group": group,
        "subjects": is_member.sum(),
        "n": count,
        "percent": percent,
        "text": text,
    }


def _tabulate_counts(
    context: EstimandContext,
    name: str,
    values: pd.Series,
    group_masks: dict[str, np.ndarray],
    min_cell_size: int,
) -> Iterator[BaselineRecord]:
    counts = pd.DataFrame(
        {group: values[is_member].value_counts() for group, is_member in group_masks.items()}
    )
    counts = counts.fillna(0).astype(int).sort_index().loc[lambda frame: frame.sum(axis=1) > 0]
    non_missing_counts = counts.sum()
    retained_counts, pooled_counts = pool_rare_levels(counts, min_cell_size)
    if retained_counts.empty:
        yield from ({"level": _WITHHELD, "group": group, "text": ""} for group in group_masks)
        return
    reference = getattr(context.design.covariates.get(name), "reference", None)
    levels = [
        (context.format_level_label(name, level), retained_counts.loc[level])
        for level in sorted(retained_counts.index, key=lambda level: level != reference)
    ]
    if not context.is_factor(name) and 1.0 in retained_counts.index and not pooled_counts.any():
        levels = [(context.model.labels.get(f"{name}[1]", ""), retained_counts.loc[1.0])]
    for level, level_counts in [*levels, *[(_POOLED, pooled_counts)] * int(pooled_counts.any())]:
        yield from (
            _make_count_record(level, group, is_member, level_counts[group], non_missing_counts[group])
            for group, is_member in group_masks.items()
        )


def pool_rare_levels(counts: pd.DataFrame, min_cell_size: int) -> tuple[pd.DataFrame, pd.Series]:
    """Return the counts of the retained levels, and the summed counts of the pooled levels.

    Levels with a cell below `min_cell_size` are pooled. The next rarest levels are added until no pooled cell
    is below it either, so that no small cell can be recovered by subtraction.
    """

    def is_small(cell_counts: pd.DataFrame | pd.Series) -> np.ndarray:
        return ((cell_counts > 0) & (cell_counts < min_cell_size)).to_numpy().any(axis=-1)

    totals = counts.iloc[:, -1]
    is_rare = is_small(counts) | (totals.rank(method="first", ascending=False) > _MAX_LEVELS).to_numpy()
    while not is_rare.all() and is_small(counts[is_rare].sum()):
        is_rare[np.where(is_rare, np.inf, totals).argmin()] = True
    return counts[~is_rare], counts[is_rare].sum()


def _tabulate_means(
    values: pd.Series, group_masks: dict[str, np.ndarray], min_cell_size: int
) -> Iterator[BaselineRecord]:
    # A small group's mean could be derived from the total and the other groups, so then only the total is
    # shown.
    has_small_group = any(0 < values[is_member].count() < min_cell_size for is_member in group_masks.values())
    for group, is_member in group_masks.items():
        group_values = values[is_member].dropna()
        record: BaselineRecord = {
            "level": "",
            "group": group,
            "subjects": is_member.sum(),
            "n": len(group_values),
        }
        if len(group_values) < min_cell_size or (has_small_group and not is_member.all()):
            yield record | {"text": _WITHHELD * bool(len(group_values))}
        elif is_date(group_values):
            yield record | {
                "text": f"{group_values.mean():%Y-%m-%d} ({group_values.std() / pd.Timedelta(days=1):.1f} days)"
            }
        else:
            format_spec = ".3g" if 0 < group_values.std() < 0.1 else ",.2f"
            yield record | {
                "mean": group_values.mean(),
                "sd": group_values.std(),
                "text": f"{group_values.mean():{format_spec}} ({group_values.std():{format_spec}})",
            }


def _tabulate_missing(values: pd.Series, group_masks: dict[str, np.ndarray]) -> Iterator[BaselineRecord]:
    for group, is_member in group_masks.items() if values.hasnans else ():
        yield _make_count_record(_MISSING, group, is_member, int(values[is_member].isna().sum()), 0)
