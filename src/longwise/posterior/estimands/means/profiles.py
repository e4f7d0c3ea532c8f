"""Covariate profiles: their defaults, the subjects' covariates that complete them, and their description."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray
from longwise.design.encoding.scope import format_count
from longwise.errors import ModelError
from longwise.formula.expressions import iterate_by_columns
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.means.imputed import add_imputed_indices, get_index_column

CovariateProfile = dict[str, Any]  # The values of the columns that are set.

AVERAGE_PREFIX = "averaged over the covariates of"
_SUBJECT_KEY = "subject index of the row"


def complete_profile(
    context: EstimandContext, profile: CovariateProfile, *, is_subject_average: bool
) -> CovariateProfile:
    """Return `profile` with the default time and, unless `is_subject_average`, the default arm."""
    role_columns = filter(None, (context.time, None if is_subject_average else context.arm))
    return {**{name: context.get_default(name) for name in role_columns}, **profile}


def list_id_columns(context: EstimandContext) -> list[str]:
    equations = context.design.encoder.equations.values()
    return list(
        dict.fromkeys(
            name
            for equation in equations
            for node in equation.iterate_variables()
            for name in iterate_by_columns(node)
        )
    )


def _select_subject_rows(context: EstimandContext, profiles: Sequence[CovariateProfile]) -> pd.DataFrame:
    """Return the covariates that `profiles` do not set, on the reference rows of each subject with a complete row."""
    unset_columns = [
        name
        for name in context.input_columns
        if not (
            context.get_source_table(name)
            or name in context.dependencies
            or all(name in profile for profile in profiles)
        )
    ]
    ids = {
        name: context.table.read_ids(name)
        for name in list_id_columns(context)
        if not context.get_source_table(name)
    }
    frame = pd.DataFrame(
        ids | {name: context.get_values(name) for name in unset_columns},
        index=range(len(context.subject_index)),
    )
    frame = add_imputed_indices(context, frame)
    is_complete = frame.notna().all(axis=1).to_numpy()
    momentary_columns = [name for name in unset_columns if name in context.momentary_columns]
    if not momentary_columns:
        return _select_initial_values(context, frame, is_complete)
    rows = frame[context.select_reference_rows(is_complete, is_momentary=True)]
    initial_columns = [
        name
        for name in unset_columns
        if name not in momentary_columns and not context.is_constant_within_subjects(name)
    ]
    if not initial_columns:
        return rows
    # Each row of the momentary covariates is paired with the subject's initial values of the others.
    initial_columns += [name for name in map(get_index_column, initial_columns) if name in frame]
    initial_rows = _select_initial_values(context, frame[initial_columns], is_complete)
    initial_rows.index = pd.Index(context.subject_index[initial_rows.index])
    rows = rows.drop(columns=initial_columns).assign(**{_SUBJECT_KEY: context.subject_index[rows.index]})
    return rows.join(initial_rows, on=_SUBJECT_KEY).drop(columns=_SUBJECT_KEY)


def _select_initial_values(
    context: EstimandContext, frame: pd.DataFrame, is_complete: BoolArray
) -> pd.DataFrame:
    """Return the initial rows of the subjects who have a row in `is_complete`, preferring those without a missing value.

    A value that is still missing becomes the subject's initial value of that column. The row's others are kept.
    """
    subject_index, select_rows = (
        context.subject_index,
        partial(context.select_reference_rows, is_momentary=False),
    )
    is_initial = select_rows(np.isin(subject_index, subject_index[select_rows(is_complete)]))
    is_usable = is_initial & frame.notna().all(axis=1).to_numpy()
    rows = frame[is_usable | (is_initial & ~np.isin(subject_index, subject_index[is_usable]))]
    for name in rows.columns[rows.isna().any()]:
        known = frame.loc[select_rows(frame[name].notna().to_numpy()), name]
        initial_values = known.groupby(subject_index[known.index]).first()
        rows[name] = rows[name].fillna(initial_values.loc[subject_index[rows.index]].set_axis(rows.index))
    return rows


def compute_subject_weights(
    context: EstimandContext,
    profiles: Sequence[CovariateProfile],
    excluded_subjects: Sequence[int],
    location: str,
    *,
    is_single_pattern: bool = False,
) -> tuple[pd.DataFrame, FloatArray]:
    """Return the distinct covariate patterns and their weights. Every subject has the same total weight.

    In a model without subjects, a row with the likelihood weight w represents w subjects.
    """
    frame = _select_subject_rows(context, profiles)
    if frame.columns.empty:
        return pd.DataFrame(index=[0]), np.ones(1)
    if not len(frame):
        raise ModelError(f"{location}: over: no row has all of {', '.join(frame)}. Set some of them in `at`.")
    if not (is_excluded := np.isin(context.subject_index[frame.index], excluded_subjects)).all():
        frame = frame[~is_excluded]
    if is_single_pattern:
        return frame.iloc[:1].reset_index(drop=True), np.ones(1)
    subject_index = context.subject_index[frame.index]
    weights = pd.Series(context.row_weights[frame.index], frame.index)
    if context.design.subject:
        weights /= np.bincount(subject_index, weights)[subject_index]
    totals = weights.groupby([frame[name] for name in sorted(frame)], observed=True).sum()
    return totals.index.to_frame(index=False), (totals / totals.sum()).to_numpy()


def format_fixed_values(
    context: EstimandContext,
    profiles: Sequence[CovariateProfile],
    columns: Sequence[str],
    *,
    is_subject_average: bool,
) -> str:
    """Format the values of the `columns` that are equal in all `profiles`, and describe any average over subjects."""
    profiles = [
        complete_profile(context, profile, is_subject_average=is_subject_average) for profile in profiles
    ]
    distinct_profiles = [dict(items) for items in {frozenset(profile.items()) for profile in profiles}]
    clauses = []
    for name in columns:
        values = {
            _get_fixed_value(context, profile, name, is_subject_average=is_subject_average)
            for profile in distinct_profiles
        }
        if len(values) == 1 and not pd.isna(value := values.pop()):
            clauses.append(context.format_assignment(name, value))
    if is_subject_average:
        frame = _select_subject_rows(context, profiles)
        included_count = len(np.unique(context.subject_index[frame.index]))
        incomplete_count = context.subject_index.max() + 1 - included_count
        text = f"{AVERAGE_PREFIX} {format_count(included_count, 'subject')}"
        names_by_rows: dict[str, list[str]] = {}
        for name in sorted(columns):
            if name in frame and not context.is_constant_within_subjects(name):
                names_by_rows.setdefault(context.describe_reference_rows(name), []).append(name)
        if descriptions := [f"{context.join_labels(names)} {rows}" for rows, names in names_by_rows.items()]:
            text += f" ({'; '.join(descriptions)})"
        clauses.append(text + f", without {incomplete_count:,} who lack a covariate" * bool(incomplete_count))
    return ", ".join(clauses)


def _get_fixed_value(
    context: EstimandContext, profile: CovariateProfile, name: str, *, is_subject_average: bool
) -> Any:
    """Return the value of column `name` in `profile`, or None if it differs between the subjects."""
    if name in profile or name not in context.dependencies:
        return profile.get(name, None if is_subject_average else context.get_default(name))
    dependency = context.dependencies[name]
    values = {
        determinant: _get_fixed_value(context, profile, determinant, is_subject_average=is_subject_average)
        for determinant in dependency.determinants
    }
    return None if any(value is None for value in values.values()) else dependency.evaluate(values)[0]
