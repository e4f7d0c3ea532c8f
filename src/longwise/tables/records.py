"""Split delimited text into records, in batches, so that the cells are in memory only once."""

import csv
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longwise.arrays import IntArray
from longwise.errors import DataError
from longwise.tables.column import to_bool_array
from longwise.tables.dialect import make_reader
from longwise.tables.size import check_size

_BATCH_CELLS = 50_000
_MAX_TEXT_BYTES = 2**31 - 1  # the largest offset of an Arrow string array


class TextRecords(NamedTuple):
    rows: pa.LargeListArray  # each row's cells
    filled_widths: IntArray  # each row's number of cells, up to the last one that is not blank


def parse_records(text: str, delimiter: str, name: str) -> TextRecords:
    """Return the rows of `text`. An unbalanced quote is an error only if it spans a line break."""
    try:
        return _collect_rows(make_reader(text, delimiter, strict=True), name)
    except csv.Error:
        pass  # The retry is outside this block, whose traceback references the cells read so far.
    return _collect_rows(_iterate_single_line_rows(make_reader(text, delimiter), name), name)


def _iterate_single_line_rows(reader: Iterator[list[str]], name: str) -> Iterator[list[str]]:
    row_number = 1
    try:
        for row in reader:
            if any("\n" in cell or "\r" in cell for cell in row):
                break
            yield row
            row_number += 1
        else:
            return
    except csv.Error:
        pass
    raise DataError(
        f"{name}, row {row_number}: a cell in or after this row opens a quotation mark and does not close it, or "
        "is far too long. Correct it, or save the file again from a spreadsheet."
    )


def _iterate_batches(rows: Iterator[list[str]]) -> Iterator[tuple[pa.StringArray, IntArray]]:
    """Yield the cells of consecutive `rows`, and the number of cells in each of those rows."""
    cells, widths = list[str](), list[int]()
    for row in rows:
        cells += row
        widths.append(len(row))
        if len(cells) >= _BATCH_CELLS:
            yield pa.array(cells, pa.string()), np.array(widths, np.int64)
            cells, widths = [], []
    yield pa.array(cells, pa.string()), np.array(widths, np.int64)


def _collect_rows(rows: Iterator[list[str]], name: str) -> TextRecords:
    # A bytearray grows in place, whereas concatenating the batches would double the peak memory.
    data, offsets = bytearray(), bytearray(np.int32(0).tobytes())
    widths, filled_widths = [np.zeros(1, np.int64)], []
    for cells, batch_widths in _iterate_batches(rows):
        _, offset_buffer, data_buffer = cells.buffers()
        batch_offsets = np.frombuffer(offset_buffer, np.int32, len(cells) + 1)
        byte_count = int(batch_offsets[-1])
        check_size(name, len(data) + byte_count, _MAX_TEXT_BYTES, "bytes as UTF-8")
        offsets += (batch_offsets[1:] + len(data)).tobytes()
        data += memoryview(data_buffer)[:byte_count]
        widths.append(batch_widths)
        filled_widths.append(_compute_filled_widths(cells, batch_widths))
    starts = np.concatenate(widths).cumsum()
    all_cells = pa.StringArray.from_buffers(int(starts[-1]), pa.py_buffer(offsets), pa.py_buffer(data))
    return TextRecords(pa.LargeListArray.from_arrays(starts, all_cells), np.concatenate(filled_widths))


def _compute_filled_widths(cells: pa.StringArray, widths: IntArray) -> IntArray:
    is_filled = to_bool_array(pc.greater(pc.binary_length(pc.utf8_trim_whitespace(cells)), 0))
    filled_ends, row_ends = np.append(0, np.flatnonzero(is_filled) + 1), widths.cumsum()
    last_filled_ends = filled_ends[np.searchsorted(filled_ends, row_ends, side="right") - 1]
    return np.maximum(last_filled_ends - (row_ends - widths), 0)
