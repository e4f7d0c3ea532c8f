"""Parse a column as numbers, an outcome, ids or a covariate. Ambiguous cells raise `DataError`."""

import re
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from longwise.arrays import BoolArray, FloatArray
from longwise.errors import DataError
from longwise.limits import MAX_MAGNITUDE
from longwise.tables.clean import MISSING_TOKENS
from longwise.tables.column import (
    Column,
    RowOrigin,
    format_for_message,
    format_numbers,
    is_in,
    make_string_array,
    make_text_column,
    match_pattern,
    quote_text,
    to_bool_array,
)
from longwise.tables.dates import is_date, read_dates
from longwise.tables.numerals import is_numeral, parse_plain_numerals, read_numerals
from longwise.tables.temporal import SECONDS_PER_UNIT

_TRUE_TOKENS, _FALSE_TOKENS = ("true", "yes"), ("false", "no")
_BOOLEAN_INITIALS = ("y", "n"), ("t", "f")
_INFINITE = r"(?i)[-+]?inf(?:inity)?"
_NUMBER_WITH_UNIT = r"[^\pL\d]{0,3}\d[\d.,:]*[^\d]{0,8}"  # 12%, $40, 71.5 kg, <50, 12:30
_SPREADSHEET_ERRORS = ("#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!")
_DATE_HEADER = re.compile(r"(?i)(?<!candi)(?<!up)date|datum|dob")
_SERIAL_DATE_RANGE = (7306, 54789)  # 1920 to 2050, in a spreadsheet's days
_MAX_CACHED_LEVELS = 100
_MAX_LEVELS_WITH_UNIT = 12  # more distinct values indicate measurements, not doses or bands
_MAX_FRACTIONAL_LEVELS_WITH_UNIT = 6  # the same, if most values have decimals


def read_numbers(column: Column) -> FloatArray:
    return _read_entry_numbers(column, column.is_present)[column.codes]


def read_outcome(column: Column) -> FloatArray:
    """Return each row's number. A yes or no label overrides its code, since surveys often use 1 and 2."""
    if column.has_value.any() and not column.has_text.any():
        return read_numbers(column)
    lowercase_text = pc.utf8_lower(column.trimmed_text)
    is_true, is_false = is_in(lowercase_text, _TRUE_TOKENS), is_in(lowercase_text, _FALSE_TOKENS)
    for pair in _BOOLEAN_INITIALS:  # if other values occur, a letter may be a missing-value code
        if np.array_equal(is_in(lowercase_text, pair), column.is_present):
            is_true, is_false = is_in(lowercase_text, pair[:1]), is_in(lowercase_text, pair[1:])
    if column.parse_options.type == "number":
        is_true, is_false = is_true & ~column.has_value, is_false & ~column.has_value
    is_other = column.is_present & ~is_true & ~is_false
    if not (_is_numeric(column) | is_true | is_false).any():
        _reject_text_outcome(column, is_other)
    values = _read_entry_numbers(column, is_other)
    if (is_true | is_false).any():
        column.raise_if_any(
            is_other & (column.has_value & column.has_text | (values != 0) & (values != 1)),
            "other cells of this outcome are yes or no. Correct this one, or add it to `missing`. To give "
            f"the words their numbers, add recode.{column.toml_key} = {{ no = 0, yes = 1 }}, spelt as they are.",
        )
    return np.select([is_true, is_false], [1.0, 0.0], values)[column.codes]


def _reject_text_outcome(column: Column, is_text: BoolArray) -> None:
    levels = sorted(column.trimmed_text.filter(is_text).unique().to_pylist())
    if len(levels) == 2:
        advice = (
            f"If {format_for_message(levels[1])} is the event, add recode.{column.toml_key} = "
            f"{{ {quote_text(levels[0])} = 0, {quote_text(levels[1])} = 1 }} to the model file."
        )
    else:
        advice = 'Give the words numbers with `recode`, declare them in `missing`, or use family = "ordinal".'
    column.raise_if_any(
        is_text, f"this is not a number, and nor is any other value of this outcome. {advice}"
    )


def read_ids(column: Column) -> np.ndarray:
    return _read_entry_ids(column).to_numpy(zero_copy_only=False)[column.codes]


