"""Reads each outcome on all the records of its table, before incomplete records are excluded."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from longwise import limits
from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design.encoding import bounds
from longwise.design.encoding.categories import read_categories
from longwise.design.encoding.expressions import ExpressionEvaluator
from longwise.design.encoding.family_data import read_family_data
from longwise.design.encoding.scope import Scope, format_count, is_text
from longwise.design.encoding.variables import Variables
from longwise.design.units import UnitScope
from longwise.errors import DataError, LimitError
from longwise.families.base import WEIGHTS_KEY, get_weights
from longwise.families.bounded import (
    BOUND_KEYS,
    CENSORING_LIMIT_DEFAULTS,
)
from longwise.families.categorical import CategoricalFamily
from longwise.formula.expressions import (
    BASIS_FUNCTIONS,
    iterate_by_columns,
    iterate_columns,
    parse_basis_options,
)
from longwise.formula.syntax import COMPARISONS
from longwise.model.structure import MAIN
from longwise.spec.equations import Equation

_RELATIVE_STEP = 1e-5


@dataclass(eq=False)
class OutcomeData:
    """One outcome's arrays, each with one entry for each record of its scope."""

    equation: Equation
    variables: Variables
    y: FloatArray
    log_jacobian: FloatArray
    data: dict[str, FloatArray]
    is_included: BoolArray  # whether the record becomes an observation
    remainder_count: FloatArray  # for a latent count: its total minus the observed counts, or NaN
    remainder: IntArray
    constraint_index: IntArray

    @property
    def table(self) -> str:
        return self.equation.spec.per or MAIN

    @property
    def scope(self) -> Scope:
        return self.variables.evaluator.scope

    @property
    def is_informative(self) -> BoolArray:
        return self.is_included & (~np.isnan(self.y) | (self.remainder >= 0))

    def get_response_masks(self) -> dict[str, BoolArray]:
        """Return a mask of the records of each response, by response name."""
        name, scope = self.equation.name, self.scope
        if self.equation.spec.by is None:
            return {name: np.ones(len(scope), bool)}
        return {
            f"{name}[{unit_type}]": scope.type == type_index
            for type_index, unit_type in enumerate(scope.types)
        }


def build_outcome_data(equation: Equation, variables: Variables, *, read_outcomes: bool) -> OutcomeData:
    scope = variables.evaluator.scope
    if equation.spec.by and len(scope.types) > limits.MAX_OUTCOMES:
        raise LimitError(
            f"{equation.location}: by: there are more types than the limit of {limits.MAX_OUTCOMES}."
        )
    column_count = sum(
        parse_basis_options(node).column_count if node.is_call_to(*BASIS_FUNCTIONS) else 1
        for node in set(equation.iterate_variables())
    )
    check_matrix_size(column_count * len(scope), equation.location)
    all_missing, no_index = np.full(len(scope), np.nan), np.full(len(scope), -1)
    if isinstance(equation.family, CategoricalFamily):
        family, y = read_categories(
            equation, equation.family, variables.evaluator, read_outcomes=read_outcomes
        )
        # A nominal outcome has one predictor for each category but the first, all with the same formula.
        equation = replace(
            equation, family=family, right_sides=equation.right_sides[:1] * len(family.predictors)
        )
    else:
        y = _read_outcome_values(equation, variables.evaluator) if read_outcomes else all_missing
    data = read_family_data(equation, variables.evaluator, read_outcomes=read_outcomes)
    if read_outcomes:
        bounds.check_bounds(equation, variables.evaluator, y, data)
    if WEIGHTS_KEY in data:
        y, data[WEIGHTS_KEY] = _apply_weights(equation, scope, y, data[WEIGHTS_KEY])
    is_included = (scope.size > 0) & variables.find_complete_records(equation)
    for values in data.values():
        is_included = is_included & ~np.isnan(values)
    _check_support(equation, scope, y, data)
    log_jacobian = _compute_log_jacobian(equation, variables.evaluator, y)
    log_jacobian[equation.family.is_censored(y, data) | np.isin(y, equation.family.point_masses)] = 0
    return OutcomeData(
        equation, variables, y, log_jacobian, data, is_included, all_missing.copy(), no_index, no_index.copy()
    )


