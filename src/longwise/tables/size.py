"""Check a table's size against the limits before its cells are read."""

from longwise import limits
from longwise.errors import LimitError


def check_size(name: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise LimitError(
            f"{name} is too large: it has at least {size:,} {unit}, and the limit is {limit:,}. "
            "Keep only the rows and columns that the model uses."
        )


def check_row_count(name: str, row_count: int) -> None:
    check_size(name, row_count, limits.MAX_TABLE_ROWS, "rows")
