"""Column access for an outcome's records. A `Scope` caches each column, and records which were used."""

from typing import Literal, cast

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray, IntArray
from longwise.errors import DataError, ModelError
from longwise.model.structure import Records
from longwise.spec import Model
from longwise.spec.equations import parse_equations
from longwise.tables import Table
from longwise.tables.column import Column
from longwise.tables.na_level import check_na_level
from longwise.tables.temporal import SECONDS_PER_UNIT
from longwise.tables.time_zones import localize_times

ReadMode = Literal["ids", "numbers", "outcome", "covariate"]


def is_text(values: pd.Series) -> bool:
    return isinstance(values.dtype, pd.CategoricalDtype)


def is_date(values: pd.Series) -> bool:
    return values.dtype.kind == "M"


def convert_time_zone(dates: pd.Series, zone: object) -> pd.Series:
    """Return `dates` in `zone`, treating naive dates as local times. They are unchanged if `zone` is None."""
    if zone is None:
        return dates
    return localize_times(dates, zone) if dates.dt.tz is None else dates.dt.tz_convert(zone)


def parse_date(text: str, dates: pd.Series) -> pd.Timestamp:
    """Parse ISO 8601 `text` in the time zone of the column `dates`. Raises ValueError if it is invalid."""
    parsed = pd.Series(pd.to_datetime([text], format="ISO8601"))
    if dates.dt.tz is None and parsed.dt.tz is not None:
        parsed = parsed.dt.tz_convert(None)
    return convert_time_zone(parsed, dates.dt.tz).iloc[0]


