"""Display a progress bar on a terminal, or occasional plain lines on any other stream."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from longwise.compiled.cache import register_compile_callback
from longwise.inference.run import Progress

_INITIAL_DELAY_SECONDS, _LINE_INTERVAL_SECONDS = 1.0, 15.0
_COMPILATION_MESSAGE = (
    "Compiling the parts of the engine that this model needs. That happens once, and takes up to a minute."
)


def _format_remaining_time(progress: Progress) -> str:
    seconds = progress.remaining_seconds
    if seconds is None:
        return ""
    return f"about {seconds:.0f} s left" if seconds < 100 else f"about {seconds / 60:.0f} min left"


@contextmanager
def display_progress(is_enabled: bool) -> Iterator[Callable[[Progress], None] | None]:
    """Yield a callback that displays a `Progress` on stderr, or None if `is_enabled` is false."""
    if not is_enabled:
        yield None
        return
    console, has_reported_compilation = (
        Console(stderr=True, markup=False, emoji=False, highlight=False),
        False,
    )
    is_live = console.is_terminal or console.is_jupyter
    # The description can contain a user's name for a fit, and `TextColumn` ignores the console's `markup`.
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[remaining]}"),
    )
    bar = Bar(*columns, console=console, transient=True, disable=not is_live)
    task, next_line_time = (
        bar.add_task("Preparing", total=1, remaining=""),
        time.monotonic() + _INITIAL_DELAY_SECONDS,
    )

    def report_compilation() -> None:
        nonlocal has_reported_compilation
        if not has_reported_compilation:
            console.print(_COMPILATION_MESSAGE, soft_wrap=True)
        has_reported_compilation = True

    def update_progress(progress: Progress) -> None:
        nonlocal next_line_time
        bar.update(
            task,
            description=progress.text,
            completed=progress.fraction,
            remaining=_format_remaining_time(progress),
        )
        if not is_live and progress.remaining_seconds is not None and time.monotonic() >= next_line_time:
            console.print(f"{progress.text}; {_format_remaining_time(progress)}", soft_wrap=True)
            next_line_time = time.monotonic() + _LINE_INTERVAL_SECONDS

    with register_compile_callback(report_compilation), bar if is_live else nullcontext():
        yield update_progress
