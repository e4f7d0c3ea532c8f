"""Joins a unit table to the main table's rows, and appends records for the counted but unlisted units."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from longwise import limits
from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design.encoding.expressions import BOOLEAN_LABELS
from longwise.design.encoding.scope import (
    ReadMode,
    Scope,
    format_count,
    format_level,
    is_date,
    is_text,
    parse_date,
)
from longwise.errors import DataError, LimitError, ModelError, format_suggestion
from longwise.tables import Table


class UnitScope(Scope):
    """The listed units, then one record for each row and type that has unlisted units.

    The last records have size 0, one for each row and type whose count is missing. They represent units that
    may exist: enrolment rules must account for them, but they are never part of the design.
    """

    noun = "unit"

    def __init__(self, name: str, table: Table, main: Scope, *, read_outcomes: bool) -> None:
        self.name, self.main, self.keys = name, main, main.model.units[name]
        super().__init__(table, main.model, self.keys.within)
        self.location = f"{main.model.origin}: units.{name}"
        self._listed_scope = Scope(table, main.model, self.keys.within)
        self.used_columns = self._listed_scope.used_columns
        self._inherited: dict[str, bool] = {}
        row = self._match_main_rows()
        self.types, type_index = self._read_types()
        self._check_distinct(row)
        unlisted_counts = self._count_unlisted(row, type_index, outcomes=read_outcomes)
        self.is_count_missing: BoolArray = np.isnan(
            unlisted_counts.sum(axis=1)
        )  # for each row of the main table
        unlisted_indices, unknown_indices = (
            np.nonzero(unlisted_counts > 0),
            np.nonzero(np.isnan(unlisted_counts)),
        )
        self.row = np.concatenate([row, unlisted_indices[0], unknown_indices[0]])
        self.type = np.concatenate([type_index, unlisted_indices[1], unknown_indices[1]])
        self.size = np.concatenate(
            [self.size, unlisted_counts[unlisted_indices], np.zeros(len(unknown_indices[0]))]
        ).astype(np.int64)
        for column in (*self.keys.within, name):
            self.read_ids(column)
        for column in (*self.keys.unlisted, *filter(None, [self.keys.type])):
            self._check_unit_column(column)
            self.read_covariate(column)

    def _match_main_rows(self) -> IntArray:
        within = self.keys.within
        visit_keys, unit_keys = (
            pd.MultiIndex.from_arrays([*map(scope.read_ids, within)])
            for scope in (self.main, self._listed_scope)
        )
        if (is_duplicate := visit_keys.duplicated()).any():
            row = int(is_duplicate.argmax())
            first_row = int(visit_keys.isin([visit_keys[row]]).argmax())
            raise DataError(
                f"{self.main.table.format_location(row)}: {self.main.format_row_id(row, within)} is also at "
                f"{self.main.table.format_location(first_row)}, so its {self.name} rows could belong to either. "
                f"Remove one, or add the column that tells them apart to `within` in [units.{self.name}]."
            )
        rows = visit_keys.get_indexer(unit_keys).astype(np.int64)
        if (rows < 0).any():
            unit_index = int(rows.argmin())
            raise DataError(
                f"{self.table.format_location(unit_index)}: {self.main.table.name} has no row with "
                f"{self._listed_scope.format_row_id(unit_index)} "
                f"({format_count((rows < 0).sum(), 'such row')} here). Correct the ids, or add that row."
            )
        return rows

    def _read_types(self) -> tuple[tuple[str, ...], IntArray]:
        column, counts = self.keys.type, self.keys.counts
        if column is None:
            return (), self.type
        if (is_missing := self.table.is_missing(column)).any():
            reason = f"every {self.name} needs a type. Fill it in, or give such units a type of their own"
            raise self._listed_scope.make_cell_error(int(is_missing.argmax()), column, reason)
        type_labels = self._listed_scope.read_ids(column)
        types = tuple(counts) if isinstance(counts, dict) else tuple(type_labels.cat.categories)
        type_index = pd.Index(types).get_indexer(type_labels.astype(object)).astype(np.int64)
        if (type_index < 0).any():
            unit_index = int(type_index.argmin())
            reason = (
                f"`counts` in [units.{self.name}] has only the types {', '.join(types)}. Correct the value, "
                f"or add the column that counts this type.{format_suggestion(type_labels.iloc[unit_index], types)}"
            )
            raise self._listed_scope.make_cell_error(unit_index, column, reason)
        return types, type_index

    def _check_distinct(self, row: IntArray) -> None:
        is_duplicate = pd.MultiIndex.from_arrays([row, self._listed_scope.read_ids(self.name)]).duplicated()
        if is_duplicate.any():
            reason = f"this {self.name} is listed twice at one visit. Remove one row, or give each its own id"
            raise self._listed_scope.make_cell_error(int(is_duplicate.argmax()), self.name, reason)

    def _count_unlisted(self, row: IntArray, type_index: IntArray, *, outcomes: bool) -> FloatArray:
        """Return the number of unlisted units, of shape (main table rows, unit types)."""
        listed_counts = np.zeros((len(self.main), max(len(self.types), 1)))
        np.add.at(listed_counts, (row, type_index), 1)
        unlisted_counts = np.zeros_like(listed_counts)
        for index, column in enumerate(self.keys.count_columns):
            is_absent = not outcomes and not self.main.has_column(column)
            counts = np.full(len(self.main), np.nan) if is_absent else self.main.read_numbers(column)
            self._check_counts(column, counts, listed_counts[:, index])
            unlisted_counts[:, index] = counts - listed_counts[:, index]
        return unlisted_counts

    def _check_counts(self, column: str, counts: FloatArray, listed_counts: FloatArray) -> None:
        check_integer_counts(self.main, column, counts)
        if (is_over_limit := counts > limits.MAX_UNITS_PER_ROW).any():
            reason = (
                f"the limit is {limits.MAX_UNITS_PER_ROW:,} units in a row. Correct it, or declare it in "
                "`missing`"
            )
            raise LimitError(str(self.main.make_cell_error(int(is_over_limit.argmax()), column, reason)))
        if (is_below_listed := counts < listed_counts).any():
            row = int(is_below_listed.argmax())
            reason = (
                f"{self.table.name} lists {listed_counts[row]:.0f} of these, which is more than were counted "
                f"({format_count(is_below_listed.sum(), 'such row')}). Correct the count or the list, or leave the count "
                "empty"
            )
            raise self.main.make_cell_error(row, column, reason)

    def _check_unit_column(self, column: str) -> None:
        if not self.table.has_column(column):
            raise ModelError(f"{self.location}: unlisted: {self.table.make_missing_column_error(column)}")

    def has_column(self, column: str) -> bool:
        return self.table.has_column(column) or self.main.has_column(column)

    def is_inherited(self, column: str) -> bool:
        if column not in self._inherited:
            self._inherited[column] = self._is_main_column(column)
        return self._inherited[column]

    def _is_main_column(self, column: str) -> bool:
        if not self.has_column(column):
            raise DataError(
                f"Neither {self.table.name} nor {self.main.table.name} has a column '{column}'."
                + format_suggestion(column, (*self.table.columns, *self.main.table.columns))
            )
        if column in self.keys.within or not self.table.has_column(column):
            return True
        if column in (self.name, self.keys.type, *self.keys.unlisted) or not self.main.has_column(column):
            return False
        unit_values = self.table.read_covariate(column).astype(object)
        main_values = (
            self.main.table.read_covariate(column).astype(object).take(self.row[: self.listed_count])
        )
        if (
            is_different := unit_values.notna().to_numpy()
            & (unit_values.to_numpy() != main_values.to_numpy())
        ).any():
            reason = (
                f"{self.main.table.name} has a column of this name too, with another value. Rename one of "
                "them"
            )
            raise self._listed_scope.make_cell_error(int(is_different.argmax()), column, reason)
        return True

    def _load_column(self, mode: ReadMode, column: str) -> pd.Series:
        if mode != "outcome" and self.is_inherited(column):
            return self.main.read_column(mode, column).take(self.row).reset_index(drop=True)
        if column == self.keys.type and mode in ("ids", "covariate"):
            return pd.Series(pd.Categorical.from_codes(self.type, self.types)).cat.reorder_categories(
                sorted(self.types)
            )
        values = self._listed_scope.read_column(mode, column).reindex(pd.RangeIndex(len(self)))
        if mode == "outcome" or column not in self.keys.unlisted:
            return values
        if values.isna().all() and isinstance(self.keys.unlisted[column], str) and mode == "covariate":
            values = values.astype(object).astype("category")
        value = self._parse_unlisted_value(column, values)
        if is_text(values) and value not in values.cat.categories:
            values = values.cat.add_categories([value])
        return values.where(np.arange(len(self)) < self.listed_count, value)

    def _parse_unlisted_value(self, column: str, values: pd.Series) -> object:
        stated_value = self.keys.unlisted[column]
        if is_text(values):
            name, levels = format_level(stated_value), values.cat.categories
            equivalent_levels = (
                level
                for level in levels
                if BOOLEAN_LABELS.get(level.casefold(), level.casefold()) in (stated_value, name.casefold())
            )
            return name if name in levels else next(equivalent_levels, name)
        try:
            value = parse_date(str(stated_value), values) if is_date(values) else float(stated_value)
        except ValueError:
            value = np.nan
        if pd.isna(value) or value in (np.inf, -np.inf):
            expected = "a date such as '2020-12-31'" if is_date(values) else "a number"
            raise ModelError(
                f"{self.location}: unlisted.{column} is '{stated_value}', but must be {expected}, as that column is."
            )
        return value

    def get_cached_columns(self) -> dict[str, pd.Series]:
        main_columns = self.main.get_cached_columns().items()
        return {
            name: values.take(self.row).reset_index(drop=True) for name, values in main_columns
        } | super().get_cached_columns()

    def require_unlisted(self, columns: Iterable[str], used_by: str) -> None:
        """Require a value for unlisted units in each of `columns`. `used_by` names their use in the error message."""
        for column in columns if self.size[self.listed_count :].any() else ():
            if column not in (self.keys.type, *self.keys.unlisted) and not self.is_inherited(column):
                raise ModelError(
                    f"{self.location}: {used_by} uses '{column}', which is not known for the "
                    f"{format_count(self.size[self.listed_count :].sum(), 'unlisted unit')}. "
                    f"Give them a value: unlisted = {{ {column} = ... }}."
                )

    def make_cell_error(self, record: int, column: str, reason: str) -> DataError:
        if (self.has_column(column) and column not in self.used_columns) and self.is_inherited(column):
            return self.main.make_cell_error(int(self.row[record]), column, reason)
        if record >= self.listed_count:
            return DataError(f"{self.location}: unlisted.{column}: {reason}.")
        return self._listed_scope.make_cell_error(record, column, reason)


def check_integer_counts(scope: Scope, column: str, counts: FloatArray) -> None:
    if (is_invalid := (counts < 0) | (counts % 1 > 0)).any():
        reason = "a count must be a whole number, 0 or more. Correct it, or declare it in `missing`"
        raise scope.make_cell_error(int(is_invalid.argmax()), column, reason)
