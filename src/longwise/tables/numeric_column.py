"""A continuous covariate without its unparsed cells, which take up to ten times the memory of its values."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from longwise.arrays import FloatArray
from longwise.tables.column import Column, RowOrigin, make_number_column, make_string_array


@dataclass(frozen=True, eq=False)
class NumericColumn:
    metadata: Column  # It has no codes and no entries.
    values: FloatArray  # (rows,), NaN where missing

    @classmethod
    def from_column(cls, column: Column, values: FloatArray, table_origin: RowOrigin) -> Self:
        """Replace the cells of `column` by their parsed `values`. Equal row numbers are shared with the table."""
        origin = column.origin
        if np.array_equal(origin.rows, table_origin.rows):
            origin = replace(origin, rows=table_origin.rows)
        metadata = replace(
            column,
            codes=np.empty(0, np.int64),
            text=make_string_array([]),
            value=np.empty(0),
            origin=origin,
            is_na_unquoted=None,
        )
        return cls(metadata, values)

    @property
    def name(self) -> str:
        return self.metadata.name

    def build_column(self) -> Column:
        cells = make_number_column(self.values, self.metadata.origin, self.name)
        return replace(self.metadata, codes=cells.codes, text=cells.text, value=cells.value)
