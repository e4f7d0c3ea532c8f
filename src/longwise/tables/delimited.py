"""Read CSV and TSV files, with any delimiter, encoding and line terminator."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from longwise import limits
from longwise.arrays import IntArray
from longwise.errors import DataError
from longwise.spec.source import FileSource
from longwise.tables import grid
from longwise.tables.column import ENCODING_ADVICE, Column, ParseOptions, RowOrigin, is_in, make_text_column
from longwise.tables.dialect import detect_delimiter, has_row_names
from longwise.tables.frames import Sheet
from longwise.tables.records import parse_records
from longwise.tables.size import check_row_count, check_size

_SAMPLE_LEVELS = 3
_QUOTED_LENGTH = 100  # the number of leading characters by which a level is matched to a quoted cell
_LONG_QUOTED_TEXT = re.compile(f'("[^"]{{{_QUOTED_LENGTH}}})[^"]+')


def read_delimited(text: str, name: str, source: FileSource) -> Sheet:
    delimiter = source.delimiter or detect_delimiter(text)
    check_row_count(name, max(text.count("\n"), text.count("\r")) - 1)
    check_size(name, text.count(delimiter), limits.MAX_TABLE_CELLS, "cells")
    records, filled_widths = parse_records(text, delimiter, name)
    cells, starts = records.values, records.offsets.to_numpy()
    widths = np.diff(starts)
    quoted_text = _extract_quoted_text(text)

    rows = grid.find_nonempty_rows(name, filled_widths > 0, source)
    title_count = (
        0 if source.header_row else grid.find_header(records.take(rows[: grid.SAMPLE_ROW_COUNT]).to_pylist())
    )
    header_index, rows = int(rows[title_count]), rows[title_count + 1 :]
    headers = records[header_index].as_py()
    origin = RowOrigin(name, rows + 1)
    starts, widths = starts[rows], widths[rows]
    notes = grid.format_skipped_row_notes(origin, header_index, title_count)
    if len(rows):
        has_extra_cell = widths == len(headers) + 1
        if has_extra_cell.mean() > 0.5 and has_row_names(text, delimiter, records.take(rows[has_extra_cell])):
            headers = ["", *headers]  # as write.csv writes it
            notes.append(f"{name}: the first column has no header, so it was read as R's row names.")
        _check_widths(origin, headers, widths, filled_widths[rows], source)

    def read_column(column_index: int) -> Column:
        column_cells = cells.take(pa.array(starts + column_index, mask=widths <= column_index))
        result = make_text_column(column_cells, origin, headers[column_index])
        return replace(
            result,
            parse_options=ParseOptions(delimiter=delimiter),
            is_na_unquoted=partial(_is_na_unquoted, result.text, quoted_text) if quoted_text else None,
        )

    if len(rows) and not source.last_row:
        grid.check_no_summary_row(records[rows[-1]].as_py(), read_column)
    return Sheet(origin, headers, read_column, notes)


def _extract_quoted_text(text: str) -> str:
    """Return `text` with each run after a quotation mark truncated, or "" unless it has quotes and only bare `NA`."""
    if '"' not in text or "NA" not in text or '"NA"' in text:
        return ""
    return _LONG_QUOTED_TEXT.sub(r"\1", text)


def _is_na_unquoted(entries: pa.Array, quoted_text: str) -> bool:
    """Whether the file quotes the levels among `entries` and never `NA`, as R's write.csv does."""
    is_na = is_in(entries, ["NA"])
    levels = entries.filter(~is_na).drop_null()[:_SAMPLE_LEVELS].to_pylist() if is_na.any() else []
    return bool(levels) and all(f'"{level[:_QUOTED_LENGTH]}"' in quoted_text for level in levels)


def _check_widths(
    origin: RowOrigin, headers: list[str], widths: IntArray, filled_widths: IntArray, source: FileSource
) -> None:
    """Reject a row with the wrong number of cells, since its later values may be in the wrong columns."""
    expected_width = max(len(headers), int(np.median(widths)))
    is_too_long = (widths > expected_width) | (filled_widths > len(headers))
    if is_too_long.any():
        row = int(np.argmax(is_too_long))
        raise DataError(
            f"{origin.format_location(row)}: it has {widths[row]} cells, but there are {len(headers)} headers. Put "
            "quotation marks around a value that holds the delimiter, give every column a header, or set "
            f"`delimiter` or `header_row` in the model file. {ENCODING_ADVICE}"
        )
    named_width = max(column_number for column_number, header in enumerate(headers, 1) if header.strip())
    is_too_short = widths < named_width
    if is_too_short.any() and not source.fill_short_rows:
        row = int(np.argmax(is_too_short))
        raise DataError(
            f"{origin.format_location(row)}: it has {widths[row]} of the {named_width} cells that the headers name. Correct "
            "it; or if such rows only leave off empty cells at their end, add fill_short_rows = true to the "
            "model file; or if it is a note beneath the table, set `last_row`. If every row is "
            f"split wrongly, set `delimiter`. {ENCODING_ADVICE}"
        )
