"""The interface of a simulation study, its result, and the formatting that all studies use."""

from __future__ import annotations  # so that `help` does not evaluate the TYPE_CHECKING imports

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pandas as pd
from rich.console import Group, RenderableType
from rich.text import Text

from longwise.posterior import display
from longwise.storage.checkpoints import TaskRecord
from longwise.storage.csv_export import write_csv
from longwise.storage.output_directory import SUMMARY_FILE
from longwise.tasks.runner import ERROR_KEY

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_LISTED_REASONS = 3


class SimulationStudy(Protocol):
    """A study is pickled and sent to the workers, so it must contain no open file."""

    @property
    def fit_count(self) -> int: ...
    @property
    def fingerprint(self) -> dict[str, Any]:
        """Everything that the task records depend on, apart from the sampler's settings."""

    def prepare_run(self) -> None:
        """Raise if the study cannot be run, and compile the sampler."""

    def __call__(self, task_index: int) -> TaskRecord: ...
    def summarize_results(self, records: list[TaskRecord]) -> StudyResult: ...


@dataclass(frozen=True, eq=False, repr=False)
class StudyResult:
    """The result of `power`, `calibrate` or `appendix_a`. Check `sound` before using `summary`."""

    title: str
    summary: pd.DataFrame  # as in summary.csv
    replicates: pd.DataFrame  # a row for each fit, as in replicates.csv
    seed: int
    formatted_summary: pd.DataFrame  # the summary, rounded for reading
    notes: tuple[str, ...]
    figure: Callable[[], Figure]
    conclusion: str = ""  # empty unless the study is a hypothesis test
    passed: bool = True
    # The columns of each printed table, if `formatted_summary` is too wide for one.
    column_groups: tuple[list[str], ...] = ()

    @property
    def failed(self) -> int:
        """The number of fits that raised an error."""
        return int((self.replicates["status"] == "failed").sum())

    @property
    def unconverged(self) -> int:
        """The number of fits that did not converge."""
        return int((self.replicates["status"] == "unconverged").sum())

    @property
    def sound(self) -> bool:
        """True if every fit converged and, if the study is a hypothesis test, it passed."""
        return self.passed and not self.failed and not self.unconverged

    @property
    def verdict(self) -> str:
        fit_count, sentences = len(self.replicates), [self.conclusion]
        if self.unconverged:
            sentences.append(
                f"{self.unconverged:,} of {fit_count:,} fits did NOT converge; the table includes them."
            )
        if self.failed:
            reasons = format_frequent_reasons(
                self.replicates.loc[self.replicates["status"] == "failed", ERROR_KEY]
            )
            sentences.append(f"{self.failed:,} of {fit_count:,} fits FAILED and gave no estimate: {reasons}")
        if not self.unconverged and not self.failed:
            sentences.append(f"All {fit_count:,} fits converged.")
        return " ".join(filter(None, sentences))

    @property
    def _notes_with_seed(self) -> tuple[str, ...]:
        return *self.notes, f"The seed was {self.seed}."

    def __rich__(self) -> RenderableType:
        tables = (
            display.build_rich_table("" if index else self.title, self.formatted_summary[columns], 1)
            for index, columns in enumerate(self.column_groups or [list(self.formatted_summary)])
        )
        verdict = Text(self.verdict, "bold green" if self.sound else "bold red")
        return Group(
            *(part for table in tables for part in (table, Text())),
            *display.build_bullet_list("Notes", self._notes_with_seed),
            verdict,
        )

    def __repr__(self) -> str:
        return display.render_text(self.__rich__())

    def _repr_html_(self) -> str:
        table = self.formatted_summary.to_html(index=False, border=0, escape=True)
        notes = "".join(f"<li>{escape(line)}</li>" for line in self._notes_with_seed)
        return f"<h4>{escape(self.title)}</h4>{table}<ul>{notes}</ul><p><b>{escape(self.verdict)}</b></p>"


def write_study_files(result: StudyResult, output_directory: Path) -> None:
    write_csv(result.summary, output_directory / SUMMARY_FILE)
    write_csv(result.replicates, output_directory / "replicates.csv")
    (output_directory / "study.txt").write_text(f"{result!r}\n", encoding="utf-8")
    result.figure().savefig(output_directory / "plot.png", dpi=150)


def format_frequent_reasons(reasons: Sequence[str] | pd.Series) -> str:
    counts = pd.Series(reasons).value_counts()
    descriptions = [f'"{reason}" ({count:,})' for reason, count in counts.head(_MAX_LISTED_REASONS).items()]
    other_count = counts.iloc[_MAX_LISTED_REASONS:].sum()
    return "; ".join([*descriptions, f"{other_count:,} others"] if other_count else descriptions) + "."


def tabulate_replicates(
    key_columns: Mapping[str, Any], records: list[TaskRecord], columns: Sequence[str]
) -> pd.DataFrame:
    """Return a row for each fit, including the failed fits."""
    numeric_columns = (
        pd.DataFrame(records).reindex(columns=[*columns, "draws", "divergences", "r_hat"]).astype(float)
    )
    status = [
        "failed" if ERROR_KEY in record else "converged" if record["converged"] else "unconverged"
        for record in records
    ]
    errors = {ERROR_KEY: [record.get(ERROR_KEY, "") for record in records]}
    return pd.DataFrame({**key_columns, "status": status}).join(numeric_columns).assign(**errors)


def count_statuses(replicates: pd.DataFrame) -> dict[str, int]:
    counts = replicates["status"].value_counts()
    return {"fits": len(replicates)} | {name: int(counts.get(name, 0)) for name in ("unconverged", "failed")}


def compute_means_with_mcse(**columns: pd.Series) -> dict[str, float]:
    """Return each column's mean over the replicates, and its Monte Carlo standard error as `NAME_mcse`."""
    statistics = {}
    with np.errstate(all="ignore"):
        for name, column in columns.items():
            values = column.astype(float)
            statistics[name], statistics[f"{name}_mcse"] = values.mean(skipna=False), values.sem(skipna=False)
    return statistics


def format_with_mcse(summary: pd.DataFrame, column: str, factor: float = 1) -> list[str]:
    """Format each value of `column` with its Monte Carlo standard error, such as `16.12 (0.14)`."""
    pairs = factor * summary[[column, f"{column}_mcse"]].to_numpy(float)
    return [f"{_format_rounded(value, error)} ({_format_rounded(error, error)})" for value, error in pairs]


def _format_rounded(value: float, error: float) -> str:
    return "-" if np.isnan(value) else display.format_estimate(value, error)
