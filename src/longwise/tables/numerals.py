"""Parse numerals with a decimal point or comma and optional thousands separators."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longwise.arrays import BoolArray, FloatArray
from longwise.tables.column import Column, format_for_message, match_digit_pattern, to_bool_array

_GROUP_SEPARATORS = " '\u2019\u00a0\u2009\u202f"
_SIGN = "[-+\u2212]?"
_OTHER_MARK = {".": ",", ",": "."}
_DECIMAL_ADVICE = (
    'Add decimal = "." to the model file if 1,234 is over a thousand, or decimal = "," if 1.234 is.'
)


def _build_plain_pattern(mark: str) -> str:
    return rf"{_SIGN}(?:\d+[{mark}]?\d*|[{mark}]\d+)(?:[eE][-+]?\d+)?"


def _build_grouped_pattern(mark: str) -> str:
    return rf"{_SIGN}[1-9]\d{{0,2}}(?:[{_OTHER_MARK[mark]}{_GROUP_SEPARATORS}]\d{{3}})+(?:[{mark}]\d*)?"


def _match_numeral(text: pa.Array, mark: str) -> BoolArray:
    return match_digit_pattern(text, f"{_build_plain_pattern(mark)}|{_build_grouped_pattern(mark)}")


def is_numeral(text: pa.Array) -> BoolArray:
    """Return the mask of cells in `text` that are a number with either decimal mark."""
    return _match_numeral(text, ".") | _match_numeral(text, ",")


def parse_numerals(text: pa.Array, mark: str) -> FloatArray:
    """Return the values of `text` with the decimal `mark`, and NaN for a cell that does not parse."""
    is_valid = _match_numeral(text, mark)
    digits = pc.replace_substring_regex(
        text.filter(is_valid), f"[{_OTHER_MARK[mark]}{_GROUP_SEPARATORS}]", ""
    )
    digits = pc.replace_substring(pc.replace_substring(digits, ",", "."), "\u2212", "-")
    values = np.full(len(text), np.nan)
    values[is_valid] = digits.cast(pa.float64()).to_numpy()
    return values


def parse_plain_numerals(column: Column) -> FloatArray | None:
    """Return the entries' values if all are finite numerals such as -1.5e3 and the point cannot group digits.

    Return None for any other column. This is the usual case, and needs no regular expression.
    """
    options = column.parse_options
    if (
        options.decimal == ","
        or options.is_workbook
        or options.delimiter not in (",", None)
        or column.has_value.any()
    ):
        return None
    return column.cast_values


def read_numerals(column: Column) -> FloatArray:
    """Return each entry's stored or parsed number, and NaN for a non-numeric or missing entry."""
    if not column.has_text.any():
        return column.value.copy()
    if (plain_values := parse_plain_numerals(column)) is not None:
        return plain_values.copy()
    text = pc.if_else(column.has_value, None, column.trimmed_text)
    mark = column.parse_options.decimal or _infer_decimal_mark(column, text)
    values = parse_numerals(text, mark)
    is_unparsed = np.isnan(values)
    column.raise_if_any(
        is_unparsed & _match_numeral(pc.if_else(is_unparsed, text, None), _OTHER_MARK[mark]),
        f"the decimal mark is '{mark}', so this is not a number. Correct the cell, or the key `decimal`.",
    )
    return np.where(column.has_value, column.value, values)


def _infer_decimal_mark(column: Column, text: pa.Array) -> str:
    """Infer the decimal mark from `text` alone, since unused columns may hold invalid data."""
    is_point_numeral, is_comma_numeral = _match_numeral(text, "."), _match_numeral(text, ",")
    requires_mark = {".": is_point_numeral & ~is_comma_numeral, ",": is_comma_numeral & ~is_point_numeral}
    if requires_mark["."].any() and requires_mark[","].any():
        is_minority, is_majority = sorted(
            requires_mark.values(), key=lambda entry_mask: entry_mask[column.codes].sum()
        )
        example = format_for_message(column.format_cell(column.find_first_row(is_majority)) or "")
        column.raise_if_any(
            is_minority, f"other cells, such as {example}, use another decimal mark. Use one throughout."
        )
    mark = "," if requires_mark[","].any() else "."
    contains_mark = {symbol: to_bool_array(pc.match_substring(text, symbol)) for symbol in _OTHER_MARK}
    is_valid_with_both = is_point_numeral & is_comma_numeral

    is_ambiguous = np.zeros(len(text), bool)
    # Only a cell such as 1,234.5 establishes that the other mark is a thousands separator.
    if not (requires_mark[mark] & contains_mark[_OTHER_MARK[mark]]).any():
        is_ambiguous = is_valid_with_both & contains_mark[_OTHER_MARK[mark]]
    if not requires_mark[mark].any() and _may_point_group_digits(
        column, is_integer=is_valid_with_both & ~contains_mark["."]
    ):
        is_ambiguous |= is_valid_with_both & contains_mark["."]
    column.raise_if_any(
        is_ambiguous, f"its mark could be a decimal mark or could separate thousands. {_DECIMAL_ADVICE}"
    )
    return mark


def _may_point_group_digits(column: Column, is_integer: BoolArray) -> bool:
    """Whether the point in 1.234 may be a thousands separator.

    It may in a semicolon-delimited file. In a workbook, or with another delimiter than the comma, it may if
    the column also has integers.
    """
    if column.parse_options.is_workbook:
        return bool(is_integer.any() or (column.value % 1 == 0).any())
    delimiter = column.parse_options.delimiter
    return delimiter == ";" or (delimiter not in (",", None) and bool(is_integer.any()))
