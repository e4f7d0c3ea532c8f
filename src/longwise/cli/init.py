"""`longwise init`"""

from pathlib import Path
from typing import Annotated

import typer


def run_init_command(
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A table with one row for each visit.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="It must not exist yet.")] = Path("model.toml"),
    sheet: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A sheet, an R data frame, or a file of a .zip archive."),
    ] = None,
) -> None:
    """Write a commented model file to start from."""
    from longwise.api.scaffold import write_scaffold

    if formula := write_scaffold(data, out, sheet):
        print(f"Wrote {out}, with the guess {formula}\nRead it over, then run: longwise check {out}")
    else:
        print(
            f"Wrote {out}, but could not guess a model. Fill in its formula, then run: longwise check {out}"
        )
