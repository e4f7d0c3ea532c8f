"""`longwise report`"""

import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from longwise.cli.common import EXIT_NOT_CONVERGED, Overwrite, preload_modules, print_misfits

_EXIT_INCOMPLETE = 1


def run_report_command(
    fit: Annotated[Path, typer.Argument(metavar="FIT", help="The directory of a stored fit.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A directory for the report alone. Default: the fit's.")
    ] = None,
    figures: Annotated[
        list[str] | None, typer.Option(metavar="svg|pdf|png", help="Repeat it for several. Default: svg.")
    ] = None,
    report_format: Annotated[
        str, typer.Option("--format", metavar="html|docx", help="docx adds report.docx, for Word.")
    ] = "html",
    subjects: Annotated[
        bool, typer.Option("--subjects", help="Add subjects' own effects and curves, with their ids.")
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Rebuild a fit's report. Exit status 1: a part failed; 3: the fit had not converged."""
    preload_modules("longwise.api.fit", "longwise.report.document", "xarray")
    from longwise.api.fit import load
    from longwise.report.publishing import save_report

    stored_fit = load(fit)
    output_directory = out or (fit if fit.is_dir() else fit.parent)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"Warning: {message}", file=sys.stderr)
        is_complete = save_report(
            stored_fit,
            output_directory,
            subjects=subjects,
            figures=figures or ["svg"],
            report_format=report_format,
            overwrite=overwrite or not out,
        )
    print_misfits(stored_fit)
    print(
        f"The report is {output_directory / f'report.{report_format}'}."
        + " It names participants." * subjects
    )
    if not stored_fit.converged:
        print("The fit had NOT converged, and the report says so.", file=sys.stderr)
    if not (is_complete and stored_fit.converged):
        raise typer.Exit(EXIT_NOT_CONVERGED if is_complete else _EXIT_INCOMPLETE)
