"""Indexes the missing values of the covariates in `mi()`, and builds the predictors' terms for them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray, IntArray
from longwise.design.encoding.coding import DesignColumn, build_matrix
from longwise.design.encoding.encoder import PredictorLayout
from longwise.design.encoding.scope import format_count
from longwise.design.encoding.variables import NumericVariable, Variables
from longwise.design.outcomes import OutcomeData, build_outcome_data
from longwise.errors import DataError, ModelError
from longwise.formula import SyntaxNode
from longwise.formula.expressions import iterate_columns
from longwise.model.imputed import ImputedCovariate, ImputedTerm
from longwise.model.structure import Response
from longwise.spec.equations import Equation
from longwise.spec.imputed import find_covariate_equations

_MIN_DISTINCT_VALUES = 3


class CovariateModels:
    """Reads the outcomes that model covariates, and writes each `mi()` variable to `variables`.

    A missing value is imputed only if `read_outcomes` is true and its own model's covariates are complete.
    """

    def __init__(
        self,
        equations: Sequence[Equation],
        variables: Variables,
        subject: tuple[str, ...],
        *,
        read_outcomes: bool,
    ) -> None:
        self._variables, self._scope, self._subject = variables, variables.evaluator.scope, subject
        self._read_outcomes = read_outcomes
        self.outcomes: dict[str, OutcomeData] = {}  # by name
        self._covariates: dict[SyntaxNode, ImputedCovariate] = {}
        for call, equation in find_covariate_equations(equations).items():
            outcome = build_outcome_data(equation, variables, read_outcomes=read_outcomes)
            self.outcomes[equation.name] = outcome
            values, level_index = (
                variables.evaluator.evaluate(equation.left_side),
                np.arange(len(self._scope)),
            )
            if equation.spec.subject_level is None and subject:  # A fit infers it from the data beforehand.
                raise ModelError(
                    f"{equation.location}: to simulate '{equation.name}', add subject_level = true if it has one "
                    "value for each subject, or else subject_level = false."
                )
            if equation.spec.subject_level:
                level_index = self._get_subject_index(equation)
                values = self._broadcast_within_subjects(call, values, level_index)
                self._reduce_to_subjects(outcome, level_index)
                outcome.y = values if read_outcomes else outcome.y
            if read_outcomes:
                covariate = self._covariates[call] = self._index_missing_values(outcome, level_index)
                values = np.where(covariate.value_index >= 0, covariate.mean, values)
            variables[call] = NumericVariable((call.label,), values[:, None])

    @property
    def covariates(self) -> tuple[ImputedCovariate, ...]:
        return tuple(self._covariates.values())

    def _get_subject_index(self, equation: Equation) -> IntArray:
        if not self._subject:
            raise ModelError(
                f'{equation.location}: subject_level needs the subjects. Name their column: subject = "id".'
            )
        return self._scope.factorize_ids(self._subject)[0]

    def _broadcast_within_subjects(
        self, call: SyntaxNode, values: FloatArray, subject_index: IntArray
    ) -> FloatArray:
        subject_values = pd.Series(values).groupby(subject_index).transform("first").to_numpy()
        if self._read_outcomes and (is_different := ~np.isnan(values) & (values != subject_values)).any():
            raise self._scope.make_cell_error(
                int(is_different.argmax()),
                next(iterate_columns(call)),
                "its outcome has subject_level = true, and an earlier row of this subject has another value",
            )
        return np.where(np.isnan(values), subject_values, values)

    def _reduce_to_subjects(self, outcome: OutcomeData, subject_index: IntArray) -> None:
        """Include only each subject's first complete row, so that its value enters the likelihood once."""
        equation, rows = outcome.equation, np.flatnonzero(outcome.is_included)
        columns: dict[str, np.ndarray] = {}
        for node in equation.iterate_variables():
            variable = self._variables[node]
            if self._read_outcomes or not node.is_call_to("mi"):  # A simulation starts with placeholders.
                columns[node.label] = (
                    variable.values if isinstance(variable, NumericVariable) else variable.codes
                )
        for group in equation.iterate_groups():
            columns[group.node.label] = self._scope.factorize_ids(group.columns)[0]
            if group.kind != "group" or set(self._subject) <= set(group.columns):
                raise group.node.make_error(
                    f"'{equation.name}' has one value for each subject, so it cannot have this term."
                )
        for label, values in columns.items():
            if (pd.DataFrame(values[rows]).groupby(subject_index[rows]).nunique() > 1).any(axis=None):
                raise DataError(
                    f"{equation.location}: '{equation.name}' has one value for each subject, so its formula "
                    f"cannot have '{label}', which varies within subjects."
                )
        first_rows = rows[np.unique(subject_index[rows], return_index=True)[1]]
        outcome.is_included = np.isin(np.arange(len(subject_index)), first_rows)

    def _index_missing_values(self, outcome: OutcomeData, level_index: IntArray) -> ImputedCovariate:
        equation, is_missing = outcome.equation, np.isnan(outcome.y)
        observed = np.sort(outcome.y[outcome.is_included & ~is_missing])
        if (distinct_count := len(np.unique(observed))) < _MIN_DISTINCT_VALUES:
            raise DataError(
                f"{self._scope.table.name}: mi() imputes a continuous covariate, and '{equation.name}' has "
                f"{format_count(distinct_count, 'distinct value')}. Supply multiple imputations instead."
            )
        imputed_levels = np.unique(level_index[outcome.is_included & is_missing])
        rank = pd.Index(imputed_levels).get_indexer(pd.Index(level_index))
        first_index = sum(covariate.value_count for covariate in self.covariates)
        return ImputedCovariate(
            name=equation.name,
            column=next(iterate_columns(equation.left_side)),
            is_subject_level=bool(equation.spec.subject_level),
            mean=float(observed.mean()),
            sd=float(observed.std()),
            value_index=np.where(rank >= 0, first_index + rank, -1),
            value_count=len(imputed_levels),
        )

    def list_warnings(self) -> Iterator[str]:
        for call, covariate in self._covariates.items():
            outcome = self.outcomes[covariate.name]
            spec, noun = outcome.equation.spec, "subject" if covariate.is_subject_level else "row"
            yield (
                f"{call.label}: missing in {covariate.value_count:,} of "
                f"{format_count(outcome.is_included.sum(), noun)}, and imputed jointly by the {spec.family} "
                f"model {spec.formula}, with one value for each {noun}."
            )

    def add_terms(self, response: Response, layouts: Sequence[PredictorLayout]) -> Response:
        """Return `response` with the `imputed_terms` of its predictors."""
        if not self._covariates:
            return response
        self._check_modelled(response)
        records = response.records
        value_indices = {call: covariate.value_index[records] for call, covariate in self._covariates.items()}
        placeholders = {call: self._variables[call].get_column(0, records) for call in value_indices}
        predictors = (
            replace(
                predictor,
                imputed_terms=build_imputed_terms(
                    layout,
                    value_indices,
                    placeholders,
                    lambda columns: build_matrix(columns, self._variables, records),
                ),
            )
            for predictor, layout in zip(response.predictors, layouts, strict=True)
        )
        return replace(response, predictors=tuple(predictors))

    def _check_modelled(self, response: Response) -> None:
        """Reject a missing value whose row was excluded from its own model, since it would have no prior."""
        for covariate in (covariate for covariate in self.covariates if covariate.name == response.name):
            indices = covariate.value_index
            if (is_excluded := (indices >= 0) & ~np.isin(indices, indices[response.records])).any():
                raise self._scope.make_cell_error(
                    int(is_excluded.argmax()),
                    covariate.column,
                    f"mi() cannot impute this value, because {covariate.name} is never observed at this row's "
                    "level of a factor in its model. Give it an [[outcome]] without that factor",
                )


