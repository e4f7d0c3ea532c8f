"""Measures calls through the R package, and what it adds to a fit. It needs the environment of `make test-r`."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from statistics import median

from benchmarks import markdown
from benchmarks.calls import Call
from benchmarks.measure import ROOT
from benchmarks.options import Options

R_VARIABLE = "LONGWISE_PACKAGE_R"
_R_BIN = Path(os.environ.get(R_VARIABLE) or ROOT / ".venv-r").absolute() / "bin"
_FUNCTIONS_WITHOUT_R_EQUIVALENT = {"appendix_a", "to_datatree"}
_MAX_OVERHEAD_SECONDS = 0.2
_METHOD = (
    "`longwise()` on an R data frame, and `longwise.fit` on the same data in pandas, alternately in one process "
    "with one thread, after an untimed pair. Each figure is a median of CPU seconds."
)


def check_r_environment() -> bool:
    """Return whether R is installed, and print a notice if it is not."""
    if not _R_BIN.exists():
        markdown.print_paragraph(f"R is skipped: run `make test-r`, or name its environment in {R_VARIABLE}.")
    return _R_BIN.exists()


@cache
def _install_package(options: Options) -> dict[str, str]:
    """Install the package in a temporary library, and return the environment variables that select it."""
    library = options.make_directory()
    subprocess.run(
        [_R_BIN / "R", "CMD", "INSTALL", "-l", library, ROOT / "r"], check=True, capture_output=True
    )
    return os.environ | {"R_LIBS": str(library), "RETICULATE_PYTHON": sys.executable}


@cache
def _start_session(options: Options) -> subprocess.Popen[str]:
    """Start the R process that all sections share. It exits when this process closes its standard input."""
    return subprocess.Popen(
        [_R_BIN / "Rscript", ROOT / "benchmarks" / "r_calls.R"],
        env=_install_package(options),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _measure_r_call(options: Options, call: Call) -> float:
    session = _start_session(options)
    assert session.stdout
    request = json.dumps(vars(call.bind_output(options.make_directory())), default=str)
    print(request, file=session.stdin, flush=True)
    if not (reply := session.stdout.readline()):
        _start_session.cache_clear()
        raise RuntimeError(f"R exited with status {session.wait()} during {request}")
    return float(reply)


def measure_r_calls(options: Options, calls: Sequence[Call]) -> list[float]:
    """Return the CPU seconds of `calls` after an untimed run of the first, or no values if R lacks the function."""
    if calls[0].function in _FUNCTIONS_WITHOUT_R_EQUIVALENT:
        return []
    if not options.tiny:
        _measure_r_call(options, calls[0])
    return [_measure_r_call(options, call) for call in calls]


def benchmark_r_package(options: Options) -> None:
    markdown.print_heading("The R package", _METHOD)
    if not check_r_environment():
        return
    arguments = [options.seed, options.select_size(3 * options.repeats, 1), options.select_size(936, 30)]
    output = subprocess.run(
        [_R_BIN / "Rscript", ROOT / "benchmarks" / "r_package.R", *map(str, arguments)],
        env=_install_package(options),
        check=True,
        stdout=subprocess.PIPE,
    ).stdout
    timings = json.loads(output)
    markdown.print_table_header("Model", "Python", "R", "Difference", f"At most {_MAX_OVERHEAD_SECONDS}")
    for name, seconds in timings["models"].items():
        overhead = median(r - python for python, r in zip(seconds["python"], seconds["r"], strict=True))
        is_met = "yes" if overhead <= _MAX_OVERHEAD_SECONDS else "**no**"
        markdown.print_row(name, median(seconds["python"]), median(seconds["r"]), overhead, is_met)
    markdown.print_paragraph(
        f"Once in a session, `library(longwise)` takes {markdown.format_number(timings['library'])} CPU s, and "
        f"starting Python takes {markdown.format_number(timings['python'])}, before Python's own imports."
    )


SECTIONS: dict[str, Callable[[Options], None]] = {"r": benchmark_r_package}
