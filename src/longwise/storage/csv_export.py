"""CSV export that escapes text which a spreadsheet would evaluate as a formula."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from longwise.storage.atomic import translate_write_errors

# A spreadsheet splits on its own locale's delimiter, so a formula may also start after a semicolon or tab.
_FORMULA_START_PATTERN = re.compile(r"(^|[;\t])(?=[\t\r]| *\"*[=+\-@])")
_NUMBER_PATTERN = re.compile(r"[-+](?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")


def escape_formulas(frame: pd.DataFrame) -> pd.DataFrame:
    """Return a copy with an apostrophe before each cell or header that a spreadsheet would evaluate as a formula."""
    escaped = frame.copy()
    for column_index, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "iufcbmM" and (cells := _escape_cells(frame.iloc[:, column_index].tolist())):
            escaped.isetitem(column_index, pd.Series(cells, frame.index, object).array)
    if headers := _escape_cells(frame.columns.tolist()):
        escaped.columns = pd.Index(headers)
    return escaped


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` as UTF-8 without its index. Numbers round-trip exactly."""
    escaped = escape_formulas(frame)
    with translate_write_errors(path):
        # With CRLF, the line terminator of RFC 4180, a cell that contains CR or LF is quoted.
        escaped.to_csv(path, index=False, lineterminator="\r\n")


def _escape_cells(cells: list[Any]) -> list[Any] | None:
    """Return the escaped `cells`, or None if none needs it. A signed number such as -1 is not a formula."""
    replacements = {
        text: _FORMULA_START_PATTERN.sub(r"\1'", text)
        for text in {cell for cell in cells if isinstance(cell, str)}
        if _FORMULA_START_PATTERN.search(text) and not _NUMBER_PATTERN.fullmatch(text)
    }
    if not replacements:
        return None
    return [replacements.get(cell, cell) if isinstance(cell, str) else cell for cell in cells]
