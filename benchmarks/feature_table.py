"""Measures features on a small and a large input through Python, the command and R, and prints their table."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from benchmarks import markdown, r_package
from benchmarks.calls import Call
from benchmarks.measure import Cost, measure_command, measure_python_calls
from benchmarks.options import Options

_TIME_COLUMNS = "Python, CPU s", "Command, CPU s", "R, CPU s"
_MEMORY_COLUMNS = "Python, MB", "Command, MB"
_MEASURED_FUNCTIONS: set[str] = set()


class Feature(NamedTuple):
    make_call: Callable[[Options, int], Call]  # takes the subject count, and writes the call's inputs
    subject_counts: tuple[int, int]


def print_feature_table(
    options: Options, *, title: str, method: str, features: Mapping[str, Feature], has_ess: bool = False
) -> None:
    if not (selected_features := options.filter_by_name(features)):
        return
    markdown.print_heading(title, f"{method} Only the command's figures include start-up.")
    has_r = r_package.check_r_environment()
    markdown.print_table_header("Feature", "Subjects", *_TIME_COLUMNS, *_MEMORY_COLUMNS, *["ESS"] * has_ess)
    for name, feature in selected_features:
        subject_counts = options.select_sizes(*feature.subject_counts)
        calls = [feature.make_call(options, count) for count in subject_counts]
        python_costs = measure_python_calls(options, calls)
        command_costs, r_seconds = list[Cost](), list[float]()
        # Under `--tiny`, the command and R run only the first feature that calls each function.
        if not (options.tiny and calls[0].function in _MEASURED_FUNCTIONS):
            _MEASURED_FUNCTIONS.add(calls[0].function)
            command_costs = [
                measure_command(*call.build_command_arguments(options.make_directory()))
                for call in calls
                if call.has_command
            ]
            r_seconds = r_package.measure_r_calls(options, calls) if has_r else []
        cells = [
            subject_counts,
            *([cost.cpu for cost in costs] for costs in (python_costs, command_costs)),
            r_seconds,
            *([cost.megabytes for cost in costs] for costs in (python_costs, command_costs)),
        ]
        if has_ess:
            cells.append([cost.result.bulk_ess for cost in python_costs])
        markdown.print_row(name, *map(markdown.format_numbers, cells))
