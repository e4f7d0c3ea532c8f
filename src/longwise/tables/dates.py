"""Parse dates in common formats. The day-month order is inferred from the column or set by `date_order`."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from longwise.arrays import BoolArray, FloatArray
from longwise.tables.column import Column, match_digit_pattern, match_pattern
from longwise.tables.time_zones import MIXED_ZONE, infer_time_zone, localize_times

_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MONTH_NUMBER = {
    name[:length]: number for number, name in enumerate(_MONTHS, 1) for length in (3, 4, len(name))
}
_MONTH_NAME = "|".join(_MONTH_NUMBER)
_TIME = (
    r"(?:(?:t|,? +|:)(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|(?P<zone>[-+]\d\d):?(?P<zone_minute>\d\d)?)?)?"
)
_DAY = r"(?P<day>\d{1,2})(?:st|nd|rd|th|\.)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_UNAMBIGUOUS_PATTERNS = (
    r"(?P<year>\d{4})[-/.](?P<month>\d{1,2}|" + _MONTH_NAME + r")[-/.](?P<day>\d{1,2})",
    rf"{_WEEKDAY}{_DAY}[-/ ]?(?P<month>{_MONTH_NAME})\.?,?[-/ ]?{_YEAR}",
    rf"{_WEEKDAY}(?P<month>{_MONTH_NAME})\.?[-/ ]{_DAY},?[-/ ]{_YEAR}",
)
_PATTERN_BY_ORDER = {
    "dmy": rf"(?P<day>\d{{1,2}})[-/.] ?(?P<month>\d{{1,2}})[-/.] ?{_YEAR}",
    "mdy": rf"(?P<month>\d{{1,2}})[-/.] ?(?P<day>\d{{1,2}})[-/.] ?{_YEAR}",
    "ymd": r"(?P<year>\d\d)[-/.](?P<month>\d{1,2})[-/.](?P<day>\d{1,2})",
}
# Two-digit years up to 39 are 20xx, and from 69 they are 19xx. Programs disagree on the years between.
_LAST_SHORT_YEAR, _FIRST_SHORT_YEAR = 39, 69
_BIRTH_HEADER = re.compile(
    r"birth|born|brth|dob|b_?date|b_?day|geb(?:urt|oor|_?dat)|naiss|nacim|nasci", re.IGNORECASE
)
_OFFSET = r":\d\d(?:\.\d+)? ?(?:[ap]m)? ?(?P<sign>z|utc|[-+])(?P<hour>\d\d)?:?(?P<minute>\d\d)?$"


def is_date(text: pa.Array) -> BoolArray:
    """Return the mask of cells in `text` that match a date pattern."""
    patterns = "|".join((*_UNAMBIGUOUS_PATTERNS, *_PATTERN_BY_ORDER.values()))
    return match_digit_pattern(pc.utf8_lower(text), f"(?:{patterns}){_TIME}")


def read_dates(column: Column) -> pd.Series:
    """Return each entry as a timestamp, in the column's time zone if it has one, or NaT if it is missing."""
    text = pc.utf8_lower(column.trimmed_text)
    times = _read_naive_times(column, text)
    _check_century(column, times)
    if not column.parse_options.keeps_time_zone:
        return pd.Series(times)
    offsets, zone = _parse_offsets(text), column.parse_options.time_zone
    has_offset = ~np.isnan(offsets)
    if zone is None and has_offset.any():
        zone = infer_time_zone(times[has_offset], offsets[has_offset])
    if zone is None:
        return pd.Series(times)
    if zone == MIXED_ZONE and has_offset.any():
        column.raise_if_any(
            column.is_present & ~has_offset,
            "other cells have UTC offsets of several time zones. Give this one its offset.",
        )
    series = pd.Series(times)
    return series.dt.tz_localize("UTC").dt.tz_convert(zone).where(has_offset, localize_times(series, zone))


def get_time_zone(column: Column) -> str | None:
    """Return the time zone of a date column, or None if its dates are naive or it has no dates."""
    if not column.is_present.any() or not np.array_equal(is_date(column.trimmed_text), column.is_present):
        return None
    if np.isnan(_parse_offsets(pc.utf8_lower(column.trimmed_text))).all():
        return column.parse_options.time_zone
    zone = read_dates(column).dt.tz
    return None if zone is None else pa.lib.tzinfo_to_string(zone)


def _parse_offsets(text: pa.Array) -> FloatArray:
    """Return each cell's UTC offset in seconds, or NaN if it has none."""
    fields = pa.Table.from_struct_array(pc.extract_regex(text, _OFFSET)).to_pandas()
    hours, minutes = (fields[name].replace("", "0").astype(float).to_numpy() for name in ("hour", "minute"))
    return np.where(fields["sign"] == "-", -1, 1) * (3600 * hours + 60 * minutes)