def read_categorical_ids(column: Column) -> pd.Categorical:
    """Return the ids as a categorical whose categories are the observed ids, sorted as strings."""
    entries = _read_entry_ids(column).to_pylist()
    return _encode_entries(column, entries, _build_id_dtype(frozenset(entries)))


@lru_cache(maxsize=4)
def _build_id_dtype(ids: frozenset[str]) -> pd.CategoricalDtype:
    """It is cached since a study's replicates have the same ids, and pandas is slow to validate categories."""
    return pd.CategoricalDtype(pd.Index(sorted(ids), dtype="str"))


def _encode_entries(column: Column, entries: list[str | None], dtype: pd.CategoricalDtype) -> pd.Categorical:
    """Return the rows of `column`, whose entries have the text `entries`, as a categorical of `dtype`."""
    code_by_entry = {category: code for code, category in enumerate(dtype.categories.tolist())} | {None: -1}
    codes = np.array([code_by_entry[entry] for entry in entries], np.int64)
    return pd.Categorical.from_codes(codes[column.codes], dtype=dtype, validate=False)


def _read_entry_ids(column: Column) -> pa.Array:
    column.raise_if_any(
        ~column.is_present,
        "an id cannot be missing. Fill it in or remove the row. If this id is also a code in `missing`, "
        "declare that code for its own columns alone, in `missing_in`.",
    )
    if not column.has_text.any():  # stored numbers have none of the faults of text
        return format_numbers(column.value)
    text = column.format_entries()
    labels = column.strip_label_codes() if column.shared_labels else text
    if column.has_value.all() and (not column.has_text.all() or len(labels.unique()) < len(text)):
        text = format_numbers(column.value)  # incomplete or non-unique labels cannot be ids
    if column.parse_options.type != "exact":
        column.raise_if_any(
            match_pattern(text, r"\d(?:[.,]\d{1,9})?E\+[1-9]\d"),
            "a spreadsheet has rounded this long id. Save the ids again as text.",
        )
        if match_pattern(text, r"-?\d+(?:[.,]0{1,2})?").all():
            text = pc.replace_substring_regex(text, r"[.,]0+$", "")
        _reject_possible_missing_tokens(column, text)
        _reject_near_duplicates(column, text, "ids")
    return text


def read_covariate(column: Column) -> pd.Series:
    declared_type = column.parse_options.type
    has_declared_levels = column.levels is not None and np.array_equal(column.has_text, column.is_present)
    if declared_type == "number" or (
        not declared_type and (column.parse_options.temporal or not column.has_text.any())
    ):
        values = read_numbers(column)
        _check_serial_dates(column)
    elif (factor := _read_plain_factor(column)) is not None:
        values = factor
    elif declared_type or has_declared_levels:
        values = _read_factor(column)
    elif _is_majority(column, _is_numeric(column)):
        extra_advice = f' If the column is a factor, add types.{column.toml_key} = "text".'
        values = _read_entry_numbers(column, column.is_present, extra_advice)[column.codes]
        _check_serial_dates(column)
    elif _is_majority(column, is_date(column.trimmed_text)):
        values = read_dates(column).array.take(column.codes)
    else:
        _reject_unit_suffixes(column)
        values = _read_factor(column)
    return pd.Series(values, name=column.name)


def _check_serial_dates(column: Column) -> None:
    """Reject a spreadsheet's serial dates, to which `time_unit` would silently not apply."""
    options = column.parse_options
    if (
        options.time_unit in (None, "days")
        or options.type
        or options.temporal
        or not _DATE_HEADER.search(column.name)
    ):
        return
    values = read_numerals(column)[column.is_present]
    if ((values >= _SERIAL_DATE_RANGE[0]) & (values < _SERIAL_DATE_RANGE[1])).all():
        column.raise_if_any(
            column.is_present,
            f'this looks like a date saved as a number of days, but time_unit = "{options.time_unit}" applies '
            f'only to dates. Format the column as dates, or add types.{column.toml_key} = "number" to the model file.',
        )


def _is_numeric(column: Column) -> BoolArray:
    if parse_plain_numerals(column) is not None:
        return column.has_text
    return column.has_value | is_numeral(column.trimmed_text) | match_pattern(column.trimmed_text, _INFINITE)


