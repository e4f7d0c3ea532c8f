"""Read files and data frames into tables, whose columns are parsed and validated on first use."""

from longwise.tables.read import read_table, read_tables
from longwise.tables.table import Table

__all__ = ["Table", "read_table", "read_tables"]
