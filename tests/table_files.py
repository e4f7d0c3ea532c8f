"""Small tables written from text, for the tests of reading."""

from longwise.spec.source import TableSource
from longwise.tables import read_tables


def read_table_from_text(directory, content, name="data.csv", **keys):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_tables(TableSource(data=name, **keys), {}, directory)[""]


def read_column_from_cells(directory, cells, delimiter="\t", **keys):
    """Return a table whose column `x` holds `cells`, starting at row 2."""
    rows = [f"id{delimiter}x", *(f'{index}{delimiter}"{cell}"' for index, cell in enumerate(cells))]
    return read_table_from_text(directory, "\n".join(rows), **keys)


def get_levels(series):
    return list(series.cat.categories)
