"""One description of a call to longwise, from which its Python, command-line and R forms are derived.

A released version's interpreter imports this module too, so it uses only the public API, and no forward reference.
"""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import longwise

_MODULE_BY_FUNCTION = {"simulate_trial": "longwise.examples.trial"}
_SUBCOMMAND_BY_FUNCTION = {
    "check": "check",
    "fit": "fit",
    "predict": "predict",
    "predict_risk": "predict",
    "validate_risk": "validate",
    "compare": "compare",
    "save_report": "report",
    "power": "study power",
    "calibrate": "study calibrate",
    "appendix_a": "study appendix-a",
}
_FUNCTIONS_WITH_PROGRESS = {"fit", "validate_risk", "compare", "power", "calibrate", "appendix_a"}
_FUNCTIONS_WITH_OUTPUT_OPTION = {"fit", "save_report", "power", "calibrate", "appendix_a"}
_METHODS_WITH_OUTPUT_ARGUMENT = {"save", "save_report"}


@dataclass(frozen=True)
class Call:
    """A call of `longwise.FUNCTION`, or with `fit_directory`, of that method of a stored fit."""

    function: str
    arguments: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)
    fit_directory: Path | None = None

    def bind_output(self, output_directory: Path) -> Self:
        """Return the call as Python and R make it: with no progress display, and with any output argument."""
        return replace(
            self,
            arguments=(output_directory,)
            if self.function in _METHODS_WITH_OUTPUT_ARGUMENT
            else self.arguments,
            keywords={
                **self.keywords,
                **({"progress": False} if self.function in _FUNCTIONS_WITH_PROGRESS else {}),
            },
        )

    @property
    def has_command(self) -> bool:
        return self.function in _SUBCOMMAND_BY_FUNCTION

    def build_command_arguments(self, output_directory: Path) -> list[object]:
        arguments: list[object] = [*_SUBCOMMAND_BY_FUNCTION[self.function].split()]
        arguments += filter(None, [self.fit_directory, *self.arguments])
        for keyword, value in self.keywords.items():
            option = keyword.replace("_", "-")
            arguments.append(f"--no-{option}" if value is False else f"--{option}={value}")
        return arguments + ["--out", output_directory] * (self.function in _FUNCTIONS_WITH_OUTPUT_OPTION)


@dataclass(frozen=True)
class FitDiagnostics:
    is_converged: bool
    bulk_ess: float
    tail_ess: float

    @classmethod
    def from_summary(cls, summary: Any, is_converged: bool) -> Self:
        return cls(bool(is_converged), *(float(summary[name].min()) for name in ("ess_bulk", "ess_tail")))


def prepare_call(call: Call) -> Callable[[], FitDiagnostics | None]:
    """Load any stored fit, and return the call to time."""
    owner = (
        longwise.load(call.fit_directory)
        if call.fit_directory
        else importlib.import_module(_MODULE_BY_FUNCTION.get(call.function, "longwise"))
    )

    def run_call() -> FitDiagnostics | None:
        result = getattr(owner, call.function)(*call.arguments, **call.keywords)
        return (
            FitDiagnostics.from_summary(result.summary, result.converged) if call.function == "fit" else None
        )

    return run_call
