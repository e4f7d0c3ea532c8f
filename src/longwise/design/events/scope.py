"""A scope whose records repeat or blank the rows of another, with some columns replaced."""

from collections.abc import Mapping

import pandas as pd

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design.encoding.scope import ReadMode, Scope
from longwise.errors import DataError


class OverlayScope(Scope):
    """Record i is row `rows[i]` of `base`. Outside `is_present`, every column but the ids is missing."""

    def __init__(
        self,
        base: Scope,
        rows: IntArray,
        overrides: Mapping[str, FloatArray],
        is_present: BoolArray | None = None,
    ) -> None:
        super().__init__(base.table, base.model, base.id_columns)
        self.row, self.type, self.size = rows, base.type[rows], base.size[rows]
        self.listed_count = len(rows)
        self._base, self._overrides, self._is_present = base, overrides, is_present

    def _load_column(self, mode: ReadMode, column: str) -> pd.Series:
        if column in self._overrides:
            values = pd.Series(self._overrides[column])
        else:
            values = self._base.read_column(mode, column).take(self.row).reset_index(drop=True)
        return values if self._is_present is None or mode == "ids" else values.where(self._is_present)

    def make_cell_error(self, record: int, column: str, reason: str) -> DataError:
        if column in self._overrides:
            return DataError(
                f"{self.model.origin}: an event's hazard needs {column} = {self._overrides[column][record]:.6g}: "
                f"{reason.rstrip('.')}."
            )
        return self._base.make_cell_error(int(self.row[record]), column, reason)
