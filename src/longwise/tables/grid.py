"""Locate the table in a grid of cells that may also have title rows and empty rows."""

from collections.abc import Callable, Sequence

import numpy as np

from longwise.arrays import BoolArray, IntArray
from longwise.errors import DataError
from longwise.spec.source import FileSource
from longwise.tables.column import Column, RowOrigin, format_for_message, make_string_array
from longwise.tables.numerals import is_numeral

SAMPLE_ROW_COUNT = 200  # the non-empty rows used to detect the header and the delimiter
_SUMMARY_LABELS = ("total", "totals", "grand total", "sum", "mean", "average")


def find_header(sample_rows: Sequence[Sequence[str]]) -> int:
    """Return the index of the header among `sample_rows`, the first non-empty rows.

    A wrong index always causes an error later, since the model's columns are then not found.
    """
    cells = [[cell.strip() for cell in row if cell.strip()] for row in sample_rows]
    median_width = sorted(map(len, cells))[len(cells) // 2]
    for row_index, row in enumerate(cells[:-1]):
        next_row = cells[row_index + 1]
        if _is_all_text(next_row) and len(next_row) > len(row) and len(row) < max(median_width, 2):
            continue
        if len(row) >= median_width or (
            2 * len(row) > median_width and _is_all_text(row) and not _is_all_text(next_row)
        ):
            return row_index
    return len(cells) - 1


def _is_all_text(row: Sequence[str]) -> bool:
    return not is_numeral(make_string_array(row)).any()


def find_nonempty_rows(name: str, is_nonempty: BoolArray, source: FileSource) -> IntArray:
    """Return the indices of the non-empty rows from `source.header_row` to `source.last_row`."""
    first_index = (source.header_row or 1) - 1
    rows = first_index + np.flatnonzero(is_nonempty[first_index : source.last_row])
    if source.header_row and first_index not in rows[:1]:
        raise DataError(f"{name}: row {source.header_row} holds no headers. Correct `header_row`.")
    if not len(rows):
        raise DataError(f"{name} is empty. It needs a row of headers, then the rows of data.")
    return rows


def format_skipped_row_notes(origin: RowOrigin, header_index: int, title_count: int) -> list[str]:
    notes = []
    if title_count:
        notes.append(
            f"{origin.file}: the headers are in row {header_index + 1}; the rows above were not read."
        )
    if empty_count := int(origin.rows.max(initial=header_index + 1)) - (header_index + 1) - len(origin.rows):
        notes.append(f"{origin.file}: empty rows skipped: {empty_count:,}.")
    return notes


def check_no_summary_row(last_row: Sequence[str], read_column: Callable[[int], Column]) -> None:
    """Reject a final row of totals, which would otherwise be read as one more subject."""
    column_index, label = next((index, cell) for index, cell in enumerate(last_row) if cell.strip())
    if label.strip().casefold().rstrip(":") not in _SUMMARY_LABELS:
        return
    column = read_column(column_index)
    if column.codes[-1] not in column.codes[:-1]:  # else it is a level, such as a rating of 'Average'
        row_number = column.origin.rows[-1]
        raise DataError(
            f"{column.origin.format_location(-1)}, value {format_for_message(label)}: this looks like a summary "
            f"of the rows above. Remove it, or add last_row = {row_number - 1} to the model file "
            f"(last_row = {row_number} to keep it)."
        )
