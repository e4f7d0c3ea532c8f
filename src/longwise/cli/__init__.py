"""The `longwise` command. Subcommands import their dependencies lazily, so that `--help` is fast."""

import atexit
import gc
import io
import os
import sys
from typing import Annotated

import typer

from longwise.cli import check, compare, demo, fit, init, predict, prior, report, study, validate
from longwise.cli.common import EXIT_BAD_INPUT
from longwise.errors import LongwiseError

app = typer.Typer(
    help="Bayesian multilevel, multivariate longitudinal models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("init")(init.run_init_command)
app.command("check")(check.run_check_command)
app.command("prior")(prior.run_prior_command)
app.command("fit")(fit.run_fit_command)
app.command("report")(report.run_report_command)
app.command("predict")(predict.run_predict_command)
app.command("compare")(compare.run_compare_command)
app.command("validate")(validate.run_validate_command)
app.add_typer(study.app, name="study")
app.command("demo")(demo.run_demo_command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"longwise {version('longwise')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # Disable the libraries' thread pools, so that --threads is the limit. They read these variables on import.
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"))
    # Garbage collection during imports and at exit would take a fifth of the time of a small fit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        app()
    except LongwiseError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
