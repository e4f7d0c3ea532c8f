"""`longwise fit`"""

from contextlib import AbstractContextManager
from typing import Annotated

import typer

from longwise.cli.common import (
    ModelFile,
    Out,
    Overwrite,
    Report,
    Seed,
    Threads,
    finish_fit_command,
    handle_interruption,
    preload_modules,
    print_misfits,
    print_renderable,
)
from longwise.inference.settings import DEFAULT_MAX_DRAWS, count_available_cores


def _compile_sampler_early(method: str, threads: int | None) -> AbstractContextManager[None]:
    """In the first fit ever, a second core compiles the sampler while this process imports modules and reads data."""
    from longwise.compiled.background import use_background_compiler
    from longwise.inference.precompile import SAMPLER_FUNCTIONS

    has_spare_core = method == "hmc" and (count_available_cores() if threads is None else threads) > 1
    return use_background_compiler(SAMPLER_FUNCTIONS if has_spare_core else ())


def run_fit_command(
    model: ModelFile,
    out: Out,
    seed: Seed = None,
    chains: Annotated[int, typer.Option(metavar="N", help="Independent runs of the sampler.")] = 4,
    draws: Annotated[
        int | None, typer.Option(metavar="N", help="Retained draws per chain. Default: until converged.")
    ] = None,
    max_draws: Annotated[
        int, typer.Option(metavar="N", help="Per chain, when running until converged.")
    ] = DEFAULT_MAX_DRAWS,
    threads: Threads = None,
    method: Annotated[
        str, typer.Option(metavar="hmc|gibbs", help="The sampler. gibbs takes fewer models.")
    ] = "hmc",
    extra_steps: Annotated[
        bool, typer.Option(help="With gibbs: add exact steps to the papers' own, to mix faster.")
    ] = True,
    report: Report = True,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the directory's unfinished run.")
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Fit a model. Exit status 0: converged; 2: bad input; 3: not converged."""
    with handle_interruption(), _compile_sampler_early(method, threads):
        preload_modules("longwise.api.fitting", *["longwise.report.document"] * report)
        from longwise.api.fitting import fit
        from longwise.posterior.display import build_renderable

        result = fit(
            model,
            seed=seed,
            chains=chains,
            draws=draws,
            max_draws=max_draws,
            threads=threads,
            method=method,
            extra_steps=extra_steps,
            out=out,
            overwrite=overwrite,
            resume=resume,
            report=report,
        )
    print_renderable(build_renderable(result))
    print_misfits(result)
    finish_fit_command(result.converged, out)
