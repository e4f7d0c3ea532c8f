"""Scan .ods and .xlsb files for what the workbook reader omits, and check their extent before it allocates."""

import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from xml.etree import ElementTree

import pandas as pd

from longwise import limits
from longwise.errors import LimitError

type CellIndex = tuple[int, int]  # the zero-based row and column

ODS_CONTENT, XLSB_WORKBOOK = "content.xml", "xl/workbook.bin"
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_STYLE = "{urn:oasis:names:tc:opendocument:xmlns:style:1.0}"
_TRUNCATES = "{urn:oasis:names:tc:opendocument:xmlns:datastyle:1.0}truncate-on-overflow"
_CALC_VALUE_TYPE = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}value-type"
_COLUMNS_REPEATED = f"{_TABLE}number-columns-repeated"
_SCANNED_TAGS = {
    f"{_OFFICE}automatic-styles",
    f"{_TABLE}table",
    f"{_TABLE}table-column",
    f"{_TABLE}table-row",
}
_SPECIAL_CELL_KEYS = {f"{_TABLE}number-rows-spanned", f"{_TABLE}formula", f"{_OFFICE}time-value"}
_MAX_COLUMNS = 16_384
# The record types of [MS-XLSB]: BrtRowHdr, BrtBundleSh, BrtMergeCell, and the cells that have a value.
_ROW_RECORD, _SHEET_RECORD, _MERGE_RECORD, _VALUE_RECORDS = 0, 156, 176, range(2, 12)


@dataclass
class SheetLayout:
    merged_ranges: list[tuple[CellIndex, CellIndex]] = field(default_factory=list)
    uncalculated_cells: list[CellIndex] = field(default_factory=list)
    corrected_cells: dict[CellIndex, str | pd.Timedelta] = field(
        default_factory=dict
    )  # errors and durations of an .ods file


def check_extent(name: str, row_count: int, column_count: int) -> None:
    if row_count * column_count > limits.MAX_WORKBOOK_CELLS:
        raise LimitError(
            f"{name} is too large: a sheet reaches row {row_count:,} and column {column_count:,}, and the "
            f"limit is {limits.MAX_WORKBOOK_CELLS:,} cells. Delete stray cells far from the table, or "
            "save it as CSV."
        )


def scan_ods(archive: zipfile.ZipFile, name: str) -> dict[str, SheetLayout]:
    """Return the layout of each sheet of an OpenDocument spreadsheet, by sheet name."""
    layouts, layout = {}, SheetLayout()
    row_index = column_count = 0
    duration_styles: set[str | None] = set()
    column_styles: list[str | None] = []
    if "styles.xml" in archive.namelist():
        _add_duration_styles(ElementTree.fromstring(archive.read("styles.xml")), duration_styles)
    with archive.open(ODS_CONTENT) as stream:
        for _, element in ElementTree.iterparse(stream):
            if element.tag not in _SCANNED_TAGS:
                continue
            if element.tag == f"{_OFFICE}automatic-styles":
                _add_duration_styles(element, duration_styles)
            elif element.tag == f"{_TABLE}table-column":
                repeat_count = min(_get_count(element, "columns-repeated"), _MAX_COLUMNS - len(column_styles))
                column_styles += [element.get(f"{_TABLE}default-cell-style-name")] * repeat_count
            elif element.tag == f"{_TABLE}table":
                column_styles = []
                layouts[element.get(f"{_TABLE}name", "")], layout = layout, SheetLayout()
                row_index = column_count = 0
            else:
                rows = range(row_index, row_index + _get_count(element, "rows-repeated"))
                row_width, special_cells = _scan_ods_row(element)
                if row_width:
                    column_count = max(column_count, row_width)
                    check_extent(name, rows.stop, column_count)
                for cell, columns in special_cells:
                    default_style = (
                        column_styles[columns.start] if columns.start < len(column_styles) else None
                    )
                    style = cell.get(f"{_TABLE}style-name", default_style)
                    _record_ods_cell(layout, cell, rows, columns, is_duration=style in duration_styles)
                row_index = rows.stop
                element.clear()
    return layouts


def _add_duration_styles(styles: ElementTree.Element, names: set[str | None]) -> None:
    """Add to `names` the number formats such as `[h]:mm` in `styles`, and the cell styles that use them."""
    names |= {style.get(f"{_STYLE}name") for style in styles.iter() if style.get(_TRUNCATES) == "false"}
    for style in styles.iter(f"{_STYLE}style"):
        if style.get(f"{_STYLE}data-style-name", style.get(f"{_STYLE}parent-style-name", "")) in names:
            names.add(style.get(f"{_STYLE}name"))


