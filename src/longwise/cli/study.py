"""`longwise study`"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from longwise.cli.common import (
    EXIT_NOT_CONVERGED,
    Out,
    Overwrite,
    Seed,
    handle_interruption,
    print_renderable,
)
from longwise.inference.settings import DEFAULT_MAX_DRAWS

if TYPE_CHECKING:
    from longwise.studies.study import StudyResult

app = typer.Typer(
    help="Run a simulation study: power, calibration or Table 1.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Source = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file, or an earlier fit's directory.")]
Replicates = Annotated[int | None, typer.Option(metavar="N", help="Default: the plan's, or 500.")]
Chains = Annotated[int, typer.Option(metavar="N", help="For each fit.")]
MaxDraws = Annotated[int, typer.Option(metavar="N", help="Per chain; a fit that needs more is unconverged.")]
Processes = Annotated[
    int | None, typer.Option(metavar="N", help="Local processes. Default: one for each core.")
]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster instead.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the directory's unfinished study.")]


@app.command("power")
def run_power_command(
    model: Source,
    plan: Annotated[
        Path, typer.Argument(metavar="PLAN.toml", help="The contrast, the values and the designs.")
    ],
    out: Out,
    replicates: Replicates = None,
    seed: Seed = None,
    chains: Chains = 4,
    max_draws: MaxDraws = DEFAULT_MAX_DRAWS,
    workers: Processes = None,
    scheduler: Scheduler = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Power, bias and coverage over a grid of trial sizes."""
    _run_study("power", locals())


@app.command("calibrate")
def run_calibrate_command(
    model: Source,
    out: Out,
    plan: Annotated[
        Path | None,
        typer.Argument(metavar="PLAN.toml", help="The rows to simulate. Default: the model's own."),
    ] = None,
    replicates: Replicates = None,
    seed: Seed = None,
    chains: Chains = 4,
    max_draws: MaxDraws = DEFAULT_MAX_DRAWS,
    workers: Processes = None,
    scheduler: Scheduler = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Simulation-based calibration. The model's priors must be stated and proper."""
    _run_study("calibrate", locals())


@app.command("appendix-a")
def run_appendix_a_command(
    out: Out,
    subjects: Annotated[int, typer.Option(metavar="N", help="In each data set.")] = 12,
    replicates: Annotated[int, typer.Option(metavar="N", help="Data sets, each analysed three ways.")] = 600,
    seed: Seed = None,
    chains: Chains = 4,
    max_draws: MaxDraws = DEFAULT_MAX_DRAWS,
    workers: Processes = None,
    scheduler: Scheduler = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """The simulation study of Zhu & Weiss's Web Appendix A."""
    _run_study("appendix_a", locals())


def _run_study(function_name: str, arguments: dict[str, Any]) -> None:
    """Call `function_name` in `api.studies`. Its keywords have the names of the command's `arguments`."""
    with handle_interruption():
        from longwise.api import studies

        study_function: Callable[..., StudyResult] = getattr(studies, function_name)
        result = study_function(**{key: value for key, value in arguments.items() if value is not None})
    print_renderable(result)
    print(f"The results are in {arguments['out']}.", file=sys.stdout if result.sound else sys.stderr)
    if not result.sound:
        raise typer.Exit(EXIT_NOT_CONVERGED)
