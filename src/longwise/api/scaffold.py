"""Write a starting model file for a table."""

import os
from pathlib import Path

from longwise.design.scaffold.model_file import generate_model_file
from longwise.errors import StoreError
from longwise.spec.source import FileSource
from longwise.storage.atomic import translate_write_errors
from longwise.tables import read_table


def write_scaffold(data: Path, out: Path, sheet: str | None = None) -> str | None:
    """Write a model file for `data` to `out`, which must not exist.

    Returns the inferred formula, or None if no candidate formula is valid for the data.
    """
    table = read_table(data, FileSource(sheet=sheet))
    text, formula = generate_model_file(table, data, out, sheet)
    if os.path.lexists(out):
        raise StoreError(f"{out} exists already. Choose another name with --out, or remove it.")
    with translate_write_errors(out), out.open("x", encoding="utf-8") as file:
        file.write(text)
    return formula
