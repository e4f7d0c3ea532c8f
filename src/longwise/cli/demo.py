"""`longwise demo`"""

from typing import Annotated

import typer

from longwise.cli.common import (
    Out,
    Overwrite,
    Report,
    Threads,
    finish_fit_command,
    handle_interruption,
    print_misfits,
    print_renderable,
)


def run_demo_command(
    out: Out,
    subjects: Annotated[int, typer.Option(metavar="N", help="Very few are slower to fit.")] = 936,
    seed: Annotated[int, typer.Option(metavar="N", help="For the data and the fit.")] = 1,
    threads: Threads = None,
    report: Report = True,
    overwrite: Overwrite = False,
) -> None:
    """Simulate and fit a trial like Zhu & Weiss's. Its tables and model file are written too."""
    with handle_interruption("--overwrite"):
        from longwise.api.demo import run_demo
        from longwise.posterior.display import build_renderable

        fit, summary = run_demo(
            out, subjects=subjects, seed=seed, threads=threads, report=report, overwrite=overwrite
        )
    print_renderable(build_renderable(fit, summary))
    is_covered = summary["truth"].between(summary["lower"], summary["upper"])
    print(
        f"{is_covered.sum()} of the {len(is_covered)} 95% intervals ({is_covered.mean():.0%}) hold the true value."
    )
    print(f"To start a model of your own, copy {out / 'model.toml'} and look at the tables beside it.")
    print_misfits(fit)
    finish_fit_command(fit.converged, out)