def _is_majority(column: Column, entry_mask: BoolArray) -> bool:
    """Whether `entry_mask` covers at least half of the non-missing rows, or most of the distinct entries."""
    is_other = column.is_present & ~entry_mask
    return bool(
        entry_mask[column.codes].sum() >= is_other[column.codes].sum() or entry_mask.sum() > is_other.sum()
    )


def _read_entry_numbers(column: Column, is_requested: BoolArray, extra_advice: str = "") -> FloatArray:
    values = read_numerals(column)
    unparsed_text = column.trimmed_text
    if column.has_text.any():
        unparsed_text = pc.if_else(np.isnan(values) | column.has_value, unparsed_text, None)
    column.raise_if_any(
        is_requested & (np.isinf(values) | match_pattern(unparsed_text, _INFINITE)),
        "this is not a finite number. Correct it, or leave the cell empty.",
    )
    column.raise_if_any(
        is_requested & (np.abs(values) > MAX_MAGNITUDE),
        f"a number's size cannot exceed {MAX_MAGNITUDE:g}. Correct it, or if it is a code declare it in `missing`.",
    )
    is_text = is_requested & np.isnan(values)
    if is_text.any():
        token = quote_text((column.format_cell(column.find_first_row(is_text)) or "").strip())
        column.raise_if_any(
            is_text,
            f"this is not a number. Correct it, or if it means missing add missing = [{token}] to the model "
            f"file.{extra_advice}",
        )
    if column.parse_options.temporal == "duration":
        return _convert_durations(column, is_requested)
    is_labelled = is_requested & column.has_text & column.has_value
    if (
        column.levels is not None
        and column.parse_options.type != "number"
        and (is_requested & ~column.has_text).any()
    ):
        _reject_partial_labels(column, is_labelled)
    return values


def _convert_durations(column: Column, is_requested: BoolArray) -> FloatArray:
    """Return the entries' durations in the model's `time_unit`."""
    column.raise_if_any(
        is_requested & ~column.has_value,
        "the column's other cells are durations, and this one has no unit. Correct it, or add it to `missing`.",
    )
    column.raise_if_any(
        is_requested & is_in(column.trimmed_text, column.levels or ()),
        f"this is a value label among durations. If it means missing, add it to missing_in.{column.toml_key}.",
    )
    if column.parse_options.time_unit is None:
        column.raise_if_any(
            is_requested,
            'this is a duration, so the model needs a unit of time. Add time_unit = "hours" at its top, or one '
            f'of {", ".join(SECONDS_PER_UNIT)}. If the column is a factor, add types.{column.toml_key} = "text".',
        )
    return column.value / SECONDS_PER_UNIT[column.parse_options.time_unit or "seconds"]


def _reject_partial_labels(column: Column, is_labelled: BoolArray) -> None:
    """Reject partial value labels, which may mark a scale's endpoints or a missing code such as 99."""
    if is_labelled.any():
        code = column.value[column.codes[column.find_first_row(is_labelled)]]
        column.raise_if_any(
            is_labelled,
            f"this is the label of {code:g}, but other values have no label. If it means missing, add "
            f"missing_in.{column.toml_key} = [{code:g}] to the model file; otherwise add "
            f'types.{column.toml_key} = "number" or "text".',
        )


def _reject_unit_suffixes(column: Column) -> None:
    if len(column.value) <= _MAX_FRACTIONAL_LEVELS_WITH_UNIT:
        return
    has_unit = match_pattern(column.trimmed_text, _NUMBER_WITH_UNIT)
    is_fractional = has_unit & match_pattern(column.trimmed_text, r".*\d[.,]\d.*")
    max_level_count = (
        _MAX_FRACTIONAL_LEVELS_WITH_UNIT if _is_majority(column, is_fractional) else _MAX_LEVELS_WITH_UNIT
    )
    if has_unit.sum() > max_level_count and _is_majority(column, has_unit):
        column.raise_if_any(
            has_unit & ~_is_numeric(column),
            "this looks like a number with a unit or sign. Keep the number alone, or if the column is a "
            f'factor add types.{column.toml_key} = "text" to the model file.',
        )


