"""Summarize a validated model and its data, without sampling."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from rich.console import Group, RenderableType
from rich.text import Text

from longwise.inference.run import find_free_parameters
from longwise.model.structure import MAIN
from longwise.posterior import display
from longwise.posterior.data_summary import (
    count_events,
    count_observations,
    find_reference_levels,
    format_unit_counts,
)
from longwise.posterior.estimands.covariates.info import CovariateInfo
from longwise.posterior.estimands.covariates.visits import describe_absent_visits
from longwise.posterior.result import PreparedModel
from longwise.posterior.summary import format_effect_name

_MAX_LISTED_NAMES = 30


class ModelSummary:
    """A printable summary of a model and its data: counts, ranges and factor levels, but no ids."""

    def __init__(self, prepared_model: PreparedModel) -> None:
        self._tables, self._design = prepared_model.tables, prepared_model.design
        self._prepared_model = prepared_model
        self.roles = prepared_model.design.roles
        self.parameter_count = int(find_free_parameters(prepared_model.design, prepared_model.priors).sum())
        self.priors, self.notices = pd.DataFrame(list(prepared_model.priors.notes)), prepared_model.warnings

    @cached_property
    def sizes(self) -> list[str]:
        """The rows, subjects, visits, units, totals and enrolment conditions."""
        design = self._design
        lines = [f"{table.name}: {len(table):,} rows" for table in self._tables.values()]
        lines += [*self._describe_subjects(), *self._describe_visits()]
        lines += [*describe_absent_visits(CovariateInfo(self._prepared_model)), *format_unit_counts(design)]
        if len(design.remainders):
            lines.append(f"{len(design.remainders):,} totals cover counts that were not listed")
        for rule, subject_count in zip(
            design.model.enrolled, np.bincount(design.constraint_rules), strict=False
        ):
            lines.append(
                f"enrolment on {' + '.join(rule.at_least_one)} applies to {subject_count:,} subjects"
            )
        return lines

    def _describe_subjects(self) -> Iterator[str]:
        if columns := self._design.subject:
            row_counts = pd.DataFrame(
                {name: self._tables[MAIN].read_ids(name) for name in columns}
            ).value_counts()
            yield f"{len(row_counts):,} subjects ({':'.join(columns)}), with {_format_range(row_counts)} rows each"

    def _describe_visits(self) -> Iterator[str]:
        for process in (group for group in self._design.groups.values() if group.is_process):
            visit_counts = np.bincount(np.cumsum(np.isinf(process.gap)))[1:]
            times = process.labels[process.time]
            yield (
                f"{len(times):,} visits, {_format_range(visit_counts)} for each {':'.join(process.columns)}, "
                f"at {times.nunique():,} values of {process.time} ({_format_range(times)})"
            )

    @cached_property
    def outcomes(self) -> pd.DataFrame:
        """Statistics over rows or listed units, after any transformation.

        Rows `left out` have a value but lack a covariate.
        """
        return count_observations(self._design)

    @cached_property
    def events(self) -> pd.DataFrame:
        """The numbers of subjects and events, and the total time at risk."""
        return count_events(self._design, CovariateInfo(self._prepared_model).subject_index)

    @cached_property
    def covariates(self) -> pd.DataFrame:
        rows, references = [], find_reference_levels(self._design)
        for name, covariate in self._design.covariates.items():
            table = self._tables[covariate.table]
            if covariate.kind == "factor":
                values = _format_names(list(covariate.labels))
                reference = ", ".join(references.get(name, ()))
            else:
                values, reference = _format_range(table.read_covariate(name)), ""
            rows.append((name, covariate.kind, values, reference, table.is_missing(name).sum()))
        return pd.DataFrame(rows, columns=["covariate", "read as", "values", "reference", "missing"])

    @cached_property
    def groups(self) -> pd.DataFrame:
        rows = [
            (
                name,
                _format_names([format_effect_name(*effect) for effect in group.effects]),
                len(group.labels),
            )
            for name, group in self._design.groups.items()
        ]
        return pd.DataFrame(rows, columns=["group", "effects", "levels"])

    @cached_property
    def coefficients(self) -> pd.DataFrame:
        terms: dict[str, list[str]] = {}
        for coefficient in self._design.coefficients:
            terms.setdefault(
                format_effect_name(coefficient.outcome or "shared", coefficient.group), []
            ).append(coefficient.term or coefficient.kind)
        rows = [(outcome, _format_names(names), len(names)) for outcome, names in terms.items()]
        return pd.DataFrame(rows, columns=["outcome", "terms", "count"])

    def __rich__(self) -> RenderableType:
        renderables = display.build_bullet_list("Data", self.sizes)
        renderables += display.build_bullet_list("Roles", display.format_roles(self.roles))
        for title, frame, text_column_count in (
            ("Outcomes", self.outcomes, 2),
            ("Events", self.events, 1),
            ("Covariates", self.covariates, 4),
            ("Groups", self.groups, 2),
            ("Coefficients", self.coefficients, 2),
        ):
            renderables += (
                [display.build_rich_table(title, frame.map(_format_value), text_column_count), Text()]
                if len(frame)
                else []
            )
        renderables += display.build_bullet_list("Priors", display.format_priors(self.priors))
        renderables += display.build_bullet_list("Notes", self.notices)
        return Group(
            *renderables, Text(f"Ready to fit, with {self.parameter_count:,} parameters.", "bold green")
        )

    def __repr__(self) -> str:
        return display.render_text(self)


def _format_value(value: Any) -> str:
    if isinstance(value, pd.Timestamp):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, str):
        return value
    return "" if pd.isna(value) else f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:,.5g}"


def _format_range(values: Any) -> str:
    return " to ".join(dict.fromkeys(map(_format_value, (values.min(), values.max()))))


def _format_names(names: list[str]) -> str:
    suffix = f" and {len(names) - _MAX_LISTED_NAMES:,} more" if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix
