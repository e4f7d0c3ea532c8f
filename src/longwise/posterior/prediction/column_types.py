"""Converts the columns of new data to the types and spellings that they had in the fit."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from longwise.design.encoding.scope import is_date, is_text
from longwise.design.repetition import strip_leading_zeros
from longwise.tables import Table
from longwise.tables.clean import get_column_setting
from longwise.tables.column import Column, make_string_array
from longwise.tables.dates import is_date as is_date_text
from longwise.tables.numerals import is_numeral, parse_numerals

Converter = Callable[[Column], Column]

_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}


def convert_columns(
    table: Table, fitted_table: Table, covariates: Collection[str], ids: Collection[str]
) -> Table:
    """Return `table` with the columns named in `covariates` and `ids` converted to their types in `fitted_table`.

    Loading a column raises DataError if it has no unambiguous conversion.
    """
    converters: dict[str, Converter] = {
        name: partial(_convert_ids, fitted_table.get_column(name))
        for name in filter(fitted_table.has_column, ids)
    }
    converters |= {
        name: _select_converter(fitted_table.read_covariate(name))
        for name in filter(fitted_table.has_column, covariates)
    }

    def convert_column(column: Column) -> Column:
        convert = get_column_setting(converters, column.name)
        return convert(column) if convert else column

    return table.map_columns(convert_column)


def _select_converter(fitted_values: pd.Series) -> Converter:
    if is_text(fitted_values):
        return partial(_convert_to_levels, list(fitted_values.cat.categories))
    return _convert_to_dates if is_date(fitted_values) else _convert_to_numbers


def _convert_to_numbers(column: Column) -> Column:
    column.raise_if_any(
        is_date_text(column.trimmed_text) & ~is_numeral(column.trimmed_text) & ~column.has_value,
        f"this is a date, but {column.name} held numbers in the fit. Give it as a number in the fit's unit.",
    )
    if (column.has_text & column.has_value).any() and (column.is_present & ~column.has_text).any():
        return column  # Reading the covariate validates partial value labels, which may be missing codes.
    booleans = _parse_booleans(column.trimmed_text.to_pylist())
    is_boolean = ~np.isnan(booleans) & ~column.has_value
    return replace(
        column,
        text=make_string_array(
            np.where(is_boolean, np.array(None), column.text.to_numpy(zero_copy_only=False))
        ),
        value=np.where(is_boolean, booleans, column.value),
        parse_options=replace(column.parse_options, type="number"),
    )


def _convert_to_dates(column: Column) -> Column:
    column.raise_if_any(
        column.is_present & ~is_date_text(column.trimmed_text),
        f"this is not a date, but {column.name} held dates in the fit. Write it as YYYY-MM-DD.",
    )
    return replace(
        column,
        value=np.full(len(column.value), np.nan),
        levels=None,
        parse_options=replace(column.parse_options, type=None),
    )


def _convert_to_levels(levels: list[str], column: Column) -> Column:
    """An entry that is not in `levels` takes the one level that has its numeric or Boolean value."""
    text = _match_spellings(column, levels, column.is_present)
    reading = replace(
        column.parse_options,
        type=column.parse_options.type if column.parse_options.type == "exact" else "text",
    )
    return replace(
        column,
        text=make_string_array(text),
        value=np.full(len(text), np.nan),
        levels=None,
        parse_options=reading,
    )


def _convert_ids(fitted_column: Column, column: Column) -> Column:
    """Ids are text, so 01 is not 1, unless one side was stored as numbers and cannot hold leading zeros."""
    is_stored_as_number = ~column.has_text | (not fitted_column.has_text.any())
    is_boolean = ~np.isnan(_parse_booleans(column.trimmed_text.to_pylist()))
    fitted_ids = fitted_column.format_entries().drop_null().unique().to_pylist()
    text = _match_spellings(column, fitted_ids, column.is_present & (is_stored_as_number | is_boolean))
    if column.parse_options.type != "exact":
        _check_leading_zeros(column, text, fitted_ids)
    original = column.format_entries().to_pylist()
    if text == original:
        return column
    entries = pd.DataFrame({"original": original, "converted": text})
    column.raise_if_any(
        (entries.groupby("converted")["original"].transform("nunique") > 1).to_numpy(),
        f"this and another id here have the same value, and {column.name} held numbers in the fit, so "
        "either could be the fitted id. Spell the fitted id in one way, and rename any other.",
    )
    return replace(column, text=make_string_array(text), value=np.full(len(text), np.nan), levels=None)


def _check_leading_zeros(column: Column, ids: list[str | None], fitted_ids: list[str]) -> None:
    """Reject an id that differs from one of `fitted_ids` only in leading zeros, since it is ambiguous."""
    known_ids, by_key = (
        set(fitted_ids),
        {strip_leading_zeros(fitted_id): fitted_id for fitted_id in fitted_ids},
    )
    for entry, new_id in enumerate(ids):
        if new_id and new_id not in known_ids and (fitted_id := by_key.get(strip_leading_zeros(new_id))):
            column.raise_if_any(
                np.arange(len(ids)) == entry,
                f"the fit has no such {column.name}, but has {fitted_id!r}, which differs only in leading zeros. "
                "If they are the same, use the fit's spelling, and otherwise give this one another id.",
            )


def _match_spellings(column: Column, spellings: list[str], is_convertible: np.ndarray) -> list[str | None]:
    """Return each entry's text, replaced where `is_convertible` by the element of `spellings` with the same value."""
    text: list[str | None] = column.format_entries().to_pylist()
    spellings_by_value: dict[float, list[str]] = {}
    for spelling, value in zip(spellings, _parse_values(list(spellings), "."), strict=True):
        spellings_by_value.setdefault(value, []).append(spelling)
    values = _parse_values(text, column.parse_options.decimal or ".")
    # A numeric cell has no original text, so it is ambiguous even if a candidate equals its formatting.
    is_exact = pd.Index(text).isin(spellings) & column.has_text
    for entry in np.flatnonzero(is_convertible & ~is_exact & ~np.isnan(values)):
        candidates = spellings_by_value.get(values[entry], [])
        if len(candidates) > 1:
            column.raise_if_any(
                np.arange(len(text)) == entry,
                f"this could be {' or '.join(map(repr, candidates))}, which are different values of "
                f"{column.name} in the fit. Give the column as text, with the fit's spelling.",
            )
        text[entry] = candidates[0] if candidates else text[entry]
    return text


def _parse_values(text: list[str | None], decimal_mark: str) -> np.ndarray:
    """Return the numeric or Boolean value of each string, or NaN if it has none or float64 would round it."""
    numbers = parse_numerals(make_string_array(text), decimal_mark)
    return np.where(np.abs(numbers) < 2.0**53, numbers, _parse_booleans(text))


def _parse_booleans(text: list[str | None]) -> np.ndarray:
    return np.array([_BOOLEAN_VALUES.get((entry or "").casefold(), np.nan) for entry in text], float)
