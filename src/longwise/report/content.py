"""The content of a report, independent of the output format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import pandas as pd

from longwise.report.canvas import PanelFigure, use_report_style

MAIN_SECTION, DATA_SECTION, FURTHER_SECTION = "Main result", "Data", "Further results"


@dataclass(frozen=True, eq=False)
class ReportChart:
    name: str  # The stem of the figure's file name.
    title: str
    caption: str
    draw: Callable[[], PanelFigure]

    def render(self) -> PanelFigure:
        with use_report_style():
            return self.draw()


@dataclass(frozen=True, eq=False)
class ReportTable:
    """A table of strings. The last index level is the row label; earlier levels are headings, or ""."""

    wide: pd.DataFrame
    text_column_count: int = 0  # The leading columns hold text, and the others hold numbers.
    is_collapsed: bool = False  # Whether the table is inside a closed <details> element.
    max_rows: int = 200


@dataclass(frozen=True, eq=False)
class ReportBlock:
    """The content under one heading."""

    title: str = ""
    caption: str = ""
    paragraphs: Sequence[str] = ()
    items: Sequence[str] = ()
    formulas: Sequence[tuple[str, str]] = ()  # Pairs of a description and a formula.
    tables: Sequence[ReportTable] = ()
    charts: Sequence[ReportChart] = ()
    files: dict[str, pd.DataFrame] = field(default_factory=dict)  # The tidy tables, by file stem.


@dataclass(frozen=True, eq=False)
class ReportContent:
    """A whole report. Its text is already redacted."""

    NOT_CONVERGED: ClassVar = "NOT CONVERGED: do not report these estimates"
    MISFIT: ClassVar = "The model does not reproduce the data, so its estimates and intervals may mislead."
    CONFIDENTIAL: ClassVar = "Confidential: this report names participants and shows their own values."
    INCOMPLETE: ClassVar = "This report is incomplete. Each part that could not be made is marked."
    FIGURE_FAILED: ClassVar = "This figure could not be drawn. Run longwise report to see why."

    title: str
    converged: bool
    verdict: str
    misfits: Sequence[str]
    separation: Sequence[str]
    sections: dict[str, list[ReportBlock]]
    methods: str
    subjects: bool
    incomplete: bool


def truncate_table(
    table: pd.DataFrame, limits: Sequence[tuple[str | None, int, str]]
) -> tuple[pd.DataFrame, str]:
    """Apply each (column, max_count, noun) of `limits`, keeping the rows with the first `max_count` values.

    Returns the truncated table and a sentence on what was omitted, which is "" if nothing was.
    """
    truncations = []
    for column, max_count, noun in limits:
        if column and len(values := table[column].unique()) > max_count:
            table = table[table[column].isin(values[:max_count])]
            truncations.append(f"the first {max_count} of {len(values):,} {noun}")
    return table, f"The figure has {' and '.join(truncations)}; the CSV file has all." * bool(truncations)
