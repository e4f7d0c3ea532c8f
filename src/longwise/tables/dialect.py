"""Detect the delimiter of a text table, and the row names that R's `write.table` adds."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import pyarrow as pa
import pyarrow.compute as pc

from longwise.tables import grid
from longwise.tables.column import make_string_array
from longwise.tables.numerals import is_numeral

_DELIMITERS = "\t;|,"  # in order of precedence; the comma is last, since it may be a decimal mark
_SAMPLE_CHARACTERS = 1_000_000
_BLOCK_CHARACTERS = 100_000
_LINE_END = re.compile(r"\r\n?|\n")
_QUOTED_HEADER = re.compile(r'"[^"\r\n]*"(?: "[^"\r\n]*")+[\r\n]')
_SPLIT_TIMESTAMP = re.compile(r"\d\0\d{1,2}:\d\d")


def make_reader(text: str, delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    """Return a reader of the rows of `text`. A run of spaces is one delimiter, except in `write.table` output."""
    # `write.table(na = "")` writes a missing value as two adjacent spaces.
    is_write_table = delimiter == " " and bool(_QUOTED_HEADER.match(text))
    if is_write_table:
        text = text.replace('\\"', '""')
    elif delimiter == " ":
        text = re.sub(r"(?<! ) +(?=[\r\n]|\Z)", "", text)
    lines = chain.from_iterable(io.StringIO(block, newline="") for block in _iterate_blocks(text))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=not is_write_table, strict=strict)


def _iterate_blocks(text: str) -> Iterator[str]:
    """Yield `text` in blocks of whole lines, since `StringIO` copies its input at four bytes per character."""
    start = 0
    while line_end := _LINE_END.search(text, start + _BLOCK_CHARACTERS):
        yield text[start : line_end.end()]
        start = line_end.end()
    yield text[start:]


def detect_delimiter(text: str) -> str:
    """Return the delimiter that splits the most sample rows into the same number of cells."""
    widths = {delimiter: _list_widths(text, delimiter) for delimiter in _DELIMITERS + " "}
    best_delimiter = max(_DELIMITERS, key=lambda delimiter: _count_consistent_rows(widths[delimiter]))
    space_widths = widths[" "]
    if _count_consistent_rows(widths[best_delimiter]):
        # The cells of a space-delimited table may contain commas, which are then absent from its header.
        is_space_delimited = (
            widths[best_delimiter][0] == 1
            and len(set(space_widths[1:])) == 1
            and space_widths[1] - space_widths[0] in (0, 1)
            and space_widths[1] > max(widths[best_delimiter])
        )
        return " " if is_space_delimited else best_delimiter
    first_line = text.partition("\n")[0]
    if "," in first_line:
        return ","
    # Otherwise there is one column, whose commas are decimal marks and whose spaces separate thousands.
    return " " if _count_consistent_rows(space_widths) > 1 and space_widths[0] > 1 else "\t"


def _list_widths(text: str, delimiter: str) -> list[int]:
    rows = (row for row in make_reader(text[:_SAMPLE_CHARACTERS], delimiter) if any(row))
    try:
        return [len(row) for row in islice(rows, grid.SAMPLE_ROW_COUNT)]
    except csv.Error:
        return []


def _count_consistent_rows(widths: Sequence[int]) -> int:
    counts = Counter(widths)
    single_cell_count = counts.pop(1, 0)
    return max(counts.values(), default=0) if counts.total() >= single_cell_count else 0


def has_row_names(text: str, delimiter: str, rows: pa.LargeListArray) -> bool:
    """Whether `rows`, which each have one more cell than the header, start with R's row names.

    The other causes of an extra cell are a trailing delimiter, a decimal comma and a space in a value.
    """
    first_cells, first_row = pc.list_element(rows, 0), rows[0].as_py()
    last_cells = pc.utf8_trim_whitespace(pc.list_element(rows, len(first_row) - 1))
    if len(first_cells.unique()) < len(rows) or _SPLIT_TIMESTAMP.search("\0".join(first_row)):
        return False
    if not pc.any(pc.not_equal(last_cells, "")).as_py():
        return False
    if text.startswith('"') and f'\n"{first_row[0]}"{delimiter}' in text:
        return True
    if delimiter == " " and not text.startswith(" "):  # R's `print` indents the header
        is_word = ~is_numeral(make_string_array(first_row))
        if (is_word[1:] & is_word[:-1]).any():
            return False
    is_integer = pc.match_substring_regex(first_cells, r"^\d+$")
    return delimiter in " \t" and pc.all(is_integer).as_py()
