"""Joins a table of events to the main table, keeping the subjects and the recurrences that have no row there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, IntArray
from longwise.design.encoding.scope import format_count
from longwise.design.row_filter import find_matching_rows, list_condition_columns
from longwise.errors import DataError
from longwise.formula import SyntaxNode
from longwise.formula.expressions import iterate_columns
from longwise.spec import Model
from longwise.spec.equations import parse_equations
from longwise.spec.events import parse_events
from longwise.tables import Table
from longwise.tables.clean import normalize_name
from longwise.tables.column import Column
from longwise.tables.reshape import join_tables


def read_keys(table: Table, on: Sequence[str]) -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays([table.read_ids(name) for name in on])


def select_first_rows(table: Table, on: Sequence[str]) -> Table:
    """Return the first row of each key."""
    return table.take(np.flatnonzero(~read_keys(table, on).duplicated()))


@dataclass(frozen=True, eq=False)
class EventJoin:
    """A joined table that has the time column of an event."""

    model: Model
    table: Table
    on: Sequence[str]

    @property
    def unique_table(self) -> Table:
        """`table` as `join_tables` takes it. Only a recurrent event may have several rows for a key."""
        times = (event.time for event in self.model.event if event.recurrent and event.time)
        return (
            select_first_rows(self.table, self.on) if any(map(self.table.has_column, times)) else self.table
        )

    def extend_table(self, main: Table, unfiltered: Table, conditions: Sequence[SyntaxNode]) -> Table:
        """Return `main` with the columns of `table`, and further rows until it holds all of the rows of `table`.

        `conditions` reduced `unfiltered` to `main`, and exclude subjects from `table` too.
        """
        main_keys, keys = read_keys(main, self.on), read_keys(self.table, self.on)
        main_codes, codes = np.split(main_keys.append(keys).factorize()[0], [len(main)])
        is_known = np.isin(codes, main_codes)
        is_kept = is_known | self._find_eligible_rows(unfiltered, conditions)
        # A key's i-th row in `main` gets its i-th row of `table`, or else its first.
        ranked_main, ranked = (_rank_codes(values) for values in (main_codes, codes))
        matches = ranked.get_indexer(ranked_main)
        first_matches = ranked.get_indexer(pd.MultiIndex.from_arrays([main_codes, 0 * main_codes]))
        added_rows = np.flatnonzero(is_kept & ~np.isin(np.arange(len(codes)), matches))
        template_rows = ranked_main.get_indexer(
            pd.MultiIndex.from_arrays([codes[added_rows], 0 * added_rows])
        )
        event_rows = np.append(np.where(matches >= 0, matches, first_matches), added_rows)
        main_rows = np.append(np.arange(len(main)), template_rows)

        # The plain join validates the columns that both tables have.
        joined = join_tables(main.take(np.flatnonzero(first_matches >= 0)), self.unique_table, self.on)
        load_event_column = partial(self._load_event_column, joined, codes, event_rows)
        load_main_column = partial(self._load_main_column, main, main_codes, main_rows)
        lazy_columns = [
            replace(
                column, load=load_event_column if self.table.has_column(column.header) else load_main_column
            )
            for column in joined.lazy_columns
        ]
        notes = [*main.notes, *self.table.notes]
        if added_count := len(np.unique(codes[is_kept & ~is_known])):
            notes.append(
                f"{self.table.name}: {format_count(added_count, 'subject')} with no row in {main.name} "
                "will count for the events only."
            )
        origin = replace(main.origin, rows=np.append(main.origin.rows, np.full(len(added_rows), -1)))
        return Table(origin, lazy_columns, notes)

    def _find_eligible_rows(self, unfiltered: Table, conditions: Sequence[SyntaxNode]) -> BoolArray:
        """Apply the conditions that select subjects. One that selects a subject's rows excludes no event."""
        is_eligible = np.ones(len(self.table), bool)
        for condition in conditions:
            is_match = find_matching_rows(unfiltered, [condition], self.model, check_levels=False)
            codes = pd.DataFrame({name: unfiltered.get_column(name).codes for name in self.on})
            if pd.Series(is_match).groupby([codes[name] for name in self.on]).nunique().max() > 1:
                continue
            is_selected = read_keys(self.table, self.on).isin(
                read_keys(unfiltered.take(np.flatnonzero(is_match)), self.on)
            )
            if all(map(self.table.has_column, list_condition_columns([condition]))):
                is_own_match = find_matching_rows(self.table, [condition], self.model, check_levels=False)
                # Otherwise the tables use one name for different columns, as ADaM does with PARAMCD.
                if is_own_match[is_selected].all():
                    is_eligible &= is_own_match
                    continue
            is_eligible &= is_selected | is_match.all()
        return is_eligible

    def _load_event_column(self, joined: Table, codes: IntArray, rows: IntArray, name: str) -> Column:
        joined.get_column(name)
        column = self.table.get_column(name)
        data_columns = (source for event in parse_events(self.model) for source in event.data_columns)
        first_entries = pd.Series(column.codes).groupby(codes).transform("first").to_numpy()
        if (
            normalize_name(name) not in map(normalize_name, data_columns)
            and (first_entries != column.codes).any()
        ):
            raise column.make_cell_error(
                int(np.argmax(first_entries != column.codes)),
                f"an earlier row with the same {' and '.join(self.on)} has another value. Only an event's time, "
                "entry and indicator may differ between those rows.",
            )
        return column.take_or_missing(rows)

    def _load_main_column(self, main: Table, codes: IntArray, rows: IntArray, name: str) -> Column:
        """An added row has no outcomes. It takes other cells from its subject's first row, if there is one."""
        column, equations = main.get_column(name), parse_equations(self.model)
        outcome_columns = [next(iterate_columns(equation.left_side)) for equation in equations]
        outcome_columns += [total for equation in equations for total in equation.total_columns]
        if normalize_name(name) in map(normalize_name, outcome_columns):
            return column.take_or_missing(np.where(np.arange(len(rows)) < len(main), rows, -1))
        terms = [
            term
            for equation in (*equations, *parse_events(self.model))
            for term in equation.iterate_id_terms()
        ]
        id_columns = {normalize_name(source) for term in terms for source in term.columns}
        time_columns = {
            normalize_name(source or "") for source in (self.model.time, *(term.time for term in terms))
        }
        if (rows >= 0).all() or normalize_name(name) not in id_columns | time_columns:
            return column.take_or_missing(rows)
        if normalize_name(name) in id_columns and pd.Series(column.codes).groupby(codes).nunique().max() == 1:
            raise DataError(
                f"{self.table.name} has subjects with no row in {main.name}, so their '{name}' is unknown. Add "
                f"that column to {self.table.name}."
            )
        # An occasion's time or id cannot be missing, and has no effect on a row without outcomes.
        return column.take(np.maximum(rows, 0))


def _rank_codes(codes: IntArray) -> pd.MultiIndex:
    """Pair each code with the number of earlier elements that equal it."""
    return pd.MultiIndex.from_arrays([codes, pd.Series(codes).groupby(codes).cumcount().to_numpy()])