def _get_count(element: ElementTree.Element, key: str) -> int:
    return max(int(element.get(f"{_TABLE}number-{key}", 1)), 1)


def _scan_ods_row(row: ElementTree.Element) -> tuple[int, list[tuple[ElementTree.Element, range]]]:
    """Return the column count up to the last nonempty cell, and the cells that `_record_ods_cell` may record."""
    stop = row_width = 0
    special_cells = []
    for cell in row:
        attributes, start = cell.attrib, stop
        stop += _get_count(cell, "columns-repeated") if _COLUMNS_REPEATED in attributes else 1
        if len(cell) or any(key.startswith(_OFFICE) or key == f"{_TABLE}formula" for key in attributes):
            row_width = stop
            if not _SPECIAL_CELL_KEYS.isdisjoint(attributes) or attributes.get(_CALC_VALUE_TYPE) == "error":
                special_cells.append((cell, range(start, stop)))
    return row_width, special_cells


def _record_ods_cell(
    layout: SheetLayout, cell: ElementTree.Element, rows: range, columns: range, *, is_duration: bool
) -> None:
    indices = ((row, column) for row in rows for column in columns)
    if (row_span := _get_count(cell, "rows-spanned")) > 1:
        right = columns.start + _get_count(cell, "columns-spanned") - 1
        layout.merged_ranges.append(((rows.start, columns.start), (rows.start + row_span - 1, right)))
    if cell.get(_CALC_VALUE_TYPE) == "error":
        layout.corrected_cells |= dict.fromkeys(indices, cell.findtext("{*}p") or "#VALUE!")
    elif is_duration and (duration := cell.get(f"{_OFFICE}time-value")):
        layout.corrected_cells |= dict.fromkeys(indices, pd.Timedelta(duration))
    elif f"{_TABLE}formula" in cell.attrib and f"{_OFFICE}value-type" not in cell.attrib and not len(cell):
        layout.uncalculated_cells += indices


def scan_xlsb(archive: zipfile.ZipFile, name: str) -> dict[str, SheetLayout]:
    """Return the layout of each sheet of a binary Excel workbook, by sheet name."""
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.bin.rels"))
    targets = {item.get("Id"): item.get("Target", "") for item in relationships}
    layouts = {}
    for record_type, payload in _iterate_records(archive.read(XLSB_WORKBOOK)):
        if record_type == _SHEET_RECORD:
            relationship_id, offset = _read_wide_string(payload, 8)
            if relationship_id in targets:
                member = str(PurePosixPath("/xl", targets[relationship_id])).lstrip("/")
                layouts[_read_wide_string(payload, offset)[0]] = _scan_xlsb_sheet(archive.read(member), name)
    return layouts


def _scan_xlsb_sheet(content: bytes, name: str) -> SheetLayout:
    layout, row_index, row_count, column_count = SheetLayout(), 0, 0, 0
    for record_type, payload in _iterate_records(content):
        if record_type in _VALUE_RECORDS:
            row_count = max(row_count, row_index + 1)
            column_count = max(column_count, struct.unpack_from("<I", payload)[0] + 1)
        elif record_type == _ROW_RECORD:
            (row_index,) = struct.unpack_from("<I", payload)
        elif record_type == _MERGE_RECORD:
            top, bottom, left, right = struct.unpack_from("<4I", payload)
            layout.merged_ranges.append(((top, left), (bottom, right)))
    check_extent(name, row_count, column_count)
    return layout


def _iterate_records(content: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(content):
        record_type, offset = _read_varint(content, offset)
        size, offset = _read_varint(content, offset)
        yield record_type, content[offset : offset + size]
        offset += size


def _read_varint(content: bytes, offset: int) -> tuple[int, int]:
    """Return the integer of up to four 7-bit groups at `offset`, and the offset that follows it."""
    value = 0
    for shift in range(0, 28, 7):
        byte, offset = content[offset], offset + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value, offset


def _read_wide_string(payload: bytes, offset: int) -> tuple[str, int]:
    end = offset + 4 + 2 * max(struct.unpack_from("<i", payload, offset)[0], 0)  # a null string has length -1
    return payload[offset + 4 : end].decode("utf-16-le"), end
