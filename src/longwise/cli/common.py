"""Options, output and exit statuses that several commands share."""

import gc
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from longwise.errors import ConvergenceWarning, LongwiseError, StoreError
from longwise.storage.atomic import StoppedRunError

if TYPE_CHECKING:
    from rich.console import RenderableType

    from longwise.posterior.result import Posterior

EXIT_BAD_INPUT, EXIT_NOT_CONVERGED, EXIT_INTERRUPTED = 2, 3, 130

ModelFile = Annotated[Path, typer.Argument(metavar="MODEL.toml", help="The model file.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The directory for the results.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Makes the run repeatable. Default: a new one.")]
Threads = Annotated[
    int | None, typer.Option(metavar="N", help="The maximum thread count. Default: one for each core.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier results in the directory.")]
Report = Annotated[bool, typer.Option(help="Write report.html, with its tables and figures.")]


def preload_modules(*names: str) -> None:
    """Import the modules `names`, and exclude their objects from garbage collection, which would never free them."""
    gc.disable()
    try:
        for name in names:
            import_module(name)
        gc.freeze()
    finally:
        gc.enable()


def print_renderable(content: RenderableType) -> None:
    from rich.console import Console

    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 120).print(
        content
    )


def print_misfits(posterior: Posterior) -> None:
    """Print the predictive checks that fail grossly. Neither they nor an error in them change the exit status."""
    from rich.text import Text

    from longwise.evaluation.misfit import find_misfits

    try:
        messages = find_misfits(posterior)
    except LongwiseError as error:
        print(f"Warning: the predictive checks could not be run. {error}", file=sys.stderr)
        return
    for message in messages:
        print_renderable(Text(f"Misfit: {message}", "bold yellow"))


@contextmanager
def handle_interruption(option: str = "--resume") -> Iterator[None]:
    """Print how to continue with `option` after an interruption, and print warnings as plain lines.

    `ConvergenceWarning` is suppressed, since the command prints the convergence message itself.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.showwarning = lambda message, *_: print(f"Warning: {message}", file=sys.stderr)
        try:
            yield
        except KeyboardInterrupt:
            print(f"Stopped. Run the same command with {option} to continue.", file=sys.stderr)
            raise typer.Exit(EXIT_INTERRUPTED) from None
        except StoppedRunError as error:
            raise StoreError(f"{error} Add {option} to continue this run.") from None


def finish_fit_command(is_converged: bool, out: Path) -> None:
    if not is_converged:
        print(f"The fit has NOT converged. Its results are in {out}.", file=sys.stderr)
        raise typer.Exit(EXIT_NOT_CONVERGED)
    print(f"The results are in {out}.")
