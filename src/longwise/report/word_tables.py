"""Tables of a Word document in a journal's layout: three horizontal rules, and a header that repeats on each page."""

import re
from typing import Any

from docx.document import Document
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.oxml import OxmlElement
from docx.oxml.ns import qn
from docx.shared import Pt
from docx.table import Table, _Cell

from longwise.report.canvas import measure_text_width
from longwise.report.content import ReportTable
from longwise.report.page import MAX_COLUMNS_PER_TABLE, TablePart, split_table

TABLE_TEXT_STYLE = "Table Text"
# Lengths are in points.
TEXT_WIDTH, TABLE_FONT_SIZE = 470.0, 8.5
_CELL_PADDING, _INDENT, _MAX_WORD_WIDTH = 12.0, 8.0, 130.0
_MAX_UNBROKEN_ROWS = 30
_INVALID_XML_CHARACTER = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def replace_invalid_characters(text: str) -> str:
    return _INVALID_XML_CHARACTER.sub("\N{REPLACEMENT CHARACTER}", text)


def append_element(parent: Any, tag: str, **attributes: str) -> Any:
    """Append the WordprocessingML element `tag`, for a feature that python-docx has no property for."""
    element = OxmlElement(f"w:{tag}", {qn(f"w:{name}"): value for name, value in attributes.items()})
    parent.append(element)
    return element


def split_to_page_width(table: ReportTable) -> list[TablePart]:
    """Split `table` into the fewest parts in which no word or interval is broken across lines."""
    for max_columns in range(MAX_COLUMNS_PER_TABLE, 0, -1):
        parts = list(split_table(table, max_columns))
        if all(sum(_measure_columns(part, table.text_column_count)[0]) <= TEXT_WIDTH for part in parts):
            break
    return parts


def _measure_cell(text: str) -> float:
    """Return an upper bound on the cell's width, since Arial is narrower than the font that is measured."""
    return measure_text_width(text, TABLE_FONT_SIZE) + _CELL_PADDING


def _measure_columns(part: TablePart, text_column_count: int) -> tuple[list[float], list[float]]:
    """Return each column's minimum width, and its width with every cell on one line."""
    rows = [row for row in part.rows if row.cells]
    columns = [[(row.label,) for row in rows], *zip(*(row.cells for row in rows), strict=True)]
    minimum_widths, full_widths = [], []
    for index, (header, cells) in enumerate(zip([part.index_header, *part.columns], columns, strict=False)):
        is_text = index <= text_column_count
        pieces = [piece for cell in cells for text in cell for piece in (text.split() if is_text else [text])]
        indent = 0 if index else _INDENT * max((row.depth for row in rows), default=0)
        minimum_width = min(max(map(_measure_cell, ["", *pieces, *header.split()])), _MAX_WORD_WIDTH)
        minimum_widths.append(indent + minimum_width)
        full_widths.append(indent + max([minimum_width, *(_measure_cell(" ".join(cell)) for cell in cells)]))
    return minimum_widths, full_widths


def _compute_column_widths(part: TablePart, text_column_count: int) -> list[float]:
    """Return widths that sum to `TEXT_WIDTH`. If not all cells fit on one line, the row labels take precedence."""
    minimum_widths, widths = _measure_columns(part, text_column_count)
    if sum(widths) > TEXT_WIDTH:
        spare_width = max(TEXT_WIDTH - sum(minimum_widths), 0)
        for index, minimum_width in enumerate(minimum_widths):
            increase = min(widths[index] - minimum_width, spare_width) if index <= text_column_count else 0
            widths[index], spare_width = minimum_width + increase, spare_width - increase
    return [width * TEXT_WIDTH / sum(widths) for width in widths]


def add_table(document: Document, part: TablePart, text_column_count: int) -> None:
    widths = _compute_column_widths(part, text_column_count)
    # If any cell needs two lines, every interval goes below its estimate.
    separator = "\n" if sum(_measure_columns(part, text_column_count)[1]) > TEXT_WIDTH else " "
    table = document.add_table(0, len(widths))
    table.autofit = False
    for column, width in zip(table.columns, widths, strict=True):
        column.width = Pt(width)
    is_unbroken = len(part.rows) <= _MAX_UNBROKEN_ROWS
    style = document.styles[TABLE_TEXT_STYLE].style_id

    def write_cell(cell: _Cell, text: str, *, index: int, depth: int = 0, is_heading: bool = False) -> None:
        paragraph = cell.paragraphs[0]
        paragraph._p.style = style  # `Paragraph.style` would search all the styles for each cell.
        paragraph.add_run(replace_invalid_characters(text)).bold = is_heading or None
        paragraph.paragraph_format.keep_with_next = is_heading or is_unbroken or None
        if index > text_column_count:
            paragraph.alignment = WD_ALIGN_PARAGRAPH.RIGHT
        elif depth:
            paragraph.paragraph_format.left_indent = Pt(_INDENT * depth)

    cells = _add_row(table, is_header=True)
    for index, (cell, text) in enumerate(zip(cells, [part.index_header, *part.columns], strict=True)):
        write_cell(cell, text, index=index, is_heading=True)
        _add_rules(cell, "top", "bottom")
    for row in part.rows:
        cells = _add_row(table)
        first_cell = cells[0] if row.cells else cells[0].merge(cells[-1])
        write_cell(first_cell, row.label, index=0, depth=row.depth, is_heading=not row.cells)
        for index, pieces in enumerate(row.cells, 1):
            write_cell(cells[index], separator.join(pieces), index=index)
    for cell in cells if part.rows else ():
        _add_rules(cell, "bottom")


def _add_row(table: Table, *, is_header: bool = False) -> tuple[_Cell, ...]:
    row = table.add_row()
    properties = row._tr.get_or_add_trPr()
    append_element(properties, "cantSplit")
    if is_header:
        append_element(properties, "tblHeader")
    return row.cells


def _add_rules(cell: _Cell, *edges: str) -> None:
    borders = append_element(cell._tc.get_or_add_tcPr(), "tcBorders")
    for edge in edges:
        append_element(borders, edge, val="single", sz="6", color="000000")
