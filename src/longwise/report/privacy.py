"""Removes ids, directory paths, and the levels and estimates of single subjects from a report."""

import json
import re
from dataclasses import replace
from functools import cache
from itertools import chain, compress
from pathlib import PureWindowsPath
from typing import Any

import pandas as pd

from longwise.design.encoding.scope import format_level
from longwise.design.roles.names import is_subject_name
from longwise.design.roles.roles import Roles
from longwise.model.parameters import list_parameters
from longwise.model.structure import MAIN, Parameter
from longwise.posterior.estimands import DerivedResult
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.disclosure import find_single_subject_shift
from longwise.posterior.result import Posterior, PreparedModel
from longwise.posterior.summary import LABEL_COLUMNS
from longwise.report.content import ReportBlock
from longwise.report.redaction import MIN_ID_LEVELS, Redactor, list_possible_subject_groups


def infer_subject_role(posterior: Posterior) -> Posterior:
    """If the model has no subject, assign that role to a covariate named like an id, so that it is redacted."""
    design = posterior.design
    frame = design.records[MAIN].frame
    id_columns = (
        name
        for name, covariate in design.covariates.items()
        if not covariate.table and is_subject_name(name) and frame[name].nunique() >= MIN_ID_LEVELS
    )
    if design.subject or not (name := min(id_columns, default=None)):
        return posterior
    evidence = design.roles.evidence | {"subject": "named like an id, so this report protects it as one"}
    roles = replace(design.roles, subject=(name,), evidence=evidence)
    prepared_model = replace(posterior.prepared_model, design=replace(design, roles=roles))
    return Posterior(prepared_model, posterior.samples, posterior.versions)


class PrivacyFilter:
    """A callable that redacts text from the model or its data. It is the identity unless `context.is_private`."""

    def __init__(self, context: EstimandContext) -> None:
        self._redactor = Redactor(context) if context.is_private else None
        self._single_subject_levels: list[re.Pattern[str]] = []
        self._single_subject_parameters: set[Parameter] = set()
        self._redact_cached = cache(self._redact_text)
        if not context.is_private:
            return
        design = context.design
        shifts = (
            find_single_subject_shift(design, group.level[MAIN])[0]
            for group in list_possible_subject_groups(design)
        )
        for shift in context.single_subject_parameter_shift, *shifts:
            self._single_subject_parameters.update(compress(list_parameters(design), shift))
        for name in filter(context.is_factor, context.design.covariates):
            counts = context.count_subjects_by_value(name)
            if levels := sorted(map(format_level, counts.index[counts == 1]), key=len, reverse=True):
                pattern = rf"(?<!\w)({re.escape(name)}\[)(?:{'|'.join(map(re.escape, levels))})\]"
                self._single_subject_levels.append(re.compile(pattern))

    def __call__(self, text: str) -> str:
        return self._redact_cached(text)

    def _redact_levels(self, text: str) -> str:
        for pattern in self._single_subject_levels:
            text = pattern.sub(r"\1withheld]", text)
        return text

    def _redact_text(self, text: str) -> str:
        return self._redactor.redact(self._redact_levels(text)) if self._redactor else text

    def redact_source(self, source: str) -> str:
        """Redact a formula or a [terms] entry. `source` must be the exact string in the model."""
        return self._redactor.redact_source(source) if self._redactor else source

    def select_parameters(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the redacted rows of `table` that do not describe a single subject. It needs `LABEL_COLUMNS`."""
        names = table["outcome"] + " " + table["term"] + " " + table["outcome2"] + " " + table["term2"]
        is_private = pd.MultiIndex.from_frame(table[LABEL_COLUMNS]).isin(self._single_subject_parameters)
        return self.redact_table(table[(names.map(self._redact_levels) == names) & ~is_private])

    def _redact_value(self, value: Any) -> Any:
        return self(value) if isinstance(value, str) else value

    def redact_table(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return a copy of `table` with its text cells, index and column names redacted."""
        text_columns = (table.iloc[:, i] for i, dtype in enumerate(table.dtypes) if dtype.kind == "O")
        labels = (
            index.get_level_values(level)
            for index in (table.index, table.columns)
            for level in range(index.nlevels)
        )
        values = chain(table.index.names, *(array.tolist() for array in (*labels, *text_columns)))
        if all(self(value) == value for value in values if isinstance(value, str)):
            return table.infer_objects()
        table = table.rename(index=self._redact_value, columns=self._redact_value)
        table = table.rename_axis(index=list(map(self._redact_value, table.index.names)))
        for name in table.columns[[dtype.kind == "O" for dtype in table.dtypes]]:
            table[name] = table[name].map(self._redact_value)
        return table

    def redact_result(self, result: DerivedResult) -> DerivedResult:
        """Redact `result` for plotting. Its file name derives from its title, so it is replaced if that holds an id."""
        title, plot, means = self(result.title), result.plot, result.observed_means
        return replace(
            result,
            name=result.name if title == result.title else f"{result.name.partition('-')[0]}-result",
            title=title,
            table=self.redact_table(result.table),
            observed_means=None if means is None else self.redact_table(means),
            plot=plot
            and replace(plot, **{key: self._redact_value(value) for key, value in vars(plot).items()}),
        )

    def redact_block(self, block: ReportBlock) -> ReportBlock:
        """Redact `block`, except for the text inside its figures, whose inputs are redacted before layout."""
        return replace(
            block,
            title=self(block.title),
            caption=self(block.caption),
            paragraphs=list(map(self, block.paragraphs)),
            items=list(map(self, block.items)),
            formulas=[(self(sentence), self(formula)) for sentence, formula in block.formulas],
            tables=[replace(table, wide=self.redact_table(table.wide)) for table in block.tables],
            charts=[
                replace(chart, title=self(chart.title), caption=self(chart.caption)) for chart in block.charts
            ],
            files={name: self.redact_table(table) for name, table in block.files.items()},
        )


def redact_roles(context: EstimandContext) -> Roles:
    """Return the roles without the visit labels that only one subject has, if `context.is_private`."""
    roles = context.design.roles
    if not (context.is_private and roles.time and context.is_factor(roles.time)):
        return roles
    counts = context.count_subjects_by_value(roles.time)
    private_labels, evidence = set(map(format_level, counts.index[counts == 1])), dict(roles.evidence)
    for label in private_labels if "visit_order" in evidence else ():
        quoted_label = json.dumps(label, ensure_ascii=False)
        evidence["visit_order"] = evidence["visit_order"].replace(quoted_label, '"(withheld)"')
    visit_order = roles.visit_order and tuple(
        label for label in roles.visit_order if label not in private_labels
    )
    return replace(roles, visit_order=visit_order, evidence=evidence)


def get_file_name(path: str) -> str:
    return PureWindowsPath(path).name  # This splits at both forward slashes and backslashes.


def redact_warnings(prepared_model: PreparedModel, redacted_roles: Roles) -> list[str]:
    """Return the model's warnings without directory paths, and with the evidence of `redacted_roles`."""
    replacements = {
        warning: warning.replace(text, redacted_roles.evidence[role])
        for role, text in prepared_model.design.roles.evidence.items()
        for warning in prepared_model.warnings
        if text in warning and text != redacted_roles.evidence[role]
    }
    for table in prepared_model.tables.values():
        for note in table.notes:
            path, colon, message = note.replace(table.name, get_file_name(table.name)).partition(": ")
            replacements[note] = f"{get_file_name(path) if colon else path}{colon}{message}"
    return [replacements.get(warning, warning) for warning in prepared_model.warnings]