def _apply_weights(
    equation: Equation, scope: Scope, y: FloatArray, weights: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return `y` with NaN where the weight is 0, and `weights` with 1 where both are missing."""
    weights = np.where(np.isnan(y) & np.isnan(weights), 1.0, weights)
    if (is_invalid := ~((weights >= 0) & np.isfinite(weights))).any():
        source, requirement = equation.family_data[WEIGHTS_KEY], "a weight must be a finite number, 0 or more"
        if isinstance(source, str):
            raise scope.make_cell_error(int(is_invalid.argmax()), source, requirement)
        raise DataError(f"{equation.location}: {WEIGHTS_KEY} = {source}: {requirement}.")
    return np.where(weights == 0, np.nan, y), weights


def check_matrix_size(entry_count: int, location: str) -> None:
    if entry_count > limits.MAX_MATRIX_ENTRIES:
        raise LimitError(
            f"{location}: rows times columns make {entry_count:,}, which exceeds the limit of "
            f"{limits.MAX_MATRIX_ENTRIES:,}."
        )


def list_covariate_columns(equation: Equation) -> list[str]:
    """Return the columns that must be non-missing for a record to be included."""
    formula_columns = (
        name
        for node in equation.iterate_variables()
        for name in (*iterate_columns(node), *iterate_by_columns(node))
    )
    data_sources = (
        source for key, source in equation.family_data.items() if key not in (*BOUND_KEYS, WEIGHTS_KEY)
    )
    return list(
        dict.fromkeys([*formula_columns, *(source for source in data_sources if isinstance(source, str))])
    )


def _read_outcome_values(equation: Equation, evaluator: ExpressionEvaluator) -> FloatArray:
    left_side, scope = equation.left_side, evaluator.scope
    if left_side.kind == "name":
        return bounds.clip_to_detection_limits(
            equation, scope, scope.read_column("outcome", left_side.value).to_numpy(float)
        )
    if all(map(scope.is_inherited, iterate_columns(left_side))):
        raise scope.table.make_missing_column_error(next(iterate_columns(left_side)))
    if CENSORING_LIMIT_DEFAULTS.keys() & equation.family_data.keys():
        column = next(iterate_columns(left_side))
        clipped = bounds.clip_to_detection_limits(equation, scope, evaluator.read_column(column))
        evaluator = replace(evaluator, column_overrides={column: clipped})
    return np.where(np.arange(len(scope)) < scope.listed_count, evaluator.evaluate_bounded(left_side), np.nan)


def _check_support(equation: Equation, scope: Scope, y: FloatArray, data: dict[str, FloatArray]) -> None:
    column_by_key = {key: source for key, source in equation.family_data.items() if isinstance(source, str)}
    for is_violated, key, requirement in equation.family.find_violations(y, data):
        if not is_violated.any():
            continue
        if key and key not in column_by_key:
            raise DataError(f"{equation.location}: {key} = {equation.family_data.get(key)}: {requirement}.")
        record = int(is_violated.argmax())
        context_values = {equation.name: y} if key or equation.left_side.kind != "name" else {}
        context_values |= {
            column_by_key.get(other_key, other_key)
            if equation.left_side.kind == "name"
            else other_key: values
            for other_key, values in data.items()
            if other_key != key and np.isfinite(values[record])
        }
        context = ", ".join(f"{name} is {values[record]:.15g}" for name, values in context_values.items())
        reason = (
            f"under the family {equation.family.name}, {requirement}{f' (here {context})' if context else ''}. "
            f"Correct it, or if it is a code declare it in `missing` ({format_count(is_violated.sum(), 'such value')})"
        )
        raise scope.make_cell_error(
            record, column_by_key[key] if key else next(iterate_columns(equation.left_side)), reason
        )


def _compute_log_jacobian(equation: Equation, evaluator: ExpressionEvaluator, y: FloatArray) -> FloatArray:
    """Return log |dy / dx| by central differences, where x is the left side's first column; 0 if it is not finite."""
    left_side, column = equation.left_side, next(iterate_columns(equation.left_side))
    if left_side.kind == "name" or equation.family.support != "continuous" or np.isnan(y).all():
        return np.zeros_like(y)
    if any(node.is_infix(*COMPARISONS) for node in left_side.walk()) or is_text(
        evaluator.scope.read_covariate(column)
    ):
        return np.zeros_like(y)
    x = evaluator.read_column(column)
    step = _RELATIVE_STEP * np.where(x == 0, 1, np.abs(x))
    above, below = (
        replace(evaluator, is_lenient=True, column_overrides={column: x + change}).evaluate(left_side)
        for change in (step, -step)
    )
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.log(np.abs(above - below) / (2 * step)), posinf=0, neginf=0)


def list_missing_value_warnings(outcome: OutcomeData) -> Iterator[str]:
    scope, name = outcome.scope, outcome.equation.name
    is_listed = np.arange(len(scope)) < scope.listed_count
    is_visit = ~np.isin(np.arange(len(scope)), np.flatnonzero(scope.table.origin.is_added))
    is_listed &= is_visit
    has_weight = get_weights(outcome.y, outcome.data) > 0
    if zero_weight_count := np.count_nonzero(is_listed & ~has_weight):
        yield f"{name}: {format_count(zero_weight_count, scope.noun)} left out, for a weight of 0."
    if missing_count := np.count_nonzero(is_listed & has_weight & np.isnan(outcome.y)):
        yield f"{name}: {missing_count:,} of {format_count(is_listed.sum(), 'value')} missing."
    yield from bounds.list_censoring_warnings(outcome.equation, outcome.y, outcome.data)
    is_excluded = (scope.size > 0) & ~outcome.is_included & is_visit
    if is_excluded.any():
        missing_counts = {
            column: scope.size[is_excluded & _find_missing_records(scope, column)].sum()
            for column in list_covariate_columns(outcome.equation)
        }
        missing_text = ", ".join(
            f"{column} in {count:,}" for column, count in missing_counts.items() if count
        )
        unlisted_text = (
            f" ({scope.size[is_excluded & ~is_listed].sum():,} unlisted)"
            if isinstance(scope, UnitScope)
            else ""
        )
        yield (
            f"{name}: {format_count(np.count_nonzero(is_excluded & ~np.isnan(outcome.y)), 'value')} left out, in "
            f"{format_count(scope.size[is_excluded].sum(), scope.noun)}{unlisted_text} with a missing covariate: "
            f"{missing_text}."
        )


def _find_missing_records(scope: Scope, column: str) -> BoolArray:
    return np.logical_or.reduce([values.isna().to_numpy() for values in scope.get_cached_values(column)])
