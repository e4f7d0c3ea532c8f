"""Apply the model file's missing-value codes and `recode` mappings to a column."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longwise.arrays import BoolArray
from longwise.spec.source import Cell, FileSource
from longwise.tables.column import (
    Column,
    RowOrigin,
    format_numbers,
    is_all_null,
    is_in,
    make_string_array,
    make_text_column,
)
from longwise.tables.na_level import resembles_level
from longwise.tables.numerals import is_numeral, parse_numerals, read_numerals

MISSING_TOKENS = ("", "NA", "N/A", "#N/A", "NaN", "NULL", ".")
# R's NA_integer_ and bit64's NA_integer64_, which reach other programs as the smallest integers.
_INTEGER_NA = (-(2**31), -(2**63))


def normalize_name(name: str) -> str:
    """Return `name` in NFC form, case-folded, with its whitespace trimmed and collapsed."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def clean_column(column: Column, source: FileSource) -> Column:
    """Return `column` recoded, with null missing entries. `column.name` selects the settings in `source`."""
    column = replace(column, text=_normalize_unicode(column.text)).replace_parse_options(
        decimal=source.decimal,
        date_order=source.date_order,
        earliest_year=get_column_setting(source.earliest_year, column.name)
        or column.parse_options.earliest_year,
        type=get_column_setting(source.types, column.name),
        keeps_time_zone=True,
    )
    ordinal_levels = _clean_levels(column, source)
    column = _resolve_stored_dates(column, source)
    return replace(_clean_entries(column, source), ordinal_levels=ordinal_levels)


def _clean_entries(column: Column, source: FileSource) -> Column:
    is_na = is_in(column.trimmed_text, ["NA"]) & ~column.has_value
    column = _apply_recode(column, get_column_setting(source.recode, column.name) or {})
    is_declared = _match_cells(
        column, (*source.missing, *(get_column_setting(source.missing_in, column.name) or ()))
    )
    is_integer_na = is_in(column.trimmed_text, [*map(str, _INTEGER_NA)])
    for code in _INTEGER_NA:
        is_integer_na = is_integer_na | (column.value == code)
    is_missing = is_in(column.trimmed_text, MISSING_TOKENS) & ~column.has_value | is_declared | is_integer_na
    if is_na.any():
        is_na &= is_in(column.trimmed_text, ["NA"]) & ~is_declared
    may_be_level = is_na.any() and _may_have_na_level(column, ~is_missing)
    if not is_missing.any() and not may_be_level and column.is_ambiguous_na is None:
        return column
    return replace(
        column,
        text=pc.if_else(is_missing, None, column.text),
        value=np.where(is_missing, np.nan, column.value),
        is_ambiguous_na=is_na if may_be_level else None,
    )


def _may_have_na_level(column: Column, is_present: BoolArray) -> bool:
    other_levels = column.trimmed_text.filter(is_present).drop_null()
    is_declared_level = "NA" in (column.levels or ()) and not is_numeral(other_levels).any()
    has_word = pc.utf8_is_alpha(other_levels).true_count > 0
    if not (is_declared_level or (has_word and resembles_level(other_levels.to_pylist()))):
        return False
    return not (column.is_na_unquoted and column.is_na_unquoted())


def _clean_levels(column: Column, source: FileSource) -> tuple[str, ...] | None:
    """Return the declared levels after recoding, without those that mean missing."""
    levels = column.ordinal_levels or column.levels
    if not (levels and column.is_ordered):
        return levels
    origin = RowOrigin(column.origin.file, np.arange(1, len(levels) + 1), " of the categories")
    level_column = replace(
        make_text_column(make_string_array(levels), origin, column.name),
        name=column.name,
        parse_options=column.parse_options,
    )
    return tuple(_clean_entries(level_column, source).format_entries().drop_null().unique().to_pylist())


