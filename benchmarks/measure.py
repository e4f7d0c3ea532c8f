"""Measures the CPU time, wall time and peak memory of a command, or of a Python call in a new process."""

import json
import os
import pickle
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.calls import Call, prepare_call
from benchmarks.options import Options
from benchmarks.worker import Task, run_task
from longwise.cli.common import EXIT_NOT_CONVERGED
from longwise.compiled.cache import get_cache_directory

ROOT = Path(__file__).resolve().parent.parent
_MEGABYTE = 1e6
_MAX_REPEATED_CPU_SECONDS = 300  # beyond this, compilation is too small a fraction to justify another run


class Cost(NamedTuple):
    cpu: float  # seconds, children included
    wall: float
    megabytes: float  # the largest process's peak
    result: Any = None  # a call's value, or a command's exit status


class Installation(NamedTuple):
    """The executables of one version of longwise."""

    command: Path
    interpreter: Path


CURRENT_INSTALLATION = Installation(Path(sysconfig.get_path("scripts")) / "longwise", Path(sys.executable))


def measure_process(
    command: Sequence[object],
    variables: Mapping[str, str] | None = None,
    allowed_statuses: Collection[int] = (0,),
) -> Cost:
    arguments = [str(argument) for argument in command]
    stopwatch_command = [sys.executable, "-I", "-S", str(ROOT / "benchmarks/stopwatch.py"), *arguments]
    completed = subprocess.run(
        stopwatch_command, capture_output=True, text=True, cwd=ROOT, env={**os.environ, **(variables or {})}
    )
    status, cpu, wall, peak = json.loads(completed.stdout or "[null, 0, 0, 0]")
    if status not in allowed_statuses:
        raise RuntimeError(f"{' '.join(arguments)} ended with status {status}:\n{completed.stderr[-3000:]}")
    return Cost(cpu, wall, peak / _MEGABYTE, status)


def measure_command(
    *arguments: object,
    variables: Mapping[str, str] | None = None,
    installation: Installation = CURRENT_INSTALLATION,
) -> Cost:
    """Measure the `longwise` command, including process start-up."""
    return measure_process([installation.command, *arguments], variables, (0, EXIT_NOT_CONVERGED))


def make_fit_call(options: Options, path: Path, **settings: Any) -> Call:
    """Return a fit of the model at `path`, on one thread and with no report unless `settings` differ.

    A setting of None selects the library's default. Under `--tiny`, a fit stops before it converges.
    """
    defaults = {"seed": options.seed, "threads": 1, "report": False}
    if options.tiny and "draws" not in settings:
        defaults["max_draws"] = 20
    return Call(
        "fit", (path,), {name: value for name, value in (defaults | settings).items() if value is not None}
    )


def measure_fit_command(
    options: Options, path: Path, output_directory: Path | None = None, **settings: Any
) -> Cost:
    call = make_fit_call(options, path, **settings)
    return measure_command(*call.build_command_arguments(output_directory or options.make_directory()))


def measure_task(
    options: Options,
    task: Task,
    inputs: Sequence[Any],
    warm_up_input: Any,
    installation: Installation = CURRENT_INSTALLATION,
) -> list[Cost]:
    """Measure `task` on each of `inputs` in one new process, after an untimed run on `warm_up_input`.

    The untimed run imports modules and loads compiled code. Peak memory never decreases, so `inputs` must be in
    increasing order of size. Under `--tiny`, this version runs the task in this process.
    """
    if options.tiny and installation == CURRENT_INSTALLATION:
        measurements = run_task(task, inputs)
    else:
        exchange_path = options.make_directory() / "exchange"
        exchange_path.write_bytes(pickle.dumps((task, [warm_up_input, *inputs])))
        measure_process([installation.interpreter, "-m", "benchmarks.worker", exchange_path])
        measurements = pickle.loads(exchange_path.read_bytes())[1:]
    return [Cost(cpu, wall, peak / _MEGABYTE, result) for cpu, wall, peak, result in measurements]


def measure_python_calls(
    options: Options, calls: Sequence[Call], installation: Installation = CURRENT_INSTALLATION
) -> list[Cost]:
    """Measure `calls` in one process, after an untimed run of the first."""

    def measure_calls() -> list[Cost]:
        warm_up_call, *timed_calls = (
            call.bind_output(options.make_directory()) for call in [calls[0], *calls]
        )
        return measure_task(options, prepare_call, timed_calls, warm_up_call, installation)

    return measure_without_compilation(options, measure_calls)


def measure_without_compilation(options: Options, measure: Callable[[], list[Cost]]) -> list[Cost]:
    """Return `measure()`, which is repeated once if the first run added machine code to the cache."""
    cached_paths = set(get_cache_directory().rglob("*"))
    costs = measure()
    has_compiled = not cached_paths.issuperset(get_cache_directory().rglob("*"))
    is_repeatable = not options.tiny and sum(cost.cpu for cost in costs) < _MAX_REPEATED_CPU_SECONDS
    return measure() if has_compiled and is_repeatable else costs
