"""Prints the Markdown output. Each row is printed as soon as it is measured."""

import platform
import re
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import psutil

from longwise.inference.settings import count_available_cores


def print_paragraph(text: str) -> None:
    print(f"\n{text}", flush=True)


def print_heading(title: str, method: str) -> None:
    print_paragraph(f"## {title}\n\n{method}")


def print_table_header(*columns: str) -> None:
    print()
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells: object) -> None:
    texts = (format_number(cell) if isinstance(cell, float | int) else str(cell) for cell in cells)
    print("| " + " | ".join(text.replace("|", "\\|") for text in texts) + " |", flush=True)


def format_number(value: float) -> str:
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 99.95 else f"{value:.3g}"


def format_numbers(values: Iterable[float]) -> str:
    return " / ".join(map(format_number, values))


def print_target_header() -> None:
    print_table_header("Figure", "Measured", "Target", "Met")


def print_upper_target(name: str, measured: float, bound: float, *, valid: bool = True) -> None:
    print_row(
        name, measured, f"at most {format_number(bound)}", "yes" if valid and measured <= bound else "**no**"
    )


def print_lower_target(name: str, measured: float, bound: float) -> None:
    print_row(name, measured, f"at least {format_number(bound)}", "yes" if measured >= bound else "**no**")


def describe_environment(arguments: list[str]) -> str:
    """Return a paragraph that states the command, the hardware and the software versions."""
    memory = psutil.virtual_memory().total / 1e9
    software = ", ".join(f"{name} {version(name)}" for name in ("longwise", "numba", "numpy", "pandas"))
    return (
        f"`{' '.join(['python -m benchmarks', *arguments])}` on {_get_processor_name()}, {count_available_cores()} cores, "
        f"{memory:.0f} GB, {platform.system()}; load {psutil.getloadavg()[0]:.1f} at the start. "
        f"Python {platform.python_version()}, {software}. CPU seconds include child processes. "
        "Memory is the peak of the whole process. ESS is the slowest parameter's bulk ESS."
    )


def _get_processor_name() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    match = (
        re.search(r"model name\s*: (.*)", cpuinfo_path.read_text(encoding="utf-8"))
        if cpuinfo_path.exists()
        else None
    )
    return match[1] if match else platform.machine()
