"""Read the data frames of R's .rds and .RData files."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from rdata.parser import RObject, RObjectType
from tzlocal import get_localzone_name

from longwise import limits
from longwise.errors import DataError
from longwise.tables.column import Column, RowOrigin
from longwise.tables.frames import ONE_BASED_SUFFIX, Sheet, read_series
from longwise.tables.r_objects import (
    get_attribute,
    get_numbers,
    get_strings,
    get_text_attribute,
    iterate_pairlist,
    parse_r_file,
)
from longwise.tables.selection import select_table_name
from longwise.tables.size import check_row_count, check_size
from longwise.tables.temporal import SECONDS_PER_UNIT, mark_durations
from longwise.tables.value_labels import apply_value_labels

ROW_NAMES_HEADER = "row.names"
_NA_LEVEL = "<NA>"  # the level that `addNA` creates
_ATOMIC_TYPES = (RObjectType.LGL, RObjectType.INT, RObjectType.REAL, RObjectType.STR)
_TIME_UNITS = {"secs": "seconds", "mins": "minutes", "hours": "hours", "days": "days", "weeks": "weeks"}
# These classes store an encoding of their values, which would be misread as plain numbers.
_ENCODED_CLASSES = {"Period", "Interval", "chron", "dates", "times", "yearmonth", "yearquarter", "yearweek"}


def read_r_data(content: bytes, name: str, sheet: int | str | None) -> Sheet:
    """Read the data frame `sheet`, or the only one, from the decompressed `content` of an R data file."""
    frames = _find_frames(parse_r_file(content, name).object)
    frame_name = select_table_name(name, list(frames), sheet, "data frame")
    frame = frames[frame_name]
    if len(frames) > 1:
        name = f"{name}, data frame '{frame_name}'"
    headers, vectors = [header or "" for header in get_text_attribute(frame, "names")], list(frame.value)
    row_names = get_attribute(frame, "row.names")
    if row_names is None or row_names.info.type not in _ATOMIC_TYPES or len(headers) != len(vectors):
        raise DataError(f"{name}: the data frame has invalid `names` or `row.names` attributes.")
    row_count = _count_rows(row_names)
    check_row_count(name, row_count)
    check_size(name, row_count * len(headers), limits.MAX_TABLE_CELLS, "cells")
    if row_names.info.type == RObjectType.STR and ROW_NAMES_HEADER not in headers:
        headers, vectors = [*headers, ROW_NAMES_HEADER], [*vectors, row_names]
    origin = RowOrigin(name, np.arange(1, row_count + 1), ONE_BASED_SUFFIX)

    def read_column(index: int) -> Column:
        try:
            return _read_vector(vectors[index], origin, headers[index])
        except (ValueError, OverflowError, KeyError) as error:
            raise DataError(f"{name}, column '{headers[index]}': {error}") from None

    return Sheet(origin, headers, read_column, is_case_sensitive=True)


def _find_frames(root: RObject) -> dict[str, RObject]:
    """Return the data frames by name: `root` itself, a workspace's objects, or the elements of lists."""
    frames, pending = {}, list(iterate_pairlist(root)) or [("", root)]
    for name, r_object in pending:
        if r_object.info.type != RObjectType.VEC:
            continue
        classes = get_text_attribute(r_object, "class")
        if "data.frame" in classes:
            frames[name or "1"] = r_object
        elif classes in ([], ["list"]):  # not a fitted model, whose model frame is a data frame too
            keys = get_text_attribute(r_object, "names") or [None] * len(r_object.value)
            for number, (key, element) in enumerate(zip(keys, r_object.value, strict=False), 1):
                pending.append((f"{name}${key or number}".removeprefix("$"), element))
    return frames


def _count_rows(row_names: RObject) -> int:
    """R stores automatic row names as `c(NA, -row_count)`."""
    if row_names.info.type == RObjectType.INT and len(row_names.value) == 2:
        marker, count = get_numbers(row_names)
        if np.isnan(marker):
            return int(abs(count))
    return len(row_names.value)


def _read_vector(vector: RObject, origin: RowOrigin, header: str) -> Column:
    classes = set(get_text_attribute(vector, "class"))
    if vector.info.type not in _ATOMIC_TYPES or len(vector.value) != len(origin.rows):
        raise ValueError(
            "it is a list, a matrix, a POSIXlt or a complex vector. Each cell must hold one value."
        )
    if encoded_classes := classes & _ENCODED_CLASSES:
        raise ValueError(
            f"the class {encoded_classes.pop()} is not supported. Convert it to a number, a Date or a difftime."
        )
    if classes & {"difftime", "Duration", "ITime"}:
        unit = next(iter(get_text_attribute(vector, "units")), None) or "secs"
        column = read_series(
            pd.Series(get_numbers(vector) * SECONDS_PER_UNIT[_TIME_UNITS[unit]]), origin, header
        )
        return mark_durations(column, column.value)
    series = _convert_vector(vector, classes)
    if "haven_labelled_spss" in classes:
        series = series.mask(_find_user_missing(vector, series))
    column = read_series(series, origin, header)
    if "factor" in classes:
        return replace(column, is_ordered="ordered" in classes)
    labels = get_attribute(vector, "labels")
    if labels is None or labels.info.type not in _ATOMIC_TYPES:
        return column
    pairs = zip(_list_values(labels), get_text_attribute(labels, "names"), strict=False)
    return apply_value_labels(column, {code: label for code, label in pairs if label and pd.notna(code)})


def _list_values(vector: RObject) -> Sequence[Any]:
    return get_strings(vector) if vector.info.type == RObjectType.STR else get_numbers(vector).tolist()


def _convert_vector(vector: RObject, classes: set[str | None]) -> pd.Series:
    if vector.info.type == RObjectType.STR:
        return pd.Series(get_strings(vector), dtype="str")
    if "integer64" in classes:  # bit64 stores an int64's bits in a double
        integers = np.asarray(vector.value).view(np.int64)
        return pd.Series(pd.arrays.IntegerArray(integers, integers == np.iinfo(np.int64).min))
    numbers = pd.Series(get_numbers(vector))
    if "factor" in classes:
        levels = [_NA_LEVEL if level is None else level for level in get_text_attribute(vector, "levels")]
        categories = list(dict.fromkeys(levels))
        return numbers.map(dict(enumerate(levels, 1))).astype(pd.CategoricalDtype(categories))
    if "Date" in classes:
        return _convert_timestamps(np.floor(numbers) * SECONDS_PER_UNIT["days"])
    if "POSIXct" in classes:
        zone = next(iter(get_text_attribute(vector, "tzone")), None) or get_localzone_name()  # as in R
        return _convert_timestamps(numbers).dt.tz_localize("UTC").dt.tz_convert(ZoneInfo(zone))
    return numbers.astype("boolean") if vector.info.type == RObjectType.LGL else numbers


def _convert_timestamps(seconds: pd.Series) -> pd.Series:
    if np.isinf(seconds).any():
        raise ValueError(f"row {np.isinf(seconds).argmax() + 1} holds an infinite date. Replace it with NA.")
    return pd.Series((seconds.to_numpy() * 1e6).round().astype("M8[us]"))


def _find_user_missing(vector: RObject, series: pd.Series) -> pd.Series:
    """Return the mask of the values that haven's `na_values` and `na_range` attributes declare missing."""
    codes, bounds = get_attribute(vector, "na_values"), get_attribute(vector, "na_range")
    is_missing = series.isin(_list_values(codes) if codes else [])
    return is_missing | series.between(*_list_values(bounds)) if bounds else is_missing