def format_level(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return repr(float(value) + 0.0).removesuffix(".0")
    if isinstance(value, pd.Timestamp):
        return str(value.date() if value == value.normalize() else value)
    return str(value)


def format_count(count: int | np.integer, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (int(count) != 1)


class Scope:
    """The columns of `table`, with one record for each row."""

    noun = "row"

    def __init__(self, table: Table, model: Model, id_columns: tuple[str, ...] = ()) -> None:
        self.table = table
        self.model = model
        self.id_columns = id_columns  # the columns that identify a row in error messages
        self.listed_count = len(table)  # the number of leading records that are rows of `table`
        self.row: IntArray = np.arange(len(table))
        self.type: IntArray = np.zeros(len(table), np.int64)
        self.size: IntArray = np.ones(len(table), np.int64)
        self.types: tuple[str, ...] = ()
        self.used_columns: dict[str, None] = {}  # the columns read from `table`, in order
        self._cache: dict[tuple[ReadMode, str], pd.Series] = {}

    def __len__(self) -> int:
        return len(self.row)

    def has_column(self, column: str) -> bool:
        return self.table.has_column(column)

    def is_inherited(self, column: str) -> bool:
        return False

    def read_covariate(self, column: str) -> pd.Series:
        return self.read_column("covariate", column)

    def read_ids(self, column: str) -> pd.Series:
        """Return `column` as a categorical of strings with sorted levels."""
        return self.read_column("ids", column)

    def read_numbers(self, column: str) -> FloatArray:
        return self.read_column("numbers", column).to_numpy(float)

    def read_column(self, mode: ReadMode, column: str) -> pd.Series:
        if (mode, column) not in self._cache:
            self._cache[mode, column] = self._load_column(mode, column)
        return self._cache[mode, column]

    def get_cached_values(self, column: str) -> list[pd.Series]:
        """Return the values of `column` for each `ReadMode` in which it has been read."""
        return [values for (_, name), values in self._cache.items() if name == column]

    def _load_column(self, mode: ReadMode, column: str) -> pd.Series:
        # This is outside the try block, since its errors may refer to a joined table.
        cells = self.table.get_column_metadata(column)
        try:
            if mode in ("covariate", "ids") and cells.is_ambiguous_na is not None:
                check_na_level(cells, self._get_group_columns() if mode == "covariate" else [])
            values = getattr(self.table, "read_categorical_ids" if mode == "ids" else f"read_{mode}")(column)
        except DataError as error:
            if error.row is None:
                raise
            raise DataError(f"{error}{self._format_row_sentence(error.row, column)}") from None
        self.used_columns[column] = None
        return values if isinstance(values, pd.Series) else pd.Series(values)

    def _get_group_columns(self) -> list[Column]:
        groups = (group for equation in parse_equations(self.model) for group in equation.iterate_groups())
        names = {*self.id_columns, *(name for group in groups for name in group.columns)}
        return [self.table.get_column(name) for name in sorted(names) if self.table.has_column(name)]

    def get_cells(self, column: str) -> Column | None:
        """Return the unparsed cells of `column`, or None if `self.table` lacks it."""
        return self.table.get_column(column) if self.table.has_column(column) else None

    def factorize_ids(self, columns: tuple[str, ...]) -> tuple[IntArray, IntArray]:
        """Return each record's index among the sorted id combinations, and the first record of each combination."""
        level_index, first_records = np.zeros(len(self), np.int64), np.zeros(1, np.int64)
        for column in columns:
            ids = cast("pd.Categorical", self.read_ids(column).array)
            combined_codes = level_index * (len(ids.categories) + 1) + ids.codes + 1
            _, first_records, level_index = np.unique(combined_codes, return_index=True, return_inverse=True)
        return level_index, first_records

    def format_row_id(self, record: int, columns: tuple[str, ...] = ()) -> str:
        """Return the ids of `record`, such as `subject S04, visit 1`."""
        return ", ".join(
            f"{column} {self.read_ids(column).iloc[record]}" for column in columns or self.id_columns
        )

    def _format_row_sentence(self, record: int, invalid_column: str = "") -> str:
        """Return a sentence with the ids of `record`. It uses the raw cells, which may not be validated yet."""
        columns = (
            column for column in self.id_columns if column != invalid_column and self.table.has_column(column)
        )
        cells = ((column, self.table.get_column(column).format_cell(record)) for column in columns)
        ids = ", ".join(f"{column} {cell.strip()}" for column, cell in cells if cell)
        return f" This is the row of {ids}." if ids else ""

    def make_cell_error(self, record: int, column: str, reason: str) -> DataError:
        punctuation = "" if reason.endswith((".", "?")) else "."
        return self.table.make_cell_error(
            record, column, f"{reason}{punctuation}{self._format_row_sentence(record)}"
        )

    @staticmethod
    def convert_to_seconds(dates: pd.Series) -> FloatArray:
        return ((dates - pd.Timestamp(0, unit="s", tz=dates.dt.tz)) / pd.Timedelta(1, "s")).to_numpy(float)

    def convert_to_time_units(self, dates: pd.Series, column: str) -> FloatArray:
        """Return the time since 1970-01-01 in `model.time_unit`.

        Days and longer units follow the local calendar, so that two midnights are an integer number of days
        apart across a change to daylight saving time.
        """
        if self.model.time_unit is None:
            raise ModelError(
                f"{self.model.origin}: '{column}' holds dates, so the model needs a unit of time. "
                f'Add time_unit = "days" at its top, or one of {", ".join(SECONDS_PER_UNIT)}.'
            )
        unit_seconds = SECONDS_PER_UNIT[self.model.time_unit]
        is_calendar_unit = unit_seconds >= SECONDS_PER_UNIT["days"]
        return (
            self.convert_to_seconds(dates.dt.tz_localize(None) if is_calendar_unit else dates) / unit_seconds
        )

    def get_cached_columns(self) -> dict[str, pd.Series]:
        """Return every column read so far, as a covariate if it was read in that mode."""
        columns: dict[str, pd.Series] = {}
        for mode in ("ids", "numbers", "outcome", "covariate"):
            columns |= {
                column: values for (cached_mode, column), values in self._cache.items() if cached_mode == mode
            }
        return columns

    def build_records(self) -> Records:
        nonempty_records = slice(np.count_nonzero(self.size))
        # Arrays are passed since pandas is slow to align series.
        arrays = {column: values.array.copy() for column, values in self.get_cached_columns().items()}
        frame = pd.DataFrame(arrays, index=pd.RangeIndex(len(self)), copy=False)
        if not self.size.all():
            frame = frame.iloc[nonempty_records]
        is_unlisted = np.arange(len(frame)) >= self.listed_count
        return Records(
            frame,
            self.row[nonempty_records],
            self.type[nonempty_records],
            self.size[nonempty_records],
            is_unlisted,
            self.types,
            tuple(np.flatnonzero(self.table.origin.is_added).tolist()),
        )