def _read_factor(column: Column) -> pd.Categorical:
    text = column.format_entries()
    if column.parse_options.type != "exact":
        _reject_possible_missing_tokens(column, text)
        _reject_near_duplicates(column, text, "levels")
    levels = _sort_levels(column, text.drop_null().unique())
    return _encode_entries(column, text.to_pylist(), pd.CategoricalDtype(levels.to_pylist()))


def _read_plain_factor(column: Column) -> pd.Categorical | None:
    """Return None unless `column` is a valid factor of a few words, whatever the frequencies of its entries."""
    if column.has_value.any() or not 0 < len(column.value) <= _MAX_CACHED_LEVELS:
        return None
    entries = column.trimmed_text.to_pylist()
    dtype = _build_plain_factor_dtype(frozenset(entries) - {None}, column.levels)
    return None if dtype is None else _encode_entries(column, entries, dtype)


@lru_cache(maxsize=64)
def _build_plain_factor_dtype(
    entries: frozenset[str], declared_levels: tuple[str, ...] | None
) -> pd.CategoricalDtype | None:
    """It is cached since a study's replicates have the same levels, and the checks of text are slow."""
    text = make_string_array(sorted(entries))
    column = replace(make_text_column(text, RowOrigin("", np.arange(len(text))), ""), levels=declared_levels)
    if not entries or (_is_numeric(column) | is_date(text) | match_pattern(text, _NUMBER_WITH_UNIT)).any():
        return None
    try:
        return _read_factor(column).dtype
    except DataError:  # The caller's general path raises it again, with the location of the cell.
        return None


def _sort_levels(column: Column, levels: pa.Array) -> pa.Array:
    """Sort `levels` by code, or else by declared order, then numerically, then alphabetically."""
    if np.array_equal(column.has_value, column.is_present) and not _are_all_declared(column, levels):
        return column.format_entries().take(np.argsort(column.value)).drop_null().unique()
    declared_levels = pa.array([level.strip() for level in column.levels or ()], levels.type)
    is_decimal = match_pattern(levels, r"-?\d+(?:\.\d+)?")
    sort_keys = {
        "declared": pc.index_in(levels, declared_levels),
        "number": pc.if_else(is_decimal, levels, None).cast(pa.float64()),
        "text": levels,
    }
    return levels.take(pc.sort_indices(pa.table(sort_keys), [(key, "ascending") for key in sort_keys]))


def _are_all_declared(column: Column, levels: pa.Array) -> bool:
    return bool(is_in(levels, [level.strip() for level in column.levels or ()]).all())


def _reject_possible_missing_tokens(column: Column, text: pa.Array) -> None:
    tokens = [*map(str.lower, MISSING_TOKENS), *_SPREADSHEET_ERRORS]
    column.raise_if_any(
        is_in(pc.utf8_lower(text), tokens) & ~column.has_value,
        "this could be a name or could mean missing. Correct it, or add it to `missing` in the model file, "
        f'or to keep it add types.{column.toml_key} = "exact".',
    )


def _reject_near_duplicates(column: Column, text: pa.Array, noun: str) -> None:
    normalized = pc.replace_substring_regex(
        pc.utf8_lower(pc.utf8_normalize(text, "NFKD")), r"[\s\pZ\pC]|\.$", ""
    )
    if pc.count_distinct(normalized) == pc.count_distinct(text):
        return
    entries = pd.DataFrame({"text": text.to_pandas(), "normalized": normalized.to_pandas()})
    entries["rows"] = np.bincount(column.codes, minlength=len(text))
    most_frequent = (
        entries.sort_values("rows", ascending=False, kind="stable")
        .groupby("normalized")["text"]
        .transform("first")
    )
    most_frequent = most_frequent.sort_index()
    is_variant = (most_frequent != entries["text"]).to_numpy(bool) & to_bool_array(text.is_valid())
    row = column.find_first_row(is_variant)
    variant_text, frequent_text = entries["text"][column.codes[row]], most_frequent[column.codes[row]]
    raise column.make_cell_error(
        row,
        f"this and {format_for_message(frequent_text)} differ only in letter case, spaces or a final stop. If they are the "
        "same, add "
        f"recode.{column.toml_key} = {{ {quote_text(variant_text)} = {quote_text(frequent_text.strip())} }} "
        "to the model file; if they "
        f'are different {noun}, add types.{column.toml_key} = "exact".',
    )
