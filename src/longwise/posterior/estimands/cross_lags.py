"""The results of a process with cross-lags: its transition matrix, impulse responses and networks."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from longwise import limits
from longwise.arrays import FloatArray
from longwise.errors import ModelError
from longwise.model.parameters import ParameterValues
from longwise.model.processes.base import standardize_transition
from longwise.model.structure import Group
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.results import (
    INTERVAL_DESCRIPTION,
    DerivedResult,
    PlotSpec,
    Priority,
    compute_statistics,
    format_estimates,
    pivot_texts,
)

DEFAULT_STEP_COUNT, _MAX_STEP_COUNT = 6, 1000
TEMPORAL, CONTEMPORANEOUS, BETWEEN_SUBJECTS = "temporal", "contemporaneous", "between subjects"
_MARK_TEXT = f"Values are {INTERVAL_DESCRIPTION}, and * marks an interval that excludes 0."
Row = tuple[dict[str, Any], FloatArray]  # a tidy row's labels, and its draws


class CrossLagResults:
    """Builds the tables of the model's process with cross-lags. `values` has the chains' draws along one axis."""

    def __init__(self, context: EstimandContext, values: ParameterValues, chain_count: int) -> None:
        processes = [group for group in context.design.groups.values() if group.has_cross_lags]
        if not processes:
            raise ModelError(
                'The model has no cross-lags. Give each outcome residual = "var1(time | id)", or add '
                "var1(time | id) to each formula."
            )
        self._context, self._values, self._chain_count, self._group = (
            context,
            values,
            chain_count,
            processes[0],
        )
        self._transition = values.transition[self._group.name]
        self._standardized = standardize_transition(self._transition, values.sd[self._group.name])
        self._step_text = f"One step is {self._group.step:.15g} of {context.get_label(self._group.time)}."

    def build_all(self) -> list[DerivedResult]:
        results = [self.build_cross_lags(), self.build_impulse_responses(DEFAULT_STEP_COUNT)]
        return [*results, self.build_networks()] if max(map(len, self._group.blocks)) > 1 else results

    def build_cross_lags(self) -> DerivedResult:
        rows: list[Row] = []
        for scale, matrix in ("raw", self._transition), ("standardised", self._standardized):
            first_by_pair: dict[tuple[str, str], Row] = {}
            differences: list[Row] = []
            for i, j in self._group.list_transition_elements():
                labels = self._label_pair(i, j) | {"scale": scale}
                rows.append((labels, matrix[:, i, j]))
                first, first_draws = first_by_pair.setdefault((labels["outcome"], labels["source"]), rows[-1])
                if first is not labels:
                    stratum = f"{labels['stratum']} minus {first['stratum']}"
                    differences.append((labels | {"stratum": stratum}, matrix[:, i, j] - first_draws))
            rows += differences
        table = self._summarize(rows)
        row_labels = list(table["outcome"] + " on " + table["source"])
        wide = pivot_texts(
            [list(table["stratum"]), row_labels], list(table["scale"]), format_estimates(table)
        )
        caption = (
            "Each outcome on each outcome one step earlier, within subjects and on the link scale. A standardised "
            f"value is in stationary sds of the process. {self._step_text} {_MARK_TEXT}"
        )
        title = "Autoregressions and cross-lags"
        return DerivedResult("cross-lags", title, caption, table, wide, priority=Priority.CROSS_LAG)

    def build_impulse_responses(self, step_count: int) -> DerivedResult:
        step_count = limits.validate_integer("steps", step_count, 1, _MAX_STEP_COUNT)
        powers = self._group.process.compute_transition(
            self._standardized[:, None], np.arange(step_count + 1, dtype=float)
        )
        table = self._summarize(
            [
                (self._label_pair(i, j) | {"steps": step}, powers[:, step, i, j])
                for i, j in self._group.list_transition_elements()
                for step in range(step_count + 1)
            ]
        )
        table.loc[table["steps"] == 0, "marked"] = False
        table.insert(
            3, "impulse", [_join_labels(f"After {row.source}", row.stratum) for row in table.itertuples()]
        )
        later = table[table["steps"] > 0]
        wide = pivot_texts(
            [list(later["impulse"]), list(later["outcome"])],
            [f"step {step}" for step in later["steps"]],
            format_estimates(later),
        )
        caption = (
            "The expected change in each outcome after one outcome alone rises by one sd, in stationary sds of "
            f"the process. {self._step_text} {_MARK_TEXT}"
        )
        plot = PlotSpec("profile", "steps", None, "outcome", "impulse", "response, in sds", reference=0.0)
        return DerivedResult("impulse-responses", "Impulse responses", caption, table, wide, plot)

    def build_networks(self) -> DerivedResult:
        group, values = self._group, self._values
        rows: list[Row] = [
            (self._label_pair(i, j) | {"network": TEMPORAL}, self._standardized[:, i, j])
            for i, j in group.list_transition_elements()
        ]
        innovation = group.process.compute_process_noise(values.correlation[group.name], self._standardized)
        for block in group.blocks:
            rows += [
                (self._label_pair(i, j) | {"network": CONTEMPORANEOUS}, draws)
                for i, j, draws in _iterate_partial_correlations(innovation, block)
            ]
        if subjects := self._find_subject_group():
            nodes = {self._get_node(group, index)[0] for index in range(len(group.effects))}
            for block in subjects.blocks:
                intercepts = [
                    index
                    for index in block
                    if subjects.effects[index].term.endswith("Intercept")
                    and self._get_node(subjects, index)[0] in nodes
                ]
                rows += [
                    (self._label_pair(i, j, subjects) | {"network": BETWEEN_SUBJECTS}, draws)
                    for i, j, draws in _iterate_partial_correlations(
                        values.correlation[subjects.name], intercepts
                    )
                ]
        table = self._summarize(rows)
        table.insert(
            4, "panel", [_join_labels(row.network.capitalize(), row.stratum) for row in table.itertuples()]
        )
        edges = table["outcome"] + np.where(table["network"] == TEMPORAL, " on ", " with ") + table["source"]
        wide = pivot_texts(
            [list(table["panel"]), list(edges)], ["weight"] * len(table), format_estimates(table)
        )
        caption = (
            "Temporal edges are standardised cross-lags. Contemporaneous edges are partial correlations of the "
            "innovations, and between-subject edges are partial correlations of the subjects' intercepts. "
            f"{_MARK_TEXT}"
        )
        plot = PlotSpec("network", panel="panel")
        return DerivedResult("networks", "Networks", caption, table, wide, plot, priority=Priority.CROSS_LAG)

    def _find_subject_group(self) -> Group | None:
        subject = set(self._context.design.roles.subject)
        groups = self._context.design.groups.values()
        return next(
            (group for group in groups if not group.is_process and set(group.columns) == subject), None
        )

    def _get_node(self, group: Group, index: int) -> tuple[str, str]:
        """Return the label of an effect's variable, and that of its stratum."""
        outcome, term = group.effects[index]
        start = term.find(f"{group.by}[") if group.by else len(term.removesuffix("Intercept"))
        predictor, stratum = term[:start].removesuffix(":"), term[start:] if group.by else ""
        label = self._context.get_label(outcome)
        return f"{label} ({predictor})" if predictor else label, self._context.get_label(stratum)

    def _label_pair(self, row: int, column: int, group: Group | None = None) -> dict[str, Any]:
        (outcome, stratum), (source, _) = (
            self._get_node(group or self._group, index) for index in (row, column)
        )
        return {"outcome": outcome, "source": source, "stratum": stratum}

    def _summarize(self, rows: Sequence[Row]) -> pd.DataFrame:
        labels, draws = zip(*rows, strict=True)
        chains = np.stack(draws, axis=-1).reshape(self._chain_count, -1, len(rows))
        statistics = compute_statistics(chains, 0.0, imputation_count=self._context.imputation_count)
        return pd.concat([pd.DataFrame(labels), statistics], axis=1)


def _join_labels(*labels: Any) -> str:
    return ", ".join(filter(None, labels))


def _iterate_partial_correlations(
    covariance: FloatArray, indices: Sequence[int]
) -> Iterator[tuple[int, int, FloatArray]]:
    """Yield each pair of `indices`, and its correlation given the others."""
    precision = np.linalg.inv(covariance[:, *np.ix_(indices, indices)])
    for a, b in combinations(range(len(indices)), 2):
        yield indices[a], indices[b], -precision[:, a, b] / np.sqrt(precision[:, a, a] * precision[:, b, b])
