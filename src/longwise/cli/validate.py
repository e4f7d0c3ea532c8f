"""`longwise validate`"""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from longwise.cli.common import EXIT_NOT_CONVERGED
from longwise.cli.predict import (
    OutFile,
    PlotFile,
    Replace,
    check_destinations,
    write_csv_chunks,
    write_figure,
)
from longwise.errors import ConvergenceWarning


def run_validate_command(
    fit: Annotated[Path, typer.Argument(metavar="FIT", help="The directory of a stored fit with events.")],
    landmark: Annotated[list[float], typer.Option(metavar="TIME", help="The time of the predictions.")],
    horizon: Annotated[list[float], typer.Option(metavar="TIME", help="The period after the landmark.")],
    data: Annotated[
        Path | None, typer.Argument(metavar="NEW.csv", help="Default: leave out each fitted subject.")
    ] = None,
    out: OutFile = None,
    calibration: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="A private file for the calibration table.")
    ] = None,
    plot: PlotFile = None,
    groups: Annotated[int, typer.Option(metavar="N", help="The risk groups of the calibration.")] = 5,
    folds: Annotated[int, typer.Option(metavar="N", help="The maximum number of refits.")] = 10,
    draws: Annotated[int, typer.Option(metavar="N", help="How many of the fit's draws to use.")] = 1000,
    seed: Annotated[int, typer.Option(metavar="N", help="For all that is drawn anew.")] = 0,
    overwrite: Replace = False,
) -> None:
    """Score predicted risks: AUC, Brier score and calibration. Exit status 3: the scores are not reliable."""
    from longwise.api.fit import load

    check_destinations(out, calibration, plot=plot, overwrite=overwrite)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = load(fit).validate_risk(
            data, landmark=landmark, horizon=horizon, groups=groups, folds=folds, draws=draws, seed=seed
        )
    print(result)
    for table, path in (result.table, out), (result.calibration, calibration):
        if path:
            write_csv_chunks([table], path)
    if plot:
        write_figure(result.plot(), plot)
    if not result.reliable:
        raise typer.Exit(EXIT_NOT_CONVERGED)
