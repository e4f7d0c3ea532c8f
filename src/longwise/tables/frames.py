"""Read data frames and other typed columns: pandas directly, and Polars and Arrow through narwhals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import time, timedelta
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from longwise.arrays import IntArray
from longwise.errors import DataError
from longwise.tables.column import (
    Column,
    RowOrigin,
    format_numbers,
    make_number_column,
    make_string_array,
    make_text_column,
)
from longwise.tables.precision import widen_floats
from longwise.tables.size import check_row_count
from longwise.tables.temporal import mark_durations
from longwise.tables.value_labels import apply_value_labels

_MAX_EXACT_INTEGER = 2**53  # a float would round a longer id
ZERO_BASED_SUFFIX, ONE_BASED_SUFFIX = " (counting from 0)", " of the data"
# Keys of a pandas frame's `attrs`, for frames that come from R.
ONE_BASED_KEY = "longwise.is_one_based"  # whether messages count rows from 1
VALUE_LABELS_KEY = "longwise.value_labels"  # by header, a mapping from codes to labels
UNREADABLE_COLUMNS_KEY = "longwise.unreadable_columns"  # by header, why the column cannot be used


@dataclass(frozen=True)
class Sheet:
    """A reader's result: the headers, and a function that reads the column at an index."""

    origin: RowOrigin
    headers: Sequence[str]
    read_column: Callable[[int], Column]
    notes: Sequence[str] = ()
    is_case_sensitive: bool = False  # a program wrote the headers, so `x` and `X` are distinct


def read_frame(frame: Any, name: str) -> Sheet:
    if isinstance(frame, pd.DataFrame):
        return _read_pandas_frame(frame, name)
    import narwhals as nw

    narwhals_frame = nw.from_native(frame, pass_through=True)
    if isinstance(narwhals_frame, nw.LazyFrame):
        narwhals_frame = narwhals_frame.collect()
    if not isinstance(narwhals_frame, nw.DataFrame):
        raise DataError(
            f"{name} must be a path or a pandas, Polars or Arrow table, not {type(frame).__name__}."
        )
    check_row_count(name, len(narwhals_frame))
    origin, headers = (
        RowOrigin(name, np.arange(len(narwhals_frame)), ZERO_BASED_SUFFIX),
        narwhals_frame.columns,
    )

    def read_column(index: int) -> Column:
        if isinstance(frame, pa.Table):
            return read_arrow_field(frame.column(index), frame.schema.field(index), origin)
        series = narwhals_frame.get_column(headers[index])
        if series.dtype == nw.Categorical and narwhals_frame.implementation.is_polars():
            series = series.cast(nw.String)  # only an Enum declares an order there
        return read_arrow_column(series.to_arrow(), origin, headers[index])

    return Sheet(origin, headers, read_column, is_case_sensitive=True)


def _read_pandas_frame(frame: pd.DataFrame, name: str) -> Sheet:
    check_row_count(name, len(frame))
    first_row, suffix = (1, ONE_BASED_SUFFIX) if frame.attrs.get(ONE_BASED_KEY) else (0, ZERO_BASED_SUFFIX)
    origin = RowOrigin(name, np.arange(len(frame)) + first_row, suffix)
    series = [values for _, values in frame.items()]
    series += [
        pd.Series(frame.index.get_level_values(index))
        for index, level in enumerate(frame.index.names)
        if level is not None and level not in frame.columns
    ]
    headers = [str(values.name) for values in series]
    value_labels, reasons = (frame.attrs.get(key, {}) for key in (VALUE_LABELS_KEY, UNREADABLE_COLUMNS_KEY))

    def read_column(index: int) -> Column:
        header = headers[index]
        if header in reasons:
            raise DataError(f"{name}, column '{header}': {reasons[header]}")
        return apply_value_labels(read_series(series[index], origin, header), value_labels.get(header, {}))

    return Sheet(origin, headers, read_column, is_case_sensitive=True)


def read_arrow_field(array: pa.ChunkedArray, field: pa.Field, origin: RowOrigin) -> Column:
    if b"_PL_CATEGORICAL" in b" ".join(field.metadata or ()):
        array = array.cast(pa.large_string())  # in Polars only an Enum declares an order
    return read_arrow_column(array, origin, field.name)


def read_arrow_column(array: pa.Array | pa.ChunkedArray, origin: RowOrigin, header: str) -> Column:
    return read_series(array.to_pandas(integer_object_nulls=True), origin, header)


