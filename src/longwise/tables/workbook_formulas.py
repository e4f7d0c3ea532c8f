"""Find the formulas of an .xlsx sheet that have no saved value. The workbook reader returns them as empty."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO
from xml.etree import ElementTree

_WORKBOOK = "xl/workbook.xml"
_RELATIONSHIPS = "xl/_rels/workbook.xml.rels"
_FORMULA_TAG = re.compile(rb"<(?:\w+:)?f[\s>/]")
_ADDRESS = re.compile(r"([A-Z]+)(\d+)")
_BLOCK_BYTES, _OVERLAP_BYTES = 1 << 22, 64


def find_uncalculated_cells(path: Path, sheet_name: str) -> list[tuple[int, int]]:
    """Return the zero-based row and column indices of the uncalculated formulas in `sheet_name`."""
    with zipfile.ZipFile(path) as archive:
        if not {_WORKBOOK, _RELATIONSHIPS} <= set(archive.namelist()):
            return []
        workbook = ElementTree.fromstring(archive.read(_WORKBOOK))
        member = _find_sheet_member(archive, workbook, sheet_name)
        with archive.open(member) as stream:
            if not _has_formulas(stream):
                return []
            stream.seek(0)
            formulas = list(_iterate_formulas(stream))
    # XlsxWriter saves 0 for every formula, and asks for a calculation when the workbook is opened.
    is_pending = any(item.get("fullCalcOnLoad") in ("1", "true") for item in workbook.iterfind("{*}calcPr"))
    are_placeholders = is_pending and all(value in (None, "0") for _, value in formulas)
    return [indices for indices, value in formulas if value is None or are_placeholders]


def parse_column_number(letters: str) -> int:
    """Convert column `letters` to a one-based number: `A` is 1, and `AA` is 27."""
    return sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def _find_sheet_member(archive: zipfile.ZipFile, workbook: ElementTree.Element, sheet_name: str) -> str:
    sheets = {sheet.get("name"): sheet for sheet in workbook.iterfind(".//{*}sheet")}
    attributes = {key.rpartition("}")[2]: value for key, value in sheets[sheet_name].items()}
    relationships = ElementTree.fromstring(archive.read(_RELATIONSHIPS))
    targets = {item.get("Id"): item.get("Target", "") for item in relationships}
    return str(PurePosixPath("/xl", targets[attributes["id"]])).lstrip("/")


def _has_formulas(stream: IO[bytes]) -> bool:
    """Search the bytes of `stream` for a formula tag, which is much faster than parsing the XML."""
    block = b""
    while chunk := stream.read(_BLOCK_BYTES):
        block = block[-_OVERLAP_BYTES:] + chunk
        if _FORMULA_TAG.search(block):
            return True
    return False


def _iterate_formulas(stream: IO[bytes]) -> Iterator[tuple[tuple[int, int], str | None]]:
    """Yield each formula's row and column indices, and its saved value or None."""
    row_number = 0
    for _, row in ElementTree.iterparse(stream):
        if row.tag.rpartition("}")[2] != "row":
            continue
        row_number, column_number = int(row.get("r", row_number + 1)), 0
        for cell in row:
            address = _ADDRESS.fullmatch(cell.get("r", ""))
            column_number = parse_column_number(address[1]) if address else column_number + 1
            if cell.find("{*}f") is not None:
                value = cell.findtext("{*}v")
                is_text = cell.get("t") == "str"  # only a text result can be empty
                yield (row_number - 1, column_number - 1), value if is_text else value or None
        row.clear()
