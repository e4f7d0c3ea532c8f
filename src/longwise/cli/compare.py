"""`longwise compare`"""

import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from longwise.cli.common import EXIT_NOT_CONVERGED
from longwise.cli.predict import OutFile, Replace, check_destination, write_csv_chunks
from longwise.errors import ConvergenceWarning


def run_compare_command(
    fits: Annotated[list[Path], typer.Argument(metavar="FIT", help="Stored fits of the same data.")],
    out: OutFile = None,
    subject: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="The id of what is left out. Default: the subject's."),
    ] = None,
    folds: Annotated[int, typer.Option(metavar="N", help="The maximum refits of each model.")] = 10,
    draws: Annotated[int, typer.Option(metavar="N", help="How many of each fit's draws to use.")] = 1000,
    seed: Annotated[int, typer.Option(metavar="N", help="For the scores and the refits.")] = 0,
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Local processes for refits. Default: one for each core.")
    ] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Refit on a Dask cluster.")] = None,
    overwrite: Replace = False,
) -> None:
    """Compare fits by leaving out whole subjects. Exit status 3: the scores are not reliable."""
    from longwise.api.evaluation import compare

    check_destination(out, overwrite)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.showwarning = lambda message, *_: print(f"Warning: {message}", file=sys.stderr)
        result = compare(
            *fits,
            subject=subject or (),
            folds=folds,
            draws=draws,
            seed=seed,
            workers=workers,
            scheduler=scheduler,
        )
    print(result)
    print("A higher elpd is better. A difference within about two of its standard errors is inconclusive.")
    if out:
        write_csv_chunks([result.table], out)
    if not result.reliable:
        raise typer.Exit(EXIT_NOT_CONVERGED)
