"""A dictionary-encoded column of unparsed cells, with the source location of each row."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.errors import DataError
from longwise.spec.source import ColumnType, DateOrder, Decimal

ENCODING_ADVICE = (
    "A text file's encoding can also be the cause, such as UTF-16 with no byte-order mark: save it as UTF-8."
)
_MAX_MESSAGE_CELL_LENGTH = 60
_MAX_SHORT_ARRAY_LENGTH = 16  # up to this length, a Python loop is faster than a call of an Arrow kernel


@dataclass(frozen=True)
class RowOrigin:
    """The source file of a set of rows, and their row numbers as the user's program displays them."""

    file: str
    rows: IntArray  # -1 for a row that the file lacks, and that was added to hold a joined table's event
    numbering_suffix: str = ""

    @property
    def is_added(self) -> BoolArray:
        return self.rows < 0

    def format_location(self, row: int) -> str:
        if self.rows[row] < 0:
            return f"{self.file}, a row added for a joined table's event"
        return f"{self.file}, row {self.rows[row]}{self.numbering_suffix}"

    def take(self, rows: IntArray) -> RowOrigin:
        """Return the column restricted to the indices `rows`, without the entries that are then unused."""
        return replace(self, rows=self.rows[rows])


@dataclass(frozen=True)
class ParseOptions:
    """The options for parsing a column. They are stored with a fit, so each default is format 1's rule."""

    decimal: Decimal | None = None
    date_order: DateOrder | None = None
    type: ColumnType | None = None
    delimiter: str | None = None
    is_workbook: bool = False
    join: str | None = None  # the name of the join that supplied the column
    earliest_year: int | None = None  # the start of the 100 years that two-digit years denote
    temporal: Literal["date", "duration", "business_day"] | None = None  # a duration's values are seconds
    time_unit: str | None = None  # the model's, in which durations are measured
    time_zone: str | None = None  # the zone that the column's type declares
    keeps_time_zone: bool = False  # if False, dates with a UTC offset become naive UTC


