"""Dates and durations that SPSS, Stata and SAS store as numbers with a display format."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longwise.arrays import FloatArray
from longwise.tables.column import Column, format_numbers, make_string_array

_SECONDS_PER_DAY = 86_400.0
SECONDS_PER_UNIT = {
    "seconds": 1.0,
    "minutes": 60.0,
    "hours": 3_600.0,
    "days": _SECONDS_PER_DAY,
    "weeks": 7 * _SECONDS_PER_DAY,
    "months": 365.25 / 12 * _SECONDS_PER_DAY,
    "years": 365.25 * _SECONDS_PER_DAY,
}
_EPOCH = np.datetime64("1960-01-01", "us")  # of Stata and SAS
_SPSS_EPOCH_SECONDS = float((np.datetime64("1582-10-14") - _EPOCH) / np.timedelta64(1, "s"))
_SECONDS_RANGE = (np.array(["1000-01-01", "9999-12-31T23:59:59"], "M8[us]") - _EPOCH) / np.timedelta64(1, "s")
# A time-of-day format also displays timestamps. Values beyond ten years, which is 1970, are timestamps.
_MAX_CLOCK_SECONDS = 3653 * _SECONDS_PER_DAY

_SPSS_DATE = re.compile("[AEJS]?DATE|QYR|MOYR|WKYR|DATETIME|YMDHMS")
_SPSS_DURATION = re.compile("[DM]?TIME")
_SAS_LANGUAGE = (
    "(?:EUR|AFR|CAT|CRO|CSY|DAN|DES|DEU|ENG|ESP|FIN|FRA|FRS|HUN|ITA|MAC|NLD|NOR|POL|PTG|RUS|SLO|SVE)"
)
_SAS_DATE = re.compile(
    "DATE|DAY|DOWNAME|JULDAY|JULIAN|PDJUL[GI]|(?:DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|YYQZ|MONNAME|"
    "MONTH|MONYY|QTRR?|WEEKDAT[EX]|WEEKDAY|(?:YY)?WEEK[UVW]|WORDDAT[EX]|YEAR|YYMON|(?:[BE]|IS)8601DA|"
    f"NLDATE[A-Z]*|NENGO|MINGUO|HDATE|HEBDATE|{_SAS_LANGUAGE}DF(?:DD|DE|DN|DWN|MN|MY|WDX|WKX)"
)
_SAS_TIMESTAMP = re.compile(
    "DATETIME|DATEAMPM|MDYAMPM|DT(?:DATE|MONYY|WKDATX|YEAR|YYQC|WEEKV)|(?:[BE]|IS)8601(?:D[NTXZ]|LX)|"
    f"NLDATM[A-Z]*|{_SAS_LANGUAGE}DFDT"
)
_SAS_DURATION = re.compile("TIME|HHMM|HOUR|MMSS")
_SAS_CLOCK = re.compile("TOD|TIMEAMPM|NLTIME|NLTIMAP|(?:[BE]|IS)8601(?:T[MXZ]|LZ)")
_STATA_FORMAT = re.compile(r"%-?(?:t(?P<unit>[cCdwmqhyb])|d)(?P<details>.*)")
_STATA_CLOCK = re.compile(r"(?:[Hh]{2}|MM|mm|SS|ss|\.s+|[aA]\.?[mM]\.?|!.|[-_+:.,/\\ ])+")
_STATA_PERIOD_MONTHS = {"m": 1, "q": 3, "h": 6}
# Stata's %tC counts the leap second that preceded the start of each of these months.
_LEAP_MONTHS = np.array(
    [f"{year}-01" for year in (*range(1973, 1981), 1988, 1990, 1991, 1996, 1999, 2006, 2009, 2017)]
    + [f"{year}-07" for year in (1972, 1981, 1982, 1983, 1985, 1992, 1993, 1994, 1997, 2012, 2015)],
    "M8[M]",
)


def get_format_name(display_format: str) -> str:
    """Return an SPSS or SAS format without its width and decimals: `ARMF8.` gives `ARMF`."""
    return re.sub(r"\d*(?:\.\d*)?$", "", display_format.strip()).upper()


def apply_spss_format(column: Column, display_format: str) -> Column:
    name = get_format_name(display_format)
    if _SPSS_DATE.fullmatch(name):
        return _mark_dates(column, column.value + _SPSS_EPOCH_SECONDS)
    return mark_durations(column, column.value) if _SPSS_DURATION.fullmatch(name) else column


def apply_sas_format(column: Column, display_format: str) -> Column:
    name = get_format_name(display_format)
    if _SAS_DATE.fullmatch(name):
        return _mark_dates(column, np.floor(column.value) * _SECONDS_PER_DAY)
    if _SAS_TIMESTAMP.fullmatch(name):
        return _mark_dates(column, column.value)
    if _SAS_CLOCK.fullmatch(name):
        return _mark_clock_times(column, column.value)
    return mark_durations(column, column.value) if _SAS_DURATION.fullmatch(name) else column


def apply_stata_format(column: Column, display_format: str) -> Column:
    match = _STATA_FORMAT.fullmatch(display_format)
    if not match:
        return column
    unit = match["unit"] or "d"
    if unit == "b":  # a business calendar is defined in a separate file, so only the day number is known
        return column.replace_parse_options(temporal="business_day")
    if unit == "d":
        return _mark_dates(column, np.floor(column.value) * _SECONDS_PER_DAY)
    if unit not in "cC":
        return _mark_dates(column, _compute_period_starts(column.value, unit))
    seconds = column.value / 1000
    if unit == "C":
        leap_ends = np.sort(_LEAP_MONTHS - _EPOCH) / np.timedelta64(1, "s") + 1 + np.arange(len(_LEAP_MONTHS))
        seconds = seconds - np.searchsorted(leap_ends, seconds, side="right")
    return (_mark_clock_times if _STATA_CLOCK.fullmatch(match["details"]) else _mark_dates)(column, seconds)


def _compute_period_starts(periods: FloatArray, unit: str) -> FloatArray:
    """Return the seconds from 1960 to the first day of each Stata week, month, quarter, half-year or year."""
    is_valid = np.abs(periods) < 1e6
    counts = np.floor(np.where(is_valid, periods, 0)).astype(np.int64)
    if unit == "w":  # every year has 52 weeks, and the last one is longer
        months, days = 12 * (counts // 52), 7 * (counts % 52)
    else:
        months = 12 * (counts - 1960) if unit == "y" else counts * _STATA_PERIOD_MONTHS[unit]
        days = np.zeros_like(counts)
    starts = (np.datetime64("1960-01") + months.astype("m8[M]")).astype("M8[D]") - np.datetime64("1960-01-01")
    return np.where(is_valid, (starts.astype(np.int64) + days) * _SECONDS_PER_DAY, np.nan)


def _mark_clock_times(column: Column, seconds: FloatArray) -> Column:
    return (_mark_dates if (np.abs(seconds) > _MAX_CLOCK_SECONDS).any() else mark_durations)(column, seconds)


def _mark_dates(column: Column, seconds: FloatArray) -> Column:
    """Give each entry the ISO 8601 text of `seconds` since 1960. `clean_column` then removes the stored numbers."""
    is_valid = (seconds >= _SECONDS_RANGE[0]) & (seconds <= _SECONDS_RANGE[1])
    # Milliseconds are the finest unit that a double resolves in SPSS's seconds since 1582.
    offsets = np.round(np.where(is_valid, seconds, 0) * 1000).astype(np.int64).astype("m8[ms]")
    text = pa.array(_EPOCH + offsets, mask=~is_valid).cast(pa.large_string())
    text = pc.replace_substring_regex(text, r"(?: 00:00:00)?\.0+$", "")
    text = pc.coalesce(column.text, text, format_numbers(column.value))
    return replace(column, text=text, levels=None).replace_parse_options(temporal="date")


def mark_durations(column: Column, seconds: FloatArray) -> Column:
    """Make `seconds` the entries' values, with text such as `26:00:00` for messages and for use as levels."""
    text = pc.coalesce(
        column.text, make_string_array([_format_duration(value) for value in seconds.tolist()])
    )
    return replace(column, text=text, value=seconds).replace_parse_options(temporal="duration")


def _format_duration(seconds: float) -> str | None:
    if not np.isfinite(seconds):
        return None
    minutes, remainder = divmod(round(abs(seconds), 6), 60)
    text = f"{'-' * (seconds < 0)}{minutes // 60:02.0f}:{minutes % 60:02.0f}:{remainder:09.6f}"
    return text.removesuffix(".000000")
