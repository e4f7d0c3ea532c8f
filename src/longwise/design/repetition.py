"""Rejects data in which one observation, or one id, would be counted more than once."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from longwise.arrays import IntArray
from longwise.design.encoding.levels import format_key
from longwise.design.encoding.scope import Scope, format_count
from longwise.design.outcomes import OutcomeData
from longwise.design.roles.names import is_time_name
from longwise.design.roles.roles import Roles
from longwise.errors import DataError
from longwise.model.structure import MAIN, Group

# A subject-constant outcome is rejected if its probability under independent values is below this.
_MAX_COINCIDENCE_PROBABILITY = 1e-4
_LEADING_ZEROS = re.compile(r"(?<![\d.,])0+(?=\d)")


def check_outcome_varies(outcome: OutcomeData, main: Scope, subject: tuple[str, ...]) -> None:
    """Reject an outcome that is constant within every subject."""
    is_observed = outcome.is_included & ~np.isnan(outcome.y)
    if not subject or not is_observed.any():
        return
    subject_index = main.factorize_ids(subject)[0][outcome.scope.row[is_observed]]
    y, subject_values = outcome.y[is_observed], np.zeros(subject_index.max() + 1)
    subject_values[subject_index] = y
    if (subject_values[subject_index] != y).any():
        return
    summary = pd.Series(y).groupby(subject_index).agg(["min", "size"])
    frequency = summary["min"].map(summary["min"].value_counts(normalize=True))
    if ((summary["size"] - 1) * np.log(frequency)).sum() < np.log(_MAX_COINCIDENCE_PROBABILITY):
        raise DataError(
            f"{outcome.scope.table.name}: the outcome '{outcome.equation.name}' is constant within every level "
            f"of '{':'.join(subject)}', so {format_count(len(summary), 'observation')} would be counted as "
            f"{is_observed.sum():,}. If it was measured once, keep it in one row of each subject and leave "
            "the others empty."
        )


def strip_leading_zeros(identifier: str) -> str:
    """Remove the leading zeros of each number in `identifier`: `007` gives `7`, and `S-01` gives `S-1`."""
    return _LEADING_ZEROS.sub("", identifier)


def check_leading_zeros(main: Scope, roles: Roles, groups: Iterable[Group]) -> None:
    """Reject ids such as `011` and `11`, unless the data show that they are distinct."""
    id_sets = [roles.subject, *(group.columns for group in groups if MAIN in group.level)]
    for id_columns in dict.fromkeys(filter(None, id_sets)):
        for column in id_columns:
            if main.table.get_column(column).parse_options.type != "exact":
                _check_id_column(main, roles, id_columns, column)


def _check_id_column(main: Scope, roles: Roles, id_columns: tuple[str, ...], column: str) -> None:
    ids = main.read_ids(column)
    if len(set(map(strip_leading_zeros, ids.cat.categories.tolist()))) == len(ids.cat.categories):
        return
    stripped = ids.astype(object).map(strip_leading_zeros)
    other_id_index = main.factorize_ids(tuple(name for name in id_columns if name != column))[0]
    rows = pd.DataFrame(
        {"id": ids.astype(object), "merged": stripped.groupby([stripped, other_id_index]).ngroup()}
    )
    is_ambiguous = rows.groupby("merged")["id"].transform("nunique") > 1
    occasion = _get_occasion_index(main, roles, id_columns)
    if occasion is None:
        is_distinct = _has_too_many_rows(rows["merged"], is_ambiguous)
    else:
        is_concurrent = rows.groupby(["merged", occasion])["id"].transform("nunique") > 1
        is_distinct = is_concurrent.groupby(rows["merged"]).transform("any")
    if roles.subject and column not in roles.subject:  # one subject at both site `01` and site `1`
        is_shared = (
            rows.groupby(["merged", main.factorize_ids(roles.subject)[0]])["id"].transform("nunique") > 1
        )
        is_distinct &= ~is_shared.groupby(rows["merged"]).transform("any")
    ambiguous_rows = rows[is_ambiguous & ~is_distinct]
    if len(ambiguous_rows):
        pair = ambiguous_rows[ambiguous_rows["merged"] == ambiguous_rows["merged"].min()]
        unpadded, *_, padded = sorted(pair["id"].unique(), key=len)
        raise main.table.make_cell_error(
            int(pair.index[pair["id"] == unpadded][0]),
            column,
            f"this and '{padded}' differ only in leading zeros, and nothing shows that they are different ids "
            f"({format_count(ambiguous_rows['merged'].nunique(), 'such pair')}). If a spreadsheet dropped the zeros, "
            f'restore them; if the ids are different, add types.{format_key(column)} = "exact".',
        )


def _get_occasion_index(main: Scope, roles: Roles, id_columns: Sequence[str]) -> IntArray | None:
    """Return each row's occasion index, from the model's time columns or, if it has none, the table's."""
    model_time_columns = [name for name in main.used_columns if name == roles.time or is_time_name(name)]
    for names in model_time_columns, list(filter(is_time_name, main.table.columns)):
        if codes := {name: main.table.get_column(name).codes for name in names if name not in id_columns}:
            return pd.DataFrame(codes).groupby(list(codes)).ngroup().to_numpy(np.int64)
    return None


def _has_too_many_rows(merged: pd.Series, is_ambiguous: pd.Series) -> pd.Series:
    """Mark the merged ids with more rows than any unambiguous id, if at least half the ids are unambiguous."""
    row_count = merged.map(merged.value_counts())
    is_minority = merged[is_ambiguous].nunique() <= merged[~is_ambiguous].nunique()
    return (row_count > row_count[~is_ambiguous].max()) & is_minority