def read_series(series: pd.Series, origin: RowOrigin, header: str) -> Column:
    dtype = series.dtype
    if isinstance(dtype, pd.ArrowDtype):
        return read_arrow_column(pa.array(series), origin, header)
    if isinstance(dtype, pd.SparseDtype):
        return read_series(series.sparse.to_dense(), origin, header)
    if isinstance(dtype, pd.CategoricalDtype):
        return _read_categorical(series, origin, header)
    if isinstance(dtype, pd.StringDtype):
        return make_text_column(pa.chunked_array([pa.array(series)]).combine_chunks(), origin, header)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return read_mixed_column(series, origin, header).replace_parse_options(
            time_zone=pa.lib.tzinfo_to_string(dtype.tz)
        )
    if dtype.kind == "f" and dtype.itemsize < 8:
        return make_number_column(
            widen_floats(series.to_numpy(f"f{dtype.itemsize}", na_value=np.nan)), origin, header
        )
    if dtype.kind in "fiu":
        is_numpy = isinstance(dtype, np.dtype)
        values = series.to_numpy(np.float64) if is_numpy else series.to_numpy(np.float64, na_value=np.nan)
        may_be_rounded = dtype.kind != "f" and (np.abs(values) >= _MAX_EXACT_INTEGER).any()
        if not (may_be_rounded and (series.abs() > _MAX_EXACT_INTEGER).any()):
            return make_number_column(values, origin, header)
    if dtype.kind == "m":
        column = make_number_column(series.dt.total_seconds().to_numpy(), origin, header)
        return mark_durations(column, column.value)
    return read_mixed_column(series, origin, header)


def read_mixed_column(cells: pd.Series, origin: RowOrigin, header: str) -> Column:
    """Read `cells` of any Python type, such as those of a workbook."""
    try:
        codes, distinct_cells = pd.factorize(cells, use_na_sentinel=False)
    except TypeError, pa.ArrowException:
        raise DataError(
            f"{origin.file}, column '{header}': its cells hold lists or records. Each must hold one value."
        ) from None
    if any(isinstance(cell, timedelta) for cell in distinct_cells):
        return _read_durations(codes.astype(np.int64), list(distinct_cells), origin, header)
    entries = [_convert_cell(cell) for cell in distinct_cells]
    text = make_string_array([entry if isinstance(entry, str) else None for entry in entries])
    value = np.array([np.nan if isinstance(entry, str) else entry for entry in entries], np.float64)
    return Column(codes.astype(np.int64), text, value, origin, (header,))


def _read_durations(codes: IntArray, cells: list[Any], origin: RowOrigin, header: str) -> Column:
    """Build a duration column from the distinct `cells`. Any other cell is kept as text for validation."""
    cells = [pd.Timedelta(cell.isoformat()) if isinstance(cell, time) else cell for cell in cells]
    seconds = np.array([cell.total_seconds() if isinstance(cell, timedelta) else np.nan for cell in cells])
    text = [None if isinstance(cell, timedelta) or pd.isna(cell) is True else str(cell) for cell in cells]
    return mark_durations(Column(codes, make_string_array(text), seconds, origin, (header,)), seconds)


def _convert_cell(cell: Any) -> str | float:
    if isinstance(cell, str):
        return cell
    if pd.isna(cell) is True:
        return np.nan
    if isinstance(cell, bool | np.bool_):
        return "TRUE" if cell else "FALSE"
    if isinstance(cell, Integral | Decimal) and _MAX_EXACT_INTEGER <= abs(float(cell)) < np.inf:
        return str(cell)
    if isinstance(cell, np.float16 | np.float32):
        return float(widen_floats(np.array([cell]))[0])
    if isinstance(cell, Real | Decimal):
        return float(cell)
    return str(cell).removesuffix(" 00:00:00")


def _read_categorical(series: pd.Series, origin: RowOrigin, header: str) -> Column:
    # Iterating over the index itself would widen float32 categories.
    categories = [_convert_cell(category) for category in series.cat.categories.array]
    value = np.array([np.nan if isinstance(entry, str) else entry for entry in (*categories, np.nan)])
    formatted_values = format_numbers(value).to_pylist()
    levels = tuple(
        entry if isinstance(entry, str) else formatted_values[index] for index, entry in enumerate(categories)
    )
    codes = series.cat.codes.to_numpy(np.int64) % len(value)  # pandas' -1, missing, is the last entry
    column = Column(codes, make_string_array([*levels, None]), value, origin, (header,))
    return replace(column.take(np.arange(len(codes))), levels=levels, is_ordered=bool(series.cat.ordered))