def build_imputed_terms(
    layout: PredictorLayout,
    value_indices: Mapping[SyntaxNode, IntArray],
    placeholders: Mapping[SyntaxNode, np.ndarray],
    build_columns: Callable[[Sequence[DesignColumn]], FloatArray],
) -> tuple[ImputedTerm, ...]:
    """Expand each column's product of (placeholder + deviation) factors: one term for each subset of them.

    `value_indices` and `placeholders` have one array for each `mi()` call. `build_columns` returns a design matrix.
    """
    columns_by_subset: dict[tuple[SyntaxNode, ...], dict[int, DesignColumn]] = {}
    for column, coefficient in zip(layout.columns, layout.coefficients, strict=True):
        calls = [call for call in value_indices if call in dict(column.components)]
        for subset in (subset for size in range(len(calls)) for subset in combinations(calls, size + 1)):
            other_components = tuple(pair for pair in column.components if pair[0] not in subset)
            columns_by_subset.setdefault(subset, {})[coefficient] = replace(
                column, components=other_components
            )
    terms = (
        ImputedTerm(
            np.column_stack([value_indices[call] for call in subset]),
            np.column_stack([placeholders[call] for call in subset]),
            build_columns(list(columns.values())),
            np.array(list(columns), np.int64),
        )
        for subset, columns in columns_by_subset.items()
    )
    return tuple(term for term in terms if term.is_nonzero.any())
