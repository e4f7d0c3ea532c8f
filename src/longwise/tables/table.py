"""A table whose columns are parsed on first access, so that an unused column never causes an error."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray, IntArray, NamedArrays
from longwise.errors import DataError, format_suggestion
from longwise.tables import interpret
from longwise.tables.clean import normalize_name
from longwise.tables.column import ENCODING_ADVICE, Column, RowOrigin, format_for_message, quote_text
from longwise.tables.numeric_column import NumericColumn
from longwise.tables.serialization import pack_columns, unpack_columns

_MAX_LISTED_COLUMNS = 15
_MIN_CONTINUOUS_ENTRIES = 256  # a numeric covariate with this many distinct cells is cached without them


@dataclass(frozen=True)
class LazyColumn:
    """A header, and a function that loads its column under the name that the model uses."""

    header: str
    load: Callable[[str], Column]
    location: str = ""  # distinguishes columns with the same header
    is_case_sensitive: bool = False  # an exact match takes precedence over case-insensitive ones
    file_index: int = -1  # the column's index in its file


class Table:
    """Row indices are zero-based. Messages convert them to the row numbers of the user's spreadsheet."""

    def __init__(
        self, origin: RowOrigin, lazy_columns: Iterable[LazyColumn], notes: Sequence[str] = ()
    ) -> None:
        self.origin = origin
        self.lazy_columns = tuple(lazy_columns)
        self.notes = tuple(notes)  # messages about skipped or reshaped rows
        self._by_name: dict[str, list[LazyColumn]] = {}
        for lazy_column in self.lazy_columns:
            self._by_name.setdefault(normalize_name(lazy_column.header), []).append(lazy_column)
        self._loaded: dict[str, Column] = {}
        self._pinned: set[str] = set()  # the columns that `get_column` has returned, which stay loaded
        self._covariates: dict[str, pd.Series] = {}
        self._numeric_columns: dict[str, NumericColumn] = {}  # they replace entries of `_loaded`
        # The columns whose unobserved levels are stored. Those of any other may be removed participants' ids.
        self.ordinal_outcomes: set[str] = set()

    @property
    def name(self) -> str:
        return self.origin.file

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys(
                lazy_column.header.strip() for lazy_column in self.lazy_columns if lazy_column.header.strip()
            )
        )

    def __len__(self) -> int:
        return len(self.origin.rows)

    def has_column(self, column: str) -> bool:
        return normalize_name(column) in self._by_name

    def read_numbers(self, column: str) -> FloatArray:
        """Return floats, with NaN where missing. Text or an infinity raises; a labelled value gives its code."""
        return interpret.read_numbers(self.get_column(column))

    def read_outcome(self, column: str) -> FloatArray:
        """As `read_numbers`, but TRUE and yes are 1, and FALSE and no are 0."""
        return interpret.read_outcome(self.get_column(column))

    def read_ids(self, column: str) -> np.ndarray:
        """Return an object array of strings. A missing id raises `DataError`."""
        return interpret.read_ids(self.get_column(column))

    def read_categorical_ids(self, column: str) -> pd.Categorical:
        """As `read_ids`, but return a categorical with sorted categories."""
        return interpret.read_categorical_ids(self.get_column(column))

    def read_covariate(self, column: str) -> pd.Series:
        """Return floats, dates, or a categorical of the observed text levels in their order."""
        if column not in self._covariates:
            cells = self._load_column(column)
            values = self._covariates[column] = interpret.read_covariate(cells)
            if column not in self._pinned and _is_continuous(cells, values):
                self._numeric_columns[column] = NumericColumn.from_column(
                    cells, values.to_numpy(), self.origin
                )
                del self._loaded[column]
        return self._covariates[column].copy(deep=False)

    def is_missing(self, column: str) -> BoolArray:
        if column in self._numeric_columns:
            return np.isnan(self._numeric_columns[column].values)
        cells = self.get_column(column)
        return ~cells.is_present[cells.codes]

    def format_location(self, row: int) -> str:
        """Return the location of the index `row`, such as `visits.csv, row 12`."""
        return self.origin.format_location(row)

    def make_cell_error(self, row: int, column: str, reason: str) -> DataError:
        """Return the error for one cell: `FILE, row N, column 'C', value 'V': REASON`."""
        return self.get_column(column).make_cell_error(row, reason)

    def make_missing_column_error(self, column: str, other_names: Iterable[str] = ()) -> DataError:
        """Return the error for an absent `column`. `other_names` are additional names to suggest."""
        printable_names = (name for name in self.columns if "".join(name.split()).isprintable())
        advice = format_suggestion(column, (*printable_names, *other_names))
        if not advice:
            column_list = ", ".join(map(format_for_message, self.columns[:_MAX_LISTED_COLUMNS]))
            suffix = " and more" if len(self.columns) > _MAX_LISTED_COLUMNS else ""
            advice = f" Its columns are {column_list}{suffix}."
            if not self.origin.numbering_suffix:
                advice += (
                    " If those are not its headers, set `header_row` or `delimiter` in the model file. "
                    + ENCODING_ADVICE
                )
        return DataError(f"{self.name} has no column '{column}'.{advice}")

    def take(self, rows: IntArray) -> Table:
        """Return the rows at the indices `rows`, in that order, with their source locations."""
        return self.map_columns(partial(Column.take, rows=rows), self.origin.take(rows))

    def map_columns(self, transform: Callable[[Column], Column], origin: RowOrigin | None = None) -> Table:
        """Return a table that applies `transform` to each column as it is loaded."""
        lazy_columns = [
            replace(lazy_column, load=partial(_load_transformed, lazy_column, transform))
            for lazy_column in self.lazy_columns
        ]
        table = Table(origin or self.origin, lazy_columns, self.notes)
        table.ordinal_outcomes = self.ordinal_outcomes
        return table

    def get_column(self, column: str) -> Column:
        """Return the unparsed cells of `column`."""
        self._pinned.add(column)
        self._numeric_columns.pop(column, None)
        return self._load_column(column)

    def get_column_metadata(self, column: str) -> Column:
        """As `get_column`, but a continuous covariate that has been read may have no cells."""
        numeric_column = self._numeric_columns.get(column)
        return numeric_column.metadata if numeric_column else self._load_column(column)

    def _load_column(self, column: str) -> Column:
        if column not in self._loaded:
            self._loaded[column] = self._find_lazy_column(column).load(column)
        return self._loaded[column]

    def _find_lazy_column(self, column: str) -> LazyColumn:
        if not self.has_column(column):
            raise self.make_missing_column_error(column)
        matches = self._by_name[normalize_name(column)]
        matches = [
            lazy_column
            for lazy_column in matches
            if lazy_column.is_case_sensitive and lazy_column.header == column
        ] or matches
        if len(matches) > 1:
            match_list = " and ".join(
                f"{format_for_message(lazy_column.header)} ({lazy_column.location})"
                for lazy_column in matches[:_MAX_LISTED_COLUMNS]
            )
            raise DataError(
                f"{self.name}: '{column}' could be {match_list}, whose headers differ at most in letter case or "
                f"spaces. Rename one, or choose by its number: columns = {{ {quote_text(column)} = NUMBER }}."
            )
        return matches[0]

    def to_arrays(self, columns: Iterable[str]) -> NamedArrays:
        """Serialize only `columns`, as arrays for a netCDF group."""
        cells = [self._numeric_columns.get(name) or self.get_column(name) for name in dict.fromkeys(columns)]
        return pack_columns(self.origin, cells, self.notes, self.ordinal_outcomes)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Table:
        origin, columns, notes = unpack_columns(arrays)
        table = cls(origin, map(wrap_column, columns), notes)
        table.ordinal_outcomes = {
            column.name
            for column in columns
            if isinstance(column, Column) and column.ordinal_levels is not None
        }
        return table


def _is_continuous(cells: Column, values: pd.Series) -> bool:
    """Whether the covariate `values` are many distinct numbers, which `cells` hold without labels or units."""
    return (
        values.dtype.kind == "f"
        and len(cells.value) >= _MIN_CONTINUOUS_ENTRIES
        and cells.levels is None
        and cells.is_ambiguous_na is None
        and not cells.parse_options.temporal
        and not (cells.has_text & cells.has_value).any()
    )


def _load_transformed(lazy_column: LazyColumn, transform: Callable[[Column], Column], name: str) -> Column:
    return transform(lazy_column.load(name))


def wrap_column(column: Column | NumericColumn) -> LazyColumn:
    """Wrap a `column` that is already in memory as a `LazyColumn`."""

    def load_column(name: str) -> Column:
        return replace(column if isinstance(column, Column) else column.build_column(), name=name)

    return LazyColumn(column.name, load_column, "made by `wide`", is_case_sensitive=True)
