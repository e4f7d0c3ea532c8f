"""`longwise predict`"""

import io
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from longwise.cli.common import EXIT_NOT_CONVERGED
from longwise.errors import ModelError, StoreError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

OutFile = Annotated[Path | None, typer.Option(metavar="FILE.csv", help="A private file for the table.")]
PlotFile = Annotated[Path | None, typer.Option(metavar="FILE.svg", help="A private SVG, PDF or PNG plot.")]
Replace = Annotated[bool, typer.Option("--overwrite", help="Replace that file if it exists.")]


def run_predict_command(
    fit: Annotated[Path, typer.Argument(metavar="FIT", help="The directory of a stored fit.")],
    data: Annotated[Path | None, typer.Argument(metavar="NEW.csv", help="Default: the fit's rows.")] = None,
    out: OutFile = None,
    units: Annotated[list[str] | None, typer.Option(metavar="NAME=FILE", help="New rows' units.")] = None,
    kind: Annotated[
        str, typer.Option(metavar="mean|draw", help="The outcome's mean, or the outcome.")
    ] = "mean",
    subjects: Annotated[
        str, typer.Option(metavar="known|new|typical", help="Their fitted effects, new ones, or none.")
    ] = "known",
    landmark: Annotated[
        str | None, typer.Option(metavar="TIME|last", help="Use only the history up to this time.")
    ] = None,
    horizon: Annotated[
        list[float] | None, typer.Option(metavar="TIME", help="Predict the events' risks over this period.")
    ] = None,
    ids: Annotated[
        list[str] | None, typer.Option("--id", metavar="ID", help="With --horizon: a subject. Default: all.")
    ] = None,
    outcomes: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="With --horizon: a file for the future outcomes.")
    ] = None,
    plot: PlotFile = None,
    raw: Annotated[bool, typer.Option("--raw", help="Every draw, in place of a summary.")] = False,
    draws: Annotated[int, typer.Option(metavar="N", help="For each prediction.")] = 1000,
    seed: Annotated[int, typer.Option(metavar="N", help="For all that is drawn anew.")] = 0,
    overwrite: Replace = False,
) -> None:
    """Predict outcomes or risks, as CSV. Exit status 3: the fit had not converged."""
    from longwise.api.fit import load
    from longwise.posterior.prediction.pooled import make_prediction

    check_destinations(out, outcomes, plot=plot, overwrite=overwrite)
    if raw if horizon else (ids or outcomes or plot):
        raise ModelError("--id, --outcomes and --plot need --horizon, and --raw excludes it.")
    if any("=" not in assignment for assignment in units or ()):
        raise ModelError("--units needs a table's name and its file, as in --units partner=partners.csv.")
    unit_paths = {name: path for name, _, path in (assignment.partition("=") for assignment in units or ())}
    stored_fit = load(fit)
    options: dict[str, Any] = {"units": unit_paths or None, "kind": kind, "subjects": subjects}
    options |= {"landmark": _parse_landmark(landmark), "draws": draws, "seed": seed}
    if horizon:
        result = stored_fit.predict_risk(data, horizon=horizon, ids=ids or None, **options)
        if plot:
            write_figure(result.plot(), plot)
        if outcomes:
            write_csv_chunks([result.outcomes], outcomes)
        write_csv_chunks([result.risks], out)
        notices = list(result.notices)
    else:
        prediction = make_prediction(stored_fit, data, summary=not raw, **options)
        write_csv_chunks(prediction.iterate_tables(), out)
        notices = prediction.warnings
    for message in *notices, *([f"The predictions are in {out}."] if out else []):
        print(message, file=sys.stderr)
    if not stored_fit.converged:
        print("The fit had NOT converged, so do not report these predictions.", file=sys.stderr)
        raise typer.Exit(EXIT_NOT_CONVERGED)


def _parse_landmark(text: str | None) -> float | str | None:
    """Text that is not a number is validated by the prediction."""
    try:
        return float(text or "")
    except ValueError:
        return text


def check_destinations(*table_paths: Path | None, plot: Path | None, overwrite: bool) -> None:
    paths = [path for path in (*table_paths, plot) if path]
    if len({path.resolve() for path in paths}) < len(paths):
        raise StoreError("Two outputs have the same file. Give each its own.")
    if plot and plot.suffix.lower() not in (".svg", ".pdf", ".png"):
        raise ModelError(f"--plot needs a file that ends in .svg, .pdf or .png, not {plot}.")
    for path in paths:
        check_destination(path, overwrite)


def write_figure(figure: Figure, path: Path) -> None:
    """Write `figure` to the owner-only file `path`, in the format of its suffix."""
    from longwise.report.canvas import export_figure
    from longwise.storage.atomic import write_atomically

    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(export_figure(figure, path.suffix.lower().removeprefix(".")))


def check_destination(out: Path | None, overwrite: bool) -> None:
    if out and out.exists() and not overwrite:
        raise StoreError(f"{out} exists. Choose another file, or add --overwrite.")


def write_csv_chunks(chunks: Iterable[pd.DataFrame], out: Path | None) -> None:
    """Write `chunks` as one CSV table to the owner-only file `out`, or to stdout if it is None."""
    from contextlib import ExitStack

    from longwise.storage.atomic import write_atomically
    from longwise.storage.csv_export import escape_formulas

    with ExitStack() as stack:
        file = sys.stdout
        if out:
            file = stack.enter_context(
                stack.enter_context(write_atomically(out)).open("w", encoding="utf-8", newline="")
            )
        elif isinstance(file, io.TextIOWrapper):
            file.reconfigure(
                encoding="utf-8", newline=""
            )  # Windows would use a code page, and double each CR
        for chunk_index, chunk in enumerate(chunks):
            escape_formulas(chunk).to_csv(file, header=not chunk_index, index=False, lineterminator="\r\n")
