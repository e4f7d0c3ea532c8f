"""Generates a table of listed units, with their covariates, from the unit counts of each row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from longwise import limits
from longwise.arrays import BoolArray, FloatArray, IntArray, expand_segments
from longwise.design.encoding.expressions import ExpressionEvaluator
from longwise.design.encoding.scope import Scope, format_count
from longwise.design.units import UnitScope, check_integer_counts
from longwise.errors import DataError, LimitError, ModelError
from longwise.simulation.covariate_rules import UnitRule
from longwise.spec import Model
from longwise.spec.equations import EnrolmentRule, parse_enrolment_rules, parse_equations
from longwise.tables import read_table

MAX_REDRAWS = 1_000


@dataclass(frozen=True)
class UnitGenerator:
    """Generates the unit table `name` of `model`."""

    model: Model
    name: str
    covariate_rule: UnitRule | None
    max_listed: int | None
    max_units: int

    def generate_table(
        self, rows: pd.DataFrame, rng: np.random.Generator, *, enforce_enrolment: bool
    ) -> pd.DataFrame:
        """Return the listed units. Each row's units are shuffled across types, and the first `max_listed` are listed."""
        unit_spec, counts = self.model.units[self.name], self._read_counts(rows)
        row_index, type_index = np.divmod(expand_segments(counts.ravel())[0], counts.shape[1])
        type_index, unit_number = (
            type_index[np.lexsort((rng.random(len(row_index)), row_index))],
            expand_segments(counts.sum(axis=1))[1] + 1,
        )
        listed_selection = slice(None) if self.max_listed is None else unit_number <= self.max_listed
        unit_columns = {self.name: unit_number[listed_selection]}
        if unit_spec.type:
            unit_columns[unit_spec.type] = np.array(list(unit_spec.counts or ()))[
                type_index[listed_selection]
            ]
        row_index = row_index[listed_selection]
        rule_input = rows.iloc[row_index].reset_index(drop=True).assign(**unit_columns)
        key_headers = [str(self.model.columns.get(column, column)) for column in unit_spec.within]
        units = rule_input[[*key_headers, *unit_columns]].set_axis([*unit_spec.within, *unit_columns], axis=1)
        covariates = self._draw_covariates(rule_input, rng)
        if missing_columns := [column for column in unit_spec.unlisted if column not in covariates]:
            raise ModelError(
                f"units.{self.name}: the listed units need a rule for '{missing_columns[0]}', such as "
                f"units={{'{self.name}': {{'shares': {{'{missing_columns[0]}': 0.5}}}}}}."
            )
        if enforce_enrolment and self._list_unit_rules():
            covariates = self._redraw_until_enrolled(rows, row_index, rule_input, units, covariates, rng)
        return pd.concat([units, covariates], axis=1)

    def _read_counts(self, rows: pd.DataFrame) -> IntArray:
        """Return the unit counts, of shape (rows, unit types). A missing count is 0."""
        main_scope, columns = self._make_main_scope(rows), self.model.units[self.name].count_columns
        for column in self.model.units[self.name].within:
            main_scope.read_ids(column)
        for column in columns:
            check_integer_counts(main_scope, column, main_scope.read_numbers(column))
        counts = np.nan_to_num(np.column_stack([main_scope.read_numbers(column) for column in columns]))
        if counts.sum() > self.max_units or counts.max() > limits.MAX_UNITS_PER_ROW:
            raise LimitError(
                f"units.{self.name}: there would be {counts.sum():,.0f} units, with {counts.max():,.0f} in "
                f"one row. The limits are {self.max_units:,} and {limits.MAX_UNITS_PER_ROW:,}. Check the "
                f"parameters of {', '.join(columns)}, or simulate fewer rows."
            )
        return counts.astype(np.int64)

    def _make_main_scope(self, rows: pd.DataFrame) -> Scope:
        return Scope(read_table(rows, self.model), self.model)

    def _draw_covariates(self, rule_input: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
        covariates = self.covariate_rule(rule_input.copy(), rng) if self.covariate_rule else {}
        if isinstance(covariates, Mapping | pd.DataFrame):
            new_columns = {str(name): np.asarray(covariates[name]) for name in covariates}
            # A rule may return its input frame with additional columns.
            for name in [name for name in new_columns if name in rule_input]:
                if not pd.Series(new_columns.pop(name)).equals(pd.Series(np.asarray(rule_input[name]))):
                    raise ModelError(
                        f"units.{self.name}: the rule cannot set '{name}', which is one of its input columns."
                    )
            if all(column.shape in ((), (len(rule_input),)) for column in new_columns.values()):
                return pd.DataFrame(new_columns, index=rule_input.index)
        raise ModelError(
            f"units.{self.name}: the rule must return a frame or a mapping of columns, with one value for "
            f"each of the {len(rule_input):,} units in its input."
        )

    def _list_unit_rules(self) -> list[EnrolmentRule]:
        """Return the enrolment rules whose outcomes all belong to this unit table."""
        equations = parse_equations(self.model)
        return [
            rule
            for rule in parse_enrolment_rules(self.model, equations)
            if all(
                equation.spec.per == self.name
                for equation in equations
                if rule.includes_outcome(equation.name)
            )
        ]

    def _redraw_until_enrolled(
        self,
        rows: pd.DataFrame,
        row_index: IntArray,
        rule_input: pd.DataFrame,
        units: pd.DataFrame,
        covariates: pd.DataFrame,
        rng: np.random.Generator,
    ) -> pd.DataFrame:
        """Redraw the covariates of each subject's units until every rule selects at least one of those units."""
        rules = self._list_unit_rules()
        units_without_covariates = units.assign(**dict.fromkeys(covariates.columns, np.nan))
        if self._find_unsatisfied_rows(rules, rows, units_without_covariates, accept_unknown=True).any():
            return covariates  # no covariate values satisfy the rule; the caller raises the error
        is_pending = np.ones(len(rows), dtype=bool)
        for _ in range(MAX_REDRAWS):
            if len({rule.subject for rule in rules}) > 1:
                is_pending[:] = True  # a redraw for one rule's subject can violate another rule
            table = pd.concat([units, covariates], axis=1)[is_pending[row_index]]
            is_pending[is_pending] = self._find_unsatisfied_rows(
                rules, rows[is_pending], table, accept_unknown=False
            )
            if not is_pending.any():
                return covariates
            needs_redraw = is_pending[row_index]
            covariates = pd.concat(
                [covariates[~needs_redraw], self._draw_covariates(rule_input[needs_redraw], rng)]
            ).sort_index()
        raise DataError(
            f"units.{self.name}: after {MAX_REDRAWS:,} draws of their covariates, the units of "
            f"{format_count(is_pending.sum(), 'row')} still include none that [[enrolled]] selects. Let the rule for "
            "covariates give the values that its `where` asks for."
        )

    def _find_unsatisfied_rows(
        self, rules: Sequence[EnrolmentRule], rows: pd.DataFrame, units: pd.DataFrame, *, accept_unknown: bool
    ) -> BoolArray:
        """Return a mask of the rows of subjects for whom some rule selects no unit.

        With `accept_unknown`, a unit counts as selected if the rule's `where` is NaN for it.
        """
        main_scope = self._make_main_scope(rows)
        scope = UnitScope(self.name, read_table(units), main_scope, read_outcomes=False)
        evaluator = ExpressionEvaluator(scope, parent=ExpressionEvaluator(main_scope))
        is_unsatisfied = np.zeros(len(rows), dtype=bool)
        for rule in rules:
            condition: FloatArray = (
                evaluator.evaluate_condition(rule.where) if rule.where else np.ones(len(scope))
            )
            is_selected = (
                (condition != 0 if accept_unknown else condition == 1)
                & _match_unit_types(rule, scope)
                & (scope.size > 0)
            )
            subject_index = main_scope.factorize_ids(rule.subject)[0]
            is_unsatisfied |= ~np.isin(subject_index, subject_index[scope.row[is_selected]])
        return is_unsatisfied


def _match_unit_types(rule: EnrolmentRule, scope: UnitScope) -> BoolArray:
    """Return a mask of the units whose type `rule` names; all units, if it names an outcome without a type."""
    type_indices = [
        type_index
        for type_index, unit_type in enumerate(scope.types)
        for name in rule.outcomes
        if name.endswith(f"[{unit_type}]")
    ]
    return np.isin(scope.type, type_indices) | any(not name.endswith("]") for name in rule.outcomes)
