"""The convention of CDISC ADaM data sets that the number AVISITN orders the visit labels in AVISIT."""

from dataclasses import replace
from functools import partial

import pandas as pd

from longwise.errors import DataError
from longwise.tables.clean import normalize_name
from longwise.tables.column import Column
from longwise.tables.table import Table


def declare_visit_order(table: Table) -> Table:
    """Return `table` with the levels of AVISIT ordered by AVISITN, if it has both columns."""
    if not (table.has_column("AVISIT") and table.has_column("AVISITN")):
        return table
    return table.map_columns(partial(_order_visit_labels, table))


def _order_visit_labels(table: Table, column: Column) -> Column:
    """Return `column` unchanged unless it is AVISIT, and its labels' ranges of AVISITN are disjoint."""
    if normalize_name(column.name) != "avisit" or column.is_ordered or column.has_value.any():
        return column
    try:
        numbers = pd.Series(table.read_numbers("AVISITN"))
    except DataError:  # An invalid column that the model does not use is no error.
        return column
    labels = column.format_entries().to_numpy(zero_copy_only=False)[column.codes]
    ranges = numbers.groupby(labels).agg(["min", "max"]).sort_values("min")
    if ranges["min"].hasnans or (ranges["min"] <= ranges["max"].shift()).any():
        return column
    levels = tuple(ranges.index)
    unsorted_levels = tuple(level.strip() for level in column.levels or () if level.strip() in levels)
    return replace(
        column, levels=levels, ordinal_levels=levels, unsorted_levels=unsorted_levels, is_ordered=True
    )
