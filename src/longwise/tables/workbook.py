"""Read Excel and OpenDocument workbooks."""

import re
import struct
import zipfile
import zlib
from functools import partial
from pathlib import Path
from typing import IO
from xml.etree.ElementTree import ParseError

import numpy as np
import pandas as pd
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from longwise import limits
from longwise.errors import DataError
from longwise.spec.source import FileSource
from longwise.tables import grid
from longwise.tables.column import Column, RowOrigin, format_for_message
from longwise.tables.frames import Sheet, read_mixed_column
from longwise.tables.selection import select_table_name
from longwise.tables.size import check_size
from longwise.tables.workbook_formulas import find_uncalculated_cells, parse_column_number
from longwise.tables.workbook_layout import (
    ODS_CONTENT,
    XLSB_WORKBOOK,
    SheetLayout,
    check_extent,
    scan_ods,
    scan_xlsb,
)

_BLOCK_BYTES, _OVERLAP_BYTES = 1 << 22, 1 << 10
# The addresses of non-empty cells beyond column Z or row 999.
_LARGE_COLUMN_ADDRESS = re.compile(rb""" r=["']([A-Z]{2,7})\d+["'][^<>/]{0,200}>""")
_LARGE_ROW_ADDRESS = re.compile(rb""" r=["'][A-Z]{1,7}(\d{4,12})["'][^<>/]{0,200}>""")


def read_workbook(path: Path, name: str, source: FileSource) -> Sheet:
    try:
        is_zip = zipfile.is_zipfile(path)
        layouts = _scan_archive(path, name) if is_zip else {}
        with CalamineWorkbook.from_path(path) as workbook:
            sheet = _select_sheet(workbook, name, source.sheet, load_merged_cells=not layouts)
            if len(workbook.sheet_names) > 1:
                name = f"{name}, sheet '{sheet.name}'"
            cells = sheet.to_python(skip_empty_area=False, preserve_errors=True)
            layout = layouts.get(sheet.name) or SheetLayout(
                sheet.merged_cell_ranges or [], find_uncalculated_cells(path, sheet.name) if is_zip else []
            )
        for (row, column), value in layout.corrected_cells.items():
            cells[row][column] = value
    except (
        CalamineError,
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        RuntimeError,
        ParseError,
        LookupError,
        ValueError,
        struct.error,
    ) as error:
        raise DataError(
            f"{name} cannot be read as a workbook ({error}). Save it again, without a password."
        ) from None
    return _build_sheet(cells, layout, name, source)


def _build_sheet(cells: list[list], layout: SheetLayout, name: str, source: FileSource) -> Sheet:
    is_nonempty = np.array([any(cell != "" and str(cell).strip() for cell in row) for row in cells], bool)
    rows = grid.find_nonempty_rows(name, is_nonempty, source)
    sample_rows = [_format_row(cells[row]) for row in rows[: grid.SAMPLE_ROW_COUNT]]
    title_count = 0 if source.header_row else grid.find_header(sample_rows)
    header_index, rows, headers = int(rows[title_count]), rows[title_count + 1 :], sample_rows[title_count]
    origin = RowOrigin(name, rows + 1)

    def read_column(column_index: int) -> Column:
        for row, index in layout.uncalculated_cells:
            if index == column_index and header_index < row < (source.last_row or row + 1):
                raise DataError(
                    f"{name}, row {row + 1}, column {format_for_message(headers[column_index])}: "
                    "this formula has no saved value. "
                    "Open the workbook in a spreadsheet program, recalculate it and save it."
                )
        values = np.array([_unwrap_error(row[column_index]) for row in cells], dtype=object)
        for (top, left), (bottom, right) in layout.merged_ranges:
            if left == right == column_index and header_index < top < len(values):
                values[top : bottom + 1] = values[top]  # a vertically merged cell applies to each row
        series = pd.Series(values[rows], dtype=object)
        return read_mixed_column(series, origin, headers[column_index]).replace_parse_options(
            is_workbook=True
        )

    if len(rows) and not source.last_row:
        grid.check_no_summary_row(_format_row(cells[rows[-1]]), read_column)
    return Sheet(
        origin, headers, read_column, grid.format_skipped_row_notes(origin, header_index, title_count)
    )


def _unwrap_error(cell: object) -> object:
    """Convert an error cell to its text, such as `#DIV/0!`, as in a CSV file."""
    return cell.value if isinstance(cell, CellError) else cell


def _format_row(row: list) -> list[str]:
    return [
        str(cell).removesuffix(".0") if isinstance(cell, float) else str(_unwrap_error(cell)) for cell in row
    ]


def _select_sheet(
    workbook: CalamineWorkbook, name: str, requested_sheet: int | str | None, *, load_merged_cells: bool
) -> CalamineSheet:
    sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    names = [sheet.name for sheet in sheets]
    load_sheet = partial(workbook.get_sheet_by_name, load_merged_cells=load_merged_cells)
    if requested_sheet is not None:
        return load_sheet(select_table_name(name, names, requested_sheet, "sheet"))
    visible_names = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    nonempty_sheets = {sheet.name: sheet for sheet in map(load_sheet, visible_names) if sheet.height}
    if not nonempty_sheets:
        raise DataError(f"{name} is empty. It needs a row of headers, then the rows of data.")
    return nonempty_sheets[select_table_name(name, list(nonempty_sheets), None, "sheet")]


def _scan_archive(path: Path, name: str) -> dict[str, SheetLayout]:
    """Check the size limits, and return the layouts of an .ods or .xlsb file's sheets.

    The reader allocates a dense grid, so one distant cell could exhaust memory.
    """
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        check_size(name, size, limits.MAX_WORKBOOK_UNPACKED_BYTES, "bytes when unpacked")
        for member in archive.infolist():
            with archive.open(member) as stream:  # reading to the end also verifies `file_size`
                check_extent(name, *_estimate_extent(stream))
        if ODS_CONTENT in archive.namelist():
            return scan_ods(archive, name)
        return scan_xlsb(archive, name) if XLSB_WORKBOOK in archive.namelist() else {}


def _estimate_extent(stream: IO[bytes]) -> tuple[int, int]:
    """Return upper bounds on the last row and column numbers in a sheet's XML `stream`."""
    row_count, column_count, block = 999, 26, b""
    while row_count * column_count <= limits.MAX_WORKBOOK_CELLS and (chunk := stream.read(_BLOCK_BYTES)):
        block = block[-_OVERLAP_BYTES:] + chunk
        row_count = max([row_count, *map(int, set(_LARGE_ROW_ADDRESS.findall(block)))])
        column_count = max(
            [
                column_count,
                *(parse_column_number(name.decode()) for name in set(_LARGE_COLUMN_ADDRESS.findall(block))),
            ]
        )
    return row_count, column_count