def _resolve_stored_dates(column: Column, source: FileSource) -> Column:
    """Keep either the text of a statistical file's dates or, under the type "number", their stored numbers."""
    if column.parse_options.temporal not in ("date", "business_day"):
        return column
    if column.parse_options.type == "number":
        return replace(column, text=pc.if_else(column.has_value, None, column.text)).replace_parse_options(
            temporal=None
        )
    if column.parse_options.temporal == "business_day":
        column.raise_if_any(
            column.has_value,
            "this is a day of a Stata business calendar (%tb), which the file does not define. Convert it with "
            f'dofb(), or to count business days add types.{column.toml_key} = "number" to the model file.',
        )
    is_missing = _match_cells(column, get_column_setting(source.missing_in, column.name) or ())
    column.raise_if_any(
        np.isin(column.value, parse_numerals(make_string_array([str(code) for code in source.missing]), "."))
        & ~is_missing,
        "the number that stores this date is also a code in `missing`. Declare that code in `missing_in`, for "
        "only the columns that use it.",
    )
    text = pc.if_else(is_missing, None, column.text)
    return replace(column, text=text, value=np.full(len(text), np.nan)).replace_parse_options(temporal=None)


def _normalize_unicode(text: pa.Array) -> pa.Array:
    """Convert `text` to NFC, so that composed and decomposed accented letters compare equal."""
    if is_all_null(text):
        return text
    is_non_ascii = pc.invert(pc.string_is_ascii(text))
    if not is_non_ascii.true_count:
        return text
    is_non_ascii = pc.fill_null(is_non_ascii, False)
    normalized = [unicodedata.normalize("NFC", cell) for cell in text.filter(is_non_ascii).to_pylist()]
    return pc.replace_with_mask(text, is_non_ascii, make_string_array(normalized))


def get_column_setting[Setting](settings_by_column: Mapping[str, Setting], name: str) -> Setting | None:
    if name in settings_by_column:
        return settings_by_column[name]
    return next(
        (
            setting
            for key, setting in settings_by_column.items()
            if normalize_name(key) == normalize_name(name)
        ),
        None,
    )


def _match_cells(column: Column, cells: Sequence[Cell]) -> BoolArray:
    """Return the mask of entries that equal one of `cells`. The number -99 also matches `-99.0` and `-99,0`."""
    if not cells:
        return np.zeros(len(column.value), bool)
    cell_text = make_string_array([str(cell).strip() for cell in cells])
    matches_text = is_in(column.trimmed_text, cell_text.to_pylist())
    if column.shared_labels:
        matches_text |= is_in(column.strip_label_codes(), cell_text.to_pylist())
    numbers = parse_numerals(cell_text, ".")
    if np.isnan(numbers).all():
        return matches_text
    point_values, comma_values = (parse_numerals(column.trimmed_text, mark) for mark in ".,")
    matches_numeral = np.isin(point_values, numbers) | np.isin(comma_values, numbers)
    # Whether 9.999 matches the code 9999 depends on the column's decimal mark.
    if (matches_numeral & ((point_values < comma_values) | (point_values > comma_values))).any():
        matches_numeral = np.isin(read_numerals(column), numbers)
    return matches_text | matches_numeral | np.isin(column.value, numbers)


def _apply_recode(column: Column, recode: Mapping[str, Cell]) -> Column:
    if not recode:
        return column
    text, value = column.text.to_numpy(zero_copy_only=False), column.value.copy()
    levels = {level: level for level in column.levels or ()}
    for old_cell, new_cell in recode.items():
        is_exact_match = is_in(column.format_entries(), [old_cell.strip()])
        is_selected = is_exact_match if is_exact_match.any() else _match_cells(column, [old_cell])
        if not isinstance(new_cell, str):
            text[is_selected], value[is_selected] = None, new_cell
        elif column.levels is None and not column.parse_options.temporal:
            text[is_selected], value[is_selected] = new_cell, np.nan
        else:
            text[is_selected] = new_cell  # a new label for the same code
        label = (
            new_cell if isinstance(new_cell, str) else format_numbers(np.array([float(new_cell)]))[0].as_py()
        )
        levels |= dict.fromkeys(levels.keys() & column.trimmed_text.filter(is_selected).to_pylist(), label)
    recoded_levels = None if column.levels is None else tuple(dict.fromkeys(levels.values()))
    return replace(column, text=make_string_array(text), value=value, levels=recoded_levels)
