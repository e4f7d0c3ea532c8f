"""Runs the pickled task at the path in its argument, and replaces that file with the measurements."""

import pickle
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.stopwatch import get_cpu_seconds, get_peak_bytes
from longwise import ConvergenceWarning

# A task takes an input, performs the untimed setup, and returns the call to time.
Task = Callable[[Any], Callable[[], Any]]


def run_task(task: Task, inputs: Sequence[Any]) -> list[tuple[float, float, int, Any]]:
    """Return the CPU seconds, wall seconds, peak bytes and result for each of `inputs`."""
    measurements = []
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for call in map(task, inputs):
            cpu, wall = get_cpu_seconds(), time.perf_counter()
            result = call()
            cpu, wall = get_cpu_seconds() - cpu, time.perf_counter() - wall
            measurements.append((cpu, wall, get_peak_bytes(), result))
    return measurements


if __name__ == "__main__":
    exchange_path = Path(sys.argv[1])
    exchange_path.write_bytes(pickle.dumps(run_task(*pickle.loads(exchange_path.read_bytes()))))
