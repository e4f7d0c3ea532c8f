"""Apply the `sheet` key to a file that holds several tables."""

from collections.abc import Sequence

from longwise.errors import DataError, format_suggestion


def select_table_name(file_name: str, names: Sequence[str], sheet: int | str | None, kind: str) -> str:
    """Return the entry of `names` that `sheet` gives by name or one-based number, or else the only entry.

    `kind` is the term for an entry in error messages, such as "data frame".
    """
    listing = ", ".join(map(repr, names))
    if not names:
        raise DataError(f"{file_name} holds no {kind}.")
    if sheet is None:
        if len(names) == 1:
            return names[0]
        raise DataError(
            f"{file_name} has several {kind}s: {listing}. Choose one in the model file, such as "
            f'sheet = "{names[0]}".'
        )
    if str(sheet) in names:
        return str(sheet)
    if isinstance(sheet, int) and sheet <= len(names):
        return names[sheet - 1]
    raise DataError(
        f"{file_name} has no {kind} {sheet!r}. Its {kind}s are {listing}.{format_suggestion(str(sheet), names)}"
    )