@dataclass(frozen=True)
class Column:
    """A dictionary-encoded column: each distinct cell, called an entry, is stored and parsed once.

    `codes`, of shape (rows,), holds each row's entry index. `text` and `value` have shape (entries,). An
    entry has `text`, or a `value` that its file stored as a number, or both (a value label), or neither (it
    is missing). `levels` is the level order that the file or frame declared.
    """

    codes: IntArray
    text: pa.Array
    value: FloatArray
    origin: RowOrigin
    headers: tuple[str, ...]
    name: str = ""
    levels: tuple[str, ...] | None = None
    parse_options: ParseOptions = ParseOptions()
    header_indices: IntArray | None = None  # each row's index in `headers`, after `wide`
    is_ordered: bool = False  # `levels` is an ordinal scale
    # `levels` without those that mean missing, whether or not they occur. None in a fit stored in format 1.
    ordinal_levels: tuple[str, ...] | None = None
    unsorted_levels: tuple[str, ...] = ()  # the declared `levels`, if AVISITN has replaced their order
    shared_labels: tuple[str, ...] = ()  # value labels of several codes; `text` appends the code to them
    is_ambiguous_na: BoolArray | None = None  # the missing entries whose text was an `NA` that may be a level
    # Returns whether the file quotes text but not `NA`, as R does, so `NA` is missing. It searches the file.
    is_na_unquoted: Callable[[], bool] | None = None
    is_stored: bool = False  # unpacked from a stored fit, which passed the checks of its own version

    @cached_property
    def trimmed_text(self) -> pa.Array:
        return self.text if is_all_null(self.text) else pc.utf8_trim_whitespace(self.text)

    @cached_property
    def has_text(self) -> BoolArray:
        if self.text.null_count in (0, len(self.text)):
            return np.full(len(self.text), not self.text.null_count)
        return to_bool_array(pc.is_valid(self.text))

    @cached_property
    def has_value(self) -> BoolArray:
        return ~np.isnan(self.value)

    @cached_property
    def cast_values(self) -> FloatArray | None:
        """`trimmed_text` as read-only floats, or None unless every text is a finite numeral such as -1.5e3."""
        try:
            values = self.trimmed_text.cast(pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            return None
        values.flags.writeable = False
        return values if np.isfinite(values[self.has_text]).all() else None

    @property
    def is_present(self) -> BoolArray:
        return self.has_text | self.has_value

    @property
    def toml_key(self) -> str:
        """The column's name as a key of the model file."""
        return self.name if self.name.isidentifier() and self.name.isascii() else quote_text(self.name)

    def format_entries(self) -> pa.Array:
        """Return every entry as text, or null if it is missing."""
        if not self.has_value.any():
            return self.trimmed_text
        return pc.coalesce(self.trimmed_text, format_numbers(self.value))

    def replace_parse_options(self, **fields: Any) -> Column:
        return replace(self, parse_options=replace(self.parse_options, **fields))

    def strip_label_codes(self) -> pa.Array:
        """Return `trimmed_text` without the code suffixes that distinguish the entries of a shared label."""
        labels = pc.replace_substring_regex(self.trimmed_text, r" ?\([^()]*\)$", "")
        return pc.if_else(is_in(labels, self.shared_labels), labels, self.trimmed_text)

    def take(self, rows: IntArray) -> Column:
        """These rows alone, without the entries that none of them holds."""
        used_entries, codes = np.unique(self.codes[rows], return_inverse=True)
        return replace(
            self,
            codes=codes,
            text=self.text.take(used_entries),
            value=self.value[used_entries],
            origin=self.origin.take(rows),
            header_indices=None if self.header_indices is None else self.header_indices[rows],
            is_ambiguous_na=None if self.is_ambiguous_na is None else self.is_ambiguous_na[used_entries],
        )

    def take_or_missing(self, rows: IntArray) -> Column:
        """As `take`, with a missing cell for each index that is -1."""
        padded = replace(
            self,
            codes=np.append(self.codes, len(self.value)),
            text=pa.concat_arrays([self.text, pa.nulls(1, self.text.type)]),
            value=np.append(self.value, np.nan),
            is_ambiguous_na=None if self.is_ambiguous_na is None else np.append(self.is_ambiguous_na, False),
        )
        return padded.take(rows)

    def find_first_row(self, entry_mask: BoolArray) -> int:
        return int(np.argmax(entry_mask[self.codes]))

    def format_cell(self, row: int) -> str | None:
        entry = self.codes[row]
        if self.has_text[entry]:
            return str(self.text[entry].as_py())
        return format_numbers(self.value[[entry]])[0].as_py()

    def make_cell_error(self, row: int, reason: str, cell: str | None = None) -> DataError:
        header = self.headers[0 if self.header_indices is None else self.header_indices[row]]
        column = f"column {format_for_message(header)}" + (
            "" if header == self.name else f" (read as '{self.name}')"
        )
        cell = cell or self.format_cell(row)
        value = "no value" if cell is None else f"value {format_for_message(cell)}"
        error = DataError(f"{self.origin.format_location(row)}, {column}, {value}: {reason}")
        error.row = row
        return error

    def raise_if_any(self, entry_mask: BoolArray, reason: str) -> None:
        """Raise `DataError` at the first row whose entry is true in `entry_mask`, if there is one."""
        if entry_mask.any():
            row_count = int(entry_mask[self.codes].sum())
            count_note = f" ({row_count:,} rows of this column are like this.)" if row_count > 1 else ""
            raise self.make_cell_error(self.find_first_row(entry_mask), reason + count_note)


def make_text_column(cells: pa.Array, origin: RowOrigin, header: str) -> Column:
    encoded = cells.cast(pa.large_string()).dictionary_encode(null_encoding="encode")
    codes = encoded.indices.to_numpy().astype(np.int64)
    return Column(codes, encoded.dictionary, np.full(len(encoded.dictionary), np.nan), origin, (header,))


def make_number_column(cells: FloatArray, origin: RowOrigin, header: str) -> Column:
    value, codes = np.unique(cells, return_inverse=True)
    return Column(codes, pa.nulls(len(value), pa.large_string()), value, origin, (header,))


def make_string_array(cells: Sequence[Any] | np.ndarray) -> pa.Array:
    return pa.array(cells, pa.large_string())


def to_bool_array(mask: pa.Array) -> BoolArray:
    return (pc.fill_null(mask, False) if mask.null_count else mask).to_numpy(zero_copy_only=False)


def is_all_null(text: pa.Array) -> bool:
    return bool(text.null_count == len(text))


def match_pattern(text: pa.Array, pattern: str) -> BoolArray:
    if is_all_null(text):  # compiling `pattern` costs more than most searches
        return np.zeros(len(text), bool)
    return to_bool_array(pc.match_substring_regex(text, f"^(?:{pattern})$"))


def match_digit_pattern(text: pa.Array, pattern: str) -> BoolArray:
    """As `match_pattern`, for a long `pattern` that requires a digit. It is compiled only if `text` has one."""
    has_digit = match_pattern(text, r"(?s)\D*\d.*")
    return match_pattern(text, pattern) if has_digit.any() else has_digit


def is_in(text: pa.Array, options: Sequence[str]) -> BoolArray:
    if is_all_null(text):
        return np.zeros(len(text), bool)
    if len(text) <= _MAX_SHORT_ARRAY_LENGTH:
        return np.array([cell in options for cell in text.to_pylist()])
    return to_bool_array(pc.is_in(text, make_string_array(options)))


def format_numbers(value: FloatArray) -> pa.Array:
    """Format `value` as a spreadsheet does: 3.0 is `3`, and a long id has no exponent."""
    is_integer = (value == np.round(value)) & (np.abs(value) < 2.0**63)
    integers = pa.array(np.where(is_integer, value, 0).astype(np.int64)).cast(pa.large_string())
    if is_integer.all():
        return integers
    return pc.if_else(is_integer, integers, pa.array(value, from_pandas=True).cast(pa.large_string()))


def format_for_message(cell: str) -> str:
    """Return `cell` quoted and truncated, with its control characters escaped."""
    return repr(cell if len(cell) <= _MAX_MESSAGE_CELL_LENGTH else cell[:_MAX_MESSAGE_CELL_LENGTH] + "...")


def quote_text(cell: str | None) -> str:
    """Return `cell` truncated, as a TOML string literal."""
    return json.dumps((cell or "")[:_MAX_MESSAGE_CELL_LENGTH], ensure_ascii=False)
