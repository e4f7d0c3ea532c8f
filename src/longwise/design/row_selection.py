"""Applies the keys that select a table's rows: `redcap` and `where`."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from longwise.design.events.joins import EventJoin, select_first_rows
from longwise.design.outcomes import list_covariate_columns
from longwise.design.row_filter import find_matching_rows, list_condition_columns, parse_conjuncts
from longwise.errors import DataError
from longwise.formula import SyntaxNode
from longwise.formula.expressions import iterate_columns
from longwise.model.structure import MAIN
from longwise.spec import Model
from longwise.spec.equations import parse_equations
from longwise.spec.events import parse_events
from longwise.spec.source import FileSource
from longwise.tables import Table
from longwise.tables.adam import declare_visit_order
from longwise.tables.column import Column
from longwise.tables.redcap import convert_redcap_export
from longwise.tables.table import wrap_column


class RowSelector:
    """The `TableProcessor` of one call of `read_tables`, which passes the main table before the units'."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._main_tables: tuple[Table, Table] | None = None  # Before and after `where`.
        self._event_joins: dict[str, EventJoin] = {}  # by the join's name
        self._extended_main: Table | None = None

    def __call__(
        self, table: Table, source: FileSource, name: str, apply_joins: Callable[[Table], Table]
    ) -> Table:
        model = self._model
        if name == MAIN and model.redcap:
            table = self._convert_redcap_export(table)
        if name in model.units:
            table = self._exclude_units_of_excluded_rows(table, model.units[name].within)
        prefix = "" if name == MAIN else f"{'units' if name in model.units else 'join'}.{name}."
        location = f"{model.origin}: {prefix}where"
        conditions = parse_conjuncts(source.where, location)
        # An excluded row needs no match in a joined table, so each condition is applied as early as possible.
        early_conditions = [
            condition for condition in conditions if all(map(table.has_column, iterate_columns(condition)))
        ]
        late_conditions = [condition for condition in conditions if condition not in early_conditions]
        filtered = self._filter_rows(table, early_conditions, location)
        selected = apply_joins(filtered)
        if name == MAIN and self._event_joins:
            # The added rows need the other joins' columns too, so those are applied again.
            for event_join in self._event_joins.values():
                filtered = self._extended_main = event_join.extend_table(filtered, table, early_conditions)
            selected = apply_joins(filtered)
        selected = self._filter_rows(selected, late_conditions, location)
        if (kept_count := np.count_nonzero(~selected.origin.is_added)) < len(table):
            # The condition itself may name participants.
            selected.notes += (
                f"{table.name}: `where` keeps {kept_count:,} of its {len(table):,} rows, by "
                f"{', '.join(list_condition_columns(conditions))}.",
            )
        if name in model.join and any(selected.has_column(event.time or "") for event in model.event):
            return self._register_event_join(selected, name)
        if name != MAIN:
            return selected
        self._main_tables = (table, selected) if conditions else None
        return declare_visit_order(selected)

    def _register_event_join(self, table: Table, name: str) -> Table:
        """Return the table to join in place of `table`. Once the main table has its columns, that is the keys alone."""
        on = self._model.join[name].on
        if self._extended_main is not None:
            keys = select_first_rows(self._extended_main, on)
            return Table(keys.origin, [wrap_column(keys.get_column(column)) for column in on])
        table = table.map_columns(lambda column: column.replace_parse_options(join=name))
        self._event_joins[name] = EventJoin(self._model, table, on)
        return self._event_joins[name].unique_table

    def _filter_rows(self, table: Table, conditions: Sequence[SyntaxNode], location: str) -> Table:
        if not conditions or not len(table):
            return table
        for name in list_condition_columns(conditions):
            if not table.has_column(name):
                raise DataError(f"{location}: {table.make_missing_column_error(name)}")
        with_time_unit = table.map_columns(
            lambda column: column.replace_parse_options(time_unit=self._model.time_unit)
        )
        is_match = find_matching_rows(with_time_unit, conditions, self._model)
        if not is_match.any():
            raise DataError(f"{location}: no row of {table.name} meets the condition.")
        return table.take(np.flatnonzero(is_match))

    def _convert_redcap_export(self, table: Table) -> Table:
        model, equations = self._model, parse_equations(self._model)
        outcomes = [name for equation in equations for name in list(iterate_columns(equation.left_side))[:1]]
        outcomes += [name for equation in equations for name in equation.total_columns]
        outcomes += [name for units in model.units.values() for name in units.count_columns]
        covariates = [name for equation in equations for name in list_covariate_columns(equation)]
        for event in parse_events(model):
            covariates += [*list_covariate_columns(event), *event.data_columns]
        return convert_redcap_export(table, model, model.subject, outcomes, covariates)

    def _exclude_units_of_excluded_rows(self, table: Table, within: Sequence[str]) -> Table:
        if not self._main_tables or not all(
            source.has_column(name) for source in (table, *self._main_tables) for name in within
        ):
            return table
        unit_keys, all_keys, selected_keys = (
            pd.MultiIndex.from_arrays([_format_ids(source.get_column(name)) for name in within])
            for source in (table, *self._main_tables)
        )
        return table.take(np.flatnonzero(unit_keys.isin(selected_keys) | ~unit_keys.isin(all_keys)))


def _format_ids(column: Column) -> np.ndarray:
    """Return each row's id as text, without the validation of `read_ids`, from which excluded rows are exempt."""
    text = pc.replace_substring_regex(column.format_entries(), r"^(-?\d+)[.,]0{1,2}$", r"\1")
    return text.to_numpy(zero_copy_only=False)[column.codes]