def _read_naive_times(column: Column, text: pa.Array) -> np.ndarray:
    """Return each entry as a datetime64, in UTC if the cell has an offset."""
    earliest_year = column.parse_options.earliest_year or 1900 + _FIRST_SHORT_YEAR
    unambiguous_times = np.full(len(text), np.datetime64("NaT", "us"))
    for pattern in _UNAMBIGUOUS_PATTERNS:
        unambiguous_times = np.where(
            np.isnat(unambiguous_times), _parse_timestamps(text, pattern, earliest_year), unambiguous_times
        )

    orders = [column.parse_options.date_order] if column.parse_options.date_order else list(_PATTERN_BY_ORDER)
    candidates = [
        np.where(
            np.isnat(unambiguous_times),
            _parse_timestamps(text, _PATTERN_BY_ORDER[order], earliest_year),
            unambiguous_times,
        )
        for order in orders
    ]
    best_times = min(candidates, key=lambda dates: np.isnat(dates).sum())
    column.raise_if_any(
        column.is_present & np.isnat(best_times),
        "this is not a date like the column's others. Correct it or the key `date_order`, or add it to "
        f'`missing`. If the column holds no dates, add types.{column.toml_key} = "text".',
    )
    for candidate_times in candidates:
        if np.array_equal(np.isnat(candidate_times), np.isnat(best_times)):
            column.raise_if_any(
                column.is_present & (candidate_times != best_times),
                'the order of day, month and year is ambiguous. Add date_order = "dmy", "mdy" or "ymd" '
                "to the model file.",
            )
    return best_times


def find_assumed_centuries(column: Column) -> BoolArray:
    """Return the mask of entries with a two-digit year, unless `earliest_year` is set."""
    date_part = pc.replace_substring_regex(
        pc.utf8_lower(column.trimmed_text), r"(?:t|,? +|:)\d{1,2}:\d\d.*$", ""
    )
    has_short_year = column.has_text & ~match_pattern(date_part, r".*\d{4}.*")
    return has_short_year & (column.parse_options.earliest_year is None)


def format_century_advice(column: Column) -> str:
    return (
        f"Write years with four digits, or add earliest_year.{column.toml_key} = 1920 to the model file, with the "
        "first of the 100 years that the dates lie in."
    )


def _check_century(column: Column, times: np.ndarray) -> None:
    year = times.astype("datetime64[Y]").astype(np.int64) + 1970
    is_ambiguous = year > 2000 + _LAST_SHORT_YEAR
    if not column.is_stored:
        # A future date, or a birth date in 20xx, may denote the same year in 19xx.
        is_birth = _BIRTH_HEADER.search(" ".join((column.name, *column.headers))) is not None
        is_ambiguous |= (times > np.datetime64("today") + np.timedelta64(1, "D")) | (
            is_birth & (year >= 2000)
        )
    if is_ambiguous.any():
        column.raise_if_any(
            is_ambiguous & find_assumed_centuries(column),
            f"the century of this date is ambiguous. {format_century_advice(column)}",
        )


def _parse_timestamps(text: pa.Array, pattern: str, earliest_year: int) -> np.ndarray:
    regex_groups = pc.extract_regex(text, f"^{pattern}{_TIME}$")
    is_match = regex_groups.is_valid().to_numpy(zero_copy_only=False)
    dates = np.full(len(text), np.datetime64("NaT", "us"))
    if is_match.any():
        fields = pa.Table.from_struct_array(regex_groups.filter(is_match)).to_pandas()
        dates[is_match] = (_build_dates(fields, earliest_year) + _build_time_offsets(fields)).to_numpy(
            "datetime64[us]"
        )
    return dates


def _build_dates(fields: pd.DataFrame, earliest_year: int) -> pd.Series:
    year = fields["year"].astype(int)
    year = year.where(year >= 100, earliest_year + (year - earliest_year) % 100)
    month = fields["month"].map(_MONTH_NUMBER).fillna(pd.to_numeric(fields["month"], errors="coerce"))
    calendar = {"year": year, "month": month, "day": fields["day"].astype(int)}
    return pd.to_datetime(pd.DataFrame(calendar), errors="coerce")


def _build_time_offsets(fields: pd.DataFrame) -> pd.Series:
    names = ("hour", "minute", "second", "zone", "zone_minute")
    hour, minute, second, zone, zone_minute = (fields[name].replace("", "0").astype(float) for name in names)
    hour = hour.where(fields["half"] == "", hour % 12 + 12 * (fields["half"] == "pm"))
    seconds = 3600 * (hour - zone) + 60 * (minute - np.copysign(zone_minute, zone)) + second
    return pd.to_timedelta(seconds.where((hour <= 24) & (minute < 60) & (second < 61)), unit="s")
